"""The mask rule for `TimeDistributed`, whose layer sees each time step as a batch element."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

import keras
import tensorflow as tf

from keras_rnnbook import _compat, verification
from keras_rnnbook._types import Mask, Tensors
from keras_rnnbook.graph.calls import Call, Signal, Signals
from keras_rnnbook.graph.masking.base import Training, mask_of, masking_error, without_masks
from keras_rnnbook.graph.masking.inner_layers import holds_embeddings, makes_masks
from keras_rnnbook.graph.masking.per_step import PerStepRule
from keras_rnnbook.layers.time_distributed import restore_time_axis
from keras_rnnbook.ops import masks, merge_leading_axes, pad_to

if TYPE_CHECKING:
    from keras_rnnbook.graph.masking.masked_graph import MaskedGraph


class TimeDistributedRule(PerStepRule):
    """Where each time step is itself a padded sequence, the inner layer follows the rules too.

    Args:
        call: A call of `TimeDistributed`.
        make_masked_graph: Makes the `MaskedGraph` of a Functional model.
    """

    def __init__(
        self, call: Call, make_masked_graph: Callable[[keras.Model], "MaskedGraph"]
    ) -> None:
        super().__init__(call)
        self._make_masked_graph = make_masked_graph
        self._index = self.data_indices[0]

    def call_masked(self, xs: Tensors, training: Training) -> Tensors:
        xs = self._with_checked_ids(xs)
        x = xs[self._index]
        mask = self.input_mask(xs)
        if self.searched_indices:
            mask = masks.intersect(mask, self.find_mask(xs, self._index))
        if mask is None:
            return self.run(xs, training)
        if self._takes_batch_statistics and self.training_mode(training):
            y = self._train_on_valid_steps(x, masks.to_step_mask(mask))
        elif mask.shape.rank > 2 or self.searched_indices:
            y = self._call_inner_graph(x, mask, training)
        else:
            return super().call_masked(xs, training)
        return [_compat.replace_mask(y, masks.intersect(mask_of(y), masks.to_step_mask(mask)))]

    def call_unmasked(self, xs: Tensors, training: Training) -> Tensors:
        # A mask may still start inside the inner layer.
        return self.call_masked(xs, training)

    def step_sources(self, output: Signal) -> Signals:
        return [self.call.inputs[self._index]]

    @property
    def searched_indices(self) -> list[int]:
        finds_padding = makes_masks(self.operation) and self._inner_graph.plan.searches
        return [self._index] if finds_padding else []

    def find_mask(self, xs: Tensors, index: int) -> tf.Tensor:
        (step,) = self._inner_graph.graph.inputs
        inner_masks = self._inner_graph.input_masks({step: merge_leading_axes(xs[index])})
        return restore_time_axis(inner_masks[step], xs[index])

    def assert_ids(self, xs: Tensors) -> Tensors:
        return self._inner_graph.assert_ids([merge_leading_axes(xs[self._index])])

    def _with_checked_ids(self, xs: Tensors) -> Tensors:
        """Return the inputs once the inner layer's ids are known. Keras wraps a negative one."""
        if not self.checks_ids or not holds_embeddings(self.operation):
            return xs
        with tf.control_dependencies(self.assert_ids(xs)):
            return [_compat.set_mask(tf.identity(x), _compat.get_mask(x)) for x in xs]

    def _call_inner_graph(self, x: tf.Tensor, mask: tf.Tensor, training: Training) -> tf.Tensor:
        """Run the inner layer by its rules, on all time steps as one batch."""
        inner_mask: Mask = merge_leading_axes(mask)
        steps = _compat.set_mask(merge_leading_axes(x), inner_mask)
        (y,) = self._inner_graph([steps], self.training_mode(training))
        return _compat.set_mask(restore_time_axis(y, x), restore_time_axis(mask_of(y), x))

    def _train_on_valid_steps(self, x: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
        """Run the inner layer in training, with batch statistics that leave out the padding.

        As in Keras, the statistics are of each time step, or of all together if the length is free.
        """
        if _compat.inside_xla():
            raise masking_error(
                self.call,
                "takes batch statistics, and XLA cannot leave padding out of those. Leave out "
                "`jit_compile=True`, or use `BatchNormalization` without `TimeDistributed`",
            )
        length = x.shape[1]
        if length is None:
            y = self._train_on_valid_elements(merge_leading_axes(x), merge_leading_axes(mask))
            return restore_time_axis(y, x)
        packed = masks.pack(x, mask)
        valid = masks.from_lengths(masks.lengths(mask), length)
        ys = [self._train_on_valid_elements(packed[:, t], valid[:, t]) for t in range(length)]
        return masks.unpack(tf.stack(ys, axis=1), mask)

    def _train_on_valid_elements(self, x: tf.Tensor, valid: tf.Tensor) -> tf.Tensor:
        """Run the inner layer in training on the `valid` elements of a batch. Others give zeros."""
        output = self.call.outputs[0]
        batch_size = tf.shape(x)[0]

        def run() -> tf.Tensor:
            selected = tf.gather(x, tf.where(valid)[:, 0])
            (y,) = self._inner_graph(without_masks([selected]), True)
            # The batch is put back in order as if it were the time axis of one sequence.
            return masks.unpack(pad_to(y[None], batch_size), valid[None])[0]

        def zeros() -> tf.Tensor:
            return tf.zeros([batch_size, *(size or 1 for size in output.shape[2:])], output.dtype)

        return tf.cond(tf.reduce_any(valid), run, zeros)

    @cached_property
    def _takes_batch_statistics(self) -> bool:
        layers = verification.layers_of(self.operation)
        return any(isinstance(x, keras.layers.BatchNormalization) and x.trainable for x in layers)

    @cached_property
    def _inner_graph(self) -> "MaskedGraph":
        """The graph of the inner layer, on a batch of single time steps."""
        signal = self.call.inputs[self._index]
        layer = _compat.unconnected_view(self.operation.layer)
        with tf.init_scope():
            step = keras.Input(signal.shape[2:], dtype=signal.dtype, name="step")
            functional = _compat.Functional(step, layer(step), name="steps")
        return self._make_masked_graph(functional)
