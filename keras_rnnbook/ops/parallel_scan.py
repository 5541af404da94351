"""A parallel scan (Blelloch 1990) that solves a linear recurrence for all time steps at once."""

from collections.abc import Callable
from functools import cache

import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook.ops.buckets import bucket_length, pad_to

# A trace that does not know the length halves it this often, which is enough for any int32.
# XLA drops the levels that turn out to be empty.
_MAX_LEVELS = 31


def linear_scan(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """Solve `h[t] = a[t] h[t - 1] + b[t]`, where `h` is zero before the first time step.

    Args:
        a: `(batch, time, n, n, units)`: for each unit, a small matrix over the `n` state tensors.
        b: `(batch, time, n, units)`.

    Returns:
        `h`, which has the shape of `b`.
    """

    @_compat.custom_gradient
    def solve(a: tf.Tensor, b: tf.Tensor) -> object:
        h = _scan_in_bucket(tf.stop_gradient(a), tf.stop_gradient(b))

        def gradient(d_h: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            # The gradient by `b` obeys the transposed recurrence, backward in time.
            transposed = tf.transpose(tf.reverse(a, [1]), [0, 1, 3, 2, 4])
            d_b_reversed = linear_scan(_delay_one_step(transposed), tf.reverse(d_h, [1]))
            d_b = tf.reverse(d_b_reversed, [1])
            d_a = d_b[:, :, :, None] * _delay_one_step(h)[:, :, None]
            return d_a, d_b

        return h, gradient

    return solve(a, b)


def _scan_in_bucket(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """Run the compiled scan, on a padded length if the length can vary from call to call."""
    if b.shape[1] is not None and not tf.executing_eagerly():
        return _run_compiled_scan(a, b)
    length = b.shape[1] or tf.shape(b)[1]
    padded_length = bucket_length(length)
    h = _run_compiled_scan(pad_to(a, padded_length), pad_to(b, padded_length))
    return tf.ensure_shape(h[:, :length], b.shape)


def _run_compiled_scan(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    return _get_compiled_scan(*a.shape, a.dtype)(a, b)


@cache
def _get_compiled_scan(*shape_and_dtype: object) -> Callable[..., tf.Tensor]:
    """Return one function for each signature, as TensorFlow warns of one that is traced often."""
    return _compat.function(_scan_by_halving, jit_compile=True)


def _scan_by_halving(a: tf.Tensor, b: tf.Tensor, levels: int = _MAX_LEVELS) -> tf.Tensor:
    """Join the time steps in pairs, solve for the odd ones, and then fill in the even ones."""
    if levels == 0 or b.shape[1] in (0, 1):
        return b
    batch_size = tf.shape(b)[0]
    length = b.shape[1] or tf.shape(b)[1]
    num_pairs = length // 2
    num_even = (length + 1) // 2
    a_even, a_odd = a[:, ::2], a[:, 1::2]
    b_even, b_odd = b[:, ::2], b[:, 1::2]

    even_columns = tf.unstack(a_even[:, :num_pairs], axis=3)
    a_paired = tf.stack([_matvec(a_odd, column) for column in even_columns], axis=3)
    b_paired = _matvec(a_odd, b_even[:, :num_pairs]) + b_odd
    h_odd = pad_to(_scan_by_halving(a_paired, b_paired, levels - 1), num_even)
    h_even = _matvec(a_even, _delay_one_step(h_odd)) + b_even

    interleaved = tf.stack([h_even, h_odd], axis=2)
    return tf.reshape(interleaved, [batch_size, 2 * num_even, *b.shape[2:]])[:, :length]


def _matvec(a: tf.Tensor, h: tf.Tensor) -> tf.Tensor:
    """Multiply each unit's matrix in `a` by its vector in `h`."""
    return tf.add_n([a[:, :, :, i] * h[:, :, i, None] for i in range(h.shape[2])])


def _delay_one_step(x: tf.Tensor) -> tf.Tensor:
    """Shift sequences one time step later, with zeros as the first."""
    paddings = [[0, 0], [1, 0]] + [[0, 0]] * (x.shape.rank - 2)
    return tf.pad(x, paddings)[:, :-1]
