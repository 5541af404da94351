"""Running statistics of a feed's channels, which standardise its readings and find wild ones."""

from copy import copy
from typing import NamedTuple

import numpy as np

from keras_rnnbook.online.memory import Memory

_MEMORY = 4096  # steps, of the mean and the variance
_LARGEST = 1e100  # so that squares stay finite
_DEVIATIONS = 100  # from the mean, past which even a value within the range is wild
_RATIO = 300  # the same, in times the smaller value, for a channel that has never moved
_PATIENCE = 3  # wild readings that agree, which make a change of level
_EVENTS = (
    "Left out a wild reading in {}",
    "Following a change of level in {}",
    "Going on without a reading in {}",
)


class Read(NamedTuple):
    """Each is `(batch, time, channels)`."""

    values: np.ndarray  # where one is missing or wild, the last good one
    good: np.ndarray
    standard: np.ndarray  # the values, by the mean and the deviation
    mean: np.ndarray  # of the steps before
    deviation: np.ndarray
    jump: np.ndarray  # at a change of level, its size
    events: np.ndarray  # one of `_EVENTS` from 1, at the step where it begins

    def report(self, what: str) -> list[str]:
        messages = []
        for kind, text in enumerate(_EVENTS, 1):
            if len(found := np.argwhere(self.events == kind)):
                row, step, channel = found[0]
                place = f"row {row}, " * (len(self.events) > 1) + f"step {step}, channel {channel}"
                more = f", and in {len(found) - 1} later place(s)" * (len(found) > 1)
                messages.append(text.format(f"{what}, at {place}{more}"))
        return messages


class Readings(Memory):
    """All rows share the statistics, as they share the weights. No array is changed in place."""

    def __init__(self, channels: int, guard: bool) -> None:
        self.guard = guard
        self.count, self.mean, self.variance = np.zeros((3, 1, channels))
        self.low, self.high = np.full((1, channels), np.inf), np.full((1, channels), -np.inf)
        # For each row: its last good reading, its last of any kind, and the case for a new level.
        self.last, self.previous, self.evidence = np.zeros((3, 0, channels))
        self.silent = np.zeros((0, channels), bool)
        self.blanks = {"last": np.nan, "previous": np.nan, "evidence": 0, "silent": False}

    def __call__(self, x: np.ndarray, valid: np.ndarray) -> Read:
        """Advances over the `valid` steps of `(batch, time, channels)`."""
        x = np.where(valid[..., None] & (abs(x) < _LARGEST), x, np.nan)
        read = Read(*(np.empty(x.shape, t) for t in (float, bool, *[float] * 4, np.int8)))
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            for t in range(x.shape[1]):
                for array, value in zip(read, self._step(x[:, t], valid[:, t, None]), strict=True):
                    array[:, t] = value
        return read

    def trying(self, x: np.ndarray, valid: np.ndarray, rows: np.ndarray) -> Read:
        """Changes nothing, and reads each row of `x` as if it alone went on from one of `rows`."""
        reads = []
        for i in range(len(x)):
            (own := copy(self)).take(rows[i : i + 1])
            reads.append(own(x[i : i + 1], valid[i : i + 1]))
        return Read(*map(np.concatenate, zip(*reads, strict=True)))

    def _step(self, x: np.ndarray, valid: np.ndarray) -> tuple[np.ndarray, ...]:
        good, jump, events = ~np.isnan(x), np.zeros(x.shape), np.zeros((), int)
        held = np.where(np.isnan(self.last), self.mean, self.last)
        if self.guard:
            good, changed, events = self._judge(x, good, valid, held)
            jump = np.where(changed, x - held, 0)
        rows = good.sum(0, keepdims=True)
        # A new level moves the mean along, so the network sees what it has learned from.
        mean = self.mean + jump.sum(0) / np.maximum(rows, 1)
        # Early readings fade faster than in a plain mean: the guard cannot judge them.
        rate = np.maximum(3 / (self.count + 3), 1 / _MEMORY)
        self.last = np.where(good, x, self.last)
        values, deviation = np.where(good, x, held), np.sqrt(self.variance)
        # No reading stands out further than it would once it is counted.
        scale = np.maximum(deviation, np.sqrt(rate) * abs(values - mean))
        standard = np.where(scale * self.count > 0, (values - mean) / scale, 0)
        before = self.mean

        error, rate = np.where(good, x - mean, 0), rate * (rows > 0)
        shift = error.sum(0) / np.maximum(rows, 1)
        spread = (good * (error - shift) ** 2).sum(0) / np.maximum(rows, 1)
        self.variance = (1 - rate) * (self.variance + rate * shift**2) + rate * spread
        self.mean, self.count = mean + rate * shift, self.count + (rows > 0)
        self.low = np.minimum(self.low, np.where(good, x, np.inf).min(0))
        self.high = np.maximum(self.high, np.where(good, x, -np.inf).max(0))
        return values, good, standard, before, deviation, jump, events

    def _judge(
        self, x: np.ndarray, given: np.ndarray, valid: np.ndarray, held: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """Which readings are good, which of those start a new level, and the events."""
        distance = self._distance(x)
        suspect = distance > 1
        # A value that only repeats may be an error code, and the more likely the further out.
        weight = np.where(x == self.previous, 1 / distance, 1)
        agrees = abs(x - self.previous) < abs(x - held) / 2
        evidence = np.where(suspect, weight + agrees * self.evidence, 0)
        changed = evidence >= _PATIENCE
        # A step with no reading at all is no dead sensor.
        heard = valid & given.any(1, keepdims=True)
        events = (
            (suspect & (self.evidence == 0)) + 2 * changed + 3 * (heard & ~given & ~self.silent)
        )
        self.evidence = np.where(given, evidence * ~changed, self.evidence)
        self.previous = np.where(given, x, self.previous)
        self.silent = np.where(heard, ~given, self.silent)
        return given & (changed | ~suspect), changed, events

    def _distance(self, x: np.ndarray) -> np.ndarray:
        """Above 1 where `x` is further outside the range so far than that is wide."""
        away, size = abs(x - self.mean), np.minimum(abs(x), abs(self.mean))
        outside = np.maximum(self.low - x, x - self.high) / (self.high - self.low)
        far = np.maximum(outside, away / (_DEVIATIONS * np.sqrt(self.variance)))
        margin = 1 + (100 / self.count) ** 2  # A few readings say little about the range.
        return np.where(
            self.variance > 0, far / margin, np.where(size > 0, away / size, 0) / _RATIO
        )
