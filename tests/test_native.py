"""`native=True`, against the model's own `call` and against the same objects without it."""

import copy
import gc
import importlib.util
import pickle
import shutil
import sys
import warnings
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, optimizers
from numpy.testing import assert_allclose, assert_equal
from reference.fronts import model_on
from training.support import normal, randomised

import keras_rnnbook as rb
from keras_rnnbook.export import limits
from keras_rnnbook.export.c.generator import syntax

SEQUENCES = {"return_sequences": True}


def assert_close(actual, expected, tolerance=2e-5):
    for a, b in zip(keras.tree.flatten(actual), keras.tree.flatten(expected), strict=True):
        b = np.asarray(b)
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        assert_allclose(a, b, 0, tolerance * np.abs(b[np.isfinite(b)]).max(initial=1))


def outcome(function, *arguments, **options):
    """The result or the error's text, and the texts of the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = function(*arguments, **options)
        except ValueError as error:
            result = str(error)
    return result, [str(x.message) for x in caught if x.category is RuntimeWarning]


def small_model(dtype="float32"):
    stack = [rb.layers.GRU(3, **SEQUENCES, name="gru"), layers.Dense(1, name="y")]
    return randomised(rb.Sequential([keras.Input((None, 2), name="x", dtype=dtype), *stack]))


@pytest.fixture(scope="module")
def made():
    return rb.Stream(small_model(), native=True)


@pytest.fixture
def stream(made):
    made.reset()
    return made


def test_chunks_of_any_kind_equal_the_whole(stream):
    x = normal(3, 9, 2)
    chunks = [
        x[:, :1],
        x[:, 1:2],
        x[:, 2:4].astype(float),
        x[:, 4:5].tolist(),
        tf.constant(x[:, 5:7]),
    ]
    outputs = [stream(chunk) for chunk in [*chunks, np.asfortranarray(x[:, 7:])]]
    assert_close(np.hstack(outputs), stream.model(x))


def test_errors_are_the_same_and_change_nothing(stream):
    plain, x = rb.Stream(stream.model), normal(2, 4, 2)
    assert_close(stream(x), plain(x))
    before = stream.state
    late_nan, huge = x.copy(), x.astype(float)
    late_nan[1, 3, 0], huge[0, 1, 1] = np.nan, 1e300
    for bad in late_nan, huge, x[:1], x[:, :0], x[..., :1], x[0], x.astype(str), x * 1j, None:
        message, _ = outcome(stream, bad)
        assert isinstance(message, str) and message == outcome(plain, bad)[0]
    assert_equal(stream.state, before)


def test_masks_resets_and_files_are_the_same(stream, tmp_path):
    plain, x = rb.Stream(stream.model), normal(2, 6, 2)
    mask = np.array([[0, 1, 1, 0, 1, 0], [1, 1, 0, 0, 1, 1]], bool)
    x[~mask] = np.nan
    for _ in range(2):
        assert_close(stream(x, mask), plain(x, mask))
        stream.reset([1])
        plain.reset([1])
    assert_close(stream.state, plain.state)
    stream.save(tmp_path / "native.npz")
    loaded = rb.Stream.load(tmp_path / "native.npz", stream.model)
    stream.state["gru_h"][:] = 7  # It is a copy.
    assert_close(stream(x, mask), loaded(x, mask))


@pytest.mark.slow
def test_it_keeps_its_weights_in_generation_and_in_a_pickle(tmp_path):
    stack = [layers.Embedding(7, 3), rb.layers.LSTM(4, **SEQUENCES), layers.Dense(7)]
    model = randomised(rb.Sequential([keras.Input((None,), dtype="int32"), *stack]))
    stream, plain = rb.Stream(model, native=True), rb.Stream(copy.deepcopy(model))
    model.set_weights([-w for w in model.get_weights()])
    ids = np.array([[1, 5, 2], [6, 0, 3]], "int32")
    assert "weights that it was made with" in repr(stream)
    assert_close(stream(ids), plain(ids))
    assert_equal(*(x.generate(ids, 9, temperature=2.0, seed=1) for x in (stream, plain)))
    for bad in ids + 1, -ids, ids / 2:
        assert "Expected" in outcome(stream, bad)[0] == outcome(plain, bad)[0]
    unpickled = pickle.loads(pickle.dumps(stream))
    plain.save(tmp_path / "plain.npz")
    loaded = rb.Stream.load(tmp_path / "plain.npz", plain.model, native=True)
    assert unpickled.native and loaded.native
    expected = plain(ids)
    for each in stream, unpickled, loaded:
        assert_close(each(ids), expected)


def rich_model():
    """A stride, a warm-up, an input without a time axis, a running mean and a last state."""
    x, start = keras.Input((None, 4), name="x"), keras.Input((3,), name="start")
    h = layers.GRU(3, **SEQUENCES)(layers.Conv1D(2, 4, strides=2)(x), initial_state=start)
    outputs = {"y": layers.Dense(2)(h), "mean": layers.GlobalAveragePooling1D()(h)}
    return randomised(keras.Model([x, start], outputs | {"last": layers.LSTM(2)(h)}))


def padded_model():
    stack = [rb.layers.MaskNaN(), rb.layers.TDNN(3, 2), rb.layers.MinGRU(2, **SEQUENCES)]
    return randomised(rb.Sequential([keras.Input((None, 4)), *stack]))


def computed_ids():
    x = keras.Input((None, 4))
    ids = keras.ops.cast(abs(x[..., 0]) > 0, "int32") - 1  # At zeros it would be unknown.
    return randomised(rb.Model(x, rb.layers.SRN(2, **SEQUENCES)(layers.Embedding(2, 3)(ids))))


MODELS = {
    "rich": rich_model,
    "padded": padded_model,
    "two strides": lambda: model_on("two strides"),
    "pyramid": lambda: model_on("pyramid", return_sequences=False),
    "no state": lambda: randomised(rb.Sequential([keras.Input((None, 4)), layers.Dense(2)])),
    "computed ids": computed_ids,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_other_models_stream_the_same(name):
    model = MODELS[name]()
    stream, plain = rb.Stream(model, native=True), rb.Stream(model)
    random, start = np.random.default_rng(0), normal(2, 3)
    for i, hops in enumerate([1, 1, 3, 1, 4, 2]):
        x = random.normal(size=(2, hops * stream.hop, 4)).astype("float32")
        mask = (random.random((2, hops)) < 0.6).repeat(stream.hop, axis=1) if i % 2 == 0 else None
        if name == "padded":
            x[0, -1] = np.nan
        chunk = [x, start] if name == "rich" else x
        assert_close(stream(chunk, mask), plain(chunk, mask))
    assert_close(stream.state, plain.state)


def pair(model, optimizer="adam", loss="mse", gradient="rtrl", **options):
    """A native learner and a plain one, each on a model of its own."""
    model.compile(optimizer, loss, gradient=gradient)
    twin = copy.deepcopy(model)
    return rb.OnlineLearner(model, native=True, **options), rb.OnlineLearner(twin, **options)


def assert_alike(learners, method, *arguments, **options):
    (actual, warned), (expected, to_warn) = (
        outcome(getattr(x, method), *arguments, **options) for x in learners
    )
    assert warned == to_warn
    if expected is None or isinstance(expected, str):
        assert actual == expected
    else:
        assert_close(actual, expected, 1e-4)
    native, plain = (x.model for x in learners)
    assert_close(native.get_weights(), plain.get_weights(), 1e-4)
    moments = ([np.asarray(v.numpy()) for v in x.optimizer.variables] for x in (native, plain))
    assert_close(*moments, 1e-4)
    return warned


def test_a_learner_updates_its_model_and_follows_what_is_set_on_it(tmp_path):
    model = small_model()
    model.layers[-1].trainable = False
    learners = pair(model, optimizers.Adam(0.02))
    x, y = normal(1, 90, 2), normal(1, 90, 1)
    start = model.get_weights()[0]
    for at in range(3):
        assert_alike(learners, "learn", x[:, [at]], y[:, [at]])
    assert_alike(learners, "learn", x[:, 3:80], y[:, 3:80])
    assert abs(model.get_weights()[0] - start).max() > 0.05

    for learner in learners:
        learner.model.set_weights([w / 2 for w in learner.model.get_weights()])
        learner.model.optimizer.learning_rate = 0.1
    assert_alike(learners, "learn", x[:, 80:], y[:, 80:])
    assert_alike(learners, "learn", x[:, :2], y[:, :3])
    x[0, 2] = np.nan
    assert assert_alike(learners, "learn", x[:, :4], y[:, :4])
    assert_close(*(learner.error for learner in learners), 1e-4)

    for i, learner in enumerate(learners):
        learner.save(tmp_path / f"{i}.npz")
    files = [np.load(tmp_path / f"{i}.npz") for i in range(2)]
    assert files[0].files == files[1].files and files[0]["header"] == files[1]["header"]
    for key in set(files[0]) - {"header", "model"}:
        assert_close(files[0][key], files[1][key], 1e-4)


@pytest.mark.slow
def test_a_rough_feed_with_every_option(tmp_path):
    options = {"update_every": 3, "delay": 70, "standardize": True, "coverage": 0.9}
    learners = pair(small_model(), optimizers.RMSprop(0.003, momentum=0.5), **options)
    x, y = 300 + 20 * normal(2, 400, 2).astype(float), 7 + normal(2, 400, 1)
    x[0, 50], x[1, 60, 0], x[0, 300, 1], y[1, 220], y[0, 230] = np.nan, np.nan, 1e6, -9999, np.inf
    mask = np.random.default_rng(0).random((2, 400)) < 0.9
    for cut in np.split(np.arange(400), [1, 2, 9, 200, 201, 350]):
        assert_alike(learners, "learn", x[:, cut], y[:, cut], mask[:, cut], interval=True)
    assert_alike(learners, "predict", x[:, :5])
    assert_alike(learners, "reset", [0])
    assert_alike(learners, "learn", x[:, :80], y[:, :80])
    learners[1].save(tmp_path / "plain.npz")
    learners = rb.OnlineLearner.load(tmp_path / "plain.npz", native=True), learners[1]
    assert learners[0].native and pickle.loads(pickle.dumps(learners[0])).native
    assert_alike(learners, "remove_rows", [0])
    assert_alike(learners, "learn", x[:1, 80:170], y[:1, 80:170])


@pytest.mark.slow
def test_a_classifier_of_ids_by_snap1():
    stack = [layers.Embedding(5, 2, mask_zero=True), rb.layers.GRU(3), layers.Dense(3, "softmax")]
    model = randomised(rb.Sequential([keras.Input((None,), dtype="int32"), *stack]))
    loss = "sparse_categorical_crossentropy"
    learners = pair(model, optimizers.SGD(0.1), loss, "snap1", update_every=4)
    random = np.random.default_rng(0)
    for length in 5, 1, 9, 530, 3:
        assert_alike(
            learners, "learn", random.integers(0, 5, (2, length)), random.integers(0, 3, 2)
        )
    assert_alike(learners, "learn", [[1], [5]], [0, 1])
    assert_alike(learners, "learn", [[1], [2]], [0, 3])


@pytest.mark.slow
def test_a_learner_with_a_stride_and_a_warm_up():
    learners = pair(model_on("unpadded"), optimizers.SGD(0.05))
    x, y = normal(1, 60, 4), normal(1, 20, 2)
    for start, stop in (0, 1), (1, 2), (2, 20):
        assert_alike(learners, "learn", x[:, 3 * start : 3 * stop], y[:, start:stop])


@pytest.mark.slow
def test_wrong_code_is_never_used(monkeypatch):
    monkeypatch.setitem(syntax._FLOAT32, "Tanh", "rb_sigmoid({0})")
    model = small_model()
    with pytest.raises(rb.export.ExportError, match="differs from Keras"):
        rb.Stream(model, native=True)
    learner, _ = pair(model)
    before = model.get_weights()
    with pytest.raises(rb.export.ExportError, match="learn as TensorFlow does"):
        learner.learn(normal(1, 2, 2), normal(1, 2, 1))
    assert_equal(model.get_weights(), before)


def test_the_code_is_never_given_too_few_bytes(stream):
    stream(normal(1, 1, 2))
    state = stream._position.state
    with pytest.raises(TypeError, match="8 bytes for each hop"):
        state.code(state.buffer, 2, bytes(8), bytes(2))


def test_what_c_does_not_cover_is_refused_at_once(monkeypatch):
    with pytest.raises(ValueError, match="A native learner does not cover truncated BPTT"):
        pair(small_model(), gradient=rb.BPTT(truncate=4))
    noisy = [keras.Input((None, 2)), layers.Dropout(0.5), rb.layers.SRN(1, **SEQUENCES)]
    with pytest.raises(ValueError, match="no random numbers"):
        pair(rb.Sequential(noisy))
    monkeypatch.setattr(limits, "MAX_C_STATE_BYTES", 100)
    with pytest.raises(ValueError, match="of state for C code"):
        pair(small_model())[0].learn(normal(1, 1, 2), normal(1, 1, 1))
    with pytest.raises(ValueError, match="native"):
        rb.Stream(small_model(), native="yes")
    model = small_model()
    monkeypatch.setattr(shutil, "which", lambda name: None)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match="extra `native`"):
        rb.Stream(model, native=True)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads the process's memory map.")
def test_the_code_is_unloaded_with_its_last_stream():
    def count():
        gc.collect()
        return Path("/proc/self/maps").read_text().count("step.so")

    model = small_model()
    model.set_weights([w / 3 for w in model.get_weights()])
    before = count()
    first, second = rb.Stream(model, native=True), rb.Stream(model, native=True)
    del first
    assert count() > before
    assert_close(second(normal(1, 3, 2)), model(normal(1, 3, 2)))
    del second
    assert count() == before


@pytest.mark.slow
def test_a_subclass_and_a_plant_model_stream():
    class Tagger(rb.Model):
        def __init__(self):
            super().__init__()
            self.recurrent, self.head = rb.layers.LRU(3, **SEQUENCES), layers.Dense(2, "softmax")

        def call(self, x):
            return self.head(self.recurrent(x))

    x, tagger = normal(2, 6, 1), Tagger()
    tagger(x)
    u = np.random.default_rng(0).uniform(-1, 1, 200)
    plant = rb.models.NARX(input_delays=[1], output_delays=2, hidden_units=2)
    plant.identify(u, np.convolve(u, [0, 1, 0.5])[:200], iterations=3, verbose=False)
    for model in randomised(tagger), plant:
        stream = rb.Stream(model, native=True)
        assert_close(np.hstack([stream(x[:, :2]), stream(x[:, 2:])]), model(x))
    assert_close(pickle.loads(pickle.dumps(stream))(x), stream(x))


@pytest.mark.slow
def test_changes_to_a_layer_within_a_window_are_followed_alike():
    stack = [keras.Input((None, 2)), rb.layers.SRN(2, **SEQUENCES), layers.Dense(1)]
    learners = pair(randomised(rb.Sequential(stack)), optimizers.SGD(0.1), update_every=3)
    x, y = normal(1, 32, 2), normal(1, 32, 1)
    assert_alike(learners, "learn", x[:, :2], y[:, :2])
    for learner in learners:
        learner.model.layers[-1].activation = keras.activations.tanh
    assert_alike(learners, "learn", x[:, 2:], y[:, 2:])


@pytest.mark.slow
def test_an_output_has_the_dtype_that_the_model_computes():
    classes = layers.Lambda(lambda x: tf.argmax(x, -1, tf.int32), output_shape=(None,))
    classes.per_step = True
    model, x = rb.Sequential([keras.Input((None, 3)), classes]), normal(2, 4, 3)
    assert_close(rb.Stream(model, native=True)(x), rb.Stream(model)(x))
