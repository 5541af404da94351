"""`NARX.identify` on one long record, with 152 weights: its time, memory and error."""

import argparse
import time

import harness
import keras
import numpy as np

import keras_rnnbook as rb


def plant(samples, seed):
    """A resonance with a stiffening spring."""
    u, y = np.random.default_rng(seed).normal(size=samples), np.zeros(samples)
    for t in range(2, samples):
        y[t] = 1.3 * y[t - 1] - 0.6 * y[t - 2] - 0.3 * np.tanh(y[t - 1]) ** 3 + 0.4 * u[t - 1]
    return u, y


def measure(samples, iterations):
    keras.utils.set_random_seed(0)
    (u, y), model, history = plant(samples, 0), rb.models.NARX(3, 3, 16), {}
    y += 0.01 * y.std() * np.random.default_rng(1).normal(size=samples)
    start = time.perf_counter()
    megabytes = harness.peak_megabytes(
        lambda: history.update(model.identify(u, y, iterations=iterations, verbose=False))
    )
    seconds = time.perf_counter() - start
    error = 100 - rb.models.diagnose(model, *plant(10_000, 2)).fit[0]
    return len(history["loss"]), seconds, megabytes, float(error)


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--samples", type=int, nargs="+", default=[65_000])
    flags.add_argument("--iterations", type=int, default=100)
    options = flags.parse_args()
    harness.header("Samples", "Iterations", "Seconds", "Peak MB", "Free-run error, %")
    for samples in options.samples:
        harness.row(f"{samples:,}", *measure(samples, options.iterations))


if __name__ == "__main__":
    main()
