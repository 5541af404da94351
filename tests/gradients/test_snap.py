"""SnAp-1 is dense RTRL with a pattern imposed. `test_updates.py` has the case of the SRN."""

import numpy as np
import pytest
from training.support import assert_close, chain, exact_gradient, gradient, normal, randomised

import keras_rnnbook as rb

pytestmark = pytest.mark.usefixtures("float64")

UNITS = 3


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def lstm(x, state, kernel, feedback, bias):
    h, c = np.split(state, 2)
    i, f, g, o = np.split(x @ kernel + h @ feedback + bias, 4)
    c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    return np.concatenate([sigmoid(o) * np.tanh(c), c])


def gru(x, h, kernel, feedback, bias):
    a, b = np.split(x @ kernel + bias[0], 3), np.split(h @ feedback + bias[1], 3)
    z, r = sigmoid(a[0] + b[0]), sigmoid(a[1] + b[1])
    return z * h + (1 - z) * np.tanh(a[2] + r * b[2])


def jacobian(f, x):
    """By complex steps, which are exact to rounding."""
    return np.array([f(x + 1e-30j * d).imag * 1e30 for d in np.eye(len(x))]).T


def patterned_rtrl(step, pieces, weights, x, y, read_out=None):
    read_out = np.eye(UNITS) if read_out is None else read_out
    flat = np.concatenate([w.ravel() for w in weights])
    cuts = np.cumsum([w.size for w in weights])[:-1]
    pattern = np.arange(pieces * UNITS)[:, None] % UNITS == np.arange(len(flat)) % UNITS

    def shaped(flat):
        return [
            part.reshape(w.shape) for part, w in zip(np.split(flat, cuts), weights, strict=True)
        ]

    def derivatives(x, state):
        both = np.concatenate([state, flat])
        whole = jacobian(lambda v: step(x, v[: len(state)], *shaped(v[len(state) :])), both)
        return np.hsplit(whole, [len(state)])

    total = 0
    for inputs, targets in zip(x, y, strict=True):
        state, influence = np.zeros(pieces * UNITS), np.zeros(pattern.shape)
        for now, target in zip(inputs, targets, strict=True):
            by_state, by_weights = derivatives(now, state)
            influence = pattern * (by_state @ influence + by_weights)
            state = step(now, state, *weights)
            total += 2 * read_out @ (state[:UNITS] @ read_out - target) @ influence[:UNITS] / y.size
    return shaped(total)


@pytest.mark.parametrize(
    ("kind", "step", "pieces"), [(rb.layers.LSTM, lstm, 2), (rb.layers.GRU, gru, 1)]
)
def test_equals_dense_rtrl_with_the_pattern(kind, step, pieces):
    model, x, y = chain(kind(UNITS, return_sequences=True)), normal(2, 6, 2), normal(2, 6, UNITS)
    expected = patterned_rtrl(step, pieces, model.get_weights(), x, y)
    assert_close(gradient(model, "snap1", x, y)[0], expected)


def test_a_projected_lstm_is_a_plain_one_with_the_projection_in_its_feedback_and_read_out():
    model = chain(rb.layers.MaskNaN(), rb.layers.LSTM(UNITS, proj_size=2, return_sequences=True))
    x, y = normal(2, 6, 2), normal(2, 6, 2, seed=1)
    *weights, projection = model.get_weights()

    def step(x, state, kernel, feedback, bias):
        return lstm(x, state, kernel, projection @ feedback, bias)

    with_gaps = [np.insert(z, [0, 3], np.nan, axis=1) for z in (x, y)]
    *actual, by_projection = gradient(model, "snap1", *with_gaps)[0]
    assert_close(actual, patterned_rtrl(step, 2, weights, x, y, projection))

    plain = rb.layers.LSTM(UNITS, return_sequences=True)
    plain.build(x.shape)
    plain.set_weights([weights[0], projection @ weights[1], weights[2]])
    h = plain(x).numpy()
    assert_close([by_projection], [2 * np.einsum("bti,btj->ij", h, h @ projection - y) / y.size])


@pytest.mark.slow
def test_a_projected_lstm_whose_units_do_not_meet_is_exact_under_dropout():
    options = {"dropout": 0.3, "recurrent_dropout": 0.3, "seed": 1, "return_sequences": True}
    model = chain(rb.layers.LSTM(UNITS, proj_size=2, **options))
    kernel, feedback, bias, projection = model.get_weights()
    own = np.eye(2, UNITS)
    model.set_weights([kernel, feedback * np.tile(own, 4), bias, projection * own.T])
    x, y = normal(4, 6, 2), normal(4, 6, 2, seed=1)
    assert_close(gradient(model, "snap1", x, y)[0][:3], exact_gradient(model, x, y)[0][:3])


@pytest.mark.slow
def test_a_stack_drops_only_what_a_lower_layer_did_to_an_upper_layers_past():
    model = chain(*(rb.layers.SRN(1, return_sequences=True) for _ in range(2)))
    x, y = normal(1, 6, 2), normal(1, 6, 1)
    actual, exact = gradient(model, "snap1", x, y)[0], exact_gradient(model, x, y)[0]
    assert_close(actual[3:], exact[3:])

    (kernel, feedback, bias), upper = model.get_weights()[:3], model.get_weights()[3:]
    h = g = trace = expected = 0
    for now, target in zip(x[0], y[0], strict=True):
        h = np.tanh(now @ kernel + h * feedback[0] + bias)
        g = np.tanh(h * upper[0][0] + g * upper[1][0] + upper[2])
        trace = (1 - h**2) * (feedback[0] * trace + 1)
        expected += 2 * (g - target) * (1 - g**2) * upper[0][0] * trace / y.size
    assert_close([actual[2]], [expected])
    assert abs(actual[2] - exact[2]) > 1e-4


@pytest.mark.slow
def test_padding_after_a_row_does_not_change_a_classifiers_gradient():
    model = rb.models.SequenceClassifier(rb.layers.SRN(2), 3, vocabulary_size=5, embedding_dim=2)
    randomised(model)
    y, loss = np.array([1]), "sparse_categorical_crossentropy"
    padded, plain = (
        gradient(model, "snap1", np.array([x]), y, loss=loss)[0] for x in ([3, 1, 0], [3, 1])
    )
    assert plain[0].any(axis=1).tolist() == [False, True, False, False, False]  # the last token
    assert_close(padded, plain)


def test_memory_is_one_number_for_each_weight_and_piece_of_state():
    model = chain(rb.layers.LSTM(16))
    size = model.count_params() * 2 * 8
    model.compile("sgd", "mse", gradient=rb.SnAp1(memory_limit=size))
    with pytest.raises(ValueError, match="memory_limit"):
        model.compile("sgd", "mse", gradient=rb.SnAp1(memory_limit=size - 1))
