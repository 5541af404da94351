"""The translation of ONNX's matrix products, convolutions and poolings."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from keras_rnnbook.export.c.generator import matmul, nodes
from keras_rnnbook.export.c.generator.building import (
    apply,
    cast,
    copy,
    map_rows,
    pad,
    rearrange,
    reduce,
)
from keras_rnnbook.export.c.generator.nodes import Tensor, UnsupportedError, constant
from keras_rnnbook.export.c.generator.operators import Translation

# Multiplies `(batch, rows, depth)` by `(batch, depth, columns)`.
Product = Callable[[Tensor, Tensor], Tensor]
_FEWEST_TILED_COLUMNS = 16
# The generator holds the position of each term, so a long sequence's product goes row by row.
_FEWEST_LOOPED_ROWS = 32
_MOST_TERMS_WITHOUT_LOOP = 2**20
# Windows that lie across a tensor and its padding need a table of their positions. With more of
# them than this, the two are copied into one array, in which the windows have strides.
_MOST_WINDOWS_ACROSS_PARTS = 8


def _float_product(left: Tensor, right: Tensor) -> Tensor:
    batch, rows, depth = left.shape
    columns = right.shape[2]
    if right.value is not None:
        right = constant(right.value)
    if depth <= 1 or columns < _FEWEST_TILED_COLUMNS or left.dtype.kind != "f":
        return _dot_products(left, right, partial(apply, "Mul"), "Add")
    if matmul.strides_of(right) is None:
        right = copy(right)
    if rows < matmul.TILE_ROWS and not matmul.has_contiguous_rows(right):
        return _dot_products(left, right, partial(apply, "Mul"), "Add")
    if matmul.strides_of(left) is None:
        left = copy(left)
    return Tensor(nodes.MatMul(left, right), (batch, rows, columns))


def _integer_product(left: Tensor, right: Tensor) -> Tensor:
    return _dot_products(left, right, partial(apply, "WideningMul", dtype=np.int32), "Accumulate")


def _dot_products(left: Tensor, right: Tensor, multiply: Product, add: str) -> Tensor:
    """Return a product whose innermost loop runs along the depth."""
    right = right.transpose(0, 2, 1)
    if right.value is not None:
        right = constant(right.value)  # It is stored in the order in which it is read.
    batch, rows, depth = left.shape
    if rows >= _FEWEST_LOOPED_ROWS and depth > 1 and rows * right.size > _MOST_TERMS_WITHOUT_LOOP:

        def multiply_row(row: Tensor) -> Tensor:
            return reduce(add, multiply(row[:, None], right), [2]).reshape([batch, -1])

        return map_rows(multiply_row, left.transpose(1, 0, 2)).transpose(1, 0, 2)
    sums = reduce(add, multiply(left[:, :, None], right[:, None]), [3])
    return sums.reshape(sums.shape[:3])


def _matmul(left: Tensor, right: Tensor, product: Product = _float_product) -> Tensor:
    """Multiply as NumPy does, with broadcasting of the leading axes."""
    rows = left.shape[-2:-1]
    columns = right.shape[-1:] if len(right.shape) > 1 else ()
    depth = left.shape[-1]
    leading = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    if math.prod(right.shape[:-2]) == 1:  # All the rows then make one product.
        left = left.reshape([1, math.prod(left.shape[:-1]), depth])
        right = right.reshape([1, depth, math.prod(columns)])
    else:
        count = math.prod(leading)
        left = left.broadcast_to([*leading, *(rows or [1]), depth]).reshape([count, -1, depth])
        right = right.broadcast_to([*leading, depth, *columns]).reshape([count, depth, -1])
    return product(left, right).reshape([*leading, *rows, *columns])


def _gemm(left: Tensor, right: Tensor, bias: Tensor | None = None, **attributes: Any) -> Tensor:
    left = left.transpose(1, 0) if attributes.get("transA") else left
    right = right.transpose(1, 0) if attributes.get("transB") else right
    y = apply("Mul", _matmul(left, right), attributes.get("alpha", 1))
    return y if bias is None else apply("Add", y, apply("Mul", bias, attributes.get("beta", 1)))


def _centred(x: Tensor, zero: Tensor | None) -> Tensor:
    """Return quantised values without their zero point. Constants stay in 8 bits if they can."""
    offset = 0 if zero is None else zero.value
    if x.value is not None and offset is not None:
        values = x.value.astype(np.int16) - offset
        narrow = values.astype(np.int8)
        return constant(narrow if np.array_equal(narrow, values) else values)
    x = cast(x, np.int16)
    return x if zero is None else apply("Sub", x, cast(zero, np.int16))


def _matmul_integer(
    left: Tensor, right: Tensor, left_zero: Tensor | None = None, right_zero: Tensor | None = None
) -> Tensor:
    if left_zero is not None and len(left_zero.shape) == 1 and left_zero.size > 1:
        left_zero = left_zero[:, None]
    return _matmul(_centred(left, left_zero), _centred(right, right_zero), _integer_product)


def _einsum(*operands: Tensor, equation: bytes) -> Tensor:
    """Translate a contraction of one or two operands."""
    given, arrow, result = equation.decode().replace(" ", "").partition("->")
    terms = given.split(",")
    # The axes of an ellipsis get digits for their names, counted from the last.
    extra = [
        len(x.shape) - len(term.replace("...", "")) for x, term in zip(operands, terms, strict=True)
    ]
    digits = "9876543210"
    terms = [t.replace("...", digits[len(digits) - n :]) for t, n in zip(terms, extra, strict=True)]
    result = result.replace("...", digits[len(digits) - max(extra) :])
    if not arrow or len(terms) > 2 or any(len(set(term)) < len(term) for term in terms):
        raise UnsupportedError(f"the operator Einsum with the equation {equation.decode()}")
    if len(terms) == 1:
        operands, terms = (*operands, constant(1, operands[0].dtype)), [*terms, ""]

    left, right = terms
    sizes: dict[str, int] = {}
    for x, term in zip(operands, terms, strict=True):
        sizes |= {axis: n for axis, n in zip(term, x.shape, strict=True) if sizes.get(axis, 1) == 1}
    batch = [axis for axis in result if axis in left and axis in right]
    rows = [axis for axis in result if axis not in right]
    columns = [axis for axis in result if axis not in left]
    summed = [axis for axis in sizes if axis not in result]

    def grouped(x: Tensor, term: str, *groups: list[str]) -> Tensor:
        order = [axis for group in groups for axis in group]
        x = x.transpose(*(term.index(axis) for axis in order if axis in term))
        x = x[tuple(slice(None) if axis in term else None for axis in order)]
        x = x.broadcast_to([sizes[axis] for axis in order])
        return x.reshape([math.prod(sizes[axis] for axis in group) for group in groups])

    y = _float_product(
        grouped(operands[0], left, batch, rows, summed),
        grouped(operands[1], right, batch, summed, columns),
    )
    order = batch + rows + columns
    return y.reshape([sizes[axis] for axis in order]).transpose(*map(order.index, result))


def _windows(x: Tensor, window: Sequence[int], padding: float, **attributes: Any) -> Tensor:
    """Return the windows of `(batch, channels, *space)` as `(batch, channels, *space, *window)`."""
    rank = len(window)
    strides = attributes.get("strides", [1] * rank)
    dilations = attributes.get("dilations", [1] * rank)
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(window, dilations, strict=True)]
    margins = np.reshape(attributes.get("pads", [0] * 2 * rank), (2, rank)).T.tolist()
    automatic = attributes.get("auto_pad", b"")
    if automatic.startswith(b"SAME"):
        for axis, (size, stride, span) in enumerate(zip(x.shape[2:], strides, spans, strict=True)):
            total = max((math.ceil(size / stride) - 1) * stride + span - size, 0)
            margins[axis] = sorted([total // 2, total - total // 2], reverse=b"LOWER" in automatic)
    if attributes.get("ceil_mode"):
        raise UnsupportedError("a pooling with `ceil_mode`")
    padded = pad(x, [(0, 0), (0, 0), *margins], padding)
    if isinstance(padded.node, nodes.Join) and _has_many_windows(padded, spans):
        padded = _stored_channels_last(padded)
    positions = sliding_window_view(padded.positions, spans, tuple(range(2, 2 + rank)))
    steps = tuple(slice(None, None, n) for n in [1, 1, *strides, *dilations])
    return padded.view(positions[steps])


def _has_many_windows(x: Tensor, spans: Sequence[int]) -> bool:
    return math.prod(np.subtract(x.shape[2:], spans) + 1) > _MOST_WINDOWS_ACROSS_PARTS


def _stored_channels_last(x: Tensor) -> Tensor:
    order = [0, *range(2, len(x.shape)), 1]
    moved = x.transpose(*order)
    return Tensor(nodes.Stored(moved), moved.shape).transpose(*np.argsort(order))


def _conv(x: Tensor, kernel: Tensor, bias: Tensor | None = None, **attributes: Any) -> Tensor:
    groups = attributes.get("group", 1)
    filters, channels, *window = kernel.shape
    windows = _windows(x, window, 0, **attributes)
    batch = x.shape[0]
    space = windows.shape[2 : len(x.shape)]
    taps = math.prod(window)
    # The channels come last, as Keras has them in memory.
    patches = windows.reshape([batch, groups, channels, -1, taps]).transpose(1, 0, 3, 4, 2)
    matrices = kernel.reshape([groups, -1, channels, taps]).transpose(0, 3, 2, 1)
    depth = taps * channels
    y = _float_product(patches.reshape([groups, -1, depth]), matrices.reshape([groups, depth, -1]))
    y = y.reshape([groups, batch, -1, filters // groups]).transpose(1, 0, 3, 2)
    y = y.reshape([batch, filters, *space])
    return y if bias is None else apply("Add", y, bias.reshape([-1, *[1] * len(space)]))


def _conv_transpose(
    x: Tensor, kernel: Tensor, bias: Tensor | None = None, **attributes: Any
) -> Tensor:
    """Translate it as a convolution of the input with zeros between its values."""
    if attributes.get("group", 1) != 1 or attributes.get("auto_pad", b"").startswith(b"SAME"):
        raise UnsupportedError("the operator ConvTranspose with `group` or `auto_pad`")
    rank = len(x.shape) - 2
    strides = np.array(attributes.get("strides", [1] * rank))
    dilations = attributes.get("dilations", [1] * rank)
    reach = (np.array(kernel.shape[2:]) - 1) * dilations
    spread_sizes = (np.array(x.shape[2:]) - 1) * strides + 1
    full_sizes = spread_sizes + reach + attributes.get("output_padding", 0)
    before, after = np.reshape(attributes.get("pads", [0] * 2 * rank), (2, rank))
    sizes = np.array(attributes.get("output_shape", full_sizes - before - after))[-rank:]
    if "output_shape" in attributes:
        before = (np.maximum(full_sizes - sizes, 0) + 1) // 2

    def spread(positions: np.ndarray, zero: np.ndarray) -> list[np.ndarray]:
        whole = [slice(None)] * 2
        ends = before + sizes + reach
        result = np.full([*x.shape[:2], *np.maximum(ends, reach + spread_sizes)], zero)
        result[(*whole, *map(slice, reach, reach + spread_sizes, strides))] = positions
        return [result[(*whole, *map(slice, before, ends))]]

    (padded,) = rearrange(spread, [x, constant(0, x.dtype)])
    mirrored = kernel.view(np.flip(kernel.positions, tuple(range(2, 2 + rank))).swapaxes(0, 1))
    return _conv(padded, mirrored, bias, dilations=dilations)


def _pool(operator: str, padding: float, x: Tensor, **attributes: Any) -> Tensor:
    windows = _windows(x, attributes["kernel_shape"], padding, **attributes)
    rank = len(x.shape)
    return reduce(operator, windows, range(rank, len(windows.shape))).reshape(windows.shape[:rank])


def _average_pool(x: Tensor, count_include_pad: int = 0, **attributes: Any) -> Tensor:
    ones = constant(np.ones((1, 1, *x.shape[2:]), x.dtype))
    counts = _pool("Add", count_include_pad, ones, **attributes)
    return apply("Div", _pool("Add", 0, x, **attributes), counts)


TRANSLATIONS: dict[str, Translation] = {
    "MatMul": _matmul,
    "Gemm": _gemm,
    "MatMulInteger": _matmul_integer,
    "Einsum": _einsum,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "MaxPool": partial(_pool, "Max", -np.inf),
    "AveragePool": _average_pool,
}
