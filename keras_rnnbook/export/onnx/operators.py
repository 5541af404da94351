"""Operations that tf2onnx converts wrongly for some inputs, or not at all."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_rnnbook.ops.assertions import to_node_name

if TYPE_CHECKING:
    from tf2onnx.graph import Graph, Node


class Builder:
    """Puts ONNX nodes in the place of one of TensorFlow's. Values go by their names."""

    def __init__(self, graph: "Graph", node: "Node") -> None:
        from tf2onnx.utils import map_onnx_to_numpy_type

        self.graph, self.node, self.inputs = graph, node, list(node.input)
        self.dtypes = [np.dtype(map_onnx_to_numpy_type(graph.get_dtype(x))) for x in node.input]

    def __call__(self, kind: str, *inputs: str, **attributes: object) -> str:
        return self.graph.make_node(kind, list(inputs), attributes).output[0]

    def constant(self, value: object, dtype: Any = None) -> str:
        from tf2onnx.utils import make_name

        array = np.array(value, dtype or self.dtypes[0])
        return self.graph.make_const(make_name(self.node.name), array).output[0]

    def cast(self, x: str, dtype: Any) -> str:
        from tf2onnx.utils import map_numpy_to_onnx_dtype

        return self("Cast", x, to=map_numpy_to_onnx_dtype(np.dtype(dtype)))

    def one_unless(self, faults: str, message: str) -> str:
        """An int64 1, or an error if any fault is True: `ops.checks.required` in ONNX's nodes."""
        from tf2onnx.utils import make_name

        flags = self("Reshape", self.cast(faults, np.int64), self.constant([-1], np.int64))
        # The zero gives an empty tensor a largest value.
        flags = self("Concat", flags, self.constant([0], np.int64), axis=0)
        shape = self("Add", self.constant([1, 1], np.int64), self("ReduceMax", flags, keepdims=0))
        given, name = [self.constant([1], np.int64), shape], make_name(to_node_name(message))
        matrix = self.graph.make_node("Reshape", given, name=name).output[0]
        return self("ReduceMax", matrix, keepdims=0)

    def become(self, kind: str, *inputs: str) -> None:
        self.graph.replace_inputs(self.node, list(inputs))
        self.node.type = kind
        self.node.attr.clear()


def _select(op: Builder) -> None:
    """Left alone, tf2onnx selects by multiplying, which lets NaN through a mask."""
    from tf2onnx.onnx_opset.controlflow import Select

    if op.dtypes[1].kind == "b":
        Select.version_9(op.graph, op.node)  # ONNX Runtime's Where takes no booleans.
    else:
        op.become("Where", *op.inputs)


def _erfc(op: Builder) -> None:
    """`1 - erf`, which GELU needs."""
    op.become("Sub", op.constant(1), op("Erf", *op.inputs))


def _log1p(op: Builder) -> None:
    """Corrected for the rounding of `1 + x`, in which a small `x` would lose its digits."""
    (x,), one = op.inputs, op.constant(1)
    total = op("Add", one, x)
    ratio = op("Where", op("Less", x, one), op("Div", x, op("Sub", total, one)), one)
    op.become("Where", op("Equal", total, one), x, op("Mul", op("Log", total), ratio))


def _sign_bit(op: Builder) -> None:
    """A bit cast, if only its sign is read, as in Keras's `argmax`. ONNX has no other."""
    (x,), sign = op.inputs, np.iinfo(np.int32).min
    readers = op.graph.find_output_consumers(op.node.output[0])
    masks = [node.inputs[1] for node in readers if node.type == "BitwiseAnd"]
    kept = [mask.get_tensor_value() for mask in masks if mask.is_const()]
    if op.dtypes[0] == np.float32 and kept == [sign] * len(readers):
        # The reciprocal tells -0 from 0.
        negative = op("Less", op("Add", x, op("Reciprocal", x)), op.constant(0))
        op.become("Mul", op.cast(negative, np.int32), op.constant(sign, np.int32))
        for node in readers:
            Builder(op.graph, node).become("Identity", op.node.output[0])


def _sigmoid(op: Builder) -> None:
    """ONNX Runtime's is right to about 1e-7: enough for a gate, not for a small probability."""
    readers = [node.type for node in op.graph.find_output_consumers(op.node.output[0])]
    if "Mul" not in readers:
        op.become("Reciprocal", op("Add", op.constant(1), op("Exp", op("Neg", *op.inputs))))


def _one_hot(op: Builder) -> None:
    """ONNX's own would count a negative index from the end."""
    ids, depth, on, off = op.inputs
    axis, rank = op.node.get_attr_value("axis", -1), op.graph.get_rank(ids)
    axis = axis - rank - 1 if axis >= 0 else axis
    zero, one = (op.constant(n, np.int64) for n in (0, 1))
    classes = op("Range", zero, op.cast(depth, np.int64), one)
    classes = op("Reshape", classes, op.constant([-1] + [1] * (-1 - axis), np.int64))
    ids = op("Unsqueeze", op.cast(ids, np.int64), op.constant([axis], np.int64))
    op.become(
        "Gather",
        op("Concat", *(op("Reshape", x, op.constant([1], np.int64)) for x in (off, on)), axis=0),
        op.cast(op("Equal", ids, classes), np.int64),
    )


def _divide(op: Builder, floor: bool, remainder: bool) -> None:
    """For integers ONNX rounds towards zero, and its runtime dies of a division by zero."""
    a, b = op.inputs
    if op.dtypes[0].kind not in "iu":
        quotient = op("Div", a, b)
        if not remainder:
            return op.become("Floor" if floor else "Identity", quotient)
        rest = op("Mod", a, b, fmod=1)
    else:
        wide = op.cast(b, np.int64)
        zero, minus = (op("Equal", wide, op.constant(n, np.int64)) for n in (0, -1))
        one = op.one_unless(zero, "an integer must not be divided by zero")  # as in TensorFlow
        safe = op.cast(op("Where", op("Or", zero, minus), one, wide), op.dtypes[0])
        quotient = op(
            "Mul", op("Div", a, safe), op.cast(op("Where", minus, wide, one), op.dtypes[0])
        )
        rest = op("Sub", a, op("Mul", quotient, b))
    if not floor:
        return op.become("Identity", rest if remainder else quotient)
    nought = op.constant(0)
    unlike = op("Xor", op("Less", rest, nought), op("Less", b, nought))
    below = op.cast(op("And", unlike, op("Not", op("Equal", rest, nought))), op.dtypes[0])
    return (
        op.become("Add", rest, op("Mul", below, b))
        if remainder
        else op.become("Sub", quotient, below)
    )


def _handler(convert: Callable[[Builder], None]) -> Callable[..., None]:
    return lambda graph, node, *_: convert(Builder(graph, node))


HANDLERS = {
    "SelectV2": _handler(_select),
    "Erfc": _handler(_erfc),
    "Log1p": _handler(_log1p),
    "Bitcast": _handler(_sign_bit),
    "Sigmoid": _handler(_sigmoid),
    "OneHot": _handler(_one_hot),
    "FloorDiv": _handler(partial(_divide, floor=True, remainder=False)),
    "FloorMod": _handler(partial(_divide, floor=True, remainder=True)),
    "TruncateDiv": _handler(partial(_divide, floor=False, remainder=False)),
    "TruncateMod": _handler(partial(_divide, floor=False, remainder=True)),
}
