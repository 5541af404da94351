"""The gated recurrent unit."""

from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook._types import Activation, State, Tensors
from keras_rnnbook.cells.gated import GatedCell
from keras_rnnbook.ops import Weights


@keras.saving.register_keras_serializable("keras_rnnbook.cells")
class GRUCell(GatedCell):
    """The GRU cell.

        z, r = σ(W x + U h + b)
        g = tanh(W x + b + r (U h + b'))    with reset_after=True
        g = tanh(W x + b + U (r h))         otherwise
        h' = z h + (1 - z) g

    It takes the arguments of `keras.layers.GRUCell`, and `layer_norm`. The weights are
    `kernel (features, 3 units)`, `recurrent_kernel (units, 3 units)` and `bias (2, 3 units)`,
    or `(3 units,)` without `reset_after`.

    >>> rb.layers.RNN(rb.cells.GRUCell(4))(np.ones((2, 5, 3))).shape
    TensorShape([2, 4])
    """

    _gates = 3
    state_names = ("h",)
    _saved = ("layer_norm", "recurrent_activation", "reset_after")

    def __init__(
        self,
        units: int,
        activation: Activation = "tanh",
        recurrent_activation: Activation = "sigmoid",
        use_bias: bool = True,
        *,
        reset_after: bool = True,
        layer_norm: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(units, activation, use_bias, layer_norm=layer_norm, **kwargs)
        self.recurrent_activation = keras.activations.get(recurrent_activation)
        self.reset_after = reset_after

    def step(self, weights: Weights, projected: tf.Tensor, state: State) -> State:
        (h,) = state
        n, kernel = self.units, self.recurrent_kernel
        gates, candidate = slice(0, 2 * n), slice(2 * n, 3 * n)
        dropped = weights.drop(h, self.recurrent_noise)
        x_gates, x_g = tf.split(projected, [2 * n, n], axis=1)

        def open_gates(zr: tf.Tensor) -> Tensors:
            z, r = tf.split(self._normalise(weights, zr, gates), 2, axis=1)
            return [self.recurrent_activation(z), self.recurrent_activation(r)]

        if self.reset_after:
            bias = weights[self.bias][1] if self.use_bias else None
            h_gates, h_g = tf.split(weights.dot(dropped, kernel, bias), [2 * n, n], axis=1)
            z, r = open_gates(x_gates + h_gates)
            g = x_g + r * h_g
        else:
            z, r = open_gates(weights.dot(dropped, kernel, x_gates, gates))
            g = weights.dot(r * dropped, kernel, x_g, candidate)
        return [z * h + (1 - z) * self.activation(self._normalise(weights, g, candidate))]

    def _add_bias(self, width: int) -> keras.Variable:
        return self._add("bias", "bias", (2, width) if self.reset_after else (width,))

    def _input_bias(self, weights: Weights) -> tf.Tensor:
        return weights[self.bias][0] if self.reset_after else weights[self.bias]
