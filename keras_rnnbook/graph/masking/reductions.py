"""The mask rule for calls along a whole axis. Masked steps get a value that changes no result."""

from collections.abc import Hashable

import keras
import tensorflow as tf

from keras_rnnbook._compat import map_prediction, replace_mask
from keras_rnnbook._types import Tensors
from keras_rnnbook.graph.calls import Call, Signal
from keras_rnnbook.graph.masking.base import (
    SAME_STEPS,
    MaskRule,
    Training,
    without_masks,
    zero_masked_steps,
)
from keras_rnnbook.graph.masking.windows import lowest_value
from keras_rnnbook.graph.operations import axes_of
from keras_rnnbook.ops import accumulation_dtype, masks

# The names of Keras's classes, by the value that changes none of their results.
_IGNORE_ZERO = ("Any", "Cumsum", "Mean", "Sum")
_IGNORE_ONE = ("All", "Cumprod", "Prod")
_IGNORE_LOWEST = ("Amax", "LogSoftmax", "Logsumexp", "Max", "Softmax")
_IGNORE_HIGHEST = ("Amin", "Min")
REDUCTIONS = _IGNORE_ZERO + _IGNORE_ONE + _IGNORE_LOWEST + _IGNORE_HIGHEST
_KEEP_THE_SHAPE = ("Cumprod", "Cumsum", "LogSoftmax", "Softmax")


class NeutralFillRule(MaskRule):
    """Fills masked steps with the call's neutral value. A result of nothing but those is zero.

    Args:
        call: A call along whole axes.
        reduction: What it computes, as one of `REDUCTIONS`.
        axes: The axes along which it works.
    """

    def __init__(self, call: Call, reduction: str, axes: list[int]) -> None:
        super().__init__(call)
        self.reduction = reduction
        self.axes = axes
        self.per_step = 0 not in axes and 1 not in axes

    def call_masked(self, xs: Tensors, training: Training) -> Tensors:
        mask: tf.Tensor = self.input_mask(xs)
        x, *others = without_masks(xs)
        crosses_mask = any(axis < mask.shape.rank for axis in self.axes)
        if not crosses_mask:
            y = self.run([x, *others], training)[0]
            return [replace_mask(y, mask)]

        if x.dtype.is_floating and not others:
            # The neutral value must be that of the dtype in which the call computes.
            x = tf.cast(x, self.call.outputs[0].dtype)
        x = masks.select(mask, x, _neutral_value(self.reduction, x.dtype))
        options = {"mask": None} if "mask" in self.call.kwargs else {}
        (y,) = self.run([x, *others], training, **options)
        if self.reduction in _KEEP_THE_SHAPE:
            return [replace_mask(zero_masked_steps(y, mask), mask)]

        dtype = accumulation_dtype(y.dtype if y.dtype.is_floating else tf.float32)
        valid = tf.cast(masks.expand_to_rank(mask, x.shape.rank), dtype)
        valid_share = tf.reduce_mean(valid, self.axes, keepdims=y.shape.rank == x.shape.rank)
        if self.reduction == "Mean":
            y = tf.cast(tf.math.divide_no_nan(tf.cast(y, dtype), valid_share), y.dtype)
        else:
            y = map_prediction(lambda result: masks.select(valid_share > 0, result), y)
        return [replace_mask(y, masks.to_step_mask(mask) if self.per_step else None)]

    def step_change(self, output: Signal) -> Hashable:
        return SAME_STEPS if self.per_step or self.reduction in _KEEP_THE_SHAPE else None


def reduction_rule(call: Call) -> MaskRule | None:
    """Return the rule for `keras.ops.mean` and the like, or for the `Softmax` layer."""
    reduction = type(call.operation).__name__
    if reduction in _KEEP_THE_SHAPE and call.operation.axis is None:
        return None
    x, *passed_masks = call.inputs
    if passed_masks and passed_masks[0].shape != x.shape[:2]:
        return None  # That is no mask of time steps.
    return NeutralFillRule(call, reduction, axes_of(call))


def global_pooling_rule(call: Call) -> MaskRule:
    """Return the rule for global average or maximum pooling."""
    reduction = "Max" if "Max" in type(call.operation).__name__ else "Mean"
    feature_axis = len(call.inputs[0].shape) - 1
    return NeutralFillRule(call, reduction, list(range(1, feature_axis)))


def activation_rule(call: Call) -> MaskRule | None:
    """Return the rule for a softmax activation, which weighs the steps if its last axis is time."""
    if call.operation.activation is not keras.activations.softmax:
        return None
    return NeutralFillRule(call, "Softmax", [len(call.inputs[0].shape) - 1])


def _neutral_value(reduction: str, dtype: tf.DType) -> tf.Tensor:
    if reduction in _IGNORE_ZERO:
        return tf.zeros((), dtype)
    if reduction in _IGNORE_ONE:
        return tf.ones((), dtype)
    if reduction in _IGNORE_LOWEST:
        return lowest_value(dtype)
    return tf.constant(dtype.max, dtype)
