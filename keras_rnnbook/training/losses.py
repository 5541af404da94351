"""The compiled losses and metrics, over the steps that are valid and have a target."""

from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Data, Mask, Tensors
from keras_rnnbook.gradients import Score
from keras_rnnbook.graph import is_stock, with_feature_axis
from keras_rnnbook.ops import fold, masks, wide
from keras_rnnbook.training import replicas


class Pairing(NamedTuple):
    terms: list[_compat.Term]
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
    return Pairing(terms, targets, weights)


def _align(model: keras.Model, given: object, y_pred: Data) -> Tensors | None:
    flat, outputs = keras.tree.flatten(given), len(keras.tree.flatten(y_pred))
    if isinstance(given, dict):
        names = sorted(y_pred) if isinstance(y_pred, dict) else getattr(model, "output_names", [])
        if len(names) == outputs and len(flat) == len(given) and set(given) <= set(names):
            return [given.get(name) for name in names]
        return None
    return flat if len(flat) == outputs else None


def _conform(y: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
    """Restores a last axis of size one, without which Keras would average over time."""
    return with_feature_axis(tf.convert_to_tensor(y), y_pred.shape)


def _valid(y: tf.Tensor, y_pred: tf.Tensor, mask: Mask) -> tf.Tensor:
    """Where a loss counts: at valid steps whose target holds no NaN."""
    rank = max(y_pred.shape.rank - 1, 1)
    valid = masks.select(mask, tf.ones(tf.shape(y_pred)[:rank], tf.bool))
    if not y.dtype.is_floating:
        return valid
    return valid & ~tf.reduce_any(tf.math.is_nan(y), axis=list(range(rank, y.shape.rank)))


def _weights(valid: tf.Tensor, sample_weight: tf.Tensor | None, dtype: tf.DType) -> tf.Tensor:
    """One weight for each step, from one for each row or step."""
    if sample_weight is None:
        return tf.cast(valid, dtype)
    weights = tf.cast(sample_weight, dtype)
    if weights.shape.rank > valid.shape.rank:
        weights = tf.squeeze(weights, -1)
    while weights.shape.rank < valid.shape.rank:
        weights = weights[..., None]
    return tf.where(valid, weights, 0)


def _values(loss: keras.losses.Loss, y: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
    dtype = wide(tf.float64 if loss.dtype == "float64" else y_pred.dtype)
    return loss.call(tf.cast(y, dtype), _compat.map_prediction(lambda x: tf.cast(x, dtype), y_pred))


def takes_classes(loss: keras.losses.Loss) -> bool:
    """Whether the targets are class numbers, and so lack the output's last axis."""
    return "sparse" in f"{type(loss).__name__} {loss.name}".lower()


def is_stepwise(loss: keras.losses.Loss, y: tf.Tensor, y_pred: tf.Tensor) -> bool:
    """Whether the loss gives a value for each step, as masking needs."""
    if not (isinstance(y, tf.Tensor | np.ndarray) and isinstance(y_pred, tf.Tensor)):
        return False
    y, rank = _conform(y, y_pred), max(y_pred.shape.rank - 1, 1)
    if y.shape.rank not in (rank, rank + 1) or not y_pred.dtype.is_floating:
        return False
    shape = _values(loss, y, y_pred).shape
    return shape.rank is not None and shape.rank >= rank


def score(
    loss: keras.losses.Loss,
    y: tf.Tensor,
    y_pred: tf.Tensor,
    mask: Mask,
    sample_weight: tf.Tensor | None,
) -> Score:
    y = _conform(y, y_pred)
    valid = _valid(y, y_pred, mask)
    # Select on both sides of the loss: a product with zero would let NaN through.
    y_pred = _compat.map_prediction(lambda x: masks.select(valid, x, tf.stop_gradient(x)), y_pred)
    values = _values(loss, masks.select(valid, y), y_pred)
    if (counted := _compat.get_mask(values)) is not None:  # by `ignore_class`
        valid &= counted
    if values.shape.rank > valid.shape.rank:
        valid = masks.select(valid, tf.ones_like(values, tf.bool))
    weights = _weights(valid, sample_weight, values.dtype)
    counted = weights if loss.reduction == "mean_with_sample_weight" else valid
    summed = tf.reduce_sum(masks.select(valid, values) * weights)
    return Score(summed, tf.reduce_sum(tf.cast(counted, values.dtype)))


def share(loss: keras.losses.Loss | None, count: tf.Tensor) -> tf.Tensor:
    """The factor that makes a total into the loss, given the count over all replicas."""
    if loss is None or loss.reduction in ("sum", "none", None):
        return tf.ones_like(count)
    return tf.math.reciprocal_no_nan(count)


def total(values: list[tf.Tensor]) -> tf.Tensor:
    dtype = tf.float64 if any(x.dtype == tf.float64 for x in values) else tf.float32
    return tf.add_n([tf.cast(tf.reduce_sum(x), dtype) for x in values])


def track(tracker: keras.metrics.Metric | None, value: tf.Tensor, batch: tf.Tensor) -> None:
    """Records a loss of which this replica holds a part."""
    if tracker is not None:
        tracker.update_state(replicas.total(value), sample_weight=batch)


def compiled_loss(pairing: Pairing, y_pred: Data) -> list[tf.Tensor]:
    """This replica's part of each weighted loss, over whole sequences."""
    outputs, values = keras.tree.flatten(y_pred), []
    for term in pairing.terms:
        y, output, weight = (xs[term.output] for xs in (pairing.targets, outputs, pairing.weights))
        mask = _compat.get_mask(output)
        if is_stepwise(term.loss, y, output):
            summed, count = score(term.loss, y, output, mask, weight)
            value = summed * share(term.loss, replicas.total(count))
        elif mask is None:
            value = term.loss(y, output, weight)
        else:
            raise ValueError(
                f"Expected the loss '{term.loss.name}' to give one value for each step, so that "
                "masked steps can be left out. Reduce over the last axis only. Received targets "
                f"of shape {tuple(y.shape)} for outputs of shape {tuple(output.shape)}."
            )
        track(term.tracker, value, tf.shape(output)[0])
        values.append(value * term.weight)
    return values


def update_metrics(model: keras.Model, pairing: Pairing, y_pred: Data) -> None:
    """Shows each metric the valid steps as rows, since many of Keras's ignore a mask."""
    outputs = keras.tree.flatten(y_pred)
    targets = keras.tree.pack_sequence_as(y_pred, pairing.targets)
    for i, metric, weighted in _compat.compiled_metrics(model, targets, y_pred):
        y, output, weight = pairing.targets[i], outputs[i], pairing.weights[i] if weighted else None
        mask, rank = _compat.get_mask(output), output.shape.rank
        if rank not in (2, 3) or (mask is None and not _is_plain(metric)):
            metric.update_state(y, output, sample_weight=weight)
            continue
        y = _conform(y, output)
        valid = _valid(y, output, mask)
        y, output = masks.select(valid, y), tf.identity(masks.select(valid, output))
        weight = _weights(valid, weight, metric.dtype)
        if rank == 3:
            y, output, weight = fold(y), fold(output), fold(weight)
        metric.update_state(y, output, sample_weight=weight)


def _is_plain(metric: keras.metrics.Metric) -> bool:
    """Whether it is known to read only the last axis. A user's own may look along time."""
    stock = is_stock(metric) and type(metric) is not keras.metrics.MeanMetricWrapper
    return stock and metric.get_config().get("axis", -1) == -1
