"""The neural state-space model, and the filter that estimates its state."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks
from keras_rnnbook._types import Activation, Config, Delays, Shape, State
from keras_rnnbook.cells.base import Cell
from keras_rnnbook.cells.narx import NARXCell
from keras_rnnbook.ops import DelayLine, Weights

# Of the central differences, on states of about unit spread. Any runtime can compute those.
_NUDGE = 0.02


@keras.saving.register_keras_serializable("keras_rnnbook.cells")
class StateSpaceCell(NARXCell):
    """`(y_t, x_{t+1}) = f(u_t, x_t) + M (u_t, x_t)`, with `f` an MLP.

    It is a NARX cell that feeds back `states` hidden responses, one step later, instead of its
    outputs. So its state is `[y, inputs, x]`, and `M` is `[[D, C], [B, A]]`.
    """

    state_names = ("y", "inputs", "x")
    _saved = ("states", "input_delays", "hidden_units")

    def __init__(
        self,
        units: int,
        states: int,
        hidden_units: int | Sequence[int],
        activation: Activation = "tanh",
        input_delays: Delays = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(units, input_delays, 1, hidden_units, activation, **kwargs)
        self.states = _checks.integer("states", states)

    def build(self, input_shape: Shape) -> None:
        fed_back = DelayLine.from_lags("states", [1], self.states)
        self._build_network(input_shape[-1], fed_back, self.units + self.states)


@keras.saving.register_keras_serializable("keras_rnnbook.cells")
class KalmanCell(Cell):
    """The extended Kalman filter of a plant. It reads `[u_t, y_t]`, and skips a `y` that is NaN.

    Its output is `y_t` as predicted before it was read. Its state is the plant's, and then the
    covariance of `x`, where zeros stand for `prior`.
    """

    state_names = (*StateSpaceCell.state_names, "covariance")

    def __init__(self, plant: StateSpaceCell, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.plant, self.units = plant, plant.units
        self.state_size = [*plant.state_size, plant.states**2]

    def build(self, input_shape: Shape) -> None:
        plant, n = self.plant, self.plant.states
        if not plant.built:
            plant.build((None, input_shape[-1] - self.units))
        self.state_size = [*plant.state_size, n * n]
        self.prior, self.process_noise, self.measurement_noise = (
            self.add_weight(shape, "ones", trainable=False, name=name)
            for name, shape in [("prior", (n, n)), ("process", (n, n)), ("noise", (self.units,))]
        )

    def step(self, weights: Weights, projected: tf.Tensor, state: State) -> State:
        n, (_, line, x, flat) = self.plant.states, state
        u, measured = tf.split(projected, [projected.shape[1] - self.units, self.units], axis=1)
        covariance = tf.reshape(flat, [-1, n, n])
        fresh = tf.reduce_max(tf.abs(covariance), [1, 2], keepdims=True) <= 0
        covariance = tf.where(fresh, weights[self.prior], covariance)
        (y, _, _), (slopes, _) = self._linearized(weights, u, line, x)
        shift = tf.zeros_like(x)
        for j in range(self.units):  # One output at a time needs no inverse.
            c, noise = slopes[:, j : j + 1], weights[self.measurement_noise][j]
            missing = tf.math.is_nan(measured[:, j, None, None])
            shared = tf.matmul(covariance, c, transpose_b=True)
            gain = tf.where(missing, tf.zeros_like(shared), shared / (c @ shared + noise))
            expected = y[:, j, None, None] + c @ shift[..., None]
            surprise = tf.where(missing, expected, measured[:, j, None, None]) - expected
            shift += (gain * surprise)[..., 0]
            # Joseph's form, which rounding cannot make negative.
            kept = _transformed(covariance, tf.eye(n, dtype=x.dtype) - gain @ c)
            covariance = kept + noise * tf.matmul(gain, gain, transpose_b=True)
        (_, line, x), (_, slopes) = self._linearized(weights, u, line, x + shift)
        covariance = _transformed(covariance, slopes) + weights[self.process_noise]
        return [y, line, x, tf.reshape(covariance, [-1, n * n])]

    def get_config(self) -> Config:
        return super().get_config() | {"plant": keras.layers.serialize(self.plant)}

    @classmethod
    def from_config(cls, config: Config) -> "KalmanCell":
        return cls(**config | {"plant": keras.layers.deserialize(config["plant"])})

    def _linearized(
        self, weights: Weights, u: tf.Tensor, line: tf.Tensor, x: tf.Tensor
    ) -> tuple[State, State]:
        """The plant's next state, and the derivatives of its `y` and `x` by `x`."""
        n = self.plant.states
        nudges = tf.constant(_NUDGE * np.r_[np.zeros((1, n)), np.eye(n), -np.eye(n)], x.dtype)

        def nudged(signal: tf.Tensor, by: tf.Tensor) -> tf.Tensor:
            return tf.reshape(signal[:, None] + by, [-1, signal.shape[1]])

        u, line = (nudged(signal, 0 * nudges[:, :1]) for signal in (u, line))
        # The time loop's own products expect one row for each of the batch.
        after = self.plant.step(replace(weights, product=None), u, [None, line, nudged(x, nudges)])
        y, line, x = (tf.reshape(piece, [-1, 2 * n + 1, piece.shape[1]]) for piece in after)
        slopes = [(z[:, 1 : n + 1] - z[:, n + 1 :]) / (2 * _NUDGE) for z in (y, x)]
        return [y[:, 0], line[:, 0], x[:, 0]], [tf.transpose(z, [0, 2, 1]) for z in slopes]


def _transformed(covariance: tf.Tensor, matrix: tf.Tensor) -> tf.Tensor:
    return tf.matmul(matrix @ covariance, matrix, transpose_b=True)
