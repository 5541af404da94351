"""The arguments that the built-in cells share with Keras's."""

from typing import Any, ClassVar

import keras

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Activation, Config, Shape
from keras_rnnbook.cells.base import Cell

_OPTIONS = {
    "initializer": keras.initializers,
    "regularizer": keras.regularizers,
    "constraint": keras.constraints,
}


class StandardCell(Cell):
    """Takes an initializer, a regularizer and a constraint for each role of its weights."""

    _roles: ClassVar = {"kernel": "glorot_uniform", "bias": "zeros"}  # with their initializers
    _saved: ClassVar[tuple[str, ...]]  # a subclass's own arguments, which it keeps as attributes

    def __init__(self, units: int, activation: Activation, use_bias: bool, **kwargs: Any) -> None:
        options = {
            role: {
                kind: module.get(kwargs.pop(f"{role}_{kind}", {"initializer": default}.get(kind)))
                for kind, module in _OPTIONS.items()
            }
            for role, default in self._roles.items()
        }
        super().__init__(**kwargs)
        self._options = _compat.Untracked(options)
        self.units = _checks.integer("units", units)
        self.activation = keras.activations.get(activation)
        self.use_bias = use_bias

    def get_config(self) -> Config:
        config = super().get_config()
        for role, options in self._options.value.items():
            config |= {f"{role}_{k}": _OPTIONS[k].serialize(x) for k, x in options.items()}
        for name in "units", "activation", "use_bias", *self._saved:
            value = getattr(self, name)
            config[name] = keras.activations.serialize(value) if "activation" in name else value
        return config

    def _add(self, name: str, role: str, shape: Shape, **changes: object) -> keras.Variable:
        return self.add_weight(name=name, shape=shape, **self._options.value[role] | changes)


class ElementwiseCell(StandardCell):
    """Each unit reads only its own past, and linearly."""

    recurrence_kind, linear_in_state = "elementwise", True

    def __init__(self, units: int, activation: Activation, use_bias: bool, **kwargs: Any) -> None:
        refuse_recurrent_dropout(self, kwargs)
        super().__init__(units, activation, use_bias, **kwargs)
        self.state_size = [self.units] * len(self.state_names)


def refuse_recurrent_dropout(cell: Cell, arguments: Config) -> None:
    if arguments.get("recurrent_dropout"):
        raise ValueError(
            f"{type(cell).__name__} has no recurrent product to drop; use `dropout`. "
            f"Received: recurrent_dropout={arguments['recurrent_dropout']}"
        )
