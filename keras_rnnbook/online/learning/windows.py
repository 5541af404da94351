"""Cuts a stream into windows, predicts each time step, and updates the weights after each window.

The windows fall at the same places however the stream is cut into chunks. So the time steps of an
unfinished window wait in the state, and are only predicted for now.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import tensorflow as tf

from keras_rnnbook._types import State, T, Tensors, Values
from keras_rnnbook.gradients import Carry, PureModel
from keras_rnnbook.online.learning.time_steps import Steps, take_steps
from keras_rnnbook.ops import (
    ensure_shapes_like,
    flatten,
    join_time,
    map_tensors,
    masks,
    scan,
    unflatten,
)
from keras_rnnbook.training import Objective, TrainState, UpdateStep, keep_finite_carry

# From window to window: the state of learning, and that of prediction.
_Carried = tuple[TrainState, State]


class WindowState(NamedTuple):
    """What passes from one chunk to the next."""

    train: TrainState  # after the last whole window
    hidden: State  # the model's state after all time steps so far, from which it predicts
    waiting: Steps | None  # the last `size - 1` time steps. None if a window has just one.
    waiting_count: tf.Tensor  # how many of those, at the end, belong to the unfinished window


class WindowLoopResult(NamedTuple):
    outputs: Tensors  # the predictions for the chunk, `(batch, time, ...)`, each before its update
    nonfinite_updates: tf.Tensor  # how many were left out for a NaN or an infinity
    diverging_updates: tf.Tensor  # how many the guard has held back


class WindowLoop:
    """Runs the update step over the windows that a chunk completes.

    With late targets, learning runs behind prediction on a state of its own. The weights are then
    those of a learner without delay that gets each time step once its target is in.

    Args:
        update: The update step.
        size: The hops in a window.
        is_late: Whether the targets come later than their inputs.
        predictor: A model on the same weights that makes every prediction, if not that of `update`.
    """

    def __init__(
        self, update: UpdateStep, size: int, is_late: bool, predictor: PureModel | None = None
    ) -> None:
        self._update = update
        self._model = model = update.model
        self._size = size
        self._is_late = is_late
        self._predictor = predictor or model
        self._output_dtypes = [tf.as_dtype(y.dtype) for y in model.graph.outputs]
        # The update's own outputs are the predictions, unless noise or filled inputs show in them.
        has_noise = bool(model.noises or model.random_rules)
        self._predicts_separately = bool(predictor) or has_noise or model.has_feedthrough()

    def __call__(
        self,
        state: WindowState,
        present: Steps,
        due: Steps,
        length: tf.Tensor | int,
        closes: tf.Tensor,
    ) -> tuple[WindowState, WindowLoopResult]:
        """Predict the `present` time steps, and learn from as many that are `due`.

        Args:
            state: The state after the chunk before.
            present: The chunk's inputs.
            due: The time steps whose targets have come. Without a delay they are the same ones.
            length: How many time steps count. The rest are masked padding.
            closes: Whether the chunk ends its last window, however short that is.
        """
        size = self._size
        capacity = due.mask.shape[1]
        if state.waiting is None:  # Each hop is a window.
            return self._run_windows(state, present, due, 0, length, length)

        # Positions count from the chunk's start, so those of the waiting time steps are negative.
        sequence = state.waiting.followed_by(due)
        first = -state.waiting_count
        total = state.waiting_count + length
        window_count = tf.where(closes, total + size - 1, total) // size
        end = first + window_count * size
        if self._skips_empty_window(present):
            any_valid = tf.reduce_any(self._window_at(sequence, first, length).mask)
            window_count = tf.where(any_valid, window_count, 0)
        state, result = self._run_windows(state, present, sequence, first, length, window_count)

        rest_start = tf.maximum(first + window_count * size, 0)
        state, rest = self._predict_rest(state, present, rest_start, length - rest_start)
        is_in_window = tf.range(capacity)[None] < rest_start
        outputs = [
            masks.select(
                is_in_window,
                take_steps(window_outputs, -first, capacity),
                take_steps(rest_outputs, -rest_start, capacity),
            )
            for window_outputs, rest_outputs in zip(result.outputs, rest, strict=True)
        ]
        waiting = sequence.take(length, size - 1)
        state = state._replace(waiting=waiting, waiting_count=tf.maximum(length - end, 0))
        return state, result._replace(outputs=outputs)

    def _skips_empty_window(self, present: Steps) -> bool:
        """Return whether a window without a valid time step is left out, rather than undone.

        A single hop ends one window at most, in a branch that can as well test for this. There is
        then no need to keep the old influence, so an exported step can overwrite it.
        """
        return self._size > 1 and present.mask.shape[1] == 1

    def _window_at(self, sequence: Steps, start: tf.Tensor | int, length: tf.Tensor | int) -> Steps:
        """Return the window that begins at position `start`, masked from position `length` on."""
        size = self._size
        window = sequence.take(start + size - 1, size)
        return window.keep(start + tf.range(size)[None] < length) if size > 1 else window

    def _run_windows(
        self,
        state: WindowState,
        present: Steps,
        sequence: Steps,
        first: tf.Tensor | int,
        length: tf.Tensor | int,
        count: tf.Tensor | int,
    ) -> tuple[WindowState, WindowLoopResult]:
        """Run `count` windows of the sequence, of which the first starts at position `first`."""
        size = self._size

        def run(carried: _Carried, index: tf.Tensor) -> tuple[_Carried, Tensors]:
            return self._run_window(*carried, present, sequence, first + index * size, length)

        max_count = math.ceil(sequence.mask.shape[1] / size)
        dtypes = [tf.int32, *self._output_dtypes]
        carried = state.train, state.hidden
        (train, hidden), (faults, *outputs) = _repeat(run, carried, count, max_count, dtypes)
        state = state._replace(train=train, hidden=hidden)
        nonfinite, diverging = tf.unstack(tf.reduce_sum(faults, axis=0), 2)
        return state, WindowLoopResult([join_time(y) for y in outputs], nonfinite, diverging)

    def _run_window(
        self,
        before: TrainState,
        hidden: State,
        present: Steps,
        sequence: Steps,
        start: tf.Tensor,
        length: tf.Tensor | int,
    ) -> tuple[_Carried, Tensors]:
        """Learn from the window that begins at position `start`, and predict its hops."""
        size = self._size
        window = self._window_at(sequence, start, length)
        after, outputs, faults = self._learn(before, window)
        if not self._skips_empty_window(present):
            # A window without a valid time step has run on zeros, which the model may not take.
            keep = partial(tf.where, tf.reduce_any(window.mask))
            after = after._replace(carry=tf.nest.map_structure(keep, after.carry, before.carry))
            faults = keep(faults, 0)

        if self._is_late:
            positions = start + tf.range(size)[None]
            # Those that came in an earlier chunk are in the hidden state already.
            steps = present.take(start, size).keep((positions >= 0) & (positions < length))
            hidden, outputs = self._predict(before.weights, hidden, steps)
            return (after, hidden), [faults, *outputs]
        if self._predicts_separately:
            _, outputs = self._predict(before.weights, before.carry.state, window)
        return (after, after.carry.state), [faults, *outputs]

    def _predict_rest(
        self, state: WindowState, present: Steps, start: tf.Tensor, count: tf.Tensor
    ) -> tuple[WindowState, Tensors]:
        """Predict the `count` hops from `start` that do not fill a window, one after another."""

        def predict(hidden: State, index: tf.Tensor) -> tuple[State, Tensors]:
            return self._predict(state.train.weights, hidden, present.take(start + index, 1))

        max_count = min(present.mask.shape[1], self._size - 1)
        hidden, outputs = _repeat(predict, state.hidden, count, max_count, self._output_dtypes)
        return state._replace(hidden=hidden), [join_time(y) for y in outputs]

    def _learn(self, before: TrainState, window: Steps) -> tuple[TrainState, Tensors, tf.Tensor]:
        """Make one update. Return also its outputs, and whether it was not finite or diverged."""
        batch_size, size = window.mask.shape
        # Noise that `fit` holds for a sequence is sampled for each window, as a stream never ends.
        noise = self._model.sample_noise(batch_size, size)
        noise = map_tensors(lambda x: tf.repeat(x, size // x.shape[1], axis=1), noise)
        last = _scored_steps(self._update.objective, window)
        batch = _fill_masked_inputs(self._model, window).to_batch(self._model)
        batch = batch._replace(noise=noise, last_steps=[last])
        after, result = self._update(before, batch, batch_size, size)
        faults = tf.cast(tf.stack([~result.is_finite, result.diverged]), tf.int32)
        return after, _with_size(result.outputs, window), faults

    def _predict(self, weights: Values, hidden: State, steps: Steps) -> tuple[State, Tensors]:
        """Run the model without noise. A batch element whose state overflows keeps its old one."""
        model = self._predictor
        batch_size, length = steps.mask.shape
        batch = steps._replace(targets=[]).to_batch(model).zero_masked_inputs()
        result = model.apply(weights, batch, hidden, training=False)
        after, _ = keep_finite_carry(Carry(hidden, []), Carry(result.state, []), batch_size)
        return after.state, _with_size(model.fold_outputs(result.outputs, length), steps)


def summary_targets(objective: Objective, steps: Steps) -> Tensors:
    """Return the targets of the summaries, which are the outputs that have no time axis."""
    outputs = objective.model.graph.outputs
    pairs = zip(objective.terms, steps.targets, strict=True)
    return [y for term, y in pairs if not outputs[term.output].is_sequence]


def _scored_steps(objective: Objective, window: Steps) -> tf.Tensor:
    """Flag where outputs without a time axis are scored: at their target, or else at the end."""
    scored = masks.last_step_mask(window.mask) & window.mask
    for y in summary_targets(objective, window):
        has_target = ~tf.reduce_all(tf.math.is_nan(y), axis=list(range(2, y.shape.rank)))
        scored = masks.select(tf.reduce_any(has_target, axis=1), has_target, scored)
    return scored


def _fill_masked_inputs(model: PureModel, window: Steps) -> Steps:
    """Put a valid time step's inputs at the masked ones. At zeros a gradient may be NaN."""
    mask = window.mask
    step_count = mask.shape.num_elements()
    flat_mask = tf.reshape(mask, [1, step_count])
    inputs = []
    for signal, x in zip(model.graph.inputs, window.inputs, strict=True):
        first_valid = masks.first_valid_step(
            tf.reshape(x, [1, step_count, *x.shape[2:]]), flat_mask
        )
        filling = masks.select(tf.reduce_any(flat_mask, axis=1), first_valid)[None]
        if signal.is_sequence:
            x = masks.select(mask, x, filling)
        elif x.dtype.is_floating:
            x = masks.select(tf.math.is_finite(x), x, filling)
        inputs.append(x)
    return window._replace(inputs=inputs)


def _with_size(outputs: Tensors, steps: Steps) -> Tensors:
    """Declare the outputs' batch size and length, which a loop inside the model hides."""
    return [tf.ensure_shape(y, [*steps.mask.shape, *y.shape[2:]]) for y in outputs]


def _repeat(
    body: Callable[[T, tf.Tensor], tuple[T, Tensors]],
    state: T,
    count: tf.Tensor | int,
    max_count: int,
    dtypes: list[tf.DType],
) -> tuple[T, Tensors]:
    """Run `state, results = body(state, index)` `count` times, and stack each of the results.

    The stacks have `max_count` entries, with zeros after the last that was computed.
    """
    if max_count > 1:
        return scan(body, state, tf.range(max_count), dtypes, length=count)

    # An exported file takes one hop at a time, and a branch is cheaper there than a loop.
    results: Tensors = []

    def run() -> Tensors:
        after, results[:] = body(state, tf.constant(0))
        return [tf.identity(x) for x in flatten([ensure_shapes_like(after, state), results])]

    def skip() -> Tensors:
        zeros = [tf.zeros(y.shape, y.dtype) for y in results]  # `run` has been traced first.
        return [tf.identity(x) for x in flatten([state, zeros])]

    flat = run() if isinstance(count, int) else tf.cond(count > 0, run, skip)
    after, stacks = unflatten((state, results), flat)
    return after, [y[None] for y in stacks]
