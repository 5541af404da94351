"""The rules for calls that cut a sequence into frames, or lay frames end to end again."""

from math import gcd, prod

import keras
import tensorflow as tf

from keras_rnnbook._types import Shape
from keras_rnnbook.graph.calls import Call
from keras_rnnbook.graph.rules.base import StreamRule
from keras_rnnbook.graph.rules.windows import WindowRule
from keras_rnnbook.graph.timing import Count


class ReshapeRule(WindowRule):
    """Streams a reshape that keeps the batch axis, and so lays the same values out in new steps.

    A window is the fewest input steps that make whole output steps. The rule reshapes by itself,
    because the layer may take only the length that the graph declares.
    """

    calls_layer = False

    def __init__(self, call: Call) -> None:
        input_size = prod(call.inputs[0].shape[2:])
        output_size = prod(call.outputs[0].shape[2:])
        common = gcd(input_size, output_size)
        span = output_size // common
        super().__init__(call, span, stride=span, outputs_per_window=input_size // common)
        if span == 1:
            # Any zeros that the stream has left out stay left out.
            self.history = 0
            self.start = call.timing.start * self.outputs_per_window

    def takes_length(self, steps: Count) -> Count | bool:
        return self.span == 1 or steps % self.span == 0

    def _apply(self, x: tf.Tensor) -> tf.Tensor:
        batch_size, length, *_ = keras.ops.shape(x)
        (output,) = self.call.outputs
        steps = length // self.span * self.outputs_per_window
        return tf.reshape(tf.cast(x, output.dtype), [batch_size, steps, *output.shape[2:]])


class ExtractSequencesRule(WindowRule):
    """Streams `keras.ops.extract_sequences` on a waveform, `(batch, time)`."""

    def __init__(self, call: Call) -> None:
        super().__init__(call, call.operation.sequence_length, call.operation.sequence_stride)


def reshape_rule(call: Call) -> StreamRule | None:
    """Return the rule for a reshape whose output has a time axis, and steps of a fixed size."""
    input_shape = call.inputs[0].shape
    output_shape = call.outputs[0].shape
    if len(output_shape) < 2 or None in input_shape[2:] + output_shape[2:]:
        return None
    if not (
        isinstance(call.operation, keras.Layer) or _keeps_batch_axis(input_shape, output_shape)
    ):
        return None
    if input_shape[1] == 1 and output_shape[1] != 1 and len(output_shape) == 2:
        return None  # It makes a vector of the only step.
    return ReshapeRule(call)


def extract_sequences_rule(call: Call) -> StreamRule:
    """Return the rule for `keras.ops.extract_sequences`, which cuts the last axis into frames."""
    return ExtractSequencesRule(call) if len(call.inputs[0].shape) == 2 else StreamRule(call)


def _keeps_batch_axis(before: Shape, after: Shape) -> bool:
    """Return whether a reshape of all axes leaves each batch element its own values."""
    if before[0] is not None:
        return before[0] == after[0]
    return None not in before[1:] + after[1:] and prod(before[1:]) == prod(after[1:])
