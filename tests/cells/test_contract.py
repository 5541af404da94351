"""What a user's own cell may do, and what it is told when it breaks the contract."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from reference import networks
from reference.tools import assert_close, normal, randomise
from reference.user_cells import LeakyCell

import keras_rnnbook as rb

X = normal(3, 4, 2, dtype="float32")


def leaky(step, **attributes):
    """A cell with the weights of `LeakyCell` and another step."""
    members = {"step": lambda cell, w, x, state: step(cell, w, x, state[0]), **attributes}
    return type("Custom", (LeakyCell,), members)()


def by_hand(cell, x):
    """The cell's steps in a Python loop, which the tape follows by itself."""
    state, outputs = cell.get_initial_state(len(x)), []
    for t in range(x.shape[1]):
        y, state = cell(x[:, t], state)
        outputs.append(y)
    return tf.stack(outputs, 1)


STEPS = {
    "one_matrix_twice": lambda c, w, x, h: [tf.tanh(w.dot(w.dot(h + x, c.kernel), c.kernel))],
    "columns_and_a_bias": lambda c, w, x, h: [
        tf.tanh(x + w.dot(h, c.kernel, w[c.feedback][0, :1], slice(1, 2)))
    ],
    "product_is_the_state": lambda c, w, x, h: [w.dot(h, c.feedback, plus=x)],
    "unused_product": lambda c, w, x, h: [[w.dot(h, c.kernel), x + h @ w[c.feedback]][1]],
    "variables_read_directly": lambda c, w, x, h: [tf.tanh(x @ c.kernel + h @ c.feedback)],
    "state_ignored": lambda c, w, x, h: [w.dot(x, c.kernel)],
    "input_ignored": lambda c, w, x, h: [tf.cos(w.dot(h, c.feedback))],
    "product_of_other_rows": lambda c, w, x, h: [
        tf.tanh(x + h * w.dot(w[c.kernel][:1], c.feedback))
    ],
    "table_lookup": lambda c, w, x, h: [h / 2 + x * tf.gather(w[c.kernel], tf.argmax(x, 1))],
}


@pytest.mark.parametrize("name", STEPS)
def test_gradients_need_no_backward_pass(name):
    layer = randomise(rb.layers.RNN(leaky(STEPS[name]), return_sequences=True), 2)
    sources = [tf.Variable(X), *(w.value for w in layer.weights)]

    def run(function):
        with tf.GradientTape() as tape:
            loss = tf.sin(function(sources[0] + 0))
        gradients = tape.gradient(loss, sources, unconnected_gradients="zero")
        return loss, list(map(tf.convert_to_tensor, gradients))

    assert_close(run(lambda x: layer(x, training=True)), run(lambda x: by_hand(layer.cell, x)))


def test_sublayer_that_is_built_late_gets_its_gradient():
    cell = leaky(lambda c, w, x, h: [c.norm(c.dense(tf.concat([x, h], 1)))])
    cell.dense, cell.norm = (
        keras.layers.Dense(2, "tanh"),
        keras.layers.LayerNormalization(epsilon=1),
    )
    layer = randomise(rb.layers.RNN(cell, return_sequences=True), 2)
    with tf.GradientTape(persistent=True) as tape:
        ours, plain = layer(X), by_hand(cell, X)
    weights = cell.dense.weights + cell.norm.weights
    assert_close([ours, tape.gradient(ours, weights)], [plain, tape.gradient(plain, weights)])


def test_cell_without_weights():
    cell = leaky(lambda c, w, x, h: [h + x], build=lambda cell, shape: None)
    assert_close(rb.layers.RNN(cell, return_sequences=True)(X), np.cumsum(X, 1))


def test_new_weights_reach_a_loop_that_is_already_compiled():
    layer = rb.layers.RNN(LeakyCell())
    for seed in (0, 1):
        randomise(layer, 2, seed)
        assert_close(layer(X), networks.call(layer, X))


def with_sublayer(layer):
    cell = leaky(lambda c, w, x, h: [c.inner(h + x)])
    cell.inner = layer
    return cell


BROKEN = {
    "just the next state": lambda: leaky(lambda c, w, x, h: (h, [h])),
    r"\(None, 2\).*\(None, 4\)": lambda: leaky(lambda c, w, x, h: [tf.concat([x, h], 1)]),
    "random numbers": lambda: leaky(lambda c, w, x, h: [h + tf.random.normal(tf.shape(h))]),
    "pure.*Dropout": lambda: with_sublayer(keras.layers.Dropout(0.5)),
    "pure.*BatchNormalization": lambda: with_sublayer(keras.layers.BatchNormalization()),
    "state_size": lambda: leaky(lambda c, w, x, h: [h], state_size=None),
    "state_names": lambda: leaky(lambda c, w, x, h: [h], state_names=("a", "b")),
    "own weights": lambda: leaky(lambda c, w, x, h: [h @ w["kernel"]]),
    "two matrices": lambda: leaky(lambda c, w, x, h: [w.dot(h[:, None], c.kernel)]),
    "must define `step": lambda: type("Stepless", (rb.cells.Cell,), {"state_size": 2})(),
}


@pytest.mark.parametrize("message", BROKEN)
def test_broken_cell_is_told_why(message):
    with pytest.raises((ValueError, KeyError, NotImplementedError), match=message):
        rb.layers.RNN(BROKEN[message]())(X)


def test_cell_built_for_another_width_is_refused():
    cell = randomise(rb.layers.RNN(rb.cells.TDNNCell(2, 1)), 3).cell
    with pytest.raises(ValueError, match="3 features"):
        rb.layers.RNN(cell)(X)
