"""Files in int8 beside those in float32: size, time, error, and the accuracy of trained models."""

import argparse
import contextlib
import ctypes
import io
import re
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import harness
import keras
import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter

import keras_rnnbook as rb
from keras_rnnbook.export.c.compiled import FLAGS, find_compiler

ROOT = Path(__file__).parents[1]
OnnxStream = runpy.run_path(str(ROOT / "export/onnx_stream.py"))["OnnxStream"]
CALIBRATION_SAMPLES = 200


def onnx_session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)


def load_onnx(path):
    session = onnx_session(path)

    def new_stream():
        stream = OnnxStream(session, batch=1)
        return lambda x: stream({"x": x})["y"]

    return new_stream


def load_litert(path):
    signature = Interpreter(str(path), num_threads=1).get_signature_runner()
    inputs = signature.get_input_details()

    def new_stream():
        state = {k: np.zeros(v["shape"], v["dtype"]) for k, v in inputs.items() if k != "x"}

        def step(x):
            results = signature(x=x, **state)
            state.update({name: results[f"next_{name}"] for name in state})
            return results["y"]

        return step

    return new_stream


def load_c(path):
    shared = path.with_suffix(".so")
    flags = *FLAGS, "-march=native", "-shared", "-fPIC"
    subprocess.run([*find_compiler(), *flags, path, "-o", shared, "-lm"], check=True)
    library = ctypes.CDLL(shared)
    reset, advance = library[f"{path.stem}_reset"], library[f"{path.stem}_step"]
    header = path.with_suffix(".h").read_text()
    width = int(re.search(r"OUTPUT_Y_SIZE (\d+)", header)[1])
    # No member of the struct has values of more than 8 bytes.
    capacity = 8 * sum(map(int, re.findall(r"\[(\d+)\];", header)))

    def new_stream():
        state, y = ctypes.create_string_buffer(capacity), (ctypes.c_float * width)()
        result = np.frombuffer(y, "float32").reshape(1, 1, width)
        reset(state)

        def step(x):
            if status := advance(state, x.tobytes(), y):
                raise ValueError(f"The step has returned the status {status}.")
            return result.copy()

        return step

    return new_stream


class Format(NamedTuple):
    export: Callable  # writes a file for one time step of one stream, from "x" to "y"
    load: Callable  # takes its path, and returns a function that starts a stream


FORMATS = {
    "ONNX": Format(partial(rb.export.to_onnx, streaming=True, steps=1), load_onnx),
    "LiteRT": Format(rb.export.to_litert, load_litert),
    "C": Format(rb.export.to_c, load_c),
}


def export_both(export, model, samples, folder):
    """The reports of the float32 file and of the int8 one, which has the default tolerance."""
    folder = Path(tempfile.mkdtemp(dir=folder))
    plain = export(model, folder / "float32", verify=False)
    return plain, export(model, folder / "int8", quantize="int8", samples=samples)


def kilobytes(reports):
    return [(x.footprint.flash if x.footprint else x.path.stat().st_size) / 1e3 for x in reports]


def run_stream(step, x):
    return np.hstack([step(x[None, t : t + 1]) for t in range(len(x))])[0]


def untrained_models(folder):
    lstm, gru = (partial(kind, return_sequences=True) for kind in (rb.layers.LSTM, rb.layers.GRU))
    conv = partial(keras.layers.Conv1D, padding="causal", activation="tanh")
    keras.utils.set_random_seed(0)
    models = {
        "LSTM(32)": [lstm(32)],
        "2 × LSTM(256)": [lstm(256), lstm(256)],
        "2 × LSTM(512)": [lstm(512), lstm(512)],
        "2 × GRU(256)": [gru(256), gru(256)],
        "2 × Conv1D(256), 5 taps": [conv(256, 5), conv(256, 5)],
    }
    random = np.random.default_rng(0)
    samples = random.standard_normal((8, 100, 40), "float32")
    x = random.standard_normal((2000, 40), "float32")

    sizes = "Float32, kB", "Int8, kB"
    harness.header("Model", "Format", *sizes, "Float32 step, µs", "Time ratio", "Error")
    for name, layers in models.items():
        head = keras.layers.Dense(10, name="y")
        model = rb.Sequential([keras.Input((None, 40), name="x"), *layers, head])
        expected = np.array(model(x[None]))[0]
        for label, (export, load) in FORMATS.items():
            reports = export_both(export, model, samples, folder)
            plain, int8 = (load(report.path)() for report in reports)
            error = abs(run_stream(int8, x) - expected).max() / abs(expected).max()
            steps = {"float32": partial(plain, x[None, :1]), "int8": partial(int8, x[None, :1])}
            times = harness.compare(steps, calls=50)
            ratio = f"{times['int8'] / times['float32']:.2f}"
            microseconds = 1e6 * times["float32"]
            harness.row(name, label, *kilobytes(reports), microseconds, ratio, f"{error:.1%}")


def run_example(name, folder):
    """Train an example with its default settings, and return its variables."""
    sys.argv = [name, "--output", folder]
    with contextlib.redirect_stdout(io.StringIO()):
        return runpy.run_path(str(ROOT / "examples" / name))


def accuracy_row(name, label, reports, predict, truth):
    shares = [f"{np.mean(predict(report.path) == truth):.2%}" for report in reports]
    harness.row(name, label, *kilobytes(reports), *shares, f"{reports[1].error:.1%}")


def whole_sequences_row(name, model, samples, x, read_labels, truth, folder):
    def predict(path):
        session = onnx_session(path)
        return read_labels(session.run(None, {session.get_inputs()[0].name: x})[0].argmax(-1))

    reports = export_both(rb.export.to_onnx, model, samples, folder)
    accuracy_row(name, "ONNX, whole sequences", reports, predict, truth)


def causal_tagger(kind, atis):
    """The tagger of the ATIS example with one direction only, so that it streams."""
    keras.utils.set_random_seed(0)
    layers = [
        keras.Input((None,), dtype="int32", name="x"),
        keras.layers.Embedding(len(atis["ids"]) + 2, 64, mask_zero=True),
        kind(128, return_sequences=True),
        keras.layers.Dropout(0.3),
        keras.layers.Dense(len(atis["tags"]), activation="softmax", name="y"),
    ]
    model = rb.Sequential(layers)
    rate = keras.optimizers.schedules.CosineDecay(0.01, len(atis["data"]))
    model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy")
    model.fit(atis["data"], verbose=0)
    return model


def trained_models(folder):
    sys.path.insert(0, str(ROOT / "examples"))
    vowels, atis = run_example("vowels.py", folder), run_example("atis.py", folder)
    sizes = "Float32, kB", "Int8, kB"
    harness.header("Model", "Format", *sizes, "Float32 accuracy", "Int8 accuracy", "`Report.error`")
    samples, x = (vowels[key].astype("float32") for key in ("x", "x_scored"))
    name = "Vowels, bidirectional LSTM"
    whole_sequences_row(name, vowels["model"], samples, x, np.asarray, vowels["y_scored"], folder)

    samples = rb.pad(atis["hidden"][:CALIBRATION_SAMPLES])
    x, tags, truth = atis["x"].astype("int32"), np.array(atis["tags"]), atis["truth"]
    name = "ATIS, bidirectional LSTM"
    whole_sequences_row(name, atis["model"], samples, x, lambda y: tags[y[x > 0]], truth, folder)

    def tag(load, path):
        new_stream = load(path)
        return tags[np.vstack([run_stream(new_stream(), ids[ids > 0]) for ids in x]).argmax(-1)]

    for kind in rb.layers.LSTM, rb.layers.GRU:
        model = causal_tagger(kind, atis)
        for label, (export, load) in FORMATS.items():
            reports = export_both(export, model, samples, folder)
            accuracy_row(f"ATIS, {kind.__name__}(128)", label, reports, partial(tag, load), truth)


flags = argparse.ArgumentParser(description=__doc__)
flags.add_argument("--trained", action="store_true", help="train on real data, and score the files")
measure = trained_models if flags.parse_args().trained else untrained_models
with tempfile.TemporaryDirectory() as scratch:
    measure(scratch)
