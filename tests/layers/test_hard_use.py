"""Inputs as users have them, and sizes far from the usual."""

import gc
import tracemalloc

import keras
import numpy as np
import pytest
import tensorflow as tf
from reference import networks
from reference.tools import assert_close, normal, randomise

import keras_rnnbook as rb


@pytest.fixture(scope="module")
def model():
    layers = [keras.Input((None, 1)), rb.layers.MaskNaN(), rb.layers.SRN(2, return_sequences=True)]
    return randomise(rb.Sequential(layers))


def expected(model, x):
    return networks.call(model.layers[-1], np.asarray(x, float))[0]


@pytest.mark.parametrize("convert", [np.int64, np.uint8, np.float64, np.float16, np.ndarray.tolist])
def test_predict_takes_any_kind_of_numbers(model, convert):
    x = np.arange(12).reshape(3, 4, 1) % 5
    assert_close(model.predict(convert(x), verbose=0), expected(model, x))


def test_layer_takes_integers():
    x, layer = np.arange(6).reshape(1, 3, 2), randomise(rb.layers.TDNN(2, 1), 2)
    assert_close(layer(x), networks.call(layer, x))


@pytest.mark.parametrize("shape", [(4, 4, 1), (1, 1, 1), (3, 0, 1)])
def test_short_last_batch_and_shortest_sequences(model, shape):
    x = normal(*shape)
    assert_close(model.predict(x, batch_size=3, verbose=0), expected(model, x))


def test_empty_batch(model):
    assert model(np.zeros((0, 4, 1))).shape == (0, 4, 2)


def test_missing_feature_axis_is_added_or_explained(model):
    x = normal(3, 4)
    assert_close(model.predict(x, verbose=0), expected(model, x[..., None]))
    with pytest.raises(ValueError, match="add an axis"):
        rb.Sequential([rb.layers.SRN(2)]).predict(x, verbose=0)


@pytest.mark.parametrize("form", ["list", "objects", "ragged"])
def test_unequal_sequences_point_to_padding(model, form):
    sequences = [np.ones((2, 1), "float32"), np.ones((3, 1), "float32")]
    given = {
        "list": sequences,
        "objects": np.array(sequences, object),
        "ragged": tf.ragged.constant(sequences, ragged_rank=1),
    }
    with pytest.raises(ValueError, match=r"rb\.pad"):
        model.predict(given[form], verbose=0)


def test_unmasked_nan_shows_in_its_own_row_only(model):
    x = normal(3, 4, 1)
    x[0, 1] = np.nan
    y = model.layers[-1](x).numpy()
    assert np.isnan(y[0, 1:]).all()
    assert_close(y[1:], expected(model, x[1:]))


@pytest.mark.optimised
def test_a_hundred_thousand_steps_and_their_gradient():
    layer = randomise(rb.layers.GRU(2), 1)
    x = tf.Variable(normal(1, 100_000, 1, dtype="float32"))

    def run(start):
        with tf.GradientTape() as tape:
            y = layer(x[:, start:], training=True)
        return y, tape.gradient(y, [x, *layer.weights])

    # The layer forgets, so only the end of the sequence matters.
    whole = run(0)
    assert_close(whole[0], networks.call(layer, x.numpy()[:, -200:]))
    assert_close(whole, run(-200), 1e-4)


@pytest.mark.optimised
def test_2048_units():
    layer = rb.layers.LSTM(2048, recurrent_initializer="zeros")
    x = normal(2, 4, 3, dtype="float32")
    randomise(layer, 3, scale=0.02)
    with tf.GradientTape() as tape:
        y = layer(x, training=True)
    gradient = tape.gradient(y, layer.weights[2])
    assert_close(y, networks.call(layer, x))
    layer.weights[2].assign_add(np.full(8192, 1e-3, "float32"))
    assert_close(np.sum(gradient), np.sum(networks.call(layer, x)[0] - y.numpy()) / 1e-3, 1e-2)


@pytest.mark.slow
def test_memory_is_flat_over_a_thousand_calls(model):
    stream, x = rb.Stream(model), normal(3, 30, 1)

    def memory_after(calls):
        for i in range(calls):
            (model if i % 4 == 0 else stream)(x[:, : 1 + i % 29])
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    memory_after(120)
    tracemalloc.start()
    try:
        assert -memory_after(120) + memory_after(1000) < 100_000
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@pytest.mark.parametrize("lags", [[1, 500], 500])
def test_what_bptt_keeps_of_a_narx_layer_does_not_grow_with_its_lag(lags):
    steps, layer = 600, randomise(rb.layers.NARX(1, [0, 400], lags, 2), 1, scale=0.01)

    @tf.function
    def gradient(x):
        with tf.GradientTape() as tape:
            y = layer(x, training=True)
        return tape.gradient(y, layer.weights)

    x = tf.constant(normal(1, steps, 1, dtype="float32"))
    graph = gradient.get_concrete_function(x).graph
    sizes = [y.shape.num_elements() or 0 for op in graph.get_operations() for y in op.outputs]
    assert max(sizes) < 10 * steps

    stock = keras.layers.RNN(layer.cell, return_sequences=True)
    stock.build(x.shape)

    @tf.function
    def stock_gradient(x):
        with tf.GradientTape() as tape:
            y = stock(x)
        return tape.gradient(y, layer.weights)

    assert_close(gradient(x), stock_gradient(x), 1e-3)
