"""Computes the small integer tensors of a trace, whose entries may hold the batch size or length.

They are followed through whatever keeps each entry a product, so that the shape which a later
reshape takes is known. Any other use of such an entry makes data of it.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook.graph.axes.layouts import AxisError, Size, Value, divide, size_of

_MAX_ENTRIES = 64  # A larger tensor holds no shape.
_FIRST = slice(1)
# These only move the entries of some of their inputs about.
_MOVED_INPUTS = {
    **dict.fromkeys(["BroadcastTo", "ExpandDims", "GatherV2", "Identity", "Pad"], _FIRST),
    **dict.fromkeys(["Reshape", "ReverseV2", "Slice", "SplitV", "Squeeze"], _FIRST),
    **dict.fromkeys(["StopGradient", "StridedSlice", "Tile", "Transpose", "Unpack"], _FIRST),
    **dict.fromkeys(["Fill", "Select", "SelectV2", "Split"], slice(1, None)),
    **dict.fromkeys(["PadV2", "TensorScatterUpdate"], slice(0, None, 2)),
    "ConcatV2": slice(-1),
    "Pack": slice(None),
}


def compute_contents(operation: tf.Operation, inputs: list[Value]) -> list[np.ndarray] | None:
    """Return the entries of an operation's outputs, or None if they cannot be known."""
    if not all(y.dtype in (tf.int32, tf.int64, tf.bool) for y in operation.outputs):
        return None
    if operation.type in ("Shape", "ShapeN", "Size", "Rank"):
        return _measure(operation.type, inputs)
    counts = [y.shape.num_elements() or 0 for y in operation.outputs]
    if not counts or max(counts) > _MAX_ENTRIES:
        return None
    if operation.type == "Const":
        return [np.asarray(tf.get_static_value(operation.outputs[0]))]
    arrays = [x.contents for x in inputs if x.contents is not None]
    if not arrays or len(arrays) < len(inputs) or operation.op_def.is_stateful:
        return None
    try:
        if not any(x.holds_sizes for x in inputs):
            return _compat.run_operation(operation, arrays)
        if operation.type in _MOVED_INPUTS:
            return _move(operation, arrays)
        return [_to_contents(_calculate(operation, arrays))]
    except (AxisError, TypeError, tf.errors.OpError):
        return None


def _measure(kind: str, inputs: list[Value]) -> list[np.ndarray] | None:
    if any(x.layout is None for x in inputs):
        return None
    if kind == "Rank":
        return [np.array(inputs[0].rank)]
    if kind == "Size":
        return [_to_contents(size_of(*inputs[0].axes))]
    return [_to_contents([size_of(axis) for axis in x.axes]) for x in inputs]


def _move(operation: tf.Operation, arrays: list[np.ndarray]) -> list[np.ndarray]:
    """Run the operation on the positions of the entries, and look up those that come out."""
    entries: list[Any] = [0]  # Padding comes out as position 0.
    arrays = list(arrays)
    for i in range(len(arrays))[_MOVED_INPUTS[operation.type]]:
        positions = len(entries) + np.arange(arrays[i].size).reshape(arrays[i].shape)
        entries += arrays[i].ravel().tolist()
        arrays[i] = positions
    table = np.array(entries, object)
    return [_to_contents(table[y]) for y in _compat.run_operation(operation, arrays)]


def _calculate(operation: tf.Operation, arrays: list[np.ndarray]) -> Any:
    """Return the result of arithmetic on sizes, and raise an error if that is no product."""
    first = arrays[0]
    if operation.type == "Cast" and operation.outputs[0].dtype.is_integer:
        return first
    if operation.type == "Prod" and first.ndim == 1 and arrays[1].size == 1:
        return np.full(operation.outputs[0].shape, prod(first.tolist()), object)
    if operation.type == "BroadcastArgs":
        rank = max(map(len, arrays))
        shapes = [[1] * (rank - len(x)) + x.tolist() for x in arrays]
        return list(map(_larger, *shapes))
    if operation.type not in _ARITHMETIC:
        raise AxisError("is no arithmetic on sizes")
    return np.frompyfunc(_ARITHMETIC[operation.type], 2, 1)(*(x.astype(object) for x in arrays))


@dataclass(frozen=True)
class _Shifted:
    """A size plus a number. It serves as a size again once that number has been taken off."""

    size: Size
    offset: int


def _add(a: Any, b: Any) -> Any:
    if a is None or b is None:
        return None
    if isinstance(a, int):
        a, b = b, a
    if isinstance(a, Size):
        a = _Shifted(a, 0)
    if not isinstance(a, _Shifted):
        return a + b
    return _Shifted(a.size, a.offset + b) if a.offset + b else a.size


def _multiply(a: Any, b: Any) -> Any:
    if 1 in (a, b):
        return a if b == 1 else b
    return a * b if all(isinstance(x, int | Size) for x in (a, b)) else None


def _remainder(a: Any, b: Any) -> Any:
    """Return `a % b`, or None if it depends on the length. The entries beside it stay known."""
    if isinstance(a, int):
        return a % b
    with suppress(AxisError):
        if isinstance(a, Size) and divide(a, b):
            return 0
    return None


def _larger(a: Any, b: Any) -> Any:
    if isinstance(a, Size) and (b in (a, 0, 1)):
        return a
    return b if isinstance(b, Size) and a in (0, 1) else max(a, b)


def _equal(a: Any, b: Any) -> bool:
    """Compare two numbers, if the result is the same for every batch size and length."""
    if a is not None and a == b:
        return True
    numbers = [x for x in (a, b) if not isinstance(x, Size)]
    if all(isinstance(x, int) for x in numbers) and (
        len(numbers) == 2 or min(numbers, default=1) < 1
    ):
        return False
    raise AxisError("compares the length or the batch size")


# On a `Size`, Python's own operators raise a `TypeError`.
_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "AddV2": _add,
    "Equal": _equal,
    "FloorDiv": lambda a, b: divide(a, b) if isinstance(a, Size) else a // b,
    "FloorMod": _remainder,
    "Maximum": _larger,
    "Mul": _multiply,
    "Sub": lambda a, b: None if b is None else _add(a, -b),
}


def _to_contents(entries: Any) -> np.ndarray:
    """Return an array of objects if some entry is no plain number, and else one of numbers."""
    array = np.array(entries, object)
    if any(x is None or isinstance(x, Size | _Shifted) for x in array.flat):
        return array
    return array.astype(np.int64)
