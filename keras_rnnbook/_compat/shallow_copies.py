"""Copies of layers that share their variables, so that the copies can be changed freely."""

from copy import copy
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import keras

from keras_rnnbook._compat.holders import Cache

# Objects from these modules hold no layer that a `call` uses, so they are not searched.
_OPAQUE_MODULES = ("builtins", "keras.", "tensorflow.")


class ShallowCopier:
    """Copies layers, and everything that leads to a layer, so that a copy calls only copies.

    All else, such as a variable, is shared with the original. Call the copier on an object to get
    its copy. Each object is copied once, however it is reached.
    """

    # A function is copied if it names a global of one of these types.
    copied_globals: tuple[type, ...] = (keras.Layer,)

    def __init__(self) -> None:
        # By the original's id. The original is held too, so that its id is not used again.
        self._copies: dict[int, tuple[object, Any]] = {}

    def __call__(self, original: Any) -> Any:
        key = id(original)
        if key not in self._copies:
            self._copies[key] = original, original  # This ends a cycle of references.
            self._copies[key] = original, self._copy(original)
        return self._copies[key][1]

    def register(self, original: object, replacement: Any) -> Any:
        """Use `replacement` as the copy of `original` and of itself from now on, and return it."""
        self._copies[id(original)] = original, replacement
        self._copies[id(replacement)] = replacement, replacement
        return replacement

    def _needs_copy(self, *parts: object) -> bool:
        """Return whether any of the parts has a copy, so that their holder needs one too."""
        return any(self(part) is not part for part in parts)

    def _copy(self, original: Any) -> Any:
        if isinstance(original, keras.Layer):
            return self._copy_layer(original)
        if isinstance(original, Cache):
            return type(original)()
        if isinstance(original, dict) and self._needs_copy(*original, *original.values()):
            return {self(key): self(value) for key, value in original.items()}
        if isinstance(original, list | tuple) and self._needs_copy(*original):
            plain_type = list if isinstance(original, list) else tuple
            make = getattr(original, "_make", plain_type)  # A named tuple keeps its class.
            return make(map(self, original))
        if isinstance(original, FunctionType):
            return self._copy_function(original)
        if isinstance(original, MethodType):
            if self._needs_copy(original.__func__, original.__self__):
                return MethodType(self(original.__func__), self(original.__self__))
        elif isinstance(original, partial):
            if self._needs_copy(original.func, original.args, original.keywords):
                return partial(self(original.func), *self(original.args), **self(original.keywords))
        elif isinstance(original, CellType):
            is_empty = original == CellType()
            if not is_empty and self._needs_copy(original.cell_contents):
                return CellType(self(original.cell_contents))
        return self._copy_plain_object(original)

    def _copy_layer(self, original: keras.Layer) -> keras.Layer:
        layer = self.register(original, object.__new__(type(original)))
        attributes = {"call": original.call} | vars(original)
        vars(layer).update(self(attributes))
        vars(layer).update(_losses=[], _loss_ids=set())
        # A model's nodes are shared, and still name the original operations. The copy of a copy
        # must go by way of that copy's operations, or it would lose what was changed in those.
        operation_of = vars(original).get("_get_operation_for_node", lambda node: node.operation)
        vars(layer)["_get_operation_for_node"] = lambda node: self(operation_of(node))
        return layer

    def _copy_function(self, original: FunctionType) -> FunctionType:
        copied_globals = {}
        for name in original.__code__.co_names:
            value = original.__globals__.get(name)
            if isinstance(value, self.copied_globals):
                copied_globals[name] = self(value)
        closure = original.__closure__ or ()
        if not copied_globals and not self._needs_copy(*closure, original.__defaults__):
            return original
        function = FunctionType(
            original.__code__,
            original.__globals__ | copied_globals,
            original.__name__,
            self(original.__defaults__),
            self(original.__closure__),
        )
        function.__kwdefaults__ = original.__kwdefaults__
        function.__dict__ = original.__dict__
        return function

    def _copy_plain_object(self, original: Any) -> Any:
        if isinstance(original, type | ModuleType):
            return original
        if type(original).__module__.startswith(_OPAQUE_MODULES):
            return original
        if not self._needs_copy(getattr(original, "__dict__", None)):
            return original
        holder = copy(original)
        vars(holder).update(self(vars(original)))
        return holder
