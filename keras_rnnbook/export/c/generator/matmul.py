"""Writes a matrix product, tile by tile, so that the sums of a tile stay in vector registers."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from keras_rnnbook.export.c.generator import nodes, syntax
from keras_rnnbook.export.c.generator.building import apply, reduce
from keras_rnnbook.export.c.generator.kernels import write_kernel
from keras_rnnbook.export.c.generator.nodes import Node, Tensor
from keras_rnnbook.export.c.generator.statements import Array, Arrays, Statement

TILE_ROWS = 4
# A tile has about as many sums as hide the latency of a multiplication, and fit into registers.
_TILE_COLUMNS = 32
_SINGLE_ROW_TILE_COLUMNS = 64
# So many products are added to a sum at once. GCC keeps the sums in memory otherwise.
_GROUP_DEPTH = 4
# A strip has the floats of one cache line.
_STRIP_COLUMNS = 16


class _Matrix(NamedTuple):
    """Where the values of a `(batch, rows, columns)` tensor lie."""

    array: Array
    offset: int
    strides: tuple[int, ...]

    def at(self, row: str, column: str) -> str:
        """Return the expression for one value of batch element `b`."""
        indices = [
            "b",
            f"({row})" if " " in row else row,
            f"({column})" if " " in column else column,
        ]
        return self.array.at(syntax.linear(self.offset, zip(indices, self.strides, strict=True)))


class _PackedMatrix(NamedTuple):
    """A right operand that is stored panel by panel.

    Attributes:
        batch_stride, column_stride: These find the panel at `b` and `n`. They are 0 for a copy.
        has_strips: Whether each group of a panel's rows is stored strip by strip, as by `_pack`.
    """

    array: Array
    batch_stride: int = 0
    column_stride: int = 0
    has_strips: bool = False

    def group(self, count: int, width: int, strip: int) -> list[str]:
        """Return the expressions for `count` rows from `k`, at column `j` of the strip at `s`."""
        terms = [("b", self.batch_stride), ("n", self.column_stride), ("k", width)]
        terms += [("s", count if strip < width else 0), ("j", 1)]
        return [self.array.at(syntax.linear(g * strip, terms)) for g in range(count)]


def strides_of(x: Tensor) -> tuple[int, ...] | None:
    """Return the distance in its node between neighbours along each axis, if that is even."""
    strides = []
    for axis, size in enumerate(x.shape):
        steps = np.diff(x.positions, axis=axis)
        strides.append(int(steps.flat[0]) if size > 1 else 0)
        if (steps != strides[-1]).any():
            return None
    return tuple(strides)


def has_contiguous_rows(x: Tensor) -> bool:
    """Return whether neighbours along the last axis are neighbours in memory."""
    return (strides_of(x) or (0,))[-1] == 1


def write_matmul(
    node: nodes.MatMul, target: Array, stored: Mapping[Node, Array], arrays: Arrays
) -> Statement:
    """Return the statement that fills `target` with a product.

    A right operand that has no array is computed value by value, in a plain sum.
    """
    left_tensor, right_tensor = node.operands
    if right_tensor.value is None and right_tensor.node not in stored:
        terms = apply("Mul", left_tensor[..., None], right_tensor[:, None])
        return write_kernel(reduce("Add", terms, [2]).node, target, stored, arrays)
    batch, rows, depth = left_tensor.shape
    columns = right_tensor.shape[2]
    width = min(_TILE_COLUMNS if rows >= TILE_ROWS else _SINGLE_ROW_TILE_COLUMNS, columns)
    height = TILE_ROWS if rows >= TILE_ROWS else 1

    def locate(x: Tensor) -> _Matrix:
        node = x.node
        array = arrays.constant(node.values) if isinstance(node, nodes.Constant) else stored[node]
        return _Matrix(array, int(x.positions.flat[0]), strides_of(x) or ())

    left = locate(left_tensor)
    result = _Matrix(target, 0, (rows * columns if batch > 1 else 0, columns, 1))
    # The columns of the right operand that one tile reads are its panel. Panels are contiguous in
    # a constant. Those of a variable are copied if several tiles read them.
    right: _Matrix | _PackedMatrix
    panel = None
    if right_tensor.value is not None:
        packed = arrays.constant(_pack(right_tensor.value, width))
        right = _PackedMatrix(packed, depth * columns if batch > 1 else 0, depth, has_strips=True)
    else:
        right = locate(right_tensor)
        if rows >= TILE_ROWS:
            panel = arrays.new(node.dtype, depth * width)

    def column_tile(width: int) -> list[str]:
        lines = []
        factors = right
        if panel and isinstance(right, _Matrix):
            move = f"{panel.at(f'k * {width} + j')} = {right.at('k', 'n + j')};"
            lines += syntax.for_loop("k", depth, syntax.for_loop("j", width, [move]))
            factors = _PackedMatrix(panel)
        for start, stop, step in _tiles(rows, height):
            tile = _tile(left, factors, result, step, depth, width)
            lines += syntax.for_loop("m", stop, tile, step, start)
        return lines

    lines = []
    for start, stop, step in _tiles(columns, width):
        lines += syntax.for_loop("n", stop, column_tile(step), step, start)
    if batch > 1:
        lines = syntax.for_loop("b", batch, lines)

    # Once a panel is copied, its place is free. So RTRL's `J M` takes the place of `M`.
    is_in_place = (
        panel and right_tensor.is_whole and rows == depth and left.array is not right.array
    )
    return Statement(
        lines,
        reads=[left.array, right.array],
        writes=[target, panel] if panel else [target],
        overwritable=[right.array] if is_in_place else [],
        operations=2 * node.size * depth,
        local_bytes=height * width * node.dtype.itemsize,
    )


def _tiles(length: int, size: int) -> list[tuple[int, int, int]]:
    """Return the start, the stop and the size of the whole tiles, and of the one that is left."""
    whole = length - length % size
    tiles = [(0, whole, size), (whole, length, length - whole)]
    return [(start, stop, step) for start, stop, step in tiles if start < stop]


def _split(values: np.ndarray, size: int, axis: int) -> list[np.ndarray]:
    return np.split(values, range(size, values.shape[axis], size), axis)


def _strip_width(width: int) -> int:
    return width if width % _STRIP_COLUMNS else _STRIP_COLUMNS


def _pack(values: np.ndarray, width: int) -> np.ndarray:
    """Return a matrix in the order in which it is read, which a processor can prefetch."""
    strips = [
        strip.reshape(len(values), -1)
        for panel in _split(values, width, axis=2)
        for group in _split(panel, _GROUP_DEPTH, axis=1)
        for strip in _split(group, _strip_width(panel.shape[2]), axis=2)
    ]
    return np.concatenate(strips, axis=1)


def _tile(
    left: _Matrix,
    right: _Matrix | _PackedMatrix,
    result: _Matrix,
    height: int,
    depth: int,
    width: int,
) -> list[str]:
    """Return the lines for the tile at row `m` and column `n`."""
    c_type = syntax.c_type(result.array.dtype)
    rows = [_plus("m", i) for i in range(height)]
    lines = [f"{c_type} sum{i}[{width}] = {{0}};" for i in range(height)]
    strip = _strip_width(width) if isinstance(right, _PackedMatrix) and right.has_strips else width
    for start, stop, count in _tiles(depth, _GROUP_DEPTH):
        if isinstance(right, _PackedMatrix):
            factors = right.group(count, width, strip)
        else:
            factors = [right.at(_plus("k", g), "n + j") for g in range(count)]
        scalars = []
        sums = []
        for i, row in enumerate(rows):
            names = [f"a{i}{g}" for g in range(count)]
            values = [f"{x} = {left.at(row, _plus('k', g))}" for g, x in enumerate(names)]
            scalars.append(f"const {c_type} {', '.join(values)};")
            products = " + ".join(f"{x} * {y}" for x, y in zip(names, factors, strict=True))
            total = f"sum{i}[{'s + j' if strip < width else 'j'}]"
            # A single row has few sums, so each is to wait for one addition, and not for a chain.
            sums.append(f"{total} {f'= {total} +' if height > 1 else '+='} {products};")
        loop = syntax.for_loop("j", strip, sums)
        if strip < width:
            loop = syntax.for_loop("s", width, loop, strip)
        lines += syntax.for_loop("k", stop, scalars + loop, count, start)
    for i, row in enumerate(rows):
        lines += syntax.for_loop("j", width, [f"{result.at(row, 'n + j')} = sum{i}[j];"])
    return lines


def _plus(variable: str, offset: int) -> str:
    return f"{variable} + {offset}" if offset else variable
