"""The nonlinear autoregressive network with exogenous inputs."""

from collections.abc import Sequence
from typing import Any, ClassVar

import keras
import tensorflow as tf

from keras_rnnbook import _checks
from keras_rnnbook._types import Activation, Delays, Shape, State, Tensors
from keras_rnnbook.cells.delay_line import DelayLineCell, product
from keras_rnnbook.ops import DelayLine, Weights, parse_lags


@keras.saving.register_keras_serializable("keras_rnnbook.cells")
class NARXCell(DelayLineCell):
    """`y_t = f(φ) + B φ`, with `φ = (x_t, …, x_{t-Kx}, y_{t-1}, …, y_{t-Ky})` and `f` an MLP.

    The arguments are those of `rb.layers.NARX`, and the state is `[y, inputs, outputs]`. The
    weights are a kernel and a bias for each hidden layer and for the output, then
    `bypass (taps, units)`. In `φ` the input's taps come first.

    >>> cell = rb.cells.NARXCell(1, input_delays=1, output_delays=2)
    >>> rb.layers.RNN(cell)(np.ones((2, 5, 3))).shape
    TensorShape([2, 1])
    """

    state_names = ("y", "inputs", "outputs")
    _saved: ClassVar[tuple[str, ...]] = ("input_delays", "output_delays", "hidden_units", "bypass")

    def __init__(
        self,
        units: int,
        input_delays: Delays,
        output_delays: Delays,
        hidden_units: int | Sequence[int] = (16,),
        activation: Activation = "tanh",
        use_bias: bool = True,
        *,
        bypass: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(units, activation, use_bias, **kwargs)
        self.input_delays = parse_lags("input_delays", input_delays, first=0)
        self.output_delays = parse_lags("output_delays", output_delays, first=1)
        if not tf.nest.flatten([self.input_delays, self.output_delays]):
            raise ValueError(
                "Expected at least one lag. Received: "
                f"input_delays={input_delays!r}, output_delays={output_delays!r}"
            )
        widths = tf.nest.flatten(hidden_units)
        self.hidden_units = [_checks.integer("hidden_units", n) for n in widths]
        self.bypass = bypass

    def build(self, input_shape: Shape) -> None:
        fed_back = DelayLine.from_lags("output_delays", self.output_delays, self.units)
        self._build_network(input_shape[-1], fed_back, self.units)

    def _build_network(self, features: int, fed_back: DelayLine, responses: int) -> None:
        """The first `units` responses are the outputs, and the last ones enter `fed_back`."""
        lines = DelayLine.from_lags("input_delays", self.input_delays, features), fed_back
        self.delay_lines = lines
        self.state_size = [self.units, *(line.size for line in lines)]
        taps = sum(len(line.taps) for line in lines)
        widths = [taps, *self.hidden_units]
        self._affines = [
            self._add_affine(f"hidden_{i}_", widths[i], n) for i, n in enumerate(self.hidden_units)
        ] + [self._add_affine("output_", widths[-1], responses)]
        self.bypass_kernel = None
        # Without hidden layers the output layer is already the linear term.
        if self.bypass and self.hidden_units:
            # From zero, since random linear feedback is often unstable.
            shape = taps, responses
            self.bypass_kernel = self._add("bypass", "kernel", shape, initializer="zeros")

    def step(self, weights: Weights, projected: tf.Tensor, state: State) -> State:
        (inputs, outputs), (_, past_x, past_y) = self.delay_lines, state
        x, measured = projected, None
        if x.shape[-1] != inputs.channels:  # In open loop the measured outputs follow the inputs.
            x, measured = tf.split(x, [inputs.channels, self.units], axis=1)
        y = fed_back = self.respond(weights, self.taps(x, state))
        if y.shape[1] != self.units:
            y, fed_back = tf.split(y, [self.units, outputs.channels], axis=1)
        fed_back = fed_back if measured is None else measured
        return [y, inputs.push(past_x, x), outputs.push(past_y, fed_back)]

    def taps(self, x: tf.Tensor, state: State) -> tf.Tensor:
        inputs, outputs = self.delay_lines
        return tf.concat(inputs.read(state[1], x) + outputs.read(state[2]), axis=1)

    def respond(self, weights: Weights, taps: tf.Tensor) -> tf.Tensor:
        return self.activations(weights, taps)[-1]

    def activations(self, weights: Weights, taps: tf.Tensor) -> Tensors:
        """What each layer reads, and last the response."""
        (*hidden, output), values = self._affines, [taps]
        for layer in hidden:
            values.append(self.activation(self._affine(weights, values[-1], layer)))
        y = self._affine(weights, values[-1], output)
        if self.bypass_kernel is not None:
            y = product(weights, taps, self.bypass_kernel, y)
        return [*values, y]
