"""The mean and the spread by which a channel is standardised: of a record, or as a stream goes."""

from typing import Any

import numpy as np

from keras_rnnbook.data.arrays import Array, namespace_of


def varies(x: np.ndarray) -> np.ndarray:
    """For each column, whether it holds two different numbers."""
    return np.fmax.reduce(x) > np.fmin.reduce(x)


def fixed_moments(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the deviation of each column. A constant one gets its size for the latter."""
    constant, top = ~varies(x), np.nanmax(x, axis=0)
    mean = np.where(constant, top, np.nanmean(x, axis=0))
    return mean, np.where(constant, np.maximum(abs(top), 1), np.nanstd(x, axis=0))


def running_rate(count: Array, memory: int) -> Array:
    """Early readings fade faster than in a plain mean, as no guard can judge them."""
    return namespace_of(count).maximum(3 / (count + 3), 1 / memory)


def running_variance(variance: Array, rate: Array, shift: Any, spread: Any) -> Array:
    """After readings whose mean is `shift` from the old one, and whose variance is `spread`."""
    return (1 - rate) * (variance + rate * shift**2) + rate * spread
