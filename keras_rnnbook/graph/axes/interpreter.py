"""Reads a trace operation by operation, and works out what is known of each tensor."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook.graph.axes.layouts import (
    BATCH,
    TIME,
    Axis,
    AxisError,
    Layout,
    MixingError,
    Size,
    Value,
    Window,
    broadcast,
    fixed_layout,
    free_factors,
    size_of,
)
from keras_rnnbook.graph.axes.resizing import RESIZERS, SHAPE_INPUTS, from_shape
from keras_rnnbook.graph.axes.routes import ROUTERS, slices_of
from keras_rnnbook.graph.axes.sizes import compute_contents
from keras_rnnbook.graph.axes.windows import follow_window, joined_window

RANDOM = re.compile("Random|Multinomial|TruncatedNormal")
_RUNS_PYTHON = re.compile("PyFunc")
_ASSIGNS = re.compile("^Assign|^Resource(Scatter|Apply|Strided)|^LookupTable(Insert|Remove)")
# Of equal time steps, these give the same however many there are.
_INDIFFERENT_TO_LENGTH = ("All", "Any", "Max", "Mean", "Min", "StridedSlice")


class Interpreter:
    """Holds a `Value` for each tensor of a graph. The graph may still be growing.

    Attributes:
        graph: The graph.
        follows_windows: Whether an operation may read a fixed window along time.
    """

    def __init__(self, graph: tf.Graph, follows_windows: bool = False) -> None:
        self.graph = graph
        self.follows_windows = follows_windows
        self._values: dict[str, Value] = {}
        self._operations_read = 0

    def declare(self, tensor: tf.Tensor, value: Value) -> None:
        """Say what is known of a placeholder."""
        self._values[tensor.name] = value

    def values_of(self, tensors: Sequence[Any]) -> list[Value]:
        """Return what is known of some tensors.

        Raises:
            AxisError: If the graph so far has an effect beyond its tensors.
        """
        operations = self.graph.get_operations()
        for operation in operations[self._operations_read :]:
            if operation.outputs and operation.outputs[0].name in self._values:
                continue
            if _ASSIGNS.search(operation.type):
                raise AxisError("it assigns to a variable", is_certain=True)
            if _RUNS_PYTHON.search(operation.type):
                raise AxisError(f"its operation {operation.type} runs Python, which hides its work")
            values = self._read(operation, [self._values[x.name] for x in operation.inputs])
            self._values.update(zip((y.name for y in operation.outputs), values, strict=True))
        self._operations_read = len(operations)
        return [
            self._values[x.name] if tf.is_symbolic_tensor(x) else Value(fixed_layout(np.shape(x)))
            for x in tensors
        ]

    def _read(self, operation: tf.Operation, inputs: list[Value]) -> list[Value]:
        """Return the values of an operation's outputs."""
        if operation.type == "IdentityN":
            return inputs
        if operation.type.endswith("PartitionedCall"):
            return _read_function(operation, "f", inputs)
        if operation.type in ("If", "StatelessIf"):
            return _read_branches(operation, inputs)
        if operation.type in ("While", "StatelessWhile"):
            return _read_loop(operation, inputs)
        contents = compute_contents(operation, inputs)
        if contents is not None:
            return [Value(fixed_layout(x.shape), contents=x) for x in contents]

        fault = next((x.fault for x in inputs if x.fault), None)
        window = Window()
        layouts = [_static_layout(y) for y in operation.outputs]
        try:
            if self.follows_windows:
                windowed = follow_window(operation, lambda x: self._values[x.name])
                if windowed:
                    return [windowed]
            layouts, own_fault = _find_layouts(operation, inputs, is_sound=fault is None)
            window = joined_window(operation.type, inputs)
        except AxisError as error:
            own_fault = error
        reads_steps = any(x.reads_steps for x in inputs) or bool(RANDOM.search(operation.type))
        is_summary = any(x.is_summary for x in inputs)
        if is_summary and any(TIME in free_factors(*layout or ()) for layout in layouts):
            own_fault = MixingError("feeds the sum of a whole sequence into each step")
        if operation.type in ("OnesLike", "ZerosLike") and _is_known(layouts[0]):
            return [Value(layouts[0])]
        if own_fault and not fault:
            fault = _name_operation(operation, own_fault)
        statistics = frozenset().union(*(x.statistics for x in inputs))
        value = Value(None, reads_steps, is_summary, None, fault, window, statistics)
        return [replace(value, layout=layout) for layout in layouts]


def _name_operation(operation: tf.Operation, fault: AxisError) -> AxisError:
    return type(fault)(f"its operation {operation.type} {fault}", fault.is_certain)


def _static_layout(tensor: tf.Tensor) -> Layout | None:
    return None if tensor.shape.rank is None else fixed_layout(tensor.shape.as_list())


def _is_known(layout: Layout | None) -> bool:
    return layout is not None and size_of(*layout) is not None


def _find_layouts(
    operation: tf.Operation, inputs: list[Value], is_sound: bool
) -> tuple[list[Layout | None], AxisError | None]:
    """Return the outputs' layouts, and any fault that leaves them known. Others are raised."""
    kind = operation.type
    is_random = bool(RANDOM.search(kind))
    for i, x in enumerate(inputs):
        if x.holds_sizes and i not in SHAPE_INPUTS.get(kind, (0,) if is_random else ()):
            raise AxisError("takes the length or the batch size for a number", is_certain=True)

    fault = None
    layouts: list[Layout | None]
    if is_random and operation.outputs[0].dtype != tf.uint64 and "GetAlg" not in kind:
        layouts = [_noise_layout(operation, inputs)]
    elif not any(x.free or x.holds_sizes for x in inputs):
        layouts = _complete(operation, inputs, {}, is_sound)
    elif kind in RESIZERS:
        layouts = [RESIZERS[kind](operation, inputs)]
    elif kind in ROUTERS:
        placed, fault = _follow_routes(operation, inputs)
        is_sound = is_sound and all(x.free or not x.holds_sizes for x in inputs[:1])
        layouts = _complete(operation, inputs, placed, is_sound and not fault)
    else:
        raise AxisError("is not known to treat each step alone")
    for layout in layouts:
        free = free_factors(*layout or ())
        if len(free) > len(set(free)):
            raise MixingError("pairs each time step or batch element with the others")
    return layouts, fault


def _noise_layout(operation: tf.Operation, inputs: list[Value]) -> Layout:
    """Return the layout of random numbers. Chunks agree only if each step gets its own."""
    if "Multinomial" in operation.type and not free_factors(inputs[0].axes[1]):
        layout = (inputs[0].axes[0], *from_shape(inputs[1]))
    elif any(x.free for x in inputs) or "Shuffle" in operation.type:
        raise AxisError("is not known to treat each step alone")
    else:
        layout = from_shape(inputs[0])
    if set(free_factors(*layout)) != {BATCH, TIME}:
        raise AxisError("draws noise that is not new for each step of each sequence")
    return layout


def _follow_routes(
    operation: tf.Operation, inputs: list[Value]
) -> tuple[dict[int, Axis], AxisError | None]:
    """Return the axes that reach the outputs, by their place, and any fault in the others."""
    routes = ROUTERS[operation.type](operation, inputs)
    arriving = defaultdict(list)
    touched = set()
    for i, x in enumerate(inputs):
        route = routes[i] if i < len(routes) else {}
        for index, axis in enumerate(x.layout or ()):
            if index in route:
                arriving[route[index]].append(axis)
            else:
                touched.update(free_factors(axis))
    placed = {place: broadcast(axes) for place, axes in arriving.items()}
    if operation.type == "StridedSlice":
        placed |= _single_steps(operation, inputs)
    if touched == {TIME} and not inputs[0].reads_steps:
        sums_zeros = operation.type == "Sum" and operation.inputs[0].op.type == "ZerosLike"
        is_indifferent = operation.type in _INDIFFERENT_TO_LENGTH or sums_zeros
        if is_indifferent and _is_known(_complete(operation, inputs, placed, False)[0]):
            return placed, None
    if not touched:
        return placed, None
    return placed, MixingError(f"works along {(TIME if TIME in touched else BATCH).value}")


def _single_steps(operation: tf.Operation, inputs: list[Value]) -> dict[int, Axis]:
    """Return the axes that a slice `:1` leaves. TensorFlow allows for a size of 0 there."""
    slices = slices_of(operation, inputs).values()
    return {place: () for place, start, *rest in slices if not start and rest == [1, 1]}


def _complete(
    operation: tf.Operation, inputs: list[Value], placed: dict[int, Axis], is_sound: bool
) -> list[Layout | None]:
    """Return the outputs' layouts, with the sizes of the axes that are not yet placed."""

    def fill(layout: Layout | None) -> Layout | None:
        if layout is None:
            return None
        known = {place: axis for place, axis in placed.items() if None not in axis}
        return tuple(known.get(place, axis) for place, axis in enumerate(layout))

    layouts = [fill(_static_layout(y)) for y in operation.outputs]
    can_run = is_sound and placed and all(_is_known(x.layout) for x in inputs)
    if can_run and not all(map(_is_known, layouts)):
        # TensorFlow loses sizes at a reshape. One run on a single step finds them again.
        with suppress(tf.errors.OpError, TypeError, ValueError):
            outputs = _compat.run_operation(operation, list(map(_example, inputs)))
            layouts = [fill(fixed_layout(y.shape)) for y in outputs]
    if placed and None in layouts:
        raise AxisError("gives a tensor of unknown rank")
    return layouts


def _example(x: Value) -> np.ndarray:
    """Return an array that stands for a tensor, for one time step of one batch element."""

    def number(size: Any) -> int:
        return size.count if isinstance(size, Size) else size

    if x.contents is not None:
        return np.reshape([number(entry) for entry in x.contents.flat], x.contents.shape)
    return np.zeros([number(size_of(axis)) for axis in x.axes])


def _read_function(operation: tf.Operation, name: str, inputs: list[Value]) -> list[Value]:
    """Return the outputs of a function that an operation calls on its last inputs."""
    tensors = list(operation.inputs)[len(operation.inputs) - len(inputs) :]
    graph = _compat.called_graph(operation, name, tensors)
    interpreter = Interpreter(graph)
    for tensor, value in zip(graph.inputs, inputs, strict=True):
        interpreter.declare(tensor, value)
    return interpreter.values_of(graph.outputs)


def _either(operation: tf.Operation, condition: Value, a: Value, b: Value) -> Value:
    """Return what is known of a tensor that is one of two, as a condition decides."""
    fault = condition.fault or a.fault or b.fault
    if not fault and (condition.free or condition.holds_sizes or condition.is_summary):
        fault = _name_operation(operation, AxisError("decides for all steps at once", True))
    if not fault and (a.layout != b.layout or a.holds_sizes or b.holds_sizes):
        fault = _name_operation(operation, AxisError("gives tensors whose shapes may differ"))
    if not fault and any(x.statistics or not x.window.is_one_step for x in (a, b)):
        fault = _name_operation(operation, AxisError("takes a window along time"))
    layout = a.layout if a.layout == b.layout else None
    return Value(layout, a.reads_steps or b.reads_steps, a.is_summary or b.is_summary, None, fault)


def _read_branches(operation: tf.Operation, inputs: list[Value]) -> list[Value]:
    condition, *arguments = inputs
    if condition.contents is not None and not condition.holds_sizes:
        name = "then_branch" if condition.contents else "else_branch"
        return _read_function(operation, name, arguments)
    branches = [_read_function(operation, f"{x}_branch", arguments) for x in ("then", "else")]
    return [_either(operation, condition, a, b) for a, b in zip(*branches, strict=True)]


def _read_loop(operation: tf.Operation, inputs: list[Value]) -> list[Value]:
    """Run a loop's body on what is known until that stays the same."""

    def summary(values: list[Value]) -> list[object]:
        return [(x.layout, x.reads_steps, x.is_summary, x.fault is None) for x in values]

    values = [x if x.holds_sizes else replace(x, contents=None) for x in inputs]
    while True:
        (condition,) = _read_function(operation, "cond", values)
        pairs = zip(values, _read_function(operation, "body", values), strict=True)
        merged = [_either(operation, condition, before, after) for before, after in pairs]
        if summary(merged) == summary(values):
            return merged
        values = merged
