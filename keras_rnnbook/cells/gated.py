"""The base class of the SRN, LSTM and GRU cells: Keras's weight layout, and layer normalisation."""

from typing import Any, ClassVar

import keras
import tensorflow as tf

from keras_rnnbook._types import Activation, Shape
from keras_rnnbook.cells.standard import StandardCell
from keras_rnnbook.ops import Weights, accumulation_dtype

_LAYER_NORM_EPSILON = 1e-3  # This is the default of `keras.layers.LayerNormalization`.


class GatedCell(StandardCell):
    """A cell with several blocks of `units` pre-activations, each from the input and from `h`."""

    _num_gates: ClassVar[int]  # This counts the blocks, so it includes the candidate state.
    _default_initializers: ClassVar = {
        "kernel": "glorot_uniform",
        "recurrent": "orthogonal",
        "bias": "zeros",
    }

    def __init__(
        self, units: int, activation: Activation, use_bias: bool, *, layer_norm: bool, **kwargs: Any
    ) -> None:
        super().__init__(units, activation, use_bias, **kwargs)
        self.layer_norm = layer_norm
        self.state_size = [self.units] * len(self.state_names)

    def build(self, input_shape: Shape) -> None:
        width = self._num_gates * self.units
        self.kernel = self._add_weight_as("kernel", "kernel", (input_shape[-1], width))
        self.recurrent_kernel = self._add_weight_as(
            "recurrent", "recurrent_kernel", (self.state_size[0], width)
        )
        self.bias = self._add_bias(width) if self.use_bias else None
        if self.layer_norm:
            self.gain = self.add_weight(name="gain", shape=(width,), initializer="ones")

    def project(self, weights: Weights, inputs: tf.Tensor) -> tf.Tensor:
        projected = tf.matmul(inputs, weights[self.kernel])
        if self.use_bias and not self.layer_norm:
            projected = tf.nn.bias_add(projected, self._get_input_bias(weights))
        return projected

    def _add_bias(self, width: int) -> keras.Variable:
        return self._add_weight_as("bias", "bias", (width,))

    def _get_input_bias(self, weights: Weights) -> tf.Tensor:
        return weights[self.bias]

    def _compute_preactivations(
        self, weights: Weights, projected: tf.Tensor, h: tf.Tensor
    ) -> tf.Tensor:
        """Return `W x + U h + b` for all gates, `(batch, gates * units)`."""
        h = weights.drop(h, self.recurrent_noise)
        z = weights.dot(h, self.recurrent_kernel, plus=projected)
        return self._apply_layer_norm(weights, z)

    def _apply_layer_norm(
        self, weights: Weights, z: tf.Tensor, columns: slice = slice(None)
    ) -> tf.Tensor:
        """Return `gain * (z - mean) / deviation + b` with `layer_norm`, and else `z` itself.

        `columns` says which of the pre-activations `z` holds. The bias is added here, and not in
        `project`, because it comes after the normalisation.
        """
        if not self.layer_norm:
            return z
        precise = tf.cast(z, accumulation_dtype(z.dtype))
        centred = precise - tf.reduce_mean(precise, axis=1, keepdims=True)
        variance = tf.reduce_mean(centred * centred, axis=1, keepdims=True)
        z = tf.cast(centred * tf.math.rsqrt(variance + _LAYER_NORM_EPSILON), z.dtype)
        z *= weights[self.gain][columns]
        if self.use_bias:
            z += self._get_input_bias(weights)[columns]
        return z
