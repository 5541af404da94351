"""Traces one call of a graph, and finds what it does to the batch and to time."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_rnnbook import _checks, _compat, verification
from keras_rnnbook._types import Config
from keras_rnnbook.engines import StaticUnrollPolicy, use_policy
from keras_rnnbook.graph.axes import (
    BATCH,
    RANDOM,
    TIME,
    Axis,
    AxisError,
    Interpreter,
    Layout,
    Value,
    Window,
    fixed_layout,
    free_factors,
    static_shape,
)
from keras_rnnbook.graph.calls import Call, Signal, substitute
from keras_rnnbook.graph.redirection import redirect_inner_calls, redirectable_copy
from keras_rnnbook.graph.timing import window_of
from keras_rnnbook.graph.tracing import quote
from keras_rnnbook.layers.recurrent import Recurrent, get_recurrence
from keras_rnnbook.layers.streamable import Streamable

SEQUENCE: Layout = ((BATCH,), (TIME,))  # how the layout of a sequence starts


class InnerCall(NamedTuple):
    """A call that a block makes of a layer with a memory.

    Attributes:
        layout: The layout of the layer's first input, `(rows, steps, ...)`.
        along_time: The call on signals of its own if those steps are time steps, or else None.
    """

    layout: Layout
    along_time: Call | None


class Trace(NamedTuple):
    """The result of tracing a call.

    Attributes:
        outputs: What is known of each output.
        inner_calls: The calls of layers with a memory, in order.
        operations: The type of each TensorFlow operation.
        borrowed: The trainable variables that it reads and does not own, as through a closure.
    """

    outputs: list[Value]
    inner_calls: list[InnerCall]
    operations: list[str]
    borrowed: list[tf.Variable]


def value_of(signal: Signal) -> Value:
    """Return what is known of a signal that starts with the batch axis, and then with any time."""
    leading = SEQUENCE[: min(1 + signal.is_sequence, len(signal.shape))]
    return Value(leading + fixed_layout(signal.shape[len(leading) :]), signal.is_sequence)


def trace_call(
    call: Call,
    inputs: Sequence[Value] | None = None,
    training: bool = False,
    masked: bool = False,
    copy: keras.Operation | None = None,
    follows_windows: bool = False,
) -> Trace:
    """Trace a call with a free batch size and a free length.

    Args:
        call: The call.
        inputs: What is known of each of its inputs. By default that follows from the signals.
        training: The mode.
        masked: Whether each sequence carries a Keras mask.
        copy: A redirectable copy of the call's operation, if there is one already.
        follows_windows: Whether the call may read a fixed window along time.

    Raises:
        AxisError: If an output may mix time steps or batch elements, or the call cannot be traced.
    """
    operation = redirectable_copy(call.operation) if copy is None else copy
    if masked:
        operation = _compat.mask_accepting_view(operation)
    values = dict(zip(call.inputs, inputs or map(value_of, call.inputs), strict=True))

    def run(tracer: _Tracer) -> Any:
        tensors = {x: tracer.placeholder(value, x.dtype) for x, value in values.items()}
        for x, value in values.items():
            if masked and value.axes[:2] == SEQUENCE:
                mask = Value(value.axes[: max(value.rank - 1, 2)], reads_steps=True)
                _compat.set_mask(tensors[x], tracer.placeholder(mask, "bool"))
        args, kwargs = substitute((call.args, call.kwargs), tensors.__getitem__)
        if isinstance(operation, keras.Layer) and "training" in _compat.call_parameters(operation):
            kwargs["training"] = training
        return operation(*args, **kwargs)

    return _trace(run, getattr(call.operation, "weights", []), training, follows_windows)


def trace_function(function: Callable[[tf.Tensor], tf.Tensor], x: Value, dtype: str) -> Trace:
    """Trace a function of one tensor, such as an activation, as `trace_call` does a call."""
    return _trace(lambda tracer: function(tracer.placeholder(x, dtype)), [], training=False)


def reads_masks(operation: keras.Operation) -> bool:
    """Return whether a user's code within an operation takes a mask."""
    for layer in verification.layers_of(operation):
        function = layer.function if isinstance(layer, keras.layers.Lambda) else layer.call
        if _checks.is_user_defined(function) and "mask" in inspect.signature(function).parameters:
            return True
    return False


def is_plain(value: Value) -> bool:
    """Return whether a tensor starts with the batch axis, and then with any time axis."""
    leading = 2 if TIME in value.free else 1
    return (value.layout or ())[:leading] == SEQUENCE[:leading]


def trace_window(call: Call) -> Value:
    """Return what is known of the one output of a call that reads several steps of one sequence.

    It is either a sequence that reads a window, or is computed from one statistic over time.

    Raises:
        AxisError: If it is neither, or the call does other work in training.
    """
    x = call.inputs[0]
    if len(call.inputs) > 1 or not x.is_sequence or reads_masks(call.operation):
        raise AxisError("it reads more than one sequence")
    sequence = replace(value_of(x), window=Window(is_input=True))
    operations = []
    for mode in False, True:
        trace = trace_call(call, [sequence], mode, follows_windows=True)
        operations.append(trace.operations)
    if operations[0] != operations[1] or any(map(RANDOM.search, operations[0])):
        raise AxisError("it reads several steps, and is random or does other work in training")
    if trace.borrowed:
        raise AxisError("it reads several steps, and another layer's weights")
    y, *others = trace.outputs
    # An axis such as `(TIME, 2)` has two steps for each window.
    is_sequence = y.axes[:1] == ((BATCH,),) and y.rank > 1 and y.axes[1][:1] == (TIME,)
    if y.rank == 2 and y.axes[1] != (TIME,) and any(z.shape[1:] != (None,) for z in call.outputs):
        is_sequence = False  # It flattens a declared length into a vector.
    is_statistic = len(y.statistics) == 1 and is_plain(y)
    if others or not (is_statistic or (is_sequence and None not in y.axes[1])):
        raise AxisError("it returns neither one sequence nor one statistic")
    return y


def check_outputs(trace: Trace) -> None:
    """Raise an `AxisError` unless each output has the plain layout."""
    if not all(map(is_plain, trace.outputs)):
        raise AxisError("it does not return the batch on axis 0 and the same time steps on axis 1")


def needs_no_state(call: Call) -> bool:
    """Return whether a call's operations show that it can simply be made on each chunk."""
    try:
        trace = trace_call(call)
        check_outputs(trace)
    except AxisError:
        return False
    return not any(inner.along_time for inner in trace.inner_calls)


def runs_as_written(call: Call) -> bool:
    """Return whether a call's operations show that it streams without being taken apart."""
    try:
        trace = trace_call(call)
        check_outputs(trace)
    except AxisError:
        with suppress(AxisError):
            trace_window(call)
            return True
        return False
    windows = [window_of(x.along_time.operation) for x in trace.inner_calls if x.along_time]
    return all(window.stride == 1 for window in windows if window)


def reads_a_window(call: Call) -> bool:
    """Return whether a call's operations show that it reads a fixed window along time."""
    try:
        return not trace_window(call).statistics
    except AxisError:
        return False


def _trace(
    run: Callable[["_Tracer"], Any],
    weights: Sequence[keras.Variable],
    training: bool,
    follows_windows: bool = False,
) -> Trace:
    def trace() -> Trace:
        scope = _compat.StatelessScope(initialize_variables=False)
        with scope, _compat.scratch_graph() as graph, use_policy(StaticUnrollPolicy()):
            tracer = _Tracer(Interpreter(graph, follows_windows), training)
            try:
                with (
                    redirect_inner_calls(tracer.inner_call),
                    _compat.watching_variables() as variables,
                ):
                    tensors = keras.tree.flatten(run(tracer))
            except Exception as error:  # A user's code may raise anything.
                cause = f"it cannot be traced for any batch size and length ({quote(error)})"
                raise tracer.fault or AxisError(cause) from error
            outputs = tracer.interpreter.values_of(tensors)
            # Later layers read the mask of an output too.
            masks = [mask for mask in map(_compat.get_mask, tensors) if mask is not None]
            checked = outputs + tracer.interpreter.values_of(masks)
        if any(id(weight) in scope.state_mapping for weight in weights):
            raise AxisError("it assigns to a variable", is_certain=True)
        _raise_faults(checked)
        own = {id(weight.value) for weight in weights}
        borrowed = [variable for variable in variables if id(variable) not in own]
        return Trace(
            outputs, tracer.inner_calls, [x.type for x in graph.get_operations()], borrowed
        )

    return verification.run_isolated(trace)


def _raise_faults(values: Sequence[Value]) -> None:
    for value in values:
        if value.fault:
            raise value.fault
        if value.holds_sizes:
            raise AxisError("it passes the length or the batch size on as a number", True)


class _Tracer:
    """Follows a trace, and stands in for the layers with a memory that are called in it.

    Attributes:
        fault: The error of an inner call. Keras rewrites an error on its way out of a layer.
    """

    def __init__(self, interpreter: Interpreter, training: bool) -> None:
        self.interpreter = interpreter
        self.inner_calls: list[InnerCall] = []
        self.fault: AxisError | None = None
        self._training = training

    def placeholder(self, value: Value, dtype: str) -> tf.Tensor:
        """Return a new tensor of which this much is known."""
        tensor = tf.compat.v1.placeholder(dtype, static_shape(value.axes))
        self.interpreter.declare(tensor, value)
        return tensor

    def inner_call(self, layer: keras.Layer, first: Any, options: Config) -> Any:
        """Note a call of a layer with a memory, and return tensors that stand for its outputs."""
        try:
            return self._inner_call(layer, first, options)
        except AxisError as error:
            self.fault = error
            raise

    def _inner_call(self, layer: keras.Layer, first: Any, options: Config) -> Any:
        name = _checks.describe(layer)
        if self.interpreter.follows_windows:
            if isinstance(layer, Streamable):
                raise AxisError(f"it both reads a window of steps and calls {name}")
            return layer(first, **options)
        if tf.compat.v1.get_default_graph() is not self.interpreter.graph:
            raise AxisError(f"it calls {name} within a branch or a loop")
        tensors = list(filter(tf.is_tensor, keras.tree.flatten((first, options))))
        values = self.interpreter.values_of(tensors)
        _raise_faults(values)
        for tensor, value in zip(tensors, values, strict=True):
            tensor.set_shape(static_shape(value.axes))
        rows, steps, *_ = layout = values[0].axes
        is_along_time = steps == (TIME,) and BATCH in rows and None not in rows

        if not (is_along_time or isinstance(layer, Recurrent)):
            self.inner_calls.append(InnerCall(layout, None))
            return layer(first, **options)  # Its operations show whether it keeps the rows apart.
        for value in values:
            later_axes = value.axes[1 + (is_along_time and value.axes[1:2] == (steps,)) :]
            if value.axes[0] != rows or free_factors(*later_axes):
                raise AxisError(f"it gives {name} steps or rows that mix time with the batch", True)
            if is_along_time and value.is_summary:
                raise AxisError(f"it starts {name} from the sum of a whole sequence", True)
        if is_along_time and options.get("training") and not self._training and _has_noise(layer):
            raise AxisError(f"it calls {name} with `training=True`, and so with a dropout mask")

        if not is_along_time and verification.contains_user_code(layer):
            self._check_rows_stay_apart(layer, first, options)

        def symbolic(x: Any) -> Any:
            return keras.KerasTensor(x.shape, x.dtype.name) if tf.is_tensor(x) else x

        first, options = keras.tree.map_structure(symbolic, (first, options))
        specs = layer.compute_output_spec(first, **_accepted_options(layer, options))
        call = _make_call(layer, first, options, specs) if is_along_time else None
        self.inner_calls.append(InnerCall(layout, call))
        merged = reduce(_merge_flags, values)
        return keras.tree.map_structure(
            lambda y: self.placeholder(_output_value(merged, rows, y, is_along_time), y.dtype),
            specs,
        )

    def _check_rows_stay_apart(self, layer: keras.Layer, first: Any, options: Config) -> None:
        """Trace a user's recurrent layer, whose rows are time steps. Two of its steps show all."""
        start = keras.tree.map_structure(lambda x: x[:, :2], first)
        outputs = layer(start, **{name: x for name, x in options.items() if name != "mask"})
        _raise_faults(self.interpreter.values_of(keras.tree.flatten(outputs)))


def _merge_flags(a: Value, b: Value) -> Value:
    reads_steps = a.reads_steps or b.reads_steps
    return replace(a, reads_steps=reads_steps, is_summary=a.is_summary or b.is_summary)


def _output_value(inputs: Value, rows: Axis, y: keras.KerasTensor, is_along_time: bool) -> Value:
    """Return what is known of an inner call's output. Only its time axis has no fixed size."""
    if not is_along_time:
        return replace(inputs, layout=(rows, *fixed_layout(y.shape[1:])), contents=None)
    if y.shape[1:2] == (None,):
        return Value((rows, (TIME,), *fixed_layout(y.shape[2:])), reads_steps=True)
    return Value((rows, *fixed_layout(y.shape[1:])), reads_steps=True, is_summary=True)


def _has_noise(layer: keras.Layer) -> bool:
    if not isinstance(layer, Recurrent):
        return False
    width = keras.tree.flatten(_compat.built_shapes(layer)[0])[-1]
    return bool(get_recurrence(layer).get_noise_sources(width))


def _accepted_options(layer: keras.Layer, options: Config) -> Config:
    """Return the options without a mask or a mode that the layer does not take."""
    refused = {"mask", "training"}.difference(_compat.call_parameters(layer))
    return {name: x for name, x in options.items() if name not in refused}


def _make_call(layer: keras.Layer, first: Any, options: Config, outputs: Any) -> Call:
    """Return an inner call as if it were the first of a model, with its rows as the batch."""

    def to_signal(x: Any) -> Any:
        if not isinstance(x, keras.KerasTensor):
            return x
        signal = Signal(layer.name, tuple(x.shape), x.dtype, x.shape[1:2] == (None,))
        signal.aligned_with = signal.depends_on = {signal} if signal.is_sequence else set()
        return signal

    options = {name: x for name, x in options.items() if name != "training"}
    first, options, outputs = keras.tree.map_structure(to_signal, (first, options, outputs))
    return Call(layer, layer.name, (first,), options, keras.tree.flatten(outputs))
