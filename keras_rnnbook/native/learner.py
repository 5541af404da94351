"""Runs a learner's step as C. It reads the variables before each block, and writes them after."""

from collections.abc import Mapping

import keras
import numpy as np

from keras_rnnbook import _compat
from keras_rnnbook.export.c import CompiledStep, generate_library
from keras_rnnbook.export.c.compiled import find_compiler
from keras_rnnbook.export.learning.preparing import check_covered, make_step
from keras_rnnbook.export.onnx import convert_step
from keras_rnnbook.graph import NamedState
from keras_rnnbook.native.errors import advising_tensorflow
from keras_rnnbook.native.hop_step import HAD_SUMMARY_TARGET, HopStep
from keras_rnnbook.native.packed_state import PackedState
from keras_rnnbook.native.verifying import verify_learning
from keras_rnnbook.online.learning.compiled import BlockResult, CompiledLearner
from keras_rnnbook.online.learning.options import LearnerOptions
from keras_rnnbook.online.learning.step import StepResult
from keras_rnnbook.online.learning.time_steps import Steps
from keras_rnnbook.online.named_state import to_names

# The variables are exchanged once for a block, and C needs no padding, so blocks can be longer.
_BLOCK_FACTOR = 8


class NativeLearner(CompiledLearner):
    """A `CompiledLearner` that learns in C. It still predicts without learning in TensorFlow.

    Raises:
        ValueError: If C does not cover the gradient method, the optimiser or a layer.
        ImportError: If there is no compiler.
    """

    def __init__(
        self, model: keras.Model, options: LearnerOptions, with_noise: bool = True
    ) -> None:
        find_compiler()
        super().__init__(model, options, with_noise)
        check_covered(self, "A native learner")
        if not options.delay:  # With one, each hop would shift up to a block of delayed inputs.
            self.block_hops *= _BLOCK_FACTOR
        for rule, _ in self.model.noises:
            raise ValueError(
                f"A native learner draws no random numbers, and {rule.call} drops values or adds "
                "noise. Set its rate to 0, or leave out `native=True`."
            )

    def run_block(
        self,
        state: NamedState,
        block: Steps,
        had_summary_target: bool,
        is_last: bool,
        hop_by_hop: bool,
    ) -> BlockResult:
        if self.window_size > 1:
            # A change to the model closes the window, and it is then too late to trace that.
            self._program_for(state, block.between(0, 0))
        return self._program_for(state, block)(state, block, had_summary_target, is_last)

    def _program_for(self, state: NamedState, block: Steps) -> "_Program":
        batch_size, hops = block.mask.shape
        key = "native", batch_size, hops == 0
        return self._programs.get(key, lambda: _Program(self, state, block))


class _Program:
    """The compiled step of a learner with some batch size, and its exchange with the variables."""

    def __init__(self, compiled: CompiledLearner, state: NamedState, block: Steps) -> None:
        batch_size, hops = block.mask.shape
        learner_step = make_step(compiled, batch_size, compiled.model.clock.hop)
        self._masked_hop = block.between(0, 0).padded_to(1)
        step = HopStep(learner_step, compiled.empty_state, state, self._masked_hop, min(hops, 1))
        with advising_tensorflow():
            library = generate_library(step, convert_step(step, native_nodes=False), "learner")
        self._code = code = CompiledStep(library)
        fields = iter(code.output_fields)
        self._result_fields = [[next(fields) for _ in part] for part in step.result]
        self._counts_field = next(fields)
        self._tensors = {name: None if name in step.state else x for name, x in state.items()}

        learned = {
            "weights": compiled.model.trainable,
            "optimizer": compiled.keras_model.optimizer.variables,
        }
        written = {name: v.value for name, v in to_names(learned).items() if name in step.state}
        frozen = to_names({"frozen": learner_step.variables})
        read = written | {name: v.value for name, v in frozen.items() if name in step.state}
        self._variable_names = list(read)
        self._members = [code.layout.members[name] for name in read]
        self._written_members = self._members[: len(written)]
        self._read = _compat.array_reader(list(read.values()))
        self._write = _compat.array_writer(list(written.values()))
        self._flag = code.layout.members[HAD_SUMMARY_TARGET]
        if hops:
            # A long delay is cut short, as it is in `state`.
            fresh = compiled.fresh_state(batch_size)
            fresh = {name: x[tuple(map(slice, state[name].shape))] for name, x in fresh.items()}
            verify_learning(compiled, step, code.run, self._with_variables(fresh), block)

    def __call__(
        self, state: Mapping[str, np.ndarray], block: Steps, had_summary_target: bool, is_last: bool
    ) -> BlockResult:
        code = self._code
        batch_size, hops = block.mask.shape
        if type(state) is PackedState and state.code is code:
            before = state.buffer
        else:
            before = code.pack(self._with_variables(state))
        # These members are no part of `state`, so that is still as it was.
        record = code.records(before)
        for member, value in zip(self._members, self._read(), strict=True):
            record[member] = value
        record[self._flag] = had_summary_target

        block = block if hops else self._masked_hop
        inputs = [x.swapaxes(0, 1).tobytes() for x in (*block.inputs, block.mask, *block.targets)]
        ends_chunk = bytes(max(hops - 1, 0)) + (b"\x01" if is_last else b"\x00")
        after, outputs = code(before, len(ends_chunk), *inputs, ends_chunk)
        record = code.records(after)
        self._write([record[member][0] for member in self._written_members])

        def join_hops(field: str) -> np.ndarray:
            y = outputs[field][0]  # (hops, batch, time steps in a hop, ...)
            if hops == 1:
                return y[0]
            y = y[:hops].swapaxes(0, 1).copy()
            return y.reshape((batch_size, hops * y.shape[2], *y.shape[3:]))

        result = StepResult(*[list(map(join_hops, part)) for part in self._result_fields])
        counts = outputs[self._counts_field][0].sum(axis=0)
        return BlockResult(PackedState(code, after, self._tensors), result, counts)  # type: ignore[arg-type]

    def _with_variables(self, state: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return the whole state of the step, for that of a `StreamState`."""
        variables = dict(zip(self._variable_names, self._read(), strict=True))
        return {**state, **variables, HAD_SUMMARY_TARGET: np.array(False)}
