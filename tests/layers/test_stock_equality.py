"""With the same weights, the layers give the numbers of Keras's own."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from reference.tools import MASK, assert_close, normal, randomise

import keras_rnnbook as rb

X = normal(*MASK.shape, 2, dtype="float32")
KINDS = {
    "SRN": (keras.layers.SimpleRNN, rb.layers.SRN),
    "LSTM": (keras.layers.LSTM, rb.layers.LSTM),
    "GRU": (keras.layers.GRU, rb.layers.GRU),
}


def pair(kind, wrap=None, **arguments):
    stock, ours = (make(3, **arguments) for make in KINDS[kind])
    if wrap:
        stock, ours = (
            keras.layers.Bidirectional(stock, **wrap),
            rb.layers.Bidirectional(ours, **wrap),
        )
    for layer in (stock, ours):
        layer(keras.Input(batch_shape=X.shape))
    ours.set_weights(randomise(stock).get_weights())
    return stock, ours


def assert_same(stock, ours, **call):
    call = {key: keras.tree.map_structure(tf.constant, value) for key, value in call.items()}
    assert_close(ours(X, **call), stock(X, **call))


@pytest.mark.parametrize("kind", KINDS)
def test_outputs_and_gradients(kind):
    def run(layer):
        with tf.GradientTape() as tape:
            y = layer(X, training=True)
        return y, tape.gradient(y, layer.trainable_weights)

    assert_close(*map(run, pair(kind)))


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("SRN", {"activation": "relu", "use_bias": False, "zero_output_for_mask": True}),
        ("LSTM", {"go_backwards": True}),
        ("LSTM", {"activation": None, "recurrent_activation": "hard_sigmoid", "use_bias": False}),
        ("GRU", {"activation": "softsign", "recurrent_activation": "tanh", "use_bias": False}),
        ("GRU", {"reset_after": False, "go_backwards": True, "zero_output_for_mask": True}),
    ],
    ids=str,
)
def test_sequences_and_states_with_a_mask(kind, arguments):
    layers = pair(kind, return_sequences=True, return_state=True, **arguments)
    state = [normal(len(X), 3, seed=i, dtype="float32") for i in range(1 + (kind == "LSTM"))]
    assert_same(*layers, mask=MASK)
    assert_same(*layers, mask=MASK, initial_state=state)


def test_stateful_layer_carries_and_resets_its_state_under_a_mask():
    stock, ours = pair("LSTM", stateful=True, return_sequences=True)
    for mask in (MASK, MASK[::-1]):
        assert_same(stock, ours, mask=mask)
        assert_close(ours.states, stock.states)
    stock.reset_state()
    ours.reset_state()
    assert_same(stock, ours, mask=MASK)


@pytest.mark.parametrize(
    ("merge_mode", "sequences"), [("concat", False), ("sum", True), ("mul", False), (None, True)]
)
def test_bidirectional_with_a_mask(merge_mode, sequences):
    layers = pair("SRN", {"merge_mode": merge_mode}, return_sequences=sequences, return_state=True)
    state = [normal(len(X), 3, seed=i, dtype="float32") for i in range(2)]
    assert_same(*layers, mask=MASK, initial_state=state)


def test_stateful_bidirectional_average():
    layers = pair("SRN", {"merge_mode": "ave"}, stateful=True)
    for _ in range(2):
        assert_same(*layers)


def test_bidirectional_with_a_backward_layer_of_its_own():
    stock, ours = (
        m.Bidirectional(m.GRU(2), backward_layer=m.LSTM(3, go_backwards=True))
        for m in (keras.layers, rb.layers)
    )
    randomise(ours, 2).set_weights(randomise(stock, 2, seed=1).get_weights())
    assert_same(stock, ours)


@pytest.mark.parametrize("kind", KINDS)
def test_defaults_and_initial_weights(kind):
    stock, ours = (make(3) for make in KINDS[kind])
    for layer in (stock, ours):
        layer(keras.Input((None, 2)))
    theirs, own = stock.get_config(), ours.get_config()
    for key in theirs.keys() & own.keys() - {"name"}:
        assert own[key] == theirs[key], key
    assert [(w.name, w.shape) for w in ours.weights] == [(w.name, w.shape) for w in stock.weights]
    _, recurrent, bias = ours.get_weights()
    assert_close(recurrent @ recurrent.T, np.eye(3))
    assert_close(bias, stock.get_weights()[2], 0)


# The stock SimpleRNN ignores its `activity_regularizer`.
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_regularizers(kind):
    names = ["kernel", "recurrent", "bias", "activity"]
    penalties = {f"{n}_regularizer": keras.regularizers.L2(i + 1) for i, n in enumerate(names)}
    stock, ours = pair(kind, **penalties)
    stock(X[:, :1])
    ours(X[:, :1])
    assert_close(sorted(map(float, ours.losses)), sorted(map(float, stock.losses)))
