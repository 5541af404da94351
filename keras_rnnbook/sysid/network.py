"""A NARX layer between two scalings, in closed and in open loop."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook._types import Shape
from keras_rnnbook.graph import CausalModel, Runner, reading
from keras_rnnbook.layers.named import NARX
from keras_rnnbook.ops import longest
from keras_rnnbook.sysid.least_squares import LeastSquares
from keras_rnnbook.sysid.records import Pair
from keras_rnnbook.training import Model

NamedState = dict[str, np.ndarray]


@keras.saving.register_keras_serializable("keras_rnnbook.models")
class Scaling(keras.layers.Layer):
    """From the user's units to zero mean and unit spread, or back."""

    per_step = True

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.supports_masking = True

    def build(self, input_shape: Shape) -> None:
        options = {"dtype": "float64", "trainable": False, "autocast": False}
        self.mean = self.add_weight((input_shape[-1],), "zeros", name="mean", **options)
        self.scale = self.add_weight((input_shape[-1],), "ones", name="scale", **options)

    def adapt(self, values: np.ndarray) -> None:
        constant = np.ptp(values, axis=0) == 0
        self.mean.assign(np.where(constant, values[0], values.mean(axis=0)))
        self.scale.assign(np.where(constant, np.maximum(abs(values[0]), 1), values.std(axis=0)))

    def call(self, x: tf.Tensor, back: bool = False) -> tf.Tensor:
        mean, scale = (tf.cast(v.value, x.dtype) for v in (self.mean, self.scale))
        return _scaled(x, mean, scale, back)

    def exactly(self, x: np.ndarray, back: bool = False) -> np.ndarray:
        """The same in float64, which keeps a small signal that rides on a large offset."""
        with np.errstate(over="ignore"):
            return _scaled(x, self.mean.numpy(), self.scale.numpy(), back)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape


def _scaled(x: tf.Tensor, mean: tf.Tensor, scale: tf.Tensor, back: bool) -> tf.Tensor:
    return x * scale + mean if back else (x - mean) / scale


class Network:
    """Owns the layers. Its methods on arrays work in scaled units."""

    def __init__(self, layer: NARX, inputs: int) -> None:
        self.layer, self.widths = layer, (inputs, layer.units)
        self.lags = max(longest(layer.cell.input_delays), longest(layer.cell.output_delays), 1)
        self.u = Scaling(name="u_scaling", dtype=layer.compute_dtype)
        self.y = Scaling(name="y_scaling", dtype=layer.compute_dtype)
        u, y = self._inputs()
        self._closed = Model(u, layer(u))
        # No state is kept here, so threads may share the model.
        models = self._closed, Model([u, y], layer([u, y]))
        self._causal = [CausalModel(model, "Simulation") for model in models]
        self._runners = list(map(Runner, self._causal))

    @cached_property
    def problem(self) -> LeastSquares:
        """The closed loop's. It is kept, as compiling it takes seconds."""
        return LeastSquares(self._closed)

    def model(self, name: str, closed: bool) -> Model:
        """A Keras model in the user's units."""
        u, y = self._inputs()
        scaled = self.layer(self.u(u) if closed else [self.u(u), self.y(y)])
        named = keras.layers.Identity(name="prediction", dtype=self.layer.compute_dtype)
        return Model(u if closed else [u, y], named(self.y(scaled, back=True)), name=name)

    def taps(self) -> list[tuple[int, ...]]:
        """For each row of the first kernel: 0 for `u` or 1 for `y`, the lag, and the channel."""
        lines = self.layer.cell.delay_lines
        return [(signal, *tap) for signal, line in enumerate(lines) for tap in line.taps]

    def scaled(self, u: np.ndarray, y: np.ndarray) -> Pair:
        return self.u.exactly(u), self.y.exactly(y)

    def state_after(self, u: np.ndarray, y: np.ndarray) -> NamedState:
        """The state after measured histories `(batch, time, channels)`."""
        model = self._causal[1]
        _, state = self._runners[1](reading.read_finite_batch(model, [u, y]), [])
        return dict(zip(model.state, map(np.array, state), strict=True))

    def run(self, state: NamedState, u: np.ndarray) -> np.ndarray:
        """The closed loop's outputs for `(batch, time, inputs)`."""
        model = self._causal[0]
        batch, start = reading.read_finite_batch(model, u), reading.read_state(model, state)
        return self._runners[0](batch, start)[0][0].astype(np.float64)

    def segments(
        self, pairs: Sequence[Pair], length: int, stride: int
    ) -> tuple[NamedState, np.ndarray, np.ndarray]:
        """Cuts scaled records into rows of `length` steps, each with its measured start.

        Returns the state, the inputs, and the outputs, which are NaN past a record's end.
        """
        parts = []
        for u, y in pairs:
            rows = np.arange(self.lags, len(y), stride)[:, None] + np.arange(-self.lags, length)
            within = np.minimum(rows, len(y) - 1)
            parts.append((u[within], np.where((rows == within)[..., None], y[within], np.nan)))
        u, y = map(np.concatenate, zip(*parts, strict=True))
        state = self.state_after(u[:, : self.lags], y[:, : self.lags])
        return state, u[:, self.lags :], y[:, self.lags :]

    def _inputs(self) -> list[keras.KerasTensor]:
        return [
            keras.Input((None, width), dtype=self.layer.compute_dtype, name=name)
            for name, width in zip("uy", self.widths, strict=True)
        ]
