"""Combines several forecasts by their past errors."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from keras_rnnbook.data.ridge import solve_ridge
from keras_rnnbook.data.scaling import running_rate
from keras_rnnbook.online.component import Component, DelayBuffer

_MEMORY = 2000  # time steps
_SETTLED_COUNT = 100  # From so many errors on, the weights are not solved for at every time step.
_SOLVE_INTERVAL = 4

# These two are in units of the usual squared error.
_HUBER_THRESHOLD = 1
_MAX_SQUARED_ERROR = 100
_MIN_HUBER_COUNT = 5  # Up to so many errors say too little about the usual one.

_POOLED_COUNT = 200  # the independent errors for which those of the other channels count
_MAX_POOLED_RATIO = 4  # the most for which they count, relative to a channel's
_SHRINKAGE = 1.0  # time steps. It draws the weights toward those for uncorrelated errors.


class Blend(Component):
    """The weighted mean of forecasts with the least squared error (Bates and Granger 1969).

    Each channel has weights for each group of leads: 1, 2 to 3, 4 to 7, and so on.

    Args:
        members: How many forecasts are blended.
        horizon: Their length in time steps.
        channels: Their width.
        head_start: The time steps' worth of error by which the others must outdo the first.

    Attributes:
        weights: `(groups, channels, members)`. None is negative, and they sum to one.
    """

    keys: ClassVar = {
        "products": "_error_products",
        "count": "_count",
        "weights": "weights",
        "steps": "_steps",
    }

    def __init__(self, members: int, horizon: int, channels: int, head_start: float = 0) -> None:
        self._shrinkage = _SHRINKAGE + head_start * (np.arange(members) > 0)
        self._pending = DelayBuffer(horizon, (members, horizon, channels))
        self._group_starts = 2 ** np.arange(horizon.bit_length()) - 1
        self._group_sizes = np.diff(self._group_starts, append=horizon)
        shape = len(self._group_starts), channels
        self._error_products = np.zeros((*shape, members, members))  # a running mean
        self._count = np.zeros(shape)
        self.weights = np.full((*shape, members), 1 / members)
        self._steps = np.array(0)

    def parts(self) -> Mapping[str, Component]:
        return {"made/": self._pending}

    def __call__(self, forecasts: np.ndarray, reading: np.ndarray) -> np.ndarray:
        """Score what was forecast for this time step, and blend the forecasts that are made at it.

        Args:
            forecasts: `(members, horizon, channels)`.
            reading: `(channels,)`, with NaN where it is missing.

        Returns:
            The blended forecast, `(horizon, channels)`.
        """
        leads = np.arange(forecasts.shape[1])
        due = self._pending.held[0, -(leads + 1), :, leads]
        self._score((due - reading).swapaxes(1, 2))
        self._pending(forecasts[None, None])
        self._steps = np.array(self._steps + 1)
        weights = np.moveaxis(self.weights.repeat(self._group_sizes, axis=0), -1, 0)
        # In this form, forecasts that agree are blended without any rounding.
        return forecasts[0] + (weights * (forecasts - forecasts[0])).sum(axis=0)

    def _score(self, errors: np.ndarray) -> None:
        """Take in one time step's errors, `(horizon, channels, members)`."""
        is_scored = ~np.isnan(errors).any(axis=-1)
        if not is_scored.any():
            return
        errors = np.where(is_scored[..., None], errors, 0)
        sizes = self._group_sizes[:, None]
        scored_share = np.add.reduceat(is_scored, self._group_starts) / sizes
        products = np.add.reduceat(errors[..., None] * errors[..., None, :], self._group_starts)
        products /= np.maximum(scored_share * sizes, 1)[..., None, None]
        products *= self._huber_weight(products)[..., None, None]

        rate = (scored_share * running_rate(self._count, _MEMORY))[..., None, None]
        self._error_products = self._error_products + rate * (products - self._error_products)
        self._count = self._count + scored_share
        is_settling = (self._count[scored_share > 0] < _SETTLED_COUNT).any()
        if is_settling or self._steps % _SOLVE_INTERVAL == 0:
            self._solve()

    def _huber_weight(self, products: np.ndarray) -> np.ndarray:
        """Return the factor by which a large error counts by its size, and not by its square."""
        usual = _trace(self._error_products)
        has_usual = (usual > 0) & (self._count > _MIN_HUBER_COUNT)
        ratio = np.where(has_usual, _trace(products) / np.maximum(usual, 1e-100), 0)
        ratio = np.maximum(ratio, _HUBER_THRESHOLD)
        return np.minimum(np.sqrt(_HUBER_THRESHOLD / ratio), _MAX_SQUARED_ERROR / ratio)

    def _solve(self) -> None:
        products = self._error_products / _trace(self._error_products)[..., None, None].clip(1e-100)
        count = np.minimum(self._count, _MEMORY)[..., None]
        members = products.shape[-1]

        # The errors of forecasts that overlap are alike, so they count as fewer. Far ahead, a
        # channel therefore also goes by the errors on the other channels. Those are in units of
        # its best member's, so that a clear winner stays one.
        overlap = self._group_starts[:, None, None]
        best = _diagonal(products).min(axis=-1, keepdims=True)
        pooled_ratio = np.minimum(_POOLED_COUNT * overlap / (count + 1), _MAX_POOLED_RATIO)
        pooled_weight = pooled_ratio * best * members
        products = products + pooled_weight[..., None] * products.mean(axis=1, keepdims=True)

        independent_count = count / np.sqrt(overlap + 1)
        penalty = self._shrinkage * _diagonal(products) / (independent_count + 1)
        self.weights = _minimum_variance_weights(products, penalty + 1e-12)


def _minimum_variance_weights(products: np.ndarray, penalty: np.ndarray) -> np.ndarray:
    """Return weights that sum to one. The most negative one is dropped until none is left."""
    is_active = np.ones(penalty.shape, bool)
    while True:
        gram = np.where(is_active[..., None] & is_active[..., None, :], products, 0)
        ones = is_active[..., None].astype(float)
        weights = solve_ridge(gram, ones, np.where(is_active, penalty, 1))[..., 0]
        if not (weights < 0).any():
            return weights / weights.sum(axis=-1, keepdims=True)
        is_active &= weights > np.minimum(weights.min(axis=-1, keepdims=True), -1e-300)


def _trace(matrices: np.ndarray) -> np.ndarray:
    return np.einsum("...ii", matrices)


def _diagonal(matrices: np.ndarray) -> np.ndarray:
    return matrices.diagonal(axis1=-2, axis2=-1)
