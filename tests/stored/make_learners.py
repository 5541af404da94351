"""Writes learners that are stopped inside a window, with what each goes on to predict.

Between them they hold every kind of entry that a learner's file can. Run it as `make.py` is run.
"""

import sys
from pathlib import Path

import keras
import numpy as np

import keras_rnnbook as rb

folder = Path(sys.argv[1])
folder.mkdir()
random = np.random.default_rng(0)
x, point = random.normal(size=(2, 12, 2)), random.normal(size=(2, 2))
each, last = random.integers(0, 2, (2, 12)), random.normal(size=(2, 2))
x[1, 3] = x[0, 11] = np.nan
expected = {"x": x, "point": point, "each": each, "last": last}

for name, method in {"bptt": rb.BPTT(3), "rtrl": rb.RTRL(3, 2), "snap1": rb.SnAp1(3)}.items():
    inputs = [keras.Input((None, 2), name="x"), keras.Input((2,), name="point")]
    h = keras.layers.Conv1D(2, 2, padding="causal", name="conv")(rb.layers.MaskNaN()(inputs[0]))
    gru = rb.layers.GRU(2, return_sequences=True, recurrent_dropout=0.3, seed=1, name="gru")
    h = gru(h, initial_state=inputs[1])
    mean = keras.layers.GlobalAveragePooling1D(name="mean")(h)
    model = rb.Model(inputs, [keras.layers.Dense(2, "softmax")(h), mean])
    model.set_weights([random.uniform(-0.5, 0.5, w.shape) for w in model.weights])
    losses = ["sparse_categorical_crossentropy", "mse"]
    model.compile(keras.optimizers.Adam(0.05), losses, gradient=method)
    learner = rb.OnlineLearner(model)
    learner.learn([x[:, :5], point], [each[:, :5], None])
    learner.save(folder / f"{name}.npz")
    learner.learn([x[:, 5:10], point], [each[:, 5:10], last])
    outputs = learner.predict([x[:, 10:], point])
    expected |= {f"{name}_each": outputs[0], f"{name}_last": outputs[1]}
np.savez(folder / "expected.npz", **expected)
