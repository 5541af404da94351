"""Which operations treat every step of a sequence alone. Nothing is assumed to."""

from typing import Any

import keras
import numpy as np

from keras_rnnbook.graph.calls import AttachMask, Call, signals
from keras_rnnbook.layers.masking import MaskNaN

_LAYERS = """
    Activation ActivityRegularization Add AlphaDropout Average BatchNormalization Concatenate Dense
    Dropout ELU EinsumDense Embedding GaussianDropout GaussianNoise Identity LayerNormalization
    LeakyReLU Masking Maximum Minimum Multiply Normalization RMSNormalization ReLU Rescaling Softmax
    SpatialDropout1D Subtract TimeDistributed UnitNormalization
"""
# The operations behind `keras.ops` and the operators of a symbolic tensor.
_OPERATIONS = """
    Abs Absolute Add All Amax Amin Any Arctan Arctan2 Argmax Argmin Cast Ceil Clip Concatenate
    ConvertToTensor Copy Cos Cosh Cumsum Diff Divide DivideNoNan Elu Equal Erf Exp ExpandDims Expm1
    Flip Floor Gelu Glu Greater GreaterEqual HardSigmoid HardSilu HardTanh Isnan LeakyRelu Less
    LessEqual Log Log10 Log1p Log2 LogSigmoid LogSoftmax LogicalAnd LogicalNot LogicalOr Logsumexp
    Max Maximum Mean Min Minimum Mod Multiply NanToNum Negative Norm Normalize NotEqual OneHot
    OnesLike Power Prod Reciprocal Relu Relu6 Repeat Roll Round Rsqrt Selu Sigmoid Sign Silu Sin
    Sinh Softmax Softplus Softsign Sort Split Sqrt Square Squeeze Stack Std StopGradient Subtract
    Sum Take Tan Tanh TrueDivide Unstack Var Where ZerosLike
"""
_ADD_AN_AXIS = ("ExpandDims", "OneHot", "Stack")
_PRODUCTS = ("Dot", "Einsum", "Matmul")  # of `keras.ops`; the probe sees which axes they sum


def is_stock(operation: object) -> bool:
    return type(operation).__module__.partition(".")[0] == "keras"


def is_declared(operation: object) -> bool:
    own = isinstance(operation, MaskNaN | AttachMask)
    return own or getattr(operation, "per_step", False) is True


def keeps_zeros(operation: object) -> bool:
    """Whether it only moves a step's values about."""
    kinds = ("ExpandDims", "GetItem", "Identity", "Permute", "Squeeze", "Transpose")
    return is_stock(operation) and type(operation).__name__ in kinds


def is_elementwise(operation: object) -> bool:
    """Whether it mixes no steps, though a constant may give each position a value of its own."""
    listed = is_stock(operation) and type(operation).__name__ in _OPERATIONS.split()
    return listed and not isinstance(operation, keras.Layer) and not hasattr(operation, "axis")


def is_product(operation: object) -> bool:
    return is_stock(operation) and type(operation).__name__ in _PRODUCTS


def argument(call: Call, place: int, name: str) -> Any:
    return call.args[place] if call.args[place:] else call.kwargs.get(name)


def family_of(operation: object) -> str:
    """The name of its class, without a rank such as "1D"."""
    name = type(operation).__name__
    return name[:-2] if name.endswith(("1D", "2D", "3D")) else name


def axes_of(call: Call) -> list[int]:
    """Those along which it works, counted from the front."""
    rank, axis = len(call.inputs[0].shape), call.operation.axis
    return list(range(rank)) if axis is None else [x % rank for x in keras.tree.flatten(axis)]


def time_margins(margins: Any) -> np.ndarray:
    """The steps before and after, from a layer's `cropping` or `padding`."""
    return np.reshape(margins, (-1, 2))[0]


def padded_steps(call: Call) -> np.ndarray | None:
    """How many steps it adds before and after. None if it adds rows, or steps that are not zero."""
    if isinstance(operation := call.operation, keras.Layer):
        return time_margins(operation.padding)
    margins = np.broadcast_to(np.array(operation.pad_width), (len(call.inputs[0].shape), 2))
    value = argument(call, 1, "constant_values")
    unlike_zeros = operation.mode != "constant" or signals(value) or np.any(value)
    return None if margins[0].any() or (margins[1].any() and unlike_zeros) else margins[1]


def full_key(call: Call) -> list[Any] | None:
    """The key of `x[...]` with an entry for each axis, if it goes by no other signal."""
    if type(call.operation).__name__ != "GetItem":
        return None
    key, rank = argument(call, 1, "key"), len(call.inputs[0].shape)
    key = [*key] if isinstance(key, tuple | list) else [key]  # A file gives a tuple back as a list.
    if signals(key) or not all(k is None or k is ... or isinstance(k, int | slice) for k in key):
        return None
    rest = [slice(None)] * (rank - sum(isinstance(k, int | slice) for k in key))
    at = key.index(...) if ... in key else len(key)
    return [*key[:at], *rest, *key[at + 1 :]]


def time_key(call: Call) -> int | slice | None:
    """What `x[...]` takes of the time axis, if it takes all rows."""
    return key[1] if (key := full_key(call)) and key[0] == slice(None) else None


def selects_steps(call: Call) -> bool:
    """Whether it is a slice or a cropping along time."""
    crops = type(call.operation) is keras.layers.Cropping1D
    return crops or (is_stock(call.operation) and isinstance(time_key(call), slice))


def steps_cut(call: Call) -> int:
    """How many steps such a call takes off the ends of a long sequence."""
    if not selects_steps(call):
        return 0
    if isinstance(key := time_key(call), slice):
        return max(key.start or 0, 0) - min(key.stop or 0, 0)
    return int(time_margins(call.operation.cropping).sum())


def is_per_step(call: Call) -> bool:
    """Whether step t of the call's outputs depends on step t of its sequences alone."""
    operation, kind = call.operation, type(call.operation).__name__
    if is_declared(operation):
        return True
    if not is_stock(operation):
        return False
    rank = max(len(signal.shape) for signal in call.inputs)
    if kind == "GetItem":
        return time_key(call) == slice(None)
    if kind in ("Permute", "Transpose"):
        order = (0, *operation.dims) if kind == "Permute" else operation.axes or ()
        return tuple(order[:2]) == (0, 1)
    if kind in _PRODUCTS and not isinstance(operation, keras.Layer):
        leading = {x.shape[:2] for x in (*call.inputs, *call.outputs) if len(x.shape) > 2}
        return len(leading) == 1 and len(call.outputs[0].shape) > 2 and len(call.inputs) == 1
    if kind in ("SpatialDropout2D", "SpatialDropout3D"):
        return operation.data_format == "channels_last"
    if kind == "UpSampling2D":
        return operation.data_format == "channels_last" and operation.size[0] == 1
    if kind == "PReLU":
        return 1 in (operation.shared_axes or [])
    if kind == "Conv1D":
        pointwise = tuple(operation.kernel_size) == tuple(operation.strides) == (1,)
        return pointwise and operation.data_format == "channels_last"
    if kind not in (_LAYERS if isinstance(operation, keras.layers.Layer) else _OPERATIONS).split():
        return False
    if kind == "Dense":
        return rank >= 3
    if not hasattr(operation, "axis"):
        # A constant with a time axis would give each position its own value.
        constants = keras.tree.flatten((call.args, call.kwargs))
        shapes = [getattr(x, "shape", ()) for x in constants if not signals(x)]
        return all(len(shape) < rank - 1 or shape[1 - rank] == 1 for shape in shapes)
    if operation.axis is None or operation.axis == ():
        return kind == "Normalization"
    rank += kind in _ADD_AN_AXIS
    return all(axis % rank >= 2 for axis in keras.tree.flatten(operation.axis))
