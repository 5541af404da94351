"""What Keras keeps inside a layer, and clones of a layer from its config."""

import inspect
from contextlib import AbstractContextManager
from typing import Any

import keras
from keras.src.backend.common import AutocastScope

from keras_rnnbook import _checks
from keras_rnnbook._types import Shape

# Keras puts these into every config, though a constructor without `**kwargs` may refuse them.
_COMMON_CONFIG_KEYS = frozenset({"name", "dtype", "trainable"})


def sublayers(layer: keras.Layer, include_self: bool = False) -> list[keras.Layer]:
    """Return the layers within a layer, at any depth."""
    return list(layer._flatten_layers(include_self=include_self))


def children(layer: keras.Layer) -> list[keras.Layer]:
    """Return the layers directly within a layer."""
    return list(layer._flatten_layers(include_self=False, recursive=False))


def built_shapes(layer: keras.Layer) -> list[Shape]:
    """Return the shapes on which a layer or a subclassed model was built."""
    return list((layer._build_shapes_dict or {}).values())


def call_parameters(layer: keras.Layer) -> list[str]:
    """Return the names of the parameters of the layer's `call`."""
    return list(inspect.signature(layer.call).parameters)


def autocast(layer: keras.Layer) -> AbstractContextManager[None]:
    """Return a scope in which variables read in the layer's compute dtype, as in its `call`."""
    return AutocastScope(layer.compute_dtype if layer.autocast else None)


def direct_variables(layer: keras.Layer) -> list[keras.Variable]:
    """Return the layer's variables, without those of the layers within it."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def default_trainable_flags(layer: keras.Layer) -> list[bool]:
    """Return the `trainable` that each direct variable has unless it has been set by hand."""
    following_the_layer = [layer.trainable] * len(layer._trainable_variables)
    never_trained = [False] * len(layer._non_trainable_variables)
    return following_the_layer + never_trained


def generator_states(layer: keras.Layer) -> list[keras.Variable]:
    """Return the state variables of the layer's seed generators."""
    return [generator.state for generator in layer._seed_generators]


def custom_objects(layer: keras.Layer) -> dict[str, type]:
    """Return the user-defined classes in a layer by name. They need not be registered."""
    classes = {type(part) for part in sublayers(layer, include_self=True)}
    return {cls.__name__: cls for cls in classes if _checks.is_user_defined(cls)}


def clone_layer(layer: keras.Layer, **changes: object) -> keras.Layer:
    """Return a layer with new weights, made from this one's config with the given changes."""
    config = layer.get_config() | changes
    refused_keys = _refused_config_keys(type(layer)) & set(config)
    set_later = {key: config.pop(key) for key in refused_keys}
    with keras.saving.custom_object_scope(custom_objects(layer)):
        clone = type(layer).from_config(config)
    for key, value in set_later.items():
        setattr(clone, "dtype_policy" if key == "dtype" else key, value)
    return clone


def _refused_config_keys(layer_class: type[keras.Layer]) -> frozenset[str]:
    parameters = inspect.signature(layer_class.__init__).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return frozenset()
    return _COMMON_CONFIG_KEYS - set(parameters)


def clone_layer_with_dtype(layer: keras.Layer, dtype: str, **changes: object) -> keras.Layer:
    """Return a clone in which the layer and every layer within it have this dtype."""

    def replace_dtypes(config: Any) -> Any:
        if isinstance(config, dict):
            return {
                key: dtype if key == "dtype" else replace_dtypes(value)
                for key, value in config.items()
            }
        if isinstance(config, list):
            return [replace_dtypes(item) for item in config]
        return config

    previous_policy = keras.config.dtype_policy()
    keras.config.set_dtype_policy(dtype)  # for the layers that its constructor makes
    try:
        config = replace_dtypes(layer.get_config()) | changes
        return clone_layer(layer, **config)
    finally:
        keras.config.set_dtype_policy(previous_policy)
