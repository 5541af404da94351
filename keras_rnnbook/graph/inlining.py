"""Decides whether a user's code joins the flat graph as several calls, or runs as it is written."""

from typing import Any

import keras

from keras_rnnbook import _compat
from keras_rnnbook._types import Config
from keras_rnnbook.graph import analysis, tracing
from keras_rnnbook.graph.axes import AxisError
from keras_rnnbook.graph.axes.pieces import OneOutput, Piece
from keras_rnnbook.graph.axes.static_lengths import check_static_lengths
from keras_rnnbook.graph.calls import (
    Call,
    Signal,
)


def graph_to_inline(node: _compat.Node) -> keras.Model | None:
    """Return the graph of a user's code, or None if that code must or may run as it is written."""
    layer = node.operation
    call = as_call(node)
    # A block's graph names the states of its layers, and a vector may yet prove a waveform.
    reads_sequence = any(x.is_sequence for x in call.inputs)
    adds_an_axis = len(node.outputs[0].shape) > len(call.inputs[0].shape)
    is_block = bool(_compat.children(layer))
    prefers_graph = is_block or _drops_an_axis(node) or (adds_an_axis and not reads_sequence)
    if not prefers_graph and (
        analysis.reads_masks(layer)
        or analysis.needs_no_state(call)
        or analysis.reads_a_window(call)
    ):
        return None
    try:
        with _compat.watching_variables() as borrowed:
            functional, differs_in_training = tracing.trace(layer, node.args[0])
    except tracing.UntraceableError:
        return _graph_in_pieces(node)
    if not is_block and borrowed:
        return None  # The graph would hold another layer's weight as a constant.
    if tracing.takes_a_free_size(functional) or (differs_in_training and not prefers_graph):
        return None
    # A graph holds one mode, and does not tell a tensor's shape from its values.
    may_lose = differs_in_training or any(map(_reads_only_a_shape, _compat.nodes(functional)))
    if (may_lose or layer.activity_regularizer) and analysis.needs_no_state(call):
        return None
    return None if find_length_branch(call) else functional


def _graph_in_pieces(node: _compat.Node) -> keras.Model | None:
    """Return the graph of code that uses weights or TensorFlow, if it streams in no other way."""
    layer, call = node.operation, as_call(node)
    if analysis.reads_masks(layer) or analysis.runs_as_written(call):
        return None
    try:
        with _compat.watching_variables() as variables:
            functional, differs_in_training = tracing.trace(layer, node.args[0], in_pieces=True)
    except tracing.UntraceableError:
        return None
    if set(map(id, variables)) - {id(weight.value) for weight in layer.weights}:
        return None  # The graph would hold another layer's weight as a constant.
    nodes = _compat.nodes(functional)
    has_own_rule = [
        isinstance(x.operation, keras.Layer) and type(x.operation) is not Piece for x in nodes
    ]
    if differs_in_training or tracing.takes_a_free_size(functional) or not any(has_own_rule):
        return None
    # Otherwise the layer is refused as a whole, under the name that its author knows.
    others = [as_call(x) for x, has_rule in zip(nodes, has_own_rule, strict=True) if not has_rule]
    streams = all(analysis.needs_no_state(x) or analysis.reads_a_window(x) for x in others)
    return functional if streams and not find_length_branch(call) else None


def windows_of_outputs(node: _compat.Node) -> list[OneOutput]:
    """Return a layer for each of several outputs, if each reads a window, as in an STFT."""
    operation = node.operation
    if len(node.outputs) < 2 or node.kwargs or len(keras.tree.flatten(node.args)) > 1:
        return []
    if isinstance(operation, keras.Layer) and not tracing.is_undeclared_user_layer(operation):
        return []
    if not isinstance(node.args[0], keras.KerasTensor) or analysis.runs_as_written(as_call(node)):
        return []
    parts = [OneOutput(operation, i) for i in range(len(node.outputs))]
    calls = (make_call(part, node.args, {}) for part in parts)
    return parts if all(map(analysis.reads_a_window, calls)) else []


def find_length_branch(call: Call) -> AxisError | None:
    """Return the fault of code that branches on the length. A graph would hold just one branch."""
    try:
        check_static_lengths(call)
        if "training" in _compat.call_parameters(call.operation):
            check_static_lengths(call, training=True)
    except AxisError as error:
        return error
    return None


def as_call(node: _compat.Node) -> Call:
    """Return a node as a call of its own, which can be traced before the graph is annotated."""
    return make_call(node.operation, node.args, node.kwargs)


def make_call(operation: keras.Operation, args: Any, kwargs: Config) -> Call:
    """Return a call of its own, whose inputs are sequences if their shapes say so."""

    def to_signal(x: Any) -> Any:
        if not isinstance(x, keras.KerasTensor):
            return x
        return Signal(
            x.name, tuple(x.shape), x.dtype, is_sequence=len(x.shape) > 2 or x.shape[1:] == (None,)
        )

    args, kwargs = keras.tree.map_structure(to_signal, (args, kwargs))
    return Call(operation, operation.name, args, kwargs, outputs=[])


def _reads_only_a_shape(node: _compat.Node) -> bool:
    return type(node.operation).__name__ in ("FullLike", "OnesLike", "ZerosLike")


def _drops_an_axis(node: _compat.Node) -> bool:
    first_input = keras.tree.flatten(node.args[0])[0]
    return len(node.outputs[0].shape) < len(first_input.shape)
