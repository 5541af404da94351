"""What was set on a model's layers after they were made, which their configs leave out."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _compat, verification
from keras_rnnbook._types import Config

_KEY = "keras_rnnbook"
_LARGEST_BUILT = 1024  # values of a table that `build` has made, and so will make again


def get_settings(layer: keras.Layer) -> Config:
    """Plain attributes, and what is frozen, for the layer and all within it."""
    return _settings(layer, None, None)


def restore(layer: keras.Layer, settings: Config) -> None:
    if "trainable" in settings:
        layer.trainable = settings["trainable"]
    for name, value in settings.get("attributes", {}).items():
        if not name.startswith("_") and _is_plain(value):
            setattr(layer, name, value)
    for variable, flag in zip(
        _compat.direct_variables(layer), settings.get("variables", []), strict=False
    ):
        variable.trainable = flag
    for key, part in child_layers(layer).items():
        restore(part, settings.get("parts", {}).get(key, {}))


def add_to_config(config: Config, model: keras.Model) -> Config:
    """Adds them to a model's config. Keras passes over an extra key in a layer's entry."""
    stored = {"dtype": model.dtype_policy.name, "settings": get_settings(model)}
    (config.get("layers") or [config])[0][_KEY] = keras.saving.serialize_keras_object(stored)
    return config


def build_with_settings(make: Callable[[Config], keras.Model], config: Config) -> keras.Model:
    """Makes the model under the dtype policy that it had, and restores its settings."""
    stored = (config.get("layers") or [config])[0].get(_KEY) or {"dtype": config.get("dtype")}
    stored, before = keras.saving.deserialize_keras_object(stored), keras.config.dtype_policy()
    keras.config.set_dtype_policy(stored["dtype"] or before)
    try:
        model = make({key: value for key, value in config.items() if key != _KEY})
        if settings := stored.get("settings"):
            _compat.build_if_known(model)
            restore(model, settings)
    finally:
        keras.config.set_dtype_policy(before)
    return model


def _settings(layer: keras.Layer, fresh: keras.Layer | None, parent: keras.Layer | None) -> Config:
    """`fresh` is what the config of this layer, or of one around it, makes in its place."""
    users, graph = (
        _checks.is_user_defined(type(layer)),
        isinstance(layer, keras.Model) and not parent,
    )
    if users and fresh is None and not graph:
        fresh = verification.run_isolated(lambda: rebuild_from_config(layer))
    own = {name: x for name, x in _compat.public_attributes(layer).items() if _is_plain(x)}
    if users and graph:
        changed = set(own) - {*vars(keras.Layer(name="plain")), "output_names"}
    else:
        changed = {name for name, x in own.items() if _differs(x, getattr(fresh, name, x))}
    flags = [variable.trainable for variable in _compat.direct_variables(layer)]
    parts = child_layers(layer)
    fellows = child_layers(fresh) if fresh is not None else {}
    fellows = fellows if fellows.keys() == parts.keys() else {}
    inner = {key: _settings(part, fellows.get(key), layer) for key, part in parts.items()}
    settings: Config = {
        "attributes": {name: x for name, x in own.items() if name in {*changed, "per_step"}},
        "variables": flags if flags != _compat.default_trainable_flags(layer) else [],
        "parts": {key: found for key, found in inner.items() if found},
    }
    settings = {key: value for key, value in settings.items() if value}
    # The layer's own config says whether it is frozen, if its parent's holds that.
    listed = type(parent).__name__ in ("Sequential", "Functional") and not layer.trainable
    if parent is not None and layer.trainable != parent.trainable and not listed:
        settings["trainable"] = layer.trainable
    return settings


def child_layers(layer: keras.Layer) -> dict[str, keras.Layer]:
    """A graph keeps its layers' names, and any other layer their order."""
    if _compat.is_graph(layer):
        return {part.name: part for part in layer.layers}
    return {str(i): part for i, part in enumerate(_compat.children(layer))}


def rebuild_from_config(layer: keras.Layer) -> keras.Layer | None:
    """What its config makes, if anything."""
    try:
        return _compat.clone_layer(layer)
    except Exception:  # Keras says what is wrong with its config, when that is used.
        return None


def _is_plain(x: object) -> bool:
    if isinstance(x, np.ndarray | np.generic | tf.Tensor):
        return not tf.is_symbolic_tensor(x) and np.asarray(x).dtype.kind in "biuf"
    if isinstance(x, list | tuple | dict):
        return all(map(_is_plain, [*x.keys(), *x.values()] if isinstance(x, dict) else x))
    return x is None or isinstance(x, bool | int | float | str)


def _differs(x: Any, fresh: Any) -> bool:
    own, theirs = keras.tree.flatten(x), keras.tree.flatten(fresh)
    if fresh is None and sum(map(np.size, own)) > _LARGEST_BUILT:
        return False
    same = _is_plain(fresh) and len(own) == len(theirs) and all(map(np.array_equal, own, theirs))
    return not same
