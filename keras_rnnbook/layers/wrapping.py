"""What `Stacked` and `Bidirectional` share in taking in other recurrent layers.

A wrapper runs the recurrence of each layer within it, and never calls the layer itself.
"""

from collections.abc import Mapping

from keras_rnnbook import _checks, verification
from keras_rnnbook._types import Config
from keras_rnnbook.layers.recurrence import Recurrence
from keras_rnnbook.layers.recurrent import Recurrent, with_dtype_of

_INHERITED_FLAGS = ("return_sequences", "return_state", "stateful", "zero_output_for_mask")
# The batch size and the length of the random sequences on which an overridden `call` is tested.
_EXAMPLE_SHAPE = (2, 3)


def check_wrappable(layer: object, wrapper_name: str) -> None:
    """Raise a ValueError unless this is a recurrent layer that a wrapper can run."""
    if not isinstance(layer, Recurrent):
        raise ValueError(
            f"Expected {wrapper_name} to wrap recurrent layers from `rb.layers`. "
            f"Received: {layer!r}"
        )
    if layer.activity_regularizer is not None:  # Keras applies one only when it calls the layer.
        raise ValueError(
            f"Expected the `activity_regularizer` on the {wrapper_name} itself. "
            f"Received one on {_checks.describe(layer)} inside it."
        )


def check_call_not_overridden(layer: Recurrent, input_size: int) -> None:
    """Raise a ValueError if the layer's own `call` does more than run its recurrence."""
    if verification.override_changes_result(layer, Recurrent, (*_EXAMPLE_SHAPE, input_size)):
        raise ValueError(
            f"{_checks.describe(layer)} overrides `call`, which a wrapper or a decoder would "
            "skip. Make it a layer of the model itself, or move that work into its cell."
        )


def build_wrapped_layer(layer: Recurrent, input_size: int) -> None:
    """Build a layer within a wrapper, or check its input width if it is built already."""
    input_shape = (None, None, input_size)
    if layer.built:
        layer.compute_output_shape(input_shape)  # This raises an error for another width.
    else:
        # A stateful wrapper holds the state itself, so the layer must make no variables for it.
        was_stateful = layer.stateful
        layer.stateful = False
        layer.build(input_shape)
        layer.stateful = was_stateful
    check_call_not_overridden(layer, input_size)


def with_defaults_of(layer: Recurrent, kwargs: Config) -> Config:
    """Return a wrapper's `kwargs`, with the flags and dtype of the layer that gives its output."""
    defaults = {flag: getattr(layer, flag) for flag in _INHERITED_FLAGS}
    return defaults | with_dtype_of(layer, kwargs)


def join_state_sizes(recurrences: Mapping[str, Recurrence]) -> dict[str, int]:
    """Return the state sizes of several recurrences, with each one's key before its names."""
    sizes = {}
    for prefix, recurrence in recurrences.items():
        for name, size in recurrence.state_sizes.items():
            sizes[f"{prefix}_{name}"] = size
    return sizes
