"""Combines forecasts by how they have fared."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from keras_rnnbook.data.scaling import running_rate
from keras_rnnbook.online.component import Component, DelayBuffer

_MEMORY = 2000  # steps
_SETTLED, _PAUSE = 100, 4  # After so many steps, the weights are renewed at every fourth.
# In usual squared errors: where an error is large, and the most for which a step counts.
_LARGE, _LARGEST = 1, 100
_POOLING = 200  # independent errors, for which those of the other channels count
_SHRINKAGE = 1.0  # in steps; it draws the weights toward those that ignore how the errors correlate


class Blend(Component):
    """The weighted mean with the least squared error (Bates and Granger 1969).

    Each channel has weights of its own for 1, 2 to 3, 4 to 7, … steps ahead.
    """

    keys: ClassVar = {
        "products": "products",
        "count": "count",
        "weights": "weights",
        "steps": "steps",
    }

    def __init__(self, forecasts: int, horizon: int, channels: int, head_start: float = 0) -> None:
        """The others must outdo the first forecast by `head_start` steps' worth of error."""
        self._shrinkage = _SHRINKAGE + head_start * (np.arange(forecasts) > 0)
        self.made = DelayBuffer(horizon, (forecasts, horizon, channels))
        self._starts = 2 ** np.arange(horizon.bit_length()) - 1
        self._sizes = np.diff(self._starts, append=horizon)
        groups = len(self._starts), channels
        self.products, self.count = np.zeros((*groups, forecasts, forecasts)), np.zeros(groups)
        self.weights = np.full((*groups, forecasts), 1 / forecasts)
        self.steps = np.array(0)

    def parts(self) -> Mapping[str, Component]:
        return {"made/": self.made}

    def __call__(self, forecasts: np.ndarray, reading: np.ndarray) -> np.ndarray:
        """Scores what was forecast for `reading`, and blends `(forecasts, horizon, channels)`."""
        leads = np.arange(forecasts.shape[1])
        due = self.made.held[0, -(leads + 1), :, leads]
        self._score((due - reading).swapaxes(1, 2))
        self.made(forecasts[None, None])
        self.steps = np.array(self.steps + 1)
        weights = np.moveaxis(self.weights.repeat(self._sizes, axis=0), -1, 0)
        return forecasts[0] + (weights * (forecasts - forecasts[0])).sum(axis=0)

    def _score(self, errors: np.ndarray) -> None:
        """`errors` is `(horizon, channels, forecasts)`."""
        known = ~np.isnan(errors).any(axis=-1)
        if not known.any():
            return
        errors = np.where(known[..., None], errors, 0)
        share = np.add.reduceat(known, self._starts) / self._sizes[:, None]
        products = np.add.reduceat(errors[..., None] * errors[..., None, :], self._starts)
        products /= np.maximum(share * self._sizes[:, None], 1)[..., None, None]
        usual, size = (np.einsum("...ii", x) for x in (self.products, products))
        # As under Huber's loss, a large error counts by its size and not by its square.
        ratio = np.where((usual > 0) & (self.count > 5), size / np.maximum(usual, 1e-100), 0)
        ratio = np.maximum(ratio, _LARGE)
        products *= np.minimum(np.sqrt(_LARGE / ratio), _LARGEST / ratio)[..., None, None]
        rate = share * running_rate(self.count, _MEMORY)
        self.products = self.products + rate[..., None, None] * (products - self.products)
        self.count = self.count + share
        if (self.count[share > 0] < _SETTLED).any() or self.steps % _PAUSE == 0:
            self._reweigh()

    def _reweigh(self) -> None:
        total = np.einsum("...ii", self.products)[..., None, None].clip(1e-100)
        products, count = self.products / total, np.minimum(self.count, _MEMORY)[..., None]
        # The errors of forecasts that overlap are alike, so they count as fewer. Far ahead, a
        # channel therefore also goes by how the forecasts have fared on the others.
        overlap = self._starts[:, None, None]
        # In units of its best one, so that a clear winner stays one.
        best = np.einsum("...ii->...i", products).min(axis=-1, keepdims=True)
        borrowed = np.minimum(_POOLING * overlap / (count + 1), 4) * best * products.shape[-1]
        products = products + borrowed[..., None] * products.mean(axis=1, keepdims=True)
        squares = np.einsum("...ii->...i", products)
        loading = self._shrinkage * squares / (count / np.sqrt(overlap + 1) + 1)
        identity = np.eye(squares.shape[-1])
        matrix = products + (loading + 1e-12)[..., None] * identity
        active = np.ones(squares.shape, bool)
        while True:  # Each round drops the most negative weight.
            kept = np.where(active[..., None] & active[..., None, :], matrix, identity)
            weights = np.linalg.solve(kept, active[..., None].astype(float))[..., 0]
            if not (weights < 0).any():
                break
            active &= weights > np.minimum(weights.min(axis=-1, keepdims=True), -1e-300)
        self.weights = weights / weights.sum(axis=-1, keepdims=True)
