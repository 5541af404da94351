"""The rules for calls that reduce a sequence to its mean, sum, maximum, minimum or one step."""

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

import keras
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Mask, Shape, State
from keras_rnnbook.engines import Context
from keras_rnnbook.graph.calls import Call, Signal
from keras_rnnbook.graph.operations import axes_of, time_key
from keras_rnnbook.graph.rules.base import StreamRule, flatten_features
from keras_rnnbook.layers.masking import accumulate_totals, mean_from_totals
from keras_rnnbook.layers.streamable import StreamResult
from keras_rnnbook.ops import accumulation_dtype, masks

# The last four also name a state tensor, so stored streams depend on their spelling.
Statistic: TypeAlias = Literal["mean", "sum", "max", "min", "first", "last"]

_STATISTIC_OF_OPERATION: dict[str, Statistic] = {
    "Amax": "max",
    "Amin": "min",
    "Max": "max",
    "Mean": "mean",
    "Min": "min",
    "Sum": "sum",
}


class ReductionRule(StreamRule):
    """Keeps a running statistic of each feature, and makes the call on that as a single step.

    So the call itself takes care of its other axes, of `keepdims` and of its dtype.
    """

    def __init__(self, call: Call, statistic: Statistic) -> None:
        super().__init__(call)
        self.inputs = call.inputs[:1]
        self.statistic = statistic
        # A count of time steps in float32 would stop growing at 2^24.
        self.float64_state = statistic in ("mean", "sum")

    def stream_state(self, input_shape: Shape, /, **options: object) -> Mapping[str, int]:
        if self.statistic in ("mean", "sum"):
            return {"sum": self.step_size(), "count": 1}
        if self.statistic == "last":
            return {"last": self.step_size()}
        return {self.statistic: self.step_size(), "started": 1}

    def stream_call(
        self, xs: Any, state: State, context: Context, /, **options: Any
    ) -> StreamResult:
        (x,) = xs
        mask = context.mask
        if isinstance(self.operation, keras.layers.GlobalAveragePooling1D):
            # Of Keras's reductions, only this one heeds a Keras mask.
            passed = options.get("mask")
            keras_mask = _compat.get_mask(x) if passed is None else tf.cast(passed, tf.bool)
            mask = masks.intersect(mask, keras_mask)

        output_dtype = tf.as_dtype(self.call.outputs[0].dtype)
        steps = tf.cast(flatten_features(x), accumulation_dtype(output_dtype))
        if self.statistic in ("mean", "sum"):
            state = accumulate_totals(steps, state, mask)
        elif self.statistic == "first":
            state = _update_first_step(steps, state, mask)
        elif self.statistic == "last":
            state = _update_last_step(steps, state, mask)
        else:
            state = _update_extreme(steps, state, mask, largest=self.statistic == "max")

        value = mean_from_totals(*state) if self.statistic == "mean" else state[0]
        is_floating = x.dtype.is_floating and output_dtype.is_floating
        value = tf.cast(value, output_dtype if is_floating else x.dtype)
        single_step = tf.reshape(value, [tf.shape(x)[0], 1, *x.shape[2:]])
        return self.call_on(single_step), state

    def input_start(self, earliest: int) -> int:
        return max(earliest, 0)

    def keeps_time(self, output: Signal) -> bool:
        return False


class FirstStepRule(ReductionRule):
    """Keeps the first step of a sequence, which all the steps from that one on may read."""

    is_known_early = True

    def __init__(self, call: Call) -> None:
        super().__init__(call, "first")


class OnlyStepRule(ReductionRule):
    """Streams a call that drops a time axis which the graph declares to have one step.

    Such a model gives one value for a window of its inputs. A stream gives that of the latest one.
    """

    needs_declared_length = True

    def __init__(self, call: Call) -> None:
        super().__init__(call, "last")


def global_pooling_rule(call: Call) -> StreamRule:
    """Return the rule for global average or maximum pooling."""
    is_maximum = "Max" in type(call.operation).__name__
    return ReductionRule(call, "max" if is_maximum else "mean")


def time_reduction_rule(call: Call) -> StreamRule | None:
    """Return the rule for `keras.ops.mean` and the like, over time but not over the batch."""
    axes = axes_of(call)
    if 1 not in axes or 0 in axes:
        return None
    return ReductionRule(call, _STATISTIC_OF_OPERATION[type(call.operation).__name__])


def one_step_rule(call: Call) -> StreamRule | None:
    """Return the rule for an index that takes the first or the last step, and None for others."""
    key = time_key(call)
    if key in (-1, slice(-1, None)):
        return ReductionRule(call, "last")
    if key in (0, slice(None, 1), slice(0, 1)):
        return only_step_rule(call) or FirstStepRule(call)
    return None


def only_step_rule(call: Call) -> StreamRule | None:
    """Return the rule for a call that drops the time axis, if that is declared to have one step."""
    input_shape = call.inputs[0].shape
    output_shape = call.outputs[0].shape
    keeps_values = None not in output_shape[1:] and output_shape[:1] == input_shape[:1]
    return OnlyStepRule(call) if input_shape[1] == 1 and keeps_values else None


def _update_first_step(x: tf.Tensor, state: State, mask: Mask) -> State:
    """Return the first valid step, and a flag for whether there has been one."""
    first, started = state
    started = started > 0
    has_valid_step = masks.lengths(masks.materialize(mask, x))[:, None] > 0
    if mask is None:
        candidate = x[:, 0]
    else:
        candidate = tf.reduce_sum(masks.select(mask & (masks.cumulative_lengths(mask) == 1), x), 1)
    return [tf.where(started, first, candidate), tf.cast(started | has_valid_step, x.dtype)]


def _update_last_step(x: tf.Tensor, state: State, mask: Mask) -> State:
    """Return the last valid step so far, as a state."""
    if mask is None:
        return [x[:, -1]]
    end = masks.end_positions(mask)[:, None]
    return [masks.output_after(x, state[0], end)[:, 0]]


def _update_extreme(x: tf.Tensor, state: State, mask: Mask, largest: bool) -> State:
    """Return the extreme of the valid steps so far, and a flag for whether there has been one."""
    previous, started = state
    started = started > 0
    neutral = tf.constant(x.dtype.min if largest else x.dtype.max, x.dtype)
    previous = tf.where(started, previous, neutral)
    candidates = tf.concat([previous[:, None], masks.select(mask, x, neutral)], axis=1)
    extreme = tf.reduce_max(candidates, axis=1) if largest else tf.reduce_min(candidates, axis=1)
    started |= masks.lengths(masks.materialize(mask, x))[:, None] > 0
    return [masks.select(started, extreme), tf.cast(started, x.dtype)]
