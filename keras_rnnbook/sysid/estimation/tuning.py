"""Chooses the noise that a model's Kalman filter assumes, by the forecasts that it starts."""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np

from keras_rnnbook.sysid.estimation import subspace
from keras_rnnbook.sysid.prediction.network import FilteredNetwork, cut
from keras_rnnbook.sysid.preparation.records import Pair

_STARTS, _AHEAD = 32, 128
_LEAST_NOISE = 1e-6  # Below it, float32 loses the filter's covariance.


@np.errstate(all="ignore")
def tune_filter(
    network: FilteredNetwork, parts: Sequence[Pair], horizon: int, x: np.ndarray, after: np.ndarray
) -> None:
    """`x` are states that the model passes through, and `after` those that follow them."""
    measured = np.concatenate([~np.isnan(y).all(axis=1) for _, y in parts])
    gap = math.ceil(len(measured) / measured.sum())
    longest = max(len(y) for _, y in parts)
    history = max(min(network.warmup * math.ceil(gap / 4), longest // 2), network.lags)
    ahead = min(max(min(horizon, _AHEAD), 2 * gap), longest - history)
    places = [(u, y, np.arange(len(y) - history - ahead // 2)) for u, y in parts]
    stride = math.ceil(sum(len(t) for *_, t in places) / _STARTS)
    windows = [cut(u, y, t[::stride], history + ahead) for u, y, t in places if len(t)]
    u, y = (
        np.concatenate(z)[:: len(windows) // (2 * _STARTS) + 1] for z in zip(*windows, strict=True)
    )
    scored = ~np.isnan(y[:, history:])
    # The first steps count most, but every doubling of the distance as much as the one before.
    weights = (scored / np.arange(1, ahead + 1)[:, None]).astype(float)

    def errors(*noises: np.ndarray) -> np.ndarray:
        for variable, value in zip(network.noises, noises, strict=True):
            variable.assign(value.astype(network.dtype))
        start = network.filtered(u[:, :history], y[:, :history])[:, -1]
        squares = np.where(scored, network.run(start, u[:, history:]) - y[:, history:], 0) ** 2
        mean = np.sum(weights * squares, axis=(0, 1)) / weights.sum(axis=(0, 1)).clip(1e-9)
        return np.nan_to_num(mean, nan=1e30).clip(_LEAST_NOISE, 1e30)

    prior = x.T @ x / len(x) + 1e-6 * np.eye(x.shape[1])
    # Disturbances move the states either as the inputs do, or in all directions alike.
    centred = np.c_[x, np.ones(len(x))]
    shapes = subspace.covariance(after - centred @ subspace.ridge(centred, after)), prior
    noise = errors(prior, 1e-5 * prior, np.full(y.shape[2], 1e-2)).clip(max=1)
    trials = [
        (prior, share * noise.mean() * shape, factor * noise)
        for shape, share, factor in product(shapes, (1e-4, 1e-2, 1), (1, 0.03))
    ]
    errors(*min(trials, key=lambda noises: errors(*noises).sum()))
