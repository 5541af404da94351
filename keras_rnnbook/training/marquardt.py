"""Levenberg–Marquardt: Gauss–Newton steps, damped towards gradient descent until they pay."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_rnnbook import _checks
from keras_rnnbook.training.least_squares import Data, Equations, LeastSquares

MAX_WEIGHTS = 2000
_MAX_DAMPING = 1e10


class Iterate(NamedTuple):
    weights: np.ndarray
    loss: float  # the mean squared error
    weight_decay: float


def levenberg_marquardt(
    model: keras.Model,
    x: Any,
    y: Any,
    *,
    iterations: int = 100,
    weight_decay: float | str = 0.0,
    initial_state: Mapping[str, Any] | None = None,
    verbose: bool = True,
) -> dict[str, list[float]]:
    """Trains a small causal model on its squared error, by a second-order method.

    It minimises `Σ (output - y)² + weight_decay · Σ weight²`, and stops early when no step helps.
    The model needs no `compile`, and after an interruption holds the last accepted weights.

    Args:
        x, y: Arrays `(batch, time, ...)`, as for `fit`. A NaN in `y` is a missing target.
        weight_decay: A number, or "evidence" to estimate it from the data along the way.
        initial_state: Where each row starts, as in `Stream.state`. The default is zero.

    Returns:
        `loss`, the mean squared error, and `weight_decay`, after each iteration.

    >>> model = rb.Sequential([keras.Input((None, 1)), rb.layers.TDNN(1, 1, activation=None)])
    >>> x = np.random.default_rng(0).normal(size=(1, 50, 1))
    >>> rb.levenberg_marquardt(model, x, 2 * x, verbose=False)["loss"][-1] < 1e-9
    True
    """
    iterations = _checks.integer("iterations", iterations)
    if weight_decay != "evidence" and (isinstance(weight_decay, str) or not weight_decay >= 0):
        raise ValueError(
            'Expected `weight_decay` to be at least 0, or "evidence". '
            f"Received: weight_decay={weight_decay!r}"
        )
    problem = checked_problem(model)
    data = problem.read(x, y, initial_state)
    history: dict[str, list[float]] = {"loss": [], "weight_decay": []}
    bar = keras.utils.Progbar(iterations, verbose=int(verbose), stateful_metrics=["loss"])
    for iterate in islice(descend(problem, data, problem.weights(), weight_decay), iterations):
        problem.assign(iterate.weights)
        history["loss"].append(iterate.loss)
        history["weight_decay"].append(iterate.weight_decay)
        bar.update(len(history["loss"]), [("loss", iterate.loss)])
    if len(history["loss"]) < iterations:
        bar.update(len(history["loss"]), finalize=True)
    return history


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
    problem: LeastSquares, data: Data, weights: np.ndarray, weight_decay: Any
) -> Iterator[Iterate]:
    """Yields the weights after each accepted step, until none helps. It yields at least once."""
    damping, decay = 1e-3, 0.0 if weight_decay == "evidence" else float(weight_decay)
    first = True
    while True:
        equations = problem.equations(weights, data)
        if not all(np.isfinite(part).all() for part in equations):
            if first:
                raise FloatingPointError(
                    "The model's outputs or their derivatives overflow at its present weights. "
                    "Scale the data, or start from a stable model."
                )
            return
        # One decomposition serves every trial damping, and the evidence.
        values, vectors = np.linalg.eigh(equations.curvature)
        values = np.maximum(values, 0)
        unit = max(values.mean(), np.finfo(float).tiny)
        if weight_decay == "evidence" and not first:
            decay = _evidence(equations, values, weights, max(decay, 1e-12 * unit))
        cost = equations.squares + decay * weights @ weights
        slope = vectors.T @ (equations.gradient + decay * weights)
        while damping < _MAX_DAMPING:
            trial = weights - vectors @ (slope / (values + decay + damping * unit))
            squares = problem.squares(trial, data)
            if squares + decay * trial @ trial < cost:
                break
            damping *= 4
        else:
            if first:
                yield Iterate(weights, equations.squares / max(equations.count, 1), decay)
            return
        weights, damping, first = trial, max(damping / 5, 1e-15), False
        yield Iterate(weights, squares / equations.count, decay)


def _evidence(equations: Equations, values: np.ndarray, weights: np.ndarray, decay: float) -> float:
    """MacKay's (1992) estimate: the noise variance over the variance of the weights."""
    determined = float(np.sum(values / (values + decay)))
    noise = equations.squares / max(equations.count - determined, 1)
    return noise * determined / max(float(weights @ weights), 1e-12)
