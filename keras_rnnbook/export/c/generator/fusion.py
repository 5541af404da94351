"""Decides which nodes get an array, and in which block each of those is computed.

A node without an array is computed inside each loop that reads it. That saves memory and time, as
long as none of its values is computed twice. So the nodes are visited from the results backwards,
with a count of how often their values would be computed.
"""

import heapq
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

from keras_rnnbook.export.c.generator import nodes
from keras_rnnbook.export.c.generator.nodes import Block, Node, Tensor
from keras_rnnbook.export.c.generator.syntax import COSTLY_OPERATORS

# Cheap arithmetic on an array of this size is repeated up to so many times, to save the array.
_MEDIUM_SIZE = 256
_MEDIUM_RECOMPUTATIONS = 3
# A large array is worth more, and also the operators that take one slow instruction. An optimiser's
# proposed weights then need no array: their norm, their trial and their use each compute them.
_LARGE_SIZE = 2048
_LARGE_RECOMPUTATIONS = 4
_SINGLE_INSTRUCTIONS = ("Div", "Sqrt")
# These bound the size of a loop's body, and the number of loops into which one is split.
_MAX_FUSED_DEPTH = 48
_MAX_FUSED_PARTS = 8


@dataclass
class _Demand:
    """What the nodes that have been visited need of one that has not."""

    block: Block  # the innermost one that holds all of its readers
    evaluations: dict[Hashable, float] = field(default_factory=dict)  # for each way it is read
    needs_array: bool = False
    depth: int = 0


class Plan:
    """The nodes that are written as statements.

    Attributes:
        statements: For each block, those nodes in an order in which they can be computed.
        results: For each branch and each loop, those of its results that are read.
    """

    def __init__(self, root: Block) -> None:
        self.statements: dict[Block, list[Node]] = defaultdict(list)
        self.results: dict[Node, list[nodes.Result]] = defaultdict(list)
        self._paths = {root: [root]}  # from the outermost block to each one
        self._demands: dict[Node, _Demand] = {}
        self._queue: list[tuple[int, Node]] = []
        for node in root.results + root.checks:
            self._require(node, root)
        while self._queue:
            self._visit(heapq.heappop(self._queue)[1])
        for statements in self.statements.values():
            statements.reverse()

    def _visit(self, node: Node) -> None:
        demand = self._demands.pop(node)
        if isinstance(node, nodes.Constant | nodes.Parameter):
            return
        block = self._outside_loops(node, demand.block)
        if isinstance(node, nodes.Result):
            self.results[node.owner].append(node)
            self._require(node.owner, block)
            return
        if block is not demand.block or not _can_be_fused(node, demand):
            self.statements[block].append(node)
            demand = _Demand(block, {node: node.size})

        if isinstance(node, nodes.ControlFlow):
            self._visit_blocks(node, block)
        if isinstance(node, nodes.Lookup):
            self._require(node.table, block)
        for operand in node.operands:
            if _reads_array(node, operand):
                self._require(operand.node, block)
            else:
                self._read(operand, node, demand)

    def _visit_blocks(self, node: nodes.ControlFlow, outer: Block) -> None:
        indices = {result.index for result in self.results[node]}
        if isinstance(node, nodes.Loop):
            indices.update(range(len(node.variables)))
        for block in node.blocks:
            self._paths[block] = [*self._paths[outer], block]
            for required in [*(block.results[i] for i in indices), *block.checks]:
                self._require(required, block)

    def _read(self, operand: Tensor, reader: Node, of_reader: _Demand) -> None:
        demand = self._demand(operand.node, of_reader.block)
        demand.depth = max(demand.depth, of_reader.depth + 1)
        is_elementwise = isinstance(reader, nodes.Elementwise)
        for way, count in of_reader.evaluations.items():
            if not is_elementwise:
                count = count * operand.size / reader.size
            # A loop computes a value once, if all that read it do so at the same position.
            at_same_position = is_elementwise and operand.is_whole
            demand.evaluations[way if at_same_position else (way, operand)] = count

    def _require(self, node: Node, block: Block) -> None:
        self._demand(node, block).needs_array = True

    def _demand(self, node: Node, block: Block) -> _Demand:
        if node not in self._demands:
            self._demands[node] = _Demand(block)
            heapq.heappush(self._queue, (-node.order, node))
        demand = self._demands[node]
        demand.block = [x for x in self._paths[block] if x in self._paths[demand.block]][-1]
        return demand

    def _outside_loops(self, node: Node, block: Block) -> Block:
        """Return the block, or the one around the loops in which the node does not change."""
        # A node that may fail stays where it is, or it might run when its branch does not.
        if node in block.checks:
            return block
        path = self._paths[block]
        for depth in reversed(range(len(path))):
            if path[depth] in node.loops:
                break
            if path[depth].is_loop:
                block = path[depth - 1]
        return block


def _reads_array(node: Node, operand: Tensor) -> bool:
    """Return whether a node can read this operand only from an array."""
    if isinstance(node, nodes.MatMul):
        # A single row reads each value of the matrix once, so it can as well compute them.
        left, right = node.operands
        return not (operand is right and left.shape[1] == 1 and right.size >= _LARGE_SIZE)
    return isinstance(node, nodes.ControlFlow | nodes.Check)


def _can_be_fused(node: Node, demand: _Demand) -> bool:
    if demand.needs_array or isinstance(node, nodes.Stored) or demand.depth > _MAX_FUSED_DEPTH:
        return False
    times = sum(demand.evaluations.values()) / node.size if node.size else 0
    if isinstance(node, nodes.Join) and len(node.operands) > _MAX_FUSED_PARTS:
        return False
    if not isinstance(node, nodes.Elementwise | nodes.Lookup | nodes.Join):
        return False
    operator = node.operator if isinstance(node, nodes.Elementwise) else None
    is_cheap = operator not in COSTLY_OPERATORS
    if node.size >= _MEDIUM_SIZE and isinstance(node, nodes.Join):
        return times <= _LARGE_RECOMPUTATIONS
    if node.size >= _LARGE_SIZE and (is_cheap or operator in _SINGLE_INSTRUCTIONS):
        return times <= _LARGE_RECOMPUTATIONS
    return times <= (_MEDIUM_RECOMPUTATIONS if node.size >= _MEDIUM_SIZE and is_cheap else 1)
