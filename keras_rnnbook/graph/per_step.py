"""Which operations treat every step of a sequence alone. Nothing is assumed to."""

import keras

from keras_rnnbook.graph.calls import AttachMask, Call, signals
from keras_rnnbook.layers.masking import MaskNaN

_LAYERS = """
    Activation Add AlphaDropout Average BatchNormalization Concatenate Dense Dropout ELU Embedding
    GaussianDropout GaussianNoise Identity LayerNormalization LeakyReLU Masking Maximum Minimum
    Multiply Normalization RMSNormalization ReLU Rescaling Softmax SpatialDropout1D Subtract
    TimeDistributed UnitNormalization
"""
# The operations behind `keras.ops` and the operators of a symbolic tensor.
_OPERATIONS = """
    Abs Absolute Add All Any Arctan Arctan2 Argmax Cast Ceil Clip Concatenate ConvertToTensor Copy
    Cos Divide DivideNoNan Elu Equal Exp ExpandDims Expm1 Floor Gelu Greater GreaterEqual
    HardSigmoid Isnan LeakyRelu Less LessEqual Log Log1p LogSigmoid LogSoftmax LogicalAnd LogicalNot
    LogicalOr Max Maximum Mean Min Minimum Mod Multiply NanToNum Negative Norm Normalize NotEqual
    OneHot OnesLike Power Prod Reciprocal Relu Relu6 Round Rsqrt Selu Sigmoid Sign Silu Sin Softmax
    Softplus Softsign Split Sqrt Square Squeeze Stack Std StopGradient Subtract Sum Tan Tanh
    TrueDivide Var Where ZerosLike
"""
_ADD_AN_AXIS = ("ExpandDims", "OneHot", "Stack")


def is_stock(operation: object) -> bool:
    return type(operation).__module__.partition(".")[0] == "keras"


def is_declared(operation: object) -> bool:
    own = isinstance(operation, MaskNaN | AttachMask)
    return own or getattr(operation, "per_step", False) is True


def is_per_step(call: Call) -> bool:
    """Whether step t of the call's outputs depends on step t of its sequences alone."""
    operation, kind = call.operation, type(call.operation).__name__
    if is_declared(operation):
        return True
    if not is_stock(operation):
        return False
    rank = max(len(signal.shape) for signal in call.inputs)
    if kind == "GetItem":
        key = call.args[1] if call.args[1:] else call.kwargs["key"]
        key = key if isinstance(key, tuple) else (key,)
        whole = [isinstance(k, slice) and k == slice(None) for k in key[:2]] == [True, True]
        consumed = sum(k is not None for k in key[1:])
        return not signals(key) and (whole or (key[0] is Ellipsis and consumed <= rank - 2))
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
