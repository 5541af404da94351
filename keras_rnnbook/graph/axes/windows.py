"""Follows the operations that read a fixed window along time: paddings, slices, frames and so on.

It also follows those that take a statistic of the input over all time steps.

A stream can put zeros before and after the input of a call, but not around a tensor within it. So
only the input itself may be padded, as it is or rearranged.

The number of steps that an operation gives does not depend on the data. Where this module assumes
one, the verification on numbers therefore proves it.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import tensorflow as tf

from keras_rnnbook.graph.axes.layouts import (
    TIME,
    AxisError,
    Size,
    Value,
    Window,
    fixed_layout,
    free_factors,
    size_of,
    static_shape,
)
from keras_rnnbook.graph.axes.routes import (
    ROUTERS,
    WINDOW_OPERATIONS,
    Route,
    attribute,
    is_whole,
    slices_of,
    spatial_axes,
)

# Returns what is known of an earlier tensor.
Lookup = Callable[[tf.Tensor], Value]

_REARRANGEMENTS = "Cast EnsureShape ExpandDims Identity Pad Reshape Squeeze StridedSlice Transpose"


def joined_window(operation_type: str, inputs: list[Value]) -> Window:
    """Return the window of an operation that pairs the steps of its inputs."""
    windows = [x.window for x in inputs if x.reads_steps and TIME in x.free] or [Window()]
    if len({(window.stride, window.end) for window in windows}) > 1:
        raise AxisError("joins sequences of different lengths")
    return windows[0]._replace(
        first=min(window.first for window in windows),
        last=max(window.last for window in windows),
        is_input=windows[0].is_input and operation_type in _REARRANGEMENTS.split(),
    )


def follow_window(operation: tf.Operation, value_of: Lookup) -> Value | None:
    """Return the output of an operation along time, or None if it reads no fixed window.

    Raises:
        AxisError: If it pads something other than the input.
    """
    if operation.type == "ConcatV2":
        return _concatenate_zeros(operation, value_of)
    if operation.type == "BatchToSpaceND":
        return _dilated_convolution(operation, value_of)
    if operation.type == "Reshape":
        return _frames(operation, value_of)
    if operation.type not in _FOLLOWERS:
        return None
    x, *others = inputs = list(map(value_of, operation.inputs))
    if not _is_sequence(x) or any(other.free or other.fault for other in others):
        return None
    return _FOLLOWERS[operation.type](operation, inputs, x.axes.index((TIME,)))


def _is_sequence(x: Value) -> bool:
    return not x.fault and x.reads_steps and (TIME,) in (x.layout or ())


def _output(operation: tf.Operation, x: Value, route: Route, window: Window) -> Value | None:
    """Return an operation's output, provided that each free axis of `x` has a route to it."""
    shape = operation.outputs[0].shape
    if shape.rank is None or any(free_factors(x.axes[i]) for i in set(range(x.rank)) - set(route)):
        return None
    placed = {place: x.axes[axis] for axis, place in route.items()}
    layout = tuple(placed.get(i, axis) for i, axis in enumerate(fixed_layout(shape.as_list())))
    return replace(x, layout=layout, window=window)


def _padded(window: Window, before: int, after: int) -> Window:
    cuts_start, cuts_end = window.first > 0, window.end > window.first
    is_whole = window.stride == 1 and not ((before and cuts_start) or (after and cuts_end))
    if (before or after) and not (window.is_input and is_whole):
        raise AxisError("pads something other than the call's own input along time", True)
    return window._replace(
        first=window.first - before, last=window.last - before, end=window.end - before - after
    )


def _slid(window: Window, span: int, stride: int) -> Window:
    reach = (span - 1) * window.stride
    return Window(window.first, window.last + reach, window.end + reach, window.stride * stride)


def _summarize(operation: tf.Operation, inputs: list[Value], statistic: str) -> Value | None:
    """Return a statistic over time of the input itself, which a stream can keep as it goes."""
    x = inputs[0]
    route = ROUTERS[operation.type](operation, inputs)[0]
    axis = x.axes.index((TIME,))
    if axis in route or not x.window.is_one_step or not (x.window.is_input or statistic == "last"):
        return None
    without_time = replace(x, layout=(*x.axes[:axis], (), *x.axes[axis + 1 :]))
    y = _output(operation, without_time, route, Window())
    return y and replace(y, is_summary=True, statistics=frozenset([statistic]))


def _reduce(operation: tf.Operation, inputs: list[Value], axis: int) -> Value | None:
    return _summarize(operation, inputs, operation.type.lower())


def _pad(operation: tf.Operation, inputs: list[Value], axis: int) -> Value | None:
    x, margins, *fill = inputs
    if fill and not _is_zero(operation.inputs[2]):
        return None
    before, after = margins.entries()[2 * axis : 2 * axis + 2]
    route = ROUTERS["Pad"](operation, inputs)[0] | {axis: axis}
    return _output(operation, x, route, _padded(x.window, before, after))


def _is_zero(x: tf.Tensor) -> bool:
    if x.op.type in ("Fill", "Identity", "Cast"):
        return _is_zero(x.op.inputs[-1])
    value = tf.get_static_value(x)
    return x.op.type == "ZerosLike" or (value is not None and not np.any(value))


def _concatenate_zeros(operation: tf.Operation, value_of: Lookup) -> Value | None:
    *parts, axis_tensor = operation.inputs
    values = list(map(value_of, parts))
    sequences = [i for i, x in enumerate(parts) if not _is_zero(x)]
    if len(sequences) != 1 or not _is_sequence(x := values[sequences[0]]):
        return None
    axis = value_of(axis_tensor).entries()[0] % x.rank
    sizes = [None if part.fault else size_of(part.axes[axis]) for part in values]
    counts = [size for size in sizes if isinstance(size, int)]
    if x.axes[axis] != (TIME,) or len(counts) != len(parts) - 1:
        return None
    window = _padded(x.window, sum(counts[: sequences[0]]), sum(counts[sequences[0] :]))
    return replace(x, window=window)


def _slice(operation: tf.Operation, inputs: list[Value], axis: int) -> Value | None:
    x = inputs[0]
    slices = slices_of(operation, inputs)
    if axis not in slices:
        is_by_axis = not any(
            operation.get_attr(f"{name}_mask") for name in ("ellipsis", "new_axis")
        )
        is_last = is_by_axis and inputs[1].entries()[axis] == -1
        return _summarize(operation, inputs, "last") if is_last else None
    place, start, stop, stride = slices[axis]
    start = start or 0
    window = x.window
    if isinstance(start, Size) or isinstance(stride, Size) or start < 0 or stride < 1:
        return None
    if stop == size_of((TIME,)) and window.stride == 1:
        end = max(window.end, 0)  # The length is taken for that of the call's input.
    elif stop is None or (isinstance(stop, int) and stop < 0):
        end = window.end - (stop or 0) * window.stride
    else:
        return None
    shift = start * window.stride
    window = Window(
        window.first + shift,
        window.last + shift,
        end + shift,
        window.stride * stride,
        window.is_input,
    )
    route = {i: key[0] for i, key in slices.items() if i == axis or is_whole(x, i, *key[1:])}
    return _output(operation, x, route | {axis: place}, window)


def _slide(operation: tf.Operation, inputs: list[Value], axis: int) -> Value | None:
    x = inputs[0]
    spatial = spatial_axes(operation, x.rank)
    padding = operation.get_attr("padding")
    if axis not in spatial or padding == b"EXPLICIT":
        return None
    pooled = attribute(operation, "ksize")
    size = pooled[axis] if pooled else size_of(inputs[1].axes[spatial.index(axis)])
    stride = operation.get_attr("strides")[axis]
    if not isinstance(size, int):
        return None
    reach = (size - 1) * attribute(operation, "dilations", [1] * x.rank)[axis]
    window = x.window
    if padding == b"SAME" and reach:
        if pooled or stride > 1:  # Then the padding is no zeros, or depends on the length.
            return None
        window = _padded(window, reach // 2, reach - reach // 2)
    route = ROUTERS[operation.type](operation, inputs)[0] | {axis: axis}
    return _output(operation, x, route, _slid(window, reach + 1, stride))


def _dilated_convolution(operation: tf.Operation, value_of: Lookup) -> Value | None:
    """Follow a dilated convolution, for which TensorFlow moves each phase into the batch."""
    convolution = operation.inputs[0].op
    is_lifted = convolution.type == "Squeeze"  # One in one dimension runs as one in two.
    convolution = convolution.inputs[0].op if is_lifted else convolution
    if convolution.type not in ("Conv2D", "Conv3D", "DepthwiseConv2dNative"):
        return None
    first = convolution.inputs[0].op
    first = first.inputs[0].op if is_lifted and first.type == "ExpandDims" else first
    if first.type != "SpaceToBatchND":
        return None
    x, blocks, margins = map(value_of, first.inputs)
    kernel = value_of(convolution.inputs[1])
    reads_data = any(y.reads_steps for y in (kernel, margins, value_of(operation.inputs[2])))
    if not _is_sequence(x) or reads_data or kernel.fault or kernel.free:
        return None
    axis = x.axes.index((TIME,))
    size = size_of(kernel.axes[axis - 1 + is_lifted])
    if not (isinstance(size, int) and 0 < axis < x.rank - 1):
        return None
    span = (size - 1) * blocks.entries()[axis - 1] + 1
    # The margin at the end also rounds the length up, but that at the start is the padding alone.
    before = None if margins.contents is None else margins.contents[axis - 1, 0]
    if before not in (0, (span - 1) // 2):
        return None
    window = _padded(x.window, int(before), span // 2) if before else x.window
    return _output(operation, x, {0: 0, axis: axis}, _slid(window, span, 1))


def _number(x: tf.Tensor, value_of: Lookup) -> int | None:
    value = value_of(x)
    is_known = value.contents is not None and value.contents.size == 1 and not value.holds_sizes
    return value.entries()[0] if is_known else None


def _made_by(x: tf.Tensor, *types: str) -> tf.Operation | None:
    """Go back along first inputs through operations of these types, and return the earliest."""
    operation = None
    for kind in types:
        operation = x.op if operation is None else operation.inputs[0].op
        if operation.type != kind:
            return None
    return operation


def _frames(operation: tf.Operation, value_of: Lookup) -> Value | None:
    """Follow `tf.signal.frame`, which cuts time into blocks and gathers some for each frame."""
    cut = _made_by(operation.inputs[0], "GatherV2", "Reshape", "StridedSlice")
    if cut is None or not _is_sequence(x := value_of(cut.inputs[0])):
        return None
    blocks, indices, along = operation.inputs[0].op.inputs
    axis = x.axes.index((TIME,))
    if indices.op.type != "AddV2" or _number(along, value_of) != axis:
        return None
    # Frame `t` has the blocks `t * hop + range(count)`.
    starts = _made_by(indices.op.inputs[0], "Reshape", "Mul", "Range")
    offsets = _made_by(indices.op.inputs[1], "Reshape", "Range")
    if starts is None or offsets is None or blocks.shape.rank != x.rank + 1:
        return None
    hop = _number(indices.op.inputs[0].op.inputs[0].op.inputs[1], value_of)
    count = _number(offsets.inputs[1], value_of)
    size = blocks.shape[axis + 1]
    bounds = [[_number(y.inputs[i], value_of) for i in (0, 2)] for y in (starts, offsets)]
    takes_all = _is_zero(cut.inputs[1]) and np.all(value_of(cut.inputs[3]).contents == 1)
    shapes = [cut.inputs[2], blocks.op.inputs[1], indices, operation.inputs[1]]
    reads_data = any(value_of(y).reads_steps for y in shapes)
    if not (hop and count and size and takes_all) or reads_data or bounds != [[0, 1]] * 2:
        return None
    layout = (*x.axes[: axis + 1], *fixed_layout([count * size]), *x.axes[axis + 1 :])
    if hop < 0 or not operation.outputs[0].shape.is_compatible_with(static_shape(layout)):
        return None
    return replace(x, layout=layout, window=_slid(x.window, count * size, hop * size))


_FOLLOWERS = {
    **dict.fromkeys(WINDOW_OPERATIONS.split(), _slide),
    **dict.fromkeys(["Pad", "PadV2"], _pad),
    **dict.fromkeys(["Max", "Mean", "Min", "Sum"], _reduce),
    "StridedSlice": _slice,
}
