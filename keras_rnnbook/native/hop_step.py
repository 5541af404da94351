"""The step function that a native learner compiles."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Tensors
from keras_rnnbook.engines import StaticUnrollPolicy, use_policy
from keras_rnnbook.export import limits
from keras_rnnbook.export.learning.step import exportable_gradients, with_empty, without_empty
from keras_rnnbook.graph import Chunk, Input, NamedState, StepFunction
from keras_rnnbook.online.learning.state import LearnerState
from keras_rnnbook.online.learning.step import LearnerStep
from keras_rnnbook.online.learning.time_steps import Steps
from keras_rnnbook.online.named_state import from_names, to_names
from keras_rnnbook.ops import flatten, unflatten

HAD_SUMMARY_TARGET = "had_summary_target"


class HopStep(StepFunction):
    """One hop of `LearnerStep.advance`, with all that it reports. It reads no variable.

    Its inputs are the tensors of a `Steps`, and then whether the hop ends its chunk. Its state
    also holds the frozen weights, as a user may set those at any time.

    Args:
        step: The learner's step.
        structure: Any state of it, without the weights and the optimiser.
        state: The named tensors of such a state, of which only the shapes and dtypes count.
        hop: The inputs for one hop.
        length: 1, or 0 for a step that takes no input and only closes the window.

    Attributes:
        result: The structure of the outputs, which the counts follow.
        run_in_tensorflow: The step without ONNX's restrictions, on a file's flat tensors.
    """

    propagates_nan = False

    def __init__(
        self,
        step: LearnerStep,
        structure: LearnerState,
        state: NamedState,
        hop: Steps,
        length: int,
    ) -> None:
        self.learner_step = step
        self._hop = hop
        self._length = length
        weights, optimizer = step.update.read_variables()
        trainable = step.model.select_trainable(weights)
        self._structure = structure._replace(weights=trainable, optimizer=optimizer)
        held = to_names({"weights": trainable, "optimizer": optimizer, "frozen": step.variables})
        self._specs = {name: _spec_of(x) for name, x in {**state, **held}.items()}
        self._specs[HAD_SUMMARY_TARGET] = tf.TensorSpec((), tf.bool)
        self.state = without_empty(self._specs)
        limits.check_c_state(self.state.values())
        inputs = [*flatten(hop), np.False_]
        self.inputs = {f"input_{i}": Input(_spec_of(x)) for i, x in enumerate(inputs)}
        self.run_in_tensorflow = self._trace()
        self.outputs = {f"output_{i}": None for i in range(len(flatten(self.result)) + 1)}

    def __call__(
        self, weights: Sequence[tf.Tensor], state: NamedState, chunk: Chunk
    ) -> tuple[NamedState, Tensors]:
        with exportable_gradients():
            return self._advance(state, chunk)

    def _trace(self) -> _compat.FlatFunction:
        def advance(inputs: Tensors, tensors: Tensors) -> tuple[Tensors, Tensors]:
            state = dict(zip(self.state, tensors, strict=True))
            with use_policy(StaticUnrollPolicy()):
                state, outputs = self._advance(state, Chunk(inputs))
            return outputs, list(state.values())

        specs = [x.spec for x in self.inputs.values()], list(self.state.values())
        return _compat.trace_flat(advance, specs)

    def _advance(self, state: NamedState, chunk: Chunk) -> tuple[NamedState, Tensors]:
        state = with_empty(state, self._specs)
        *inputs, is_last = chunk.inputs
        frozen = [state[f"frozen/{i}"] for i in range(len(self.learner_step.variables))]
        after, self.result, counts = self.learner_step.advance(
            frozen,
            from_names(self._structure, state),
            unflatten(self._hop, inputs),
            None if self._length else tf.constant(0),
            state[HAD_SUMMARY_TARGET],
            is_last,
        )
        state |= to_names(after)
        state[HAD_SUMMARY_TARGET] |= counts.summary_targets > 0
        outputs = [*flatten(self.result), tf.stack(counts)]
        return {name: tf.identity(state[name]) for name in self.state}, outputs


def _spec_of(x: np.ndarray | np.generic | tf.Tensor) -> tf.TensorSpec:
    return tf.TensorSpec(x.shape, x.dtype)
