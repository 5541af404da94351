import keras
import numpy as np
import pytest
import tensorflow as tf
from reference import networks
from reference.tools import MASK, assert_close, hide, normal, randomise

import keras_rnnbook as rb


def test_srn_gradient_equals_the_closed_form():
    """δ_{t,k} = diag(f'(z_k)) Uᵀ δ_{t,k+1}, and ∂L/∂U = Σ_t Σ_k δ_{t,k} h_{k-1}ᵀ."""
    layer = randomise(rb.layers.SRN(3, return_sequences=True, dtype="float64"), 2)
    x, target = normal(1, 6, 2), normal(1, 6, 3)
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum((layer(x) - target) ** 2) / 2

    d_w, d_u, d_b = map(np.zeros_like, layer.get_weights())
    u, h = layer.get_weights()[1], np.vstack([np.zeros(3), networks.call(layer, x)[0][0]])
    for t in range(1, 7):
        d_h = h[t] - target[0, t - 1]
        for k in range(t, 0, -1):
            delta = (1 - h[k] ** 2) * d_h
            d_w += np.outer(x[0, k - 1], delta)
            d_u += np.outer(h[k - 1], delta)
            d_b += delta
            d_h = u @ delta
    assert_close(tape.gradient(loss, layer.weights), [d_w, d_u, d_b], 1e-12)


def test_jacobian_equals_that_of_the_stock_layer():
    ours, stock = (randomise(kind(2), 2) for kind in (rb.layers.SRN, keras.layers.SimpleRNN))
    x = tf.constant(normal(2, 3, 2, dtype="float32"))

    def jacobian(layer):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x)
        return tape.batch_jacobian(y, x)

    stock.unroll = True
    assert_close(jacobian(ours), jacobian(stock))


def test_hessian_vector_product_equals_that_of_the_stock_layer():
    ours, stock = randomise(rb.layers.SRN(2), 2), keras.layers.SimpleRNN(2, unroll=True)
    x = normal(2, 3, 2, dtype="float32")
    stock.build(x.shape)
    stock.set_weights(ours.get_weights())

    def product(layer):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                loss = tf.reduce_sum(layer(x, training=True) ** 2)
            total = sum(map(tf.reduce_sum, inner.gradient(loss, layer.weights)))
        return outer.gradient(total, layer.weights)

    assert_close(tf.function(product, autograph=False)(ours), product(stock))


@pytest.mark.parametrize(
    ("sequential", "jit_compile"),
    [(keras.Sequential, False), pytest.param(rb.Sequential, True, marks=pytest.mark.slow)],
)
def test_fit_with_padding_takes_the_step_of_the_unpadded_rows(sequential, jit_compile):
    layers = [rb.layers.TDNN(3, 1), rb.layers.GRU(3, return_sequences=True), keras.layers.Dense(1)]
    model = randomise(sequential([keras.Input((None, 2)), rb.layers.MaskNaN(), *layers]))
    x, y = normal(*MASK.shape, 2, dtype="float32"), normal(*MASK.shape, 1, dtype="float32")
    with tf.GradientTape() as tape:
        errors = [model(x[None, i, m])[0] - y[i, m] for i, m in enumerate(MASK) if m.any()]
        loss = tf.reduce_mean(tf.concat(errors, 0) ** 2)
    expected = [
        w - g for w, g in zip(model.weights, tape.gradient(loss, model.weights), strict=True)
    ]

    model.compile(keras.optimizers.SGD(1.0), "mse", jit_compile=jit_compile)
    history = model.fit(hide(x), y, verbose=0)
    assert model.jit_compile == jit_compile
    assert_close([history.history["loss"][0], *model.get_weights()], [loss, *expected])


def test_constraints_hold_and_frozen_layers_stay():
    frozen = rb.layers.TDNN(3, 1, trainable=False)
    limited = rb.layers.SRN(3, recurrent_constraint="non_neg", kernel_constraint="unit_norm")
    model = randomise(rb.Sequential([keras.Input((None, 2)), frozen, limited]))
    before = frozen.get_weights()
    model.compile("sgd", "mse")
    model.train_on_batch(normal(4, 5, 2), normal(4, 3))
    kernel, recurrent, _ = limited.get_weights()
    assert_close(np.linalg.norm(kernel, axis=0), np.ones(3))
    assert recurrent.min() == 0
    assert_close(frozen.get_weights(), before, 0)


def test_stateful_stack_continues_across_batches_and_resets():
    stack = rb.layers.Stacked([rb.layers.TDNN(2, 2), rb.layers.SRN(2)], stateful=True)
    model = randomise(rb.Sequential([keras.Input(batch_shape=(2, None, 2)), stack]))
    x = normal(2, 6, 2)
    for _ in range(2):
        last = model.predict(np.vstack(np.split(x, 2, axis=1)), batch_size=2, verbose=0)[2:]
        assert_close(last, networks.call(stack, x))
        stack.reset_state()
