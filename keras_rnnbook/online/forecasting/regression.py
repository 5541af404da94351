"""A Bayesian linear regression for each channel and lead, on the feed's `Regressors`.

Automatic relevance determination (MacKay 1992) gives each regressor a prior of its own. So a short
feed is not overfitted, and a season or an input that does not matter costs little.
"""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from keras_rnnbook.data.ridge import ridge_posterior
from keras_rnnbook.online.component import Component
from keras_rnnbook.online.forecasting import seasons
from keras_rnnbook.online.forecasting.history import History
from keras_rnnbook.online.forecasting.regressors import OWN_LAG_COLUMNS, Regressors, choose_partners

_MEMORY = 4000  # samples, over which the statistics fade

# The time steps between refits are a share of the feed's length, up to a limit.
_REFIT_DIVISOR = 16
_MAX_REFIT_INTERVAL = 48

# A review seeks the seasons and the partners again, each time that the feed has grown by a factor.
_FIRST_REVIEW = 8
_REVIEW_GROWTH = 1.2
_MAX_REVIEW_INTERVAL = 2048
_ITERATIONS_AFTER_RESET = 5  # of the priors' fixed point. Other refits make one.

_MAX_BYTES = 2**27  # This also bounds the time that a step takes.
_MAX_BLOCK_NUMBERS = 2**21  # in the regressors of the samples that are added at once
_MAX_BLOCK_SAMPLES = 256

# The hyperprior, for standardised columns.
_PRIOR_WEIGHT_SIZE = 0.1
_HYPERPRIOR_STRENGTH = 0.03
_NOISE_PRIOR_SAMPLES = 1.0
_OVERLAP_EXPONENT = 0.75  # At a lead of `n`, so many samples count as one: `n ** exponent`.

_MAX_LEVERAGE = 25  # the mean square of a standardised sample past which it weighs less
_RESIDUAL_ALLOWANCE = 4  # A residual's square may be so many times as large.
_MIN_LEVERAGE_SAMPLES = 30  # Up to so many say too little about the usual sizes.
_EXTRAPOLATION = 0.5  # the share of its range so far by which a regressor may leave that


class Regression(Component):
    """Forecasts each channel's changes from the latest time step of a `History`.

    Args:
        history: The empty history, for its sizes. Each call is given the present one.
        given_seasons: The user's seasons, or None to find them.

    Attributes:
        leads: How many time steps ahead it forecasts. That is the horizon, if memory allows.
        seasons: Those in use, with the longest last.
    """

    keys: ClassVar = {
        "seasons": "seasons",
        "partners": "_partners",
        "review_at": "_next_review",
        "fitted_to": "_last_fitted_step",
        "products": "_products",
        "precision": "_precision",
        "weights": "_weights",
        "intercept": "_intercept",
        "low": "_low",
        "high": "_high",
    }

    def __init__(self, history: History, given_seasons: Sequence[int] | None) -> None:
        self._given_seasons = given_seasons
        self._known_inputs = history.known_inputs
        affordable_leads = _MAX_BYTES // bytes_per_lead(history.channels, history.known_inputs)
        self.leads = int(np.clip(affordable_leads, 1, history.horizon))
        self._next_review = np.array(_FIRST_REVIEW)
        self._reset(history, [], choose_partners(history.latest_readings(0)))

    @property
    def longest_season(self) -> int:
        """The longest of the seasons in use, or zero if there is none."""
        return int(self.seasons.max(initial=0))

    def restore(self, arrays: Mapping[str, np.ndarray], prefix: str = "") -> None:
        super().restore(arrays, prefix)
        self._regressors = self._make_regressors()

    def __call__(self, history: History, calendar_seasons: Sequence[int]) -> np.ndarray:
        """Learn what is due, and return the changes from the latest step, `(leads, channels)`."""
        if history.steps >= self._next_review:
            self._review(history, calendar_seasons)
        refit_interval = min(history.steps // _REFIT_DIVISOR + 1, _MAX_REFIT_INTERVAL)
        if history.latest - self._last_fitted_step >= refit_interval:
            self._refit(history, iterations=1)
        x = self._regressors(history, np.array([[history.latest]]))[0]
        margin = _EXTRAPOLATION * (self._high - self._low)
        x = np.minimum(np.maximum(x, self._low - margin), self._high + margin)
        return (x * self._weights).sum(axis=-1) + self._intercept

    def _review(self, history: History, calendar_seasons: Sequence[int]) -> None:
        """Seek the seasons and the partners, and learn the history again if they have changed."""
        steps = int(history.steps)
        readings = history.latest_readings(history.capacity)
        if self._given_seasons is None:
            new_seasons = seasons.find_seasons(readings, calendar_seasons)
        else:
            new_seasons = seasons.select_usable(self._given_seasons, steps)
        partners = choose_partners(readings[-_MEMORY:])

        due_steps = [int(steps * _REVIEW_GROWTH) + 1, steps + _MAX_REVIEW_INTERVAL]
        due_steps += map(seasons.min_feed_length, self._given_seasons or calendar_seasons)
        self._next_review = np.array(min(step for step in due_steps if step > steps))

        if new_seasons != self.seasons.tolist() or not np.array_equal(partners, self._partners):
            self._reset(history, new_seasons, partners)
            self._refit(history, _ITERATIONS_AFTER_RESET)

    def _reset(self, history: History, new_seasons: Sequence[int], partners: np.ndarray) -> None:
        """Forget all samples and take new regressors, so that the next refit adds the history."""
        self.seasons = np.array(new_seasons, int)
        self._partners = partners
        self._regressors = self._make_regressors()
        *shape, width = self._regressors(history, np.zeros((1, 1), int)).shape[1:]
        self._last_fitted_step = np.array(max(history.latest - _MEMORY, 0))
        # The summed products of the columns [1, *regressors, change].
        self._products = np.zeros((*shape, width + 2, width + 2))
        # The precision of each weight's prior, divided by that of the noise.
        self._precision = np.full((*shape, width), _PRIOR_WEIGHT_SIZE**-2)
        self._weights = np.zeros((*shape, width))
        self._intercept = np.zeros(shape)
        # The range of each regressor in the samples so far.
        self._low = np.zeros((*shape, width))
        self._high = np.zeros((*shape, width))

    def _make_regressors(self) -> Regressors:
        return Regressors(self.seasons.tolist(), self._partners, self.leads, self._known_inputs)

    def _refit(self, history: History, iterations: int) -> None:
        """Add the samples that have ended since the last refit, and solve for the weights."""
        end = int(history.steps)
        block = np.clip(_MAX_BLOCK_NUMBERS // self._weights.size, 1, _MAX_BLOCK_SAMPLES)
        for start in range(self._last_fitted_step + 1, end, block):
            self._add_samples(history, np.arange(start, min(start + block, end)))
        self._last_fitted_step = np.array(history.latest)

        count, mean, covariance = self._moments()
        deviation = np.sqrt(_diagonal(covariance).clip(0))
        inverse_deviation = _reciprocal(deviation, floor=1e-6 * abs(mean))
        correlation = covariance * inverse_deviation[..., None] * inverse_deviation[..., None, :]
        for _ in range(iterations):
            standard_weights, self._precision = _ard_iteration(correlation, count, self._precision)
        self._weights = standard_weights * inverse_deviation[..., :-1] * deviation[..., -1:]
        shrunk_mean_change = count / (count + 1) * mean[..., -1]
        self._intercept = shrunk_mean_change - (self._weights * mean[..., :-1]).sum(axis=-1)

    def _add_samples(self, history: History, targets: np.ndarray) -> None:
        """Add a sample for each lead and channel that ends at each of these time steps."""
        origins = targets[:, None] - np.arange(1, self.leads + 1)
        x = self._regressors(history, origins)
        change = history.values_at(targets)[:, None] - history.values_at(origins)

        first_origin = max(history.oldest + self.longest_season, int(history.known_since))
        is_used = history.is_measured_at(origins) & history.is_measured_at(targets)[:, None]
        is_used &= (origins >= first_origin)[..., None]
        sample_weight = is_used / self._excess_leverage(x, change)
        self._widen_range(x, is_used)

        columns = np.concatenate([np.ones((*change.shape, 1)), x, change[..., None]], axis=-1)
        weighted = columns * np.sqrt(sample_weight)[..., None]
        weighted = np.ascontiguousarray(np.moveaxis(weighted, 0, -2))
        decay = np.exp(-is_used.sum(axis=0) / _MEMORY)[..., None, None]
        self._products = decay * self._products + weighted.swapaxes(-1, -2) @ weighted

    def _excess_leverage(self, x: np.ndarray, change: np.ndarray) -> np.ndarray:
        """Return the factor, at least 1, by which each sample is to weigh less.

        One jump must not decide the weights, whether it is in the lags or in what follows them.
        """
        count, mean, covariance = self._moments()
        inverse_variance = _reciprocal(_diagonal(covariance), floor=1e-12 * mean**2)
        standard_squares = (x - mean[..., :-1]) ** 2 * inverse_variance[..., :-1]
        lag_leverage = standard_squares[..., OWN_LAG_COLUMNS].mean(axis=-1)
        residual = change - (x * self._weights).sum(axis=-1) - self._intercept
        residual_leverage = residual**2 * inverse_variance[..., -1] / _RESIDUAL_ALLOWANCE
        leverage = np.maximum(lag_leverage, residual_leverage) * (count > _MIN_LEVERAGE_SAMPLES)
        return np.maximum(leverage / _MAX_LEVERAGE, 1)

    def _widen_range(self, x: np.ndarray, is_used: np.ndarray) -> None:
        """Take the regressors of new samples into their range, which is zero before any."""
        had_samples = (self._products[..., 0, 0] > 0)[..., None]
        has_samples = is_used[..., None].any(axis=0)
        low = np.where(is_used[..., None], x, np.inf).min(axis=0)
        high = np.where(is_used[..., None], x, -np.inf).max(axis=0)
        first_low = np.where(has_samples, low, 0)
        first_high = np.where(has_samples, high, 0)
        self._low = np.where(had_samples, np.minimum(self._low, low), first_low)
        self._high = np.where(had_samples, np.maximum(self._high, high), first_high)

    def _moments(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the samples' count, and the mean and covariance of `[*regressors, change]`."""
        count = self._products[..., 0, 0]
        moments = self._products / np.maximum(count, 1e-9)[..., None, None]
        mean = moments[..., 0, 1:]
        covariance = moments[..., 1:, 1:] - mean[..., None] * mean[..., None, :]
        return count, mean, covariance


def bytes_per_lead(channels: int, known_inputs: int) -> int:
    """Return about how much memory the regressions for one lead need."""
    own_and_seasonal = 40
    partners = 24 if channels > 1 else 0
    known = min(22 * known_inputs, 72 + 2 * known_inputs)
    # A refit holds four matrices of float64 at once.
    return 4 * 8 * channels * (own_and_seasonal + partners + known) ** 2


def _ard_iteration(
    correlation: np.ndarray, count: np.ndarray, precision: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the standardised weights under these priors, and the priors that those suggest.

    Args:
        correlation: That of `[*regressors, change]`, `(leads, channels, width + 1, width + 1)`.
        count: The samples behind it, `(leads, channels)`.
        precision: That of each weight's prior over the noise's, `(leads, channels, width)`.
    """
    gram = correlation[..., :-1, :-1]
    cross = correlation[..., :-1, -1]
    # The errors of forecasts that overlap are alike, so they count as fewer.
    leads = np.arange(1, len(count) + 1)[:, None]
    count = np.maximum(count / leads**_OVERLAP_EXPONENT, 1e-3)[..., None]
    penalty = precision / count + 1e-10
    weights, covariance = ridge_posterior(gram, cross, penalty)

    share_from_data = (1 - penalty * _diagonal(covariance)).clip(0, 1)
    unexplained = 1 - (weights * cross).sum(axis=-1, keepdims=True)
    # A few samples can be fitted exactly, so the noise starts from the change's whole variance.
    noise = (count * unexplained + _NOISE_PRIOR_SAMPLES) / (count + _NOISE_PRIOR_SAMPLES)
    prior_squares = _HYPERPRIOR_STRENGTH * _PRIOR_WEIGHT_SIZE**2
    prior_precision = (share_from_data + _HYPERPRIOR_STRENGTH) / (weights**2 + prior_squares)
    return weights, np.minimum(noise, 1) * prior_precision


def _diagonal(matrices: np.ndarray) -> np.ndarray:
    return matrices.diagonal(axis1=-2, axis2=-1)


def _reciprocal(x: np.ndarray, floor: np.ndarray) -> np.ndarray:
    """Return `1 / x`, or zero up to the floor, for a column that is constant but for rounding."""
    return np.divide(1, x, np.zeros(x.shape), where=x > floor + 1e-300)
