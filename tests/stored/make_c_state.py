"""Writes a learner, the bytes that its C code stored after a while, and what it then predicts.

Run it as `make.py` is run. It needs `make` and `cc`.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import keras
import numpy as np

import keras_rnnbook as rb

folder = Path(sys.argv[1]).resolve()
folder.mkdir()
keras.utils.set_random_seed(0)
x = (100 + np.random.default_rng(0).normal(size=(1, 60, 2))).astype("float32")

layers = [rb.layers.SRN(2, return_sequences=True), keras.layers.Dense(2)]
model = rb.Sequential([keras.Input((None, 2)), *layers])
model.compile(keras.optimizers.Adam(0.05), "mse", gradient="rtrl")
learner = rb.OnlineLearner(model, standardize=True)
learner.save(folder / "learner.npz")

with tempfile.TemporaryDirectory() as scratch:
    rb.export.to_c(learner, f"{scratch}/model")
    x[:, :40].tofile(f"{scratch}/x.bin")
    makefile = Path(__file__).resolve().parents[2] / "export/c/Makefile"
    subprocess.run(["make", "-f", makefile, "MODEL=model"], cwd=scratch, check=True)
    command = ["build/c/run", folder / "state.bin", "x.bin", "x.bin", "y.bin"]
    subprocess.run(command, cwd=scratch, check=True)
np.savez(folder / "expected.npz", x=x, learner=learner.learn(x, x)[:, 40:])
