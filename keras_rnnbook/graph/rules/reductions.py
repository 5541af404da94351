"""Rules for the calls that sum up a sequence: its mean, sum, maximum, minimum or last step."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Mask, Shape, State
from keras_rnnbook.engines import Context
from keras_rnnbook.graph.calls import Call, Signal
from keras_rnnbook.graph.operations import axes_of, time_key
from keras_rnnbook.graph.rules.base import StreamRule, flat_steps
from keras_rnnbook.layers.masking import accumulate_totals, mean_from_totals
from keras_rnnbook.layers.streamable import StreamResult
from keras_rnnbook.ops import accumulation_dtype, masks


class ReductionRule(StreamRule):
    """Keeps each feature's summary so far, and makes the call on that as a sequence of one step.

    So the call itself sees to its other axes, to `keepdims` and to its dtype.
    """

    def __init__(self, call: Call, kind: str) -> None:
        super().__init__(call)
        self.inputs, self.kind = call.inputs[:1], kind
        self.float64_state = kind in ("mean", "sum")  # float32 counts to 2^24 only

    def keeps_time(self, output: Signal) -> bool:
        return False

    def stream_state(self, input_shape: Shape, /, **options: object) -> Mapping[str, int]:
        if self.float64_state:
            return {"sum": self.step_size(), "count": 1}
        return {self.kind: self.step_size()} | ({} if self.kind == "last" else {"started": 1})

    def stream_call(
        self, xs: Any, state: State, context: Context, /, **options: Any
    ) -> StreamResult:
        (x,), mask = xs, context.mask
        if isinstance(self.operation, keras.layers.GlobalAveragePooling1D):
            own = options.get("mask")
            mask = masks.intersect(
                mask, _compat.get_mask(x) if own is None else tf.cast(own, tf.bool)
            )
        steps = tf.cast(flat_steps(x), accumulation_dtype(self.call.outputs[0].dtype))
        if self.float64_state:
            state = accumulate_totals(steps, state, mask)
            value = mean_from_totals(*state) if self.kind == "mean" else state[0]
        else:
            state = self._pick(steps, state, mask)
            value = state[0]
        floating = x.dtype.is_floating and tf.as_dtype(self.call.outputs[0].dtype).is_floating
        value = tf.cast(value, self.call.outputs[0].dtype if floating else x.dtype)
        return self.replay(tf.reshape(value, [tf.shape(x)[0], 1, *x.shape[2:]])), state

    def _pick(self, x: tf.Tensor, state: State, mask: Mask) -> State:
        if self.kind == "last":
            if mask is None:
                return [x[:, -1]]
            return [masks.output_after(x, state[0], masks.end_positions(mask)[:, None])[:, 0]]
        most, started = self.kind == "max", state[1] > 0
        worst = tf.constant(x.dtype.min if most else x.dtype.max, x.dtype)
        rivals = [tf.where(started, state[0], worst)[:, None], masks.select(mask, x, worst)]
        best = (tf.reduce_max if most else tf.reduce_min)(tf.concat(rivals, 1), axis=1)
        started |= masks.lengths(masks.materialize(mask, x))[:, None] > 0
        return [masks.select(started, best), tf.cast(started, x.dtype)]


def global_pooling(call: Call) -> StreamRule:
    return ReductionRule(call, "max" if "Max" in type(call.operation).__name__ else "mean")


def reduction(call: Call) -> StreamRule | None:
    """`keras.ops.mean` and its kin, over time but not over rows."""
    operation, axes = call.operation, axes_of(call)
    kind = type(operation).__name__.lower().removeprefix("a")
    return ReductionRule(call, kind) if 1 in axes and 0 not in axes else None


def last_step(call: Call) -> StreamRule | None:
    """`x[:, -1]` or `x[:, -1:]`."""
    key = time_key(call)
    return ReductionRule(call, "last") if key in (-1, slice(-1, None)) else None
