"""The learner's compiled loop: the update step, window after window."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Arrays, State, Tensors, Values
from keras_rnnbook.engines import use_policy
from keras_rnnbook.gradients import Carry, PureModel
from keras_rnnbook.graph import Batch, Signal, reading
from keras_rnnbook.ops import (
    accumulation_dtype,
    join_time,
    map_tensors,
    masks,
    partition,
    scan,
    split_time,
)
from keras_rnnbook.training import (
    Objective,
    TrainState,
    UpdateResult,
    UpdateStats,
    UpdateStep,
    keep_finite_carry,
    target_format,
)

# One call takes as many whole windows as fit in this many steps, and at least one.
_STEPS = 64


class Progress(NamedTuple):
    """What passes from window to window, besides the weights and the optimiser."""

    carry: Carry  # of the steps that have been learned from
    ahead: State  # of those that have been predicted, if targets are late
    usual: Sequence[tf.Tensor]  # if updates are judged

    def flat(self) -> Tensors:
        return [*self.carry.state, *self.carry.influence, *self.ahead, *self.usual]


class Program:
    """Always runs on arrays of one length, so that chunking cannot change even the rounding.

    If targets are `late`, a batch has each row twice: first the earlier steps to which its
    targets belong, and in its second half the present ones, which are only predicted.
    """

    def __init__(
        self, step: UpdateStep, period: int, late: bool, example: Batch, progress: Progress
    ) -> None:
        self._step, self._period, self._late = step, period, late
        self._capacity = max(_STEPS // period, 1) * period
        given = example.padded_slice(0, len(example.mask), 0, self._capacity), np.int32(0), progress
        specs = map_tensors(lambda x: tf.TensorSpec(x.shape, x.dtype), given)
        self._run = _compat.trace_flat(self._windows, specs, step.model.use_xla)

    def __call__(self, batch: Batch, progress: Progress) -> tuple[Progress, Arrays, np.ndarray]:
        """Runs windows, of which the last may be short. Counts the unsound and the diverging."""
        (rows, steps), pieces, mishaps = batch.mask.shape, [], np.zeros(2, int)
        sizes = list(map(len, [*progress.carry, *progress[1:]]))
        for start in range(0, steps, self._capacity):
            size = min(self._capacity, steps - start)
            part = batch if size == steps else batch.map(itemgetter(np.s_[:, start : start + size]))
            given = part.fill_masked_inputs().padded_slice(0, rows, 0, self._capacity).flatten()
            count = np.array(-(-size // self._period), np.int32)
            *flat, counts = self._run(*given, count, *progress.flat())
            state, influence, ahead, usual, outputs = partition(flat, [*sizes, len(flat)])
            if part.mask.any():  # If not, it has run on inputs that the model may not take.
                progress = Progress(Carry(state, influence), ahead, usual)
                mishaps += counts.numpy()
            pieces.append([y.numpy()[:, :size] for y in outputs])
        return progress, joined(pieces), mishaps

    def _windows(
        self, batch: Batch, count: tf.Tensor, progress: Progress
    ) -> tuple[Progress, Tensors, tf.Tensor]:
        usual = UpdateStats(*progress.usual) if progress.usual else ()
        start = (
            TrainState(*self._step.read_variables(), progress.carry, update_stats=usual),
            progress.ahead,
        )
        windows = batch.map(lambda x: split_time(x, self._period))
        dtypes = [tf.int32, *(y.dtype for y in self._step.model.graph.outputs)]
        with use_policy(self._step.model.unroll_policy):
            end, (mishaps, *outputs) = scan(self._window, start, windows, dtypes, length=count)
        state, ahead = end
        self._step.write_variables(state)
        progress = Progress(state.carry, ahead, state.update_stats)
        return progress, list(map(join_time, outputs)), tf.reduce_sum(mishaps, 0)

    def _window(
        self, start: tuple[TrainState, State], both: Batch
    ) -> tuple[tuple[TrainState, State], Tensors]:
        (before, ahead), model = start, self._step.model
        rows, window, present = both.mask.shape[0] // (1 + self._late), both, both
        if self._late:
            window, present = both.map(lambda x: x[:rows]), both.map(lambda x: x[rows:])
        after, (outputs, _, _, sound, diverged) = learned(self._step, before, window)
        if self._late:
            outputs, ahead = predicted(model, before.weights, present, ahead)
        elif model.noises or model.random_rules or model.has_feedthrough():
            outputs, _ = predicted(model, before.weights, present, before.carry.state)
        return (after, ahead), [tf.cast([~sound, diverged], tf.int32), *outputs]


def learned(step: UpdateStep, before: TrainState, window: Batch) -> tuple[TrainState, UpdateResult]:
    """The update for one window of a stream, in Python and in a file."""
    rows, steps = window.mask.shape
    # Noise that holds for a sequence is drawn for each window, as a stream never ends.
    draws = step.model.sample_noise(rows, steps)
    draws = map_tensors(lambda x: tf.repeat(x, steps // x.shape[1], axis=1), draws)
    # An output without a time axis is scored where it has a target, or else at the window's end.
    last = masks.last_step_mask(window.mask) & window.mask
    for y in summary_targets(step.objective, window):
        given = ~tf.reduce_all(tf.math.is_nan(y), axis=list(range(2, y.shape.rank)))
        last = masks.select(tf.reduce_any(given, axis=1), given, last)
    return step(before, window._replace(noise=draws, last_steps=[last]), rows, steps)


def predicted(
    model: PureModel, weights: Values, present: Batch, state: State
) -> tuple[Tensors, State]:
    """The outputs without training noise, as a batch holds them, and a finite next state."""
    rows, steps = present.mask.shape
    clean = model.apply(weights, present.zero_masked_inputs(), state, training=False)
    after, _ = keep_finite_carry(Carry(state, []), Carry(clean.state, []), rows)
    return model.fold_outputs(clean.outputs, steps), after.state


def blank_batch(objective: Objective, rows: int, hops: int) -> Batch:
    """Masked steps without a target."""
    model, targets = objective.model, []

    def full(signal: Signal, value: float, dtype: Any, last: int | None = None) -> np.ndarray:
        rate = model.clock.steps_per_hop(signal.timing) if signal.is_sequence else 1
        shape = (rows, hops, rate)[: 2 + (rate > 1)] + signal.shape[1 + signal.is_sequence :]
        return np.full((*shape[:-1], last) if last else shape, value, reading.numpy_dtype(dtype))

    for term in objective.terms:
        y = model.graph.outputs[term.output]
        targets.append(
            full(
                y,
                np.nan,
                accumulation_dtype(y.dtype),
                int(target_format(term.loss, y).drops_last_axis),
            )
        )
    valid = np.zeros((rows, hops, model.clock.hop)[: 2 + (model.clock.hop > 1)], bool)
    inputs = [full(x, 0, x.dtype) for x in model.graph.inputs]
    return Batch(
        inputs, [valid if x.is_sequence else None for x in model.graph.inputs], targets=targets
    )


def joined(pieces: list[Arrays]) -> Arrays:
    """The outputs of consecutive runs, along time."""
    return [np.concatenate(ys, axis=1) for ys in zip(*pieces, strict=True)]


def changes_within_windows(batch: Batch, period: int) -> bool:
    """Whether an input without a time axis, such as a set point, changes inside some window."""
    held = [x for x, mask in zip(batch.inputs, batch.masks, strict=True) if mask is None]
    return any(
        (x[:, 1:] != x[:, :-1])[:, np.arange(1, x.shape[1]) % period != 0].any() for x in held
    )


def summary_targets(objective: Objective, batch: Batch) -> Tensors:
    """The targets of the outputs that have no time axis."""
    pairs = zip(objective.terms, batch.targets, strict=True)
    return [y for term, y in pairs if not objective.model.graph.outputs[term.output].is_sequence]
