"""Holders for what a layer refers to but must not save.

Keras and TensorFlow look into a layer's lists and dictionaries, but not into plain objects.
"""

from collections.abc import Callable, Hashable
from typing import Any, Generic

from keras_rnnbook._types import T


class Untracked(Generic[T]):
    """Holds one value out of sight of Keras and TensorFlow."""

    def __init__(self, value: T) -> None:
        self.value = value


class Cache:
    """Holds computed values by key. The copy of a layer gets an empty cache."""

    def __init__(self) -> None:
        self._items: dict[Hashable, Any] = {}

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return the value for `key`, calling `make` if there is none yet."""
        items = self._items  # Another thread may clear the cache meanwhile.
        if key not in items:
            items[key] = make()
        return items[key]

    def clear(self) -> None:
        self._items = {}
