"""The mask rules for calls that depend on the positions of steps: windows, strides and slices.

Most of them pack each sequence's valid steps to its front, make the call, and mask the result by
the length that the sequence's outputs then have.
"""

from collections.abc import Hashable
from math import gcd, prod

import keras
import tensorflow as tf

from keras_rnnbook._compat import replace_mask, set_mask
from keras_rnnbook._types import Tensors
from keras_rnnbook.graph.calls import Call, Signal, signals
from keras_rnnbook.graph.masking.base import (
    REVERSED_STEPS,
    SAME_STEPS,
    MaskRule,
    Training,
    mask_of,
    step_mask_of,
    without_masks,
)
from keras_rnnbook.graph.operations import axes_of, cropped_steps, padded_steps, time_key
from keras_rnnbook.graph.timing import LengthMap, SlidingWindow, window_of
from keras_rnnbook.ops import accumulation_dtype, masks, pad_to

_LONGER_THAN_ANY_SEQUENCE = 2**31


def mask_of_outputs(length_map: LengthMap, mask: tf.Tensor, output_length: tf.Tensor) -> tf.Tensor:
    """Return the mask of the outputs. Padding stays at its end, and a hole where it was.

    Each output of the unpadded sequence moves later by as many steps as the padding before its
    last input step would give.
    """
    if length_map.is_identity:
        return mask
    batch_size = tf.shape(mask)[0]
    lengths = masks.lengths(mask)[:, None]
    outputs = tf.range(output_length)[None]
    last_input = tf.maximum(tf.minimum(length_map.shortest_input(outputs + 1), lengths) - 1, 0)
    padding_before = masks.gather_steps(masks.packing_order(mask), last_input) - last_input
    positions = outputs + length_map(lengths + padding_before) - length_map(lengths)
    exists = (outputs < length_map(lengths)) & (lengths > 0)

    # The positions are scattered into a flat mask, whose extra last slot takes all that do not
    # exist.
    size = batch_size * output_length
    offsets = tf.range(batch_size)[:, None] * output_length
    slots = tf.reshape(tf.where(exists, positions + offsets, size), [-1, 1])
    hits = tf.scatter_nd(slots, tf.ones([size]), [size + 1])
    return tf.reshape(hits[:-1] > 0, [batch_size, output_length])


class PackedRule(MaskRule):
    """The rule for a call on one sequence that does not read past its end, or reads zeros there."""

    def __init__(self, call: Call, length_map: LengthMap) -> None:
        super().__init__(call)
        self.length_map = length_map

    def call_masked(self, xs: Tensors, training: Training) -> Tensors:
        x = xs[self.data_indices[0]]
        mask = step_mask_of(x)
        packed = masks.pack(masks.select(mask_of(x), x), mask)
        ys = self.call_packed(packed, masks.lengths(mask), xs, training)
        output_mask = mask_of_outputs(self.length_map, mask, tf.shape(ys[0])[1])
        static_length = self.length_map.static_length(x, self.call.outputs[0].shape[1])
        output_mask.set_shape([x.shape[0], static_length])
        return [set_mask(masks.unpack(y, output_mask), output_mask) for y in ys]

    def call_packed(
        self, packed: tf.Tensor, lengths: tf.Tensor, xs: Tensors, training: Training
    ) -> Tensors:
        """Make the call with the packed sequences in the place of the padded ones among `xs`."""
        xs = list(xs)
        xs[self.data_indices[0]] = packed
        return self.run(xs, training)

    def step_change(self, output: Signal) -> Hashable:
        return SAME_STEPS if self.length_map.is_identity else self.length_map


class SamePaddingRule(PackedRule):
    """The rule for a window with `padding="same"`, whose padding depends on a sequence's length."""

    def __init__(self, call: Call, span: int, stride: int) -> None:
        super().__init__(call, LengthMap.of_window(1, stride))
        self.span = span
        self.stride = stride

    def call_packed(
        self, packed: tf.Tensor, lengths: tf.Tensor, xs: Tensors, training: Training
    ) -> Tensors:
        if self.stride > 1:
            x, valid = self._align_with_strides(packed, lengths)
        else:
            x = packed
            valid = masks.from_lengths(lengths, keras.ops.shape(packed)[1])

        class_name = type(self.operation).__name__
        if class_name.startswith("MaxPooling"):
            compute_dtype = tf.as_dtype(self.operation.compute_dtype)
            x = masks.select(valid, x, lowest_value(compute_dtype, x.dtype))
        (y,) = super().call_packed(x, lengths, xs, training)
        if not class_name.startswith("AveragePooling"):
            return [y]

        # An average leaves padding out, so it is divided by the valid share of its window.
        ones = masks.select(valid, tf.ones_like(x[..., :1]))
        (valid_share,) = super().call_packed(ones, lengths, xs, training)
        dtype = accumulation_dtype(y.dtype)
        average = tf.math.divide_no_nan(tf.cast(y, dtype), tf.cast(valid_share, dtype))
        return [tf.cast(average, y.dtype)]

    def _align_with_strides(
        self, packed: tf.Tensor, lengths: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Shift each sequence to where its own padding would put it. Also return the new mask.

        The batch is extended to whole strides, on which the layer pads least. Each sequence then
        moves right by the further padding that it would get alone.
        """
        window = SlidingWindow(self.span, self.stride)
        padding_alone, _ = window.same_padding(lengths)
        padding_of_batch, _ = window.same_padding(self.stride)
        shift = padding_alone - padding_of_batch
        length = self.length_map(keras.ops.shape(packed)[1]) * self.stride
        positions = tf.range(length) - shift[:, None]
        valid = (positions >= 0) & (positions < lengths[:, None])
        shifted = masks.gather_steps(pad_to(packed, length), tf.maximum(positions, 0))
        return masks.select(valid, shifted), valid


class IndexRule(MaskRule):
    """The rule for `x[:, key]` with a key that counts from one end. The steps are packed to it.

    Attributes:
        output_length: The number of steps that the key takes of a long sequence.
    """

    def __init__(self, call: Call, key: int | slice, from_end: bool) -> None:
        super().__init__(call)
        self.key = key
        self.from_end = from_end
        long_sequence = range(_LONGER_THAN_ANY_SEQUENCE)
        self.output_length = 1 if isinstance(key, int) else len(long_sequence[key])

    def call_masked(self, xs: Tensors, training: Training) -> Tensors:
        x = masks.select(mask_of(xs[0]), xs[0])
        mask = step_mask_of(xs[0])
        orient = masks.reverse if self.from_end else tf.identity
        packed = orient(masks.pack(orient(x), orient(mask)))
        (y,) = self.run([packed], training)
        if isinstance(self.key, int):
            return [y]
        valid: tf.Tensor = orient(masks.from_lengths(masks.lengths(mask), keras.ops.shape(x)[1]))
        return [set_mask(y, valid[:, self.key])]

    def step_change(self, output: Signal) -> Hashable:
        return None if isinstance(self.key, int) else repr(self.key)


class ReverseRule(MaskRule):
    """The rule for a call that reverses time. The mask is reversed too."""

    def call_masked(self, xs: Tensors, training: Training) -> Tensors:
        (y,) = self.run(without_masks(xs[:1]), training)
        return [set_mask(y, masks.reverse(step_mask_of(xs[0])))]

    def step_change(self, output: Signal) -> Hashable:
        return REVERSED_STEPS


class TimeConcatRule(MaskRule):
    """The rule for a call that joins sequences end to end. Their masks are joined too."""

    def call_masked(self, xs: Tensors, training: Training) -> Tensors:
        (y,) = self.run(without_masks(xs), training)
        parts = [masks.materialize(step_mask_of(xs[i]), xs[i]) for i in self.data_indices]
        return [replace_mask(y, tf.concat(parts, axis=1))]

    def step_change(self, output: Signal) -> Hashable:
        return self.call.name  # No other call gives the same steps.


def sliding_window_rule(call: Call) -> MaskRule | None:
    """Return the rule for a convolution, a pooling layer or a spectrogram."""
    layer = call.operation
    window = window_of(layer)
    if window is None:
        return None
    if layer.padding == "causal":
        return PackedRule(call, LengthMap.of_window(1, window.stride))
    if layer.padding != "same":
        return PackedRule(call, LengthMap.of_window(window.span, window.stride))
    if isinstance(layer, keras.layers.STFTSpectrogram):
        return None
    return SamePaddingRule(call, window.span, window.stride)


def transposed_convolution_rule(call: Call) -> MaskRule | None:
    """Return the rule for a transposed convolution without `output_padding`."""
    layer = call.operation
    window = window_of(layer)
    if window is None or layer.output_padding is not None:
        return None
    overhang = max(window.span - window.stride, 0) if layer.padding == "valid" else 0
    return PackedRule(call, LengthMap(up=window.stride, shift=overhang))


def upsampling_rule(call: Call) -> MaskRule | None:
    """Return the rule for an upsampling that repeats each step."""
    if getattr(call.operation, "interpolation", "nearest") != "nearest":
        return None
    return PackedRule(call, LengthMap(up=keras.tree.flatten(call.operation.size)[0]))


def cropping_rule(call: Call) -> MaskRule:
    """Return the rule for a cropping layer."""
    return PackedRule(call, LengthMap(shift=-cropped_steps(call)))


def zero_padding_rule(call: Call) -> MaskRule | None:
    """Return the rule for a call that puts steps of zeros around a sequence."""
    margins = padded_steps(call)
    if margins is None:
        return None
    return PackedRule(call, LengthMap(shift=int(margins.sum())))


def reshape_rule(call: Call) -> MaskRule | None:
    """Return the rule for a reshape that keeps the time axis, or leaves its length free."""
    input_step = call.inputs[0].shape[2:]
    output_step = call.outputs[0].shape[2:]
    if None in input_step + output_step:
        return None
    input_size = prod(input_step)
    output_size = prod(output_step)
    length_is_free = tuple(getattr(call.operation, "target_shape", ()))[:1] == (-1,)
    if not length_is_free and input_size != output_size:
        return None
    common = gcd(input_size, output_size)
    return PackedRule(call, LengthMap(up=input_size // common, down=output_size // common))


def index_rule(call: Call) -> MaskRule | None:
    """Return the rule for `x[:, key]`."""
    key = time_key(call)
    if key is None:
        return None
    if isinstance(key, int):
        return IndexRule(call, key, from_end=key < 0)
    start = key.start or 0
    stride = key.step or 1
    if stride < 0:
        return ReverseRule(call) if key == slice(None, None, -1) else None
    if start < 0:
        ends_near_end = (key.stop or 0) <= 0
        return IndexRule(call, key, from_end=True) if stride == 1 and ends_near_end else None
    if key.stop is not None and key.stop >= 0:
        return IndexRule(call, key, from_end=False)
    cut = -(key.stop or 0)
    return PackedRule(call, LengthMap.of_window(start + cut + 1, stride))


def flip_rule(call: Call) -> MaskRule | None:
    """Return the rule for a flip of the time axis but not of the batch."""
    axes = axes_of(call)
    return ReverseRule(call) if 1 in axes and 0 not in axes else None


def concatenation_rule(call: Call) -> MaskRule | None:
    """Return the rule for a concatenation of signals along time."""
    parts = call.args[:1]
    has_constants = len(keras.tree.flatten(parts)) != len(signals(parts))
    return TimeConcatRule(call) if axes_of(call) == [1] and not has_constants else None


def lowest_value(*dtypes: tf.DType) -> tf.Tensor:
    """Return the lowest number that all these dtypes can hold, in the last of them."""
    narrowest = max(dtypes, key=lambda dtype: float(dtype.min))
    return tf.constant(narrowest.min, dtypes[-1])
