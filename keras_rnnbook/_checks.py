"""Argument checks, worded alike everywhere: what was expected, and what was received."""

from collections.abc import Collection
from numbers import Integral, Real
from typing import Any, TypeVar

T = TypeVar("T")


def integer(name: str, value: Any, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(
            f"Expected `{name}` to be an integer of at least {minimum}. Received: {name}={value!r}"
        )
    return int(value)


def optional_integer(name: str, value: Any, minimum: int = 1) -> int | None:
    return None if value is None else integer(name, value, minimum)


def rate(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < 1:
        raise ValueError(f"Expected `{name}` to be a number in [0, 1). Received: {name}={value!r}")
    return float(value)


def choice(name: str, value: T, options: Collection[Any]) -> T:
    if value not in list(options):
        raise ValueError(
            f"Expected `{name}` to be one of {list(options)}. Received: {name}={value!r}"
        )
    return value


def describe(layer: Any) -> str:
    """How messages name a layer: `LSTM 'encoder'`."""
    return f"{type(layer).__name__} '{layer.name}'"
