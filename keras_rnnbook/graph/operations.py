"""What Keras's stock layers and operations do along the time axis.

The streaming rules and the mask rules both build on these facts. No operation is assumed to treat
each time step alone: it must be listed here, or declare `per_step = True`.
"""

import re
from typing import Any

import keras
import numpy as np

from keras_rnnbook.graph.calls import AttachMask, Call, signals
from keras_rnnbook.layers.masking import MaskNaN


def _name_set(names: str) -> frozenset[str]:
    return frozenset(names.split())


# The stock layers that treat each time step alone, provided that an `axis` they have comes after
# time. Add a class name here to make such a layer streamable.
_PER_STEP_LAYERS = _name_set("""
    Activation ActivityRegularization Add AlphaDropout Average BatchNormalization Concatenate Dense
    Dropout ELU EinsumDense Embedding GaussianDropout GaussianNoise Identity LayerNormalization
    LeakyReLU Masking Maximum Minimum Multiply Normalization RMSNormalization ReLU Rescaling Softmax
    SpatialDropout1D Subtract TimeDistributed UnitNormalization
""")
# The same for the classes behind `keras.ops` and the operators of a symbolic tensor.
_PER_STEP_OPERATIONS = _name_set("""
    Abs Absolute Add All Amax Amin Any Arctan Arctan2 Argmax Argmin Cast Ceil Clip Concatenate
    ConvertToTensor Copy Cos Cosh Cumsum Diff Divide DivideNoNan Elu Equal Erf Exp ExpandDims Expm1
    Flip Floor Gelu Glu Greater GreaterEqual HardSigmoid HardSilu HardTanh Isnan LeakyRelu Less
    LessEqual Log Log10 Log1p Log2 LogSigmoid LogSoftmax LogicalAnd LogicalNot LogicalOr Logsumexp
    Max Maximum Mean Min Minimum Mod Multiply NanToNum Negative Norm Normalize NotEqual OneHot
    OnesLike Power Prod Reciprocal Relu Relu6 Repeat Roll Round Rsqrt Selu Sigmoid Sign Silu Sin
    Sinh Softmax Softplus Softsign Sort Split Sqrt Square Squeeze Stack Std StopGradient Subtract
    Sum Take Tan Tanh TrueDivide Unstack Var Where ZerosLike
""")
# The `axis` of these counts the axes of their output, which has one more than their input.
_ADD_AN_AXIS = _name_set("ExpandDims OneHot Stack")
# These only move values about.
_REARRANGEMENTS = _name_set("ExpandDims GetItem Identity Permute Squeeze Transpose")
# Which axes these sum over is left for the verification to find.
_PRODUCTS = _name_set("Dot Einsum Matmul")

_WHOLE_AXIS = slice(None)


def is_stock(operation: object) -> bool:
    """Return whether an operation's class is one of Keras's own, and not a subclass of one."""
    return type(operation).__module__.partition(".")[0] == "keras"


def is_declared(operation: object) -> bool:
    """Return whether an operation is declared to treat each time step alone."""
    if isinstance(operation, MaskNaN | AttachMask):
        return True
    return getattr(operation, "per_step", False) is True


def keeps_zeros(operation: object) -> bool:
    """Return whether an operation only moves values about, so that a step of zeros stays one."""
    return is_stock(operation) and type(operation).__name__ in _REARRANGEMENTS


def is_elementwise(operation: object) -> bool:
    """Return whether a `keras.ops` operation works value by value, along no axis."""
    is_listed = is_stock(operation) and type(operation).__name__ in _PER_STEP_OPERATIONS
    return is_listed and not isinstance(operation, keras.Layer) and not hasattr(operation, "axis")


def is_product(operation: object) -> bool:
    """Return whether an operation is a stock sum of products, such as `matmul`."""
    return is_stock(operation) and type(operation).__name__ in _PRODUCTS


def is_channels_last(layer: keras.Layer) -> bool:
    """Return whether a layer takes its features last, so that its first spatial axis is time."""
    return getattr(layer, "data_format", "channels_last") == "channels_last"


def family_of(operation: object) -> str:
    """Return the name of an operation's class without its rank, such as "Conv" for `Conv1D`."""
    return re.sub("[123]D", "", type(operation).__name__)


def axes_of(call: Call) -> list[int]:
    """Return the axes along which a call works, as non-negative numbers."""
    rank = len(call.inputs[0].shape)
    if call.operation.axis is None:
        return list(range(rank))
    return [axis % rank for axis in keras.tree.flatten(call.operation.axis)]


def cropped_margins(call: Call) -> np.ndarray:
    """Return how many time steps a `Cropping` layer takes off the start and off the end."""
    return _time_margins(call.operation.cropping)


def cropped_steps(call: Call) -> int:
    """Return how many time steps a `Cropping` layer takes off both ends together."""
    return int(cropped_margins(call).sum())


def padded_steps(call: Call) -> np.ndarray | None:
    """Return how many steps of zeros a padding call adds before and after a sequence.

    The result is None if the call adds batch elements, or time steps that are not zero.
    """
    operation = call.operation
    if isinstance(operation, keras.Layer):
        return _time_margins(operation.padding)
    rank = len(call.inputs[0].shape)
    batch_margins, time_margins, *_ = np.broadcast_to(np.array(operation.pad_width), (rank, 2))
    value = _argument(call, 1, "constant_values")
    pads_with_zeros = operation.mode == "constant" and not signals(value) and not np.any(value)
    if batch_margins.any() or (time_margins.any() and not pads_with_zeros):
        return None
    return time_margins


def full_key(call: Call) -> list[Any] | None:
    """Return the key of an indexing call `x[key]`, with the ellipsis spelled out.

    The result is None for any other call, and for a key that is not made of constant indices and
    slices.
    """
    if type(call.operation).__name__ != "GetItem":
        return None
    key = _argument(call, 1, "key")
    # A model that was loaded from a file has a list in the place of a tuple.
    entries = list(key) if isinstance(key, tuple | list) else [key]
    is_basic = all(x is None or x is ... or isinstance(x, int | slice) for x in entries)
    if signals(entries) or not is_basic:
        return None
    indexed_axes = sum(isinstance(x, int | slice) for x in entries)
    whole_axes = [_WHOLE_AXIS] * (len(call.inputs[0].shape) - indexed_axes)
    ellipsis = entries.index(...) if ... in entries else len(entries)
    return [*entries[:ellipsis], *whole_axes, *entries[ellipsis + 1 :]]


def time_key(call: Call) -> int | slice | None:
    """Return what an indexing call takes of the time axis, provided it takes the whole batch."""
    key = full_key(call)
    return key[1] if key and key[0] == _WHOLE_AXIS else None


def selects_steps(call: Call) -> bool:
    """Return whether a call is a slice or a cropping along time."""
    if type(call.operation) is keras.layers.Cropping1D:
        return True
    return is_stock(call.operation) and isinstance(time_key(call), slice)


def steps_cut(call: Call) -> int:
    """Return how many time steps a slice or a cropping takes off the ends of a long sequence."""
    if not selects_steps(call):
        return 0
    key = time_key(call)
    if isinstance(key, slice):
        return max(key.start or 0, 0) - min(key.stop or 0, 0)
    return cropped_steps(call)


def is_per_step(call: Call) -> bool:
    """Return whether step t of a call's outputs depends only on step t of its sequences."""
    operation = call.operation
    if is_declared(operation):
        return True
    if not is_stock(operation):
        return False
    is_layer = isinstance(operation, keras.Layer)
    class_name = type(operation).__name__

    # These are per-step only with certain settings.
    match class_name:
        case "GetItem":
            return time_key(call) == _WHOLE_AXIS
        case "Permute":
            return tuple(operation.dims[:1]) == (1,)
        case "Transpose":
            return tuple((operation.axes or ())[:2]) == (0, 1)
        case "SpatialDropout2D" | "SpatialDropout3D":
            return is_channels_last(operation)
        case "UpSampling2D":
            return is_channels_last(operation) and operation.size[0] == 1
        case "PReLU":
            return 1 in (operation.shared_axes or [])
        case "Conv1D":
            is_pointwise = tuple(operation.kernel_size) == tuple(operation.strides) == (1,)
            return is_pointwise and is_channels_last(operation)
    if class_name in _PRODUCTS and not is_layer:
        return _is_product_with_a_constant(call)

    if class_name not in (_PER_STEP_LAYERS if is_layer else _PER_STEP_OPERATIONS):
        return False
    rank = max(len(signal.shape) for signal in call.inputs)
    if class_name == "Dense":
        return rank >= 3
    if not hasattr(operation, "axis"):
        return not _has_constant_with_time_axis(call, rank)
    if operation.axis is None or operation.axis == ():
        # For most operations that means all axes, but for `Normalization` one mean for all values.
        return class_name == "Normalization"
    if class_name in _ADD_AN_AXIS:
        rank += 1
    return all(axis % rank >= 2 for axis in keras.tree.flatten(operation.axis))


def _is_product_with_a_constant(call: Call) -> bool:
    """Return whether a product has one sequence as input, and keeps its batch and time axes."""
    leading_shapes = {x.shape[:2] for x in (*call.inputs, *call.outputs) if len(x.shape) > 2}
    return len(call.inputs) == 1 and len(call.outputs[0].shape) > 2 and len(leading_shapes) == 1


def _has_constant_with_time_axis(call: Call, rank: int) -> bool:
    """Return whether a constant argument gives each position in time a value of its own."""
    constants = [x for x in keras.tree.flatten((call.args, call.kwargs)) if not signals(x)]
    shapes = [getattr(x, "shape", ()) for x in constants]
    time_axis = 1 - rank  # Broadcasting aligns the axes from the end.
    return any(len(shape) >= rank - 1 and shape[time_axis] != 1 for shape in shapes)


def _argument(call: Call, position: int, name: str) -> Any:
    """Return an argument of a call, whether it was passed by position or by name."""
    return call.args[position] if position < len(call.args) else call.kwargs.get(name)


def _time_margins(margins: Any) -> np.ndarray:
    """Return the steps before and after a sequence, from a layer's `cropping` or `padding`."""
    return np.reshape(margins, (-1, 2))[0]
