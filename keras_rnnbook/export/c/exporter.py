"""`to_c`, which writes a model or a learner as a header and a source file."""

import math
import re
from pathlib import Path
from typing import Literal

import keras

from keras_rnnbook import _files
from keras_rnnbook._types import Data
from keras_rnnbook.export import limits
from keras_rnnbook.export.c.compiled import CompiledStep, find_compiler
from keras_rnnbook.export.c.library import generate_library
from keras_rnnbook.export.c.steps import Int32Ids, with_input_checks
from keras_rnnbook.export.fixed_shapes import check_streaming, choose_fixed_step
from keras_rnnbook.export.learning import is_learner, prepare_learner
from keras_rnnbook.export.learning.step import CheckedLearnerStep
from keras_rnnbook.export.onnx import convert_step
from keras_rnnbook.export.quantization import check_quantize, choose_verifier, convert_to_int8_onnx
from keras_rnnbook.export.report import Report, describe_specs
from keras_rnnbook.export.signatures import is_stream
from keras_rnnbook.export.source import Source
from keras_rnnbook.export.verifying import FileVerifier
from keras_rnnbook.graph import CausalModel, Signals, StepFunction, padding_value, vocabulary_size
from keras_rnnbook.online.learner import OnlineLearner, read_session
from keras_rnnbook.verification import default_tolerance

SUFFIXES = (".h", ".c")
# A header with one of these names would be included in the place of the standard one.
_STANDARD_HEADERS = (
    *("assert", "complex", "ctype", "errno", "features", "fenv", "float", "inttypes", "limits"),
    *("locale", "math", "setjmp", "signal", "stdarg", "stdbool", "stddef", "stdint", "stdio"),
    *("stdlib", "string", "tgmath", "time", "wchar", "wctype"),
)


def to_c(
    model: keras.Model | OnlineLearner,
    path: _files.PathLike,
    *,
    streaming: bool | None = None,
    steps: int | None = None,
    quantize: Literal["int8"] | None = None,
    samples: Data = None,
    tolerance: float | None = None,
    verify: bool = True,
    rows: int | None = None,
) -> Report:
    """Write a stream or a whole sequence as C99 that needs only libm: `<path>.h` and `<path>.c`.

    For the path `out/spotter`, the header declares the struct `spotter_state` and the functions
    `spotter_reset`, `spotter_step` and `spotter_restore`, and says what each argument holds. The
    files take their places only once the code has been compiled and has agreed with Keras.

    An `rb.OnlineLearner` gives code that predicts and then learns, as its `learn` does. Its step
    takes the targets after the inputs, and `reset` starts it from where the learner stands.

    - Arguments are row-major arrays of `float`, `double` in a float64 model, `int32_t` for ids, and
      `uint8_t` for booleans. `SPOTTER_INPUT_<NAME>_SIZE` and `SPOTTER_OUTPUT_<NAME>_SIZE` give
      their sizes.
    - `SPOTTER_HOP` is the time steps in a call, and `SPOTTER_LATENCY` those of the warm-up. A whole
      sequence has `SPOTTER_SEQUENCE_LENGTH` instead, and its struct is working memory.
    - A model that looks ahead has `spotter_end(&state, steps_left)` and `SPOTTER_TAIL`.
    - A step returns 0 for `OK`, 1 for `BAD_STATE`, 2 for `NOT_FINITE`, 3 for `BAD_ID`, 4 for
      `BAD_CLASS`, or 5 for `BAD_INPUT`. `spotter_status_text` describes each. A learner's guard
      deals with faulty readings itself.
    - Shapes may not depend on values. Bilinear resizing, random numbers, text, and sorting over
      1,024 values are refused. Under a mask, a convolution sorts the time steps of a call.

    Args:
        model: A Keras model, on this library's layers or on stock ones, or a learner.
        path: The two files without their suffix. Its last part starts each name in the code.
        streaming: True writes a stream, and False a step that takes one whole sequence and
            remembers nothing. By default it is a stream if the model can run as one.
        steps: For a model's stream, the length of a chunk: a multiple of its hop, and by default
            one hop. For a whole sequence, its length: by default the one that the model declares,
            or else that of `samples`.
        quantize: "int8" stores a model's weights in 8 bits and multiplies them as integers. It
            needs `samples`, on which it is calibrated.
        samples: A batch of inputs, each `(batch, ...)`, on which to verify the code instead of
            random ones. For a learner it is `(inputs, targets)`.
        tolerance: The largest error allowed, as a share of each output's largest value. The
            default is 1e-4, or more for half precision and for int8.
        verify: False skips compiling and the comparison with Keras.
        rows: For a learner that has seen no chunk: how many streams a step takes. One by default.

    Returns:
        A `Report` of the step's kind, arguments and error, and of its flash, RAM and operations.

    Raises:
        ValueError: If an argument is invalid, a whole sequence has no length, the model cannot
            stream and is asked to, or it is too large.
        ExportError: If there is no C for an operator, or the code disagrees with Keras.
        ImportError: If there is no compiler with which to verify the code.

    Examples:
        >>> model = rb.Sequential([keras.Input((None, 3), name="x"), rb.layers.GRU(4)])
        >>> rb.export.to_c(model, "spotter").inputs
        {'x': 'float32 (1, 1, 3)'}
        >>> model = rb.Sequential([keras.Input((50, 3)), rb.layers.Bidirectional(rb.layers.GRU(4))])
        >>> rb.export.to_c(model, "tagger").streaming
        False
    """
    header_path, source_path = _read_path(path)
    is_int8 = check_quantize(quantize, model, samples)
    if verify:
        find_compiler()
    if is_learner(model, rows):
        _check_learner_takes_hops(streaming, steps)
        limits.check_c_variables(model.model.weights)
        verifier = FileVerifier(tolerance, default_tolerance(model.model), verify)
        causal: CausalModel = read_session(model, lambda session: session.compiled.model)
        exported, layers = prepare_learner(
            model, samples, causal.clock.hop, rows, CheckedLearnerStep
        )
        signals = causal.graph.inputs
        step = Int32Ids(exported.step, signals)
        limits.check_c_state(step.state.values())
        converted = convert_step(step, native_nodes=False)
    else:
        limits.check_c_variables(getattr(model, "weights", []))
        source = Source(model, samples)
        exported = with_input_checks(source, choose_fixed_step(source, streaming, steps))
        signals = source.samples.signals
        step = Int32Ids(exported.step, signals)
        layers = dict.fromkeys(source.leaves(), "int8 products" if is_int8 else "plain C")
        verifier = choose_verifier(source, is_int8, tolerance, verify)
        if is_int8:
            converted = convert_to_int8_onnx(source, step)
        else:
            converted = convert_step(step, native_nodes=False)

    notes = _notes(step, signals)
    sequences = [name for name, x in zip(step.inputs, signals, strict=False) if x.is_sequence]
    library = generate_library(step, converted, source_path.stem, notes, sequences)
    error = verifier.verify(exported, CompiledStep(library).run) if verify else None
    with (
        _files.replace_atomically(header_path) as header_draft,
        _files.replace_atomically(source_path) as source_draft,
    ):
        header_draft.write_text(library.header)
        source_draft.write_text(library.source)
    specs = describe_specs(library.inputs), describe_specs(library.outputs)
    return Report(source_path, layers, *specs, (), error, library.footprint, is_stream(step))


def _check_learner_takes_hops(streaming: bool | None, steps: int | None) -> None:
    check_streaming(streaming)
    if streaming is False or steps is not None:
        raise ValueError(
            "Expected no `steps` and no `streaming=False` for a learner, whose C code takes one "
            f"hop a call. Received: {streaming=}, {steps=}. Leave them out, or export "
            "`learner.model`, which does not learn."
        )


def _read_path(path: _files.PathLike) -> list[Path]:
    """Return the paths of the header and of the source file."""
    given = _files.local_path(path)
    name = given.stem if given.suffix in SUFFIXES else given.name
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]*", name) or name.lower() in _STANDARD_HEADERS:
        raise ValueError(
            "Expected `path` to end in a name for the C code: a letter, and then letters, digits, "
            f"`_` or `-`, and not that of a standard header. Received: {name!r}"
        )
    paths = [given.with_name(name + suffix) for suffix in SUFFIXES]
    for file in paths:
        _files.check_not_directory(file)
    return paths


def _notes(step: StepFunction, signals: Signals) -> dict[str, str]:
    """Return what the header says of each input, and under "" of the whole."""
    learns = len(step.inputs) > len(signals)
    notes = dict.fromkeys(step.inputs, "It is a target, or NaN for none. A class is its number.")
    notes[""] = "one step that predicts and then learns." if learns else "one step of a stream."
    if not is_stream(step):
        notes[""] = "one whole sequence in a call. It is not a stream."
    for name, signal in zip(step.inputs, signals, strict=False):
        sentences = []
        if size := vocabulary_size(signal):
            sentences.append(f"It holds ids from 0 to {size - 1}.")
        if (padding := padding_value(signal)) is not None:
            values = "any value is NaN" if math.isnan(padding) else f"every value is {padding:g}"
            sentences.append(f"A time step is padding if {values}.")
        notes[name] = " ".join(sentences)
    return notes
