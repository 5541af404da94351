"""Forecasts yearly sunspots one step ahead: trains by BPTT and by RTRL, exports, and serves.

The data are NOAA's, in the public domain, and come with statsmodels.
"""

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


def train(gradient: str) -> rb.Sequential:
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


models = {"LSTM by BPTT": train("bptt"), "LSTM by RTRL": train("rtrl")}
linear = AutoReg(counts[:known], 9).fit().apply(counts)
forecasts = {"previous year": counts[:-1], "AR(9)": linear.predict()[1:]}
forecasts |= {name: model.predict(x, verbose=0).ravel() for name, model in models.items()}

model = models["LSTM by RTRL"]
print(report := rb.export.to_onnx(model, options.output / "sunspots.onnx"))
session = onnxruntime.InferenceSession(report.path)
forecasts["ONNX Runtime"] = session.run(["next_year"], {"sunspots": x})[0].ravel()
print(report := rb.export.to_saved_model(model, options.output / "sunspots"))
served = tf.saved_model.load(str(report.path)).signatures["serving_default"]
forecasts["SavedModel"] = served(sunspots=x)["next_year"].numpy().ravel()

print("\nMean squared error, 1921 to 1955")
figure, ax = plt.subplots(figsize=(8, 3.5))
ax.plot(years[known:], counts[known:], "ko", label="measured")
for name, forecast in forecasts.items():
    print(f"  {name:<14}{np.mean((forecast[known - 1 :] - counts[known:]) ** 2):8.1f}")
    if name in ("AR(9)", *models):
        ax.plot(years[known:], forecast[known - 1 :], "--" if "RTRL" in name else "-", label=name)
ax.set(xlabel="year", ylabel="sunspot number", title="One year ahead")
ax.legend()
common.save(figure, options.output / "quickstart.png")
