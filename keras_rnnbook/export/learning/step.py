"""`OnlineLearner.learn` inside a trace: the learner's own parts, taken hop by hop."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import T, Tensors
from keras_rnnbook.engines import (
    StaticUnrollPolicy,
    UnrollInputs,
    UnrollPolicy,
    unrolls,
    use_policy,
)
from keras_rnnbook.export.ids import embeddings, id_checking_copier
from keras_rnnbook.export.learning.arrays import Traced, tensor
from keras_rnnbook.export.learning.lowering import standard_operations
from keras_rnnbook.export.learning.state import Held
from keras_rnnbook.gradients import RTRL, PureModel
from keras_rnnbook.graph import Batch, reading
from keras_rnnbook.graph.timing import Timing
from keras_rnnbook.online.learner import OnlineLearner, opened
from keras_rnnbook.online.program import learned, predicted, summary_targets
from keras_rnnbook.online.windows import Position
from keras_rnnbook.ops import (
    ensure_shapes_like,
    flatten,
    map_tensors,
    masks,
    scan,
    swap_batch_time,
    unflatten,
)
from keras_rnnbook.training import TrainState, UpdateStep


class _Untaped(UnrollPolicy):
    """No file can hold the gradient of a loop."""

    def select_unroll(self, job: UnrollInputs) -> unrolls.UnrollFn:
        return (
            StaticUnrollPolicy().select_unroll(job)
            if _compat.tape_is_recording()
            else super().select_unroll(job)
        )


class LearningStep:
    """It takes over the feed of a twin, which is of no other use afterwards."""

    def __init__(self, twin: OnlineLearner, rows: int) -> None:
        with opened(twin) as (windows, self._feed):
            self.pure, self.period, self._late = windows.pure, windows.period, windows.delay > 0
        self.objective, self._rows = windows.step.objective, rows
        # In blocks of one step it is the same gradient, and has no loop under a tape.
        method = twin.model.gradient
        method = replace(method, block=1) if isinstance(method, RTRL) else method
        varies = not all(x.is_sequence for x in self.pure.graph.inputs)
        objective = self.objective._replace(model=self.pure.hop_by_hop() if varies else self.pure)
        self._update = UpdateStep(twin.model, objective, skip_non_finite=True, method=method)
        self._predictor = self.pure
        if embeddings(model := twin.model):  # Every step is predicted before it is learned.
            self._predictor = PureModel(
                model, self.pure.purpose, substitution=id_checking_copier(model)
            )
        self._values = [x.numpy() for x in self.pure.read_weights()]

    def __call__(self, inputs: Tensors, targets: Tensors, start: Held) -> tuple[Tensors, Held]:
        """A chunk's predictions, with zeros in the warm-up, and what is held after it."""
        pure, signals = self.pure, self.pure.graph.outputs
        chunk, changing = pure.make_batch(inputs, None), self._changing(start)
        with use_policy(_Untaped(portable=True)), standard_operations():
            last = self._last_steps(chunk, start) if pure.has_summaries else None
            spread = list(map(partial(self._spread, last), self.objective.terms, targets))
            final = None if last is None else masks.last_step_mask(tf.ones_like(last))

            def body(carry: Any, hop: Batch, ends: tf.Tensor | None) -> tuple[Any, Tensors]:
                held, closing, outputs = self._hop(self._with(start, carry[0]), hop, carry[1], ends)
                return (self._changing(held), closing), outputs

            (after, _), outputs = self._by_hop(
                body,
                (changing, tf.constant(False)),
                chunk._replace(targets=spread),
                final,
                [y.dtype for y in signals],
            )
        outputs = [
            pure.clock.unfold(y, signal.timing)
            if signal.is_sequence
            else masks.first_valid_step(y, last)
            for signal, y in zip(signals, outputs, strict=True)
        ]
        return outputs, self._with(start, after)

    def _hop(
        self, held: Held, hop: Batch, closing: tf.Tensor, final: tf.Tensor | None
    ) -> tuple[Held, tf.Tensor, Tensors]:
        pure, feed, position = self.pure, self._feed, held.position
        arrival = feed.arrival(present := self._present(held.feed, hop))
        present, due = present.map(tensor)._replace(targets=()), arrival.due.map(tensor)
        weights = self._all(held.weights)
        outputs, state = predicted(self._predictor, weights, present, position.state)
        outputs = list(map(tf.identity, outputs))
        for place, output in feed.outputs.items():
            y: Any = Traced(outputs[output.index])
            outputs[output.index] = tensor(output.in_units(y, arrival.reads[place]), y.dtype)
        timings = [
            y.timing if y.is_sequence else Timing(pure.clock.hop) for y in pure.graph.outputs
        ]
        outputs = list(map(pure.clock.unfold, outputs, timings))
        outputs = pure.hide_warm_up(outputs, present, pure.hops_seen(position.state), cut=False)
        outputs = list(map(pure.clock.fold, outputs, timings))

        window, full = self._window(position, due), position.count + 1 == self.period
        # As in `Windows.advance`, a target without a time axis ends the window with its chunk.
        for y in summary_targets(self.objective, due):
            closing |= ~tf.reduce_all(tf.math.is_nan(y))
        full = full if final is None else full | (closing & final[0, 0])
        waiting = window.map(lambda x: x[:, :-1])
        count = tf.where(full, tf.zeros_like(position.count), position.count + 1)
        position = position._replace(state=state, waiting=waiting, count=count)
        memory = {
            name: x if isinstance(x, np.ndarray) else x.value
            for name, x in feed.conditioning().items()
        }
        held = held._replace(position=position, feed=memory)
        return self._learn(held, window, full & tf.reduce_any(window.mask)), closing, outputs

    def _present(self, memory: dict[str, Any], hop: Batch) -> Batch:
        """The hop as the model takes it. The feed moves on from `memory`."""
        feed = self._feed
        feed.restore_conditioning(
            map_tensors(lambda x: Traced(x) if tf.is_tensor(x) else x, memory)
        )
        hop = hop.map(Traced)
        inputs = _raw(hop.inputs, feed.inputs.readings)
        targets = _raw(hop.targets, feed.raw_targets)
        feed.inputs, present, _ = feed.inputs(hop._replace(inputs=inputs, targets=targets))
        return reading.mask_hops(self.pure, present, reading.nonfinite_steps(self.pure, present))

    def _window(self, position: Position, due: Batch) -> Batch:
        """The steps that wait, the new one, and then masked ones without a target."""
        if self.period == 1:
            return due
        at = tf.range(self.period, dtype=position.count.dtype)[None]

        def placed(waiting: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
            return masks.select(at < position.count, tf.concat([waiting, new], 1), new)

        window, within = position.waiting.map(placed, due), at <= position.count
        return window._replace(
            masks=map_tensors(partial(masks.select, within), window.masks),
            targets=[masks.select(within, y, tf.constant(np.nan, y.dtype)) for y in window.targets],
        )

    def _learn(self, held: Held, window: Batch, wanted: tf.Tensor) -> Held:
        position = held.position
        before = held.weights, held.optimizer, position.carry, position.usual, position.state

        def update() -> Tensors:
            state = TrainState(
                self._all(held.weights), held.optimizer, position.carry, update_stats=position.usual
            )
            after, _ = learned(self._update, state, _filled(window))
            ahead = position.state if self._late else after.carry.state
            weights = self.pure.select_trainable(after.weights)
            new = weights, after.optimizer, after.carry, after.update_stats, ahead
            return list(map(tf.identity, flatten(new)))

        flat = tf.cond(wanted, update, lambda: list(map(tf.identity, flatten(before))))
        weights, optimizer, carry, usual, state = ensure_shapes_like(
            unflatten(before, flat), before
        )
        position = position._replace(carry=carry, usual=usual, state=state)
        return Held(position, weights, optimizer, held.feed)

    def _last_steps(self, chunk: Batch, start: Held) -> tf.Tensor:
        """They depend on which steps the feed lets through, so that is run ahead."""

        def body(carry: Tensors, hop: Batch, _: None) -> tuple[Tensors, Tensors]:
            present = self._present(self._with(start.feed, carry), hop).map(tensor)
            memory = {k: tensor(x) for k, x in self._feed.conditioning().items()}
            after = [memory[k] for k, x in sorted(start.feed.items()) if tf.is_tensor(x)]
            return after, [*present.inputs, present.step_mask]

        dtypes = [*(x.dtype for x in self.pure.graph.inputs), tf.bool]
        _, (*inputs, valid) = self._by_hop(body, self._changing(start.feed), chunk, None, dtypes)
        timed = [valid if x.is_sequence else None for x in self.pure.graph.inputs]
        return self.pure.last_steps(Batch(inputs, timed).zero_masked_inputs())

    def _by_hop(
        self, body: Callable[..., Any], carry: T, chunk: Batch, flags: Any, dtypes: list[Any]
    ) -> tuple[T, Tensors]:
        signals, clock = self.pure.graph.inputs, self.pure.clock
        valid = tf.ones((self._rows, 1, clock.hop)[: 2 + (clock.hop > 1)], tf.bool)
        timed = [x if s.is_sequence else None for s, x in zip(signals, chunk.inputs, strict=True)]

        def step(carry: T, row: Any) -> tuple[T, Tensors]:
            xs, ys, flag = map_tensors(
                lambda x: tf.ensure_shape(x, [self._rows, *x.shape[1:]])[:, None], row
            )
            xs = [whole if x is None else x for x, whole in zip(xs, chunk.inputs, strict=True)]
            hop = Batch(xs, [valid if s.is_sequence else None for s in signals], targets=ys)
            carry, results = body(carry, hop, flag)
            return carry, [tf.squeeze(y, 1) for y in results]

        rows = timed, list(chunk.targets), flags
        if flatten(timed)[0].shape[1] == 1:
            carry, results = step(carry, map_tensors(lambda x: tf.squeeze(x, 1), rows))
            return carry, [y[:, None] for y in results]
        carry, stacks = scan(step, carry, map_tensors(swap_batch_time, rows), dtypes)
        return carry, list(map(swap_batch_time, stacks))

    def _spread(self, last: tf.Tensor, term: _compat.LossTerm, y: tf.Tensor) -> tf.Tensor:
        """A target as a batch holds it."""
        signal = self.pure.graph.outputs[term.output]
        y = y[..., None] if y.shape.rank < len(signal.shape) else y
        if signal.is_sequence:
            return self.pure.clock.fold(y, signal.timing)
        return masks.select(last, y[:, None], tf.constant(np.nan, y.dtype))

    def _all(self, weights: Tensors) -> Tensors:
        """With the frozen ones."""
        own = dict(zip(map(id, self.pure.trainable), weights, strict=True))
        pairs = zip(self.pure.variables, self._values, strict=True)
        return [own[id(v)] if id(v) in own else tf.constant(x) for v, x in pairs]

    @staticmethod
    def _changing(held: object) -> Tensors:
        return [x for x in flatten(held) if tf.is_tensor(x) and x.shape.num_elements()]

    @staticmethod
    def _with(held: T, changed: Tensors) -> T:
        new = iter(changed)
        return map_tensors(lambda x: next(new) if tf.is_tensor(x) else x, held)


def _raw(arrays: Sequence[Traced], places: Collection[int]) -> list[Traced]:
    return [x.astype(float) if i in places else x for i, x in enumerate(arrays)]


def _filled(window: Batch) -> Batch:
    """As `Batch.fill_masked_inputs` does for arrays."""
    if (size := window.mask.shape.num_elements()) == 1:  # Then all is valid, and no step need ask.
        return window._replace(masks=map_tensors(tf.ones_like, window.masks))

    def fill(x: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
        donor = masks.first_valid_step(
            tf.reshape(x, [1, size, *x.shape[2:]]), tf.reshape(window.mask, [1, -1])
        )
        finite = tf.math.is_finite(x) if mask is None and x.dtype.is_floating else mask
        return masks.select(finite, x, donor[None])

    return window._replace(inputs=list(map(fill, window.inputs, window.masks)))
