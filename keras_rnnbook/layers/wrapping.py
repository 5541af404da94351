"""How a wrapper takes in another recurrent layer."""

from typing import Any

from keras_rnnbook import _checks
from keras_rnnbook.layers.recurrent import Recurrent, shared_dtype


def check_wrappable(layer: Any, wrapper: str) -> Recurrent:
    """Wrappers run their layers by `_advance`, which would skip an activity regularizer."""
    if not isinstance(layer, Recurrent):
        raise ValueError(
            f"Expected {wrapper} to wrap recurrent layers from `rb.layers`. Received: {layer!r}"
        )
    if layer.activity_regularizer is not None:
        raise ValueError(
            f"Expected the `activity_regularizer` on the {wrapper} itself. "
            f"Received one on {_checks.describe(layer)} inside it."
        )
    return layer


def build_inner(layer: Recurrent, width: int) -> None:
    """Builds a wrapped layer, whose state, if any is kept, is the wrapper's."""
    if layer.built:
        layer._checked_shape((None, None, width))
    else:
        stateful, layer.stateful = layer.stateful, False
        layer.build((None, None, width))
        layer.stateful = stateful


def inherited(layer: Recurrent, kwargs: dict[str, Any]) -> dict[str, Any]:
    """A wrapper's arguments, with defaults from the layer that gives its output."""
    flags = ("return_sequences", "return_state", "stateful", "zero_output_for_mask")
    return {flag: getattr(layer, flag) for flag in flags} | shared_dtype(layer, kwargs)
