"""The compiled losses, over the steps that are valid and have a target."""

from functools import partial
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Data, Mask, Tensors
from keras_rnnbook.gradients import LossSum
from keras_rnnbook.graph import with_feature_axis
from keras_rnnbook.ops import masks
from keras_rnnbook.training import ctc, replicas
from keras_rnnbook.training.compilation import compile_state
from keras_rnnbook.training.loss_properties import (
    LossProperties,
    anatomy,
    as_column,
    is_mean,
    values,
)
from keras_rnnbook.training.target_formats import checked_target, target_format


class Pairing(NamedTuple):
    terms: list[_compat.LossTerm]
    targets: Tensors  # for each output
    weights: Tensors


def pair(model: keras.Model, y: Data, y_pred: Data, sample_weight: Data) -> Pairing | None:
    """Pairs targets and weights with outputs. None if only Keras can make sense of them."""
    outputs = len(keras.tree.flatten(y_pred))
    targets = _align(model, y, y_pred)
    shared = not keras.tree.is_nested(sample_weight)
    weights = [sample_weight] * outputs if shared else _align(model, sample_weight, y_pred)
    if targets is None or weights is None:
        return None
    terms = _compat.compiled_losses(model, keras.tree.pack_sequence_as(y_pred, targets), y_pred)
    if terms is None or any(targets[term.output] is None for term in terms):
        return None
    flat = keras.tree.flatten(y_pred)
    for term in terms:
        targets[term.output] = checked_target(term.loss, targets[term.output], flat[term.output])
    if compile_state(model).missing == "value":
        found = [anatomy_of(term.loss, targets[term.output], flat[term.output]) for term in terms]
        terms = [
            term._replace(by_value=_drops_values(own, flat[term.output], weights[term.output]))
            for term, own in zip(terms, found, strict=True)
        ]
    return Pairing(terms, targets, weights)


def _drops_values(own: LossProperties, output: tf.Tensor, weight: tf.Tensor | None) -> bool:
    """Whether single values can be left out of the loss."""
    if own.flat:
        return weight is None and not (own.takes_nan or _compat.inside_xla())
    return own.additive and output.shape[-1] != 1


def _align(model: keras.Model, given: object, y_pred: Data) -> Tensors | None:
    flat, outputs = keras.tree.flatten(given), len(keras.tree.flatten(y_pred))
    if isinstance(given, dict):
        names = sorted(y_pred) if isinstance(y_pred, dict) else getattr(model, "output_names", [])
        if len(names) == outputs and len(flat) == len(given) and set(given) <= set(names):
            return [given.get(name) for name in names]
        return None
    return flat if len(flat) == outputs else None


def conform(y: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
    """Restores a last axis of size one, without which Keras would average over time."""
    return with_feature_axis(tf.convert_to_tensor(y), y_pred.shape)


def valid_steps(y: tf.Tensor, y_pred: tf.Tensor, mask: Mask) -> tf.Tensor:
    """Where a loss counts: at valid steps whose target holds no NaN."""
    rank = max(y_pred.shape.rank - 1, 1)
    valid = masks.select(mask, tf.ones(tf.shape(y_pred)[:rank], tf.bool))
    if not y.dtype.is_floating:
        return valid
    return valid & ~tf.reduce_any(tf.math.is_nan(y), axis=list(range(rank, y.shape.rank)))


def step_weights(valid: tf.Tensor, sample_weight: tf.Tensor | None, dtype: tf.DType) -> tf.Tensor:
    """One weight for each step, from one for each row or step."""
    if sample_weight is None:
        return tf.cast(valid, dtype)
    weights = tf.cast(sample_weight, dtype)
    if weights.shape.rank > valid.shape.rank:
        weights = tf.squeeze(weights, -1)
    while weights.shape.rank < valid.shape.rank:
        weights = weights[..., None]
    return tf.where(valid, weights, 0)


def is_distance(loss: keras.Loss, shape: tuple[int, ...]) -> bool:
    """Whether it goes by the error alone, on outputs of this shape: not so a cross-entropy."""
    if not target_format(loss, tf.TensorSpec(shape)).dense:
        return False
    y, y_pred = np.random.default_rng(0).uniform(0.1, 0.9, (2, *shape)).astype("float32")
    here, there = (values(loss, y + shift, tf.constant(y_pred + shift)) for shift in (0, 2))
    return np.allclose(here, there, rtol=1e-3, atol=1e-5)


def anatomy_of(loss: keras.Loss, y: tf.Tensor, y_pred: tf.Tensor) -> LossProperties:
    dense = tf.Tensor | np.ndarray | keras.KerasTensor
    if not (isinstance(y, dense) and isinstance(y_pred, dense)):
        return LossProperties()
    target, output = tuple(y.shape), tuple(y_pred.shape)
    target += (1,) * (len(target) == len(output) - 1 and output[-1] == 1)
    rank = max(len(output) - 1, 1)
    if not tf.as_dtype(y_pred.dtype).is_floating:
        return LossProperties()
    if len(target) not in (rank, rank + 1):  # as a transducer's labels beside its joint output
        masked = isinstance(y_pred, tf.Tensor) and _compat.get_mask(y_pred) is not None
        rows = masked and 1 < len(target) < rank and values(loss, y, y_pred).shape.rank == 1
        return LossProperties(by_row=rows, own_length=rows)
    if (found := anatomy(loss, target, output)) or not isinstance(y_pred, tf.Tensor):
        return found or LossProperties()
    shaped = (values(loss, conform(y, y_pred), y_pred).shape.rank or 0) >= rank
    return LossProperties(shaped, stepwise=shaped, timeless=shaped)


def score(
    term: _compat.LossTerm,
    y: tf.Tensor,
    y_pred: tf.Tensor,
    mask: Mask,
    sample_weight: tf.Tensor | None,
) -> LossSum:
    """For a loss that is stepwise."""
    loss, y = term.loss, conform(y, y_pred)
    if by_value := term.by_value and y.dtype.is_floating:
        given = ~tf.math.is_nan(y)
        y = tf.where(given, y, 1)
        y_pred = _compat.map_prediction(lambda x: tf.where(given, x, 1), y_pred)
    valid = valid_steps(y, y_pred, mask)
    # Select on both sides of the loss: a product with zero would let NaN through.
    y_pred = _compat.map_prediction(lambda x: masks.select(valid, x, tf.stop_gradient(x)), y_pred)
    each, part = values(loss, masks.select(valid, y), y_pred), 1.0
    if (counted := _compat.get_mask(each)) is not None:  # by `ignore_class`
        valid &= counted
    if by_value:
        # A step counts as the part of it that is given. The ones put in for the rest come off.
        part = tf.cast(given, each.dtype)
        part = part if each.shape.rank == part.shape.rank else tf.reduce_mean(part, axis=-1)
        blank = values(loss, tf.ones_like(y), _compat.map_prediction(tf.ones_like, y_pred))
        each = tf.where(part > 0, each - (1 - part) * blank, 0)
    if each.shape.rank > valid.shape.rank:
        valid = masks.select(valid, tf.ones_like(each, tf.bool))
    weights = step_weights(valid, sample_weight, each.dtype)
    counted = weights if loss.reduction == "mean_with_sample_weight" else valid
    summed = tf.reduce_sum(masks.select(valid, each) * weights)
    return LossSum(summed, tf.reduce_sum(tf.cast(counted, each.dtype) * part))


def score_whole(
    loss: keras.Loss, y: tf.Tensor, y_pred: tf.Tensor, weight: tf.Tensor | None, own: LossProperties
) -> LossSum:
    """For a loss that looks across steps, and so is handed sequences without their padding."""
    mask = _compat.get_mask(y_pred)
    if (
        mask is not None
        and mask.shape.rank == 2
        and ctc.is_ctc(loss)
        and not _checks.is_user_defined(type(loss))
    ):
        return _score_ctc(loss, y, y_pred, mask, weight)
    of_rows = partial(_of_rows, loss, y_pred)
    timed = own != LossProperties() and y_pred.shape.rank > (2 if mask is None else 1)
    y = conform(y, y_pred) if timed else y
    aligned = timed and (y.shape.rank == y_pred.shape.rank or not own.own_length)
    aligned = aligned and y.shape[:2].is_compatible_with(y_pred.shape[:2])
    apart = own.own_length and own.by_row and mask is not None and y.shape.rank < y_pred.shape.rank
    mask = masks.to_step_mask(mask) if apart else mask
    unweighted = weight is None or (own.by_row and weight.shape.rank == 1)
    splits = (own.by_row or own.pooled) and not _compat.inside_xla()
    able = (aligned or apart) and unweighted and splits
    if mask is None and (own.takes_nan or not able):
        return of_rows(loss(y, y_pred, weight))
    if not able or (mask is not None and mask.shape.rank != 2):
        raise ValueError(
            f"Expected the loss '{loss.name}' to give one value for each step, so that masked "
            "steps can be left out. Reduce over the last axis only. One that looks across steps "
            "must return one value for each row, and cannot run under `jit_compile=True`. "
            "Received targets of shape "
            f"{tuple(y.shape)} for outputs of shape {tuple(y_pred.shape)}."
        )
    valid = masks.materialize(mask, y_pred)
    if y.dtype.is_floating and not (own.takes_nan or apart):
        valid &= ~tf.reduce_any(tf.math.is_nan(y), axis=list(range(2, y.shape.rank)))

    def without_padding() -> LossSum:
        if not own.by_row:
            return of_rows(
                loss(masks.gather_valid_steps(y, valid), masks.gather_valid_steps(y_pred, valid))
            )

        def row(i: tf.Tensor) -> tf.Tensor:
            target = y[i] if apart else tf.boolean_mask(y[i], valid[i])
            return tf.reduce_sum(loss(target[None], tf.boolean_mask(y_pred[i], valid[i])[None]))

        lengths = masks.lengths(valid)
        rows = tf.where(lengths > 0)[:, 0]
        each = tf.map_fn(tf.autograph.experimental.do_not_convert(row), rows, loss.dtype)
        counts = tf.cast(lengths if own.shaped and is_mean(loss) else lengths > 0, each.dtype)
        weights = counts if weight is None else counts * tf.cast(weight, each.dtype)
        counted = weights if loss.reduction == "mean_with_sample_weight" else counts
        return LossSum(tf.reduce_sum(each * tf.gather(weights, rows)), tf.reduce_sum(counted))

    if own.by_row and mask is not None:
        return without_padding()
    plain = tf.identity(y_pred)
    return tf.cond(tf.reduce_all(valid), lambda: of_rows(loss(y, plain, weight)), without_padding)


def _of_rows(loss: keras.Loss, y_pred: tf.Tensor, value: tf.Tensor) -> LossSum:
    """From the loss of the whole batch."""
    rows = tf.cast(keras.ops.shape(y_pred)[0], value.dtype)
    value = tf.where(rows > 0, tf.reduce_sum(value), 0)
    return LossSum(value * rows if is_mean(loss) else value, rows)


def _score_values(loss: keras.Loss, y: tf.Tensor, y_pred: tf.Tensor) -> LossSum:
    """For a loss that reduces all values to one number. It is handed just those that count."""
    y, rank = conform(y, y_pred), y_pred.shape.rank
    given = masks.select(_compat.get_mask(y_pred), ~tf.math.is_nan(tf.cast(y, tf.float32)))

    def kept(x: tf.Tensor) -> tf.Tensor:
        return as_column(tf.boolean_mask(tf.reshape(x, [-1]), tf.reshape(given, [-1])), rank)

    def of_some() -> tf.Tensor:
        value = loss(kept(y), tf.identity(kept(y_pred)))
        return tf.where(tf.reduce_any(given), value, 0)

    plain = _compat.map_prediction(tf.identity, y_pred)
    return _of_rows(loss, y_pred, tf.cond(tf.reduce_all(given), lambda: loss(y, plain), of_some))


def _score_ctc(
    loss: keras.Loss,
    labels: tf.Tensor,
    logits: tf.Tensor,
    mask: tf.Tensor,
    weight: tf.Tensor | None,
) -> LossSum:
    each, lengths = ctc.row_losses(labels, logits, mask), masks.lengths(mask)
    weights = step_weights(lengths > 0, weight, each.dtype)
    counted = weights if loss.reduction == "mean_with_sample_weight" else lengths > 0
    summed = tf.reduce_sum(masks.select(lengths > 0, each) * weights)
    return LossSum(summed, tf.reduce_sum(tf.cast(counted, each.dtype)))


def discarded(term: _compat.LossTerm, y: tf.Tensor, output: tf.Tensor) -> tf.Tensor | None:
    """How many measured values are dropped with a NaN in their step. None if none can be."""
    shape = tuple(getattr(output, "shape", ()))
    dense = isinstance(y, tf.Tensor | np.ndarray) and tf.as_dtype(y.dtype).is_floating
    several = dense and len(y.shape) == len(shape) > 1 and y.shape[-1] != 1
    if term.by_value or not several:
        return None
    mask = _compat.get_mask(output) if isinstance(output, tf.Tensor) else None
    gaps = tf.math.is_nan(y)
    return tf.math.count_nonzero(masks.select(mask, ~gaps & tf.reduce_any(gaps, -1, keepdims=True)))


def share(loss: keras.losses.Loss | None, count: tf.Tensor) -> tf.Tensor:
    """The factor that makes a total into the loss, given the count over all replicas."""
    return tf.math.reciprocal_no_nan(count) if loss and is_mean(loss) else tf.ones_like(count)


def total(parts: list[tf.Tensor]) -> tf.Tensor:
    dtype = tf.float64 if any(x.dtype == tf.float64 for x in parts) else tf.float32
    return tf.add_n([tf.cast(tf.reduce_sum(x), dtype) for x in parts])


def track(tracker: keras.metrics.Metric | None, value: tf.Tensor, batch: tf.Tensor) -> None:
    """Records a loss of which this replica holds a part."""
    if tracker is not None:
        tracker.update_state(replicas.total(value), sample_weight=batch)


def compiled_loss(pairing: Pairing, y_pred: Data) -> list[tf.Tensor]:
    """This replica's part of each weighted loss, over whole sequences."""
    outputs, parts = keras.tree.flatten(y_pred), []
    for term in pairing.terms:
        y, output, weight = (xs[term.output] for xs in (pairing.targets, outputs, pairing.weights))
        mask, own = _compat.get_mask(output), anatomy_of(term.loss, y, output)
        if mask is not None and mask.shape.rank == output.shape.rank == 2:
            own = LossProperties(by_row=own.stepwise or own.by_row)  # Its last axis is time.
        if own.stepwise and own.any_length and not own.timeless:
            summed, count = score(term, *_packed(y, output, mask, weight))
        elif own.stepwise:
            summed, count = score(term, y, output, mask, weight)
        elif own.flat and term.by_value:
            summed, count = _score_values(term.loss, y, output)
        else:
            summed, count = score_whole(term.loss, y, output, weight, own)
        if not own.shaped and ctc.reads_labels(term.loss, output):
            summed = ctc.checked(summed, y, output)
        value = summed * share(term.loss, replicas.total(count))
        track(term.tracker, value, tf.shape(output)[0])
        parts.append(value * term.weight)
    return parts


def _packed(y: tf.Tensor, y_pred: tf.Tensor, mask: Mask, weight: tf.Tensor | None) -> Tensors:
    """With the valid steps first, so that a loss which numbers the steps counts no padding."""
    if mask is None or mask.shape.rank != 2:
        return [y, y_pred, mask, weight]
    pack = partial(tf.gather, indices=masks.packing_order(mask), batch_dims=1)
    by_step = weight is not None and weight.shape.rank > 1 and weight.shape[1] != 1
    weight = pack(weight) if by_step else weight
    return [pack(y), _compat.map_prediction(pack, y_pred), pack(mask), weight]
