"""Pickles one object of each kind, and writes what each goes on to give.

Run it as `make.py` is run.
"""

import gzip
import pickle
import sys
from pathlib import Path

import keras
import numpy as np
import pandas as pd

import keras_rnnbook as rb

folder = Path(sys.argv[1])
folder.mkdir()
keras.utils.set_random_seed(0)
random = np.random.default_rng(0)
t = np.arange(700)
u = random.uniform(-1, 1, len(t) + 2)
y = 20 + 3 * np.sin(t * np.pi / 12) + u[:-2] + 0.1 * random.normal(size=len(t))
x = np.stack([u[:40], y[:40] - 20], axis=1)[None].astype("float32")
expected = {"u": u, "y": y, "x": x}


def store(name, item):
    (folder / f"{name}.pkl.gz").write_bytes(gzip.compress(pickle.dumps(item), mtime=0))


def compiled():
    layers = [rb.layers.GRU(2, return_sequences=True), keras.layers.Dense(2)]
    model = rb.Sequential([keras.Input((None, 2)), *layers])
    model.compile(keras.optimizers.Adam(0.01), "mse", gradient=rb.BPTT(2))
    return model


store("model", model := compiled())
expected["model"] = model(x)
stream = rb.Stream(model)
stream(x[:, :21])
store("stream", stream)

for name, options in {"plain": {}, "guarded": {"guard": True, "delay": 1}}.items():
    learner = rb.OnlineLearner(compiled(), **options)
    learner.learn(x[:, :21], x[:, :21])
    store(name, learner)
    expected[name] = learner.learn(x[:, 21:], x[:, 21:])
    expected[f"{name}_error"] = learner.error
store("error", learner.error)

feed = pd.DataFrame({"load": y}, pd.date_range("2026-01-01", periods=len(t), freq="h"))
forecaster = rb.OnlineForecaster(2)
expected["latest"] = np.array(forecaster.update(feed[:400], u[:402], interval=True))[:, -1]
expected["forecaster_error"] = forecaster.error
store("forecaster", forecaster)
expected["forecaster"] = forecaster.update(feed[400:], u[400:])

plant = rb.models.NARX(0, 2, 2)
plant.identify(u[:300], y[:300], iterations=5, verbose=False)
store("plant", plant)
store("forecast", forecast := plant.forecast(u[:300], y[:300], 5, u[300:305], level=0.9))
expected["plant"] = forecast
np.savez(folder / "expected.npz", **expected)
