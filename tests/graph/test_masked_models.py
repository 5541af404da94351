"""Padding changes nothing in models of every make, in training and in streams."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as K
from keras import ops
from reference.padded import (
    KEEPING,
    MASK,
    RESIZING,
    SEQ,
    SUMMARIES,
    Centring,
    assert_padding_changes_nothing,
    model_of,
    read_out,
    valid_rows,
    without_masker,
)
from reference.tools import assert_close, hide, normal, randomise, streamed

import keras_rnnbook as rb
from keras_rnnbook.engines import StaticUnrollPolicy, use_policy

R, PARTS = rb.layers, KEEPING | RESIZING | SUMMARIES
X = normal(*MASK.shape, 3, dtype="float32")
IDS = np.random.default_rng(0).integers(1, 7, MASK.shape).astype("int32")
# Padding and holes in whole pairs of steps. The first row ends within one.
PAIRS = np.repeat([[1, 1, 1, 1, 1, 0, 0], [0, 0, 1, 1, 1, 1, 1], [1, 0, 1, 1, 0, 1, 1]], 2, 1) > 0

pytestmark = pytest.mark.filterwarnings("ignore:Layer .* does not support masking")


class Recogniser(rb.Model):
    def __init__(self, middle):
        super().__init__()
        self.masker, self.middle = R.MaskNaN(), middle
        self.conv, self.top = K.Conv1D(4, 3, strides=2, padding="same"), read_out()

    def call(self, x):
        return self.top(self.middle(self.conv(self.masker(x))))

    def alone(self, x):
        return self.top(self.middle(self.conv(x)))


@pytest.mark.parametrize("middle", [ops.tanh, lambda h: h - tf.reduce_mean(h, 1, keepdims=True)])
def test_a_subclassed_model(middle):
    model = Recogniser(middle)
    model(hide(X, MASK))
    assert_padding_changes_nothing(randomise(model), model.alone)


def test_a_subclassed_model_on_ids():
    class Reader(rb.Model):
        def __init__(self):
            super().__init__()
            self.table, self.conv = K.Embedding(7, 3, mask_zero=True), K.Conv1D(2, 3)

        def call(self, ids):
            return {"largest": tf.reduce_max(self.conv(self.table(ids)), axis=1)}

    model = Reader()
    expected = [
        model.call(tf.constant(row[valid][None]))["largest"][0]
        for row, valid in zip(IDS, MASK, strict=True)
    ]
    assert_close(list(model(IDS * MASK)["largest"]), expected)
    with pytest.raises(ValueError, match=r"lie in \[0, 7\)"):
        model(-IDS)


def test_a_layer_that_makes_its_own_mask():
    class Tokens(K.Layer):
        def __init__(self):
            super().__init__()
            self.words, self.places = K.Embedding(7, 3), K.Embedding(17, 3)

        def call(self, ids):
            return self.words(ids) + self.places(tf.range(tf.shape(ids)[1]))

        def compute_mask(self, ids, mask=None):
            return ops.not_equal(ids, 0)

    ids = keras.Input((None,), dtype="int32")
    model = randomise(rb.Model(ids, read_out()(K.Conv1D(3, 2)(Tokens()(ids)))))
    assert_padding_changes_nothing(model, x=IDS, padded=IDS * MASK)


def test_an_unmasked_input_takes_the_mask_of_the_one_that_it_joins():
    ids, extra = keras.Input((None,), dtype="int32"), keras.Input((None, 3))
    parts = [K.Embedding(7, 3, mask_zero=True)(ids), K.Conv1D(2, 3, padding="same")(extra)]
    model = randomise(rb.Model([ids, extra], read_out()(K.Concatenate()(parts))))
    stock = keras.Model(model.inputs, model.outputs[0])
    assert_padding_changes_nothing(model, stock, [IDS, X], [IDS * MASK, hide(X, MASK)])


@pytest.mark.parametrize("front", ["dense", "centred stride", "own frames", "gru"])
def test_a_masker_after_the_front_end(front):
    x = keras.Input((None, 3))
    model = rb.Model(x, read_out()(R.MaskNaN()(PARTS[front](x))))
    assert_padding_changes_nothing(randomise(model))


def test_a_masker_after_a_layer_that_fills_gaps_finds_none():
    x = keras.Input((None, 3))
    model = rb.Model(x, read_out()(R.MaskNaN()(K.Conv1D(2, 2)(ops.nan_to_num(x)))))
    assert_close(randomise(model)(hide(X, MASK)), model(X * MASK[..., None]))


def test_a_mask_that_is_passed_to_the_call():
    model = randomise(
        rb.Sequential([keras.Input((None, 3)), K.Conv1D(2, 3, strides=2), read_out()])
    )
    assert_padding_changes_nothing(model, run=lambda x: model(x, mask=MASK))


def test_a_model_of_one_length_gives_what_keras_gives():
    layers = [K.Embedding(7, 3, mask_zero=True), K.Conv1D(2, 3), K.Flatten(), K.Dense(2)]
    stock = randomise(keras.Sequential([keras.Input((17,), dtype="int32"), *layers]))
    assert_close(rb.Model(stock.inputs, stock.outputs[0])(IDS * MASK), stock(IDS * MASK))


def test_batch_statistics_and_activity_penalties_leave_padding_out():
    def parts(h):
        return K.BatchNormalization()(K.Conv1D(4, 3, strides=2, activity_regularizer="l2")(h))

    model, rows = model_of(parts), MASK[[0, 2]]  # Both have 11 steps.
    stock = without_masker(model)
    expected = stock(X[:2][rows].reshape(2, 11, 3), training=True), stock.losses
    found = tf.stack(valid_rows(model(hide(X[:2], rows), training=True))), model.losses
    assert_close(found, expected)


def test_what_cannot_leave_padding_out_is_named():
    class Penalised(K.Layer):
        def call(self, x):
            self.add_loss(tf.reduce_mean(x**2))
            return x

    with pytest.raises(ValueError, match="Penalised 'culprit'"):
        model_of(Penalised(name="culprit"))(X)
    with pytest.raises(ValueError, match="Permute 'turn'"):
        model_of(K.Permute((2, 1), name="turn"), lambda h: ops.mean(h, axis=-1))(X)
    model = model_of(Centring(name="centring"))
    model.compile("sgd", "mse", jit_compile=True)
    with pytest.raises(ValueError, match="Centring 'centring'"):
        model.predict(X, verbose=0)


def change_by_a_step(model, x, y, **options):
    before = model.get_weights()
    model.compile(keras.optimizers.SGD(1.0), keras.losses.MeanSquaredError("sum"), **options)
    loss = model.train_on_batch(x, y)
    change = [new - old for new, old in zip(model.get_weights(), before, strict=True)]
    model.set_weights(before)
    return [np.float32(loss), *change]


@pytest.fixture(scope="module")
def padded_fit():
    """A model, a padded batch, and the sum of the steps that its sequences give alone."""
    names = "causal convolution", "causal stride", "logarithm", "gru"
    model, mask = model_of(*map(PARTS.get, names)), PAIRS.copy()
    mask[0, 9] = False
    x, y = X[:3, :14], normal(3, 7, 4, dtype="float32")
    stock = without_masker(model)
    with use_policy(StaticUnrollPolicy()):
        steps = [
            change_by_a_step(stock, x[i, valid][None], y[i, valid[::2]][None], run_eagerly=True)
            for i, valid in enumerate(mask)
        ]
    return model, hide(x, mask), y, [sum(parts) for parts in zip(*steps, strict=True)]


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    "options",
    [{}, {"gradient": rb.BPTT(truncate=14)}, {"jit_compile": True}, {"gradient": "rtrl"}],
    ids=str,
)
def test_fit_on_a_padded_batch_is_fit_on_its_sequences(options, padded_fit):
    model, x, y, expected = padded_fit
    assert_close(change_by_a_step(model, x, y, **options), expected, 1e-3)


@pytest.mark.parametrize(
    "name", ["keras.ops", "logarithm", "sum of branches", "causal convolution", "time distributed"]
)
def test_a_stream_gives_the_whole_call_also_at_masked_steps(name):
    middle = PARTS["gru"] if name == "logarithm" else R.TDNN(4, 1)
    model = model_of(PARTS[name], middle, PARTS[name])
    assert_close(streamed(rb.Stream(model), hide(X, MASK), [1, 6, 7]), model(hide(X, MASK)))


def test_a_strided_stream_skips_whole_hops_and_refuses_a_split_one():
    model = model_of(PARTS["valid convolution"], PARTS["maximum"], PARTS["lstm"])
    stream, x = rb.Stream(model), hide(X[:3, :14], PAIRS)
    found = [stream(chunk) for chunk in np.split(x, [2, 8], axis=1)][-1]
    assert_close(
        found,
        np.concatenate([without_masker(model)(r[m][None]) for r, m in zip(x, PAIRS, strict=True)]),
    )
    before = stream.state
    with pytest.raises(ValueError, match=r"whole hops of 2 steps .* Conv1D"):
        stream(x[:, 1:5])
    assert_close(stream.state, before, 0)
    model.compile("sgd", "mse", gradient=rb.BPTT(truncate=4))
    with pytest.raises(tf.errors.InvalidArgumentError, match="whole hops of 2 steps"):
        model.train_on_batch(x[:, 1:], np.ones((3, 2)))


def test_infinity_as_the_padding_value():
    model = rb.Sequential([keras.Input((None, 3)), K.Masking(np.inf), read_out()])
    x = np.where(MASK[..., None], X, np.inf)
    assert_close(streamed(rb.Stream(randomise(model)), x, [3]), model(x))


def test_a_padding_value_that_half_precision_would_round():
    low = {"dtype": "mixed_bfloat16"}
    model = rb.Sequential(
        [keras.Input((None, 3)), K.Masking(-999.0, **low), R.SRN(2, **SEQ, **low)]
    )
    np.testing.assert_array_equal(model(np.where(MASK[..., None], X, -999))._keras_mask, MASK)


@pytest.mark.parametrize("way", ["call", "xla", "rtrl", "stream"])
def test_an_unknown_id_in_a_column(way):
    x = keras.Input((None, 2))
    model = rb.Model(
        x, R.SRN(2, **SEQ)(K.Concatenate()([K.Embedding(7, 3)(x[..., 0]), x[..., 1:]]))
    )
    model.compile(
        "sgd", "mse", jit_compile=way == "xla", gradient="rtrl" if way == "rtrl" else "bptt"
    )
    run = {"call": model, "stream": rb.Stream(model)}.get(way, lambda x: model.train_on_batch(x, x))
    for wrong in -1, 7:
        with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=r"\[0, 7\)"):
            run(np.float32([[[1, 0.5], [wrong, 0.5]]]))


def test_the_layers_of_a_stock_model_are_left_as_they_are():
    layers = [K.Masking(), K.TimeDistributed(K.Dense(3)), K.Softmax(activity_regularizer="l1")]
    stock = keras.Sequential([keras.Input((17, 3)), *layers])
    before = [dict(vars(layer)) for layer in layers]
    rb.Model(stock.inputs, stock.outputs[0])(X)
    for layer, old in zip(layers, before, strict=True):
        assert vars(layer).keys() == old.keys() and layer.call == old.get("call", layer.call)
        assert layer.supports_masking == old["_supports_masking"]


class Block(K.Layer):
    """Its `call` cannot be traced."""

    def __init__(self, conv):
        super().__init__()
        self.conv, self.norm = conv, K.BatchNormalization()

    def call(self, x, training=False):
        return tf.nn.tanh(self.norm(tf.sin(self.conv(x)), training=training))


@pytest.mark.parametrize("traced", [False, True])
def test_a_block_with_tensorflow_operations_and_batch_statistics(traced):
    model, rows = model_of(Block(K.Conv1D(4, 3, strides=2, padding="same"))), MASK[[0, 2]]
    expected = without_masker(model)(X[:2][rows].reshape(2, 11, 3), training=True)

    def valid_outputs(x):
        y = model(x, training=True)
        return y[y._keras_mask]

    specs = [tf.TensorSpec((None, None, 3))]
    run = tf.function(valid_outputs, specs, autograph=False) if traced else valid_outputs
    assert_close(run(hide(X[:2], rows)), tf.reshape(expected, [-1, 4]))


@pytest.mark.parametrize(
    "part",
    [
        lambda: Block(K.Conv1D(4, 2, dilation_rate=40, padding="causal")),
        lambda: K.Lambda(lambda z: z - tf.pad(z, [[0, 0], [48, 0], [0, 0]])[:, :-48]),
        lambda: K.Lambda(lambda z: z[:, :60]),
    ],
    ids=["dilation", "season", "first steps"],
)
def test_a_layer_that_reaches_far(part):
    assert_padding_changes_nothing(model_of(part()), mask=np.tile(MASK, 6))


@pytest.mark.parametrize("steps", [17, None])
def test_the_last_steps_may_be_flattened(steps):
    x = keras.Input((steps, 3))
    model = rb.Model(x, K.Reshape((9,))(R.MaskNaN()(x)[:, -3:]))
    assert_close(
        list(model(hide(X, MASK))), [x[m][-3:].ravel() for x, m in zip(X, MASK, strict=True)]
    )


def test_words_within_sentences():
    layers = K.Embedding(7, 3, mask_zero=True), K.Conv1D(2, 2), K.GlobalMaxPooling1D()
    encoder = keras.Sequential([keras.Input((None,), dtype="int32"), *layers])
    documents = keras.Input((None, None), dtype="int32")
    model = randomise(
        rb.Sequential(
            [documents, K.TimeDistributed(encoder), top := R.TDNN(2, 5, return_sequences=False)]
        )
    )
    sentences = np.stack([encoder(row[own][None])[0] for row, own in zip(IDS, MASK, strict=True)])
    padded = np.insert(IDS * MASK, [0, 2, 5], 0, axis=0)[None]
    assert_close([model(padded), model.predict(padded, verbose=0)], [top(sentences[None])] * 2)
    with pytest.raises(ValueError, match="lie in"):
        model(-padded)


def test_batch_statistics_for_each_step():
    model, rows = model_of(K.TimeDistributed(norm := K.BatchNormalization())), MASK[[0, 2]]
    expected = without_masker(model)(X[:2][rows].reshape(2, 11, 3), training=True)
    moved = norm.moving_mean.numpy()
    norm.moving_mean.assign(0 * moved)
    found = tf.stack(valid_rows(model(hide(X[:2], rows), training=True)))
    assert_close([found, norm.moving_mean], [expected, moved], 1e-4)


def test_masks_that_no_stock_masker_makes():
    class Scaled(K.Embedding):
        def call(self, ids):
            return 2 * super().call(ids)

    class Undeclared(K.Layer):
        def call(self, ids):
            y = tf.one_hot(ids, 7)
            y._keras_mask = ids > 0
            return y

    for first in Scaled(7, 3, mask_zero=True), Undeclared():
        ids = keras.Input((None,), dtype="int32")
        model = randomise(rb.Model(ids, read_out()(K.Conv1D(3, 2)(first(ids)))))
        assert_padding_changes_nothing(model, x=IDS, padded=IDS * MASK)


def test_a_model_that_pads_its_own_text_converts():
    text = keras.Input((), dtype="string")
    h = K.Embedding(9, 4, mask_zero=True)(K.TextVectorization(vocabulary=list("abc"))(text))
    stock = randomise(keras.Model(text, K.GRU(2)(K.Conv1D(2, 3, padding="same")(h))))
    found = rb.convert(stock)(tf.constant(["a b", "c a b a"]))
    assert_close(found[:1], stock(tf.constant(["a b"])))
