"""Finds the graph of a subclassed model or layer by running its `call` on symbolic tensors."""

import re
from contextlib import suppress
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _compat, verification
from keras_rnnbook._types import Nested
from keras_rnnbook.graph.axes.pieces import Piece, TensorFlowFunction, graph_in_pieces
from keras_rnnbook.layers.stock import is_stock_recurrent
from keras_rnnbook.layers.streamable import NotCausalError, Streamable

NOISE_LAYERS = keras.layers.Dropout | keras.layers.GaussianDropout | keras.layers.GaussianNoise
_LONGEST_QUOTE = 200  # The most characters of another error's message that ours repeats.


class UntraceableError(NotCausalError):
    """A `call` cannot be made into a graph. The message gives the reason, as a clause."""


class TracedGraph(NamedTuple):
    """The result of tracing a `call`.

    Attributes:
        graph: A Functional model that does what the `call` does.
        differs_in_training: Whether the `call` does other work in training, which the graph lacks.
    """

    graph: keras.Model
    differs_in_training: bool


def is_undeclared_user_layer(layer: keras.Layer) -> bool:
    """Return whether a layer runs a user's code, and does not declare how that code streams."""
    is_lambda = isinstance(layer, keras.layers.Lambda)
    runs_user_code = is_lambda or _checks.is_user_defined(type(layer).call)
    is_declared = isinstance(layer, Streamable) or getattr(layer, "per_step", False) is True
    return runs_user_code and not is_declared and not is_stock_recurrent(layer)


def has_plain_arguments(node: _compat.Node) -> bool:
    """Return whether a call passes only what a model takes: tensors, `mask` and `training`."""
    only_tensors = all(isinstance(x, keras.KerasTensor) for x in keras.tree.flatten(node.args))
    return only_tensors and len(node.args) == 1 and set(node.kwargs) <= {"mask", "training"}


def reads_ids(operation: object) -> bool:
    """Return whether an operation turns each id of its input into a vector."""
    return isinstance(operation, keras.layers.Embedding) or type(operation).__name__ == "OneHot"


def quote(error: Exception) -> str:
    """Return the line of an error's message that says what went wrong, for use in one of ours."""
    lines = re.sub(r"\x1b\[\d+m", "", str(error)).splitlines()
    causes = [line for line in lines if line and not line.startswith("Exception encountered")]
    return (causes[0] if causes else type(error).__name__)[:_LONGEST_QUOTE]


def finish_building(node: _compat.Node) -> None:
    """Build the layers within a block. One that declares its output's shape has not called them."""
    if all(layer.built for layer in verification.layers_of(node.operation)):
        return
    with suppress(Exception):  # The analysis of the call then says what is wrong.
        keras.Operation.compute_output_spec(node.operation, *node.args, **node.kwargs)


def takes_a_free_size(graph: keras.Model) -> bool:
    """Return whether a traced `call` has taken the None of a free axis for a size."""
    for node in _compat.nodes(graph):
        for name in "newshape", "repeats", "shape", "target_shape":
            sizes = getattr(node.operation, name, ())
            if isinstance(sizes, tuple | list) and any(size is None for size in sizes):
                return True
    return False


def trace(layer: keras.Layer, like: Nested[Any], in_pieces: bool = False) -> TracedGraph:
    """Trace a layer's `call` on inputs with the shapes and dtypes of `like`.

    A trace can miss what the `call` does, so the caller must verify the graph on numbers. With
    `in_pieces`, the `call` may use `tf.*` functions and its own weights.

    Raises:
        UntraceableError: If the `call` fails on symbolic tensors, or uses a variable directly.
    """
    name = _checks.describe(layer)
    if _checks.is_user_defined(type(layer).__call__):
        raise UntraceableError(f"{name} overrides `__call__`. Move that work into `call`.")

    # A value that is computed from a weight outside any layer would be frozen into the graph as a
    # constant. The weights read as NaN during the trace, so that such constants can be recognised.
    float_weights = [w for w in layer.weights if tf.as_dtype(w.dtype).is_floating]
    try:
        with tf.init_scope(), _compat.StatelessScope() as scope:
            for weight in float_weights:
                scope.add_update((weight, tf.fill(weight.shape, tf.cast(np.nan, weight.dtype))))
            inference_graph = _call_symbolically(layer, like, None, in_pieces)
            training_graph = _call_symbolically(layer, like, _compat.INHERITED_TRAINING, in_pieces)
    except Exception as error:
        raise UntraceableError(
            f"the `call` of {name} cannot be traced ({quote(error)}). Write it with layers and "
            "`keras.ops`, and put any `tf.*` work or use of a tensor's size into a layer."
        ) from error

    nodes = _compat.nodes(training_graph) + _compat.nodes(inference_graph)
    arguments = _arguments(nodes)
    assigns_other_variables = len(scope.state_mapping) > len(float_weights)
    if assigns_other_variables or any(map(_comes_from_a_weight, arguments)):
        raise UntraceableError(
            f"the `call` of {name} uses a variable outside any layer. Put that work into a layer "
            "which owns the variable."
        )

    if in_pieces and _constants(inference_graph) != _constants(training_graph):
        raise UntraceableError(f"the `call` of {name} makes other constants each time, as noise.")

    # `if training: x = self.dropout(x)` is no difference, as dropout does nothing in inference.
    if _operations_without_noise(inference_graph) == _operations_without_noise(training_graph):
        return TracedGraph(training_graph, differs_in_training=False)
    return TracedGraph(inference_graph, differs_in_training=True)


def trace_as_built(layer: keras.Layer) -> TracedGraph:
    """Trace a layer on inputs like those of its first call, with a free length if it takes one."""
    like = built_inputs(layer)
    fixed_length = trace(layer, like)
    try:
        specs = _specs_with_free_length(fixed_length.graph)
        # A symbolic call would pass where a real one needs the length, as it does after `Flatten`.
        verification.run_isolated(
            lambda: _call_on_longer_inputs(layer, like, specs, fixed_length.graph.inputs)
        )
        return trace(layer, keras.tree.pack_sequence_as(like, specs))
    except Exception:
        # The layer takes only the length on which it was built.
        return fixed_length


def built_inputs(layer: keras.Layer) -> Nested[tf.TensorSpec]:
    """Return the specs of a layer's first inputs. Keras keeps no dtypes, so all are floats."""
    shapes = _compat.built_shapes(layer)
    if not shapes:
        raise UntraceableError(
            f"{_checks.describe(layer)} has never been called. Call it once, or start it with "
            "`keras.Input(...)`."
        )
    return keras.tree.map_shape_structure(
        lambda shape: tf.TensorSpec((None, *shape[1:]), layer.input_dtype), shapes[0]
    )


def input_names(structure: object) -> list[str]:
    """Return a name for each input: its key, or else `input`, numbered if there are several."""
    names = []
    for path, _ in keras.tree.flatten_with_path(structure):
        if path and isinstance(path[-1], str):
            names.append(path[-1])
        else:
            names.append("_".join(["input", *map(str, path)]))
    return names


def _call_symbolically(
    layer: keras.Layer, like: Nested[Any], training: object, in_pieces: bool
) -> keras.Model:
    """Return the Functional model that the layer's `call` builds from new inputs."""
    flat_inputs = [
        keras.Input(batch_shape=tuple(x.shape), dtype=tf.as_dtype(x.dtype).name, name=name)
        for x, name in zip(keras.tree.flatten(like), input_names(like), strict=True)
    ]
    inputs = keras.tree.pack_sequence_as(like, flat_inputs)
    options = {"training": training} if "training" in _compat.call_parameters(layer) else {}
    if in_pieces:
        return graph_in_pieces(layer, inputs, options)
    return _compat.Functional(inputs, layer.call(inputs, **options), name=layer.name)


def _specs_with_free_length(graph: keras.Model) -> list[tf.TensorSpec]:
    """Return the specs of a graph's inputs, with sequences of any length and with integer ids."""
    nodes = _compat.nodes(graph)
    id_tensors = {id(x) for node in nodes if reads_ids(node.operation) for x in node.args[:1]}
    mask_tensors = {id(node.kwargs.get("mask")) for node in nodes}
    specs = []
    for x in graph.inputs:
        holds_ids = id(x) in id_tensors
        if len(x.shape) == 2 and x.shape[1] != 1:
            is_sequence = holds_ids or id(x) in mask_tensors or len(graph.inputs) == 1
        else:
            is_sequence = len(x.shape) > 2
        shape = (None, None, *x.shape[2:]) if is_sequence else x.shape
        specs.append(tf.TensorSpec(shape, "int32" if holds_ids else x.dtype))
    return specs


def _call_on_longer_inputs(
    layer: keras.Layer,
    structure: Nested[Any],
    specs: list[tf.TensorSpec],
    built: list[keras.KerasTensor],
) -> None:
    """Call a layer on ones. Each size that `specs` leave free is twice that of `built`."""
    inputs = []
    for spec, x in zip(specs, built, strict=True):
        sizes = zip(spec.shape, x.shape, strict=True)
        shape = [size or 2 * (built_size or 1) for size, built_size in sizes]
        inputs.append(tf.ones(shape, spec.dtype))
    with verification.sandbox(layer):
        layer(keras.tree.pack_sequence_as(structure, inputs))


def _arguments(nodes: list[_compat.Node]) -> list[Any]:
    """Return the arguments of some nodes, with those that their pieces hold."""
    held = [node.operation.constants for node in nodes if isinstance(node.operation, Piece)]
    return keras.tree.flatten([held, [(node.args, node.kwargs) for node in nodes]])


def _constants(graph: keras.Model) -> list[bytes]:
    arrays = [x for x in _arguments(_compat.nodes(graph)) if isinstance(x, tf.Tensor | np.ndarray)]
    return [np.asarray(x).tobytes() for x in arrays]


def _comes_from_a_weight(argument: Any) -> bool:
    """Return whether a node's argument is a variable, or holds the NaN of a traced weight."""
    if isinstance(argument, keras.Variable | tf.Variable):
        return True
    if not isinstance(argument, tf.Tensor | np.ndarray):
        return False
    return tf.as_dtype(argument.dtype).is_floating and bool(np.isnan(argument).any())


def _operations_without_noise(graph: keras.Model) -> list[str]:
    """Return a graph's layers and its classes of operation, less noise that follows the mode."""
    operations = []
    for node in _compat.nodes(graph):
        operation = node.operation
        if isinstance(operation, NOISE_LAYERS) and not node.kwargs.get("training"):
            continue
        if isinstance(operation, Piece):  # Each trace makes its own.
            operation = operation.recipe.operation
        identity = id(operation) if isinstance(operation, keras.Layer) else type(operation)
        if isinstance(operation, TensorFlowFunction):
            identity = id(operation.function)
        operations.append(str(identity))
    return sorted(operations)
