"""One layer that reads forward, and one that reads backward."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Config, Nested, State
from keras_rnnbook.engines import Context, UnrollResult
from keras_rnnbook.layers.named import GRU, LSTM, SRN
from keras_rnnbook.layers.recurrence import Recurrence
from keras_rnnbook.layers.recurrent import Recurrent, get_recurrence
from keras_rnnbook.layers.rnn import RNN
from keras_rnnbook.layers.wrapping import build_inner, check_wrappable, inherited, state_sizes
from keras_rnnbook.ops import map_tensors, masks

_MERGES: dict[str | None, Callable[[tf.Tensor, tf.Tensor], Nested[tf.Tensor]]] = {
    "concat": lambda a, b: tf.concat([a, b], axis=-1),
    "sum": lambda a, b: a + b,
    "mul": lambda a, b: a * b,
    "ave": lambda a, b: (a + b) / 2,
    None: lambda a, b: (a, b),
}


@keras.saving.register_keras_serializable("keras_rnnbook.layers")
class Bidirectional(Recurrent):
    """Runs a layer in both directions and merges the outputs, as Keras's wrapper does.

    The state lists the forward layer's pieces, then the backward layer's. In a returned sequence
    masked steps are zero.

    Args:
        layer: A recurrent layer. It is copied, with fresh weights, for each direction.
        merge_mode: "concat", "sum", "mul", "ave", or None for two outputs.
        backward_layer: Another layer for the backward direction. It may set `go_backwards`.
        **kwargs: `return_sequences`, `return_state`, `stateful` and `dtype`, which default to
            `layer`'s.

    >>> rb.layers.Bidirectional(rb.layers.GRU(4))(np.ones((2, 5, 3))).shape
    TensorShape([2, 8])
    """

    def __init__(
        self,
        layer: Recurrent,
        merge_mode: str | None = "concat",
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
        forward = _copy(layer, "forward", policy)
        super().__init__(**inherited(forward, kwargs) | {"zero_output_for_mask": True})
        self.merge_mode = _checks.choice("merge_mode", merge_mode, _MERGES)
        self.forward_layer = forward
        self.backward_layer = backward_layer or _copy(layer, "backward", policy)
        check_wrappable(self.backward_layer, "Bidirectional")
        widths = [
            get_recurrence(way).output_widths for way in (self.forward_layer, self.backward_layer)
        ]
        unequal = merge_mode not in ("concat", None) and widths[0] != widths[1]
        if unequal or any(len(w) != 1 for w in widths):
            raise ValueError(
                "Expected one output from each direction, of equal widths unless they are "
                f"concatenated. Received widths {widths} with merge_mode={merge_mode!r}."
            )

    def get_config(self) -> Config:
        ways = {"layer": self.forward_layer, "backward_layer": self.backward_layer}
        ways = {key: keras.layers.serialize(way) for key, way in ways.items()}
        return super().get_config() | ways | {"merge_mode": self.merge_mode}

    @classmethod
    def from_config(cls, config: Config) -> "Bidirectional":
        # Keras 2 wrote no backward layer, unless it had been given one.
        stored = [key for key in ("layer", "backward_layer") if config.get(key)]
        ways = {key: _deserialized(config[key]) for key in stored}
        return cls(**config | ways)

    def _build(self, width: int) -> None:
        build_inner(self.forward_layer, width)
        build_inner(self.backward_layer, width)

    def _core(self) -> Recurrence:
        return _BidirectionalCore(self)


class _BidirectionalCore(Recurrence):
    def __init__(self, layer: Bidirectional) -> None:
        self.forward, self.backward = (
            get_recurrence(layer.forward_layer),
            get_recurrence(layer.backward_layer),
        )
        self.state_sizes = state_sizes({"forward": self.forward, "backward": self.backward})
        widths, mode = self.forward.output_widths + self.backward.output_widths, layer.merge_mode
        self.output_widths = {"concat": [sum(widths)], None: widths}.get(mode, widths[:1])
        self.merge = _MERGES[mode]

    def unroll(
        self, x: tf.Tensor, state: State, context: Context, return_sequences: bool
    ) -> UnrollResult:
        split = len(self.forward.state_sizes)
        context = replace(context, parallel_loops=2 * context.parallel_loops)
        flipped = replace(context, mask=masks.reverse(context.mask))
        ahead = self.forward.unroll(x, state[:split], context, return_sequences)
        back = self.backward.unroll(masks.reverse(x), state[split:], flipped, return_sequences)
        back = map_tensors(
            lambda y: tf.cast(y, ahead.last.dtype), back
        )  # It may have its own dtype.
        outputs = (
            self.merge(ahead.outputs, masks.reverse(back.outputs)) if return_sequences else None
        )
        return UnrollResult(outputs, self.merge(ahead.last, back.last), ahead.state + back.state)

    def parts(self, width: int) -> list[tuple[Recurrence, int]]:
        return [(self.forward, width), (self.backward, width)]


def _deserialized(stored: Config) -> Recurrent:
    """Within a wrapper Keras takes a stock layer for its own, whatever `custom_objects` says."""
    kinds: dict[str, type[RNN]] = {"SimpleRNN": SRN, "LSTM": LSTM, "GRU": GRU, "RNN": RNN}
    if not stored.get("registered_name") and (kind := kinds.get(stored["class_name"])):
        return kind.from_config(stored["config"])
    return keras.layers.deserialize(stored)


def _copy(layer: Recurrent, direction: str, policy: keras.DTypePolicy) -> Recurrent:
    name = f"{direction}_{layer.name.removeprefix('forward_')}"
    if policy.name == layer.dtype_policy.name:
        return _compat.clone_layer(layer, name=name)
    return _compat.clone_layer_with_dtype(layer, policy.name, name=name)
