"""Levenberg–Marquardt: Gauss–Newton steps, damped towards gradient descent until they pay."""

import math
from collections.abc import Iterator, Mapping
from itertools import islice
from numbers import Real
from typing import Any, NamedTuple, Protocol

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks
from keras_rnnbook._types import ArrayLike, Data
from keras_rnnbook.sysid.least_squares.causal_model import Equations, LeastSquares

MAX_WEIGHTS = 2000
# The evidence is misleading far from a minimum, where it can shrink a network to a linear model.
# So the decay starts at a value that suits data of unit scale, and moves by a bounded factor.
FIRST_DECAY, _DECAY_FACTOR = 1.0, 1.5
_MAX_DAMPING = 1e10


class Iterate(NamedTuple):
    weights: np.ndarray
    loss: float  # the mean squared error
    weight_decay: float
    freedom: float  # the weights that the data determine, over its independent targets
    data: Any = None  # with the starts that go with the weights


class Problem(Protocol):
    def residuals(self, weights: np.ndarray, data: Any, /) -> np.ndarray: ...

    def equations(self, weights: np.ndarray, data: Any, /) -> Equations: ...


def levenberg_marquardt(
    model: keras.Model,
    x: Data,
    y: Data,
    *,
    iterations: int = 100,
    weight_decay: float | str = 0.0,
    initial_state: Mapping[str, ArrayLike] | None = None,
    verbose: bool = True,
) -> dict[str, list[float]]:
    """Trains a small causal model on its squared error, by a second-order method.

    It minimises `Σ (output - y)² + weight_decay · Σ weight²`, and stops early when no step helps.
    The model needs no `compile`, and after an interruption holds the last accepted weights.

    Args:
        x, y: Arrays `(batch, time, ...)`, as for `fit`. A NaN in `y` is a missing target.
        weight_decay: A number, or "evidence" to estimate it along the way, starting from 1.
        initial_state: Where each row starts, as in `Stream.state`. The default is zero.

    Returns:
        `loss`, the mean squared error, and `weight_decay`, after each iteration.

    >>> model = rb.Sequential([keras.Input((None, 1)), rb.layers.TDNN(1, 1, activation=None)])
    >>> x = np.random.default_rng(0).normal(size=(1, 50, 1))
    >>> rb.levenberg_marquardt(model, x, 2 * x, verbose=False)["loss"][-1] < 1e-9
    True
    """
    iterations = _checks.integer("iterations", iterations)
    weight_decay = checked_decay(weight_decay)
    problem = checked_problem(model)
    data = problem.read(x, y, initial_state)
    history: dict[str, list[float]] = {"loss": [], "weight_decay": []}
    bar = keras.utils.Progbar(iterations, verbose=int(verbose), stateful_metrics=["loss"])
    tuned = weight_decay == "evidence"
    decay = FIRST_DECAY if tuned else float(weight_decay)
    for iterate in islice(descend(problem, data, problem.weights(), decay, tuned), iterations):
        problem.assign(iterate.weights)
        history["loss"].append(iterate.loss)
        history["weight_decay"].append(iterate.weight_decay)
        bar.update(len(history["loss"]), [("loss", iterate.loss)])
    if len(history["loss"]) < iterations:
        bar.update(len(history["loss"]), finalize=True)
    return history


def checked_decay(value: float | str) -> float | str:
    if value != "evidence" and not (isinstance(value, Real) and 0 <= float(value) < math.inf):
        raise ValueError(
            'Expected `weight_decay` to be at least 0, or "evidence". '
            f"Received: weight_decay={value!r}"
        )
    return value


def checked_problem(model: keras.Model) -> LeastSquares:
    problem = LeastSquares(model)
    if not 0 < problem.size <= MAX_WEIGHTS:
        raise ValueError(
            f"Expected 1 to {MAX_WEIGHTS} trainable weights, as each iteration solves a system of "
            f"that size. Received {problem.size}. Train a larger model with `fit`."
        )
    if problem.pure.penalties or any(v.regularizer or v.constraint for v in problem.pure.trainable):
        raise ValueError(
            "Expected a model without regularizers or constraints, which Levenberg–Marquardt "
            "does not apply. Use `weight_decay=`, or train with `fit`."
        )
    return problem


def descend(
    problem: Problem, data: Any, weights: np.ndarray, decay: float, tuned: bool
) -> Iterator[Iterate]:
    """Yields the weights after each accepted step, until none helps. It yields at least once.

    If `tuned`, the weight decay moves from `decay` towards what the evidence favours.
    """
    damping, residuals = 1e-3, None
    while True:
        first, equations = residuals is None, problem.equations(weights, data)
        if not all(np.isfinite(part).all() for part in equations[:4]):
            if first:
                raise FloatingPointError(
                    "The model's outputs or their derivatives overflow at its present weights. "
                    "Scale the data, or start from a stable model."
                )
            return
        if not equations.samples:
            raise ValueError("Expected a target at some unmasked step. Received none.")
        # One decomposition serves every trial damping, and the evidence.
        values, vectors = _eigh(equations.curvature)
        values = np.maximum(values, 0)
        unit = values.sum() / max(np.count_nonzero(np.diag(equations.curvature)), 1) or 1.0
        independent = equations.samples / (1.0 if residuals is None else _redundancy(residuals))
        determined = float(np.sum(values / (values + max(decay, 1e-12 * unit))))
        if tuned and not first:
            # MacKay's (1992) estimate: the noise variance over the variance of the weights.
            noise = equations.squares / max(independent - determined, independent / 2)
            estimate = noise * determined / max(float(weights @ weights), 1e-12)
            decay = min(max(estimate, decay / _DECAY_FACTOR), decay * _DECAY_FACTOR)
        freedom = min(determined / independent, 1)
        # The two passes round differently, and only like can be compared with like.
        residuals = problem.residuals(weights, data) if residuals is None else residuals
        squares = sum_of_squares(residuals)
        cost = squares + decay * weights @ weights + equations.penalty(data)
        slope = vectors.T @ (equations.gradient + decay * weights)
        share = 1.0
        while damping < _MAX_DAMPING:
            trial = weights - vectors @ (slope / (values + decay + damping * unit))
            moved = equations.follow(trial - weights, share) if equations.follow else data
            residuals = problem.residuals(trial, moved)
            if sum_of_squares(residuals) + decay * trial @ trial + equations.penalty(moved) < cost:
                break
            damping, share = damping * 4, share / 2
        else:
            if first:
                yield Iterate(weights, squares / equations.samples, decay, freedom, data)
            return
        weights, data, damping = trial, moved, max(damping / 5, 1e-15)
        yield Iterate(weights, sum_of_squares(residuals) / equations.samples, decay, freedom, data)


def sum_of_squares(residuals: np.ndarray) -> float:
    with np.errstate(over="ignore"):
        return float(np.sum(residuals**2))


def _eigh(matrix: np.ndarray) -> list[np.ndarray]:
    # On a small matrix NumPy's threads mostly wait for each other, for long if the host is busy.
    eigh = tf.linalg.eigh if len(matrix) <= 512 else np.linalg.eigh
    return list(map(np.asarray, eigh(matrix)))


def _redundancy(residuals: np.ndarray) -> float:
    """How many successive residuals are worth one independent one.

    A free run errs in slow swings. To count each step as fresh evidence would be to overfit.
    """
    series = residuals.reshape(-1, residuals.shape[-1])
    power = np.sum(abs(np.fft.rfft(series, 2 * len(series), axis=0)) ** 2, axis=1)
    covariance = np.fft.irfft(power)[: len(series)]
    if not covariance[0] > 0:
        return 1.0
    positive = np.logical_and.accumulate(covariance > 0)
    return float(2 * covariance[positive].sum() / covariance[0] - 1)
