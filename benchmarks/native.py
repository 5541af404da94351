"""One call from Python with `native=True`, beside the same call without it.

    python benchmarks/native.py [--baseline FOLDER]

`FOLDER` holds another release of the package, whose calls are then timed in the same run.
"""

import argparse
import os
import subprocess
import sys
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


def serve():
    """Time single steps of the case on each line of the input, for the process that compares."""
    calls = {}
    for line in sys.stdin:
        case = line.strip()
        calls[case] = calls.get(case) or make_calls(case)[0]
        print(harness.seconds(calls[case]), flush=True)


def ask(process, case):
    print(case, file=process.stdin, flush=True)
    return float(process.stdout.readline())


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--baseline")
    flags.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    args = flags.parse_args()
    if args.serve:
        return serve()
    baseline = args.baseline and subprocess.Popen(
        [sys.executable, __file__, "--serve"],
        env=os.environ | {"PYTHONPATH": args.baseline},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    harness.header(
        "One step", "Native, µs", "× TensorFlow", "× baseline",
        "In a chunk, µs", "× TensorFlow", "First result, s",
    )  # fmt: skip
    for case in CASES:
        steps, chunk, start = make_calls(case, native=True)
        plain_steps, plain_chunk, _ = make_calls(case)
        calls = {"steps": steps, "chunk": chunk, "plain": plain_steps, "plain chunk": plain_chunk}
        timers = {name: partial(harness.seconds, call) for name, call in calls.items()}
        if baseline:
            timers["baseline"] = partial(ask, baseline, case)
        times = harness.in_turn(timers, 15)
        harness.row(
            case,
            1e6 * times["steps"] / CHUNK,
            times["plain"] / times["steps"],
            times["baseline"] / times["steps"] if baseline else "",
            1e6 * times["chunk"] / CHUNK,
            times["plain chunk"] / times["chunk"],
            start,
        )
    return baseline and baseline.communicate()


if __name__ == "__main__":
    main()
