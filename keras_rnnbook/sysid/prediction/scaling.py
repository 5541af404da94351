"""The layer between the user's units and the network's."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook._types import Shape
from keras_rnnbook.data.scaling import fixed_moments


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
        mean, deviation = fixed_moments(values)
        self.mean.assign(mean)
        self.scale.assign(deviation)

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
