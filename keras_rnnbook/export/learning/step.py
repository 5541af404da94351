"""The learner's step as a file holds it: with run-time checks, and with its start built in."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Arrays, Tensors
from keras_rnnbook.engines import (
    StaticUnrollPolicy,
    UnrollInputs,
    UnrollPolicy,
    unrolls,
    use_policy,
)
from keras_rnnbook.export.learning.file_state import FileState
from keras_rnnbook.export.learning.lowering import standard_operations
from keras_rnnbook.export.streaming import assert_same_whole_hops
from keras_rnnbook.graph import Chunk, NamedState
from keras_rnnbook.graph.step import StepWrapper
from keras_rnnbook.online.learning.step import LearnerStep
from keras_rnnbook.ops.assertions import with_assertion
from keras_rnnbook.training import ignored_classes, target_format


class CheckedLearnerStep(StepWrapper):
    """Wraps a learner's step for export. It reads no variable, and checks its inputs.

    Args:
        step: The learner's step.
        frozen: The values of its frozen weights, which become constants.
        start: Where the learner stands, which is the initial state.
    """

    def __init__(self, step: LearnerStep, frozen: Arrays, start: Mapping[str, np.ndarray]) -> None:
        super().__init__(step)
        self._step = step
        self._frozen = frozen
        self._start = start
        self.state = without_empty(step.state)
        self.variables = []

    def __call__(
        self, weights: Sequence[tf.Tensor], state: NamedState, chunk: Chunk
    ) -> tuple[NamedState, Tensors]:
        inputs = self._assert_known_classes(assert_same_whole_hops(self, list(chunk.inputs)))
        with exportable_gradients():
            state, outputs = self._step(self._frozen, self.decode(state), Chunk(inputs))
        return {name: tf.identity(x) for name, x in self.encode(state).items()}, outputs

    def initial_state(self, batch_size: int | tf.Tensor) -> NamedState:
        return self.encode(self._start)

    def encode(self, state: Mapping[str, tf.Tensor]) -> NamedState:
        """Return this step's state for one of the learner's step."""
        return {name: state[name] for name in self.state}

    def decode(self, state: Mapping[str, tf.Tensor]) -> NamedState:
        """Return the state of the learner's step for one of this step."""
        return with_empty(state, self._step.state)

    def _assert_known_classes(self, inputs: Tensors) -> Tensors:
        """Have the file fail on a class that the output lacks, as `learn` does."""
        graph = self._step.model.graph
        for i, term in enumerate(self._step.update.objective.terms, len(graph.inputs)):
            output = graph.outputs[term.output]
            if not target_format(term.loss, output).is_class_id:
                continue
            class_count = output.shape[-1]
            is_unknown = (inputs[i] < 0) | (inputs[i] >= class_count)
            for ignored in ignored_classes(term.loss, output):
                is_unknown &= inputs[i] != ignored
            message = f"classes must be at least 0 and below {class_count}"
            inputs[i] = with_assertion(
                ~tf.reduce_any(is_unknown), inputs[i], message, portable=True
            )
        return inputs


class LearnerFileStep(CheckedLearnerStep):
    """The step for a client that holds the state as `FileState` has it, and starts with zeros."""

    def __init__(self, step: LearnerStep, frozen: Arrays, start: Mapping[str, np.ndarray]) -> None:
        super().__init__(step, frozen, start)
        self._file_state = FileState(step)
        self.state = self._file_state.specs
        self._nonzero_start = {
            name: x.numpy() for name, x in self.encode(start).items() if np.any(x)
        }

    def initial_state(self, batch_size: int | tf.Tensor) -> NamedState:
        return StepWrapper.initial_state(self, batch_size)

    def encode(self, state: Mapping[str, tf.Tensor]) -> NamedState:
        return self._file_state.encode(state)

    def decode(self, state: Mapping[str, tf.Tensor]) -> NamedState:
        is_new = 1 - state[self._file_state.started][:1]
        state = dict(state)
        for name, start in self._nonzero_start.items():
            state[name] = state[name] + tf.cast(is_new, start.dtype) * start
        return self._file_state.decode(state)


@contextmanager
def exportable_gradients() -> Iterator[None]:
    """Open a scope in which a traced gradient has only operations that ONNX has."""
    with use_policy(_LooplessUnderTape(portable=True)), standard_operations():
        yield


def without_empty(specs: Mapping[str, tf.TensorSpec]) -> dict[str, tf.TensorSpec]:
    """Return the state tensors that hold anything. C has no empty arrays."""
    return {name: spec for name, spec in specs.items() if spec.shape.num_elements()}


def with_empty(state: Mapping[str, tf.Tensor], specs: Mapping[str, tf.TensorSpec]) -> NamedState:
    """Return a state with the tensors that `without_empty` has left out."""
    return {
        name: state[name] if name in state else tf.zeros(spec.shape, spec.dtype)
        for name, spec in specs.items()
    }


class _LooplessUnderTape(UnrollPolicy):
    """Writes the time steps out under a gradient tape, as no file can hold a loop's gradient."""

    def select_unroll(self, inputs: UnrollInputs) -> unrolls.UnrollFn:
        if _compat.tape_is_recording():
            return StaticUnrollPolicy().select_unroll(inputs)
        return super().select_unroll(inputs)
