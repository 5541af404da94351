"""What `compile` made of the losses and metrics, and the trainer's private hooks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_rnnbook._compat.dispatch import cache_traces
from keras_rnnbook._compat.jit import JitCompileHooks
from keras_rnnbook._compat.tensorflow import function, hidden_from_trace
from keras_rnnbook._types import Data

Step = Callable[[Data], Data]


class LossTerm(NamedTuple):
    """One of the compiled losses."""

    output: int  # its place among the flattened outputs
    loss: keras.losses.Loss
    weight: float
    tracker: keras.metrics.Metric | None
    by_value: bool = False  # whether a NaN in its target drops just that value, not the step


def compiled_losses(model: keras.Model, y: Data, y_pred: Data) -> list[LossTerm] | None:
    """None if some loss scores several outputs together."""
    compiled = model._compile_loss
    if compiled is None:
        return []
    if not compiled.built:
        with hidden_from_trace():
            compiled.build(y, y_pred)
    paths = [path for path, _ in keras.tree.flatten_with_path(y_pred)]
    names = getattr(model, "output_names", None) or []
    trackers = compiled.metrics or [None] * len(compiled._flat_losses)
    terms = []
    for (path, loss, weight, _), tracker in zip(compiled._flat_losses, trackers, strict=True):
        if path not in paths and not (len(path) == 1 and path[0] in names):
            return None
        output = paths.index(path) if path in paths else names.index(path[0])
        terms.append(LossTerm(output, loss, 1.0 if weight is None else weight, tracker))
    return terms


def compile_token(model: keras.Model) -> object:
    """An object that each call of `compile` replaces."""
    return model._compile_config


def has_metrics(model: keras.Model) -> bool:
    return model._compile_metrics is not None


def compiled_metrics(model: keras.Model, y: Data, y_pred: Data) -> list[tuple[int, Any, bool]]:
    """Each metric, after its output's place and before whether it takes sample weights."""
    compiled = model._compile_metrics
    if compiled is None:
        return []
    if not compiled.built:
        with hidden_from_trace():
            compiled.build(y, y_pred)
    # Keras orders a dictionary of outputs by `output_names` where it can, not by key.
    flat = keras.tree.flatten(y_pred)
    order = [next(i for i, x in enumerate(flat) if x is p) for p in compiled._flatten_y(y_pred)]
    return [
        (output, metric, bool(weighted))
        for weighted, groups in enumerate([compiled._flat_metrics, compiled._flat_weighted_metrics])
        for output, group in zip(order, groups, strict=False)
        for metric in (group.metrics if group else [])
    ]


def layer_metrics(operation: object) -> list[keras.Metric]:
    """Those that a layer and the layers within it hold, without those that `compile` made."""
    if not isinstance(operation, keras.Layer):
        return []
    layers = operation._flatten_layers()
    made = ("_loss_tracker", "_compile_metrics")
    compiled = {id(getattr(layer, name, None)) for layer in layers for name in made}
    return [x for layer in layers for x in layer._metrics if id(x) not in compiled]


def compute_loss(model: keras.Model, *data: Data, training: bool) -> tf.Tensor:
    """Calls `model.compute_loss`, which an older override may define without `training`."""
    return model._compute_loss(*data, training=training)


class TrainerHooks(JitCompileHooks):
    """Overrides of private methods of Keras's trainer, for a model that defines the hooks."""

    _complete_batch: Step  # gives a batch as the model's `call` and losses take it
    _check_batch: Step  # adds the run-time checks that XLA would drop from a compiled step
    _check_logs: Step  # and those that can only follow it
    _add_class_weights: Step

    def _maybe_symbolic_build(self: Any, iterator: Any = None, data_batch: Any = None) -> None:
        # Keras averages the replicas' batches here, which fails on several workers.
        strategy = self._distribute_strategy
        parts = (self, self._compile_loss, self._compile_metrics, self.optimizer)
        if strategy is None or all(getattr(part, "built", True) for part in parts):
            return
        if iterator is not None:
            _, _, batches = next(iter(iterator))
            data_batch = strategy.experimental_local_results(next(batches))[0]
        with strategy.scope():
            self._symbolic_build(data_batch=self._complete_batch(data_batch))

    def _autoconvert_optionals(self: Any, step: Step) -> Step:
        # Keras's one function serves all models, in training and in validation, and TensorFlow
        # would take them for one that retraces. Only here is it within reach, to make our own.
        if hasattr(step, "python_function"):
            options = {"jit_compile": self.jit_compile, "reduce_retracing": True}
            step = cache_traces(function(step.python_function, **options))
        return super()._autoconvert_optionals(step)  # type: ignore[misc]

    def _make_function(self: Any, step: Step) -> Step:
        strategy, jit = self.distribute_strategy, self.jit_compile and not self.run_eagerly
        inner = function(step, jit_compile=True, reduce_retracing=True) if jit else step
        workers = isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)

        def checked(data: Data) -> Data:
            data = self._add_class_weights(data) if step == self.train_step else data
            logs = inner(self._check_batch(data))
            logs = self._check_logs(logs) if jit else logs
            # Across workers Keras averages the logs over a first axis, so they need one.
            return keras.tree.map_structure(lambda x: x[None], logs) if workers else logs

        asked, self._jit_compile = self._jit_compile, False
        try:
            run = super()._make_function(tf.autograph.experimental.do_not_convert(checked))  # type: ignore[misc]
        finally:
            self._jit_compile = asked

        def fetching(batches: Any) -> Data:
            # Keras would take three operations for each batch.
            single = isinstance(batches, tf.data.Iterator) and self.steps_per_execution == 1
            return run([next(batches)] if single else batches)

        return fetching
