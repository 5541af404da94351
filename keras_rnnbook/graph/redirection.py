"""Copies of a block in which the calls of the layers with a memory can be redirected.

The block's own `call` runs as it is written. Whoever runs it decides, call by call, what each of
those layers does: a trace only notes the call, and a stream continues from its state.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any

import keras

from keras_rnnbook import _compat, verification
from keras_rnnbook._types import Config
from keras_rnnbook.graph.operations import is_stock
from keras_rnnbook.layers import time_distributed
from keras_rnnbook.layers.stock import is_stock_recurrent
from keras_rnnbook.layers.stock_loops import loop_layer_for, run_loop
from keras_rnnbook.layers.streamable import Streamable
from keras_rnnbook.layers.subclasses import as_stock
from keras_rnnbook.layers.substitution import StockSubstitutes

# Makes a call, given the layer, the first argument, and those others that are not None, by name.
Handler = Callable[[keras.Layer, Any, Config], Any]

_handler: ContextVar[Handler] = ContextVar("inner_call_handler")


@contextmanager
def redirect_inner_calls(handler: Handler) -> Iterator[None]:
    """Have `handler` make the calls of the layers with a memory, in any redirectable copy."""
    token = _handler.set(handler)
    try:
        with _compat.inline_functions():  # A kept trace would not ask the handler again.
            yield
    finally:
        _handler.reset(token)


def redirectable_copy(operation: keras.Operation) -> keras.Operation:
    """Return a copy on the same variables, which must be called under `redirect_inner_calls`.

    The handler gets one of this library's layers in the place of a stock recurrent one.
    """
    if not isinstance(operation, keras.Layer):
        return operation
    copy_of = _compat.ShallowCopier()
    substitutes = StockSubstitutes()

    def prepare(layer: keras.Layer) -> None:
        copy = copy_of(layer)
        target = as_stock(substitutes(layer))
        is_causal_window = getattr(target, "padding", None) == "causal" and is_stock(target)
        if isinstance(target, Streamable) or is_causal_window:
            vars(copy)["call"] = _redirected(layer.call, target)
            return
        if is_stock_recurrent(layer):
            loop_layer = verification.run_isolated(partial(loop_layer_for, layer))
            if loop_layer is not None:
                loop = _redirected(loop_layer.call, loop_layer)
                _compat.replace_inner_loop(copy, partial(run_loop, loop))
        if time_distributed.is_time_distributed(target):
            vars(copy)["call"] = partial(time_distributed.call, copy)
        for child in _compat.children(layer):
            prepare(child)

    prepare(operation)
    return copy_of(operation)


def _redirected(call: Callable[..., Any], target: keras.Layer) -> Callable[..., Any]:
    """Return a function with the signature of `call`, which hands its arguments to the handler."""
    signature = inspect.signature(call)

    @wraps(call, assigned=(), updated=())
    def redirected(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        (_, first), *others = (dict(zip(signature.parameters, bound.args)) | bound.kwargs).items()  # noqa: B905
        return _handler.get()(target, first, {key: x for key, x in others if x is not None})

    return redirected
