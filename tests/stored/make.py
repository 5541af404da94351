"""Writes the fixtures of the current format. Those of a released format are never rewritten.

Run it under the oldest supported Keras, which cannot read a newer one's files.
"""

import sys
from pathlib import Path

import keras
import numpy as np

import keras_rnnbook as rb

L, C = rb.layers, rb.cells
folder = Path(sys.argv[1])
folder.mkdir()
keras.utils.set_random_seed(0)
random = np.random.default_rng(0)
x, y = random.normal(size=(2, 9, 2)).astype("float32"), random.normal(size=(2, 9, 1))
x[1, 2] = np.nan
ids = rb.pad([[3, 4, 1], [2]])
expected = {"x": x, "y": y, "ids": ids}


def store(name, model, given, gradient="bptt"):
    model.set_weights([random.uniform(-0.5, 0.5, w.shape) for w in model.weights])
    model.compile("sgd", "mse", gradient=gradient)
    model.optimizer.build(model.trainable_weights)
    model.save(folder / f"{name}.keras")
    expected[name] = model(given)
    return model


def small():
    layers = [L.MaskNaN(), L.GRU(2, return_sequences=True, name="gru"), keras.layers.Dense(1)]
    return rb.Sequential([keras.Input((None, 2)), *layers])


inputs = keras.Input((None, 2))
stack = [L.TDNN(2, [0, 2]), L.NARX(2, 1, 2, (2,)), L.SRN(2), L.GRU(2, reset_after=False)]
cells = [C.TDNNCell(2, 1), C.NARXCell(1, 1, 1, ()), C.SRNCell(2), C.GRUCell(2), C.LSTMCell(2)]
h = L.Stacked(stack, 0.1, residual=True, return_sequences=True)(L.MaskNaN()(inputs))
h = L.Bidirectional(L.LSTM(2, layer_norm=True, return_sequences=True), "sum")(h)
store("layers", rb.Model(inputs, L.RNN(C.StackedCell(cells))(h)), x)
store("truncated", small(), x, rb.BPTT(truncate=3))
store("snap1", small(), x, rb.SnAp1(update_every=2))
model = store("rtrl", small(), x, rb.RTRL(update_every=3, block=2))
store("classifier", rb.models.SequenceClassifier(L.GRU(2), 2, features=2, pooling="mean"), x)
store("tagger", rb.models.SequenceTagger(L.SRN(2), 2, vocabulary_size=5, embedding_dim=2), ids)
sizes = {"source_vocabulary_size": 5, "target_vocabulary_size": 5, "embedding_dim": 2}
store("encoder_decoder", rb.models.EncoderDecoder(L.GRU(2), L.LSTM(2), **sizes), [ids, ids])

u = random.normal(size=(120, 1))
record = np.tanh(np.roll(u, 1)) + 0.05 * random.normal(size=u.shape)
expected |= {"u": u, "record": record}
for name, plant in {"ar": rb.models.AR(2), "narx": rb.models.NARX(1, 2, (2,))}.items():
    plant.identify(u, record)
    plant.save(folder / f"{name}.keras")
    expected[name] = plant.predict_ahead(u, record, steps=2)

stream = rb.Stream(model)
stream(x[:, :4])
stream.save(folder / "stream.npz")
learner = rb.OnlineLearner(model)
learner.learn(x[:, :4], y[:, :4])
learner.save(folder / "learner.npz")
expected["learner"] = learner.learn(x[:, 4:], y[:, 4:])
np.savez(folder / "expected.npz", **expected)
