"""Base classes of the built-in cells, with the arguments that they share with Keras's cells."""

from typing import Any, ClassVar

import keras

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Activation, Config, Shape
from keras_rnnbook.cells.base import Cell

# The options of `add_weight` that users can set, each with the Keras module that parses it.
_OPTION_MODULES = {
    "initializer": keras.initializers,
    "regularizer": keras.regularizers,
    "constraint": keras.constraints,
}


class StandardCell(Cell):
    """A cell with `units`, `activation` and `use_bias`, and Keras's options for its weights.

    Each weight has a role, such as "kernel" or "bias". The constructor takes an initializer, a
    regularizer and a constraint for each role, as in `kernel_initializer` or `bias_constraint`.
    """

    # The keys are the roles that the cell's weights have.
    _default_initializers: ClassVar = {"kernel": "glorot_uniform", "bias": "zeros"}
    # A subclass's further arguments, which `get_config` reads from attributes of the same names.
    _config_keys: ClassVar[tuple[str, ...]]

    def __init__(self, units: int, activation: Activation, use_bias: bool, **kwargs: Any) -> None:
        options_by_role: dict[str, Config] = {}
        for role, default_initializer in self._default_initializers.items():
            options_by_role[role] = {}
            for option, module in _OPTION_MODULES.items():
                default = default_initializer if option == "initializer" else None
                options_by_role[role][option] = module.get(kwargs.pop(f"{role}_{option}", default))
        super().__init__(**kwargs)
        self._weight_options = _compat.Untracked(options_by_role)
        self.units = _checks.integer("units", units)
        self.activation = keras.activations.get(activation)
        self.use_bias = use_bias

    def get_config(self) -> Config:
        config = super().get_config()
        for role, options in self._weight_options.value.items():
            for option, value in options.items():
                config[f"{role}_{option}"] = _OPTION_MODULES[option].serialize(value)
        for key in ("units", "activation", "use_bias", *self._config_keys):
            value = getattr(self, key)
            config[key] = keras.activations.serialize(value) if "activation" in key else value
        return config

    def _add_weight_as(
        self, role: str, name: str, shape: Shape, **overrides: object
    ) -> keras.Variable:
        """Add a weight with the user's options for its role, except for those in `overrides`."""
        options = self._weight_options.value[role] | overrides
        return self.add_weight(name=name, shape=shape, **options)


class ElementwiseCell(StandardCell):
    """A cell in which each unit reads only its own past, and is linear in it."""

    recurrence_kind = "elementwise"
    linear_in_state = True

    def __init__(self, units: int, activation: Activation, use_bias: bool, **kwargs: Any) -> None:
        refuse_recurrent_dropout(self, kwargs)
        super().__init__(units, activation, use_bias, **kwargs)
        self.state_size = [self.units] * len(self.state_names)


def refuse_recurrent_dropout(cell: Cell, kwargs: Config) -> None:
    """Raise a ValueError if the constructor's `kwargs` ask for recurrent dropout."""
    if kwargs.get("recurrent_dropout"):
        raise ValueError(
            f"{type(cell).__name__} has no recurrent product to drop; use `dropout`. "
            f"Received: recurrent_dropout={kwargs['recurrent_dropout']}"
        )
