"""The rules for calls that treat each step alone, among them those that make masks."""

from collections.abc import Hashable
from functools import cached_property, reduce

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _compat, verification
from keras_rnnbook._compat import get_mask, replace_mask
from keras_rnnbook._types import Mask, Tensors
from keras_rnnbook.graph.calls import AttachMask, Signal, Signals
from keras_rnnbook.graph.ids import embedding_of
from keras_rnnbook.graph.masking.base import (
    KEPT,
    MaskRule,
    Training,
    mask_of,
    without_masks,
    zero_masked_steps,
)
from keras_rnnbook.layers import time_distributed
from keras_rnnbook.layers.masking import MaskNaN
from keras_rnnbook.ops import masks

# At zero these have no finite value, or no finite gradient.
_SINGULAR = """
    Arctan2 Divide Log Log10 Log1p Log2 Mod Norm Normalize Power Reciprocal Rsqrt Sqrt Std
    TrueDivide
"""
_MERGES = ("Add", "Average", "Maximum", "Minimum", "Multiply", "Subtract")


class PerStepRule(MaskRule):
    """Treats each step alone, so its output has the mask of its inputs."""

    per_step = joins = True

    def steps(self, output: Signal) -> Hashable:
        return KEPT

    def masked(self, xs: Tensors, training: Training) -> Tensors:
        # Beside a longer sequence, an axis of one step is only there to broadcast.
        single = self.call.outputs[0].shape[1:2] == (1,)
        shown = [i for i in self.data if single or self.call.inputs[i].shape[1:2] != (1,)]
        carried = [mask_of(xs[i]) for i in shown]
        if (mask := reduce(masks.union, carried, None)) is None:
            return self.run(without_masks(xs), training)
        if self._is_singular:
            xs = with_stand_ins(xs, self.data, mask, training)
        ys = self._outputs(xs, carried, training)
        fitting = [fitted(mask, xs[self.data[0]], y) for y in ys]
        if self._is_singular:
            ys = list(map(zero_masked_steps, ys, fitting))
        if self._makes_masks:
            fitting = list(map(masks.intersect, fitting, map(get_mask, ys)))
        return list(map(replace_mask, ys, fitting))

    def _outputs(self, xs: Tensors, carried: list[Mask], training: Training) -> Tensors:
        layer = self.operation
        if type(layer) is keras.layers.BatchNormalization and layer.trainable:
            if self.mode(training):
                return [normalized(self.layer, xs[self.data[0]], self.mask(xs))]
        elif type(layer).__name__ in _MERGES and isinstance(layer, keras.Layer):
            # Where just one of two masked sequences has a step, Keras gives that step.
            if len(set(map(id, carried))) > 1 and not any(x is None for x in carried):
                return self.run(xs, training)
        elif self._reads_masks or len(self.data) < len(xs):
            return self.run(xs, training)
        return self.run(without_masks(xs), training)

    @cached_property
    def _reads_masks(self) -> bool:
        own = isinstance(self.layer, keras.Layer) and self.layer.supports_masking
        wraps = time_distributed.is_time_distributed(self.operation)
        return own and (wraps or _checks.is_user_defined(type(self.operation)))

    @cached_property
    def _makes_masks(self) -> bool:
        return self._reads_masks or isinstance(self.operation, AttachMask | keras.layers.Embedding)

    @cached_property
    def _is_singular(self) -> bool:
        if not isinstance(self.operation, keras.Layer):
            return type(self.operation).__name__ in _SINGULAR.split()
        activations = [
            getattr(x, "activation", None) for x in verification.layers_of(self.operation)
        ]
        modules = [str(getattr(x, "__module__", "")) for x in filter(None, activations)]
        return verification.contains_user_code(self.operation) or not all(
            "activation" in x for x in modules
        )


class MaskingLayerRule(PerStepRule):
    """`MaskNaN`, `Masking` or an embedding with `mask_zero`: it finds padding by its value."""

    @property
    def searched(self) -> list[int]:
        return self.data[:1]

    def sources(self, output: Signal) -> Signals:
        return [self.call.inputs[self.data[0]]]

    def find(self, xs: Tensors, place: int) -> tf.Tensor:
        return unpadded(embedding_of(self.operation) or self.operation, xs[place])

    def masked(self, xs: Tensors, training: Training) -> Tensors:
        mask = masks.intersect(self.mask(xs), self.find(xs, self.data[0]))
        if embedding_of(self.operation):
            ids = masks.select(get_mask(xs[self.data[0]]), xs[self.data[0]])
            return [replace_mask(self.run([ids, *xs[1:]], training)[0], mask)]
        self.operation.compute_output_shape(xs[self.data[0]].shape)
        y = tf.cast(xs[self.data[0]], self.call.outputs[0].dtype)
        return [_compat.set_mask(masks.select(mask, y), mask)]

    unmasked = masked


def is_masking_layer(operation: object) -> bool:
    embedding = embedding_of(operation)
    return type(operation) in (MaskNaN, keras.layers.Masking) or bool(
        embedding and embedding.mask_zero
    )


def unpadded(masker: keras.Layer, x: tf.Tensor) -> tf.Tensor:
    """Compares in the dtype of `x`. In the layer's own, the padding value may be rounded away."""
    if isinstance(masker, keras.layers.Embedding):
        return tf.not_equal(x, tf.zeros((), x.dtype))
    if not isinstance(masker, MaskNaN) and not np.isnan(masker.mask_value):
        x = x if x.dtype.is_floating else tf.cast(x, tf.float32)
        return tf.reduce_any(tf.not_equal(x, tf.constant(masker.mask_value, x.dtype)), axis=-1)
    gaps = keras.ops.isnan(x)
    return ~(tf.reduce_any if isinstance(masker, MaskNaN) else tf.reduce_all)(gaps, axis=-1)


def fitted(mask: tf.Tensor, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """The mask of `x` for the output `y`, which may have lost the axes within a step."""
    rank = mask.shape.rank
    kept = y.shape.rank >= max(rank, x.shape.rank) and y.shape[:rank].is_compatible_with(mask.shape)
    return mask if kept else masks.to_step_mask(mask)


def with_stand_ins(xs: Tensors, places: list[int], mask: tf.Tensor, training: Training) -> Tensors:
    """With a valid step in the place of each masked one. From log(0) a gradient would be NaN."""
    if not (training or _compat.tape_is_recording()):
        return xs
    xs = list(xs)
    for i in places:
        x = xs[i]
        own: tf.Tensor = mask if mask_of(x) is None else mask_of(x)
        rank = own.shape.rank
        if x.dtype.is_floating and x.shape[:rank].is_compatible_with(own.shape) and x.shape[1] != 1:
            steps = tf.reshape(x, tf.concat([[tf.size(own)], tf.shape(x)[rank:]], 0))
            donor = tf.gather(steps, tf.argmax(tf.cast(tf.reshape(own, [-1]), tf.int32)))
            donor = tf.where(tf.reduce_any(own), donor, tf.constant(0.5, x.dtype))
            filled = tf.ensure_shape(masks.select(own, x, tf.stop_gradient(donor)), x.shape)
            xs[i] = _compat.set_mask(filled, get_mask(x))
    return xs


def normalized(layer: keras.Layer, x: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Batch normalization by the valid steps. If there are none, its statistics stay."""
    valid = masks.select(mask, tf.ones(tf.shape(x)[:-1], tf.bool))
    before = [tf.convert_to_tensor(v.value) for v in layer.non_trainable_weights]
    y = layer(replace_mask(x, None), training=True, mask=valid)
    for variable, value in zip(layer.non_trainable_weights, before, strict=True):
        variable.assign(tf.where(tf.reduce_any(valid), variable.value, value))
    return y
