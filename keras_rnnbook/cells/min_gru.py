"""The minimal GRU (Feng et al. 2024), whose gate and candidate read only the input."""

from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook._types import Activation, Shape, State
from keras_rnnbook.cells.standard import ElementwiseCell
from keras_rnnbook.ops import Weights


@keras.saving.register_keras_serializable("keras_rnnbook.cells")
class MinGRUCell(ElementwiseCell):
    """The minimal GRU cell, in which each unit is a running mean whose rate the input sets.

        z = σ(W x + b)
        h' = (1 - z) h + z activation(U x + c)

    The state is `[h]`. The weights are `kernel (features, 2 units)`, which is `[W, U]`, and
    `bias (2 units,)`, which is `[b, c]`.

    Args:
        units: The width of the state and of the output.
        activation: The function of the candidate.
        use_bias: Whether to add `b` and `c`.
        **kwargs: `dropout`, `seed`, `name`, `dtype`, and the initializer, regularizer and
            constraint of `kernel` and `bias`, as in `kernel_initializer`.

    Raises:
        ValueError: If `units` is not a positive integer, or `recurrent_dropout` is given.

    Examples:
        >>> rb.layers.RNN(rb.cells.MinGRUCell(4))(np.ones((2, 5, 3))).shape
        TensorShape([2, 4])
    """

    state_names = ("h",)
    _config_keys = ()

    def __init__(
        self, units: int, activation: Activation = "tanh", use_bias: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(units, activation, use_bias, **kwargs)

    def build(self, input_shape: Shape) -> None:
        width = 2 * self.units
        self.kernel = self._add_weight_as("kernel", "kernel", (input_shape[-1], width))
        self.bias = self._add_weight_as("bias", "bias", (width,)) if self.use_bias else None

    def project(self, weights: Weights, inputs: tf.Tensor) -> tf.Tensor:
        projected = tf.matmul(inputs, weights[self.kernel])
        return tf.nn.bias_add(projected, weights[self.bias]) if self.use_bias else projected

    def step(self, weights: Weights, projected: tf.Tensor, state: State) -> State:
        gate, candidate = tf.split(projected, 2, axis=1)
        update = tf.sigmoid(gate)
        return [(1 - update) * state[0] + update * self.activation(candidate)]
