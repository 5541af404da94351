import keras
import numpy as np
import pytest
import tensorflow as tf
from reference import networks
from reference.equations import softmax
from reference.tools import MASK, assert_close, hide, in_chunks, normal, randomise

import keras_rnnbook as rb
from keras_rnnbook.layers import GRU, TDNN, Bidirectional, Stacked
from keras_rnnbook.models import SequenceClassifier, SequenceTagger

X = normal(*MASK.shape, 2, dtype="float32")
IDS = np.random.default_rng(0).integers(1, 6, MASK.shape)
TAGS = np.random.default_rng(1).integers(0, 3, MASK.shape)
LOSS = "sparse_categorical_crossentropy"


def head(model, h):
    kernel, bias = model.get_layer("probabilities").get_weights()
    return softmax(h @ kernel + bias)


@pytest.mark.parametrize("pooling", ["last", "mean"])
def test_classifier_of_vectors_ignores_padding(pooling):
    layer = Bidirectional(TDNN(2, 1))
    model = randomise(SequenceClassifier(layer, 3, features=2, pooling=pooling, dropout=0.5))
    (h,) = networks.call(layer, X, MASK)
    if pooling == "mean":
        h = h.sum(1) / np.maximum(MASK.sum(1, keepdims=True), 1)
    assert_close(model(hide(X)), head(model, h))


def test_classifier_of_tokens_with_padding_streams_its_verdict_so_far():
    layer = TDNN(3, 2)
    model = SequenceClassifier(layer, 3, vocabulary_size=6, embedding_dim=2, pooling="mean")
    (h,) = networks.call(layer, randomise(model).get_weights()[0][IDS], MASK)
    mean = np.sum(h * MASK[..., None], 1) / np.maximum(MASK.sum(1, keepdims=True), 1)
    streamed = in_chunks(rb.Stream(model), IDS * MASK, [2, 3])[-1]
    assert_close([model(IDS * MASK), streamed], [head(model, mean)] * 2)


@pytest.fixture(scope="module")
def tagger():
    layer = Stacked([Bidirectional(TDNN(2, 1)), TDNN(3, 1)], name="body")
    model = randomise(SequenceTagger(layer, 3, vocabulary_size=6, embedding_dim=2))
    model.compile("sgd", LOSS, metrics=["accuracy"])
    return model


@pytest.mark.parametrize("filler", [0, -1, 99])
def test_taggers_loss_and_accuracy_ignore_padding(tagger, filler):
    (h,) = networks.call(tagger.get_layer("body"), tagger.get_weights()[0][IDS], MASK)
    p, tags = head(tagger, h)[MASK], TAGS[MASK]
    expected = [-np.log(p[range(len(p)), tags]).mean(), np.mean(p.argmax(1) == tags)]
    assert_close(tagger.evaluate(IDS * MASK, np.where(MASK, TAGS, filler), verbose=0), expected)


def test_taggers_accuracy_does_not_depend_on_batching_or_padding(tagger):
    words, tags = ([row[m] for row, m in zip(a, MASK, strict=True)] for a in (IDS, TAGS))
    expected = tagger.evaluate(IDS * MASK, TAGS, verbose=0)[1]
    assert_close(tagger.evaluate(rb.batches(words, tags, batch_size=1), verbose=0)[1], expected)


@pytest.mark.slow_after(4)
@pytest.mark.parametrize("wrong", [6, -1])
@pytest.mark.parametrize("method", ["predict_on_batch", "test_on_batch", "train_on_batch"])
def test_token_out_of_range_is_refused(tagger, method, wrong):
    ids, before = np.where(MASK, IDS, wrong), tagger.get_weights()
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=r"\[0, 6\)"):
        getattr(tagger, method)(*[ids, TAGS][: 1 if method == "predict_on_batch" else 2])
    assert_close(tagger.get_weights(), before, 0)


def test_saved_tagger_keeps_its_masks(tagger, tmp_path):
    tagger.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert type(loaded) is SequenceTagger
    assert_close(*(m.evaluate(IDS * MASK, TAGS, verbose=0) for m in (loaded, tagger)))


def test_saved_classifier_keeps_its_settings(tmp_path):
    frozen = TDNN(2, 1, trainable=False, dtype="float64")
    model = randomise(SequenceClassifier(frozen, 3, features=2, pooling="mean", name="own"))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert (loaded.name, len(loaded.trainable_weights)) == ("own", 2)
    assert_close(loaded(hide(X)), model(hide(X)), 1e-12)


@pytest.mark.slow
def test_classifier_learns_the_first_token_through_padding():
    random = np.random.default_rng(0)
    words = [random.integers(1, 4, random.integers(1, 6)) for _ in range(320)]
    labels = np.array([word[0] - 1 for word in words])
    model = SequenceClassifier(keras.layers.GRU(8), 3, vocabulary_size=4, embedding_dim=4)
    model.compile(keras.optimizers.Adam(0.05), LOSS)
    model.fit(rb.batches(words[:256], labels[:256]), epochs=10, verbose=0)
    guesses = model.predict(rb.pad(words[256:], side="left"), verbose=0).argmax(1)
    assert (guesses == labels[256:]).all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SequenceTagger(GRU(2), 3), "vocabulary_size.*features"),
        (lambda: SequenceTagger(GRU(2), 3, features=2, vocabulary_size=5), "either"),
        (lambda: SequenceTagger(GRU(2, go_backwards=True), 3, features=2), "go_backwards"),
        (lambda: SequenceTagger(randomise(GRU(2), 2), 3, features=2), "return_sequences"),
        (lambda: SequenceClassifier(GRU(2), 1, features=2), "num_classes=1"),
        (lambda: SequenceClassifier(GRU(2), 2, features=2, pooling="max"), "pooling='max'"),
        (lambda: SequenceClassifier(keras.layers.Dense(2), 2, features=2), "recurrent layer"),
    ],
)
def test_wrong_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()
