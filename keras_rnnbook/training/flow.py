"""How far back a model's gradients reach."""

from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _plotting
from keras_rnnbook.ops import masks, modes
from keras_rnnbook.ops.scan import scan
from keras_rnnbook.ops.tensors import Tensors, apply, dense, swap, wide
from keras_rnnbook.streaming import chunks
from keras_rnnbook.training import objective
from keras_rnnbook.training.pure import PureForm
from keras_rnnbook.training.targets import Targets


@dataclass(frozen=True)
class GradientFlow:
    """
    Attributes:
        lags: `t - k`, from 1.
        norms: For each piece of state, `‖∂L_t/∂state_k‖` at those lags, as a mean over rows.
    """

    lags: np.ndarray
    norms: dict[str, np.ndarray]

    def plot(self, ax: Any = None) -> Any:
        """Draws the norms on a logarithmic scale, and returns the Matplotlib axes."""
        ax = ax or _plotting.pyplot().subplots()[1]
        for name, norms in self.norms.items():
            ax.semilogy(self.lags, norms, label=name)
        ax.set(xlabel="lag $t - k$", ylabel=r"$\Vert \partial L_t / \partial h_k \Vert$")
        ax.legend()
        return ax


def gradient_flow(model: keras.Model, x: Any, y: Any, max_lag: int | None = None) -> GradientFlow:
    """Measures `‖∂L_t/∂h_k‖` against the lag, to show vanishing and exploding gradients.

    `L_t` is a row's compiled loss at its last valid step, and lags count valid steps.

    Args:
        model: A compiled causal model.
        x, y: One batch, `(batch, time, ...)`, as for `fit`.

    >>> model = rb.Sequential([keras.Input((None, 3)), rb.layers.SRN(1, name="srn")])
    >>> model.compile("adam", "mse")
    >>> rb.gradient_flow(model, np.ones((2, 20, 3)), np.zeros((2, 1))).norms["srn_h"].shape
    (19,)
    """
    pure = PureForm(model, "`gradient_flow`", training=False)
    form = pure.form
    form.require_one_phase(pure.purpose)
    max_lag = _checks.optional_integer("max_lag", max_lag)
    inputs, mask = chunks.read_finite_chunk(form, x, None, None)
    reader = Targets(model, form, pure.purpose)
    targets, _ = reader.read(y, mask.shape)
    inputs = chunks.along_time(form, inputs, mask.shape[1])

    def measure(inputs: Tensors, mask: tf.Tensor, targets: Tensors) -> Any:
        values, zeros = pure.values(), form.zeros(mask.shape[0])
        valid = tf.reduce_any(form.valid_steps(pure(values, form.feed(inputs, mask), zeros)), 0)
        lags = masks.lengths(valid)[:, None] - masks.counts(valid)

        def run(state: Tensors, row: Tensors) -> Any:
            return pure(
                values, form.feed([x[:, None] for x in row], tf.ones_like(mask[:, :1])), state
            )

        def backward(d_after: Tensors, at: Any) -> Any:
            state, row, goals, last = at
            with tf.GradientTape() as tape:
                tape.watch(state)
                chunk, losses = run(state, row), []
                for term, goal, whole in zip(reader.terms, goals, targets, strict=True):
                    output, timed = (
                        chunk.outputs[term.output],
                        form.graph.outputs[term.output] in form.clocks,
                    )
                    given = (
                        (goal[:, None], output, last[:, None])
                        if timed
                        else (whole[:, -1], output, last)
                    )
                    losses.append(objective.score(term.loss, *given, None).total * term.weight)
            seeds = [*map(tf.ones_like, losses), *d_after]
            d_before = dense(tape.gradient([*losses, *chunk.state], state, seeds), state)
            return d_before, [tf.norm(tf.cast(d, tf.float64), axis=1) for d in d_before]

        rows = apply(swap, inputs)
        dtypes = [wide(piece.dtype) for piece in zeros]
        _, states = scan(lambda state, row: (run(state, row).state, state), zeros, rows, dtypes)
        at = (states, rows, apply(swap, targets), swap(valid & (lags == 0)))
        _, norms = scan(backward, zeros, at, [tf.float64] * len(zeros), reverse=True)
        # The state before a row's first step is no state of its own.
        return apply(swap, norms), lags + 1, valid & (masks.counts(valid) > 1)

    if not form.state:
        raise ValueError("Expected a model with a recurrent layer. This one has no state.")
    norms, lags, kept = apply(np.array, modes.function(measure)(inputs, mask, targets))
    rows = np.bincount(lags[kept], minlength=1)[1:][:max_lag]
    means = [np.bincount(lags[kept], n[kept], 1)[1:][:max_lag] / rows for n in norms]
    return GradientFlow(np.arange(1, len(rows) + 1), dict(zip(form.state, means, strict=True)))
