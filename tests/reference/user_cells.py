"""Cells written against the public contract alone."""

import keras
import tensorflow as tf

import keras_rnnbook as rb


@keras.saving.register_keras_serializable("tests")
class OscillatorCell(rb.cells.Cell):
    """Has states of two widths, and uses weights in every way that a step may.

    One goes through both `dot` and a transpose, one is a vector, one is a scalar that is read
    directly, and two belong to a sublayer.
    """

    state_names = ("position", "velocity")

    def __init__(self, units, **kwargs):
        super().__init__(**kwargs)
        self.units = units
        self.state_size = [units, units + 1]
        self.mix = keras.layers.Dense(units, dtype=self.dtype_policy)

    def build(self, input_shape):
        n = self.units
        self.kernel = self.add_weight(shape=(input_shape[-1], n + 1))
        self.coupling = self.add_weight(shape=(n, n + 1))
        self.damping = self.add_weight(shape=(n + 1,))
        self.rate = self.add_weight(shape=())
        self.mix.build((None, n + 1))

    def project(self, weights, inputs):
        return tf.tanh(inputs @ weights[self.kernel])

    def step(self, weights, projected, state):
        h, v = state
        force = tf.tanh(weights.dot(h, self.coupling, plus=projected))
        v = tf.sigmoid(weights[self.damping]) * v + force
        return [tf.tanh(v @ tf.transpose(weights[self.coupling]) + self.rate * self.mix(v)), v]

    def get_config(self):
        return super().get_config() | {"units": self.units}


class LeakyCell(rb.cells.Cell):
    """The smallest useful cell, which nobody registered."""

    state_size = 2

    def build(self, input_shape):
        self.kernel = self.add_weight(shape=(input_shape[-1], 2))
        self.feedback = self.add_weight(shape=(2, 2))

    def step(self, weights, projected, state):
        (h,) = state
        z = weights.dot(h, self.feedback, plus=weights.dot(projected, self.kernel))
        return [0.5 * h + 0.5 * tf.tanh(z)]


@keras.saving.register_keras_serializable("tests")
class DiagonalCell(rb.cells.Cell):
    """A state-space cell: its output is no piece of its state, and also reads the input."""

    state_size, output_size, recurrence_kind = 3, 2, "elementwise"

    def build(self, input_shape):
        self.kernel = self.add_weight(shape=(input_shape[-1], 3))
        self.decay = self.add_weight(shape=(3,))
        self.readout = self.add_weight(shape=(3, 2))

    def project(self, weights, inputs):
        return inputs @ weights[self.kernel]

    def step(self, weights, projected, state):
        return [tf.sigmoid(weights[self.decay]) * state[0] + projected]

    def step_output(self, weights, projected, state):
        return tf.tanh(weights.dot(state[0] * tf.sigmoid(projected), self.readout))
