"""Rewrites a LiteRT file to integer products and int8 tables, in built-in operators.

`FULLY_CONNECTED` with int8 weights and float32 inputs rounds each input vector to 8 bits by its
own range, multiplies integers, and returns float32. The form with int8 inputs would round the
result to 8 bits as well, and clip it to a calibrated range.
"""

from collections.abc import Callable, Mapping
from functools import partial
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from keras_rnnbook._types import Arrays
from keras_rnnbook.export import signatures
from keras_rnnbook.export.litert import LiteRTFile, write_litert
from keras_rnnbook.export.quantization import scheme
from keras_rnnbook.export.quantization.calibration import Probe, calibrate
from keras_rnnbook.export.quantization.checks import check_coverage
from keras_rnnbook.export.quantization.convolutions import ConvolutionsAsProducts
from keras_rnnbook.export.report import failing_as
from keras_rnnbook.export.source import Source
from keras_rnnbook.graph import StepFunction

if TYPE_CHECKING:
    from keras_rnnbook.export.quantization.litert_file import EditableFile, EditableGraph, Operator

# The versions of the operators that take int8, for FULLY_CONNECTED with a scale for each output.
_INT8_VERSIONS = {"FULLY_CONNECTED": 12, "GATHER": 2, "DEQUANTIZE": 2}
_NO_TENSOR = -1  # It is also the index of an optional input that is left out.

_Place: TypeAlias = tuple[int, int]  # the index of a graph, and that of a tensor in it


def write_int8_litert(source: Source, step: StepFunction, path: Path) -> LiteRTFile:
    """Write a step function to a LiteRT file in int8, with the signature of the float one.

    Args:
        source: The model, with the samples on which to calibrate.
        step: A step function of that model, as `write_litert` takes it.
        path: The file to write.

    Raises:
        ExportError: If the conversion or the calibration fails, or nothing can be quantised.
    """
    return write_litert(ConvolutionsAsProducts(step), path, partial(_quantize, source, step))


def _quantize(source: Source, step: StepFunction, content: bytes) -> bytes:
    # The schema takes long to import, so only an export does that.
    from keras_rnnbook.export.quantization.litert_file import EditableFile

    file = EditableFile(content)
    matrices, tables = _find_weights(file)
    check_coverage(source, [*matrices.values(), *tables.values()])
    with failing_as("Quantising the model failed"):
        probe = _make_probe(EditableFile(content), step, matrices)
        products = calibrate(source, step, matrices, probe)
        for graph in file.with_loop_bodies():
            _Rewriter(graph, products, tables).rewrite()
        return file.to_bytes()


def _matrix_place(graph: "EditableGraph", operator: "Operator") -> _Place:
    """Return the tensor of weights of a product. For any other operator it is `_NO_TENSOR`."""
    return graph.index, operator.inputs[1] if graph.is_a(
        operator, "FULLY_CONNECTED"
    ) else _NO_TENSOR


def _table_place(graph: "EditableGraph", operator: "Operator") -> _Place:
    """Return the tensor whose rows an operator looks up. For any other it is `_NO_TENSOR`."""
    options = operator.builtinOptions
    looks_up_rows = graph.is_a(operator, "GATHER") and options.axis == options.batchDims == 0
    return graph.index, operator.inputs[0] if looks_up_rows else _NO_TENSOR


def _find_weights(
    file: "EditableFile",
) -> tuple[dict[_Place, np.ndarray], dict[_Place, np.ndarray]]:
    """Return the `(inputs, outputs)` matrices of the products to quantise, and the tables."""

    def quantizable(find: Callable[..., _Place]) -> dict[_Place, np.ndarray]:
        values = {
            (index, tensor): graph.float_constant(tensor)
            for graph in file.with_loop_bodies()
            for index, tensor in {find(graph, operator) for operator in graph.operators}
            if tensor != _NO_TENSOR
        }
        return {i: x for i, x in values.items() if x is not None and scheme.is_quantizable(x)}

    kernels = quantizable(_matrix_place)
    return {place: kernel.T for place, kernel in kernels.items()}, quantizable(_table_place)


def _expose_factors(
    graph: "EditableGraph", matrices: Mapping[_Place, np.ndarray]
) -> list[tuple[_Place, int]]:
    """Return each product's matrix, with a tensor of this graph that holds what it multiplies."""
    factors = []
    for operator in graph.operators:
        if (matrix := _matrix_place(graph, operator)) in matrices:
            factors.append((matrix, operator.inputs[0]))
        if body := graph.loop_body(operator):
            for matrix, tensor in _expose_factors(body, matrices):
                # The statistics skip a vector of NaN.
                first = np.full(len(matrices[matrix]), np.nan, np.float32)
                factors.append((matrix, graph.collect_from_loop(operator, tensor, first)))
    return factors


def _make_probe(
    file: "EditableFile", step: StepFunction, matrices: Mapping[_Place, np.ndarray]
) -> Probe[_Place]:
    """Load the file with further outputs, which give what each product multiplies."""
    from ai_edge_litert.interpreter import Interpreter

    matrix_by_key = {}
    for position, (matrix, tensor) in enumerate(_expose_factors(file, matrices)):
        key = f"factor {position}"  # No output of a model has a space in its key.
        file.add_output(key, tensor)
        matrix_by_key[key] = matrix
    signature = Interpreter(model_content=file.to_bytes()).get_signature_runner()
    input_keys = signatures.signature_keys(signatures.input_specs(step))
    output_keys = signatures.signature_keys(signatures.output_names(step))

    def probe(inputs: Arrays) -> tuple[Arrays, list[tuple[_Place, np.ndarray]]]:
        results = signature(**dict(zip(input_keys, inputs, strict=True)))
        factors = [(matrix, results[key]) for key, matrix in matrix_by_key.items()]
        return [results[key] for key in output_keys], factors

    return probe


class _Rewriter:
    """Replaces the products and the look-ups in one graph."""

    def __init__(
        self,
        graph: "EditableGraph",
        products: Mapping[_Place, scheme.Int8Product],
        tables: Mapping[_Place, np.ndarray],
    ) -> None:
        self._graph = graph
        self._products = products
        self._tables = {
            place: scheme.quantize_matrix(x)
            for place, x in tables.items()
            if place[0] == graph.index
        }
        self._constants: dict[object, int] = {}

    def rewrite(self) -> None:
        graph = self._graph
        operators = list(graph.operators)
        graph.operators.clear()
        for operator in operators:
            if _matrix_place(graph, operator) in self._products:
                self._multiply(operator)
            elif _table_place(graph, operator) in self._tables:
                self._look_up(operator)
            else:
                graph.operators.append(operator)
                continue
            graph.operators[-1].outputs = operator.outputs

    def _constant(self, key: object, value: np.ndarray, scale: np.ndarray | None = None) -> int:
        """Return a constant that all the time steps of a chunk share."""
        if key not in self._constants:
            self._constants[key] = self._graph.add_constant(value, scale)
        return self._constants[key]

    def _add(self, name: str, inputs: list[int], shape: list[int], **options: object) -> int:
        """Append an operator with a float32 output, and return that."""
        output = self._graph.add_tensor(shape)
        version = _INT8_VERSIONS.get(name, 1)
        return self._graph.add_operator(name, inputs, output, version, **options)

    def _elementwise(self, name: str, x: int, other: int) -> int:
        return self._add(name, [x, other], self._graph.shape(x), table=f"{name.title()}Options")

    def _reshape(self, x: int, shape: list[int]) -> int:
        if self._graph.shape(x) == shape:
            return x
        sizes = self._constant(tuple(shape), np.array(shape, np.int32))
        return self._add("RESHAPE", [x, sizes], shape)

    def _multiply(self, operator: "Operator") -> None:
        x, weight, old_bias = [*operator.inputs, _NO_TENSOR][:3]
        mean, gain, (integers, scale), bias = self._products[self._graph.index, weight]
        rows = prod(self._graph.shape(x)) // len(mean)
        x = self._reshape(x, [rows, len(mean)])
        x = self._elementwise("SUB", x, self._constant((weight, "mean"), mean))
        x = self._elementwise("MUL", x, self._constant((weight, "gain"), gain))

        kernel = self._constant((weight, "matrix"), integers.T, scale)
        y = self._add(
            "FULLY_CONNECTED",
            [x, kernel, self._joined_bias(weight, bias, old_bias)],
            [rows, len(scale)],
            table="FullyConnectedOptions",
            fusedActivationFunction=operator.builtinOptions.fusedActivationFunction,
            asymmetricQuantizeInputs=True,
        )
        # Rounding makes a number of a NaN. A sum less itself is zero, or else brings the NaN back.
        last_axis = self._constant("last axis", np.array([1], np.int32))
        total = self._add("SUM", [x, last_axis], [rows, 1], table="ReducerOptions", keepDims=True)
        y = self._elementwise("ADD", y, self._elementwise("SUB", total, total))
        self._reshape(y, self._graph.shape(operator.outputs[0]))

    def _joined_bias(self, weight: int, bias: np.ndarray, old_bias: int) -> int:
        """Return a tensor with the sum of a bias and the operator's own, if it has one."""
        old_value = 0 if old_bias == _NO_TENSOR else self._graph.float_constant(old_bias)
        if old_value is not None:
            return self._constant((weight, "bias", old_bias), (bias + old_value).astype(np.float32))
        return self._elementwise("ADD", old_bias, self._joined_bias(weight, bias, _NO_TENSOR))

    def _look_up(self, operator: "Operator") -> None:
        table, ids = operator.inputs
        integers, scale = self._tables[self._graph.index, table]
        shape = self._graph.shape(operator.outputs[0])
        # GATHER takes one scale for all of a table, so those of the columns come afterwards.
        unit = np.ones(1, np.float32)
        inputs = [self._constant((table, "table"), integers, unit), ids]
        rows = self._graph.add_tensor(shape, "int8", unit)
        version = _INT8_VERSIONS["GATHER"]
        self._graph.add_operator("GATHER", inputs, rows, version, table="GatherOptions")
        rows = self._add("DEQUANTIZE", [rows], shape)
        self._elementwise("MUL", rows, self._constant((table, "table scale"), scale))
