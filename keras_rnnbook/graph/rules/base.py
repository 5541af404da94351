"""The interface of a streaming rule, which is also the rule for a call that has no memory."""

from collections.abc import Mapping
from functools import cached_property
from math import prod
from typing import Any, Self

import keras
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Shape, State
from keras_rnnbook.engines import Context
from keras_rnnbook.graph.calls import Call, Signal, substitute
from keras_rnnbook.graph.masking.base import MaskRule
from keras_rnnbook.graph.masking.masked_graph import mask_rule_for_stream
from keras_rnnbook.graph.operations import keeps_zeros
from keras_rnnbook.graph.timing import Count, Timing
from keras_rnnbook.layers import time_distributed
from keras_rnnbook.layers.streamable import NotCausalError, Streamable, StreamResult
from keras_rnnbook.ops import NoiseSource


class StreamRule(Streamable):
    """Streams one call of a graph, by the same protocol as a user's `Streamable` layer.

    This class makes the call as it is, which is right for a call that treats each time step alone.
    The rule for a call with a memory overrides `stream_state` and `stream_call`. It also overrides
    `timing` and `as_first_call` if its outputs have other time steps than its inputs, and
    `keeps_time` if they have no time axis.

    Attributes:
        call: The call that the rule streams.
        operation: The layer or operation that is called.
        inputs: The signals whose tensors `stream_call` gets as its first argument.
        options: The further arguments, which `stream_state` and `stream_call` get by name.
        noises: The noise sources that are sampled in training, before the call is made.
        calls_layer: Whether the rule goes through the layer's `__call__`, so that Keras applies
            the layer's activity regularizer.
        float64_state: Whether the state is held in float64, whatever the layer's dtype.
        reads_zeros: Whether the rule takes the steps before and after its input sequence as zeros,
            and is told which those are by the option `valid`. Otherwise they are masked.
        is_known_early: Whether an output without a time axis is known from some step on, so that
            later steps may read it. Otherwise it sums up the whole sequence.
        needs_declared_length: Whether the rule gives what the call gives only on sequences of the
            length that the graph declares.
        guesses_length: Whether `takes_length` goes by `Call.expected_remainder`.
        reads_only_batch_size: Whether the outputs depend on nothing of the sequences but their
            number, as a learned first state does. Such outputs have no time axis.
    """

    calls_layer = True
    float64_state = False
    reads_zeros = False
    is_known_early = False
    guesses_length = False
    needs_declared_length = False
    reads_only_batch_size = False

    def __init__(self, call: Call) -> None:
        self.call = call
        self.operation = call.operation
        self.inputs: Any = call.args
        self.options = {name: x for name, x in call.kwargs.items() if name != "training"}
        self.noises: list[NoiseSource] = []

    def stream_state(self, input_shape: Shape, /, **options: object) -> Mapping[str, int]:
        """Return the width of each state tensor, by name. All of them start as zeros."""
        return {}

    def stream_call(
        self, xs: Any, state: State, context: Context, /, **options: Any
    ) -> StreamResult:
        """Return the call's outputs on one chunk, and the next state.

        Args:
            xs: The tensors for `inputs`, nested alike. A sequence is `(batch, time, ...)`.
            state: A `(batch, width)` tensor for each entry of `stream_state`.
            context: The mask, the mode and the noise samples. A masked time step must leave the
                state as it was.
            **options: The values of `options`.
        """
        if self.mask_rule:
            declared = keras.tree.flatten((self.inputs, self.options))
            arguments = zip(declared, keras.tree.flatten((xs, options)), strict=True)
            tensors = [value for argument, value in arguments if isinstance(argument, Signal)]
            return self.mask_rule(tensors, context.training), state
        layer = self.operation
        if isinstance(layer, keras.Layer) and "training" in _compat.call_parameters(layer):
            options["training"] = context.training
        if time_distributed.is_time_distributed(layer):
            layer = time_distributed.patched_view(layer)
        return layer(*xs, **options), state

    def timing(self) -> Timing:
        """Return the timing of the call's outputs."""
        return self.call.timing

    def input_start(self, earliest: int) -> int:
        """Return the first `Timing.start`, from `earliest` on, at which the rule takes sequences.

        Zeros that the stream leaves out can pass only through a call that keeps them zeros.
        """
        return earliest if keeps_zeros(self.operation) else max(earliest, 0)

    def takes_length(self, steps: Count) -> Count | bool:
        """Return whether the rule is right for whole input sequences of so many steps."""
        return True

    def as_first_call(self) -> tuple[Self, Timing]:
        """Return the rule and the timing of its outputs, as if it read a model's own inputs.

        Each rule is verified in this form, so that no other layer can hide a fault in it.
        """
        return self, Timing()

    def keeps_time(self, output: Signal) -> bool:
        """Return whether one of the call's outputs has a time axis."""
        return True

    @cached_property
    def state_sizes(self) -> Mapping[str, int]:
        """The result of `stream_state` for the shapes that the graph declares."""
        shapes, options = substitute((self.inputs, self.options), lambda signal: signal.shape)
        return self.stream_state(shapes, **options)

    @cached_property
    def mask_rule(self) -> MaskRule | None:
        """The mask rule that makes the call, if it is a per-step call of an `rb` model."""
        if self._is_per_step() and self.call.skips_padding:
            return mask_rule_for_stream(self.call)
        return None

    def training(self, model_training: bool) -> bool:
        """Return the call's mode: the model's, unless fixed as in `layer(x, training=False)`."""
        fixed = self.call.kwargs.get("training")
        return model_training if fixed is None else bool(fixed)

    def step_size(self) -> int:
        """Return the number of values in one time step of the call's first input."""
        shape = self.call.inputs[0].shape
        if None in shape[2:]:
            raise NotCausalError(f"{self.call} reads steps of no fixed size, in shape {shape}.")
        return prod(shape[2:])

    def call_on(self, x: tf.Tensor, operation: keras.Operation | None = None) -> tf.Tensor:
        """Make a call that reads one sequence on `x` instead, without its mask and mode."""
        args, kwargs = substitute((self.call.args, self.call.kwargs), lambda _: x)
        kwargs = {name: value for name, value in kwargs.items() if name not in ("mask", "training")}
        return (operation or self.operation)(*args, **kwargs)

    def _is_per_step(self) -> bool:
        """Return whether the call treats each time step alone. Most subclasses' calls do not."""
        return type(self) is StreamRule


def flatten_features(x: tf.Tensor) -> tf.Tensor:
    """Reshape `(batch, time, ...)` to `(batch, time, features)`."""
    if x.shape.rank == 3:
        return x
    batch_size, length, *_ = keras.ops.shape(x)
    return tf.reshape(x, [batch_size, length, x.shape[2:].num_elements()])
