"""The learner's step: one pure function that predicts a chunk and then learns from it.

`advance` says what happens to a chunk. `OnlineLearner` compiles it for blocks of many hops, and an
exported file runs it hop by hop, through `__call__`.

It touches no variable but the random generators of dropout. The exceptions are optimisers that need
real variables: a user's own class, a wrapper, and one that accumulates or averages.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import keras
import tensorflow as tf

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Mask, T, Tensors, Values
from keras_rnnbook.gradients import PureModel
from keras_rnnbook.graph import Chunk, Input, NamedState, StepFunction
from keras_rnnbook.graph.step import timing_of
from keras_rnnbook.online.learning.feed import Feed
from keras_rnnbook.online.learning.options import LearnerOptions
from keras_rnnbook.online.learning.state import LearnerState, fresh_state
from keras_rnnbook.online.learning.time_steps import Steps, hold_early_targets, nan_unless
from keras_rnnbook.online.learning.windows import WindowLoop, WindowState, summary_targets
from keras_rnnbook.online.named_state import from_names, to_names
from keras_rnnbook.ops import accumulation_dtype, flatten, map_tensors, masks, scan, swap_batch_time
from keras_rnnbook.training import TrainState, UpdateStats, UpdateStep, target_format

# From hop to hop: the state, and whether the chunk has had a target without a time axis.
_Carried = tuple[NamedState, tf.Tensor]


class StepResult(NamedTuple):
    """What `advance` gives besides the state. Each tensor is `(batch, time, ...)`."""

    outputs: Tensors  # the predictions, in the user's units, with zeros in the warm-up
    past_warm_up: Tensors  # for each output that has a warm-up
    real_targets: Tensors  # for each measured output, with NaN where none is to be scored
    has_statistics: Tensors  # for each standardised target
    input_events: Tensors  # the guard's, for each preprocessed input
    target_events: Tensors
    nonfinite_steps: Tensors  # one tensor of flags, for the input steps that were skipped


class StepCounts(NamedTuple):
    """What `advance` has counted, each as a scalar."""

    nonfinite_updates: tf.Tensor
    diverging_updates: tf.Tensor
    discarded_values: tf.Tensor  # targets that gave no loss, as their time step also held a NaN
    summary_targets: tf.Tensor  # values of the targets of outputs without a time axis


class LearnerStep(StepFunction):
    """The step function of a learner. Its chunk holds the model's inputs and then the targets.

    The trainable weights are part of its state, so its `weights` are just the frozen ones.

    Args:
        update: The update step, which holds the model, the losses and the optimiser.
        feed: The preprocessing of the inputs and the targets.
        options: The learner's settings.
        batch_size: The number of streams, which share the weights.
        length: The fixed length of a chunk in input time steps, or None to leave it free.
        predictor: See `WindowLoop`.
    """

    summarizes_each_chunk = True
    propagates_nan = False

    def __init__(
        self,
        update: UpdateStep,
        feed: Feed,
        options: LearnerOptions,
        batch_size: int,
        length: int | None = None,
        predictor: PureModel | None = None,
    ) -> None:
        self.model = model = update.model
        self.update = update
        self.feed = feed
        self.batch_size = batch_size
        self.hop = model.clock.hop
        self.latency = model.latency
        self.window_size = model.clock.hops(options.update_every)
        self._options = options
        self._windows = WindowLoop(update, self.window_size, options.delay > 0, predictor)

        trainable = set(map(id, model.trainable))
        self.variables = [v for v in model.variables if id(v) not in trainable]
        self.inputs = self._describe_inputs(length)
        self.outputs = {
            _checks.unique_name(name, self.inputs): timing_of(signal)
            for name, signal in zip(model.graph.output_names, model.graph.outputs, strict=True)
        }

    def advance(
        self,
        weights: Values,
        state: LearnerState,
        chunk: Steps,
        length: tf.Tensor | None,
        had_summary_target: tf.Tensor,
        is_last: tf.Tensor,
    ) -> tuple[LearnerState, StepResult, StepCounts]:
        """Predict a block of a chunk's hops, and learn from them.

        Args:
            weights: The values of the frozen weights.
            state: The state after the block before.
            chunk: The block's raw inputs and targets. Its length is known in the trace.
            length: How many of its hops count, if the rest is masked padding.
            had_summary_target: Whether an earlier block of this chunk had a target for an output
                without a time axis. Such a target closes the window at the chunk's end.
            is_last: Whether this block ends the chunk.
        """
        hops = chunk.mask.shape[1] if length is None else length

        # 1. Guard and standardise the inputs.
        input_states, inputs = self.feed.prepare_inputs(state.inputs, chunk, length)
        present = inputs.steps._replace(targets=[])

        # 2. Pair the targets with the time steps to which they belong, which came `delay` earlier.
        #    Those of an output that looks ahead then wait for it.
        due, delayed = _delay(state.delayed, inputs.steps, hops)
        due, early_targets = hold_early_targets(self.update.objective, state.early_targets, due)

        # 3. Guard and standardise the targets.
        due = self._drop_warm_up_targets(due, state)
        target_states, targets = self.feed.prepare_targets(state.targets, due, length)
        due = targets.steps
        summary_target_count = _count_numbers(summary_targets(self.update.objective, due))

        # 4. Predict each time step, and update the weights after each whole window.
        closes = is_last & (had_summary_target | (summary_target_count > 0))
        hidden = [state.hidden[name] for name in self.model.state_specs]
        train = self.train_state(weights, state)
        before = WindowState(train, hidden, state.waiting, state.waiting_count)
        after, learned = self._windows(before, present, due, hops, closes)

        # 5. Bring the predictions back to the user's units.
        outputs = [tf.ensure_shape(y, [*chunk.mask.shape, *y.shape[2:]]) for y in learned.outputs]
        outputs = self.feed.restore_units(outputs, targets.readings)
        outputs, past_warm_up = self._hide_warm_up(outputs, present, hidden)

        state = LearnerState(
            hidden=dict(zip(self.model.state_specs, after.hidden, strict=True)),
            carry=after.train.carry,
            weights=self.model.select_trainable(after.train.weights),
            optimizer=after.train.optimizer,
            update_stats=list(after.train.update_stats),
            waiting=after.waiting,
            waiting_count=after.waiting_count,
            delayed=delayed,
            inputs=input_states,
            targets=target_states,
            early_targets=early_targets,
        )
        readings = targets.readings.values()
        result = StepResult(
            outputs=outputs,
            past_warm_up=past_warm_up,
            real_targets=targets.real,
            has_statistics=[x.has_statistics for x in readings if x.has_statistics is not None],
            input_events=inputs.events,
            target_events=[x.events for x in readings],
            nonfinite_steps=[inputs.nonfinite],
        )
        counts = StepCounts(
            learned.nonfinite_updates,
            learned.diverging_updates,
            self._count_discarded_values(due),
            summary_target_count,
        )
        return state, result, counts

    def __call__(
        self, weights: Sequence[tf.Tensor], state: NamedState, chunk: Chunk
    ) -> tuple[NamedState, Tensors]:
        frozen = [tf.convert_to_tensor(weight) for weight in weights]
        start = from_names(self._state_specs, state)
        steps, last_steps = self._read_chunk(frozen, start, chunk)
        signals = self.model.graph.outputs
        dtypes = [y.dtype for y in signals]

        def run_hop(carried: _Carried, hop: tuple[Steps, tf.Tensor]) -> tuple[_Carried, Tensors]:
            named, had_summary_target = carried
            state = from_names(start, named)
            steps, is_last = hop
            state, result, counts = self.advance(
                frozen, state, steps, None, had_summary_target, is_last[0, 0]
            )
            had_summary_target |= counts.summary_targets > 0
            return (to_names(state), had_summary_target), list(map(tf.cast, result.outputs, dtypes))

        is_last = masks.last_step_mask(tf.ones_like(steps.mask))
        carried = to_names(start), tf.constant(False)
        (end, _), by_hop = _scan_hops(run_hop, carried, (steps, is_last), self.batch_size, dtypes)
        outputs = []
        for signal, y in zip(signals, by_hop, strict=True):
            if signal.is_sequence:
                outputs.append(self.model.clock.unfold(y, signal.timing))
            else:
                outputs.append(masks.first_valid_step(y, last_steps))
        return {name: end[name] for name in self.state}, outputs

    @cached_property
    def state(self) -> dict[str, tf.TensorSpec]:  # type: ignore[override]
        return to_names(self._state_specs)

    def initial_state(self, batch_size: int) -> NamedState:
        """Return the state of a new learner, with the variables' present values."""
        return map_tensors(tf.convert_to_tensor, to_names(self._initial_state(batch_size)))

    def train_state(self, frozen: Values, state: LearnerState) -> TrainState:
        """Return the part of the state that the update step takes."""
        values = dict(zip(map(id, self.variables), frozen, strict=True))
        values |= zip(map(id, self.model.trainable), state.weights, strict=True)
        return TrainState(
            weights=[values[id(variable)] for variable in self.model.variables],
            optimizer=state.optimizer,
            carry=state.carry,
            update_stats=UpdateStats(*state.update_stats) if state.update_stats else (),
        )

    def _initial_state(self, batch_size: int) -> LearnerState:
        weights, optimizer = self.update.read_variables()
        state = fresh_state(self.update, self.feed, self._options, batch_size)
        return state._replace(weights=self.model.select_trainable(weights), optimizer=optimizer)

    @cached_property
    def _state_specs(self) -> LearnerState:
        with tf.init_scope():
            state = self._initial_state(self.batch_size)
        return map_tensors(lambda x: tf.TensorSpec(x.shape, x.dtype), state)

    def _read_chunk(self, frozen: Values, state: LearnerState, chunk: Chunk) -> tuple[Steps, Mask]:
        """Lay a chunk out by hops. Also flag where outputs without a time axis are scored."""
        model = self.model
        signals = model.graph.inputs
        batch = model.make_batch(chunk.inputs[: len(signals)], chunk.mask)
        sequence = batch.inputs[signals.index(model.sequence_inputs[0])]
        size = keras.ops.shape(sequence)[:2]
        mask = tf.ones(size, tf.bool) if chunk.mask is None else batch.mask
        inputs = [
            x if signal.is_sequence else tf.tile(x, [1, size[1], *[1] * (x.shape.rank - 2)])
            for signal, x in zip(signals, batch.inputs, strict=True)
        ]
        steps = Steps(inputs, mask, [])

        last_steps = None
        if not all(y.is_sequence for y in model.graph.outputs):
            # They depend on which time steps the guard lets through, so that is run ahead.
            _, prepared = self.feed.prepare_inputs(state.inputs, steps, None)
            weights = self.train_state(frozen, state).weights
            with _compat.StatelessScope(list(zip(model.variables, weights, strict=True))):
                last_steps = model.last_steps(prepared.steps.to_batch(model).zero_masked_inputs())

        targets = []
        for term, y in zip(self.update.objective.terms, chunk.inputs[len(signals) :], strict=True):
            signal = model.graph.outputs[term.output]
            if y.shape.rank < len(signal.shape):  # class ids
                y = y[..., None]
            if signal.is_sequence:
                targets.append(model.clock.fold(y, signal.timing))
            else:
                targets.append(nan_unless(last_steps, y[:, None]))
        return steps._replace(targets=targets), last_steps

    def _hide_warm_up(
        self, outputs: Tensors, present: Steps, hidden: Tensors
    ) -> tuple[Tensors, Tensors]:
        """Return the outputs with zeros in their warm-up, and flags for what comes after it."""
        model = self.model
        outputs = list(outputs)
        all_flags = []
        for i, signal in enumerate(model.graph.outputs):
            if signal.is_sequence and signal.timing.warm_up:
                flags = model.past_warm_up(present.to_batch(model), signal, model.hops_seen(hidden))
                all_flags.append(model.clock.fold(flags, signal.timing))
                outputs[i] = masks.select(all_flags[-1], outputs[i])
        return outputs, all_flags

    def _drop_warm_up_targets(self, due: Steps, state: LearnerState) -> Steps:
        """Drop the targets of outputs that the model does not give, so that they scale nothing."""
        model = self.model
        hops_seen = model.hops_seen(state.carry.state)
        if hops_seen is None:
            return due
        if state.waiting is not None:  # The carry has not read the time steps that wait.
            size = self.window_size - 1
            waiting = state.waiting.keep(tf.range(size)[None] >= size - state.waiting_count)
            batch = model.input_masking.add_model_masks(waiting.to_batch(model))
            hops_seen = model.clock.count_hops(hops_seen, batch.mask)
        targets = list(due.targets)
        for i, term in enumerate(self.update.objective.terms):
            signal = model.graph.outputs[term.output]
            if signal.is_sequence and signal.timing.warm_up:
                flags = model.past_warm_up(due.to_batch(model), signal, hops_seen)
                targets[i] = nan_unless(model.clock.fold(flags, signal.timing), targets[i])
        return due._replace(targets=targets)

    def _count_discarded_values(self, due: Steps) -> tf.Tensor:
        count = tf.constant(0)
        for term, y in zip(self.update.objective.terms, due.targets, strict=True):
            if not term.by_value and y.shape.rank > 2:
                is_missing = tf.math.is_nan(y)
                is_beside_missing = ~is_missing & tf.reduce_any(is_missing, -1, keepdims=True)
                count += tf.reduce_sum(
                    tf.cast(masks.intersect(due.mask, is_beside_missing), tf.int32)
                )
        return count

    def _describe_inputs(self, length: int | None) -> dict[str, Input]:
        graph = self.model.graph
        inputs = {
            name: Input(signal.spec(self.batch_size, length), timing_of(signal))
            for name, signal in zip(graph.input_names, graph.inputs, strict=True)
        }
        for term in self.update.objective.terms:
            signal = graph.outputs[term.output]
            shape = signal.spec(self.batch_size, length).shape
            if target_format(term.loss, signal).drops_last_axis:
                shape = shape[:-1]
            name = (
                "target" if len(graph.outputs) == 1 else f"target_{graph.output_names[term.output]}"
            )
            spec = tf.TensorSpec(shape, accumulation_dtype(signal.dtype))
            inputs[_checks.unique_name(name, inputs)] = Input(spec, timing_of(signal))
        return inputs


def _delay(
    buffer: Steps | None, steps: Steps, length: tf.Tensor | int
) -> tuple[Steps, Steps | None]:
    """Return the targets with the earlier inputs that they belong to, and the next buffer."""
    if buffer is None:
        return steps, None
    capacity = steps.mask.shape[1]
    sequence = buffer.followed_by(steps._replace(targets=[]))
    due = sequence.between(0, capacity)._replace(targets=steps.targets)
    due = due.keep(due.mask & (tf.range(capacity)[None] < length))
    return due, sequence.take(length, buffer.mask.shape[1])


def _count_numbers(tensors: Tensors) -> tf.Tensor:
    """Return how many of their entries are not NaN."""
    counts = [tf.reduce_sum(tf.cast(~tf.math.is_nan(x), tf.int32)) for x in tensors]
    return sum(counts, tf.constant(0))


def _scan_hops(
    body: Callable[[_Carried, T], tuple[_Carried, Tensors]],
    carried: _Carried,
    sequences: T,
    batch_size: int,
    dtypes: list[tf.DType],
) -> tuple[_Carried, Tensors]:
    """Run `body` on each `(batch, 1, ...)` of some sequences, and join its results along time."""
    if flatten(sequences)[0].shape[1] == 1:
        return body(carried, sequences)

    def add_time_axis(x: tf.Tensor) -> tf.Tensor:
        return tf.ensure_shape(x, [batch_size, *x.shape[1:]])[:, None]

    def run(carried: _Carried, hop: T) -> tuple[_Carried, Tensors]:
        carried, results = body(carried, map_tensors(add_time_axis, hop))
        return carried, [tf.squeeze(y, 1) for y in results]

    carried, stacks = scan(run, carried, map_tensors(swap_batch_time, sequences), dtypes)
    return carried, [swap_batch_time(y) for y in stacks]
