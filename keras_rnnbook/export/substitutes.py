"""Substitutes for TensorFlow's operations that ONNX, LiteRT or the C generator lack."""

from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from keras_rnnbook import _compat

# Within this radius, so many terms of the series of `expm1` give all the digits of a dtype.
_EXPM1_SERIES_RADIUS = 0.25
_FLOAT32_TERMS = 7
_FLOAT64_TERMS = 12


def missing_operations_replaced() -> AbstractContextManager[None]:
    """Return a scope in which a trace spells those operations out."""
    return _compat.substitute_operations({"Cumprod": _cumulative_product, "Expm1": _expm1})


def _cumulative_product(
    x: tf.Tensor, axis: tf.Tensor, exclusive: bool, reverse: bool, **_: Any
) -> tf.Tensor:
    """Multiply by ever further shifts of the result, if the length of the axis is fixed."""
    index = tf.get_static_value(axis)
    length = None if index is None else x.shape[int(index)]
    if not length:
        return tf.math.cumprod(x, axis, exclusive, reverse)
    leading = (slice(None),) * (int(index) % x.shape.rank)

    def shifted(y: tf.Tensor, steps: int) -> tf.Tensor:
        margins = [(0, 0)] * x.shape.rank
        margins[len(leading)] = (0, steps) if reverse else (steps, 0)
        kept = slice(steps, None) if reverse else slice(length)
        return tf.pad(y, margins, constant_values=1)[(*leading, kept)]

    product = shifted(x, 1) if exclusive else tf.identity(x)
    for doubling in range((length - 1).bit_length()):
        product *= shifted(product, 2**doubling)
    return product


def _expm1(x: tf.Tensor, **_: Any) -> tf.Tensor:
    """Return `exp(x) - 1`, by its series where the subtraction would lose digits."""
    is_large = abs(x) > _EXPM1_SERIES_RADIUS
    small = tf.where(is_large, tf.zeros((), x.dtype), x)
    num_terms = _FLOAT64_TERMS if x.dtype == tf.float64 else _FLOAT32_TERMS
    ratio = tf.ones((), x.dtype)
    for power in range(num_terms, 1, -1):
        ratio = 1 + ratio * small / power
    return tf.where(is_large, tf.exp(x) - 1, small * ratio)
