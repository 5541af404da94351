"""`rb.convert` keeps what a stock model computes, or refuses it."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from reference.tools import MASK, assert_close, normal, randomise, streamed

import keras_rnnbook as rb

X = normal(*MASK.shape, 2, dtype="float32")
IDS = np.random.default_rng(0).integers(1, 6, MASK.shape)


def sequential(*steps, **input_options):
    return randomise(
        keras.Sequential([keras.Input(**input_options or {"shape": (None, 2)}), *steps])
    )


def test_converted_model_gives_the_same_numbers_streams_and_saves(tmp_path):
    stock = sequential(
        layers.Normalization(mean=[1, 2], variance=[3, 4]),
        layers.GRU(3, return_sequences=True, reset_after=False, recurrent_dropout=0.2),
        layers.BatchNormalization(),
        layers.TimeDistributed(layers.Dense(2)),
    )
    stock.layers[2].moving_mean.assign([1, 2, 3])
    model, expected = rb.convert(stock), stock(X)
    assert isinstance(model, rb.Sequential)
    assert type(model.layers[1]) is rb.layers.GRU
    assert [layer.name for layer in model.layers] == [layer.name for layer in stock.layers]
    randomise(stock, seed=1)
    model.save(tmp_path / "model.keras")
    stream = rb.Stream(keras.saving.load_model(tmp_path / "model.keras"))
    assert_close([model(X), streamed(stream, X, [3])], [expected] * 2)


def test_graph_with_states_nested_models_and_shared_layers():
    a, b = keras.Input((None, 2), name="a"), keras.Input((None, 2), name="b")
    inner = sequential(layers.SimpleRNN(2, return_sequences=True))
    _, *state = layers.Bidirectional(layers.SimpleRNN(2, return_state=True))(inner(a))
    y = layers.LSTM(2, return_sequences=True)(2 * inner(b), initial_state=state)
    stock = randomise(keras.Model({"a": a, "b": b}, {"y": layers.Lambda(abs)(y), "h": state[0]}))
    model, x = rb.convert(stock), {"a": X, "b": X[:, ::-1]}
    assert isinstance(model, rb.Model)
    assert len(model.weights) == len(stock.weights)
    assert type(model.get_layer(inner.name).layers[0]) is rb.layers.SRN
    assert sum(type(layer) is rb.layers.Bidirectional for layer in model.layers) == 1
    assert_close(model(x), stock(x))


LAYERS = {
    "cell": lambda: layers.RNN(layers.GRUCell(2), go_backwards=True),
    "cells": lambda: layers.RNN([layers.LSTMCell(2), layers.SimpleRNNCell(3)]),
    "own_cell": lambda: layers.RNN(rb.cells.SRNCell(2)),
    "stateful": lambda: layers.LSTM(2, stateful=True, unroll=True),
    "frozen": lambda: layers.Bidirectional(layers.GRU(2), trainable=False),
    "float64": lambda: layers.SimpleRNN(2, dtype="float64", kernel_regularizer="l2"),
    "bidirectional_last": lambda: layers.Bidirectional(
        layers.GRU(2), "mul", backward_layer=layers.LSTM(2, go_backwards=True)
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layer_keeps_its_settings(name):
    stock = sequential(LAYERS[name](), batch_shape=(5, 2, 2))
    model = rb.convert(stock)
    assert type(model.layers[0]).__module__.startswith("keras_rnnbook")
    assert len(model.trainable_weights) == len(stock.trainable_weights)
    for x in (X[:, :2], X[:, 2:4]):
        actual, expected = model(x), stock(x)
        assert actual.dtype == expected.dtype
        assert_close([actual, model.losses], [expected, stock.losses])


def test_adapted_normalisation_is_kept():
    norm = layers.Normalization()
    norm.adapt(3 * X + 5)
    stock = sequential(norm, layers.SimpleRNN(2))
    assert_close(rb.convert(stock)(X[:, :1]), stock(X[:, :1]))


def test_adapted_lookup_is_kept():
    lookup = layers.IntegerLookup()
    lookup.adapt(10 * IDS)
    steps = lookup, layers.Embedding(6, 2), layers.SimpleRNN(2)
    stock = sequential(*steps, shape=(None,), dtype="int64")
    assert_close(rb.convert(stock)(10 * IDS[:, :1]), stock(10 * IDS[:, :1]))


def test_recurrent_layer_under_time_distributed_keeps_its_numbers():
    stock = sequential(layers.TimeDistributed(layers.GRU(2)), shape=(2, 3, 2))
    x = normal(2, 2, 3, 2)
    assert_close(rb.convert(stock)(x), stock(x))


@pytest.mark.filterwarnings("ignore:.*does not support masking")
def test_a_mask_that_keras_loses_is_kept():
    steps = layers.Embedding(6, 2, mask_zero=True), layers.GRU(2, return_sequences=True)
    stock = sequential(*steps, layers.SimpleRNN(2), shape=(None,), dtype="int32")
    y = rb.convert(stock)(IDS * MASK)
    for row in (0, 1, 2):
        assert_close(y[row], stock(IDS[None, row, MASK[row]])[0])


def test_subclassed_layer_stays_with_a_warning():
    class Doubled(layers.GRU):
        def call(self, sequences, initial_state=None):
            return 2 * super().call(sequences, initial_state)

    stock = sequential(Doubled(2, name="own"))
    with pytest.warns(UserWarning, match="'own' has no counterpart"):
        assert_close(rb.convert(stock)(X), stock(X))


@pytest.mark.parametrize("make", [lambda: keras.Sequential([layers.GRU(2)]), lambda: layers.GRU(2)])
def test_what_has_no_graph_is_refused(make):
    with pytest.raises(ValueError, match=r"never been called|Expected a Keras model"):
        rb.convert(make())


def test_stateful_layers_go_on_from_where_they_stood():
    both = layers.Bidirectional(layers.GRU(2, return_sequences=True, stateful=True))
    stack = [keras.Input(batch_shape=(2, 5, 3)), both, layers.LSTM(2, stateful=True)]
    stock, x = randomise(keras.Sequential(stack)), normal(2, 5, 3)
    stock(x)
    model = rb.convert(stock)
    assert_close(model(x), stock(x))


class Residual(keras.Sequential):
    def call(self, inputs, training=None, mask=None):
        return inputs + super().call(inputs, training=training, mask=mask)


def test_an_overridden_call_is_converted_too(tmp_path):
    block = Residual([layers.GRU(2, return_sequences=True), layers.Dropout(0.5)])
    stock = randomise(Residual([keras.Input((None, 2)), block]))
    model = rb.convert(stock)
    assert_close([model(X), streamed(rb.Stream(model), X, [3])], [stock(X)] * 2)
    assert_close(model(X, training=True), stock(X, training=True))
    model.save(tmp_path / "m.keras")
    assert_close(keras.saving.load_model(tmp_path / "m.keras")(X), stock(X))


class Scaled(layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.factor, self.function = 1.0, keras.ops.tanh

    def call(self, x):
        return self.factor * self.function(x)


def test_what_was_set_afterwards_is_converted():
    stock = sequential(own := Scaled(name="own"), gru := layers.GRU(2))
    own.factor, own.per_step, gru.cell.kernel.trainable = 2.0, True, False
    own.function = keras.ops.sin
    model = rb.convert(stock)
    assert_close(rb.Stream(model)(X), stock(X))
    assert [w.trainable for w in model.weights] == [False, True, True]


@pytest.mark.parametrize(
    "extra",
    [lambda x, training: tf.math.sin(x), lambda x, training: x + 1 if training else x],
)
def test_a_call_that_cannot_be_followed_is_refused(extra):
    class Own(keras.Sequential):
        def call(self, inputs, training=None, mask=None):
            return extra(super().call(inputs), training)

    with pytest.raises(ValueError, match="Cannot convert Own 'own'"):
        rb.convert(Own([keras.Input((None, 2)), layers.GRU(2)], name="own"))


def test_such_a_model_within_another_stays_as_it_is():
    class Floored(keras.Sequential):
        def call(self, inputs, training=None, mask=None):
            return super().call(tf.maximum(inputs, -5))

    stock = sequential(Floored([layers.Dense(2)], name="own"), layers.GRU(2))
    with pytest.warns(UserWarning, match="'own' has no counterpart"):
        model = rb.convert(stock)
    assert_close(model(10 * X), stock(10 * X))
    assert model.layers[0].get_config() == stock.layers[0].get_config()


@pytest.mark.slow_after(1)
@pytest.mark.filterwarnings("ignore:.*mask")
@pytest.mark.parametrize(("axis", "width"), [(-1, 5), (-1, 3), (1, 1)])
def test_a_softmax_layer_takes_the_mask_for_one_of_steps(axis, width, tmp_path):
    x = keras.Input((None,), dtype="int32")
    h = layers.LSTM(3, return_sequences=True)(layers.Embedding(9, 3, mask_zero=True)(x))
    scores = randomise(keras.Model(x, layers.Dense(width)(h)))
    stock = keras.Model(x, layers.Softmax(axis)(scores.output))
    rb.convert(stock).save(tmp_path / "m.keras")
    model, ids = keras.saving.load_model(tmp_path / "m.keras"), np.int32([[1, 2, 3, 0, 0]] * 2)
    expected = keras.ops.softmax(scores(ids[:, :3]), axis)
    assert_close([model(ids)[:, :3], model.predict(ids, verbose=0)[:, :3]], [expected] * 2)
    if axis == -1:
        assert_close(rb.Stream(model)(ids)[:, :3], expected)
    assert rb.export.to_onnx(model, tmp_path / "m.onnx")


@pytest.mark.filterwarnings("ignore:.*mask")
def test_a_layer_that_fails_on_the_mask_that_it_now_gets_is_not_passed():
    class Softmax(layers.Softmax):
        pass

    reading = [layers.Embedding(9, 3, mask_zero=True), layers.LSTM(5, return_sequences=True)]
    stock = keras.Sequential([keras.Input((None,), dtype="int32"), *reading, Softmax()])
    if reading[1].supports_masking:
        pytest.skip("This Keras hands the mask on itself.")
    with pytest.raises(ValueError, match="Cannot convert"):
        rb.convert(stock)
