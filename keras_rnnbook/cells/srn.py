"""The simple recurrent network."""

from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook._types import Activation, State
from keras_rnnbook.cells.gated import GatedCell
from keras_rnnbook.ops import Weights


@keras.saving.register_keras_serializable("keras_rnnbook.cells")
class SRNCell(GatedCell):
    """Elman's cell: `h' = activation(W x + U h + b)`.

    It takes the arguments of `keras.layers.SimpleRNNCell`, and `layer_norm`. The weights are
    `kernel (features, units)`, `recurrent_kernel (units, units)` and `bias (units,)`.

    >>> rb.layers.RNN(rb.cells.SRNCell(4))(np.ones((2, 5, 3))).shape
    TensorShape([2, 4])
    """

    _gates = 1
    state_names = ("h",)
    _saved = ("layer_norm",)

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
        return [self.activation(self._preactivation(weights, projected, state[0]))]
