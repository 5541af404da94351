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


class Contestant:
    """One network in one framework."""

    def __init__(self, name, kind, shape, weights):
        batch, steps, inputs, units = shape
        self.x, self.y = networks.data(kind, batch, steps, inputs)
        if name == "PyTorch":
            self.model = torch_networks.Network(kind, inputs, units, weights)
        else:
            options = {"jit_compile": True} if name == "stock XLA" else {}
            self.model = networks.build(kind, inputs, units, name != "ours", weights, **options)

    def outputs(self):
        return self.model.predict_on_batch(self.x)[self.x.any(axis=2)]

    def infer(self):
        return harness.seconds(partial(self.model.predict_on_batch, self.x))

    def train(self, batches=1):
        """The seconds of one step, over an epoch of so many copies of a batch."""
        batch, (x, y) = len(self.x), (np.tile(a, (batches, 1, 1)) for a in (self.x, self.y))
        marks = []

        def mark(*_):
            marks.append(time.perf_counter())

        if isinstance(self.model, keras.Model):
            timer = keras.callbacks.LambdaCallback(on_epoch_begin=mark, on_epoch_end=mark)
            self.model.fit(x, y, batch, verbose=0, shuffle=False, callbacks=[timer])
        else:
            mark()
            for start in range(0, len(x), batch):
                self.model.train_on_batch(x[start : start + batch], y[start : start + batch])
            mark()
        return (marks[1] - marks[0]) / batches

    def memory(self):
        return np.median([peak(self.train) for _ in range(3)])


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


def measure(kind, shape, peers, rounds):
    weights = networks.build(kind, *shape[2:]).get_weights()
    field = {name: Contestant(name, kind, shape, weights) for name in ["ours", *peers]}
    expected = field["ours"].outputs()
    for name, peer in field.items():  # in the median, as some of these networks amplify rounding
        error = np.abs(peer.outputs() - expected)
        assert np.median(error) < 1e-3 and error[:20].max() < 1e-3, f"{kind}: {name} differs"

    for peer in field.values():
        peer.train()  # The first step compiles.
    # Epochs of about half a second, over which the cost of starting one is spread.
    timers = {
        name: partial(peer.train, int(np.clip(0.5 / peer.train(), 1, 100)))
        for name, peer in field.items()
    }
    train = harness.in_turn(timers, rounds)
    return {
        "train": train,
        "infer": harness.in_turn({name: peer.infer for name, peer in field.items()}, rounds, 1),
        "memory": {name: peer.memory() for name, peer in field.items()},
        "rate": networks.training_flops(kind, field["ours"].x, shape[3]) / train["ours"],
    }


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--kinds", nargs="+", choices=networks.KINDS, default=networks.KINDS)
    flags.add_argument(
        "--shapes", nargs="+", type=harness.shape, default=harness.SHAPES, metavar="BxTxIxU"
    )
    flags.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    flags.add_argument("--rounds", type=int, default=5)
    flags.add_argument("--plot", metavar="FILE", help="also draw the training ratios")
    options = flags.parse_args()
    peers = options.peers
    run = partial(measure, peers=peers, rounds=options.rounds)
    run("GRU", (2, 5, 3, 4))  # What a process does only once would count against the first row.

    square = tf.random.normal((2048, 2048))
    rate = 2 * 2048**3 / harness.compare({"": lambda: (square @ square)[0, 0].numpy()})[""]
    print(
        f"Matrix products on {square.device}: {rate / 1e9:.0f} GFLOP/s. Ratios above 1 favour us."
    )
    ratios = [f"× {name}" for name in peers]
    print(f"Peaks are listed as {' / '.join(['ours', *peers])}.")
    harness.header(
        "Network", "Shape", "Train, ms", *ratios, "Share", "Infer, ms", *ratios, "Peak, MB"
    )
    results = {}
    for kind in options.kinds:
        for shape in options.shapes:
            results[kind, shape] = found = run(kind, shape)
            train, infer = (
                [1e3 * times["ours"], *(times[name] / times["ours"] for name in peers)]
                for times in (found["train"], found["infer"])
            )
            peaks = " / ".join(f"{x:.0f}" for x in found["memory"].values())
            share, size = f"{found['rate'] / rate:.0%}", "×".join(map(str, shape))
            harness.row(kind, size, *train, share, *infer, peaks)

    core = [found for (kind, _), found in results.items() if kind in CORE]
    harness.header(f"Geometric mean over {', '.join(CORE)}", *ratios)
    for job in ("train", "infer") if core else ():
        means = (
            harness.geometric_mean(r[job][name] / r[job]["ours"] for r in core) for name in peers
        )
        harness.row(job, *means)
    if options.plot:
        times = {key: found["train"] for key, found in results.items() if key[0] in CORE}
        chart.draw(times, options.peers, options.plot)


for gpu in tf.config.list_physical_devices("GPU"):
    tf.config.experimental.set_memory_growth(gpu, True)

if __name__ == "__main__":
    main()
