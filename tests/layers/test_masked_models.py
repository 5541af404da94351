"""Masks through whole models: layers that follow ours, losses, and stateful batches."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from reference import networks
from reference.tools import MASK, assert_close, hide, normal, randomise, streamed

import keras_rnnbook as rb
from keras_rnnbook.layers import SRN, TDNN, Bidirectional, MaskNaN, Stacked

X = normal(*MASK.shape, 2, dtype="float32")
Y = normal(*MASK.shape, 2, seed=1, dtype="float32")


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    "make",
    [
        lambda: keras.layers.LayerNormalization(),
        lambda: keras.Sequential([TDNN(2, 1), keras.layers.Dense(2)]),
        lambda: Stacked([TDNN(2, 1), TDNN(2, 2)], residual=True, zero_output_for_mask=True),
    ],
    ids=["normalisation", "nested_model", "residual_stack"],
)
def test_padding_changes_neither_outputs_nor_loss(make):
    model = randomise(rb.Sequential([keras.Input((None, 2)), MaskNaN(), make(), TDNN(2, 1)]))
    model.compile(loss="mse", metrics=["mae"])
    alone = np.vstack([model(X[None, i, m])[0] for i, m in enumerate(MASK) if m.any()])
    errors = alone - Y[MASK]
    assert_close(model(hide(X)).numpy()[MASK], alone)
    assert_close(model.test_on_batch(hide(X), hide(Y)), [np.mean(errors**2), np.mean(abs(errors))])


def test_mask_given_as_a_model_input():
    x, mask, layer = keras.Input((None, 2)), keras.Input((None,), dtype="bool"), TDNN(2, 2)
    model = randomise(rb.Model([x, mask], TDNN(2, 1, name="next")(layer(x, mask=mask))))
    expected = networks.call(model.get_layer("next"), networks.call(layer, X, MASK)[0], MASK)
    assert_close(model([hide(X), MASK]), expected)
    assert_close(streamed(rb.Stream(model), [X, MASK], [2, 3]), expected)


def test_mask_does_not_stick_to_the_callers_tensor():
    x, layer = keras.ops.convert_to_tensor(X), randomise(TDNN(2, 1), 2)
    layer(x, mask=MASK)
    assert_close(layer(x), networks.call(layer, X))


def test_mask_of_an_initial_state_is_not_taken_for_the_sequences():
    x, layer = keras.Input((None, 2)), SRN(2, return_sequences=True)
    start = keras.layers.Masking()(keras.layers.GlobalAveragePooling1D()(x))
    model = randomise(rb.Model(x, keras.layers.GlobalAveragePooling1D()(layer(x, start))))
    assert_close(model(X), networks.call(layer, X, None, [X.mean(1)])[0].mean(1))


def test_stateful_batches_with_padding_end_in_the_state_of_the_whole():
    layer = TDNN(2, 3, stateful=True, return_state=True)
    layer(keras.Input(batch_shape=(5, None, 2)))
    randomise(layer)
    for part in np.split(hide(X), [2, 3], axis=1):
        layer(MaskNaN()(part))
    assert_close(layer.states, networks.call(layer, X, MASK)[1:])


def test_nested_bidirectional_layers_skip_padding():
    inner = Stacked([Bidirectional(TDNN(2, 1), "mul"), TDNN(2, 2)], residual=True)
    layer = randomise(Bidirectional(inner, "ave", go_backwards=True, return_state=True), 2)
    assert_close(layer(hide(X), mask=MASK), networks.call(layer, X, MASK))


def test_gradient_with_padding_is_finite_where_the_step_on_zeros_is_not():
    class Logarithmic(rb.cells.Cell):
        state_size = 2

        def build(self, input_shape):
            self.kernel = self.add_weight(shape=(2, 2))

        def step(self, weights, projected, state):
            return [tf.tanh(weights.dot(state[0] + tf.math.log(projected**2), self.kernel))]

    layer = randomise(rb.layers.RNN(Logarithmic()), 2)

    def gradient(x, mask):
        with tf.GradientTape() as tape:
            y = layer(x, mask=mask, training=True)
        return tape.gradient(y, layer.weights)

    assert_close(gradient(X[2:3], MASK[2:3]), gradient(X[2:3, MASK[2]], None))


@pytest.mark.slow
def test_padded_words_and_sentences_change_nothing():
    documents = [[[1, 2], [3], [4, 5, 6]], [[2], [6, 1]]]
    ids = np.zeros((2, 4, 3), "int32")
    for row, sentences in zip(ids, documents, strict=True):
        row[1 : 1 + len(sentences)] = rb.pad([*sentences, [1] * 3])[:-1]
    embed, words = keras.layers.Embedding(7, 3, mask_zero=True), rb.layers.GRU(2)
    parts = [embed, keras.layers.TimeDistributed(words), top := rb.layers.SRN(2)]
    model = randomise(rb.Sequential([keras.Input((None, None), dtype="int32"), *parts]))
    expected = [
        top(np.stack([words(embed(np.array([s]))) for s in sentences], axis=1))[0]
        for sentences in documents
    ]
    assert_close([model(ids), rb.Stream(model)(ids)], [np.stack(expected)] * 2)


@pytest.mark.parametrize("mask", [MASK[:, 0], MASK[:, :3]], ids=["rank", "length"])
def test_time_distributed_refuses_a_mask_that_does_not_fit(mask):
    x, given = keras.Input((None, 2)), keras.Input((None,) * (mask.ndim - 1), dtype="bool")
    model = rb.Model([x, given], keras.layers.TimeDistributed(keras.layers.Dense(1))(x, mask=given))
    with pytest.raises(ValueError, match="mask for TimeDistributed"):
        model([X, mask])
