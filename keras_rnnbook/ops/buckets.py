"""Padding of sequences to a few fixed lengths, because XLA compiles once for each shape."""

import tensorflow as tf

# From 32 to 1,024 steps the lengths double, which keeps compilations few.
_SHORT_BUCKETS = [2**power for power in range(5, 11)]
# Past that, memory matters more, so there are four lengths to each doubling.
_LONG_BUCKETS = [factor * 2**power for power in range(8, 28) for factor in (5, 6, 7, 8)]
_BUCKETS = _SHORT_BUCKETS + _LONG_BUCKETS


def bucket_length(steps: int | tf.Tensor) -> int | tf.Tensor:
    """Return the length to which a sequence of `steps` time steps is padded."""
    if isinstance(steps, int):
        return next(length for length in _BUCKETS if length >= steps)
    return tf.reduce_min(tf.where(steps <= _BUCKETS, _BUCKETS, _BUCKETS[-1]))


def pad_to(x: tf.Tensor, size: int | tf.Tensor, axis: int = 1) -> tf.Tensor:
    """Append zeros, or empty strings, to `x` until it has `size` entries along `axis`."""
    paddings = [[0, 0] for _ in range(x.shape.rank)]
    paddings[axis][1] = size - tf.shape(x)[axis]
    static_shape = x.shape.as_list()
    static_shape[axis] = size if isinstance(size, int) else None
    fill_value = "" if x.dtype == tf.string else 0
    return tf.ensure_shape(tf.pad(x, paddings, constant_values=fill_value), static_shape)
