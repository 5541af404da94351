"""The one generator of test inputs: their values, their padding and their gaps."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from keras_rnnbook._types import Arrays

_Sampler: TypeAlias = Callable[[np.random.Generator, Sequence[int]], np.ndarray]

# Besides NaN, these values often stand for a missing one, and so take other paths through a layer.
MISSING_VALUE_MARKERS = (0, -1, -999)
# The padded time steps in each batch element of `scattered_padding_mask`. No usual stride
# divides this number.
SCATTERED_PADDING_STEPS = 5
_TEXTS = ["a", "b c", "the"]


class Case(NamedTuple):
    """The inputs for one comparison of a step function with its reference.

    Attributes:
        inputs: One array for each input of the step function. Sequences are whole.
        state: The state from which to start, or None for the step function's initial state.
        label: A word for the inputs in an error message, such as "large".
        optional: Whether the inputs may be unsuited to the model. The case is then skipped if the
            reference refuses it or gives no output, and rounding excuses a difference of any size.
            In a required case, rounding excuses only what cancellation does to a small output.
        compares_nans: Whether the inputs are those of the first case with a NaN put in. Then the
            only check is that the NaN comes out wherever it does in the reference.
        keeps_warm_up: Whether the reference gives the time steps of warm-up just as the step
            function does. A model's `call` leaves them out.
    """

    inputs: Arrays
    state: Mapping[str, np.ndarray] | None = None
    label: str = ""
    optional: bool = False
    compares_nans: bool = False
    keeps_warm_up: bool = False

    def __str__(self) -> str:
        shapes = ", ".join(str(x.shape) for x in [*self.inputs, *(self.state or {}).values()])
        return f"{self.label} inputs of shape {shapes}".strip()


class Distribution(NamedTuple):
    """How to sample floating-point inputs, and how to sample integer inputs that are not ids."""

    floats: _Sampler
    integers: _Sampler


def _uniform(low: float, high: float) -> _Sampler:
    return lambda random, shape: random.uniform(low, high, shape)


def _integers(low: int, stop: int) -> _Sampler:
    return lambda random, shape: random.integers(low, stop, shape)


def _from_normal(transform: Callable[[np.ndarray], np.ndarray]) -> _Sampler:
    return lambda random, shape: transform(random.normal(size=shape))


NORMAL = Distribution(_from_normal(np.asarray), _integers(0, 2))
PLUS_MINUS_ONE = Distribution(_uniform(-1.0, 1.0), _integers(-1, 2))
WEIGHTS = Distribution(_uniform(-0.5, 0.5), _integers(0, 1))
WEIGHT_VARIATION = Distribution(_uniform(0.0, 0.1), _integers(0, 1))

# A layer that takes logarithms, say, is defined on only some of these domains.
AROUND_ZERO = Distribution(_uniform(-2.0, 2.0), _integers(0, 2))
FRACTIONS = Distribution(_uniform(0.1, 0.9), _integers(0, 10))
ABOVE_ONE = Distribution(_uniform(1.0, 1000.0), _integers(0, 100))
DOMAINS = (AROUND_ZERO, FRACTIONS, ABOVE_ONE)

# A converted operation may be wrong only at some scale or sign, or on a tie. The keys label cases.
EXTREMES = {
    "large": Distribution(
        floats=_from_normal(lambda z: 30 * z),
        integers=_from_normal(lambda z: np.floor(5 * z)),
    ),
    "small": Distribution(
        floats=_from_normal(lambda z: z / 1000),
        integers=_from_normal(lambda z: np.floor(4 * abs(z))),
    ),
    "positive": Distribution(
        floats=_from_normal(lambda z: 0.5 + 0.4 * np.tanh(z)),
        integers=_from_normal(lambda z: np.ceil(30 * abs(z))),
    ),
    "round": Distribution(
        floats=_from_normal(lambda z: np.round(2 * z) / 2),
        integers=_from_normal(lambda z: np.sign(z) * np.ceil(4 * abs(z))),
    ),
}


def counting_numbers(largest: int) -> Distribution:
    """Return the distribution of the whole numbers from 1 to `largest`, which most layers take."""
    sampler = _integers(1, largest + 1)
    return Distribution(sampler, sampler)


class InputGenerator:
    """Generates arrays of any dtype from a seed, and never touches a shared random generator."""

    def __init__(self, seed: int | Sequence[int] = 0) -> None:
        self._random = np.random.default_rng(seed)

    def sample(
        self,
        shape: Sequence[int],
        dtype: str | np.dtype | tf.DType,
        distribution: Distribution = NORMAL,
        vocabulary_size: int | None = None,
    ) -> np.ndarray:
        """Return an array of random values.

        Args:
            shape: The array's shape.
            dtype: The array's dtype. Text and booleans do not follow `distribution`.
            distribution: The distribution of the numbers.
            vocabulary_size: If given, the values are ids below it, whatever their dtype.
        """
        tf_dtype = tf.as_dtype(dtype)
        if tf_dtype == tf.string:
            return np.asarray(self._random.choice(_TEXTS, shape), object)
        if vocabulary_size:
            if tf_dtype.is_integer:
                vocabulary_size = min(vocabulary_size, int(tf_dtype.max) + 1)
            values = self._random.integers(0, vocabulary_size, shape)
        elif tf_dtype.is_bool:
            values = self._random.integers(0, 2, shape)
        elif tf_dtype.is_integer:
            values = distribution.integers(self._random, shape)
            if tf_dtype.is_unsigned:
                values = abs(values)
        else:
            values = distribution.floats(self._random, shape)
        return np.asarray(values).astype(tf_dtype.as_numpy_dtype)


def ragged_padding_mask(batch_size: int, length: int) -> np.ndarray:
    """Return a `(batch, time)` mask whose batch elements have different numbers of valid steps.

    In turn they are whole, padded on the left and with a hole, padded on the right, and empty.
    """
    time = np.arange(length)
    whole = np.ones(length, bool)
    left_and_hole = (time >= length // 3) & (time != length - 2)
    right = time <= length // 2
    patterns = np.array([whole, left_and_hole, right, ~whole])
    return patterns[np.arange(batch_size) % len(patterns)]


def hop_padding_mask(batch_size: int, length: int, hop: int) -> np.ndarray:
    """Return a `(batch, time)` mask that pads only whole hops, as a stream requires.

    Every batch element but the first is padded on the left, and every other one has a hole.
    """
    mask = np.ones((batch_size, length), bool)
    if length >= 3 * hop:
        mask[1:, :hop] = False
        mask[::2, 2 * hop : 3 * hop] = False
    return mask


def scattered_padding_mask(batch_size: int, valid_steps: int, phase: int) -> np.ndarray:
    """Return a `(batch, time)` mask in which each batch element has `valid_steps` valid steps.

    The batch elements alternate: one is padded on the right, and the next on the left and in
    between. The parity of `phase` says which comes first.
    """
    mask = np.ones((batch_size, valid_steps + SCATTERED_PADDING_STEPS), bool)
    mask[phase % 2 :: 2, valid_steps:] = False
    left_and_holes = [0, 1, 2, valid_steps // 2 + 3, valid_steps + 3]
    mask[(phase + 1) % 2 :: 2, left_and_holes] = False
    return mask


def with_outliers(x: np.ndarray) -> np.ndarray:
    """Return a float sequence with values beyond its range, which a maximum or a minimum shows."""
    odd_factor, even_factor = (1.1, 0.1) if x.min() > 0 else (3, -3)
    is_odd_step = np.indices(x.shape)[1] % 2
    return (x * np.where(is_odd_step, odd_factor, even_factor)).astype(x.dtype)


def with_markers(x: np.ndarray, marker: float) -> np.ndarray:
    """Return a copy of a sequence with a marker of missing values at every other time step."""
    marked = x.copy()
    marked[:, 1::2] = marker
    return marked


def with_one_nan(x: np.ndarray, position: float) -> np.ndarray:
    """Return a copy with one NaN, if it holds floats, at a `position` from 0 to 1 in `x[0]`."""
    gapped = x.copy()
    if x.dtype.kind == "f":
        gapped.flat[round((x[0].size - 1) * position)] = np.nan
    return gapped


def resized(x: np.ndarray, size: int, axis: int) -> np.ndarray:
    """Return an array that is cut, or repeated, to a size along one axis."""
    return x.take(np.arange(size), axis, mode="wrap")
