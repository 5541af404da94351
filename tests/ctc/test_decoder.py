"""`rb.ctc.Decoder` against a sum over all paths, a plain beam search and TensorFlow's decoders."""

import copy
import pickle
import sys
from collections import defaultdict
from itertools import groupby, product

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose
from reference.tools import randomise

import keras_rnnbook as rb
from keras_rnnbook.ctc import Decoder

each_search = pytest.mark.parametrize("width", [None, 1, 4])


def random_logits(*shape, seed=0):
    return 2 * np.random.default_rng(seed).normal(size=shape)


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)


def collapse(path):
    return [label for label, _ in groupby(path) if label]


def all_paths(logits):
    for path in product(range(logits.shape[1]), repeat=len(logits)):
        yield collapse(path), softmax(logits)[range(len(path)), path].prod()


def plain_beam_search(logits, width):
    """Extend every prefix by every class. A prefix has a probability for each last class."""
    beam = {(): {0: 1.0}}
    for frame in softmax(logits):
        after = defaultdict(lambda: defaultdict(float))
        for prefix, ends in beam.items():
            for (last, p), (label, q) in product(ends.items(), enumerate(frame)):
                after[prefix if label in (0, last) else (*prefix, label)][label] += p * q
        beam = dict(sorted(after.items(), key=lambda item: -sum(item[1].values()))[:width])
    return [(list(prefix), np.log(sum(ends.values()))) for prefix, ends in beam.items()]


def decode(logits, width, mask=None):
    decoder = Decoder(width)
    labels = decoder.update(logits, mask)
    best = [hypotheses[0] for hypotheses in decoder.hypotheses()]
    assert list(zip(labels, decoder.scores, strict=True)) == best
    return decoder.hypotheses()


def assert_same(actual, expected, atol=1e-10):
    assert [labels for labels, _ in actual] == [labels for labels, _ in expected]
    assert_allclose([s for _, s in actual], [s for _, s in expected], rtol=0, atol=atol)


@pytest.mark.parametrize("shape", [(1, 3), (4, 1), (7, 2), (5, 3), (4, 4)])
def test_against_all_paths(shape):
    for logits in random_logits(5, *shape):
        paths, totals = list(all_paths(logits)), defaultdict(float)
        labels, p = max(paths, key=lambda path: path[1])
        assert_same(decode(logits[None], None)[0], [(labels, np.log(p))])
        for labels, p in paths:
            totals[tuple(labels)] += p
        ranked = sorted(totals.items(), key=lambda item: -item[1])
        assert_same(decode(logits[None], 200)[0], [(list(x), np.log(p)) for x, p in ranked])


@pytest.mark.parametrize(("width", "classes"), [(1, 4), (2, 3), (3, 3), (2, 6), (4, 40)])
def test_a_narrow_beam_is_that_of_a_search_over_all_classes(width, classes):
    logits = random_logits(20, 30, classes) * np.linspace(0.1, 1.5, 20)[:, None, None]
    for actual, x in zip(decode(logits, width), logits, strict=True):
        assert_same(actual, plain_beam_search(x, width))


def test_against_tensorflow():
    logits, lengths = random_logits(4, 5, 3), np.int32([5, 3, 4, 5])
    mask = np.arange(5) < lengths[:, None]
    # TensorFlow's decoders may round an array to float32, but they keep a tensor's dtype.
    frames = tf.constant(np.log(softmax(logits)).transpose(1, 0, 2))

    def rows(sparse, offset=0):
        return (tf.RaggedTensor.from_sparse(sparse) + offset).to_list()

    (paths,), costs = tf.nn.ctc_greedy_decoder(frames, lengths, blank_index=0)
    greedy = [best for (best,) in decode(logits, None, mask)]
    assert_same(greedy, list(zip(rows(paths), -costs[:, 0], strict=True)))

    # This decoder has the blank last.
    paths, scores = tf.nn.ctc_beam_search_decoder(tf.roll(frames, -1, 2), lengths, 64, top_paths=3)
    for i, actual in enumerate(decode(logits, 64, mask)):
        assert_same(actual[:3], [(rows(paths[k], 1)[i], scores[i, k]) for k in range(3)], 1e-5)
        labels, score = actual[0]
        loss = keras.losses.ctc(np.array([labels]), np.float32(logits[i : i + 1, mask[i]]))
        assert_allclose(score, -loss, atol=1e-5)


@each_search
@pytest.mark.parametrize("has_ties", [False, True])
def test_chunks_equal_the_whole(width, has_ties):
    logits = random_logits(2, 40, 9)
    logits = logits.round() if has_ties else logits
    for cuts in range(41), [0, 0, 7, 7, 8, 31]:
        decoder, seen = Decoder(width), 0
        for chunk in np.split(logits, cuts, axis=1):
            seen += chunk.shape[1]
            decoder.update(chunk)[0].append(-1)  # The lists are the caller's own.
            assert decoder.hypotheses() == decode(logits[:, :seen], width)


@each_search
def test_padding_changes_nothing(width):
    logits = random_logits(4, 12, 3)
    mask = np.random.default_rng(1).random((4, 12)) < np.c_[[0, 0.5, 0.7, 1]]
    sequences = [x[kept] for x, kept in zip(logits, mask, strict=True)]
    alone = [decode(x[None], width)[0] for x in sequences]
    assert alone[0] == [([], 0.0)]
    assert decode(logits, width, mask) == alone
    assert decode(np.where(mask[..., None], logits, np.inf), width, mask.astype(int)) == alone
    for actual, expected in zip(decode(rb.pad(sequences, side="left"), width), alone, strict=True):
        assert_same(actual, expected, 1e-5)


def test_the_outputs_of_a_model_and_of_its_stream():
    layers = keras.layers.Conv1D(4, 2, strides=2), rb.layers.GRU(3, return_sequences=True)
    model = rb.Sequential([keras.Input((None, 2)), rb.layers.MaskNaN(), *layers])
    randomise(model)
    sequences = [random_logits(n, 2, seed=n) for n in (12, 6)]
    x, stream, decoder = rb.pad(sequences), rb.Stream(model), Decoder(4)
    for chunk in np.split(x, [4, 8], axis=1):
        decoder.update(stream(chunk), mask=~np.isnan(chunk[:, :: stream.hop, 0]))
    for i, sequence in enumerate(sequences):
        (alone,) = decode(model(sequence[None]), 4)
        assert_same(decode(model(x), 4)[i], alone, 1e-5)
        assert_same(decoder.hypotheses()[i], alone, 1e-5)


@each_search
def test_extreme_logits_and_other_dtypes(width):
    one_hot = np.eye(3)[[[1, 1, 0, 1, 2]]]
    assert decode(np.where(one_hot, 1e30, -np.inf), width) == [[([1, 1, 2], 0.0)]]
    for dtype in "int32", "float16", "bfloat16":
        assert decode(tf.cast(9 * one_hot, dtype), width) == decode(9 * one_hot, width)


@each_search
def test_reset(width):
    logits, decoder = random_logits(3, 10, 4), Decoder(width)
    whole, late = decode(logits, width), decode(logits[:, 5:], width)
    for rows in [1], [False, True, False]:
        decoder.reset(rows)
        decoder.update(logits[:, :5])
        decoder.reset(rows)
        decoder.update(logits[:, 5:])
        assert decoder.hypotheses() == [whole[0], late[1], whole[2]]
        assert decoder.hypotheses(2)[0] == whole[0][:2]
        decoder.reset()
    assert decoder.hypotheses() == [] and decoder.scores.shape == (0,)
    assert decoder.update(np.eye(2)[None] * 9) == [[1]]


@each_search
def test_errors_leave_the_state(width):
    logits, decoder = random_logits(2, 4, 3), Decoder(width)
    decoder.update(logits)
    before = decoder.hypotheses()

    def ending_in(frame):
        spoilt = logits.copy()
        spoilt[1, 3] = frame
        return spoilt

    for message, *arguments in [
        ("logits\\[None\\]", logits[0]),
        ("rb.pad", [logits[0], logits[1, :2]]),
        ("numbers", logits.astype(str)),
        ("as before", logits[:1]),
        ("as before", logits[..., :2]),
        ("flag for each frame", logits, np.ones((2, 8), bool)),
        ("flag for each frame", logits, np.full((2, 4), 0.5)),
        ("nan in row 1, frame 3", ending_in([0, np.nan, 0])),
        ("nan in row 1, frame 3", ending_in(np.nan), np.ones((2, 4), bool)),
        ("inf in row 1", ending_in([0, np.inf, 0])),
        ("-inf in row 1", ending_in(-np.inf)),
    ]:
        with pytest.raises(ValueError, match=message):
            decoder.update(*arguments)
    with pytest.raises(ValueError, match="rows"):
        decoder.reset([0, 2])
    with pytest.raises(ValueError, match="count"):
        decoder.hypotheses(0)
    with pytest.raises(ValueError, match="beam_width"):
        Decoder(0)
    assert decoder.hypotheses() == before


@each_search
def test_a_copy_goes_on_after_a_long_stream(width):
    path = np.random.default_rng(0).integers(0, 9, 3000)
    logits, decoder = 30 * np.eye(9)[path][None] + random_logits(1, 3000, 9), Decoder(width)
    decoder.update(logits[:, :-10])
    copies = pickle.loads(pickle.dumps(decoder)), copy.deepcopy(decoder), copy.copy(decoder)
    for each in decoder, *copies:
        assert each.update(logits[:, -10:]) == [collapse(path)]
        assert each.hypotheses() == decoder.hypotheses()


@each_search
def test_python_does_no_more_for_a_long_stream_or_many_classes(width):
    def lines_run(past, classes):
        decoder, events = Decoder(width), []
        decoder.update(random_logits(1, past, classes))
        chunk, tracer = random_logits(1, 10, classes, seed=1), sys.gettrace()

        def count(frame, event, argument):
            events.append(event)
            return count

        sys.settrace(count)
        try:
            decoder.update(chunk)
        finally:
            sys.settrace(tracer)
        return len(events)

    assert max(lines_run(2000, 20), lines_run(10, 5000)) < 1.5 * lines_run(10, 20)
