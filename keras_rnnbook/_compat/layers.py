"""What Keras hangs on a tensor, and what it keeps inside a layer."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial
from types import MethodType
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import AutocastScope
from keras.src.backend.common.stateless_scope import get_stateless_scope

from keras_rnnbook import _checks
from keras_rnnbook._compat.tensorflow import call_eagerly
from keras_rnnbook._types import Mask, Shape


def get_mask(x: tf.Tensor) -> Mask:
    return getattr(x, "_keras_mask", None)


def set_mask(x: tf.Tensor, mask: Mask) -> tf.Tensor:
    if mask is not None:
        x._keras_mask = mask
    return x


def map_with_mask(x: tf.Tensor, function: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
    """Applies `function` to a tensor, and to its mask if it has one."""
    return set_mask(function(x), None if (mask := get_mask(x)) is None else function(mask))


def replace_mask(x: tf.Tensor, mask: Mask) -> tf.Tensor:
    """The same values with just this mask, or with none. Others may hold `x`, so it is left."""
    if get_mask(x) is mask:
        return x
    return set_mask(map_prediction(tf.identity, x), mask)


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
    return {c.__name__: c for c in classes if _checks.is_user_defined(c)}


def clone_layer(layer: keras.Layer, **changes: object) -> keras.Layer:
    """The same layer with new weights."""
    config, taken = layer.get_config() | changes, inspect.signature(type(layer).__init__).parameters
    # Keras puts these into every config, though a constructor without `**kwargs` refuses them.
    closed = all(x.kind is not x.VAR_KEYWORD for x in taken.values())
    refused = {"name", "dtype", "trainable"} - set(taken) if closed else set()
    later = {key: config.pop(key) for key in refused & set(config)}
    with keras.saving.custom_object_scope(custom_objects(layer)):
        copy = type(layer).from_config(config)
    for key, value in later.items():
        setattr(copy, "dtype_policy" if key == "dtype" else key, value)
    return copy


def clone_layer_with_dtype(layer: keras.Layer, dtype: str, **changes: object) -> keras.Layer:
    """The same again, with every layer within it in this dtype."""

    def retyped(x: Any) -> Any:
        if isinstance(x, dict):
            return {key: dtype if key == "dtype" else retyped(item) for key, item in x.items()}
        return list(map(retyped, x)) if isinstance(x, list) else x

    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(dtype)  # for those that it makes itself
    try:
        return clone_layer(layer, **retyped(layer.get_config()) | changes)
    finally:
        keras.config.set_dtype_policy(before)


def direct_variables(layer: keras.Layer) -> list[keras.Variable]:
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def default_trainable_flags(layer: keras.Layer) -> list[bool]:
    """The `trainable` of each of its own variables, unless that was set by hand."""
    fixed = [False] * len(layer._non_trainable_variables)
    return [layer.trainable] * len(layer._trainable_variables) + fixed


def generator_states(layer: keras.Layer) -> list[keras.Variable]:
    return [generator.state for generator in layer._seed_generators]


def call_parameters(layer: keras.Layer) -> list[str]:
    return list(inspect.signature(layer.call).parameters)


def view_of(layer: keras.Layer, **changes: object) -> keras.Layer:
    """Another object with the same attributes, which can be set without touching the layer."""
    view = object.__new__(type(layer))
    vars(view).update(vars(layer), **changes)
    return view


def unconnected_view(layer: keras.Layer) -> keras.Layer:
    """A view that can be called in a new graph without leaving a node on the layer."""
    return view_of(layer, _inbound_nodes=[], _outbound_nodes=[])


def mask_accepting_view(layer: keras.Layer) -> keras.Layer:
    """A view that takes masks without Keras's warning that it would drop them."""
    if isinstance(layer, keras.layers.Bidirectional):
        ways = {
            name: mask_accepting_view(getattr(layer, name))
            for name in ("forward_layer", "backward_layer")
        }
        return rebound_view(layer, _supports_masking=True, **ways)
    return layer if layer.supports_masking else view_of(layer, _supports_masking=True)


def share_losses(layer: keras.Layer, copy: keras.Layer) -> None:
    """What the copy adds by `add_loss` then counts as the layer's."""
    vars(copy).update(_losses=layer._losses, _loss_ids=layer._loss_ids)


def rebound_view(layer: keras.Layer, **changes: object) -> keras.Layer:
    """A view whose `call` sees the changes. Keras binds that method to the layer itself."""
    view = view_of(layer, **changes)
    vars(view)["call"] = MethodType(getattr(layer.call, "__func__", type(layer).call), view)
    return view


def defer_activity_losses(layer: keras.Layer, penalty: Callable[[tf.Tensor], tf.Tensor]) -> None:
    """Keras takes them before the outputs have masks. From now on `penalty` does, after that."""
    vars(layer)["_set_mask_metadata"] = partial(_masks_then_losses, layer, penalty)


def defers_activity_losses(layer: keras.Layer) -> bool:
    return "_set_mask_metadata" in vars(layer)


def _masks_then_losses(
    layer: keras.Layer, penalty: Callable[..., tf.Tensor], *args: object
) -> None:
    type(layer)._set_mask_metadata(layer, *args)
    outputs = [y for y in keras.tree.flatten(args[1]) if tf.is_tensor(y)]
    scope = get_stateless_scope()
    if layer.activity_regularizer is None or (scope and not scope.collect_losses):
        return
    losses = scope.losses if scope else layer._losses
    for i, y in enumerate(outputs, -len(outputs)):
        if get_mask(y) is not None:
            losses[i] = scale_activity_penalty(penalty(y), tf.shape(y)[0])
            layer._loss_ids.update([id(losses[i])] if scope else [])


def scale_activity_penalty(penalty: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """An activity penalty as Keras counts it. Before 3.14 that was for the whole batch."""
    rows = tf.cast(rows, penalty.dtype)
    return tf.math.divide_no_nan(penalty, rows) if penalties_are_means() else penalty


@cache
def penalties_are_means() -> bool:
    def measure() -> bool:
        layer = keras.layers.Identity(activity_regularizer=tf.reduce_sum, name="identity")
        layer(tf.ones((2, 1)))
        return float(layer.losses[0]) == 1

    return call_eagerly(measure)
