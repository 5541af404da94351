"""The rule for a call whose outputs each read a window of time steps, as a convolution's do."""

from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import Any, Self

import keras
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Mask, Shape, State
from keras_rnnbook.engines import Context
from keras_rnnbook.graph.calls import Call, Signal, substitute
from keras_rnnbook.graph.masking.windows import lowest_value
from keras_rnnbook.graph.operations import family_of
from keras_rnnbook.graph.rules.base import StreamRule, flatten_features
from keras_rnnbook.graph.timing import Count, LengthMap, SlidingWindow, Timing, window_of
from keras_rnnbook.layers.streamable import StreamResult
from keras_rnnbook.ops import DelayLine, masks


class WindowRule(StreamRule):
    """Makes the call on the chunk, preceded by the earlier steps that its first window needs.

    Those steps wait in a delay line, whose initial zeros serve as any padding on the left. The
    zeros that the rule reads past the end of a sequence serve as any padding on the right. Like
    the layers themselves, the rule takes no notice of a Keras mask on its input.

    A subclass takes just the call as its argument, and works out the others from that.

    Args:
        call: A call on one sequence.
        span: The number of input steps from the first to the last of a window.
        stride: The number of input steps from one window to the next.
        padding: The number of steps of zeros before a sequence at which the first window starts.
        outputs_per_window: The number of output steps that each window gives.

    Attributes:
        history: How many steps before a chunk its first window starts. Negative if that is within.
        start: The `Timing.start` of the output.
        length_maps: They give the output's length from the input's. The default is right if only
            complete windows count.
    """

    reads_zeros = True

    def __init__(
        self, call: Call, span: int, stride: int = 1, padding: int = 0, outputs_per_window: int = 1
    ) -> None:
        super().__init__(call)
        self.inputs = call.inputs[:1]
        self.span = span
        self.stride = stride
        self.outputs_per_window = outputs_per_window
        first_window_start = call.timing.start - padding
        # A window that is complete before the stream starts comes out with the stream's first step.
        windows_of_warm_up = max(first_window_start + span - 1, 0) // stride
        self.history = windows_of_warm_up * stride - first_window_start
        self.start = windows_of_warm_up * outputs_per_window
        self.length_maps = [
            LengthMap.of_window(span - padding, stride),
            LengthMap(up=outputs_per_window),
        ]

    def stream_state(self, input_shape: Shape, /, **options: object) -> Mapping[str, int]:
        return {"inputs": self._delay_line.size} if self.history > 0 else {}

    def stream_call(
        self, xs: Any, state: State, context: Context, /, **options: Any
    ) -> StreamResult:
        (x,) = xs
        mask = context.mask
        batch_size, length, *features = keras.ops.shape(x)
        # This many steps hold exactly one window for each stride of the chunk.
        covered = length - self.stride + self.span
        if not state:
            first = -self.history
            return self._apply(x[:, first : first + covered]), state

        steps = tf.cast(flatten_features(x), state[0].dtype)
        # A single step needs no packing, whose gradient is slow to trace and to compile.
        needs_packing = mask is not None and x.shape[1] != 1
        if needs_packing:
            steps = masks.pack(steps, mask)
        with_history = self._delay_line.prepend_history(state[0], steps)
        windows = tf.cast(with_history[:, :covered], x.dtype)
        y = self._apply(tf.reshape(windows, [batch_size, covered, *features]))
        if needs_packing:
            y = self._unpack_outputs(y, mask)
            return y, [self._delay_line.state_after(with_history, masks.lengths(mask))]
        newest_first = masks.reverse(with_history[:, length:])
        next_state = tf.reshape(newest_first, [batch_size, self._delay_line.size])
        return masks.select(mask, y), [masks.select(mask, next_state, state[0])]

    def timing(self) -> Timing:
        return self.call.timing.mapped(self.start, *self.length_maps)

    def input_start(self, earliest: int) -> int:
        return earliest

    def as_first_call(self) -> tuple[Self, Timing]:
        def as_input(x: Signal) -> Signal:
            return replace(x, shape=(x.shape[0], None, *x.shape[2:]), timing=Timing())

        args, kwargs = substitute((self.call.args, self.call.kwargs), as_input)
        first_call = replace(self.call, args=args, kwargs=kwargs, expected_remainder=0)
        rule = type(self)(first_call)  # type: ignore[call-arg]
        rule.inputs = self.inputs
        rule.options = self.options
        return rule, rule.timing()

    def _apply(self, x: tf.Tensor) -> tf.Tensor:
        """Return the outputs of all complete windows over some steps."""
        return self._with_step_shape(self.call_on(x))

    def _with_step_shape(self, y: tf.Tensor) -> tf.Tensor:
        """Give an output its static shape, which a dilated convolution loses."""
        y.set_shape([None, None, *self.call.outputs[0].shape[2:]])
        return y

    def _unpack_outputs(self, y: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
        """Move the outputs of packed steps to where their windows end. Masked ones repeat."""
        flat = flatten_features(y)
        valid_outputs = masks.repeat_steps(mask[:, :: self.stride], self.outputs_per_window)
        outputs_so_far = masks.cumulative_lengths(valid_outputs)
        unpacked = masks.output_after(flat, tf.zeros_like(flat[:, 0]), outputs_so_far)
        return tf.reshape(unpacked, keras.ops.shape(y))

    @property
    def _delay_line(self) -> DelayLine:
        """A delay line that holds the history. Its single tap only sets its depth."""
        return DelayLine(((self.history, 0),), self.step_size())


class SlidingWindowRule(WindowRule):
    """Streams a convolution, a pooling layer or a spectrogram.

    With `padding="same"` and a stride, the padding at a sequence's start depends on its length.
    A stream cannot know that, so it pads as for the declared length, or else as the call expects.
    """

    def __init__(self, call: Call) -> None:
        layer = call.operation
        self.window: SlidingWindow = window_of(layer)  # type: ignore[assignment]
        span, stride = self.window
        self._pads_both_ends = layer.padding == "same" and span > 1
        self._padding = span - 1 if layer.padding == "causal" else 0
        if self._pads_both_ends:
            length = call.inputs[0].shape[1] or call.timing.steps(call.expected_remainder)
            self._padding, _ = self.window.same_padding(length)
        super().__init__(call, span, stride, self._padding)
        if self._pads_both_ends:
            self.length_maps = [LengthMap.of_window(1, stride)]
            self.guesses_length = call.inputs[0].shape[1] is None

    def takes_length(self, steps: Count) -> Count | bool:
        if not self._pads_both_ends or self.stride == 1:
            return True
        return self.window.same_padding(steps)[0] == self._padding

    def _apply(self, x: tf.Tensor) -> tf.Tensor:
        """Make the call without its own padding in time, which is among the steps already."""
        if not _compat.inside_xla():
            return self._apply_unpadded(x)
        # Keras puts a grouped convolution into a function, whose gradient hides its dilation.
        with _compat.inline_functions():
            return self._apply_unpadded(x)

    def _apply_unpadded(self, x: tf.Tensor) -> tf.Tensor:
        changes: dict[str, object] = {}
        if self._padding or self._pads_both_ends:
            changes["padding"] = "valid"
        if self._pads_both_ends:
            x = self._pad_other_axes(x)
        dilation, *other_dilations = getattr(self.operation, "dilation_rate", [1])
        if dilation > 1 and x.shape[1] == self.span:
            # A single window needs only the steps that it reads, and then no dilation.
            x = x[:, ::dilation]
            changes["dilation_rate"] = (1, *other_dilations)
        layer = _compat.rebound_view(self.operation, **changes) if changes else None
        return self._with_step_shape(self.call_on(x, layer))

    def _pad_other_axes(self, x: tf.Tensor) -> tf.Tensor:
        """Add the zeros that "same" puts on the axes between time and the channels."""
        margins = [(0, 0)] * x.shape.rank
        for axis in range(2, x.shape.rank - 1):
            window: SlidingWindow = window_of(self.operation, axis)  # type: ignore[assignment]
            margins[axis] = window.same_padding(x.shape[axis])
        return tf.pad(x, margins) if any(map(any, margins)) else x


class SamePoolingRule(SlidingWindowRule):
    """Streams pooling with `padding="same"`, which leaves its padding out of each window.

    Each step gets a further channel, which is one where it is not padding, and is pooled too.
    """

    def stream_call(
        self, xs: Any, state: State, context: Context, /, valid: Mask = None, **options: Any
    ) -> StreamResult:
        x = tf.cast(xs[0], self.operation.compute_dtype)
        flags = masks.select(valid, tf.ones_like(x[..., :1]))
        return super().stream_call([tf.concat([x, flags], axis=-1)], state, context)

    def input_start(self, earliest: int) -> int:
        return max(earliest, 0)  # Zeros from a padding layer count, so they need their flags too.

    def step_size(self) -> int:
        return super().step_size() + prod(self.call.inputs[0].shape[2:-1])

    def _apply(self, x: tf.Tensor) -> tf.Tensor:
        x = self._pad_other_axes(x)
        is_maximum = family_of(self.operation) == "MaxPooling"
        if is_maximum:
            flags = x[..., -1:]
            x = tf.concat([tf.where(flags > 0, x[..., :-1], lowest_value(x.dtype)), flags], -1)
        pooled = self.call_on(x, _compat.rebound_view(self.operation, padding="valid"))
        values, valid_share = pooled[..., :-1], pooled[..., -1:]
        has_values = valid_share > 0
        if is_maximum:
            y = tf.where(has_values, values, tf.zeros((), values.dtype))
        else:
            y = values / tf.where(has_values, valid_share, tf.ones((), values.dtype))
        return self._with_step_shape(y)


def sliding_window_rule(call: Call) -> StreamRule | None:
    """Return the rule for a convolution, a pooling layer or a spectrogram."""
    layer = call.operation
    window = window_of(layer)
    if window is None:
        return None
    if layer.padding == "same" and window.span > 1 and "Pooling" in family_of(layer):
        return SamePoolingRule(call)
    return SlidingWindowRule(call)
