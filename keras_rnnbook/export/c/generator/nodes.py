"""The graph that the generator works on. A node is a flat array, and a tensor is a view of one."""

import itertools
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

Bounds = tuple[float, float]
UNBOUNDED: Bounds = (-math.inf, math.inf)
_CREATION_ORDER = itertools.count()


class UnsupportedError(ValueError):
    """The generator has no code for something. The message names it."""


class Block:
    """A branch, the body of a loop, or the whole function.

    Attributes:
        results: The nodes that it gives.
        checks: The nodes that may end the function with an error, whether or not they are read.
    """

    def __init__(self, is_loop: bool = False) -> None:
        self.is_loop = is_loop
        self.results: list[Node] = []
        self.checks: list[Node] = []


class Node:
    """An array of values that is computed from some tensors.

    Attributes:
        order: It is larger than that of every node which this one reads.
        loops: The bodies of the loops from one iteration of which to the next it may change.
        bounds: The least and the largest value that it can hold, if it holds integers.
    """

    def __init__(self, dtype: DTypeLike, size: int, operands: Sequence["Tensor"] = ()) -> None:
        self.dtype = np.dtype(dtype)
        self.size = size
        self.operands = list(operands)
        self.order = next(_CREATION_ORDER)
        self.loops: frozenset[Block] = frozenset().union(*(x.node.loops for x in operands))
        self.bounds = UNBOUNDED


class Tensor:
    """Some of a node's values, in a shape.

    Args:
        node: Holds the values.
        shape: The tensor's shape.
        positions: Where each value lies in the node. None means all of them, in their order.
    """

    def __init__(
        self, node: Node, shape: Sequence[int], positions: np.ndarray | None = None
    ) -> None:
        self.node = node
        self.shape = tuple(map(int, shape))
        self.size = math.prod(self.shape)
        self.dtype = node.dtype
        if positions is not None and self.size == node.size and _counts_up(positions):
            positions = None
        self._positions = positions
        self.is_whole = positions is None

    @property
    def positions(self) -> np.ndarray:
        """Where each value lies in the node, in the tensor's shape."""
        if self._positions is None:
            return np.arange(self.size, dtype=np.int32).reshape(self.shape)
        return self._positions

    @cached_property
    def value(self) -> np.ndarray | None:
        """Its values if they are constant, and otherwise None."""
        if not self.size:
            return np.zeros(self.shape, self.dtype)
        if not isinstance(self.node, Constant):
            return None
        if self.is_whole:
            return self.node.values.reshape(self.shape)
        return np.asarray(self.node.values[self.positions])

    def view(self, positions: np.ndarray) -> "Tensor":
        """Return the tensor of the values at these positions of the same node."""
        positions = np.asarray(positions)
        if isinstance(self.node, Join) and positions.size:
            first, last = self.node.find_parts(np.array([positions.min(), positions.max()]))
            if first == last:
                part = self.node.operands[first]
                return part.view(part.positions.ravel()[positions - self.node.starts[first]])
        return Tensor(self.node, positions.shape, positions)

    def reshape(self, shape: Sequence[int]) -> "Tensor":
        """Return the same values in another shape, in which -1 stands for the size that is left."""
        if self.is_whole:
            return Tensor(self.node, np.broadcast_to(0, self.size).reshape(shape).shape)
        return self.view(self.positions.reshape(shape))

    def transpose(self, *axes: int) -> "Tensor":
        """Return the tensor with its axes in this order."""
        return self.view(self.positions.transpose(axes))

    def broadcast_to(self, shape: Sequence[int]) -> "Tensor":
        """Return the tensor repeated along its axes of size one, and along new leading ones."""
        if math.prod(shape) == self.size:
            return self.reshape(shape)
        return Tensor(self.node, shape, np.broadcast_to(self.positions, tuple(shape)))

    def __getitem__(self, index: Any) -> "Tensor":
        return self.view(self.positions[index])


class Constant(Node):
    """Values that are known when the code is generated."""

    def __init__(self, values: np.ndarray) -> None:
        super().__init__(values.dtype, values.size)
        self.values = values.ravel()
        if values.dtype.kind in "iu" and values.size:
            self.bounds = int(values.min()), int(values.max())


class Parameter(Node):
    """An input or a state tensor of the function, or a variable of a loop."""


class Elementwise(Node):
    """An operator of `syntax.expression`. An operand has the node's size, or just one value."""

    def __init__(
        self, operator: str, dtype: DTypeLike, size: int, operands: Sequence[Tensor]
    ) -> None:
        super().__init__(dtype, size, operands)
        self.operator = operator


class Stored(Elementwise):
    """A copy of a tensor that always gets an array."""

    def __init__(self, source: Tensor) -> None:
        super().__init__("Identity", source.dtype, source.size, [source])


class Lookup(Node):
    """`table[start + offsets]`, where the one operand, `start`, is known only at run time."""

    def __init__(self, table: Node, start: Tensor, offsets: np.ndarray) -> None:
        super().__init__(table.dtype, offsets.size, [start])
        self.table = table
        self.offsets = offsets.ravel()
        self.loops |= table.loops
        self.bounds = table.bounds


class Join(Node):
    """The values of its operands, one after the other."""

    def __init__(self, parts: Sequence[Tensor]) -> None:
        sizes = [part.size for part in parts]
        super().__init__(parts[0].dtype, sum(sizes), parts)
        self.starts = np.cumsum([0, *sizes[:-1]], dtype=np.int32)
        self.bounds = widest_bounds(parts)

    def find_parts(self, positions: np.ndarray) -> np.ndarray:
        """Return the index of the operand in which each position lies."""
        return np.searchsorted(self.starts, positions, side="right") - 1


class Reduce(Node):
    """Combines each value of its operand, by a binary operator, into the place in `targets`."""

    def __init__(self, operator: str, size: int, source: Tensor, targets: np.ndarray) -> None:
        super().__init__(source.dtype, size, [source])
        self.operator = operator
        self.targets = targets


class MatMul(Node):
    """The product of `(batch, rows, depth)` and `(batch, depth, columns)`. Both have strides."""

    def __init__(self, left: Tensor, right: Tensor) -> None:
        super().__init__(left.dtype, math.prod(left.shape[:2]) * right.shape[2], [left, right])


class Check(Node):
    """Ends the function with an error unless its operand, one boolean, is true."""

    def __init__(self, holds: Tensor, message: str) -> None:
        super().__init__(bool, 0, [holds])
        self.message = message


class ControlFlow(Node):
    """A node that runs some blocks. Its `Result` nodes hold what those give."""

    def __init__(self, operands: Sequence[Tensor], blocks: Sequence[Block]) -> None:
        super().__init__(bool, 0, operands)
        self.blocks = list(blocks)
        for block in blocks:
            self.loops = self.loops.union(*(x.loops for x in block.results + block.checks))
        self.loops -= set(blocks)


class Branch(ControlFlow):
    """Runs its first block if its operand is true, and otherwise its second."""


class Loop(ControlFlow):
    """Runs its block `count` times.

    Its operands are the first values of its `variables`. The block gives their next values, and
    then the values that are stacked.
    """

    def __init__(
        self, count: int, body: Block, variables: Sequence[Node], initial: Sequence[Tensor]
    ) -> None:
        super().__init__(initial, [body])
        self.count = count
        self.variables = list(variables)


class Result(Node):
    """One of the arrays that a branch or a loop gives."""

    def __init__(self, owner: ControlFlow, index: int, dtype: DTypeLike, size: int) -> None:
        super().__init__(dtype, size)
        self.owner = owner
        self.index = index
        self.loops = owner.loops


def constant(values: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
    """Return a tensor of known values."""
    array = np.asarray(values, dtype)
    return Tensor(Constant(array), array.shape)


def widest_bounds(tensors: Sequence[Tensor]) -> Bounds:
    """Return bounds that hold for all of the tensors."""
    return min(x.node.bounds[0] for x in tensors), max(x.node.bounds[1] for x in tensors)


def _counts_up(positions: np.ndarray) -> bool:
    return np.array_equal(positions.ravel(), np.arange(positions.size))
