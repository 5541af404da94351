"""A stream runs stock recurrent layers as they are, on the user's own variables."""

import copy
import random

import keras
import numpy as np
import pytest
from keras import layers
from reference.tools import MASK, assert_close, normal, randomise, streamed
from reference.user_cells import LeakyCell

import keras_rnnbook as rb
from keras_rnnbook import _compat

pytestmark = pytest.mark.filterwarnings("ignore:.*does not support masking")

X = normal(5, 7, 2, dtype="float32")
SEQUENCES = {"return_sequences": True}


class KerasStyleCell(keras.Layer):
    state_size = 3

    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(3, "tanh")

    def build(self, shape):
        self.dense.build((None, shape[-1] + 3))

    def call(self, x, states):
        h = self.dense(keras.ops.concatenate([x, states[0]], -1))
        return h, [h]


class Block(keras.Layer):
    def __init__(self):
        super().__init__()
        self.gru = layers.GRU(2, **SEQUENCES)

    def call(self, x):
        return x + self.gru(x)


def used_twice(x):
    lstm = layers.LSTM(2, **SEQUENCES)
    return lstm(lstm(x))


GRAPHS = {
    "LSTM": lambda x: layers.LSTM(3, dropout=0.5, **SEQUENCES)(x),
    "a Keras cell of the user's": lambda x: layers.RNN(KerasStyleCell(), **SEQUENCES)(x),
    "GRU": lambda x: layers.GRU(3, reset_after=False, **SEQUENCES)(x),
    "SimpleRNN": lambda x: layers.SimpleRNN(3, "relu", use_bias=False, **SEQUENCES)(x),
    "stacked cells": lambda x: layers.RNN([layers.LSTMCell(3), layers.GRUCell(2)], **SEQUENCES)(x),
    "an rb cell of the user's": lambda x: layers.RNN(LeakyCell(), **SEQUENCES)(x),
    "states returned": lambda x: layers.LSTM(2, return_state=True, **SEQUENCES)(x)[0],
    "a nested model": lambda x: keras.Sequential([layers.GRU(2, **SEQUENCES)])(x),
    "a block": lambda x: Block()(x),
    "a layer used twice": used_twice,
}


def stock_model(graph, model_class=keras.Model, batch_size=None):
    x = keras.Input((None, 2), batch_size)
    return randomise(model_class(x, graph(x)))


def attributes(model):
    """What each layer holds, by identity. The model keeps a note of having been verified."""
    return [
        {name: id(value) for name, value in vars(layer).items() if name != "_probed"}
        for layer in _compat.sublayers(model, include_self=True)
    ]


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("name", GRAPHS)
def test_chunks_equal_the_stock_model_also_once_its_weights_have_changed(name):
    model = stock_model(GRAPHS[name])
    expected = model(X)
    stream = rb.Stream(model)
    assert_close(streamed(stream, X, [3]), expected)

    randomise(model, seed=1)
    stream.reset()
    assert_close(streamed(stream, X, [3]), model(X))


def test_the_model_and_the_random_generators_are_left_as_they_were():
    model = stock_model(lambda x: layers.RNN(KerasStyleCell())(layers.GRU(2, **SEQUENCES)(x)))
    model.layers[1].cell.kernel.trainable = False
    expected = model(X)
    before = attributes(model), random.getstate(), [w.trainable for w in model.weights]
    assert_close(rb.Stream(model)(X), expected)
    assert (attributes(model), random.getstate(), [w.trainable for w in model.weights]) == before


@pytest.mark.slow
@pytest.mark.parametrize("model_class", [keras.Model, rb.Model])
def test_padding_is_treated_as_the_model_treats_it(model_class):
    def graph(x):
        return layers.GRU(2)(layers.LSTM(3, **SEQUENCES)(layers.Masking()(x)))

    model = stock_model(graph, model_class)
    x = X * MASK[..., None]
    stream = rb.Stream(model)
    stream(x[:, :3])
    assert_close(stream(x[:, 3:]), model(x))


@pytest.mark.slow
def test_a_stateful_layer_streams_from_zeros_and_keeps_its_state():
    model = stock_model(lambda x: layers.LSTM(3, stateful=True, **SEQUENCES)(x), batch_size=5)
    expected = model(X)
    states = [state.numpy() for state in model.layers[1].states]
    assert_close(streamed(rb.Stream(model), X, [3]), expected)
    assert_close(model.layers[1].states, states, 0)


@pytest.mark.slow
def test_a_stream_follows_a_changed_setting_and_can_be_copied():
    model = stock_model(GRAPHS["SimpleRNN"])
    stream = rb.Stream(model)
    stream(X[:, :3])
    assert_close(copy.deepcopy(stream)(X[:, 3:]), model(X)[:, 3:])

    model.layers[1].cell.activation = keras.activations.sigmoid
    stream.reset()
    assert_close(stream(X), model(X))


@pytest.mark.slow
def test_the_state_is_that_of_the_converted_model():
    model = stock_model(GRAPHS["LSTM"])
    stream, converted = rb.Stream(model), rb.Stream(rb.convert(model))
    stream(X)
    converted(X)
    assert list(stream.state) == list(converted.state)
    assert_close(stream.state, converted.state)


@pytest.mark.slow
def test_an_initial_state_and_generation_work_as_on_the_converted_model():
    x, start = keras.Input((None, 2)), keras.Input((3,))
    model = randomise(keras.Model([x, start], layers.GRU(3)(x, initial_state=start)))
    state = normal(5, 3, dtype="float32")
    stream = rb.Stream(model)
    stream([X[:, :3], state])
    assert_close(stream([X[:, 3:], state]), model([X, state]))

    steps = [layers.Embedding(6, 2), layers.LSTM(4, **SEQUENCES), layers.Dense(6)]
    model = randomise(keras.Sequential([keras.Input((None,), dtype="int32"), *steps]), scale=2)
    found, expected = (rb.Stream(m).generate([[1, 2]], 5) for m in (model, rb.convert(model)))
    np.testing.assert_array_equal(found, expected)


@pytest.mark.slow
def test_an_export_substitutes_wrapped_and_stateful_layers(tmp_path):
    wrapped = layers.TimeDistributed(layers.Bidirectional(layers.SimpleRNN(2, name="srn")))
    last = layers.GRU(2, stateful=True, name="gru")
    model = randomise(keras.Sequential([keras.Input(batch_shape=(2, 4, 3, 2)), wrapped, last]))
    report = rb.export.to_onnx(model, tmp_path / "model.onnx", streaming=True)
    assert report.error < 1e-4
    assert report.layers["gru"] == "GRU node"
