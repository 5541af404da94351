"""The same networks on this library's layers and on stock Keras's, with the same weights."""

import keras
import numpy as np

import keras_rnnbook as rb

KINDS = ["SRN", "LSTM", "GRU", "BiLSTM", "LN-LSTM", "TDNN"]
GATES = {"SRN": 1, "LSTM": 4, "GRU": 3, "LN-LSTM": 4}
DELAYS = 4


class NormalisedLSTMCell(keras.layers.LSTMCell):
    """The layer-norm LSTM, as a Keras user would write it."""

    def build(self, input_shape):
        super().build(input_shape)
        self.gain = self.add_weight(shape=(4 * self.units,), initializer="ones")

    def call(self, inputs, states, training=False):
        ops, (h, c) = keras.ops, states
        z = ops.matmul(inputs, self.kernel) + ops.matmul(h, self.recurrent_kernel)
        z -= ops.mean(z, axis=1, keepdims=True)
        z *= ops.rsqrt(ops.mean(z * z, axis=1, keepdims=True) + 1e-3)
        i, f, g, o = ops.split(z * self.gain + self.bias, 4, axis=1)
        c = ops.sigmoid(f) * c + ops.sigmoid(i) * ops.tanh(g)
        h = ops.sigmoid(o) * ops.tanh(c)
        return h, [h, c]


def layers(kind, units, stock):
    source, every = keras.layers if stock else rb.layers, {"return_sequences": True}
    if kind == "BiLSTM":
        both = [source.Bidirectional(source.LSTM(units, **every)) for _ in range(2)]
        for layer in both if stock else []:
            for part in (layer, layer.forward_layer, layer.backward_layer):
                part.supports_masking = True  # Keras 3.16.0 would drop the mask.
        return [keras.layers.Masking(), *both]
    if kind == "LN-LSTM" and stock:
        return [keras.layers.RNN(NormalisedLSTMCell(units), **every)]
    if kind == "LN-LSTM":
        return [rb.layers.LSTM(units, layer_norm=True, **every)]
    if kind == "TDNN" and stock:
        return [keras.layers.Conv1D(units, DELAYS + 1, padding="causal", activation="tanh")]
    if kind == "TDNN":
        return [rb.layers.TDNN(units, list(range(DELAYS, -1, -1)))]
    return [getattr(source, "SimpleRNN" if stock and kind == "SRN" else kind)(units, **every)]


def build(kind, inputs, units, stock=False, weights=None, **options):
    """The layer and a linear head, compiled for mean squared error with Adam."""
    stack = [keras.Input((None, inputs)), *layers(kind, units, stock), keras.layers.Dense(1)]
    model = (keras if stock else rb).Sequential(stack)
    random = np.random.default_rng(0)
    weights = weights or [w + random.normal(0, 0.01, w.shape) for w in model.get_weights()]
    model.set_weights([w.reshape(v.shape) for w, v in zip(weights, model.weights, strict=True)])
    model.compile("adam", "mse", **options)
    return model


def data(kind, rows, steps, inputs):
    """For BiLSTM, rows are padded with zeros from between half and all of their length."""
    random = np.random.default_rng(0)
    x, y = (random.standard_normal((rows, steps, n), "float32") for n in (inputs, 1))
    if kind == "BiLSTM":
        x[np.arange(steps) >= random.integers(steps // 2, steps + 1, (rows, 1))] = 0
    return x, y


def training_flops(kind, x, units):
    """Of the matrix products of valid steps. The first layer's input needs no gradient."""
    inputs, steps = x.shape[-1], np.any(x, axis=2).sum()
    if kind == "TDNN":
        return 2 * steps * 2 * (DELAYS + 1) * inputs * units
    if kind == "BiLSTM":
        return 2 * steps * 2 * 4 * units * (2 * inputs + 12 * units)
    return 2 * steps * GATES[kind] * units * (2 * inputs + 3 * units)
