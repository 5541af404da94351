"""The cell of the simple recurrent network."""

from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook._types import Activation, State
from keras_rnnbook.cells.gated import GatedCell
from keras_rnnbook.ops import Weights


@keras.saving.register_keras_serializable("keras_rnnbook.cells")
class SRNCell(GatedCell):
    """Elman's cell, `h' = activation(W x + U h + b)`, with the state `[h]`.

    It has the arguments and weights of `keras.layers.SimpleRNNCell`: `kernel (features, units)`,
    `recurrent_kernel (units, units)` and `bias (units,)`.

    Args:
        units: The width of the state and of the output.
        activation: The function that gives the next state.
        use_bias: Whether to add `b`.
        layer_norm: Whether to standardise the pre-activations, and scale them by one more weight,
            `gain (units,)`, before the bias is added.
        **kwargs: `dropout`, `recurrent_dropout`, `seed`, `name`, `dtype`, and the initializer,
            regularizer and constraint of `kernel`, `recurrent` and `bias`, as in
            `kernel_initializer`.

    Raises:
        ValueError: If `units` is not a positive integer, or a dropout rate is not in [0, 1).

    Examples:
        >>> rb.layers.RNN(rb.cells.SRNCell(4))(np.ones((2, 5, 3))).shape
        TensorShape([2, 4])
    """

    state_names = ("h",)
    _num_gates = 1
    _config_keys = ("layer_norm",)

    def __init__(
        self,
        units: int,
        activation: Activation = "tanh",
        use_bias: bool = True,
        *,
        layer_norm: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(units, activation, use_bias, layer_norm=layer_norm, **kwargs)

    def step(self, weights: Weights, projected: tf.Tensor, state: State) -> State:
        return [self.activation(self._compute_preactivations(weights, projected, state[0]))]
