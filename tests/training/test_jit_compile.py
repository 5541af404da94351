"""What each value of `jit_compile` hands to XLA."""

import platform

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.config import disable_op_determinism
from training.support import assert_close, chain, normal

import keras_rnnbook as rb
from keras_rnnbook import _compat
from keras_rnnbook.ops import device

X, Y = normal(2, 5, 2), normal(2, 5, 1)


class Subclassed(rb.Model):
    def __init__(self):
        super().__init__()
        self.srn = rb.layers.SRN(1, return_sequences=True)

    def call(self, x):
        return self.srn(x)


def srn():
    return rb.layers.SRN(1, return_sequences=True)


MODELS = {
    "ours": lambda: chain(srn()),
    "ours, of fixed length": lambda: chain(srn(), shape=(5, 2)),
    "ours, not built": lambda: rb.Sequential([srn()]),
    "subclassed": Subclassed,
}


@pytest.fixture
def compiled(monkeypatch):
    """The names of the functions that are traced for XLA."""
    names, function = [], _compat.function

    def spy(body, **options):
        def noted(*args):
            names.extend([getattr(body, "__name__", "step")] * bool(options.get("jit_compile")))
            return body(*args)

        return function(noted, **options)

    for module in (_compat, _compat.dispatch, _compat.trainer):
        monkeypatch.setattr(module, "function", spy)
    return names


@pytest.fixture
def gpu_listed(monkeypatch):
    """Keras compiles the whole step wherever it finds a GPU."""
    card = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda *_: [card])


@pytest.mark.slow_after(1)
@pytest.mark.usefixtures("gpu_listed")
@pytest.mark.parametrize("kind", MODELS)
def test_auto_compiles_the_loops_and_not_the_step_even_beside_a_gpu(compiled, kind):
    model = MODELS[kind]()
    model.compile("sgd", "mse")
    model.train_on_batch(X, Y)
    assert not model.jit_compile
    assert set(compiled) == {"forward", "backward"}


@pytest.mark.usefixtures("gpu_listed")
def test_an_uncompiled_model_does_not_compile_its_step_beside_a_gpu():
    assert not MODELS["ours"]().jit_compile


@pytest.mark.slow_after(1)
@pytest.mark.filterwarnings("ignore:.*does not support masking")
@pytest.mark.parametrize(
    ("jit_compile", "gpu"), [("auto", True), (False, True), ("auto", False), (True, False)]
)
def test_a_plain_keras_model_is_left_to_keras_and_gives_the_stock_numbers(
    request, monkeypatch, jit_compile, gpu
):
    def padded(steps):
        x = normal(2, steps, 2)
        x[0, 3:] = 0
        return x, normal(2, 3)

    def build(recurrent):
        return keras.Sequential([keras.Input((None, 2)), keras.layers.Masking(), recurrent])

    stock, model = build(keras.layers.SimpleRNN(3)), build(rb.layers.SRN(3))
    model.set_weights(stock.get_weights())
    stock.compile(keras.optimizers.SGD(0.5), "mse", run_eagerly=True)
    if gpu:
        request.getfixturevalue("gpu_listed")
        monkeypatch.setattr(device, "has_gpu", lambda: True)  # The loop then takes its GPU form.
    model.compile(keras.optimizers.SGD(0.5), "mse", jit_compile=jit_compile)
    assert model.jit_compile == (gpu if jit_compile == "auto" else jit_compile)

    for steps in 5, 11:  # The second length is traced as unknown.
        x, y = padded(steps)
        stock.train_on_batch(x, y)
        model.train_on_batch(x, y)
        assert_close(model.get_weights(), stock.get_weights(), 1e-5)
        assert_close(model.predict_on_batch(x), stock(x), 1e-5)


@pytest.mark.parametrize("kind", ["ours", "subclassed"])
def test_false_compiles_nothing(compiled, kind):
    model = MODELS[kind]()
    model(X[:, :1])  # To build a subclass Keras traces it, and runs nothing.
    model.compile("sgd", "mse", jit_compile=False)
    model.fit(X, Y, validation_data=(X, Y), verbose=0)
    model.predict(X, verbose=0)
    model(X)
    assert not compiled


@pytest.mark.slow
def test_false_holds_for_rtrl_streams_and_learners_and_gives_the_same_numbers(compiled):
    def used(jit_compile):
        model = MODELS["ours"]()
        model.compile("sgd", "mse", gradient="rtrl", jit_compile=jit_compile)
        model.train_on_batch(X, Y)
        return [rb.OnlineLearner(model).learn(X, Y), rb.Stream(model)(X), *model.get_weights()]

    plain = used(False)
    assert not compiled
    assert_close(plain, used("auto"), 1e-5)
    assert compiled


@pytest.mark.parametrize("jit_compile", [False, "auto"])
def test_a_saved_model_keeps_the_choice(compiled, tmp_path, jit_compile):
    model = MODELS["ours"]()
    model.compile("sgd", "mse", jit_compile=jit_compile)
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    assert np.isfinite(loaded.train_on_batch(X, Y))
    assert bool(compiled) == (jit_compile == "auto")


def test_the_train_step_is_traced_once():
    class Counting(rb.Sequential):
        def train_step(self, data):
            traces.append(None)
            return super().train_step(data)

    traces, model = [], Counting([keras.Input((None, 2)), srn()])
    model.compile("adam", "mse", metrics=["mae"])
    model.fit(X, Y, batch_size=1, epochs=2, verbose=0)
    assert len(traces) == 1
    assert int(model.optimizer.iterations) == 4


@pytest.fixture(params=["determinism", "an Apple GPU"])
def unsupported(request, monkeypatch):
    if request.param == "determinism":
        tf.config.experimental.enable_op_determinism()
        request.addfinalizer(disable_op_determinism)
    else:
        card = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
        monkeypatch.setattr(platform, "system", lambda: "Darwin")
        monkeypatch.setattr(platform, "processor", lambda: "arm")
        monkeypatch.setattr(tf.config, "list_physical_devices", lambda *_: [card])


@pytest.mark.slow_after(1)
@pytest.mark.usefixtures("unsupported")
def test_nothing_is_compiled_where_keras_would_not_compile(compiled):
    model = MODELS["ours"]()
    expected = model(X)
    assert_close(rb.Stream(model)(X), expected, 1e-6)
    for gradient in "bptt", "rtrl":
        model.compile("sgd", "mse", gradient=gradient)
        model.train_on_batch(X, Y)
    rb.OnlineLearner(model).learn(X, Y)
    assert not compiled


@pytest.mark.slow
@pytest.mark.parametrize("unsupported", ["determinism"], indirect=True)
@pytest.mark.parametrize("kind", ["NARX", "StateSpace"])
def test_a_plant_is_identified_without_xla(compiled, unsupported, kind):
    u = normal(200)
    y = np.convolve(u, [0, *0.5 ** np.arange(30)])[:200]
    model = rb.models.NARX(1, 1, ()) if kind == "NARX" else rb.models.StateSpace(1, ())
    model.identify(u, y, verbose=False)
    assert_close(np.ravel(model.simulate(u, y[:5]))[10:], y[10:], 0.05)
    assert not compiled
