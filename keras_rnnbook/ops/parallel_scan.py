"""Solves `h[t] = a[t] h[t - 1] + b[t]` for all steps at once, by a parallel scan (Blelloch 1990).

`a` is `(batch, time, pieces, pieces, units)`, a small matrix for each unit, and `b` and `h` are
`(batch, time, pieces, units)`. `h` is zero before the first step.
"""

from functools import cache
from typing import Any

import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook.ops.buckets import bucket_length, pad_to

_DEPTH = 31  # halvings, if a trace does not know the length. XLA drops those that are empty.


def linear_scan(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    @tf.custom_gradient
    def solve(a: tf.Tensor, b: tf.Tensor) -> object:
        h = _padded(tf.stop_gradient(a), tf.stop_gradient(b))

        def gradient(d: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            """It obeys the transposed recurrence, backward in time."""
            back = _shifted(tf.transpose(tf.reverse(a, [1]), [0, 1, 3, 2, 4]))
            d = tf.reverse(linear_scan(back, tf.reverse(d, [1])), [1])
            return d[:, :, :, None] * _shifted(h)[:, :, None], d

        return h, gradient

    return solve(a, b)


def _padded(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    if b.shape[1] is not None and not tf.executing_eagerly():
        return _compiled(a, b)
    size = bucket_length(length := b.shape[1] or tf.shape(b)[1])
    return tf.ensure_shape(_compiled(pad_to(a, size), pad_to(b, size))[:, :length], b.shape)


def _halving(a: tf.Tensor, b: tf.Tensor, depth: int = _DEPTH) -> tf.Tensor:
    """Joins the steps in pairs, solves for the second of each, and fills in the first."""
    if not depth or b.shape[1] in (0, 1):
        return b
    rows, length = tf.shape(b)[0], b.shape[1] or tf.shape(b)[1]
    pairs, firsts = length // 2, (length + 1) // 2
    a0, a1, b0, b1 = a[:, ::2], a[:, 1::2], b[:, ::2], b[:, 1::2]
    joined = tf.stack([_times(a1, column) for column in tf.unstack(a0[:, :pairs], axis=3)], 3)
    second = pad_to(_halving(joined, _times(a1, b0[:, :pairs]) + b1, depth - 1), firsts)
    both = tf.stack([_times(a0, _shifted(second)) + b0, second], 2)
    return tf.reshape(both, [rows, 2 * firsts, *b.shape[2:]])[:, :length]


def _compiled(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    return _program(*a.shape, a.dtype)(a, b)


@cache
def _program(*_: object) -> Any:
    """One for each kind of argument, as TensorFlow warns of a function that is traced often."""
    return _compat.function(_halving, jit_compile=True)


def _times(a: tf.Tensor, h: tf.Tensor) -> tf.Tensor:
    return tf.add_n([a[:, :, :, q] * h[:, :, q, None] for q in range(h.shape[2])])


def _shifted(x: tf.Tensor) -> tf.Tensor:
    """One step later, after zeros."""
    return tf.pad(x, [[0, 0], [1, 0]] + [[0, 0]] * (x.shape.rank - 2))[:, :-1]
