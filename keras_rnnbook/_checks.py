"""Argument checks, worded alike everywhere: what was expected, and what was received."""

import inspect
import warnings
from collections.abc import Collection
from functools import partial
from importlib import import_module
from itertools import takewhile
from numbers import Integral, Real
from traceback import walk_stack
from types import ModuleType

import keras

from keras_rnnbook._types import T

_LIBRARIES = ("keras.", "keras_rnnbook.")


def integer(name: str, value: object, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(
            f"Expected `{name}` to be an integer of at least {minimum}. Received: {name}={value!r}"
        )
    return int(value)


def optional_integer(name: str, value: object, minimum: int = 1) -> int | None:
    return None if value is None else integer(name, value, minimum)


def rate(name: str, value: object) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < 1:
        raise ValueError(f"Expected `{name}` to be a number in [0, 1). Received: {name}={value!r}")
    return float(value)


def fraction(name: str, value: object) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise ValueError(f"Expected `{name}` to be a number in (0, 1). Received: {name}={value!r}")
    return float(value)


def choice(name: str, value: T, options: Collection[object]) -> T:
    if value not in list(options):
        raise ValueError(
            f"Expected `{name}` to be one of {list(options)}. Received: {name}={value!r}"
        )
    return value


def describe(layer: keras.Operation) -> str:
    """How messages name a layer: `LSTM 'encoder'`."""
    return f"{type(layer).__name__} '{layer.name}'"


def is_user_defined(definition: object) -> bool:
    """Whether a class or a function comes from neither Keras nor this library."""
    if isinstance(definition, partial):
        parts = definition.func, *definition.args, *definition.keywords.values()
        return any(map(is_user_defined, filter(callable, parts)))
    return not str(getattr(definition, "__module__", "")).startswith(_LIBRARIES)


def overrides_call(layer: keras.Operation) -> bool:
    return is_user_defined(layer.call) or is_user_defined(type(layer).__call__)


def unique_name(name: str, taken: Collection[str]) -> str:
    """`name`, numbered if it is taken."""
    candidates = (f"{name}_{i}" if i else name for i in range(len(taken) + 1))
    return next(candidate for candidate in candidates if candidate not in taken)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Points at the user's line, however deep in this library or in Keras the cause was found."""
    modules = (
        frame.f_globals.get("__name__", "") for frame, _ in walk_stack(inspect.currentframe())
    )
    inside = takewhile(lambda name: name.startswith((*_LIBRARIES, "contextlib")), modules)
    warnings.warn(message, category, stacklevel=1 + len(list(inside)))


def import_pyplot() -> ModuleType:
    """Matplotlib is an extra, and is imported only on use."""
    try:
        return import_module("matplotlib.pyplot")
    except ImportError as error:
        raise ImportError("Plots need Matplotlib: `pip install matplotlib`.") from error
