"""The methods by which a model resets, reads and sets the states of its stateful layers."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import ArrayLike, Arrays

# A mixin for models must not itself inherit from `keras.Model`, but a type checker needs that.
_Base: Any = keras.Model if TYPE_CHECKING else object


class StatefulLayersMixin(_Base):
    """Gives a model access to the states that its stateful layers keep between batches."""

    def reset_states(self) -> None:
        """Set the state of every stateful layer to zero, in nested models too."""
        for layer in _find_stateful_layers(self).values():
            reset = getattr(layer, "reset_state", None) or getattr(layer, "reset_states", None)
            if reset:
                reset()
            else:
                for variable in _state_variables(layer):
                    variable.assign(keras.ops.zeros(variable.shape, variable.dtype))

    def get_states(self) -> dict[str, Arrays]:
        """Return a copy of the state of each stateful layer.

        Returns:
            For each layer's name, a list of arrays `(batch, size)`. A layer within another is named
            by its path, such as `"encoder/lstm"`.
        """
        return {
            name: [np.array(variable) for variable in _state_variables(layer)]
            for name, layer in _find_stateful_layers(self).items()
        }

    def set_states(self, states: Mapping[str, Sequence[ArrayLike]]) -> None:
        """Set the states of some stateful layers.

        Args:
            states: For the name of each layer to set, a list of arrays `(batch, size)`, as
                `get_states` gives them.

        Raises:
            ValueError: If a name or a shape is wrong. No state is changed then.
        """
        layers = _find_stateful_layers(self)
        if not isinstance(states, Mapping) or not set(states) <= set(layers):
            received = list(states) if isinstance(states, Mapping) else type(states).__name__
            raise ValueError(
                f"Expected a dictionary with the states of stateful layers among {list(layers)}, "
                f"as from `get_states()`. Received: {received}"
            )
        assignments: list[tuple[keras.Variable, np.ndarray]] = []
        for name, state in states.items():
            variables = _state_variables(layers[name])
            tensors = state if isinstance(state, list | tuple) else [state]
            values = [np.asarray(tensor, "float64") for tensor in tensors]
            expected_shapes = [tuple(variable.shape) for variable in variables]
            shapes = [value.shape for value in values]
            if shapes != expected_shapes:
                raise ValueError(
                    f"Expected the state of '{name}' to be a list of arrays with the shapes "
                    f"{expected_shapes}. Received shapes {shapes}."
                )
            assignments += zip(variables, values, strict=True)
        for variable, value in assignments:
            variable.assign(value)


def _find_stateful_layers(model: keras.Layer) -> dict[str, keras.Layer]:
    """Return the outermost stateful layers by their paths. A shared layer occurs once."""
    by_path: dict[str, keras.Layer] = {}

    def visit(parent: keras.Layer, prefix: str) -> None:
        for layer in _compat.children(parent):
            if not getattr(layer, "stateful", False):
                visit(layer, f"{prefix}{layer.name}/")
            elif layer not in by_path.values():
                by_path[_checks.unique_name(prefix + layer.name, by_path)] = layer

    visit(model, "")
    return by_path


def _state_variables(layer: keras.Layer) -> list[keras.Variable]:
    """Return the variables that hold a layer's state, or a wrapper's inner layers' states."""
    states = keras.tree.flatten(getattr(layer, "states", None))
    variables = [x for x in states if isinstance(x, keras.Variable)]
    if not variables:
        for inner in _find_stateful_layers(layer).values():
            variables += _state_variables(inner)
    return variables
