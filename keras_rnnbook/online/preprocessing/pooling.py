"""Combines what the batch elements contribute to a statistic that they share."""

from collections.abc import Callable

import tensorflow as tf


def pool(reduce: Callable[..., tf.Tensor], x: tf.Tensor, statistic: tf.Tensor) -> tf.Tensor:
    """Reduce `x`, `(batch, channels)`, over the batch elements that share a statistic.

    A statistic of shape `(1, channels)` is shared by all, as the weights are. One of shape
    `(batch, channels)` is separate for each, as for the candidates of a prediction.
    """
    if statistic.shape[0] == x.shape[0]:
        return x
    return reduce(x, axis=0, keepdims=True)


def as_number(flags: tf.Tensor) -> tf.Tensor:
    """Return 1 for True and 0 for False."""
    return tf.cast(flags, tf.float64)
