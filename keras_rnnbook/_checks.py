"""Argument checks and messages, which all say what was expected and what was received."""

import inspect
import warnings
from collections.abc import Collection
from functools import partial
from importlib import import_module
from numbers import Integral, Real
from traceback import walk_stack
from types import ModuleType

import keras

from keras_rnnbook._types import T

_LIBRARY_PREFIXES = ("keras.", "keras_rnnbook.")


def integer(name: str, value: object, minimum: int = 1) -> int:
    """Return the argument as an int, or raise if it is not an integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(
            f"Expected `{name}` to be an integer of at least {minimum}. Received: {name}={value!r}"
        )
    return int(value)


def optional_integer(name: str, value: object, minimum: int = 1) -> int | None:
    """Check the argument as `integer` does, but let None pass."""
    return None if value is None else integer(name, value, minimum)


def rate(name: str, value: object) -> float:
    """Return the argument as a float, or raise if it is not in [0, 1)."""
    if not isinstance(value, Real) or not 0 <= float(value) < 1:
        raise ValueError(f"Expected `{name}` to be a number in [0, 1). Received: {name}={value!r}")
    return float(value)


def fraction(name: str, value: object) -> float:
    """Return the argument as a float, or raise if it is not strictly between 0 and 1."""
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise ValueError(f"Expected `{name}` to be a number in (0, 1). Received: {name}={value!r}")
    return float(value)


def choice(name: str, value: T, options: Collection[object]) -> T:
    """Return the argument, or raise if it is not one of the options."""
    if value not in list(options):
        raise ValueError(
            f"Expected `{name}` to be one of {list(options)}. Received: {name}={value!r}"
        )
    return value


def describe(layer: keras.Operation) -> str:
    """Return a layer's class and name as messages give them: `LSTM 'encoder'`."""
    return f"{type(layer).__name__} '{layer.name}'"


def is_user_defined(definition: object) -> bool:
    """Return whether a class or a function comes from neither Keras nor this library."""
    if isinstance(definition, partial):
        parts = (definition.func, *definition.args, *definition.keywords.values())
        return any(is_user_defined(part) for part in parts if callable(part))
    module = str(getattr(definition, "__module__", ""))
    return not module.startswith(_LIBRARY_PREFIXES)


def overrides_call(layer: keras.Operation) -> bool:
    """Return whether the layer's `call` or `__call__` is user-defined."""
    return is_user_defined(layer.call) or is_user_defined(type(layer).__call__)


def unique_name(name: str, taken: Collection[str]) -> str:
    """Return `name`, or if that is taken, the first of `name_1`, `name_2`, ... that is not."""
    candidate = name
    number = 0
    while candidate in taken:
        number += 1
        candidate = f"{name}_{number}"
    return candidate


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning at the user's line, however deep in this library or Keras its cause is."""
    stacklevel = 1
    for frame, _ in walk_stack(inspect.currentframe()):
        module = frame.f_globals.get("__name__", "")
        if not module.startswith((*_LIBRARY_PREFIXES, "contextlib")):
            break
        stacklevel += 1
    warnings.warn(message, category, stacklevel=stacklevel)


def import_optional(module: str, package: str, extra: str) -> ModuleType:
    """Import and return a module of a package that only an extra installs."""
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(
            f"Expected the package `{package}`, which could not be imported. Install the extra "
            f"`{extra}` of keras-rnnbook, or run `pip install {package}`."
        ) from error


def import_pyplot() -> ModuleType:
    """Import and return `matplotlib.pyplot`."""
    return import_optional("matplotlib.pyplot", "matplotlib", "plot")
