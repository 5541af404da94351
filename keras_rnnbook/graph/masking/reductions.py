"""Rules for calls along a whole axis. A masked step holds the value that changes no result."""

from collections.abc import Hashable

import keras
import tensorflow as tf

from keras_rnnbook._compat import map_prediction, replace_mask
from keras_rnnbook._types import Tensors
from keras_rnnbook.graph.calls import Call, Signal
from keras_rnnbook.graph.masking.base import (
    KEPT,
    MaskRule,
    Training,
    without_masks,
    zero_masked_steps,
)
from keras_rnnbook.graph.masking.windows import lowest
from keras_rnnbook.graph.operations import axes_of
from keras_rnnbook.ops import accumulation_dtype, masks

_NEUTRAL = {
    "Any Cumsum Mean Sum": lambda dtype: tf.zeros((), dtype),
    "All Cumprod Prod": lambda dtype: tf.ones((), dtype),
    "Amax LogSoftmax Logsumexp Max Softmax": lowest,
    "Amin Min": lambda dtype: tf.constant(dtype.max, dtype),
}
NEUTRAL = {kind: value for kinds, value in _NEUTRAL.items() for kind in kinds.split()}
_KEEP_THE_SHAPE = ("Cumprod", "Cumsum", "LogSoftmax", "Softmax")


class NeutralFillRule(MaskRule):
    """Where all that it would read is masked, it gives zero."""

    def __init__(self, call: Call, kind: str, axes: list[int]) -> None:
        super().__init__(call)
        self.kind, self.axes = kind, axes
        self.per_step = not {0, 1} & set(axes)

    def steps(self, output: Signal) -> Hashable:
        return KEPT if self.per_step or self.kind in _KEEP_THE_SHAPE else None

    def masked(self, xs: Tensors, training: Training) -> Tensors:
        mask: tf.Tensor = self.mask(xs)
        x, *others = without_masks(xs)
        across = [axis for axis in self.axes if axis < mask.shape.rank]
        if not across:
            return [replace_mask(self.run([x, *others], training)[0], mask)]
        x = tf.cast(x, self.call.outputs[0].dtype) if x.dtype.is_floating and others == [] else x
        x = masks.select(mask, x, NEUTRAL[self.kind](x.dtype))
        unmasked = {"mask": None} if "mask" in self.call.kwargs else {}
        (y,) = self.run([x, *others], training, **unmasked)
        if self.kind in _KEEP_THE_SHAPE:
            return [replace_mask(zero_masked_steps(y, mask), mask)]
        keeps_axes = y.shape.rank == x.shape.rank
        valid = tf.cast(
            masks.expand_to_rank(mask, x.shape.rank), accumulation_dtype(_floating(y.dtype))
        )
        share = tf.reduce_mean(valid, self.axes, keepdims=keeps_axes)
        if self.kind == "Mean":
            y = tf.cast(tf.math.divide_no_nan(tf.cast(y, share.dtype), share), y.dtype)
        else:
            y = map_prediction(lambda y: masks.select(share > 0, y), y)
        return [replace_mask(y, masks.to_step_mask(mask) if self.per_step else None)]


def reduction(call: Call) -> MaskRule | None:
    """`keras.ops.mean` and its kin, and the `Softmax` layer."""
    operation, kind = call.operation, type(call.operation).__name__
    if kind in _KEEP_THE_SHAPE and operation.axis is None:
        return None
    if len(call.inputs) > 1 and call.inputs[1].shape != call.inputs[0].shape[:2]:
        return None  # a mask of something else than steps
    return NeutralFillRule(call, kind, axes_of(call))


def global_pooling(call: Call) -> MaskRule:
    kind = "Max" if "Max" in type(call.operation).__name__ else "Mean"
    return NeutralFillRule(call, kind, list(range(1, len(call.inputs[0].shape) - 1)))


def activation(call: Call) -> MaskRule | None:
    """Where the last axis is time, a softmax weighs the steps."""
    if call.operation.activation is keras.activations.softmax:
        return NeutralFillRule(call, "Softmax", [len(call.inputs[0].shape) - 1])
    return None


def _floating(dtype: tf.DType) -> tf.DType:
    return dtype if dtype.is_floating else tf.float32
