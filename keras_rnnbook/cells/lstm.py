"""Long short-term memory."""

from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook._types import Activation, Shape, State
from keras_rnnbook.cells.gated import GatedCell
from keras_rnnbook.ops import Weights


@keras.saving.register_keras_serializable("keras_rnnbook.cells")
class LSTMCell(GatedCell):
    """The LSTM cell, with state `[h, c]`.

        i, f, g, o = W x + U h + b
        c' = σ(f) c + σ(i) tanh(g)
        h' = σ(o) tanh(c')

    It takes the arguments of `keras.layers.LSTMCell`, and `layer_norm`. The weights are
    `kernel (features, 4 units)`, `recurrent_kernel (units, 4 units)` and `bias (4 units,)`.

    >>> rb.layers.RNN(rb.cells.LSTMCell(4))(np.ones((2, 5, 3))).shape
    TensorShape([2, 4])
    """

    _gates = 4
    state_names = ("h", "c")
    _saved = ("layer_norm", "recurrent_activation", "unit_forget_bias")

    def __init__(
        self,
        units: int,
        activation: Activation = "tanh",
        recurrent_activation: Activation = "sigmoid",
        use_bias: bool = True,
        *,
        unit_forget_bias: bool = True,
        layer_norm: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(units, activation, use_bias, layer_norm=layer_norm, **kwargs)
        self.recurrent_activation = keras.activations.get(recurrent_activation)
        self.unit_forget_bias = unit_forget_bias

    def step(self, weights: Weights, projected: tf.Tensor, state: State) -> State:
        h, c = state
        gate = self.recurrent_activation
        i, f, g, o = tf.split(self._preactivation(weights, projected, h), 4, axis=1)
        c = gate(f) * c + gate(i) * self.activation(g)
        return [gate(o) * self.activation(c), c]

    def _add_bias(self, width: int) -> keras.Variable:
        given, n = self._options.value["bias"]["initializer"], self.units

        def remembering(shape: Shape, dtype: str) -> tf.Tensor:
            return tf.concat([given((n,), dtype), tf.ones(n, dtype), given((2 * n,), dtype)], 0)

        initializer = remembering if self.unit_forget_bias else given
        return self._add("bias", "bias", (width,), initializer=initializer)
