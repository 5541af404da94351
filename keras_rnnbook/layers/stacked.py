"""Recurrent layers, one upon another."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook import _checks
from keras_rnnbook._released import register
from keras_rnnbook.layers.recurrent import Advanced, Recurrent, Run
from keras_rnnbook.layers.wrapping import build_inner, check_wrappable, inherited
from keras_rnnbook.ops import noise
from keras_rnnbook.ops.noise import Noise
from keras_rnnbook.ops.tensors import Tensors, partition


@register("keras_rnnbook.layers")
class Stacked(Recurrent):
    """Each layer reads the outputs of the one before it, at the same step.

    The state lists every layer's pieces, first layer first.

    Args:
        layers: Recurrent layers of any kinds. The inner ones need no `return_sequences`.
        dropout: The share dropped between layers in training, afresh at every step.
        residual: Add each layer's input to its output, from the second layer on.
        seed: Seeds the dropout.
        **kwargs: The flags of `rb.layers.RNN`. `return_sequences`, `return_state` and
            `stateful` default to the last layer's.

    >>> stack = rb.layers.Stacked([rb.layers.TDNN(8, 2), rb.layers.LSTM(4)], return_state=True)
    >>> [tuple(x.shape) for x in stack(np.ones((2, 5, 3)))]
    [(2, 4), (2, 8), (2, 6), (2, 4), (2, 4)]
    """

    def __init__(
        self,
        layers: Sequence[Recurrent],
        dropout: float = 0.0,
        residual: bool = False,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(layers, Sequence) or not layers:
            raise ValueError(f"Expected a list of recurrent layers. Received: layers={layers!r}")
        for layer in layers:
            check_wrappable(layer, "Stacked")
        for layer in layers:
            if layer.go_backwards or len(layer._output_widths()) != 1:
                raise ValueError(
                    "Expected each stacked layer to give one sequence, forward in time. Received "
                    f"{_checks.describe(layer)} with `go_backwards=True` or `merge_mode=None`."
                )
            if layer.stateful != layers[-1].stateful:
                raise ValueError(
                    "Expected all the stacked layers to be stateful, or none. Received: "
                    f"stateful={[layer.stateful for layer in layers]}"
                )
        widths = [layer._output_widths()[0] for layer in layers]
        if residual and len(set(widths)) > 1:
            raise ValueError(f"Expected equal widths with `residual=True`. Received: {widths}")
        super().__init__(**inherited(layers[-1], kwargs))
        self.layers = list(layers)
        self.dropout = _checks.rate("dropout", dropout)
        self.residual = residual
        self.seed = seed
        self.seed_generator = keras.random.SeedGenerator(seed) if dropout else None
        self._between = [
            noise.dropout(dropout, width, self.compute_dtype, self.seed_generator, per_step=True)
            for width in widths[:-1]
        ]

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "layers": [keras.layers.serialize(layer) for layer in self.layers],
            "dropout": self.dropout,
            "residual": self.residual,
            "seed": self.seed,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Stacked":
        config = config | {"layers": [keras.layers.deserialize(c) for c in config["layers"]]}
        return cls(**config)

    def _with_widths(self, first: int) -> list[tuple[Recurrent, int]]:
        widths = [first, *(layer._output_widths()[0] for layer in self.layers)]
        return list(zip(self.layers, widths, strict=False))

    def _build(self, width: int) -> None:
        for layer, n in self._with_widths(width):
            build_inner(layer, n)

    def _state_sizes(self) -> dict[str, int]:
        return {
            f"{i}_{name}": size
            for i, layer in enumerate(self.layers)
            for name, size in layer._state_sizes().items()
        }

    def _output_widths(self) -> list[int]:
        return self.layers[-1]._output_widths()

    def _noises(self, width: int) -> list[Noise]:
        inner = [noise for layer, n in self._with_widths(width) for noise in layer._noises(n)]
        return list(dict.fromkeys(inner + [noise for noise in self._between if noise]))

    def _advance(self, x: tf.Tensor, state: Tensors, run: Run) -> Advanced:
        states = partition(state, [len(layer._state_sizes()) for layer in self.layers])
        last, after = None, []
        for i, (layer, own) in enumerate(zip(self.layers, states, strict=True)):
            every_step = run.every_step or i < len(self.layers) - 1
            dropped = noise.drop(x, self._between[i - 1], run.draws) if i else x
            result = layer._advance(dropped, own, replace(run, every_step=every_step))
            skip = self.residual and i > 0
            last = last + result.last if skip else result.last
            x = x + result.outputs if skip and every_step else result.outputs
            after += result.state
        return Advanced(x, last, after)
