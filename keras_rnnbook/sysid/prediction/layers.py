"""The Keras layers that surround the cell in a plant's model."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook._types import Config, Shape, State
from keras_rnnbook.data.scaling import fixed_moments
from keras_rnnbook.engines import Context
from keras_rnnbook.layers.streamable import Streamable, StreamResult

# The steps ahead that have a correction of their own. The last one holds for all later steps.
CORRECTION_STEPS = 65


@keras.saving.register_keras_serializable("keras_rnnbook.models")
class Scaling(keras.layers.Layer):
    """Converts from the user's units to zero mean and unit standard deviation, or back."""

    per_step = True

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.supports_masking = True

    def build(self, input_shape: Shape) -> None:
        options = {"dtype": "float64", "trainable": False, "autocast": False}
        self.mean = self.add_weight((input_shape[-1],), "zeros", name="mean", **options)
        self.scale = self.add_weight((input_shape[-1],), "ones", name="scale", **options)

    def adapt(self, values: np.ndarray) -> None:
        """Take the mean and the scale from a record `(time, channels)`."""
        mean, deviation = fixed_moments(values)
        self.mean.assign(mean)
        self.scale.assign(deviation)

    def call(self, x: tf.Tensor, back: bool = False) -> tf.Tensor:
        # Stored models name the argument `back`.
        mean = tf.cast(self.mean.value, x.dtype)
        scale = tf.cast(self.scale.value, x.dtype)
        return x * scale + mean if back else (x - mean) / scale

    def to_scaled(self, x: np.ndarray) -> np.ndarray:
        """Scale an array in float64, which keeps a small signal that rides on a large offset."""
        with np.errstate(over="ignore"):
            return (x - self.mean.numpy()) / self.scale.numpy()

    def to_user_units(self, x: np.ndarray) -> np.ndarray:
        """Undo `to_scaled`."""
        with np.errstate(over="ignore"):
            return x * self.scale.numpy() + self.mean.numpy()

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape


@keras.saving.register_keras_serializable("keras_rnnbook.models")
class Correction(Streamable, keras.layers.Layer):
    """Adds the residual model's corrections to the outputs of a stream.

    Its state holds what to add at each coming step, and `state_from` fills it. From the zero
    state, and so in a plain call, it adds nothing.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.supports_masking = True

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return tf.identity(x)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def get_config(self) -> Config:
        return {"name": self.name, "dtype": self.dtype_policy.name}

    def stream_state(self, input_shape: Shape, /) -> Mapping[str, int]:
        return {"ahead": CORRECTION_STEPS * input_shape[-1]}

    def stream_call(self, x: tf.Tensor, state: State, context: Context, /) -> StreamResult:
        channels = x.shape[-1]
        corrections = tf.reshape(tf.cast(state[0], x.dtype), [-1, CORRECTION_STEPS, channels])
        # A masked step uses up no correction.
        valid = tf.ones_like(x[..., 0]) if context.mask is None else tf.cast(context.mask, x.dtype)
        positions = tf.constant(list(range(CORRECTION_STEPS)), x.dtype)

        def corrections_at(steps_ahead: tf.Tensor) -> tf.Tensor:
            one_hot = tf.equal(tf.minimum(steps_ahead, CORRECTION_STEPS - 1)[..., None], positions)
            return tf.cast(one_hot, x.dtype) @ corrections

        remaining = corrections_at(tf.reduce_sum(valid, axis=1, keepdims=True) + positions)
        corrected = x + corrections_at(tf.cumsum(valid, axis=1) - valid)
        return corrected, [tf.reshape(remaining, [-1, CORRECTION_STEPS * channels])]
