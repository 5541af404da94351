"""Levenberg–Marquardt on one long record, in closed loop, with 152 weights."""

import argparse
import time

import harness
import keras
import numpy as np

import keras_rnnbook as rb

flags = argparse.ArgumentParser(description=__doc__)
flags.add_argument("--samples", type=int, default=65_000)
flags.add_argument("--iterations", type=int, default=100)
args = flags.parse_args()
keras.utils.set_random_seed(0)

# A resonance with a stiffening spring.
u, y = np.random.default_rng(0).normal(size=args.samples), np.zeros(args.samples)
for t in range(2, args.samples):
    y[t] = 1.3 * y[t - 1] - 0.6 * y[t - 2] - 0.3 * np.tanh(y[t - 1]) ** 3 + 0.4 * u[t - 1]

model = rb.Sequential([keras.Input((None, 1)), rb.layers.NARX(1, 3, 3, hidden_units=16)])
history, start = {}, time.perf_counter()
megabytes = harness.peak_megabytes(
    lambda: history.update(
        rb.levenberg_marquardt(model, u[None], y[None], iterations=args.iterations, verbose=False)
    )
)
print(
    f"{args.samples:,} samples, {model.count_params()} weights, {len(history['loss'])} iterations: "
    f"{time.perf_counter() - start:.0f} s with compilation, peak memory +{megabytes:.0f} MB, "
    f"RMSE / std {history['loss'][-1] ** 0.5 / y.std():.2g}"
)
