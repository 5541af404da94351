"""The rules for calls that read a window of time steps: convolutions, pooling, slices, padding."""

from collections.abc import Mapping
from copy import copy
from math import prod
from typing import Any, Self

import keras
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Shape, State
from keras_rnnbook.engines import Context
from keras_rnnbook.graph.calls import Call
from keras_rnnbook.graph.operations import cropped_steps, padded_steps, time_key
from keras_rnnbook.graph.rules.base import StreamRule, flatten_features
from keras_rnnbook.graph.timing import Timing, window_of
from keras_rnnbook.layers.streamable import NotCausalError, StreamResult
from keras_rnnbook.ops import DelayLine, masks


class WindowRule(StreamRule):
    """Makes the call on the chunk, preceded by the earlier steps that its first window needs.

    Those steps wait in a delay line, whose initial zeros also serve as any padding on the left.
    Like the layers themselves, the rule takes no notice of a Keras mask on its input.

    Args:
        call: A call on one sequence.
        span: The number of input steps from the first to the last that one output reads.
        stride: The number of input steps from one output to the next.
        padding: The number of steps of zeros that the layer itself puts before a sequence.
    """

    zeros_warm_up = True

    def __init__(self, call: Call, span: int, stride: int = 1, padding: int = 0) -> None:
        super().__init__(call)
        self.inputs = call.inputs[:1]
        self.span = span
        self.stride = stride
        self.padding = padding
        self.input_timing = call.timing

    def stream_state(self, input_shape: Shape, /, **options: object) -> Mapping[str, int]:
        return {"inputs": self._delay_line.size} if self._history > 0 else {}

    def stream_call(
        self, xs: Any, state: State, context: Context, /, **options: Any
    ) -> StreamResult:
        (x,) = xs
        mask = context.mask
        batch_size, length, *features = keras.ops.shape(x)
        # This many steps hold exactly one window for each stride of the chunk.
        covered = length - self.stride + self.span
        if not state:
            first = -self._history
            return self._apply(x[:, first : first + covered]), state

        steps = tf.cast(flatten_features(x), state[0].dtype)
        if mask is not None:
            steps = masks.pack(steps, mask)
        with_history = self._delay_line.prepend_history(state[0], steps)
        windows = tf.cast(with_history[:, :covered], x.dtype)
        y = self._apply(tf.reshape(windows, [batch_size, covered, *features]))
        if mask is None:
            newest_first = masks.reverse(with_history[:, length:])
            return y, [tf.reshape(newest_first, [batch_size, self._delay_line.size])]
        y = self._unpack_outputs(y, mask)
        return y, [self._delay_line.state_after(with_history, masks.lengths(mask))]

    def timing(self) -> Timing:
        if self._lag < 0:
            raise NotCausalError(
                f"{self.call} spans {self.span} steps, so it has outputs that come of the padding "
                f"alone. Pad with at most {self.span - 1 - self.padding}."
            )
        return self.input_timing.windowed(self._lag, self.stride)

    def as_first_call(self) -> tuple[Self, Timing]:
        rule = copy(self)
        rule.input_timing = Timing()
        vars(rule).pop("state_sizes", None)  # The cached sizes depend on the timing.
        return rule, rule.timing()

    def _apply(self, x: tf.Tensor) -> tf.Tensor:
        """Make the call without its own padding, which the delay line has supplied."""
        unpadded = _compat.rebound_view(self.operation, padding="valid") if self.padding else None
        y = self.call_on(x, unpadded)
        # A dilated convolution loses the static shape.
        y.set_shape([None, None, *self.call.outputs[0].shape[2:]])
        return y

    def _unpack_outputs(self, y: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
        """Move the outputs of packed steps to where their windows end. Masked ones repeat."""
        flat = flatten_features(y)
        valid_window_ends = mask[:, self._first_window_end :: self.stride]
        outputs_so_far = masks.cumulative_lengths(valid_window_ends)
        unpacked = masks.output_after(flat, tf.zeros_like(flat[:, 0]), outputs_so_far)
        return tf.reshape(unpacked, keras.ops.shape(y))

    @property
    def _lag(self) -> int:
        """The step of a whole input sequence at which the first window ends."""
        return self.span - 1 - self.padding - self.input_timing.padding

    @property
    def _first_window_end(self) -> int:
        """The step of each chunk at which its first window ends."""
        return (self.input_timing.warm_up + self._lag) % self.stride

    @property
    def _history(self) -> int:
        """How many steps before a chunk its first window starts. Negative if it starts within."""
        return self.span - 1 - self._first_window_end

    @property
    def _delay_line(self) -> DelayLine:
        """A delay line that holds the history. Its single tap only sets its depth."""
        return DelayLine(((self._history, 0),), self.step_size())


class ReshapeRule(WindowRule):
    """Streams a reshape that lays out each step's features anew, or stacks `span` steps as one.

    It reshapes by itself, because the layer may take only the length that the graph declares.
    """

    calls_layer = False

    def stream_call(
        self, xs: Any, state: State, context: Context, /, **options: Any
    ) -> StreamResult:
        if self.span == 1:
            return self._apply(xs[0]), state
        return super().stream_call(xs, state, context)

    def timing(self) -> Timing:
        return self.input_timing if self.span == 1 else super().timing()

    def _apply(self, x: tf.Tensor) -> tf.Tensor:
        batch_size, length, *_ = keras.ops.shape(x)
        (output,) = self.call.outputs
        x = tf.cast(x, output.dtype)
        return tf.reshape(x, [batch_size, length // self.span, *output.shape[2:]])


class ZeroPaddingRule(StreamRule):
    """Streams zeros before a sequence's first step.

    The rule adds no steps. It notes them in the timing, and they stand as the initial zeros in the
    delay line of the window that reads them.
    """

    def __init__(self, call: Call, steps: int) -> None:
        super().__init__(call)
        self.inputs = call.inputs[:1]
        self.steps = steps

    def stream_call(
        self, xs: Any, state: State, context: Context, /, **options: Any
    ) -> StreamResult:
        # The call is still made, as it may pad other axes too.
        return self.call_on(xs[0])[:, self.steps :], state

    def timing(self) -> Timing:
        return self.call.timing._replace(padding=self.call.timing.padding + self.steps)

    def as_first_call(self) -> tuple[Self, Timing]:
        return self, Timing(padding=self.steps)


def sliding_window_rule(call: Call) -> StreamRule | None:
    """Return the rule for a convolution, a pooling layer or a spectrogram."""
    layer = call.operation
    window = window_of(layer)
    if window is None:
        return None
    span, stride = window
    rule = WindowRule(call, span, stride, padding=span - 1 if layer.padding == "causal" else 0)
    if layer.padding == "same" and span > 1:
        # Windows that do not overlap get no padding, as long as they start on a whole stride.
        starts_on_a_stride = (call.timing.warm_up - call.timing.padding) % stride == 0
        if span > stride or not starts_on_a_stride:
            or_causal = '"causal", or ' if isinstance(layer, keras.layers.Conv1D) else ""
            raise NotCausalError(
                f'{call} reads the future, by `padding="same"`. Use {or_causal}"valid" after a '
                f"`ZeroPadding` of ({span - 1}, 0) steps, and train again."
            )
        rule.needs_whole_hops = True
    return rule


def cropping_rule(call: Call) -> StreamRule:
    """Return the rule for a cropping, which is a window that keeps one of its steps."""
    return WindowRule(call, span=cropped_steps(call) + 1)


def slice_rule(call: Call) -> StreamRule | None:
    """Return the rule for `x[:, start:-cut:stride]`, and None for any other index."""
    key = time_key(call)
    if not isinstance(key, slice) or key.stop == 0:
        return None
    start = key.start or 0
    cut = -(key.stop or 0)
    stride = key.step or 1
    if start < 0 or cut < 0 or stride < 1:
        return None
    return WindowRule(call, span=start + cut + 1, stride=stride)


def zero_padding_rule(call: Call) -> StreamRule | None:
    """Return the rule for a call that puts zeros before a sequence."""
    margins = padded_steps(call)
    if margins is None:
        return None
    before, after = margins
    if after:
        raise NotCausalError(
            f"{call} pads a sequence's end, which a stream does not have. Pad its start only."
        )
    return ZeroPaddingRule(call, int(before))


def reshape_rule(call: Call) -> StreamRule | None:
    """Return the rule for a reshape whose output steps each hold whole input steps."""
    input_step = call.inputs[0].shape[2:]
    output_step = call.outputs[0].shape[2:]
    if None in input_step + output_step or len(call.outputs[0].shape) < 2:
        return None
    stacked_steps, remainder = divmod(prod(output_step), prod(input_step))
    if remainder:
        return None
    return ReshapeRule(call, span=stacked_steps, stride=stacked_steps)
