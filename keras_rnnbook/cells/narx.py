"""The cell of the nonlinear autoregressive network with exogenous inputs."""

from collections.abc import Sequence
from typing import Any, ClassVar

import keras
import tensorflow as tf

from keras_rnnbook import _checks
from keras_rnnbook._types import Activation, Delays, Shape, State, Tensors
from keras_rnnbook.cells.delay_line import DelayLineCell, apply_kernel
from keras_rnnbook.ops import DelayLine, Weights, parse_lags


@keras.saving.register_keras_serializable("keras_rnnbook.cells")
class NARXCell(DelayLineCell):
    """The NARX cell, which computes its output from past inputs and from its own past outputs.

        y_t = MLP(φ) + B φ,    φ = (x_t, …, x_{t-Kx}, y_{t-1}, …, y_{t-Ky})

    The state is `[y, inputs, outputs]`, where the last two are delay lines. The weights are a
    kernel and a bias for each hidden layer and for the output, and then `bypass (taps, units)`,
    which is `B`. In `φ` the input's taps come first.

    Args:
        units: The number of outputs.
        input_delays: `Kx` for the lags 0…Kx, a list of exact lags, or one list for each feature.
        output_delays: `Ky` for the lags 1…Ky, a list of exact lags, or one list for each output.
        hidden_units: The widths of the hidden layers. With none, the cell is linear.
        activation: The function of the hidden layers. The output is linear.
        use_bias: Whether each layer has a bias.
        bypass: Whether to add the linear term `B φ`.
        **kwargs: `dropout`, `seed`, `name`, `dtype`, and the initializer, regularizer and
            constraint of `kernel` and `bias`, as in `kernel_initializer`.

    Raises:
        ValueError: If a width is not a positive integer, there is no lag, a lag is out of range
            or repeated, or `recurrent_dropout` is given.

    Examples:
        >>> cell = rb.cells.NARXCell(1, input_delays=1, output_delays=2)
        >>> rb.layers.RNN(cell)(np.ones((2, 5, 3))).shape
        TensorShape([2, 1])
    """

    state_names = ("y", "inputs", "outputs")
    _config_keys: ClassVar[tuple[str, ...]] = (
        "input_delays",
        "output_delays",
        "hidden_units",
        "bypass",
    )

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
        self.hidden_units = [_checks.integer("hidden_units", width) for width in widths]
        self.bypass = bypass

    def build(self, input_shape: Shape) -> None:
        feedback_line = DelayLine.from_lags("output_delays", self.output_delays, self.units)
        self._build_network(input_shape[-1], feedback_line, response_size=self.units)

    def _build_network(self, features: int, feedback_line: DelayLine, response_size: int) -> None:
        """Add the delay lines, and the weights of a network with `response_size` results.

        The first `units` results are the outputs, and the last ones enter `feedback_line`.
        """
        input_line = DelayLine.from_lags("input_delays", self.input_delays, features)
        self.delay_lines = (input_line, feedback_line)
        self.state_size = [self.units, input_line.size, feedback_line.size]

        num_taps = len(input_line.taps) + len(feedback_line.taps)
        layers = []
        input_size = num_taps
        for i, width in enumerate(self.hidden_units):
            layers.append(self._add_affine(f"hidden_{i}_", input_size, width))
            input_size = width
        layers.append(self._add_affine("output_", input_size, response_size))
        self._affines = layers

        self.bypass_kernel = None
        # Without hidden layers the output layer is already the linear term.
        if self.bypass and self.hidden_units:
            # It starts at zero, since random linear feedback is often unstable.
            self.bypass_kernel = self._add_weight_as(
                "kernel", "bypass", (num_taps, response_size), initializer="zeros"
            )

    def step(self, weights: Weights, projected: tf.Tensor, state: State) -> State:
        input_line, feedback_line = self.delay_lines
        _, past_inputs, past_feedback = state
        # In open loop the measured outputs follow the inputs, and are fed back instead of `y`.
        is_open_loop = projected.shape[-1] != input_line.channels
        x = projected
        if is_open_loop:
            x, measured = tf.split(projected, [input_line.channels, self.units], axis=1)

        response = self.respond(weights, self.taps(x, state))
        if response.shape[1] == self.units:
            y = feedback = response
        else:  # A state-space cell feeds back hidden states, which follow its outputs.
            y, feedback = tf.split(response, [self.units, feedback_line.channels], axis=1)
        if is_open_loop:
            feedback = measured
        return [y, input_line.push(past_inputs, x), feedback_line.push(past_feedback, feedback)]

    def taps(self, x: tf.Tensor, state: State) -> tf.Tensor:
        """Return `φ`, `(batch, taps)`, for the present input `x` and the state before it."""
        input_line, feedback_line = self.delay_lines
        return tf.concat(input_line.read(state[1], x) + feedback_line.read(state[2]), axis=1)

    def respond(self, weights: Weights, taps: tf.Tensor) -> tf.Tensor:
        return self.activations(weights, taps)[-1]

    def activations(self, weights: Weights, taps: tf.Tensor) -> Tensors:
        """Return the taps, the output of each hidden layer, and last the network's response."""
        *hidden_layers, output_layer = self._affines
        values = [taps]
        for layer in hidden_layers:
            values.append(self.activation(self._apply_affine(weights, values[-1], layer)))
        response = self._apply_affine(weights, values[-1], output_layer)
        if self.bypass_kernel is not None:
            response = apply_kernel(weights, taps, self.bypass_kernel, plus=response)
        return [*values, response]
