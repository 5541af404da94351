"""What short jobs cost, compilation included. Each measurement has a process of its own."""

import statistics
import sys
import time
from functools import partial

import harness

ROUNDS = 3
FURTHER = 8  # the number of further models or forecasters


def warm_up():
    """Do what a process does only once, with a model that shares nothing with those measured."""
    import networks

    for stock in (True, False):
        networks.build("GRU", 3, 4, stock).fit(*networks.data("GRU", 2, 5, 3), verbose=0)


def first_step(kind, shape, peer):
    import keras
    import networks

    batch, steps, inputs, units = harness.shape(shape)
    model = networks.build(kind, inputs, units, stock=peer == "stock")
    x, y = networks.data(kind, batch, steps, inputs)
    marks = [time.perf_counter()]
    timer = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: marks.append(time.perf_counter())
    )
    model.fit(x, y, batch, verbose=0, callbacks=[timer])
    return [marks[1] - marks[0]]


def many_lengths(kind, peer):
    import networks
    import numpy as np

    import keras_rnnbook as rb

    lengths = np.random.default_rng(0).permutation(np.arange(20, 200, 3))
    batches = [networks.data(kind, 32, steps, 8) for steps in lengths]
    sides = [[sequence for batch in batches for sequence in batch[side]] for side in (0, 1)]
    model = networks.build(kind, 8, 64, stock=peer == "stock")
    fit = partial(model.fit, rb.batches(*sides, shuffle=False), verbose=0, shuffle=False)
    passes = [harness.seconds(fit) for _ in range(5)]
    return [sum(passes), statistics.median(passes[1:])]


def further(job):
    """The seconds of a first and of a further call, and the megabytes that the latter keeps."""
    first = harness.seconds(job)
    job()
    before = harness.resident_megabytes()
    times = [harness.seconds(job) for _ in range(FURTHER)]
    return [first, statistics.median(times), (harness.resident_megabytes() - before) / FURTHER]


def further_model(peer, gradient="bptt"):
    import networks

    x, y = networks.data("LSTM", 32, 100, 8)
    options = {"stock": True} if peer == "stock" else {"gradient": gradient}

    def fit_and_predict():
        model = networks.build("LSTM", 8, 16, **options)
        model.fit(x, y, verbose=0)
        model.predict(x, verbose=0)

    return further(fit_and_predict)


def further_forecaster(fate):
    import numpy as np

    import keras_rnnbook as rb

    random, kept = np.random.default_rng(0), []

    def forecast():
        forecaster = rb.OnlineForecaster(12)
        forecaster.update(np.sin(np.arange(100) / 4) + random.normal(0, 0.1, 100))
        if fate == "kept":
            kept.append(forecaster)

    return further(forecast)


def convolutions(name):
    import keras
    import networks

    import keras_rnnbook as rb

    causal = {"padding": "causal", "activation": "relu"}
    fronts = {
        "none": list,
        "Conv1D": lambda: [keras.layers.Conv1D(8, 3, **causal)],
        "dilated": lambda: [
            keras.layers.Conv1D(8, 3, dilation_rate=2**i, **causal) for i in range(3)
        ],
        "strided": lambda: [keras.layers.Conv1D(8, 4, strides=2, **causal) for _ in range(2)],
        "separable": lambda: [
            keras.layers.ZeroPadding1D((2, 0)),
            keras.layers.SeparableConv1D(8, 3),
        ],
    }
    layers = [*fronts[name](), rb.layers.GRU(16, return_sequences=True), keras.layers.Dense(1)]
    model = rb.Sequential([keras.Input((None, 4)), *layers])
    x, y = networks.data("GRU", 2, 512, 4)
    y = y[:, : model(x).shape[1]]

    def step():
        model.compile("adam", "mse", gradient="rtrl")
        model.fit(x, y, verbose=0)

    return [harness.seconds(step), harness.seconds(partial(model.fit, x, y, verbose=0))]


if __name__ == "__main__":
    warm_up()
    print(*globals()[sys.argv[1]](*sys.argv[2:]))
