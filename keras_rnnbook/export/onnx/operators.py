"""Our own translation of the operations that tf2onnx gets wrong for some inputs, or lacks."""

from functools import partial

import numpy as np

from keras_rnnbook.export.onnx.tf2onnx_adapter import Handler, NodeEditor
from keras_rnnbook.ops.assertions import to_node_name

_INT32_SIGN_BIT = np.iinfo(np.int32).min


def _select(node: NodeEditor) -> None:
    """Translate `tf.where`. tf2onnx selects by multiplying, which lets NaN through a mask."""
    if node.dtypes[1].kind != "b":
        node.replace("Where", *node.inputs)
        return
    # ONNX Runtime's Where takes no booleans.
    condition, if_true, if_false = node.inputs
    where_true = node.add("And", condition, if_true)
    where_false = node.add("And", node.add("Not", condition), if_false)
    node.replace("Or", where_true, where_false)


def _compare(node: NodeEditor) -> None:
    """Translate `<` or `>`. tf2onnx compares integers as float32, which rounds large ones."""
    dtype = node.dtypes[0]
    if dtype.kind in "iu" and dtype not in (np.int32, np.int64):
        node.replace(node.op_type, *(node.cast(x, np.int64) for x in node.inputs))


def _bias_add(node: NodeEditor) -> None:
    """Put a bias on its axis. Keras makes `a + b` one if `b` has a single axis longer than 1."""
    x, bias = node.inputs
    if node.attribute("data_format") == b"NCHW":
        shape = [-1] + [1] * (node.rank(x) - 2)
        bias = node.add("Reshape", bias, node.constant(shape, np.int64))
    node.replace("Add", x, bias)


def _erfc(node: NodeEditor) -> None:
    """Translate the complementary error function, which GELU needs, as `1 - erf`."""
    node.replace("Sub", node.constant(1), node.add("Erf", *node.inputs))


def _log1p(node: NodeEditor) -> None:
    """Translate `log(1 + x)`, corrected for the rounding in which a small `x` loses its digits."""
    (x,) = node.inputs
    one = node.constant(1)
    total = node.add("Add", one, x)
    rounded_x = node.add("Sub", total, one)
    correction = node.add("Where", node.add("Less", x, one), node.add("Div", x, rounded_x), one)
    corrected = node.add("Mul", node.add("Log", total), correction)
    node.replace("Where", node.add("Equal", total, one), x, corrected)


def _bitcast(node: NodeEditor) -> None:
    """Translate a bit cast of which only the sign is read, as in Keras's `argmax`.

    ONNX has no bit cast, so any other is left as it is, and reported later.
    """
    consumers = node.consumers()
    if node.dtypes[0] != np.float32 or not all(map(_reads_sign_bit, consumers)):
        return
    (x,) = node.inputs
    # The reciprocal tells -0 from 0.
    is_negative = node.add("Less", node.add("Add", x, node.add("Reciprocal", x)), node.constant(0))
    sign_bit = node.constant(_INT32_SIGN_BIT, np.int32)
    node.replace("Mul", node.cast(is_negative, np.int32), sign_bit)
    for consumer in consumers:
        consumer.replace("Identity", node.output)


def _reads_sign_bit(node: NodeEditor) -> bool:
    return node.op_type == "BitwiseAnd" and node.constant_value(node.inputs[1]) == _INT32_SIGN_BIT


def _sigmoid(node: NodeEditor) -> None:
    """Spell out a sigmoid that is no gate.

    ONNX Runtime's own is right to about 1e-7, which is too coarse for a small probability.
    """
    is_gate = any(consumer.op_type == "Mul" for consumer in node.consumers())
    if not is_gate:
        exponential = node.add("Exp", node.add("Neg", *node.inputs))
        node.replace("Reciprocal", node.add("Add", node.constant(1), exponential))


def _one_hot(node: NodeEditor) -> None:
    """Translate `tf.one_hot`. ONNX's OneHot would count a negative id from the end."""
    ids, depth, on_value, off_value = node.inputs
    integers = partial(node.constant, dtype=np.int64)
    axis = node.attribute("axis", -1)
    if axis >= 0:
        axis -= node.rank(ids) + 1
    num_later_axes = -1 - axis
    classes = node.add("Range", integers(0), node.cast(depth, np.int64), integers(1))
    classes = node.add("Reshape", classes, integers([-1] + [1] * num_later_axes))
    ids = node.add("Unsqueeze", node.cast(ids, np.int64), integers([axis]))
    is_on = node.cast(node.add("Equal", ids, classes), np.int64)
    values = [node.add("Reshape", x, integers([1])) for x in (off_value, on_value)]
    node.replace("Gather", node.add("Concat", *values, axis=0), is_on)


def _transposed_convolution(node: NodeEditor) -> None:
    """Translate it without padding, and cut the result to its size.

    tf2onnx cuts at the wrong place if a size is free and a stride exceeds the kernel.
    """
    sizes, kernel, x, *bias = node.inputs  # tf2onnx may have merged a bias into it.
    integers = partial(node.constant, dtype=np.int64)
    channels_last = node.attribute("data_format", b"NHWC") == b"NHWC"
    axes = [1, 2] if channels_last else [2, 3]
    strides = [node.attribute("strides")[axis] for axis in axes]
    dilations = [node.attribute("dilations", [1] * 4)[axis] for axis in axes]
    spare = [stride - 1 for stride in strides]  # No window may have reached the last values.
    y = node.add(
        "ConvTranspose",
        node.add("Transpose", x, perm=[0, 3, 1, 2]) if channels_last else x,
        node.add("Transpose", kernel, perm=[3, 2, 0, 1]),
        *bias,
        strides=strides,
        dilations=dilations,
        output_padding=spare,
    )
    if channels_last:
        y = node.add("Transpose", y, perm=[0, 2, 3, 1])

    wanted = node.add("Gather", node.cast(sizes, np.int64), integers(axes))
    margins = node.attribute("explicit_paddings") or [0] * 8
    starts = integers([margins[2 * axis] for axis in axes])
    if node.attribute("padding") == b"SAME":
        full = node.add("Gather", node.add("Shape", y), integers(axes))
        excess = node.add("Sub", node.add("Sub", full, integers(spare)), wanted)
        starts = node.add("Div", node.add("Max", excess, integers([0, 0])), integers([2, 2]))
    node.replace("Slice", y, starts, node.add("Add", starts, wanted), integers(axes))


def _divide(node: NodeEditor, rounds_down: bool) -> None:
    """Translate a division that rounds down, or towards zero."""
    if node.dtypes[0].kind not in "iu":
        node.replace("Floor" if rounds_down else "Identity", node.add("Div", *node.inputs))
        return
    quotient, remainder = _truncated_division(node)
    if rounds_down:
        node.replace("Sub", quotient, _was_rounded_up(node, remainder))
    else:
        node.replace("Identity", quotient)


def _remainder(node: NodeEditor, rounds_down: bool) -> None:
    """Translate the remainder of a division that rounds down, or towards zero."""
    _, divisor = node.inputs
    if node.dtypes[0].kind in "iu":
        _, remainder = _truncated_division(node)
    else:
        remainder = node.add("Mod", *node.inputs, fmod=1)
    if rounds_down:
        node.replace("Add", remainder, node.add("Mul", _was_rounded_up(node, remainder), divisor))
    else:
        node.replace("Identity", remainder)


def _truncated_division(node: NodeEditor) -> tuple[str, str]:
    """Return the quotient of two integers, rounded towards zero, and the remainder.

    ONNX Runtime's process dies if it divides by zero, or the least integer by -1. So zero is an
    error here, as in TensorFlow, and -1 multiplies.
    """
    dividend, divisor = node.inputs
    dtype = node.dtypes[0]
    wide_divisor = node.cast(divisor, np.int64)
    is_zero = node.add("Equal", wide_divisor, node.constant(0, np.int64))
    is_minus_one = node.add("Equal", wide_divisor, node.constant(-1, np.int64))
    one = _one_or_fail(node, is_zero, "an integer must not be divided by zero")
    safe_divisor = node.add("Where", node.add("Or", is_zero, is_minus_one), one, wide_divisor)
    sign = node.add("Where", is_minus_one, wide_divisor, one)
    quotient = node.add("Div", dividend, node.cast(safe_divisor, dtype))
    quotient = node.add("Mul", quotient, node.cast(sign, dtype))
    return quotient, node.add("Sub", dividend, node.add("Mul", quotient, divisor))


def _was_rounded_up(node: NodeEditor, remainder: str) -> str:
    """Return 1 where the quotient is negative and inexact, and 0 elsewhere, in its dtype."""
    _, divisor = node.inputs
    zero = node.constant(0)
    signs = [node.add("Less", x, zero) for x in (remainder, divisor)]
    is_inexact = node.add("Not", node.add("Equal", remainder, zero))
    return node.cast(node.add("And", node.add("Xor", *signs), is_inexact), node.dtypes[0])


def _one_or_fail(node: NodeEditor, faults: str, message: str) -> str:
    """Return an int64 1, which fails to compute if any fault is True.

    This is `ops.assertions.with_assertion` in ONNX's nodes: one value fills no 2 by 2 matrix.
    """
    integers = partial(node.constant, dtype=np.int64)
    flags = node.add("Reshape", node.cast(faults, np.int64), integers([-1]))
    # The zero gives an empty tensor a largest value.
    flags = node.add("Concat", flags, integers([0]), axis=0)
    shape = node.add("Add", integers([1, 1]), node.add("ReduceMax", flags, keepdims=0))
    matrix = node.add("Reshape", integers([1]), shape, name=to_node_name(message))
    return node.add("ReduceMax", matrix, keepdims=0)


HANDLERS: dict[str, Handler] = {
    "SelectV2": _select,
    "Less": _compare,
    "Greater": _compare,
    "BiasAdd": _bias_add,
    "Erfc": _erfc,
    "Log1p": _log1p,
    "Bitcast": _bitcast,
    "Sigmoid": _sigmoid,
    "OneHot": _one_hot,
    "Conv2DBackpropInput": _transposed_convolution,
    "FloorDiv": partial(_divide, rounds_down=True),
    "FloorMod": partial(_remainder, rounds_down=True),
    "TruncateDiv": partial(_divide, rounds_down=False),
    "TruncateMod": partial(_remainder, rounds_down=False),
}
