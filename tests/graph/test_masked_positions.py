"""Padding changes nothing where positions count: in slices, attention, and steps within steps."""

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from keras import layers as K
from keras import ops
from reference.padded import (
    MASK,
    WIDTH,
    Centring,
    Gated,
    assert_padding_changes_nothing,
    model_of,
    read_out,
)
from reference.tools import assert_close, hide, normal, randomise

import keras_rnnbook as rb

R = rb.layers
X = normal(*MASK.shape, 3, dtype="float32")
IDS = np.random.default_rng(0).integers(1, 7, MASK.shape).astype("int32")
SLICES = {
    "all but the last": lambda ids: ids[:, :-1],
    "all but the first": lambda ids: ids[:, 1:],
    "every other": lambda ids: ids[:, ::2],
    "with an axis": lambda ids: ops.expand_dims(ids, -1)[:, 1:-1, 0],
    "cropping": lambda ids: ops.cast(K.Cropping1D((2, 1))(ids[..., None])[..., 0], "int32"),
}
ATTENTION = {
    "causal": lambda h: K.MultiHeadAttention(2, 3)(h, K.Conv1D(3, 2)(h), use_causal_mask=True),
    "causal with keys": lambda h: K.GroupQueryAttention(2, 2, 1)(
        value=(v := K.MaxPooling1D(2)(h)), query=h, key=-v, use_causal_mask=True
    ),
    "causal product": lambda h: K.Attention()([h, K.Conv1D(WIDTH, 2)(h)], use_causal_mask=True),
    "sliding window": lambda h: K.MultiHeadAttention(2, 3, sliding_window=2)(h, h),
    "window and mask": lambda h: K.MultiHeadAttention(2, 3, sliding_window=3)(
        h, h, attention_mask=ops.ones_like(h[..., :1]) > 0
    ),
}

pytestmark = pytest.mark.filterwarnings("ignore:Layer .* does not support masking")


def stock(model):
    return keras.Model(model.input, model.output)


def on_ids(front):
    ids = keras.Input((None,), dtype="int32", name="ids")
    return randomise(rb.Model(ids, read_out()(K.Embedding(7, 3, mask_zero=True)(front(ids)))))


@pytest.mark.parametrize("name", SLICES)
def test_a_slice_before_the_masker(name):
    model = on_ids(SLICES[name])
    assert_padding_changes_nothing(model, stock(model), IDS, IDS * MASK)


def test_a_slice_before_the_masker_exports(tmp_path):
    sequences = on_ids(SLICES["all but the last"])
    model = rb.Model(sequences.input, K.GlobalAveragePooling1D()(sequences.output))
    session = onnxruntime.InferenceSession(rb.export.to_onnx(model, tmp_path / "m.onnx").path)
    alone = [stock(model)(row[own][None])[0] for row, own in zip(IDS, MASK, strict=True)]
    assert_close(session.run(None, {"ids": IDS * MASK})[0], np.stack(alone), 1e-4)


def test_equal_steps_are_no_padding_before_their_difference():
    x = keras.Input((None, 3))
    model = randomise(rb.Model(x, read_out()(K.Masking()(x[:, 1:] - x[:, :-1]))))
    repeated = np.repeat(X, 2, axis=1)
    assert_close(model(repeated), stock(model)(repeated))


def test_a_summary_before_the_masker():
    x = keras.Input((None, 3))
    model = randomise(rb.Model(x, read_out()(R.MaskNaN()(x - ops.mean(x, 1, keepdims=True)))))
    assert_padding_changes_nothing(model, stock(model))


@pytest.mark.parametrize("name", ATTENTION)
def test_attention_that_counts_positions(name):
    assert_padding_changes_nothing(model_of(ATTENTION[name]))


def test_attention_scores_stand_at_their_steps():
    def scores(h):
        attention = K.MultiHeadAttention(2, 3, sliding_window=2)
        return ops.mean(attention(h, h, return_attention_scores=True)[1], axis=1)

    model = model_of(scores)
    for found, row, own in zip(model.predict(hide(X, MASK), verbose=0), X, MASK, strict=True):
        assert_close(found[own][:, own], stock(model)(row[own][None])[0])


def test_work_along_attention_scores_is_refused():
    def peak(h):
        return ops.max(K.Attention(name="culprit")([h, h], return_attention_scores=True)[1], -1)

    with pytest.raises(ValueError, match="Attention 'culprit'"):
        model_of(peak)(X)


def on_words(sentence):
    ids = keras.Input((None, None), dtype="int32")
    embedding, top = K.Embedding(7, 3, mask_zero=True), R.TDNN(2, 5, return_sequences=False)
    return randomise(rb.Model(ids, top(sentence(embedding(ids))))), embedding, top


@pytest.mark.parametrize("kind", ["mean", "sum", "max"])
def test_a_reduction_over_the_words_of_a_sentence(kind):
    def sentence(words):
        return getattr(ops, kind)(K.Lambda(lambda x: tf.sin(x))(words + 1), axis=2)

    model, embedding, top = on_words(sentence)
    table = np.sin(embedding.get_weights()[0] + 1)
    rows = [getattr(np, kind)(table[row[own]], 0) for row, own in zip(IDS, MASK, strict=True)]
    padded = (IDS * MASK)[None]
    assert_close([model(padded), model.predict(padded, verbose=0)], [top(np.stack(rows)[None])] * 2)


@pytest.mark.parametrize(
    "sentence",
    [
        lambda words: ops.max(K.Conv2D(2, (1, 2), name="culprit")(words), 2),
        lambda words: K.Lambda(lambda x: tf.reduce_mean(x, 2), name="culprit")(words),
    ],
)
def test_other_work_on_words_takes_only_whole_sentences(sentence):
    model, *_ = on_words(sentence)
    assert_close(model(np.insert(IDS, 2, 0, axis=0)[None]), model(IDS[None]))
    with pytest.raises(ValueError, match="culprit"):
        model((IDS * MASK)[None])
    with pytest.raises(tf.errors.InvalidArgumentError, match="culprit"):
        model.predict((IDS * MASK)[None], verbose=0)


@pytest.mark.parametrize("kind", [Centring, Gated])
def test_a_users_layer_in_a_model_of_a_declared_length(kind):
    layers = [K.Dense(WIDTH), kind()]
    model = randomise(rb.Sequential([keras.Input(X.shape[1:]), R.MaskNaN(), *layers]))
    assert_padding_changes_nothing(model, lambda x: layers[1](layers[0](x)))


class Residual(K.Layer):
    def __init__(self):
        super().__init__()
        self.inner = keras.Sequential([K.Conv1D(3, 3, padding="same"), K.ReLU()])

    def call(self, x):
        return tf.nn.relu(x + self.inner(x))


@pytest.mark.parametrize(
    "middle", [lambda: K.Conv1D(2, 3), lambda: keras.Sequential([K.Conv1D(2, 3)]), Residual]
)
def test_a_model_without_an_input_takes_other_sizes_than_its_first(middle):
    layers = [middle(), read_out()]
    model = rb.Sequential([R.MaskNaN(), *layers])
    model(X[:1, :5])
    assert_padding_changes_nothing(randomise(model), lambda x: layers[1](layers[0](x)))


def test_such_a_model_trains_and_loads_as_one_with_an_input(tmp_path):
    def trained(*start):
        convolution = K.Conv1D(2, 3, activity_regularizer="l2")
        layers = convolution, K.BatchNormalization(), read_out(), K.GlobalAveragePooling1D()
        model = rb.Sequential([*start, R.MaskNaN(), *layers])
        model(X[:1, :5])
        randomise(model).compile("sgd", "mse")
        loss = model.train_on_batch(hide(X, MASK), X[:, 0, :2])
        model.save(tmp_path / "m.keras")
        return np.float32(loss), keras.saving.load_model(tmp_path / "m.keras")(hide(X, MASK))

    assert_close(trained(), trained(keras.Input((None, 3))))
