"""How predictions have fared once their targets came: a running error, and intervals."""

from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import ClassVar, NamedTuple

import numpy as np

from keras_rnnbook._types import Nested
from keras_rnnbook.data.intervals import PredictionInterval
from keras_rnnbook.online.component import Component, DelayBuffer, select_elements

_BLOCK_COUNT = 10
_BLOCK_STEPS = 100
_WIDTH_MEMORY = 24  # time steps
_CALIBRATION_RATE = 0.05
_MAX_ERROR_RATIO = 20  # the most for which an error counts, in mean absolute errors
_MAX_LOG_FACTOR = 2.5  # the most that calibration adds to the logarithm of a width, or takes off


class _Pair(NamedTuple):
    model: Nested[np.ndarray | float]
    last_value: Nested[np.ndarray | float]


class RunningError(_Pair):
    """`(model, last_value)`: RMSEs over the last 901 to 1,000 time steps, NaN until a target came.

    Attributes:
        model: The RMSE of the predictions.
        last_value: The RMSE of repeating the latest real reading.
        last_season: The RMSE of repeating the latest reading a whole number of seasons earlier, by
            the longest season. It is NaN for a learner or without a season, and is no part of the
            pair.
    """

    last_season: np.ndarray | float = np.nan


Bounded = PredictionInterval  # Pickles of release 0.2.0 look for the class by this name.


class ErrorSums(Component):
    """The squared errors of some forecasts, summed in blocks of which the oldest is dropped.

    A fading mean would keep a wild miss for much longer.

    Args:
        shape: That of one time step's targets, for one batch element.
        delay: The time steps between a forecast and its target.
        forecasts: How many forecasts are scored side by side.
    """

    keys: ClassVar = {"sums": "_sums", "steps": "_steps"}

    def __init__(self, shape: tuple[int, ...], delay: int, forecasts: int = 2) -> None:
        self._pending = DelayBuffer(delay, (forecasts, *shape))
        self._sums = np.zeros((_BLOCK_COUNT, forecasts + 1, *shape))  # The last entry counts.
        self._steps = np.array(0)

    def parts(self) -> Mapping[str, Component]:
        return {"made/": self._pending}

    def __call__(self, forecasts: Sequence[np.ndarray], targets: np.ndarray) -> np.ndarray:
        """Take the present forecasts and the late targets, each `(batch, time, *shape)`.

        Returns:
            The errors of the first forecast.
        """
        errors = self._pending(np.stack(forecasts, axis=2)) - targets[:, :, None]
        is_scored = np.isfinite(errors).all(axis=2, keepdims=True)
        terms = np.concatenate([errors**2, is_scored], axis=2)
        terms = np.where(is_scored, terms, 0).sum(axis=0)
        # A time step without any score does not count.
        terms = terms[is_scored.any(axis=(0, *range(2, is_scored.ndim)))]

        sums = self._sums.copy()
        blocks = (self._steps + np.arange(len(terms))) // _BLOCK_STEPS
        for block in np.unique(blocks)[-_BLOCK_COUNT:]:
            has_begun = block * _BLOCK_STEPS < self._steps
            earlier = sums[block % _BLOCK_COUNT] if has_begun else np.zeros_like(terms[0])
            # Adding in order keeps the rounding the same, however the time steps were grouped.
            sums[block % _BLOCK_COUNT] = np.cumsum([earlier, *terms[blocks == block]], axis=0)[-1]
        self._sums = sums
        self._steps = np.array(self._steps + len(terms))
        return errors[:, :, 0]

    def rmse(self) -> np.ndarray:
        """Return the RMSE of each forecast, `(forecasts, *shape)`."""
        *squares, count = self._sums.sum(axis=0)
        return np.sqrt(squares / np.where(count, count, np.nan))


class ConformalRadii(Component):
    """Adaptive conformal intervals (after Gibbs and Candès 2021), for each batch element and value.

    A radius is the recent mean absolute error times a factor, which grows after each miss and
    shrinks after each hit, in the proportion that holds the long-run coverage.

    Args:
        shape: That of one time step's targets, for one batch element.
        delay: The time steps between a forecast and its target.
        coverage: The share of targets that the intervals are to hold.
    """

    keys: ClassVar = {"rows": "_statistics", "usual": "_mean_statistics"}

    def __init__(self, shape: tuple[int, ...], delay: int, coverage: float) -> None:
        self._issued = DelayBuffer(delay, shape)
        self._coverage = coverage
        # The radius of a normal distribution, in mean absolute errors.
        self._normal_radius = NormalDist().inv_cdf((1 + coverage) / 2) * np.sqrt(np.pi / 2)
        # Each miss is answered late, so the answers must be gentler.
        self._rate = _CALIBRATION_RATE / np.sqrt(1 + delay / 8)
        # For each batch element: the count, the mean absolute error and the factor's logarithm.
        self._statistics = np.zeros((0, 3, *shape))
        self._mean_statistics = np.zeros((3, *shape))

    def parts(self) -> Mapping[str, Component]:
        return {"issued/": self._issued}

    @property
    def fresh_values(self) -> dict[str, np.ndarray]:  # type: ignore[override]
        """A new batch element starts from the mean of the others."""
        return {"_statistics": self._mean_statistics}

    def __call__(self, errors: np.ndarray) -> np.ndarray:
        """Return each time step's radius, from the errors before it. It is infinite before any.

        Args:
            errors: `(batch, time, *shape)`, with NaN where none is known.
        """
        radii = np.empty(errors.shape)
        count, size, log_factor = self._statistics.swapaxes(0, 1)
        for t, error in enumerate(abs(errors).swapaxes(0, 1)):
            radii[:, t] = self._radius(count, size, log_factor)
            issued = self._issued(radii[:, t, None])[:, 0]
            is_known = np.isfinite(error)
            excess_misses = (error > issued) - 1 + self._coverage
            log_factor = log_factor + self._rate * np.where(
                is_known & (issued < np.inf), excess_misses, 0
            )
            log_factor = np.clip(log_factor, -_MAX_LOG_FACTOR, _MAX_LOG_FACTOR)
            count = np.minimum(count + is_known, _WIDTH_MEMORY)
            # One outlier must not widen the intervals for long.
            has_size = (size > 0) & (count > 1)
            error = np.where(has_size, np.minimum(error, _MAX_ERROR_RATIO * size), error)
            size = np.where(is_known, size + (error - size) / np.maximum(count, 1), size)
        self._statistics = np.stack([count, size, log_factor], axis=1)
        has_begun = (count > 0)[:, None]
        total = (self._statistics * has_begun).sum(axis=0)
        self._mean_statistics = total / np.maximum(has_begun.sum(axis=0), 1)
        return radii

    def radius(self, elements: np.ndarray) -> np.ndarray:
        """Return the present radius for the batch elements of these indices."""
        statistics = select_elements(self._statistics, elements, self._mean_statistics)
        return self._radius(*statistics.swapaxes(0, 1))

    def _radius(self, count: np.ndarray, size: np.ndarray, log_factor: np.ndarray) -> np.ndarray:
        return np.where(count > 0, size * self._normal_radius * np.exp(log_factor), np.inf)
