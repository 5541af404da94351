"""A user's own losses, metrics and layers leave padding out and check their inputs, or refuse."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as K
from keras import ops
from reference.padded import MASK, SEQ, model_of
from reference.tools import assert_close, hide, normal, randomise

import keras_rnnbook as rb

R = rb.layers
X, Y = normal(*MASK.shape, 3, dtype="float32"), normal(*MASK.shape, 4, seed=1, dtype="float32")

pytestmark = pytest.mark.filterwarnings("ignore:Layer .* does not support masking")


def with_loss(function):
    class Own(rb.Model):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return function(super().compute_loss(x, y, y_pred, sample_weight, training), y, y_pred)

    x = keras.Input((None, 3))
    model = randomise(Own(x, K.Dense(4)(R.MaskNaN()(x)), name="culprit"))
    model.compile("sgd", "mse")
    return model


@pytest.mark.parametrize(
    "function",
    [lambda _, y, p: ops.mean((y - p) ** 2), lambda base, _, p: base + ops.mean(p**2)],
)
def test_a_compute_loss_that_counts_padding_gets_none(function):
    model = with_loss(function)
    outputs = np.asarray(model(X))
    expected = function(np.mean((Y - outputs) ** 2), Y, outputs)
    assert_close(np.float32(model.train_on_batch(X, Y)), expected)
    before = model.get_weights()
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"compute_loss.*culprit"):
        model.train_on_batch(hide(X, MASK), hide(Y, MASK))
    assert_close(model.get_weights(), before, 0)


@pytest.mark.parametrize("valid", [lambda y, p: p._keras_mask, lambda y, p: ~ops.isnan(y[..., 0])])
def test_a_compute_loss_that_leaves_padding_out(valid):
    model = with_loss(lambda base, y, p: base + ops.mean(tf.boolean_mask(p, valid(y, p)) ** 2))
    outputs = np.asarray(model(X))[MASK]
    expected = np.mean((Y[MASK] - outputs) ** 2) + np.mean(outputs**2)
    assert_close(np.float32(model.test_on_batch(hide(X, MASK), hide(Y, MASK))), expected)


@pytest.mark.parametrize("timed", [True, False])
def test_a_loss_of_one_number_drops_only_the_missing_values(timed):
    model = model_of() if timed else model_of(K.GlobalAveragePooling1D())
    model.compile(keras.optimizers.SGD(1.0), lambda y, p: ops.sqrt(ops.mean((y - p) ** 2)))
    x, y = hide(X, MASK), np.where(Y > 1, np.nan, Y)
    y = y if timed else y[:, 0]
    given = ~np.isnan(y) & (MASK[..., None] if timed else True)
    with tf.GradientTape() as tape:
        loss = tf.sqrt(tf.reduce_mean((model(x)[given] - y[given]) ** 2))
    gradients, before = tape.gradient(loss, model.trainable_weights), model.get_weights()
    assert_close(np.float32(model.train_on_batch(x, y)), loss)
    assert_close([a - b for a, b in zip(before, model.get_weights(), strict=True)], gradients)
    model.reset_metrics()
    before = model.get_weights()
    assert model.train_on_batch(x, y * np.nan) == 0
    assert_close(model.get_weights(), before, 0)


def test_a_target_is_not_spread_along_the_wrong_axis():
    model = model_of(K.GlobalAveragePooling1D())
    model.compile("sgd", lambda y, p: ops.mean((y - p) ** 2, -1))
    with pytest.raises(ValueError, match=r"\(4,\) for an output of shape \(4, 4\)"):
        model.test_on_batch(X[:4], np.ones(4))


def test_a_wrapped_ctc_checks_its_labels():
    model = model_of()
    model.compile("sgd", lambda y, p: 2 * keras.losses.ctc(y, p))
    right = np.array([[1, 3]])
    expected = 2 * keras.losses.ctc(right, model(X[:1]))[0]
    assert_close(np.float32(model.test_on_batch(X[:1], right)), expected)
    # The first holds an unknown class, and the second needs three frames.
    for x, labels in (X[:1], [1, 4]), (hide(X[:1], np.arange(X.shape[1])[None] < 2), [1, 1]):
        with pytest.raises(tf.errors.InvalidArgumentError, match="CTC labels"):
            model.test_on_batch(x, np.array([labels]))


def test_a_metric_of_a_layer():
    class Tracking(K.Layer):
        def __init__(self):
            super().__init__()
            self.level = keras.metrics.Mean("level")

        def call(self, x):
            self.level.update_state(x)
            return x

    model = model_of(Tracking())
    rows = zip(np.asarray(model(X)), MASK, strict=True)
    expected = np.mean([row[own].mean() for row, own in rows])  # Keras weighs each row alike.
    model.compile("sgd", "mse")
    logs = model.evaluate(hide(X, MASK), Y, verbose=0, return_dict=True)
    assert_close(np.float32(logs["level"]), expected)


class Scaled(K.Embedding):
    def call(self, ids):
        return super().call(ids) * 2


@pytest.mark.parametrize("wrong", [-1, 7])
def test_an_embedding_with_a_call_of_its_own_checks_its_ids(wrong):
    model = rb.Sequential([keras.Input((None,), dtype="int32"), Scaled(7, 3)])
    assert_close(model(np.array([[0, 6]]))[0], 2 * model.get_weights()[0][[0, 6]])
    with pytest.raises(ValueError, match="lie in"):
        model(np.array([[1, wrong]]))
    model.compile(jit_compile=True)
    with pytest.raises(tf.errors.InvalidArgumentError, match="lie in"):
        model.predict(np.array([[1, wrong]]), verbose=0)


@pytest.mark.parametrize("mapped", [lambda ids: ids + 1, lambda ids: ops.maximum(ids, 0)])
def test_an_embedding_that_maps_its_inputs_takes_what_it_maps(mapped):
    class Mapping(K.Embedding):
        def call(self, ids):
            return super().call(mapped(ids))

    model = rb.Sequential([keras.Input((None,), dtype="int32"), Mapping(7, 3)])
    assert_close(model(np.array([[-1]]))[0, 0], model.get_weights()[0][0])


def test_a_masker_that_the_call_does_not_use():
    class Unmasked(rb.Model):
        def __init__(self):
            super().__init__()
            self.unused, self.conv, self.gru = K.Masking(), K.Conv1D(2, 3), R.GRU(2)

        def call(self, x):
            return self.gru(tf.nn.relu(self.conv(x)))

    model = Unmasked()
    assert_close(model(X), model.call(tf.constant(X)))


def test_monte_carlo_dropout_converts_under_a_mask():
    class Always(K.Dropout):
        def call(self, x):
            return super().call(x, training=True)

    layers = K.Masking(), K.GRU(2, **SEQ), Always(0.5, seed=0)
    original = randomise(keras.Sequential([keras.Input((None, 3)), *layers]))
    converted = rb.convert(original)
    first, second = np.asarray(converted(X)), np.asarray(converted(X))
    assert (first != second).any()
    assert_close(first[first != 0], 2 * np.asarray(layers[1](X))[first != 0])
