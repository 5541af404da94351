"""Applies the rules for error codes and outliers to one time step of a stream.

An outlier is left out until others agree with it: at once after a change of level, or later when a
pulse recurs.

No rule can tell a real jump from a fault at its first reading. So the further out a reading lies,
the more others must agree with it.
"""

from enum import IntEnum
from typing import Literal, NamedTuple

import numpy as np
import tensorflow as tf

from keras_rnnbook.data import outliers
from keras_rnnbook.data.outliers import Codes, Range
from keras_rnnbook.online.preprocessing.pooling import as_number, pool

_MAX_READING = 1e100  # so that squares stay finite
_RANGE_PERIOD = 8192  # time steps. The range is that of the last one or two such periods.
_MAX_AGREEING_RATIO = 5  # the ratio of sizes up to which two outliers agree


class Event(IntEnum):
    """What begins at a time step, and is worth a warning. Zero stands for none."""

    OUTLIER = 1
    LEVEL_CHANGE = 2
    DEAD_SENSOR = 3
    ERROR_CODE = 4


class GuardOptions(NamedTuple):
    """What the guard leaves out.

    Attributes:
        find_codes: Whether to recognise the codes that loggers write for no reading.
        find_outliers: Whether to leave out outliers, and to report dead sensors.
        codes: The codes that the user has named, or False to recognise none at all.
        role: A model's "input", a learner's "target", or what a forecaster has "measured".
    """

    find_codes: bool = False
    find_outliers: bool = False
    codes: Codes = False
    role: Literal["input", "target", "measured"] = "input"


class GuardState(NamedTuple):
    """What the guard remembers. The names of the fields are keys in stored files."""

    # The batch elements share these, each `(1, channels)`.
    low: tf.Tensor
    high: tf.Tensor
    resolution: tf.Tensor  # the smallest change so far
    change_count: tf.Tensor
    reading_count: tf.Tensor
    recent_low: tf.Tensor  # of the current period alone
    recent_high: tf.Tensor
    period_age: tf.Tensor  # `(1, 1)`: the time steps in the current period
    # These are `(batch, channels)`.
    last_good: tf.Tensor  # NaN before any
    last_outlier: tf.Tensor
    evidence: tf.Tensor  # that the outliers are real. At 1 they are accepted.
    after_outlier: tf.Tensor  # whether the reading before was one
    after_code: tf.Tensor
    is_silent: tf.Tensor  # whether the reading before was missing while others came

    @classmethod
    def initial(cls, batch_size: int, channels: int) -> "GuardState":
        """Return the state before any reading."""
        shared = (1, channels)
        separate = (batch_size, channels)
        return cls(
            low=np.full(shared, np.inf),
            high=np.full(shared, -np.inf),
            resolution=np.full(shared, np.inf),
            change_count=np.zeros(shared),
            reading_count=np.zeros(shared),
            recent_low=np.full(shared, np.inf),
            recent_high=np.full(shared, -np.inf),
            period_age=np.zeros((1, 1)),
            last_good=np.full(separate, np.nan),
            last_outlier=np.full(separate, np.nan),
            evidence=np.zeros(separate),
            after_outlier=np.zeros(separate, bool),
            after_code=np.zeros(separate, bool),
            is_silent=np.zeros(separate, bool),
        )

    @property
    def range(self) -> Range:
        """What the good readings have been like."""
        return Range(self.low, self.high, self.resolution, self.change_count, self.reading_count)


class Guarded(NamedTuple):
    """The guard's result for one time step. Each tensor is `(batch, channels)`."""

    values: tf.Tensor  # the reading if it is good, else the last good one, or NaN before any
    is_good: tf.Tensor
    is_real: tf.Tensor  # neither missing nor an error code, but perhaps an outlier
    level_change: tf.Tensor  # the size of a jump to a new level outside the range, or zero
    events: tf.Tensor


def guard_step(
    options: GuardOptions, state: GuardState, x: tf.Tensor, valid: tf.Tensor, expected: tf.Tensor
) -> tuple[GuardState, Guarded]:
    """Judge the readings of one time step, and return the next state with the result.

    Args:
        options: What to leave out.
        state: The state after the time step before.
        x: `(batch, channels)`, with NaN for a missing reading.
        valid: `(batch, 1)`, False for a batch element whose time step is skipped.
        expected: `(batch, 1)`, True where an outlier is to be accepted at once.
    """
    is_given = valid & (abs(x) < _MAX_READING)
    x = tf.where(is_given, x, np.nan)
    is_named = _is_named_code(options, state, x)
    is_code = _is_recognised_code(options, state, x) & is_given & ~is_named
    is_real = is_given & ~is_code & ~is_named

    distance = outliers.distance(x, state.range)
    is_suspect = is_real & (distance > 1) & ~expected & options.find_outliers
    level = tf.where(tf.math.is_nan(state.last_good), (state.low + state.high) / 2, state.last_good)
    evidence = _evidence(state, x, level, distance)
    is_accepted = is_suspect & (evidence >= 1)
    is_outlier = is_suspect & ~is_accepted
    is_new_level = is_accepted & state.after_outlier
    is_good = is_real & ~is_outlier

    # A time step with no reading at all does not show a dead sensor.
    others_came = tf.reduce_any(is_given, axis=1, keepdims=True) & options.find_outliers
    begins = {
        Event.OUTLIER: is_outlier & ~state.after_outlier,
        Event.LEVEL_CHANGE: is_new_level,
        Event.DEAD_SENSOR: others_came & ~is_given & ~state.is_silent,
        Event.ERROR_CODE: is_code & ~state.after_code,
    }
    events = sum(int(event) * tf.cast(flags, tf.int32) for event, flags in begins.items())

    state = state._replace(
        last_outlier=tf.where(is_suspect, x, state.last_outlier),
        evidence=tf.where(is_suspect, evidence * as_number(is_outlier), state.evidence),
        after_outlier=is_outlier | (state.after_outlier & ~is_real),
        after_code=is_code | (state.after_code & ~is_given),
        is_silent=(others_came & ~is_given) | (state.is_silent & ~others_came),
    )
    state = _count_readings(state, x, is_good)
    state = _extend_range(state, x, is_good, valid)
    level_change = tf.where(is_new_level, x - level, 0)
    return state, Guarded(state.last_good, is_good, is_real, level_change, events)


def _is_named_code(options: GuardOptions, state: GuardState, x: tf.Tensor) -> tf.Tensor:
    is_named = outliers.is_named(x, options.codes)
    if options.role != "input" or not options.codes:
        return is_named
    # The zeros of a flag are real, even if 0 is named.
    keeps_off_zero = (state.high > state.low) & (state.low * state.high > 0)
    return is_named & ((x != 0) | keeps_off_zero)


def _is_recognised_code(options: GuardOptions, state: GuardState, x: tf.Tensor) -> tf.Tensor:
    none = tf.zeros(x.shape, tf.bool)
    if not options.find_codes or options.codes is False:
        return none
    # A code lies outside the range, as few readings do, and the list of codes is long.
    any_outside = tf.reduce_any((x < state.low) | (x > state.high))
    is_measured = options.role == "measured"
    return tf.cond(any_outside, lambda: outliers.is_code(x, state.range, is_measured), lambda: none)


def _evidence(state: GuardState, x: tf.Tensor, level: tf.Tensor, distance: tf.Tensor) -> tf.Tensor:
    """Return the evidence that `x` is real, were it an outlier. Outliers that agree add up."""
    ratio = (x - level) / (state.last_outlier - level)
    agrees = (ratio > 1 / _MAX_AGREEING_RATIO) & (ratio < _MAX_AGREEING_RATIO)
    # A fault gives two wrong readings in a row more often than the same one twice apart.
    recurs = agrees & ~state.after_outlier
    near = outliers.NEAR_DISTANCE
    is_near = (distance < near) | (recurs & (distance < near**2))
    near_weight = tf.where(agrees, tf.constant(2 / 3, tf.float64), 1 / 2)
    weight = tf.where(is_near, near_weight, 1 / outliers.RECURRING_COUNT)
    return weight + tf.where(agrees, state.evidence, 0)


def _count_readings(state: GuardState, x: tf.Tensor, is_good: tf.Tensor) -> GuardState:
    """Note the good readings, and how often and how finely they change."""
    values = tf.where(is_good, x, state.last_good)
    change = abs(values - state.last_good)
    has_changed = change > 0
    smallest_change = pool(tf.reduce_min, tf.where(has_changed, change, np.inf), state.low)
    return state._replace(
        last_good=values,
        reading_count=state.reading_count + as_number(pool(tf.reduce_any, is_good, state.low)),
        change_count=state.change_count + as_number(pool(tf.reduce_any, has_changed, state.low)),
        resolution=tf.minimum(state.resolution, smallest_change),
    )


def _extend_range(
    state: GuardState, x: tf.Tensor, is_good: tf.Tensor, valid: tf.Tensor
) -> GuardState:
    """Take the good readings into the range. At the end of a period, forget those before it."""
    lowest = pool(tf.reduce_min, tf.where(is_good, x, np.inf), state.low)
    highest = pool(tf.reduce_max, tf.where(is_good, x, -np.inf), state.low)
    low = tf.minimum(state.recent_low, lowest)
    high = tf.maximum(state.recent_high, highest)
    age = state.period_age + as_number(pool(tf.reduce_any, valid, state.low))
    period_ends = age >= _RANGE_PERIOD
    forgets = period_ends & (high > low)
    return state._replace(
        low=tf.where(forgets, low, tf.minimum(state.low, low)),
        high=tf.where(forgets, high, tf.maximum(state.high, high)),
        recent_low=tf.where(~period_ends, low, np.inf),
        recent_high=tf.where(~period_ends, high, -np.inf),
        period_age=tf.where(~period_ends, age, 0),
        evidence=tf.where(~period_ends | state.after_outlier, state.evidence, 0),
    )
