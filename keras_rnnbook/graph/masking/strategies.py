"""The ways to give masked steps to a call whose code is unknown, from cheap to dear."""

from collections.abc import Callable
from functools import cached_property, partial, reduce

import keras
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._compat import get_mask, map_prediction, replace_mask
from keras_rnnbook._types import Mask, Tensors
from keras_rnnbook.graph import tracing
from keras_rnnbook.graph.calls import Call, Graph, can_inline
from keras_rnnbook.graph.masking.base import (
    Training,
    mask_of,
    refusal,
    step_mask_of,
    without_masks,
    zero_masked_steps,
)
from keras_rnnbook.graph.masking.layout import SequenceLayout
from keras_rnnbook.graph.masking.per_step import fitted, with_stand_ins
from keras_rnnbook.graph.masking.sandboxed_call import PlainCall
from keras_rnnbook.graph.masking.windows import LengthMap
from keras_rnnbook.ops import masks, pad_to

Run = Callable[[Tensors, Training], Tensors]


class PassMasksStrategy(PlainCall):
    """The call reads the masks itself."""

    def __init__(self, call: Call, layout: SequenceLayout, marks: dict[int, float]) -> None:
        super().__init__(call)
        self.layout, self.padding_values = layout, marks

    def masked(self, xs: Tensors, training: Training) -> Tensors:
        found = [reduce(masks.union, [step_mask_of(xs[i]) for i in g]) for g in self.layout.groups]
        xs = list(xs)
        for group, mask in zip(self.layout.groups, found, strict=True):
            for i in group if mask is not None else []:
                xs[i] = self._filled(xs, i, mask, training)
        ys = self.outputs(xs, found, training)
        for k, (y, axes) in enumerate(zip(ys, self.layout.axes, strict=True)):
            if tf.is_tensor(y) and 1 in axes:
                ys[k] = self.placed(y, found[axes[1]], self.layout.lengths[k], xs)
            elif tf.is_tensor(y) and not axes and mask_of(y) is not None:
                ys[k] = replace_mask(y, None)
        return ys

    def outputs(self, xs: Tensors, found: list[Mask], training: Training) -> Tensors:
        return self.run(xs, training)

    def placed(self, y: tf.Tensor, mask: Mask, length: LengthMap, xs: Tensors) -> tf.Tensor:
        own = mask_of(y)
        fits = own is not None and own.shape.rank <= y.shape.rank and length == LengthMap()
        return replace_mask(y, masks.intersect(mask, tf.cast(own, tf.bool) if fits else None))

    def _filled(self, xs: Tensors, i: int, mask: tf.Tensor, training: Training) -> tf.Tensor:
        x = replace_mask(xs[i], mask if mask_of(xs[i]) is None else mask_of(xs[i]))
        if i not in self.padding_values:
            return with_stand_ins([x], [0], mask, training)[0]
        marked = masks.select(mask, x, tf.constant(self.padding_values[i], x.dtype))
        return _compat.set_mask(marked, mask_of(x))


class ZeroFillStrategy(PassMasksStrategy):
    """A product that sums over the steps."""

    def outputs(self, xs: Tensors, found: list[Mask], training: Training) -> Tensors:
        return self.run([replace_mask(masks.select(mask_of(x), x), None) for x in xs], training)


class PerStepStrategy(PassMasksStrategy):
    """The call treats each step alone, and so needs no masks."""

    per_step = True

    def outputs(self, xs: Tensors, found: list[Mask], training: Training) -> Tensors:
        return self.run(without_masks(xs), training)

    def placed(self, y: tf.Tensor, mask: Mask, length: LengthMap, xs: Tensors) -> tf.Tensor:
        x = xs[self.layout.groups[0][0]]
        within = fitted(mask_of(x), x, y) if mask is not None and len(xs) == 1 else mask
        return super().placed(y, within, length, xs)


class PadRightStrategy(PassMasksStrategy):
    """The call is right if the padding comes last, as a causal one is."""

    def outputs(self, xs: Tensors, found: list[Mask], training: Training) -> Tensors:
        xs = list(xs)
        for group, mask in zip(self.layout.groups, found, strict=True):
            for i in group if mask is not None else []:
                xs[i] = _compat.map_with_mask(xs[i], partial(_packed, mask=mask))
        return self.run(xs, training)

    def placed(self, y: tf.Tensor, mask: Mask, length: LengthMap, xs: Tensors) -> tf.Tensor:
        if mask is None:
            return y
        placed = length.placed(mask, tf.shape(y)[1])
        own = mask_of(y) if length == LengthMap() else None
        moved = map_prediction(lambda x: tf.ensure_shape(masks.unpack(x, placed), x.shape), y)
        own = None if own is None else masks.unpack(tf.cast(own, tf.bool), placed)
        return _compat.set_mask(moved, masks.intersect(tf.ensure_shape(placed, y.shape[:2]), own))


class PerElementStrategy(PadRightStrategy):
    """Calls it once for each row, on just that row's valid steps."""

    def outputs(self, xs: Tensors, found: list[Mask], training: Training) -> Tensors:
        if _compat.inside_xla():
            raise refusal(
                self.call,
                "must run on each row's own length, and XLA cannot do that. Leave out "
                "`jit_compile=True`, or let the layer take a `mask`",
            )
        layout, shapes = self.layout, [list(y.shape) for y in self.call.outputs]
        found = [masks.materialize(m, xs[g[0]]) for g, m in zip(layout.groups, found, strict=True)]
        usable = [masks.lengths(mask) > 0 for mask in found]
        sizes = {}
        for k, (axes, length) in enumerate(zip(layout.axes, layout.lengths, strict=True)):
            if axes:
                usable[axes[1]] &= length(masks.lengths(found[axes[1]])) > 0
                sizes[k] = length(tf.shape(found[axes[1]])[1])
                shapes[k][1] = length.static(xs[layout.groups[axes[1]][0]], shapes[k][1])
        # A row that is too short runs whole, and its result is dropped.
        kept = {i: found[g] | ~usable[g][:, None] for g, x in enumerate(layout.groups) for i in x}

        def row(index: tf.Tensor) -> Tensors:
            parts = [x[index][None] if x.shape.rank else x for x in without_masks(xs)]
            for i, mask in kept.items():
                steps = tf.gather(parts[i], tf.where(mask[index])[:, 0], axis=1)
                parts[i] = _compat.set_mask(steps, tf.ones(tf.shape(steps)[:2], tf.bool))
            ys = self.run(parts, training)
            return [(pad_to(y, sizes[k]) if k in sizes else y)[0] for k, y in enumerate(ys)]

        dtypes = [tf.as_dtype(y.dtype) for y in self.call.outputs]
        rows = tf.range(tf.shape(found[0])[0])
        ys = tf.map_fn(
            tf.autograph.experimental.do_not_convert(row), rows, fn_output_signature=dtypes
        )
        ys = [tf.ensure_shape(y, [None, *shape[1:]]) for y, shape in zip(ys, shapes, strict=True)]
        return [zero_masked_steps(y, reduce(masks.intersect, usable)) for y in ys]


class TraceStrategy(PlainCall):
    """The layer's `call` is made a graph, whose calls follow their own rules."""

    def __init__(self, call: Call, masked_graph: Callable[[Graph], Run]) -> None:
        super().__init__(call)
        self._masked_graph = masked_graph

    def masked(self, xs: Tensors, training: Training) -> Tensors:
        args, kwargs = self.arguments(xs, training)
        inputs, given = keras.tree.flatten(args[0]), keras.tree.flatten(kwargs.get("mask"))
        for i, mask in enumerate(given):
            inputs[i] = replace_mask(inputs[i], get_mask(inputs[i]) if mask is None else mask)
        return self.graph(inputs, self.mode(training))

    unmasked = masked

    @cached_property
    def graph(self) -> Run:
        args, kwargs = self.call.args, self.call.kwargs
        others = [x for key, x in kwargs.items() if key not in ("mask", "training")]
        if len(args) != 1 or any(x is not None for x in others):
            raise tracing.UntraceableError("it takes further arguments.")
        traced = tracing.trace(self.operation, args[0])
        if traced.differs_in_training:
            raise tracing.UntraceableError("it does other work in training.")
        return self._masked_graph(Graph(traced.graph, "Masking", opens=can_inline))


def _packed(x: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    return tf.ensure_shape(masks.pack(x, mask), x.shape)
