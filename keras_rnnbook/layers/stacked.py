"""The wrapper that runs several recurrent layers, one upon another."""

from collections.abc import Sequence
from typing import Any, Self

import keras
import tensorflow as tf

from keras_rnnbook import _checks
from keras_rnnbook._types import Config, State
from keras_rnnbook.engines import Context, UnrollResult
from keras_rnnbook.layers.recurrence import Recurrence
from keras_rnnbook.layers.recurrent import Recurrent, get_recurrence
from keras_rnnbook.layers.wrapping import (
    build_wrapped_layer,
    check_wrappable,
    join_state_sizes,
    with_defaults_of,
)
from keras_rnnbook.ops import NoiseSource, apply_dropout, dropout_source, partition


@keras.saving.register_keras_serializable("keras_rnnbook.layers")
class Stacked(Recurrent):
    """Several recurrent layers as one: `(batch, time, features) -> (batch, units)`.

    Each layer reads the outputs of the one before it, at the same time step. The state lists the
    state tensors of every layer, first layer first. It is called as `rb.layers.RNN` is.

    Args:
        layers: Recurrent layers of any kinds. The inner ones need no `return_sequences`.
        dropout: The fraction of values dropped between layers in training, with a new dropout
            mask at every time step.
        residual: Whether to add each layer's input to its output, from the second layer on.
        seed: The seed of the dropout.
        **kwargs: The flags of `rb.layers.RNN`. `return_sequences`, `return_state`, `stateful` and
            `zero_output_for_mask` default to the last layer's.

    Raises:
        ValueError: If a layer is not from `rb.layers`, has an activity regularizer, or does not
            give one sequence forward in time; if only some layers are stateful; or if `residual`
            is set and their widths differ.

    Examples:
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
        _check_stackable(layers, residual)
        super().__init__(**with_defaults_of(layers[-1], kwargs))
        self.layers = list(layers)
        self.dropout = _checks.rate("dropout", dropout)
        self.residual = residual
        self.seed = seed
        self.seed_generator = keras.random.SeedGenerator(seed) if dropout else None

    def get_config(self) -> Config:
        return super().get_config() | {
            "dropout": self.dropout,
            "residual": self.residual,
            "seed": self.seed,
            "layers": [keras.layers.serialize(layer) for layer in self.layers],
        }

    @classmethod
    def from_config(cls, config: Config) -> Self:
        config = dict(config)
        config["layers"] = [keras.layers.deserialize(layer) for layer in config["layers"]]
        return cls(**config)

    def _build_recurrence(self, input_size: int) -> None:
        children = self._make_recurrence().get_children(input_size)
        for layer, (_, layer_input_size) in zip(self.layers, children, strict=True):
            build_wrapped_layer(layer, layer_input_size)

    def _make_recurrence(self) -> Recurrence:
        return _StackedRecurrence(self)


class _StackedRecurrence(Recurrence):
    """Runs each layer over all time steps, and hands its outputs to the next."""

    def __init__(self, stack: Stacked) -> None:
        self.children = [get_recurrence(layer) for layer in stack.layers]
        self.residual = stack.residual
        self.state_sizes = join_state_sizes({str(i): r for i, r in enumerate(self.children)})
        widths = [child.output_widths[0] for child in self.children]
        self.hidden_widths = widths[:-1]
        self.output_widths = widths[-1:]
        # Entry `i` acts on the outputs of layer `i`. Without dropout, all of them are None.
        self.dropout_sources = [
            dropout_source(stack, i, stack.dropout, width, per_step=True)
            for i, width in enumerate(self.hidden_widths)
        ]

    def unroll(
        self, x: tf.Tensor, state: State, context: Context, return_sequences: bool
    ) -> UnrollResult:
        child_states = partition(state, [len(child.state_sizes) for child in self.children])
        last = None
        final_state = []
        for i, (child, child_state) in enumerate(zip(self.children, child_states, strict=True)):
            needs_sequences = return_sequences or i < len(self.children) - 1
            child_input = x
            if i > 0:
                child_input = apply_dropout(x, self.dropout_sources[i - 1], context.noise_samples)
            result = child.unroll(child_input, child_state, context, needs_sequences)
            if self.residual and i > 0:
                last = last + result.last
                x = x + result.outputs if needs_sequences else result.outputs
            else:
                last = result.last
                x = result.outputs
            final_state += result.state
        return UnrollResult(x, last, final_state)

    def get_children(self, input_size: int) -> list[tuple[Recurrence, int]]:
        return list(zip(self.children, [input_size, *self.hidden_widths], strict=True))

    def get_noise_sources(self, input_size: int) -> list[NoiseSource]:
        sources = super().get_noise_sources(input_size)
        sources += [source for source in self.dropout_sources if source is not None]
        return list(dict.fromkeys(sources))  # One layer may stand in the stack twice.


def _check_stackable(layers: Sequence[Recurrent], residual: bool) -> None:
    if not isinstance(layers, Sequence) or not layers:
        raise ValueError(f"Expected a list of recurrent layers. Received: layers={layers!r}")
    for layer in layers:
        check_wrappable(layer, "Stacked")
        if layer.go_backwards or len(get_recurrence(layer).output_widths) != 1:
            raise ValueError(
                "Expected each stacked layer to give one sequence, forward in time. Received "
                f"{_checks.describe(layer)} with `go_backwards=True` or `merge_mode=None`."
            )
    stateful = [layer.stateful for layer in layers]
    if len(set(stateful)) > 1:
        raise ValueError(
            "Expected all the stacked layers to be stateful, or none. Received: "
            f"stateful={stateful}"
        )
    widths = [get_recurrence(layer).output_widths[0] for layer in layers]
    if residual and len(set(widths)) > 1:
        raise ValueError(f"Expected equal widths with `residual=True`. Received: {widths}")
