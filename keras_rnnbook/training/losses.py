"""Losses with a value for each time step, summed over the valid steps that have a target."""

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Mask
from keras_rnnbook.gradients import LossSum
from keras_rnnbook.ops import masks
from keras_rnnbook.training import replicas
from keras_rnnbook.training.loss_properties import is_mean, restore_feature_axis, unreduced_loss


def sum_stepwise_loss(
    term: _compat.LossTerm,
    y: tf.Tensor,
    y_pred: tf.Tensor,
    mask: Mask,
    sample_weight: tf.Tensor | None,
) -> LossSum:
    """Return the total and the count of a loss that treats each time step alone.

    For an output without a time axis, leave `time` out of the shapes.

    Args:
        term: The loss. Its `by_value` says whether a NaN drops one value or its whole time step.
        y: The targets, `(batch, time, features)` or `(batch, time)`, with NaN for missing ones.
        y_pred: The outputs, `(batch, time, features)`.
        mask: The valid time steps, `(batch, time)`, or None for all.
        sample_weight: Weights `(batch,)` or `(batch, time)`, or None.
    """
    loss = term.loss
    y = restore_feature_axis(y, y_pred)
    by_value = term.by_value and y.dtype.is_floating
    if by_value:
        # A missing value and its prediction both become 1. Their loss is taken off again below.
        measured = ~tf.math.is_nan(y)
        y = tf.where(measured, y, 1)
        y_pred = _compat.map_prediction(lambda x: tf.where(measured, x, 1), y_pred)

    # Both the arguments and the result are selected, as a product with zero would let NaN through.
    valid = steps_with_targets(y, y_pred, mask)
    y_pred = _compat.map_prediction(lambda x: masks.select(valid, x, tf.stop_gradient(x)), y_pred)
    values = unreduced_loss(loss, masks.select(valid, y), y_pred)
    not_ignored = _compat.get_mask(values)  # Keras sets this mask for `ignore_class`.
    if not_ignored is not None:
        valid &= not_ignored

    fraction = 1.0  # A time step counts as the fraction of its values that are measured.
    if by_value:
        fraction = tf.cast(measured, values.dtype)
        if values.shape.rank != fraction.shape.rank:
            fraction = tf.reduce_mean(fraction, axis=-1)
        ones = _compat.map_prediction(tf.ones_like, y_pred)
        loss_of_ones = unreduced_loss(loss, tf.ones_like(y), ones)
        values = tf.where(fraction > 0, values - (1 - fraction) * loss_of_ones, 0)

    if values.shape.rank > valid.shape.rank:  # The loss has kept the axis of the features.
        valid = masks.select(valid, tf.ones_like(values, tf.bool))
    weights = step_weights(valid, sample_weight, values.dtype)
    counts = weights if counts_sample_weights(loss) else valid
    return LossSum(
        total=tf.reduce_sum(masks.select(valid, values) * weights),
        count=tf.reduce_sum(tf.cast(counts, values.dtype) * fraction),
    )


def steps_with_targets(y: tf.Tensor, y_pred: tf.Tensor, mask: Mask) -> tf.Tensor:
    """Return flags `(batch, time)` for the valid time steps whose target holds no NaN."""
    step_rank = max(y_pred.shape.rank - 1, 1)
    valid = masks.select(mask, tf.ones(tf.shape(y_pred)[:step_rank], tf.bool))
    if not y.dtype.is_floating:
        return valid
    return valid & ~has_nan(y, step_rank)


def has_nan(y: tf.Tensor, leading_axes: int) -> tf.Tensor:
    """Return flags along the leading axes of `y` for where the other axes hold a NaN."""
    return tf.reduce_any(tf.math.is_nan(y), axis=list(range(leading_axes, y.shape.rank)))


def step_weights(valid: tf.Tensor, sample_weight: tf.Tensor | None, dtype: tf.DType) -> tf.Tensor:
    """Return the sample weights in the shape of `valid`, with zero where that is False."""
    if sample_weight is None:
        return tf.cast(valid, dtype)
    weights = tf.cast(sample_weight, dtype)
    if weights.shape.rank > valid.shape.rank:
        weights = tf.squeeze(weights, -1)
    while weights.shape.rank < valid.shape.rank:
        weights = weights[..., None]
    return tf.where(valid, weights, 0)


def count_discarded(term: _compat.LossTerm, y: tf.Tensor, output: tf.Tensor) -> tf.Tensor | None:
    """Return how many measured values a NaN beside them drops, or None if that cannot happen."""
    if term.by_value or not isinstance(y, tf.Tensor | np.ndarray):
        return None
    output_rank = len(tuple(getattr(output, "shape", ())))
    has_several_features = len(y.shape) == output_rank > 1 and y.shape[-1] != 1
    if not (tf.as_dtype(y.dtype).is_floating and has_several_features):
        return None
    mask = _compat.get_mask(output) if isinstance(output, tf.Tensor) else None
    missing = tf.math.is_nan(y)
    discarded = ~missing & tf.reduce_any(missing, -1, keepdims=True)
    return tf.math.count_nonzero(masks.select(mask, discarded))


def counts_sample_weights(loss: keras.Loss) -> bool:
    """Return whether the loss is divided by the sum of the weights, and not by their number."""
    return loss.reduction == "mean_with_sample_weight"


def normalizer(loss: keras.Loss, count: tf.Tensor) -> tf.Tensor:
    """Return the factor that turns a total into the loss, given the count over all replicas."""
    return tf.math.reciprocal_no_nan(count) if is_mean(loss) else tf.ones_like(count)


def add_losses(parts: list[tf.Tensor]) -> tf.Tensor:
    """Return the sum of all the tensors' entries, in float64 if any has that, or else float32."""
    dtype = tf.float64 if any(x.dtype == tf.float64 for x in parts) else tf.float32
    return tf.add_n([tf.cast(tf.reduce_sum(x), dtype) for x in parts])


def track_loss(tracker: keras.Metric | None, loss: tf.Tensor, batch_size: tf.Tensor | int) -> None:
    """Record a loss for the logs, given this replica's share of it."""
    if tracker is not None:
        tracker.update_state(replicas.sum_across(loss), sample_weight=batch_size)
