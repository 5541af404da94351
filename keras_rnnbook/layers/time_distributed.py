"""`keras.layers.TimeDistributed`, which in Keras 3.16.0 drops the mask, and takes the batch size
for the length when the length is not known in advance."""

import inspect
from functools import partial

import keras
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Mask
from keras_rnnbook.ops import fold


def is_time_distributed(layer: object) -> bool:
    return type(layer) is keras.layers.TimeDistributed


def call(
    wrapper: keras.Layer, inputs: tf.Tensor, training: bool | None = None, mask: Mask = None
) -> tf.Tensor:
    """Runs the wrapped layer on all steps as one batch."""
    inner = wrapper.layer
    norms = (isinstance(x, keras.layers.BatchNormalization) for x in _compat.sublayers(wrapper))
    if training and inputs.shape[1] and any(norms):
        return type(wrapper).call(wrapper, inputs, training, mask)  # statistics for each step
    offered = {"training": training, "mask": None if mask is None else fold(mask)}
    taken = inspect.signature(inner.call).parameters
    rows = inner.call(fold(inputs), **{key: x for key, x in offered.items() if key in taken})
    outputs = tf.reshape(rows, tf.concat([tf.shape(inputs)[:2], tf.shape(rows)[1:]], axis=0))
    return tf.ensure_shape(outputs, [*inputs.shape[:2], *rows.shape[1:]])


def mend(layer: keras.layers.Layer) -> None:
    """Repairs each such wrapper within `layer`, in place."""
    for part in filter(is_time_distributed, _compat.sublayers(layer, include_self=True)):
        part.supports_masking = True
        part.call = partial(call, part)
