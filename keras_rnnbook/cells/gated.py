"""What the SRN, LSTM and GRU cells share: Keras's weight layout, and layer normalisation."""

from typing import Any, ClassVar

import keras
import tensorflow as tf

from keras_rnnbook import _checks
from keras_rnnbook.cells.base import Cell
from keras_rnnbook.cells.options import WeightOptions
from keras_rnnbook.ops.tensors import wide
from keras_rnnbook.ops.weights import Weights

_EPSILON = 1e-3  # that of keras.layers.LayerNormalization


class GatedCell(Cell):
    """A cell with `_gates` blocks of `units` pre-activations, each from the input and from `h`."""

    _gates: ClassVar[int]

    def __init__(
        self, units: int, activation: Any, use_bias: bool, layer_norm: bool, **kwargs: Any
    ) -> None:
        options = WeightOptions(
            kwargs, kernel="glorot_uniform", recurrent="orthogonal", bias="zeros"
        )
        super().__init__(**kwargs)
        self._options = options
        self.units = _checks.integer("units", units)
        self.activation = keras.activations.get(activation)
        self.use_bias = use_bias
        self.layer_norm = layer_norm
        self.state_size = [self.units] * len(self.state_names)

    def build(self, input_shape: Any) -> None:
        width = self._gates * self.units
        self.kernel = self.add_weight(
            name="kernel", shape=(input_shape[-1], width), **self._options["kernel"]
        )
        self.recurrent_kernel = self.add_weight(
            name="recurrent_kernel", shape=(self.units, width), **self._options["recurrent"]
        )
        self.bias = None
        if self.use_bias:
            self.bias = self.add_weight(name="bias", **self._bias_arguments(width))
        if self.layer_norm:
            self.gain = self.add_weight(name="gain", shape=(width,), initializer="ones")

    def project(self, weights: Weights, inputs: tf.Tensor) -> tf.Tensor:
        projected = tf.matmul(inputs, weights[self.kernel])
        if self.use_bias and not self.layer_norm:
            projected = tf.nn.bias_add(projected, self._input_bias(weights))
        return projected

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            **self._options.get_config(),
            "units": self.units,
            "activation": keras.activations.serialize(self.activation),
            "use_bias": self.use_bias,
            "layer_norm": self.layer_norm,
        }

    def _bias_arguments(self, width: int) -> dict[str, Any]:
        return {"shape": (width,), **self._options["bias"]}

    def _input_bias(self, weights: Weights) -> tf.Tensor:
        return weights[self.bias]

    def _preactivation(self, weights: Weights, projected: tf.Tensor, h: tf.Tensor) -> tf.Tensor:
        """`z = W x + U h + b`, for all gates."""
        h = weights.drop(h, self.recurrent_noise)
        return self._normalise(weights, weights.dot(h, self.recurrent_kernel, plus=projected))

    def _normalise(self, weights: Weights, z: tf.Tensor, columns: slice = slice(None)) -> tf.Tensor:
        """With `layer_norm`, `gain * (z - mean) / deviation + b`: the bias comes afterwards."""
        if not self.layer_norm:
            return z
        exact = tf.cast(z, wide(z.dtype))
        centred = exact - tf.reduce_mean(exact, axis=1, keepdims=True)
        variance = tf.reduce_mean(centred * centred, axis=1, keepdims=True)
        z = tf.cast(centred * tf.math.rsqrt(variance + _EPSILON), z.dtype)
        z *= weights[self.gain][columns]
        return z + self._input_bias(weights)[columns] if self.use_bias else z
