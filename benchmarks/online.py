"""The cost of each gradient method, and of the online learner."""

import time
from functools import partial

import harness
import keras
import networks

import keras_rnnbook as rb

METHODS = {
    "BPTT": rb.BPTT(),
    "BPTT(truncate=32)": rb.BPTT(truncate=32),
    "RTRL": rb.RTRL(),
    "RTRL(block=1)": rb.RTRL(block=1),
    "SnAp1": rb.SnAp1(),
}


def step(method, batch, steps, units):
    model = networks.build("LSTM", 4, units, gradient=METHODS[method])
    return partial(
        model.train_on_batch, *map(keras.ops.array, networks.data("LSTM", batch, steps, 4))
    )


harness.header("µs a step: batch, units", *METHODS)
for batch, units, steps in [(1, 16, 2048), (1, 32, 2048), (8, 32, 256), (1, 256, 512)]:
    names = [name for name in METHODS if units < 256 or "RTRL" not in name]
    times = harness.compare({name: step(name, batch, steps, units) for name in names}, rounds=3)
    harness.row(
        f"{batch}, {units}", *(1e6 * times[n] / steps if n in times else "" for n in METHODS)
    )

harness.header("Peak MB, LSTM(32), batch 1", "30,000 steps", "300,000 steps")
for name in ("BPTT", "RTRL"):
    runs = [step(name, 1, steps, 32) for steps in (30_000, 300_000)]
    for run in runs:
        run()
    harness.row(name, *map(harness.peak_megabytes, runs))

x, y = networks.data("LSTM", 1, 10_000, 4)
learner = rb.OnlineLearner(networks.build("LSTM", 4, 16, gradient="rtrl"))
lstm = keras.layers.LSTM(16, return_sequences=True, stateful=True)
stock = keras.Sequential([keras.Input(batch_shape=(1, 1, 4)), lstm, keras.layers.Dense(1)])
stock.compile("adam", "mse")
one = x[:, :1], y[:, :1]
calls = {"learn": partial(learner.learn, *one), "stock": partial(stock.train_on_batch, *one)}
times = harness.compare(calls, calls=100)
harness.header("One step of LSTM(16), ms", "learn", "stateful stock train_on_batch")
harness.row("batch 1", *(1e3 * t for t in times.values()))


def stream(chunks):
    for _ in range(chunks):
        learner.learn(x, y)


harness.header("Learner, LSTM(16)", "Peak MB", "µs a step")
for chunks in (1, 100):
    start = time.perf_counter()
    peak = harness.peak_megabytes(partial(stream, chunks))
    harness.row(f"{chunks * 10_000:,} steps", peak, 100 * (time.perf_counter() - start) / chunks)
