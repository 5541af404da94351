"""Turns the nodes of a plan into statements, in an order that needs little memory."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

from keras_rnnbook.export.c.generator import nodes, syntax
from keras_rnnbook.export.c.generator.fusion import Plan
from keras_rnnbook.export.c.generator.kernels import write_kernel
from keras_rnnbook.export.c.generator.matmul import write_matmul
from keras_rnnbook.export.c.generator.nodes import Block, Node
from keras_rnnbook.export.c.generator.statements import Array, Arrays, Compound, Copy, Statement


class Lowering:
    """Writes the statements of a function.

    Args:
        plan: Says which nodes get an array.
        parameters: The array of each input and of each state tensor.
        arrays: Makes the other arrays.
        status_of: Gives the status with which a check fails, from its message.
    """

    def __init__(
        self,
        plan: Plan,
        parameters: Mapping[Node, Array],
        arrays: Arrays,
        status_of: Callable[[str], str],
    ) -> None:
        self._plan = plan
        self._stored = dict(parameters)
        self._state = [array for array in parameters.values() if array.is_state]
        self._arrays = arrays
        self._status_of = status_of

    def write_block(self, block: Block, targets: Mapping[int, Array]) -> list[Statement]:
        """Return a block's statements. The last ones copy some of its results to their targets."""
        statements = [self._write_node(node) for node in self._plan.statements[block]]
        copies = [Copy(self._stored[block.results[i]], x) for i, x in targets.items() if x.size]
        return [*_schedule(statements, [copy.source for copy in copies]), *copies]

    def _write_node(self, node: Node) -> Statement:
        if isinstance(node, nodes.Branch):
            return self._write_branch(node)
        if isinstance(node, nodes.Loop):
            return self._write_loop(node)
        if isinstance(node, nodes.Check):
            return self._write_check(node)
        target = self._arrays.new(node.dtype, node.size)
        statement: Statement
        if not node.size:
            statement = Statement()
        elif isinstance(node, nodes.MatMul):
            statement = write_matmul(node, target, self._stored, self._arrays)
        elif self._is_copy(node):
            statement = Copy(self._stored[node.operands[0].node], target)
        else:
            statement = write_kernel(node, target, self._stored, self._arrays)
        self._stored[node] = target
        return statement

    def _is_copy(self, node: Node) -> bool:
        if not isinstance(node, nodes.Elementwise) or node.operator != "Identity":
            return False
        return node.operands[0].is_whole and node.operands[0].node in self._stored

    def _write_check(self, node: nodes.Check) -> Statement:
        holds = self._stored[node.operands[0].node]
        line = f"if (!{holds.at(0)}) return {self._status_of(node.message)};"
        # It counts as reading the state, so that nothing overwrites the state before it.
        return Statement([line], reads=[holds, *self._state], can_fail=True)

    def _write_branch(self, node: nodes.Branch) -> Statement:
        condition = self._stored[node.operands[0].node]
        targets = self._declare_results(node)
        blocks = [self.write_block(block, targets) for block in node.blocks]
        return Compound(
            lines=[f"if ({condition.at(0)})", "else"],
            reads=[condition, *_free_arrays(blocks[0]), *_free_arrays(blocks[1])],
            writes=list(targets.values()),
            operations=max(sum(x.operations for x in block) for block in blocks),
            can_fail=any(x.can_fail for block in blocks for x in block),
            blocks=blocks,
            condition=[condition],
        )

    def _write_loop(self, node: nodes.Loop) -> Statement:
        (block,) = node.blocks
        results = self._declare_results(node)
        variables = {}
        before: list[Statement] = []
        for i, (variable, initial) in enumerate(zip(node.variables, node.operands, strict=True)):
            variables[i] = results.get(i) or self._arrays.new(variable.dtype, variable.size)
            self._stored[variable] = variables[i]
            if variable.size:
                before.append(Copy(self._stored[initial.node], variables[i]))
        body = self.write_block(block, variables)

        counter = variables[0]
        stacks = {i: x for i, x in results.items() if i not in variables and x.size}
        for i, stack in stacks.items():
            item = self._stored[block.results[i]]
            line = f"{stack.at(f'{counter.name} * {item.size} + i')} = {item.at('i')};"
            lines = syntax.for_loop("i", item.size, [line])
            # It fills a part of the stack and keeps the rest, which is like reading that.
            position = next(j for j, x in enumerate(body) if counter in x.writes)
            body.insert(position, Statement(lines, reads=[item, stack, counter]))
        before.append(Statement(writes=list(stacks.values())))
        opening = f"while ({counter.name} < {node.count})"
        inner = [*before, Compound([opening], _free_arrays(body), blocks=[body], is_loop=True)]
        return Compound(
            lines=[""],
            reads=_free_arrays(inner),
            writes=list(results.values()),
            operations=node.count * sum(x.operations for x in body),
            can_fail=any(x.can_fail for x in body),
            blocks=[inner],
        )

    def _declare_results(self, node: Node) -> dict[int, Array]:
        for result in self._plan.results[node]:
            self._stored[result] = self._arrays.new(result.dtype, result.size)
        return {result.index: self._stored[result] for result in self._plan.results[node]}


def _free_arrays(statements: Iterable[Statement]) -> list[Array]:
    """Return the arrays that some statements read before they write them."""
    free: list[Array] = []
    written: set[Array] = set()
    for statement in statements:
        free += [array for array in statement.reads if array not in written]
        written.update(statement.writes)
    return list(dict.fromkeys(free))


def _schedule(statements: Sequence[Statement], results: Sequence[Array]) -> list[Statement]:
    """Return the statements with the checks early, and with few large arrays alive at a time.

    Of those that can run, the next is the one that adds the least memory, and one that frees none
    comes late. So whatever replaces a state tensor waits for the others that read that tensor, and
    can then overwrite it.
    """
    writers = {array: x for x in statements for array in x.writes}
    needs = {x: {writers[array] for array in x.reads if array in writers} for x in statements}
    readers = Counter(array for x in statements for array in set(x.reads))
    used = {array for x in statements if not isinstance(x, Copy) for array in x.reads}
    is_last = {x: used.isdisjoint(x.writes) for x in statements}
    readers.update(results)
    urgent = set()
    for x in reversed(statements):
        if x.can_fail or x in urgent:
            urgent |= {x, *needs[x]}

    def priority(x: Statement) -> tuple[bool, bool, bool, int]:
        freed = sum(a.nbytes for a in set(x.reads) if a.can_share and readers[a] == 1)
        added = sum(a.nbytes for a in x.writes if a.can_share) - freed
        return x not in urgent, is_last[x] and added > 0, added > 0 and not freed, added

    waiting = list(statements)
    done: dict[Statement, None] = {}
    while waiting:
        chosen = min((x for x in waiting if needs[x] <= done.keys()), key=priority)
        waiting.remove(chosen)
        done[chosen] = None
        readers.subtract(set(chosen.reads))
    return list(done)
