"""How far back a model's gradients reach."""

from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Data, State, Tensors
from keras_rnnbook.gradients import PureModel
from keras_rnnbook.graph import Batch, Runner, reading
from keras_rnnbook.ops import (
    densify_gradients,
    map_tensors,
    masks,
    scan,
    split_time,
    swap_batch_time,
)
from keras_rnnbook.training.targets import build_objective, read_targets


@dataclass(frozen=True)
class GradientFlow:
    """What `rb.gradient_flow` returns.

    Attributes:
        lags: `t - k`, from 1.
        norms: For each piece of state, `‖∂L_t/∂state_k‖` at those lags, as a mean over rows.
    """

    lags: np.ndarray
    norms: dict[str, np.ndarray]

    def plot(self, ax: Any = None) -> Any:
        """Draws the norms on a logarithmic scale, and returns the Matplotlib axes."""
        ax = ax or _checks.import_pyplot().subplots()[1]
        for name, norms in self.norms.items():
            ax.semilogy(self.lags, norms, label=name)
        ax.set(xlabel="lag $t - k$", ylabel=r"$\Vert \partial L_t / \partial h_k \Vert$")
        ax.legend()
        return ax


def gradient_flow(model: keras.Model, x: Data, y: Data, max_lag: int | None = None) -> GradientFlow:
    """Measures `‖∂L_t/∂h_k‖` against the lag, to show vanishing and exploding gradients.

    `L_t` is a row's compiled loss at its last valid step, and lags count valid hops.

    Args:
        model: A compiled causal model.
        x, y: One batch, `(batch, time, ...)`, as for `fit`.

    >>> model = rb.Sequential([keras.Input((None, 3)), rb.layers.SRN(1, name="srn")])
    >>> model.compile("adam", "mse")
    >>> rb.gradient_flow(model, np.ones((2, 20, 3)), np.zeros((2, 1))).norms["srn_h"].shape
    (19,)
    """
    pure = PureModel(model, "`gradient_flow`", training=False).require_one_phase()
    max_lag = _checks.optional_integer("max_lag", max_lag)
    batch, objective = reading.read_finite_batch(pure, x), build_objective(model, pure)
    batch = read_targets(objective, batch, y, Runner(pure).last_steps(batch))

    def measure(batch: Batch) -> tuple[Tensors, tf.Tensor, tf.Tensor]:
        values, zeros = pure.read_weights(), pure.initial_state(batch.mask.shape[0])
        valid, last = pure.valid_steps(batch), pure.last_steps(batch)
        targets = [masks.select(last, y, np.nan) for y in batch.targets]
        steps = batch._replace(targets=targets, last_steps=[last]).map(lambda x: split_time(x, 1))

        def forward(state: State, step: Batch) -> tuple[State, State]:
            return pure.apply(values, step, state).state, state

        def backward(d_after: State, at: tuple[State, Batch]) -> tuple[State, Tensors]:
            state, step = at
            with tf.GradientTape() as tape:
                tape.watch(state)
                computed = pure.apply(values, step, state)
                scores = zip(objective.scores(computed, step), objective.terms, strict=False)
                losses = [score.total * term.weight for score, term in scores]
            seeds = [*map(tf.ones_like, losses), *d_after]
            d_before = densify_gradients(
                tape.gradient([*losses, *computed.state], state, seeds), state
            )
            return d_before, [tf.norm(tf.cast(d, tf.float64), axis=1) for d in d_before]

        _, states = scan(forward, zeros, steps, [piece.dtype for piece in zeros])
        _, norms = scan(backward, zeros, (states, steps), [tf.float64] * len(zeros), reverse=True)
        lags = masks.lengths(valid)[:, None] - masks.cumulative_lengths(valid) + 1
        # The state before a row's first step is no state of its own.
        return (
            map_tensors(swap_batch_time, norms),
            lags,
            valid & (masks.cumulative_lengths(valid) > 1),
        )

    if not pure.state_specs:
        raise ValueError("Expected a model with a recurrent layer. This one has no state.")
    norms, lags, kept = map_tensors(np.array, _compat.function(measure)(batch))
    rows = np.bincount(lags[kept], minlength=1)[1:][:max_lag]
    means = [np.bincount(lags[kept], n[kept], 1)[1:][:max_lag] / rows for n in norms]
    names = list(pure.state_specs)[
        : -1 if pure.clock.latency else None
    ]  # but the count of the warm-up
    return GradientFlow(np.arange(1, len(rows) + 1), dict(zip(names, means, strict=False)))
