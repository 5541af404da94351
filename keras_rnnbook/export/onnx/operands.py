"""What a TensorFlow tensor becomes while an ONNX graph is assembled."""

from typing import TypeAlias

import onnx_ir as ir

from keras_rnnbook.export.onnx.ragged import RaggedRows
from keras_rnnbook.export.onnx.tensor_lists import TensorList

Operand: TypeAlias = ir.Value | TensorList | RaggedRows


def as_tensor(operand: Operand) -> ir.Value:
    """Return an operand that has to be a plain tensor."""
    if not isinstance(operand, ir.Value):
        raise ValueError("ONNX cannot return a TensorArray from a condition or a model")
    return operand


def as_tensor_list(operand: Operand) -> TensorList:
    """Return an operand that has to be a tensor list."""
    if not isinstance(operand, TensorList):
        raise ValueError("ONNX has only TensorArrays that start empty or as an unstacked tensor")
    return operand
