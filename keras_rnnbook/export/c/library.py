"""Writes the header and the source file of a step function."""

import math
from collections.abc import Collection, Mapping
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_rnnbook.export.c import generator, wording
from keras_rnnbook.export.c.generator import Argument, c_type
from keras_rnnbook.export.c.layout import StateLayout, identifiers
from keras_rnnbook.export.onnx import OnnxModel
from keras_rnnbook.export.report import ExportError, Footprint
from keras_rnnbook.export.signatures import chunk_length, is_stream
from keras_rnnbook.graph import StepFunction
from keras_rnnbook.graph.step import ENDING, STEPS_LEFT


class Status(IntEnum):
    """What a C function returns. Users' programs may store these numbers."""

    OK = 0
    BAD_STATE = 1
    NOT_FINITE = 2
    BAD_ID = 3
    BAD_CLASS = 4
    BAD_INPUT = 5


_STATUS_TEXTS = {
    Status.OK: "success",
    Status.BAD_STATE: "the state was never reset, or belongs to another export",
    Status.NOT_FINITE: "an input is NaN or infinite, and no mask hides it",
    Status.BAD_ID: "an id lies outside its vocabulary or its table",
    Status.BAD_CLASS: "a target is a class that the output lacks",
    Status.BAD_INPUT: "the padding or the length is refused, or an integer is divided by zero",
}
# How the messages of the run-time checks begin. Any other check gives `BAD_INPUT`.
_STATUS_BY_MESSAGE = {
    "inputs must be finite": Status.NOT_FINITE,
    "Expected the ids": Status.BAD_ID,
    "an index must": Status.BAD_ID,
    "classes must": Status.BAD_CLASS,
}


class Library(NamedTuple):
    """The generated code of a step function.

    Attributes:
        name: The stem of the two files. `prefix` starts each of their public names.
        inputs, outputs: The dtype and the shape of each argument of the step, by name.
    """

    name: str
    prefix: str
    header: str
    source: str
    layout: StateLayout
    inputs: dict[str, tf.TensorSpec]
    outputs: dict[str, tf.TensorSpec]
    footprint: Footprint


def generate_library(
    step: StepFunction,
    model: OnnxModel,
    name: str,
    notes: Mapping[str, str] | None = None,
    sequences: Collection[str] = (),
) -> Library:
    """Return the C code of a step function, given its ONNX form.

    Args:
        step: All its shapes are fixed. `reset` gives its initial state.
        model: The result of `convert_step` without native nodes, quantised or not.
        name: The stem of the files. With its hyphens as underscores it must be an identifier.
        notes: What the header is to say of the code as a whole, under "", and of each input.
        sequences: If the step is no stream, the names of its inputs that are whole sequences.

    Raises:
        ExportError: If there is no C for one of its operators or dtypes.
    """
    try:
        return _Writer(step, model, name, notes or {}, sequences).library()
    except generator.UnsupportedError as error:
        raise ExportError(
            f"The C generator has no code for {error}. Replace the layer that needs it, or use "
            "ONNX or TensorFlow for this model."
        ) from error


class _Writer:
    def __init__(
        self,
        step: StepFunction,
        model: OnnxModel,
        name: str,
        notes: Mapping[str, str],
        sequences: Collection[str],
    ) -> None:
        self._is_stream = is_stream(step)
        self._sequences = sequences
        self._step = step
        self._name = name
        self._notes = notes
        self._prefix = name.replace("-", "_")
        self._macro = self._prefix.upper()
        first_input = next(iter(step.inputs.values()))
        state_specs = {name: _as_held(spec) for name, spec in step.state.items()}
        initial = step.initial_state(1)
        self._initial = {
            name: np.asarray(initial[name], spec.dtype.as_numpy_dtype)
            for name, spec in state_specs.items()
        }
        exported = [*step.variables, *self._initial.values()]
        self._layout = StateLayout(state_specs, first_input.spec.shape[0], exported)
        self._input_specs = {name: _as_held(model.inputs[name]) for name in step.inputs}
        self._inputs = _arguments("input", self._input_specs)
        self._state = {
            name: _argument(f"state->{self._layout.members[name]}", spec)
            for name, spec in state_specs.items()
        }
        locations = identifiers("output", step.outputs)
        self._function = generator.generate_function(
            model.proto,
            list(self._inputs.values()),
            locations,
            list(self._state.values()),
            self._status_of,
        )
        self._outputs = dict(zip(step.outputs, self._function.outputs, strict=True))
        self._output_specs = {
            name: tf.TensorSpec(x.shape, x.dtype) for name, x in self._outputs.items()
        }

    def library(self) -> Library:
        function = self._function
        start = {name: x for name, x in self._initial.items() if x.any()}
        alignment = max([4, *(x.dtype.itemsize for x in self._state.values())])
        size = self._layout.dtype.itemsize
        for dtype, length in function.workspace.values():
            size += -size % dtype.itemsize + dtype.itemsize * length
            alignment = max(alignment, dtype.itemsize)
        footprint = Footprint(
            constants=function.constant_bytes + sum(x.nbytes for x in start.values()),
            code=function.code_bytes,
            state=size + -size % alignment,
            stack=function.stack_bytes,
            operations=function.operations,
        )
        header = "\n".join(self._header(footprint)) + "\n"
        source = "\n".join(self._source(start)) + "\n"
        specs = self._input_specs, self._output_specs
        return Library(self._name, self._prefix, header, source, self._layout, *specs, footprint)

    def _status_of(self, message: str) -> str:
        matches = (x for start, x in _STATUS_BY_MESSAGE.items() if message.startswith(start))
        return f"{self._macro}_{next(matches, Status.BAD_INPUT).name}"

    def _prototypes(self) -> dict[str, str]:
        prefix = self._prefix
        state = f"{prefix}_state *state"
        parameters = [f"const {c_type(x.dtype)} *{x.location}" for x in self._inputs.values()]
        parameters += [f"{c_type(x.dtype)} *{x.location}" for x in self._outputs.values()]
        step = f"int {prefix}_step({', '.join([state, *parameters])})"
        if len(step) > wording.LINE_WIDTH:
            step = f"int {prefix}_step(\n    " + ",\n    ".join([state, *parameters]) + ")"
        end = {"end": f"void {prefix}_end({state}, int32_t steps_left)"}
        return (end if self._step.tail is not None else {}) | {
            "reset": f"void {prefix}_reset({state})",
            "step": step,
            "restore": f"int {prefix}_restore({state}, const void *stored, size_t size)",
            "status_text": f"const char *{prefix}_status_text(int status)",
        }

    def _header(self, footprint: Footprint) -> list[str]:
        prefix, macro = self._prefix, self._macro
        prototypes = self._prototypes()
        arguments = [*self._inputs.values(), *self._outputs.values()]
        return [
            *wording.comment(
                f"{self._name}: {self._notes.get('', 'one step of a stream.')}",
                "",
                "Generated by keras-rnnbook. It is C99, needs only libm, and uses no heap.",
                f"A call takes about {footprint.stack} bytes of stack. For speed, compile it with "
                "-O3 -fno-math-errno -fno-trapping-math -ffp-contract=fast.",
            ),
            f"#ifndef {macro}_H_INCLUDED",
            f"#define {macro}_H_INCLUDED",
            "",
            "#include <stddef.h>",
            "#include <stdint.h>",
            "",
            *wording.if_cplusplus('extern "C" {'),
            "",
            *self._define_lengths(),
            "/* The number of values in each argument. */",
            *(f"#define {macro}_{x.location.upper()}_SIZE {math.prod(x.shape)}" for x in arguments),
            "",
            "enum {",
            *(
                f"  {macro}_{x.name} = {x.value}{',' if x < max(Status) else ''} /* {text} */"
                for x, text in _STATUS_TEXTS.items()
            ),
            "};",
            "",
            *self._struct(),
            "",
            *wording.comment(
                "To store a state, copy this many bytes from the start of its struct. They suit "
                "every processor with the same byte order."
            ),
            f"#define {macro}_STORED_SIZE {self._layout.dtype.itemsize}",
            "",
            "/* Starts a stream. Call it, or restore a state, before the first step. */"
            if self._is_stream
            else "/* Prepares a struct. Call it once, before the first step. */",
            prototypes["reset"] + ";",
            "",
            *self._describe_step(),
            prototypes["step"] + ";",
            "",
            *([*self._describe_end(), prototypes["end"] + ";", ""] if "end" in prototypes else []),
            *wording.comment(
                f"Goes on from stored bytes. If they are not a state of {prefix}, with the weights "
                f"of this export, it returns {macro}_BAD_STATE and changes nothing."
            ),
            prototypes["restore"] + ";",
            "",
            "/* Returns a few words that explain a status. */",
            prototypes["status_text"] + ";",
            "",
            *wording.if_cplusplus("}"),
            "",
            "#endif",
        ]

    def _define_lengths(self) -> list[str]:
        """A whole sequence has no hop, so that a program which feeds chunks does not compile."""
        step, macro = self._step, self._macro
        if self._is_stream:
            hop = chunk_length(step)
            return [
                f"#define {macro}_HOP {hop} /* the input time steps that a call takes */",
                f"#define {macro}_LATENCY {step.latency} /* those before the first output */",
                "",
            ]
        if not self._sequences:
            return []
        length = max(self._inputs[name].shape[1] for name in self._sequences)
        return [f"#define {macro}_SEQUENCE_LENGTH {length} /* that of the longest input */", ""]

    def _struct(self) -> list[str]:
        words = len(self._layout.signature)
        members = [f"uint32_t signature[{words}]; /* shows that the rest belongs to this export */"]
        for name, member in self._layout.members.items():
            dtype, shape = self._state[name][1:]
            members.append(
                f"{c_type(dtype)} {member}[{math.prod(shape)}]; /* {wording.quoted(name)} */"
            )
        for member, (dtype, length) in self._function.workspace.items():
            members.append(f"{c_type(dtype)} {member}[{length}]; /* used only within a call */")
        return [
            "/* Everything that changes. Streams with a struct each can run side by side. */"
            if self._is_stream
            else "/* The working memory. Calls with a struct each can run side by side. */",
            "typedef struct {",
            *(f"  {member}" for member in members),
            f"}} {self._prefix}_state;",
        ]

    def _describe_step(self) -> list[str]:
        if not self._is_stream:
            return self._describe_whole_sequence()
        lines = [
            f"Advances by one hop, and returns {self._macro}_OK. With any other status, the state "
            "and the outputs are as they were. Each argument is an array in row-major order.",
            "",
        ]
        for name, x in self._inputs.items():
            is_sequence = self._step.inputs[name].timing is not None
            lines.append(wording.describe_argument(name, x, is_sequence, self._notes.get(name, "")))
        for name, x in self._outputs.items():
            timing = self._step.outputs[name]
            note = "It is the value so far." if timing is None else ""
            if timing is not None and timing.warm_up:
                steps = wording.counted(timing.warm_up, "time step")
                note = f"It is zero during a warm-up of {steps}."
            lines.append(wording.describe_argument(name, x, timing is not None, note))
        return wording.comment(*lines)

    def _describe_end(self) -> list[str]:
        return [
            f"#define {self._macro}_TAIL {self._step.tail} /* the input time steps to run on */",
            *wording.comment(
                "Ends the stream after `steps_left` more input time steps. The model looks ahead, "
                f"so go on with zeros for {self._macro}_TAIL time steps past that end to get its "
                "last outputs. Outputs past their end are zero. Then reset the state."
            ),
        ]

    def _describe_whole_sequence(self) -> list[str]:
        lines = [
            f"Runs the model on one whole sequence, and returns {self._macro}_OK. A call remembers "
            "nothing of the one before it, so do not feed it the chunks of a longer sequence. With "
            "any other status, the outputs are as they were. Each argument is an array in "
            "row-major order.",
            "",
        ]
        for name, x in (self._inputs | self._outputs).items():
            note = self._notes.get(name, "")
            lines.append(
                wording.describe_argument(name, x, name in self._sequences, note, "sequence")
            )
        return wording.comment(*lines)

    def _source(self, start: Mapping[str, np.ndarray]) -> list[str]:
        macro = self._macro
        prototypes = self._prototypes()
        starts = {f"rb_start_{i}": name for i, name in enumerate(start)}
        bad_state = f"return {macro}_BAD_STATE;"
        reset = [
            f"memset(state, 0, {macro}_STORED_SIZE);",
            "memcpy(state->signature, rb_signature, sizeof rb_signature);",
            *(f"memcpy({self._state[x].location}, {c}, sizeof {c});" for c, x in starts.items()),
        ]
        step = [
            f"if (memcmp(state->signature, rb_signature, sizeof rb_signature)) {bad_state}",
            *self._function.body,
            f"return {macro}_OK;",
        ]
        restore = [
            f"if (size < {macro}_STORED_SIZE) {bad_state}",
            f"if (memcmp(stored, rb_signature, sizeof rb_signature)) {bad_state}",
            f"memmove(state, stored, {macro}_STORED_SIZE);",
            f"return {macro}_OK;",
        ]
        status_text = [
            *(f'if (status == {macro}_{x.name}) return "{s}";' for x, s in _STATUS_TEXTS.items()),
            'return "no status of this code";',
        ]
        lines = [
            f"/* Generated by keras-rnnbook. See {self._name}.h. */",
            f'#include "{self._name}.h"',
            "",
            "#include <math.h>",
            "#include <string.h>",
            "",
            *self._function.definitions,
            "",
            *generator.define_constant("rb_signature", self._layout.signature),
        ]
        for constant, name in starts.items():
            lines += ["", *generator.define_constant(constant, start[name])]
        bodies = {"reset": reset, "step": step, "restore": restore, "status_text": status_text}
        if "end" in prototypes:
            bodies["end"] = [
                f"{self._state[ENDING].location}[0] = 1;",
                f"{self._state[STEPS_LEFT].location}[0] = (float)steps_left;",
            ]
        for name, body in bodies.items():
            lines += ["", *generator.braced(prototypes[name], body)]
        return lines


def _as_held(spec: tf.TensorSpec) -> tf.TensorSpec:
    """C99 has no half precision, so the code takes, holds and computes float32 in its place."""
    return tf.TensorSpec(spec.shape, tf.float32) if spec.dtype in (tf.half, tf.bfloat16) else spec


def _argument(location: str, spec: tf.TensorSpec) -> Argument:
    if not spec.shape.is_fully_defined():
        raise generator.UnsupportedError(f"a tensor of the free shape {spec.shape}")
    return Argument(location, np.dtype(spec.dtype.as_numpy_dtype), tuple(spec.shape))


def _arguments(prefix: str, specs: Mapping[str, tf.TensorSpec]) -> dict[str, Argument]:
    arguments = map(_argument, identifiers(prefix, specs), specs.values())
    return dict(zip(specs, arguments, strict=True))
