"""In ONNX Runtime: streaming files quantised to int8, beside the same files in float32."""

import logging
import runpy
import tempfile
from functools import partial
from pathlib import Path

import harness
import keras
import numpy as np
import onnxruntime
from onnxruntime.quantization import quantize_dynamic

import keras_rnnbook as rb

logging.disable(logging.WARNING)  # advice to pre-process, once for each file
OnnxStream = runpy.run_path(str(Path(__file__).parents[1] / "export/onnx_stream.py"))["OnnxStream"]
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1

RECIPE = {"op_types_to_quantize": ["LSTM", "MatMul", "Gather"], "reduce_range": True}
LSTM, GRU = (partial(kind, return_sequences=True) for kind in (rb.layers.LSTM, rb.layers.GRU))
Conv1D = partial(keras.layers.Conv1D, padding="causal", activation="tanh")
keras.utils.set_random_seed(0)
# Each model's layers, and the departures from the recipe to show beside it.
MODELS = {
    "2 × LSTM(256)": ([LSTM(256), LSTM(256)], {"without `reduce_range`": {"reduce_range": False}}),
    "2 × LSTM(512)": ([LSTM(512), LSTM(512)], {}),
    "LSTM(32)": ([LSTM(32)], {}),
    "2 × GRU(256)": ([GRU(256), GRU(256)], {}),
    "2 × TDNN(256), 5 taps": ([rb.layers.TDNN(256, 4), rb.layers.TDNN(256, 4)], {}),
    "2 × Conv1D(256), 5 taps": (
        [Conv1D(256, 5), Conv1D(256, 5)],
        {'with `"Conv"`': {"op_types_to_quantize": ["Conv", "MatMul"]}},
    ),
}
x = np.random.default_rng(0).standard_normal((1, 2000, 40), "float32")


def opened(path):
    return OnnxStream(onnxruntime.InferenceSession(path, options), batch=1)


harness.header("Model", "Float32, kB", "Int8, kB", "Float32 step, µs", "Time ratio", "Error")
for name, (layers, departures) in MODELS.items():
    head = keras.layers.Dense(10, name="y")
    model = rb.Sequential([keras.Input((None, 40), name="x"), *layers, head])
    expected = np.array(model(x))
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "float32.onnx"), Path(folder, "int8.onnx")
        rb.export.to_onnx(model, source, streaming=True, verify=False)
        for note, departure in {"": {}, **departures}.items():
            quantize_dynamic(source, target, **RECIPE | departure)
            streams = {path: opened(path) for path in (source, target)}
            y = np.hstack([streams[target]({"x": s})["y"] for s in np.split(x, x.shape[1], 1)])
            steps = {path: partial(stream, {"x": x[:, :1]}) for path, stream in streams.items()}
            times = harness.compare(steps, calls=50)
            harness.row(
                f"{name}, {note}" if note else name,
                *(path.stat().st_size / 1e3 for path in (source, target)),
                1e6 * times[source],
                f"{times[target] / times[source]:.2f}",
                f"{np.abs(y - expected).max() / np.abs(expected).max():.1%}",
            )
