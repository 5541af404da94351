"""The translation of ONNX's operators whose indices are known only at run time."""

import math
from collections.abc import Callable

import numpy as np

from keras_rnnbook.export.c.generator import operators
from keras_rnnbook.export.c.generator.building import apply, cast, clip, look_up
from keras_rnnbook.export.c.generator.nodes import Tensor, constant

# Has the step fail with a message unless all the flags are true.
Check = Callable[[Tensor, str], None]
_MESSAGE = "an index must lie within its table"


def gather(
    check: Check, operator: str, table: Tensor, indices: Tensor, axis: int = 0, batch_dims: int = 0
) -> Tensor:
    """Translate a gather whose indices are known only at run time."""
    positions = np.arange(table.size, dtype=np.int32).reshape(table.shape)

    def start_along(index: Tensor, axis: int) -> Tensor:
        index = cast(_checked_index(check, index, table.shape[axis]), np.int32)
        return apply("Mul", index, math.prod(table.shape[axis:][1:]))

    if operator == "GatherND":
        count = indices.shape[-1]
        starts = [start_along(indices[..., i], batch_dims + i) for i in range(count)]
        start = operators.TRANSLATIONS["Sum"](*starts)
        offsets = positions[(slice(None),) * batch_dims + (0,) * count]
        new_axes = range(batch_dims, len(start.shape))
    elif operator == "Gather":
        axis %= len(table.shape)
        start = start_along(indices, axis)[(None,) * axis]
        offsets = positions.take([0], axis).squeeze(axis)
        new_axes = range(axis, len(start.shape))
    else:
        start = start_along(indices, axis)
        offsets = positions.take([0], axis)[tuple(map(slice, indices.shape))]
        new_axes = range(0)
    offsets = np.expand_dims(offsets, tuple(new_axes))
    start = start.reshape([*start.shape, *[1] * (offsets.ndim - len(start.shape))])
    return look_up(table, start, offsets)


def reverse(
    check: Check, x: Tensor, lengths: Tensor, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    """Translate `ReverseSequence` with lengths that are known only at run time."""
    check(apply("GreaterOrEqual", lengths, 0), _MESSAGE)
    lengths = cast(_checked_index(check, lengths, x.shape[time_axis] + 1), np.int32)
    lengths = lengths.reshape(operators.count_along(x, batch_axis).shape)
    times = operators.count_along(x, time_axis)
    mirrored = apply("Sub", apply("Sub", lengths, 1), times)
    indices = apply("Where", apply("Less", times, lengths), mirrored, times)
    # A negative length fails its check, but the read may come before that.
    return operators.take_along(x, apply("Max", indices, 0), time_axis)


def scatter(
    check: Check, table: Tensor, indices: Tensor, updates: Tensor, reduction: bytes = b"none"
) -> Tensor:
    """Translate `ScatterND` as one selection over the whole table for each update."""
    depth = indices.shape[-1]
    indices = indices.reshape([-1, depth])
    updates = updates.reshape([-1, *table.shape[depth:]])
    hits = constant(True)
    for axis in range(depth):
        index = cast(_checked_index(check, indices[:, axis], table.shape[axis]), np.int32)
        index = index.reshape([-1, *[1] * len(table.shape)])
        hits = apply("And", hits, apply("Equal", index, operators.count_along(table, axis)))
    for i in range(len(updates.positions)):
        update = updates[i]
        if reduction != b"none":
            update = apply(reduction.decode().title(), table, update)
        table = apply("Where", hits[i], update, table)
    return table


def _checked_index(check: Check, index: Tensor, length: int) -> Tensor:
    low, high = index.node.bounds
    if low >= 0 and high < length:
        return index
    check(apply("GreaterOrEqual", index, -length), _MESSAGE)
    check(apply("Less", index, length), _MESSAGE)
    index = apply("Where", apply("Less", index, 0), apply("Add", index, length), index)
    return clip(index, 0, length - 1)  # The read may come before the check.
