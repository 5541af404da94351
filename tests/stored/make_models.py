"""Writes plants' models and a model on the element-wise layers, with what each goes on to give.

Run it as `make.py` is run.
"""

import sys
from pathlib import Path

import keras
import numpy as np
import pandas as pd
from scipy.signal import lfilter

import keras_rnnbook as rb

folder = Path(sys.argv[1])
folder.mkdir()
keras.utils.set_random_seed(0)
random = np.random.default_rng(0)
u = random.uniform(-1, 1, 900)
y = 50 + lfilter([0, 0, 1], [1, -0.7], np.tanh(u)) * np.where(np.arange(900) < 300, 1, 1.5)
y += 0.02 * random.normal(size=900)
x = random.normal(size=(2, 9, 2)).astype("float32")
expected = {"u": u, "y": y, "x": x}

hours = pd.date_range("2026-01-01", periods=300, freq="h")
records = pd.DataFrame({"valve": u[:300]}, hours), pd.DataFrame({"level": y[:300]}, hours)
plants = {
    "state_space": rb.models.StateSpace(2, 3, input_delays=[1]),
    "narx": rb.models.NARX([2], 1, 2),
    "selected": rb.models.select(*records, seconds=0.1, verbose=False),
}
for name, plant in plants.items():
    if name != "selected":
        plant.identify(*records, iterations=10, verbose=False)
    plant.save(folder / f"{name}.keras")
    expected[name] = plant.forecast(u[:250], y[:250], 20, u[250:270], level=0.9)
    plant.adapt(u[300:800], y[300:800])  # from the stored curvature
    expected[f"{name}_adapted"] = plant.simulate(u[800:], y[800:850])

lru = rb.layers.LRU(3, return_sequences=True, min_radius=0.5, max_phase=1.0)
model = rb.Sequential([keras.Input((None, 2)), lru, rb.layers.MinGRU(2, return_sequences=True)])
model.set_weights([random.uniform(-0.5, 0.5, w.shape) for w in model.weights])
model.compile("sgd", "mse", gradient="snap1", missing="value")
model.save(folder / "elementwise.keras")
expected["elementwise"] = model(x)

model = rb.Sequential([keras.Input((None, 2)), rb.layers.LRU(2, return_sequences=True)])
model.compile(keras.optimizers.Adam(0.05), "mse", gradient="rtrl")
learner = rb.OnlineLearner(model)
learner.learn(x[:, :4], x[:, :4])
learner.save(folder / "learner.npz")
expected["learner"] = learner.learn(x[:, 4:], x[:, 4:])

front = keras.layers.Conv1D(2, 5, strides=2), keras.layers.GlobalAveragePooling1D()
model = rb.Sequential([keras.Input((None, 2)), *front])
model.save(folder / "strided.keras")
stream = rb.Stream(model)
stream(x[:, :2])  # within its warm-up
stream.save(folder / "stream.npz")
expected["strided"] = model(x[:, :8])
np.savez(folder / "expected.npz", **expected)
