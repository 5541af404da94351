"""The cost of each gradient method, of a stream's single step, and of the online learner.

TensorFlow may reuse the memory of the call before, and so hide a part of a peak.
`TF_ENABLE_ONEDNN_OPTS=0` prevents that.
"""

import cProfile
import pstats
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


def stream_step(stock=False):
    x, _ = networks.data("LSTM", 1, 1, 8)
    model = networks.build("LSTM", 8, 64, stock)
    return partial(model.predict, x, verbose=0) if stock else partial(rb.Stream(model), x)


def learner_step(guard, stock=False):
    one = networks.data("LSTM", 1, 1, 4)
    if not stock:
        model = networks.build("LSTM", 4, 16, gradient="rtrl")
        return partial(rb.OnlineLearner(model, guard=guard).learn, *one)
    lstm = keras.layers.LSTM(16, return_sequences=True, stateful=True)
    model = keras.Sequential([keras.Input(batch_shape=(1, 1, 4)), lstm, keras.layers.Dense(1)])
    model.compile("adam", "mse")
    return partial(model.train_on_batch, *one)


class Timed:
    """Times a call, over as many repeats as take a tenth of a second."""

    def __init__(self, make, *arguments):
        self.run = make(*arguments)
        self.run()
        self.calls = int(0.1 / harness.seconds(self.run)) + 1

    def seconds(self):
        return harness.seconds(lambda: [self.run() for _ in range(self.calls)]) / self.calls

    def runtime_share(self):
        """Of the time, that inside TensorFlow's runtime. The profiler slows only the rest."""
        profile = cProfile.Profile()
        profile.runcall(self.seconds)
        entries = pstats.Stats(profile).stats.items()
        inside = sum(entry[2] for key, entry in entries if "TFE_Py_Execute" in key[2])
        return inside / self.calls / self.seconds()


def methods():
    harness.header("µs a step: batch, units", *METHODS)
    for batch, units, steps in [(1, 16, 2048), (1, 32, 2048), (8, 32, 256), (1, 256, 512)]:
        names = [name for name in METHODS if units < 256 or "RTRL" not in name]
        times = harness.compare({name: step(name, batch, steps, units) for name in names}, rounds=3)
        cells = (1e6 * times[name] / steps if name in times else "" for name in METHODS)
        harness.row(f"{batch}, {units}", *cells)

    harness.header("Peak MB, LSTM(32), batch 1", "30,000 steps", "300,000 steps")
    for name in ("BPTT", "RTRL"):
        runs = [step(name, 1, steps, 32) for steps in (30_000, 300_000)]
        for run in runs:
            run()
        harness.row(name, *map(harness.peak_megabytes, runs))


def single_calls():
    jobs = {
        "Stream, LSTM(64)": (stream_step,),
        "learn, LSTM(16)": (partial(learner_step, False),),
        "The same with the default guard": (partial(learner_step, True),),
        "RTRL, LSTM(32), 2,048 steps": (step, "RTRL", 1, 2048, 32),
    }
    harness.header("One call", "ms", "In the runtime", "× stock")
    for title, job in jobs.items():
        field = {"ours": Timed(*job)} | ({} if job[1:] else {"stock": Timed(*job, True)})
        times = harness.in_turn({name: peer.seconds for name, peer in field.items()}, 25)
        ratio = times["stock"] / times["ours"] if "stock" in times else ""
        share = sorted(field["ours"].runtime_share() for _ in range(9))[4]
        harness.row(title, 1e3 * times["ours"], f"{share:.0%}", ratio)


def long_streams():
    x, y = networks.data("LSTM", 1, 10_000, 4)
    learner = rb.OnlineLearner(networks.build("LSTM", 4, 16, gradient="rtrl"), guard=False)
    learner.learn(x[:, :1], y[:, :1])

    def stream(chunks):
        for _ in range(chunks):
            learner.learn(x, y)

    harness.header("Learner, LSTM(16)", "Peak MB", "µs a step")
    for chunks in (1, 100):
        start = time.perf_counter()
        peak = harness.peak_megabytes(partial(stream, chunks))
        harness.row(
            f"{chunks * 10_000:,} steps", peak, 100 * (time.perf_counter() - start) / chunks
        )


if __name__ == "__main__":
    single_calls()
    methods()
    long_streams()
