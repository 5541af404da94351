"""In ONNX Runtime: a masked stock model beside Keras's own export, and a learner beside Python."""

import runpy
import tempfile
import warnings
from functools import partial
from pathlib import Path

import harness
import keras
import numpy as np
import onnxruntime

import keras_rnnbook as rb

warnings.filterwarnings("ignore", message=".*mask")
options = onnxruntime.SessionOptions()
# Idle sessions would otherwise spin on the cores that the timed one needs.
options.add_session_config_entry("session.force_spinning_stop", "1")

harness.header(
    "64 units, 100 steps", "Batch 1, ms", "× Keras's", "Batch 32, ms", "× Keras's", "Step, µs"
)
for kind in ("SimpleRNN", "GRU", "LSTM"):
    layer = getattr(keras.layers, kind)(64, return_sequences=True)
    model = keras.Sequential([keras.Input((None, 16), name="x"), keras.layers.Masking(), layer])
    x = np.random.default_rng(0).standard_normal((32, 100, 16), "float32")
    x[::2, 90:] = x[::3, 40] = 0
    expected = model(x)
    with tempfile.TemporaryDirectory() as folder:
        paths = {name: str(Path(folder, f"{name}.onnx")) for name in ("ours", "keras", "step")}
        rb.export.to_onnx(model, paths["ours"])
        rb.export.to_onnx(model, paths["step"], streaming=True)
        model.export(paths["keras"], "onnx", verbose=False)
        sessions = {name: onnxruntime.InferenceSession(p, options) for name, p in paths.items()}
    step, cells = sessions.pop("step"), []
    for batch in (1, 32):
        runs = {name: partial(s.run, None, {"x": x[:batch]}) for name, s in sessions.items()}
        for run in runs.values():
            np.testing.assert_allclose(run()[0], expected[:batch], atol=1e-3)
        times = harness.compare(runs, calls=10)
        cells += [1e3 * times["ours"], times["keras"] / times["ours"]]
    feed = {piece.name: np.zeros((1, 64), "float32") for piece in step.get_inputs()} | {
        "x": x[:1, :1]
    }
    harness.row(
        kind, *cells, 1e6 * harness.compare({"": partial(step.run, None, feed)}, calls=100)[""]
    )

Client = runpy.run_path(Path(__file__).parents[1] / "export/onnx_learner.py")["OnnxLearner"]
feed = np.random.default_rng(0).standard_normal((200, 1, 1, 5), "float32")
feed = [{"x": x[..., :4], "target": x[..., 4:]} for x in feed]


def through_feed(learn):
    return lambda: [learn(step) for step in feed]


harness.header("One update by RTRL, under Adam", "Python, ms", "File, ms", "With steps=1, ms")
for kind, units in (rb.layers.LSTM, 16), (rb.layers.MinGRU, 256):
    stack = [keras.Input((None, 4), name="x"), kind(units, return_sequences=True)]
    model = rb.Sequential([*stack, keras.layers.Dense(1)])
    model.compile("adam", "mse", gradient="rtrl")
    learner = rb.OnlineLearner(model, guard=False)
    runs = {"Python": through_feed(lambda step, own=learner: own.learn(*step.values()))}
    with tempfile.TemporaryDirectory() as folder:
        for steps in None, 1:
            path = rb.export.to_onnx(learner, Path(folder, "learner.onnx"), steps=steps).path
            runs[steps] = through_feed(Client(path, Path(folder, "state.npz")).learn)
    times = harness.compare(runs, rounds=9)
    harness.row(f"{kind.__name__}({units})", *(1e3 * time / len(feed) for time in times.values()))
