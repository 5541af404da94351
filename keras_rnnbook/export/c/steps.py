"""A model's step function in the form that C takes: it refuses what `Stream` refuses."""

from collections.abc import Sequence

import tensorflow as tf

from keras_rnnbook._types import Tensors
from keras_rnnbook.export.source import Source
from keras_rnnbook.export.streaming import fixed_shape_step
from keras_rnnbook.export.verifying import StepWithReference
from keras_rnnbook.graph import (
    CausalModel,
    Chunk,
    Input,
    NamedState,
    StepFunction,
    StepWrapper,
    reading,
    vocabulary_size,
)
from keras_rnnbook.graph.nonfinite import nonfinite_steps
from keras_rnnbook.ops.assertions import with_assertion
from keras_rnnbook.verification import Case, run_isolated


class FiniteInputs(StepWrapper):
    """Fails on a NaN or an infinity that no mask hides."""

    def __init__(self, step: StepFunction, model: CausalModel) -> None:
        super().__init__(step)
        self.model = model
        self.propagates_nan = False

    def __call__(
        self, weights: Sequence[tf.Tensor], state: NamedState, chunk: Chunk
    ) -> tuple[NamedState, Tensors]:
        mask = tf.ones((1, self.hop), tf.bool) if chunk.mask is None else chunk.mask
        with self.reading(weights):
            nonfinite = nonfinite_steps(self.model, self.model.make_batch(chunk.inputs, mask))
        holds = ~tf.reduce_any(nonfinite)
        inputs = [
            with_assertion(holds, x, "inputs must be finite", portable=True)
            if x.dtype.is_floating
            else x
            for x in chunk.inputs
        ]
        return self.wrapped(weights, state, chunk._replace(inputs=inputs))


class Int32Ids(StepWrapper):
    """Takes each input that an embedding reads as int32, whatever dtype the model declares."""

    def __init__(self, step: StepFunction, model: CausalModel) -> None:
        super().__init__(step)
        for (name, x), signal in zip(step.inputs.items(), model.graph.inputs, strict=False):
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


def one_hop_step(source: Source) -> tuple[StepWithReference, CausalModel]:
    """Return the step function for one hop of one stream, and the model that it runs."""
    exported = fixed_shape_step(source, None)
    model = exported.step.model  # type: ignore[attr-defined]
    for signal in model.graph.inputs:
        if signal.dtype == "string":
            raise ValueError(
                f"Expected numbers for C code. Received text in input '{signal.name}'. Let the "
                "model start from ids."
            )

    def is_finite(case: Case) -> bool:
        batch = reading.read_batch(model, case.inputs)
        return run_isolated(lambda: reading.find_nonfinite_steps(model, batch)) is None

    def make_cases() -> list[Case]:
        # The code answers the others with a status.
        cases = [x for x in exported.make_cases() if not x.compares_nans]
        return [x for x in cases if not x.optional or is_finite(x)]

    step = FiniteInputs(exported.step, model)
    return exported._replace(step=step, make_cases=make_cases), model
