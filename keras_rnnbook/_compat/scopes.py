"""Scopes in which variables read other values, and keep nothing that they are assigned."""

from contextlib import nullcontext

import keras
import tensorflow as tf
from keras.src.backend.common.global_state import get_global_attribute
from keras.src.backend.common.stateless_scope import get_stateless_scope

from keras_rnnbook._compat.tracing import hidden_from_trace


class StatelessScope(keras.StatelessScope):
    """Keras's scope, made safe to leave during a trace.

    On leaving, Keras initialises all the variables that this thread has deferred, whichever model
    they belong to. A trace that saw them being made would be repeated, or would fail.
    """

    def __exit__(self, *exception: object) -> None:
        initializes = self.initialize_variables and self.original_scope is None
        deferred = get_global_attribute("uninitialized_variables")
        with hidden_from_trace() if initializes and deferred else nullcontext():
            super().__exit__(*exception)


def without_effects(initialize: bool = False) -> StatelessScope:
    """Return a scope in which variables read as before, but no assignment or loss is kept."""
    scope = StatelessScope(initialize_variables=initialize)
    outer_scope = get_stateless_scope()
    if outer_scope is not None:
        scope.state_mapping.update(outer_scope.state_mapping)
    return scope


def initialize_deferred(layer: keras.Layer) -> None:
    """Initialise the variables that a layer has made within a scope which left them deferred."""
    deferred = get_global_attribute("uninitialized_variables")
    if not deferred or get_stateless_scope() is not None or not tf.executing_eagerly():
        return
    own = set(map(id, layer.variables))
    for variable in deferred:
        if id(variable) in own:
            variable._deferred_initialize()
    deferred[:] = [variable for variable in deferred if id(variable) not in own]


def collected_losses() -> list[tf.Tensor]:
    """Return the list to which layers add their losses from now on, in this stateless scope."""
    scope = get_stateless_scope()
    scope.collect_losses = True
    return scope.losses
