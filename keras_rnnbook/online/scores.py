"""How predictions have fared once their targets came: a running error, and intervals."""

from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from keras_rnnbook.online.memory import DelayLine, Memory, taken

_ERROR_MEMORY, _WIDTH_MEMORY = 1000, 24  # steps
_CALIBRATION_RATE = 0.05
_LEEWAY = 2.5  # the most that calibration adds to the logarithm of a width, or takes off


class RunningError(NamedTuple):
    """Root mean squares over about the last thousand steps, NaN until a target has come."""

    model: Any
    last_value: Any  # that of repeating the latest value that was known


class Bounded(NamedTuple):
    """Predictions with their intervals, all of one form."""

    prediction: Any
    lower: Any
    upper: Any


class Errors(Memory):
    def __init__(self, shape: tuple[int, ...], delay: int) -> None:
        self._made = DelayLine(delay, (2, *shape))
        self.squares, self.weight = np.zeros((2, *shape)), np.zeros(shape)

    def __call__(self, predicted: np.ndarray, naive: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Takes the present predictions and the late targets, and returns the latter's errors."""
        errors = self._made(np.stack([predicted, naive], axis=2)) - targets[:, :, None]
        scored = np.isfinite(errors).all(axis=2)
        # The clock stands still while no target comes.
        ticks = np.cumsum(scored.any(axis=0)[::-1], axis=0)[::-1]
        fading = 1 - 1 / _ERROR_MEMORY
        weights = scored * fading ** (ticks - 1.0)
        squares = np.where(scored[:, :, None], errors, 0) ** 2
        self.squares = fading ** ticks[0] * self.squares + (weights[:, :, None] * squares).sum(
            (0, 1)
        )
        self.weight = fading ** ticks[0] * self.weight + weights.sum((0, 1))
        return errors[:, :, 0]

    def result(self) -> RunningError:
        return RunningError(*np.sqrt(self.squares / np.where(self.weight, self.weight, np.nan)))


class Intervals(Memory):
    """Adaptive conformal intervals (after Gibbs and Candès 2021), for each row and value.

    A radius is the recent mean absolute error times a factor, which grows after each miss and
    shrinks after each hit, in the proportion that holds the long-run coverage.
    """

    def __init__(self, shape: tuple[int, ...], delay: int, coverage: float) -> None:
        self._issued, self._coverage = DelayLine(delay, shape), coverage
        self._normal = NormalDist().inv_cdf((1 + coverage) / 2) * np.sqrt(np.pi / 2)
        # Each miss is answered late, so the answers must be gentler.
        self._rate = _CALIBRATION_RATE / np.sqrt(1 + delay / 8)
        # The count, the mean absolute error and the factor's logarithm. A new row starts as usual.
        self.rows, self.usual = np.zeros((0, 3, *shape)), np.zeros((3, *shape))

    @property
    def blanks(self) -> dict[str, np.ndarray]:  # type: ignore[override]
        return {"rows": self.usual}

    def __call__(self, errors: np.ndarray) -> np.ndarray:
        """The radius at each step, from the errors that came before it. Infinite before any."""
        radii, (count, size, factor) = np.empty(errors.shape), self.rows.swapaxes(0, 1)
        for t, error in enumerate(abs(errors).swapaxes(0, 1)):
            radii[:, t] = self._radius(count, size, factor)
            radius, known = self._issued(radii[:, t, None])[:, 0], np.isfinite(error)
            surplus = np.where(known & (radius < np.inf), (error > radius) - 1 + self._coverage, 0)
            factor = np.clip(factor + self._rate * surplus, -_LEEWAY, _LEEWAY)
            count = np.minimum(count + known, _WIDTH_MEMORY)
            size = np.where(known, size + (error - size) / np.maximum(count, 1), size)
        self.rows, begun = np.stack([count, size, factor], axis=1), (count > 0)[:, None]
        self.usual = (self.rows * begun).sum(0) / np.maximum(begun.sum(0), 1)
        return radii

    def radius(self, rows: np.ndarray) -> np.ndarray:
        """As it stands for these rows."""
        return self._radius(*taken(self.rows, rows, self.usual).swapaxes(0, 1))

    def _radius(self, count: np.ndarray, size: np.ndarray, factor: np.ndarray) -> np.ndarray:
        return np.where(count > 0, size * self._normal * np.exp(factor), np.inf)


def carried_forward(x: np.ndarray, before: np.ndarray) -> np.ndarray:
    """`(batch, time, ...)` with the latest value for each NaN, which at first is `before`."""
    if not np.isnan(x).any():
        return x
    x = np.concatenate([before[:, None], x], axis=1)
    steps = np.arange(x.shape[1]).reshape(-1, *[1] * (x.ndim - 2))
    return np.take_along_axis(x, np.maximum.accumulate(steps * ~np.isnan(x), axis=1), 1)[:, 1:]
