"""Trains any small causal model by Levenberg–Marquardt."""

from collections.abc import Mapping
from itertools import islice

import keras

from keras_rnnbook import _checks
from keras_rnnbook._types import ArrayLike, Data
from keras_rnnbook.sysid.least_squares.causal_model import CausalModelProblem
from keras_rnnbook.sysid.least_squares.solver import (
    MAX_WEIGHTS,
    WeightDecay,
    check_weight_decay,
    minimize,
)


def levenberg_marquardt(
    model: keras.Model,
    x: Data,
    y: Data,
    *,
    iterations: int = 100,
    weight_decay: WeightDecay = 0.0,
    initial_state: Mapping[str, ArrayLike] | None = None,
    verbose: bool = True,
) -> dict[str, list[float]]:
    """Train a small causal model on its squared error, by a second-order method.

    It minimises `Σ (output - y)² + weight_decay · Σ weight²`, and stops early when no step helps.
    The model needs no `compile`, and after an interruption holds the last accepted weights.

    Args:
        model: A causal model with at most 2,000 trainable weights.
        x: The inputs, `(batch, time, ...)`, as for `fit`.
        y: The targets, in the shape of the model's outputs. A NaN is a missing target.
        iterations: The most steps to take.
        weight_decay: A number, or "evidence" to estimate it along the way, starting from 1.
        initial_state: The state from which each batch element starts, `{name: (batch, size)}`, as
            in `Stream.state`. The default is zero.
        verbose: Whether to show a progress bar.

    Returns:
        Two lists with an entry for each iteration: `loss`, which is the mean squared error, and
        `weight_decay`.

    Raises:
        ValueError: If the model is too large, is not causal, or has strides, regularizers or
            constraints, or if the data does not suit it.
        FloatingPointError: If the outputs or their derivatives overflow at the starting weights.

    Examples:
        >>> model = rb.Sequential([keras.Input((None, 1)), rb.layers.TDNN(1, 1, activation=None)])
        >>> x = np.random.default_rng(0).normal(size=(1, 50, 1))
        >>> rb.levenberg_marquardt(model, x, 2 * x, verbose=False)["loss"][-1] < 1e-9
        True
    """
    iterations = _checks.integer("iterations", iterations)
    check_weight_decay(weight_decay)
    problem = CausalModelProblem(model)
    _check_supported(problem)
    data = problem.read_data(x, y, initial_state)
    losses: list[float] = []
    decays: list[float] = []
    progress = keras.utils.Progbar(iterations, verbose=int(verbose), stateful_metrics=["loss"])
    for iterate in islice(minimize(problem, data, problem.get_weights(), weight_decay), iterations):
        problem.set_weights(iterate.weights)
        losses.append(iterate.loss)
        decays.append(iterate.weight_decay)
        progress.update(len(losses), [("loss", iterate.loss)])
    if len(losses) < iterations:
        progress.update(len(losses), finalize=True)
    return {"loss": losses, "weight_decay": decays}


def _check_supported(problem: CausalModelProblem) -> None:
    """Refuse a model that is too large, or whose loss has terms besides the squared error."""
    if not 0 < problem.weight_count <= MAX_WEIGHTS:
        raise ValueError(
            f"Expected 1 to {MAX_WEIGHTS} trainable weights, as each iteration solves a system of "
            f"that size. Received {problem.weight_count}. Train a larger model with `fit`."
        )
    variables = problem.model.trainable
    if problem.model.penalties or any(v.regularizer or v.constraint for v in variables):
        raise ValueError(
            "Expected a model without regularizers or constraints, which Levenberg–Marquardt "
            "does not apply. Use `weight_decay=`, or train with `fit`."
        )
