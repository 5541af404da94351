"""What the SRN, LSTM and GRU cells share: Keras's weight layout, and layer normalisation."""

from typing import Any, ClassVar

import keras
import tensorflow as tf

from keras_rnnbook._types import Shape
from keras_rnnbook.cells.standard import StandardCell
from keras_rnnbook.ops import Weights, accumulation_dtype

_EPSILON = 1e-3  # that of keras.layers.LayerNormalization


class GatedCell(StandardCell):
    """A cell with `_gates` blocks of `units` pre-activations, each from the input and from `h`."""

    _gates: ClassVar[int]
    _roles: ClassVar = {"kernel": "glorot_uniform", "recurrent": "orthogonal", "bias": "zeros"}

    def __init__(self, *args: Any, layer_norm: bool, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.layer_norm, self.state_size = layer_norm, [self.units] * len(self.state_names)

    def build(self, input_shape: Shape) -> None:
        width = self._gates * self.units
        self.kernel = self._add("kernel", "kernel", (input_shape[-1], width))
        self.recurrent_kernel = self._add("recurrent_kernel", "recurrent", (self.units, width))
        self.bias = self._add_bias(width) if self.use_bias else None
        if self.layer_norm:
            self.gain = self.add_weight(name="gain", shape=(width,), initializer="ones")

    def project(self, weights: Weights, inputs: tf.Tensor) -> tf.Tensor:
        projected = tf.matmul(inputs, weights[self.kernel])
        if self.use_bias and not self.layer_norm:
            projected = tf.nn.bias_add(projected, self._input_bias(weights))
        return projected

    def _add_bias(self, width: int) -> keras.Variable:
        return self._add("bias", "bias", (width,))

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
        exact = tf.cast(z, accumulation_dtype(z.dtype))
        centred = exact - tf.reduce_mean(exact, axis=1, keepdims=True)
        variance = tf.reduce_mean(centred * centred, axis=1, keepdims=True)
        z = tf.cast(centred * tf.math.rsqrt(variance + _EPSILON), z.dtype)
        z *= weights[self.gain][columns]
        return z + self._input_bias(weights)[columns] if self.use_bias else z
