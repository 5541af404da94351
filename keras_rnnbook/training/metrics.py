"""The compiled metrics, over the steps that are valid and have a target."""

from functools import partial
from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Data
from keras_rnnbook.graph import Graph, is_stock
from keras_rnnbook.ops import map_tensors, masks, merge_leading_axes
from keras_rnnbook.training import loss_properties, losses
from keras_rnnbook.training.losses import Pairing

Compiled = list[tuple[int, keras.Metric, bool]]  # as `_compat.compiled_metrics` gives them


def update_metrics(model: keras.Model, pairing: Pairing, y_pred: Data) -> None:
    outputs = keras.tree.flatten(y_pred)
    for i, metric, weighted in _compiled(model, pairing, y_pred):
        weight = pairing.weights[i] if weighted else None
        update(metric, pairing, i, pairing.targets[i], outputs[i], weight)


def go_by_window(model: keras.Model, pairing: Pairing, graph: Graph) -> Compiled | None:
    """The metrics, if all can be shown a sequence piece by piece."""
    if _checks.is_user_defined(model.compute_metrics):
        return None
    found, scored = (
        _compiled(model, pairing, graph.output_structure),
        {x.output for x in pairing.terms},
    )

    def splits(i: int, metric: keras.Metric) -> bool:
        y = graph.outputs[i]
        return (
            i in scored and y.is_sequence and _is_stepwise(metric, pairing.targets[i], y, sums=True)
        )

    return found if all(splits(i, metric) for i, metric, _ in found) else None


def update(
    metric: keras.Metric, pairing: Pairing, place: int, y: Any, output: Any, weight: Any
) -> None:
    """For the output at this place. Many of Keras's metrics ignore a mask, so none is given one."""
    mask, rank = _compat.get_mask(output), output.shape.rank
    terms = [term for term in pairing.terms if term.output == place]
    if mask is None and (rank not in (2, 3) or not _is_plain(metric)):
        metric.update_state(y, output, sample_weight=weight)
        return
    unaligned = rank > 2 and any(losses.anatomy_of(x.loss, y, output).own_length for x in terms)
    timed = mask is not None and mask.shape.rank > 1
    if timed and (unaligned or not _is_stepwise(metric, y, output)):
        _update_by_row(metric, y, output, masks.to_step_mask(mask), weight, unaligned)
        return
    y = losses.conform(y, output)
    by_value = any(term.by_value for term in terms)
    apart = (
        by_value
        and y.shape.rank == rank
        and loss_properties.is_elementwise(metric, output.shape[-1])
    )
    if apart or (mask is not None and mask.shape.rank == rank):
        y, output = y[..., None], output[..., None]
    valid = losses.valid_steps(y, output, mask)
    y, output = masks.select(valid, y), tf.identity(masks.select(valid, output))
    rows = [y, output, losses.step_weights(valid, weight, metric.dtype)]
    while rows[1].shape.rank > 2:
        rows = map_tensors(merge_leading_axes, rows)
    if not (_is_plain(metric) or _compat.inside_xla()):  # It may take no notice of weights.
        rows = map_tensors(partial(tf.boolean_mask, mask=tf.reshape(valid, [-1])), rows)
        rows[2] = None if weight is None else rows[2]
    elif not (
        _is_plain(metric)
        or loss_properties.heeds_weights(metric, *(tuple(x.shape[1:]) for x in rows[:2]))
    ):
        raise _refusal(metric, "takes no notice of `sample_weight`")
    metric.update_state(*rows[:2], sample_weight=rows[2])


def _update_by_row(
    metric: keras.Metric, y: Any, output: tf.Tensor, valid: tf.Tensor, weight: Any, unaligned: bool
) -> None:
    """Shows it each sequence alone, without its padding. `unaligned` targets stay whole."""
    if _compat.inside_xla():
        raise _refusal(metric, "reads whole sequences")
    y, weight = map_tensors(tf.convert_to_tensor, (y, weight))
    if y.dtype.is_floating and not unaligned:
        valid &= ~tf.reduce_any(tf.math.is_nan(y), axis=list(range(2, y.shape.rank)))
    rows = tf.where(masks.lengths(valid) > 0)[:, 0]

    def body(i: tf.Tensor) -> list[tf.Tensor]:
        def part(x: tf.Tensor, timed: bool) -> tf.Tensor:
            return (tf.boolean_mask(x[rows[i]], valid[rows[i]]) if timed else x[rows[i]])[None]

        own = None if weight is None else part(weight, weight.shape[1:2] not in ([], [1]))
        metric.update_state(part(y, not unaligned), part(output, True), sample_weight=own)
        return [i + 1]

    plain = tf.autograph.experimental.do_not_convert
    tf.while_loop(plain(lambda i: i < tf.size(rows)), plain(body), [0], parallel_iterations=1)


def _refusal(metric: keras.Metric, reason: str) -> ValueError:
    return ValueError(
        f"Expected metrics from which XLA can keep masked steps. Received '{metric.name}', which "
        f"{reason}. Leave out `jit_compile=True`."
    )


def _compiled(model: keras.Model, pairing: Pairing, y_pred: Data) -> Compiled:
    targets = keras.tree.pack_sequence_as(y_pred, pairing.targets)
    return _compat.compiled_metrics(model, targets, y_pred)


def _is_stepwise(metric: keras.Metric, y: Any, output: Any, sums: bool = False) -> bool:
    tails = tuple(y.shape[2:]), tuple(output.shape[2:])
    return _is_plain(metric) or loss_properties.is_stepwise(metric, *tails, sums)


def _is_plain(metric: keras.metrics.Metric) -> bool:
    """Whether it is known to read only the last axis. A user's own may look along time."""
    stock = is_stock(metric) and type(metric) is not keras.metrics.MeanMetricWrapper
    return stock and metric.get_config().get("axis", -1) == -1
