"""The time-delay neural network."""

from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook._types import Activation, Delays, Shape, State
from keras_rnnbook.cells.delay_line import DelayLineCell
from keras_rnnbook.ops import DelayLine, Weights, longest_lag, parse_lags


@keras.saving.register_keras_serializable("keras_rnnbook.cells")
class TDNNCell(DelayLineCell):
    """`h_t = activation(Σ_k W_k x_{t-k} + b)` over the chosen lags, with state `[h, inputs]`.

    The arguments are those of `rb.layers.TDNN`. The weights are `kernel (lags · features, units)`,
    in blocks of one lag each, and `bias (units,)`.

    >>> rb.layers.RNN(rb.cells.TDNNCell(4, delays=2))(np.ones((2, 5, 3))).shape
    TensorShape([2, 4])
    """

    state_names = ("h", "inputs")
    recurrence_kind = "none"
    _saved = ("delays",)

    def __init__(
        self,
        units: int,
        delays: Delays,
        activation: Activation = "tanh",
        use_bias: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(units, activation, use_bias, **kwargs)
        self.delays = parse_lags("delays", delays, first=0)
        if not tf.nest.flatten(self.delays):
            raise ValueError(f"Expected at least one lag. Received: delays={delays!r}")

    @property
    def receptive_field(self) -> int:
        """How many steps an output spans, the present one included."""
        return longest_lag(self.delays) + 1

    def build(self, input_shape: Shape) -> None:
        line = DelayLine.from_lags("delays", self.delays, input_shape[-1])
        self.delay_lines, self.state_size = (line,), [self.units, line.size]
        self.kernel, self.bias = self._add_affine("", len(line.taps), self.units)

    def step(self, weights: Weights, projected: tf.Tensor, state: State) -> State:
        (line,), past = self.delay_lines, state[1]
        taps = tf.concat(line.read(past, projected), axis=1)
        return [self.respond(weights, taps), line.push(past, projected)]

    def respond(self, weights: Weights, taps: tf.Tensor) -> tf.Tensor:
        return self.activation(self._affine(weights, taps, (self.kernel, self.bias)))
