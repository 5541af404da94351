"""`BatchNormalization` under truncated `fit`, and CTC under a mask."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from training.support import assert_close, chain, gradient, normal

import keras_rnnbook as rb


def normalised(recurrent, shape, **options):
    start = keras.Input(batch_shape=shape)
    stack = [
        layers.BatchNormalization(),
        recurrent(3, **options),
        layers.BatchNormalization(momentum=0.8),
    ]
    return [start, layers.Dense(2), *stack, layers.Dense(1)]


def pair(return_sequences, **compiled):
    """A stateful stock model, and one of ours with its weights."""
    stock = keras.Sequential(
        normalised(layers.SimpleRNN, (4, None, 2), stateful=True, return_sequences=return_sequences)
    )
    stock.set_weights(
        [abs(normal(*w.shape, seed=i)) - 0.2 * w.trainable for i, w in enumerate(stock.weights)]
    )
    ours = rb.Sequential(
        normalised(rb.layers.SRN, (None, None, 2), return_sequences=return_sequences)
    )
    ours.set_weights(stock.get_weights())
    stock.compile(keras.optimizers.SGD(0.1), "mse")
    ours.compile(keras.optimizers.SGD(0.1, **compiled), "mse", gradient=rb.BPTT(truncate=4))
    return stock, ours


def test_each_window_has_its_own_statistics_as_in_stateful_keras():
    (stock, ours), x, y = pair(True), normal(4, 10, 2), normal(4, 10, 1)
    ours.train_on_batch(x, y)
    for start in 0, 4, 8:  # The last window is short.
        stock.train_on_batch(x[:, start : start + 4], y[:, start : start + 4])
    assert_close(ours.get_weights(), stock.get_weights(), 2e-5)


def test_statistics_after_a_last_state_under_an_optimiser_that_updates_in_place():
    stock, ours = pair(False, use_ema=True, ema_overwrite_frequency=100)
    x, y = normal(4, 7, 2), normal(4, 1)
    ours.train_on_batch(x, y)
    stock(x[:, :4], training=True)
    stock.train_on_batch(x[:, 4:], y)
    assert_close(ours.get_weights(), stock.get_weights(), 2e-5)


def test_masked_steps_and_windows_leave_the_statistics_alone():
    model = chain(
        rb.layers.MaskNaN(), norm := layers.BatchNormalization(momentum=0), rb.layers.SRN(1)
    )
    x = normal(2, 8, 2)
    x[0, 2:] = x[1, 4:] = np.nan
    model.compile("sgd", "mse", gradient=rb.BPTT(truncate=4))
    model.train_on_batch(x, normal(2, 1))
    expected = [np.nanmean(x, (0, 1)), np.nanvar(x, (0, 1))]
    assert_close([norm.moving_mean, norm.moving_variance], expected, 1e-5)


def own_ctc(labels, logits):
    return keras.losses.ctc(labels, logits)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("loss", ["ctc", own_ctc])
def test_ctc_under_a_mask_is_that_of_the_unpadded_rows(loss):
    model = chain(rb.layers.MaskNaN(), rb.layers.SRN(4, return_sequences=True), layers.Dense(4))
    rows, labels = [normal(9, 2), normal(5, 2)], np.array([[1, 2, 2], [3, 1, 2]])
    x = np.stack([rows[0], np.insert(rows[1], [0, 2, 5, 5], np.nan, axis=0)])
    moves, logs = gradient(model, "bptt", x, labels, loss=loss)

    stock = keras.Sequential(
        [keras.Input((None, 2)), layers.SimpleRNN(4, return_sequences=True), layers.Dense(4)]
    )
    stock.set_weights(model.get_weights())
    with tf.GradientTape() as tape:
        each = [
            keras.losses.ctc(y[None], stock(row[None])) for row, y in zip(rows, labels, strict=True)
        ]
        expected = tf.reduce_mean(each)
    assert_close([logs["loss"], *moves], [expected, *tape.gradient(expected, stock.weights)], 1e-4)


def test_ctc_takes_labels_padded_with_the_blank_and_does_not_split():
    model = chain(rb.layers.MaskNaN(), rb.layers.SRN(4, return_sequences=True))
    rows, labels = [normal(6, 2), normal(4, 2)], [[1, 2, 3], [2]]
    model.compile("sgd", "ctc")
    each = [
        keras.losses.ctc(np.array([y]), model(x[None])) for x, y in zip(rows, labels, strict=True)
    ]
    assert_close([model.evaluate(rb.batches(rows, labels), verbose=0)], [np.mean(each)], 1e-5)
    model.compile("sgd", "ctc", gradient=rb.BPTT(truncate=2))
    with pytest.raises(ValueError, match="CTC"):
        model.fit(rb.batches(rows, labels), verbose=0)
