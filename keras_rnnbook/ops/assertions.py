"""Checks on values that still hold in a traced function and in an exported file."""

import re

import tensorflow as tf

from keras_rnnbook import _compat


def with_assertion(holds: tf.Tensor, x: tf.Tensor, message: str, portable: bool) -> tf.Tensor:
    """Returns `x`, of numbers or booleans, and fails unless the scalar `holds` is True.

    The check runs only if the result is used, and the result has no Keras mask attached. XLA
    cannot raise, so there a float `x` turns to NaN, and any other passes unchecked.

    Args:
        portable: Use only operators that ONNX and LiteRT have. Neither has an assertion, so the
            message becomes the name of the node that fails.
    """
    if _compat.inside_xla():
        nan = tf.constant(float("nan"), x.dtype) if x.dtype.is_floating else None
        return x if nan is None else tf.where(holds, x, nan)
    if tf.executing_eagerly() or not portable:
        with tf.control_dependencies([tf.debugging.Assert(holds, [message])]):
            return tf.identity(x)
    # One value does not fill a 2 by 2 matrix, on any device. An index out of range would not do,
    # as a GPU reads 0 there. Both sizes vary, or an optimiser would infer the shape and drop it.
    shape = tf.constant([2, 2]) - tf.cast(holds, tf.int32)
    one = tf.reduce_sum(tf.reshape(tf.ones([1]), shape, name=to_node_name(message)))
    if x.dtype.is_bool:
        return x & (one > 0)
    dtype = tf.int32 if x.dtype.is_integer and x.dtype.size < 4 else x.dtype  # as LiteRT multiplies
    return tf.cast(tf.cast(x, dtype) * tf.cast(one, dtype), x.dtype)


def to_node_name(message: str) -> str:
    """The message in the characters that a node's name may hold."""
    return re.sub(r"[^A-Za-z0-9]+", "_", message).strip("_")
