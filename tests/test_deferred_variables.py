"""Variables that Keras has yet to initialise, of any model, do not disturb a trace."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from reference.tools import assert_close, normal, randomise

import keras_rnnbook as rb
from keras_rnnbook import _compat

X, Y = normal(2, 6, 3, dtype="float32"), normal(2, 6, 2, seed=1, dtype="float32")


def deferred_layer():
    layer = keras.layers.Dense(2, kernel_initializer=lambda shape, dtype: tf.fill(shape, 3.0))
    with keras.StatelessScope(initialize_variables=False):
        layer.build((None, 3))
    return layer


def network(kind=rb.layers.SRN):
    return rb.Sequential([keras.Input((None, 3)), kind(2, return_sequences=True)])


def test_a_scope_initialises_them_without_a_second_trace():
    layer, traces = deferred_layer(), []

    @tf.function(autograph=False)
    def read():
        with _compat.StatelessScope():
            traces.append(None)
        return layer.kernel + 0

    assert_close(read(), np.full((3, 2), 3.0))
    assert len(traces) == 1
    layer.kernel.assign(tf.ones((3, 2)))
    assert_close(read(), np.ones((3, 2)))


def outputs_and_gradients(model, x):
    with tf.GradientTape() as tape:
        y = model(x, training=True)
    return y, tape.gradient(y, model.trainable_weights)


def test_first_and_later_calls_give_what_keras_gives():
    stock, ours = randomise(network(keras.layers.SimpleRNN)), network()
    ours.set_weights(stock.get_weights())
    for x in X, X[:1]:
        expected = outputs_and_gradients(stock, x)
        deferred_layer()
        assert_close(outputs_and_gradients(ours, x), expected)


def test_a_step_that_tensorflow_traces_twice_has_the_same_gradients():
    class Cell(rb.cells.SRNCell):
        def step(self, weights, projected, state):
            if not made and not tf.executing_eagerly() and started:
                made.append(tf.Variable(0.0))  # That is what has a trace repeated.
            return super().step(weights, projected, state)

    made, started = [], False
    stock = randomise(network(keras.layers.SimpleRNN))
    ours = network(lambda units, **options: rb.layers.RNN(Cell(units), **options))
    ours.set_weights(stock.get_weights())
    started = True
    assert_close(outputs_and_gradients(ours, X), outputs_and_gradients(stock, X))
    assert made


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("gradient", [rb.BPTT(truncate=2), "bptt", "rtrl"], ids=str)
def test_training_gives_the_same_weights(gradient):
    def trained(disturb):
        model = randomise(network())
        model.compile("sgd", "mse", gradient=gradient)
        for rows in 2, 1:
            disturb()
            model.train_on_batch(X[:rows], Y[:rows])
        return model.get_weights()

    assert_close(trained(deferred_layer), trained(lambda: None))


def test_an_lru_that_is_built_late_gets_the_gains_of_its_own_radii():
    class Tagger(rb.Model):
        def __init__(self):
            super().__init__()
            self.recurrent = rb.layers.LRU(4)

        def call(self, x):
            return self.recurrent(x)

    model = Tagger()
    assert_close(model(X), model(X))
    cell = model.recurrent.cell
    radius = np.exp(-np.exp(cell.nu.numpy().astype(float)))
    assert_close(np.exp(cell.log_gamma.numpy()), np.sqrt(1 - radius**2))


class Lazy(keras.Layer):
    """Its inner layer is built only by the first call on numbers."""

    def build(self, shape):
        self.inner = keras.layers.Dense(2)

    def call(self, x):
        return self.inner(x)

    def compute_output_shape(self, shape):
        return *shape[:-1], 2


def test_an_export_that_makes_the_first_call_leaves_real_variables(tmp_path):
    model = keras.Sequential([keras.Input((None, 3)), Lazy()])
    assert rb.export.to_litert(model, tmp_path / "model.tflite").error < 1e-6
    assert all(isinstance(weight.value, tf.Variable) for weight in model.weights)
