"""What was derived from a model follows it, and state belongs to one caller."""

import copy
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from reference.tools import assert_close, normal, randomise
from training.support import chain, regressor

import keras_rnnbook as rb

X, Y = normal(2, 6, 2, dtype="float32"), normal(2, 6, 1, dtype="float32")


class Leaky(rb.cells.Cell):
    state_size = 2

    def __init__(self):
        super().__init__()
        self.leak, self.options = 0.5, SimpleNamespace(gain=1.0)

    def step(self, weights, projected, state):
        return [self.leak * state[0] + self.options.gain * projected]


def leaked(x, leak, state=0):
    return np.stack([state := leak * state + step for step in x.swapaxes(0, 1)], axis=1)


def test_a_cells_attribute_is_followed_by_the_layer_a_stream_and_predict():
    model = chain(rb.layers.RNN(cell := Leaky(), return_sequences=True))
    stream, first = rb.Stream(model), leaked(X, 0.5)
    assert_close([model(X), model.predict(X, verbose=0), stream(X)], [first] * 3)
    cell.leak = 0.9
    model.compile()
    assert_close([model(X), model.predict(X, verbose=0)], [leaked(X, 0.9)] * 2)
    assert_close(stream(X), second := leaked(X, 0.9, first[:, -1]))
    cell.options.gain = 2.0
    assert_close(stream(X), leaked(2 * X, 0.9, second[:, -1]))


@pytest.mark.parametrize("gain", [5.0, None])
def test_a_models_attribute_that_hides_that_of_its_class_is_followed(gain):
    class Scaled(rb.Sequential):
        gain = 3.0

        def call(self, x, training=None, mask=None):
            return super().call(x, training=training) * (self.gain or 1)

    model = Scaled([keras.Input((None, 2)), dense := layers.Dense(1)])
    stream = rb.Stream(model)
    assert_close(stream(X), 3 * dense(X))
    model.gain = gain
    assert_close(stream(X), (gain or 1) * dense(X))


@pytest.mark.slow
def test_a_copy_of_a_learner_treats_a_change_inside_a_window_alike(tmp_path):
    model = regressor()
    model.compile(keras.optimizers.SGD(0.3, momentum=0.5), "mse", gradient=rb.BPTT(4))
    learner = rb.OnlineLearner(model)
    learner.learn(X, Y)
    model.optimizer.momentum = 0.9
    learner.save(tmp_path / "learner")
    copies = [rb.OnlineLearner.load(tmp_path / "learner"), copy.deepcopy(learner)]
    expected = learner.learn(X, Y)
    assert_close([other.learn(X, Y) for other in copies], [expected] * 2, 0)


def test_a_learner_follows_an_adapted_normalisation_and_its_optimiser():
    model = rb.Sequential([keras.Input((None, 2)), norm := layers.Normalization(), layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.1), "mse", gradient=rb.BPTT(6))
    learner = rb.OnlineLearner(model)
    learner.learn(X, Y)
    norm.adapt(3 * X + 5)
    model.optimizer.clipvalue, expected, before = 1e-3, model(X), model.layers[1].kernel.numpy()
    assert_close([learner.predict(X), learner.learn(X, Y)], [expected] * 2)
    assert_close(abs(model.layers[1].kernel.numpy() - before), np.full((2, 1), 1e-4), 1e-6)


def test_a_change_inside_a_window_leaves_the_past_alone():
    norm = layers.Normalization()
    model = rb.Sequential([keras.Input((None, 2)), norm, rb.layers.TDNN(1, 3)])
    model.compile(keras.optimizers.SGD(0.0), "mse", gradient=rb.BPTT(4))
    learner, stream = rb.OnlineLearner(model), rb.Stream(model)
    for steps in np.s_[:, :3], np.s_[:, 3:]:
        assert_close(learner.learn(X[steps], Y[steps]), stream(X[steps]))
        norm.adapt(3 * X + 5)


def test_what_a_layer_notes_in_its_call_closes_no_window():
    class Noting(layers.Layer):
        per_step = True

        def call(self, x):
            self.last = x
            return x

    model = chain(Noting(), layers.Dense(1))
    model.compile("sgd", "mse", gradient=rb.BPTT(12))
    learner = rb.OnlineLearner(model)
    learner.learn(X, Y), model(X), learner.predict(X)
    assert model.optimizer.iterations.numpy() == 0


def test_a_change_that_ends_causality_is_refused_until_it_is_undone():
    model = chain(dense := layers.Dense(2))
    stream = rb.Stream(model)
    dense.activation = lambda x: tf.cumsum(x, axis=1)
    for _ in range(2):
        with pytest.raises(ValueError, match="across steps"):
            stream(X)
    dense.activation = tf.tanh
    assert_close(stream(X), model(X))


def test_compiling_again_is_noticed_whatever_stays():
    model, optimizer = regressor(), keras.optimizers.SGD()
    model.compile(optimizer, "mse", gradient="rtrl")
    learner = rb.OnlineLearner(model)
    model.compile(optimizer, "mae", gradient="rtrl")
    with pytest.raises(ValueError, match="compiled again"):
        learner.learn(X, Y)


@pytest.mark.filterwarnings("ignore:.*far outside")
def test_threads_share_an_identified_model():
    model = rb.models.AR(1)
    model.identify(None, 0.5 ** np.arange(20))
    starts = np.arange(1.0, 101)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda start: model.forecast(None, [start], 2), starts))
    assert_close(np.array(found), starts[:, None] * [0.5, 0.25], 1e-8)


def test_learners_of_one_model_lose_none_of_each_others_updates():
    class Dawdling:
        """Keras reads the name while it sets up the loss, which lets the other thread in."""

        @property
        def __name__(self):
            time.sleep(0.3)
            return "output"

        def __call__(self, y, p):
            return p[..., 0]

    model = rb.Sequential([keras.Input((None, 2)), layers.Dense(1)])
    model.compile(keras.optimizers.SGD(1.0), Dawdling(), gradient=rb.BPTT(1))

    def work(_):
        learner = rb.OnlineLearner(model, guard=False)
        for _ in range(20):
            learner.learn(np.zeros((1, 50, 2)), np.zeros((1, 50, 1)))

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, range(2)))
    assert model.layers[0].bias.numpy() == -2000


@pytest.mark.slow
@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("method", [rb.BPTT(4), rb.RTRL(4, block=2)])
def test_a_set_point_that_changes_inside_a_window_acts_as_a_sequence_of_them(method):
    def learner(timed):
        x, point = keras.Input((None, 2)), keras.Input((None, 1) if timed else (1,))
        shift = layers.Dense(2)(point)
        h = rb.layers.SRN(1, return_sequences=True)(x + (shift if timed else shift[:, None]))
        model = rb.Model([x, point], h)
        model.compile(keras.optimizers.SGD(0.5), "mse", gradient=method)
        model.set_weights([normal(*w.shape) for w in model.weights])
        return rb.OnlineLearner(model)

    static, timed = learner(False), learner(True)
    for i, steps in enumerate([1, 2, 2, 3, 4]):
        x, y, point = normal(2, steps, 2, seed=i), normal(2, steps, 1), normal(2, 1, seed=i)
        expected = timed.learn([x, np.repeat(point[:, None], steps, 1)], y)
        assert_close(static.learn([x, point], y), expected, 1e-12)
    assert_close(static.model.get_weights(), timed.model.get_weights(), 1e-12)


def running_mean(dtype="float32"):
    pool = layers.GlobalAveragePooling1D(name="mean", dtype=dtype)
    return randomise(rb.Sequential([keras.Input((None, 1), name="x"), pool]))


def test_a_running_mean_counts_past_the_range_of_float32(tmp_path):
    stream = rb.Stream(running_mean())
    stream(np.ones((1, 1, 1)))
    assert {x.dtype.name for x in stream.state.values()} == {"float64"}
    stream.state = {"mean_sum": [[2.0**24]], "mean_count": [[2.0**24]]}
    for _ in range(100):
        stream.state = stream.state
        y = stream(np.zeros((1, 1, 1)))
    assert y == np.float32(2**24 / (2**24 + 100)) < 1
    stream.save(tmp_path / "state")
    assert rb.Stream.load(tmp_path / "state", stream.model).state["mean_count"] == 2**24 + 100


def test_a_learner_follows_the_settings_of_a_regulariser():
    regulariser = keras.regularizers.L2(1e-12)
    head = keras.layers.Dense(1, kernel_initializer="ones", kernel_regularizer=regulariser)
    model = rb.Sequential([keras.Input((None, 1)), head])
    model.compile(keras.optimizers.SGD(0.1), "mse", gradient="rtrl")
    learner = rb.OnlineLearner(model, guard=False)
    zeros = np.zeros((1, 1, 1))
    learner.learn(zeros, zeros)
    head.kernel_regularizer.l2 = 1.0
    learner.learn(zeros, zeros)
    np.testing.assert_allclose(head.kernel.numpy(), 1 - 0.1 * 2, rtol=1e-6)


def test_what_is_fixed_at_the_start_cannot_be_assigned(tmp_path):
    model, other = regressor(), regressor()
    model.compile("sgd", "mse", gradient="rtrl")
    learner, stream = rb.OnlineLearner(model, update_every=3), rb.Stream(model)
    with pytest.raises(AttributeError, match="update_every"):
        learner.update_every = 2
    for runner in learner, stream:
        for name, value in ("model", other), ("native", True):
            with pytest.raises(AttributeError, match=name):
                setattr(runner, name, value)
        assert runner.model is model and not runner.native
    learner.save(tmp_path / "learner")
    assert rb.OnlineLearner.load(tmp_path / "learner").update_every == 3
