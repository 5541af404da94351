"""Models that change rate or lag, under the methods that work window by window."""

import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from reference.fronts import FRONTS, model_on
from training.support import assert_close, chain, exact_gradient, gradient, normal, randomised

import keras_rnnbook as rb
from keras_rnnbook.layers import SRN

slow = pytest.mark.slow
QUICK = [("separable", rb.BPTT(truncate=32))]
LONG = [("two strides", rb.RTRL(block=2)), ("pyramid", rb.RTRL(block=1)), ("frames", rb.BPTT(32))]


@pytest.mark.parametrize(("front", "method"), QUICK + [pytest.param(*x, marks=slow) for x in LONG])
def test_the_gradient_and_the_logs_are_those_of_bptt(float64, front, method):
    model = model_on(front)
    # Where the model takes it, the last hop is not whole.
    x = normal(3, 18 + (front not in ("pyramid", "frames")), 4)
    y = normal(*model(x).shape)
    given = x, y, abs(normal(*y.shape[:2]))
    found = gradient(model, method, *given, metrics=["mae"])
    expected = exact_gradient(model, *given, metrics=["mae"])
    assert_close(found[0], expected[0])
    assert_close(found[1], expected[1], 1e-6)


def test_a_summary_is_scored_in_the_last_window_that_reaches_it(float64):
    model = chain(layers.MaxPooling1D(2), SRN(3), layers.Dense(1))
    x, y = normal(3, 9, 2), normal(3, 1)  # Pooling drops the ninth step.
    assert_close(gradient(model, rb.BPTT(truncate=7), x, y)[0], exact_gradient(model, x, y)[0])


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("summary", [lambda: SRN(3), layers.GlobalAveragePooling1D])
def test_a_padded_row_that_ends_within_a_hop_is_scored_at_its_end(float64, summary):
    model = chain(rb.layers.MaskNaN(), layers.Conv1D(2, 3, 2), summary(), layers.Dense(1))
    x, y = normal(4, 13, 2), normal(4, 1)
    lengths = [9, 5, 8, 13]
    errors = [model(x[None, i, :n])[0] - y[i] for i, n in enumerate(lengths)]
    x[np.arange(13) >= np.array(lengths)[:, None]] = np.nan
    model.compile(keras.optimizers.SGD(0.0), "mse", gradient=rb.BPTT(truncate=4))
    found = [model.test_on_batch(x, y), model.train_on_batch(x, y)]
    assert_close(found, [np.mean(np.square(errors))] * 2, 1e-6)


@slow
def test_outputs_at_two_rates_and_a_running_maximum(float64):
    inputs, x = keras.Input((None, 2)), normal(2, 11, 2)
    fast = layers.Conv1D(2, 2)(inputs)
    coarse = SRN(2, return_sequences=True)(layers.AveragePooling1D(3)(fast))
    model = randomised(rb.Model(inputs, [fast, coarse, layers.GlobalMaxPooling1D()(coarse)]))
    y, weights = [normal(*y.shape) for y in model(x)], abs(normal(2))
    given = x, y, [weights] * 3, ["mse"] * 3
    assert_close(gradient(model, rb.RTRL(block=1), *given)[0], exact_gradient(model, *given)[0])


def test_a_logarithm_after_the_warm_up_has_a_finite_gradient(float64):
    inputs, x = keras.Input((None, 2)), normal(2, 8, 2)
    energy = layers.AveragePooling1D(2, 1)(keras.ops.square(layers.Conv1D(2, 3)(inputs)))
    model, y = randomised(rb.Model(inputs, SRN(1)(keras.ops.log(energy)))), normal(2, 1)
    assert_close(gradient(model, rb.BPTT(truncate=8), x, y)[0], exact_gradient(model, x, y)[0])


@pytest.mark.parametrize(
    ("front", "steps", "message"),
    [("unet", 7, "multiple of 2"), ("residual", 4, "least 5")],
)
def test_lengths_on_which_windows_would_differ_from_the_whole(front, steps, message):
    model = model_on(front, return_sequences=False)
    model.compile("sgd", "mse", gradient=rb.BPTT(truncate=4))
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        model.train_on_batch(normal(2, steps, 4), normal(2, 2))


@pytest.mark.slow
def test_the_learner_follows_fit_however_the_stream_is_cut(float64):
    method = rb.RTRL(update_every=7, block=1)
    fitted, model = model_on("overlapping"), model_on("overlapping")
    x, (_, hop, latency) = normal(2, 24, 4), FRONTS["overlapping"]
    y, untrained = normal(2, (24 - latency) // hop, 2), model(x)
    for own in fitted, model:
        own.compile(keras.optimizers.SGD(0.1), "mse", gradient=method)
    fitted.train_on_batch(x, y)

    learner = rb.OnlineLearner(model)
    assert learner.learn(x[:, :4], y[:, :0]).shape == (2, 0, 2)
    assert_close([learner.predict(x[:, 4:8])], [untrained[:, :1]])
    first = learner.learn(x[:, 4:12], y[:, :2])
    learner = pickle.loads(pickle.dumps(learner))
    assert learner.learn(x[:, 12:], y[:, 2:]).shape == (2, 3, 2)
    assert_close([first[:, :1]], [untrained[:, :1]])
    assert_close(learner.model.get_weights(), fitted.get_weights())


def test_the_learner_skips_the_hop_of_a_faulty_step():
    model = model_on("unpadded", between=layers.Dropout(0.0))
    model.compile(keras.optimizers.SGD(0.0), "mse", gradient=rb.BPTT(truncate=3))
    x = normal(1, 12, 4)
    expected, x[0, 7, 0] = model(np.delete(x, [6, 7, 8], axis=1)), np.nan
    with pytest.warns(RuntimeWarning, match="with its hop"):
        found = rb.OnlineLearner(model, guard=False).learn(x, normal(1, 3, 2))
    assert_close([found[:, [0, 2]]], [expected], 1e-5)


def test_snap_refuses_a_recurrence_before_a_stride():
    with pytest.raises(ValueError, match="before a stride"):
        model_on("pyramid").compile("sgd", "mse", gradient="snap1")
