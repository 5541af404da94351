"""Runs the guard and then the scaler over the time steps of a chunk."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Tensors
from keras_rnnbook.online.preprocessing.guard import Event, GuardOptions, GuardState, guard_step
from keras_rnnbook.online.preprocessing.scaler import ScalerState, scaler_step
from keras_rnnbook.ops import device, flatten, map_tensors, scan, swap_batch_time, unflatten

# Names a time step and a channel in a message.
DescribePlace = Callable[[int, int], str]

_MESSAGES = {
    Event.OUTLIER: "Left out an outlier, {value:g}, in {place}",
    Event.LEVEL_CHANGE: "Following a change of level in {place}",
    Event.DEAD_SENSOR: "Going on without a reading in {place}",
    Event.ERROR_CODE: (
        "Left out an error code, {value:g}, in {place}. If it is real, pass `error_codes=False`"
    ),
}


class PreprocessorState(NamedTuple):
    guard: GuardState
    scaler: ScalerState | None


class Preprocessed(NamedTuple):
    """The result for a chunk. Each tensor is `(batch, time, channels)`.

    The last four are None unless the readings are standardised.
    """

    values: tf.Tensor  # the reading if it is good, else the last good one, or NaN before any
    is_good: tf.Tensor
    is_real: tf.Tensor  # neither missing nor an error code, but perhaps an outlier
    events: tf.Tensor  # an `Event`, or zero
    standard: tf.Tensor | None = None  # `values` in standard units, with zero for NaN
    mean: tf.Tensor | None = None  # of the time steps before
    deviation: tf.Tensor | None = None
    has_statistics: tf.Tensor | None = None  # whether there were any


_GUARD_DTYPES = tf.float64, tf.bool, tf.bool, tf.int32
_SCALER_DTYPES = tf.float64, tf.float64, tf.float64, tf.bool


class Preprocessor(NamedTuple):
    """What is done to the readings of some channels. It holds no state."""

    channels: int
    guard: GuardOptions
    standardize: bool

    @property
    def is_needed(self) -> bool:
        """Whether it would change any reading."""
        guard = self.guard
        return self.standardize or guard.find_codes or guard.find_outliers or bool(guard.codes)

    def initial_state(self, batch_size: int) -> PreprocessorState:
        """Return the state before any reading, as arrays."""
        scaler = ScalerState.initial(self.channels) if self.standardize else None
        return PreprocessorState(GuardState.initial(batch_size, self.channels), scaler)

    def __call__(
        self,
        state: PreprocessorState,
        x: tf.Tensor,
        valid: tf.Tensor,
        length: tf.Tensor | None = None,
        expected: tf.Tensor | None = None,
    ) -> tuple[PreprocessorState, Preprocessed]:
        """Advance over a chunk, and return the next state with the result.

        Args:
            state: The state after the chunk before.
            x: `(batch, time, channels)` in float64, with NaN for a missing reading.
            valid: `(batch, time)`, False at the time steps to skip.
            length: Stop after this many time steps, and give zeros for the rest.
            expected: `(batch, time)`, True where an outlier is to be accepted at once.
        """
        expected = tf.zeros_like(valid) if expected is None else expected
        steps = [x, valid[..., None], expected[..., None]]
        if x.shape[1] == 1 and length is None:
            state, results = self._step(state, [tensor[:, 0] for tensor in steps])
            return state, Preprocessed(*(result[:, None] for result in results))

        dtypes = _GUARD_DTYPES + _SCALER_DTYPES if self.standardize else _GUARD_DTYPES
        time_major = map_tensors(swap_batch_time, steps)

        def run(tensors: Tensors, step: Tensors) -> tuple[Tensors, Tensors]:
            next_state, results = self._step(unflatten(state, tensors), step)
            return flatten(next_state), results

        loop = partial(scan, run, flatten(state), time_major, dtypes, length=length)
        # Launching each of a step's many small operations takes far longer than their arithmetic.
        tensors, results = _compat.as_one_kernel(loop) if device.is_compiling_for_cpu() else loop()
        results = [tf.ensure_shape(swap_batch_time(result), x.shape) for result in results]
        return unflatten(state, tensors), Preprocessed(*results)

    def _step(self, state: PreprocessorState, step: Tensors) -> tuple[PreprocessorState, Tensors]:
        x, valid, expected = step
        guard, guarded = guard_step(self.guard, state.guard, x, valid, expected)
        results = [guarded.values, guarded.is_good, guarded.is_real, guarded.events]
        if state.scaler is None:
            return PreprocessorState(guard, None), results

        scaler, standard = scaler_step(state.scaler, guarded)
        before = state.scaler.mean, tf.sqrt(state.scaler.variance), state.scaler.count > 0
        results += [standard, *(tf.tile(y, [x.shape[0] // y.shape[0], 1]) for y in before)]
        return PreprocessorState(guard, scaler), results


def describe_events(
    events: np.ndarray,
    readings: np.ndarray,
    source: str,
    describe_place: DescribePlace = "step {}, channel {}".format,
) -> list[str]:
    """Return one message for each kind of event, which names the first of that kind.

    Args:
        events: `(batch, time, channels)`, as in `Preprocessed`.
        readings: The raw readings, of the same shape.
        source: What they are, such as "input 'x'".
        describe_place: Names a time step and a channel.
    """
    if not events.any():
        return []
    messages = []
    for event, template in _MESSAGES.items():
        places = np.argwhere(events == event)
        if not len(places):
            continue
        element, step, channel = places[0]
        place = describe_place(step, channel)
        if len(events) > 1:
            place = f"row {element}, {place}"
        if len(places) > 1:
            place += f", and in {len(places) - 1} later place(s)"
        value = readings[element, step, channel]
        messages.append(template.format(value=value, place=f"{source}, at {place}"))
    return messages
