"""How a wrapper takes in another recurrent layer."""

from collections.abc import Mapping

from keras_rnnbook import _checks, verification
from keras_rnnbook._types import Config
from keras_rnnbook.layers.recurrence import Recurrence
from keras_rnnbook.layers.recurrent import Recurrent, shared_dtype


def check_wrappable(layer: object, wrapper: str) -> None:
    """Wrappers run their layers by their cores, which would skip an activity regularizer."""
    if not isinstance(layer, Recurrent):
        raise ValueError(
            f"Expected {wrapper} to wrap recurrent layers from `rb.layers`. Received: {layer!r}"
        )
    if layer.activity_regularizer is not None:
        raise ValueError(
            f"Expected the `activity_regularizer` on the {wrapper} itself. "
            f"Received one on {_checks.describe(layer)} inside it."
        )


def build_inner(layer: Recurrent, width: int) -> None:
    """Builds a wrapped layer, whose state, if any is kept, is the wrapper's."""
    if layer.built:
        layer.compute_output_shape((None, None, width))  # checks the width
    else:
        stateful, layer.stateful = layer.stateful, False
        layer.build((None, None, width))
        layer.stateful = stateful
    check_call_not_overridden(layer, width)


def check_call_not_overridden(layer: Recurrent, width: int) -> None:
    """Refuses a layer that would be run by its core, if its own `call` does more than that."""
    if verification.override_changes_result(layer, Recurrent, (2, 3, width)):
        raise ValueError(
            f"{_checks.describe(layer)} overrides `call`, which a wrapper or a decoder would "
            "skip. Make it a layer of the model itself, or move that work into its cell."
        )


def inherited(layer: Recurrent, kwargs: Config) -> Config:
    """A wrapper's arguments, with defaults from the layer that gives its output."""
    flags = ("return_sequences", "return_state", "stateful", "zero_output_for_mask")
    return {flag: getattr(layer, flag) for flag in flags} | shared_dtype(layer, kwargs)


def state_sizes(cores: Mapping[int, Recurrence] | Mapping[str, Recurrence]) -> dict[str, int]:
    """A wrapper's state: that of each core, named after its place."""
    return {f"{at}_{name}": n for at, core in cores.items() for name, n in core.state_sizes.items()}
