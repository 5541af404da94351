"""The rules for calls that only move steps along time: delays, cropping and padding."""

from typing import Any, Self

import keras
import tensorflow as tf

from keras_rnnbook._types import State
from keras_rnnbook.engines import Context
from keras_rnnbook.graph.calls import Call
from keras_rnnbook.graph.operations import cropped_margins, padded_steps, time_key
from keras_rnnbook.graph.rules.base import StreamRule
from keras_rnnbook.graph.rules.windows import WindowRule
from keras_rnnbook.graph.timing import LengthMap, Timing
from keras_rnnbook.layers.streamable import StreamResult


class Delay:
    """The operation that makes a sequence start later in a stream. It changes no whole sequence.

    Attributes:
        name: That of the call which reads the delayed sequence.
        steps: By how many steps the sequence is delayed.
    """

    def __init__(self, name: str, steps: int) -> None:
        self.name = name
        self.steps = steps

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        return tf.identity(x)


class DelayRule(WindowRule):
    """Streams a `Delay`. Zeros that the stream has left out come from its delay line."""

    def __init__(self, call: Call) -> None:
        super().__init__(call, span=1)
        self.history = call.operation.steps
        self.start = call.timing.start + self.history


class CroppingRule(WindowRule):
    """Streams a cropping or a slice, as a window that keeps one of its steps.

    A stream must hold back the steps that may yet be cut off its end. It need not wait for those
    that are in the tail, as they come after the end. So a layer that overshoots and is then cropped
    adds no latency.
    """

    def __init__(self, call: Call) -> None:
        first, cut, stride = _cropping_of(call)
        self._cut_from_tail = min(cut, call.timing.tail)
        super().__init__(call, first + cut - self._cut_from_tail + 1, stride)
        self.length_maps = [LengthMap.of_window(first + cut + 1, stride)]

    def _apply(self, x: tf.Tensor) -> tf.Tensor:
        if self._cut_from_tail:
            x = tf.pad(x, [(0, 0), (0, self._cut_from_tail)] + [(0, 0)] * (x.shape.rank - 2))
        return super()._apply(x)


class ZeroPaddingRule(StreamRule):
    """Streams zeros before and after a sequence.

    The rule adds no steps, and only changes the timing. The zeros are those of the warm-up and of
    the tail. Any that would come before the stream starts stand as the initial zeros in the delay
    line of the window that reads them.
    """

    reads_zeros = True

    def __init__(self, call: Call, before: int, after: int) -> None:
        super().__init__(call)
        self.inputs = call.inputs[:1]
        self.before = before
        self.after = after

    def stream_call(
        self, xs: Any, state: State, context: Context, /, **options: Any
    ) -> StreamResult:
        (x,) = xs
        # The call is still made, as it may pad other axes too.
        return self.call_on(x)[:, self.before : self.before + keras.ops.shape(x)[1]], state

    def timing(self) -> Timing:
        return self._output_timing(self.call.timing)

    def input_start(self, earliest: int) -> int:
        # `ops.pad` may put other values on another axis, which the zeros left out would lack.
        pads_zeros = self.before or self.after or isinstance(self.operation, keras.Layer)
        return earliest if pads_zeros else max(earliest, 0)

    def as_first_call(self) -> tuple[Self, Timing]:
        return self, self._output_timing(Timing())

    def _output_timing(self, timing: Timing) -> Timing:
        return timing.mapped(timing.start - self.before, LengthMap(shift=self.before + self.after))


def cropping_rule(call: Call) -> StreamRule:
    """Return the rule for a cropping layer."""
    return CroppingRule(call)


def slice_rule(call: Call) -> StreamRule | None:
    """Return the rule for `x[:, start:-cut:stride]`, and None for any other index."""
    key = time_key(call)
    if not isinstance(key, slice) or key.stop == 0:
        return None
    first, cut, stride = _cropping_of(call)
    return CroppingRule(call) if first >= 0 and cut >= 0 and stride >= 1 else None


def zero_padding_rule(call: Call) -> StreamRule | None:
    """Return the rule for a call that puts zeros around a sequence."""
    margins = padded_steps(call)
    return None if margins is None else ZeroPaddingRule(call, *map(int, margins))


def _cropping_of(call: Call) -> tuple[int, int, int]:
    """Return the steps that a call cuts off the start and off the end, and its stride."""
    key = time_key(call)
    if isinstance(key, slice):
        return key.start or 0, -(key.stop or 0), key.step or 1
    first, cut = map(int, cropped_margins(call))
    return first, cut, 1
