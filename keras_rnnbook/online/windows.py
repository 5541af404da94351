"""Hands whole windows of a stream to the update step, and keeps the rest waiting."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat, _files
from keras_rnnbook._types import Arrays, State
from keras_rnnbook.gradients import Carry, PureModel
from keras_rnnbook.graph import Batch, Runner, reading
from keras_rnnbook.online.memory import taken
from keras_rnnbook.online.program import (
    Program,
    Progress,
    blank_batch,
    changes_within_windows,
    joined,
    summary_targets,
)
from keras_rnnbook.ops import flatten, map_tensors
from keras_rnnbook.training import UpdateStats, UpdateStep, build_objective


class Position(NamedTuple):
    """Where a stream stands, in arrays whose shapes never change."""

    state: State  # of prediction
    carry: Carry  # of learning, after the last whole window
    usual: Sequence[tf.Tensor]
    waiting: Batch  # the steps since then, and blanks up to one short of a window
    count: tf.Tensor  # how many they are


class Windows:
    """With a delay, learning runs that many steps behind prediction, on a state of its own.

    So the weights are those of a learner without delay, which gets each step once its target is in.
    """

    def __init__(self, model: keras.Model, update_every: int, delay: int, guard: bool) -> None:
        self._model, self._every, self.delay, self._guard = model, update_every, delay, guard
        self.derive()
        zero = tf.zeros((), self.pure.dtype)
        self._usual: Sequence[tf.Tensor] = [*UpdateStats(zero, zero, zero, zero)] if guard else []
        self._mishaps = np.zeros(2, int)
        self.start([])

    def derive(self) -> None:
        """Reads the model as it now is."""
        pure = PureModel(self._model, "Online learning")
        step = UpdateStep(self._model, build_objective(self._model, pure), skip_non_finite=True)
        step.influence.check_memory(1)
        self.pure, self.step, self.runner = pure, step, Runner(pure)
        self._programs, self.period = _compat.Cache(), pure.clock.hops(self._every)

    def start(self, state: State) -> None:
        """From this state, or from zeros if it is empty, and with no influence."""
        self._carry: Carry | None = None  # after the last whole window
        self._ahead = state  # that of prediction, at the same point
        self._waiting: Batch | None = None  # the steps since then
        self.state = state  # after those too

    def advance(self, present: Batch, due: Batch) -> Arrays:
        """Predicts the `present` steps, and learns from as many whose targets are `due`."""
        batch, steps, waiting = due, present.mask.shape[1], self._waiting
        if self.delay:
            unknown = present.repeat_over_time()._replace(
                targets=[np.full_like(y, np.nan) for y in due.targets]
            )
            batch = due.map(lambda *both: np.concatenate(both), unknown)
            if self._carry is None and waiting is None:
                waiting = self._lead_in(batch)
        # An output without a time axis is not kept by step, so its target ends the window.
        closes = any(not np.isnan(y).all() for y in summary_targets(self.step.objective, due))
        if waiting is not None:
            batch = waiting.map(lambda *both: np.concatenate(both, axis=1), batch)
        total = batch.mask.shape[1]
        done, pieces = total if closes else total - total % self.period, []
        if done:
            learned = self._learn(batch.map(lambda x: x[:, :done]) if done < total else batch)
            pieces.append([y[:, total - steps :] for y in learned])
        self._waiting = batch.map(lambda x: x[:, done:].copy()) if done < total else None
        if self._waiting is not None:
            self._program(self._waiting)  # traced now, before the model can change
        if rest := min(total - done, steps):
            pieces.append(self._look_ahead(present.map(lambda x: x[:, -rest:])))
        return joined(pieces)

    def close(self) -> None:
        """Learns from the steps that wait for their window to fill."""
        if self._waiting is not None:
            self._learn(self._waiting)
            self._waiting = None

    def take(self, rows: np.ndarray) -> None:
        """As a `Memory` does, once the window is closed."""
        own = self._carry, self._ahead, self.state
        own = map_tensors(lambda x: tf.constant(taken(x.numpy(), rows)), own)
        self._carry, self._ahead, self.state = own

    def position(self, rows: int) -> Position:
        pure, waiting = self.pure, self._waiting
        carry = self._carry or self.step.initial_carry(rows)._replace(
            state=self._ahead or pure.initial_state(rows)
        )
        # With no window yet, the steps of `_lead_in` are taken to wait.
        count = 0 if self._carry else -pure.clock.hops(self.delay) % self.period
        blank = blank_batch(self.step.objective, rows, self.period - 1)
        if waiting is not None:
            count = waiting.mask.shape[1]
            blank = blank.map(lambda x, own: np.hstack([own[:rows], x[:, count:]]), waiting)
        return Position(self.state or carry.state, carry, self._usual, blank, np.array(count))

    def go_to(self, position: Position) -> None:
        own = position.state, position.carry, list(position.usual)
        self.state, self._carry, self._usual = map_tensors(tf.constant, own)
        self._ahead, self._waiting = self.state if self.delay else [], None
        if count := int(position.count):
            self._waiting = due = position.waiting.map(lambda x: x[:, :count])
            if self.delay:  # The present steps are in the state already, so they are masked.
                present = blank_batch(self.step.objective, len(due.mask), count)
                self._waiting = due.map(lambda *both: np.concatenate(both), present)

    def report(self) -> list[str]:
        """What has gone wrong since the last report."""
        counts, self._mishaps = self._mishaps, np.zeros(2, int)
        texts = (
            "Left out a gradient, state or influence that was not finite in {} update(s)",
            "Held back {} diverging update(s). If that goes on, lower the learning rate",
        )
        return [text.format(count) for text, count in zip(texts, counts, strict=True) if count]

    def arrays(self) -> dict[str, np.ndarray]:
        w = self._waiting
        lists = {
            "carry": flatten(self._carry),
            "ahead": self._ahead,
            "usual": self._usual,
            "waiting": [] if w is None else [*w.inputs, *w.targets, w.step_mask],
            "seeds": self._seeds(),
        }
        arrays = {f"{k}/{i}": np.array(x) for k, xs in lists.items() for i, x in enumerate(xs)}
        state = zip(self.pure.state_specs, self.state, strict=False)
        return arrays | {f"state/{name}": np.array(x) for name, x in state}

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        def listed(name: str) -> Arrays:
            stored = _files.arrays_under(arrays, name)
            return [stored[str(i)] for i in range(len(stored))]

        pure, count = self.pure, len(self.pure.graph.inputs)
        if carry := list(map(tf.constant, listed("carry"))):
            self._check_carry(carry)
            self._carry = Carry(
                list(map(tf.cast, carry, pure.state_dtypes)), carry[len(pure.state_specs) :]
            )
        self._ahead = list(map(tf.cast, listed("ahead"), pure.state_dtypes))
        self._usual = list(map(tf.constant, listed("usual")))
        if waiting := listed("waiting"):
            valid = [waiting[-1] if x.is_sequence else None for x in pure.graph.inputs]
            self._waiting = Batch(waiting[:count], valid, targets=waiting[count:-1])
        self.state = reading.read_state(pure, _files.arrays_under(arrays, "state"))
        for variable, value in zip(self._seeds(), listed("seeds"), strict=True):
            variable.assign(value)

    def trace(self) -> None:
        """Runs the Python code of the model and its losses, and changes nothing."""
        self._program(blank_batch(self.step.objective, 2 if self.delay else 1, self.period))

    def _check_carry(self, carry: Sequence[tf.Tensor]) -> None:
        own, given = (
            [x.shape[1:] for x in xs] for xs in (flatten(self.step.initial_carry(1)), carry)
        )
        if own != given:
            raise ValueError(
                "Expected the learner's state and influence to suit its model. The model was "
                "compiled for another gradient method since, or some of its weights were frozen "
                "or thawed. Make a new `OnlineLearner` for it."
            )

    def _lead_in(self, batch: Batch) -> Batch:
        """Masked steps that make a window begin with the first target."""
        steps = -self.pure.clock.hops(self.delay) % self.period
        first = batch.map(lambda x: np.repeat(x[:, :1], steps, axis=1))
        targets = [np.full_like(y, np.nan) for y in first.targets]
        return first._replace(masks=map_tensors(np.zeros_like, first.masks), targets=targets)

    def _seeds(self) -> list[keras.Variable]:
        """The states of the random generators, which a `.keras` file leaves out."""
        weights = set(map(id, self._model.weights))
        layers = [r.operation for r in self.pure.rules if isinstance(r.operation, keras.Layer)]
        return [v for layer in layers for v in layer.variables if id(v) not in weights]

    def _progress(self, batch: Batch) -> Progress:
        carry, ahead = self._carry, self._ahead
        if carry is None:
            state, influence = self.step.initial_carry(len(batch.mask) // (2 if self.delay else 1))
            carry = Carry(ahead := ahead or state, influence)
        return Progress(carry, ahead if self.delay else [], self._usual)

    def _program(self, batch: Batch) -> Program:
        stepwise = changes_within_windows(batch, self.period)

        def program() -> Program:
            objective = self.step.objective._replace(model=self.pure.hop_by_hop())
            step = (
                UpdateStep(self._model, objective, skip_non_finite=True) if stepwise else self.step
            )
            return Program(step, self.period, self.delay > 0, batch, self._progress(batch))

        return self._programs.get((len(batch.mask), stepwise), program)

    def _learn(self, batch: Batch) -> Arrays:
        progress, outputs, mishaps = self._program(batch)(batch, self._progress(batch))
        self._carry, self._ahead, self._usual = progress
        self.state = self._ahead or self._carry.state
        self._mishaps += mishaps
        return outputs

    def _look_ahead(self, batch: Batch) -> Arrays:
        outputs, state = self.runner(batch, self.state, cut=False)
        if all(np.isfinite(piece).all() for piece in state):
            self.state = state
        return list(map(np.asarray, self.pure.fold_outputs(outputs, batch.mask.shape[1])))
