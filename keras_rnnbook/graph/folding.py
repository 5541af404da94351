"""Joins the calls between which a sequence is not `(batch, time, ...)` into one block.

A graph may fold time into the batch to run a layer along each frame, or move the bands there to
run one along time. The rules for single calls know only the plain layout, but `TracedRule` can
judge the block that leaves it and regains it.
"""

from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Shape, Tensors
from keras_rnnbook.graph import analysis
from keras_rnnbook.graph.axes import BATCH, TIME, AxisError, Layout, Size, Value, regroup, size_of
from keras_rnnbook.graph.calls import Call, Signal, Signals, substitute
from keras_rnnbook.graph.flat_graph import Graph
from keras_rnnbook.graph.operations import is_per_step, is_stock
from keras_rnnbook.layers.stock import is_stock_recurrent
from keras_rnnbook.layers.streamable import NotCausalError, Streamable

# The stock layers and operations that can move time from axis 1 without working along it.
_MOVE_AXES = "Einsum ExpandDims Moveaxis Permute Rearrange Reshape Stack Swapaxes Transpose"


class FoldedCalls(keras.Layer):
    """Makes some calls of a graph, for any batch size and length.

    Args:
        calls: The calls, in order.
        inputs: The signals that they read from other calls.
        outputs: The signals that other calls read from them.
        reshapes: For each call that reshapes to declared sizes, the layout of its output.
        name: The name of the layer.
    """

    def __init__(
        self,
        calls: list[Call],
        inputs: Signals,
        outputs: Signals,
        reshapes: dict[Call, Layout],
        name: str,
    ) -> None:
        super().__init__(name=name.replace("/", "_"), autocast=False)
        self.supports_masking = True
        self.parts = [call.operation for call in calls if isinstance(call.operation, keras.Layer)]
        # Signals of its own keep a copy of this layer from copying the rest of the graph.
        everything = [*inputs, *(y for call in calls for y in call.outputs)]
        own = {x: Signal(x.name, x.shape, x.dtype, x.is_sequence) for x in everything}.__getitem__
        steps = []
        for call in calls:
            args, kwargs, results = substitute((call.args, call.kwargs, call.outputs), own)
            steps.append(
                (Call(call.operation, call.name, args, kwargs, results), reshapes.get(call))
            )
        self._program = _compat.Untracked((steps, [*map(own, inputs)], [*map(own, outputs)]))
        self.built = True

    def call(self, xs: Tensors, training: bool | None = None) -> Tensors:
        steps, inputs, outputs = self._program.value
        tensors = dict(zip(inputs, xs, strict=True))
        sequence = next(x for signal, x in tensors.items() if signal.is_sequence)
        free_sizes: Any = dict(zip((BATCH, TIME), keras.ops.shape(sequence), strict=False))
        for call, layout in steps:
            args, kwargs = substitute((call.args, call.kwargs), tensors.__getitem__)
            if layout is not None:
                shape = [prod(free_sizes.get(factor, factor) for factor in x) for x in layout]
                results = tf.reshape(tf.cast(tensors[call.inputs[0]], call.outputs[0].dtype), shape)
            else:
                if _takes_training(call.operation) and kwargs.get("training") is None:
                    kwargs["training"] = training
                results = call.operation(*args, **kwargs)
            tensors.update(zip(call.outputs, keras.tree.flatten(results), strict=True))
        return [tensors[y] for y in outputs]

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        return None  # The outputs have the masks that the calls have left on them.


def join_folded_calls(graph: Graph) -> Iterator[Call]:
    """Yield the graph's calls with each such stretch as one, and leave them so in the graph.

    The caller must annotate the outputs of each call before it takes the next.

    Raises:
        NotCausalError: If a call within a stretch mixes time steps, or the stretch has no end.
    """
    calls = list(graph.calls)
    joined = []
    stretch = _Stretch()
    for i, call in enumerate(calls):
        if stretch.take(call):
            read_later = {x for later in calls[i + 1 :] for x in later.inputs}
            if stretch.folded & read_later:
                continue
            call = stretch.as_call(read_later.union(graph.outputs))
            stretch = _Stretch()
        joined.append(call)
        yield call
    graph.calls = joined


class _Stretch:
    """The calls since a sequence left the plain layout, and what is known of their outputs."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.folded: set[Signal] = set()
        self._values: dict[Signal, Value] = {}
        self._reshapes: dict[Call, Layout] = {}

    def take(self, call: Call) -> bool:
        """Add a call if it leaves the plain layout or reads the stretch, and say whether so."""
        is_within = any(x in self._values for x in call.inputs)
        if not (is_within or _may_fold(call)):
            return False
        try:
            outputs = self._trace(call)
        except AxisError as error:
            if not is_within:
                return False
            raise NotCausalError(
                f"{self.calls[0]} moves the time axis, and {call} then looks across steps, or is "
                f"not known not to: {error}. Bring time back to axis 1 before that call, or use "
                "whole sequences."
            ) from error.__cause__
        if not (is_within or any(_starts_a_stretch(call, y) for y in outputs)):
            return False
        self.calls.append(call)
        if _is_reshape(call):
            self._reshapes[call] = outputs[0].axes
        for signal, value in zip(call.outputs, outputs, strict=True):
            self._values[signal] = value
            if not analysis.is_plain(value):
                self.folded.add(signal)
        return True

    def as_call(self, needed: set[Signal]) -> Call:
        """Return one call that gives those of the stretch's signals which are needed."""
        for signal in self.folded & needed:
            raise NotCausalError(
                f"{self.calls[0]} moves the time axis, and the output '{signal.name}' does not "
                "have it back. Return sequences as `(batch, time, ...)`, or use whole sequences."
            )
        reads = [x for call in self.calls for x in call.inputs if x not in self._values]
        inputs = list(dict.fromkeys(reads))
        outputs = [y for y in self._values if y in needed]
        # A layer's name survives saving, so the names of the states do too.
        named = next((x for x in self.calls if getattr(x.operation, "weights", [])), self.calls[0])
        layer = FoldedCalls(self.calls, inputs, outputs, self._reshapes, named.name)
        return replace(named, operation=layer, args=(inputs,), kwargs={}, outputs=outputs)

    def _trace(self, call: Call) -> list[Value]:
        inputs = [self._values.get(x) or analysis.value_of(x) for x in call.inputs]
        if not _is_reshape(call):
            return analysis.trace_call(call, inputs).outputs
        sequence = next(x for x in (self.calls or [call])[0].inputs if x.is_sequence)
        return [replace(inputs[0], layout=_reshaped(call, inputs[0].axes, sequence.shape))]


def _takes_training(operation: keras.Operation) -> bool:
    return isinstance(operation, keras.Layer) and "training" in _compat.call_parameters(operation)


def _is_reshape(call: Call) -> bool:
    operation = call.operation
    return is_stock(operation) and type(operation).__name__ == "Reshape" and len(call.inputs) == 1


def _may_fold(call: Call) -> bool:
    """Return whether a call is worth a trace to see if it leaves the plain layout."""
    operation = call.operation
    if not call.aligned_with or is_per_step(call):
        return False
    if is_stock(operation) and not isinstance(operation, keras.layers.Lambda):
        return type(operation).__name__ in _MOVE_AXES.split()
    return not (isinstance(operation, Streamable) or is_stock_recurrent(operation))


def _starts_a_stretch(call: Call, y: Value) -> bool:
    """Return whether a sequence has left the plain layout, and not just changed its rate."""
    if not {BATCH, TIME} <= set(y.free):
        return False
    if _is_reshape(call):
        # One that keeps the declared batch size only lays the steps out anew.
        return y.axes[0] != (BATCH,) and call.inputs[0].shape[1] != 1
    return y.axes[0] != (BATCH,) or y.axes[1][:1] != (TIME,)


def _reshaped(call: Call, layout: Layout, sequence_shape: Shape) -> Layout:
    """Return the layout after a reshape, whose sizes may spell out the declared batch or length."""
    operation = call.operation
    sizes: list[Any]
    if isinstance(operation, keras.Layer):
        sizes = [size_of(layout[0]), *operation.target_shape]
    else:
        sizes = keras.tree.flatten(operation.newshape)
    if None in sizes:
        raise AxisError("it reshapes to a size that is not known")
    declared = {free: n for free, n in zip((BATCH, TIME), sequence_shape, strict=False) if n}

    # Try each way to read the declared sizes into the numbers. The order of the factors decides.
    readings = [sizes]
    for free, n in declared.items():
        if any(isinstance(size, Size) and free in size.free for size in sizes):
            continue
        for reading in list(readings):
            for i, size in enumerate(reading):
                count, others = (size.count, size.free) if isinstance(size, Size) else (size, ())
                if count > 0 and count % n == 0:
                    with_free = Size(count // n, frozenset([free, *others]))
                    readings.append([*reading[:i], with_free, *reading[i + 1 :]])
    faults = []
    for reading in readings:
        try:
            return regroup(layout, reading)
        except AxisError as error:
            faults.append(error)
    raise AxisError(f"it {faults[0]}")
