"""What a learner's file is verified against: a copy of the learner, run on the same chunks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook._types import Arrays, Data
from keras_rnnbook.export.learning.step import CheckedLearnerStep
from keras_rnnbook.export.report import ExportError
from keras_rnnbook.export.samples import Samples
from keras_rnnbook.graph import Chunk, Input, StepFunction, match_names, read_array
from keras_rnnbook.online.component import NEW
from keras_rnnbook.online.learning import storage
from keras_rnnbook.online.learning.compiled import CompiledLearner
from keras_rnnbook.online.learning.session import Session
from keras_rnnbook.online.named_state import to_names
from keras_rnnbook.verification import Case, Perturbation
from keras_rnnbook.verification.chunks import (
    ArrayState,
    RunResult,
    fixed_size,
    run_in_chunks,
    sequence_length,
    slice_time,
    with_leading_zeros,
)
from keras_rnnbook.verification.inputs import FRACTIONS, InputGenerator

_UPDATE_COUNT = 24  # on a random feed
_MISSING_TARGET_PERIOD = 7  # time steps
_WEIGHT_TOLERANCE = 0.05  # as a share of the norm of the weights' total update
_WEIGHT_ROUNDING = 1e-6  # as a share of the norm of the weights


class _PrivateVariables(keras.StatelessScope):
    """In the thread that enters it, copies are read and assigned in place of some variables."""

    def __init__(self, variables: Sequence[keras.Variable]) -> None:
        self._copies = {id(v): tf.Variable(v.numpy()) for v in variables}
        super().__init__([(v, self._copies[id(v)]) for v in variables], initialize_variables=False)

    def add_update(self, update: tuple[keras.Variable, tf.Tensor]) -> None:
        variable, value = update
        self._copies[id(variable)].assign(value)


class LearnerSnapshot:
    """A learner as it stood at one moment, but without training noise.

    Attributes:
        session: A session of its own, which `learning` puts back to that moment.
        batch_size: Its number of streams, which is set if the learner had seen no chunk.
    """

    def __init__(self, original: Session, batch_size: int) -> None:
        model = original.keras_model
        self.batch_size = batch_size
        self._variables = model.variables + model.optimizer.variables
        self._values = {id(variable): variable.numpy() for variable in self._variables}
        self._scope = _PrivateVariables(self._variables)
        self.session = Session(model, original.compiled.options, with_noise=False)
        self._arrays = storage.to_arrays(original)

    def values_of(self, variables: Sequence[keras.Variable]) -> Arrays:
        """Return the values that some of the model's or the optimiser's variables had."""
        return [self._values[id(variable)] for variable in variables]

    def state(self) -> dict[str, np.ndarray]:
        """Return the state of the learner's step, with the weights and the optimiser."""
        weights = self.values_of(self.session.compiled.model.trainable)
        optimizer = self.values_of(self.session.keras_model.optimizer.variables)
        with self.learning() as session:
            return session.stream.arrays() | to_names({"weights": weights, "optimizer": optimizer})

    @contextmanager
    def learning(self) -> Iterator[Session]:
        """Put the session back to that moment, on private copies of the model's variables."""
        with self._scope:
            for variable in self._variables:
                variable.assign(self._values[id(variable)])
            storage.restore(self.session, self._arrays)
            if not self.session.stream.batch_size:
                self.session.select(np.full(self.batch_size, NEW))
            yield self.session


class LearnerReference:
    """Gives the cases for a learner's file, and the correct results for them.

    Args:
        snapshot: The learner that the file was made from.
        step: The step function in the file.
        samples: The user's `(inputs, targets)`, or None for a random feed.
    """

    def __init__(self, snapshot: LearnerSnapshot, step: CheckedLearnerStep, samples: Data) -> None:
        self._snapshot = snapshot
        self._step = step
        self._compiled = snapshot.session.compiled
        self._graph = self._compiled.model.graph
        # The chunks have this length, or a multiple of it.
        self._unit = fixed_size(step, axis=1) or step.hop
        self._feed = None if samples is None else self._read_samples(samples)
        self._unperturbed: tuple[RunResult, Arrays] | None = None

    def cases(self) -> list[Case]:
        """Return the one case, which is a feed long enough for a few dozen updates."""
        self._feed = self._feed or self._random_feed()
        return [Case(self._feed, keeps_warm_up=True)]

    def __call__(self, case: Case, perturb: Perturbation | None) -> RunResult:
        """Return the predictions of the learner in Python."""
        if perturb:
            return self._learn(case, perturb)[0]
        self._unperturbed = self._unperturbed or self._learn(case, None)
        return self._unperturbed[0]

    def check_weights(self, file_state: ArrayState) -> None:
        """Compare the final weights. At a low learning rate predictions hide a wrong gradient."""
        trainable = self._compiled.model.trainable
        state = self._step.decode(file_state)
        start = self._snapshot.values_of(trainable)
        actual = [state[f"weights/{i}"] for i in range(len(trainable))]
        expected = self._unperturbed[1] if self._unperturbed else []
        if not weights_agree(start, actual, expected):
            difference = np.linalg.norm(_as_vector(actual) - _as_vector(expected))
            update = np.linalg.norm(_as_vector(expected) - _as_vector(start))
            raise ExportError(
                f"The learner's weights moved by {update:.2e}, and the file's ended "
                f"{difference:.2e} from them. A gradient may be converted wrongly. If learning is "
                "unstable at this rate, lower it, or pass shorter `samples=`."
            )

    def _learn(self, case: Case, perturb: Perturbation | None) -> tuple[RunResult, Arrays]:
        """Return the predictions, and the trainable weights at the end."""
        trainable = self._compiled.model.trainable
        with self._snapshot.learning() as session:
            if perturb:
                for variable in trainable:
                    variable.assign(perturb(variable.numpy()))
            result = run_in_chunks(self._step, case, partial(self._learn_chunk, session))
            return result, [variable.numpy() for variable in trainable]

    def _learn_chunk(
        self, session: Session, _: ArrayState, chunk: Chunk
    ) -> tuple[ArrayState, Arrays]:
        input_count = len(self._graph.inputs)
        targets: list[Data] = [None] * len(self._graph.outputs)
        for term, y in zip(self._compiled.objective.terms, chunk.inputs[input_count:], strict=True):
            targets[term.output] = y
        outputs = keras.tree.flatten(session.learn(chunk.inputs[:input_count], targets))

        # The learner leaves out the warm-up, for which the file gives zeros.
        length = sequence_length(self._step, chunk.inputs) or 0
        for i, timing in enumerate(self._step.outputs.values()):
            if timing is not None:
                outputs[i] = with_leading_zeros(
                    outputs[i], timing.chunk_steps(length) - outputs[i].shape[1]
                )
        return {}, outputs

    def _read_samples(self, samples: Data) -> Arrays:
        if not isinstance(samples, tuple) or len(samples) != 2:
            raise ValueError(
                "Expected `samples` for a learner to be a tuple `(inputs, targets)`, as `learn` "
                f"takes them. Received: {type(samples).__name__}"
            )
        inputs, targets = samples
        by_output = match_names(targets, self._graph.output_names, "targets")
        given = self._graph.flatten_inputs(inputs)
        given += [by_output[term.output] for term in self._compiled.objective.terms]
        feed = [
            read_array(
                x, f"samples of '{name}'", _shape_of(step_input, "time"), step_input.spec.dtype
            )
            for x, (name, step_input) in zip(given, self._step.inputs.items(), strict=True)
        ]
        length = sequence_length(self._step, feed) or 0
        if length < self._unit:
            raise ValueError(f"Expected samples of at least {self._unit} steps. Received {length}.")
        return slice_time(self._step, feed, 0, length - length % self._unit)

    def _random_feed(self) -> Arrays:
        """Return random inputs and targets with gaps, at the level that the feed has had."""
        compiled = self._compiled
        clock = compiled.model.clock
        length = (
            clock.latency
            + compiled.options.delay
            + _UPDATE_COUNT * compiled.window_size * clock.hop
        )
        length += -length % self._unit

        feed = random_feed(compiled, self._step, length)
        with self._snapshot.learning() as session:
            for i, preprocessor in compiled.feed.inputs.items():
                if preprocessor.standardize:
                    feed[i] = _in_raw_units(feed[i], *session.stream.scaling("inputs", i))
            for i, preprocessor in compiled.feed.targets.items():
                if preprocessor.standardize:
                    at = len(self._graph.inputs) + i
                    feed[at] = _in_raw_units(feed[at], *session.stream.scaling("targets", i))
        return feed


def random_feed(compiled: CompiledLearner, step: StepFunction, length: int) -> Arrays:
    """Return random inputs and targets with gaps, for a learner's step."""
    graph = compiled.model.graph
    batch_size = next(iter(step.inputs.values())).spec.shape[0]
    # Of three generated batch elements, the second has padding if the model masks.
    elements = np.arange(1, batch_size + 1) % 3
    inputs = Samples(compiled.keras_model, None).generate(3, length)
    feed = [
        x[elements, : signal.timing.chunk_steps(length)] if signal.is_sequence else x[elements]
        for signal, x in zip(graph.inputs, inputs, strict=True)
    ]
    generator = InputGenerator()
    targets = list(step.inputs.values())[len(inputs) :]
    for term, target in zip(compiled.objective.terms, targets, strict=True):
        output = graph.outputs[term.output]
        shape = _shape_of(target, output.timing.chunk_steps(length))
        class_count = output.shape[-1] if len(shape) < len(output.shape) else None
        y = generator.sample(shape, target.spec.dtype, FRACTIONS, class_count)
        if output.is_sequence:
            y[:, _MISSING_TARGET_PERIOD - 1 :: _MISSING_TARGET_PERIOD] = np.nan
        feed.append(y)
    return feed


def weights_agree(start: Arrays, actual: Arrays, expected: Arrays) -> bool:
    """Return whether two sets of weights have moved alike from the same start."""
    before, ours, theirs = map(_as_vector, (start, actual, expected))
    update = np.linalg.norm(theirs - before)
    allowed = _WEIGHT_TOLERANCE * update + _WEIGHT_ROUNDING * np.linalg.norm(before)
    return bool(np.linalg.norm(ours - theirs) <= allowed)


def _in_raw_units(x: np.ndarray, mean: np.ndarray, deviation: np.ndarray) -> np.ndarray:
    channels = x.reshape(len(x), -1, len(mean))
    raw = np.where(deviation > 0, mean + deviation * channels, channels)
    return raw.reshape(x.shape).astype(x.dtype)


def _shape_of(step_input: Input, length: int | str) -> tuple[Any, ...]:
    shape = tuple(step_input.spec.shape)
    return shape if step_input.timing is None else (shape[0], length, *shape[2:])


def _as_vector(tensors: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.ravel(x) for x in tensors]).astype(float)
