"""The guards that keep one bad window from ruining an online learner.

The first guard leaves out what is not finite. The second prevents divergence, by comparing each
update with the running means of earlier ones. `UpdateStep` applies its rules in this order:

1. A gradient that is far larger than usual is clipped, before the optimiser sees it.
2. A step of the weights that is far longer than usual is tried on the window that it came from.
3. If the loss is then much worse, the step is undone. If not, it is shortened to the limit.
"""

from typing import NamedTuple

import tensorflow as tf

from keras_rnnbook._types import Tensors, Values
from keras_rnnbook.gradients import Carry
from keras_rnnbook.ops import masks

_AVERAGED_UPDATES = 100  # The means are plain up to this count, and exponential after it.
_MAX_GRADIENT_RATIO = 10.0  # A gradient's norm may be this many times the root mean square.
_MAX_STEP_RATIO = 5.0  # A step may be this many times as long as the mean.
_MAX_LOSS_RATIO = 2.0  # A long step may raise its window's loss to this multiple.
_INITIAL_STEP_FRACTION = 0.05  # This part of the weights' norm stands in for the first mean step.


class UpdateStats(NamedTuple):
    """Running means over the updates that were kept. All are scalars, and start at zero.

    Attributes:
        update_count: The number of those updates.
        mean_squared_gradient_norm: The mean squared norm of their gradients, after clipping.
        mean_step_norm: The mean distance by which they moved the weights.
        mean_loss: The mean loss of their windows.
    """

    update_count: tf.Tensor
    mean_squared_gradient_norm: tf.Tensor
    mean_step_norm: tf.Tensor
    mean_loss: tf.Tensor

    def clip_factor(self, gradient_norm: tf.Tensor) -> tf.Tensor:
        """Return the factor, at most 1, that brings a gradient down to the limit.

        Without clipping, one huge gradient would stay in an optimiser's moments for a long time.
        """
        limit = _MAX_GRADIENT_RATIO * tf.sqrt(self.mean_squared_gradient_norm)
        needs_clipping = (gradient_norm > limit) & (limit > 0) & tf.math.is_finite(gradient_norm)
        return tf.where(needs_clipping, limit / gradient_norm, 1)

    def max_step_norm(self, weights: Values, loss: tf.Tensor) -> tf.Tensor:
        """Return how far the trainable `weights` may move, for a window with this `loss`."""
        # The first updates have no mean to go by. This floor fades as they are counted.
        weight_norm = global_norm(weights, loss.dtype)
        floor = _INITIAL_STEP_FRACTION * (1 + weight_norm) / (self.update_count + 1)
        # An error that is larger than usual calls for a longer step.
        error_ratio = tf.sqrt(tf.maximum(tf.math.divide_no_nan(loss, self.mean_loss), 1))
        return _MAX_STEP_RATIO * tf.maximum(self.mean_step_norm * error_ratio, floor)

    def is_much_worse(self, loss_before: tf.Tensor, loss_after: tf.Tensor) -> tf.Tensor:
        """Return whether a step has raised the loss of its own window too far, or made it NaN."""
        typical_loss = tf.maximum(abs(loss_before), abs(self.mean_loss))
        return ~(loss_after - loss_before <= (_MAX_LOSS_RATIO - 1) * typical_loss)

    def add(self, gradient_norm: tf.Tensor, step_norm: tf.Tensor, loss: tf.Tensor) -> "UpdateStats":
        """Return the means with one more update in them."""
        count = self.update_count + 1

        def average(mean: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
            return mean + (value - mean) / tf.minimum(count, _AVERAGED_UPDATES)

        return UpdateStats(
            update_count=count,
            mean_squared_gradient_norm=average(self.mean_squared_gradient_norm, gradient_norm**2),
            mean_step_norm=average(self.mean_step_norm, step_norm),
            mean_loss=average(self.mean_loss, loss),
        )


def global_norm(tensors: Tensors, dtype: tf.DType) -> tf.Tensor:
    """Return the Euclidean norm of all the tensors' entries together."""
    return tf.sqrt(tf.add_n([tf.reduce_sum(tf.cast(x, dtype) ** 2) for x in tensors]))


def keep_finite_carry(before: Carry, after: Carry, batch_size: int) -> tuple[Carry, tf.Tensor]:
    """Return the carry `after` a window, without anything in it that has overflowed.

    A batch element whose state is not finite keeps its state from `before`. If its state or its
    influence is not finite, the influence starts again from zero, as it would only overflow again.

    Returns:
        The carry, and a scalar that says whether the influence of every batch element was finite.
    """
    state_is_finite = _finite_by_batch_element(after.state, batch_size)
    influence_is_finite = _finite_by_batch_element(after.influence, batch_size)
    state = masks.select_state(state_is_finite, after.state, before.state)
    influence = [masks.select(state_is_finite & influence_is_finite, x) for x in after.influence]
    return Carry(state, influence), tf.reduce_all(influence_is_finite)


def all_finite(tensors: Tensors) -> tf.Tensor:
    """Return a scalar that says whether every entry of the tensors is finite."""
    return tf.squeeze(_finite_by_batch_element(tensors, batch_size=1))


def _finite_by_batch_element(tensors: Tensors, batch_size: int) -> tf.Tensor:
    """Return flags `(batch,)` for the batch elements that are finite in all the tensors."""
    # A sum is finite only if its terms are, and is much faster than a test of each of them.
    sums = [tf.reduce_sum(tf.reshape(x, [batch_size, -1]), 1) for x in tensors]
    sums = sums or [tf.zeros(batch_size)]
    widest_dtype = max((x.dtype for x in sums), key=lambda dtype: dtype.size)
    return tf.math.is_finite(tf.add_n([tf.cast(x, widest_dtype) for x in sums]))
