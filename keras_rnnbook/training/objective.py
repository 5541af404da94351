"""The whole loss as a sum over windows: compiled losses, activity penalties, weight penalties."""

from collections.abc import Iterator
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import State, Tensors, Values
from keras_rnnbook.gradients import GradientSums, LossSum, PureModel
from keras_rnnbook.graph import Batch, ChunkResult, Signal
from keras_rnnbook.ops import add_nested, densify_gradients, map_tensors, masks
from keras_rnnbook.training import losses, replicas
from keras_rnnbook.training.target_formats import target_format


class Objective(NamedTuple):
    """Its parts are the compiled losses, and then the model's activity penalties."""

    model: PureModel
    terms: list[_compat.LossTerm]

    def scores(self, computed: ChunkResult, window: Batch) -> list[LossSum]:
        dtype, scores = self.model.dtype, []
        for term, y, weight in zip_longest(self.terms, window.targets, window.sample_weights):
            signal, output = self.model.graph.outputs[term.output], computed.outputs[term.output]
            if not signal.is_sequence:
                y, weight = map_tensors(
                    partial(masks.first_valid_step, mask=window.last_steps[signal.phase]),
                    (y, weight),
                )
            else:
                y, weight = (self._unfolded(x, signal) for x in (y, weight))
            if (
                y.shape.rank == output.shape.rank
                and target_format(term.loss, signal).drops_last_axis
            ):
                y = y[..., 0]
            scored = masks.intersect(
                self._scored(signal, window, computed), _compat.get_mask(output)
            )
            scores.append(losses.score(term, y, output, scored, weight))
        for signal, penalty in self.model.penalties:
            output = tf.cast(computed.tensors[signal], dtype)
            valid = masks.select(_compat.get_mask(computed.tensors[signal]), output)
            total = penalty(masks.select(self._scored(signal, window, computed), valid))
            scores.append(LossSum(total, 0))
        return map_tensors(lambda x: tf.cast(x, dtype), scores)

    def steps_of(self, place: int, output: tf.Tensor, window: Batch, state: State) -> Tensors:
        """A window's targets, outputs and weights along time. `state` is that at its start."""
        model, i = self.model, [term.output for term in self.terms].index(place)
        signal = model.graph.outputs[place]
        output = _compat.map_with_mask(output, partial(model.clock.unfold, timing=signal.timing))
        valid = masks.intersect(
            model.mask_of(window, signal, model.hops_seen(state)), _compat.get_mask(output)
        )
        y, weight = (self._unfolded(x[i], signal) for x in (window.targets, window.sample_weights))
        return [y, _compat.replace_mask(output, valid), weight]

    def gradients(
        self, values: Values, sums: GradientSums, rows: tf.Tensor, scale: tf.Tensor, to: tf.Tensor
    ) -> Tensors:
        """This replica's share of the whole loss's gradient, from one scale to another."""
        weights = self.model.select_trainable(values)
        with tf.GradientTape() as tape:
            tape.watch(weights)
            penalty = self._weight_penalty(weights) * to
        total = densify_gradients(tape.gradient(penalty, weights), weights)
        for own, (share, weight) in zip(
            sums.gradients, self._factors(sums.scores, rows), strict=True
        ):
            factor = share * weight * (to / scale)
            total = add_nested(total, [d * tf.cast(factor, d.dtype) for d in own])
        return total

    def loss(self, scores: list[LossSum], rows: tf.Tensor) -> tf.Tensor:
        """That of some steps, without the weight penalties."""
        pairs = zip(scores, self._factors(scores, rows), strict=True)
        return tf.add_n([score.total * share * weight for score, (share, weight) in pairs])

    def report(self, values: Values, scores: list[LossSum], rows: tf.Tensor) -> tf.Tensor:
        """This replica's share of the whole loss. Each compiled one goes to its tracker."""
        factors = self._factors(scores, rows)
        for score, (share, _), term in zip_longest(scores, factors, self.terms):
            losses.track(term and term.tracker, score.total * share, rows)
        return self._weight_penalty(self.model.select_trainable(values)) + self.loss(scores, rows)

    def wrong_classes(self, scores: list[LossSum]) -> Iterator[tuple[Signal, tf.Tensor]]:
        """For a class out of range XLA gives a loss of NaN, where TensorFlow would raise."""
        for term, (total, _) in zip(self.terms, scores, strict=False):
            if target_format(term.loss, self.model.graph.outputs[term.output]).is_class_id:
                yield self.model.graph.outputs[term.output], tf.math.is_nan(replicas.total(total))

    def _unfolded(self, x: tf.Tensor | None, signal: Signal) -> tf.Tensor | None:
        """A weight for each row has no steps within a hop."""
        rate = self.model.clock.steps_per_hop(signal.timing)
        if x is not None and x.shape.rank == 2 and rate > 1:
            return tf.repeat(x, rate, axis=1)
        return self.model.clock.unfold(x, signal.timing)

    def _scored(self, signal: Signal, window: Batch, computed: ChunkResult) -> tf.Tensor:
        """The steps at which a signal counts; or if it has no time axis, the rows."""
        if signal.is_sequence:
            return self.model.mask_of(window, signal, computed.hops_seen)
        return tf.reduce_any(window.last_steps[signal.phase], axis=1)

    def _factors(self, scores: list[LossSum], rows: tf.Tensor) -> Iterator[tuple[tf.Tensor, float]]:
        """For each part, what makes its total into a loss, and that loss's weight."""
        for (_, count), term in zip_longest(scores, self.terms):
            share = losses.share(term and term.loss, replicas.total(count))
            yield (
                (share, term.weight)
                if term
                else (_compat.scale_activity_penalty(share, replicas.total(rows)), 1)
            )

    def _weight_penalty(self, weights: Values) -> tf.Tensor:
        pairs = zip(self.model.trainable, weights, strict=True)
        penalties = [v.regularizer(x) for v, x in pairs if v.regularizer is not None]
        return losses.total([tf.zeros((), self.model.dtype), *penalties]) / replicas.count()
