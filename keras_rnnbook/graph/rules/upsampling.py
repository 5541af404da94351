"""The rules for calls that raise the rate: repeats and transposed convolutions."""

import keras
import tensorflow as tf

from keras_rnnbook.graph.calls import Call
from keras_rnnbook.graph.operations import axes_of, is_channels_last
from keras_rnnbook.graph.rules.base import StreamRule
from keras_rnnbook.graph.rules.windows import WindowRule
from keras_rnnbook.graph.timing import LengthMap, SlidingWindow, window_of


class RepeatRule(WindowRule):
    """Streams a call that repeats each time step."""

    def __init__(self, call: Call) -> None:
        operation = call.operation
        repeats = operation.size if isinstance(operation, keras.Layer) else operation.repeats
        super().__init__(call, span=1, outputs_per_window=keras.tree.flatten(repeats)[0])


class TransposedConvolutionRule(WindowRule):
    """Streams a transposed convolution, in which the outputs of neighbouring steps overlap.

    The call is made on the chunk and on the earlier steps whose outputs reach into it. Of its
    result, the rule keeps the steps to which no later input can add.
    """

    def __init__(self, call: Call) -> None:
        layer = call.operation
        window: SlidingWindow = window_of(layer)  # type: ignore[assignment]
        overlap = window.span - window.stride
        # How many steps the output has besides a stride for each input step. It may be negative.
        shape = (None, window.span, *call.inputs[0].shape[2:])
        surplus = layer.compute_output_shape(shape)[1] - window.span * window.stride
        cut_from_start = max(overlap - surplus, 0) // 2
        self._delay = max(cut_from_start, -surplus)
        reach = max(overlap - cut_from_start, 0) + self._delay
        earlier_steps = -(-reach // window.stride)
        super().__init__(
            call, earlier_steps + 1, padding=earlier_steps, outputs_per_window=window.stride
        )
        self.start += self._delay
        self.length_maps = [LengthMap(up=window.stride, shift=surplus)]

    def _apply(self, x: tf.Tensor) -> tf.Tensor:
        first = (self.span - 1) * self.outputs_per_window - self._delay
        end = keras.ops.shape(x)[1] * self.outputs_per_window - self._delay
        return super()._apply(x)[:, first:end]


def upsampling_rule(call: Call) -> StreamRule | None:
    """Return the rule for an upsampling layer, unless it interpolates."""
    layer = call.operation
    repeats_steps = getattr(layer, "interpolation", "nearest") == "nearest"
    return RepeatRule(call) if repeats_steps and is_channels_last(layer) else None


def repeat_rule(call: Call) -> StreamRule | None:
    """Return the rule for `keras.ops.repeat` along time, by one count for all steps."""
    is_uniform = isinstance(call.operation.repeats, int) and call.operation.repeats > 0
    return RepeatRule(call) if is_uniform and axes_of(call) == [1] else None


def transposed_convolution_rule(call: Call) -> StreamRule:
    """Return the rule for a transposed convolution."""
    return TransposedConvolutionRule(call)
