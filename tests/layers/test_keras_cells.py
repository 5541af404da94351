"""Cells written for `keras.layers.RNN` run as they are. The stock layer is the oracle."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from reference.tools import MASK, assert_close, hide, normal, randomise, streamed
from training.support import gradient

import keras_rnnbook as rb


@keras.saving.register_keras_serializable("tests")
class Peeking(keras.Layer):
    """Its output is no piece of its state, and reads the state from before the step."""

    state_size, output_size = (3, 2), 4

    def build(self, shape):
        self.inner, self.out = layers.Dense(3, "tanh"), layers.Dense(4)
        self.leak = self.add_weight(shape=(3, 2))

    def call(self, inputs, states):
        h, c = states
        new = self.inner(ops.concatenate([inputs, h, c], axis=1))
        return self.out(ops.concatenate([h, new], axis=1)), [new, 0.5 * c + new @ self.leak]


class Primed(keras.Layer):
    """Starts from a state that it learns."""

    state_size = 3

    def build(self, shape):
        self.kernel, self.start = self.add_weight((shape[-1] + 3, 3)), self.add_weight((1, 3))

    def get_initial_state(self, batch_size):
        return ops.tile(self.start, [batch_size, 1])

    def call(self, inputs, states):
        h = ops.tanh(ops.concatenate([inputs, states[0]], axis=1) @ self.kernel)
        return h, h


class Forgetful(Primed):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.drop = layers.Dropout(0.5, seed=1)

    def call(self, inputs, states, training=False):
        return super().call(self.drop(inputs, training=training), states)


def stock_model(cell, **flags):
    x = keras.Input((None, 2))
    return randomise(keras.Model(x, layers.RNN(cell, return_sequences=True, **flags)(x)))


class Plain(keras.Layer):
    state_size = 2

    def call(self, inputs, states):
        h = ops.tanh(inputs + states[0])
        return h, [h]


def stack():
    return [Plain(), Peeking(), layers.LSTMCell(2), layers.SimpleRNNCell(2, recurrent_dropout=0.5)]


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("make", [Peeking, Primed, stack])
def test_outputs_states_and_gradients_are_the_stock_layers(make):
    cell, x, found = make(), tf.constant(normal(5, 7, 2, dtype="float32")), []
    stock = randomise(layers.RNN(cell, return_sequences=True, return_state=True), 2)
    for layer in stock, rb.layers.RNN(cell, return_sequences=True, return_state=True):
        with tf.GradientTape() as tape:
            outputs = layer(x, mask=tf.constant(MASK))
            loss = sum(tf.reduce_sum(y**2) for y in keras.tree.flatten(outputs))
        found.append((outputs, tape.gradient(loss, layer.weights)))
    keras.tree.assert_same_structure(found[0][0], found[1][0])
    assert_close(*found)


@pytest.mark.slow
@pytest.mark.parametrize("make", [Peeking, Primed])
def test_a_converted_cell_streams_and_exports(make, tmp_path):
    stock, x = stock_model(make()), normal(5, 7, 2, dtype="float32")
    model = rb.Sequential([keras.Input((None, 2)), rb.layers.MaskNaN(), rb.convert(stock)])
    found = streamed(rb.Stream(model), hide(x), [1, 4])
    assert_close(found[4, :6], stock(x[4:, :6])[0])
    assert_close(found[2][MASK[2]], stock(x[2][MASK[2]][None])[0])
    report = rb.export.to_onnx(model, tmp_path / "m.onnx", streaming=True)
    assert report.error < 1e-5 and make.__name__ in str(report)


@pytest.mark.slow
@pytest.mark.parametrize("make", [Peeking, Primed])
def test_rtrl_is_exact_through_such_a_cell(float64, make):
    model, x = rb.convert(stock_model(make())), normal(2, 6, 2)
    y = normal(*model(x).shape)
    assert_close(*(gradient(model, m, x, y)[0] for m in (rb.RTRL(block=2), "bptt")), 1e-9)


def test_files_hold_the_users_cell_as_the_stock_layers_do(tmp_path):
    stock, x = stock_model(Peeking()), normal(2, 5, 2)
    stock(x)
    stock.save_weights(tmp_path / "stock.weights.h5")
    model = randomise(rb.convert(stock), seed=5)
    model.load_weights(tmp_path / "stock.weights.h5")
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    assert type(loaded.layers[1].cell) is Peeking
    assert_close(loaded(x), stock(x))


def test_dropout_within_a_cell_trains_as_in_keras_and_by_whole_sequences_only():
    stock, x = stock_model(Forgetful()), normal(2, 5, 2)
    model = rb.convert(stock)
    assert_close(rb.Stream(model)(x), stock(x))
    model.layers[1].cell.drop.seed_generator.state.assign(
        stock.layers[1].cell.drop.seed_generator.state
    )
    noisy = model(x, training=True)
    assert_close(noisy, stock(x, training=True))
    assert not np.allclose(noisy, stock(x))
    with pytest.raises(ValueError, match=r"Forgetful.*in training"):
        model.compile("sgd", "mse", gradient="rtrl")


@pytest.mark.slow
def test_a_cell_without_kwargs_around_a_stock_one_trains_window_by_window():
    class Wrapper(keras.Layer):
        def __init__(self, units):
            super().__init__()
            self.inner, self.state_size = layers.GRUCell(units), units

        def build(self, shape):
            self.inner.build(shape)

        def call(self, inputs, states):
            return self.inner(inputs, states)

    model, x, y = rb.convert(stock_model(Wrapper(3))), normal(2, 4, 2), normal(2, 4, 3)
    assert_close(*(gradient(model, m, x, y)[0] for m in (rb.BPTT(truncate=4), "bptt")))


class Noisy(Primed):
    def call(self, inputs, states):
        return super().call(inputs + tf.random.normal(tf.shape(inputs)), states)


class Misdeclared(Peeking):
    output_size = 3


@pytest.mark.parametrize(
    ("make", "cause"), [(Noisy, "pure function"), (Misdeclared, "output_size")]
)
def test_a_cell_that_cannot_run_here_stays_in_the_stock_layer(make, cause):
    with pytest.raises(ValueError, match=cause):
        rb.layers.RNN(make())(np.ones((1, 2, 2)))
    with pytest.warns(UserWarning, match=f"stays.*{cause}"):
        model = rb.convert(stock_model(make()))
    with pytest.raises(ValueError, match="whole sequences") as refusal:
        rb.Stream(model)
    assert "rb.convert" not in str(refusal.value)
