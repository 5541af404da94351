"""A Bayesian linear regression for each channel and step ahead, on the feed's `Regressors`.

Automatic relevance determination (MacKay 1992) gives each regressor its own prior. So a short
feed is not overfitted, and a season or an input that does not matter costs little.
"""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from keras_rnnbook.online.component import Component
from keras_rnnbook.online.forecasting import seasons
from keras_rnnbook.online.forecasting.history import History
from keras_rnnbook.online.forecasting.regressors import OWN_LAGS, Regressors, partners_in

_MEMORY = 4000  # steps
_LONGEST_PAUSE = 48  # steps between refits
_REVIEW_GROWTH, _LONGEST_REVIEW = 1.2, 2048  # when the seasons are sought again
_BUDGET = 2**27  # bytes. It also bounds the time that a step takes.
_AT_ONCE = 2**21  # numbers in a table of regressors
_USUAL_WEIGHT, _CONVICTION = 0.1, 0.03  # the hyperprior, for standardised columns
_LEVERAGE = 25  # the mean square of a standardised sample past which it weighs less
_BEYOND = 0.5  # of its range so far, by which a regressor may leave that
_NOISE_PRIOR = 1.0  # samples
_OVERLAP = 0.75  # So many steps ahead, samples count as fewer by this power of that number.


class Regression(Component):
    keys: ClassVar = {
        "seasons": "seasons",
        "partners": "partners",
        "review_at": "review_at",
        "fitted_to": "fitted_to",
        "products": "products",
        "precision": "precision",
        "weights": "weights",
        "intercept": "intercept",
        "low": "low",
        "high": "high",
    }

    def __init__(self, history: History, given: Sequence[int] | None) -> None:
        self._history, self._given = history, given
        channels, known = history.values.shape[1], history.known.shape[1]
        # The steps ahead that it reaches.
        self.leads = int(np.clip(_BUDGET // size_of_lead(channels, known), 1, history.horizon))
        self.review_at = np.array(8)
        self._redesign([], partners_in(history.readings(0)))

    def restore(self, arrays: Mapping[str, np.ndarray], prefix: str = "") -> None:
        super().restore(arrays, prefix)
        self.regressors = Regressors(
            self._history, self.seasons.tolist(), self.partners, self.leads
        )

    def __call__(self, calendar: Sequence[int]) -> np.ndarray:
        """The changes from the history's latest step, `(leads, channels)`."""
        history = self._history
        if history.steps >= self.review_at:
            self._review(calendar)
        if history.now - self.fitted_to >= min(history.steps // 16 + 1, _LONGEST_PAUSE):
            self._refit(sweeps=1)
        x = self.regressors(np.array([[history.now]]))[0]
        margin = _BEYOND * (self.high - self.low)
        x = np.minimum(np.maximum(x, self.low - margin), self.high + margin)
        return (x * self.weights).sum(axis=-1) + self.intercept

    def _review(self, calendar: Sequence[int]) -> None:
        history, steps = self._history, int(self._history.steps)
        readings = history.readings(history.capacity)
        if self._given is None:
            found = seasons.found_in(readings, calendar)
        else:
            found = [season for season in self._given if seasons.first_usable(season) <= steps]
        partners = partners_in(readings[-_MEMORY:])
        due = [*map(seasons.first_usable, self._given or calendar), steps + _LONGEST_REVIEW]
        due.append(int(steps * _REVIEW_GROWTH) + 1)
        self.review_at = np.array(min(step for step in due if step > steps))
        if found != self.seasons.tolist() or not np.array_equal(partners, self.partners):
            self._redesign(found, partners)
            self._refit(sweeps=5)

    def _redesign(self, found: Sequence[int], partners: np.ndarray) -> None:
        """Starts afresh. The history is then learned again with the new regressors."""
        history = self._history
        self.seasons, self.partners = np.array(found, int), partners
        self.regressors = Regressors(history, found, partners, self.leads)
        *shape, size = self.regressors(np.zeros((1, 1), int)).shape[1:]
        self.fitted_to = np.array(max(history.now - _MEMORY, 0))
        # Of the columns [1, regressors, change].
        self.products = np.zeros((*shape, size + 2, size + 2))
        self.precision = np.full((*shape, size), _USUAL_WEIGHT**-2)
        self.weights, self.low, self.high = np.zeros((3, *shape, size))
        self.intercept = np.zeros(shape)

    def _refit(self, sweeps: int) -> None:
        now, block = self._history.now, np.clip(_AT_ONCE // self.weights.size, 1, 256)
        for start in range(self.fitted_to + 1, now + 1, block):
            self._add(np.arange(start, min(start + block, now + 1)))
        self.fitted_to = np.array(now)
        count, mean, covariance = self._moments()
        spread = np.sqrt(np.einsum("...ii->...i", covariance).clip(0))
        inverse = _reciprocal(spread, floor=1e-6 * abs(mean))
        correlation = covariance * inverse[..., None] * inverse[..., None, :]
        for _ in range(sweeps):
            standard = self._solve(correlation, count)
        self.weights = standard * inverse[..., :-1] * spread[..., -1:]
        trust = count / (count + 1)
        self.intercept = trust * mean[..., -1] - (self.weights * mean[..., :-1]).sum(axis=-1)

    def _add(self, targets: np.ndarray) -> None:
        """Takes in the samples that end at these steps."""
        history = self._history
        origins = targets[:, None] - np.arange(1, self.leads + 1)
        x = self.regressors(origins)
        change = history.at(history.values, targets)[:, None] - history.at(history.values, origins)
        used = (
            history.at(history.measured, origins) & history.at(history.measured, targets)[:, None]
        )
        used &= (origins >= max(history.oldest + self.seasons.max(initial=0), history.known_since))[
            ..., None
        ]
        table = np.concatenate([np.ones((*used.shape, 1)), x, change[..., None]], axis=-1)

        count, mean, covariance = self._moments()
        variance = np.einsum("...ii->...i", covariance)
        # One jump must not decide the weights, whether it is in the lags or in what follows them.
        residual = change - (x * self.weights).sum(axis=-1) - self.intercept
        inverse = _reciprocal(variance, floor=1e-12 * mean**2)
        lags = ((x - mean[..., :-1]) ** 2 * inverse[..., :-1])[..., OWN_LAGS].mean(axis=-1)
        leverage = np.maximum(lags, residual**2 * inverse[..., -1] / 4)
        weight = used / np.maximum(leverage * (count > 30) / _LEVERAGE, 1)

        begun = (count > 0)[..., None]
        low = np.where(used[..., None], x, np.inf).min(axis=0)
        high = np.where(used[..., None], x, -np.inf).max(axis=0)
        any_used = used.any(axis=0)[..., None]
        self.low = np.where(begun, np.minimum(self.low, low), np.where(any_used, low, 0))
        self.high = np.where(begun, np.maximum(self.high, high), np.where(any_used, high, 0))
        table = np.ascontiguousarray(np.moveaxis(table * np.sqrt(weight)[..., None], 0, -2))
        fading = np.exp(-used.sum(axis=0) / _MEMORY)[..., None, None]
        self.products = fading * self.products + table.swapaxes(-1, -2) @ table

    def _moments(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The samples' count, and the mean and covariance of the regressors and the change."""
        count = self.products[..., 0, 0]
        moments = self.products / np.maximum(count, 1e-9)[..., None, None]
        mean = moments[..., 0, 1:]
        return count, mean, moments[..., 1:, 1:] - mean[..., None] * mean[..., None, :]

    def _solve(self, correlation: np.ndarray, count: np.ndarray) -> np.ndarray:
        """The standardised weights. It also updates `precision`, the prior's over the noise's."""
        gram, moments = correlation[..., :-1, :-1], correlation[..., :-1, -1]
        # The errors of forecasts that overlap are alike, so they count as fewer.
        count = np.maximum(count / np.arange(1, len(count) + 1)[:, None] ** _OVERLAP, 1e-3)[
            ..., None
        ]
        ridge = self.precision / count + 1e-10
        inverse = np.linalg.inv(gram + ridge[..., None] * np.eye(ridge.shape[-1]))
        weights = (inverse @ moments[..., None])[..., 0]
        determined = (1 - ridge * np.einsum("...ii->...i", inverse)).clip(0, 1)
        residual = 1 - (weights * moments).sum(axis=-1, keepdims=True)
        # A few samples can be fitted exactly, so the noise starts from the change's whole variance.
        noise = np.minimum((count * residual + _NOISE_PRIOR) / (count + _NOISE_PRIOR), 1)
        prior = (determined + _CONVICTION) / (weights**2 + _CONVICTION * _USUAL_WEIGHT**2)
        self.precision = noise * prior
        return weights


def size_of_lead(channels: int, known: int) -> int:
    """About the bytes that the regressions for one step ahead need."""
    regressors = 40 + 24 * (channels > 1) + min(22 * known, 72 + 2 * known)
    return 32 * channels * regressors**2


def _reciprocal(x: np.ndarray, floor: np.ndarray) -> np.ndarray:
    """Zero for a column that is constant but for rounding."""
    return np.divide(1, x, np.zeros(x.shape), where=x > floor + 1e-300)
