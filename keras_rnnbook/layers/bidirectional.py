"""One layer that reads forward, and one that reads backward."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook import _checks, _keras
from keras_rnnbook._released import register
from keras_rnnbook.layers.recurrent import Advanced, Recurrent, Run
from keras_rnnbook.layers.wrapping import build_inner, check_wrappable, inherited
from keras_rnnbook.ops import masks
from keras_rnnbook.ops.noise import Noise
from keras_rnnbook.ops.tensors import Tensors

_MERGES: dict[str | None, Callable[[tf.Tensor, tf.Tensor], Any]] = {
    "concat": lambda a, b: tf.concat([a, b], axis=-1),
    "sum": lambda a, b: a + b,
    "mul": lambda a, b: a * b,
    "ave": lambda a, b: (a + b) / 2,
    None: lambda a, b: (a, b),
}


@register("keras_rnnbook.layers")
class Bidirectional(Recurrent):
    """Runs a layer in both directions and merges the outputs, as Keras's wrapper does.

    The state lists the forward layer's pieces, then the backward layer's. In a returned sequence
    masked steps are zero.

    Args:
        layer: A recurrent layer. It is copied, with fresh weights, for each direction.
        merge_mode: "concat", "sum", "mul", "ave", or None for two outputs.
        backward_layer: Another layer for the backward direction. It may set `go_backwards`.
        **kwargs: `return_sequences`, `return_state` and `stateful`, which default to `layer`'s.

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
        super().__init__(**inherited(layer, kwargs) | {"zero_output_for_mask": True})
        self.merge_mode = _checks.choice("merge_mode", merge_mode, _MERGES)
        self.forward_layer = _copy(layer, "forward")
        self.backward_layer = check_wrappable(
            backward_layer or _copy(layer, "backward"), "Bidirectional"
        )
        widths = [way._output_widths() for way in self._ways()]
        if any(len(w) != 1 for w in widths) or (
            merge_mode not in ("concat", None) and widths[0] != widths[1]
        ):
            raise ValueError(
                "Expected one output from each direction, of equal widths unless they are "
                f"concatenated. Received widths {widths} with merge_mode={merge_mode!r}."
            )

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "layer": keras.layers.serialize(self.forward_layer),
            "backward_layer": keras.layers.serialize(self.backward_layer),
            "merge_mode": self.merge_mode,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Bidirectional":
        ways = {key: keras.layers.deserialize(config[key]) for key in ("layer", "backward_layer")}
        return cls(**config | ways)

    def _ways(self) -> tuple[Recurrent, Recurrent]:
        return self.forward_layer, self.backward_layer

    def _build(self, width: int) -> None:
        for way in self._ways():
            build_inner(way, width)

    def _state_sizes(self) -> dict[str, int]:
        return {
            f"{prefix}_{name}": size
            for prefix, way in zip(("forward", "backward"), self._ways(), strict=True)
            for name, size in way._state_sizes().items()
        }

    def _output_widths(self) -> list[int]:
        widths = [way._output_widths()[0] for way in self._ways()]
        return {"concat": [sum(widths)], None: widths}.get(self.merge_mode, widths[:1])

    def _noises(self, width: int) -> list[Noise]:
        return [noise for way in self._ways() for noise in way._noises(width)]

    def _advance(self, x: tf.Tensor, state: Tensors, run: Run) -> Advanced:
        split = len(self.forward_layer._state_sizes())
        ahead = self.forward_layer._advance(x, state[:split], run)
        back = self.backward_layer._advance(
            masks.reverse(x), state[split:], replace(run, mask=masks.reverse(run.mask))
        )
        merge = _MERGES[self.merge_mode]
        outputs = merge(ahead.outputs, masks.reverse(back.outputs)) if run.every_step else None
        return Advanced(outputs, merge(ahead.last, back.last), ahead.state + back.state)


def _copy(layer: Recurrent, direction: str) -> Recurrent:
    name = f"{direction}_{layer.name.removeprefix('forward_')}"
    return _keras.fresh_copy(layer, name=name)
