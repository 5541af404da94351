"""The public exporters. Each chooses the step functions, calls its back end, and verifies."""

from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Literal

import keras
import tensorflow as tf

from keras_rnnbook import _checks, _files
from keras_rnnbook._types import Data
from keras_rnnbook.export import limits
from keras_rnnbook.export.batching import needs_batched_form
from keras_rnnbook.export.fixed_shapes import choose_fixed_step
from keras_rnnbook.export.generation import encoder_decoder_steps
from keras_rnnbook.export.learning import is_learner, prepare_learner
from keras_rnnbook.export.litert import write_litert
from keras_rnnbook.export.onnx import DEFAULT_OPSET, OPSETS, OnnxModel, convert_step, save_onnx
from keras_rnnbook.export.quantization import (
    check_quantize,
    choose_verifier,
    convert_to_int8_onnx,
    write_int8_litert,
)
from keras_rnnbook.export.report import Report, describe_specs
from keras_rnnbook.export.saved_model import find_foreign_files, write_saved_model
from keras_rnnbook.export.signatures import is_stream
from keras_rnnbook.export.source import Source
from keras_rnnbook.export.steps import initial_state_step, whole_sequence_step
from keras_rnnbook.export.streaming import fixed_shape_step, streaming_step
from keras_rnnbook.export.totals import Float32Totals
from keras_rnnbook.export.verifying import FileVerifier, StepWithReference
from keras_rnnbook.layers.streamable import NotCausalError
from keras_rnnbook.models.encoder_decoder import EncoderDecoder
from keras_rnnbook.online.learner import OnlineLearner
from keras_rnnbook.verification import default_tolerance

_DEFAULT_SIGNATURE = "serving_default"


def to_onnx(
    model: keras.Model | OnlineLearner,
    path: _files.PathLike,
    *,
    streaming: bool = False,
    steps: int | None = None,
    part: Literal["generate", "encoder", "decoder"] | None = None,
    opset: int = DEFAULT_OPSET,
    quantize: Literal["int8"] | None = None,
    samples: Data = None,
    tolerance: float | None = None,
    verify: bool = True,
    rows: int | None = None,
) -> Report:
    """Write a model to an ONNX file, with native RNN, LSTM and GRU nodes.

    The batch size and the length are dynamic. The file takes the place of `path` only once ONNX
    Runtime has loaded it and agreed with Keras.

    An `rb.OnlineLearner` gives a file that predicts and then learns, as its `learn` does. It takes
    `target` too, and zeros in its `state_*` start it from where the learner stands.

    Other cells, `layer_norm`, `proj_size`, float64 and rare activations become a `Loop`, and the
    report says why. A wide SRN gets a `Loop` too, as its node is slow on a large batch. Mixed
    precision is written in float32. Your own layers may use `tf.cond`, `tf.while_loop`, `tf.scan`
    and `tf.map_fn`, but not `switch_case`, `keras.ops.scan` or lookup tables. A `TensorArray`
    cannot be written inside `tf.cond` or read in the loop that writes it, and has no `gather`,
    `scatter` or `concat`.

    Args:
        model: A Keras model on this library's layers or on stock ones, or an `rb.OnlineLearner`.
        path: The file to write.
        streaming: Whether to add an input `state_<name>` and an output `next_state_<name>`, each
            `(batch, size)`, for every state tensor of a causal model. Zeros start a stream.
        steps: Fixes a streaming file to a batch size of one and to chunks of this many time steps,
            which makes a call cheaper. As in LiteRT, the warm-up then comes out as zeros.
        part: For an `EncoderDecoder`: "generate" (the default), "encoder" or "decoder".
        opset: The version of the ONNX operator set, from 13 to 18.
        quantize: "int8" stores the weights in 8 bits and multiplies integers, while the state stays
            in float32. It needs `samples`, to calibrate on and to verify over 1,000 time steps.
        samples: A batch of inputs, each `(batch, ...)`, on which to verify the file instead of
            random ones. For a learner it is `(inputs, targets)`.
        tolerance: The largest error allowed, as a share of each output's largest value. The
            default is 1e-4, or more for half precision, and 0.05 for int8.
        verify: False skips the comparison with Keras.
        rows: For a learner that has seen no chunk: how many streams the file takes. One by default.

    Returns:
        A `Report` of the file's inputs and outputs, of what each layer became, and of its error.

    Raises:
        ValueError: If an argument is invalid, or the model cannot do what it asks, as when a
            bidirectional layer is to stream.
        ExportError: If the conversion fails, or the file disagrees with Keras.

    Examples:
        >>> model = rb.Sequential([keras.Input((None, 3), name="x"), rb.layers.GRU(4, name="gru")])
        >>> list(rb.export.to_onnx(model, "model.onnx", streaming=True).inputs)
        ['x', 'state_gru_h']
    """
    _checks.choice("opset", opset, OPSETS)
    _files.check_not_directory(path)
    if part is not None and not isinstance(model, EncoderDecoder):
        raise ValueError(f"Expected `part` only for an EncoderDecoder. Received: part={part!r}")
    is_int8 = check_quantize(quantize, model, samples)
    if is_learner(model, rows):
        verifier = FileVerifier(tolerance, default_tolerance(model.model), verify)
        exported, layers = prepare_learner(model, samples, steps, rows)
        written = convert_step(exported.step, opset)
    else:
        limits.check_variables(getattr(model, "weights", []), "Export a SavedModel")
        source = Source(model, samples)
        verifier = choose_verifier(source, is_int8, tolerance, verify)
        exported = _choose_onnx_step(source, streaming, steps, part)
        convert = partial(convert_to_int8_onnx, source) if is_int8 else convert_step
        written = convert(exported.step, opset)
        layers = _onnx_layer_outcomes(source, written, is_whole_model=part is None)
    with _files.replace_atomically(path) as draft:
        error = verifier.verify(exported, save_onnx(exported.step, written, draft))
    inputs = describe_specs(written.inputs)
    return Report(Path(path), layers, inputs, describe_specs(written.outputs), (), error)


def to_litert(
    model: keras.Model,
    path: _files.PathLike,
    *,
    streaming: bool | None = None,
    steps: int | None = None,
    quantize: Literal["int8"] | None = None,
    samples: Data = None,
    tolerance: float | None = None,
    verify: bool = True,
) -> Report:
    """Write a chunk of a stream, or a whole sequence, to a `.tflite` file of built-in operators.

    Its signature takes `(1, steps, ...)`. That of a stream also takes each `state_<name>`, and
    gives each `next_state_<name>` beside the outputs. Zeros start a stream. The file takes the
    place of `path` only once the LiteRT interpreter has loaded it and agreed with Keras.

    A stream's time steps are written out. In a whole sequence of over 64, a recurrent layer runs in
    a `WHILE`, which many delegates lack and which is slow for thousands of time steps. An
    `EncoderDecoder` and a dilated transposed convolution are refused.

    Args:
        model: A Keras model, on this library's layers or on stock ones.
        path: The file to write.
        streaming: True writes a stream, and False a function of one whole sequence, which has no
            state. By default it is a stream if the model can run as one.
        steps: For a stream, the length of a chunk: a multiple of the model's hop, and by default
            one hop. For a whole sequence, its length: by default the one that the model declares,
            or else that of `samples`.
        quantize: "int8" stores the weights in 8 bits and multiplies integers, while the state stays
            in float32. It needs `samples`, to calibrate on and to verify over 1,000 time steps.
        samples: A batch of inputs, each `(batch, ...)`, on which to verify the file instead of
            random ones.
        tolerance: The largest error allowed, as a share of each output's largest value. The
            default is 1e-4, or more for half precision, and 0.05 for int8.
        verify: False skips the comparison with Keras.

    Returns:
        A `Report` of the file's kind, of its inputs and outputs, and of its error.

    Raises:
        ValueError: If an argument is invalid, a whole sequence has no length, the model cannot
            stream and is asked to, or it computes in float64.
        ExportError: If the conversion fails, or the file disagrees with Keras.
        ImportError: If the extra `litert` is not installed.

    Examples:
        >>> model = rb.Sequential([keras.Input((None, 3), name="x"), rb.layers.GRU(4, name="gru")])
        >>> rb.export.to_litert(model, "model.tflite", steps=4).inputs
        {'x': 'float32 (1, 4, 3)', 'state_gru_h': 'float32 (1, 4)'}
        >>> rb.export.to_litert(model, "model.tflite", streaming=False, steps=4).inputs
        {'x': 'float32 (1, 4, 3)'}
    """
    _checks.import_optional("ai_edge_litert.interpreter", "ai-edge-litert", "litert")
    _files.check_not_directory(path)
    is_int8 = check_quantize(quantize, model, samples)
    limits.check_variables(getattr(model, "weights", []), "Export a SavedModel")
    source = Source(model, samples)
    _check_no_float64(source)
    verifier = choose_verifier(source, is_int8, tolerance, verify)
    exported = choose_fixed_step(source, streaming, steps)
    exported = exported._replace(step=Float32Totals(exported.step))
    write = partial(write_int8_litert, source) if is_int8 else write_litert
    with _files.replace_atomically(path) as draft:
        file = write(exported.step, draft)
        error = verifier.verify(exported, file.run)
    layers = {
        name: "built-in operators, "
        + ("in a WHILE loop" if getattr(layer, "cell", layer) in file.looped_cells else "no loop")
        for name, layer in source.leaves().items()
    }
    specs = describe_specs(file.inputs), describe_specs(file.outputs)
    return Report(Path(path), layers, *specs, (), error, streaming=is_stream(exported.step))


def to_saved_model(
    model: keras.Model | OnlineLearner,
    path: _files.PathLike,
    *,
    version: int | None = None,
    samples: Data = None,
    tolerance: float | None = None,
    verify: bool = True,
    rows: int | None = None,
) -> Report:
    """Write a folder that TensorFlow serves without Keras, XLA or this package.

    Its signature `serving_default` takes whole sequences. A causal model also gets
    `initial_state(batch_size)` and `step`, which takes a chunk and each `state_<name>`, and
    returns the outputs and each `next_state_<name>`. For an `EncoderDecoder`, `serving_default`
    generates greedily, beside `encoder` and `decoder`. For a server that batches requests, each
    signature has a `batched_*` form in which every batch element brings its own length.

    For an `rb.OnlineLearner`, `step` and `serving_default` take `target` too, and learn from it.

    In a `batched_*` signature each sequence `x` comes with `x_length`, and `max_length` is a
    vector. All are int32 of shape `(batch,)`, and `batched_initial_state` takes any such vector as
    `rows`. A running TensorFlow Serving never reloads a version, so write a new one.

    Args:
        model: A Keras model on this library's layers or on stock ones, or an `rb.OnlineLearner`.
        path: The folder to write. It must be new, or hold just a SavedModel.
        version: If given, the folder is `path/<version>`, as TensorFlow Serving expects.
        samples: A batch of inputs, each `(batch, ...)`, on which to verify the signatures instead
            of random ones. For a learner it is `(inputs, targets)`.
        tolerance: The largest error allowed, as a share of each output's largest value. The
            default is 1e-4, or more for half precision.
        verify: False skips the comparison with Keras.
        rows: For a learner that has seen no chunk: how many streams the file takes. One by default.

    Returns:
        A `Report` of the signatures, of the inputs and outputs of the default one, and of the
        largest error of any.

    Raises:
        ValueError: If an argument is invalid, or the folder holds other files.
        ExportError: If the model needs XLA, cuDNN or Python, or a signature disagrees with Keras.

    Examples:
        >>> model = rb.Sequential([keras.Input((None, 3)), rb.layers.GRU(4)])
        >>> rb.export.to_saved_model(model, "served", version=1).signatures[:3]
        ('serving_default', 'initial_state', 'step')
    """
    folder = _files.local_path(path)
    if version is not None:
        folder /= str(_checks.integer("version", version, 0))
    _check_replaceable(folder)
    if is_learner(model, rows):
        verifier = FileVerifier(tolerance, default_tolerance(model.model), verify)
        exported, layers = prepare_learner(model, samples, None, rows)
        signatures = {
            _DEFAULT_SIGNATURE: exported,
            "initial_state": initial_state_step(exported.step),
            "step": exported,
        }
        return _export_saved_model(signatures, {}, [], folder, verifier, layers)
    source = Source(model, samples)
    verifier = FileVerifier(tolerance, source.tolerance, verify)
    signatures, batched = _choose_signatures(source)
    layers = dict.fromkeys(source.leaves(), "plain TensorFlow operations")
    tables = _lookup_tables(source.layers)
    return _export_saved_model(signatures, batched, tables, folder, verifier, layers)


def _choose_onnx_step(
    source: Source, streaming: bool, steps: int | None, part: str | None
) -> StepWithReference:
    if steps is not None and not streaming:
        raise ValueError(f"Expected `steps` only for a streaming file. Received: steps={steps}")
    if isinstance(source.model, EncoderDecoder):
        if streaming:
            raise ValueError('An EncoderDecoder steps by `part="encoder"` and `part="decoder"`.')
        parts = encoder_decoder_steps(source)
        return parts[_checks.choice("part", part or "generate", parts)]
    if steps is not None:
        return fixed_shape_step(source, steps)
    if streaming:
        return streaming_step(source, source.causal())
    if source.stateful:
        raise ValueError(
            f"{_checks.describe(source.stateful[0])} is stateful, and an ONNX file keeps nothing "
            "between calls. Pass `streaming=True`, which makes the state an input and an output."
        )
    return whole_sequence_step(source)


def _onnx_layer_outcomes(
    source: Source, written: OnnxModel, is_whole_model: bool
) -> dict[str, str]:
    """Return what each recurrent layer in the file became, by the layer's name."""
    outcomes = {}
    for name, layer in source.leaves().items():
        cell = getattr(layer, "cell", layer)
        if cell in written.cell_outcomes:
            outcomes[name] = written.cell_outcomes[cell]
        elif is_whole_model:
            outcomes[name] = "Loop: a stock layer with no counterpart"
    return outcomes


def _check_no_float64(source: Source) -> None:
    in_float64 = [x for x in source.layers if x.weights and x.compute_dtype == "float64"]
    if in_float64:
        raise ValueError(
            "Expected float32, as LiteRT lacks most operators in float64. Received "
            f"{_checks.describe(in_float64[-1])} in float64. Make the model with "
            '`dtype="float32"`, after taking any large offset off its signals; or export ONNX.'
        )


def _check_replaceable(folder: Path) -> None:
    """Refuse a folder that holds more than a SavedModel, and warn of replacing a served version."""
    foreign_files = find_foreign_files(folder)
    if foreign_files:
        raise ValueError(
            f"Expected '{folder}' to be new, or to hold just a SavedModel to replace. It holds "
            f"'{foreign_files[0].name}', which would be lost. Choose another path."
        )
    if folder.name.isdigit() and (folder / "saved_model.pb").exists():
        _checks.warn(
            f"Replacing version {folder.name} in '{folder.parent}'. A running TensorFlow Serving "
            "does not load a version again, so pass a higher `version` to have it served."
        )


def _choose_signatures(
    source: Source,
) -> tuple[dict[str, StepWithReference], dict[str, StepWithReference]]:
    """Return a model's signatures by name, and the step functions of its batched signatures."""
    if isinstance(source.model, EncoderDecoder):
        parts = encoder_decoder_steps(source)
        signatures = {_DEFAULT_SIGNATURE: parts.pop("generate"), **parts}
        return signatures, _batched_signatures(signatures)
    signatures = {_DEFAULT_SIGNATURE: whole_sequence_step(source)}
    try:
        causal = source.causal()
    except NotCausalError:
        return signatures, _batched_signatures(signatures)
    if causal.state_specs:
        stream = streaming_step(source, causal)
        signatures["initial_state"] = initial_state_step(stream.step)
        signatures["step"] = stream
    to_batch = dict(signatures)
    if causal.clock.latency:
        # In a server's batch, one request's warm-up must not change the length of another's reply.
        to_batch["step"] = streaming_step(source, causal, trims_warm_up=False)
    return signatures, _batched_signatures(to_batch)


def _batched_signatures(
    signatures: Mapping[str, StepWithReference],
) -> dict[str, StepWithReference]:
    """Return those signatures that need a batched form, under the name of that form."""
    return {
        f"batched_{name.removeprefix('serving_')}": _without_optional_cases(exported)
        for name, exported in signatures.items()
        if needs_batched_form(exported.step)
    }


def _without_optional_cases(exported: StepWithReference) -> StepWithReference:
    return exported._replace(
        make_cases=lambda: [case for case in exported.make_cases() if not case.optional]
    )


def _lookup_tables(
    layers: Iterable[keras.Layer],
) -> list[tf.saved_model.experimental.TrackableResource]:
    tables = [getattr(layer, "lookup_table", None) for layer in layers]
    return [x for x in tables if isinstance(x, tf.saved_model.experimental.TrackableResource)]


def _export_saved_model(
    signatures: dict[str, StepWithReference],
    batched: dict[str, StepWithReference],
    tables: list[tf.saved_model.experimental.TrackableResource],
    folder: Path,
    verifier: FileVerifier,
    layers: dict[str, str],
) -> Report:
    """Write a SavedModel, verify each of its signatures, and return the report."""
    steps = {name: exported.step for name, exported in signatures.items()}
    batched_steps = {name: exported.step for name, exported in batched.items()}
    errors = []
    with _files.replace_atomically(folder) as draft:
        saved = write_saved_model(steps, draft, batched_steps, tables)
        for name, exported in (signatures | batched).items():
            errors.append(verifier.verify(exported, saved[name].run))
    largest_error = max((error for error in errors if error is not None), default=None)
    default = saved[_DEFAULT_SIGNATURE]
    inputs = describe_specs(default.inputs)
    outputs = describe_specs(default.outputs)
    return Report(folder, layers, inputs, outputs, tuple(saved), largest_error)
