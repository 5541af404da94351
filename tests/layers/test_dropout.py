"""Identity weights and no activation make each dropout mask visible in the output."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from reference.tools import assert_close, normal, randomise

import keras_rnnbook as rb

ONES = np.ones((50, 4, 8), "float32")


def linear(kernel=1.0, recurrent=0.0, **arguments):
    return rb.layers.SRN(
        8,
        activation=None,
        kernel_initializer=keras.initializers.Identity(kernel),
        recurrent_initializer=keras.initializers.Identity(recurrent),
        return_sequences=True,
        **arguments,
    )


def assert_drops_a_quarter(factors):
    assert_close(np.unique(factors), np.array([0, 4 / 3]))
    assert abs(np.mean(factors == 0) - 0.25) < 0.08
    assert len(np.unique(factors, axis=0)) > 10


def test_input_dropout_mask_holds_for_a_sequence_and_changes_between_calls():
    layer = linear(dropout=0.25)
    traced = tf.function(lambda x: layer(x, training=True))
    first, second = traced(ONES).numpy(), traced(ONES).numpy()
    assert_drops_a_quarter(first[:, 0])
    assert_close(first, first[:, [0, 0, 0, 0]], 0)
    assert (first != second).any()
    assert_close(layer(ONES), ONES, 0)


def test_recurrent_dropout_mask_is_the_same_at_every_step_and_in_the_gradient():
    layer, start = linear(0.0, 1.0, recurrent_dropout=0.25), tf.Variable(ONES[:, 0])
    with tf.GradientTape() as tape:
        y = layer(ONES, initial_state=start, training=True)
    factors = y[:, 0].numpy()
    assert_drops_a_quarter(factors)
    assert_close(y, factors[:, None] ** np.arange(1, 5)[:, None])
    assert_close(tape.gradient(y, start), np.sum(y, 1))


def test_stack_drops_between_layers_afresh_at_every_step():
    def delay_free():
        return rb.layers.TDNN(8, 0, activation=None, kernel_initializer="identity")

    stack = rb.layers.Stacked([delay_free(), delay_free()], dropout=0.25)
    y = stack(ONES, training=True).numpy()
    assert_drops_a_quarter(y[:, 0])
    assert (y[:, 0] != y[:, 1]).any()
    assert_close(stack(ONES), ONES, 0)


def test_seed_repeats_the_draws():
    a, b, c = (linear(dropout=0.5, seed=s)(ONES[:, :1], training=True).numpy() for s in (1, 1, 2))
    assert (a == b).all()
    assert (a != c).any()


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("kind", [rb.layers.GRU, rb.layers.LSTM])
def test_gradient_under_dropout_equals_finite_differences(kind):
    layer = randomise(kind(3, dropout=0.3, recurrent_dropout=0.3, seed=1, dtype="float64"), 2)
    seed, x = layer.cell.seed_generator.state, normal(4, 5, 2)
    start, weights = seed.numpy(), layer.get_weights()
    directions = [normal(*w.shape) for w in weights]

    def loss(h):
        seed.assign(start)
        layer.set_weights([w + h * d for w, d in zip(weights, directions, strict=True)])
        return tf.reduce_sum(layer(x, training=True) ** 2)

    with tf.GradientTape() as tape:
        value = loss(0)
    gradients = tape.gradient(value, layer.weights)
    slope = sum(np.sum(g * d) for g, d in zip(gradients, directions, strict=True))
    assert_close(slope, (loss(1e-6) - loss(-1e-6)) / 2e-6, 1e-7)
