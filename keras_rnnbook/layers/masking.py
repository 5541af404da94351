"""Layers that make a mask or reduce over one."""

from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook import _keras
from keras_rnnbook._released import register
from keras_rnnbook.ops import masks
from keras_rnnbook.ops.tensors import wide


@register("keras_rnnbook.layers")
class MaskNaN(keras.layers.Layer):
    """Masks each step of `(batch, time, features)` that holds a NaN, and sets it to zero.

    Unlike `keras.layers.Masking` it keeps steps that are really zero. Put it first in the model.

    >>> x = np.array([[[1.0], [np.nan], [0.0]]])
    >>> model = rb.Sequential([rb.layers.MaskNaN(), rb.layers.GRU(4)])
    >>> np.allclose(model(x), model(x[:, [0, 2]]))
    True
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.supports_masking = True

    def call(self, inputs: tf.Tensor, mask: tf.Tensor | None = None) -> tf.Tensor:
        self.compute_output_shape(inputs.shape)
        inputs = tf.cast(inputs, self.compute_dtype)
        mask = self.compute_mask(inputs, mask)
        # tf2onnx turns any other selection into a product, through which NaN would pass.
        finite = tf.where(tf.math.is_nan(inputs), tf.zeros((), inputs.dtype), inputs)
        return _keras.set_mask(masks.select(mask, finite), mask)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        mask = keras.ops.logical_not(keras.ops.any(keras.ops.isnan(inputs), axis=-1))
        return mask if previous_mask is None else keras.ops.logical_and(mask, previous_mask)

    def compute_output_shape(self, input_shape: Any) -> Any:
        if len(input_shape) < 3:
            raise ValueError(
                f"Expected sequences of shape (batch, time, features) for MaskNaN '{self.name}'. "
                f"Received shape {tuple(input_shape)}."
            )
        return input_shape


@register("keras_rnnbook.layers")
class MaskedMean(keras.layers.Layer):
    """The mean over valid steps, `(batch, time, n) -> (batch, n)`; zero for a row with none."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.supports_masking = True

    def call(self, inputs: tf.Tensor, mask: tf.Tensor | None = None) -> tf.Tensor:
        return tf.cast(mean(*totals(inputs, mask)), inputs.dtype)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        return None

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape[0], input_shape[2]


def totals(x: tf.Tensor, mask: tf.Tensor | None) -> tuple[tf.Tensor, tf.Tensor]:
    """The sum `(batch, n)` and the number `(batch, 1)` of the valid steps."""
    x = tf.cast(masks.select(mask, x), wide(x.dtype))
    return tf.reduce_sum(x, axis=1), tf.cast(masks.lengths(masks.full(mask, x))[:, None], x.dtype)


def mean(total: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    return total / tf.maximum(count, 1)
