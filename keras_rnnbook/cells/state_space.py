"""The cell of the neural state-space model, and the Kalman filter that estimates its state."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks
from keras_rnnbook._types import Activation, Config, Delays, Shape, State
from keras_rnnbook.cells.base import Cell
from keras_rnnbook.cells.narx import NARXCell
from keras_rnnbook.ops import DelayLine, Weights

# The filter takes its Jacobians by central differences, which every export runtime can compute.
# This step suits states whose spread is about one.
_DIFFERENCE_STEP = 0.02


@keras.saving.register_keras_serializable("keras_rnnbook.cells")
class StateSpaceCell(NARXCell):
    """The neural state-space cell, `(y_t, x_{t+1}) = MLP(u_t, x_t) + M (u_t, x_t)`.

    It is a NARX cell that feeds back `states` hidden results, one time step later, instead of its
    outputs. So its state is `[y, inputs, x]`, and `M` is `[[D, C], [B, A]]`.
    """

    state_names = ("y", "inputs", "x")
    _config_keys = ("states", "input_delays", "hidden_units")

    def __init__(
        self,
        units: int,
        states: int,
        hidden_units: int | Sequence[int],
        activation: Activation = "tanh",
        input_delays: Delays = 0,
        **kwargs: Any,
    ) -> None:
        output_delays = 1
        super().__init__(units, input_delays, output_delays, hidden_units, activation, **kwargs)
        self.states = _checks.integer("states", states)

    def build(self, input_shape: Shape) -> None:
        feedback_line = DelayLine.from_lags("states", [1], self.states)
        self._build_network(input_shape[-1], feedback_line, self.units + self.states)


class _LinearizedStep(NamedTuple):
    """The result of one time step of a plant, and its derivatives by the state `x` before it."""

    y: tf.Tensor
    past_inputs: tf.Tensor
    next_x: tf.Tensor
    output_jacobian: tf.Tensor  # (batch, outputs, states)
    state_jacobian: tf.Tensor  # (batch, states, states)


@keras.saving.register_keras_serializable("keras_rnnbook.cells")
class KalmanCell(Cell):
    """The extended Kalman filter of a plant. It reads `[u_t, y_t]`, and skips a `y` that is NaN.

    Its output is `y_t` as predicted before the measurement was read. Its state is the plant's,
    and then the flattened covariance of `x`, in which all zeros stand for the weight `prior`.
    """

    state_names = (*StateSpaceCell.state_names, "covariance")

    def __init__(self, plant: StateSpaceCell, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.plant = plant
        self.units = plant.units
        self.state_size = [*plant.state_size, plant.states**2]

    def build(self, input_shape: Shape) -> None:
        if not self.plant.built:
            self.plant.build((None, input_shape[-1] - self.units))
        n = self.plant.states
        self.state_size = [*self.plant.state_size, n * n]
        self.prior = self.add_weight((n, n), "ones", trainable=False, name="prior")
        self.process_noise = self.add_weight((n, n), "ones", trainable=False, name="process")
        self.measurement_noise = self.add_weight(
            (self.units,), "ones", trainable=False, name="noise"
        )

    def step(self, weights: Weights, projected: tf.Tensor, state: State) -> State:
        n = self.plant.states
        _, past_inputs, x, flat_covariance = state
        u, measured = tf.split(projected, [projected.shape[1] - self.units, self.units], axis=1)
        covariance = tf.reshape(flat_covariance, [-1, n, n])
        is_first_step = tf.reduce_max(tf.abs(covariance), [1, 2], keepdims=True) <= 0
        covariance = tf.where(is_first_step, weights[self.prior], covariance)

        predicted = self._linearize(weights, u, past_inputs, x)
        correction, covariance = self._update(weights, predicted, measured, x, covariance)

        advanced = self._linearize(weights, u, past_inputs, x + correction)
        covariance = _transform_covariance(covariance, advanced.state_jacobian)
        covariance += weights[self.process_noise]
        flat_covariance = tf.reshape(covariance, [-1, n * n])
        return [predicted.y, advanced.past_inputs, advanced.next_x, flat_covariance]

    def get_config(self) -> Config:
        return super().get_config() | {"plant": keras.layers.serialize(self.plant)}

    @classmethod
    def from_config(cls, config: Config) -> Self:
        return cls(**config | {"plant": keras.layers.deserialize(config["plant"])})

    def _update(
        self,
        weights: Weights,
        predicted: _LinearizedStep,
        measured: tf.Tensor,
        x: tf.Tensor,
        covariance: tf.Tensor,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Do the measurement update, and return the correction of `x` and the new covariance."""
        correction = tf.zeros_like(x)
        for j in range(self.units):  # Taking one output at a time needs no matrix inverse.
            c = predicted.output_jacobian[:, j : j + 1]
            noise_variance = weights[self.measurement_noise][j]
            is_missing = tf.math.is_nan(measured[:, j, None, None])

            cross_covariance = tf.matmul(covariance, c, transpose_b=True)
            gain = cross_covariance / (c @ cross_covariance + noise_variance)
            gain = tf.where(is_missing, tf.zeros_like(cross_covariance), gain)
            expected = predicted.y[:, j, None, None] + c @ correction[..., None]
            innovation = tf.where(is_missing, expected, measured[:, j, None, None]) - expected
            correction += (gain * innovation)[..., 0]

            # This is Joseph's form of the update, which rounding cannot make negative.
            identity = tf.eye(self.plant.states, dtype=x.dtype)
            covariance = _transform_covariance(covariance, identity - gain @ c)
            covariance += noise_variance * tf.matmul(gain, gain, transpose_b=True)
        return correction, covariance

    def _linearize(
        self, weights: Weights, u: tf.Tensor, past_inputs: tf.Tensor, x: tf.Tensor
    ) -> _LinearizedStep:
        """Step the plant from `x`, and from `x` moved up and down each axis, as one batch."""
        n = self.plant.states
        directions = np.vstack([np.zeros((1, n)), np.eye(n), -np.eye(n)])
        offsets = tf.constant(_DIFFERENCE_STEP * directions, x.dtype)

        def add_each_offset(signal: tf.Tensor, offsets: tf.Tensor) -> tf.Tensor:
            return tf.reshape(signal[:, None] + offsets, [-1, signal.shape[1]])

        def repeat_for_each_offset(signal: tf.Tensor) -> tf.Tensor:
            return add_each_offset(signal, 0 * offsets[:, :1])

        def central_differences(values: tf.Tensor) -> tf.Tensor:
            differences = values[:, 1 : n + 1] - values[:, n + 1 :]
            return tf.transpose(differences / (2 * _DIFFERENCE_STEP), [0, 2, 1])

        u = repeat_for_each_offset(u)
        state = [None, repeat_for_each_offset(past_inputs), add_each_offset(x, offsets)]
        # The time loop's own product function expects the batch size that the loop has.
        next_state = self.plant.step(replace(weights, product=None), u, state)
        y, past_inputs, next_x = (
            tf.reshape(tensor, [-1, len(directions), tensor.shape[1]]) for tensor in next_state
        )
        output_jacobian = central_differences(y)
        state_jacobian = central_differences(next_x)
        return _LinearizedStep(
            y[:, 0], past_inputs[:, 0], next_x[:, 0], output_jacobian, state_jacobian
        )


def _transform_covariance(covariance: tf.Tensor, matrix: tf.Tensor) -> tf.Tensor:
    """Return `matrix @ covariance @ matrixᵀ`."""
    return tf.matmul(matrix @ covariance, matrix, transpose_b=True)
