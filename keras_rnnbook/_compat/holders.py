"""Holders for what a layer refers to but must not save.

Keras and TensorFlow look into a layer's lists and dictionaries, but not into plain objects.
"""

from collections.abc import Callable, Hashable
from typing import Any, Generic

from keras_rnnbook._types import T


class Untracked(Generic[T]):
    def __init__(self, value: T) -> None:
        self.value = value


class Cache:
    def __init__(self) -> None:
        self._items: dict[Hashable, Any] = {}

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._items:
            self._items[key] = make()
        return self._items[key]
