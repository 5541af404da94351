"""Scopes in which variables read other values, and keep nothing that they are assigned."""

from contextlib import nullcontext

import keras
import tensorflow as tf
from keras.src.backend.common.global_state import get_global_attribute
from keras.src.backend.common.stateless_scope import get_stateless_scope

from keras_rnnbook._compat.tensorflow import hidden_from_trace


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
    """Variables read as they do outside it, but keep nothing, and no layer adds a loss."""
    inner = StatelessScope(initialize_variables=initialize)
    inner.state_mapping.update(getattr(get_stateless_scope(), "state_mapping", {}))
    return inner


def collected_losses() -> list[tf.Tensor]:
    """What layers add from now on, within a stateless scope."""
    scope = get_stateless_scope()
    scope.collect_losses = True
    return scope.losses
