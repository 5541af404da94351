"""What is set on a layer besides its weights. Traces freeze it, and configs leave some out."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import chain, repeat
from operator import call, is_
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks
from keras_rnnbook._compat.holders import Cache
from keras_rnnbook._compat.jit import WITHOUT_XLA
from keras_rnnbook._compat.layers import sublayers

# Keras's books, which change with use. The rest of them are private.
_BOOKS = """
    build built call_signature_parameters compiled history loss name optimizer predict_function
    quantization_config steps_per_execution stop_evaluating stop_predicting stop_training
    test_function train_function unrolled_steps_per_execution
"""
_PRIVATE_BOOKS = (
    *("_called", "_compil", "_eval_", "_initial_epoch", "_jit_compile", "_lock"),
    *("_loss", "_parent_path", "_path", "_probed", "_self_", "_trainable"),
)
_WATCHED_ITEMS = 1024  # of a list, a dictionary or an array
_ABSENT = object()


def public_attributes(x: object) -> dict[str, Any]:
    """The public ones, without Keras's books."""
    books = _BOOKS.split()
    return {k: v for k, v in vars(x).items() if not k.startswith("_") and k not in books}


class AttributeWatcher:
    """Notices that a trace of some layers, optimisers or losses has gone stale."""

    def __init__(self, *roots: object) -> None:
        self._roots = roots
        self._look()

    @contextmanager
    def changes(self) -> Iterator[bool]:
        """Whether anything was set since the last block. What a block sets itself is no change."""
        yield self._changed()
        if self._changed():
            self._look()

    def _changed(self) -> bool:
        now, contents = self._read()
        return contents != self._seen[1] or not all(map(is_, now, self._seen[0]))

    def _read(self) -> tuple[list[object], list[object]]:
        """What is compared by identity, and what by value. It runs at each step of a stream."""
        getters, keys, lists, sized, arrays = self._watched
        objects = [*map(call, getters, keys, repeat(_ABSENT)), *chain(*lists)]
        return objects, [*map(len, sized), *map(np.ndarray.tobytes, arrays)]

    def _look(self) -> None:
        getters, names, lists, sized, arrays, visited = [], [], [], [], [], set()

        def watch(place: Any, keys: Collection[object], grows: bool = False) -> None:
            # What a trace has left there is the layer's own note, not a setting.
            keys = [k for k in keys if not any(map(tf.is_symbolic_tensor, _leaves(place.get(k))))]
            getters.extend([place.get] * len(keys))
            names.extend(keys)
            sized.extend([] if grows else [place])
            for key in keys:
                visit(place.get(key))

        def visit(x: Any) -> None:
            if id(x) in visited or isinstance(x, Cache) or tf.is_tensor(x):
                return
            visited.add(id(x))
            if isinstance(x, np.ndarray) and x.size <= _WATCHED_ITEMS:
                arrays.append(x)
            elif isinstance(x, dict) and len(x) <= _WATCHED_ITEMS:
                watch(x, list(x))
            elif isinstance(x, list) and len(x) <= _WATCHED_ITEMS:
                lists.append(x)
            elif isinstance(x, keras.Layer | keras.Optimizer | keras.Loss) or _is_options(x):
                keys = [*public_attributes(x), *({"_functional", "_dtype_policy"} & set(vars(x)))]
                keys += [WITHOUT_XLA] * isinstance(x, keras.Model)
                if _checks.is_user_defined(type(x)):
                    keys += [k for k in vars(x) if k[0] == "_" and not k.startswith(_PRIVATE_BOOKS)]
                    for kind in filter(_checks.is_user_defined, type(x).__mro__[:-1]):
                        watch(vars(kind), defaults := [k for k in vars(kind) if k[:2] != "__"])
                        keys += [k for k in defaults if k not in vars(x)]  # until one is set
                watch(vars(x), keys, grows=isinstance(x, keras.Model | keras.Optimizer))

        for root in self._roots:
            for x in sublayers(root, True) if isinstance(root, keras.Layer) else [root]:
                visit(x)
        self._watched = getters, names, lists, sized + lists, arrays
        self._seen = self._read()


class TraceCache(Cache):
    """A cache of traces, which empties itself when what was traced has changed."""

    _watch: AttributeWatcher | None = None

    @contextmanager
    def of(self, *roots: object) -> Iterator[None]:
        self._watch = self._watch or AttributeWatcher(*roots)
        with self._watch.changes() as changed:
            if changed:
                self.clear()
            yield


def _leaves(x: object) -> Collection[object]:
    return x if isinstance(x, list | tuple) else [x]


def _is_options(x: object) -> bool:
    """Whether it is a plain object, such as a dataclass of a layer's options."""
    module = type(x).__module__
    foreign = module.startswith(("builtins", "functools", "keras", "logging", "tensorflow"))
    return hasattr(x, "__dict__") and not foreign
