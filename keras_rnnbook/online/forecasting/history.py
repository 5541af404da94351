"""The latest steps of a feed, from which the forecaster's regressors are read."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from keras_rnnbook.online.component import Component, stored_array

_STEPS = 20_480  # over two years of hours, or two weeks of minutes


class History(Component):
    """Ring buffers, indexed by the step's number. The known inputs run `horizon` steps ahead."""

    keys: ClassVar = {
        "steps": "steps",
        "first": "first",
        "known_first": "known_first",
        "known_since": "known_since",
    }

    def __init__(self, horizon: int, channels: int, known: int, longest_season: int) -> None:
        self.horizon, self.capacity = horizon, self.capacity_for(horizon, longest_season)
        self.steps = np.array(0)
        self.known_since = np.array(0)  # A forecaster from version 0.2 has no known inputs before.
        # Values are kept less the first reading, so that a large offset costs no digits.
        self.first, self.known_first = np.full(channels, np.nan), np.full(known, np.nan)
        self.values, self.known = (
            np.zeros((self.capacity, channels)),
            np.zeros((self.capacity, known)),
        )
        self.measured = np.zeros((self.capacity, channels), bool)

    @staticmethod
    def capacity_for(horizon: int, longest_season: int) -> int:
        return max(_STEPS, 3 * longest_season) + 2 * horizon

    @property
    def now(self) -> int:
        return int(self.steps) - 1

    @property
    def oldest(self) -> int:
        return max(int(self.steps) + self.horizon - self.capacity, 0)

    def append(self, row: np.ndarray, measured: np.ndarray, known: np.ndarray) -> None:
        """`known` is for this step and the `horizon` after it. NaN comes before a first reading."""
        self.first = np.where(np.isnan(self.first), row, self.first)
        self.values[self.steps % self.capacity] = _or_zero(row - self.first)
        self.measured[self.steps % self.capacity] = measured
        if known.size:
            self.known_first = np.where(np.isnan(self.known_first), known[-1], self.known_first)
            places = (self.steps + np.arange(len(known))) % self.capacity
            self.known[places] = _or_zero(known - self.known_first)
        self.steps = np.array(self.steps + 1)

    def amend(self, step: int, channel: int, reading: float) -> None:
        if step >= self.oldest:
            self.values[step % self.capacity, channel] = reading - self.first[channel]
            self.measured[step % self.capacity, channel] = True

    def at(self, ring: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Before its oldest step, the feed is taken to have stood still."""
        return ring.take(np.maximum(steps, self.oldest), axis=0, mode="wrap")

    @staticmethod
    def same_phase(origins: np.ndarray | int, season: int, leads: np.ndarray) -> np.ndarray:
        """For so many steps after the origins, the latest step at that phase that had come."""
        return origins + leads - season * -(-leads // season)

    def readings(self, count: int, channels: int | slice = slice(None)) -> np.ndarray:
        """Up to so many of the latest steps, with NaN where nothing was measured."""
        places = np.arange(max(self.now + 1 - count, self.oldest), self.now + 1) % self.capacity
        return np.where(self.measured[places, channels], self.values[places, channels], np.nan)

    def arrays(self) -> dict[str, np.ndarray]:
        used = int(self.steps) + self.horizon
        return super().arrays() | {key: ring[:used].copy() for key, ring in self._rings().items()}

    def restore(self, arrays: Mapping[str, np.ndarray], prefix: str = "") -> None:
        super().restore(arrays, prefix)
        for key, ring in self._rings().items():
            part = stored_array(arrays, prefix + key)
            ring[: len(part)], ring[len(part) :] = part, 0

    def _rings(self) -> dict[str, np.ndarray]:
        return {"values": self.values, "measured": self.measured, "known": self.known}


def _or_zero(x: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(x), 0, x)
