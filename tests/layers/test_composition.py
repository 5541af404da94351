"""Delay layers, wrappers, and the masks that they hand on."""

import json

import keras
import numpy as np
import pytest
from reference import networks
from reference.tools import MASK, assert_close, hide, normal, randomise
from reference.user_cells import LeakyCell

import keras_rnnbook as rb
from keras_rnnbook.layers import GRU, LSTM, NARX, RNN, SRN, TDNN, Bidirectional, MaskNaN, Stacked

X = normal(*MASK.shape, 2, dtype="float32")


def test_tdnn_equals_a_causal_dilated_convolution():
    tdnn = randomise(TDNN(3, [4, 2, 0]), 2)
    convolution = keras.layers.Conv1D(3, 3, padding="causal", dilation_rate=2, activation="tanh")
    kernel, bias = tdnn.get_weights()
    randomise(convolution, 2).set_weights([kernel.reshape(3, 2, 3), bias])
    assert_close(tdnn(X), convolution(X))


def test_receptive_field_is_how_far_an_impulse_reaches():
    tdnn, impulse = randomise(TDNN(2, [1, 4], use_bias=False), 1), np.eye(9)[None, :, :1]
    assert list(np.flatnonzero(np.any(tdnn(impulse)[0], 1))) == [1, 4]
    assert tdnn.receptive_field == 5


def test_linear_narx_is_a_difference_equation():
    layer = randomise(NARX(1, [1], 2, hidden_units=()), 1)
    layer.set_weights([np.array([[2.0], [1.0], [1.0]]), np.zeros(1)])
    assert_close(layer(np.eye(7)[None, :, :1])[0, :, 0], np.array([0, 2, 2, 4, 6, 10, 16]))


def test_narx_in_open_loop_on_its_own_outputs_equals_closed_loop():
    layer = randomise(NARX(2, 1, [1, 3], bypass=False), 2)
    y = layer(X)
    assert_close([y, layer([X, y])], networks.call(layer, X) * 2)


def test_open_loop_skips_a_step_masked_in_either_input():
    layer, y = randomise(NARX(1, 1, 2), 2), normal(*MASK.shape, 1, dtype="float32")
    x_in, y_in = keras.Input((None, 2)), keras.Input((None, 1))
    outputs = layer([MaskNaN()(x_in), MaskNaN()(y_in)])
    model = rb.Model([x_in, y_in], [outputs, keras.layers.GlobalAveragePooling1D()(outputs)])
    other = np.ones_like(MASK)
    other[:, 1] = False
    both = MASK & other
    (expected,) = networks.call(layer, X, both, measured=y)
    actual, mean = model([hide(X), hide(y, other)])
    assert_close(actual, expected)
    assert_close(mean[0], expected[0, both[0]].mean(0))


def test_mask_nan_keeps_zeros_and_an_earlier_mask():
    x = np.array([[[0, 0], [1, np.nan], [9, 9], [2, 3]]], "float32")
    last = randomise(TDNN(2, 3, return_sequences=False), 2)
    model = keras.Sequential([keras.layers.Masking(9), MaskNaN(), last])
    assert_close(model(x), networks.call(last, x[:, [0, 3]]))
    assert_close(MaskNaN()(x)[0, 1], np.zeros(2), 0)


@pytest.mark.parametrize(
    "make",
    [
        lambda: TDNN(2, 1, go_backwards=True),
        lambda: TDNN(2, 1, return_state=True),
        lambda: Bidirectional(TDNN(2, 1), merge_mode=None),
        lambda: Bidirectional(TDNN(2, 1, return_state=True)),
        lambda: keras.layers.TimeDistributed(keras.layers.Dense(2)),
    ],
    ids=["backwards", "with_state", "unmerged", "bidirectional_with_state", "time_distributed"],
)
def test_mask_reaches_the_next_layer(make):
    x = keras.Input((None, 2))
    y = keras.tree.flatten(make()(MaskNaN()(x)))[0]
    model = randomise(rb.Model(x, TDNN(2, 2, return_sequences=False)(y)))
    for row in (0, 1, 2):
        assert_close(model(hide(X))[row], model(X[None, row, MASK[row]])[0])


def test_state_and_last_output_carry_no_mask():
    x = keras.Input((None, 2))
    _, h, line = TDNN(2, 1, return_state=True)(MaskNaN()(x))
    model = randomise(keras.Model(x, keras.layers.Add()([h, line])))
    model.compile(loss="mse")
    y = model(hide(X))
    assert_close(model.evaluate(hide(X), np.zeros(y.shape), verbose=0), np.mean(y**2))


def test_one_layer_may_appear_twice_in_a_stack():
    layer = TDNN(2, 1)
    stack = randomise(Stacked([layer, layer], return_state=True), 2)
    assert len(stack.weights) == 2
    assert_close(stack(X), networks.call(stack, X))


def test_directions_start_from_different_weights_of_an_unregistered_cell():
    layer = Bidirectional(RNN(LeakyCell()))
    y = layer(X[:, :1])
    forward, _, backward, _ = layer.get_weights()
    assert (forward != backward).all()
    assert_close(y, 0.5 * np.tanh(X[:, 0] @ np.hstack([forward, backward])))


CONFIGURED = {
    "srn": lambda: SRN(2, "relu", False, dropout=0.1, seed=3, stateful=True, name="a"),
    "lstm": lambda: LSTM(2, unit_forget_bias=False, recurrent_regularizer="l1", trainable=False),
    "gru": lambda: GRU(2, reset_after=False, bias_constraint="non_neg", activity_regularizer="l2"),
    "tdnn": lambda: TDNN(2, np.array([0, 2]), return_sequences=False, dtype="mixed_float16"),
    "narx": lambda: NARX(1, [[0], [1, 2]], range(1, 3), (2, 2), "relu", bypass=False),
    "stacked": lambda: Stacked([GRU(2), SRN(2)], 0.2, True, 5, go_backwards=True),
    "bidirectional": lambda: Bidirectional(GRU(2), "sum", LSTM(2), return_state=True),
}


@pytest.mark.parametrize("name", CONFIGURED)
def test_every_argument_survives_saving(name, tmp_path):
    layer, x = CONFIGURED[name](), keras.Input(batch_shape=(5, 1, 2))
    model = randomise(keras.Model(x, layer(x)))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(loaded(X[:, :1]), model(X[:, :1]), 0)
    assert_close(loaded.losses, model.losses, 0)
    assert len(loaded.trainable_weights) == len(model.trainable_weights)
    assert json.dumps(loaded.layers[-1].get_config()) == json.dumps(layer.get_config())


@pytest.mark.parametrize("dtype", ["float64", "mixed_float16"])
def test_bidirectional_hands_its_dtype_to_both_directions(dtype):
    x, layer = normal(2, 4, 3), randomise(Bidirectional(Stacked([TDNN(2, 1)]), dtype=dtype), 3)
    spelled_out = randomise(Bidirectional(Stacked([TDNN(2, 1, dtype=dtype)])), 3)
    assert layer(x).dtype == keras.DTypePolicy(dtype).compute_dtype
    assert_close(layer(x), spelled_out(x), 0)
