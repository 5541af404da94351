"""What `compile` has made of a model's losses and metrics."""

from typing import NamedTuple

import keras
import tensorflow as tf

from keras_rnnbook._compat.tracing import hidden_from_trace
from keras_rnnbook._types import Data


class LossTerm(NamedTuple):
    """One of the compiled losses."""

    output: int  # its index among the flattened outputs
    loss: keras.losses.Loss
    weight: float
    tracker: keras.metrics.Metric | None  # which logs it, if the model has several losses
    by_value: bool = False  # whether a NaN in its target drops just that value, not the time step


def compiled_losses(model: keras.Model, y: Data, y_pred: Data) -> list[LossTerm] | None:
    """Return the model's losses, or None if one of them scores several outputs together."""
    compiled = model._compile_loss
    if compiled is None:
        return []
    _ensure_built(compiled, y, y_pred)
    output_paths = [path for path, _ in keras.tree.flatten_with_path(y_pred)]
    output_names = getattr(model, "output_names", None) or []
    trackers = compiled.metrics or [None] * len(compiled._flat_losses)
    terms = []
    for (path, loss, weight, _), tracker in zip(compiled._flat_losses, trackers, strict=True):
        if path in output_paths:
            output = output_paths.index(path)
        elif len(path) == 1 and path[0] in output_names:
            output = output_names.index(path[0])
        else:
            return None
        terms.append(LossTerm(output, loss, 1.0 if weight is None else weight, tracker))
    return terms


def compiled_metrics(
    model: keras.Model, y: Data, y_pred: Data
) -> list[tuple[int, keras.Metric, bool]]:
    """Return, for each metric, its output's index, the metric, and whether it is weighted."""
    compiled = model._compile_metrics
    if compiled is None:
        return []
    _ensure_built(compiled, y, y_pred)
    # Keras orders a dictionary of outputs by `output_names` where it can, not by key.
    flat_ids = [id(output) for output in keras.tree.flatten(y_pred)]
    outputs = [flat_ids.index(id(output)) for output in compiled._flatten_y(y_pred)]
    groups_by_weighting = {False: compiled._flat_metrics, True: compiled._flat_weighted_metrics}
    metrics = []
    for is_weighted, groups in groups_by_weighting.items():
        for output, group in zip(outputs, groups, strict=False):
            if group:
                metrics += [(output, metric, is_weighted) for metric in group.metrics]
    return metrics


def _ensure_built(compiled: keras.Loss | keras.Metric, y: Data, y_pred: Data) -> None:
    if not compiled.built:
        with hidden_from_trace():
            compiled.build(y, y_pred)


def compile_token(model: keras.Model) -> object:
    """Return an object that each call of the model's `compile` replaces."""
    return model._compile_config


def has_metrics(model: keras.Model) -> bool:
    """Return whether the model was compiled with any metrics."""
    return model._compile_metrics is not None


def layer_metrics(operation: object) -> list[keras.Metric]:
    """Return the metrics that a layer and those within it hold, without those from `compile`."""
    if not isinstance(operation, keras.Layer):
        return []
    layers = operation._flatten_layers()
    from_compile = set()
    for layer in layers:
        from_compile.add(id(getattr(layer, "_loss_tracker", None)))
        from_compile.add(id(getattr(layer, "_compile_metrics", None)))
    return [x for layer in layers for x in layer._metrics if id(x) not in from_compile]


def compute_loss(model: keras.Model, *data: Data, training: bool) -> tf.Tensor:
    """Call `model.compute_loss`, which an older override may define without `training`."""
    return model._compute_loss(*data, training=training)


def set_lower_is_better(metric: keras.Metric) -> None:
    """Tell callbacks such as `EarlyStopping` that the metric is to be minimised."""
    metric._direction = "down"
