"""The arithmetic of int8 weights, which is the same in each format.

A product `x @ matrix` becomes `((x - mean) * gain) @ integers * scale + bias`. The calibrated mean
and gain bring the channels of `x` to a common size. The file then rounds each such vector to 8
bits, in steps that follow from its own largest value. A step size that the calibration had fixed
would clip whatever exceeds the samples, and one for a whole tensor would tie the result to the
chunk and to the other batch elements.
"""

from typing import NamedTuple

import numpy as np

# -128 is left out, so that the range is symmetric.
LARGEST_INTEGER = 127
# With fewer rows or columns, the float32 vectors beside a matrix outweigh what int8 saves.
SMALLEST_SIDE = 3


class ChannelStatistics:
    """The running mean and standard deviation of each channel of a product's input."""

    def __init__(self, channels: int) -> None:
        self.mean = np.zeros(channels)
        self._count = 0
        self._squared_deviations = np.zeros(channels)

    @property
    def deviation(self) -> np.ndarray:
        """The standard deviations, which are zero before the first vector."""
        return np.sqrt(self._squared_deviations / max(self._count, 1))

    def update(self, values: np.ndarray) -> None:
        """Take in those vectors along the last axis that are finite."""
        vectors = values.reshape(-1, len(self.mean))
        vectors = vectors[np.isfinite(vectors).all(axis=1)].astype(np.float64)
        if not len(vectors):
            return
        # This is Welford's update, which keeps a small deviation beside a large mean.
        self._count += len(vectors)
        from_old_mean = vectors - self.mean
        self.mean = self.mean + from_old_mean.sum(axis=0) / self._count
        self._squared_deviations += abs((from_old_mean * (vectors - self.mean)).sum(axis=0))


class Int8Matrix(NamedTuple):
    """A matrix as `integers * scale`, with one scale for each column."""

    integers: np.ndarray
    scale: np.ndarray


class Int8Product(NamedTuple):
    """The constants of `((x - mean) * gain) @ matrix + bias`.

    Attributes:
        mean, gain: One float32 for each input channel.
        matrix: `(inputs, outputs)`.
        bias: What the mean adds to each output. It is float64 until the layer's bias has joined it.
    """

    mean: np.ndarray
    gain: np.ndarray
    matrix: Int8Matrix
    bias: np.ndarray


def is_quantizable(weight: np.ndarray) -> bool:
    """Return whether a constant is a finite float32 matrix that int8 makes smaller."""
    is_matrix = weight.dtype == np.float32 and weight.ndim == 2
    return is_matrix and min(weight.shape) >= SMALLEST_SIDE and bool(np.isfinite(weight).all())


def quantize_matrix(matrix: np.ndarray) -> Int8Matrix:
    """Round a matrix to int8, such that the largest value of each column is exact."""
    scale = (abs(matrix).max(axis=0) / LARGEST_INTEGER).astype(np.float32)
    scale[scale < np.finfo(np.float32).tiny] = 1  # LiteRT refuses a scale of zero.
    return Int8Matrix(np.round(matrix / scale).astype(np.int8), scale)


def quantize_product(matrix: np.ndarray, inputs: ChannelStatistics) -> Int8Product:
    """Return the int8 form of `x @ matrix`, for inputs with these statistics."""
    matrix = matrix.astype(np.float64)
    mean = inputs.mean.astype(np.float32)
    gain = _balancing_gain(np.sqrt(np.mean(matrix**2, axis=1)), inputs.deviation)
    balanced = matrix / np.where(gain > 0, gain, np.inf)[:, None]
    return Int8Product(mean, gain, quantize_matrix(balanced), mean @ matrix)


def _balancing_gain(weight_size: np.ndarray, deviation: np.ndarray) -> np.ndarray:
    """Return the gains that give each input channel the same size as its row of weights.

    Both are rounded to 8 bits, so they share the differences between the channels evenly.
    """
    effect = weight_size * deviation
    # A channel that hardly moves in the samples may do so later, and must not drown the rest then.
    least_effect = np.median(effect[effect > 0]) if effect.any() else 1.0
    return (weight_size / np.sqrt(np.maximum(effect, least_effect))).astype(np.float32)
