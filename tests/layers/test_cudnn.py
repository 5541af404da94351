"""The way to cuDNN, forced on a CPU. All but the one operation is the code that a GPU runs."""

from importlib import import_module

import keras
import numpy as np
import pytest
import tensorflow as tf
from reference.cudnn import cudnn_rnn
from reference.tools import MASK, assert_close, hide, normal, randomise

import keras_rnnbook as rb
from keras_rnnbook.engines import cudnn

L = rb.layers
BOTH = {"return_sequences": True, "return_state": True}


@pytest.fixture
def calls(monkeypatch):
    """Lets Keras see a GPU, and lists the widths of the states that cuDNN gets."""
    calls = []

    def operation(**arguments):
        if arguments["input"].shape[:2] != cudnn._TRIAL_MASK.shape:
            calls.append(arguments["input_h"].shape[2])
        return cudnn_rnn(**arguments)

    backend = import_module("keras.src.backend.tensorflow.rnn")
    monkeypatch.setattr(backend, "_is_gpu_available", lambda: True)
    # Keras orders a GRU's gates for cuDNN only in a build for CUDA.
    build = {"is_cuda_build": True, "is_rocm_build": False}
    monkeypatch.setattr(tf.sysconfig, "get_build_info", lambda: build)
    monkeypatch.setattr(tf.raw_ops, "CudnnRNNV3", operation)
    return calls


def derivatives(layer, x, state, mask=None):
    with tf.GradientTape() as tape:
        tape.watch([x, state])
        ys = layer(x, initial_state=state, mask=mask)
        loss = sum(tf.reduce_sum(tf.sin(y)) for y in ys)
    gradients = tape.gradient(loss, [x, state, [w.value for w in layer.weights]])
    return ys, keras.tree.map_structure(tf.convert_to_tensor, gradients)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(("kind", "backwards"), [("LSTM", False), ("GRU", True)])
def test_any_mask_gives_the_results_and_gradients_of_stock_keras(calls, kind, backwards):
    options = BOTH | {"go_backwards": backwards}
    ours = randomise(getattr(L, kind)(3, use_cudnn=True, **options), 2)
    stock = randomise(getattr(keras.layers, kind)(3, use_cudnn=False, **options), 2)
    x = normal(5, 7, 2)
    state = [tf.constant(normal(5, 3, seed=i)) for i in range(2 if kind == "LSTM" else 1)]
    for mask in (None, tf.constant(MASK)):
        hidden = x if mask is None else hide(x)
        expected = derivatives(stock, tf.constant(x), state, mask)
        assert_close(derivatives(ours, tf.constant(hidden), state, mask), expected, 1e-9)
    assert calls == [3, 3]


@pytest.mark.slow
def test_fit_on_padded_batches_learns_what_the_loop_learns(calls):
    lengths = [3, 9, 6, 12, 5]
    x, y = ([normal(n, width) for n in lengths] for width in (2, 1))
    x[1][2:4] = np.nan

    def fitted(use_cudnn):
        options = {"return_sequences": True, "use_cudnn": use_cudnn}
        both = L.Bidirectional(L.GRU(2, **options))
        layers = [L.MaskNaN(), L.LSTM(3, dropout=0.3, seed=1, **options), both]
        model = randomise(rb.Sequential([keras.Input((None, 2)), *layers, keras.layers.Dense(1)]))
        model.compile(keras.optimizers.SGD(0.5), "mse")
        model.fit(rb.batches(x, y, 2, shuffle=False), verbose=0)
        return model.get_weights()

    expected = fitted(False)
    assert not calls
    assert_close(fitted(True), expected)
    assert calls[:3] == [3, 2, 2]


@pytest.mark.parametrize("shape", [(2, 0, 2), (0, 3, 2)])
def test_an_empty_input_does_not_reach_cudnn_as_one(calls, shape):
    layer = randomise(L.GRU(3, use_cudnn=True, **BOTH), 2)
    state = normal(shape[0], 3, dtype="float32")
    outputs, final = layer(np.zeros(shape, "float32"), state, np.ones(shape[:2], bool))
    assert calls == [3]
    assert outputs.shape == (*shape[:2], 3)
    assert_close(final, state)


class OwnCell(rb.cells.GRUCell):
    pass


def uses_cudnn(model, step="predict_step", shape=(8, 6, 2), **options):
    """Whether a trace of the step calls cuDNN, whose stand-in alone has an assertion."""
    traced = tf.function(getattr(model, step), autograph=False, **options)
    graph = traced.get_concrete_function(tf.TensorSpec(shape)).graph
    return any("assert_positive" in operation.name for operation in graph.get_operations())


def model_of(layer):
    return rb.Sequential([keras.Input((None, 2)), layer])


@pytest.mark.parametrize(
    "make",
    [
        lambda: L.LSTM(3, use_cudnn=False),
        lambda: L.LSTM(3, "relu", use_cudnn=True),
        lambda: L.LSTM(3, use_bias=False, use_cudnn=True),
        lambda: L.LSTM(3, recurrent_dropout=0.1, use_cudnn=True),
        lambda: L.LSTM(3, unroll=True, use_cudnn=True),
        lambda: L.LSTM(3, layer_norm=True, use_cudnn=True),
        lambda: L.LSTM(3, proj_size=2, use_cudnn=True),
        lambda: L.LSTM(3, dtype="mixed_bfloat16", use_cudnn=True),
        lambda: L.GRU(3, reset_after=False, use_cudnn=True),
        lambda: L.SRN(3, use_cudnn=True),
        lambda: L.RNN(OwnCell(3)),
    ],
)
def test_a_layer_that_cudnn_cannot_run_takes_the_loop(calls, make):
    model = model_of(make())
    model.compile(jit_compile=False)
    assert not uses_cudnn(model)


def test_cudnn_stays_out_of_xla_files_and_second_derivatives(calls):
    model = randomise(model_of(L.GRU(3, use_cudnn=True)))
    assert uses_cudnn(model)
    assert not uses_cudnn(model, jit_compile=True)
    assert not uses_cudnn(model, "__call__")  # This is how Keras's `export` traces.
    calls.clear()
    with tf.GradientTape(), tf.GradientTape():
        model(normal(2, 3, 2))
    assert not calls


def test_auto_takes_the_loop_only_where_that_is_compiled_and_faster(calls):
    assert uses_cudnn(model_of(L.GRU(3)))
    assert uses_cudnn(model_of(L.GRU(256, use_cudnn=True)))
    wide = model_of(L.GRU(256))
    assert not uses_cudnn(wide)
    wide.compile(jit_compile=False)
    assert uses_cudnn(wide)


@pytest.mark.parametrize("fault", ["outputs", "gradients", "error"])
def test_a_faulty_cudnn_is_found_at_its_first_use(calls, monkeypatch, fault):
    def faulty(params, **arguments):
        if fault == "error":
            raise tf.errors.InternalError(None, None, "no library")
        if fault == "outputs":
            return cudnn_rnn(params=tf.reverse(params, [0]), **arguments)
        return cudnn_rnn(params=2 * params - tf.stop_gradient(params), **arguments)

    monkeypatch.setattr(tf.raw_ops, "CudnnRNNV3", faulty)
    x = normal(2, 5, 2)
    with pytest.warns(UserWarning, match="runs without it"):
        actual = randomise(L.LSTM(3, use_cudnn=True), 2)(x)
    assert_close(actual, randomise(keras.layers.LSTM(3, use_cudnn=False), 2)(x))


def test_convert_keeps_the_choice():
    both = keras.layers.Bidirectional(keras.layers.GRU(2))
    both.forward_layer.use_cudnn = False
    first = keras.layers.LSTM(2, use_cudnn=False, return_sequences=True)
    first, both = rb.convert(keras.Sequential([keras.Input((None, 2)), first, both])).layers
    choices = [layer.use_cudnn for layer in (first, both.forward_layer, both.backward_layer)]
    assert choices == [False, False, "auto"]


def test_an_unknown_value_is_refused():
    with pytest.raises(ValueError, match="use_cudnn"):
        L.GRU(3, use_cudnn="yes")
