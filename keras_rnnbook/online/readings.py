"""Running statistics of a feed's channels, which standardise its readings and find wild ones.

Export runs this code on tensors, so it does not branch on values.
"""

from collections.abc import Callable
from copy import copy
from typing import NamedTuple

import numpy as np

from keras_rnnbook.online.memory import Memory

_MEMORY = 4096  # steps, of the mean and the variance
_LARGEST = 1e100  # so that squares stay finite
_DEVIATIONS = 100  # from the mean, past which even a value within the range is wild
_RATIO = 300  # the same, in times the smaller value, for a channel that has never moved
_RESIDUE = 1e-9  # what rounding may leave of a zero, which gives no size to go by
_CODE_WAIT = 1024  # readings, after which even an error code is a level
_NEAR = 10  # a distance up to which two wild readings that agree make a change of level
# What loggers write for no reading: nines, the ends of integer types, and some round numbers.
_NINES = [10.0**k - last for k in range(2, 10) for last in (1, 0.1, 0.01)]
_ENDS = [2.0**k - 1 for k in range(7, 65)] + [10.0**k for k in range(6, 30)]
_CODES = np.array([*_NINES, *_ENDS, *np.negative([*_NINES, *_ENDS, 1e3, 1e4, 1e5, 2**15])], "f4")
_EVENTS = (
    "Left out a wild reading in {}",
    "Following a change of level in {}",
    "Going on without a reading in {}",
)


Place = Callable[[int, int], str]  # names a step and a channel


class Read(NamedTuple):
    """Each is `(batch, time, channels)`."""

    values: np.ndarray  # where one is missing or wild, the last good one
    good: np.ndarray
    standard: np.ndarray  # the values, by the mean and the deviation
    mean: np.ndarray  # of the steps before
    deviation: np.ndarray
    begun: np.ndarray  # whether there were any
    events: np.ndarray  # one of `_EVENTS` from 1, at the step where it begins

    def report(self, what: str, place: Place = "step {}, channel {}".format) -> list[str]:
        """A trace has no values to tell of."""
        messages = []
        for kind, text in enumerate(_EVENTS, 1) if type(self.events) is np.ndarray else ():
            if len(found := np.argwhere(self.events == kind)):
                row, step, channel = found[0]
                where = f"row {row}, " * (len(self.events) > 1) + place(step, channel)
                more = f", and in {len(found) - 1} later place(s)" * (len(found) > 1)
                messages.append(text.format(f"{what}, at {where}{more}"))
        return messages


class Readings(Memory):
    """All rows share the statistics, as they share the weights. No array is changed in place."""

    def __init__(self, channels: int, guard: bool) -> None:
        self.guard = guard
        self.count, self.mean, self.variance, self.jump = np.zeros((4, 1, channels))
        self.low, self.high = np.full((1, channels), np.inf), np.full((1, channels), -np.inf)
        # For each row: its last good reading, its last of any kind, and the case for a new level.
        self.last, self.previous, self.evidence = np.zeros((3, 0, channels))
        self.silent = np.zeros((0, channels), bool)
        self.blanks = {"last": np.nan, "previous": np.nan, "evidence": 0, "silent": False}

    def __call__(self, x: np.ndarray, valid: np.ndarray) -> Read:
        """Advances over the `valid` steps of `(batch, time, channels)`."""
        x = np.where(valid[..., None] & (abs(x) < _LARGEST), x, np.nan)
        dtypes = float, bool, float, float, float, bool, np.int8
        read = Read(*(np.empty(x.shape, dtype, like=x) for dtype in dtypes))
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            codes = np.isin(x.astype(np.float32), _CODES) | (abs(x) >= 1e30)
            for t in range(x.shape[1]):
                step = self._step(x[:, t], valid[:, t, None], codes[:, t])
                for array, value in zip(read, step, strict=True):
                    array[:, t] = value
        return read

    def trying(self, x: np.ndarray, valid: np.ndarray, rows: np.ndarray) -> Read:
        """Changes nothing, and reads each row of `x` as if it alone went on from one of `rows`."""
        reads = []
        for i in range(len(x)):
            (own := copy(self)).take(rows[i : i + 1])
            reads.append(own(x[i : i + 1], valid[i : i + 1]))
        return Read(*map(np.concatenate, zip(*reads, strict=True)))

    def _step(self, x: np.ndarray, valid: np.ndarray, code: np.ndarray) -> tuple[np.ndarray, ...]:
        good, mean, events = ~np.isnan(x), self.mean, np.zeros((), int)
        held = np.where(np.isnan(self.last), self.mean, self.last)
        if self.guard:
            good, changed, events = self._judge(x, good, valid, code, held)
            mean = self._recentred(x, good, changed, held)
        rate = running_rate(self.count, _MEMORY)
        self.last = np.where(good, x, self.last)
        values, deviation = np.where(good, x, held), np.sqrt(self.variance)
        # No reading stands out further than it would once it is counted.
        scale = np.maximum(deviation, np.sqrt(rate) * abs(values - mean))
        standard = np.where(scale * self.count > 0, (values - mean) / scale, 0)
        before = self.mean, deviation, self.count > 0

        heard, shift = good.any(0), _pooled(x - mean, good)
        rate, spread = rate * heard, _pooled((x - mean - shift) ** 2, good)
        self.variance = (1 - rate) * (self.variance + rate * shift**2) + rate * spread
        self.mean, self.count = mean + rate * shift, self.count + heard
        self.low = np.minimum(self.low, np.where(good, x, np.inf).min(0))
        self.high = np.maximum(self.high, np.where(good, x, -np.inf).max(0))
        return values, good, standard, *before, events

    def _judge(
        self,
        x: np.ndarray,
        given: np.ndarray,
        valid: np.ndarray,
        code: np.ndarray,
        held: np.ndarray,
    ) -> tuple[np.ndarray, ...]:
        """Which readings are good, which of those start a new level, and the events."""
        distance = self._distance(x)
        # Some codes need no history to be doubted, so that a feed may start with them.
        suspect = (distance > 1) | (code & (x <= -999) & (x < self.low))
        weight = 1 / np.where(code, _CODE_WAIT, np.where(distance < _NEAR, 2, 3))
        agrees = abs(x - self.previous) <= abs(x - held) / 2
        evidence = np.where(suspect, weight + agrees * self.evidence, 0)
        changed = evidence >= 1
        # A step with no reading at all is no dead sensor.
        heard = valid & given.any(1, keepdims=True)
        events = (
            (suspect & (self.evidence == 0)) + 2 * changed + 3 * (heard & ~given & ~self.silent)
        )
        self.evidence = np.where(given, evidence * ~changed, self.evidence)
        self.previous = np.where(given, x, self.previous)
        self.silent = np.where(heard, ~given, self.silent)
        return given & (changed | ~suspect), changed, events

    def _recentred(
        self, x: np.ndarray, good: np.ndarray, changed: np.ndarray, held: np.ndarray
    ) -> np.ndarray:
        """The mean moves along to a new level and back, so a network sees what it has learned.

        A level that comes a second time is part of the feed, and widens the deviation.
        """
        jump = _pooled(np.where(changed & ((x < self.low) | (x > self.high)), x - held, 0), good)
        away = _pooled(x - self.mean, good)
        back = abs(away + self.jump) < abs(away)
        move = np.where(jump != 0, jump, -self.jump * back)
        self.jump = np.where(jump != 0, jump, self.jump * ~back)
        return self.mean + move

    def _distance(self, x: np.ndarray) -> np.ndarray:
        """Above 1 where `x` is further outside the range so far than that is wide."""
        away, size = abs(x - self.mean), np.minimum(abs(x), abs(self.mean))
        outside = np.maximum(self.low - x, x - self.high) / (self.high - self.low)
        far = np.maximum(outside, away / (_DEVIATIONS * np.sqrt(self.variance)))
        margin = 1 + (100 / self.count) ** 2  # A few readings say little about the range.
        return np.where(
            self.variance > 0, far / margin, np.where(size > _RESIDUE, away / size, 0) / _RATIO
        )


def _pooled(x: np.ndarray, good: np.ndarray) -> np.ndarray:
    """The mean over the rows that are good, or zero."""
    return np.where(good, x, 0).sum(0) / np.maximum(good.sum(0), 1)


def running_rate(count: np.ndarray, memory: int) -> np.ndarray:
    """Early readings fade faster than in a plain mean, as no guard can judge them."""
    return np.maximum(3 / (count + 3), 1 / memory)
