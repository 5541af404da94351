"""The time-delay neural network."""

from typing import Any

import tensorflow as tf

from keras_rnnbook._released import register
from keras_rnnbook.cells.delayed import DelayedCell
from keras_rnnbook.ops.delays import DelayLine, longest, parse_lags
from keras_rnnbook.ops.modes import Sweep
from keras_rnnbook.ops.tensors import Tensors
from keras_rnnbook.ops.weights import Weights


@register("keras_rnnbook.cells")
class TDNNCell(DelayedCell):
    """`h_t = activation(Σ_k W_k x_{t-k} + b)` over the chosen lags, with state `[h, inputs]`.

    The arguments are those of `rb.layers.TDNN`. The weights are `kernel (lags · features, units)`,
    in blocks of one lag each, and `bias (units,)`.

    >>> rb.layers.RNN(rb.cells.TDNNCell(4, delays=2))(np.ones((2, 5, 3))).shape
    TensorShape([2, 4])
    """

    state_names = ("h", "inputs")

    def __init__(
        self,
        units: int,
        delays: Any,
        activation: Any = "tanh",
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
        return longest(self.delays) + 1

    def build(self, input_shape: Any) -> None:
        self._line = DelayLine.of("delays", self.delays, input_shape[-1])
        self.state_size = [self.units, self._line.size]
        self.kernel, self.bias = self._add_affine("", len(self._line.taps), self.units)

    def step(self, weights: Weights, projected: tf.Tensor, state: Tensors) -> Tensors:
        taps = tf.concat(self._line.read(state[1], projected), axis=1)
        return [self._respond(weights, taps), self._line.push(state[1], projected)]

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "delays": self.delays}

    def _respond(self, weights: Weights, taps: tf.Tensor) -> tf.Tensor:
        return self.activation(self._affine(weights, taps, (self.kernel, self.bias)))

    def _sweep(self, width: int) -> Sweep:
        def convolve(weights: Weights, x: tf.Tensor, state: Tensors, lengths: tf.Tensor) -> Any:
            taps, line = self._line.sweep(state[1], x, lengths)
            return self._respond_to_all(weights, taps), [None, line]

        return convolve
