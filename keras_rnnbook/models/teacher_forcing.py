"""Turns a padded target into what a decoder reads while it predicts that target."""

import tensorflow as tf

from keras_rnnbook.graph.decoding import PADDING_TOKEN
from keras_rnnbook.ops import masks


def find_valid_steps(sequences: tf.Tensor) -> tf.Tensor:
    """Return the mask, `(batch, time)`, of ids padded with 0 or of vectors padded with NaN."""
    x = tf.convert_to_tensor(sequences)
    is_valid = ~tf.math.is_nan(x) if x.dtype.is_floating else tf.not_equal(x, PADDING_TOKEN)
    return is_valid if x.shape.rank == 2 else tf.reduce_all(is_valid, axis=2)


def delay_target(target: tf.Tensor, start: tf.Tensor) -> tf.Tensor:
    """Return the target one valid time step late, with its padding left in place.

    `start` comes first. It is ids `(batch,)` or vectors `(batch, features)`.
    """
    target = tf.cast(target, start.dtype)
    if target.shape.rank != 3:
        target = target[..., None]
    mask = find_valid_steps(target)
    valid_before = masks.cumulative_lengths(mask) - tf.cast(mask, tf.int32)
    first = tf.reshape(start, [-1, target.shape[-1]])
    delayed = masks.output_after(masks.pack(target, mask), first, valid_before)
    delayed = masks.select(mask, delayed, target)
    delayed.set_shape(target.shape)
    return delayed[..., 0] if start.shape.rank == 1 else delayed
