"""What saves also loads."""

import copy
import pickle

import keras
import numpy as np
import pytest
from training.support import assert_close, chain, normal

import keras_rnnbook as rb

X, Y = normal(1, 5, 2), normal(1, 5, 1)


def model_with(*layers, loss="mse", optimizer="sgd"):
    for layer in layers:
        layer.per_step = True
    model = chain(*layers, rb.layers.SRN(1, return_sequences=True))
    model.compile(optimizer, loss, gradient=rb.BPTT(2))
    return model


def test_a_lambda_loads_once_the_file_is_trusted(tmp_path):
    model = model_with(keras.layers.Lambda(lambda x: x * x, output_shape=(None, 2)))
    (learner := rb.OnlineLearner(model)).save(path := tmp_path / "learner")
    with pytest.raises(ValueError, match="safe_mode=False"):
        rb.OnlineLearner.load(path)
    assert_close(rb.OnlineLearner.load(path, safe_mode=False).predict(X), learner.predict(X), 0)

    rb.OnlineForecaster(1, model).save(path)
    with pytest.raises(ValueError, match="safe_mode=False"):
        rb.OnlineForecaster.load(path)
    assert_close(rb.OnlineForecaster.load(path, safe_mode=False).model(X), model(X), 0)


class Forgetful(keras.Layer):
    def __init__(self, factor, **kwargs):
        super().__init__(**kwargs)
        self.factor = factor

    def call(self, x):
        return self.factor * x

    def get_config(self):
        return {"name": self.name}


@pytest.mark.parametrize("kind", [rb.OnlineLearner, lambda model: rb.OnlineForecaster(1, model)])
@pytest.mark.parametrize("fault", ["config", "global name"])
def test_a_model_that_would_not_load_is_refused_and_the_old_file_stays(kind, fault, tmp_path):
    reads_a_global = keras.layers.Lambda(lambda x: keras.ops.tanh(x), output_shape=(None, 2))
    (path := tmp_path / "file").write_text("the last good one")
    with pytest.raises(ValueError, match="loads again"):
        kind(model_with(Forgetful(2.0) if fault == "config" else reads_a_global)).save(path)
    assert path.read_text() == "the last good one"


def test_unregistered_classes_and_functions_are_saved(tmp_path):
    def cube(x):
        return x**3

    def quartic(y, y_pred):
        return keras.ops.mean((y - y_pred) ** 4, axis=-1)

    class Rate(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.01

        def get_config(self):
            return {}

    class Small(keras.regularizers.L2):
        pass

    dense = keras.layers.Dense(2, cube, kernel_regularizer=Small())
    model = model_with(dense, loss=quartic, optimizer=keras.optimizers.SGD(Rate()))
    rb.OnlineLearner(model).save(tmp_path / "learner")
    own = {x.__name__: x for x in (cube, quartic, Rate, Small)}
    assert_close(rb.OnlineLearner.load(tmp_path / "learner", own).model(X), model(X), 0)


def test_a_model_that_was_compiled_again_is_saved_only_if_the_state_suits_it(tmp_path):
    learner = rb.OnlineLearner(model := model_with())
    learner.learn(X, Y)
    model.compile("adam", "mae", gradient=rb.BPTT(2))
    learner.save(tmp_path / "learner")
    np.testing.assert_equal(rb.OnlineLearner.load(tmp_path / "learner").state, learner.state)
    model.compile("adam", "mae", gradient="rtrl")
    for store in lambda: learner.save(tmp_path / "learner"), lambda: pickle.dumps(learner):
        with pytest.raises(ValueError, match="another gradient method"):
            store()


def test_a_stream_that_has_overflowed_is_refused_until_it_is_reset(tmp_path):
    model = chain(rb.layers.SRN(1, activation=None))
    model.set_weights([np.full(w.shape, 1e30) for w in model.weights])
    (stream := rb.Stream(model))(np.ones((1, 3, 2)))
    for store in lambda: stream.save(tmp_path / "stream"), lambda: pickle.dumps(stream):
        with pytest.raises(ValueError, match="overflowed"):
            store()
    stream.reset([0])
    stream.save(tmp_path / "stream")
    np.testing.assert_equal(rb.Stream.load(tmp_path / "stream", model).state, stream.state)


@pytest.mark.parametrize("dtype", ["bfloat16", "string"])
def test_waiting_steps_of_a_dtype_that_numpy_does_not_store(dtype, tmp_path):
    if dtype == "string":
        x = np.array([["a", "é", "b\0"]], object)
        (lookup := keras.layers.StringLookup(vocabulary=["a", "é", "b"])).per_step = True
        front = [keras.Input((None,), dtype=dtype), lookup, keras.layers.Embedding(4, 2)]
    else:
        x, front = X[:, :3], [keras.Input((None, 2), dtype=dtype)]
    model = rb.Sequential([*front, rb.layers.SRN(1, return_sequences=True)])
    model.compile("sgd", "mse", gradient=rb.BPTT(2), jit_compile=False)
    (learner := rb.OnlineLearner(model)).learn(x, Y[:, :3])
    learner.save(tmp_path / "learner")
    loaded = rb.OnlineLearner.load(tmp_path / "learner")
    assert_close(loaded.learn(x, Y[:, :3]), learner.learn(x, Y[:, :3]), 0)


def pinball(share):
    def loss(y, y_pred):
        return keras.ops.maximum(share * (y - y_pred), (share - 1) * (y - y_pred))[..., 0]

    return loss


def absolute(y, y_pred):
    return abs(y - y_pred)[..., 0]


def test_a_pickle_takes_the_functions_that_its_model_names_and_no_others():
    model = model_with(dense := keras.layers.Dense(2), loss=absolute)
    dense.unused = pinball(0.5)
    loaded = pickle.loads(pickle.dumps(rb.OnlineLearner(model)))
    assert loaded.model.loss is absolute


def test_two_functions_of_one_name_are_refused(tmp_path):
    x = keras.Input((None, 2))
    model = rb.Model(x, [rb.layers.SRN(1, return_sequences=True)(x) for _ in range(2)])
    model.compile("sgd", losses := [pinball(0.1), pinball(0.9)], gradient=rb.BPTT(2))
    learner = rb.OnlineLearner(model)
    for store in lambda: learner.save(tmp_path / "learner"), lambda: copy.deepcopy(learner):
        with pytest.raises(ValueError, match="several called 'loss'"):
            store()
    losses[0].__name__ = "low"
    assert list(copy.deepcopy(model).loss) == losses
