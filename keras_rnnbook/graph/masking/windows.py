"""Rules for calls that go by the positions of steps: windows, strides, slices and padding.

Each packs a row's valid steps to its front, makes the call, and masks the result by its length.
"""

from collections.abc import Hashable
from math import gcd, prod
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_rnnbook._compat import replace_mask, set_mask
from keras_rnnbook._types import Tensors
from keras_rnnbook.graph.calls import Call, Signal, signals
from keras_rnnbook.graph.masking.base import KEPT, MaskRule, Training, mask_of, step_mask_of
from keras_rnnbook.graph.operations import axes_of, padded_steps, time_key, time_margins
from keras_rnnbook.graph.timing import window_of
from keras_rnnbook.ops import accumulation_dtype, masks, pad_to


class LengthMap(NamedTuple):
    """A call gives `(n * up + shift) // down` steps for `n`."""

    up: int = 1
    shift: int = 0
    down: int = 1

    def __call__(self, n: Any) -> Any:
        return (n * self.up + self.shift) // self.down

    def static(self, x: tf.Tensor, declared: int | None) -> int | None:
        """The outputs' length for `x`. In a trial that is not the one which the graph declares."""
        return declared if x.shape[1] is None else self(x.shape[1])

    def needed(self, outputs: Any) -> Any:
        """The fewest steps that give so many."""
        return (outputs * self.down - self.shift + self.up - 1) // self.up

    def placed(self, mask: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
        """The mask of the outputs. Padding stays at its end, and a hole stays where it was.

        An output moves back by as many steps as the padding before its last input would give.
        """
        if self == LengthMap():
            return mask
        rows, n, outputs = tf.shape(mask)[0], masks.lengths(mask)[:, None], tf.range(size)[None]
        last = tf.maximum(tf.minimum(self.needed(outputs + 1), n) - 1, 0)
        skipped = masks.gather_steps(masks.packing_order(mask), last) - last
        places = outputs + self(n + skipped) - self(n)
        exists = (outputs < self(n)) & (n > 0)
        flat = tf.where(exists, places + tf.range(rows)[:, None] * size, rows * size)
        hits = tf.scatter_nd(tf.reshape(flat, [-1, 1]), tf.ones([rows * size]), [rows * size + 1])
        return tf.reshape(hits[:-1] > 0, [rows, size])


def windowed(span: int, stride: int) -> LengthMap:
    return LengthMap(1, stride - span, stride)


class PackedRule(MaskRule):
    """For a call on one sequence that does not read past its end, or reads zeros there."""

    def __init__(self, call: Call, length: LengthMap) -> None:
        super().__init__(call)
        self.length = length

    def steps(self, output: Signal) -> Hashable:
        return KEPT if self.length == LengthMap() else self.length

    def masked(self, xs: Tensors, training: Training) -> Tensors:
        x, mask = xs[self.data[0]], step_mask_of(xs[self.data[0]])
        packed = masks.pack(masks.select(mask_of(x), x), mask)
        ys = self.on_packed(packed, masks.lengths(mask), xs, training)
        placed = self.length.placed(mask, tf.shape(ys[0])[1])
        placed.set_shape([x.shape[0], self.length.static(x, self.call.outputs[0].shape[1])])
        return [set_mask(masks.unpack(y, placed), placed) for y in ys]

    def on_packed(
        self, x: tf.Tensor, lengths: tf.Tensor, xs: Tensors, training: Training
    ) -> Tensors:
        return self.run([x if i == self.data[0] else own for i, own in enumerate(xs)], training)


class SamePaddingRule(PackedRule):
    """A window with `padding="same"`. How far that pads a row's start depends on its length."""

    def __init__(self, call: Call, span: int, stride: int) -> None:
        super().__init__(call, windowed(1, stride))
        self.span, self.stride = span, stride

    def on_packed(
        self, x: tf.Tensor, lengths: tf.Tensor, xs: Tensors, training: Training
    ) -> Tensors:
        steps, kind = keras.ops.shape(x)[1], type(self.operation).__name__
        valid = masks.from_lengths(lengths, steps)
        if self.stride > 1:
            # On whole strides the layer pads least. Each row moves right by what it lacks.
            lead = tf.maximum(self.span - 1 - (lengths - 1) % self.stride, 0) // 2
            lead -= max(self.span - self.stride, 0) // 2
            size = self.length(steps) * self.stride
            positions = tf.range(size) - lead[:, None]
            valid = (positions >= 0) & (positions < lengths[:, None])
            x = masks.select(valid, masks.gather_steps(pad_to(x, size), tf.maximum(positions, 0)))
        if kind.startswith("MaxPooling"):
            x = masks.select(valid, x, lowest(tf.as_dtype(self.operation.compute_dtype), x.dtype))
        (y,) = super().on_packed(x, lengths, xs, training)
        if not kind.startswith("AveragePooling"):
            return [y]
        ones = masks.select(valid, tf.ones_like(x[..., :1]))
        (share,) = super().on_packed(ones, lengths, xs, training)
        return [tf.cast(tf.math.divide_no_nan(_widened(y), _widened(share)), y.dtype)]


class IndexRule(MaskRule):
    """`x[:, key]` for a key that counts from just one end. That end is packed."""

    def __init__(self, call: Call, key: int | slice, from_end: bool) -> None:
        super().__init__(call)
        self.key, self.from_end = key, from_end
        self.size = 1 if isinstance(key, int) else len(range(2**31)[key])  # in a long sequence

    def steps(self, output: Signal) -> Hashable:
        return None if isinstance(self.key, int) else repr(self.key)

    def masked(self, xs: Tensors, training: Training) -> Tensors:
        x, mask = masks.select(mask_of(xs[0]), xs[0]), step_mask_of(xs[0])
        turned = masks.reverse if self.from_end else tf.identity
        (y,) = self.run([turned(masks.pack(turned(x), turned(mask)))], training)
        if isinstance(self.key, int):
            return [y]
        valid: tf.Tensor = turned(masks.from_lengths(masks.lengths(mask), keras.ops.shape(x)[1]))
        return [set_mask(y, valid[:, self.key])]


class ReverseRule(MaskRule):
    def steps(self, output: Signal) -> Hashable:
        return "reversed"

    def masked(self, xs: Tensors, training: Training) -> Tensors:
        (y,) = self.run([replace_mask(xs[0], None)], training)
        return [set_mask(y, masks.reverse(step_mask_of(xs[0])))]


class TimeConcatRule(MaskRule):
    """Sequences that are joined end to end."""

    def steps(self, output: Signal) -> Hashable:
        return self.call.name

    def masked(self, xs: Tensors, training: Training) -> Tensors:
        (y,) = self.run([replace_mask(x, None) for x in xs], training)
        parts = [masks.materialize(step_mask_of(xs[i]), xs[i]) for i in self.data]
        return [replace_mask(y, tf.concat(parts, axis=1))]


def sliding(call: Call) -> MaskRule | None:
    """A convolution, a pooling layer or a spectrogram, whose first axis is time."""
    layer = call.operation
    if not (window := window_of(layer)):
        return None
    span, stride = window
    if layer.padding != "same":
        return PackedRule(call, windowed(1 if layer.padding == "causal" else span, stride))
    return (
        None
        if isinstance(layer, keras.layers.STFTSpectrogram)
        else SamePaddingRule(call, span, stride)
    )


def transposed(call: Call) -> MaskRule | None:
    layer = call.operation
    if not (window := window_of(layer)) or layer.output_padding is not None:
        return None
    span, stride = window
    return PackedRule(call, LengthMap(stride, max(span - stride, 0) * (layer.padding == "valid")))


def repeating(call: Call) -> MaskRule | None:
    if getattr(call.operation, "interpolation", "nearest") != "nearest":
        return None
    return PackedRule(call, LengthMap(keras.tree.flatten(call.operation.size)[0]))


def cropping(call: Call) -> MaskRule:
    return PackedRule(call, LengthMap(1, -int(time_margins(call.operation.cropping).sum())))


def zero_padding(call: Call) -> MaskRule | None:
    steps = padded_steps(call)
    return None if steps is None else PackedRule(call, LengthMap(1, int(steps.sum())))


def reshaping(call: Call) -> MaskRule | None:
    before, after = call.inputs[0].shape[2:], call.outputs[0].shape[2:]
    free = tuple(getattr(call.operation, "target_shape", ()))[:1] == (-1,)
    if None in before + after or not (free or prod(before) == prod(after)):
        return None
    up, down = prod(before), prod(after)
    return PackedRule(call, LengthMap(up // gcd(up, down), 0, down // gcd(up, down)))


def slicing(call: Call) -> MaskRule | None:
    if isinstance(key := time_key(call), int):
        return IndexRule(call, key, key < 0)
    if key is None or (key.step or 1) < 0:
        return ReverseRule(call) if key == slice(None, None, -1) else None
    start, stride = key.start or 0, key.step or 1
    if start >= 0 and (key.stop is None or key.stop < 0):
        return PackedRule(call, windowed(start + 1 - (key.stop or 0), stride))
    if start >= 0:
        return IndexRule(call, key, False)
    return IndexRule(call, key, True) if stride == 1 and (key.stop or 0) <= 0 else None


def flipping(call: Call) -> MaskRule | None:
    return ReverseRule(call) if (axes := axes_of(call)) and 1 in axes and 0 not in axes else None


def chaining(call: Call) -> MaskRule | None:
    constants = len(keras.tree.flatten(call.args[:1])) != len(signals(call.args[:1]))
    return TimeConcatRule(call) if axes_of(call) == [1] and not constants else None


def lowest(*dtypes: tf.DType) -> tf.Tensor:
    """The lowest number that all these dtypes hold, in the last of them."""
    return tf.constant(max(dtypes, key=lambda x: float(x.min)).min, dtypes[-1])


def _widened(x: tf.Tensor) -> tf.Tensor:
    return tf.cast(x, accumulation_dtype(x.dtype))
