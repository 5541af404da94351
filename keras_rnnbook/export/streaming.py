"""The step function of a streaming file, with its run-time checks, its reference and its cases.

A model that counts time steps, as a stride does, can skip padding only in whole hops. Its file
fails on any other padding, so the cases must have none.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks
from keras_rnnbook._types import Arrays, Tensors
from keras_rnnbook.export.samples import FreeAxes
from keras_rnnbook.export.signatures import check_input_names
from keras_rnnbook.export.source import Source
from keras_rnnbook.export.verifying import StepWithReference
from keras_rnnbook.graph import Batch, CausalModel, Chunk, ModelStep, NamedState
from keras_rnnbook.ops.assertions import with_assertion
from keras_rnnbook.verification import Case, Perturbation, run_isolated
from keras_rnnbook.verification.chunks import RunResult, sequence_length, with_leading_zeros
from keras_rnnbook.verification.inputs import resized


class CheckedModelStep(ModelStep):
    """A model's step function that fails on a chunk which is not in whole hops.

    `Stream` checks that in Python. A file must do so itself.

    Args:
        source: Gives the names of the outputs, and the weights.
        model: The causal form of the source.
        length: The fixed length of a chunk, which also fixes the batch size to one. None leaves
            both free.
        trims_warm_up: See `StepFunction`.
    """

    def __init__(
        self, source: Source, model: CausalModel, length: int | None, trims_warm_up: bool
    ) -> None:
        super().__init__(model, 1 if length else None, length, trims_warm_up)
        self.outputs = dict(zip(source.output_names, self.outputs.values(), strict=True))
        self.variables = source.weights
        check_input_names(self)

    def __call__(
        self, weights: Sequence[tf.Tensor], state: NamedState, chunk: Chunk
    ) -> tuple[NamedState, Tensors]:
        inputs = [
            x if step_input.timing is None else assert_whole_hops(x, self.hop)
            for x, step_input in zip(chunk.inputs, self.inputs.values(), strict=True)
        ]
        with self.reading(weights):
            checked = self._assert_padding_in_whole_hops(Chunk(inputs, chunk.mask))
            return super().__call__(self.variables, state, checked)

    def _assert_padding_in_whole_hops(self, chunk: Chunk) -> Chunk:
        masking = self.model.input_masking
        if not masking.masks_whole_hops:
            return chunk
        dropped = masking.dropped_steps(self.model.make_batch(chunk.inputs, chunk.mask))
        if dropped is None:
            return chunk
        holds = ~tf.reduce_any(dropped)
        check = partial(with_assertion, holds, message=masking.requirement, portable=True)
        return chunk._replace(inputs=[check(x) for x in chunk.inputs])


def streaming_step(
    source: Source, model: CausalModel, trims_warm_up: bool = True
) -> StepWithReference:
    """Return the model's step function for any batch size, and for chunks of any whole hops."""
    return _with_reference(source, CheckedModelStep(source, model, None, trims_warm_up), None)


def fixed_shape_step(source: Source, steps: int | None) -> StepWithReference:
    """Return the model's step function for one stream, in which every shape is known.

    A chunk has `steps` time steps, or one hop by default. The outputs are zero during the warm-up.
    """
    model = source.causal()
    length = read_chunk_length(model.clock.hop, steps)
    step = CheckedModelStep(source, model, length, trims_warm_up=False)
    return _with_reference(source, step, length)


def read_chunk_length(hop: int, steps: int | None) -> int:
    """Return the user's argument `steps`, or one hop if it is None.

    Raises:
        ValueError: If it is not a positive multiple of the hop.
    """
    length = _checks.optional_integer("steps", steps) or hop
    if length % hop:
        raise ValueError(
            f"Expected `steps` to be a multiple of the model's hop, {hop}. Received: steps={length}"
        )
    return length


def assert_whole_hops(sequence: tf.Tensor, hop: int) -> tf.Tensor:
    """Return the sequence, with a run-time check that its length is a multiple of the hop."""
    if hop == 1 or sequence.shape[1] is not None:
        return sequence
    holds = tf.shape(sequence)[1] % hop == 0
    return assert_length(holds, sequence, "length must be a multiple of the hop")


def assert_length(holds: tf.Tensor, sequence: tf.Tensor, message: str) -> tf.Tensor:
    """Return the sequence if `holds`, and otherwise fail at run time with the message."""
    # The check is attached to the length, as the sequence itself may be text.
    length = with_assertion(holds, tf.shape(sequence)[1], message, portable=True)
    return sequence[:, :length]


def _with_reference(source: Source, step: ModelStep, length: int | None) -> StepWithReference:
    free = source.samples.find_free_axes(source.expected)

    def make_cases() -> list[Case]:
        cases = [_in_whole_chunks(step, case, length) for case in source.samples.cases(free)]
        return _with_padding_in_whole_hops(step.model, cases)

    return StepWithReference(step, partial(_expected_result, source, step.model, free), make_cases)


def _expected_result(
    source: Source, model: CausalModel, free: FreeAxes, case: Case, perturb: Perturbation | None
) -> RunResult:
    """Return what the model gives on the whole sequences, as a stream would show it."""
    if free.length or source.samples.has_declared_lengths(case.inputs):
        outputs = source.expected(case.inputs, perturb)
    else:
        # The model's `call` takes one length only. The probe has verified this form at that length.
        outputs = source.evaluate(lambda *xs: model.run_sequences(list(xs)), case.inputs, perturb)
    if model.input_masking.masks_whole_hops and model.clock.latency:
        return RunResult(run_isolated(lambda: _zero_prolonged_warm_up(model, case.inputs, outputs)))
    return RunResult(outputs)


def _zero_prolonged_warm_up(model: CausalModel, inputs: Arrays, outputs: Arrays) -> Arrays:
    """Return the outputs of `call` with zeros where padding has prolonged a stream's warm-up."""
    warm_ups = [x.timing.warm_up if x.is_sequence else 0 for x in model.graph.outputs]
    streamed = list(map(with_leading_zeros, outputs, warm_ups))
    no_hops_seen = tf.zeros((len(inputs[0]), 1))
    hidden = model.hide_warm_up(streamed, _to_batch(model, inputs), no_hops_seen, False)
    return [
        np.asarray(y)[:, warm_up:] if warm_up else y
        for y, warm_up in zip(hidden, warm_ups, strict=True)
    ]


def _in_whole_chunks(step: ModelStep, case: Case, chunk_length: int | None) -> Case:
    """Return the case with its sequences repeated until they fill whole chunks past the warm-up."""
    unit = chunk_length or step.hop
    length = sequence_length(step, case.inputs) or 0
    needed = max(length, step.model.clock.latency + 1)
    needed += -needed % unit
    if needed == length:
        return case
    inputs = [
        x if step_input.timing is None else resized(x, needed, axis=1)
        for x, step_input in zip(case.inputs, step.inputs.values(), strict=True)
    ]
    return case._replace(inputs=inputs)


def _with_padding_in_whole_hops(model: CausalModel, cases: list[Case]) -> list[Case]:
    """Return the cases without padding that splits a hop. An optional one may be left out."""
    if not model.input_masking.masks_whole_hops:
        return cases
    cases = [case._replace(inputs=_fill_split_hops(model, case.inputs)) for case in cases]
    return [x for x in cases if not x.optional or not _dropped_steps(model, x.inputs).any()]


def _fill_split_hops(model: CausalModel, inputs: Arrays) -> Arrays:
    """Return the inputs with each hop that padding splits filled with its first time step."""
    hop = model.clock.hop
    filled = [x.copy() for x in inputs]
    signals = model.graph.inputs
    sequences = [x for x, signal in zip(filled, signals, strict=True) if signal.is_sequence]
    for element, time_step in np.argwhere(_dropped_steps(model, inputs)):
        start = time_step - time_step % hop
        for sequence in sequences:
            sequence[element, start : start + hop] = sequence[element, start]
    return filled


def _dropped_steps(model: CausalModel, inputs: Arrays) -> np.ndarray:
    """Return a `(batch, time)` flag for each valid time step that shares a hop with padding."""
    dropped = run_isolated(lambda: model.input_masking.dropped_steps(_to_batch(model, inputs)))
    return np.zeros((1, 1), bool) if dropped is None else np.asarray(dropped)


def _to_batch(model: CausalModel, inputs: Arrays) -> Batch:
    pairs = zip(inputs, model.graph.inputs, strict=True)
    return model.make_batch([tf.convert_to_tensor(x, signal.dtype) for x, signal in pairs], None)
