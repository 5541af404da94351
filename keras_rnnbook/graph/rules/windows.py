"""Rules for the calls that read a window of steps: convolutions, pooling, slices and padding."""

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
from keras_rnnbook.graph.operations import padded_steps, time_key, time_margins
from keras_rnnbook.graph.rules.base import StreamRule, flat_steps
from keras_rnnbook.graph.timing import Timing, window_of
from keras_rnnbook.layers.streamable import NotCausalError, StreamResult
from keras_rnnbook.ops import DelayLine, masks


class WindowRule(StreamRule):
    """Makes the call on the chunk, with the steps before it that its first window needs.

    Those wait in a delay line, whose first zeros are also any padding on the left. Like the layers
    themselves, it takes no notice of a Keras mask.
    """

    zeros_warm_up = True

    def __init__(self, call: Call, span: int, stride: int = 1, padding: int = 0) -> None:
        super().__init__(call)
        self.span, self.stride, self.padding = span, stride, padding
        self.inputs, self._before = call.inputs[:1], call.timing

    def timing(self) -> Timing:
        if self._lag < 0:
            raise NotCausalError(
                f"{self.call} spans {self.span} steps, so it has outputs that come of the padding "
                f"alone. Pad with at most {self.span - 1 - self.padding}."
            )
        return self._before.windowed(self._lag, self.stride)

    def as_first_call(self) -> tuple[Self, Timing]:
        rule = copy(self)
        vars(rule).update(_before=Timing())
        vars(rule).pop("state_sizes", None)
        return rule, rule.timing()

    def stream_state(self, input_shape: Shape, /, **options: object) -> Mapping[str, int]:
        return {"inputs": self._line.size} if self._history > 0 else {}

    def stream_call(
        self, xs: Any, state: State, context: Context, /, **options: Any
    ) -> StreamResult:
        (x,), mask = xs, context.mask
        rows, steps, *features = keras.ops.shape(x)
        length = steps - self.stride + self.span
        if not state:
            return self._apply(x[:, -self._history : length - self._history]), state
        flat = tf.cast(flat_steps(x), state[0].dtype)
        signal = self._line.prepend_history(
            state[0], flat if mask is None else masks.pack(flat, mask)
        )
        y = self._apply(tf.reshape(tf.cast(signal[:, :length], x.dtype), [rows, length, *features]))
        if mask is None:
            return y, [tf.reshape(masks.reverse(signal[:, steps:]), [rows, self._line.size])]
        return self._unpacked(y, mask), [self._line.state_after(signal, masks.lengths(mask))]

    def _apply(self, x: tf.Tensor) -> tf.Tensor:
        unpadded = _compat.rebound_view(self.operation, padding="valid") if self.padding else None
        y = self.replay(x, unpadded)
        y.set_shape([None, None, *self.call.outputs[0].shape[2:]])  # A dilation would lose it.
        return y

    def _unpacked(self, y: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
        flat, ends = flat_steps(y), mask[:, self._phase :: self.stride]
        held = masks.output_after(flat, tf.zeros_like(flat[:, 0]), masks.cumulative_lengths(ends))
        return tf.reshape(held, keras.ops.shape(y))

    @property
    def _lag(self) -> int:
        return self.span - 1 - self.padding - self._before.padding

    @property
    def _phase(self) -> int:
        """The step of a chunk at which its first window ends."""
        return (self._before.warm_up + self._lag) % self.stride

    @property
    def _history(self) -> int:
        return self.span - 1 - self._phase

    @property
    def _line(self) -> DelayLine:
        return DelayLine(((self._history, 0),), self.step_size())


class ReshapeRule(WindowRule):
    """Lays out the features anew, or stacks some steps as one. It takes any length."""

    calls_layer = False

    def timing(self) -> Timing:
        return self._before if self.span == 1 else super().timing()

    def stream_call(
        self, xs: Any, state: State, context: Context, /, **options: Any
    ) -> StreamResult:
        if self.span == 1:
            return self._apply(xs[0]), state
        return super().stream_call(xs, state, context)

    def _apply(self, x: tf.Tensor) -> tf.Tensor:
        (rows, steps, *_), (y,) = keras.ops.shape(x), self.call.outputs
        return tf.reshape(tf.cast(x, y.dtype), [rows, steps // self.span, *y.shape[2:]])


class PaddingRule(StreamRule):
    """Zeros before the first step. They stand in the delay line of the window that reads them."""

    def __init__(self, call: Call, steps: int) -> None:
        super().__init__(call)
        self.inputs, self.steps = call.inputs[:1], steps

    def timing(self) -> Timing:
        return self.call.timing._replace(padding=self.call.timing.padding + self.steps)

    def as_first_call(self) -> tuple[Self, Timing]:
        return self, Timing(padding=self.steps)

    def stream_call(
        self, xs: Any, state: State, context: Context, /, **options: Any
    ) -> StreamResult:
        return self.replay(xs[0])[:, self.steps :], state


def sliding(call: Call) -> StreamRule | None:
    """A convolution, a pooling layer or a spectrogram, whose first axis is time."""
    layer, before = call.operation, call.timing
    if not (window := window_of(layer)):
        return None
    span, stride = window
    rule = WindowRule(call, span, stride, padding=(span - 1) * (layer.padding == "causal"))
    if layer.padding == "same" and span > 1:
        # On whole strides, windows that do not overlap get no padding.
        if span > stride or (before.warm_up - before.padding) % stride:
            causal = '"causal", or ' * isinstance(layer, keras.layers.Conv1D)
            raise NotCausalError(
                f'{call} reads the future, by `padding="same"`. Use {causal}"valid" after a '
                f"`ZeroPadding` of ({span - 1}, 0) steps, and train again."
            )
        rule.needs_whole_hops = True
    return rule


def cropping(call: Call) -> StreamRule:
    return WindowRule(call, int(time_margins(call.operation.cropping).sum()) + 1)


def slicing(call: Call) -> StreamRule | None:
    """`x[:, start:-cut:stride]`."""
    if not isinstance(key := time_key(call), slice):
        return None
    start, cut, stride = key.start or 0, -(key.stop or 0), key.step or 1
    if min(start, cut, stride - 1) < 0 or key.stop == 0:
        return None
    return WindowRule(call, start + cut + 1, stride)


def zero_padding(call: Call) -> StreamRule | None:
    if (steps := padded_steps(call)) is None:
        return None
    before, after = steps
    if after:
        raise NotCausalError(
            f"{call} pads a sequence's end, which a stream does not have. Pad its start only."
        )
    return PaddingRule(call, int(before))


def reshaping(call: Call) -> StreamRule | None:
    before, after = call.inputs[0].shape[2:], call.outputs[0].shape[2:]
    if None in before + after or len(call.outputs[0].shape) < 2 or prod(after) % prod(before):
        return None
    return ReshapeRule(call, prod(after) // prod(before), prod(after) // prod(before))
