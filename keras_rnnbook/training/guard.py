"""Judges each update of a learner against those before it."""

from typing import NamedTuple

import tensorflow as tf

from keras_rnnbook._types import Tensors, Values

_MEMORY = 100  # updates
_STEEP, _FAR, _WORSE = 10.0, 5.0, 2.0  # times the usual gradient, move and loss
_FIRST_MOVE = 0.05  # of the weights' norm, stands for the usual one at the start


class UpdateStats(NamedTuple):
    """Running means over the updates that were kept. Zeros start them."""

    updates: tf.Tensor
    gradient: tf.Tensor  # its squared norm
    move: tf.Tensor  # how far the weights went
    loss: tf.Tensor

    def clipping(self, norm: tf.Tensor) -> tf.Tensor:
        """The factor for a gradient, which would otherwise stay in an optimiser's moments."""
        limit = _STEEP * tf.sqrt(self.gradient)
        return tf.where((norm > limit) & (limit > 0) & tf.math.is_finite(norm), limit / norm, 1)

    def max_step_norm(self, weights: Values, loss: tf.Tensor) -> tf.Tensor:
        """How far the weights may move. A larger error than usual calls for a longer way."""
        first = _FIRST_MOVE * (1 + norm_of(weights, loss.dtype)) / (self.updates + 1)
        surprise = tf.sqrt(tf.maximum(tf.math.divide_no_nan(loss, self.loss), 1))
        return _FAR * tf.maximum(self.move * surprise, first)

    def is_worse(self, before: tf.Tensor, after: tf.Tensor) -> tf.Tensor:
        """Whether a move has done harm even to the window from which it was learned."""
        return ~(after - before <= (_WORSE - 1) * tf.maximum(abs(before), abs(self.loss)))

    def after(self, norm: tf.Tensor, move: tf.Tensor, loss: tf.Tensor) -> "UpdateStats":
        count = self.updates + 1
        pairs = zip(self[1:], (norm**2, move, loss), strict=True)
        return UpdateStats(
            count, *(old + (x - old) / tf.minimum(count, _MEMORY) for old, x in pairs)
        )


def norm_of(tensors: Tensors, dtype: tf.DType) -> tf.Tensor:
    return tf.sqrt(tf.add_n([tf.reduce_sum(tf.cast(x, dtype) ** 2) for x in tensors]))
