"""Array operations on signals of shape `(time, channels)`."""

from collections.abc import Sequence
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from keras_rnnbook.data.scaling import fixed_moments

Pair: TypeAlias = tuple[np.ndarray, np.ndarray]  # inputs and outputs of one length

MAX_FLOAT32_OFFSET = 1000  # times a channel's standard deviation
# Whitening does not amplify a direction whose variance is below these, as it is only rounding.
_MIN_RELATIVE_VARIANCE = 1e-8
_MIN_VARIANCE = 1e-16


def concatenate_parts(parts: Sequence[Pair]) -> Pair:
    """Return the inputs and the outputs of all the parts, each joined along the first axis."""
    inputs = np.concatenate([u for u, _ in parts])
    outputs = np.concatenate([y for _, y in parts])
    return inputs, outputs


def count_steps(parts: Sequence[Pair]) -> int:
    """Return the number of time steps in all the parts."""
    return sum(len(y) for _, y in parts)


def needs_float64(parts: Sequence[Pair]) -> bool:
    """Return whether float32 would lose a small signal on a large offset."""
    for x in concatenate_parts(parts):
        has_values = ~np.isnan(x).all(axis=0)
        mean, deviation = fixed_moments(x[:, has_values])
        if (abs(mean) > MAX_FLOAT32_OFFSET * deviation).any():
            return True
    return False


def slices_between(gaps: np.ndarray) -> list[slice]:
    """Return the spans of time steps in which no channel of the flags `gaps` is set."""
    boundaries = [-1, *np.flatnonzero(gaps.any(axis=1)), len(gaps)]
    return [slice(left + 1, right) for left, right in pairwise(boundaries) if right > left + 1]


def interpolate_gaps(x: np.ndarray) -> np.ndarray:
    """Return a copy with straight lines through the NaN of each channel that has any value."""
    filled = x.copy()
    steps = np.arange(len(x))
    for channel in filled.T:
        gaps = np.isnan(channel)
        if not gaps.all():
            channel[gaps] = np.interp(steps[gaps], steps[~gaps], channel[~gaps])
    return filled


def fill_gaps(x: np.ndarray) -> np.ndarray:
    """Return a copy with its gaps interpolated, and zeros in a channel that has no value."""
    return np.nan_to_num(interpolate_gaps(x))


def cut_runs(u: np.ndarray, y: np.ndarray, origins: np.ndarray, length: int) -> Pair:
    """Return `length` steps of `u` and `y` from each origin, as `(origins, length, channels)`.

    Past the end of the record, the inputs keep their last value and the outputs are NaN.
    """
    steps = origins[:, None] + np.arange(length)
    clipped = np.minimum(steps, len(y) - 1)
    is_recorded = (steps == clipped)[..., None]
    return u[clipped], np.where(is_recorded, y[clipped], np.nan)


def values_before(x: np.ndarray, origins: np.ndarray, count: int) -> np.ndarray:
    """Return the `count` values before each origin, newest first, as `(origins, count, channels)`.

    They are NaN before the start of the record.
    """
    steps = origins[:, None] - 1 - np.arange(count)
    return np.where(steps[..., None] >= 0, x[steps.clip(0)], np.nan)


def stack_lags(x: np.ndarray, steps: np.ndarray, lags: np.ndarray) -> np.ndarray:
    """Return `x[step - lag]` as a matrix `(steps, lags * channels)`.

    Before its start, the record is taken to have stood still at its first value.
    """
    return x[(steps[:, None] - lags).clip(0)].reshape(len(steps), len(lags) * x.shape[1])


def convolve_lags(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return `stack_lags(...) @ weights` for all steps and lags from 0, without that matrix."""
    steps = np.arange(len(x))
    channels = x.shape[1]
    total = np.zeros((len(x), *weights.shape[1:]))
    for lag in range(len(weights) // max(channels, 1)):
        total += x[(steps - lag).clip(0)] @ weights[lag * channels : (lag + 1) * channels]
    return total


def covariance(x: np.ndarray) -> np.ndarray:
    """Return the covariance matrix of the channels."""
    centred = x - x.mean(axis=0)
    return centred.T @ centred / len(centred)


def whitening_matrix(x: np.ndarray) -> np.ndarray:
    """Return the matrix `w` for which `x @ w` has uncorrelated channels of unit variance."""
    variances, directions = np.linalg.eigh(covariance(x))
    floor = _MIN_RELATIVE_VARIANCE * variances.max() + _MIN_VARIANCE
    return directions / np.sqrt(np.maximum(variances, floor))
