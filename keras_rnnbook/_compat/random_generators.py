"""Gives a thread private random generators in place of those that the process shares."""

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
_OPERATION_SEED_LIMIT = 2**31  # TensorFlow's operation seeds are int32.
# The functions that reach a shared generator. Keras takes its default seeds from `random`.
_SHARED_FUNCTIONS = [
    *((random, name) for name in random.__all__ if hasattr(random.Random, name)),
    *((np.random, name) for name in np.random.__all__ if hasattr(np.random.RandomState, name)),
    (context, "internal_operation_seed"),
    (context, "set_global_seed"),
]
# For each of those modules, the object whose methods stand for its functions in this thread.
_private_generators: ContextVar[dict[ModuleType, object] | None] = ContextVar(
    "private_generators", default=None
)


class _Redirection:
    """While any thread is within it, each shared function first looks for a private generator."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        # The module, the name, the original function and its replacement.
        self._replaced: list[tuple[ModuleType, str, object, object]] = []

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if self._users > 1:
                return
            for module, name in _SHARED_FUNCTIONS:
                original = getattr(module, name)
                replacement = partial(_call_private_or_shared, module, name, original)
                setattr(module, name, replacement)
                self._replaced.append((module, name, original, replacement))

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users > 0:
                return
            while self._replaced:
                module, name, original, replacement = self._replaced.pop()
                if getattr(module, name) is replacement:  # Someone else may have replaced it since.
                    setattr(module, name, original)


_REDIRECTION = _Redirection()


def _call_private_or_shared(
    module: ModuleType, name: str, shared: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    generators = _private_generators.get()
    if generators is None:
        return shared(*args, **kwargs)
    return getattr(generators[module], name)(*args, **kwargs)


@contextmanager
def private_random_generators() -> Iterator[None]:
    """Keep what this thread samples or seeds away from Python's, NumPy's and TensorFlow's state.

    Restoring their states afterwards would not do, as other threads would then get the same
    numbers twice.
    """
    operation_seeds = random.Random(_SEED)
    tensorflow_seeds = SimpleNamespace(
        internal_operation_seed=partial(operation_seeds.randrange, _OPERATION_SEED_LIMIT),
        # Equal seeds would share a cached kernel, and so its position, with other threads.
        set_global_seed=lambda seed: operation_seeds.seed(f"own {seed}"),
    )
    generators = {
        random: random.Random(_SEED),
        np.random: np.random.RandomState(_SEED),
        context: tensorflow_seeds,
    }
    token = _private_generators.set(generators)
    try:
        with _REDIRECTION:
            yield
    finally:
        _private_generators.reset(token)
