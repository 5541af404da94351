"""Runs a learning file and the Python learner side by side on one feed."""

import warnings
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Arrays, Data
from keras_rnnbook.export.learning.state import Layout
from keras_rnnbook.export.report import ExportError
from keras_rnnbook.export.samples import Samples
from keras_rnnbook.graph import Chunk, Signal, StepFunction, match_names, read_array
from keras_rnnbook.online.learner import OnlineLearner, opened, twin_of
from keras_rnnbook.verification import Case, Perturbation
from keras_rnnbook.verification.chunks import (
    ArrayState,
    RunResult,
    run_in_chunks,
    with_leading_zeros,
)

_UPDATES = 24  # on a made-up feed
_APART = 0.05  # of the way that the weights have gone, by which the two may differ


class _Shadows(keras.StatelessScope):
    """In this thread, copies are read and assigned in the place of these variables."""

    def __init__(self, variables: list[keras.Variable]) -> None:
        self._copies = {id(v): tf.Variable(v.numpy()) for v in variables}
        super().__init__([(v, self._copies[id(v)]) for v in variables], initialize_variables=False)

    def add_update(self, update: tuple[keras.Variable, tf.Tensor]) -> None:
        self._copies[id(update[0])].assign(update[1])


class Trial:
    """`signals` are those of the file's inputs and targets."""

    def __init__(
        self,
        learner: OnlineLearner,
        layout: Layout,
        signals: list[Signal],
        step: StepFunction,
        samples: Data,
    ) -> None:
        self._step, specs = step, [x.spec for x in step.inputs.values()]
        with opened(learner) as (self._windows, self._feed):
            self._pure, self._terms = self._windows.pure, self._windows.step.objective.terms
        self._learner, self._layout, self._signals, self._specs = learner, layout, signals, specs
        self._rows = specs[0].shape[0]
        self._steps = next(s.shape[1] for s, x in zip(specs, signals, strict=True) if x.is_sequence)
        self._given = None if samples is None else self._read(samples)
        self._final_weights: Arrays = []  # of the Python learner
        self._known = _compat.Cache()

    def cases(self) -> list[Case]:
        return [Case(self._given or self._known.get("feed", self._made_up), keeps_warm_up=True)]

    def reference(self, case: Case, nudge: Perturbation | None) -> RunResult:
        if nudge:
            return self._learned(case, nudge)
        return self._known.get(id(case.inputs), lambda: (case, self._learned(case, None)))[1]

    def _learned(self, case: Case, nudge: Perturbation | None) -> RunResult:
        """A twin learns on copies of the variables, as other threads may be using the model."""
        model, graph = self._learner.model, self._pure.graph
        twin = twin_of(self._learner, self._rows)

        def learn(state: ArrayState, chunk: Chunk) -> tuple[ArrayState, Arrays]:
            data = list(chunk.inputs)
            targets: list[Data] = [None] * len(graph.outputs)
            for term, y in zip(self._terms, data[len(graph.inputs) :], strict=True):
                targets[term.output] = y
            outputs = twin.learn(data[: len(graph.inputs)], targets)
            pairs = zip(graph.outputs, keras.tree.flatten(outputs), strict=True)
            return {}, [_with_warm_up(s, y, self._length(data)) for s, y in pairs]

        shadows = _Shadows(model.variables + model.optimizer.variables)
        with shadows, warnings.catch_warnings(action="ignore"):
            if nudge:
                for variable in model.trainable_weights:
                    variable.assign(nudge(variable.numpy()))
            result = run_in_chunks(self._step, case, learn)
            if not nudge:
                self._final_weights = [v.numpy() for v in self._pure.trainable]
        return result

    def check_weights(self, state: ArrayState) -> None:
        """At a low learning rate the predictions would hide a wrong gradient."""
        start, ours, theirs = (
            np.concatenate([np.ravel(x) for x in xs]).astype(float)
            for xs in (
                self._layout.start.weights,
                self._layout.read(state).weights,
                self._final_weights,
            )
        )
        apart, way = np.linalg.norm(ours - theirs), np.linalg.norm(theirs - start)
        if not apart <= _APART * way + 1e-6 * np.linalg.norm(start):
            raise ExportError(
                f"The learner's weights moved by {way:.2e}, and the file's ended {apart:.2e} from "
                "them. A gradient may be converted wrongly. If learning is unstable at this rate, "
                "lower it, or pass shorter `samples=`."
            )

    def _length(self, data: Arrays) -> int:
        return next(x.shape[1] for s, x in zip(self._signals, data, strict=True) if s.is_sequence)

    def _shape(self, signal: Signal, spec: tf.TensorSpec, time: Any) -> tuple[Any, ...]:
        return (self._rows, time, *spec.shape[2:]) if signal.is_sequence else tuple(spec.shape)

    def _read(self, samples: Data) -> Arrays:
        if not isinstance(samples, tuple) or len(samples) != 2:
            raise ValueError(
                "Expected `samples` for a learner to be a tuple `(inputs, targets)`, as `learn` "
                f"takes them. Received: {type(samples).__name__}"
            )
        graph = self._pure.graph
        targets = match_names(samples[1], graph.output_names, "targets")
        flat = graph.flatten_inputs(samples[0]) + [targets[term.output] for term in self._terms]
        data = []
        for signal, spec, x in zip(self._signals, self._specs, flat, strict=True):
            shape = self._shape(signal, spec, "time")
            data.append(read_array(x, f"samples of '{signal.name}'", shape, spec.dtype))
        if self._length(data) < (unit := self._steps or self._pure.clock.hop):
            raise ValueError(
                f"Expected samples of at least {unit} steps. Received {self._length(data)}."
            )
        length = self._length(data) // unit * unit
        pairs = zip(self._signals, data, strict=True)
        return [x[:, : length // s.timing.hop] if s.is_sequence else x for s, x in pairs]

    def _made_up(self) -> Arrays:
        """Random inputs and targets, at the level that the feed has had, and with gaps."""
        clock, windows, random = self._pure.clock, self._windows, np.random.default_rng(0)
        unit = self._steps or clock.hop
        length = clock.latency + windows.delay + _UPDATES * windows.period * clock.hop
        length += -length % unit
        # The second row of these is padded, if the model masks.
        rows = np.arange(1, self._rows + 1) % 3
        inputs = Samples(self._learner.model, None).generate(3, length)
        data = [
            x[rows, :length] if s.is_sequence else x[rows]
            for s, x in zip(self._signals, inputs, strict=False)
        ]
        for signal, spec in list(zip(self._signals, self._specs, strict=True))[len(data) :]:
            y = random.uniform(size=self._shape(signal, spec, length // signal.timing.hop))
            if y.ndim < len(signal.shape):  # classes
                y = np.floor(y * signal.shape[-1])
            y = y.astype(spec.dtype.as_numpy_dtype)
            if signal.is_sequence:
                y[:, 6::7] = np.nan
            data.append(y)
        readings = self._feed.inputs.readings | {
            len(inputs) + place: x.readings for place, x in self._feed.outputs.items() if x.readings
        }
        for i, own in readings.items():
            if scaler := own.scaler:
                flat = data[i].reshape(self._rows, -1, scaler.mean.size)
                usual = scaler.mean + np.sqrt(scaler.variance) * flat
                usual = np.where(scaler.variance > 0, usual, flat)
                data[i] = usual.reshape(data[i].shape).astype(flat.dtype)
        return data


def _with_warm_up(signal: Signal, y: np.ndarray, length: int) -> np.ndarray:
    """The learner leaves out the steps for which the file gives zeros."""
    if not signal.is_sequence:
        return y
    missing = length // signal.timing.hop - y.shape[1]
    return with_leading_zeros(y, missing)
