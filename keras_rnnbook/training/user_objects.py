"""The user's own classes and functions, which a `.keras` file knows only by name."""

import inspect
import json
import zipfile
from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import IO, Any

import keras

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Config

_OPAQUE = ("logging", "tensorflow")  # Their objects lead far, and into no config.


def read_config(file: IO[bytes]) -> bytes:
    """All that the model in a `.keras` file is made from, except its weights."""
    with zipfile.ZipFile(file) as archive:
        return archive.read("config.json")


def find_custom_objects(config: bytes, model: keras.Model) -> Config:
    """The `custom_objects` that this config of the model calls for, those of losses too."""
    names: set[str] = set()

    def note(part: Config) -> None:
        given = map(part.get, ("class_name", "registered_name", "config"))
        names.update(name for name in given if isinstance(name, str))

    json.loads(config, object_hook=note)
    found: Config = {}
    for definition in _within(model):
        if (name := keras.saving.get_registered_name(definition)) not in names:
            continue
        if found.setdefault(name, definition) is not definition and inspect.isfunction(definition):
            raise ValueError(
                "Expected each function in the model to have a name of its own, as it is stored by "
                f"name. Received several called '{name}'. Give each its own `__name__`."
            )
    return found


def _within(model: keras.Model) -> Iterator[Any]:
    pending: list[object] = [model]
    seen: dict[int, object] = {}
    while pending:
        if id(x := pending.pop()) in seen or isinstance(x, ModuleType | _compat.Cache):
            continue
        seen[id(x)], named = x, isinstance(x, type) or inspect.isfunction(x)
        definition: Any = x if named else type(x)
        if (named or hasattr(definition, "get_config")) and _checks.is_user_defined(definition):
            yield definition
        if isinstance(x, dict | list | tuple | set):
            pending += x.values() if isinstance(x, dict) else x
        elif isinstance(x, partial):
            pending += x.func, x.args, x.keywords
        elif not named and not definition.__module__.startswith(_OPAQUE):
            pending += getattr(x, "__dict__", {}).values()
