"""Notices when an attribute of a layer has been set, which makes the layer's traces stale."""

import operator
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import chain, repeat
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks
from keras_rnnbook._compat.holders import Cache
from keras_rnnbook._compat.jit import WITHOUT_XLA
from keras_rnnbook._compat.layers import sublayers

# Keras's bookkeeping changes with use, and holds no setting. These are its public attributes.
_PUBLIC_BOOKKEEPING = frozenset(
    {
        "build",
        "built",
        "call_signature_parameters",
        "compiled",
        "history",
        "loss",
        "name",
        "optimizer",
        "predict_function",
        "quantization_config",
        "steps_per_execution",
        "stop_evaluating",
        "stop_predicting",
        "stop_training",
        "test_function",
        "train_function",
        "unrolled_steps_per_execution",
    }
)
# And these are the prefixes of its private ones, and of this library's.
_PRIVATE_BOOKKEEPING = (
    "_called",
    "_compil",
    "_eval_",
    "_initial_epoch",
    "_jit_compile",
    "_lock",
    "_loss",
    "_parent_path",
    "_path",
    "_probed",
    "_self_",
    "_trainable",
)
_PRIVATE_SETTINGS = ("_functional", "_dtype_policy")  # of Keras's, which are watched all the same
_WATCHED_CLASSES = (
    keras.Layer,
    keras.Loss,
    keras.Optimizer,
    keras.Regularizer,
    keras.constraints.Constraint,
)
# Any other object from one of these modules is not searched for settings.
_FOREIGN_MODULES = ("builtins", "functools", "keras", "logging", "tensorflow")
_MAX_ITEMS = 1024  # A larger list, dictionary or array would take too long to compare at each step.
_ABSENT = object()


def public_attributes(instance: object) -> dict[str, Any]:
    """Return the public attributes of a layer, an optimiser or a loss, without the bookkeeping."""
    return {
        name: value
        for name, value in vars(instance).items()
        if not name.startswith("_") and name not in _PUBLIC_BOOKKEEPING
    }


class AttributeWatcher:
    """Notices when something has been set on some layers, optimisers or losses."""

    def __init__(self, *roots: object) -> None:
        self._roots = roots
        self._snapshot = _Snapshot(roots)

    def has_changed(self) -> bool:
        """Return whether anything was set since the last block of `changes`."""
        return self._snapshot.is_stale()

    @contextmanager
    def changes(self) -> Iterator[bool]:
        """Yield whether anything was set since the last block. What a block sets is no change."""
        yield self._snapshot.is_stale()
        if self._snapshot.is_stale():
            self._snapshot = _Snapshot(self._roots)


class TraceCache(Cache):
    """A cache of traces, which empties itself when what was traced has changed."""

    _watcher: AttributeWatcher | None = None

    @contextmanager
    def of(self, *roots: object) -> Iterator[None]:
        """Use the cache for traces of `roots`, which must be the same objects each time."""
        if self._watcher is None:
            self._watcher = AttributeWatcher(*roots)
        with self._watcher.changes() as changed:
            if changed:
                self.clear()
            yield


class _Snapshot:
    """The settings that can be reached from some objects, as they were at one moment.

    A stream compares them at every step. So they are collected once into flat lists, which
    `_read` goes through without a Python loop.
    """

    def __init__(self, roots: Collection[object]) -> None:
        self._getters: list[Callable[..., object]] = []  # the `get` of some mapping, for each key
        self._keys: list[object] = []
        self._lists: list[list[object]] = []
        self._sized: list[Collection[object]] = []  # the containers whose length is a setting
        self._arrays: list[np.ndarray] = []
        self._visited: set[int] = set()
        for root in roots:
            is_layer = isinstance(root, keras.Layer)
            for part in sublayers(root, include_self=True) if is_layer else [root]:
                self._visit(part)
        self._objects, self._values = self._read()

    def is_stale(self) -> bool:
        objects, values = self._read()
        return values != self._values or not all(map(operator.is_, objects, self._objects))

    def _read(self) -> tuple[list[object], list[object]]:
        """Return what is compared by identity, and what is compared by value."""
        entries = map(operator.call, self._getters, self._keys, repeat(_ABSENT))
        objects = [*entries, *chain(*self._lists)]
        values: list[object] = [*map(len, self._sized), *map(np.ndarray.tobytes, self._arrays)]
        return objects, values

    def _visit(self, value: Any) -> None:
        if id(value) in self._visited or isinstance(value, Cache) or tf.is_tensor(value):
            return
        self._visited.add(id(value))
        if isinstance(value, np.ndarray) and value.size <= _MAX_ITEMS:
            self._arrays.append(value)
        elif isinstance(value, dict) and len(value) <= _MAX_ITEMS:
            self._watch_entries(value, list(value))
        elif isinstance(value, list) and len(value) <= _MAX_ITEMS:
            self._lists.append(value)
            self._sized.append(value)
        elif isinstance(value, _WATCHED_CLASSES) or _is_plain(value):
            self._visit_attributes(value)

    def _visit_attributes(self, instance: object) -> None:
        attributes = vars(instance)
        names = list(public_attributes(instance))
        names += [name for name in _PRIVATE_SETTINGS if name in attributes]
        if isinstance(instance, keras.Model):
            names.append(WITHOUT_XLA)
        if _checks.is_user_defined(type(instance)):
            names += filter(_is_private_setting, attributes)
            for cls in filter(_checks.is_user_defined, type(instance).__mro__[:-1]):
                defaults = [name for name in vars(cls) if not name.startswith("__")]
                self._watch_entries(vars(cls), defaults)
                # The instance may yet hide a class attribute by setting one of that name.
                names += [name for name in defaults if name not in attributes]
        grows_with_use = isinstance(instance, keras.Model | keras.Optimizer)
        self._watch_entries(attributes, names, watch_length=not grows_with_use)

    def _watch_entries(self, mapping: Any, keys: list[Any], watch_length: bool = True) -> None:
        if watch_length:
            self._sized.append(mapping)
        for key in keys:
            value = mapping.get(key)
            if not _is_left_by_a_trace(value):
                self._getters.append(mapping.get)
                self._keys.append(key)
                self._visit(value)


def _is_private_setting(name: str) -> bool:
    return name.startswith("_") and not name.startswith(_PRIVATE_BOOKKEEPING)


def _is_left_by_a_trace(value: object) -> bool:
    """Return whether it holds a symbolic tensor, which a layer has noted and no user has set."""
    items = value if isinstance(value, list | tuple) else [value]
    return any(map(tf.is_symbolic_tensor, items))


def _is_plain(value: object) -> bool:
    """Return whether it is a plain object, such as a dataclass of a layer's options."""
    return hasattr(value, "__dict__") and not type(value).__module__.startswith(_FOREIGN_MODULES)
