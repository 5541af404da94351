"""Settings: what was set on a model's layers after they were made, which their configs leave out.

The settings of a layer are a dictionary, which is stored in files. Each key may be absent.

| Key | Value |
|---|---|
| "attributes" | The plain attributes that differ from those of a layer made from the config |
| "variables" | The `trainable` flag of each of the layer's own variables |
| "trainable" | The layer's own flag, if it differs from its parent's |
| "parts" | The settings of the layers within it, by the keys of `child_layers` |
"""

from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _compat, verification
from keras_rnnbook._types import Config

_CONFIG_KEY = "keras_rnnbook"
# An attribute that a new layer lacks, and that has more values than this, is taken for a table
# that `build` has made and so will make again.
_MAX_NEW_ATTRIBUTE_SIZE = 1024


def get_settings(layer: keras.Layer) -> Config:
    """Return the settings of a layer or a model, with those of all the layers within it."""
    return _collect_settings(layer, rebuilt=None, parent=None)


def restore(layer: keras.Layer, settings: Config) -> None:
    """Apply the result of `get_settings` to a layer of the same structure."""
    if "trainable" in settings:
        layer.trainable = settings["trainable"]
    for name, value in settings.get("attributes", {}).items():
        if not name.startswith("_") and _is_plain(value):  # The file may come from anywhere.
            setattr(layer, name, value)
    flags = settings.get("variables", [])
    for variable, trainable in zip(_compat.direct_variables(layer), flags, strict=False):
        variable.trainable = trainable
    for key, child in child_layers(layer).items():
        restore(child, settings.get("parts", {}).get(key, {}))


def add_to_config(config: Config, model: keras.Model) -> Config:
    """Add the model's settings and dtype policy to its config, and return that."""
    stored = {"dtype": model.dtype_policy.name, "settings": get_settings(model)}
    _settings_holder(config)[_CONFIG_KEY] = keras.saving.serialize_keras_object(stored)
    return config


def build_with_settings(make: Callable[[Config], keras.Model], config: Config) -> keras.Model:
    """Return `make(config)`, made under the stored dtype policy and given the stored settings."""
    stored = _settings_holder(config).get(_CONFIG_KEY) or {"dtype": config.get("dtype")}
    stored = keras.saving.deserialize_keras_object(stored)
    global_policy = keras.config.dtype_policy()
    keras.config.set_dtype_policy(stored["dtype"] or global_policy)
    try:
        model = make({key: value for key, value in config.items() if key != _CONFIG_KEY})
        if stored.get("settings"):
            _compat.build_if_known(model)
            restore(model, stored["settings"])
    finally:
        keras.config.set_dtype_policy(global_policy)
    return model


def child_layers(layer: keras.Layer) -> dict[str, keras.Layer]:
    """Return the layers directly within a layer, by keys that are the same in a copy of it.

    A graph keeps the names of its layers, and any other layer keeps their order.
    """
    if _compat.is_graph(layer):
        return {child.name: child for child in layer.layers}
    return {str(i): child for i, child in enumerate(_compat.children(layer))}


def rebuild_from_config(layer: keras.Layer) -> keras.Layer | None:
    """Return a new layer made from this one's config, or None if that fails."""
    try:
        return _compat.clone_layer(layer)
    except Exception:  # Keras will say what is wrong with the config, when that is used.
        return None


def _settings_holder(config: Config) -> Config:
    """Return where a config keeps settings. Keras passes over an extra key in a layer's entry."""
    layers = config.get("layers")
    return layers[0] if layers else config


def _collect_settings(
    layer: keras.Layer, rebuilt: keras.Layer | None, parent: keras.Layer | None
) -> Config:
    """Return a layer's settings. `rebuilt` is what its parent's config makes in its place."""
    is_user_defined = _checks.is_user_defined(type(layer))
    is_root_model = isinstance(layer, keras.Model) and not parent
    if is_user_defined and rebuilt is None and not is_root_model:
        rebuilt = verification.run_isolated(lambda: rebuild_from_config(layer))

    settings: Config = {}
    attributes = _changed_attributes(layer, rebuilt, keep_all=is_user_defined and is_root_model)
    if attributes:
        settings["attributes"] = attributes
    flags = [variable.trainable for variable in _compat.direct_variables(layer)]
    if flags and flags != _compat.default_trainable_flags(layer):
        settings["variables"] = flags

    children = child_layers(layer)
    rebuilt_children = child_layers(rebuilt) if rebuilt is not None else {}
    if rebuilt_children.keys() != children.keys():
        rebuilt_children = {}
    for key, child in children.items():
        child_settings = _collect_settings(child, rebuilt_children.get(key), layer)
        if child_settings:
            settings.setdefault("parts", {})[key] = child_settings

    if parent is not None and layer.trainable != parent.trainable:
        # A graph's config holds those of its layers, which say whether they are frozen.
        parent_is_graph = type(parent).__name__ in ("Sequential", "Functional")
        if layer.trainable or not parent_is_graph:
            settings["trainable"] = layer.trainable
    return settings


def _changed_attributes(layer: keras.Layer, rebuilt: keras.Layer | None, keep_all: bool) -> Config:
    """Return the plain attributes that `rebuilt` does not share, or all that Keras has not set."""
    public = _compat.public_attributes(layer)
    attributes = {name: value for name, value in public.items() if _is_plain(value)}
    if keep_all:
        names = set(attributes) - {*vars(keras.Layer(name="plain")), "output_names"}
    else:
        names = {
            name
            for name, value in attributes.items()
            if _differs(value, getattr(rebuilt, name, value))
        }
    names.add("per_step")  # Users set it on layers of any class.
    return {name: value for name, value in attributes.items() if name in names}


def _is_plain(value: object) -> bool:
    """Return whether a value is made only of numbers, text, None, arrays and containers of them."""
    if isinstance(value, np.ndarray | np.generic | tf.Tensor):
        return not tf.is_symbolic_tensor(value) and np.asarray(value).dtype.kind in "biuf"
    if isinstance(value, dict):
        return all(map(_is_plain, [*value.keys(), *value.values()]))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, bool | int | float | str)


def _differs(value: object, rebuilt_value: object) -> bool:
    """Return whether a plain attribute needs storing, given its value in a rebuilt layer."""
    leaves = keras.tree.flatten(value)
    rebuilt_leaves = keras.tree.flatten(rebuilt_value)
    if rebuilt_value is None and sum(map(np.size, leaves)) > _MAX_NEW_ATTRIBUTE_SIZE:
        return False
    if not _is_plain(rebuilt_value) or len(leaves) != len(rebuilt_leaves):
        return True
    return not all(map(np.array_equal, leaves, rebuilt_leaves))
