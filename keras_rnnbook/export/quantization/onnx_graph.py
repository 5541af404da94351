"""Rewrites an ONNX model to integer products and int8 tables, in standard operators."""

from collections.abc import Iterator, Mapping
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_rnnbook._types import Arrays
from keras_rnnbook.export.onnx import DEFAULT_OPSET, OnnxModel, convert_step, open_session
from keras_rnnbook.export.quantization import scheme
from keras_rnnbook.export.quantization.calibration import Probe, calibrate
from keras_rnnbook.export.quantization.checks import check_coverage
from keras_rnnbook.export.quantization.convolutions import ConvolutionsAsProducts
from keras_rnnbook.export.report import failing_as
from keras_rnnbook.export.source import Source
from keras_rnnbook.graph import StepFunction

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto, NodeProto

# Both factors are unsigned, around this zero point. On an x86 processor without VNNI, ONNX Runtime
# saturates a product of uint8 with int8, and it has no fast kernel for two int8 factors.
_ZERO_POINT = 128
# The least that a vector is divided by, so that one of zeros gives no NaN.
_SMALLEST_PEAK = 1e-20
_FIRST_OPSET_WITH_AXES_AS_INPUT = 18


def convert_to_int8_onnx(
    source: Source, step: StepFunction, opset: int = DEFAULT_OPSET
) -> OnnxModel:
    """Return a step function as an ONNX model in int8, with the interface of the float one.

    Args:
        source: The model, with the samples on which to calibrate.
        step: A step function of that model, which takes the same inputs.
        opset: The version of ONNX's standard operator set.

    Raises:
        ExportError: If the conversion or the calibration fails, or nothing can be quantised.
    """
    model = convert_step(ConvolutionsAsProducts(step), opset, native_nodes=False)
    matrices, tables = _find_weights(model.proto.graph)
    check_coverage(source, [*matrices.values(), *tables.values()])
    with failing_as("Quantising the model failed"):
        products = calibrate(source, step, matrices, _make_probe(model, matrices))
        _Rewriter(model.proto.graph, opset, products, tables).rewrite()
    return model


def _subgraphs(node: "NodeProto") -> list["GraphProto"]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _all_graphs(graph: "GraphProto") -> Iterator["GraphProto"]:
    """Yield the graphs within a graph, the innermost first, and then the graph itself."""
    for node in graph.node:
        for subgraph in _subgraphs(node):
            yield from _all_graphs(subgraph)
    yield graph


def _matrix_name(node: "NodeProto") -> str:
    """Return the name of the right factor of a plain product, or "" for any other node."""
    if node.op_type not in ("MatMul", "Gemm"):
        return ""
    is_plain = all(x.f == 1 if x.name in ("alpha", "beta") else x.i == 0 for x in node.attribute)
    return node.input[1] if is_plain else ""


def _table_name(node: "NodeProto") -> str:
    """Return the name of the tensor whose rows a node looks up, or "" for any other node."""
    looks_up_rows = node.op_type == "Gather" and all(axis.i == 0 for axis in node.attribute)
    return node.input[0] if looks_up_rows else ""


def _find_weights(main: "GraphProto") -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Return the matrices of the products to quantise, and the tables, by name."""
    from onnx.numpy_helper import to_array

    graphs = list(_all_graphs(main))
    constants = {x.name: to_array(x) for graph in graphs for x in graph.initializer}
    weights = {name: x for name, x in constants.items() if scheme.is_quantizable(x)}
    nodes = [node for graph in graphs for node in graph.node]
    matrices = {name: weights[name] for name in map(_matrix_name, nodes) if name in weights}
    tables = {name: weights[name] for name in map(_table_name, nodes) if name in weights}
    return matrices, tables


class _Editor:
    """Makes nodes and constants under names that the graph does not have yet."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self._numbers = count()

    def new_name(self) -> str:
        return f"rnnbook_q{next(self._numbers)}"

    def node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        """Append a node to `nodes`, and return the name of its output."""
        from onnx.helper import make_node

        output = self.new_name()
        self.nodes.append(make_node(op_type, inputs, [output], **attributes))
        return output

    def constant(self, graph: "GraphProto", value: np.ndarray | np.generic) -> str:
        from onnx.numpy_helper import from_array

        name = self.new_name()
        graph.initializer.append(from_array(np.asarray(value), name))
        return name

    def move_nodes_to(self, graph: "GraphProto") -> None:
        graph.node.extend(self.nodes)
        self.nodes = []


def _make_probe(model: OnnxModel, matrices: Mapping[str, np.ndarray]) -> Probe[str]:
    """Load a copy of the model that also outputs what each product multiplies."""
    proto: ModelProto = type(model.proto)()
    proto.CopyFrom(model.proto)
    keys = _expose_factors(proto.graph, matrices, _Editor())
    session = open_session(proto.SerializeToString())
    output_count = len(model.outputs)

    def probe(inputs: Arrays) -> tuple[Arrays, list[tuple[str, np.ndarray]]]:
        results = session.run(None, dict(zip(model.inputs, inputs, strict=True)))
        return results[:output_count], list(zip(keys, results[output_count:], strict=True))

    return probe


def _expose_factors(
    graph: "GraphProto", matrices: Mapping[str, np.ndarray], editor: _Editor
) -> list[str]:
    """Append the left factor of each product to a graph's outputs, and return the matrices' names.

    A further output of a Loop's body comes out stacked over the iterations.
    """
    factors = []
    for node in graph.node:
        if (name := _matrix_name(node)) in matrices:
            factors.append((name, node.input[0]))
        subgraphs = _subgraphs(node)
        for subgraph in subgraphs:
            for name in _expose_factors(subgraph, matrices, editor):
                node.output.append(editor.new_name())
                factors.append((name, node.output[-1]))
                for other_branch in subgraphs:
                    if other_branch is not subgraph:
                        nothing = editor.constant(other_branch, np.zeros(0, np.float32))
                        _add_flat_output(other_branch, nothing, editor)
    for _, value in factors:
        _add_flat_output(graph, value, editor)
    return [name for name, _ in factors]


def _add_flat_output(graph: "GraphProto", value: str, editor: _Editor) -> None:
    import onnx

    flat = editor.node("Reshape", value, editor.constant(graph, np.array([-1], np.int64)))
    editor.move_nodes_to(graph)
    graph.output.append(onnx.helper.make_tensor_value_info(flat, onnx.TensorProto.FLOAT, [None]))


class _Rewriter(_Editor):
    """Replaces the products and the look-ups in a graph, and in those within it."""

    def __init__(
        self,
        main: "GraphProto",
        opset: int,
        products: Mapping[str, scheme.Int8Product],
        tables: Mapping[str, np.ndarray],
    ) -> None:
        super().__init__()
        self._main = main
        self._opset = opset
        self._products = products
        self._tables = {name: scheme.quantize_matrix(table) for name, table in tables.items()}
        self._owners = {x.name: graph for graph in _all_graphs(main) for x in graph.initializer}
        self._constants: dict[tuple[str, str], str] = {}

    def rewrite(self) -> None:
        self._rewrite_nodes(self._main)
        graphs = list(_all_graphs(self._main))
        used = {name for graph in graphs for node in graph.node for name in node.input}
        used |= {output.name for graph in graphs for output in graph.output}
        for graph in graphs:
            for index in reversed(range(len(graph.initializer))):
                if graph.initializer[index].name not in used:
                    del graph.initializer[index]

    def _rewrite_nodes(self, graph: "GraphProto") -> None:
        # Nodes are inserted in place, since a copy of a Loop would part its body from `_owners`.
        for index, node in reversed(list(enumerate(graph.node))):
            for subgraph in _subgraphs(node):
                self._rewrite_nodes(subgraph)
            if _matrix_name(node) in self._products:
                self._multiply(*node.input)
            elif _table_name(node) in self._tables:
                self._look_up(*node.input)
            else:
                continue
            self.nodes[-1].output[0] = node.output[0]
            del graph.node[index]
            while self.nodes:
                graph.node.insert(index, self.nodes.pop())

    def _beside(self, weight: str, role: str, value: np.ndarray | np.generic) -> str:
        """Return a constant in the graph that holds a weight. All its uses share that constant."""
        if (weight, role) not in self._constants:
            self._constants[weight, role] = self.constant(self._owners[weight], value)
        return self._constants[weight, role]

    def _multiply(self, x: str, weight: str, bias: str = "") -> None:
        from onnx import TensorProto

        product = self._products[weight]
        x = self.node("Sub", x, self._beside(weight, "mean", product.mean))
        x = self.node("Mul", x, self._beside(weight, "gain", product.gain))
        peak = self._peak(x, weight)
        step_size = np.float32(1 / scheme.LARGEST_INTEGER)
        zero = self._beside(weight, "zero", np.uint8(_ZERO_POINT))
        x = self.node("Div", x, peak)
        x = self.node("QuantizeLinear", x, self._beside(weight, "step", step_size), zero)

        unsigned = (product.matrix.integers.astype(int) + _ZERO_POINT).astype(np.uint8)
        y = self.node("MatMulInteger", x, self._beside(weight, "matrix", unsigned), zero, zero)
        y = self.node("Cast", y, to=TensorProto.FLOAT)
        y = self.node("Mul", y, self._beside(weight, "scale", product.matrix.scale * step_size))
        y = self.node("Mul", y, peak)
        y = self.node("Add", y, self._beside(weight, "bias", product.bias.astype(np.float32)))
        if bias:
            self.node("Add", y, bias)

    def _peak(self, x: str, weight: str) -> str:
        """Return the largest magnitude in each vector, or NaN if it holds one."""
        magnitudes = self.node("Abs", x)

        def reduce(op_type: str) -> str:
            if self._opset < _FIRST_OPSET_WITH_AXES_AS_INPUT:
                return self.node(op_type, magnitudes, axes=[-1])
            axes = self._beside(weight, "axes", np.array([-1], np.int64))
            return self.node(op_type, magnitudes, axes)

        # ReduceMax may skip a NaN. The mean is never larger, and does not.
        smallest = self._beside(weight, "smallest", np.float32(_SMALLEST_PEAK))
        return self.node("Max", reduce("ReduceMax"), reduce("ReduceMean"), smallest)

    def _look_up(self, table: str, ids: str) -> None:
        from onnx import TensorProto

        integers, scale = self._tables[table]
        rows = self.node("Gather", self._beside(table, "table", integers), ids)
        rows = self.node("Cast", rows, to=TensorProto.FLOAT)
        self.node("Mul", rows, self._beside(table, "table scale", scale))
