"""Runs a model's step function as C."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook._types import Arrays, Data, Tensors
from keras_rnnbook.export import limits
from keras_rnnbook.export.c import CompiledStep, StatusError, generate_library
from keras_rnnbook.export.c.compiled import find_compiler
from keras_rnnbook.export.c.steps import one_hop_step
from keras_rnnbook.export.onnx import convert_step
from keras_rnnbook.export.source import Source
from keras_rnnbook.export.verifying import FileVerifier, StepWithReference
from keras_rnnbook.graph import (
    CausalModel,
    Chunk,
    Input,
    NamedState,
    Signal,
    StepFunction,
    StepWrapper,
    Timing,
    reading,
)
from keras_rnnbook.native.errors import advising_tensorflow
from keras_rnnbook.native.packed_state import PackedState
from keras_rnnbook.ops.assertions import assertions_skipped
from keras_rnnbook.verification.chunks import ArrayState

_TRUE = b"\x01"


class _Output(NamedTuple):
    field: str  # in the records that the code gives
    shape: tuple[int, ...] | None  # for one batch element, or None without a time axis
    past_warm_up_field: str | None
    dtype: np.dtype


class _MaskedStep(StepWrapper):
    """Takes a chunk's mask as its last input, and also gives where each warm-up has ended."""

    def __init__(self, step: StepFunction, model: CausalModel) -> None:
        super().__init__(step)
        self._model = model
        # TensorFlow loses the shapes inside a branch when it makes constants of variables.
        self._values = [variable.numpy() for variable in step.variables]
        self.variables = []
        self.delayed = [y for y in model.graph.outputs if y.is_sequence and y.timing.warm_up]
        inputs = [*step.inputs.values(), Input(tf.TensorSpec((1, self.hop), tf.bool), Timing())]
        outputs = [*step.outputs.values(), *(y.timing for y in self.delayed)]
        self.inputs = {f"input_{i}": x for i, x in enumerate(inputs)}
        self.outputs = {f"output_{i}": timing for i, timing in enumerate(outputs)}

    def __call__(
        self, weights: Sequence[tf.Tensor], state: NamedState, chunk: Chunk
    ) -> tuple[NamedState, Tensors]:
        *inputs, mask = chunk.inputs
        weights = list(map(tf.constant, self._values))

        def advance() -> tuple[NamedState, Tensors]:
            return self.wrapped(weights, state, Chunk(inputs))

        def skip() -> tuple[NamedState, Tensors]:
            with assertions_skipped():
                return self.wrapped(weights, state, Chunk(inputs, tf.zeros(mask.shape, tf.bool)))

        # A mask covers whole hops. With a constant one, each branch does only what it must.
        next_state, outputs = tf.cond(mask[0, 0], advance, skip)
        batch = self._model.make_batch(inputs, mask)
        hops_seen = self._model.hops_seen([state[name] for name in self._model.state_specs])
        with self.wrapped.reading(weights):
            flags = [self._model.past_warm_up(batch, y, hops_seen) for y in self.delayed]
        return next_state, [*outputs, *flags]


class NativeRunner:
    """Takes the place of a `StepRunner`. The model's present weights become constants.

    Raises:
        ExportError: If there is no C for the model, or the code disagrees with Keras.
        ImportError: If there is no compiler.
    """

    def __init__(self, model: keras.Model) -> None:
        find_compiler()
        limits.check_c_variables(model.weights)
        source = Source(model, None)
        exported, causal = one_hop_step(source)
        step = _MaskedStep(exported.step, causal)
        with advising_tensorflow():
            library = generate_library(step, convert_step(step, native_nodes=False), "stream")
        self._code = code = CompiledStep(library)
        self._graph = causal.graph
        self._hop = step.hop
        self._tensors = dict.fromkeys(step.state)
        self._zeros = {name: np.asarray(x) for name, x in step.initial_state(1).items()}

        fields = iter(code.output_fields)
        output_fields = [next(fields) for _ in self._graph.outputs]
        self._outputs = [
            _Output(
                field,
                (-1, *code.output_dtype[field].shape[2:]) if y.is_sequence else None,
                next(fields) if y in step.delayed else None,
                _output_dtype(y, code.output_dtype[field].base),
            )
            for field, y in zip(output_fields, self._graph.outputs, strict=True)
        ]
        first, *others = self._graph.inputs
        self._plain_shape = None if others else tuple(first.shape[2:])
        self._plain_dtype = reading.numpy_dtype(first.dtype)
        with advising_tensorflow():
            self._verify(source, exported)

    def __call__(self, state: ArrayState, chunk: Chunk) -> tuple[PackedState, Arrays]:
        """Return the next state and the outputs. An empty state stands for the initial one."""
        batch_size, length = chunk.mask.shape  # type: ignore[union-attr]
        hops = length // self._hop
        inputs = [
            (x if signal.is_sequence else np.repeat(x, hops, axis=0)).tobytes()
            for x, signal in zip(chunk.inputs, self._graph.inputs, strict=True)
        ]
        return self._run(state, batch_size, hops, *inputs, np.asarray(chunk.mask).tobytes())

    def run_plain(
        self, state: ArrayState, batch_size: int | None, x: Data
    ) -> tuple[PackedState, Arrays] | None:
        """Run a chunk that is one well-formed array, and leave its values for the code to check.

        Checking in Python takes longer than a step. So that is done only if this returns None,
        which it does for any other chunk, and for one that the code refuses.
        """
        if type(x) is not np.ndarray or x.ndim < 2 or x.shape[2:] != self._plain_shape:
            return None
        length = x.shape[1]
        if len(x) != batch_size or not length or length % self._hop:
            return None
        array = x
        if x.dtype != self._plain_dtype:
            array = reading.read_input(self._graph.inputs[0], x, (batch_size, "time"))
        try:
            mask = _TRUE * (batch_size * length)
            return self._run(state, batch_size, length // self._hop, array.tobytes(), mask)
        except StatusError:
            return None

    def _run(
        self, state: ArrayState, batch_size: int, hops: int, *inputs: bytes
    ) -> tuple[PackedState, Arrays]:
        code = self._code
        if type(state) is PackedState:
            before = state.buffer
        else:
            zeros = {name: x.repeat(batch_size, axis=0) for name, x in self._zeros.items()}
            before = code.pack(state or zeros, batch_size)
        after, records = code(before, hops, *inputs)
        outputs = []
        for field, shape, flags, dtype in self._outputs:
            y = records[field]  # (batch, hops, 1, ...)
            y = y.reshape((batch_size, *shape)) if shape else y[:, -1, 0]
            if flags:
                has_started = records[flags].reshape(batch_size, -1).any(axis=0)
                y = y[:, np.count_nonzero(~has_started) :]
            outputs.append(np.ascontiguousarray(y, dtype))
        return PackedState(code, after, self._tensors), outputs

    def _verify(self, source: Source, exported: StepWithReference) -> None:
        """Compare the code with Keras. Each hop follows a masked one, which must change nothing."""
        valid = np.ones((1, self._hop), bool)

        def run(state: Mapping[str, np.ndarray], chunk: Chunk) -> tuple[ArrayState, Arrays]:
            state, _ = self._code.run(state, Chunk([*chunk.inputs, ~valid]))
            state, outputs = self._code.run(state, Chunk([*chunk.inputs, valid]))
            return state, outputs[: len(self._outputs)]

        # A user has no `samples=` here with which to replace made-up extremes.
        cases = [case for case in exported.make_cases() if not case.optional]
        verifier = FileVerifier(None, source.tolerance, enabled=True)
        verifier.verify(exported._replace(make_cases=lambda: cases), run)


def _output_dtype(signal: Signal, computed: np.dtype) -> np.dtype:
    """Return the dtype that Keras gives. The code computes half precision in float32."""
    is_half = signal.dtype in ("float16", "bfloat16") and computed == np.float32
    return reading.numpy_dtype(signal.dtype) if is_half else computed
