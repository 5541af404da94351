"""The layouts that come out of the operations which take a shape, and so may move or make axes."""

from collections.abc import Callable
from math import prod

import numpy as np
import tensorflow as tf

from keras_rnnbook.graph.axes.layouts import (
    AxisError,
    Layout,
    MixingError,
    Value,
    axis_of,
    broadcast,
    free_factors,
    make_axis,
    regroup,
    size_of,
)
from keras_rnnbook.graph.axes.routes import spatial_axes


def from_shape(shape: Value) -> Layout:
    """Return the layout of a new tensor of this shape."""
    return tuple(map(axis_of, shape.entries()))


def _broadcast_to(operation: tf.Operation, inputs: list[Value]) -> Layout:
    x, shape = inputs
    sizes = shape.entries()
    axes = ((),) * (len(sizes) - x.rank) + x.axes
    pairs = zip(axes, sizes, strict=True)
    return tuple(x if size_of(x) == n else broadcast([x, axis_of(n)]) for x, n in pairs)


def _tile(operation: tf.Operation, inputs: list[Value]) -> Layout:
    x, multiples = inputs
    pairs = zip(multiples.entries(), x.axes, strict=True)
    return tuple(make_axis([*axis_of(multiple), *axis]) for multiple, axis in pairs)


def _require_fixed(x: Value, axes: list[int]) -> None:
    for factor in free_factors(*(x.axes[axis] for axis in axes)):
        raise MixingError(f"works along {factor.value}")


def _transposed_convolution(operation: tf.Operation, inputs: list[Value]) -> Layout:
    shape, kernel, x = inputs
    _require_fixed(kernel, list(range(kernel.rank)))
    kept = [0]
    for i, axis in enumerate(spatial_axes(operation, x.rank)):
        if size_of(kernel.axes[i]) == operation.get_attr("strides")[axis] == 1:
            kept.append(axis)
    _require_fixed(x, [axis for axis in range(x.rank) if axis not in kept])
    sizes = shape.entries()
    return tuple(x.axes[i] if i in kept else axis_of(size) for i, size in enumerate(sizes))


def _resize_images(operation: tf.Operation, inputs: list[Value]) -> Layout:
    x, shape = inputs
    sizes = dict(enumerate(shape.entries(), 1))
    resized = [axis for axis, size in sizes.items() if size != size_of(x.axes[axis])]
    _require_fixed(x, resized)
    axes = tuple(axis_of(sizes[i]) if i in resized else axis for i, axis in enumerate(x.axes))
    if free_factors(*axes) != x.free:
        raise AxisError("resizes to the length or the batch size", is_certain=True)
    return axes


def _move_dilation(operation: tf.Operation, inputs: list[Value]) -> Layout:
    """Follow the operations around a dilated convolution, which move its phases into the batch."""
    x, blocks, margins = inputs
    if blocks.holds_sizes or margins.holds_sizes:
        raise AxisError("pads by the length or the batch size")
    to_batch = operation.type == "SpaceToBatchND"
    axes = list(x.axes)
    totals = np.reshape(margins.entries(), (-1, 2)).sum(axis=1).tolist()
    for i, (block, margin) in enumerate(zip(blocks.entries(), totals, strict=True), 1):
        if block != 1 or margin:
            _require_fixed(x, [i])
            size = size_of(axes[i])
            if isinstance(size, int):
                axes[i] = axis_of((size + margin) // block if to_batch else size * block - margin)
    phases = prod(blocks.entries())
    axes[0] = make_axis([phases, *axes[0]]) if to_batch else regroup((axes[0],), [phases, -1])[1]
    return tuple(axes)


RESIZERS: dict[str, Callable[[tf.Operation, list[Value]], Layout]] = {
    **dict.fromkeys(["BatchToSpaceND", "SpaceToBatchND"], _move_dilation),
    **dict.fromkeys(["Conv2DBackpropInput", "Conv3DBackpropInputV2"], _transposed_convolution),
    **dict.fromkeys(["ResizeBilinear", "ResizeNearestNeighbor"], _resize_images),
    "BroadcastTo": _broadcast_to,
    "Fill": lambda _, inputs: from_shape(inputs[0]),
    "Reshape": lambda _, inputs: regroup(inputs[0].axes, inputs[1].entries()),
    "Tile": _tile,
}
# The inputs of these operations, and of the slices, that may hold the batch size or the length.
SHAPE_INPUTS = {
    **dict.fromkeys(RESIZERS, (1,)),
    **dict.fromkeys(["Conv2DBackpropInput", "Conv3DBackpropInputV2", "Fill"], (0,)),
    **dict.fromkeys(["Slice", "StridedSlice"], (1, 2, 3)),
}
