"""Assertions on values that still hold in a traced function and in an exported file."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import tensorflow as tf

from keras_rnnbook import _compat

_are_skipped = ContextVar("assertions_are_skipped", default=False)


def with_assertion(holds: tf.Tensor, x: tf.Tensor, message: str, portable: bool) -> tf.Tensor:
    """Return `x` as a tensor whose evaluation fails unless `holds` is True.

    The check runs only if the result is used, and the result has no Keras mask attached. XLA
    cannot raise errors, so there a float `x` turns to NaN, and any other passes unchecked.

    Args:
        holds: The condition, a boolean scalar.
        x: A tensor of numbers or booleans.
        message: What the error says.
        portable: Use only operators that ONNX and LiteRT have. Neither has an assertion, so the
            message becomes the name of the node that fails.
    """
    if _are_skipped.get():
        return tf.identity(x)
    if _compat.inside_xla():
        if not x.dtype.is_floating:
            return x
        return tf.where(holds, x, tf.constant(float("nan"), x.dtype))
    if portable and not tf.executing_eagerly():
        return _with_portable_assertion(holds, x, message)
    with tf.control_dependencies([tf.debugging.Assert(holds, [message])]):
        return tf.identity(x)


@contextmanager
def assertions_skipped() -> Iterator[None]:
    """Open a scope without assertions, for time steps that are all masked and hold filler."""
    token = _are_skipped.set(True)
    try:
        yield
    finally:
        _are_skipped.reset(token)


def to_node_name(message: str) -> str:
    """Return the message in the characters that the name of a graph node may hold."""
    return re.sub(r"[^A-Za-z0-9]+", "_", message).strip("_")


def _with_portable_assertion(holds: tf.Tensor, x: tf.Tensor, message: str) -> tf.Tensor:
    """Make `x` depend on a reshape that is valid only if `holds` is True."""
    # One value does not fill a 2 by 2 matrix, on any device. An index out of range would not do,
    # as a GPU reads 0 there. Both sizes vary, or an optimiser would infer the shape and drop it.
    shape = tf.constant([2, 2]) - tf.cast(holds, tf.int32)
    one = tf.reduce_sum(tf.reshape(tf.ones([1]), shape, name=to_node_name(message)))
    if x.dtype.is_bool:
        return x & (one > 0)
    # LiteRT cannot multiply integers that are narrower than int32.
    is_narrow_integer = x.dtype.is_integer and x.dtype.size < tf.int32.size
    dtype = tf.int32 if is_narrow_integer else x.dtype
    return tf.cast(tf.cast(x, dtype) * tf.cast(one, dtype), x.dtype)
