"""The cell of the time-delay neural network."""

from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook._types import Activation, Delays, Shape, State
from keras_rnnbook.cells.delay_line import DelayLineCell
from keras_rnnbook.ops import DelayLine, Weights, longest_lag, parse_lags


@keras.saving.register_keras_serializable("keras_rnnbook.cells")
class TDNNCell(DelayLineCell):
    """The time-delay cell, `h_t = activation(Σ_k W_k x_{t-k} + b)` over the chosen lags `k`.

    The state is `[h, inputs]`, where `inputs` is a delay line. The weights are
    `kernel (lags · features, units)`, in blocks of one lag each, and `bias (units,)`.

    Args:
        units: The width of the output.
        delays: `K` for the lags 0…K, a list of exact lags, or one such list for each feature.
        activation: The function of the output.
        use_bias: Whether to add `b`.
        **kwargs: `dropout`, `seed`, `name`, `dtype`, and the initializer, regularizer and
            constraint of `kernel` and `bias`, as in `kernel_initializer`.

    Raises:
        ValueError: If `units` is not a positive integer, there is no lag, a lag is negative or
            repeated, or `recurrent_dropout` is given.

    Examples:
        >>> rb.layers.RNN(rb.cells.TDNNCell(4, delays=2))(np.ones((2, 5, 3))).shape
        TensorShape([2, 4])
    """

    state_names = ("h", "inputs")
    recurrence_kind = "none"
    _config_keys = ("delays",)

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
        """The number of time steps that an output spans, including the present one."""
        return longest_lag(self.delays) + 1

    def build(self, input_shape: Shape) -> None:
        line = DelayLine.from_lags("delays", self.delays, input_shape[-1])
        self.delay_lines = (line,)
        self.state_size = [self.units, line.size]
        self.kernel, self.bias = self._add_affine("", len(line.taps), self.units)

    def step(self, weights: Weights, projected: tf.Tensor, state: State) -> State:
        (line,) = self.delay_lines
        past_inputs = state[1]
        taps = tf.concat(line.read(past_inputs, projected), axis=1)
        return [self.respond(weights, taps), line.push(past_inputs, projected)]

    def respond(self, weights: Weights, taps: tf.Tensor) -> tf.Tensor:
        return self.activation(self._apply_affine(weights, taps, (self.kernel, self.bias)))
