"""The command `rnnbook-export`, which exports a saved `.keras` model or a saved learner."""

import argparse
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np

from keras_rnnbook import _files
from keras_rnnbook._types import Config
from keras_rnnbook.export import Report, to_c, to_litert, to_onnx, to_saved_model
from keras_rnnbook.export.source import Source
from keras_rnnbook.online.learner import OnlineLearner

_MAX_MESSAGE_LENGTH = 400


class _FileFormat(NamedTuple):
    name: str
    flags: tuple[str, ...]  # those of `_FORMAT_FLAGS` that apply to it


_FORMAT_FLAGS = ("part", "opset", "steps", "version", "rows", "quantize")
_ONNX = _FileFormat("ONNX", ("part", "opset", "steps", "rows", "quantize"))
_LITERT = _FileFormat("LiteRT", ("steps", "quantize"))
_C = _FileFormat("C", ("steps", "rows", "quantize"))
_SAVED_MODEL = _FileFormat("a SavedModel", ("version", "rows"))
_FORMAT_OF_SUFFIX = {".onnx": _ONNX, ".tflite": _LITERT, ".c": _C, ".h": _C}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, print the report or a one-line error, and return the exit status."""
    options = _make_parser().parse_args(arguments)
    try:
        print(_export(options))
    except Exception as error:
        print(f"rnnbook-export: {_one_line(error)}", file=sys.stderr)
        return 1
    return 0


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rnnbook-export", description="Export a model or a learner, and verify the result."
    )
    add = parser.add_argument
    add("model", type=Path, help="a .keras file or a saved learner, opened in safe mode")
    add("target", type=Path, help="a .onnx, .tflite or .c file, or else a SavedModel folder")
    add(
        "--streaming",
        action=argparse.BooleanOptionalAction,
        help="require a stream, or one whole sequence (LiteRT and C stream if the model can)",
    )
    add("--part", choices=["generate", "encoder", "decoder"], help="ONNX: of an EncoderDecoder")
    add("--opset", type=int, help="ONNX: the operator set (default 17)")
    add("--steps", type=int, help="the fixed length of a chunk, or of a whole sequence")
    add("--rows", type=int, help="for a learner that has seen no chunk: its streams (default 1)")
    add("--version", type=int, help="SavedModel: write to TARGET/VERSION")
    add("--quantize", choices=["int8"], help="store the weights in 8 bits; needs --samples")
    add(
        "--samples",
        type=Path,
        help="a model's inputs: a .npy file, or a .npz file with their names",
    )
    add("--tolerance", type=float, help="the largest error allowed (default 1e-4; int8: 0.05)")
    add("--no-verify", action="store_true", help="skip the comparison with Keras")
    return parser


def _export(options: argparse.Namespace) -> Report:
    file_format = _FORMAT_OF_SUFFIX.get(options.target.suffix.lower(), _SAVED_MODEL)
    arguments = _exporter_arguments(options, file_format)
    model = _load(options.model)
    if options.samples:
        if isinstance(model, OnlineLearner):
            raise ValueError("--samples does not apply to a learner.")
        arguments["samples"] = _load_samples(options.samples)
    if file_format is _C:
        return to_c(model, options.target, streaming=options.streaming, **arguments)
    if file_format is _LITERT:
        return to_litert(model, options.target, streaming=options.streaming, **arguments)
    if file_format is _ONNX:
        return to_onnx(model, options.target, streaming=bool(options.streaming), **arguments)
    if options.streaming is False:
        raise ValueError(f"--no-streaming does not apply to {file_format.name}.")
    if options.streaming and isinstance(model, keras.Model):
        # A SavedModel streams whenever it can, so the flag only asks for an error if it cannot.
        Source(model, None).causal()
    return to_saved_model(model, options.target, **arguments)


def _exporter_arguments(options: argparse.Namespace, file_format: _FileFormat) -> Config:
    """Return the exporter's keyword arguments, and refuse a flag that is for another format."""
    arguments = {"tolerance": options.tolerance, "verify": not options.no_verify}
    for flag in _FORMAT_FLAGS:
        value = getattr(options, flag)
        if value is None:
            continue
        if flag not in file_format.flags:
            raise ValueError(f"--{flag} does not apply to {file_format.name}.")
        arguments[flag] = value
    return arguments


def _check_is_file(path: Path) -> None:
    if not _files.local_path(path).is_file():
        raise ValueError(f"there is no file '{path}'.")


def _load_samples(path: Path) -> np.ndarray | dict[str, np.ndarray]:
    _check_is_file(path)
    refusal = f"'{path}' is not a .npy or .npz file of numbers, or is damaged."
    try:
        loaded = np.load(_files.local_path(path), allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            arrays = dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(refusal) from error
    # NumPy opens any archive, and gives the bytes of a member that is no array.
    if not all(isinstance(x, np.ndarray) for x in arrays.values()):
        raise ValueError(refusal)
    return arrays


def _load(path: Path) -> keras.Model | OnlineLearner:
    _check_is_file(path)
    if _files.is_archive(path):
        return OnlineLearner.load(path)
    # The suffix keeps Keras from its older loaders, which have no safe mode.
    if path.suffix != ".keras" or not zipfile.is_zipfile(path):
        raise ValueError(f"'{path}' is not a .keras file or a saved learner, or is damaged.")
    _files.check_inflation(path, f"'{path}'")
    _files.check_checksums(path, f"'{path}'")
    try:
        return keras.saving.load_model(path, compile=False, safe_mode=True)
    except Exception as error:
        raise ValueError(f"cannot load '{path}': {_root_cause(error)}") from error


def _root_cause(error: BaseException) -> BaseException:
    earlier = error.__cause__ or error.__context__
    return error if earlier is None else _root_cause(earlier)


def _one_line(error: Exception) -> str:
    text = " ".join(str(error).split())
    return text if len(text) <= _MAX_MESSAGE_LENGTH else f"{text[:_MAX_MESSAGE_LENGTH]}…"
