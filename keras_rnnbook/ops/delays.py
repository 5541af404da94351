"""Tapped delay lines, which give a cell the recent values of a signal."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks
from keras_rnnbook._types import Delays, Tensors
from keras_rnnbook.ops import masks

# Either one list of lags that all channels share, or one list for each channel.
Lags = list[int] | list[list[int]]


def parse_lags(name: str, delays: Delays, first: int) -> Lags:
    """Check the user's argument `name`, and return the lags that it stands for.

    An integer K means the lags `first`…K. A list gives them exactly, and a list of lists gives
    them for each channel.
    """
    if isinstance(delays, np.ndarray):
        delays = delays.tolist()
    if isinstance(delays, Integral | str) or not isinstance(delays, Iterable):
        last = _checks.integer(name, delays, 0)
        return list(range(first, last + 1))
    items = list(delays)
    is_nested = any(isinstance(item, Iterable) and not isinstance(item, str) for item in items)
    if is_nested:
        return [_parse_lag_list(name, item, first) for item in items]
    return _parse_lag_list(name, items, first)


def _parse_lag_list(name: str, lags: object, first: int) -> list[int]:
    """Return `lags` as a list, after checking that they are distinct and at least `first`."""
    if isinstance(lags, Iterable):
        parsed = [_checks.integer(name, lag, first) for lag in lags]
        if len(set(parsed)) == len(parsed):
            return parsed
    raise ValueError(
        f"Expected `{name}` to be a list of distinct lags, or one such list for each channel. "
        f"Received: {lags!r}"
    )


def longest_lag(lags: Lags) -> int:
    """Return the longest lag of any channel, or 0 if there are no lags."""
    return max(tf.nest.flatten(lags), default=0)


@dataclass(frozen=True)
class DelayLine:
    """The layout of a delay line, and the operations on its state.

    The state is not stored here. It is a tensor `(batch, depth * channels)` that holds the
    signal's recent values, newest first.

    Attributes:
        taps: The `(lag, channel)` pairs that are read, in order.
        channels: The number of channels of the signal.
    """

    taps: Sequence[tuple[int, int]]
    channels: int

    @classmethod
    def from_lags(cls, name: str, lags: Any, channels: int) -> Self:
        """Make the delay line for the result of `parse_lags` on the argument `name`.

        The taps are ordered by lag if the channels share their lags, and by channel otherwise.
        """
        if all(isinstance(lag, int) for lag in lags):
            taps = [(lag, channel) for lag in lags for channel in range(channels)]
        elif len(lags) == channels:
            taps = [(lag, channel) for channel in range(channels) for lag in lags[channel]]
        else:
            raise ValueError(
                f"Expected `{name}` to hold one list of lags for each of the {channels} "
                f"channels. Received {len(lags)} lists: {lags}"
            )
        return cls(tuple(taps), channels)

    @property
    def depth(self) -> int:
        """The number of past time steps in the state."""
        # It is at least one, because runtimes disagree about tensors of width zero.
        return max([1, *(lag for lag, _ in self.taps)])

    @property
    def size(self) -> int:
        """The width of the state."""
        return self.depth * self.channels

    def read(self, state: tf.Tensor, x: tf.Tensor | None = None) -> Tensors:
        """Return the taps of one time step, as slices to concatenate along axis 1.

        The signal's present value `x`, `(batch, channels)`, is needed only for lag 0.
        """
        window = state if x is None else tf.concat([x, state], axis=1)
        first_lag = 1 if x is None else 0
        columns = [(lag - first_lag) * self.channels + channel for lag, channel in self.taps]
        return [window[:, start:stop] for start, stop in _group_into_ranges(columns)]

    def push(self, state: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        """Return the state after one more value `x`, `(batch, channels)`, has entered the line."""
        return tf.concat([x, state], axis=1)[:, : self.size]

    def read_sequence(
        self, state: tf.Tensor, x: tf.Tensor, lengths: tf.Tensor
    ) -> tuple[Tensors, tf.Tensor]:
        """Return the taps of every time step, and the state after `lengths` time steps.

        `x` is `(batch, time, channels)`, with the valid steps first. The taps are slices to
        concatenate along axis 2.
        """
        signal = self.prepend_history(state, x)
        steps = keras.ops.shape(x)[1]
        # An unused column after each lag's channels keeps a range from spanning two lags.
        stride = self.channels + 1
        columns = [lag * stride + channel for lag, channel in self.taps]
        taps = []
        for start, stop in _group_into_ranges(columns):
            lag, channel = divmod(start, stride)
            first = self.depth - lag
            # Under XLA, RTRL could not vectorise the gradient of `tf.slice`.
            tap = signal[:, first : first + steps, channel : channel + stop - start]
            tap.set_shape([*x.shape[:2], stop - start])
            taps.append(tap)
        return taps, self.state_after(signal, lengths)

    def prepend_history(self, state: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        """Return the sequences `x` with the `depth` time steps of the state before them."""
        oldest_first = tf.reverse(tf.reshape(state, [-1, self.depth, self.channels]), [1])
        return tf.concat([oldest_first, x], axis=1)

    def state_after(self, signal: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        """Return the state after `lengths` new time steps of a result of `prepend_history`."""
        newest_first = lengths[:, None] + tf.range(self.depth - 1, -1, -1)
        return tf.reshape(masks.gather_steps(signal, newest_first), [-1, self.size])


def _group_into_ranges(columns: Sequence[int]) -> list[tuple[int, int]]:
    """Join consecutive column numbers into `(start, stop)` ranges."""
    ranges: list[tuple[int, int]] = []
    for column in columns:
        start = column
        if ranges and ranges[-1][1] == column:
            start, _ = ranges.pop()
        ranges.append((start, column + 1))
    return ranges
