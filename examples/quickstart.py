"""Forecasts yearly sunspots: trains by BPTT and by RTRL, exports, and steps in native code.

The data are NOAA's, in the public domain, and come with statsmodels.
"""

import os
import time

# TensorFlow reads these on import. Its notices would bury the demonstration's own.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")

import common
import keras
import matplotlib.pyplot as plt
import numpy as np
import onnxruntime
import statsmodels.api as sm
import tensorflow as tf
from statsmodels.tsa.ar_model import AutoReg

import keras_rnnbook as rb

options = common.parser(__doc__).parse_args()
table = sm.datasets.sunspots.load_pandas().data.query("YEAR <= 1955")
years, counts = table.YEAR.to_numpy(), table.SUNACTIVITY.to_numpy("float32")
known = int((years <= 1920).sum())
x, y = counts[None, :-1, None], counts[None, 1:, None]
scale = float(counts[:known].std())


def train(gradient):
    keras.utils.set_random_seed(options.seed)
    model = rb.Sequential(
        [
            keras.Input((None, 1), name="sunspots"),
            keras.layers.Rescaling(1 / scale),
            rb.layers.LSTM(8, return_sequences=True),
            keras.layers.Dense(1),
            keras.layers.Rescaling(scale, name="next_year"),
        ]
    )
    steps = 20 if options.quick else 300
    model.compile(keras.optimizers.Adam(0.02), "mse", gradient=gradient, steps_per_execution=20)
    record = tf.data.Dataset.from_tensors((x[:, : known - 1], y[:, : known - 1]))
    model.fit(record.repeat(steps), verbose=0)
    return model


def step_through(stream):
    """Return a stream's forecasts when it gets one year a call, and the microseconds of a call."""
    steps = np.split(x, x.shape[1], axis=1)
    stream(steps[0])  # The first call may compile.
    stream.reset()
    start = time.perf_counter()
    outputs = [stream(step) for step in steps]
    return np.ravel(outputs), 1e6 * (time.perf_counter() - start) / len(steps)


def report(name, forecast):
    error = np.mean((forecast[known - 1 :] - counts[known:]) ** 2)
    print(f"  {name:<16}{error:8.1f}", flush=True)


print("An LSTM learns the sunspots of 1700 to 1920, and forecasts 1921 to 1955 a year ahead.")
print("Each figure is the mean squared error of those forecasts.\n\n1. Baselines")
forecasts = {"AR(9)": AutoReg(counts[:known], 9).fit().apply(counts).predict()[1:]}
report("Previous year", counts[:-1])
report("AR(9)", forecasts["AR(9)"])

print("\n2. Training by two methods, which give the same gradient", flush=True)
for method in "BPTT", "RTRL":
    model = train(method.lower())
    name = f"LSTM by {method}"
    forecasts[name] = model.predict(x, verbose=0).ravel()
    report(name, forecasts[name])

figure, ax = plt.subplots(figsize=(8, 3.5))
ax.plot(years[known:], counts[known:], "ko", label="measured")
for name, forecast in forecasts.items():
    ax.plot(years[known:], forecast[known - 1 :], "--" if "RTRL" in name else "-", label=name)
ax.set(xlabel="year", ylabel="sunspot number", title="One year ahead")
ax.legend()
common.save(figure, options.output / "quickstart.png")

print(f"\n3. Exporting to {options.output}/, and running the files", flush=True)
session = onnxruntime.InferenceSession(
    rb.export.to_onnx(model, options.output / "sunspots.onnx").path
)
report("ONNX Runtime", session.run(["next_year"], {"sunspots": x})[0].ravel())
folder = rb.export.to_saved_model(model, options.output / "sunspots").path
served = tf.saved_model.load(str(folder)).signatures["serving_default"]
report("SavedModel", served(sunspots=x)["next_year"].numpy().ravel())
code = rb.export.to_c(model, options.output / "sunspots")
print(f"Wrote {code.path}, which takes about {code.footprint.flash:,} bytes of flash")

print("\n4. Stepping a year at a time", flush=True)
forecast, in_tensorflow = step_through(rb.Stream(model))
report("In TensorFlow", forecast)
forecast, in_c = step_through(rb.Stream(model, native=True))
report("In native code", forecast)
print(f"A step takes {in_c:.1f} µs in native code, and {in_tensorflow:.0f} µs in TensorFlow.")
