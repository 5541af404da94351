"""Operations that pass a NaN on in TensorFlow, but that a runtime would give a number for."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import tensorflow as tf

from keras_rnnbook import _compat


def kept_in_onnx() -> AbstractContextManager[None]:
    """In it a trace gets forms of those operations that keep a NaN."""
    return _compat.substitute_operations(_IN_ONNX)


def kept_in_litert() -> AbstractContextManager[None]:
    return _compat.substitute_operations(_IN_LITERT)


def _gathering(kind: str, x: tf.Tensor, *rest: tf.Tensor, **attributes: Any) -> tf.Tensor:
    """A reduction or a pooling, which is run once more to find the windows that hold a NaN."""
    own = {name: value for name, value in attributes.items() if name in _OPTIONS}
    own |= {"axis": rest[0]} if rest else {}
    y = _raw(kind, x, **own)
    if not x.dtype.is_floating:
        return y
    found = _raw("Max" if kind == "Min" else kind, tf.cast(tf.math.is_nan(x), x.dtype), **own)
    return tf.where(found > 0, tf.constant(float("nan"), x.dtype), y)


def _raw(kind: str, x: tf.Tensor, **options: Any) -> tf.Tensor:
    return getattr(tf.raw_ops, kind)(**{"value" if kind == "AvgPool" else "input": x}, **options)


def _by_value(function: Callable[..., tf.Tensor], *inputs: tf.Tensor, **_: Any) -> tf.Tensor:
    y = function(*inputs)
    for x in inputs:
        if x.dtype.is_floating and x.op.type != "Const":
            y = tf.where(tf.math.is_nan(x), x, y)
    return y


def _ranked(x: tf.Tensor, k: tf.Tensor, **attributes: Any) -> list[tf.Tensor]:
    """Each runtime sorts a NaN to a place of its own, so no value of that vector is known."""
    values, places = tf.math.top_k(x, k, attributes["sorted"], attributes["index_type"])
    if x.dtype.is_floating:
        found = tf.reduce_any(tf.math.is_nan(x), -1, keepdims=True)
        values = tf.where(found, tf.constant(float("nan"), x.dtype), values)
    return [values, places]


def _softplus(x: tf.Tensor) -> tf.Tensor:
    """The converter's own `log(exp(x) + 1)` overflows."""
    return tf.nn.relu(x) + tf.math.log1p(tf.exp(-abs(x)))


_OPTIONS = "keep_dims", "ksize", "strides", "padding", "data_format"
_IN_ONNX: dict[str, Callable[..., Any]] = {
    **{kind: partial(_gathering, kind) for kind in ("Max", "Min", "MaxPool", "MaxPool3D")},
    "TopKV2": _ranked,
}
_IN_LITERT = _IN_ONNX | {
    "AvgPool": partial(_gathering, "AvgPool"),
    "Exp": partial(_by_value, tf.exp),
    "Log": partial(_by_value, tf.math.log),
    "Log1p": partial(_by_value, tf.math.log1p),
    "Maximum": partial(_by_value, tf.maximum),
    "Minimum": partial(_by_value, tf.minimum),
    "Selu": partial(_by_value, tf.nn.selu),
    "Softplus": partial(_by_value, _softplus),
}
