"""The compiled losses on whole sequences, as untruncated BPTT and `evaluate` need them.

Here a loss may look across time steps. It is then handed the sequences without their padding.
"""

from functools import partial

import keras
import tensorflow as tf

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Data
from keras_rnnbook.gradients import LossSum
from keras_rnnbook.ops import masks
from keras_rnnbook.training import ctc, losses, replicas
from keras_rnnbook.training.loss_properties import (
    LossProperties,
    as_column,
    get_loss_properties,
    is_mean,
    restore_feature_axis,
)
from keras_rnnbook.training.pairing import Pairing


def compute_compiled_losses(pairing: Pairing, y_pred: Data) -> list[tf.Tensor]:
    """Return this replica's share of each loss, times its weight, and record it in its tracker."""
    outputs = keras.tree.flatten(y_pred)
    weighted_losses = []
    for term in pairing.terms:
        y = pairing.targets[term.output]
        output = outputs[term.output]
        properties = get_loss_properties(term.loss, y, output)
        mask = _compat.get_mask(output)
        if mask is not None and mask.shape.rank == output.shape.rank == 2:
            # The last axis is time, so what passed for a time step is a whole sequence.
            splits = properties.stepwise or properties.splits_by_batch_element
            properties = LossProperties(splits_by_batch_element=splits)

        total, count = _sum_loss(term, y, output, pairing.sample_weights[term.output], properties)
        if not properties.has_step_values and ctc.is_like_ctc(term.loss, output):
            total = ctc.check_labels(total, y, output)
        loss = total * losses.normalizer(term.loss, replicas.sum_across(count))
        losses.track_loss(term.tracker, loss, tf.shape(output)[0])
        weighted_losses.append(loss * term.weight)
    return weighted_losses


def _sum_loss(
    term: _compat.LossTerm,
    y: tf.Tensor,
    y_pred: tf.Tensor,
    weight: tf.Tensor | None,
    properties: LossProperties,
) -> LossSum:
    """Sum a loss by the first way that its properties allow."""
    mask = _compat.get_mask(y_pred)
    has_step_mask = mask is not None and mask.shape.rank == 2
    if properties.stepwise:
        if has_step_mask and properties.any_length and not properties.time_invariant:
            y, y_pred, mask, weight = _pack_valid_steps(y, y_pred, mask, weight)
        return losses.sum_stepwise_loss(term, y, y_pred, mask, weight)
    if properties.order_invariant and term.by_value:
        return _sum_over_measured_values(term.loss, y, y_pred)
    if has_step_mask and ctc.is_ctc(term.loss) and not _checks.is_user_defined(type(term.loss)):
        return _sum_ctc(term.loss, y, y_pred, mask, weight)
    return _sum_sequence_loss(term.loss, y, y_pred, weight, properties)


def _pack_valid_steps(
    y: tf.Tensor, y_pred: tf.Tensor, mask: tf.Tensor, weight: tf.Tensor | None
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor, tf.Tensor | None]:
    """Move the valid time steps to the front, so that a loss which numbers them skips padding."""
    pack = partial(tf.gather, indices=masks.packing_order(mask), batch_dims=1)
    if weight is not None and weight.shape.rank > 1 and weight.shape[1] != 1:
        weight = pack(weight)
    return pack(y), _compat.map_prediction(pack, y_pred), pack(mask), weight


def _sum_over_measured_values(loss: keras.Loss, y: tf.Tensor, y_pred: tf.Tensor) -> LossSum:
    """Sum a loss that reduces all values to one number, by handing it just those that count."""
    y = restore_feature_axis(y, y_pred)
    measured = masks.select(_compat.get_mask(y_pred), ~tf.math.is_nan(tf.cast(y, tf.float32)))

    def keep_measured(x: tf.Tensor) -> tf.Tensor:
        values = tf.boolean_mask(tf.reshape(x, [-1]), tf.reshape(measured, [-1]))
        return as_column(values, y_pred.shape.rank)

    def loss_of_measured() -> tf.Tensor:
        value = loss(keep_measured(y), tf.identity(keep_measured(y_pred)))
        return tf.where(tf.reduce_any(measured), value, 0)

    unmasked = _compat.map_prediction(tf.identity, y_pred)  # Keras would apply the mask again.
    value = tf.cond(tf.reduce_all(measured), lambda: loss(y, unmasked), loss_of_measured)
    return _batch_loss_as_sum(loss, y_pred, value)


def _sum_ctc(
    loss: keras.Loss,
    labels: tf.Tensor,
    logits: tf.Tensor,
    mask: tf.Tensor,
    weight: tf.Tensor | None,
) -> LossSum:
    """Sum Keras's CTC loss over the sequences that have a valid time step."""
    values = ctc.sequence_losses(labels, logits, mask)
    has_frames = masks.lengths(mask) > 0
    weights = losses.step_weights(has_frames, weight, values.dtype)
    counts = weights if losses.counts_sample_weights(loss) else has_frames
    return LossSum(
        total=tf.reduce_sum(masks.select(has_frames, values) * weights),
        count=tf.reduce_sum(tf.cast(counts, values.dtype)),
    )


def _sum_sequence_loss(
    loss: keras.Loss,
    y: tf.Tensor,
    y_pred: tf.Tensor,
    weight: tf.Tensor | None,
    properties: LossProperties,
) -> LossSum:
    """Sum a loss that looks across time steps. Refuse it if padding cannot be kept from it."""
    mask = _compat.get_mask(y_pred)
    by_element = properties.splits_by_batch_element
    # A mask shows that an output of rank 2 has a time axis.
    has_time_axis = y_pred.shape.rank > (2 if mask is None else 1)
    aligned = False  # Whether there is a target for each time step.
    if has_time_axis and properties != LossProperties():
        y = restore_feature_axis(y, y_pred)
        may_align = y.shape.rank == y_pred.shape.rank or not properties.unaligned_targets
        aligned = may_align and y.shape[:2].is_compatible_with(y_pred.shape[:2])
    # Labels, as in CTC, have a length of their own, and stay whole.
    takes_labels = properties.unaligned_targets and by_element and mask is not None
    has_labels = takes_labels and y.shape.rank < y_pred.shape.rank
    if has_labels:
        mask = masks.to_step_mask(mask)

    can_drop_steps = (
        (aligned or has_labels)
        and (weight is None or (by_element and weight.shape.rank == 1))
        and (by_element or properties.allows_concatenation)
        and not _compat.inside_xla()  # XLA needs sizes that do not depend on the data.
    )
    if mask is None and (properties.handles_nan or not can_drop_steps):
        return _batch_loss_as_sum(loss, y_pred, loss(y, y_pred, weight))
    if not can_drop_steps or (mask is not None and mask.shape.rank != 2):
        raise ValueError(
            f"Expected the loss '{loss.name}' to give one value for each step, so that masked "
            "steps can be left out. Reduce over the last axis only. One that looks across steps "
            "must return one value for each batch element, and cannot run under "
            f"`jit_compile=True`. Received targets of shape {tuple(y.shape)} for outputs of shape "
            f"{tuple(y_pred.shape)}."
        )

    valid = masks.materialize(mask, y_pred)
    if y.dtype.is_floating and not (properties.handles_nan or has_labels):
        valid &= ~losses.has_nan(y, leading_axes=2)

    def sum_over_valid_steps() -> LossSum:
        if by_element:
            return _sum_by_batch_element(loss, y, y_pred, weight, valid, has_labels, properties)
        value = loss(masks.gather_valid_steps(y, valid), masks.gather_valid_steps(y_pred, valid))
        return _batch_loss_as_sum(loss, y_pred, value)

    if by_element and mask is not None:
        return sum_over_valid_steps()
    unmasked = tf.identity(y_pred)

    def sum_over_all_steps() -> LossSum:
        return _batch_loss_as_sum(loss, y_pred, loss(y, unmasked, weight))

    return tf.cond(tf.reduce_all(valid), sum_over_all_steps, sum_over_valid_steps)


def _sum_by_batch_element(
    loss: keras.Loss,
    y: tf.Tensor,
    y_pred: tf.Tensor,
    weight: tf.Tensor | None,
    valid: tf.Tensor,
    has_labels: bool,
    properties: LossProperties,
) -> LossSum:
    """Sum a loss by calling it on the `valid` time steps of one sequence after another."""

    @tf.autograph.experimental.do_not_convert
    def loss_of_sequence(i: tf.Tensor) -> tf.Tensor:
        target = y[i] if has_labels else tf.boolean_mask(y[i], valid[i])
        output = tf.boolean_mask(y_pred[i], valid[i])
        return tf.reduce_sum(loss(target[None], output[None]))

    lengths = masks.lengths(valid)
    non_empty = tf.where(lengths > 0)[:, 0]
    values = tf.map_fn(loss_of_sequence, non_empty, loss.dtype)
    # A mean over time steps counts once for each of them.
    is_mean_over_steps = properties.has_step_values and is_mean(loss)
    counts = tf.cast(lengths if is_mean_over_steps else lengths > 0, values.dtype)
    weights = counts if weight is None else counts * tf.cast(weight, values.dtype)
    return LossSum(
        total=tf.reduce_sum(values * tf.gather(weights, non_empty)),
        count=tf.reduce_sum(weights if losses.counts_sample_weights(loss) else counts),
    )


def _batch_loss_as_sum(loss: keras.Loss, y_pred: tf.Tensor, value: tf.Tensor) -> LossSum:
    """Turn the loss of a whole batch into a sum over its batch elements."""
    batch_size = tf.cast(keras.ops.shape(y_pred)[0], value.dtype)
    value = tf.where(batch_size > 0, tf.reduce_sum(value), 0)
    return LossSum(value * batch_size if is_mean(loss) else value, batch_size)
