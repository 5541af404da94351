"""What a method cannot do is refused before any weight moves, with a way out."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from training.support import assert_close, chain, normal, regressor

import keras_rnnbook as rb


class Penalised(layers.Layer):
    per_step = True

    def call(self, x):
        self.add_loss(tf.reduce_mean(x) ** 2)
        return x


def refused_in_training(model, x, y, match, loss="mse", **options):
    before = model.get_weights()
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=match):
        model.compile("sgd", loss, **options)
        model.fit(x, y, verbose=0)
    assert_close(model.get_weights(), before, 0)


@pytest.mark.parametrize(
    ("make", "advice", "method"),
    [
        (lambda **name: rb.layers.Bidirectional(rb.layers.GRU(2), **name), "BPTT", "rtrl"),
        (lambda **name: rb.layers.GRU(2, go_backwards=True, **name), "forward", "snap1"),
        (lambda **name: layers.GroupNormalization(1, **name), "across steps", rb.BPTT(2)),
        (lambda **name: layers.Softmax(axis=1, **name), "across steps", "rtrl"),
        (lambda **name: layers.Lambda(lambda x: x[:, ::-1], **name), "across steps", "snap1"),
        (lambda **name: layers.LSTM(2, **name), "rb.convert", rb.BPTT(2)),
    ],
)
def test_compile_names_the_layer(method, make, advice):
    model = chain(make(name="culprit"), layers.Dense(1))
    with pytest.raises(ValueError, match=f"(?s)culprit.*{advice}"):
        model.compile("sgd", "mse", gradient=method)


@pytest.mark.parametrize("method", ["rtrl", "snap1"])
def test_batch_statistics_have_no_influence(method):
    with pytest.raises(ValueError, match=r"(?s)culprit.*LayerNormalization"):
        chain(layers.BatchNormalization(name="culprit")).compile("sgd", "mse", gradient=method)


@pytest.mark.parametrize(
    "loss",
    [
        lambda y, p: tf.sqrt(tf.reduce_mean((y - p) ** 2)),
        lambda y, p: tf.cumsum(y - p, axis=1)[..., 0] ** 2,
        lambda y, p: (y - p)[..., 0] ** 2 / tf.math.reduce_variance(y),
        keras.losses.CosineSimilarity(axis=1),
        "dice",
    ],
)
def test_a_loss_that_does_not_split_over_time(loss):
    data = normal(2, 4, 2), normal(2, 4, 1)
    refused_in_training(chain(layers.Dense(1)), *data, "splits over time", loss, gradient="rtrl")


def test_add_loss():
    data = normal(2, 4, 2), normal(2, 4, 1)
    refused_in_training(regressor(Penalised()), *data, "add_loss", gradient="rtrl")


def test_the_memory_limit_gives_the_size_and_the_alternatives():
    model = chain(rb.layers.LSTM(384))
    size = f"{768 * model.count_params() * 4 / 2**30:.2f} GiB"
    with pytest.raises(ValueError, match=f"{size}.*1.00 GiB.*SnAp1.*truncate"):
        model.compile("sgd", "mse", gradient="rtrl")
    model.compile("sgd", "mse", gradient=rb.RTRL(memory_limit=2**33))


def test_the_memory_limit_counts_the_batch():
    method = rb.RTRL(block=1, memory_limit=3 * 18 * 4 * 2)
    refused_in_training(regressor(), normal(3, 4, 2), normal(3, 4, 1), "SnAp1", gradient=method)


@pytest.mark.parametrize(
    "make",
    [
        lambda: rb.layers.LSTM(3, layer_norm=True),
        lambda: rb.layers.LSTM(3, layer_norm=True, proj_size=2),
        lambda: rb.layers.GRU(3, reset_after=False),
        lambda: rb.layers.NARX(1, 1, 2),
    ],
)
def test_snap_refuses_units_that_mix(make):
    with pytest.raises(ValueError, match="Use RTRL"):
        chain(make()).compile("sgd", "mse", gradient="snap1")


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (rb.BPTT, "truncate", 0),
        (rb.BPTT, "truncate", 2.5),
        (rb.RTRL, "update_every", -1),
        (rb.RTRL, "block", "large"),
        (rb.RTRL, "memory_limit", "1GB"),
        (rb.SnAp1, "update_every", True),
        (rb.Sequential().compile, "gradient", "uoro"),
    ],
)
def test_bad_arguments(kind, name, value):
    with pytest.raises((ValueError, TypeError), match=f"{name}.*Received.*{value}"):
        kind(**{name: value})


@pytest.mark.parametrize(
    ("x", "y", "match"),
    [
        ((2, 4, 3), (2, 4, 1), r"\(None, None, 2\).*3\)"),
        ((2, 4, 2), (2, 5, 1), "each output step"),
        ((2, 4, 2), (2,), "target for each step"),
    ],
)
def test_wrong_shapes(x, y, match):
    refused_in_training(regressor(), normal(*x), normal(*y), match, gradient=rb.BPTT(2))


def direct_ids(x):
    return layers.Embedding(5, 1)(x[..., 0])


def ids_after_weights(x):
    """At a masked time step the dense layer may give an id outside the vocabulary."""
    shift = layers.Dense(1, kernel_initializer="ones", trainable=False, name="shift")
    ids = shift(rb.layers.MaskNaN()(x) + 10)
    shift.bias.assign([-10])
    return layers.Embedding(5, 1)(ids[..., 0])


class ClippedBelow(layers.Layer):
    """It computes its ids itself. It reads -1 and NaN as 0, and leaves large ids as they are."""

    per_step = True

    def build(self, shape):
        self.embedding = layers.Embedding(5, 1)
        self.embedding.build()

    def call(self, x):
        return self.embedding(tf.where(x > 0, x, 0)[..., 0])


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("embed", "method", "refused"),
    [
        (ids_after_weights, rb.RTRL(block=1), [-1, -0.5, 5, np.inf]),
        (ids_after_weights, "bptt", [-1, -0.5, 5, np.inf]),
        (ids_after_weights, "snap1", [-1, 5]),
        (direct_ids, rb.BPTT(2), [-1, -0.5, 5, np.inf, np.nan]),
        (lambda x: ClippedBelow()(x), rb.BPTT(2), [5]),
    ],
)
def test_every_method_refuses_the_same_ids(embed, method, refused):
    x = keras.Input((None, 1))
    model = rb.Model(x, rb.layers.SRN(1)(embed(x)))
    model.compile("sgd", "mse", gradient=method)
    y = normal(1, 1)
    padding = np.nan if embed is ids_after_weights else 0
    # Keras rounds a fractional id down.
    assert np.isfinite(model.train_on_batch(np.float32([[[4.5], [0], [padding]]]), y))
    before = model.get_weights()
    for token in refused:
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"in \[0, 5\)"):
            model.train_on_batch(np.float32([[[1], [token], [padding]]]), y)
    assert_close(model.get_weights(), before, 0)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("embed", "refused"), [(ids_after_weights, [-1, 5]), (lambda x: ClippedBelow()(x), [5])]
)
def test_streams_and_learners_refuse_those_ids_too(embed, refused):
    x = keras.Input((None, 1))
    model = rb.Model(x, rb.layers.SRN(1, return_sequences=True)(embed(x)))
    model.compile("sgd", "mse", gradient=rb.BPTT(1))
    stream, learner = rb.Stream(model), rb.OnlineLearner(model)
    before, y = model.get_weights(), normal(2, 2, 1)
    for token in refused:
        chunk = np.float32([[[1], [2]], [[3], [token]]])
        for call in stream, learner.predict, lambda x: learner.learn(x, y):
            with pytest.raises(ValueError, match=r"ids.*in \[0, 5\)"):
                call(chunk)
    assert_close(model.get_weights(), before, 0)

    # No id is read at a masked time step, nor at one that the learner skips.
    mask = np.array([[True, True], [True, False]])
    expected = model(np.minimum(chunk, 4)).numpy()
    assert_close(stream(chunk, mask=mask)[mask], expected[mask], 1e-6)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        predicted = learner.learn(np.where(mask[..., None], chunk, np.nan), y)
    assert_close(predicted[:, 0], expected[:, 0], 1e-6)


def test_an_id_from_an_input_without_a_time_axis_is_checked_in_every_batch_element():
    x, keys = keras.Input((None, 1)), keras.Input((2,), dtype="int32")
    start = layers.Embedding(5, 2)(keys[:, 0])
    model = rb.Model([x, keys], rb.layers.GRU(2, return_sequences=True)(x, initial_state=start))
    model.compile("sgd", "mse", gradient=rb.BPTT(1))
    stream, learner, x = rb.Stream(model), rb.OnlineLearner(model), normal(2, 3, 1)
    for token in -1, 5:
        for call in stream, lambda chunk: learner.learn(chunk, normal(2, 3, 2)):
            with pytest.raises(ValueError, match=r"in \[0, 5\)"):
                call([x, np.int32([[1, 0], [token, 0]])])
    chunk = [x, np.int32([[1, 9], [4, 9]])]
    mask = np.array([[True] * 3, [False] * 3])
    assert_close(stream(chunk, mask=mask)[0], model(chunk)[0], 1e-6)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("token", "options"), [(5, {}), (-1, {"jit_compile": True})])
def test_token_ids_out_of_range(token, options):
    model = chain(layers.Embedding(5, 2), rb.layers.SRN(1), shape=(None,), dtype="int32")
    x, y = np.array([[1, 2, token]]), normal(1, 1)
    refused_in_training(model, x, y, r"\[0, 5\)", **options)
    for use in (model.train_on_batch, model.evaluate, lambda x, _: model.predict(x)):
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"\[0, 5\)"):
            use(x, y)


@pytest.mark.parametrize("method", ["bptt", rb.BPTT(2)])
def test_classes_out_of_range(method):
    model, loss = chain(rb.layers.SRN(3, "softmax")), "sparse_categorical_crossentropy"
    refused_in_training(
        model, normal(2, 4, 2), np.array([0, 3]), r"\[0, 3\)", loss, gradient=method
    )


def test_a_learner_names_a_loss_whose_targets_have_another_shape():
    def mixture(y, y_pred):
        means = tf.reshape(y_pred, [-1, tf.shape(y_pred)[1], 3, 2])
        return tf.reduce_min(tf.reduce_sum((y[:, :, None] - means) ** 2, axis=3), axis=2)

    model = chain(layers.Dense(6))
    model.compile("sgd", mixture, gradient="rtrl")
    with pytest.raises(ValueError, match=r"shape of its output.*mixture"):
        rb.OnlineLearner(model)
