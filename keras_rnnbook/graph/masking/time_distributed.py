"""The rule for `TimeDistributed`, whose layer sees each step as a row."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook import _compat, verification
from keras_rnnbook._types import Mask, Tensors
from keras_rnnbook.graph.calls import Call, Graph, Signal, Signals, can_inline
from keras_rnnbook.graph.masking.base import Training, mask_of, refusal, without_masks
from keras_rnnbook.graph.masking.inner_layers import makes_masks
from keras_rnnbook.graph.masking.per_step import PerStepRule
from keras_rnnbook.layers.time_distributed import restore_time_axis
from keras_rnnbook.ops import masks, merge_leading_axes, pad_to


class TimeDistributedRule(PerStepRule):
    """Where a step is itself a sequence with padding, that layer follows the rules too."""

    def __init__(self, call: Call, masked_graph: Callable[[Graph], Any]) -> None:
        super().__init__(call)
        self._masked_graph, self._place = masked_graph, self.data[0]

    @property
    def searched(self) -> list[int]:
        finds = makes_masks(self.operation) and self._inner.plan.searches
        return self.data[:1] if finds else []

    def sources(self, output: Signal) -> Signals:
        return [self.call.inputs[self._place]]

    def find(self, xs: Tensors, place: int) -> tf.Tensor:
        (x,) = self._inner.graph.inputs
        return restore_time_axis(
            self._inner.input_masks({x: merge_leading_axes(xs[place])})[x], xs[place]
        )

    def checked(self, xs: Tensors) -> Tensors:
        return self._inner.checked_ids([merge_leading_axes(xs[self._place])])

    def masked(self, xs: Tensors, training: Training) -> Tensors:
        x, mask = xs[self._place], self.mask(xs)
        mask = masks.intersect(mask, self.find(xs, self._place) if self.searched else None)
        if mask is None:
            return self.run(xs, training)
        if self._has_statistics and self.mode(training):
            y = self._on_valid_steps(x, masks.to_step_mask(mask))
        elif mask.shape.rank > 2 or self.searched:
            y = self._on_rows(_compat.replace_mask(x, mask), training)
        else:
            return super().masked(xs, training)
        return [_compat.replace_mask(y, masks.intersect(mask_of(y), masks.to_step_mask(mask)))]

    unmasked = masked

    def _on_rows(self, x: tf.Tensor, training: Training) -> tf.Tensor:
        mask: Mask = merge_leading_axes(_compat.get_mask(x))
        (y,) = self._inner([_compat.set_mask(merge_leading_axes(x), mask)], self.mode(training))
        return _compat.set_mask(restore_time_axis(y, x), restore_time_axis(mask_of(y), x))

    def _on_valid_steps(self, x: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
        """Keras takes batch statistics for each step, or if it cannot count them, for all."""
        if _compat.inside_xla():
            raise refusal(
                self.call,
                "takes batch statistics, and XLA cannot leave padding out of those. Leave out "
                "`jit_compile=True`, or use `BatchNormalization` without `TimeDistributed`",
            )
        if (steps := x.shape[1]) is None:
            return restore_time_axis(
                self._on_valid_rows(merge_leading_axes(x), merge_leading_axes(mask)), x
            )
        packed, valid = masks.pack(x, mask), masks.from_lengths(masks.lengths(mask), steps)
        ys = [self._on_valid_rows(packed[:, t], valid[:, t]) for t in range(steps)]
        return masks.unpack(tf.stack(ys, axis=1), mask)

    def _on_valid_rows(self, x: tf.Tensor, valid: tf.Tensor) -> tf.Tensor:
        output, rows = self.call.outputs[0], tf.shape(x)[0]

        def run() -> tf.Tensor:
            (y,) = self._inner(without_masks([tf.gather(x, tf.where(valid)[:, 0])]), True)
            return masks.unpack(pad_to(y[None], rows), valid[None])[0]

        blank = partial(tf.zeros, [rows, *(n or 1 for n in output.shape[2:])], output.dtype)
        return tf.cond(tf.reduce_any(valid), run, blank)

    @cached_property
    def _has_statistics(self) -> bool:
        parts = verification.layers_of(self.operation)
        return any(isinstance(x, keras.layers.BatchNormalization) and x.trainable for x in parts)

    @cached_property
    def _inner(self) -> Any:
        x = self.call.inputs[self._place]
        inner = _compat.unconnected_view(self.operation.layer)
        with tf.init_scope():
            row = keras.Input(x.shape[2:], dtype=x.dtype, name="step")
            graph = _compat.Functional(row, inner(row), name="steps")
        return self._masked_graph(Graph(graph, "Masking", opens=can_inline))
