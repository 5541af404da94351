"""Chooses the noise that a model's Kalman filter assumes, by the forecasts that it starts."""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from keras_rnnbook.sysid.estimation.subspace import regress
from keras_rnnbook.sysid.prediction.network import StateSpaceNetwork
from keras_rnnbook.sysid.preparation.signals import Pair, concatenate_parts, covariance, cut_runs

_FORECASTS = 32  # about how many judge each choice
_MAX_STEPS_AHEAD = 128
_STEPS_PER_READING = 4  # that the network's usual warm-up allows for. Sparser outputs need more.
_MIN_VARIANCE = 1e-6  # Below it, float32 loses the filter's covariance.
_DIVERGED_ERROR = 1e30
_MIN_TOTAL_WEIGHT = 1e-9  # for an output that is measured in none of the forecasts
# The first guess, whose forecast errors set the scale of the choices.
_FIRST_PROCESS_NOISE = 1e-5  # times the prior
_FIRST_MEASUREMENT_NOISE = 1e-2
# The choices, as multiples of the first guess's mean squared error.
_PROCESS_NOISES = (1e-4, 1e-2, 1)
_MEASUREMENT_NOISES = (1, 0.03)


class _Noises(NamedTuple):
    """The covariances that a filter assumes, in the order of `filter_noises`."""

    prior: np.ndarray
    process: np.ndarray
    measurement: np.ndarray


@np.errstate(all="ignore")
def tune_filter(
    network: StateSpaceNetwork,
    parts: Sequence[Pair],
    horizon: int,
    states: np.ndarray,
    next_states: np.ndarray,
) -> None:
    """Give the filter the noises that lead to the best forecasts of these parts.

    `states` are some that the model passes through, and `next_states` those that follow them.
    """
    u, y, history_steps = _forecast_windows(network, parts, horizon)
    past_u, future_u = np.split(u, [history_steps], axis=1)
    past_y, future_y = np.split(y, [history_steps], axis=1)
    is_measured = ~np.isnan(future_y)
    # The first steps count most, but every doubling of the distance as much as the one before.
    weights = is_measured / np.arange(1, future_y.shape[1] + 1)[:, None]
    total_weight = weights.sum(axis=(0, 1)).clip(_MIN_TOTAL_WEIGHT)

    def squared_errors(noises: _Noises) -> np.ndarray:
        """Return the weighted mean squared error of each output's forecasts."""
        _assign_noises(network, noises)
        final_states = network.run_filter(past_u, past_y)[:, -1]
        errors = np.where(is_measured, network.run(final_states, future_u) - future_y, 0)
        mean = np.sum(weights * errors**2, axis=(0, 1)) / total_weight
        return np.nan_to_num(mean, nan=_DIVERGED_ERROR).clip(_MIN_VARIANCE, _DIVERGED_ERROR)

    prior = states.T @ states / len(states) + _MIN_VARIANCE * np.eye(states.shape[1])
    first_guess = _Noises(
        prior, _FIRST_PROCESS_NOISE * prior, np.full(network.output_count, _FIRST_MEASUREMENT_NOISE)
    )
    variance = squared_errors(first_guess).clip(max=1)
    # Disturbances move the states either as the inputs do, or in all directions alike.
    regressors = np.c_[states, np.ones(len(states))]
    moved_by_inputs = next_states - regressors @ regress(regressors, next_states)
    shapes = covariance(moved_by_inputs), prior
    choices = [
        _Noises(prior, process * variance.mean() * shape, measurement * variance)
        for shape, process, measurement in product(shapes, _PROCESS_NOISES, _MEASUREMENT_NOISES)
    ]
    _assign_noises(network, min(choices, key=lambda noises: squared_errors(noises).sum()))


def _forecast_windows(
    network: StateSpaceNetwork, parts: Sequence[Pair], horizon: int
) -> tuple[np.ndarray, np.ndarray, int]:
    """Return windows of `u` and of `y`, and how many of their first steps are history."""
    is_measured = np.concatenate([~np.isnan(y).all(axis=1) for _, y in parts])
    reading_interval = math.ceil(len(is_measured) / is_measured.sum())
    longest = max(len(y) for _, y in parts)
    warmup = network.warmup * math.ceil(reading_interval / _STEPS_PER_READING)
    history_steps = max(min(warmup, longest // 2), network.lags)
    steps_ahead = max(min(horizon, _MAX_STEPS_AHEAD), 2 * reading_interval)
    steps_ahead = min(steps_ahead, longest - history_steps)

    # At least half of each forecast lies within its part.
    starts_of_parts = [np.arange(len(y) - history_steps - steps_ahead // 2) for _, y in parts]
    stride = math.ceil(sum(map(len, starts_of_parts)) / _FORECASTS)
    windows = []
    for (u, y), starts in zip(parts, starts_of_parts, strict=True):
        if len(starts):
            windows.append(cut_runs(u, y, starts[::stride], history_steps + steps_ahead))
    # Each part gives at least one window, which is too many if the parts are many.
    thinning = len(windows) // (2 * _FORECASTS) + 1
    u, y = concatenate_parts(windows)
    return u[::thinning], y[::thinning], history_steps


def _assign_noises(network: StateSpaceNetwork, noises: _Noises) -> None:
    for variable, value in zip(network.filter_noises, noises, strict=True):
        variable.assign(value.astype(network.dtype))
