"""One call from Python with `native=True`, beside the same call without it."""

import time
from functools import partial

import harness
import keras
import numpy as np

import keras_rnnbook as rb

CHUNK = 512
CASES = {
    "Stream, GRU(32)": (rb.Stream, rb.layers.GRU, 32, 8),
    "Stream, LSTM(64)": (rb.Stream, rb.layers.LSTM, 64, 8),
    "Learner, LSTM(16)": (rb.OnlineLearner, rb.layers.LSTM, 16, 4),
    "Learner, MinGRU(256)": (rb.OnlineLearner, rb.layers.MinGRU, 256, 4),
}


def make_calls(case, **options):
    """Return a call on one time step, one on a chunk, and the seconds until the first result."""
    kind, layer, units, features = CASES[case]
    keras.utils.set_random_seed(0)
    stack = [layer(units, return_sequences=True), keras.layers.Dense(1)]
    model = rb.Sequential([keras.Input((None, features)), *stack])
    model.compile("adam", "mse", gradient="rtrl")
    x = np.random.default_rng(0).standard_normal((1, CHUNK, features), "float32")
    start = time.perf_counter()
    runner = kind(model, **options)
    run, data = (runner, [x]) if kind is rb.Stream else (runner.learn, [x, x[..., :1].copy()])
    run(*(a[:, :1] for a in data))
    seconds = time.perf_counter() - start
    run(*data)
    steps = [[a[:, [i]] for a in data] for i in range(CHUNK)]
    return lambda: [run(*step) for step in steps], partial(run, *data), seconds


def main():
    harness.header(
        "One step",
        "Native, µs",
        "× TensorFlow",
        "In a chunk, µs",
        "× TensorFlow",
        "First result, s",
    )
    for case in CASES:
        steps, chunk, start = make_calls(case, native=True)
        plain_steps, plain_chunk, _ = make_calls(case)
        calls = {"steps": steps, "chunk": chunk, "plain": plain_steps, "plain chunk": plain_chunk}
        timers = {name: partial(harness.seconds, call) for name, call in calls.items()}
        times = harness.in_turn(timers, 15)
        harness.row(
            case,
            1e6 * times["steps"] / CHUNK,
            times["plain"] / times["steps"],
            1e6 * times["chunk"] / CHUNK,
            times["plain chunk"] / times["chunk"],
            start,
        )


if __name__ == "__main__":
    main()
