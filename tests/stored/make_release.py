"""Writes one file of each kind that release 0.3 added or changed, with what each goes on to give.

Run it with each dependency at its oldest version, which may not read what a newer one has written.
"""

import gzip
import pickle
import sys
from pathlib import Path

import keras
import numpy as np
import pandas as pd

import keras_rnnbook as rb

folder = Path(sys.argv[1])
folder.mkdir()
keras.utils.set_random_seed(0)
random = np.random.default_rng(0)
sound = random.uniform(-1, 1, (2, 96, 1)).astype("float32")
u = random.uniform(-1, 1, 302)
y = 20 + 3 * np.sin(np.arange(300) * np.pi / 12) + u[:-2] + 0.1 * random.normal(size=300)
x = np.stack([u[:40], y[:40]], axis=1)[None].astype("float32")
ids = rb.pad([[3, 4, 1], [2]])
expected = {"sound": sound, "u": u, "y": y, "x": x, "ids": ids}


def randomise(model):
    model.set_weights([random.uniform(-0.5, 0.5, w.shape) for w in model.weights])
    return model


def store(name, item):
    item.save(folder / f"{name}.npz")
    (folder / f"{name}.pkl.gz").write_bytes(gzip.compress(pickle.dumps(item), mtime=0))


layers = [
    rb.layers.LogMel(8000, 16, 8, 2),
    keras.layers.Conv1D(2, 3, padding="same"),
    rb.layers.LSTM(3, proj_size=2, return_sequences=True),
    keras.layers.GlobalAveragePooling1D(),
]
model = randomise(rb.Sequential([keras.Input((None, 1)), *layers]))
model.save(folder / "speech.keras")
expected["speech"] = model(sound)
stream = rb.Stream(model)
stream(sound[:, :43])  # within a hop, and with a look-ahead waiting
store("stream", stream)

logits = random.normal(size=(2, 8, 3))
decoder = rb.ctc.Decoder(beam_width=3)
decoder.update(logits[:, :4])
(folder / "decoder.pkl.gz").write_bytes(gzip.compress(pickle.dumps(decoder), mtime=0))
expected["logits"] = logits

sizes = {"source_vocabulary_size": 5, "target_vocabulary_size": 5, "embedding_dim": 2}
model = rb.models.EncoderDecoder(rb.layers.GRU(2), rb.layers.GRU(2), attention=True, **sizes)
randomise(model).save(folder / "attention.keras")
expected["attention"] = model([ids, ids])

layers = [rb.layers.GRU(2, return_sequences=True), keras.layers.Dense(2)]
model = rb.Sequential([keras.Input((None, 2)), *layers])
model.compile(keras.optimizers.Adam(0.01), "mse", gradient="rtrl")
learner = rb.OnlineLearner(model, 2, delay=2, standardize=True, coverage=0.8, error_codes=[7])
learner.learn(x[:, :21], x[:, :21])  # within a window
store("learner", learner)
expected["learner"] = learner.learn(x[:, 21:], x[:, 21:], interval=True)

feed = pd.DataFrame({"load": y}, pd.date_range("2026-01-01", periods=len(y), freq="h"))
forecaster = rb.OnlineForecaster(2)
forecaster.update(feed[:100], u[:102])
forecaster.save(folder / "forecaster.npz")
expected["forecaster"] = forecaster.update(feed[100:130], u[100:132], interval=True)

plant = rb.models.NARX(0, 2, 2)
plant.identify(u[:-2], y, iterations=5, error_codes=[7], verbose=False)
plant.save(folder / "plant.keras")
expected["plant"] = plant.forecast(u[:250], y[:250], 5, u[250:255], level=0.9)
np.savez(folder / "expected.npz", **expected)
