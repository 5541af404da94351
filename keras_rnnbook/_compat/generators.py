"""Gives a thread random generators of its own in place of those that the process shares."""

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from tensorflow.python.eager import context

_SEED = 0x2F6B_91C3  # unlike any that a user is likely to set
# The functions that reach a shared generator. Keras takes its default seeds from `random`.
_FUNCTIONS = [
    *((random, name) for name in random.__all__ if hasattr(random.Random, name)),
    *((np.random, name) for name in np.random.__all__ if hasattr(np.random.RandomState, name)),
    *((context, name) for name in ("internal_operation_seed", "set_global_seed")),
]
_own: ContextVar[dict[ModuleType, Any] | None] = ContextVar("generators", default=None)


class _Diversion:
    """While any thread is within it, each of the functions goes by the thread that calls it."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._replaced: list[tuple[ModuleType, str, object, object]] = []

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            for module, name in _FUNCTIONS if self._users == 1 else []:
                shared = getattr(module, name)
                setattr(module, name, diverted := partial(_draw, module, name, shared))
                self._replaced.append((module, name, shared, diverted))

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            while self._replaced and not self._users:
                module, name, shared, diverted = self._replaced.pop()
                if getattr(module, name) is diverted:
                    setattr(module, name, shared)


_DIVERSION = _Diversion()


def _draw(
    module: ModuleType, name: str, shared: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    own = _own.get()
    return (shared if own is None else getattr(own[module], name))(*args, **kwargs)


@contextmanager
def private_random_generators() -> Iterator[None]:
    """What this thread draws or seeds in it leaves Python's, NumPy's and TensorFlow's unmoved.

    To put their states back afterwards would repeat what other threads have drawn meanwhile.
    """
    python, operations = random.Random(_SEED), random.Random(_SEED)
    seeds = SimpleNamespace(
        internal_operation_seed=partial(operations.randrange, 2**31),
        # Equal seeds would share a cached kernel, and so its position, with other threads.
        set_global_seed=lambda seed: operations.seed(f"own {seed}"),
    )
    token = _own.set({random: python, np.random: np.random.RandomState(_SEED), context: seeds})
    try:
        with _DIVERSION:
            yield
    finally:
        _own.reset(token)
