"""Standardises one time step of a stream by the running mean and deviation of those before."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_rnnbook.data.scaling import running_rate, running_variance
from keras_rnnbook.online.preprocessing.guard import Guarded
from keras_rnnbook.online.preprocessing.pooling import as_number, pool

_MEMORY = 4096  # time steps


class ScalerState(NamedTuple):
    """What the batch elements share, each `(1, channels)`. The names are keys in stored files."""

    count: tf.Tensor
    mean: tf.Tensor
    variance: tf.Tensor
    level_change: tf.Tensor  # the last one, until the feed has come back from it

    @classmethod
    def initial(cls, channels: int) -> "ScalerState":
        """Return the state before any reading."""
        return cls(*np.zeros((len(cls._fields), 1, channels)))


def scaler_step(state: ScalerState, guarded: Guarded) -> tuple[ScalerState, tf.Tensor]:
    """Return the next state, and the guarded readings in standard units, `(batch, channels)`.

    Before a channel's first good reading, its standard value is zero.
    """
    state = _follow_level(state, guarded)
    offset = guarded.values - state.mean
    rate = running_rate(state.count, _MEMORY)
    # No reading stands out further than it would once it is counted.
    scale = tf.maximum(tf.sqrt(state.variance), tf.sqrt(rate) * abs(offset))
    standard = tf.where(~tf.math.is_nan(offset) & (scale * state.count > 0), offset / scale, 0)

    has_reading = as_number(pool(tf.reduce_any, guarded.is_good, state.mean))
    rate *= has_reading
    shift = _mean_of_good(offset, guarded, state)
    spread = _mean_of_good(tf.square(offset - shift), guarded, state)
    state = state._replace(
        count=state.count + has_reading,
        mean=state.mean + rate * shift,
        variance=running_variance(state.variance, rate, shift, spread),
    )
    return state, standard


def _follow_level(state: ScalerState, guarded: Guarded) -> ScalerState:
    """Move the mean along to a new level and back, so that a network sees what it has learned.

    A level that comes a second time is part of the feed, and widens the deviation instead.
    """
    change = _mean_of_good(guarded.level_change, guarded, state)
    offset = _mean_of_good(guarded.values - state.mean, guarded, state)
    has_returned = abs(offset + state.level_change) < abs(offset)
    move = tf.where(change != 0, change, -state.level_change * as_number(has_returned))
    remembered = tf.where(change != 0, change, state.level_change * as_number(~has_returned))
    return state._replace(mean=state.mean + move, level_change=remembered)


def _mean_of_good(x: tf.Tensor, guarded: Guarded, state: ScalerState) -> tf.Tensor:
    """Return the mean over the batch elements whose reading is good, or zero if none is."""
    total = pool(tf.reduce_sum, tf.where(guarded.is_good, x, 0), state.mean)
    count = pool(tf.reduce_sum, as_number(guarded.is_good), state.mean)
    return total / tf.maximum(count, 1)
