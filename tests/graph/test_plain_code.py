"""Plain code streams without a declaration, if its operations show that it may."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from reference.tools import MASK, assert_close, hide, in_chunks, normal, randomise, streamed
from training.support import exact_gradient, gradient

import keras_rnnbook as rb
from keras_rnnbook.layers import GRU, SRN, MaskNaN

X, Y = normal(5, 7, 2, dtype="float32"), normal(5, 7, 1, dtype="float32")
SEQ = {"return_sequences": True}


def model_of(body, kind=rb.Model, shape=(None, 2), dtype=None):
    x = keras.Input(shape, dtype=dtype, name="x")
    return randomise(kind(x, body(x)))


class Gate(keras.Layer):
    """Has weights of its own, and uses TensorFlow."""

    def build(self, shape):
        self.kernel = self.add_weight((shape[-1], 4))

    def call(self, x, scale=1.0):
        value, gate = tf.split(tf.tensordot(x, self.kernel, 1), 2, axis=-1)
        return scale * value * tf.sigmoid(gate)


class Start(keras.Layer):
    def build(self, shape):
        self.h = self.add_weight((1, 2))

    def call(self, x):
        return ops.tile(self.h, (ops.shape(x)[0], 1))


class DeclaredStart(Start):
    per_step = True


class Causal(layers.Conv1D):
    def __init__(self, filters, **kwargs):
        super().__init__(filters, 2, padding="causal", dilation_rate=2, **kwargs)


class Standardized(layers.Conv2D):
    def convolution_op(self, inputs, kernel):
        return super().convolution_op(inputs, kernel - ops.mean(kernel, (0, 1)))


class Scaled(layers.Dense):
    def call(self, x):
        return super().call(x) * ops.sum(self.bias)


class SetUp(layers.LSTM):
    def __init__(self, width, **kwargs):
        super().__init__(2 * width, **SEQ, **kwargs)

    def get_config(self):
        return {"width": self.units // 2, "name": self.name}


class Started(layers.GRU):
    def build(self, shape):
        super().build(shape)
        self.first = self.add_weight((1, self.units))

    def get_initial_state(self, batch_size):
        return [ops.repeat(self.first, batch_size, axis=0)]


class Doubled(layers.SimpleRNN):
    def call(self, sequences, initial_state=None, mask=None, training=False):
        return 2 * super().call(sequences**2, initial_state, mask, training)


STREAMS = {
    "lambda": lambda x: layers.Lambda(lambda v: tf.math.l2_normalize(v, -1))(x),
    "own_weights": lambda x: Gate()(x, scale=2.0),
    "two_sequences": lambda x: layers.Lambda(lambda v: v[0] * tf.tanh(v[1]))([x, x + 1]),
    "unlisted_operations": lambda x: ops.arcsinh(ops.floor_divide(x, 0.3)),
    "unlisted_layer": lambda x: ops.cast(layers.Discretization([-1.0, 0.5])(x), "float32"),
    "difference": lambda x: layers.Lambda(lambda v: v[:, 1:] - v[:, :-1])(x),
    "shift": lambda x: layers.Lambda(
        lambda v: ops.concatenate([ops.zeros_like(v[:, :1]), v[:, :-1]], 1)
    )(x),
    "repeat": lambda x: layers.Lambda(lambda v: ops.repeat(v, 2, axis=1))(x),
    "first_state": lambda x: SRN(2, **SEQ)(x, initial_state=Start()(x)),
    "declared_first_state": lambda x: SRN(2, **SEQ)(x, initial_state=DeclaredStart()(x)),
    "first_state_like_a_step": lambda x: SRN(2, **SEQ)(
        x, initial_state=layers.Dense(2)(layers.Lambda(lambda v: ops.ones_like(v[:, 0]))(x))
    ),
    "subclass_of_a_window": lambda x: Causal(2)(x),
    "subclass_with_a_hook": lambda x: Standardized(2, 2, dilation_rate=(2, 1))(x[..., None]),
    "subclass_with_a_call": lambda x: Scaled(2)(x),
    "subclass_of_lstm": lambda x: SetUp(1)(x),
    "subclass_with_a_first_state": lambda x: Started(2, **SEQ)(x),
    "subclass_around_a_loop": lambda x: Doubled(2, **SEQ)(x),
}


@pytest.mark.slow_after(8)
@pytest.mark.parametrize("name", STREAMS)
def test_plain_code_streams(name):
    model = model_of(STREAMS[name], keras.Model)
    assert_close(streamed(rb.Stream(model), X, [2, 4]), model(X))


class Windowed(keras.Layer):
    """Runs `body(x, kernel)`."""

    def __init__(self, body):
        super().__init__(name="it")
        self.body, self.kernel = body, self.add_weight((3, 2, 2))

    def call(self, x):
        return self.body(x, self.kernel)


def padded(x, before, after=0):
    return tf.pad(x, [[0, 0], [before, after], [0, 0]])


WINDOWS = {
    "causal": lambda x, w: tf.tanh(ops.conv(padded(x, 2), w)),
    "shift": lambda x, w: x @ w[0] + tf.exp(padded(x, 1)[:, :-1]),
    "shift_by_zeros": lambda x, w: x @ w[0] * tf.concat([tf.zeros_like(x[:, :1]), x[:, :-1]], 1),
    "cut_to_length": lambda x, w: x @ w[0] + padded(x, 2)[:, : tf.shape(x)[1]],
    "strided": lambda x, w: ops.conv(padded(x, 1), w, strides=2),
    "dilated": lambda x, w: ops.conv(padded(x, 4), w, dilation_rate=2) + x,
    "same": lambda x, w: ops.conv(x, w, padding="same") + 1,
    "two_in_a_row": lambda x, w: ops.max_pool(tf.tanh(ops.conv(x, w)), 2),
    "rare_look_ahead": lambda x, w: tf.where(x > 1, padded(x, 0, 1)[:, 1:], x @ w[0]),
    "repeated": lambda x, w: tf.repeat(ops.conv(padded(x, 2), w), 2, axis=1),
    "unstacked": lambda x, w: tf.reshape(x @ w[0], (tf.shape(x)[0], -1, 1)),
    "cropped": lambda x, w: (x @ w[0])[:, 2:-1:2],
}


@pytest.mark.slow_after(3)
@pytest.mark.parametrize("name", WINDOWS)
def test_a_window_of_one_s_own_streams(name):
    model = model_of(Windowed(WINDOWS[name]))
    stream = rb.Stream(model)
    assert_close(np.hstack([*in_chunks(stream, X, [1, 4]), stream.flush()]), model(X))


class Trimmed(layers.Conv1DTranspose):
    def call(self, x):
        return super().call(x)[:, : self.strides[0] - self.kernel_size[0]]


class Stage(keras.Layer):
    def __init__(self):
        super().__init__()
        self.down = layers.Conv1D(3, 3, strides=2, padding="causal")
        self.up = Trimmed(2, 5, strides=2)

    def call(self, x):
        return self.up(tf.nn.leaky_relu(self.down(x)))


def normalised(x, w):
    h = ops.conv(x, w, padding="same", dilation_rate=2) + w[0, 0]
    return ops.conv_transpose(h, tf.nn.l2_normalize(w, (0, 2)), 2, "same")


def spectrum(function):
    return lambda x: layers.Dense(2)(layers.Lambda(function)(x[..., 0]))


RATES = {
    "subclass": lambda x: Trimmed(2, 5, strides=3, activation="tanh")(x),
    "frames": spectrum(lambda v: tf.signal.frame(v, 6, 4)),
    "block": lambda x: Stage()(x),
    "normalised": lambda x: Windowed(normalised)(x),
    "constant_kernel": lambda x: ops.conv_transpose(x, normal(3, 2, 2, dtype="float32"), 2),
    "average": lambda x: layers.Lambda(lambda v: tf.nn.avg_pool1d(v, 3, 2, "VALID"))(x),
    "maximum": lambda x: layers.Lambda(lambda v: tf.nn.max_pool1d(v, 3, 1, "VALID"))(x),
    "frames_of_vectors": lambda x: layers.Lambda(lambda v: tf.signal.frame(v, 3, 2, axis=1))(x),
    "stft": spectrum(lambda v: tf.abs(tf.signal.stft(v, 14, 2))),
    "two_outputs": lambda x: ops.multiply(*ops.stft(x[..., 0], 4, 2, 4, center=False)),
}


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("name", RATES)
def test_code_that_changes_the_rate_streams(name):
    model, x = model_of(RATES[name]), normal(3, 20, 2, dtype="float32")
    stream = rb.Stream(model)
    assert_close(np.hstack([*in_chunks(stream, x, [4, 12]), stream.flush()]), model(x))


@pytest.mark.slow
def test_a_transposed_convolution_of_one_s_own_trains_and_exports(tmp_path):
    model = model_of(lambda x: SRN(1, **SEQ)(Windowed(normalised)(x)))
    y = normal(5, 14, 1, dtype="float32")
    assert_close(gradient(model, rb.RTRL(block=2), X, y)[0], exact_gradient(model, X, y)[0], 1e-4)
    assert rb.export.to_onnx(model, tmp_path / "m.onnx", streaming=True).error < 1e-5


@pytest.mark.parametrize("work", ["peek", "noise"])
def test_other_work_beside_a_transposed_convolution_is_refused(work):
    def body(x, w):
        return ops.conv_transpose(peek(x) if work == "peek" else x + tf.random.normal(()), w, 2)

    with pytest.raises(ValueError, match="'it'"):
        rb.Stream(model_of(Windowed(body)))


SUMMARIES = {
    "mean": lambda x, w: tf.tanh(tf.reduce_mean(x, 1) @ w[0]),
    "max": lambda x, w: tf.reduce_max(x[..., ::-1], (1, 2))[:, None] * w[0, 0],
    "last": lambda x, w: tf.tanh(x @ w[0])[:, -1],
}


@pytest.mark.parametrize("name", SUMMARIES)
def test_a_summary_of_one_s_own_is_its_value_so_far(name):
    model = model_of(Windowed(SUMMARIES[name]))
    assert_close(in_chunks(rb.Stream(model), X, [3]), [model(X[:, :3]), model(X)])


@pytest.mark.parametrize(
    "body",
    [
        lambda x, w: tf.reduce_mean(tf.minimum(x, 1e9), 1) @ w[0],
        lambda x, w: tf.where(x[:, -1] > 1e9, tf.reduce_max(x, 1), x[:, -1] @ w[0]),
        lambda x, w: tf.where(x > 1e9, x[:, -1][:, None], x @ w[0]),
    ],
    ids=["after_other_work", "two_statistics", "into_the_steps"],
)
def test_a_summary_that_a_stream_cannot_keep_is_refused(body):
    with pytest.raises(ValueError, match="'it'"):
        rb.Stream(model_of(Windowed(body)))


def test_padding_after_other_work_is_refused():
    """A stream would put `exp(0)` where the layer puts zero."""
    body = lambda x, w: tf.where(x > 1e9, padded(tf.exp(x), 1)[:, :-1], x @ w[0])  # noqa: E731
    with pytest.raises(ValueError, match=r"'it'.*Pad"):
        rb.Stream(model_of(Windowed(body)))


def peek(x):
    """Reads the next step, but only for values that no probe tries."""
    return ops.where(x > 1e9, ops.roll(x, -1, 1), x)


class Peeking(Gate):
    def call(self, x):
        return super().call(peek(x))


class PeekingHook(layers.Conv2D):
    def convolution_op(self, inputs, kernel):
        return super().convolution_op(peek(inputs), kernel)


class PeekingLoop(layers.GRU):
    def inner_loop(self, sequences, *args, **kwargs):
        return super().inner_loop(peek(sequences), *args, **kwargs)


class PeekingUnderAMask(Gate):
    def call(self, x, mask=None):
        return super().call(x if mask is None else peek(x))


class PeekingStart(Start):
    def call(self, x):
        return ops.where(x[:, -1] > 1e9, 0.0, super().call(x))


PEEKS = {
    "lambda": lambda x: layers.Lambda(peek, name="it")(x),
    "layer": lambda x: Peeking(name="it")(x),
    "activation": lambda x: layers.Dense(2, peek, name="it")(x),
    "activation_of_a_window": lambda x: Causal(2, activation=peek, name="it")(x),
    "hook": lambda x: PeekingHook(2, 2, name="it")(x[..., None]),
    "loop": lambda x: PeekingLoop(2, name="it", **SEQ)(x),
    "mask": lambda x: PeekingUnderAMask(name="it")(x),
    "first_state": lambda x: SRN(2)(x, initial_state=PeekingStart(name="it")(x)),
}


@pytest.mark.parametrize("name", PEEKS)
def test_code_that_reads_the_future_for_rare_values_is_refused(name):
    with pytest.raises(ValueError, match="'it'"):
        rb.Stream(model_of(PEEKS[name], keras.Model))


def test_code_that_reads_the_future_in_training_streams_but_does_not_train():
    class InTraining(Gate):
        def call(self, x, training=False):
            return super().call(peek(x) if training else x)

    model = model_of(InTraining(name="it"))
    assert_close(streamed(rb.Stream(model), X, [3]), model(X))
    with pytest.raises(ValueError, match=r"'it'.*training mode.*Roll"):
        model.compile("sgd", "mse", gradient=rb.BPTT(2))


def test_a_sequence_of_fixed_length_is_known_by_what_reads_it():
    expand = layers.Lambda(lambda v: v[..., None])
    model = model_of(lambda x: SRN(2, **SEQ)(expand(x)), shape=(7,))
    assert_close(streamed(rb.Stream(model), X[..., 0], [3]), model(X[..., 0]))


def test_plain_code_after_a_summary():
    model = model_of(lambda x: Gate()(layers.GlobalMaxPooling1D()(x)))
    assert_close(in_chunks(rb.Stream(model), X, [3])[-1], model(X))


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(layers, "ReversibleEmbedding"), reason="needs a newer Keras")
@pytest.mark.parametrize("mask_zero", [False, True])
def test_tied_embeddings(mask_zero, tmp_path):
    tied = layers.ReversibleEmbedding(6, 3, mask_zero=mask_zero)
    model = model_of(
        lambda x: tied(GRU(3, **SEQ)(tied(x)), reverse=True), shape=(None,), dtype="int32"
    )
    ids = (1 + np.arange(35).reshape(5, 7) % 5) * MASK
    assert_close(streamed(rb.Stream(model), ids, [3])[MASK], model(ids)[MASK])
    with pytest.raises(ValueError, match="6"):
        rb.Stream(model)(ids + 1)
    if not mask_zero:
        y = normal(5, 7, 6)
        assert_close(gradient(model, rb.BPTT(7), ids, y)[0], exact_gradient(model, ids, y)[0])
    assert rb.export.to_onnx(model, tmp_path / "m.onnx", streaming=True).error < 1e-5


def mixed(x):
    h = Causal(2, activity_regularizer="l2")(Gate()(MaskNaN()(x)))
    return SRN(1, **SEQ)(h, initial_state=layers.Dense(1)(Start()(h)))


@pytest.mark.slow
def test_plain_code_skips_padding_and_trains():
    model, x = model_of(mixed), hide(X)
    assert_close(streamed(rb.Stream(model), x, [1, 4])[MASK], model(x)[MASK])
    expected, _ = exact_gradient(model, x, Y)
    for method in rb.RTRL(block=2), rb.BPTT(truncate=7):
        assert_close(gradient(model, method, x, Y)[0], expected, 1e-4)


@pytest.mark.slow
def test_a_function_that_reads_another_layer_s_weight_follows_and_trains_it(tmp_path):
    head = layers.Dense(2)
    head.build((None, 2))

    def tied(x):
        return layers.Lambda(lambda v: v @ ops.transpose(head.kernel))(x)

    def last(x):
        return layers.Lambda(lambda v: v[:, -1] @ ops.transpose(head.kernel))(x)

    model = model_of(lambda x: head(SRN(2, **SEQ)(tied(x))))
    assert_close(gradient(model, rb.RTRL(block=2), X, X)[0], exact_gradient(model, X, X)[0])
    assert rb.export.to_onnx(model, tmp_path / "m.onnx", streaming=True).error < 1e-5
    with pytest.raises(ValueError, match="Lambda"):
        rb.Stream(model_of(lambda x: last(head(x))))


@pytest.mark.slow
def test_plain_code_exports(tmp_path):
    model = model_of(mixed)
    assert rb.export.to_onnx(model, tmp_path / "m.onnx", streaming=True).error < 1e-5
    assert_close(streamed(rb.Stream(model, native=True), X, [3]), model(X))


@keras.saving.register_keras_serializable("tests")
class Leaky(keras.Layer):
    """A cell whose `call` does not take the mode, though a layer within it does."""

    state_size = 2

    def build(self, shape):
        self.dense, self.dropout = layers.Dense(2, "tanh"), layers.Dropout(0.2)
        self.dense.build(shape)

    def call(self, inputs, states, **kwargs):
        h = states[0] / 2 + self.dropout(self.dense(inputs))
        return h, [h]


@pytest.mark.slow
def test_a_subclass_that_sets_a_layer_up_converts_and_saves(tmp_path):
    class Liquid(layers.RNN):
        def __init__(self, **kwargs):
            super().__init__(Leaky(), **SEQ, **kwargs)

    stock = model_of(lambda x: Liquid()(SetUp(1)(x)), keras.Model)
    rb.convert(stock).save(tmp_path / "m.keras")
    model = keras.saving.load_model(tmp_path / "m.keras")
    assert [type(layer) for layer in model.layers[1:]] == [rb.layers.LSTM, rb.layers.RNN]
    assert_close(streamed(rb.Stream(model), X, [3]), stock(X))
    assert rb.export.to_onnx(stock, tmp_path / "m.onnx", streaming=True).error < 1e-5
