"""Converts a trace with nested loops and conditions, which tf2onnx gets wrong, and slowly.

It is left each straight stretch, and those are joined here.
"""

from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Config

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto
    from tf2onnx.graph import Graph

Nodes = list["NodeProto"]
_IF, _WHILE = ("If", "StatelessIf"), ("While", "StatelessWhile")
# These stand for one of their inputs. A list is a scan's: it is written in order, and stacked.
_ALIASES = {"Identity": 0, "TensorListSetItem": 2, "TensorListStack": 0}
_LIST, _VIEWS = "TensorListReserve", ("Reshape", "Squeeze", "Unsqueeze")


def converted(traced: Any, opset: int, handlers: Config) -> "ModelProto":
    """The trace reads no variable, and returns a dictionary."""
    from onnx import helper
    from tf2onnx.tfonnx import process_tf_graph

    kept: Config = {kind: (lambda *_: None, []) for kind in (*_IF, *_WHILE, *_ALIASES, _LIST)}
    inputs, outputs = ([x.name for x in xs] for xs in (traced.inputs, traced.outputs))
    with tf.Graph().as_default() as source:
        tf.import_graph_def(_compat.simplify_graph(traced), name="")
        options = {"input_names": inputs, "output_names": outputs, "opset": opset}
        main = process_tf_graph(source, True, custom_op_handlers=handlers | kept, **options)
    names = [x.name for x in traced.structured_input_signature[0]]
    names += inputs[len(names) :]  # those of the tensors that it has captured
    nodes, results = _Joiner().inlined(main, names)
    given = [_value(main, *pair) for pair in zip(inputs, names, strict=True)]
    wanted = [
        _value(main, *pair) for pair in zip(outputs, sorted(traced.structured_outputs), strict=True)
    ]
    graph = _graph(nodes, given, results, wanted)
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", opset)])


def graphs(graph: "GraphProto") -> Iterator["GraphProto"]:
    """It, and all those within it."""
    yield graph
    for node in graph.node:
        yield from _within(node)


class _Joiner:
    """A small operation costs its dispatch, so none is made twice, and reshapes are joined."""

    def __init__(self) -> None:
        self._numbers = count()
        self._made: ChainMap[object, list[str]] = ChainMap()  # one map for each open scope
        self._views: dict[str, tuple[str, Any]] = {}  # what was reshaped, and its shape
        self._values: dict[str, np.ndarray] = {}  # of the constants

    def inlined(self, graph: "Graph", inputs: list[str]) -> tuple[Nodes, list[str]]:
        """Its nodes on these inputs, under new names, and the names of its results."""
        from onnx import helper

        names, nodes = {"": ""} | dict(zip(graph.input_names, inputs, strict=True)), list[Any]()

        def named(old: str) -> str:
            return names.setdefault(old, self._name())

        for node in [node for node in graph.get_nodes() if not node.is_graph_input()]:
            # The shapes around the nodes that tf2onnx adds, which it numbers, may be wrong.
            shape = None if "__" in node.name else graph.get_shape(node.output[0])
            given = list(map(named, node.input))
            if node.type in _ALIASES:
                made = [given[_ALIASES[node.type]]]
            elif node.type == _LIST:
                made = [_LIST]
            elif node.type in _IF + _WHILE:
                made = (self._condition if node.type in _IF else self._loop)(nodes, node, given)
            elif node.type in _VIEWS and shape is not None and min(shape, default=1) > 0:
                made = [self._view(nodes, given[0], graph.get_shape(node.input[0]), shape)]
            elif node.is_const():
                made = [self._constant(nodes, node.get_tensor_value(as_list=False))]
            elif node.type == "Cast" and given[0] in self._values:
                dtype = helper.tensor_dtype_to_np_dtype(node.get_attr_value("to"))
                made = [self._constant(nodes, self._values[given[0]].astype(dtype))]
            else:
                own = deepcopy(node.op)
                own.input[:], own.name = given, ""
                for inner in _within(own):
                    rename(inner, named)
                made = self._once(nodes, own, len(node.output))
                # A runtime's errors cite the name.
                own.name = f"{node.name.rpartition('/')[2]}_{made[0]}"
            names.update(zip(node.output, made, strict=True))
        return nodes, list(map(named, graph.outputs))

    def _once(self, nodes: Nodes, node: "NodeProto", outputs: int = 1) -> list[str]:
        del node.output[:]
        if (key := (node.SerializeToString(), outputs)) not in self._made:
            self._made[key] = [self._name() for _ in range(outputs)]
            node.output.extend(self._made[key])
            nodes.append(node)
        return self._made[key]

    def _constant(self, nodes: Nodes, x: np.ndarray) -> str:
        from onnx import helper, numpy_helper

        value = numpy_helper.from_array(np.asarray(x))
        (name,) = self._once(nodes, helper.make_node("Constant", [], [], value=value))
        self._values[name] = np.asarray(x)
        return name

    def _view(self, nodes: Nodes, x: str, before: Any, after: list[int]) -> str:
        from onnx import helper

        x, before = self._views.get(x, (x, before))
        if before == after:
            return x
        shape = self._constant(nodes, np.array(after, np.int64))
        (y,) = self._once(nodes, helper.make_node("Reshape", [x, shape], []))
        self._views[y] = x, before
        return y

    @contextmanager
    def _scope(self) -> Iterator[None]:
        self._made = self._made.new_child()
        yield
        self._made = self._made.parents

    def _condition(self, nodes: Nodes, node: Any, given: list[str]) -> list[str]:
        from onnx import helper

        branches = {}
        for key in "then_branch", "else_branch":
            with self._scope():
                own, results = self.inlined(branch := _function(node, key), given[1:])
            wanted = [_value(branch, x, self._name()) for x in branch.outputs]
            branches[key] = _graph(own, [], results, wanted)
        return self._once(nodes, helper.make_node("If", given[:1], [], **branches), len(results))

    def _loop(self, nodes: Nodes, node: Any, given: list[str]) -> list[str]:
        """What a trip leaves as it is, such as the sequence, is read from outside, not copied."""
        from onnx import TensorProto, helper

        body, test = _function(node, "body"), _function(node, "cond")
        inner = [self._name() for _ in given]
        with self._scope():
            changed = [i for i, x in enumerate(self.inlined(body, inner)[1]) if x != inner[i]]
        stacked = [i for i in changed if given[i] == _LIST]
        carried = [i for i in changed if given[i] != _LIST]
        inner = [x if i in carried else given[i] for i, x in enumerate(inner)]
        before, (begins,) = self.inlined(test, given)
        with self._scope():
            own, results = self.inlined(body, inner)
            after, (continues,) = self.inlined(test, results)

        def scalar(dtype: int) -> "ValueInfoProto":
            return helper.make_tensor_value_info(self._name(), dtype, [])

        inputs = [scalar(TensorProto.INT64), scalar(TensorProto.BOOL)]
        inputs += [_value(body, body.input_names[i], inner[i]) for i in carried]
        wanted = [scalar(TensorProto.BOOL)]
        wanted += [helper.make_empty_tensor_value_info(self._name()) for _ in changed]
        results = [continues, *(results[i] for i in carried + stacked)]
        trip = _graph(own + after, inputs, results, wanted)
        loop = helper.make_node("Loop", ["", begins, *(given[i] for i in carried)], [], body=trip)
        nodes += before
        made = dict(zip(carried + stacked, self._once(nodes, loop, len(changed)), strict=True))
        return [made.get(i, x) for i, x in enumerate(given)]

    def _name(self) -> str:
        return f"rnnbook_{next(self._numbers)}"


def rename(graph: "GraphProto", named: Any) -> None:
    for value in [*graph.input, *graph.output, *graph.value_info, *graph.initializer]:
        value.name = named(value.name)
    for node in graph.node:
        for edges in (node.input, node.output):
            edges[:] = list(map(named, edges))


def _within(node: "NodeProto") -> Iterator["GraphProto"]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield from graphs(attribute.g)


def _function(node: Any, attribute: str) -> "Graph":
    from tf2onnx.tf_loader import find_function

    return find_function(node.get_attr_str(attribute))


def _value(graph: "Graph", like: str, name: str) -> "ValueInfoProto":
    from onnx import helper

    shape = graph.get_shape(like)
    shape = shape and [None if n < 0 else n for n in shape]
    return helper.make_tensor_value_info(name, graph.get_dtype(like), shape)


def _graph(
    nodes: Nodes,
    inputs: list["ValueInfoProto"],
    results: list[str],
    outputs: list["ValueInfoProto"],
) -> "GraphProto":
    """Of those nodes that the results need."""
    from onnx import helper

    ends = [
        helper.make_node("Identity", [x], [y.name]) for x, y in zip(results, outputs, strict=True)
    ]
    needed, kept = set(results), []
    for node in reversed(nodes):
        if needed.intersection(node.output):
            kept.append(node)
            needed.update(node.input, *(x.input for inner in _within(node) for x in inner.node))
    return helper.make_graph(kept[::-1] + ends, "learner", inputs, outputs)
