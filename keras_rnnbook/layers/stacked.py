"""Recurrent layers, one upon another."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook import _checks
from keras_rnnbook._types import Config, State
from keras_rnnbook.engines import Context, UnrollResult
from keras_rnnbook.layers.recurrence import Recurrence
from keras_rnnbook.layers.recurrent import Recurrent, get_recurrence
from keras_rnnbook.layers.wrapping import build_inner, check_wrappable, inherited, state_sizes
from keras_rnnbook.ops import NoiseSource, noise, partition


@keras.saving.register_keras_serializable("keras_rnnbook.layers")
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
            if layer.go_backwards or len(get_recurrence(layer).output_widths) != 1:
                raise ValueError(
                    "Expected each stacked layer to give one sequence, forward in time. Received "
                    f"{_checks.describe(layer)} with `go_backwards=True` or `merge_mode=None`."
                )
            if layer.stateful != getattr(layers[-1], "stateful", layer.stateful):
                raise ValueError(
                    "Expected all the stacked layers to be stateful, or none. Received: "
                    f"stateful={[layer.stateful for layer in layers]}"
                )
        widths = [get_recurrence(layer).output_widths[0] for layer in layers]
        if residual and len(set(widths)) > 1:
            raise ValueError(f"Expected equal widths with `residual=True`. Received: {widths}")
        super().__init__(**inherited(layers[-1], kwargs))
        self.layers = list(layers)
        self.dropout = _checks.rate("dropout", dropout)
        self.residual = residual
        self.seed = seed
        self.seed_generator = keras.random.SeedGenerator(seed) if dropout else None

    def get_config(self) -> Config:
        own: Config = {"dropout": self.dropout, "residual": self.residual, "seed": self.seed}
        own["layers"] = [keras.layers.serialize(layer) for layer in self.layers]
        return super().get_config() | own

    @classmethod
    def from_config(cls, config: Config) -> "Stacked":
        config = config | {"layers": [keras.layers.deserialize(c) for c in config["layers"]]}
        return cls(**config)

    def _build(self, width: int) -> None:
        for layer, (_, n) in zip(self.layers, self._core().parts(width), strict=True):
            build_inner(layer, n)

    def _core(self) -> Recurrence:
        return _StackedCore(self)


class _StackedCore(Recurrence):
    def __init__(self, stack: Stacked) -> None:
        self.cores, self.residual = list(map(get_recurrence, stack.layers)), stack.residual
        self.state_sizes = state_sizes(dict(enumerate(self.cores)))
        *self.widths, last = (core.output_widths[0] for core in self.cores)
        self.output_widths = [last]
        drop = partial(noise.dropout_source, stack, rate=stack.dropout, per_step=True)
        self.between = [drop(i, width=n) for i, n in enumerate(self.widths)]

    def unroll(
        self, x: tf.Tensor, state: State, context: Context, return_sequences: bool
    ) -> UnrollResult:
        states = partition(state, [len(core.state_sizes) for core in self.cores])
        last, after = None, []
        for i, (core, own) in enumerate(zip(self.cores, states, strict=True)):
            sequence = return_sequences or i < len(self.cores) - 1
            dropped = noise.apply_dropout(x, self.between[i - 1], context.noise_samples) if i else x
            result = core.unroll(dropped, own, context, sequence)
            skip = self.residual and i > 0
            last = last + result.last if skip else result.last
            x = x + result.outputs if skip and sequence else result.outputs
            after += result.state
        return UnrollResult(x, last, after)

    def parts(self, width: int) -> list[tuple[Recurrence, int]]:
        return list(zip(self.cores, [width, *self.widths], strict=True))

    def get_noise_sources(self, width: int) -> list[NoiseSource]:
        return list(dict.fromkeys([*super().get_noise_sources(width), *filter(None, self.between)]))
