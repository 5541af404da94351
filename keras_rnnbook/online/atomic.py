"""Makes a call take effect whole or not at all, whatever threads, signals and errors do.

A call works on a copy of the state, and commits it in one assignment. A model's variables cannot be
copied so, and are put back from a snapshot if the call does not get that far.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, Protocol, Self, TypeVar
from weakref import WeakKeyDictionary

import keras
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import T, Tensors


class Variables:
    """Reads some variables, or writes them in a single operation, which no signal can split."""

    def __init__(self, variables: Sequence[keras.Variable]) -> None:
        self._variables = variables
        self._traces = _compat.Cache()

    def read(self) -> Tensors:
        """Return their values. Nothing is copied until a variable is next written."""
        return self._traces.get("read", self._make_reader)()

    def write(self, values: Tensors) -> None:
        """Assign what `read` has returned."""
        self._traces.get("write", self._trace_write)(*values)

    def _make_reader(self) -> Callable[[], Tensors]:
        return _compat.variable_reader([variable.value for variable in self._variables])

    def _trace_write(self) -> _compat.FlatFunction:
        def write(values: Tensors) -> None:
            for variable, value in zip(self._variables, values, strict=True):
                variable.assign(value)

        specs = [tf.TensorSpec(variable.shape, variable.dtype) for variable in self._variables]
        return _compat.trace_flat(write, [specs], serial=True)


class Copyable(Protocol):
    """State that a call may change, together with some variables."""

    @property
    def variables(self) -> Variables | None: ...

    def copy(self) -> Self: ...


S = TypeVar("S", bound=Copyable)


class _Committed(NamedTuple, Generic[S]):
    state: S
    snapshot: Tensors | None  # the values of its variables, while those may hold others


class _Locks:
    def __init__(self) -> None:
        self.thread = threading.RLock()  # Other threads wait for this one.
        self.call = threading.Lock()  # This one shows a signal's handler that a call is running.


# Learners of one model write the same variables, so they take turns.
_MODEL_LOCKS: WeakKeyDictionary[keras.Model, _Locks] = WeakKeyDictionary()


def model_lock(model: keras.Model) -> threading.RLock:
    """Return the lock that each call holds which learns on this model."""
    return _MODEL_LOCKS.setdefault(model, _Locks()).thread


class Atomic(Generic[S]):
    """Holds a state, and lets one call at a time read it or change it.

    Args:
        state: The first state.
        model: The model whose variables the state changes, if others may change them too.
    """

    def __init__(self, state: S, model: keras.Model | None = None) -> None:
        self._committed = _Committed(state, None)
        self._locks = _Locks() if model is None else _MODEL_LOCKS.setdefault(model, _Locks())

    @property
    def state(self) -> S:
        """The last committed state, for what does not depend on its variables. Do not change it."""
        return self._committed.state

    def change(self, function: Callable[[S], T]) -> T:
        """Call `function` on a copy of the state, and keep that copy only if it returns."""
        with self._locks.thread:
            if self._locks.call.locked():
                raise ValueError(
                    "Expected the call in progress to end first. This one comes from inside it, as "
                    "from a signal's handler, where `save` works but nothing may change. Set a "
                    "flag there, and make this call afterwards."
                )
            with self._locks.call:
                self._roll_back()  # in case the last call was interrupted while it did that
                state = self.state
                snapshot = state.variables.read() if state.variables else None
                self._committed = _Committed(state, snapshot)
                try:
                    draft = state.copy()
                    result = function(draft)
                    self._committed = _Committed(draft, None)
                finally:
                    self._roll_back()
        return result

    def read(self, function: Callable[[S], T], prepare: Callable[[], None] | None = None) -> T:
        """Call `function` on the committed state, with the variables as they were committed.

        Args:
            function: It must change nothing.
            prepare: Runs first, and may call `change`. It is left out inside another call.
        """
        with self._locks.thread:
            if self._locks.call.locked():
                return self._read_inside_call(function)
            if prepare:
                prepare()
            with self._locks.call:
                self._roll_back()
                return function(self.state)

    def _read_inside_call(self, function: Callable[[S], T]) -> T:
        """Serve a signal's handler, and let the interrupted call go on afterwards."""
        if not tf.executing_eagerly():
            raise ValueError(
                "Expected the model's first trace to end before this call, which comes from inside "
                "it, as from a signal's handler. Set a flag there, and make this call afterwards."
            )
        state, snapshot = self._committed
        if snapshot is None or state.variables is None:
            return function(state)
        in_progress = state.variables.read()
        try:
            state.variables.write(snapshot)
            return function(state)
        finally:
            state.variables.write(in_progress)

    def _roll_back(self) -> None:
        state, snapshot = self._committed
        if snapshot is not None and state.variables is not None:
            state.variables.write(snapshot)
            self._committed = _Committed(state, None)
