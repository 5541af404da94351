"""What Keras hangs on a tensor, and what it keeps inside a layer."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import keras
import tensorflow as tf
from keras.src.backend.common import AutocastScope

from keras_rnnbook import _checks
from keras_rnnbook._types import Mask, Shape


def get_mask(x: tf.Tensor) -> Mask:
    return getattr(x, "_keras_mask", None)


def set_mask(x: tf.Tensor, mask: Mask) -> tf.Tensor:
    if mask is not None:
        x._keras_mask = mask
    return x


def map_prediction(function: Callable[[tf.Tensor], tf.Tensor], x: tf.Tensor) -> tf.Tensor:
    """Applies `function`, also to the logits that a softmax leaves for the cross-entropy."""
    result = function(x)
    if result is not x and hasattr(x, "_keras_logits"):
        result._keras_logits = function(x._keras_logits)
    return result


def sublayers(layer: keras.Layer, include_self: bool = False) -> list[keras.Layer]:
    return list(layer._flatten_layers(include_self=include_self))


def children(layer: keras.Layer) -> list[keras.Layer]:
    return list(layer._flatten_layers(include_self=False, recursive=False))


def built_shapes(layer: keras.Layer) -> list[Shape]:
    """The shapes on which a layer or a subclassed model was built."""
    return list((layer._build_shapes_dict or {}).values())


def autocast(layer: keras.Layer) -> AbstractContextManager[None]:
    """Variables read in the layer's compute dtype, as they do inside its `call`."""
    return AutocastScope(layer.compute_dtype if layer.autocast else None)


def custom_objects(layer: keras.Layer) -> dict[str, type]:
    """The user's own classes in a layer, which need not have been registered."""
    classes = {type(part) for part in sublayers(layer, include_self=True)}
    return {c.__name__: c for c in classes if _checks.is_users(c)}


def fresh_copy(layer: keras.Layer, **changes: object) -> keras.Layer:
    """The same layer with new weights."""
    with keras.saving.custom_object_scope(custom_objects(layer)):
        return type(layer).from_config(layer.get_config() | changes)
