"""Finds the user's own classes and functions in a model. A `.keras` file has only their names."""

import inspect
import json
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import IO

import keras

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Config

# The objects of these packages refer to a great many others, none of which is in a config.
_SKIPPED_PACKAGES = ("logging", "tensorflow")


def read_config(file: IO[bytes]) -> bytes:
    """Return the JSON config in a `.keras` file, which describes all but the model's weights."""
    with zipfile.ZipFile(file) as archive:
        return archive.read("config.json")


def find_custom_objects(config: bytes, model: keras.Model) -> Config:
    """Return the `custom_objects` that are needed to load this config of the model.

    Raises:
        ValueError: If the config names a function, and the model holds several of that name.
    """
    names = _names_in_config(config)
    custom_objects: Config = {}
    for definition in _user_definitions(model):
        name = keras.saving.get_registered_name(definition)
        if name not in names:
            continue
        first_of_name = custom_objects.setdefault(name, definition)
        if first_of_name is not definition and inspect.isfunction(definition):
            raise ValueError(
                "Expected each function in the model to have a name of its own, as it is stored by "
                f"name. Received several called '{name}'. Give each its own `__name__`."
            )
    return custom_objects


def _names_in_config(config: bytes) -> set[str]:
    """Return the names of the classes and functions that a JSON config mentions."""
    names: set[str] = set()

    def collect_names(entry: Config) -> None:
        for key in ("class_name", "registered_name", "config"):  # A function's config is its name.
            if isinstance(entry.get(key), str):
                names.add(entry[key])

    json.loads(config, object_hook=collect_names)
    return names


def _user_definitions(model: keras.Model) -> Iterator[Callable[..., object]]:
    """Yield the user's classes and functions that can be reached from the model's attributes."""
    pending: list[object] = [model]
    visited: dict[int, object] = {}  # Holding each object keeps its id from being used again.
    while pending:
        item = pending.pop()
        if id(item) in visited or isinstance(item, ModuleType | _compat.Cache):
            continue
        visited[id(item)] = item

        if isinstance(item, type) or inspect.isfunction(item):
            if _checks.is_user_defined(item):
                yield item
            continue
        if hasattr(type(item), "get_config") and _checks.is_user_defined(type(item)):
            yield type(item)

        if isinstance(item, dict):
            pending += item.values()
        elif isinstance(item, list | tuple | set):
            pending += item
        elif isinstance(item, partial):
            pending += [item.func, item.args, item.keywords]
        elif not type(item).__module__.startswith(_SKIPPED_PACKAGES):
            pending += getattr(item, "__dict__", {}).values()
