"""The nonlinear autoregressive network with exogenous inputs."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_rnnbook import _checks
from keras_rnnbook._released import register
from keras_rnnbook.cells.delayed import DelayedCell
from keras_rnnbook.ops.delays import DelayLine, parse_lags
from keras_rnnbook.ops.modes import Sweep
from keras_rnnbook.ops.tensors import Tensors
from keras_rnnbook.ops.weights import Weights


@register("keras_rnnbook.cells")
class NARXCell(DelayedCell):
    """`y_t = f(φ) + B φ`, with `φ = (x_t, …, x_{t-Kx}, y_{t-1}, …, y_{t-Ky})` and `f` an MLP.

    The arguments are those of `rb.layers.NARX`, and the state is `[y, inputs, outputs]`. The
    weights are a kernel and a bias for each hidden layer and for the output, then
    `bypass (taps, units)`. In `φ` the input's taps come first.

    >>> cell = rb.cells.NARXCell(1, input_delays=1, output_delays=2)
    >>> rb.layers.RNN(cell)(np.ones((2, 5, 3))).shape
    TensorShape([2, 1])
    """

    state_names = ("y", "inputs", "outputs")

    def __init__(
        self,
        units: int,
        input_delays: Any,
        output_delays: Any,
        hidden_units: int | Sequence[int] = (16,),
        activation: Any = "tanh",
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
        self.hidden_units = [
            _checks.integer("hidden_units", n) for n in tf.nest.flatten(hidden_units)
        ]
        self.bypass = bypass

    def build(self, input_shape: Any) -> None:
        self._inputs = DelayLine.of("input_delays", self.input_delays, input_shape[-1])
        self._outputs = DelayLine.of("output_delays", self.output_delays, self.units)
        self.state_size = [self.units, self._inputs.size, self._outputs.size]
        taps = len(self._inputs.taps) + len(self._outputs.taps)
        widths = [taps, *self.hidden_units]
        self._affines = [
            self._add_affine(f"hidden_{i}_", widths[i], n) for i, n in enumerate(self.hidden_units)
        ] + [self._add_affine("output_", widths[-1], self.units)]
        self.bypass_kernel = None
        # Without hidden layers the output layer is already the linear term.
        if self.bypass and self.hidden_units:
            # From zero, since random linear feedback is often unstable.
            options = self._options["kernel"] | {"initializer": "zeros"}
            self.bypass_kernel = self.add_weight(name="bypass", shape=(taps, self.units), **options)

    def step(self, weights: Weights, projected: tf.Tensor, state: Tensors) -> Tensors:
        _, inputs, outputs = state
        x, measured = self._split(projected)
        taps = self._inputs.read(inputs, x) + self._outputs.read(outputs)
        y = self._respond(weights, tf.concat(taps, axis=1))
        fed_back = y if measured is None else measured
        return [y, self._inputs.push(inputs, x), self._outputs.push(outputs, fed_back)]

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "input_delays": self.input_delays,
            "output_delays": self.output_delays,
            "hidden_units": self.hidden_units,
            "bypass": self.bypass,
        }

    def _split(self, x: tf.Tensor) -> Sequence[Any]:
        """In open loop, the layer appends the measured outputs to the inputs."""
        width = self._inputs.channels
        return (x, None) if x.shape[-1] == width else tf.split(x, [width, self.units], axis=-1)

    def _respond(self, weights: Weights, taps: tf.Tensor) -> tf.Tensor:
        *hidden, output = self._affines
        x = taps
        for layer in hidden:
            x = self.activation(self._affine(weights, x, layer))
        y = self._affine(weights, x, output)
        return y if self.bypass_kernel is None else weights.dot(taps, self.bypass_kernel, y)

    def _sweep(self, width: int) -> Sweep | None:
        def open_loop(weights: Weights, xy: tf.Tensor, state: Tensors, lengths: tf.Tensor) -> Any:
            x, y = self._split(xy)
            x_taps, inputs = self._inputs.sweep(state[1], x, lengths)
            y_taps, outputs = self._outputs.sweep(state[2], y, lengths)
            return self._respond_to_all(weights, x_taps + y_taps), [None, inputs, outputs]

        return None if width == self._inputs.channels else open_loop
