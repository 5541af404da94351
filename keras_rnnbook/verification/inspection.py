"""What a layer contains: other layers, a user's code, and the states of stateful layers."""

import keras

from keras_rnnbook import _checks, _compat


def layers_of(operation: object) -> list[keras.Layer]:
    """Return a layer and all the layers within it, or nothing if `operation` is not a layer."""
    if not isinstance(operation, keras.Layer):
        return []
    return _compat.sublayers(operation, include_self=True)


def contains_user_code(operation: object) -> bool:
    """Return whether a user wrote the layer, a layer within it, or a function that they hold."""
    for layer in layers_of(operation):
        members = [type(layer), *_compat.public_attributes(layer).values()]
        if any(callable(member) and _checks.is_user_defined(member) for member in members):
            return True
    return False


def state_variables(operation: object) -> list[keras.Variable]:
    """Return the variables in which the stateful layers within `operation` keep their state."""
    stateful = [layer for layer in layers_of(operation) if getattr(layer, "stateful", False)]
    states = keras.tree.flatten([layer.states for layer in stateful])
    return [state for state in states if isinstance(state, keras.Variable)]
