"""Reads an ONNX graph into nodes, with its branches, its loops and its run-time checks."""

import math
from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
from onnx.numpy_helper import to_array
from onnx.reference import ReferenceEvaluator

from keras_rnnbook.export.c.generator import indexing, nodes, operators, products
from keras_rnnbook.export.c.generator.building import apply, copy, rearrange, reduce
from keras_rnnbook.export.c.generator.nodes import Block, Node, Tensor, UnsupportedError, constant

Scope = MutableMapping[str, Tensor]

_TRANSLATIONS = operators.TRANSLATIONS | products.TRANSLATIONS
_MAX_ITERATIONS = 2**16
# An array with this many values is large enough that a second copy of it is worth avoiding.
_LARGE_SIZE = 256
# A branch with one of these costs too much to be computed on the chance that it is needed.
_NOT_SPECULATED = ("Conv", "Einsum", "Gemm", "If", "Loop", "MatMul")
_RANDOM_OPERATORS = ("Bernoulli", "Multinomial", "Random")


def import_model(
    model: onnx.ModelProto, parameters: Sequence[Tensor]
) -> tuple[Block, list[tuple[int, ...]]]:
    """Return the block that computes the model's outputs from these inputs, and their shapes.

    Raises:
        UnsupportedError: If there is no code for one of its operators.
    """
    importer = _Importer({x.domain: x.version for x in model.opset_import})
    # The copy of a single value is a local variable, which no store through a pointer can change.
    inputs = [copy(x) if x.size == 1 else x for x in parameters]
    with importer.opened(Block()) as block:
        outputs = importer.run(model.graph, inputs, {})
    block.results = _as_results(outputs)
    return block, [y.shape for y in outputs]


class _Importer:
    def __init__(self, opsets: dict[str, int]) -> None:
        self._opsets = opsets
        self._blocks: list[Block] = []

    @contextmanager
    def opened(self, block: Block) -> Iterator[Block]:
        """Have the checks that are met meanwhile belong to this block."""
        self._blocks.append(block)
        yield block
        self._blocks.pop()

    def run(self, graph: onnx.GraphProto, inputs: Sequence[Tensor], outer: Scope) -> list[Tensor]:
        """Return the outputs of a graph on these inputs."""
        scope = _open_scope(graph, inputs, outer)
        self._run_nodes(graph.node, scope)
        return [scope[output.name] for output in graph.output]

    def _run_nodes(self, graph_nodes: Sequence[onnx.NodeProto], scope: Scope) -> None:
        for node in graph_nodes:
            outputs = self._translate(node, scope)
            outputs = [outputs] if isinstance(outputs, Tensor) else outputs
            scope.update(zip(node.output, outputs, strict=True))

    def _translate(self, node: onnx.NodeProto, scope: Scope) -> Tensor | list[Tensor]:
        operator = node.op_type
        inputs: list[Any] = [scope[name] if name else None for name in node.input]
        attributes = {x.name: onnx.helper.get_attribute_value(x) for x in node.attribute}
        if operator == "If":
            return self._branch(inputs[0], scope, **attributes)
        if operator == "Loop":
            return self._loop(inputs[0], inputs[1], inputs[2:], scope, **attributes)
        if _is_foldable(operator, inputs):
            return list(map(_held_constant, self._evaluate(node, [x and x.value for x in inputs])))
        if operator == "Reshape" and inputs[0].size == 1 and inputs[1].value is None:
            return self._assertion(inputs[0], inputs[1], node.name)
        if operator in ("Gather", "GatherElements", "GatherND") and inputs[1].value is None:
            return indexing.gather(self._check, operator, *inputs, **attributes)
        if operator == "ReverseSequence" and inputs[1].value is None:
            return indexing.reverse(self._check, *inputs, **attributes)
        if operator == "ScatterND" and (inputs[1].value is None or _combines(attributes)):
            return indexing.scatter(self._check, *inputs, **attributes)
        if operator in operators.MOVING_OPERATORS:
            return self._move(node, inputs, operators.MOVING_OPERATORS[operator])
        if operator in ("ScatterElements", "ScatterND") and not _combines(attributes):
            return self._move(node, inputs, (0, 2))
        if operator == "Where" and _keeps_or_replaces_state(*inputs):
            return self._replacement(*inputs)
        if operator not in _TRANSLATIONS:
            raise UnsupportedError(f"the operator {operator}")
        return _TRANSLATIONS[operator](*inputs, **attributes)

    def _evaluate(self, node: onnx.NodeProto, arrays: Sequence[Any]) -> list[np.ndarray]:
        """Run one node by ONNX's reference implementation."""
        renamed = onnx.NodeProto()
        renamed.CopyFrom(node)
        renamed.input[:] = [name and f"input_{i}" for i, name in enumerate(node.input)]
        feed = {name: x for name, x in zip(renamed.input, arrays, strict=True) if name}
        inputs = list(map(onnx.helper.make_empty_tensor_value_info, feed))
        outputs = list(map(onnx.helper.make_empty_tensor_value_info, node.output))
        graph = onnx.helper.make_graph([renamed], node.op_type, inputs, outputs)
        with np.errstate(all="ignore"):
            results = ReferenceEvaluator(graph, self._opsets).run(None, feed)
        return list(map(np.asarray, results))

    def _move(
        self, node: onnx.NodeProto, inputs: list[Any], data: Sequence[int] | None
    ) -> list[Tensor]:
        data = range(len(inputs)) if data is None else data

        def move(*positions: np.ndarray) -> list[np.ndarray]:
            arrays = dict(zip(data, positions, strict=True))
            for i, x in enumerate(inputs):
                if i not in data:
                    arrays[i] = x and operators.known(x, f"the operator {node.op_type}'s layout")
            return self._evaluate(node, [arrays[i] for i in range(len(inputs))])

        return rearrange(move, [inputs[i] for i in data])

    def _check(self, holds: Tensor, message: str) -> None:
        everywhere = reduce("And", holds, range(len(holds.shape)))
        self._blocks[-1].checks.append(nodes.Check(copy(everywhere), message))

    def _assertion(self, one: Tensor, shape: Tensor, name: str) -> Tensor:
        """Read what `ops.assertions.with_assertion` has left: a reshape, named by its message."""
        message = name.rpartition("/")[2]  # The scopes of the layers come before it.
        self._check(apply("Equal", shape, 1), message.replace("_", " "))
        return one.reshape([1] * shape.size)

    def _branch(
        self,
        condition: Tensor,
        scope: Scope,
        then_branch: onnx.GraphProto,
        else_branch: onnx.GraphProto,
    ) -> list[Tensor]:
        if condition.value is not None:
            return self.run(then_branch if condition.value.item() else else_branch, [], scope)
        with self.opened(Block()) as first:
            if_true = self.run(then_branch, [], scope)
        with self.opened(Block()) as second:
            if_false = self.run(else_branch, [], scope)
        if [x.shape for x in if_true] != [x.shape for x in if_false]:
            raise UnsupportedError("branches that give different shapes")

        # An optimiser's results need no arrays of their own once they are selected value by value.
        both = [*then_branch.node, *else_branch.node]
        is_cheap = not any(node.op_type.startswith(_NOT_SPECULATED) for node in both)
        is_large = any(x.size >= _LARGE_SIZE for x in if_true)
        if is_cheap and is_large and not first.checks and not second.checks:
            scalar = condition.reshape(())
            return [apply("Where", scalar, *pair) for pair in zip(if_true, if_false, strict=True)]
        first.results = _as_results(if_true)
        second.results = _as_results(if_false)
        return self._results_of(nodes.Branch([copy(condition)], [first, second]), if_true)

    def _replacement(self, condition: Tensor, if_true: Tensor, if_false: Tensor) -> list[Tensor]:
        """Translate a selection as a branch, in which the old state is free to be overwritten."""
        blocks = [Block(), Block()]
        blocks[0].results = _as_results([if_true])
        blocks[1].results = _as_results([if_false])
        return self._results_of(nodes.Branch([copy(condition)], blocks), [if_true])

    def _loop(
        self,
        limit: Tensor | None,
        condition: Tensor | None,
        initial: list[Tensor],
        scope: Scope,
        body: onnx.GraphProto,
    ) -> list[Tensor]:
        history = self._count_iterations(limit, condition, initial, scope, body)
        count = len(history)
        initial = [constant(0, np.int64), constant(True), *initial]
        with self.opened(Block(is_loop=True)) as block:
            variables = [Tensor(nodes.Parameter(x.dtype, x.size), x.shape) for x in initial]
            known_stacks = {}
            for i, variable in enumerate(variables):
                variable.node.loops = frozenset([block])
                if history and all(x[i].value is not None for x in history):
                    variable.node.bounds = nodes.widest_bounds([x[i] for x in history])
                    known_stacks[variable.node] = np.array([x[i].value for x in history])
            outputs = [apply("Add", variables[0], 1), *self.run(body, variables, scope)]
        if any(x.shape != y.shape for x, y in zip(initial[2:], outputs[2:], strict=False)):
            raise UnsupportedError("a loop whose variables change their shape")
        block.results = _as_results(outputs)
        loop = nodes.Loop(count, block, [x.node for x in variables], list(map(copy, initial)))
        stacks = [y[None].broadcast_to([count, *y.shape]) for y in outputs[len(initial) :]]
        results = self._results_of(loop, initial + stacks)
        # The places at which a loop writes to a list decide a layout, and so must be constant.
        for i, y in enumerate(outputs[len(initial) :], len(initial)):
            if y.value is not None:
                results[i] = stacks[i - len(initial)]
            elif y.is_whole and y.node in known_stacks:
                results[i] = constant(known_stacks[y.node], y.dtype).reshape(results[i].shape)
        return results[2:]

    def _count_iterations(
        self,
        limit: Tensor | None,
        condition: Tensor | None,
        initial: list[Tensor],
        scope: Scope,
        body: onnx.GraphProto,
    ) -> list[list[Tensor]]:
        """Run the part of a loop that decides on its end. Return each iteration's variables."""
        what = "the number of a loop's iterations"
        most = math.inf if limit is None else operators.known(limit, what).item()
        deciding = _deciding_nodes(body)
        variables = [condition or constant(True), *initial]
        history: list[list[Tensor]] = []
        while len(history) < most and operators.known(variables[0], what).item():
            if len(history) == _MAX_ITERATIONS:
                raise UnsupportedError(f"a loop of more than {_MAX_ITERATIONS} iterations")
            history.append([constant(len(history), np.int64), *variables])
            inner = _open_scope(body, history[-1], scope)
            with self.opened(Block()):
                self._run_nodes(deciding, inner)
            unknown = [Tensor(nodes.Parameter(x.dtype, x.size), x.shape) for x in variables]
            variables = [inner.get(y.name, x) for y, x in zip(body.output, unknown, strict=False)]
        return history

    def _results_of(self, owner: nodes.ControlFlow, like: Sequence[Tensor]) -> list[Tensor]:
        if any(block.checks for block in owner.blocks):
            self._blocks[-1].checks.append(owner)
        return [
            Tensor(nodes.Result(owner, i, x.dtype, x.size), x.shape) for i, x in enumerate(like)
        ]


def _open_scope(graph: onnx.GraphProto, inputs: Sequence[Tensor], outer: Scope) -> Scope:
    own = {x.name: _held_constant(to_array(x)) for x in graph.initializer}
    own |= zip((x.name for x in graph.input), inputs, strict=True)
    return ChainMap(own, outer)


def _held_constant(values: np.ndarray) -> Tensor:
    return constant(values, np.float32 if values.dtype.name in operators.HALF_PRECISION else None)


def _as_results(tensors: Sequence[Tensor]) -> list[Node]:
    return [copy(x).node for x in tensors]


def _is_foldable(operator: str, inputs: Sequence[Tensor]) -> bool:
    """Return whether the operator's results can be computed now, and be stored as constants."""
    # The converter hands on an operation that ONNX lacks under its name in TensorFlow.
    if not onnx.defs.has(operator) or operator.startswith(_RANDOM_OPERATORS):
        return False
    if any(x is not None and x.value is None for x in inputs):
        return False
    # Quantised weights must stay small.
    is_conversion = operator in ("Cast", "DequantizeLinear")
    return not (is_conversion and inputs[0].dtype == np.int8 and inputs[0].size >= _LARGE_SIZE)


def _combines(attributes: Mapping[str, Any]) -> bool:
    """Return whether a scatter combines its updates with the old values."""
    return bool(attributes.get("reduction", b"none") != b"none")


def _keeps_or_replaces_state(condition: Tensor, *choices: Tensor) -> bool:
    if condition.size != 1 or condition.value is not None or choices[0].size < _LARGE_SIZE:
        return False
    if choices[0].shape != choices[1].shape or len(condition.shape) > len(choices[0].shape):
        return False
    return any(x.is_whole and isinstance(x.node, nodes.Parameter) for x in choices)


def _deciding_nodes(body: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Return the nodes of a loop's body on which its condition depends, in any iteration."""
    sources = {name: node.input for node in body.node for name in node.output}
    sources |= {x.name: [y.name] for x, y in zip(body.input[1:], body.output, strict=False)}
    needed = set()
    pending = [body.output[0].name]
    while pending:
        if (name := pending.pop()) not in needed:
            needed.add(name)
            pending += sources.get(name, [])
    return [node for node in body.node if needed.intersection(node.output)]
