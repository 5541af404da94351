"""The whole loss of a compiled model, in a form that adds up window by window.

    loss = Σ (loss weight × total / count of each compiled loss)
           + activity penalties + weight penalties

The compiled losses and the activity penalties are the *parts* of the loss. They depend on the data,
so each has a `LossSum` that grows with every window. The weight penalties are added once an update.
"""

from functools import partial
from itertools import zip_longest
from typing import NamedTuple

import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import State, Tensors, Values
from keras_rnnbook.gradients import GradientSums, LossSum, PureModel
from keras_rnnbook.gradients.pure import ActivityPenalty
from keras_rnnbook.graph import Batch, ChunkResult, Signal
from keras_rnnbook.ops import add_nested, densify_gradients, map_tensors, masks
from keras_rnnbook.training import losses, replicas
from keras_rnnbook.training.target_formats import target_format


class _Factors(NamedTuple):
    """The two factors that turn the total of one part into its share of the whole loss."""

    normalizer: tf.Tensor  # For a mean, it is one over the count.
    loss_weight: float


class Objective(NamedTuple):
    """A model together with its compiled losses.

    Under `tf.distribute`, a loss or gradient from here is this replica's share of the whole.

    Attributes:
        model: The model.
        terms: The compiled losses. A window holds targets and sample weights in this order.
    """

    model: PureModel
    terms: list[_compat.LossTerm]

    @property
    def part_count(self) -> int:
        """The number of compiled losses and activity penalties together."""
        return len(self.terms) + len(self.model.penalties)

    def compute_loss_sums(self, forward: ChunkResult, window: Batch) -> list[LossSum]:
        """Return the sum of each part of the loss, over valid time steps that have a target.

        Args:
            forward: The result of running the model on the window.
            window: The masks, targets and sample weights, each `(batch, time, ...)`.
        """
        loss_sums = []
        for term, target, weight in zip_longest(self.terms, window.targets, window.sample_weights):
            loss_sums.append(self._sum_term(term, target, weight, forward, window))
        for penalty in self.model.penalties:
            loss_sums.append(self._sum_penalty(penalty, forward, window))
        return map_tensors(lambda x: tf.cast(x, self.model.dtype), loss_sums)

    def mean_loss(self, loss_sums: list[LossSum], batch_size: tf.Tensor | int) -> tf.Tensor:
        """Return the scalar loss that these sums amount to, without the weight penalties."""
        pairs = zip(loss_sums, self._factors(loss_sums, batch_size), strict=True)
        return tf.add_n([part.total * f.normalizer * f.loss_weight for part, f in pairs])

    def total_gradients(
        self,
        weights: Values,
        sums: GradientSums,
        batch_size: tf.Tensor | int,
        sum_scale: tf.Tensor,
        loss_scale: tf.Tensor,
    ) -> Tensors:
        """Return the gradient of the whole loss by each trainable weight, times `loss_scale`.

        Args:
            weights: The values of all the model's weights.
            sums: The totals, counts and gradients of the parts.
            batch_size: The number of batch elements that they come from.
            sum_scale: The scalar by which the gradients in `sums` have been multiplied.
            loss_scale: The scalar by which the optimiser expects gradients to be multiplied.
        """
        trainable = self.model.select_trainable(weights)
        with tf.GradientTape() as tape:
            tape.watch(trainable)
            penalty = self._weight_penalty(trainable) * loss_scale
        total = densify_gradients(tape.gradient(penalty, trainable), trainable)

        all_factors = self._factors(sums.loss_sums, batch_size)
        for gradients, factors in zip(sums.gradients, all_factors, strict=True):
            factor = factors.normalizer * factors.loss_weight * (loss_scale / sum_scale)
            total = add_nested(total, [g * tf.cast(factor, g.dtype) for g in gradients])
        return total

    def report_loss(
        self, weights: Values, loss_sums: list[LossSum], batch_size: tf.Tensor | int
    ) -> tf.Tensor:
        """Return the whole loss for the logs, and record each compiled loss in its tracker."""
        all_factors = self._factors(loss_sums, batch_size)
        for term, loss_sum, factors in zip(self.terms, loss_sums, all_factors, strict=False):
            losses.track_loss(term.tracker, loss_sum.total * factors.normalizer, batch_size)
        penalty = self._weight_penalty(self.model.select_trainable(weights))
        return penalty + self.mean_loss(loss_sums, batch_size)

    def find_invalid_classes(self, loss_sums: list[LossSum]) -> list[tuple[Signal, tf.Tensor]]:
        """Return each output whose targets are class ids, with a flag for an id out of range.

        TensorFlow would raise an error for such an id, but under XLA it gives a loss of NaN.
        """
        flags = []
        for term, loss_sum in zip(self.terms, loss_sums, strict=False):
            signal = self.model.graph.outputs[term.output]
            if target_format(term.loss, signal).is_class_id:
                flags.append((signal, tf.math.is_nan(replicas.sum_across(loss_sum.total))))
        return flags

    def metric_arguments(
        self, output_index: int, output: tf.Tensor, window: Batch, state: State
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor | None]:
        """Return a window's targets, masked outputs and sample weights, as a metric takes them.

        Args:
            output_index: The index of an output that has a time axis and a loss.
            output: That output, as `PureModel.fold_outputs` gives it.
            window: The window that it comes from.
            state: The model's state before the window.
        """
        model = self.model
        signal = model.graph.outputs[output_index]
        output = _compat.map_with_mask(output, partial(model.clock.unfold, timing=signal.timing))
        valid = model.mask_of(window, signal, model.hops_seen(state))
        valid = masks.intersect(valid, _compat.get_mask(output))
        term_index = [term.output for term in self.terms].index(output_index)
        target = self._unfold(window.targets[term_index], signal)
        sample_weight = self._unfold(window.sample_weights[term_index], signal)
        return target, _compat.replace_mask(output, valid), sample_weight

    def _sum_term(
        self,
        term: _compat.LossTerm,
        target: tf.Tensor,
        sample_weight: tf.Tensor | None,
        forward: ChunkResult,
        window: Batch,
    ) -> LossSum:
        """Return the sum of one compiled loss over a window."""
        signal = self.model.graph.outputs[term.output]
        output = forward.outputs[term.output]
        if signal.is_sequence:
            target = self._unfold(target, signal)
            sample_weight = self._unfold(sample_weight, signal)
        else:  # The window holds such a target at the time step where the sequence ends.
            at_last_step = partial(masks.first_valid_step, mask=window.last_steps[signal.phase])
            target, sample_weight = map_tensors(at_last_step, (target, sample_weight))
        has_all_axes = target.shape.rank == output.shape.rank
        if has_all_axes and target_format(term.loss, signal).drops_last_axis:
            target = target[..., 0]
        mask = masks.intersect(self._loss_mask(signal, window, forward), _compat.get_mask(output))
        return losses.sum_stepwise_loss(term, target, output, mask, sample_weight)

    def _sum_penalty(
        self, penalty: ActivityPenalty, forward: ChunkResult, window: Batch
    ) -> LossSum:
        """Return the sum of one activity penalty over a window. It counts as no target."""
        output = forward.tensors[penalty.signal]
        values = masks.select(_compat.get_mask(output), tf.cast(output, self.model.dtype))
        values = masks.select(self._loss_mask(penalty.signal, window, forward), values)
        return LossSum(penalty.regularizer(values), 0)

    def _unfold(self, x: tf.Tensor | None, signal: Signal) -> tf.Tensor | None:
        """Turn a window's targets or sample weights from `(batch, hops, ...)` into time steps."""
        steps_per_hop = self.model.clock.steps_per_hop(signal.timing)
        if x is not None and x.shape.rank == 2 and steps_per_hop > 1:
            # It is one weight for each batch element, and so has no axis within the hop.
            return tf.repeat(x, steps_per_hop, axis=1)
        return self.model.clock.unfold(x, signal.timing)

    def _loss_mask(self, signal: Signal, window: Batch, forward: ChunkResult) -> tf.Tensor:
        """Return where a signal counts: `(batch, time)` for a sequence, and else `(batch,)`."""
        if signal.is_sequence:
            return self.model.mask_of(window, signal, forward.hops_seen)
        return tf.reduce_any(window.last_steps[signal.phase], axis=1)

    def _factors(self, loss_sums: list[LossSum], batch_size: tf.Tensor | int) -> list[_Factors]:
        """Return the factors of each part. They go by the counts of all replicas together."""
        factors = []
        for loss_sum, term in zip_longest(loss_sums, self.terms):
            if term is not None:
                count = replicas.sum_across(loss_sum.count)
                factors.append(_Factors(losses.normalizer(term.loss, count), term.weight))
            else:
                one = tf.ones_like(loss_sum.count)
                normalizer = _compat.scale_activity_penalty(one, replicas.sum_across(batch_size))
                factors.append(_Factors(normalizer, 1))
        return factors

    def _weight_penalty(self, trainable: Values) -> tf.Tensor:
        """Return the sum of the weights' regularisers."""
        penalties = [tf.zeros((), self.model.dtype)]
        for variable, value in zip(self.model.trainable, trainable, strict=True):
            if variable.regularizer is not None:
                penalties.append(variable.regularizer(value))
        return losses.add_losses(penalties) / replicas.count()
