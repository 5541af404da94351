"""A learner's calls: each checks the chunk, has the step run, and returns the result."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import keras
import numpy as np

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import ArrayLike, Data
from keras_rnnbook.graph import Batch, reading, states
from keras_rnnbook.online.atomic import Variables
from keras_rnnbook.online.component import NEW, check_size, nan_unless, shallow_copy
from keras_rnnbook.online.learning.compiled import CompiledLearner
from keras_rnnbook.online.learning.options import LearnerOptions
from keras_rnnbook.online.learning.predictions import (
    Predictions,
    predict_candidates,
    to_model_structure,
    warm_up_flags,
)
from keras_rnnbook.online.learning.reporting import Warnings, describe_readings, describe_updates
from keras_rnnbook.online.learning.scoring import OutputScores
from keras_rnnbook.online.learning.step import StepResult
from keras_rnnbook.online.learning.stream_state import StreamState
from keras_rnnbook.online.learning.time_steps import Steps, shape_in_hop
from keras_rnnbook.online.scores import RunningError
from keras_rnnbook.training import read_targets


class Session:
    """A learner's whole state, and its calls. `OnlineLearner` makes each call on a copy of it.

    Attributes:
        keras_model: The user's model. `compiled.model` is that as a pure function.
        stream: The state of the learner's step.
        steps_seen: The input time steps that `learn` has taken.
        scores: Those of each output whose loss is a distance, by the index of the loss.
    """

    def __init__(
        self,
        model: keras.Model,
        options: LearnerOptions,
        with_noise: bool = True,
        compile_learner: type[CompiledLearner] = CompiledLearner,
    ) -> None:
        self._compile = compile_learner
        self.keras_model = model
        self._weights = model.weights  # Keras takes long to list them.
        self._setup = self._read_setup(self._weights)
        self._warnings = Warnings()
        self.start(options, with_noise)

    def start(self, options: LearnerOptions, with_noise: bool = True) -> None:
        """Read the model, and start afresh with these settings."""
        compiled = self._compile(self.keras_model, options, with_noise)
        terms = compiled.objective.terms
        if options.coverage and not compiled.feed.measured:
            raise ValueError(
                "Expected a loss that is a distance, such as MSE, as `coverage` is for intervals "
                f"around a value. Received: {[term.loss.name for term in terms]}"
            )
        self.stream = StreamState(compiled)
        self.steps_seen = 0
        self.scores = {}
        delay = compiled.model.clock.hops(options.delay)
        for i, output in compiled.feed.measured.items():
            shape = shape_in_hop(compiled.model, compiled.model.graph.outputs[output])
            self.scores[i] = OutputScores(shape, delay, options.coverage)
        losses = [term.loss for term in terms]
        model = self.keras_model
        self._watcher = _compat.AttributeWatcher(model, model.optimizer, *losses)
        self.check_batch_size(1)

    @property
    def compiled(self) -> CompiledLearner:
        """The model as it was last read."""
        return self.stream.compiled

    @property
    def variables(self) -> Variables:
        """Those that a call changes."""
        return self.compiled.variables

    def copy(self) -> Self:
        """Return a session that goes on from here, and shares only the model with this one."""
        clone = shallow_copy(self)
        clone.stream = self.stream.copy()
        clone.scores = {i: scores.copy() for i, scores in self.scores.items()}
        return clone

    def learn(
        self, chunk: Data, targets: Data, mask: Data = None, interval: bool = False
    ) -> Predictions:
        """See `OnlineLearner.learn`."""
        self.check_setup(self._weights)
        self._check_interval(interval)
        with self.following_model():
            steps, last_steps = self._read_chunk(chunk, targets, mask)
            result, counts = self.stream.run(steps)
        self.steps_seen += steps.mask.shape[1] * self.compiled.model.clock.hop
        (nonfinite,) = result.nonfinite_steps
        messages = describe_readings(
            self.compiled, steps, nonfinite, result.input_events, result.target_events
        )
        messages += describe_updates(counts)
        self._warnings = self._warnings.extended(messages, int(counts.discarded_values))
        radii = self._score(result, last_steps)
        return to_model_structure(
            self.compiled.model,
            result.outputs,
            radii if interval else None,
            result.past_warm_up,
            last_steps,
        )

    def predict(
        self, chunk: Data, mask: Data, element: int | None, interval: bool
    ) -> tuple[Predictions, Warnings]:
        """See `OnlineLearner.predict`. It changes nothing, so `follow_model` must come first."""
        self._check_interval(interval)
        count = max(self.stream.batch_size, 1)
        if element is not None and _checks.integer("row", element, 0) >= count:
            raise ValueError(f"Expected `row` below {count}. Received: row={element}")
        if count == 1:
            element = 0
        with self._watching_model():
            if self.compiled.is_stale:
                self.check_setup()
            steps = self._read_inputs(chunk, mask, count if element is None else None)
            elements = np.arange(count) if element is None else np.full(len(steps.mask), element)
            stream = self.stream
            if not stream.batch_size:
                stream = stream.copy()
                stream.select(np.array([NEW]))
            outputs, past_warm_up, prepared = predict_candidates(stream, steps, elements)
        messages = describe_readings(self.compiled, steps, prepared.nonfinite, prepared.events, [])
        radii = None
        if interval:
            scored = elements if self.stream.batch_size else np.full_like(elements, NEW)
            radii = {
                self.compiled.feed.measured[i]: scores.radii.radius(scored)[:, None]
                for i, scores in self.scores.items()
                if scores.radii
            }
        last_steps = np.ones((len(elements), 1), bool)
        model = self.compiled.model
        predictions = to_model_structure(model, outputs, radii, past_warm_up, last_steps)
        return predictions, Warnings(tuple(messages))

    def error(self) -> RunningError:
        """See `OnlineLearner.error`."""
        model = self.compiled.model
        errors: list[Any] = [(np.nan, np.nan)] * len(model.graph.outputs)
        for i, scores in self.scores.items():
            output = self.compiled.feed.measured[i]
            signal = model.graph.outputs[output]
            errors[output] = scores.error()
            if signal.is_sequence and model.clock.steps_per_hop(signal.timing) > 1:
                errors[output] = np.sqrt(np.square(errors[output]).mean(axis=1))
        return RunningError(*map(model.graph.pack_outputs, zip(*errors, strict=True)))

    def restart(self, state: Mapping[str, ArrayLike]) -> None:
        """Go on from a state of the model. If it is empty, the next chunk sets the batch size."""
        with self.following_model():
            hidden = states.read_state(self.compiled.model, state)
            batch_size = len(hidden[0]) if hidden else 0
            self.check_batch_size(batch_size)
            self._close_window()
        self.stream.restart(batch_size, hidden)
        for scores in self.scores.values():
            scores.select(np.full(batch_size, NEW))

    def select(self, elements: np.ndarray) -> None:
        """Close the window, and go on with these batch elements, among which may be `NEW`."""
        self.check_batch_size(len(elements))
        with self.following_model():
            self._close_window()
        self._select(elements)

    def take_warnings(self) -> Warnings:
        """Return what there is to warn of since the last time."""
        warnings, self._warnings = self._warnings, Warnings()
        return warnings

    @contextmanager
    def following_model(self) -> Iterator[None]:
        """Read the model again first, if a layer, a loss or the optimiser has changed."""
        with self._watching_model():
            if self.compiled.is_stale:
                self.check_setup()
                # Time steps that wait were predicted by the model as it was, so that learns them.
                self._close_window()
                self.stream.compiled = self._compile(self.keras_model, self.compiled.options)
            yield

    def follow_model(self) -> None:
        """Catch up with what was set on the model, which a stored copy could not do afterwards."""
        if self.has_same_setup():
            with self.following_model():
                pass

    def model_has_changed(self) -> bool:
        """Return whether something was set on the model that has not been followed yet."""
        return self.compiled.is_stale or self._watcher.has_changed()

    def has_same_setup(self, weights: list[keras.Variable] | None = None) -> bool:
        """Return whether the model is still compiled as it was, with the same weights frozen."""
        return self._read_setup(weights or self.keras_model.weights) == self._setup

    def check_setup(self, weights: list[keras.Variable] | None = None) -> None:
        """Refuse a model that was compiled again, or whose weights were frozen or thawed."""
        if not self.has_same_setup(weights):
            raise ValueError(
                "The model was compiled again, or some of its weights were frozen or thawed. "
                "Make a new `OnlineLearner` for it."
            )

    def check_batch_size(self, batch_size: int) -> None:
        """Refuse a batch size at which the influence or the delayed time steps are too large."""
        self.compiled.update.influence.check_memory(batch_size)
        if delay := self.compiled.options.delay:
            size = self.stream.delay_bytes_per_element()
            size += sum(scores.bytes_per_element() for scores in self.scores.values())
            advice = f"That is for {batch_size} row(s). Use fewer rows, or a coarser step"
            check_size(batch_size * size, "delay", delay, advice)

    @contextmanager
    def _watching_model(self) -> Iterator[None]:
        """Note a change to the model. What tracing sets on its layers meanwhile is none."""
        with self._watcher.changes() as changed:
            # The watcher reports a change once, so it is noted where a failed call leaves it.
            self.compiled.is_stale |= changed
            yield

    def _select(self, elements: np.ndarray) -> None:
        self.stream.select(elements)
        for scores in self.scores.values():
            scores.select(elements)

    def _read_setup(self, weights: list[keras.Variable]) -> list[object]:
        trainable = [variable.trainable for variable in weights]
        return [self.keras_model.optimizer, _compat.compile_token(self.keras_model), *trainable]

    def _check_interval(self, interval: bool) -> None:
        if interval and not self.compiled.options.coverage:
            raise ValueError(
                "Expected a learner that calibrates intervals, for `interval=True`. Make it with "
                "a coverage, as in `OnlineLearner(model, coverage=0.9)`."
            )

    def _read_inputs(self, chunk: Data, mask: Data, batch_size: int | None) -> Steps:
        compiled = self.compiled
        batch = reading.read_batch(compiled.model, chunk, mask, batch_size, compiled.feed.inputs)
        return Steps(list(batch.repeat_over_time().inputs), batch.mask, [])

    def _read_chunk(
        self, chunk: Data, targets: Data, mask: Data
    ) -> tuple[Steps, np.ndarray | None]:
        """Check a chunk and lay it out by hops. Also flag where summaries are scored."""
        steps = self._read_inputs(chunk, mask, self.stream.batch_size or None)
        if not self.stream.batch_size:
            self.check_batch_size(len(steps.mask))
            self._select(np.full(len(steps.mask), NEW))

        compiled = self.compiled
        model = compiled.model
        batch = Batch(steps.inputs, [steps.mask])
        last_steps = hops_seen = None
        has_summaries = not all(y.is_sequence for y in model.graph.outputs)
        if model.clock.latency or has_summaries or model.per_step_lookups:
            # The ids, and where a target belongs, then depend on what the guard lets through.
            batch = compiled.prepare_inputs(self.stream.tensors, steps).steps.to_batch(model)
            reading.check_hidden_ids(model, batch)
            last_steps = reading.find_last_steps(model, batch)
            hops_seen = model.hops_seen(list(self.stream.hidden().values()))
        batch = read_targets(
            compiled.objective, batch, targets, last_steps, hops_seen, compiled.feed.targets
        )
        return steps._replace(targets=list(batch.targets)), last_steps

    def _score(self, result: StepResult, last_steps: np.ndarray | None) -> dict[int, np.ndarray]:
        """Score each measured output, and return the radii of its intervals by its index."""
        feed = self.compiled.feed
        signals = self.compiled.model.graph.outputs
        has_statistics = iter(result.has_statistics)
        radii = {}
        for (i, scores), targets in zip(self.scores.items(), result.real_targets, strict=True):
            output = feed.measured[i]
            y = result.outputs[output]
            if last_steps is not None and not signals[output].is_sequence:
                y = nan_unless(last_steps, y)
            elif signals[output].timing.warm_up:
                y = nan_unless(warm_up_flags(signals, result.past_warm_up)[output], y)
            if i in feed.targets and feed.targets[i].standardize:
                y = nan_unless(next(has_statistics).reshape(y.shape), y)
            if (radius := scores(y, targets)) is not None:
                radii[output] = radius
        return radii

    def _close_window(self) -> None:
        counts = self.stream.close_window()
        self._warnings = self._warnings.extended(describe_updates(counts))
