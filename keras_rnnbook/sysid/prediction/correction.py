"""The layer through which a plant's stream adds the corrections that `state_from` has found."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook._types import Config, Shape, State
from keras_rnnbook.engines import Context
from keras_rnnbook.layers.streamable import Streamable, StreamResult

LEADS = 65  # The last correction holds for all later steps.


@keras.saving.register_keras_serializable("keras_rnnbook.models")
class Correction(Streamable, keras.layers.Layer):
    """Its state holds what to add at each coming step. From the zero state it adds nothing."""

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
        return {"ahead": LEADS * input_shape[-1]}

    def stream_call(self, x: tf.Tensor, state: State, context: Context, /) -> StreamResult:
        ahead = tf.reshape(tf.cast(state[0], x.dtype), [-1, LEADS, x.shape[-1]])
        counted = (
            tf.ones_like(x[..., 0]) if context.mask is None else tf.cast(context.mask, x.dtype)
        )
        leads = tf.constant(list(range(LEADS)), x.dtype)

        def at(steps: tf.Tensor) -> tf.Tensor:
            chosen = tf.equal(tf.minimum(steps, LEADS - 1)[..., None], leads)
            return tf.cast(chosen, x.dtype) @ ahead

        rest = at(tf.reduce_sum(counted, axis=1, keepdims=True) + leads)
        y = x + at(tf.cumsum(counted, axis=1) - counted)
        return y, [tf.reshape(rest, [-1, LEADS * x.shape[-1]])]
