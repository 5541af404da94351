"""Updates inside a sequence, against loops written by hand."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from training import by_hand
from training.support import assert_close, chain, normal, regressor

import keras_rnnbook as rb

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize(
    ("name", "method"),
    [("bptt", rb.BPTT(3)), ("rtrl", rb.RTRL(3, block=2)), ("snap1", rb.SnAp1(3))],
)
def test_windows_with_gaps_and_a_short_end(name, method):
    model = regressor(rb.layers.MaskNaN())
    x, y = normal(2, 11, 2), normal(2, 11, 1)
    x[0, 1] = x[1, 9:] = y[0, 7] = y[:, 3:6] = np.nan
    weights, predictions = by_hand.train(model.get_weights(), x, y, 3, name)
    model.compile(keras.optimizers.SGD(0.1), "mse", metrics=["mae"], gradient=method)
    logs = model.train_on_batch(x, y, return_dict=True)

    errors = (predictions - y)[~np.isnan(x).any(-1)]
    assert_close(model.get_weights(), weights)
    assert_close(logs, {"loss": np.nanmean(errors**2), "mae": np.nanmean(abs(errors))}, 1e-6)
    assert model.optimizer.iterations == 3  # One of the four windows has no target.


def test_truncation_scores_a_last_state_in_the_window_of_each_rows_last_valid_step():
    model = chain(rb.layers.MaskNaN(), rb.layers.SRN(3), keras.layers.Dense(1))
    x, y = normal(2, 8, 2), normal(2, 1)
    x[0, 3:] = np.nan
    each = np.full((2, 8, 1), np.nan)
    each[0, 2], each[1, 7] = y
    weights, _ = by_hand.train(model.get_weights(), x, each, 2, "bptt")
    model.compile(keras.optimizers.SGD(0.1), "mse", gradient=rb.BPTT(2))
    model.train_on_batch(x, y)
    assert_close(model.get_weights(), weights)


def test_truncation_with_adam_a_regulariser_and_a_constraint_equals_a_stock_loop():
    options = {"kernel_regularizer": "l2", "bias_constraint": "non_neg", "return_sequences": True}
    model, stock = chain(rb.layers.LSTM(2, **options)), keras.layers.LSTM(2, **options)
    stock.build((2, None, 2))
    stock.set_weights(model.get_weights())
    x, y = normal(2, 5, 2), normal(2, 5, 2, seed=1)
    adam, state = keras.optimizers.Adam(0.05, clipnorm=0.1), [tf.zeros((2, 2), tf.float64)] * 2
    for window in [range(2), range(2, 4), range(4, 5)]:
        with tf.GradientTape() as tape:
            errors = []
            for t in window:
                output, state = stock.cell(x[:, t], state)
                errors.append((output - y[:, t]) ** 2)
            loss = tf.reduce_mean(errors) + sum(stock.losses)
        adam.apply(tape.gradient(loss, stock.weights), stock.weights)

    model.compile(keras.optimizers.Adam(0.05, clipnorm=0.1), "mse", gradient=rb.BPTT(2))
    model.train_on_batch(x, y)
    assert_close(model.get_weights(), stock.get_weights())
