"""What the forecaster's regression reads: lags, seasons, other channels and known inputs."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from keras_rnnbook.online.forecasting.history import History

MOST_PARTNERS = 8
_OWN_LAGS, _CYCLES = 8, 8
OWN_LAGS = slice(1, 1 + _OWN_LAGS)  # their columns
_FADING = 0.85  # of each earlier cycle in a season's profile


class Regressors:
    """For the change of each channel from a step, the origin, to each of `leads` steps after it.

    `partners` are the other channels that each one reads, `(channels, count)`.
    """

    def __init__(
        self, history: History, seasons: Sequence[int], partners: np.ndarray, leads: int
    ) -> None:
        self._history, self._seasons, self._partners = history, seasons, partners
        self._leads = np.arange(1, leads + 1)
        self._own = _pooling(_OWN_LAGS, 3)
        self._other = _pooling(int(np.clip(24 // max(partners.shape[1], 1), 2, 12)), 0)
        known = max(history.known.shape[1], 1)
        self._known = _pooling(int(np.clip(40 // known, 1, 16)), 2 * (known <= 12))

    def __call__(self, origins: np.ndarray) -> np.ndarray:
        """From origins `(count, leads)` or `(count, 1)` to `(count, leads, channels, size)`."""
        history = self._history
        level = history.at(history.values, origins)
        own = self._lags(history.values, origins - 1, self._own) - level[..., None]
        blocks = [level[..., None], own]
        blocks += [self._seasonal(origins, season, level) for season in self._seasons]
        if self._partners.size:
            lags = self._lags(history.values, origins, self._other)
            lags[..., 1:] -= lags[..., :1]
            blocks.append(lags[:, :, self._partners].reshape(*level.shape, -1))
        if history.known.size:
            blocks.append(self._inputs(origins)[:, :, None])
        widths = np.cumsum([0] + [block.shape[-1] for block in blocks])
        found = np.empty((len(origins), len(self._leads), level.shape[-1], widths[-1]))
        for block, start, stop in zip(blocks, widths, widths[1:], strict=False):
            found[..., start:stop] = block
        return found

    def profile(self, latest: np.ndarray, season: int) -> np.ndarray:
        """A fading mean over these steps and those that are whole seasons earlier."""
        history = self._history
        steps = latest[..., None] - season * np.arange(_CYCLES)
        weights = _FADING ** np.arange(_CYCLES) * (
            (steps >= history.oldest) | (steps == latest[..., None])
        )
        values = history.at(history.values, steps)
        return (weights[..., None] * values).sum(axis=-2) / weights.sum(axis=-1, keepdims=True)

    def _seasonal(self, origins: np.ndarray, season: int, level: np.ndarray) -> np.ndarray:
        history, target = self._history, self._history.same_phase(origins, season, self._leads)
        start = target - self._leads
        steps = np.stack([target, start, target - 1, np.minimum(target + 1, origins), start - 1])
        then, began, before, after, earlier = history.at(history.values, steps)
        usual, usual_start = self.profile(steps[:2], season)
        # How far the last few steps have been from the season before.
        recent = self._lags(history.values, np.stack([origins, origins - season]), _MEANS)
        found = [then - began, then - level, before - then, after - then, earlier - began]
        found += [usual - usual_start, usual - then, *np.moveaxis(recent[0] - recent[1], -1, 0)]
        return np.stack(np.broadcast_arrays(*found), axis=-1)

    def _inputs(self, origins: np.ndarray) -> np.ndarray:
        history, targets = self._history, origins + self._leads
        coming = self._lags(history.known, targets, self._known)
        steps = [origins + 0 * targets]
        if self._seasons and history.known.shape[1] <= 12:
            steps += [
                target := self._history.same_phase(origins, self._seasons[-1], self._leads),
                target - self._leads,
            ]
        past = np.moveaxis(history.at(history.known, np.stack(steps)), 0, -1)
        return np.concatenate([coming, past], axis=-1).reshape(*targets.shape, -1)

    def _lags(self, ring: np.ndarray, latest: np.ndarray, pooling: np.ndarray) -> np.ndarray:
        """`(..., channels, columns of the pooling)`."""
        taps = self._history.at(ring, latest[..., None] - np.arange(len(pooling)))
        return taps.swapaxes(-1, -2) @ pooling


@cache
def _pooling(single: int, pooled: int) -> np.ndarray:
    """Takes so many lags singly, and then the means of spans that each double the reach."""
    edges = [*range(single + 1), *(single * 2 ** np.arange(1, pooled + 1))]
    lags = np.arange(edges[-1])[:, None]
    return ((lags >= edges[:-1]) & (lags < edges[1:])) / np.diff(edges)


_MEANS = (np.arange(16)[:, None] < [4, 16]) / np.array([4, 16])


def partners_in(readings: np.ndarray) -> np.ndarray:
    """For each channel, all the others, or those whose changes best foretell its own."""
    channels = readings.shape[1]
    relevance: Any = np.ones((channels, channels))
    if channels > MOST_PARTNERS + 1 and len(readings) > 8:
        changes = np.nan_to_num(np.diff(readings, axis=0))
        changes /= np.linalg.norm(changes, axis=0).clip(1e-300)
        relevance = sum((changes[lag:].T @ changes[:-lag]) ** 2 for lag in range(1, 7))
    np.fill_diagonal(relevance, -1)
    ranked = np.argsort(-relevance, axis=1, kind="stable")
    return np.sort(ranked[:, : min(channels - 1, MOST_PARTNERS)], axis=1)
