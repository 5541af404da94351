"""Targets of the wrong shape, CTC labels, metrics over sequences, and evaluation in windows."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as K
from keras import ops
from reference.tools import MASK, assert_close, hide, normal, randomise

import keras_rnnbook as rb

R = rb.layers
X = normal(*MASK.shape, 3, dtype="float32")
CLASSES = np.random.default_rng(0).integers(0, 2, MASK.shape)
ERRORS = ValueError, tf.errors.InvalidArgumentError


def tagger(width=2, sequences=True):
    """It has no recurrence, which these tests do not need and which is slow to compile."""
    layers = (
        R.MaskNaN(),
        K.Dense(3, "tanh") if sequences else K.GlobalMaxPooling1D(),
        K.Dense(width),
    )
    return randomise(rb.Sequential([keras.Input((None, 3)), *layers]))


def alone(model):
    """The number and the outputs of each row that has a valid step."""
    return [(i, model(X[i, own][None]).numpy()) for i, own in enumerate(MASK) if own.any()]


def own_squares(y, p):
    return ops.mean((y - p) ** 2, axis=-1)


def test_by_default_a_missing_target_drops_only_itself():
    model, y = tagger(), normal(*MASK.shape, 2, dtype="float32")
    y[:, ::2, 0] = y[:, 1::2, 1] = np.nan
    model.compile("sgd", "mse", metrics=["mae"])
    errors = (y - model(X)).numpy()
    assert_close(model.evaluate(X, y, verbose=0), [np.nanmean(errors**2), np.nanmean(abs(errors))])


@pytest.mark.parametrize(
    ("loss", "sequences", "shape", "gradient"),
    [
        ("mse", False, (5, 7, 2), "bptt"),
        ("mse", False, (5,), "bptt"),
        ("mse", True, (5, 1, 2), "bptt"),
        ("mse", True, (5, 7, 1), "bptt"),
        ("mse", True, (5, 7, 1), "rtrl"),
        ("binary_crossentropy", True, (5, 2), "bptt"),
        ("sparse_categorical_crossentropy", True, (5,), "bptt"),
        (own_squares, True, (5, 1, 2), "bptt"),
        (own_squares, False, (5, 5, 2), "bptt"),
    ],
)
def test_a_target_is_not_broadcast(loss, sequences, shape, gradient):
    model = tagger(sequences=sequences)
    model.compile("sgd", loss, gradient=gradient)
    with pytest.raises(ERRORS, match="shape"):
        model.train_on_batch(X, np.ones(shape, "float32"))


@pytest.mark.parametrize("xla", [False, True])
def test_a_length_that_is_known_only_at_run_time_is_checked_too(xla):
    model, specs = tagger(), (tf.TensorSpec((None, None, 3)), tf.TensorSpec((None, None, 2)))
    model.compile("sgd", "mse", jit_compile=xla)
    data = tf.data.Dataset.from_generator(lambda: [(X, np.ones((5, 1, 2)))], output_signature=specs)
    with pytest.raises(ERRORS, match="shape"):
        model.evaluate(data, verbose=0)


def test_a_loss_of_the_users_may_read_one_target_for_several_outputs():
    def pinball(y, p):
        return ops.mean(ops.maximum((y - p) * [0.1, 0.9], (y - p) * [-0.9, -0.1]), axis=-1)

    model, y = tagger(), normal(*MASK.shape, 1, dtype="float32")
    model.compile("sgd", pinball)
    assert_close(model.evaluate(X, y, verbose=0), np.mean(pinball(y, model(X))))


def test_a_loss_is_not_known_by_its_name():
    def sparse_ctc(y, p):
        return own_squares(y, p)

    def picked(y, p):
        return -ops.sum(ops.one_hot(ops.cast(y, "int32"), 2) * ops.log_softmax(p), axis=-1)

    stock = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    for loss, like, y in (sparse_ctc, "mse", X[..., :2]), (picked, stock, CLASSES):
        weights = []
        for own in loss, like:
            (model := tagger()).compile("sgd", own, gradient=rb.BPTT(truncate=7))
            rb.OnlineLearner(model).learn(X, y)
            weights.append(model.get_weights())
        assert_close(*weights)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("xla", [False, True])
def test_bad_ctc_labels(xla):
    model = tagger(3)
    model.compile("sgd", "ctc", jit_compile=xla)
    before = model.get_weights()
    for labels in [1, 3, 0], [1, -1, 0], [1, 0, 2], [1.5, 0, 0], [1, 1, 2]:
        with pytest.raises(ERRORS, match="CTC labels"):
            model.train_on_batch(hide(X)[1:3], np.float32([[1, 2, 0], labels]))
    assert_close(model.get_weights(), before, 0)


def whole_sentences(y, p):
    return ops.all(ops.cast(y, "int32") == ops.argmax(p, axis=-1), axis=1)


def test_a_metric_over_whole_sentences():
    model, y = tagger(), CLASSES.copy()
    for i, p in alone(model):
        y[i, MASK[i]] = p[0].argmax(-1)
    y[4, 2] = 1 - y[4, 2]
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    for gradient in "bptt", rb.BPTT(truncate=3):
        model.compile("sgd", loss, metrics=[whole_sentences], gradient=gradient)
        assert model.evaluate(hide(X), y, verbose=0)[1] == 3 / 4
    model.compile("sgd", loss, metrics=[whole_sentences], jit_compile=True)
    with pytest.raises(ValueError, match="whole_sentences"):
        model.evaluate(hide(X), y, verbose=0)


def test_a_loss_over_whole_sentences_of_classes():
    def worst(y, p):
        return ops.max(keras.losses.sparse_categorical_crossentropy(y, p, True), axis=1)

    (model := tagger()).compile("sgd", worst)
    rows = [worst(CLASSES[i, MASK[i]][None], p) for i, p in alone(model)]
    assert_close(model.evaluate(hide(X), CLASSES, verbose=0), np.mean(rows))


def test_a_loss_on_a_joint_output():
    def lattice(labels, logits):
        chosen = ops.one_hot(ops.cast(labels, "int32"), 3)[:, None] * logits[:, :, 1:]
        return ops.logsumexp(ops.sum(chosen, axis=(2, 3)), axis=1)

    x, before = keras.Input((None, 3)), keras.Input((None,), dtype="int32")
    joint = (
        R.SRN(3, return_sequences=True)(R.MaskNaN()(x))[:, :, None]
        + K.Embedding(3, 3)(before)[:, None]
    )
    model = randomise(rb.Model([x, before], K.Dense(3)(ops.tanh(joint))))
    model.compile("sgd", lattice)
    ids = CLASSES[:3, :3]
    rows = [lattice(ids[[i], 1:], model([X[i, MASK[i]][None], ids[[i]]])) for i in range(3)]
    assert_close(model.evaluate([hide(X)[:3], ids], ids[:, 1:], verbose=0), np.mean(rows))


def test_evaluation_in_windows_gives_the_whole_result_and_sees_no_more_than_a_window():
    class Spy(K.Layer):
        per_step, lengths = True, []

        def call(self, x):
            self.lengths.append(x.shape[1])
            return x

    layers = R.MaskNaN(), K.Conv1D(3, 2), R.SRN(2, return_sequences=True, dropout=0.5), Spy()
    model = randomise(rb.Sequential([keras.Input((None, 3)), *layers]))
    x, y, weights = normal(2, 101, 3), normal(2, 100, 2), abs(normal(2, 100))
    x[0, 40:44] = y[1, 7, 0] = np.nan
    results = []
    for gradient in "bptt", rb.BPTT(truncate=8):
        Spy.lengths.clear()
        model.compile(
            "sgd", "mse", metrics=["mae"], weighted_metrics=[own_squares], gradient=gradient
        )
        results.append(model.evaluate(x, y, sample_weight=weights, verbose=0))
    assert_close(*results)
    assert 8 in Spy.lengths and 100 not in Spy.lengths


def test_truncation_draws_dropout_for_each_window():
    layer = R.SRN(1, return_sequences=True, dropout=0.5, seed=0)
    model = randomise(rb.Sequential([keras.Input((None, 12)), layer]))
    model.compile(keras.optimizers.SGD(0.01), "mse", gradient=rb.BPTT(truncate=2))
    before = model.get_weights()[0]
    model.train_on_batch(normal(1, 60, 12), normal(1, 60, 1))
    assert (model.get_weights()[0] != before).all()


def test_metrics_that_build_themselves_or_read_a_whole_step():
    def metrics():
        M = keras.metrics
        return [M.F1Score("macro", 0.1), M.R2Score(), M.PearsonCorrelation()]

    model, y = tagger(3, sequences=False), np.eye(3, dtype="float32")[[0, 1, 2, 1, 0]]
    model.compile("sgd", "mse", metrics=metrics())
    assert_close(model.evaluate(X, y, verbose=0)[1:], [m(y, model(X)) for m in metrics()])


def test_a_metric_that_ignores_weights_never_counts_padding():
    class Count(keras.metrics.Sum):
        def update_state(self, y, p, sample_weight=None):
            super().update_state(ops.ones_like(y))

    (model := tagger()).compile("sgd", "mse", metrics=[Count()])
    assert model.evaluate(hide(X), X[..., :2], verbose=0)[1] == 2 * MASK.sum()
    model.compile("sgd", "mse", metrics=[Count()], jit_compile=True)
    with pytest.raises(ValueError, match="sample_weight"):
        model.evaluate(hide(X), X[..., :2], verbose=0)
