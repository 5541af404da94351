"""Substitutes for TensorFlow's operations that ONNX, LiteRT or the C generator lack."""

from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from keras_rnnbook import _compat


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
    """Return `exp(x) - 1`, corrected for the rounding in which a small `x` loses its digits."""
    power = tf.exp(x)
    is_large = abs(x) > 1
    # The branch that is not taken must stay finite too, or its gradient would be NaN.
    safe = tf.where(is_large | (power == 1), tf.constant(2, x.dtype), power)
    corrected = tf.where(power == 1, x, (safe - 1) * x / tf.math.log(safe))
    return tf.where(is_large, power - 1, corrected)
