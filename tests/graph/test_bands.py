"""Recurrence along another axis within each frame, and along time for each band."""

import keras
import pytest
import tensorflow as tf
from keras import layers, ops
from reference.tools import MASK, assert_close, in_chunks, normal, randomise, streamed
from training.support import exact_gradient, gradient

import keras_rnnbook as rb

BANDS, WIDTH = 3, 2
X, Y = normal(5, 7, BANDS, WIDTH, dtype="float32"), normal(5, 7, BANDS, WIDTH, seed=1)
SEQ = {"return_sequences": True}


def model_of(body, kind=keras.Model, steps=None, batch_size=None):
    x = keras.Input((steps, BANDS, WIDTH), batch_size, name="x")
    model = kind(x, body(x))
    model(X)
    return randomise(model)


class Block(keras.Layer):
    """Runs `body(layer, x)`."""

    def __init__(self, body, layer):
        super().__init__(name="it")
        self.body, self.layer = body, layer

    def call(self, x):
        return self.body(self.layer, x)

    def compute_output_shape(self, shape):
        return shape


def within_frames(layer, x):
    return ops.reshape(layer(ops.reshape(x, (-1, BANDS, WIDTH))), ops.shape(x))


def along_time(layer, x):
    rows = ops.shape(x)[0]
    h = layer(ops.reshape(ops.swapaxes(x, 1, 2), (rows * BANDS, -1, WIDTH)))
    return ops.swapaxes(ops.reshape(h, (rows, BANDS, -1, WIDTH)), 1, 2)


def bands_first(layer, x):
    h = layer(tf.reshape(tf.transpose(x, (2, 0, 1, 3)), (-1, tf.shape(x)[1], WIDTH)))
    return tf.transpose(tf.reshape(h, (BANDS, -1, tf.shape(x)[1], WIDTH)), (1, 2, 0, 3))


class DualPath(keras.Layer):
    def __init__(self, library=layers, **options):
        super().__init__(name="it")
        self.within = library.Bidirectional(library.GRU(1, **SEQ))
        self.across = library.LSTM(WIDTH, **SEQ, **options)
        self.norm = layers.LayerNormalization(axis=(-2, -1))

    def call(self, x):
        x = x + self.norm(within_frames(self.within, x))
        return x + along_time(self.across, x)

    def compute_output_shape(self, shape):
        return shape


def spelled_out(x):
    """The same in a graph, whose reshapes must name the length or the batch size."""
    rows, steps = x.shape[0] or -1, x.shape[1] or -1
    within = layers.Bidirectional(layers.GRU(1, **SEQ))(ops.reshape(x, (-1, BANDS, WIDTH)))
    x = x + ops.reshape(within, (rows, steps, BANDS, WIDTH))
    h = ops.reshape(ops.swapaxes(x, 1, 2), (max(rows * BANDS, -1), steps, WIDTH))
    h = layers.Dense(WIDTH)(layers.GRU(WIDTH, **SEQ)(h)) + h
    return x + ops.swapaxes(ops.reshape(h, (rows, BANDS, steps, WIDTH)), 1, 2)


def distributed(x, library=layers):
    h = layers.TimeDistributed(library.GRU(WIDTH, **SEQ))(layers.Permute((2, 1, 3))(x))
    return layers.Permute((2, 1, 3))(h)


def folded_by_lambdas(x):
    h = layers.Lambda(lambda v: tf.reshape(v, (-1, BANDS, WIDTH)))(x)
    h = layers.GRU(WIDTH, go_backwards=True, **SEQ)(h)
    return layers.Lambda(lambda v: tf.reshape(v[0], tf.shape(v[1])), lambda s: s[1])([h, x])


MODELS = {
    "dual_path": lambda: model_of(DualPath()),
    "distributed": lambda: model_of(distributed),
    "conv_lstm": lambda: model_of(layers.ConvLSTM1D(2, 2, padding="same", **SEQ)),
    "our_layers": lambda: model_of(DualPath(rb.layers), rb.Model),
    "bands_first": lambda: model_of(Block(bands_first, layers.SimpleRNN(WIDTH, **SEQ))),
    "causal_window": lambda: model_of(Block(along_time, layers.Conv1D(2, 3, padding="causal"))),
    "fixed_length": lambda: model_of(spelled_out, steps=7),
    "fixed_batch": lambda: model_of(spelled_out, batch_size=5),
    "lambdas": lambda: model_of(folded_by_lambdas),
    "after_a_stride": lambda: model_of(lambda x: distributed(layers.Conv2D(2, (2, 1))(x))),
}


@pytest.mark.slow_after(3)
@pytest.mark.parametrize("name", MODELS)
def test_it_streams(name):
    model = MODELS[name]()
    assert_close(streamed(rb.Stream(model), X, [4]), model(X))


@pytest.mark.parametrize("steps", [2, 3, 9])
def test_a_declared_length_that_other_inputs_can_be_reshaped_to(steps):
    x = keras.Input((steps, BANDS, WIDTH))
    h = layers.Conv1D(2, 2, padding="same")(ops.reshape(x, (-1, BANDS, WIDTH)))
    model = randomise(keras.Model(x, ops.reshape(h, (-1, steps, BANDS, WIDTH))))
    data = normal(2, steps, BANDS, WIDTH, dtype="float32")
    assert_close(streamed(rb.Stream(model), data, [1]), model(data))


@pytest.mark.slow
def test_masked_steps_leave_the_state_of_each_band():
    model = MODELS["bands_first"]()
    stream = rb.Stream(model)
    y = streamed(stream, X, [3], MASK)
    assert {name: x.shape for name, x in stream.state.items()} == {"it_0_h": (5, BANDS * WIDTH)}
    for row in 0, 1, 2:
        assert_close(y[row, MASK[row]], model(X[None, row, MASK[row]])[0])


@pytest.mark.slow
def test_a_last_state_is_its_value_so_far():
    model = model_of(layers.ConvLSTM1D(2, 2, return_state=True))
    assert_close(in_chunks(rb.Stream(model), X, [3])[-1], model(X))


def unswapped(layer, x):
    h = layer(ops.reshape(x, (ops.shape(x)[0] * BANDS, -1, WIDTH)))
    return ops.reshape(h, ops.shape(x))


def summary_into_steps(layer, x):
    last = layer(ops.reshape(x, (ops.shape(x)[0], -1, BANDS * WIDTH)))
    return ops.where(x > 1e9, last[:, None, None], x)


def across_rows(x):
    return ops.where(x > 1e9, ops.roll(x, -1, 0), ops.tanh(x))


REFUSED = {
    "reads the future": lambda: Block(along_time, layers.Bidirectional(layers.GRU(1, **SEQ))),
    "'it'.*Reshape": lambda: Block(unswapped, layers.GRU(2, **SEQ)),
    "'it'.*whole sequence": lambda: Block(summary_into_steps, layers.GRU(2)),
    "'it'.*Roll": lambda: Block(within_frames, layers.SimpleRNN(2, across_rows, **SEQ)),
    "'it'.*Softmax": lambda: Block(along_time, layers.Softmax(axis=1)),
    "'it' moves the time axis.*Softmax": lambda: (
        lambda x: ops.swapaxes(ops.softmax(layers.Permute((2, 1, 3), name="it")(x), 2), 1, 2)
    ),
    "'it' moves the time axis.*back": lambda: layers.Permute((2, 1, 3), name="it"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_mixes_steps_is_refused(message):
    x = keras.Input((None, BANDS, WIDTH))
    with pytest.raises(ValueError, match=message):
        rb.Stream(keras.Model(x, REFUSED[message]()(x)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dual_path", "conv_lstm"])
def test_rtrl_is_exact(name):
    stock = MODELS[name]()
    model = rb.Model(stock.input, stock.output)
    assert_close(gradient(model, rb.RTRL(block=4), X, Y)[0], exact_gradient(model, X, Y)[0], 1e-4)


@pytest.mark.slow
def test_what_cannot_be_trained_is_refused():
    with pytest.raises(ValueError, match=r"SnAp1.*within DualPath 'it'"):
        model_of(DualPath(), rb.Model).compile("sgd", "mse", gradient="snap1")
    for library in layers, rb.layers:
        model = model_of(DualPath(library, dropout=0.5), rb.Model)
        with pytest.raises(ValueError, match="draws noise"):
            model.compile("sgd", "mse", gradient=rb.BPTT(2))


@pytest.mark.slow
def test_it_learns_online():
    model = model_of(lambda x: distributed(x, rb.layers), rb.Model)
    model.compile(keras.optimizers.SGD(0.0), "mse", gradient=rb.BPTT(2))
    assert_close(rb.OnlineLearner(model).learn(X, Y), model(X))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dual_path", "conv_lstm"])
def test_it_exports(name, tmp_path):
    model = MODELS[name]()
    assert rb.export.to_onnx(model, tmp_path / "m.onnx", streaming=True).error < 1e-5
    assert_close(streamed(rb.Stream(model, native=True), X, [3]), model(X))
