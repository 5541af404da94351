"""Streams that look ahead, keep a part of a hop, or read inputs at different rates."""

import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from reference.fronts import FRONTS, LATE_FRONTS, model_on
from reference.tools import assert_close, in_chunks, normal, randomise
from training.support import exact_gradient, gradient

import keras_rnnbook as rb
from keras_rnnbook.layers import SRN, TDNN, MaskNaN

X = normal(2, 16, 4, dtype="float32")


def chain(*stack, shape=(None, 4), **options):
    return randomise(rb.Sequential([keras.Input(shape, **options), *stack]))


def on(front):
    x = keras.Input((None, 4))
    return randomise(rb.Model(x, TDNN(2, 2)((FRONTS | LATE_FRONTS)[front][0](x))))


def flushed(stream, x, cuts, mask=None):
    return np.hstack([*in_chunks(stream, x, cuts, mask), stream.flush()])


def vocoder(size=3):
    samples, frames = keras.Input((None, 1), name="samples"), keras.Input((None, 3), name="frames")
    context = layers.UpSampling1D(3)(
        layers.Conv1D(2, size, padding="same")(frames) if size else frames
    )
    return randomise(
        rb.Model([samples, frames], TDNN(2, 1)(layers.concatenate([samples, context])))
    )


@pytest.mark.parametrize("name", LATE_FRONTS)
def test_the_latency_counts_the_look_ahead_and_the_flush_gives_the_rest(name):
    model, (_, hop, latency) = on(name), LATE_FRONTS[name]
    stream = rb.Stream(model)
    assert (stream.hop, stream.latency) == (hop, latency)
    assert_close(flushed(stream, X, [1, 6, 11]), model(X))
    assert stream.state == {}
    assert stream.flush().shape == (0, 0, 2)
    assert_close(flushed(stream, X[:1, :hop], []), model(X[:1, :hop]))


def test_a_centred_average_against_numpy():
    stream = rb.Stream(chain(layers.AveragePooling1D(3, 1, "same"), shape=(None, 1)))
    assert [stream([[x]]).ravel().tolist() for x in (2, 4, 9)] == [[], [3], [5]]
    assert stream.flush().ravel().tolist() == [6.5]


def test_pending_steps_are_a_copy_and_are_stored(tmp_path):
    model = on("overlapping")
    stream, buffer = rb.Stream(model), X[:, :7].copy()
    first = stream(buffer)
    buffer[:] = 0
    stream.save(tmp_path / "stream.npz")
    for twin in rb.Stream.load(tmp_path / "stream.npz", model), pickle.loads(pickle.dumps(stream)):
        assert_close(np.hstack([first, flushed(twin, X[:, 7:15], [2])]), model(X[:, :15]))
    with pytest.raises(ValueError, match="finite"):
        stream.state = stream.state | {"pending_input_0": X[:, :3] * np.nan}


def test_a_bad_step_is_refused_before_it_waits_and_rows_are_reset_between_hops():
    model = on("overlapping")
    stream = rb.Stream(model)
    first = stream(X[:, :5])
    with pytest.raises(ValueError, match=r"1 unmasked step.*row 1, step 1"):
        stream(np.where([[[1], [1]], [[1], [0]]], X[:, 5:7], np.nan))
    with pytest.raises(ValueError, match="1 steps into a hop"):
        stream.reset([0])
    assert_close(np.hstack([first, flushed(stream, X[:, 5:], [])]), model(X))


def test_a_length_that_the_model_does_not_take_is_refused_and_nothing_is_lost():
    model = on("unet")
    stream = rb.Stream(model)
    first = stream(X[:, :15])
    with pytest.raises(ValueError, match=r"multiple of 2 steps.*Feed 1 more"):
        stream.flush()
    assert_close(np.hstack([first, flushed(stream, X[:, 15:], [])]), model(X))


def test_a_stride_pads_as_for_the_declared_length():
    model = chain(layers.Conv1D(2, 3, 2, "same"), TDNN(2, 1), shape=(9, 4))
    stream = rb.Stream(model)
    assert_close(flushed(stream, X[:, :9], [4]), model(X[:, :9]))
    with pytest.raises(ValueError, match="multiple of 2 steps plus 1"):
        flushed(stream, X[:, :8], [])


def test_a_summary_is_whole_after_the_flush_whatever_the_padding():
    centred = layers.Conv1D(3, 5, 2, "same")
    model = chain(MaskNaN(), centred, TDNN(2, 1), layers.GlobalAveragePooling1D())
    x = X.copy()
    x[0, 10:] = x[1, 2:6] = np.nan
    stream = rb.Stream(model)
    in_chunks(stream, x, [3, 11])
    alone = [model(row[~np.isnan(row[:, 0])][None]) for row in x]
    assert_close(stream.flush(), np.vstack(alone))


def test_padding_that_would_move_the_outputs_is_refused_and_a_mask_skips_it():
    model = chain(MaskNaN(), layers.Conv1D(2, 3, padding="same"))
    stream, x = rb.Stream(model), X[:1, :6].copy()
    x[0, 3] = np.nan
    with pytest.raises(ValueError, match=r"looks ahead.*step 3 of row 0"):
        stream(x)
    y = flushed(stream, x, [], ~np.isnan(x[..., 0]))
    assert_close(np.delete(y, 2, axis=1), model(np.delete(x, 3, axis=1)))
    model.compile("sgd", "mse", gradient=rb.BPTT(truncate=4))
    with pytest.raises(tf.errors.InvalidArgumentError, match="only before or after"):
        model.train_on_batch(x, normal(1, 6, 2))


def test_the_flush_reads_the_last_value_of_an_input_without_a_time_axis():
    x, gain = keras.Input((None, 4)), keras.Input((1, 2))
    model = randomise(rb.Model([x, gain], layers.Conv1D(2, 3, padding="same")(x) * gain))
    stream, value = rb.Stream(model), normal(2, 1, 2, dtype="float32")
    first = stream([X, value])
    assert_close(np.hstack([first, pickle.loads(pickle.dumps(stream)).flush()]), model([X, value]))


def test_a_first_state_from_a_later_branch_delays_the_sequence():
    x = keras.Input((None, 4))
    start = layers.Conv1D(3, 4, activation="tanh")(x)[:, 0]
    model = randomise(rb.Model(x, SRN(3, return_sequences=True)(x, initial_state=start)))
    stream = rb.Stream(model)
    assert stream.latency == 3
    assert_close(flushed(stream, X, [1, 2, 5]), model(X))


def test_the_score_of_a_window_is_that_of_the_latest_one():
    model = chain(layers.Conv1D(2, 3), layers.MaxPooling1D(4, 1), layers.Flatten(), shape=(6, 4))
    _, *scores = in_chunks(rb.Stream(model), X[:, :9], [2, 6])
    assert_close(scores, [model(X[:, :6]), model(X[:, 3:9])])


def test_inputs_at_two_rates():
    model, samples, frames = vocoder(), normal(2, 15, 1), normal(2, 5, 3)
    stream = rb.Stream(model)
    assert (stream.hop, stream.latency) == (3, 3)
    with pytest.raises(ValueError, match="3 steps of input 'samples' for each step of 'frames'"):
        stream([samples[:, :4], frames[:, :1]])
    parts = [stream([samples[:, :6], frames[:, :2]]), stream([samples[:, 6:], frames[:, 2:]])]
    assert_close(np.hstack([*parts, stream.flush()]), model([samples, frames]))


def test_a_model_that_looks_ahead_generates_no_text():
    stack = layers.Embedding(5, 2), layers.Conv1D(5, 3, padding="same")
    with pytest.raises(ValueError, match="language model"):
        rb.Stream(chain(*stack, shape=(None,), dtype="int32")).generate([[1, 2, 3]], 2)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "method"), [(3, rb.RTRL(block=2)), (0, rb.BPTT(truncate=16))])
def test_inputs_at_two_rates_train_in_windows(float64, size, method):
    model = vocoder(size)
    given = [normal(2, 15, 1), normal(2, 5, 3)], normal(2, 15, 2)
    found = gradient(model, method, *given, metrics=["mae"])
    expected = exact_gradient(model, *given, metrics=["mae"])
    assert_close(found[0], expected[0], 1e-9)
    assert_close(found[1], expected[1], 1e-6)


@pytest.mark.slow
def test_rtrl_trains_depthwise_convolutions(float64):
    model = chain(layers.Dense(2), layers.DepthwiseConv1D(3, padding="same"), TDNN(2, 1))
    given = normal(2, 6, 4), normal(2, 6, 2)
    assert_close(gradient(model, "rtrl", *given)[0], exact_gradient(model, *given)[0], 1e-9)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("front", ["centred", "unet"])
def test_a_learner_holds_each_target_until_its_output_comes(float64, front):
    model, x, y = model_on(front), normal(2, 12, 4), normal(2, 12, 2)
    late = LATE_FRONTS[front][2]
    # The last outputs wait for inputs that never come, so their targets teach nothing.
    expected_outputs = model(x)[:, :-late]
    moves, _ = exact_gradient(model, x, np.hstack([y[:, :-late], np.nan * y[:, -late:]]))
    expected = [w - move for w, move in zip(model.get_weights(), moves, strict=True)]
    model.compile(keras.optimizers.SGD(1.0), "mse", gradient=rb.BPTT(truncate=12))
    learner = rb.OnlineLearner(model, guard=False)
    first = learner.learn(x[:, :4], y[:, :4])
    learner = pickle.loads(pickle.dumps(learner))
    assert_close(np.hstack([first, learner.learn(x[:, 4:], y[:, 4:])]), expected_outputs, 1e-9)
    assert_close(learner.model.get_weights(), expected, 1e-9)


@pytest.mark.slow
def test_a_learner_takes_a_grouped_and_dilated_convolution():
    model = chain(layers.Dense(4), layers.Conv1D(4, 3, 1, "same", dilation_rate=2, groups=2))
    model.compile(keras.optimizers.SGD(0.0), "mse", gradient=rb.BPTT(truncate=4))
    assert_close(rb.OnlineLearner(model, guard=False).learn(X, X), model(X)[:, :-2])


def test_a_stride_pads_as_for_a_length_at_which_the_branches_fit():
    x = keras.Input((None, 4))
    h = layers.Conv1D(4, 2)(x)
    coarse = layers.Conv1D(4, 3, 2, "same")(h)
    model = randomise(rb.Model(x, h + layers.UpSampling1D(2)(coarse)))
    assert_close(flushed(rb.Stream(model), X[:, :15], [4, 9]), model(X[:, :15]))


def test_zeros_from_a_padding_layer_count_in_a_pooling():
    model = chain(layers.ZeroPadding1D((2, 1)), layers.AveragePooling1D(3, 1, "same"))
    assert_close(flushed(rb.Stream(model), X, [1, 5]), model(X))


def test_a_declared_length_that_is_less_than_a_hop():
    stack = layers.Conv1D(3, 4, 2, "same"), layers.AveragePooling1D(5), layers.Flatten()
    model = chain(*stack, layers.Dense(2), shape=(9, 4))
    stream = rb.Stream(model)
    stream(X[:, :9])
    assert_close(stream.flush(), model(X[:, :9]))


def test_a_learner_starts_warm_from_a_stream_that_looks_ahead():
    model = on("centred")
    model.compile("sgd", "mse", gradient=rb.BPTT(truncate=4))
    stream, learner = rb.Stream(model), rb.OnlineLearner(model, guard=False)
    stream(X[:, :6])
    learner.state = stream.state
    assert_close(learner.predict(X[:, 6:]), stream(X[:, 6:]))
