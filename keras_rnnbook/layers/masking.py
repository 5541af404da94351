"""Layers that make a mask or reduce over one."""

from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Mask, Shape, State
from keras_rnnbook.engines import Context
from keras_rnnbook.layers.streamable import Streamable, StreamResult
from keras_rnnbook.ops import accumulation_dtype, masks


@keras.saving.register_keras_serializable("keras_rnnbook.layers")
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

    def call(self, inputs: tf.Tensor, mask: Mask = None) -> tf.Tensor:
        self.compute_output_shape(inputs.shape)
        inputs = tf.cast(inputs, self.compute_dtype)
        mask = self.compute_mask(inputs, mask)
        # tf2onnx turns any other selection into a product, through which NaN would pass.
        finite = tf.where(tf.math.is_nan(inputs), tf.zeros((), inputs.dtype), inputs)
        return _compat.set_mask(masks.select(mask, finite), mask)

    def compute_mask(self, inputs: tf.Tensor, previous_mask: Mask) -> Mask:
        mask = keras.ops.logical_not(keras.ops.any(keras.ops.isnan(inputs), axis=-1))
        return mask if previous_mask is None else keras.ops.logical_and(mask, previous_mask)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        if len(input_shape) < 3:
            raise ValueError(
                f"Expected sequences of shape (batch, time, features) for MaskNaN '{self.name}'. "
                f"Received shape {tuple(input_shape)}."
            )
        return input_shape


@keras.saving.register_keras_serializable("keras_rnnbook.layers")
class MaskedMean(Streamable, keras.layers.Layer):
    """The mean over valid steps, `(batch, time, n) -> (batch, n)`; zero for a row with none."""

    def call(self, inputs: tf.Tensor, mask: Mask = None) -> tf.Tensor:
        return tf.cast(mean_from_totals(*_totals(inputs, mask)), inputs.dtype)

    def stream_state(self, input_shape: Shape, /) -> dict[str, int]:
        return {"sum": input_shape[-1], "count": 1}

    def stream_call(self, x: tf.Tensor, state: State, context: Context, /) -> StreamResult:
        state = accumulate_totals(x, state, context.mask)
        return tf.cast(mean_from_totals(*state), self.compute_dtype), state

    def compute_mask(self, inputs: tf.Tensor, previous_mask: Mask) -> None:
        return None

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape[0], input_shape[2]


def accumulate_totals(x: tf.Tensor, state: State, mask: Mask) -> State:
    """The sum and the number of the valid steps, after those of `x` too."""
    total, count = (tf.cast(part, state[0].dtype) for part in _totals(x, mask))
    return [state[0] + total, state[1] + count]


def _totals(x: tf.Tensor, mask: Mask) -> tuple[tf.Tensor, tf.Tensor]:
    """The sum `(batch, n)` and the number `(batch, 1)` of the valid steps."""
    x = tf.cast(masks.select(mask, x), accumulation_dtype(x.dtype))
    return tf.reduce_sum(x, axis=1), tf.cast(
        masks.lengths(masks.materialize(mask, x))[:, None], x.dtype
    )


def mean_from_totals(total: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    return total / tf.maximum(count, 1)
