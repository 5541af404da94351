"""The wrapper that runs one recurrent layer forward in time, and another backward."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, Self

import keras
import tensorflow as tf

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Config, Nested, State
from keras_rnnbook.engines import Context, UnrollResult
from keras_rnnbook.layers.named import GRU, LSTM, SRN
from keras_rnnbook.layers.recurrence import Recurrence
from keras_rnnbook.layers.recurrent import Recurrent, get_recurrence
from keras_rnnbook.layers.rnn import RNN
from keras_rnnbook.layers.wrapping import (
    build_wrapped_layer,
    check_wrappable,
    join_state_sizes,
    with_defaults_of,
)
from keras_rnnbook.ops import map_tensors, masks

_MERGE_FUNCTIONS: dict[str | None, Callable[[tf.Tensor, tf.Tensor], Nested[tf.Tensor]]] = {
    "concat": lambda a, b: tf.concat([a, b], axis=-1),
    "sum": lambda a, b: a + b,
    "mul": lambda a, b: a * b,
    "ave": lambda a, b: (a + b) / 2,
    None: lambda a, b: (a, b),
}
_CLASSES_BY_STOCK_NAME: dict[str, type[RNN]] = {
    "SimpleRNN": SRN,
    "LSTM": LSTM,
    "GRU": GRU,
    "RNN": RNN,
}


@keras.saving.register_keras_serializable("keras_rnnbook.layers")
class Bidirectional(Recurrent):
    """Runs a layer in both directions and merges the outputs, as Keras's wrapper does.

    It is called as `rb.layers.RNN` is, and by default maps `(batch, time, features)` to
    `(batch, 2 units)`. The state lists the forward layer's state tensors, and then the backward
    layer's. In a returned sequence, masked time steps are zero.

    Args:
        layer: A recurrent layer. It is cloned, with new weights, for each direction.
        merge_mode: How to join the two outputs: "concat", "sum", "mul", "ave", or None to return
            both.
        backward_layer: Another layer for the backward direction. It may set `go_backwards`.
        **kwargs: `return_sequences`, `return_state`, `stateful` and `dtype`, which default to
            those of `layer`, and the other arguments of `keras.layers.Layer`.

    Raises:
        ValueError: If a layer is not from `rb.layers` or has an activity regularizer, `layer`
            reads backward, or the outputs cannot be merged by `merge_mode`.

    Examples:
        >>> rb.layers.Bidirectional(rb.layers.GRU(4))(np.ones((2, 5, 3))).shape
        TensorShape([2, 8])
    """

    def __init__(
        self,
        layer: Recurrent,
        merge_mode: Literal["concat", "sum", "mul", "ave"] | None = "concat",
        backward_layer: Recurrent | None = None,
        **kwargs: Any,
    ) -> None:
        check_wrappable(layer, "Bidirectional")
        if layer.go_backwards:
            raise ValueError(
                f"Expected `layer` to read forward. Received {_checks.describe(layer)} with "
                "go_backwards=True; pass that one as `backward_layer`."
            )
        policy = keras.dtype_policies.get(kwargs.get("dtype") or layer.dtype_policy)
        forward_layer = _clone_for_direction(layer, "forward", policy)
        super().__init__(**with_defaults_of(forward_layer, kwargs) | {"zero_output_for_mask": True})
        self.merge_mode = _checks.choice("merge_mode", merge_mode, _MERGE_FUNCTIONS)
        self.forward_layer = forward_layer
        self.backward_layer = backward_layer or _clone_for_direction(layer, "backward", policy)
        check_wrappable(self.backward_layer, "Bidirectional")
        self._check_output_widths()

    def get_config(self) -> Config:
        return super().get_config() | {
            "layer": keras.layers.serialize(self.forward_layer),
            "backward_layer": keras.layers.serialize(self.backward_layer),
            "merge_mode": self.merge_mode,
        }

    @classmethod
    def from_config(cls, config: Config) -> Self:
        config = dict(config)
        for key in ("layer", "backward_layer"):
            if config.get(key):  # Keras 2 wrote no backward layer, unless it had been given one.
                config[key] = _deserialize_layer(config[key])
        return cls(**config)

    def _build_recurrence(self, input_size: int) -> None:
        build_wrapped_layer(self.forward_layer, input_size)
        build_wrapped_layer(self.backward_layer, input_size)

    def _make_recurrence(self) -> Recurrence:
        return _BidirectionalRecurrence(self)

    def _check_output_widths(self) -> None:
        forward = get_recurrence(self.forward_layer).output_widths
        backward = get_recurrence(self.backward_layer).output_widths
        needs_equal_widths = self.merge_mode not in ("concat", None)
        if len(forward) != 1 or len(backward) != 1 or (needs_equal_widths and forward != backward):
            raise ValueError(
                "Expected one output from each direction, of equal widths unless they are "
                f"concatenated. Received widths {[forward, backward]} with "
                f"merge_mode={self.merge_mode!r}."
            )


class _BidirectionalRecurrence(Recurrence):
    """Runs the backward layer on reversed sequences, and reverses its outputs again."""

    def __init__(self, layer: Bidirectional) -> None:
        self.forward = get_recurrence(layer.forward_layer)
        self.backward = get_recurrence(layer.backward_layer)
        self.merge = _MERGE_FUNCTIONS[layer.merge_mode]
        self.state_sizes = join_state_sizes({"forward": self.forward, "backward": self.backward})
        widths = self.forward.output_widths + self.backward.output_widths
        if layer.merge_mode == "concat":
            self.output_widths = [sum(widths)]
        elif layer.merge_mode is None:
            self.output_widths = widths
        else:
            self.output_widths = widths[:1]

    def unroll(
        self, x: tf.Tensor, state: State, context: Context, return_sequences: bool
    ) -> UnrollResult:
        num_forward = len(self.forward.state_sizes)
        context = replace(context, parallel_loops=2 * context.parallel_loops)
        reversed_context = replace(context, mask=masks.reverse(context.mask))
        forward = self.forward.unroll(x, state[:num_forward], context, return_sequences)
        backward = self.backward.unroll(
            masks.reverse(x), state[num_forward:], reversed_context, return_sequences
        )
        # A backward layer that the user gave may have a dtype of its own.
        backward = map_tensors(lambda y: tf.cast(y, forward.last.dtype), backward)
        outputs = None
        if return_sequences:
            outputs = self.merge(forward.outputs, masks.reverse(backward.outputs))
        last = self.merge(forward.last, backward.last)
        return UnrollResult(outputs, last, forward.state + backward.state)

    def get_children(self, input_size: int) -> list[tuple[Recurrence, int]]:
        return [(self.forward, input_size), (self.backward, input_size)]


def _deserialize_layer(serialized: Config) -> Recurrent:
    """Deserialize a wrapped layer, with this library's class in the place of a stock one.

    Within a wrapper Keras takes a stock layer for its own, whatever `custom_objects` says.
    """
    if not serialized.get("registered_name") and serialized["class_name"] in _CLASSES_BY_STOCK_NAME:
        return _CLASSES_BY_STOCK_NAME[serialized["class_name"]].from_config(serialized["config"])
    return keras.layers.deserialize(serialized)


def _clone_for_direction(layer: Recurrent, direction: str, policy: keras.DTypePolicy) -> Recurrent:
    name = f"{direction}_{layer.name.removeprefix('forward_')}"
    if policy.name == layer.dtype_policy.name:
        return _compat.clone_layer(layer, name=name)
    return _compat.clone_layer_with_dtype(layer, policy.name, name=name)
