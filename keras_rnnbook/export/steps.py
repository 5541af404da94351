"""The step functions without state: a model on whole sequences, and a stream's initial state."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook._types import Tensors
from keras_rnnbook.export.signatures import state_input_names
from keras_rnnbook.export.source import Source
from keras_rnnbook.export.verifying import StepWithReference
from keras_rnnbook.graph import CausalModel, Chunk, Input, NamedState, StepFunction
from keras_rnnbook.graph.sequences import run_sequences
from keras_rnnbook.verification import Case, Perturbation
from keras_rnnbook.verification.chunks import RunResult

BATCH_SIZE_INPUT = "batch_size"
_VERIFIED_BATCH_SIZE = 2  # for the initial state


class StatelessStep(StepFunction):
    """A function that keeps nothing between calls.

    Its inputs cannot be cut into chunks, so none of them counts as having a time axis.

    Args:
        function: Takes one tensor for each input, and returns one for each output.
        input_specs: The dtype and shape of each input by name.
        output_names: The name of each output.
        variables: The variables that `function` reads.
    """

    def __init__(
        self,
        function: Callable[..., Tensors],
        input_specs: Mapping[str, tf.TensorSpec],
        output_names: Iterable[str],
        variables: Sequence[keras.Variable] = (),
    ) -> None:
        self._function = function
        self.inputs = {name: Input(spec) for name, spec in input_specs.items()}
        self.outputs = dict.fromkeys(output_names)
        self.state = {}
        self.variables = variables

    def __call__(
        self, weights: Sequence[tf.Tensor], state: NamedState, chunk: Chunk
    ) -> tuple[NamedState, Tensors]:
        with self.reading(weights):
            return {}, self._function(*chunk.inputs)


def whole_sequence_step(source: Source, batch_size: int | None = None) -> StepWithReference:
    """Return the model as a function of whole sequences. A stateful one starts from zero.

    Unless `batch_size` is given, it takes any that the model does.
    """
    free = source.samples.find_free_axes(source.expected)
    if source.stateful:
        causal = source.causal()
        function = partial(_call_from_zero_state, causal)
        specs = {signal.name: signal.spec(None, None) for signal in causal.graph.inputs}
    else:
        function = partial(_call_copy, source)
        specs = source.samples.input_specs(free)
    if batch_size is not None:
        specs = {
            key: tf.TensorSpec([batch_size, *x.shape[1:]], x.dtype) for key, x in specs.items()
        }

    def reference(case: Case, perturb: Perturbation | None) -> RunResult:
        return RunResult(source.expected(case.inputs, perturb))

    step = StatelessStep(function, specs, source.output_names, source.weights)
    return StepWithReference(step, reference, partial(source.samples.cases, free))


def initial_state_step(stream: StepFunction) -> StepWithReference:
    """Return the function from a batch size to the zeros that start a stream.

    A stream whose batch size is fixed takes the same argument, and ignores it.
    """

    def initial_state(batch_size: tf.Tensor) -> Tensors:
        return list(stream.initial_state(batch_size).values())

    def reference(case: Case, perturb: Perturbation | None) -> RunResult:
        shapes = [spec.shape for spec in stream.state.values()]
        return RunResult([np.zeros((x[0] or _VERIFIED_BATCH_SIZE, *x[1:])) for x in shapes])

    def make_cases() -> list[Case]:
        return [Case([np.array(_VERIFIED_BATCH_SIZE, np.int32)])]

    specs = {BATCH_SIZE_INPUT: tf.TensorSpec((), tf.int32)}
    step = StatelessStep(initial_state, specs, state_input_names(stream.state))
    return StepWithReference(step, reference, make_cases)


def _call_copy(source: Source, *inputs: tf.Tensor) -> Tensors:
    return keras.tree.flatten(source.call(source.copy, inputs))


def _call_from_zero_state(model: CausalModel, *inputs: tf.Tensor) -> Tensors:
    if not model.at_input_rate:
        return run_sequences(model, list(inputs))
    state = model.initial_state(tf.shape(inputs[0])[0])
    return model(model.make_batch(inputs, None), state).outputs
