"""The cell of the gated recurrent unit."""

from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook._types import Activation, State, Tensors
from keras_rnnbook.cells.gated import GatedCell
from keras_rnnbook.ops import Weights


@keras.saving.register_keras_serializable("keras_rnnbook.cells")
class GRUCell(GatedCell):
    """The GRU cell, with the state `[h]`.

        z, r = σ(W x + U h + b)
        g = tanh(W x + b + r (U h + b'))    with reset_after=True
        g = tanh(W x + b + U (r h))         otherwise
        h' = z h + (1 - z) g

    It has the arguments and weights of `keras.layers.GRUCell`: `kernel (features, 3 units)`,
    `recurrent_kernel (units, 3 units)` and `bias (2, 3 units)`, or `(3 units,)` without
    `reset_after`.

    Args:
        units: The width of the state and of the output.
        activation: The function of the candidate `g`, written as tanh above.
        recurrent_activation: The function of the gates, written as σ above.
        use_bias: Whether to add `b` and `b'`.
        reset_after: Whether the reset gate `r` acts after the recurrent product, or before it.
        layer_norm: Whether to standardise the pre-activations, those of the gates apart from the
            candidate's, and scale them by one more weight, `gain (3 units,)`, before `b` is added.
        **kwargs: `dropout`, `recurrent_dropout`, `seed`, `name`, `dtype`, and the initializer,
            regularizer and constraint of `kernel`, `recurrent` and `bias`, as in
            `kernel_initializer`.

    Raises:
        ValueError: If `units` is not a positive integer, or a dropout rate is not in [0, 1).

    Examples:
        >>> rb.layers.RNN(rb.cells.GRUCell(4))(np.ones((2, 5, 3))).shape
        TensorShape([2, 4])
    """

    state_names = ("h",)
    _num_gates = 3
    _config_keys = ("layer_norm", "recurrent_activation", "reset_after")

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
        kernel = self.recurrent_kernel
        widths = [2 * self.units, self.units]
        gate_columns = slice(0, 2 * self.units)
        candidate_columns = slice(2 * self.units, 3 * self.units)

        def compute_gates(preactivations: tf.Tensor) -> Tensors:
            normalized = self._apply_layer_norm(weights, preactivations, gate_columns)
            return [self.recurrent_activation(gate) for gate in tf.split(normalized, 2, axis=1)]

        h_dropped = weights.drop(h, self.recurrent_noise)
        x_gates, x_candidate = tf.split(projected, widths, axis=1)
        if self.reset_after:
            recurrent_bias = weights[self.bias][1] if self.use_bias else None
            recurrent = weights.dot(h_dropped, kernel, plus=recurrent_bias)
            h_gates, h_candidate = tf.split(recurrent, widths, axis=1)
            update, reset = compute_gates(x_gates + h_gates)
            candidate = x_candidate + reset * h_candidate
        else:
            update, reset = compute_gates(weights.dot(h_dropped, kernel, x_gates, gate_columns))
            candidate = weights.dot(reset * h_dropped, kernel, x_candidate, candidate_columns)
        candidate = self.activation(self._apply_layer_norm(weights, candidate, candidate_columns))
        return [update * h + (1 - update) * candidate]

    def _add_bias(self, width: int) -> keras.Variable:
        shape = (2, width) if self.reset_after else (width,)
        return self._add_weight_as("bias", "bias", shape)

    def _get_input_bias(self, weights: Weights) -> tf.Tensor:
        return weights[self.bias][0] if self.reset_after else weights[self.bias]
