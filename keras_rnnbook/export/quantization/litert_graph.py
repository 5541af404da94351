"""Rewrites a LiteRT file to integer products and int8 tables, in built-in operators.

`FULLY_CONNECTED` with int8 weights and float32 inputs rounds each input vector to 8 bits by its
own range, multiplies integers, and returns float32. The form with int8 inputs would round the
result to 8 bits as well, and clip it to a calibrated range.
"""

from collections.abc import Mapping
from functools import partial
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING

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
    from keras_rnnbook.export.quantization.litert_file import EditableFile, Operator

# The versions of the operators that take int8, for FULLY_CONNECTED with a scale for each output.
_INT8_VERSIONS = {"FULLY_CONNECTED": 12, "GATHER": 2, "DEQUANTIZE": 2}
_NO_TENSOR = -1  # It is also the index of an optional input that is left out.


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
        _Rewriter(file, calibrate(source, step, matrices, probe), tables).rewrite()
        return file.to_bytes()


def _matrix_index(file: "EditableFile", operator: "Operator") -> int:
    """Return the tensor of weights of a product, or `_NO_TENSOR` for any other operator."""
    return operator.inputs[1] if file.is_a(operator, "FULLY_CONNECTED") else _NO_TENSOR


def _table_index(file: "EditableFile", operator: "Operator") -> int:
    """Return the tensor whose rows an operator looks up, or `_NO_TENSOR` for any other."""
    options = operator.builtinOptions
    looks_up_rows = file.is_a(operator, "GATHER") and options.axis == options.batchDims == 0
    return operator.inputs[0] if looks_up_rows else _NO_TENSOR


def _find_weights(file: "EditableFile") -> tuple[dict[int, np.ndarray], dict[int, np.ndarray]]:
    """Return the `(inputs, outputs)` matrices of the products to quantise, and the tables."""

    def quantizable(tensors: set[int]) -> dict[int, np.ndarray]:
        values = {tensor: file.float_constant(tensor) for tensor in tensors - {_NO_TENSOR}}
        return {i: x for i, x in values.items() if x is not None and scheme.is_quantizable(x)}

    kernels = quantizable({_matrix_index(file, operator) for operator in file.operators})
    tables = quantizable({_table_index(file, operator) for operator in file.operators})
    return {tensor: kernel.T for tensor, kernel in kernels.items()}, tables


def _make_probe(
    file: "EditableFile", step: StepFunction, matrices: Mapping[int, np.ndarray]
) -> Probe[int]:
    """Load the file with further outputs, which give what each product multiplies."""
    from ai_edge_litert.interpreter import Interpreter

    matrix_by_key = {}
    for position, operator in enumerate(file.operators):
        if (matrix := _matrix_index(file, operator)) in matrices:
            key = f"factor {position}"  # No output of a model has a space in its key.
            file.add_output(key, operator.inputs[0])
            matrix_by_key[key] = matrix
    signature = Interpreter(model_content=file.to_bytes()).get_signature_runner()
    input_keys = signatures.signature_keys(signatures.input_specs(step))
    output_keys = signatures.signature_keys(signatures.output_names(step))

    def probe(inputs: Arrays) -> tuple[Arrays, list[tuple[int, np.ndarray]]]:
        results = signature(**dict(zip(input_keys, inputs, strict=True)))
        factors = [(matrix, results[key]) for key, matrix in matrix_by_key.items()]
        return [results[key] for key in output_keys], factors

    return probe


class _Rewriter:
    """Replaces the products and the look-ups in a file."""

    def __init__(
        self,
        file: "EditableFile",
        products: Mapping[int, scheme.Int8Product],
        tables: Mapping[int, np.ndarray],
    ) -> None:
        self._file = file
        self._products = products
        self._tables = {index: scheme.quantize_matrix(table) for index, table in tables.items()}
        self._constants: dict[object, int] = {}

    def rewrite(self) -> None:
        file = self._file
        operators, file.operators = file.operators, []
        for operator in operators:
            if _matrix_index(file, operator) in self._products:
                self._multiply(operator)
            elif _table_index(file, operator) in self._tables:
                self._look_up(operator)
            else:
                file.operators.append(operator)
                continue
            file.operators[-1].outputs = operator.outputs

    def _constant(self, key: object, value: np.ndarray, scale: np.ndarray | None = None) -> int:
        """Return a constant that all the time steps of a chunk share."""
        if key not in self._constants:
            self._constants[key] = self._file.add_constant(value, scale)
        return self._constants[key]

    def _add(self, name: str, inputs: list[int], shape: list[int], **options: object) -> int:
        """Append an operator with a float32 output, and return that."""
        output = self._file.add_tensor(shape)
        version = _INT8_VERSIONS.get(name, 1)
        return self._file.add_operator(name, inputs, output, version, **options)

    def _elementwise(self, name: str, x: int, other: int) -> int:
        return self._add(name, [x, other], self._file.shape(x), table=f"{name.title()}Options")

    def _reshape(self, x: int, shape: list[int]) -> int:
        if self._file.shape(x) == shape:
            return x
        sizes = self._constant(tuple(shape), np.array(shape, np.int32))
        return self._add("RESHAPE", [x, sizes], shape)

    def _multiply(self, operator: "Operator") -> None:
        x, weight, old_bias = [*operator.inputs, _NO_TENSOR][:3]
        mean, gain, (integers, scale), bias = self._products[weight]
        rows = prod(self._file.shape(x)) // len(mean)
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
        self._reshape(y, self._file.shape(operator.outputs[0]))

    def _joined_bias(self, weight: int, bias: np.ndarray, old_bias: int) -> int:
        """Return a tensor with the sum of a bias and the operator's own, if it has one."""
        old_value = 0 if old_bias == _NO_TENSOR else self._file.float_constant(old_bias)
        if old_value is not None:
            return self._constant((weight, "bias", old_bias), (bias + old_value).astype(np.float32))
        return self._elementwise("ADD", old_bias, self._joined_bias(weight, bias, _NO_TENSOR))

    def _look_up(self, operator: "Operator") -> None:
        table, ids = operator.inputs
        integers, scale = self._tables[table]
        shape = self._file.shape(operator.outputs[0])
        # GATHER takes one scale for all of a table, so those of the columns come afterwards.
        unit = np.ones(1, np.float32)
        inputs = [self._constant((table, "table"), integers, unit), ids]
        rows = self._file.add_tensor(shape, "int8", unit)
        version = _INT8_VERSIONS["GATHER"]
        self._file.add_operator("GATHER", inputs, rows, version, table="GatherOptions")
        rows = self._add("DEQUANTIZE", [rows], shape)
        self._elementwise("MUL", rows, self._constant((table, "table scale"), scale))
