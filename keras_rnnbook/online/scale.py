"""The running scale of a feed: that of its readings, and that of its changes.

Export runs `RunningScaler` on tensors, so it does not branch on values.
"""

from typing import NamedTuple

import numpy as np

from keras_rnnbook.data.scaling import running_rate, running_variance
from keras_rnnbook.online.guard import Verdict
from keras_rnnbook.online.memory import Memory

_MEMORY, _CHANGE_MEMORY, _CLIPPING_MEMORY = 4096, 1000, 200  # steps
_LARGEST = 5  # usual sizes


class Scaled(NamedTuple):
    """Each is `(batch, time, channels)`."""

    standard: np.ndarray
    mean: np.ndarray  # of the steps before
    deviation: np.ndarray
    begun: np.ndarray  # whether there were any


class RunningScaler(Memory):
    """All rows share the statistics, as they share the weights. No array is changed in place."""

    keys = ("count", "mean", "variance", "jump")

    def __init__(self, channels: int) -> None:
        self.count, self.mean, self.variance, self.jump = np.zeros((4, 1, channels))

    def __call__(self, verdict: Verdict) -> Scaled:
        x = verdict.values
        scaled = Scaled(
            *(np.empty(x.shape, dtype, like=x) for dtype in (float, float, float, bool))
        )
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            for t in range(x.shape[1]):
                step = self._step(x[:, t], verdict.good[:, t], verdict.jump[:, t])
                for array, value in zip(scaled, step, strict=True):
                    array[:, t] = value
        return scaled

    def _step(self, x: np.ndarray, good: np.ndarray, jump: np.ndarray) -> Scaled:
        mean, deviation = self._recentred(x, good, jump), np.sqrt(self.variance)
        rate = running_rate(self.count, _MEMORY)
        # No reading stands out further than it would once it is counted.
        scale = np.maximum(deviation, np.sqrt(rate) * abs(x - mean))
        standard = np.where(~np.isnan(x) & (scale * self.count > 0), (x - mean) / scale, 0)
        scaled = Scaled(standard, self.mean, deviation, self.count > 0)

        heard, shift = good.any(0), _pooled(x - mean, good)
        rate, spread = rate * heard, _pooled((x - mean - shift) ** 2, good)
        self.variance = running_variance(self.variance, rate, shift, spread)
        self.mean, self.count = mean + rate * shift, self.count + heard
        return scaled

    def _recentred(self, x: np.ndarray, good: np.ndarray, jump: np.ndarray) -> np.ndarray:
        """The mean moves along to a new level and back, so a network sees what it has learned.

        A level that comes a second time is part of the feed, and widens the deviation.
        """
        jump, away = _pooled(jump, good), _pooled(x - self.mean, good)
        back = abs(away + self.jump) < abs(away)
        move = np.where(jump != 0, jump, -self.jump * back)
        self.jump = np.where(jump != 0, jump, self.jump * ~back)
        return self.mean + move


class ChangeSize(Memory):
    """A root mean square which one large change hardly moves, and which many soon do."""

    keys = ("count", "size", "clipping")

    def __init__(self, *shape: int) -> None:
        self.count, self.size, self.clipping = np.zeros((3, *shape))  # The last is a share.

    def __call__(self, x: np.ndarray, counted: np.ndarray | bool = True) -> np.ndarray:
        """Counts `x`, and returns it without its excess over a few usual sizes."""
        x, whole = self.clipped(x), x
        large = abs(x) < abs(whole)
        self.clipping = self.clipping + counted * (large - self.clipping) / _CLIPPING_MEMORY
        moved = counted & (abs(x) > 0)  # A stuck sensor says nothing about its changes.
        # No true size lets more than this share be large (Chebyshev), so it must catch up.
        hurry = large & (self.clipping > 1 / _LARGEST**2)
        rate = np.maximum(running_rate(self.count, _CHANGE_MEMORY), hurry / _LARGEST**2)
        variance = running_variance(self.size**2, rate, 0, x**2)
        self.count, self.size = self.count + moved, np.where(moved, np.sqrt(variance), self.size)
        return x

    def clipped(self, x: np.ndarray) -> np.ndarray:
        limit = np.where(self.size > 0, _LARGEST * self.size, np.inf)
        return np.minimum(np.maximum(x, -limit), limit)

    def standard(self, x: np.ndarray) -> np.ndarray:
        return x / np.where(self.size > 0, self.size, np.inf)


def _pooled(x: np.ndarray, good: np.ndarray) -> np.ndarray:
    """The mean over the rows that are good, or zero."""
    return np.where(good, x, 0).sum(0) / np.maximum(good.sum(0), 1)
