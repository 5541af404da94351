"""The one loop that runs a step function, or an exported file, over a sequence in chunks."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from types import MappingProxyType
from typing import NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from keras_rnnbook._types import Arrays
from keras_rnnbook.graph.step import Chunk, StepFunction, end_state
from keras_rnnbook.graph.timing import Timing
from keras_rnnbook.verification.inputs import Case

ArrayState: TypeAlias = Mapping[str, np.ndarray]
# A step function whose weights are bound, on arrays: `(state, chunk) -> (next state, outputs)`.
# Each back end gives one for the file that it has written.
RunStep: TypeAlias = Callable[[ArrayState, Chunk], tuple[ArrayState, Arrays]]

# The second of the uneven chunks ends this many hops after the warm-up.
_HOPS_AFTER_WARM_UP = 3


class RunResult(NamedTuple):
    """The outputs for whole sequences, and the state after them."""

    outputs: Arrays
    state: ArrayState = MappingProxyType({})


def run_in_chunks(
    step: StepFunction, case: Case, run: RunStep | None = None, edges: Sequence[int] | None = None
) -> RunResult:
    """Feed the sequences of a case to a step function chunk by chunk, and join the outputs.

    A stream whose batch size is fixed to one takes the batch elements one after the other. A step
    function that can be told of a stream's end is told, and is run on until its tail has come out.

    Args:
        step: Describes the inputs, the outputs and the state.
        case: The whole inputs, and the state from which to start.
        run: What to call on each chunk. The default is `step` itself, called eagerly.
        edges: The input time steps at which the chunks start, and then the end of the last one.
            The default is `chunk_edges`.

    Returns:
        The outputs and the final state. A sequence has the time steps that the model's `call`
        gives, which leaves out the warm-up, unless the case `keeps_warm_up`. An output without a
        time axis is that of the last chunk. If the step function `summarizes_each_chunk`, it is
        those of all the chunks, stacked along axis 1.
    """
    run = run or eager_run(step)
    inputs = [
        np.asarray(x, step_input.spec.dtype.as_numpy_dtype)
        for x, step_input in zip(case.inputs, step.inputs.values(), strict=True)
    ]
    batch_size = next((len(x) for x in inputs if x.ndim), 1)
    length = sequence_length(step, inputs)
    if length is not None and batch_size > 1 and fixed_size(step, axis=0) == 1:
        return _run_each_batch_element(step, case, run, edges)

    state = case.state
    if state is None:
        state = {name: np.asarray(x) for name, x in step.initial_state(batch_size).items()}
    if length is None:
        state, outputs = run(state, Chunk(inputs))
        return RunResult(outputs, state)

    total = _length_to_finish(step, length)
    inputs = _with_trailing_zeros(step, inputs, total - length)
    outputs_by_chunk = []
    for start, stop in pairwise(edges or chunk_edges(step, total)):
        if step.tail is not None and start <= length < stop:
            state = {**state, **end_state(np.full(batch_size, length - start))}
        state, outputs = run(state, Chunk(slice_time(step, inputs, start, stop)))
        outputs_by_chunk.append(outputs)

    joined = []
    for timing, *parts in zip(step.outputs.values(), *outputs_by_chunk, strict=True):
        if timing is None:
            joined.append(_join_summaries(step, parts))
        elif case.keeps_warm_up:
            joined.append(np.hstack(parts))
        else:
            joined.append(_align_with_call(step, np.hstack(parts), timing, length))
    return RunResult(joined, state)


def eager_run(step: StepFunction) -> RunStep:
    """Return a callable on arrays that calls a step function eagerly, on its own variables."""

    def run(state: ArrayState, chunk: Chunk) -> tuple[ArrayState, Arrays]:
        tensors = {name: tf.constant(x) for name, x in state.items()}
        mask = None if chunk.mask is None else tf.constant(chunk.mask)
        chunk = Chunk([tf.constant(x) for x in chunk.inputs], mask)
        next_state, outputs = step(step.variables, tensors, chunk)
        next_arrays = {name: np.asarray(x) for name, x in next_state.items()}
        return next_arrays, [np.asarray(y) for y in outputs]

    return run


def chunk_edges(step: StepFunction, length: int) -> list[int]:
    """Return where to cut sequences of `length` input time steps, with 0 and the end included.

    Unless the step function fixes their length, the chunks are uneven: a single hop, a chunk that
    passes the end of the warm-up, and the rest.
    """
    fixed_length = fixed_size(step, axis=1)
    if fixed_length:
        return list(range(0, length + 1, fixed_length))
    if step.summarizes_each_chunk and None in step.outputs.values():
        # A learner then updates at most once in a chunk, so short chunks give the most updates.
        return list(range(0, length + 1, step.hop))
    warm_up_hops = (step.latency + step.hop - 1) // step.hop
    after_warm_up = (warm_up_hops + _HOPS_AFTER_WARM_UP) * step.hop
    return sorted({0, min(step.hop, length), min(after_warm_up, length), length})


def sequence_length(step: StepFunction, inputs: Sequence[np.ndarray]) -> int | None:
    """Return the number of input time steps in `inputs`, or None if none has a time axis."""
    for x, step_input in zip(inputs, step.inputs.values(), strict=True):
        if step_input.timing is not None:
            return step_input.timing.input_steps(x.shape[1])
    return None


def slice_time(step: StepFunction, inputs: Sequence[np.ndarray], start: int, stop: int) -> Arrays:
    """Return each sequence between two input time steps, and the other inputs as they are."""
    sliced = []
    for x, (_, timing) in zip(inputs, step.inputs.values(), strict=True):
        sliced.append(x[:, timing.chunk_steps(start) : timing.chunk_steps(stop)] if timing else x)
    return sliced


def with_leading_zeros(sequence: np.ndarray, steps: int) -> np.ndarray:
    """Return a sequence with some time steps of zeros in front."""
    if steps <= 0:
        return sequence
    margins = [(0, 0)] * sequence.ndim
    margins[1] = (steps, 0)
    return np.pad(sequence, margins)


def _length_to_finish(step: StepFunction, length: int) -> int:
    """Return the input time steps, in whole chunks, that it takes to give all of a sequence."""
    if step.tail is None:
        return length
    total = length + step.tail
    return total + -total % (fixed_size(step, axis=1) or step.hop)


def _with_trailing_zeros(step: StepFunction, inputs: Arrays, steps: int) -> Arrays:
    """Return the inputs with zeros after each sequence, for so many input time steps."""
    extended = []
    for x, (_, timing) in zip(inputs, step.inputs.values(), strict=True):
        if timing is not None and steps:
            zeros = np.zeros((len(x), timing.chunk_steps(steps), *x.shape[2:]), x.dtype)
            x = np.hstack([x, np.full_like(zeros, b"") if x.dtype == object else zeros])
        extended.append(x)
    return extended


def fixed_size(step: StepFunction, axis: int) -> int | None:
    """Return the size that the fastest sequence has along an axis, or None if it is free."""
    sequences = [x for x in step.inputs.values() if x.timing is not None]
    return min(sequences, key=lambda x: x.timing.hop).spec.shape[axis]  # type: ignore[union-attr]


def _run_each_batch_element(
    step: StepFunction, case: Case, run: RunStep, edges: Sequence[int] | None
) -> RunResult:
    results = []
    for index in range(len(case.inputs[0])):
        element = case._replace(inputs=[x[[index]] for x in case.inputs])
        if case.state is not None:
            element = element._replace(state={name: x[[index]] for name, x in case.state.items()})
        results.append(run_in_chunks(step, element, run, edges))
    by_output = zip(*(result.outputs for result in results), strict=True)
    outputs = [np.concatenate(elements) for elements in by_output]
    state = {name: np.concatenate([x.state[name] for x in results]) for name in step.state}
    return RunResult(outputs, state)


def _join_summaries(step: StepFunction, parts: Arrays) -> np.ndarray:
    """Join the values that an output without a time axis had after each chunk."""
    if step.summarizes_each_chunk:
        return np.stack(parts, axis=1)
    # A sequence that was mistaken for a summary has uneven shapes, and fails to stack.
    return np.stack(parts)[-1, ...]


def _align_with_call(
    step: StepFunction, sequence: np.ndarray, timing: Timing, length: int
) -> np.ndarray:
    """Return those time steps of a streamed output that the model's `call` gives."""
    steps_of_call = timing.steps(length)
    if not step.trims_warm_up:
        sequence = sequence[:, timing.warm_up :]
    elif timing.warm_up:
        # Padding prolongs the warm-up, so the step function may have trimmed more than `call`.
        sequence = with_leading_zeros(sequence, steps_of_call - sequence.shape[1])
    if step.tail is not None and not step.trims_warm_up:
        sequence = sequence[:, :steps_of_call]  # The step function has run on past the end.
    return sequence
