"""Layers that make a mask, or reduce over the time steps that one leaves valid."""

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
    """Masks each time step that holds a NaN, and sets it to zero.

    It takes and returns `(batch, time, features)`, and raises a ValueError for fewer axes. Unlike
    `keras.layers.Masking`, it keeps time steps that are really zero. Put it first in the model.
    Under mixed precision it does not round its input.

    Args:
        **kwargs: The arguments of `keras.layers.Layer`, such as `name` and `dtype`.

    Examples:
        >>> x = np.array([[[1.0], [np.nan], [0.0]]])
        >>> model = rb.Sequential([rb.layers.MaskNaN(), rb.layers.GRU(4)])
        >>> np.allclose(model(x), model(x[:, [0, 2]]))
        True
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs | {"autocast": False})
        self.supports_masking = True

    def call(self, inputs: tf.Tensor, mask: Mask = None) -> tf.Tensor:
        self._check_rank(inputs.shape)
        inputs = tf.cast(inputs, self._output_dtype(inputs))
        mask = self.compute_mask(inputs, mask)
        # tf2onnx turns any other selection into a product, through which NaN would pass.
        without_nan = tf.where(tf.math.is_nan(inputs), tf.zeros((), inputs.dtype), inputs)
        return _compat.set_mask(masks.select(mask, without_nan), mask)

    def compute_mask(self, inputs: tf.Tensor, previous_mask: Mask) -> Mask:
        mask = keras.ops.logical_not(keras.ops.any(keras.ops.isnan(inputs), axis=-1))
        return mask if previous_mask is None else keras.ops.logical_and(mask, previous_mask)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        self._check_rank(input_shape)
        return input_shape

    def compute_output_spec(self, inputs: keras.KerasTensor, mask: Mask = None) -> tf.Tensor:
        return keras.KerasTensor(
            self.compute_output_shape(inputs.shape), self._output_dtype(inputs)
        )

    def _output_dtype(self, inputs: tf.Tensor) -> str:
        """Rounding to half precision is left to the next layer, which may need every digit."""
        if inputs.dtype == self.compute_dtype:
            return self.compute_dtype
        return accumulation_dtype(self.compute_dtype).name

    def _check_rank(self, input_shape: Shape) -> None:
        if len(input_shape) < 3:
            raise ValueError(
                f"Expected sequences of shape (batch, time, features) for MaskNaN '{self.name}'. "
                f"Received shape {tuple(input_shape)}."
            )


@keras.saving.register_keras_serializable("keras_rnnbook.layers")
class MaskedMean(Streamable, keras.layers.Layer):
    """The mean over valid time steps, `(batch, time, n) -> (batch, n)`. With none it is zero."""

    def call(self, inputs: tf.Tensor, mask: Mask = None) -> tf.Tensor:
        total, count = _sum_valid_steps(inputs, mask)
        return tf.cast(mean_from_totals(total, count), inputs.dtype)

    def stream_state(self, input_shape: Shape, /) -> dict[str, int]:
        return {"sum": input_shape[-1], "count": 1}

    def stream_call(self, x: tf.Tensor, state: State, context: Context, /) -> StreamResult:
        total, count = accumulate_totals(x, state, context.mask)
        return tf.cast(mean_from_totals(total, count), self.compute_dtype), [total, count]

    def compute_mask(self, inputs: tf.Tensor, previous_mask: Mask) -> None:
        return None

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape[0], input_shape[2]


def accumulate_totals(x: tf.Tensor, state: State, mask: Mask) -> State:
    """Add the valid time steps of `x` to a state that holds a sum and a count."""
    total, count = _sum_valid_steps(x, mask)
    dtype = state[0].dtype
    return [state[0] + tf.cast(total, dtype), state[1] + tf.cast(count, dtype)]


def mean_from_totals(total: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """Return `total / count`, which is zero where nothing has been counted."""
    return total / tf.maximum(count, 1)


def _sum_valid_steps(x: tf.Tensor, mask: Mask) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the sum `(batch, n)` and the count `(batch, 1)` of the valid time steps."""
    x = tf.cast(masks.select(mask, x), accumulation_dtype(x.dtype))
    total = tf.reduce_sum(x, axis=1)
    count = masks.lengths(masks.materialize(mask, x))
    return total, tf.cast(count[:, None], x.dtype)
