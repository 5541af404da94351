"""Levenberg–Marquardt: Gauss–Newton steps, damped towards gradient descent until the cost falls."""

import math
from collections.abc import Callable, Iterator
from numbers import Real
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
import tensorflow as tf

WeightDecay: TypeAlias = float | Literal["evidence"]

MAX_WEIGHTS = 2000  # Each iteration solves a system of that size.
# The evidence is misleading far from a minimum, where it can shrink a network to a linear model.
# So the decay starts at a value that suits data of unit scale, and moves by a bounded factor.
INITIAL_DECAY = 1.0
_MAX_DECAY_CHANGE = 1.5
# The damping is relative to the mean curvature.
_INITIAL_DAMPING = 1e-3
_MIN_DAMPING = 1e-15
_MAX_DAMPING = 1e10
_DAMPING_INCREASE = 4  # after a step is rejected
_DAMPING_DECREASE = 5  # after one is accepted
# Up to this size NumPy's threads mostly wait for each other, for long if the host is busy.
_MAX_SIZE_FOR_TENSORFLOW = 512
_TINY = 1e-12


class NormalEquations(NamedTuple):
    """The sums of a Gauss–Newton step, for residuals `r = output - target` and their Jacobian `J`.

    The last two fields are for multiple shooting, where the data holds initial states that are
    fitted along with the weights.
    """

    squared_error: float  # rᵀr
    samples: int
    gradient: np.ndarray  # Jᵀr
    curvature: np.ndarray  # JᵀJ
    # Given a step of the weights and a fraction, this returns the data with initial states that
    # suit the step and have also gone that fraction of the way to their optimum.
    move_states: Callable[[np.ndarray, float], Any] | None = None
    # This returns the cost of the initial states in some data.
    state_penalty: Callable[[Any], float] = lambda data: 0.0

    def is_finite(self) -> bool:
        """Return whether nothing has overflowed."""
        sums = self.squared_error, self.gradient, self.curvature
        return all(np.isfinite(value).all() for value in sums)


class Iterate(NamedTuple):
    """The result of one iteration."""

    weights: np.ndarray
    loss: float  # the mean squared error
    weight_decay: float
    complexity: float  # the effective number of weights, over that of independent targets
    data: Any = None  # with the initial states that go with the weights


class Problem(Protocol):
    """A model that can be evaluated on some data at any weights, given as one flat vector."""

    def residuals(self, weights: np.ndarray, data: Any, /) -> np.ndarray:
        """Return `output - target` in the shape of the targets, and zero where there is none."""

    def normal_equations(self, weights: np.ndarray, data: Any, /) -> NormalEquations:
        """Return the normal equations at these weights."""


def check_weight_decay(value: WeightDecay) -> None:
    """Refuse anything but "evidence" or a finite number that is not negative."""
    if value != "evidence" and not (isinstance(value, Real) and 0 <= float(value) < math.inf):
        raise ValueError(
            'Expected `weight_decay` to be at least 0, or "evidence". '
            f"Received: weight_decay={value!r}"
        )


def minimize(
    problem: Problem,
    data: Any,
    weights: np.ndarray,
    weight_decay: WeightDecay,
    initial_decay: float = INITIAL_DECAY,
) -> Iterator[Iterate]:
    """Yield the weights after each accepted step, until no step helps. It yields at least once.

    If `weight_decay` is "evidence", the decay moves from `initial_decay` towards the value that
    maximises the Bayesian evidence.
    """
    decay = initial_decay if weight_decay == "evidence" else float(weight_decay)
    damping = _INITIAL_DAMPING
    equations = problem.normal_equations(weights, data)
    _check_initial_equations(equations)
    # The two passes round differently, so costs are only ever compared between such residuals.
    residuals = problem.residuals(weights, data)
    is_first = True

    def cost(residuals: np.ndarray, weights: np.ndarray, data: Any) -> float:
        return sum_of_squares(residuals) + decay * weights @ weights + equations.state_penalty(data)

    while equations.is_finite():
        curvature = _Spectrum(equations.curvature)
        effective_weights = curvature.effective_weights(decay)
        independent_samples: float = equations.samples
        if not is_first:
            independent_samples /= correlation_time(residuals)
            if weight_decay == "evidence":
                decay = _update_decay(
                    decay, weights, equations.squared_error, effective_weights, independent_samples
                )
        complexity = min(effective_weights / independent_samples, 1)

        present_cost = cost(residuals, weights, data)
        gradient = equations.gradient + decay * weights
        state_fraction = 1.0
        while damping < _MAX_DAMPING:
            new_weights = weights - curvature.solve(gradient, decay, damping)
            new_data = data
            if equations.move_states:
                new_data = equations.move_states(new_weights - weights, state_fraction)
            new_residuals = problem.residuals(new_weights, new_data)
            if cost(new_residuals, new_weights, new_data) < present_cost:
                break
            damping *= _DAMPING_INCREASE
            state_fraction /= 2
        else:  # No step helps.
            if is_first:
                loss = sum_of_squares(residuals) / equations.samples
                yield Iterate(weights, loss, decay, complexity, data)
            return

        weights, data, residuals = new_weights, new_data, new_residuals
        damping = max(damping / _DAMPING_DECREASE, _MIN_DAMPING)
        loss = sum_of_squares(residuals) / equations.samples
        yield Iterate(weights, loss, decay, complexity, data)
        equations = problem.normal_equations(weights, data)
        is_first = False


def sum_of_squares(residuals: np.ndarray) -> float:
    """Return the sum of the squares, which is infinite if it overflows."""
    with np.errstate(over="ignore"):
        return float(np.sum(residuals**2))


def correlation_time(residuals: np.ndarray) -> float:
    """Return how many successive residuals are worth one independent one.

    A free run errs in slow swings. To count each step as fresh evidence would be to overfit.
    """
    series = residuals.reshape(-1, residuals.shape[-1])
    power = np.sum(abs(np.fft.rfft(series, 2 * len(series), axis=0)) ** 2, axis=1)
    autocovariance = np.fft.irfft(power)[: len(series)]
    if not autocovariance[0] > 0:
        return 1.0
    before_first_zero = np.logical_and.accumulate(autocovariance > 0)
    return float(2 * autocovariance[before_first_zero].sum() / autocovariance[0] - 1)


class _Spectrum:
    """The eigendecomposition of a curvature, which serves every damping and the evidence."""

    def __init__(self, curvature: np.ndarray) -> None:
        eigh = tf.linalg.eigh if len(curvature) <= _MAX_SIZE_FOR_TENSORFLOW else np.linalg.eigh
        values, vectors = eigh(curvature)
        self._values = np.maximum(np.asarray(values), 0)
        self._vectors = np.asarray(vectors)
        used_weights = max(np.count_nonzero(np.diag(curvature)), 1)
        self._mean = self._values.sum() / used_weights or 1.0

    def effective_weights(self, decay: float) -> float:
        """Return the number of weights that the data determines, rather than the decay."""
        return float(np.sum(self._values / (self._values + max(decay, _TINY * self._mean))))

    def solve(self, gradient: np.ndarray, decay: float, damping: float) -> np.ndarray:
        """Return the gradient times the inverse of the damped curvature."""
        damped_values = self._values + decay + damping * self._mean
        return self._vectors @ (self._vectors.T @ gradient / damped_values)


def _check_initial_equations(equations: NormalEquations) -> None:
    if not equations.is_finite():
        raise FloatingPointError(
            "The model's outputs or their derivatives overflow at its present weights. "
            "Scale the data, or start from a stable model."
        )
    if not equations.samples:
        raise ValueError("Expected a target at some unmasked step. Received none.")


def _update_decay(
    decay: float,
    weights: np.ndarray,
    squared_error: float,
    effective_weights: float,
    independent_samples: float,
) -> float:
    """Move the decay towards MacKay's (1992) estimate: the noise variance over the weights'."""
    degrees_of_freedom = max(independent_samples - effective_weights, independent_samples / 2)
    noise_variance = squared_error / degrees_of_freedom
    estimate = noise_variance * effective_weights / max(float(weights @ weights), _TINY)
    return min(max(estimate, decay / _MAX_DECAY_CHANGE), decay * _MAX_DECAY_CHANGE)
