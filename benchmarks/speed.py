"""Training through `fit`, and inference, beside stock Keras and PyTorch.

On a TensorFlow GPU install, stock Keras's default is its cuDNN path.
"""

import argparse
import time
from functools import partial

import chart
import harness
import keras
import networks
import numpy as np
import tensorflow as tf
import torch_networks

PEERS = ["stock", "stock XLA", "PyTorch"]
CORE = ["SRN", "LSTM", "GRU"]


def epoch(model, x, y, batches=1):
    """The seconds of one step, over an epoch of so many copies of a batch."""
    batch, (x, y) = len(x), (np.tile(a, (batches, 1, 1)) for a in (x, y))
    marks = []

    def mark(*_):
        marks.append(time.perf_counter())

    if isinstance(model, keras.Model):
        timer = keras.callbacks.LambdaCallback(on_epoch_begin=mark, on_epoch_end=mark)
        model.fit(x, y, batch, verbose=0, shuffle=False, callbacks=[timer])
    else:
        mark()
        for start in range(0, len(x), batch):
            model.train_on_batch(x[start : start + batch], y[start : start + batch])
        mark()
    return (marks[1] - marks[0]) / batches


def peak(function):
    if not tf.config.list_physical_devices("GPU"):
        return harness.peak_megabytes(function)
    cuda = torch_networks.torch.cuda
    tf.config.experimental.reset_memory_stats("GPU:0")
    if cuda.is_available():
        cuda.reset_peak_memory_stats()
    function()
    own = tf.config.experimental.get_memory_info("GPU:0")
    rise = own["peak"] - own["current"] + cuda.max_memory_allocated() - cuda.memory_allocated()
    return rise / 2**20


def measure(kind, shape, rounds):
    batch, steps, inputs, units = shape
    ours = networks.build(kind, inputs, units)
    weights = ours.get_weights()
    models = {
        "ours": ours,
        "stock": networks.build(kind, inputs, units, True, weights),
        "stock XLA": networks.build(kind, inputs, units, True, weights, jit_compile=True),
        "PyTorch": torch_networks.Network(kind, inputs, units, weights),
    }
    x, y = networks.data(kind, batch, steps, inputs)
    calls = {name: partial(model.predict_on_batch, x) for name, model in models.items()}
    for name in PEERS:  # in the median, as some of these networks amplify rounding
        error = np.abs(calls[name]() - calls["ours"]())[x.any(axis=2)]
        assert np.median(error) < 1e-3 and error[:20].max() < 1e-3, f"{kind}: {name} differs"

    once = {name: partial(epoch, model, x, y) for name, model in models.items()}
    first = {name: run() for name, run in once.items()}
    # Epochs of about half a second, over which the cost of starting one is spread.
    timers = {name: partial(run, int(np.clip(0.5 / run(), 1, 100))) for name, run in once.items()}
    train = harness.in_turn(timers, rounds)
    return {
        "train": train,
        "infer": harness.compare(calls, rounds),
        "compile": {name: max(first[name] - train[name], 0) for name in models},
        "memory": {name: np.median([peak(run) for _ in range(3)]) for name, run in once.items()},
        "rate": networks.training_flops(kind, x, units) / train["ours"],
    }


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--kinds", nargs="+", choices=networks.KINDS, default=networks.KINDS)
    flags.add_argument("--shapes", nargs="+", type=int, choices=range(4), default=range(4))
    flags.add_argument("--rounds", type=int, default=3)
    flags.add_argument("--plot", metavar="FILE", help="also draw the training ratios")
    options = flags.parse_args()
    for gpu in tf.config.list_physical_devices("GPU"):
        tf.config.experimental.set_memory_growth(gpu, True)

    square = tf.random.normal((2048, 2048))
    rate = 2 * 2048**3 / harness.compare({"": lambda: (square @ square)[0, 0].numpy()})[""]
    print(
        f"Matrix products on {square.device}: {rate / 1e9:.0f} GFLOP/s. Ratios above 1 favour us."
    )
    ratios = [f"× {name}" for name in PEERS]
    lists = ["Compile, s", "Peak, MB"]
    print(f"{' and '.join(lists)} are listed as ours / {' / '.join(PEERS)}.")
    harness.header("Network", "Shape", "Train, ms", *ratios, "Share", "Infer, ms", *ratios, *lists)
    results = {}
    for kind in options.kinds:
        for shape in (harness.SHAPES[i] for i in options.shapes):
            results[kind, shape] = found = measure(kind, shape, options.rounds)
            train, infer = (
                [1e3 * times["ours"], *(times[name] / times["ours"] for name in PEERS)]
                for times in (found["train"], found["infer"])
            )
            compile_times = " / ".join(f"{x:.1f}" for x in found["compile"].values())
            peaks = " / ".join(f"{x:.0f}" for x in found["memory"].values())
            share, size = f"{found['rate'] / rate:.0%}", "×".join(map(str, shape))
            harness.row(kind, size, *train, share, *infer, compile_times, peaks)

    core = [found for (kind, _), found in results.items() if kind in CORE]
    harness.header(f"Geometric mean over {', '.join(CORE)}", *ratios)
    for job in ("train", "infer") if core else ():
        means = (
            harness.geometric_mean(r[job][name] / r[job]["ours"] for r in core) for name in PEERS
        )
        harness.row(job, *means)
    if options.plot:
        times = {key: found["train"] for key, found in results.items() if key[0] in CORE}
        chart.draw(times, PEERS, options.plot)


if __name__ == "__main__":
    main()
