"""Measures how far back in time a model's gradients reach."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Data, State, Tensors
from keras_rnnbook.gradients import PureModel
from keras_rnnbook.graph import Batch, reading
from keras_rnnbook.ops import (
    densify_gradients,
    map_tensors,
    masks,
    scan,
    split_time,
    swap_batch_time,
)
from keras_rnnbook.training.objective import Objective
from keras_rnnbook.training.targets import build_objective, read_targets

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True)
class GradientFlow:
    """The size of the gradient against the lag, as `rb.gradient_flow` returns it.

    Attributes:
        lags: The lags `t - k`, from 1, of shape `(lags,)`.
        norms: For the name of each state tensor, `‖∂L_t/∂state_k‖` at those lags, of shape
            `(lags,)`. Each is a mean over the batch.
    """

    lags: np.ndarray
    norms: dict[str, np.ndarray]

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the norms against the lag, on a logarithmic scale.

        Args:
            ax: The Matplotlib axes to draw on. None makes a new figure.

        Returns:
            The axes.

        Raises:
            ImportError: If a new figure is needed, and Matplotlib is not installed.
        """
        if ax is None:
            _, ax = _checks.import_pyplot().subplots()
        for name, norms in self.norms.items():
            ax.semilogy(self.lags, norms, label=name)
        ax.set(xlabel="lag $t - k$", ylabel=r"$\Vert \partial L_t / \partial h_k \Vert$")
        ax.legend()
        return ax


def gradient_flow(model: keras.Model, x: Data, y: Data, max_lag: int | None = None) -> GradientFlow:
    """Measure `‖∂L_t/∂h_k‖` against the lag, to show vanishing and exploding gradients.

    `L_t` is a sequence's compiled loss at its last valid time step, and lags count valid hops.

    Args:
        model: A compiled causal model.
        x: One batch of inputs, `(batch, time, ...)`, as for `fit`.
        y: Its targets, `(batch, time, ...)`, or `(batch, ...)` for an output without a time axis.
        max_lag: The largest lag to report. None reports all that the sequences have.

    Returns:
        The lags, and the norms at them for each state tensor, all of shape `(lags,)`.

    Raises:
        ValueError: If the model is not compiled, is not causal or has no state, if its loss does
            not split over time, or if the data do not suit it.

    Examples:
        >>> model = rb.Sequential([keras.Input((None, 3)), rb.layers.SRN(1, name="srn")])
        >>> model.compile("adam", "mse")
        >>> rb.gradient_flow(model, np.ones((2, 20, 3)), np.zeros((2, 1))).norms["srn_h"].shape
        (19,)
    """
    pure = PureModel(model, "`gradient_flow`", training=False).require_one_phase()
    if pure.needs_end:
        raise ValueError(
            "Expected a model without a look-ahead, as lags count back from a sequence's last "
            "time step. Measure the part of the model that comes after the look-ahead."
        )
    max_lag = _checks.optional_integer("max_lag", max_lag)
    batch = reading.read_finite_batch(pure, x)
    objective = build_objective(model, pure)
    batch = read_targets(objective, batch, y, reading.find_last_steps(pure, batch))
    if not pure.state_specs:
        raise ValueError("Expected a model with a recurrent layer. This one has no state.")

    measure = _compat.function(partial(_gradient_norms, objective))
    all_norms, lags, counted = map_tensors(np.array, measure(batch))

    def sum_by_lag(values: np.ndarray | None) -> np.ndarray:
        return np.bincount(lags[counted], values, minlength=1)[1:][:max_lag]

    counts = sum_by_lag(None)
    names = list(pure.state_specs)
    if pure.clock.latency:
        names.pop()  # The last state tensor only counts the hops of the warm-up.
    means = {
        name: sum_by_lag(norms[counted]) / counts
        for name, norms in zip(names, all_norms, strict=False)
    }
    return GradientFlow(np.arange(1, len(counts) + 1), means)


def _gradient_norms(objective: Objective, batch: Batch) -> tuple[Tensors, tf.Tensor, tf.Tensor]:
    """Backpropagate the loss at each sequence's last time step through all the earlier ones.

    Returns:
        For each state tensor, the norm of the gradient by its value before each hop; the lag of
        that value; and flags for the hops that count. All are `(batch, time)`.
    """
    model = objective.model
    weights = model.read_weights()
    zeros = model.initial_state(batch.mask.shape[0])
    valid = model.valid_steps(batch)
    last = model.last_steps(batch)
    last_targets = [masks.select(last, y, np.nan) for y in batch.targets]
    hops = batch._replace(targets=last_targets, last_steps=[last]).map(lambda x: split_time(x, 1))

    def forward(state: State, hop: Batch) -> tuple[State, State]:
        return model.apply(weights, hop, state).state, state

    def backward(by_next_state: State, state_and_hop: tuple[State, Batch]) -> tuple[State, Tensors]:
        state, hop = state_and_hop
        with tf.GradientTape() as tape:
            tape.watch(state)
            result = model.apply(weights, hop, state)
            pairs = zip(objective.compute_loss_sums(result, hop), objective.terms, strict=False)
            losses = [loss_sum.total * term.weight for loss_sum, term in pairs]
        cotangents = [*map(tf.ones_like, losses), *by_next_state]
        by_state = tape.gradient([*losses, *result.state], state, cotangents)
        by_state = densify_gradients(by_state, state)
        return by_state, [tf.norm(tf.cast(gradient, tf.float64), axis=1) for gradient in by_state]

    _, states = scan(forward, zeros, hops, [tensor.dtype for tensor in zeros])
    _, norms = scan(backward, zeros, (states, hops), [tf.float64] * len(zeros), reverse=True)
    positions = masks.cumulative_lengths(valid)
    lags = masks.lengths(valid)[:, None] - positions + 1
    # The zeros before a sequence's first time step are not a state that the model has computed.
    return map_tensors(swap_batch_time, norms), lags, valid & (positions > 1)
