"""Everything that this library takes from Keras's private parts, in one place."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf
from keras.src.models.functional import Functional

__all__ = ["Functional"]

# Whether `layer(x, training=False)` in a graph outlasts the model's own mode. Older versions note
# every layer's default in that way, and override them all.
GRAPHS_FIX_MODES = tuple(map(int, keras.__version__.split(".")[:2])) >= (3, 16)


def get_mask(x: Any) -> Any:
    return getattr(x, "_keras_mask", None)


def set_mask(x: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    if mask is not None:
        x._keras_mask = mask
    return x


def map_prediction(function: Callable[[tf.Tensor], tf.Tensor], x: tf.Tensor) -> tf.Tensor:
    """Applies `function`, also to the logits that a softmax leaves for the cross-entropy."""
    result = function(x)
    if result is not x and hasattr(x, "_keras_logits"):
        result._keras_logits = function(x._keras_logits)
    return result


def sublayers(layer: keras.layers.Layer, include_self: bool = False) -> list[keras.layers.Layer]:
    return list(layer._flatten_layers(include_self=include_self))


def children(layer: keras.layers.Layer) -> list[keras.layers.Layer]:
    return list(layer._flatten_layers(include_self=False, recursive=False))


def custom_objects(layer: keras.layers.Layer) -> dict[str, type]:
    """The user's own classes in a layer, which need not have been registered."""
    classes = {type(part) for part in sublayers(layer, include_self=True)}
    ours = ("keras.", "keras_rnnbook.")
    return {c.__name__: c for c in classes if not c.__module__.startswith(ours)}


def fresh_copy(layer: keras.layers.Layer, **changes: Any) -> keras.layers.Layer:
    """The same layer with new weights."""
    with keras.saving.custom_object_scope(custom_objects(layer)):
        return type(layer).from_config(layer.get_config() | changes)


def graph_of(layer: Any) -> Any:
    """The Functional model behind a model, or None."""
    return layer if isinstance(layer, Functional) else getattr(layer, "_functional", None)


def input_name(x: keras.KerasTensor) -> str:
    """The name of the input's layer. The tensor's own differs if unnamed, and is lost in saving."""
    return x._keras_history.operation.name


def input_structure(graph: Functional) -> Any:
    return graph._inputs_struct


def output_structure(graph: Functional) -> Any:
    outputs = graph._outputs_struct
    return outputs[0] if isinstance(outputs, list | tuple) and len(outputs) == 1 else outputs


class Node(NamedTuple):
    operation: keras.Operation
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[keras.KerasTensor]


def nodes(graph: Functional) -> list[Node]:
    """The graph's calls, in the order in which Keras makes them."""
    return [
        Node(node.operation, node.arguments.args, node.arguments.kwargs, node.outputs)
        for _, level in sorted(graph._nodes_by_depth.items(), reverse=True)
        for node in level
        if node.operation and not node.is_input
    ]


def built_shapes(layer: keras.layers.Layer) -> list[Any]:
    """The shapes on which a layer or a subclassed model was built."""
    return list((layer._build_shapes_dict or {}).values())


class Term(NamedTuple):
    """One of the compiled losses."""

    output: int  # its place among the flattened outputs
    loss: keras.losses.Loss
    weight: float
    tracker: keras.metrics.Metric | None


def compiled_losses(model: keras.Model, y: Any, y_pred: Any) -> list[Term] | None:
    """None if some loss scores several outputs together."""
    compiled = model._compile_loss
    if compiled is None:
        return []
    if not compiled.built:
        compiled.build(y, y_pred)
    paths = [path for path, _ in keras.tree.flatten_with_path(y_pred)]
    names = getattr(model, "output_names", None) or []
    trackers = compiled.metrics or [None] * len(compiled._flat_losses)
    terms = []
    for (path, loss, weight, _), tracker in zip(compiled._flat_losses, trackers, strict=True):
        if path not in paths and not (len(path) == 1 and path[0] in names):
            return None
        output = paths.index(path) if path in paths else names.index(path[0])
        terms.append(Term(output, loss, 1.0 if weight is None else weight, tracker))
    return terms


def has_metrics(model: keras.Model) -> bool:
    return model._compile_metrics is not None


def compiled_metrics(model: keras.Model, y: Any, y_pred: Any) -> list[tuple[int, Any, bool]]:
    """Each metric, after its output's place and before whether it takes sample weights."""
    compiled = model._compile_metrics
    if compiled is None:
        return []
    if not compiled.built:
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


def compute_loss(model: keras.Model, *data: Any, training: bool) -> tf.Tensor:
    """Calls `model.compute_loss`, which an older override may define without `training`."""
    return model._compute_loss(*data, training=training)


class TrainerHooks:
    """Overrides of private methods of Keras's trainer, for a model that defines the two hooks."""

    def _example(self, data: Any) -> Any:
        """A batch as the model's `call` and losses take it."""
        raise NotImplementedError

    def _checked_batch(self, data: Any) -> Any:
        """The batch, after run-time checks that XLA would drop from a compiled step."""
        raise NotImplementedError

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
            self._symbolic_build(data_batch=self._example(data_batch))

    def _autoconvert_optionals(self: Any, step: Any) -> Any:
        # TensorFlow counts traces by code object, so it would add up those of training, validation
        # and every other model, and warn of retracing. Only here is Keras's function within reach.
        if hasattr(step, "python_function"):
            step._key_for_call_stats = step.python_function
        return super()._autoconvert_optionals(step)  # type: ignore[misc]

    def _make_function(self: Any, step: Callable[[Any], Any]) -> Any:
        strategy, jit = self.distribute_strategy, self.jit_compile and not self.run_eagerly
        inner = step
        if jit:
            inner = tf.function(step, autograph=False, jit_compile=True, reduce_retracing=True)
        workers = isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)

        def checked(data: Any) -> Any:
            logs = inner(self._checked_batch(data))
            # Across workers Keras averages the logs over a first axis, so they need one.
            return keras.tree.map_structure(lambda x: x[None], logs) if workers else logs

        asked, self._jit_compile = self._jit_compile, False
        try:
            return super()._make_function(tf.autograph.experimental.do_not_convert(checked))  # type: ignore[misc]
        finally:
            self._jit_compile = asked
