"""Functions from tensors to tensors, out of which the translations of ONNX's operators are made."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from keras_rnnbook.export.c.generator import nodes
from keras_rnnbook.export.c.generator.nodes import Bounds, Tensor, constant
from keras_rnnbook.export.c.generator.syntax import PREDICATES, neutral_value


def apply(operator: str, *operands: Tensor | float, dtype: DTypeLike | None = None) -> Tensor:
    """Apply an element-wise operator, with broadcasting. A number takes its neighbours' dtype."""
    operand_dtype = next(x.dtype for x in reversed(operands) if isinstance(x, Tensor))
    tensors = [x if isinstance(x, Tensor) else constant(x, operand_dtype) for x in operands]
    shape = np.broadcast_shapes(*(x.shape for x in tensors))
    if dtype is None:
        dtype = bool if operator in PREDICATES else operand_dtype
    size = math.prod(shape)
    if not size:
        return constant(np.zeros(shape, dtype))
    if (simpler := _simplify(operator, tensors)) is not None:
        return simpler.broadcast_to(shape)
    tensors = [x if x.size == 1 else x.broadcast_to(shape) for x in tensors]
    node = nodes.Elementwise(operator, dtype, size, tensors)
    if node.dtype.kind in "iu":
        low, high = _bounds_after(operator, tensors)
        limits = np.iinfo(node.dtype.name)
        if limits.min <= low and high <= limits.max:  # Otherwise it may wrap around.
            node.bounds = low, high
    return Tensor(node, shape)


def cast(x: Tensor, dtype: DTypeLike) -> Tensor:
    """Return the tensor in another dtype."""
    return x if x.dtype == dtype else apply("Cast", x, dtype=dtype)


def clip(x: Tensor, low: Tensor | float, high: Tensor | float) -> Tensor:
    """Return the tensor within two limits. NaN stays NaN."""
    return apply("Min", apply("Max", x, low), high)


def copy(x: Tensor) -> Tensor:
    """Return the tensor as the whole of a new node."""
    node = nodes.Elementwise("Identity", x.dtype, x.size, [x])
    node.bounds = x.node.bounds
    return Tensor(node, x.shape)


def reduce(operator: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    """Combine the values along some axes by a binary operator. Those axes stay, with size one."""
    reduced = [axis % len(x.shape) for axis in axes]
    shape = [1 if axis in reduced else size for axis, size in enumerate(x.shape)]
    size = math.prod(shape)
    if not x.size:
        return constant(np.full(shape, neutral_value(operator, x.dtype)))
    if size == x.size:
        return x
    targets = np.broadcast_to(np.arange(size, dtype=np.int32).reshape(shape), x.shape)
    return Tensor(nodes.Reduce(operator, size, x, targets), shape)


def rearrange(
    function: Callable[..., Sequence[np.ndarray]], tensors: Sequence[Tensor]
) -> list[Tensor]:
    """Apply a function that only moves the values of some arrays about, at no cost at run time.

    The function runs now, on the positions of the values.
    """
    if len(tensors) == 1:
        (x,) = tensors
        return [x.view(moved) for moved in function(x.positions)]
    node = nodes.Join(tensors)
    positions = [
        np.arange(start, start + x.size, dtype=np.int32).reshape(x.shape)
        for start, x in zip(node.starts, tensors, strict=True)
    ]
    joined = Tensor(node, [node.size])
    return [joined.view(moved) for moved in function(*positions)]


def pad(x: Tensor, margins: Sequence[tuple[int, int]], value: Tensor | float = 0) -> Tensor:
    """Return the tensor with a value added before and after each axis."""
    if not np.any(margins):
        return x
    filling = value if isinstance(value, Tensor) else constant(value, x.dtype)

    def pad_positions(positions: np.ndarray, position: np.ndarray) -> list[np.ndarray]:
        return [np.pad(positions, margins, constant_values=position.item())]

    return rearrange(pad_positions, [x, filling])[0]


def look_up(table: Tensor, starts: Tensor, offsets: np.ndarray) -> Tensor:
    """Return the table's flat values at `starts + offsets`, which must lie within it."""
    shape = np.broadcast_shapes(starts.shape, offsets.shape)
    if table.size == 1:
        return table.reshape(()).broadcast_to(shape)
    if table.value is not None:
        table = constant(table.value)
    elif not table.is_whole:
        table = copy(table)
    node = nodes.Lookup(table.node, starts.broadcast_to(shape), np.broadcast_to(offsets, shape))
    return Tensor(node, shape)


def map_rows(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Stack `function(x[i])` for each `i`, in a loop whose body is generated once."""
    count = x.shape[0]
    body = nodes.Block(is_loop=True)
    counter = Tensor(nodes.Parameter(np.int32, 1), ())
    counter.node.loops = frozenset([body])
    offsets = np.arange(x.size // count, dtype=np.int32).reshape(x.shape[1:])
    y = function(look_up(x, apply("Mul", counter, offsets.size), offsets))
    body.results = [copy(apply("Add", counter, 1)).node, copy(y).node]
    loop = nodes.Loop(count, body, [counter.node], [copy(constant(0, np.int32))])
    return Tensor(nodes.Result(loop, 1, y.dtype, count * y.size), (count, *y.shape))


def _simplify(operator: str, operands: Sequence[Tensor]) -> Tensor | None:
    """Return a tensor with the operator's result that takes less work, if one is known."""
    first = operands[0]
    if operator == "Not" and (negated := _operands_of(first, "Not")):
        return negated[0]
    if operator == "Greater" and _is_filled_with(operands[1], 0):
        return _any_counted(first)
    if operator == "Or" and (tested := _tested_for_nonfinite(*operands)):
        return apply("Not", apply("Less", apply("Abs", tested), math.inf))
    if operator == "Where" and _is_filled_with(operands[0], True):
        return operands[1]
    if operator == "Where" and _is_filled_with(operands[0], False):
        return operands[2]
    if operator in ("Add", "Mul", "And", "Or"):
        for x, other in (operands, operands[::-1]):
            if _is_filled_with(other, neutral_value(operator, other.dtype)):
                return x
    return None


def _operands_of(x: Tensor, operator: str) -> list[Tensor]:
    """Return the operands in the tensor's shape, if it is the whole result of this operator."""
    if not (x.is_whole and isinstance(x.node, nodes.Elementwise) and x.node.operator == operator):
        return []
    return [y.reshape(x.shape if y.size == x.size else ()) for y in x.node.operands]


def _any_counted(count: Tensor) -> Tensor | None:
    """Return `count > 0` without the count, if that is one of booleans. ONNX has no `any`."""
    node = count.node
    if count.is_whole and isinstance(node, nodes.Reduce) and node.operator == "Add":
        # A narrow integer might wrap around.
        flags = _any_counted(node.operands[0]) if node.dtype.kind == "f" else None
        return flags and Tensor(nodes.Reduce("Or", node.size, flags, node.targets), count.shape)
    return next((x for x in _operands_of(count, "Cast") if x.dtype == bool), None)


def _tested_for_nonfinite(is_infinite: Tensor, is_nan: Tensor) -> Tensor | None:
    """Return `x` if these are `(x == -inf) | (x == inf)` and `x != x`. ONNX has no `isfinite`."""
    tests = [_operands_of(test, "Equal") for test in _operands_of(is_infinite, "Or")]
    tested = _operands_of(is_nan, "IsNaN")
    if not (tested and tests and all(tests)):
        return None
    (x,) = tested
    for (y, limit), infinity in zip(tests, (-math.inf, math.inf), strict=True):
        is_same = y.node is x.node and np.array_equal(y.positions, x.positions)
        if not (is_same and _is_filled_with(limit, infinity)):
            return None
    return x


def _is_filled_with(x: Tensor, value: object) -> bool:
    return isinstance(x.node, nodes.Constant) and bool((x.node.values == value).all())


def _bounds_after(operator: str, operands: Sequence[Tensor]) -> Bounds:
    """Return the bounds of an integer result. With them, most indices need no check."""
    lows, highs = zip(*(x.node.bounds for x in operands), strict=True)
    match operator:
        case "Cast":
            return lows[0], highs[0]
        case "Add":
            return sum(lows), sum(highs)
        case "Sub":
            return lows[0] - highs[1], highs[0] - lows[1]
        case "Min":
            return min(lows), min(highs)
        case "Max":
            return max(lows), max(highs)
        case "Where":
            return nodes.widest_bounds(operands[1:])
    return nodes.UNBOUNDED
