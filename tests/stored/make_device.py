"""Writes a guarded learner, the state that its exported file reached, and what it then predicts.

Run it as `make.py` is run.
"""

import sys
from pathlib import Path

import keras
import numpy as np
import onnxruntime

import keras_rnnbook as rb

folder = Path(sys.argv[1])
folder.mkdir()
keras.utils.set_random_seed(0)
x = (100 + np.random.default_rng(0).normal(size=(1, 60, 2))).astype("float32")

model = rb.Sequential([keras.Input((None, 2), name="x"), rb.layers.SRN(2, return_sequences=True)])
model.add(keras.layers.Dense(2))
model.compile(keras.optimizers.SGD(0.05), "mse", gradient="rtrl")
learner = rb.OnlineLearner(model, standardize=True, guard=True)
learner.save(folder / "learner.npz")

path = rb.export.to_onnx(learner, folder / "learner.onnx").path
session = onnxruntime.InferenceSession(path)
kinds = {"tensor(float)": "float32", "tensor(double)": "float64", "tensor(int64)": "int64"}
pieces = [piece for piece in session.get_inputs() if piece.name.startswith("state_")]
zeros = {piece.name: np.zeros(piece.shape, kinds[piece.type]) for piece in pieces}
given = zeros | {"x": x[:, :40], "target": x[:, :40]}
state = session.run([f"next_{name}" for name in zeros], given)
np.savez(folder / "state.npz", **dict(zip(zeros, state, strict=True)))
path.unlink()
np.savez(folder / "expected.npz", x=x, learner=learner.learn(x, x)[:, 40:])
