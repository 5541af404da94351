"""Which steps of each signal count in a batch: those not skipped, early or past the end."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from keras_rnnbook._types import Mask, Tensors
from keras_rnnbook.graph.batch import Batch, mask_by_hop
from keras_rnnbook.graph.calls import Call, Signal, Signals
from keras_rnnbook.graph.flat_graph import Graph
from keras_rnnbook.graph.input_masking import InputMasking
from keras_rnnbook.graph.timing import HopClock, Timing
from keras_rnnbook.ops import masks


class TimedGraph:
    """A graph in which each signal has its timing. It is the base of `CausalModel`.

    Where a method takes `hops_seen`, that counts the hops before the batch, `(batch, 1)`.

    Attributes:
        graph: The model's calls, with any delays that bring its branches into step.
        clock: The hop, the latency and the tail of all its signals.
        input_masking: The masks that the model makes by itself.
        sequence_inputs: The inputs that are read step by step.
    """

    graph: Graph
    clock: HopClock
    input_masking: InputMasking
    sequence_inputs: Signals

    def make_batch(self, inputs: Sequence[tf.Tensor], mask: Mask) -> Batch:
        """Return a batch of inputs as `call` takes them, in whole hops, under one shared mask."""
        folded_mask = self.clock.fold(mask, Timing())
        folded_inputs = [
            self.clock.fold(x, signal.timing) if signal.is_sequence else x[:, None]
            for signal, x in zip(self.graph.inputs, inputs, strict=True)
        ]
        input_masks = [folded_mask if x.is_sequence else None for x in self.graph.inputs]
        return Batch(folded_inputs, input_masks)

    def all_hops(self, batch: Batch) -> tf.Tensor:
        """Return a mask, `(batch, hops)`, that skips nothing."""
        first_sequence = batch.inputs[self.graph.inputs.index(self.sequence_inputs[0])]
        return tf.ones(keras.ops.shape(first_sequence)[:2], tf.bool)

    def mask_of(
        self, batch: Batch, part: Signal | Call, hops_seen: tf.Tensor | None = None
    ) -> Mask:
        """Return the mask of a signal or a call. Given `hops_seen`, it masks the warm-up too."""
        mask = self._running_steps(batch, part)
        if batch.steps_left and part.aligned_with:
            mask = masks.intersect(mask, self.clock.before_end(batch.steps_left[0], part.timing))
        if hops_seen is None or not (part.timing.warm_up and part.aligned_with):
            return mask
        return masks.intersect(mask, self.past_warm_up(batch, part, hops_seen))

    def past_warm_up(self, batch: Batch, part: Signal | Call, hops_seen: tf.Tensor) -> tf.Tensor:
        """Flag the steps of a signal or a call, `(batch, time)`, that come after its warm-up."""
        running = self._running_steps(batch, part)
        if running is None:
            running = self.clock.spread(self.all_hops(batch), part.timing)
        return self.clock.past_warm_up(running, part.timing, hops_seen)

    def warm_up_steps(self, batch: Batch, output: Signal, hops_seen: tf.Tensor) -> tf.Tensor | int:
        """Return how many of an output's steps in this chunk are warm-up in every batch element."""
        if not (output.is_sequence and output.timing.warm_up):
            return 0
        is_past = self.past_warm_up(batch, output, hops_seen)
        return tf.shape(is_past)[1] - _count_flagged_steps(is_past)

    def hide_outside(
        self, outputs: Tensors, batch: Batch, hops_seen: tf.Tensor, cut: bool = True
    ) -> Tensors:
        """Zero the outputs in their warm-up and past their end.

        `cut` also drops the steps that are so in every batch element.
        """
        outputs = list(outputs)
        for i, signal in enumerate(self.graph.outputs):
            if not signal.is_sequence:
                continue
            y = outputs[i]
            if signal.timing.warm_up:
                y = masks.select(self.past_warm_up(batch, signal, hops_seen), y)
            if batch.steps_left:
                before_end = self.clock.before_end(batch.steps_left[0], signal.timing)
                y = masks.select(before_end, y)
                y = y[:, : _count_flagged_steps(before_end)] if cut else y
            if signal.timing.warm_up and cut:
                y = y[:, self.warm_up_steps(batch, signal, hops_seen) :]
            outputs[i] = y
        return outputs

    def _running_steps(self, batch: Batch, part: Signal | Call) -> Mask:
        """Flag the steps of a signal or a call that are in hops which the model does not skip."""
        batch = self.input_masking.add_model_masks(batch)
        mask = None
        for signal, input_mask in zip(self.graph.inputs, batch.masks, strict=True):
            if signal in part.aligned_with:
                mask = masks.intersect(mask, input_mask)
        return self.clock.spread(mask_by_hop(mask), part.timing)

    def _may_be_outside(self, batch: Batch, part: Signal | Call) -> bool:
        """Return whether a signal or a call may have steps before its start or past its end."""
        return bool(part.timing.warm_up or batch.steps_left)


def _count_flagged_steps(flags: tf.Tensor) -> tf.Tensor:
    """Return how many time steps are flagged in at least one batch element."""
    return tf.reduce_sum(tf.minimum(tf.reduce_sum(tf.cast(flags, tf.int32), axis=0), 1))
