"""A model's step function in the form that C takes: it refuses what `Stream` refuses."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import tensorflow as tf

from keras_rnnbook._types import Tensors
from keras_rnnbook.export.signatures import chunk_length, is_stream
from keras_rnnbook.export.source import Source
from keras_rnnbook.export.streaming import fixed_shape_step
from keras_rnnbook.export.verifying import StepWithReference
from keras_rnnbook.graph import (
    CausalModel,
    Chunk,
    Input,
    NamedState,
    Signals,
    StepFunction,
    StepWrapper,
    padding_value,
    pending,
    reading,
    vocabulary_size,
)
from keras_rnnbook.graph.nonfinite import nonfinite_steps
from keras_rnnbook.layers.masking import MaskNaN
from keras_rnnbook.ops.assertions import with_assertion
from keras_rnnbook.verification import Case, run_isolated

_NOT_FINITE = "inputs must be finite"


class FiniteInputs(StepWrapper):
    """Fails on a NaN or an infinity that no mask hides."""

    def __init__(self, step: StepFunction, model: CausalModel) -> None:
        super().__init__(step)
        self.model = model
        self.propagates_nan = False

    def __call__(
        self, weights: Sequence[tf.Tensor], state: NamedState, chunk: Chunk
    ) -> tuple[NamedState, Tensors]:
        mask = tf.ones((1, chunk_length(self)), tf.bool) if chunk.mask is None else chunk.mask
        with self.reading(weights):
            nonfinite = nonfinite_steps(self.model, self.model.make_batch(chunk.inputs, mask))
        holds = ~tf.reduce_any(nonfinite)
        inputs = [
            with_assertion(holds, x, _NOT_FINITE, portable=True) if x.dtype.is_floating else x
            for x in chunk.inputs
        ]
        return self.wrapped(weights, state, chunk._replace(inputs=inputs))


class FiniteSequences(StepWrapper):
    """Fails on a NaN or an infinity in whole sequences, unless it is the model's padding."""

    def __init__(self, step: StepFunction, source: Source) -> None:
        super().__init__(step)
        self._signals = source.samples.signals
        # Other layers may come before it, and hand the NaN on.
        self._masks_nan = any(isinstance(layer, MaskNaN) for layer in source.layers)
        self.propagates_nan = False

    def __call__(
        self, weights: Sequence[tf.Tensor], state: NamedState, chunk: Chunk
    ) -> tuple[NamedState, Tensors]:
        state, outputs = self.wrapped(weights, state, chunk)
        # Padding that some layer reads without its mask shows only in the outputs.
        is_hidden = _are_finite(chunk.inputs) | _are_finite(outputs)
        holds = self.are_finite_or_padding(chunk.inputs) & is_hidden
        return state, [with_assertion(holds, y, _NOT_FINITE, portable=True) for y in outputs]

    def are_finite_or_padding(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        """Return whether each NaN and each infinity lies in a time step of padding."""
        holds = tf.constant(True)
        for signal, x in zip(self._signals, inputs, strict=True):
            if not x.dtype.is_floating:
                continue
            is_allowed = tf.math.is_finite(x)
            features = list(range(2, x.shape.rank))
            if signal.is_sequence and self._masks_nan:
                is_allowed |= tf.reduce_any(tf.math.is_nan(x), features, keepdims=True)
            if (padding := padding_value(signal)) in (math.inf, -math.inf):
                is_allowed |= tf.reduce_all(x == padding, features, keepdims=True)
            holds &= tf.reduce_all(is_allowed)
        return holds


class Int32Ids(StepWrapper):
    """Takes each input that an embedding reads as int32, whatever dtype the model declares."""

    def __init__(self, step: StepFunction, signals: Signals) -> None:
        super().__init__(step)
        for (name, x), signal in zip(step.inputs.items(), signals, strict=False):
            if vocabulary_size(signal):
                self.inputs[name] = Input(tf.TensorSpec(x.spec.shape, tf.int32), x.timing)

    def __call__(
        self, weights: Sequence[tf.Tensor], state: NamedState, chunk: Chunk
    ) -> tuple[NamedState, Tensors]:
        dtypes = [x.spec.dtype for x in self.wrapped.inputs.values()]
        inputs = list(map(_as_declared, chunk.inputs, dtypes))
        return self.wrapped(weights, state, chunk._replace(inputs=inputs))

    def initial_state(self, batch_size: int | tf.Tensor) -> NamedState:
        return self.wrapped.initial_state(batch_size)


def _as_declared(x: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Cast an input. An id that the dtype cannot hold fails, or it might wrap to a valid one."""
    cast = tf.cast(x, dtype)
    if dtype.size >= x.dtype.size:
        return cast
    holds = tf.reduce_all(tf.cast(cast, x.dtype) == x)
    return with_assertion(holds, cast, "Expected the ids to fit their dtype", portable=True)


def _are_finite(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    holds = tf.constant(True)
    for x in tensors:
        if x.dtype.is_floating:
            holds &= tf.reduce_all(tf.math.is_finite(x))
    return holds


def one_hop_step(source: Source) -> tuple[StepWithReference, CausalModel]:
    """Return the step function for one hop of one stream, and the model that it runs."""
    exported = fixed_shape_step(source, None)
    return with_input_checks(source, exported), exported.step.model  # type: ignore[attr-defined]


def with_input_checks(source: Source, exported: StepWithReference) -> StepWithReference:
    """Return a model's step function of fixed shapes as one that takes only finite numbers.

    Raises:
        ValueError: If an input is text.
    """
    for name, step_input in exported.step.inputs.items():
        if step_input.spec.dtype == tf.string:
            raise ValueError(
                f"Expected numbers for C code. Received text in input '{name}'. Let the "
                "model start from ids."
            )
    if is_stream(exported.step):
        model = exported.step.model  # type: ignore[attr-defined]

        def is_finite(case: Case) -> bool:
            chunk = pending.fill_last_hop(model, reading.read_chunk(model, case.inputs))
            return reading.find_nonfinite_steps(model, reading.to_batch(model, chunk)) is None

        return _with_finite_cases(
            exported._replace(step=FiniteInputs(exported.step, model)), is_finite
        )

    step = FiniteSequences(exported.step, source)

    def is_accepted(case: Case) -> bool:
        return bool(step.are_finite_or_padding(list(map(tf.constant, case.inputs))))

    def make_cases() -> list[Case]:
        cases = _with_finite_cases(exported, is_accepted).make_cases()
        return [_without_harmful_padding(source, case) for case in cases]

    return exported._replace(step=step, make_cases=make_cases)


def _without_harmful_padding(source: Source, case: Case) -> Case:
    """Put zeros for the NaN in each batch element whose outputs are not finite, which C refuses."""
    if not any(x.dtype.kind == "f" and np.isnan(x).any() for x in case.inputs):
        return case
    inputs = [x.copy() for x in case.inputs]
    for y in source.expected(case.inputs):
        is_harmed = ~np.isfinite(y.reshape(len(y), -1).astype(np.float64)).all(axis=1)
        for x in inputs:
            x[is_harmed] = np.nan_to_num(x[is_harmed])
    return case._replace(inputs=inputs)


def _with_finite_cases(
    exported: StepWithReference, is_finite: Callable[[Case], bool]
) -> StepWithReference:
    def make_cases() -> list[Case]:
        # The code answers the others with a status.
        cases = [x for x in exported.make_cases() if not x.compares_nans]
        return [x for x in cases if not x.optional or run_isolated(partial(is_finite, x))]

    return exported._replace(make_cases=make_cases)
