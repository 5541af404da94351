"""The learner's step as a file holds it: with run-time checks, and started by a state of zeros."""

from collections.abc import Mapping, Sequence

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
from keras_rnnbook.export.streaming import assert_length, assert_whole_hops
from keras_rnnbook.graph import Chunk, NamedState
from keras_rnnbook.graph.step import StepWrapper
from keras_rnnbook.online.learning.step import LearnerStep
from keras_rnnbook.ops.assertions import with_assertion
from keras_rnnbook.training import ignored_classes, target_format


class LearnerFileStep(StepWrapper):
    """Wraps a learner's step for export. It reads no variable.

    Args:
        step: The learner's step.
        frozen: The values of its frozen weights, which become constants.
        start: Where the learner stands, which is where a state of zeros starts the file.
    """

    def __init__(self, step: LearnerStep, frozen: Arrays, start: Mapping[str, np.ndarray]) -> None:
        super().__init__(step)
        self._step = step
        self._frozen = frozen
        self.file_state = FileState(step)
        self.state = self.file_state.specs
        self.variables = []
        encoded = self.file_state.encode(start)
        self._nonzero_start = {name: x.numpy() for name, x in encoded.items() if np.any(x)}

    def __call__(
        self, weights: Sequence[tf.Tensor], state: NamedState, chunk: Chunk
    ) -> tuple[NamedState, Tensors]:
        is_new = 1 - state[self.file_state.started][:1]
        state = dict(state)
        for name, start in self._nonzero_start.items():
            state[name] += tf.cast(is_new, start.dtype) * start

        inputs = self._assert_known_classes(self._assert_equal_lengths(list(chunk.inputs)))
        with use_policy(_LooplessUnderTape(portable=True)), standard_operations():
            state, outputs = self._step(self._frozen, self.file_state.decode(state), Chunk(inputs))
        return {name: tf.identity(x) for name, x in self.file_state.encode(state).items()}, outputs

    def _assert_equal_lengths(self, inputs: Tensors) -> Tensors:
        """Have the file fail unless all sequences span the same whole hops."""
        timings = {i: x.timing for i, x in enumerate(self.inputs.values()) if x.timing is not None}
        first, *others = timings
        if inputs[first].shape[1] is not None:
            return inputs
        length = tf.shape(inputs[first])[1]
        for i in others:
            is_equal = tf.shape(inputs[i])[1] * timings[i].hop == length
            message = "inputs and targets must span the same steps"
            inputs[first] = assert_length(is_equal, inputs[first], message)
        inputs[first] = assert_whole_hops(inputs[first], self.hop)
        return inputs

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


class _LooplessUnderTape(UnrollPolicy):
    """Writes the time steps out under a gradient tape, as no file can hold a loop's gradient."""

    def select_unroll(self, inputs: UnrollInputs) -> unrolls.UnrollFn:
        if _compat.tape_is_recording():
            return StaticUnrollPolicy().select_unroll(inputs)
        return super().select_unroll(inputs)
