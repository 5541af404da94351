"""The compiled metrics, over the time steps that are valid and have a target."""

from functools import partial
from typing import NamedTuple

import keras
import tensorflow as tf

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Data
from keras_rnnbook.graph import Graph, is_stock
from keras_rnnbook.ops import map_tensors, masks, merge_leading_axes
from keras_rnnbook.training import losses, metric_properties
from keras_rnnbook.training.error_rate import ErrorRate
from keras_rnnbook.training.loss_properties import get_loss_properties, restore_feature_axis
from keras_rnnbook.training.pairing import Pairing


class OutputMetric(NamedTuple):
    """A compiled metric of one of the model's flattened outputs."""

    output_index: int
    metric: keras.Metric
    is_weighted: bool


def update_metrics(model: keras.Model, pairing: Pairing, y_pred: Data) -> None:
    """Update all the model's compiled metrics with a batch of whole sequences."""
    outputs = keras.tree.flatten(y_pred)
    for entry in _compiled_metrics(model, pairing, y_pred):
        i = entry.output_index
        update_metric(entry, pairing, pairing.targets[i], outputs[i], pairing.sample_weights[i])


def find_windowed_metrics(
    model: keras.Model, pairing: Pairing, graph: Graph
) -> list[OutputMetric] | None:
    """Return the compiled metrics if all can be updated window by window, and otherwise None."""
    if _checks.is_user_defined(model.compute_metrics):
        return None
    entries = _compiled_metrics(model, pairing, graph.output_structure)
    outputs_with_loss = {term.output for term in pairing.terms}  # A window has only their targets.
    for i, metric, _ in entries:
        signal = graph.outputs[i]
        if i not in outputs_with_loss or not signal.is_sequence:
            return None
        if not _is_stepwise(metric, pairing.targets[i], signal, in_several_updates=True):
            return None
    return entries


def update_metric(
    entry: OutputMetric,
    pairing: Pairing,
    y: tf.Tensor,
    output: tf.Tensor,
    sample_weight: tf.Tensor | None,
) -> None:
    """Update one metric, leaving out masked time steps and missing targets.

    Many of Keras's metrics ignore a mask, so none of them is trusted with one.
    """
    metric = entry.metric
    weight = sample_weight if entry.is_weighted else None
    mask = _compat.get_mask(output)
    rank = output.shape.rank
    reads_mask = isinstance(metric, ErrorRate)
    if reads_mask or (mask is None and (rank not in (2, 3) or not _is_known_stepwise(metric))):
        metric.update_state(y, output, sample_weight=weight)
        return

    terms = [term for term in pairing.terms if term.output == entry.output_index]
    has_labels = rank > 2 and any(
        get_loss_properties(term.loss, y, output).unaligned_targets for term in terms
    )
    has_step_mask = mask is not None and mask.shape.rank > 1
    if has_step_mask and (has_labels or not _is_stepwise(metric, y, output)):
        _update_by_sequence(metric, y, output, masks.to_step_mask(mask), weight, has_labels)
        return

    y = restore_feature_axis(y, output)
    by_value = any(term.by_value for term in terms) and y.shape.rank == rank
    by_value = by_value and metric_properties.is_elementwise(metric, output.shape[-1])
    if by_value or (mask is not None and mask.shape.rank == rank):
        # Each value becomes a time step of its own, so that it can be left out alone.
        y = y[..., None]
        output = output[..., None]
    _update_by_step(metric, y, output, losses.steps_with_targets(y, output, mask), weight)


def _update_by_step(
    metric: keras.Metric,
    y: tf.Tensor,
    output: tf.Tensor,
    valid: tf.Tensor,
    sample_weight: tf.Tensor | None,
) -> None:
    """Update a metric with the time steps as a batch, in which only the `valid` ones count."""
    y = masks.select(valid, y)
    output = tf.identity(masks.select(valid, output))  # The copy has no Keras mask.
    weights = losses.step_weights(valid, sample_weight, metric.dtype)
    while output.shape.rank > 2:
        y, output, weights = map_tensors(merge_leading_axes, (y, output, weights))

    # A weight of zero is enough for Keras's own metrics, but a user's may ignore the weights.
    if not _is_known_stepwise(metric):
        if not _compat.inside_xla():
            keep_valid = partial(tf.boolean_mask, mask=tf.reshape(valid, [-1]))
            y, output, weights = map_tensors(keep_valid, (y, output, weights))
            weights = None if sample_weight is None else weights
        elif not metric_properties.uses_sample_weights(
            metric, tuple(y.shape[1:]), tuple(output.shape[1:])
        ):
            raise _xla_refusal(metric, "takes no notice of `sample_weight`")
    metric.update_state(y, output, sample_weight=weights)


def _update_by_sequence(
    metric: keras.Metric,
    y: tf.Tensor,
    output: tf.Tensor,
    valid: tf.Tensor,
    sample_weight: tf.Tensor | None,
    has_labels: bool,
) -> None:
    """Update a metric with each sequence alone, without its padding. Labels stay whole."""
    if _compat.inside_xla():
        raise _xla_refusal(metric, "reads whole sequences")
    y, sample_weight = map_tensors(tf.convert_to_tensor, (y, sample_weight))
    if y.dtype.is_floating and not has_labels:
        valid &= ~losses.has_nan(y, leading_axes=2)
    non_empty = tf.where(masks.lengths(valid) > 0)[:, 0]

    @tf.autograph.experimental.do_not_convert
    def has_next(i: tf.Tensor) -> tf.Tensor:
        return i < tf.size(non_empty)

    @tf.autograph.experimental.do_not_convert
    def update_next(i: tf.Tensor) -> list[tf.Tensor]:
        def take(x: tf.Tensor, has_time_axis: bool) -> tf.Tensor:
            element = x[non_empty[i]]
            if has_time_axis:
                element = tf.boolean_mask(element, valid[non_empty[i]])
            return element[None]

        weight = None
        if sample_weight is not None:
            weight = take(sample_weight, sample_weight.shape[1:2] not in ([], [1]))
        metric.update_state(take(y, not has_labels), take(output, True), sample_weight=weight)
        return [i + 1]

    tf.while_loop(has_next, update_next, [0], parallel_iterations=1)


def _xla_refusal(metric: keras.Metric, reason: str) -> ValueError:
    return ValueError(
        f"Expected metrics from which XLA can keep masked steps. Received '{metric.name}', which "
        f"{reason}. Leave out `jit_compile=True`."
    )


def _compiled_metrics(model: keras.Model, pairing: Pairing, y_pred: Data) -> list[OutputMetric]:
    targets = keras.tree.pack_sequence_as(y_pred, pairing.targets)
    return [OutputMetric(*entry) for entry in _compat.compiled_metrics(model, targets, y_pred)]


def _is_stepwise(
    metric: keras.Metric, y: tf.Tensor, output: tf.Tensor, in_several_updates: bool = False
) -> bool:
    """Return whether a metric of these sequences treats each time step alone."""
    return _is_known_stepwise(metric) or metric_properties.is_stepwise(
        metric, tuple(y.shape[2:]), tuple(output.shape[2:]), in_several_updates
    )


def _is_known_stepwise(metric: keras.Metric) -> bool:
    """Return whether it is one of Keras's own metrics, and reads only the last axis."""
    wraps_function = type(metric) is keras.metrics.MeanMetricWrapper
    return is_stock(metric) and not wraps_function and metric.get_config().get("axis", -1) == -1
