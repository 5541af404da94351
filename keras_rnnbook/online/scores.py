"""How predictions have fared once their targets came: a running error, and intervals."""

from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from keras_rnnbook.online.memory import DelayLine, Memory, taken

_BLOCKS, _BLOCK, _WIDTH_MEMORY = 10, 100, 24  # The last two are in steps.
_CALIBRATION_RATE = 0.05
_LARGEST = 20  # times the mean absolute error
_LEEWAY = 2.5  # the most that calibration adds to the logarithm of a width, or takes off


class _Pair(NamedTuple):
    model: Any
    last_value: Any


class RunningError(_Pair):
    """`(model, last_value)`: RMSEs over the last 901 to 1,000 steps, NaN until a target came.

    Attributes:
        model: That of the predictions.
        last_value: That of repeating the latest real reading.
        last_season: That of repeating the latest reading a whole number of seasons earlier, by the
            longest one. It is NaN for a learner or without a season, and is no part of the pair.
    """

    last_season: Any = np.nan


class Bounded(NamedTuple):
    """`(prediction, lower, upper)`, all of one form."""

    prediction: Any
    lower: Any
    upper: Any


class Errors(Memory):
    """Sums in blocks, the oldest of which is dropped. A fading mean would keep a wild miss."""

    keys = ("sums", "steps")

    def __init__(self, shape: tuple[int, ...], delay: int, forecasts: int = 2) -> None:
        self.made = DelayLine(delay, (forecasts, *shape))
        self.sums, self.steps = np.zeros((_BLOCKS, forecasts + 1, *shape)), np.array(0)

    def parts(self) -> Mapping[str, Memory]:
        return {"made/": self.made}

    def __call__(self, forecasts: Sequence[np.ndarray], targets: np.ndarray) -> np.ndarray:
        """Takes the present forecasts and the late targets. Returns the first forecast's errors."""
        errors = self.made(np.stack(forecasts, axis=2)) - targets[:, :, None]
        scored = np.isfinite(errors).all(axis=2)
        sums = np.concatenate([errors**2, scored[:, :, None]], axis=2)
        sums = np.where(scored[:, :, None], sums, 0).sum(axis=0)
        sums = sums[scored.any(axis=(0, *range(2, scored.ndim)))]  # Other steps do not count.
        blocks = (self.steps + np.arange(len(sums))) // _BLOCK
        for block in np.unique(blocks)[-_BLOCKS:]:
            earlier = self.sums[block % _BLOCKS] if block * _BLOCK < self.steps else 0
            self.sums[block % _BLOCKS] = earlier + sums[blocks == block].sum(axis=0)
        self.steps = np.array(self.steps + len(sums))
        return errors[:, :, 0]

    def result(self) -> np.ndarray:
        """The RMSE of each forecast."""
        *squares, count = self.sums.sum(axis=0)
        return np.sqrt(squares / np.where(count, count, np.nan))


class Intervals(Memory):
    """Adaptive conformal intervals (after Gibbs and Candès 2021), for each row and value.

    A radius is the recent mean absolute error times a factor, which grows after each miss and
    shrinks after each hit, in the proportion that holds the long-run coverage.
    """

    keys = ("rows", "usual")

    def __init__(self, shape: tuple[int, ...], delay: int, coverage: float) -> None:
        self.issued, self._coverage = DelayLine(delay, shape), coverage
        self._normal = NormalDist().inv_cdf((1 + coverage) / 2) * np.sqrt(np.pi / 2)
        # Each miss is answered late, so the answers must be gentler.
        self._rate = _CALIBRATION_RATE / np.sqrt(1 + delay / 8)
        # The count, the mean absolute error and the factor's logarithm. A new row starts as usual.
        self.rows, self.usual = np.zeros((0, 3, *shape)), np.zeros((3, *shape))

    def parts(self) -> Mapping[str, Memory]:
        return {"issued/": self.issued}

    @property
    def blanks(self) -> dict[str, np.ndarray]:  # type: ignore[override]
        return {"rows": self.usual}

    def __call__(self, errors: np.ndarray) -> np.ndarray:
        """The radius at each step, from the errors that came before it. Infinite before any."""
        radii, (count, size, factor) = np.empty(errors.shape), self.rows.swapaxes(0, 1)
        for t, error in enumerate(abs(errors).swapaxes(0, 1)):
            radii[:, t] = self._radius(count, size, factor)
            radius, known = self.issued(radii[:, t, None])[:, 0], np.isfinite(error)
            surplus = np.where(known & (radius < np.inf), (error > radius) - 1 + self._coverage, 0)
            factor = np.clip(factor + self._rate * surplus, -_LEEWAY, _LEEWAY)
            count = np.minimum(count + known, _WIDTH_MEMORY)
            # One outlier must not widen the intervals for long.
            error = np.where((size > 0) & (count > 1), np.minimum(error, _LARGEST * size), error)
            size = np.where(known, size + (error - size) / np.maximum(count, 1), size)
        self.rows, begun = np.stack([count, size, factor], axis=1), (count > 0)[:, None]
        self.usual = (self.rows * begun).sum(0) / np.maximum(begun.sum(0), 1)
        return radii

    def radius(self, rows: np.ndarray) -> np.ndarray:
        """As it stands for these rows."""
        return self._radius(*taken(self.rows, rows, self.usual).swapaxes(0, 1))

    def _radius(self, count: np.ndarray, size: np.ndarray, factor: np.ndarray) -> np.ndarray:
        return np.where(count > 0, size * self._normal * np.exp(factor), np.inf)
