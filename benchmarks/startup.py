"""What short jobs cost, with their tracing and compilation.

Programs are shared within a process, so each measurement has a process of its own.
"""

import argparse
import gc
import json
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import harness
import keras
import networks
import numpy as np

import keras_rnnbook as rb

KINDS = ["SRN", "LSTM", "GRU"]
PEERS = ["ours", "stock"]
FURTHER_SECONDS = 25  # So many further models or forecasters are made as take this long.
CAUSAL = {"padding": "causal", "activation": "relu"}
FRONTS = {
    "None": list,
    "Conv1D": lambda: [keras.layers.Conv1D(8, 3, **CAUSAL)],
    "Separable": lambda: [keras.layers.ZeroPadding1D((2, 0)), keras.layers.SeparableConv1D(8, 3)],
    "Two strided": lambda: [keras.layers.Conv1D(8, 4, 2, **CAUSAL) for _ in range(2)],
    "Three dilated": lambda: [
        keras.layers.Conv1D(8, 3, dilation_rate=rate, **CAUSAL) for rate in (1, 2, 4)
    ],
}


def first_step(kind, shape, peer):
    """The seconds of a `fit` on one batch."""
    batch, steps, inputs, units = shape
    model = networks.build(kind, inputs, units, stock=peer == "stock")
    x, y = networks.data(kind, batch, steps, inputs)
    return [harness.seconds(partial(model.fit, x, y, batch, verbose=0))]


def many_lengths(kind, peer):
    """The seconds of five passes over 60 lengths, and those of one of the later passes."""
    lengths = np.random.default_rng(0).permutation(np.arange(20, 200, 3))
    batches = [networks.data(kind, 32, steps, 8) for steps in lengths]
    sides = [[sequence for batch in batches for sequence in batch[side]] for side in (0, 1)]
    model = networks.build(kind, 8, 64, stock=peer == "stock")
    fit = partial(model.fit, rb.batches(*sides, shuffle=False), verbose=0, shuffle=False)
    passes = [harness.seconds(fit) for _ in range(5)]
    return [sum(passes), statistics.median(passes[1:])]


def further(job):
    """The seconds of a first and of a further call, and the megabytes that the latter leaves."""
    first = harness.seconds(job)
    job()
    before = harness.resident_megabytes()
    times = []
    while sum(times) < FURTHER_SECONDS:
        times.append(harness.seconds(job))
    return [first, statistics.median(times), (harness.resident_megabytes() - before) / len(times)]


def further_model(options):
    x, y = networks.data("LSTM", 32, 100, 8)
    return further(lambda: networks.build("LSTM", 8, 16, **options).fit(x, y, verbose=0))


def further_forecaster(is_kept, is_loaded):
    readings = np.sin(np.arange(100) / 4) + np.random.default_rng(0).normal(0, 0.1, 100)
    kept = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "forecaster.npz")

        def forecast():
            forecaster = (
                rb.OnlineForecaster.load(path) if path.exists() else rb.OnlineForecaster(12)
            )
            forecaster.update(readings)
            if is_loaded and not path.exists():
                forecaster.save(path)
            if is_kept:
                kept.append(forecaster)

        return further(forecast)


def rtrl(front):
    """The seconds of `compile` and a first step, and those of a second step."""
    layers = [*FRONTS[front](), rb.layers.GRU(16, return_sequences=True), keras.layers.Dense(1)]
    model = rb.Sequential([keras.Input((None, 4)), *layers])
    x, y = networks.data("GRU", 2, 512, 4)
    step = partial(model.train_on_batch, x, y[:, : model.compute_output_shape(x.shape)[1]])
    compiling = harness.seconds(partial(model.compile, "adam", "mse", gradient="rtrl"))
    return [compiling + harness.seconds(step), harness.seconds(step)]


def run_here(name, *arguments):
    # What a process does only once is left out. These two models share nothing with the others.
    for stock in (True, False):
        networks.build("GRU", 3, 4, stock).fit(*networks.data("GRU", 2, 5, 3), verbose=0)
    gc.collect()
    print(json.dumps(globals()[name](*arguments)))


def run_apart(job, *arguments):
    command = [sys.executable, __file__, "--job", json.dumps([job.__name__, *arguments])]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return json.loads(output.splitlines()[-1])


def side_by_side(rounds, job, *arguments):
    """The median results of our model and of the stock one, which take turns."""
    results = [[run_apart(job, *arguments, peer) for peer in PEERS] for _ in range(rounds)]
    return np.median(results, axis=0)


def main():
    parts = ["lengths", "first", "further", "rtrl"]
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--parts", nargs="+", choices=parts, default=parts)
    flags.add_argument("--rounds", type=int, default=3)
    flags.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)
    options = flags.parse_args()
    if options.job:
        return run_here(*options.job)

    if "lengths" in options.parts:
        harness.header("60 lengths, 5 passes", "Ours, s", "Stock, s", "Time ratio", "A later pass")
        for kind in KINDS:
            ours, stock = side_by_side(options.rounds, many_lengths, kind)
            harness.row(f"{kind}(64)", ours[0], stock[0], *(ours / stock))
    if "first" in options.parts:
        harness.header("First step", "Shape", "Ours, s", "Stock, s", "Time ratio")
        for shape in harness.SHAPES:
            (ours,), (stock,) = side_by_side(options.rounds, first_step, "LSTM", shape)
            harness.row("LSTM", "×".join(map(str, shape)), ours, stock, ours / stock)
    if "further" in options.parts:
        harness.header("Of one shape", "The first, s", "A further one, s", "It leaves, MB")
        harness.row("Stock LSTM(16), dropped", *run_apart(further_model, {"stock": True}))
        harness.row("LSTM(16), dropped", *run_apart(further_model, {}))
        harness.row("The same by RTRL", *run_apart(further_model, {"gradient": "rtrl"}))
        harness.row("Forecaster, dropped", *run_apart(further_forecaster, False, False))
        harness.row("Forecaster, kept", *run_apart(further_forecaster, True, False))
        harness.row("Forecaster, loaded and kept", *run_apart(further_forecaster, True, True))
    if "rtrl" in options.parts:
        harness.header("RTRL, before a GRU(16)", "First step, s", "Second step, s")
        for front in FRONTS:
            harness.row(front, *run_apart(rtrl, front))
    return None


if __name__ == "__main__":
    main()
