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
from keras_rnnbook.graph import Batch, CausalModel, Chunk, ModelStep, NamedState, StepFunction
from keras_rnnbook.graph.sequences import run_sequences
from keras_rnnbook.graph.step import ENDING, STEPS_LEFT
from keras_rnnbook.ops import masks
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
        inputs = assert_same_whole_hops(self, chunk.inputs)
        with self.reading(weights):
            chunk = self._assert_valid_end(state, Chunk(inputs, chunk.mask))
            chunk = self._assert_padding_in_whole_hops(state, chunk)
            return super().__call__(self.variables, state, chunk)

    def _assert_padding_in_whole_hops(self, state: NamedState, chunk: Chunk) -> Chunk:
        masking = self.model.input_masking
        if not masking.masks_whole_hops:
            return chunk
        batch, _ = self.read_chunk(state, chunk)
        dropped = masking.dropped_steps(batch)
        if dropped is None:
            return chunk
        return _with_assertion(~tf.reduce_any(dropped), chunk, masking.requirement)

    def _assert_valid_end(self, state: NamedState, chunk: Chunk) -> Chunk:
        """Have the file fail if a stream is to end at a length that the model does not take."""
        lengths = self.model.lengths
        if self.tail is None or lengths.remainders.all():
            return chunk
        # The count turns negative past the end, and runtimes differ on the `%` of such numbers.
        remainder = state[STEPS_LEFT] - tf.floor(state[STEPS_LEFT] / self.hop) * self.hop
        holds = (state[ENDING] <= 0) | lengths.takes_each(tf.cast(remainder, tf.int32))
        return _with_assertion(tf.reduce_all(holds), chunk, f"Expected {lengths.expected}.")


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
            f"Expected `steps` to be a multiple of the model's hop, {hop}. Received: "
            f"steps={length}. For one whole sequence of that length, pass `streaming=False`."
        )
    return length


def assert_same_whole_hops(step: StepFunction, inputs: Sequence[tf.Tensor]) -> Tensors:
    """Return the inputs, with run-time checks that all sequences span the same whole hops."""
    inputs = list(inputs)
    timings = {i: x.timing for i, x in enumerate(step.inputs.values()) if x.timing is not None}
    first, *others = sorted(timings, key=lambda i: timings[i].hop != 1)
    if inputs[first].shape[1] is not None:
        return inputs
    length = tf.shape(inputs[first])[1]
    for i in others:
        is_equal = tf.shape(inputs[i])[1] == timings[i].chunk_steps(length)
        inputs[first] = _assert_length(
            is_equal, inputs[first], "sequences must span the same steps"
        )
    if step.hop > 1:
        holds = length % step.hop == 0
        inputs[first] = _assert_length(holds, inputs[first], "length must be a multiple of the hop")
    return inputs


def _assert_length(holds: tf.Tensor, sequence: tf.Tensor, message: str) -> tf.Tensor:
    """Return the sequence if `holds`, and otherwise fail at run time with the message."""
    # The check is attached to the length, as the sequence itself may be text.
    length = with_assertion(holds, tf.shape(sequence)[1], message, portable=True)
    return sequence[:, :length]


def _with_assertion(holds: tf.Tensor, chunk: Chunk, message: str) -> Chunk:
    inputs = [with_assertion(holds, x, message, portable=True) for x in chunk.inputs]
    return chunk._replace(inputs=inputs)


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
    takes_any_length = free.length and not model.needs_declared_length
    if takes_any_length or source.samples.has_declared_lengths(case.inputs):
        outputs = source.expected(case.inputs, perturb)
    else:
        # The model's `call` takes one length only. The probe has verified this form at that length.
        outputs = source.evaluate(lambda *xs: run_sequences(model, list(xs)), case.inputs, perturb)
    masking = model.input_masking
    has_late_sequence = any(y.is_sequence and y.timing.warm_up for y in model.graph.outputs)
    if masking.masks_whole_hops and has_late_sequence and not model.needs_end:
        return RunResult(run_isolated(lambda: _zero_prolonged_warm_up(model, case.inputs, outputs)))
    return RunResult(outputs)


def _zero_prolonged_warm_up(model: CausalModel, inputs: Arrays, outputs: Arrays) -> Arrays:
    """Return the outputs of `call` with zeros where padding has prolonged a stream's warm-up."""
    warm_ups = [x.timing.warm_up if x.is_sequence else 0 for x in model.graph.outputs]
    streamed = [tf.constant(y) for y in map(with_leading_zeros, outputs, warm_ups)]
    no_hops_seen = tf.zeros((len(inputs[0]), 1))
    hidden = model.hide_outside(streamed, _to_batch(model, inputs), no_hops_seen, False)
    return [
        np.asarray(y)[:, warm_up:] if warm_up else y
        for y, warm_up in zip(hidden, warm_ups, strict=True)
    ]


def _in_whole_chunks(step: ModelStep, case: Case, chunk_length: int | None) -> Case:
    """Return the case with its sequences repeated until they fill whole chunks past the warm-up.

    A step function that can be told of the end takes any length that the model does.
    """
    length = sequence_length(step, case.inputs) or 0
    needed = max(length, step.model.clock.latency + 1)
    if step.tail is None:
        needed += -needed % (chunk_length or step.hop)
    else:
        needed = step.model.lengths.next_valid(needed)
    inputs = [
        x if timing is None else resized(x, timing.chunk_steps(needed), axis=1)
        for x, (_, timing) in zip(case.inputs, step.inputs.values(), strict=True)
    ]
    is_unchanged = [x.shape for x in inputs] == [x.shape for x in case.inputs]
    return case if is_unchanged else case._replace(inputs=inputs)


def _with_padding_in_whole_hops(model: CausalModel, cases: list[Case]) -> list[Case]:
    """Return the cases without padding that splits a hop. An optional one may be left out."""
    if not model.input_masking.masks_whole_hops:
        return cases
    cases = [case._replace(inputs=_fill_split_hops(model, case.inputs)) for case in cases]
    return [x for x in cases if not x.optional or not _find_split_hops(model, x.inputs)[0].any()]


def _fill_split_hops(model: CausalModel, inputs: Arrays) -> Arrays:
    """Return the inputs with a valid time step all over each hop whose padding a file refuses."""
    is_split, is_valid = _find_split_hops(model, inputs)
    if not (is_split.any() and is_valid.any()):
        return inputs
    filled = [x.copy() for x in inputs]
    for x, signal in zip(filled, model.graph.inputs, strict=True):
        if signal.is_sequence:
            valid_steps = x[signal.timing.at_own_rate(is_valid)]
            is_filled = signal.timing.at_own_rate(is_split)
            x[is_filled] = resized(valid_steps, is_filled.sum(), axis=0)
    return filled


def _find_split_hops(model: CausalModel, inputs: Arrays) -> tuple[np.ndarray, np.ndarray]:
    """Flag the steps, `(batch, time)`, of the hops that a file refuses, and the valid steps."""
    masking = model.input_masking
    hop = model.clock.hop
    tensors = list(map(tf.convert_to_tensor, inputs, [x.dtype for x in model.graph.inputs]))
    input_masks = run_isolated(lambda: masking.masks_at_input_rate(tensors))
    unpadded = [np.asarray(masks.to_step_mask(mask)) for mask in input_masks if mask is not None]
    if not unpadded:
        return np.zeros((1, 1), bool), np.ones((1, 1), bool)
    is_valid = np.all(unpadded, axis=0)
    length = is_valid.shape[1]
    hop_starts = np.arange(0, length, hop)
    is_split = ~np.logical_and.reduceat(is_valid, hop_starts, axis=1)
    if not masking.shifts_outputs:
        can_be_skipped = ~np.logical_or.reduceat(np.any(unpadded, axis=0), hop_starts, axis=1)
        can_be_skipped[:, length // hop :] = False
        is_split &= ~can_be_skipped
    return is_split.repeat(hop, axis=1)[:, :length], is_valid


def _to_batch(model: CausalModel, inputs: Arrays) -> Batch:
    pairs = zip(inputs, model.graph.inputs, strict=True)
    return model.make_batch([tf.convert_to_tensor(x, signal.dtype) for x, signal in pairs], None)
