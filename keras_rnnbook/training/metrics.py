"""The compiled metrics, over the steps that are valid and have a target."""

from functools import partial

import keras
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Data
from keras_rnnbook.graph import is_stock
from keras_rnnbook.ops import apply, fold, masks
from keras_rnnbook.training import anatomy, losses


def update_metrics(model: keras.Model, pairing: losses.Pairing, y_pred: Data) -> None:
    """Shows each metric the valid steps as rows, since many of Keras's ignore a mask."""
    outputs = keras.tree.flatten(y_pred)
    targets = keras.tree.pack_sequence_as(y_pred, pairing.targets)
    by_value = {term.output for term in pairing.terms if term.by_value}
    for i, metric, weighted in _compat.compiled_metrics(model, targets, y_pred):
        y, output, weight = pairing.targets[i], outputs[i], pairing.weights[i] if weighted else None
        mask, rank = _compat.get_mask(output), output.shape.rank
        if rank not in (2, 3) or (mask is None and not _is_plain(metric)):
            metric.update_state(y, output, sample_weight=weight)
            continue
        y = losses.conform(y, output)
        apart = i in by_value and anatomy.is_elementwise(metric, output.shape[-1])
        if apart or (mask is not None and mask.shape.rank == rank):
            y, output = y[..., None], output[..., None]
        valid = losses.valid_steps(y, output, mask)
        y, output = masks.select(valid, y), tf.identity(masks.select(valid, output))
        rows = [y, output, losses.step_weights(valid, weight, metric.dtype)]
        while rows[1].shape.rank > 2:
            rows = apply(fold, rows)
        if not (_is_plain(metric) or _compat.inside_xla()):  # It may take no notice of weights.
            rows = apply(partial(tf.boolean_mask, mask=tf.reshape(valid, [-1])), rows)
            rows[2] = None if weight is None else rows[2]
        metric.update_state(*rows[:2], sample_weight=rows[2])


def _is_plain(metric: keras.metrics.Metric) -> bool:
    """Whether it is known to read only the last axis. A user's own may look along time."""
    stock = is_stock(metric) and type(metric) is not keras.metrics.MeanMetricWrapper
    return stock and metric.get_config().get("axis", -1) == -1
