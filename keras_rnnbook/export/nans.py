"""Substitutes for operations that pass a NaN on in TensorFlow, but not in another runtime."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import tensorflow as tf

from keras_rnnbook import _compat

# The attributes of a reduction or a pooling that say which values it combines.
_WINDOW_ATTRIBUTES = ("keep_dims", "ksize", "strides", "padding", "data_format")


def propagated_in_onnx() -> AbstractContextManager[None]:
    """Return a scope in which a trace gets operations that pass a NaN on in ONNX Runtime."""
    return _compat.substitute_operations(_ONNX_SUBSTITUTES)


def propagated_in_litert() -> AbstractContextManager[None]:
    """Return a scope in which a trace gets operations that pass a NaN on in LiteRT."""
    return _compat.substitute_operations(_LITERT_SUBSTITUTES)


def _reduce(operation_type: str, x: tf.Tensor, *axes: tf.Tensor, **attributes: Any) -> tf.Tensor:
    """Run a reduction or a pooling, and run it once more to find the windows that hold a NaN."""
    options = {name: value for name, value in attributes.items() if name in _WINDOW_ATTRIBUTES}
    if axes:
        options["axis"] = axes[0]
    y = _call_raw_operation(operation_type, x, options)
    if not x.dtype.is_floating:
        return y
    nan_flags = tf.cast(tf.math.is_nan(x), x.dtype)
    finder_type = "Max" if operation_type == "Min" else operation_type
    has_nan = _call_raw_operation(finder_type, nan_flags, options) > 0
    return _nan_where(has_nan, y)


def _call_raw_operation(operation_type: str, x: tf.Tensor, options: dict[str, Any]) -> tf.Tensor:
    input_name = "value" if operation_type == "AvgPool" else "input"
    return getattr(tf.raw_ops, operation_type)(**{input_name: x}, **options)


def _elementwise(function: Callable[..., tf.Tensor], *inputs: tf.Tensor, **_: Any) -> tf.Tensor:
    """Run an element-wise function, and put each NaN of its inputs into the result."""
    y = function(*inputs)
    for x in inputs:
        if x.dtype.is_floating and x.op.type != "Const":
            y = tf.where(tf.math.is_nan(x), x, y)
    return y


def _top_k(x: tf.Tensor, k: tf.Tensor, **attributes: Any) -> list[tf.Tensor]:
    """Give only NaN for a vector that holds one, since each runtime sorts it to another place."""
    values, indices = tf.math.top_k(x, k, attributes["sorted"], attributes["index_type"])
    if x.dtype.is_floating:
        values = _nan_where(tf.reduce_any(tf.math.is_nan(x), -1, keepdims=True), values)
    return [values, indices]


def _nan_where(condition: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    return tf.where(condition, tf.constant(float("nan"), y.dtype), y)


def _minimum(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """The converter makes a clip to [0, 6] a `Relu6`, which LiteRT lacks for integers."""
    return tf.minimum(x, y) if x.dtype.is_floating else tf.where(x < y, x, y)


def _stable_softplus(x: tf.Tensor) -> tf.Tensor:
    """Return the softplus without the overflow of the converter's `log(exp(x) + 1)`."""
    return tf.nn.relu(x) + tf.math.log1p(tf.exp(-abs(x)))


_ONNX_SUBSTITUTES: dict[str, Callable[..., Any]] = {
    "Max": partial(_reduce, "Max"),
    "MaxPool": partial(_reduce, "MaxPool"),
    "MaxPool3D": partial(_reduce, "MaxPool3D"),
    "Min": partial(_reduce, "Min"),
    "TopKV2": _top_k,
}
_LITERT_SUBSTITUTES = _ONNX_SUBSTITUTES | {
    "AvgPool": partial(_reduce, "AvgPool"),
    "Exp": partial(_elementwise, tf.exp),
    "Log": partial(_elementwise, tf.math.log),
    "Log1p": partial(_elementwise, tf.math.log1p),
    "Maximum": partial(_elementwise, tf.maximum),
    "Minimum": partial(_elementwise, _minimum),
    "Selu": partial(_elementwise, tf.nn.selu),
    "Softplus": partial(_elementwise, _stable_softplus),
}
