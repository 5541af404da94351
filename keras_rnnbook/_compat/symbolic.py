"""Lets `tf.*` functions take Keras's symbolic tensors, within a scope."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from keras_rnnbook._types import Config

AsOperation: TypeAlias = Callable[[Callable[..., Any]], keras.Operation]

_as_operation: ContextVar[AsOperation | None] = ContextVar("as_operation", default=None)


class _Dispatcher(tf.__internal__.dispatch.GlobalOpDispatcher):
    """TensorFlow asks this after one of its functions has refused its arguments."""

    def handle(self, op: Callable[..., Any], args: Any, kwargs: Config) -> Any:
        as_operation = _as_operation.get()
        if as_operation is None:
            return self.NOT_SUPPORTED
        if not any(isinstance(x, keras.KerasTensor) for x in keras.tree.flatten((args, kwargs))):
            return self.NOT_SUPPORTED
        return as_operation(op)(*args, **kwargs)


@cache  # A dispatcher cannot be removed, so there is one, which is idle outside the scope.
def _register_dispatcher() -> None:
    _Dispatcher().register()


@contextmanager
def symbolic_tensorflow(as_operation: AsOperation) -> Iterator[None]:
    """In this thread, make a `tf.*` call on symbolic tensors one of `as_operation(function)`."""
    _register_dispatcher()
    token = _as_operation.set(as_operation)
    try:
        yield
    finally:
        _as_operation.reset(token)
