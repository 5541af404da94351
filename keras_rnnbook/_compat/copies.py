"""Copies of layers that share their variables, so that the copies can be changed freely."""

from copy import copy
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import keras

from keras_rnnbook._compat.holders import Cache

_OPAQUE = ("builtins", "keras.", "tensorflow.")  # Their objects hold no layer that a `call` uses.


class ShallowCopier:
    """Whatever leads to a layer is copied, so a copy calls only copies. All else is shared."""

    followed: tuple[type, ...] = (keras.Layer,)  # among the globals that a function names

    def __init__(self) -> None:
        self._copies: dict[int, tuple[object, Any]] = {}  # with the original, to keep its id taken

    def __call__(self, x: Any) -> Any:
        if id(x) not in self._copies:
            self._copies[id(x)] = x, x  # ends a cycle
            self._copies[id(x)] = x, self._copy(x)
        return self._copies[id(x)][1]

    def _leads(self, *parts: object) -> bool:
        return any(self(part) is not part for part in parts)

    def _copy(self, x: Any) -> Any:
        if isinstance(x, keras.Layer):
            self._copies[id(x)] = x, (layer := object.__new__(type(x)))
            vars(layer).update(self({"call": x.call} | vars(x)), _losses=[], _loss_ids=set())
            vars(layer).update(_get_operation_for_node=lambda node: self(node.operation))
            return layer
        if isinstance(x, dict) and self._leads(*x, *x.values()):
            return {self(key): self(item) for key, item in x.items()}
        if isinstance(x, list | tuple) and self._leads(*x):
            return getattr(x, "_make", list if isinstance(x, list) else tuple)(map(self, x))
        if isinstance(x, MethodType) and self._leads(x.__func__, x.__self__):
            return MethodType(self(x.__func__), self(x.__self__))
        if isinstance(x, partial) and self._leads(x.func, x.args, x.keywords):
            return partial(self(x.func), *self(x.args), **self(x.keywords))
        if isinstance(x, CellType) and x != CellType() and self._leads(x.cell_contents):
            return CellType(self(x.cell_contents))
        if isinstance(x, FunctionType):
            return self._function(x)
        opaque = isinstance(x, type | ModuleType | Cache) or type(x).__module__.startswith(_OPAQUE)
        if not opaque and self._leads(getattr(x, "__dict__", None)):
            vars(holder := copy(x)).update(self(vars(x)))
            return holder
        return type(x)() if isinstance(x, Cache) else x

    def _function(self, f: FunctionType) -> FunctionType:
        named = [(name, f.__globals__.get(name)) for name in f.__code__.co_names]
        layers = {name: self(x) for name, x in named if isinstance(x, self.followed)}
        if not layers and not self._leads(*(f.__closure__ or ()), f.__defaults__):
            return f
        scope, parts = f.__globals__ | layers, map(self, (f.__defaults__, f.__closure__))
        function = FunctionType(f.__code__, scope, f.__name__, *parts)
        function.__kwdefaults__, function.__dict__ = f.__kwdefaults__, f.__dict__
        return function
