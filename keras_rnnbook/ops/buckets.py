"""XLA compiles once for each shape, so sequences are padded to a few lengths."""

import tensorflow as tf

# Doubling keeps compilations few. Past 1,024 steps memory matters more, and the sizes close up.
_SIZES = [2**n for n in range(5, 11)] + [m * 2**n for n in range(8, 28) for m in (5, 6, 7, 8)]


def bucket_length(steps: int | tf.Tensor) -> int | tf.Tensor:
    """The padded length for sequences of `steps` steps."""
    if isinstance(steps, int):
        return next(size for size in _SIZES if size >= steps)
    return tf.reduce_min(tf.where(steps <= _SIZES, _SIZES, _SIZES[-1]))


def pad_to(x: tf.Tensor, size: int | tf.Tensor, axis: int = 1) -> tf.Tensor:
    """Appends zeros along `axis`."""
    paddings = [[0, size - tf.shape(x)[axis] if i == axis else 0] for i in range(x.shape.rank)]
    shape = x.shape.as_list()
    shape[axis] = size if isinstance(size, int) else None
    blank = "" if x.dtype == tf.string else 0
    return tf.ensure_shape(tf.pad(x, paddings, constant_values=blank), shape)
