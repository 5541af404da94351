"""The states that a model's stateful layers keep between batches."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import ArrayLike, Arrays

_Base: Any = keras.Model if TYPE_CHECKING else object


class LayerStates(_Base):
    def reset_states(self) -> None:
        """Sets the state of every stateful layer to zero, in nested models too."""
        for layer in _stateful_layers(self).values():
            if reset := getattr(layer, "reset_state", None) or getattr(layer, "reset_states", None):
                reset()
            else:
                for variable in _variables(layer):
                    variable.assign(keras.ops.zeros(variable.shape, variable.dtype))

    def get_states(self) -> dict[str, Arrays]:
        """A copy of each stateful layer's state, as `{name: [(batch, size), ...]}`.

        A layer within another is named by its path, such as `"encoder/lstm"`.
        """
        layers = _stateful_layers(self).items()
        return {name: [np.array(x) for x in _variables(layer)] for name, layer in layers}

    def set_states(self, states: Mapping[str, Sequence[ArrayLike]]) -> None:
        """Sets the states of the layers that are named, from arrays as `get_states` gives them.

        A wrong name or shape is a `ValueError`, and no state is changed then.
        """
        layers = _stateful_layers(self)
        if not isinstance(states, Mapping) or not set(states) <= set(layers):
            received = list(states) if isinstance(states, Mapping) else type(states).__name__
            raise ValueError(
                f"Expected a dictionary with the states of stateful layers among {list(layers)}, "
                f"as from `get_states()`. Received: {received}"
            )
        updates: list[tuple[keras.Variable, np.ndarray]] = []
        for name, given in states.items():
            variables = _variables(layers[name])
            pieces = given if isinstance(given, list | tuple) else [given]
            values = [np.asarray(piece, "float64") for piece in pieces]
            expected, shapes = [tuple(x.shape) for x in variables], [x.shape for x in values]
            if shapes != expected:
                raise ValueError(
                    f"Expected the state of '{name}' to be a list of arrays with the shapes "
                    f"{expected}. Received shapes {shapes}."
                )
            updates += zip(variables, values, strict=True)
        for variable, value in updates:
            variable.assign(value)


def _stateful_layers(model: keras.Model) -> dict[str, keras.Layer]:
    """By their paths. A wrapper stands for the layers within it, and a shared layer occurs once."""
    found: dict[str, keras.Layer] = {}

    def visit(parent: keras.Layer, prefix: str) -> None:
        for layer in _compat.children(parent):
            if not getattr(layer, "stateful", False):
                visit(layer, f"{prefix}{layer.name}/")
            elif layer not in found.values():
                found[_checks.unique_name(prefix + layer.name, found)] = layer

    visit(model, "")
    return found


def _variables(layer: keras.Layer) -> list[keras.Variable]:
    held = keras.tree.flatten(getattr(layer, "states", None))
    own = [x for x in held if isinstance(x, keras.Variable)]
    return own or [x for part in _stateful_layers(layer).values() for x in _variables(part)]
