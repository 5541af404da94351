"""`rnnbook-export`: exports a saved `.keras` model, or a saved learner."""

import argparse
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path

import keras

from keras_rnnbook import _files
from keras_rnnbook.export import Report, to_litert, to_onnx, to_saved_model
from keras_rnnbook.export.source import Source
from keras_rnnbook.online.learner import OnlineLearner

# With their flags.
_KINDS = {".onnx": ("ONNX", ["part", "opset", "steps", "rows"]), ".tflite": ("LiteRT", ["steps"])}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="rnnbook-export", description="Export a model or a learner, and verify the result."
    )
    add = parser.add_argument
    add("model", type=Path, help="a .keras file or a saved learner, opened in safe mode")
    add("target", type=Path, help="a file ending in .onnx or .tflite, or else a SavedModel folder")
    add("--streaming", action="store_true", help="require explicit state inputs and outputs")
    add("--part", choices=["generate", "encoder", "decoder"], help="ONNX: of an EncoderDecoder")
    add("--opset", type=int, help="ONNX: the operator set (default 17)")
    add("--steps", type=int, help="the fixed length of a chunk (LiteRT's default: one hop)")
    add("--rows", type=int, help="for a learner that has seen no chunk: its streams (default 1)")
    add("--version", type=int, help="SavedModel: write to TARGET/VERSION")
    add("--tolerance", type=float, help="the largest error allowed (default 1e-4)")
    add("--no-verify", action="store_true", help="skip the comparison with Keras")
    options = parser.parse_args(arguments)
    try:
        print(_export(options))
    except Exception as error:
        print(f"rnnbook-export: {_one_line(error)}", file=sys.stderr)
        return 1
    return 0


def _export(options: argparse.Namespace) -> Report:
    kind, own = _KINDS.get(options.target.suffix.lower(), ("a SavedModel", ["version", "rows"]))
    for flag in "part", "opset", "steps", "version", "rows":
        if flag not in own and getattr(options, flag) is not None:
            raise ValueError(f"--{flag} does not apply to {kind}.")
    settings = {flag: value for flag in own if (value := getattr(options, flag)) is not None}
    settings |= {"tolerance": options.tolerance, "verify": not options.no_verify}
    model = _load(options.model)
    if kind == "LiteRT":
        return to_litert(model, options.target, **settings)
    if kind == "ONNX":
        return to_onnx(model, options.target, streaming=options.streaming, **settings)
    if options.streaming and isinstance(model, keras.Model):
        Source(model, None).causal()  # A SavedModel streams whenever it can.
    return to_saved_model(model, options.target, **settings)


def _load(path: Path) -> keras.Model | OnlineLearner:
    if not _files.local_path(path).is_file():
        raise ValueError(f"there is no file '{path}'.")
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
        cause: BaseException = error
        while cause.__cause__ or cause.__context__:
            cause = cause.__cause__ or cause.__context__ or cause
        raise ValueError(f"cannot load '{path}': {cause}") from error


def _one_line(error: Exception) -> str:
    text = " ".join(str(error).split())
    return text if len(text) <= 400 else f"{text[:400]}…"
