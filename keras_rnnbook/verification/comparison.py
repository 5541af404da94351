"""The one comparison of two results, with its tolerance and its allowance for rounding.

An output may differ from the expected one by a share of that one's largest value. A chaotic
network amplifies rounding beyond any such tolerance. So a larger difference is excused if the
expected output itself moves about as far when the inputs and the weights move by one rounding.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Arrays
from keras_rnnbook.verification.inspection import layers_of

FULL_PRECISION_TOLERANCE = 1e-4
_FLOAT16_TOLERANCE = 2e-2
_BFLOAT16_TOLERANCE = 1e-1
# The relative size of one rounding.
_FULL_PRECISION_ROUNDING = 2e-7
_HALF_PRECISION_ROUNDING = 4e-3
# A correct computation may be off by the effect of this many roundings of its inputs.
_ROUNDINGS_ALLOWED = 32
_PERTURBED_RUNS = 3
_TEXT_KINDS = "OSU"  # NumPy's codes for the dtypes that hold strings


class Perturbation:
    """Moves floating-point numbers by about one rounding, at random.

    Args:
        tolerance: The `default_tolerance` of the computation, which says what its precision is.
    """

    def __init__(self, tolerance: float) -> None:
        is_half_precision = tolerance >= _FLOAT16_TOLERANCE
        self._size = _HALF_PRECISION_ROUNDING if is_half_precision else _FULL_PRECISION_ROUNDING
        self._random = np.random.default_rng(0)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        if not tf.as_dtype(x.dtype).is_floating:
            return x
        factors = 1 + self._random.uniform(-1, 1, x.shape) * self._size
        return np.asarray(x * factors, x.dtype)


# Computes the expected outputs again, from inputs and weights that it has perturbed.
PerturbedRun: TypeAlias = Callable[[Perturbation], Arrays]


class Comparison(NamedTuple):
    """The result of `compare`.

    Attributes:
        mismatch: The index of the first output that differs, or None if they all agree.
        error: That output's difference as a share of its magnitude. If they all agree, it is the
            largest such share, apart from those that only rounding excuses.
    """

    mismatch: int | None
    error: float


def compare(
    actual: Arrays,
    expected: Arrays,
    tolerance: float,
    rounding: Callable[[], Sequence[float]] | None = None,
    min_magnitudes: Sequence[float] | None = None,
) -> Comparison:
    """Compare outputs with the expected ones, wherever those are finite.

    Args:
        actual: The outputs to judge.
        expected: As many outputs, which are taken for correct.
        tolerance: The difference allowed, as a share of each expected output's magnitude.
        rounding: Returns the further difference that each output is allowed. It is costly, so it
            is called only if an output is beyond the tolerance.
        min_magnitudes: For each output, the least magnitude by which to judge it.
    """
    largest_error = 0.0
    allowances = None
    for index, (actual_output, expected_output) in enumerate(zip(actual, expected, strict=True)):
        scale = magnitude(expected_output)
        if min_magnitudes is not None:
            scale = max(scale, min_magnitudes[index])
        difference = max_difference(actual_output, expected_output)
        error = difference / (scale or 1)
        if difference <= tolerance * scale:
            largest_error = max(largest_error, error)
            continue
        if rounding is None or actual_output.shape != expected_output.shape:
            return Comparison(index, error)
        if allowances is None:
            allowances = rounding()
        if difference > tolerance * scale + allowances[index]:
            return Comparison(index, error)
    return Comparison(None, largest_error)


def outputs_agree(
    actual: Arrays, expected: Arrays, tolerance: float, perturbed_run: PerturbedRun | None = None
) -> bool:
    """Return whether outputs agree, with an allowance for rounding if `perturbed_run` is given."""
    if [y.shape for y in actual] != [y.shape for y in expected]:
        return False

    def rounding() -> list[float]:
        if perturbed_run is None:
            return [0.0] * len(expected)
        return rounding_allowances(expected, perturbed_run, tolerance)

    return compare(actual, expected, tolerance, rounding).mismatch is None


def rounding_allowances(
    expected: Arrays, perturbed_run: PerturbedRun, tolerance: float
) -> list[float]:
    """Return how far rounding alone may move each output, at the precision of `tolerance`."""
    perturb = Perturbation(tolerance)
    largest_moves = [0.0] * len(expected)
    for _ in range(_PERTURBED_RUNS):
        moves = map(max_difference, perturbed_run(perturb), expected)
        largest_moves = list(map(max, largest_moves, moves))
    return [_ROUNDINGS_ALLOWED * move for move in largest_moves]


def default_tolerance(layer: object, dtypes: Iterable[str] = ()) -> float:
    """Return the tolerance for the least precise of `dtypes` and of those that a layer uses."""
    used = {*dtypes, *(part.compute_dtype for part in layers_of(layer))}
    if "bfloat16" in used:
        return _BFLOAT16_TOLERANCE
    if "float16" in used:
        return _FLOAT16_TOLERANCE
    return FULL_PRECISION_TOLERANCE


def max_difference(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the largest absolute difference where `expected` is finite.

    It is infinite if the shapes differ, if texts differ, or if `actual` is not finite there.
    """
    if actual.shape != expected.shape:
        return np.inf
    if is_text(expected):
        return 0.0 if np.array_equal(actual, expected) else np.inf
    exact_dtype = complex if expected.dtype.kind == "c" else float
    actual = actual.astype(exact_dtype)
    expected = expected.astype(exact_dtype)
    finite = np.isfinite(expected)
    differences = abs(actual[finite] - expected[finite])
    return float(np.nan_to_num(differences, nan=np.inf, posinf=np.inf).max(initial=0))


def magnitude(x: np.ndarray) -> float:
    """Return the largest finite absolute value in an array, or zero for text."""
    return 0.0 if is_text(x) else max_difference(np.zeros_like(x), x)


def is_text(x: np.ndarray) -> bool:
    """Return whether an array holds strings."""
    return x.dtype.kind in _TEXT_KINDS


def is_finite(x: np.ndarray) -> bool:
    """Return whether an array of any dtype is free of NaN and infinity."""
    return x.dtype.kind != "f" or bool(np.isfinite(x).all())


def to_arrays(outputs: object) -> Arrays:
    """Return a layer's nested outputs as a flat list of arrays, zero where Keras masks them."""
    arrays = []
    for output in keras.tree.flatten(outputs):
        if output is None:
            continue
        array = np.array(output.to_tensor() if isinstance(output, tf.RaggedTensor) else output)
        mask = _compat.get_mask(output)
        if mask is not None and tuple(mask.shape) == array.shape[: len(mask.shape)]:
            array[~np.asarray(mask, bool)] = 0
        arrays.append(array)
    return arrays
