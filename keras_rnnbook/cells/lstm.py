"""The cell of the long short-term memory."""

from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook import _checks
from keras_rnnbook._types import Activation, Shape, State
from keras_rnnbook.cells.gated import GatedCell
from keras_rnnbook.ops import Weights


@keras.saving.register_keras_serializable("keras_rnnbook.cells")
class LSTMCell(GatedCell):
    """The LSTM cell, with the state `[h, c]`.

        i, f, g, o = W x + U h + b
        c' = σ(f) c + σ(i) tanh(g)
        h' = σ(o) tanh(c')
        h' = P (σ(o) tanh(c'))    with proj_size

    It has the arguments and weights of `keras.layers.LSTMCell`: `kernel (features, 4 units)`,
    `recurrent_kernel (units, 4 units)` and `bias (4 units,)`. With `proj_size`,
    `recurrent_kernel` is `(proj_size, 4 units)`, and the last weight is `P`,
    `projection_kernel (units, proj_size)`.

    Args:
        units: The width of `c`. Without `proj_size` it is also that of `h`, which is the output.
        activation: The function that is written as tanh above.
        recurrent_activation: The function of the gates, written as σ above.
        use_bias: Whether to add `b`.
        unit_forget_bias: Whether the bias of the forget gate `f` starts at one.
        layer_norm: Whether to standardise the pre-activations of all gates together, and scale
            them by one more weight, `gain (4 units,)`, before the bias is added.
        proj_size: The width to which `h` is projected, which is less than `units`. As in PyTorch,
            0 means no projection. `P` takes the initializer, regularizer and constraint of
            `recurrent`.
        **kwargs: `dropout`, `recurrent_dropout`, `seed`, `name`, `dtype`, and the initializer,
            regularizer and constraint of `kernel`, `recurrent` and `bias`, as in
            `kernel_initializer`.

    Raises:
        ValueError: If `units` is not a positive integer, `proj_size` is not an integer in
            [0, units), or a dropout rate is not in [0, 1).

    Examples:
        >>> rb.layers.RNN(rb.cells.LSTMCell(4))(np.ones((2, 5, 3))).shape
        TensorShape([2, 4])
    """

    state_names = ("h", "c")
    _num_gates = 4
    _config_keys = ("layer_norm", "proj_size", "recurrent_activation", "unit_forget_bias")

    def __init__(
        self,
        units: int,
        activation: Activation = "tanh",
        recurrent_activation: Activation = "sigmoid",
        use_bias: bool = True,
        *,
        unit_forget_bias: bool = True,
        layer_norm: bool = False,
        proj_size: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(units, activation, use_bias, layer_norm=layer_norm, **kwargs)
        self.recurrent_activation = keras.activations.get(recurrent_activation)
        self.unit_forget_bias = unit_forget_bias
        self.proj_size = _checks.integer("proj_size", proj_size, minimum=0)
        if self.proj_size >= self.units:
            raise ValueError(
                "Expected `proj_size` to be less than `units`, or 0 for no projection. "
                f"Received: proj_size={proj_size}, units={units}"
            )
        self.state_size = [self.proj_size or self.units, self.units]

    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        if self.proj_size:
            self.projection_kernel = self._add_weight_as(
                "recurrent", "projection_kernel", (self.units, self.proj_size)
            )

    def step(self, weights: Weights, projected: tf.Tensor, state: State) -> State:
        h, c = state
        gate = self.recurrent_activation
        preactivations = self._compute_preactivations(weights, projected, h)
        i, f, g, o = tf.split(preactivations, self._num_gates, axis=1)
        c = gate(f) * c + gate(i) * self.activation(g)
        h = gate(o) * self.activation(c)
        if self.proj_size:
            h = weights.dot(h, self.projection_kernel)
        return [h, c]

    def _add_bias(self, width: int) -> keras.Variable:
        if not self.unit_forget_bias:
            return super()._add_bias(width)
        initializer = self._weight_options.value["bias"]["initializer"]

        def initialize_with_unit_forget_bias(shape: Shape, dtype: str) -> tf.Tensor:
            input_gate = initializer((self.units,), dtype)
            forget_gate = tf.ones(self.units, dtype)
            candidate_and_output_gate = initializer((2 * self.units,), dtype)
            return tf.concat([input_gate, forget_gate, candidate_and_output_gate], 0)

        return self._add_weight_as(
            "bias", "bias", (width,), initializer=initialize_with_unit_forget_bias
        )
