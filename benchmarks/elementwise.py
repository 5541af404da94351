"""The element-wise layers: training against the GRU, RTRL against BPTT, the scan, and SnAp-1.

python benchmarks/elementwise.py [training] [rtrl] [scan] [long] [snap]
"""

import sys
from functools import partial

import harness
import keras
import numpy as np
import tensorflow as tf

import keras_rnnbook as rb
from keras_rnnbook.engines import UnrollPolicy, unrolls, use_policy

KINDS = rb.layers.LRU, rb.layers.MinGRU
RANDOM = np.random.default_rng(0)


class Parallel(UnrollPolicy):
    def select_unroll(self, job):
        return unrolls.parallel_unroll


class Loop(UnrollPolicy):
    def select_unroll(self, job):
        return partial(unrolls.dynamic_unroll, xla=True)


def network(kinds, inputs, units, gradient="bptt", optimizer="adam"):
    keras.utils.set_random_seed(0)
    layers = [kind(units, return_sequences=True) for kind in kinds]
    model = rb.Sequential([keras.Input((None, inputs)), *layers, keras.layers.Dense(1)])
    model.compile(optimizer, "mse", gradient=gradient)
    return model


def data(batch, steps, inputs):
    return [RANDOM.normal(size=(batch, steps, n)).astype("float32") for n in (inputs, 1)]


def step(kind, shape, gradient="bptt"):
    return partial(network([kind], *shape[2:], gradient).train_on_batch, *data(*shape[:3]))


def training():
    harness.header("Batch, steps, inputs, units", "GRU, ms", "GRU / LRU", "GRU / MinGRU")
    for shape in (32, 100, 8, 256), (32, 100, 64, 256), (32, 100, 256, 256), (8, 1000, 16, 256):
        ms = harness.compare({kind: step(kind, shape) for kind in (rb.layers.GRU, *KINDS)}, 9, 3)
        gru = ms[rb.layers.GRU]
        harness.row(str(shape)[1:-1], 1000 * gru, *(gru / ms[kind] for kind in KINDS))


def rtrl():
    harness.header("Layer", "Batch, steps, inputs, units", "BPTT, ms", "RTRL / BPTT")
    for kind in KINDS:
        for shape in (8, 1000, 16, 1024), (8, 1000, 1024, 1024):
            ms = harness.compare({method: step(kind, shape, method) for method in ("bptt", "rtrl")})
            harness.row(kind.__name__, str(shape)[1:-1], 1000 * ms["bptt"], ms["rtrl"] / ms["bptt"])


def scan():
    def taped(layer, x, engine):
        def run():
            with use_policy(engine), tf.GradientTape() as tape:
                loss = tf.reduce_sum(layer(x, training=True))
            return tape.gradient(loss, layer.trainable_weights)

        return tf.function(run, autograph=False)

    harness.header("Layer", "Batch, steps, inputs, units", "Loop, ms", "Scan / loop")
    for kind in KINDS:
        for shape in (1, 10000, 4, 4), (1, 1000, 4, 32), (32, 100, 8, 32), (32, 100, 64, 256):
            layer, x = kind(shape[3], return_sequences=True), tf.constant(data(*shape[:3])[0])
            layer.build(x.shape)
            ms = harness.compare({way: taped(layer, x, way(xla=True)) for way in (Loop, Parallel)})
            harness.row(kind.__name__, str(shape)[1:-1], 1000 * ms[Loop], ms[Parallel] / ms[Loop])


def long():
    """In float32, against the loop in float64, as a share of the largest output."""
    harness.header("Layer", "Loop's error at 100,000 steps", "Scan's")
    x = data(1, 100_000, 4)[0]
    for kind in KINDS:
        layer, exact = (kind(32, return_sequences=True, dtype=t) for t in ("float32", "float64"))
        layer.build(x.shape), exact.build(x.shape), exact.set_weights(layer.get_weights())
        truth, errors = exact(x).numpy(), []
        for way in Loop, Parallel:
            with use_policy(way(xla=True)):
                errors.append(f"{abs(layer(x).numpy() - truth).max() / abs(truth).max():.0e}")
        harness.row(kind.__name__, *errors)


def flat(part):
    return np.hstack([w.ravel() for w in part.get_weights()])


def snap():
    """The cosine between SnAp-1's gradient and BPTT's, at the initial weights, on white noise."""
    harness.header("Stack, 32 units each", "Whole gradient", "First layer's", "Last layer's")
    x, y = data(8, 200, 4)
    for kinds in [[kind] * depth for kind in KINDS for depth in (2, 4)]:
        moves = []
        for method in "bptt", "snap1":
            model = network(kinds, 4, 32, method, keras.optimizers.SGD(1.0))
            parts = model, model.layers[0], model.layers[-2]
            before = list(map(flat, parts))
            model.train_on_batch(x, y)
            moves.append([flat(part) - old for part, old in zip(parts, before, strict=True)])
        cosines = [
            a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a, b in zip(*moves, strict=True)
        ]
        harness.row(f"{len(kinds)} × {kinds[0].__name__}", *map(float, cosines))


if __name__ == "__main__":
    for part in training, rtrl, scan, long, snap:
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()
