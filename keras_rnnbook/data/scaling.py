"""The mean and the deviation by which a channel is standardised, in a record or on a stream."""

import numpy as np

from keras_rnnbook.data.arrays import Array, namespace_of

_EARLY_RATE_FACTOR = 3  # Early readings fade faster than in a plain mean, as no guard judged them.


def varies(x: np.ndarray) -> np.ndarray:
    """Return whether each column holds two different numbers."""
    return np.fmax.reduce(x) > np.fmin.reduce(x)


def fixed_moments(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's mean and deviation. For a constant, the latter is its size, or 1."""
    is_constant = ~varies(x)
    largest = np.nanmax(x, axis=0)
    mean = np.where(is_constant, largest, np.nanmean(x, axis=0))
    deviation = np.where(is_constant, np.maximum(abs(largest), 1), np.nanstd(x, axis=0))
    return mean, deviation


def running_rate(count: Array, memory: int) -> Array:
    """Return the weight of the next value in a running mean of `count` values so far.

    It falls from 1 to `1 / memory`.
    """
    early_rate = _EARLY_RATE_FACTOR / (count + _EARLY_RATE_FACTOR)
    return namespace_of(count).maximum(early_rate, 1 / memory)


def running_variance(
    variance: Array, rate: Array, shift: Array | float, new_variance: Array | float
) -> Array:
    """Return a running variance after some new values.

    Args:
        variance: The running variance before them.
        rate: Their weight.
        shift: How far their mean is from the running mean.
        new_variance: Their variance about their own mean.
    """
    return (1 - rate) * (variance + rate * shift**2) + rate * new_variance
