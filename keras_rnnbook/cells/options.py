"""Keras's usual options for a weight: its initializer, regularizer and constraint."""

from typing import Any

import keras

_MODULES = {
    "initializer": keras.initializers,
    "regularizer": keras.regularizers,
    "constraint": keras.constraints,
}


class WeightOptions:
    """The `<role>_initializer`, `<role>_regularizer` and `<role>_constraint` arguments."""

    def __init__(self, kwargs: dict[str, Any], **initializers: str) -> None:
        """Takes them out of `kwargs`, for the roles given with their default initializers."""
        self._options = {
            (role, kind): module.get(
                kwargs.pop(f"{role}_{kind}", default if kind == "initializer" else None)
            )
            for role, default in initializers.items()
            for kind, module in _MODULES.items()
        }

    def __getitem__(self, role: str) -> dict[str, Any]:
        """The arguments of `add_weight` for a weight in this role."""
        return {kind: self._options[role, kind] for kind in _MODULES}

    def get_config(self) -> dict[str, Any]:
        return {
            f"{role}_{kind}": _MODULES[kind].serialize(option)
            for (role, kind), option in self._options.items()
        }
