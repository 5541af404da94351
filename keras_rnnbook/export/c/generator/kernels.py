"""Writes the loops of element-wise arithmetic and of reductions.

The position of every value that a loop reads or writes is known beforehand, as an array. The loops
and their strides are found from those arrays, so no operator needs index arithmetic of its own.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from keras_rnnbook.export.c.generator import nodes, syntax
from keras_rnnbook.export.c.generator.nodes import Node, Tensor
from keras_rnnbook.export.c.generator.statements import Array, Arrays, Statement

# A sum of floats is vectorised only if it is written as this many independent ones.
_LANES = 16


class _SplitNeeded(Exception):
    """The values come from several parts of a `Join`. Each part needs a loop of its own."""

    def __init__(self, parts: np.ndarray) -> None:
        self.parts = parts


class _Body:
    """The statements that compute one value, in which `{n}` stands for the n-th position."""

    def __init__(self, stored: Mapping[Node, Array], arrays: Arrays) -> None:
        self.lines: list[str] = []
        self.positions: list[np.ndarray] = []
        self.loads: list[tuple[Array, np.ndarray | None]] = []
        self._stored = stored
        self._arrays = arrays
        # An entry holds its positions too, so that their id is not used again.
        self._values: dict[tuple[Node, int], tuple[str, np.ndarray]] = {}

    def index(self, positions: np.ndarray) -> str:
        """Return what stands for these positions."""
        self.positions.append(positions)
        return f"{{{len(self.positions) - 1}}}"

    def read(self, x: Tensor, indices: np.ndarray) -> str:
        """Return an operand that holds the tensor's values at these flat indices."""
        if x.size == 1:
            return self.value(x.node, np.broadcast_to(x.positions.ravel(), indices.shape))
        return self.value(x.node, indices if x.is_whole else x.positions.ravel()[indices])

    def value(self, node: Node, positions: np.ndarray) -> str:
        """Return an operand that holds the node's values at these positions."""
        key = node, 0 if node.size == 1 else id(positions)
        if key not in self._values:
            self._values[key] = self._compute(node, positions), positions
        return self._values[key][0]

    def _compute(self, node: Node, positions: np.ndarray) -> str:
        if isinstance(node, nodes.Constant):
            values = node.values[positions[: 1 if node.size == 1 else None]]
            if values.tobytes() == values[:1].tobytes() * len(values):
                return syntax.literal(values[0])
        if isinstance(node, nodes.Constant) or node in self._stored:
            array = self._array_of(node)
            self.loads.append((array, positions))
            return array.name if array.is_variable else array.at(self.index(positions))
        if isinstance(node, nodes.Join):
            parts = node.find_parts(positions)
            if (parts != parts[0]).any():
                raise _SplitNeeded(parts)
            return self.read(node.operands[parts[0]], positions - node.starts[parts[0]])

        operands = [self.read(x, positions) for x in node.operands]
        if isinstance(node, nodes.Lookup):
            table = self._array_of(node.table)
            self.loads.append((table, None))
            text = table.at(f"{operands[0]} + {self.index(node.offsets[positions])}")
        elif isinstance(node, nodes.Elementwise) and node.operator != "Identity":
            text = syntax.expression(node.operator, operands, node.operands[-1].dtype, node.dtype)
        else:
            return operands[0]
        name = f"t{len(self.lines)}"
        self.lines.append(f"const {syntax.c_type(node.dtype)} {name} = {text};")
        return name

    def _array_of(self, node: Node) -> Array:
        if isinstance(node, nodes.Constant):
            return self._arrays.constant(node.values)
        return self._stored[node]


class _LoopNest(NamedTuple):
    """Loops that run through some arrays of positions.

    Attributes:
        extents: The length of each loop, the innermost first. Loop n counts `i<n>`.
        indices: For each array of positions, the expression that gives them.
        tables: The constants that those expressions read.
    """

    extents: list[int]
    indices: list[str]
    tables: list[Array]


def write_kernel(
    node: Node, target: Array, stored: Mapping[Node, Array], arrays: Arrays
) -> Statement:
    """Return the statement that fills `target` with a node, and computes those fused with it."""
    operator = node.operator if isinstance(node, nodes.Reduce) else None
    lines: list[str] = []
    if isinstance(node, nodes.Reduce):
        places = node.targets.ravel()
        indices = np.arange(len(places), dtype=np.int32)
        start = (
            f"{target.at('i')} = {syntax.literal(syntax.neutral_value(node.operator, node.dtype))};"
        )
        lines += [start] if target.is_variable else syntax.for_loop("i", target.size, [start])
    else:
        places = indices = np.arange(node.size, dtype=np.int32)

    overwritable: dict[Array, bool] = {}
    operations = 0
    is_filled = False
    regions = [(indices, places)]
    while regions:
        indices, places = regions.pop()
        body = _Body(stored, arrays)
        place = body.index(places)
        try:
            value = body.read(node.operands[0], indices) if operator else body.value(node, indices)
        except _SplitNeeded as split:
            selections = [split.parts == part for part in np.unique(split.parts)[::-1]]
            regions += [(indices[selection], places[selection]) for selection in selections]
            continue
        nest = _find_loops(body.positions, arrays)
        if nest.tables and isinstance(node, nodes.Stored) and not (body.loads or is_filled):
            # Padding is written everywhere first, which takes no table of its places.
            filling = [*body.lines, f"{target.at('i')} = {value};"]
            lines = syntax.for_loop("i", target.size, filling) + lines
            is_filled = True
            continue
        if operator:
            lines += _reduction_loops(nest, body.lines, value, target, operator)
        else:
            inner = [*body.lines, f"{target.at(place)} = {value};"]
            lines += _elementwise_loops(nest, [x.format(*nest.indices) for x in inner])
        operations += len(indices) * (len(body.lines) + bool(operator))
        for array, positions in [*body.loads, *((table, None) for table in nest.tables)]:
            is_aligned = positions is not None and np.array_equal(positions, places)
            overwritable[array] = overwritable.get(array, not operator) and is_aligned
    safe = [array for array, is_safe in overwritable.items() if is_safe and not is_filled]
    return Statement(lines, list(overwritable), [target], safe, operations)


def _find_loops(all_positions: Sequence[np.ndarray], arrays: Arrays) -> _LoopNest:
    """Return loops with strides that give the positions. A table holds those that have none."""
    extents: list[int] = []
    terms: list[list[tuple[str, int]]] = [[] for _ in all_positions]
    tables = []
    offsets: list[int | str] = [int(positions[0]) for positions in all_positions]
    while (count := len(all_positions[0])) > 1:
        variable = f"i{len(extents)}"
        steps = [np.diff(positions) for positions in all_positions]
        # A loop ends wherever any stride changes.
        breaks = [np.flatnonzero(step != step[0]) + 1 for step in steps]
        extent = math.gcd(count, *(int(np.gcd.reduce(x, initial=0)) for x in breaks))
        for i, positions in enumerate(all_positions):
            if extent == 1 and breaks[i].size:
                tables.append(
                    arrays.constant(positions.astype(np.min_scalar_type(positions.max())))
                )
                offsets[i] = f"(ptrdiff_t){tables[-1].at(variable)}"
            else:
                terms[i].insert(0, (variable, int(steps[i][0])))
        extents.append(count if extent == 1 else extent)
        all_positions = [positions[:: extents[-1]] for positions in all_positions]
    return _LoopNest(extents, list(map(syntax.linear, offsets, terms)), tables)


def _nested(lines: list[str], extents: Sequence[int], first: int) -> list[str]:
    """Return the lines inside the loops from the `first` outwards."""
    for depth in range(first, len(extents)):
        lines = syntax.for_loop(f"i{depth}", extents[depth], lines)
    return lines


def _in_loops(lines: list[str], extents: Sequence[int], first: int = 0) -> list[str]:
    """Return the lines inside those loops, or inside braces if there is none."""
    if len(extents) > first or len(lines) == 1:
        return _nested(lines, extents, first)
    return syntax.braced("", lines)


def _elementwise_loops(nest: _LoopNest, body: list[str]) -> list[str]:
    has_table = any("[i0]" in index for index in nest.indices)
    if not nest.extents or nest.extents[0] < _LANES or has_table:
        return _in_loops(body, nest.extents)
    return _nested(["RB_INDEPENDENT", *_nested(body, nest.extents[:1], 0)], nest.extents, 1)


def _reduction_loops(
    nest: _LoopNest, body: list[str], value: str, target: Array, operator: str
) -> list[str]:
    body = [line.format(*nest.indices) for line in body]
    value = value.format(*nest.indices)
    place = target.at(nest.indices[0])
    dtype = target.dtype

    def combine(total: str, term: str) -> str:
        return f"{total} = {syntax.expression(operator, [total, term], dtype, dtype)};"

    depth = len(nest.extents)
    inner = next((n for n in range(depth) if re.search(rf"\bi{n}\b", nest.indices[0])), depth)
    if not inner:
        return _in_loops([*body, combine(place, value)], nest.extents)

    # The inner loops add to one place, so their total is kept in local variables.
    extent = nest.extents[0]
    c_type = syntax.c_type(dtype)
    in_lanes = extent - extent % _LANES if dtype.kind == "f" else 0
    before = [f"{c_type} total = {place};"]
    loops = []
    after = []
    if in_lanes:
        neutral = syntax.literal(syntax.neutral_value(operator, dtype))
        before += [f"{c_type} lanes[{_LANES}];"]
        before += syntax.for_loop("j", _LANES, [f"lanes[j] = {neutral};"])
        lane = [*body, combine("lanes[j]", value)]
        if any("i0" in index for index in nest.indices):
            lane.insert(0, "const ptrdiff_t i0 = start + j;")
        loops += syntax.for_loop("start", in_lanes, syntax.for_loop("j", _LANES, lane), _LANES)
        for half in (_LANES // 2, _LANES // 4):
            after += syntax.for_loop("j", half, [combine("lanes[j]", f"lanes[j + {half}]")])
        after += syntax.for_loop("j", _LANES // 4, [combine("total", "lanes[j]")])
    if in_lanes < extent:
        loops += syntax.for_loop("i0", extent, [*body, combine("total", value)], start=in_lanes)
    loops = _nested(loops, nest.extents[:inner], 1)
    return _in_loops([*before, *loops, *after, f"{place} = total;"], nest.extents, first=inner)
