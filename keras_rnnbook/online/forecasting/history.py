"""The latest time steps of a feed, from which the forecaster's regressors are read."""

from collections.abc import Mapping
from typing import ClassVar, Self

import numpy as np

from keras_rnnbook.online.component import Component, stored_array

_MIN_CAPACITY = 20_480  # time steps: over two years of hours, or two weeks of minutes
_MIN_SEASONS_HELD = 3
_MIN_SPARE_STEPS = 256


class History(Component):
    """The readings and the known inputs of the latest time steps, indexed by their numbers.

    The buffers are too large to copy in each call, so a copy shares them with its original. It
    appends to the spare room behind the time steps that are held, which the original does not read.
    It moves to buffers of its own when that room is used up, or before it changes a past step.

    Values are held less their channel's first one, so that a large offset costs no digits.

    Attributes:
        steps: How many time steps have been appended.
        offset: The first value of each channel, or NaN until there is one.
        known_offset: The same for each known input.
        known_since: The first time step with known inputs. Release 0.2 did not store any.
    """

    _values: np.ndarray
    _measured: np.ndarray
    _known: np.ndarray
    _first_step: int  # the time step at index zero of those three buffers
    _shares_buffers: bool

    keys: ClassVar = {
        "steps": "steps",
        "first": "offset",
        "known_first": "known_offset",
        "known_since": "known_since",
    }

    def __init__(self, horizon: int, channels: int, known_inputs: int, longest_season: int) -> None:
        self.horizon = horizon
        self.channels = channels
        self.known_inputs = known_inputs
        self.capacity = self.capacity_for(horizon, longest_season)
        self.steps = np.array(0)
        self.offset = np.full(channels, np.nan)
        self.known_offset = np.full(known_inputs, np.nan)
        self.known_since = np.array(0)
        self._allocate(
            values=np.zeros((0, channels)),
            measured=np.zeros((0, channels), bool),
            known=np.zeros((0, known_inputs)),
        )

    @staticmethod
    def capacity_for(horizon: int, longest_season: int) -> int:
        """Return how many time steps a history holds, with the coming ones of the known inputs."""
        return max(_MIN_CAPACITY, _MIN_SEASONS_HELD * longest_season) + 2 * horizon

    @property
    def latest(self) -> int:
        """The number of the latest time step."""
        return int(self.steps) - 1

    @property
    def oldest(self) -> int:
        """The number of the oldest time step that is still held."""
        return max(int(self.steps) + self.horizon - self.capacity, 0)

    def copy(self) -> Self:
        clone = super().copy()
        clone._shares_buffers = True  # noqa: SLF001
        return clone

    def append(self, values: np.ndarray, is_measured: np.ndarray, known: np.ndarray) -> None:
        """Add a time step. A value is NaN only until its channel has had a first one.

        Args:
            values: `(channels,)`, with the gaps filled.
            is_measured: `(channels,)`, False where a gap was filled.
            known: `(1 + horizon, inputs)`, for this time step and the coming ones. The latter go
                to the spare room, where each append writes them anew.
        """
        if int(self.steps) - self._first_step + self.horizon >= len(self._values):
            self._allocate(**self._held())
        index = int(self.steps) - self._first_step
        self.offset = np.where(np.isnan(self.offset), values, self.offset)
        self._values[index] = _nan_to_zero(values - self.offset)
        self._measured[index] = is_measured
        if known.size:
            self.known_offset = np.where(np.isnan(self.known_offset), known[-1], self.known_offset)
            self._known[index : index + len(known)] = _nan_to_zero(known - self.known_offset)
        self.steps = np.array(self.steps + 1)

    def amend(self, step: int, channel: int, reading: float) -> None:
        """Put a reading in the place of a gap, if its time step is still held."""
        if step < self.oldest:
            return
        if self._shares_buffers:
            self._values = self._values.copy()
            self._measured = self._measured.copy()
            self._shares_buffers = False
        self._values[step - self._first_step, channel] = reading - self.offset[channel]
        self._measured[step - self._first_step, channel] = True

    def values_at(self, steps: np.ndarray) -> np.ndarray:
        """Return the values at these time steps, less the offset: `(*steps.shape, channels)`."""
        return self._take(self._values, steps)

    def is_measured_at(self, steps: np.ndarray) -> np.ndarray:
        """Return whether each of the values at these time steps is a reading."""
        return self._take(self._measured, steps)

    def known_at(self, steps: np.ndarray) -> np.ndarray:
        """Return the known inputs at these time steps, which may be up to `horizon` ahead."""
        return self._take(self._known, steps)

    def latest_readings(self, count: int, channels: int | slice = slice(None)) -> np.ndarray:
        """Return up to `count` time steps, less the offset, with NaN where nothing was measured."""
        span = self._span_from(max(int(self.steps) - count, self.oldest))
        return np.where(self._measured[span, channels], self._values[span, channels], np.nan)

    def arrays(self) -> dict[str, np.ndarray]:
        # A file holds each buffer as a ring, in which step `t` is at the index `t % capacity`.
        arrays = super().arrays()
        length = min(int(self.steps) + self.horizon, self.capacity)
        for key, held in self._held().items():
            arrays[key] = np.zeros((length, held.shape[1]), held.dtype)
            arrays[key][self._ring_indices()] = held
        return arrays

    def restore(self, arrays: Mapping[str, np.ndarray], prefix: str = "") -> None:
        super().restore(arrays, prefix)
        held = {}
        for key, buffer in self._buffers().items():
            stored = stored_array(arrays, prefix + key)
            ring = np.zeros((self.capacity, buffer.shape[1]), buffer.dtype)
            ring[: len(stored)] = stored
            held[key] = ring[self._ring_indices()]
        self._allocate(**held)

    def _take(self, buffer: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Read a buffer. Before its oldest time step, the feed is taken to have stood still."""
        return buffer.take(np.maximum(steps, self.oldest) - self._first_step, axis=0)

    def _allocate(self, values: np.ndarray, measured: np.ndarray, known: np.ndarray) -> None:
        """Move the time steps from `oldest` on to new buffers, with spare room behind them."""
        spare = self.horizon + max(len(values) // 8, _MIN_SPARE_STEPS)
        padding = [(0, spare), (0, 0)]
        self._values = np.pad(values, padding)
        self._measured = np.pad(measured, padding)
        self._known = np.pad(known, padding)
        self._first_step = self.oldest
        self._shares_buffers = False

    def _buffers(self) -> dict[str, np.ndarray]:
        return {"values": self._values, "measured": self._measured, "known": self._known}

    def _held(self) -> dict[str, np.ndarray]:
        span = self._span_from(self.oldest)
        return {key: buffer[span] for key, buffer in self._buffers().items()}

    def _span_from(self, step: int) -> slice:
        return slice(step - self._first_step, int(self.steps) - self._first_step)

    def _ring_indices(self) -> np.ndarray:
        return np.arange(self.oldest, int(self.steps)) % self.capacity


def whole_seasons(steps: np.ndarray, season: int) -> np.ndarray:
    """Round numbers of time steps up to multiples of the season."""
    return season * -(-steps // season)


def same_phase_steps(origins: np.ndarray | int, leads: np.ndarray, season: int) -> np.ndarray:
    """Return the latest time steps up to the origins that are in phase with `origins + leads`."""
    return origins + leads - whole_seasons(leads, season)


def _nan_to_zero(x: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(x), 0, x)
