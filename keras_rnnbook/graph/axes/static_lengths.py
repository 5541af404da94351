"""Finds Python code that branches on the static length, which a trace with a free one hides."""

from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_rnnbook import _compat, verification
from keras_rnnbook._types import Config
from keras_rnnbook.graph.axes.layouts import AxisError
from keras_rnnbook.graph.calls import Call, Signal, substitute
from keras_rnnbook.graph.redirection import redirect_inner_calls, redirectable_copy
from keras_rnnbook.layers.streamable import Streamable

# They have many divisors, for code that cuts frames. They rise, so that a Python loop over the
# steps shows before it runs for millions of them.
_LENGTHS = (12, 480, 3_225_600)
_SPARE_LENGTH = 30_720  # for code that refuses one of those
_MEASURES = ("Rank", "Shape", "ShapeN", "Size")
_AXIS_ARGUMENTS = ("axis", "dimension", "perm", "reduction_indices")


class _Outline(NamedTuple):
    """What a trace does, without its sizes."""

    work: list[object]
    empty_tensors: int


def check_static_lengths(call: Call, training: bool = False) -> None:
    """Raise an `AxisError` if a user's code does other work on a long sequence than on a short."""
    if not any(x.is_sequence for x in call.inputs):
        return
    if not verification.contains_user_code(call.operation):
        return
    operation = redirectable_copy(call.operation)
    outlines: dict[int, _Outline] = {}
    for length in (*_LENGTHS, _SPARE_LENGTH):
        if len(outlines) == len(_LENGTHS):
            break
        # Code that raises at a length does so in the model too.
        with suppress(Exception):
            outlines[length] = _trace(call, operation, length, training)
        for short, long in pairwise(sorted(outlines)):
            if outlines[short].empty_tensors > outlines[long].empty_tensors:
                del outlines[short]  # It holds no window, and TensorFlow then leaves work out.
            elif outlines[short].work != outlines[long].work:
                reason = f"its Python code does other work on {long} steps than on {short}"
                raise AxisError(reason, is_certain=True)


def _trace(call: Call, operation: keras.Operation, length: int, training: bool) -> _Outline:
    """Return the outline of a call on sequences of this static length."""
    sources: list[tf.Tensor] = []
    inner_layers: list[object] = []

    def source(dtype: str, shape: Any) -> tf.Tensor:
        sources.append(tf.compat.v1.placeholder(dtype, shape))
        return sources[-1]

    def for_signal(x: Signal) -> tf.Tensor:
        later = (length, *x.shape[2:]) if x.is_sequence else x.shape[1:]
        return source(x.dtype, (x.shape[0] or 2, *later) if x.shape else ())

    def symbolic(x: Any) -> Any:
        return keras.KerasTensor(x.shape, x.dtype.name) if tf.is_tensor(x) else x

    def inner_call(layer: keras.Layer, first: Any, options: Config) -> Any:
        has_own_rule = isinstance(layer, Streamable)
        if not has_own_rule:
            return layer(first, **options)
        # How its loop is written out depends on the length, and its own rule answers for that.
        inner_layers.append(id(layer))
        options = {name: x for name, x in options.items() if name not in ("mask", "training")}
        first, options = keras.tree.map_structure(symbolic, (first, options))
        specs = layer.compute_output_spec(first, **options)
        return keras.tree.map_structure(lambda y: source(y.dtype, y.shape), specs)

    def trace() -> _Outline:
        scope = _compat.StatelessScope(initialize_variables=False)
        with scope, _compat.scratch_graph() as graph, redirect_inner_calls(inner_call):
            args, kwargs = substitute((call.args, call.kwargs), for_signal)
            is_layer = isinstance(operation, keras.Layer)
            if is_layer and "training" in _compat.call_parameters(operation):
                kwargs["training"] = training
            outputs = keras.tree.flatten(operation(*args, **kwargs))
        tensors = [y for x in graph.get_operations() for y in x.outputs]
        empty_tensors = sum(y.shape.num_elements() == 0 for y in tensors)
        return _Outline([inner_layers, *_work(graph, sources, outputs)], empty_tensors)

    return verification.run_isolated(trace)


def _work(graph: tf.Graph, sources: list[tf.Tensor], outputs: list[Any]) -> list[object]:
    """Return the operations on the inputs and the weights, each with what it reads.

    Those that make constants are left out, as TensorFlow makes large ones in another way.
    """
    handles = [x for x in graph.internal_captures if x.dtype == tf.resource]
    numbers = {x.name: i for i, x in enumerate([*sources, *handles])}
    entries: list[object] = []
    for operation in graph.get_operations():
        if operation.type in _MEASURES or not any(x.name in numbers for x in operation.inputs):
            continue
        reads = [numbers.get(x.name, _setting(operation, x)) for x in operation.inputs]
        entries.append((operation.type, reads))
        for y in operation.outputs:
            numbers[y.name] = len(numbers)
    return [*entries, [numbers.get(y.name) for y in outputs if tf.is_symbolic_tensor(y)]]


def _setting(operation: tf.Operation, x: tf.Tensor) -> str | None:
    """Return the value of a constant factor or axis. Other constants may follow the length."""
    is_axis = x is operation.inputs[-1] and operation.op_def.input_arg[-1].name in _AXIS_ARGUMENTS
    is_factor = x.dtype.is_floating and x.shape.rank == 0
    return str(tf.get_static_value(x)) if is_axis or is_factor else None
