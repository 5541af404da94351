"""Writes a learner with all its options and a forecaster, with what each goes on to predict.

Run it as `make.py` is run.
"""

import sys
from pathlib import Path

import keras
import numpy as np

import keras_rnnbook as rb

folder = Path(sys.argv[1])
folder.mkdir()
keras.utils.set_random_seed(0)
random = np.random.default_rng(0)
x, known = 100 + random.normal(size=(80, 2)).cumsum(0), random.normal(size=(82, 1))
x[45:55, 1], x[50:, 0] = np.nan, x[50:, 0] + 5000  # stopped at a doubted change of level

layers = [rb.layers.SRN(2, return_sequences=True), keras.layers.Dense(2)]
model = rb.Sequential([keras.Input((None, 2)), *layers])
model.compile(keras.optimizers.Adam(0.01), "mse", gradient=rb.BPTT(2))
learner = rb.OnlineLearner(model, delay=4, standardize=True, guard=True, coverage=0.8)
learner.learn(x[None, :51], x[None, :51])
learner.save(folder / "learner.npz")

forecaster = rb.OnlineForecaster(2)
forecaster.update(x[:51, :1], known[:53])
forecaster.save(folder / "forecaster.npz")
np.savez(
    folder / "expected.npz",
    x=x,
    known=known,
    learner=learner.learn(x[None, 51:], x[None, 51:], interval=True),
    forecaster=forecaster.update(x[51:, :1], known[51:], interval=True),
)
