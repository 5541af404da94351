"""The mask rules for calls that treat each time step alone, among them those that make masks."""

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
    SAME_STEPS,
    MaskRule,
    Training,
    mask_of,
    without_masks,
    zero_masked_steps,
)
from keras_rnnbook.layers.masking import MaskNaN
from keras_rnnbook.layers.time_distributed import is_time_distributed
from keras_rnnbook.ops import masks

# At zero these operations have no finite value, or no finite gradient.
_SINGULAR_OPERATIONS = """
    Arctan2 Divide Log Log10 Log1p Log2 Mod Norm Normalize Power Reciprocal Rsqrt Sqrt Std
    TrueDivide
"""
_MERGE_LAYERS = ("Add", "Average", "Maximum", "Minimum", "Multiply", "Subtract")
# Fills a batch that has no valid step. Logarithms, roots and quotients are all finite there.
_SAFE_VALUE = 0.5


class PerStepRule(MaskRule):
    """The rule for a call that treats each time step alone. Its outputs get the inputs' mask."""

    per_step = True
    pairs_steps = True

    def call_masked(self, xs: Tensors, training: Training) -> Tensors:
        input_masks = [mask_of(xs[i]) for i in self._full_length_indices]
        mask = reduce(masks.union, input_masks, None)
        if mask is None:
            return self.run(without_masks(xs), training)
        if self._may_be_singular:
            xs = fill_masked_steps(xs, self.data_indices, mask, training)

        ys = self._compute(xs, input_masks, training)
        output_masks = [mask_for_output(mask, xs[self.data_indices[0]], y) for y in ys]
        if self._may_be_singular:
            ys = list(map(zero_masked_steps, ys, output_masks))
        if self._makes_masks:
            output_masks = list(map(masks.intersect, output_masks, map(get_mask, ys)))
        return list(map(replace_mask, ys, output_masks))

    def step_change(self, output: Signal) -> Hashable:
        return SAME_STEPS

    def _compute(self, xs: Tensors, input_masks: list[Mask], training: Training) -> Tensors:
        """Make the call. It sees the masks only if they change its values at valid steps."""
        layer = self.operation
        if type(layer) is keras.layers.BatchNormalization and layer.trainable:
            if self.training_mode(training):
                x = xs[self.data_indices[0]]
                return [batch_normalize_valid_steps(self.layer, x, self.input_mask(xs))]
            needs_masks = False
        elif isinstance(layer, keras.Layer) and type(layer).__name__ in _MERGE_LAYERS:
            # Where only one of two masked sequences has a valid step, Keras gives that step.
            all_masked = all(mask is not None for mask in input_masks)
            needs_masks = all_masked and any(mask is not input_masks[0] for mask in input_masks)
        else:
            is_passed_a_mask = len(self.data_indices) < len(xs)
            needs_masks = self._reads_masks or is_passed_a_mask
        return self.run(xs if needs_masks else without_masks(xs), training)

    @property
    def _full_length_indices(self) -> list[int]:
        """The indices of the data inputs, less those whose single step is only broadcast."""
        if self.call.outputs[0].shape[1:2] == (1,):
            return self.data_indices
        inputs = self.call.inputs
        return [i for i in self.data_indices if inputs[i].shape[1:2] != (1,)]

    @cached_property
    def _reads_masks(self) -> bool:
        """Whether the layer takes masks, and runs code that may do something with them."""
        if not (isinstance(self.layer, keras.Layer) and self.layer.supports_masking):
            return False
        return is_time_distributed(self.operation) or _checks.is_user_defined(type(self.operation))

    @cached_property
    def _makes_masks(self) -> bool:
        """Whether the call may attach a narrower mask of its own to its outputs."""
        return self._reads_masks or isinstance(self.operation, AttachMask | keras.layers.Embedding)

    @cached_property
    def _may_be_singular(self) -> bool:
        """Whether the call may have no finite value or gradient at the zeros of a masked step."""
        if not isinstance(self.operation, keras.Layer):
            return type(self.operation).__name__ in _SINGULAR_OPERATIONS.split()
        if verification.contains_user_code(self.operation):
            return True
        # Keras's activations are safe, but a function such as `keras.ops.log` may be one too.
        for layer in verification.layers_of(self.operation):
            activation = getattr(layer, "activation", None)
            if activation and "activation" not in str(getattr(activation, "__module__", "")):
                return True
        return False


class MaskingLayerRule(PerStepRule):
    """The rule for `MaskNaN`, `Masking` and `Embedding(mask_zero=True)`."""

    def call_masked(self, xs: Tensors, training: Training) -> Tensors:
        index = self.data_indices[0]
        x = xs[index]
        mask = masks.intersect(self.input_mask(xs), self.find_mask(xs, index))
        if embedding_of(self.operation):
            ids = masks.select(get_mask(x), x)
            y = self.run([ids, *xs[1:]], training)[0]
            return [replace_mask(y, mask)]
        # The layer is not called, so it has to be asked to check the shape.
        self.operation.compute_output_shape(x.shape)
        y = tf.cast(x, self.call.outputs[0].dtype)
        return [_compat.set_mask(masks.select(mask, y), mask)]

    def call_unmasked(self, xs: Tensors, training: Training) -> Tensors:
        return self.call_masked(xs, training)

    def step_sources(self, output: Signal) -> Signals:
        return [self.call.inputs[self.data_indices[0]]]

    @property
    def searched_indices(self) -> list[int]:
        return self.data_indices[:1]

    def find_mask(self, xs: Tensors, index: int) -> tf.Tensor:
        return mask_from_values(embedding_of(self.operation) or self.operation, xs[index])


def is_masking_layer(operation: object) -> bool:
    """Return whether an operation is one of the stock layers that know padding by its value."""
    if type(operation) in (MaskNaN, keras.layers.Masking):
        return True
    embedding = embedding_of(operation)
    return bool(embedding and embedding.mask_zero)


def mask_from_values(masking_layer: keras.Layer, x: tf.Tensor) -> tf.Tensor:
    """Return the mask that a masking layer makes of `x`.

    The comparison is in the dtype of `x`. In the layer's own, the padding value may be rounded.
    """
    if isinstance(masking_layer, keras.layers.Embedding):
        return tf.not_equal(x, tf.zeros((), x.dtype))
    if isinstance(masking_layer, MaskNaN):
        return ~tf.reduce_any(keras.ops.isnan(x), axis=-1)
    if np.isnan(masking_layer.mask_value):
        return ~tf.reduce_all(keras.ops.isnan(x), axis=-1)
    if not x.dtype.is_floating:
        x = tf.cast(x, tf.float32)
    return tf.reduce_any(tf.not_equal(x, tf.constant(masking_layer.mask_value, x.dtype)), axis=-1)


def mask_for_output(mask: tf.Tensor, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """Return the mask of `x` for the output `y`, which may have lost the axes within a step."""
    rank = mask.shape.rank
    keeps_rank = y.shape.rank >= max(rank, x.shape.rank)
    if keeps_rank and y.shape[:rank].is_compatible_with(mask.shape):
        return mask
    return masks.to_step_mask(mask)


def fill_masked_steps(
    xs: Tensors, indices: list[int], mask: tf.Tensor, training: Training
) -> Tensors:
    """Put a valid step's values at the masked steps of some inputs, if a gradient may be taken.

    The gradient through `log(0)` is NaN even where it is masked. An input that has a mask of its
    own goes by that, and any other by `mask`.
    """
    if not (training or _compat.tape_is_recording()):
        return xs
    xs = list(xs)
    for i in indices:
        x = xs[i]
        valid: tf.Tensor = mask if mask_of(x) is None else mask_of(x)
        mask_fits = x.shape[: valid.shape.rank].is_compatible_with(valid.shape)
        if x.dtype.is_floating and mask_fits and x.shape[1] != 1:
            filled = masks.select(valid, x, tf.stop_gradient(_first_valid_step(x, valid)))
            xs[i] = _compat.set_mask(tf.ensure_shape(filled, x.shape), get_mask(x))
    return xs


def batch_normalize_valid_steps(layer: keras.Layer, x: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Normalize by the statistics of the valid steps. If there are none, the running ones stay."""
    valid = masks.select(mask, tf.ones(tf.shape(x)[:-1], tf.bool))
    before = [tf.convert_to_tensor(variable.value) for variable in layer.non_trainable_weights]
    y = layer(replace_mask(x, None), training=True, mask=valid)
    for variable, old_value in zip(layer.non_trainable_weights, before, strict=True):
        variable.assign(tf.where(tf.reduce_any(valid), variable.value, old_value))
    return y


def _first_valid_step(x: tf.Tensor, valid: tf.Tensor) -> tf.Tensor:
    """Return the first valid step of the whole batch, or safe values if there is none."""
    step_shape = tf.shape(x)[valid.shape.rank :]
    steps = tf.reshape(x, tf.concat([[tf.size(valid)], step_shape], axis=0))
    first = tf.argmax(tf.cast(tf.reshape(valid, [-1]), tf.int32))
    return tf.where(
        tf.reduce_any(valid), tf.gather(steps, first), tf.constant(_SAFE_VALUE, x.dtype)
    )
