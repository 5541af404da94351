"""The tape against central differences of the NumPy reference, in float64."""

import numpy as np
import pytest
import tensorflow as tf
from reference import networks
from reference.catalogue import LAYERS, REPRESENTATIVES, X, random_state, shared
from reference.tools import MASK, assert_close, hide, normal, randomise

import keras_rnnbook as rb


def score(outputs):
    return sum(tf.reduce_sum(tf.sin(y + normal(*y.shape, seed=i))) for i, y in enumerate(outputs))


def assert_slopes(gradients, variables, function):
    """Each gradient gives the function's slope along a random direction."""
    for gradient, variable in zip(gradients, variables, strict=True):
        start, direction, ends = variable.numpy(), normal(*variable.shape, seed=9), []
        for h in (1e-6, -1e-6):
            variable.assign(start + h * direction)
            ends.append(float(function()))
        variable.assign(start)
        slope = 0.0 if gradient is None else np.sum(tf.convert_to_tensor(gradient) * direction)
        assert_close(slope, (ends[0] - ends[1]) / 2e-6, 1e-6)


def padded_case(name):
    marks = () if name in REPRESENTATIVES else pytest.mark.slow
    return pytest.param(name, MASK, True, id=f"{name}-padding", marks=marks)


@pytest.mark.parametrize(
    ("name", "mask", "training"),
    [
        *map(padded_case, LAYERS),
        *(pytest.param(name, None, False, id=f"{name}-inference") for name in ("srn", "tdnn")),
    ],
)
def test_gradients_equal_finite_differences(name, mask, training):
    layer = shared(name)
    x, *state = map(tf.Variable, [X if mask is None else hide(X), *random_state(layer)])
    variables = [x, *state, *layer.trainable_weights]
    with tf.GradientTape() as tape:
        loss = score(layer(x, initial_state=state, mask=mask, training=training))

    def expected():
        return score(networks.call(layer, x.numpy(), mask, [piece.numpy() for piece in state]))

    assert_slopes(tape.gradient(loss, variables), variables, expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", REPRESENTATIVES)
def test_gradient_of_a_gradient_penalty_with_padding(name):
    layer, x = shared(name), tf.Variable(hide(X))

    def penalty():
        with tf.GradientTape() as tape:
            loss = score(layer(x, mask=MASK, training=True))
        return tf.reduce_sum(tf.square(tape.gradient(loss, x)))

    variables = [x, *layer.trainable_weights]
    with tf.GradientTape() as tape:
        value = penalty()
    assert_slopes(tape.gradient(value, variables), variables, penalty)


@pytest.mark.slow
@pytest.mark.parametrize(("jit", "mask"), [(False, MASK), (True, MASK), (True, None)])
def test_gradient_penalty_in_a_traced_function_equals_the_eager_one(jit, mask):
    layer = shared("srn")

    def gradients(x):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                loss = score(layer(x, mask=mask, training=True))
            penalty = tf.reduce_sum(tf.square(inner.gradient(loss, x)))
        return outer.gradient(penalty, layer.trainable_weights)

    x = tf.constant(X)
    assert_close(tf.function(gradients, jit_compile=jit)(x), gradients(x), 1e-9)


@pytest.mark.parametrize("traced", ["nothing", "all", "layer"])
def test_forward_mode_is_right_or_refused_and_spoils_no_later_gradient(traced):
    layer, x = randomise(rb.layers.SRN(2, dtype="float64"), X.shape[-1]), tf.Variable(X)
    direction = tf.constant(normal(*X.shape))
    call = tf.function(layer) if traced == "layer" else layer

    def slope():
        with tf.autodiff.ForwardAccumulator(x, direction) as accumulator:
            loss = tf.reduce_sum(call(x))
        return accumulator.jvp(loss)

    def expected():
        return np.sum(networks.call(layer, x.numpy())[0])

    try:
        found = (tf.function(slope) if traced == "all" else slope)()
    except NotImplementedError as error:
        found = None
        assert "GradientTape" in str(error)
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(layer(x))
    gradient = tape.gradient(loss, x)
    assert_slopes([gradient], [x], expected)
    if found is not None:
        assert_close(found, np.sum(gradient * direction), 1e-9)
