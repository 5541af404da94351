"""Tapped delay lines."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks
from keras_rnnbook._types import Delays, Tensors
from keras_rnnbook.ops import masks

# The same lags for every channel, or one list for each.
Lags = list[int] | list[list[int]]


def parse_lags(name: str, delays: Delays, first: int) -> Lags:
    """An integer K means lags `first`…K; a list gives them exactly, or per channel if nested."""
    delays = delays.tolist() if isinstance(delays, np.ndarray) else delays
    if isinstance(delays, Integral) or not isinstance(delays, Iterable) or isinstance(delays, str):
        return list(range(first, _checks.integer(name, delays, 0) + 1))
    items = list(delays)
    if any(isinstance(item, Iterable) and not isinstance(item, str) for item in items):
        return [_exact_lags(name, item, first) for item in items]
    return _exact_lags(name, items, first)


def _exact_lags(name: str, lags: object, first: int) -> list[int]:
    if isinstance(lags, Iterable):
        exact = [_checks.integer(name, lag, first) for lag in lags]
        if len(set(exact)) == len(exact):
            return exact
    raise ValueError(
        f"Expected `{name}` to be a list of distinct lags, or one such list for each channel. "
        f"Received: {lags!r}"
    )


def longest_lag(lags: Lags) -> int:
    return max(tf.nest.flatten(lags), default=0)


@dataclass(frozen=True)
class DelayLine:
    """A signal's recent values, stored flat as `(batch, depth * channels)`, newest first."""

    taps: Sequence[tuple[int, int]]  # the (lag, channel) pairs that are read, in order
    channels: int

    @classmethod
    def from_lags(cls, name: str, lags: Any, channels: int) -> "DelayLine":
        """Taps run lag by lag for shared lags, and channel by channel otherwise."""
        if all(isinstance(lag, int) for lag in lags):
            return cls(tuple((lag, c) for lag in lags for c in range(channels)), channels)
        if len(lags) != channels:
            raise ValueError(
                f"Expected `{name}` to hold one list of lags for each of the {channels} "
                f"channels. Received {len(lags)} lists: {lags}"
            )
        return cls(tuple((lag, c) for c in range(channels) for lag in lags[c]), channels)

    @property
    def depth(self) -> int:
        # Never empty: runtimes disagree about tensors of width zero.
        return max([1, *(lag for lag, _ in self.taps)])

    @property
    def size(self) -> int:
        return self.depth * self.channels

    def read(self, line: tf.Tensor, x: tf.Tensor | None = None) -> Tensors:
        """The taps of one step, in pieces to concatenate. Only lag 0 needs the new value `x`."""
        window, first = (line, 1) if x is None else (tf.concat([x, line], axis=1), 0)
        columns = [(lag - first) * self.channels + c for lag, c in self.taps]
        return [window[:, start:stop] for start, stop in _runs(columns)]

    def push(self, line: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        return tf.concat([x, line], axis=1)[:, : self.size]

    def read_sequence(
        self, line: tf.Tensor, x: tf.Tensor, lengths: tf.Tensor
    ) -> tuple[Tensors, tf.Tensor]:
        """The taps of every step of packed sequences, and the line after `lengths` steps."""
        signal, steps = self.prepend_history(line, x), tf.shape(x)[1]
        pieces = []
        # A gap after each lag's columns keeps a run within one lag.
        for start, stop in _runs([lag * (self.channels + 1) + c for lag, c in self.taps]):
            lag, c = divmod(start, self.channels + 1)
            pieces.append(tf.slice(signal, [0, self.depth - lag, c], [-1, steps, stop - start]))
        return pieces, self.state_after(signal, lengths)

    def prepend_history(self, line: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        """The sequences `x` with the line's contents before them."""
        past = tf.reverse(tf.reshape(line, [-1, self.depth, self.channels]), [1])
        return tf.concat([past, x], axis=1)

    def state_after(self, signal: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        """The line after `lengths` steps of an extended signal."""
        newest_first = lengths[:, None] + tf.range(self.depth - 1, -1, -1)
        return tf.reshape(masks.gather_steps(signal, newest_first), [-1, self.size])


def _runs(columns: Sequence[int]) -> list[tuple[int, int]]:
    """Joins consecutive column numbers into slices."""
    runs: list[tuple[int, int]] = []
    for column in columns:
        start = runs.pop()[0] if runs and runs[-1][1] == column else column
        runs.append((start, column + 1))
    return runs
