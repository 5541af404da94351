"""What the forecaster's regression reads: lags, seasons, other channels and known inputs."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from keras_rnnbook.online.forecasting.history import History, same_phase_steps

_OWN_LAGS = 8
_OWN_POOLED_SPANS = 3
OWN_LAG_COLUMNS = slice(1, 1 + _OWN_LAGS)

# The more partners or known inputs there are, the fewer lags each one gets.
_MAX_PARTNERS = 8
_TOTAL_PARTNER_LAGS = 24
_PARTNER_LAG_RANGE = 2, 12
_TOTAL_KNOWN_LAGS = 40
_KNOWN_LAG_RANGE = 1, 16
_KNOWN_POOLED_SPANS = 2
_FEW_KNOWN_INPUTS = 12  # Only up to so many get pooled lags and seasonal regressors.

_RELEVANCE_LAGS = 6  # over which one channel's changes may predict another's
_MIN_RELEVANCE_STEPS = 9

_PROFILE_CYCLES = 8
_PROFILE_DECAY = 0.85  # the weight of a cycle, relative to the next one

# As a pooling matrix, this gives the means of the last 4 and the last 16 time steps.
_RECENT_SPANS = np.array([4, 16])
_RECENT_MEANS = (np.arange(_RECENT_SPANS.max())[:, None] < _RECENT_SPANS) / _RECENT_SPANS


class Regressors:
    """Reads the regressors for each channel's change from an origin to each lead after it.

    An origin is the time step at which a forecast is made, and a lead is how far it looks ahead.

    Args:
        seasons: Their lengths in time steps, with the longest last.
        partners: The other channels that each channel reads, `(channels, count)`.
        leads: How many time steps ahead to forecast.
        known_inputs: How many known inputs there are.
    """

    def __init__(
        self, seasons: Sequence[int], partners: np.ndarray, leads: int, known_inputs: int
    ) -> None:
        self._seasons = seasons
        self._partners = partners
        self._leads = np.arange(1, leads + 1)
        self._own_pooling = _pooling_matrix(_OWN_LAGS, _OWN_POOLED_SPANS)

        partner_lags = _TOTAL_PARTNER_LAGS // max(partners.shape[1], 1)
        self._partner_pooling = _pooling_matrix(int(np.clip(partner_lags, *_PARTNER_LAG_RANGE)), 0)

        known_lags = int(np.clip(_TOTAL_KNOWN_LAGS // max(known_inputs, 1), *_KNOWN_LAG_RANGE))
        known_spans = _KNOWN_POOLED_SPANS if known_inputs <= _FEW_KNOWN_INPUTS else 0
        self._known_pooling = _pooling_matrix(known_lags, known_spans)

    def __call__(self, history: History, origins: np.ndarray) -> np.ndarray:
        """Return `(samples, leads, channels, regressors)`.

        Args:
            history: The feed so far.
            origins: `(samples, leads)`, or `(samples, 1)` if all leads share their origin.
        """
        level = history.values_at(origins)
        own_lags = _pooled_lags(history.values_at, origins - 1, self._own_pooling)
        blocks = [level[..., None], own_lags - level[..., None]]
        for season in self._seasons:
            blocks.append(self._seasonal_block(history, origins, season, level))
        if self._partners.size:
            lags = _pooled_lags(history.values_at, origins, self._partner_pooling)
            lags[..., 1:] -= lags[..., :1]
            blocks.append(lags[:, :, self._partners].reshape(*level.shape, -1))
        if history.known_inputs:
            blocks.append(self._known_block(history, origins)[:, :, None])

        # Assigning broadcasts the blocks that are the same for each lead or each channel.
        width = sum(block.shape[-1] for block in blocks)
        regressors = np.empty((len(origins), len(self._leads), history.channels, width))
        start = 0
        for block in blocks:
            stop = start + block.shape[-1]
            regressors[..., start:stop] = block
            start = stop
        return regressors

    def _seasonal_block(
        self, history: History, origins: np.ndarray, season: int, level: np.ndarray
    ) -> np.ndarray:
        """Return how the feed moved around the same forecast, made whole seasons earlier."""
        past_targets = same_phase_steps(origins, self._leads, season)
        past_origins = past_targets - self._leads
        following = np.minimum(past_targets + 1, origins)
        steps = np.stack(
            [past_targets, past_origins, past_targets - 1, following, past_origins - 1]
        )
        at_target, at_origin, before_target, after_target, before_origin = history.values_at(steps)
        profile_at_target, profile_at_origin = seasonal_profile(history, steps[:2], season)
        recent_means, means_a_season_ago = _pooled_lags(
            history.values_at, np.stack([origins, origins - season]), _RECENT_MEANS
        )
        columns = [
            at_target - at_origin,
            at_target - level,
            before_target - at_target,
            after_target - at_target,
            before_origin - at_origin,
            profile_at_target - profile_at_origin,
            profile_at_target - at_target,
            *np.moveaxis(recent_means - means_a_season_ago, -1, 0),
        ]
        return np.stack(np.broadcast_arrays(*columns), axis=-1)

    def _known_block(self, history: History, origins: np.ndarray) -> np.ndarray:
        """Return the known inputs up to each target, at its origin, and whole seasons earlier."""
        targets = origins + self._leads
        up_to_targets = _pooled_lags(history.known_at, targets, self._known_pooling)
        past_steps = [np.broadcast_to(origins, targets.shape)]
        if self._seasons and history.known_inputs <= _FEW_KNOWN_INPUTS:
            past_targets = same_phase_steps(origins, self._leads, self._seasons[-1])
            past_steps += [past_targets, past_targets - self._leads]
        past = np.moveaxis(history.known_at(np.stack(past_steps)), 0, -1)
        return np.concatenate([up_to_targets, past], axis=-1).reshape(*targets.shape, -1)


def seasonal_profile(history: History, steps: np.ndarray, season: int) -> np.ndarray:
    """Return a fading mean of the values at these time steps, and whole seasons before them."""
    cycles = np.arange(_PROFILE_CYCLES)
    in_phase = steps[..., None] - season * cycles
    is_used = (in_phase >= history.oldest) | (cycles == 0)
    weights = _PROFILE_DECAY**cycles * is_used
    weighted = weights[..., None] * history.values_at(in_phase)
    return weighted.sum(axis=-2) / weights.sum(axis=-1, keepdims=True)


def choose_partners(readings: np.ndarray) -> np.ndarray:
    """Return the other channels that each channel is to read, `(channels, count)`.

    They are all the others, or among many, those whose changes best predict the channel's.
    """
    channels = readings.shape[1]
    relevance = np.ones((channels, channels))
    if channels > _MAX_PARTNERS + 1 and len(readings) >= _MIN_RELEVANCE_STEPS:
        changes = np.nan_to_num(np.diff(readings, axis=0))
        changes /= np.linalg.norm(changes, axis=0).clip(1e-300)
        relevance = np.zeros((channels, channels))
        for lag in range(1, _RELEVANCE_LAGS + 1):
            relevance += (changes[lag:].T @ changes[:-lag]) ** 2
    np.fill_diagonal(relevance, -1)
    ranked = np.argsort(-relevance, axis=1, kind="stable")
    return np.sort(ranked[:, : min(channels - 1, _MAX_PARTNERS)], axis=1)


def _pooled_lags(
    read: Callable[[np.ndarray], np.ndarray], steps: np.ndarray, pooling: np.ndarray
) -> np.ndarray:
    """Pool what `read` gives at and before these time steps, to `(..., channels, columns)`."""
    lagged = read(steps[..., None] - np.arange(len(pooling)))
    return lagged.swapaxes(-1, -2) @ pooling


@cache
def _pooling_matrix(single_lags: int, pooled_spans: int) -> np.ndarray:
    """Return `(lags, columns)`: some lags singly, then means of spans that double the reach."""
    edges = [*range(single_lags + 1), *(single_lags * 2 ** np.arange(1, pooled_spans + 1))]
    lags = np.arange(edges[-1])[:, None]
    is_in_span = (lags >= edges[:-1]) & (lags < edges[1:])
    return is_in_span / np.diff(edges)
