import functools
import itertools

import keras
import numpy as np
import pytest
from reference import networks
from reference.equations import softmax
from reference.tools import MASK, assert_close, hide, normal, randomise

import keras_rnnbook as rb
from keras_rnnbook.layers import GRU, LSTM, SRN, TDNN, Bidirectional, Stacked
from keras_rnnbook.models import EncoderDecoder

START, END, IDS = 1, 2, 5
SOURCE = np.random.default_rng(0).integers(1, 6, MASK.shape) * MASK
X = normal(*MASK.shape, 2)


@pytest.fixture(scope="module")
def model():
    encoder = Bidirectional(TDNN(2, 1, dtype="float64"), name="encoder")
    decoder = Stacked([TDNN(3, 1, dtype="float64"), GRU(3, dtype="float64")], name="decoder")
    sizes = {"source_vocabulary_size": 6, "target_vocabulary_size": IDS, "embedding_dim": 3}
    model = randomise(EncoderDecoder(encoder, decoder, dropout=0.3, **sizes), seed=30, scale=1.5)
    model.compile(loss="sparse_categorical_crossentropy")
    return model


class Reference:
    """The model on one source, in NumPy."""

    def __init__(self, model, source):
        self.weights = {layer.name: layer.get_weights() for layer in model.layers}
        self.decoder = model.get_layer("decoder")
        x = self.weights["source_embedding"][0][source]
        _, *state = networks.call(model.get_layer("encoder"), x[None], source[None] > 0)
        bridges = [self.weights[f"bridge_{name}"] for name in ("0_h", "0_inputs", "1_h")]
        self.state = [np.hstack(state)[0] @ kernel + bias for kernel, bias in bridges]
        self._logs = functools.cache(self._compute_logs)

    def logs(self, tokens):
        """Return the log-probabilities after the start, and after each of the tokens."""
        return self._logs(tuple(tokens))

    def _compute_logs(self, tokens):
        x = self.weights["target_embedding"][0][[START, *tokens]]
        kernel, bias = self.weights["next"]
        return np.log(softmax(networks.run(self.decoder, x, self.state)[0] @ kernel + bias))

    def score(self, tokens):
        return self.logs(tokens[:-1])[range(len(tokens)), tokens].sum()

    def beam(self, length, width, penalty):
        beams = [[]]
        for _ in range(length):
            longer = [[*b, t] for b in beams if END not in b for t in range(1, IDS)]
            beams = [b for b in beams if END in b] + longer
            beams = sorted(beams, key=lambda b: -self.score(b) / len(b) ** penalty)[:width]
        return beams[0]


@pytest.fixture(scope="module")
def references(model):
    return [Reference(model, source) for source in SOURCE]


def assert_tokens(actual, expected):
    np.testing.assert_array_equal(actual, rb.pad(expected))


@pytest.mark.parametrize(("width", "penalty"), [(1, 1.0), (2, 0.0), (2, 1.0), (2, 2.0)])
def test_greedy_and_beam_search_equal_a_plain_search(model, references, width, penalty):
    expected = [reference.beam(6, width, penalty) for reference in references]
    assert_tokens(model.generate(SOURCE, 6, beam_width=width, length_penalty=penalty), expected)


@pytest.mark.parametrize("penalty", [0.0, 0.7, 2.0])
def test_beam_that_holds_everything_equals_brute_force(model, references, penalty):
    every = [
        list(tokens)
        for n in (1, 2, 3)
        for tokens in itertools.product(range(1, IDS), repeat=n)
        if END not in tokens[:-1] and (n == 3 or tokens[-1] == END)
    ]
    best = [max(every, key=lambda t, p=p: p.score(t) / len(t) ** penalty) for p in references]
    assert_tokens(model.generate(SOURCE, 3, beam_width=64, length_penalty=penalty), best)


def test_the_searches_have_something_to_find(references):
    greedy, short, long = ([p.beam(6, *s) for p in references] for s in [(1, 1), (2, 0), (2, 2)])
    assert greedy != short != long != greedy
    assert len(set(map(len, greedy))) > 1


@pytest.mark.parametrize("temperature", [1.0, 3.0])
def test_samples_follow_the_tempered_distribution(model, references, temperature):
    source = np.repeat(SOURCE[:1], 4000, 0)
    samples = model.generate(source, 2, temperature=temperature, seed=0)

    def chances(tokens):
        return softmax(references[0].logs(tokens)[-1, 1:] / temperature)

    expected = np.zeros((IDS, IDS))
    for first, chance in enumerate(chances([]), 1):
        expected[first] = chance * (np.eye(IDS)[0] if first == END else np.r_[0, chances([first])])
    counts = np.bincount(samples @ [IDS, 1], minlength=IDS**2).reshape(IDS, IDS)
    assert np.abs(counts / len(source) - expected).max() < 0.025
    assert (samples == model.generate(source, 2, temperature=temperature, seed=0)).all()
    assert (samples != model.generate(source, 2, temperature=temperature, seed=1)).any()


def test_sampling_without_a_seed_follows_the_global_one(model):
    def sample():
        keras.utils.set_random_seed(1)
        return [model.generate(SOURCE, 6, temperature=9.0).tolist() for _ in range(2)]

    first, second = sample()
    assert first != second
    assert sample() == [first, second]


@pytest.mark.parametrize("side", ["right", "left"])
def test_teacher_forcing_ignores_padding(model, references, side):
    targets = [[3, 4, END], [END], [4, 4, 3, END], [3, END], [1, END]]
    total = sum(x.score(t) for x, t in zip(references, targets, strict=True))
    loss = model.evaluate(SOURCE, rb.pad(targets, side=side), verbose=0)
    assert_close(loss, -total / sum(map(len, targets)))


def test_saved_model_generates_the_same(model, references, tmp_path):
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_tokens(loaded.generate(SOURCE, 6), [x.beam(6, 1, 1) for x in references])


def test_forecasts_feed_back_their_own_values_and_ignore_padding():
    encoder, decoder = SRN(3), SRN(3)
    model = randomise(EncoderDecoder(encoder, decoder, source_features=2, target_features=1))
    kernel, bias = model.get_layer("next").get_weights()
    state, values = networks.call(encoder, X, MASK)[1:], [np.zeros((5, 1, 1))]
    for _ in range(4):
        state = [networks.call(decoder, values[-1], None, state)[0][:, 0]]
        values.append(state[0][:, None] @ kernel + bias)
    forecast = np.hstack(values[1:])
    assert_close(model.generate(hide(X), 4), forecast)

    model.compile(loss="mae")
    with_holes = np.insert(forecast, [0, 2], np.nan, axis=1)
    assert_close(model.evaluate(hide(X), with_holes, verbose=0), 0)
    with pytest.raises(ValueError, match="only for token targets"):
        model.generate(X, 4, beam_width=2)


@pytest.mark.slow
def test_it_learns_to_reverse_words():
    words = [list(w) for n in (1, 2, 3) for w in itertools.product((3, 4, 5), repeat=n)]
    targets = [[*word[::-1], END] for word in words]
    sizes = {"source_vocabulary_size": 6, "target_vocabulary_size": 6, "embedding_dim": 8}
    model = EncoderDecoder(LSTM(24), LSTM(24), **sizes)
    model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy")
    # With one shape of batch, the training step is compiled only once.
    source, target = rb.pad(words * 16), rb.pad(targets * 16)
    model.fit(source, target, batch_size=len(words), epochs=15, verbose=0)
    assert_tokens(model.generate(rb.pad(words), 9, beam_width=3), targets)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_length": 0}, "max_length=0"),
        ({"beam_width": 0}, "beam_width=0"),
        ({"temperature": 0.0}, "temperature=0"),
        ({"temperature": 1.0, "beam_width": 2}, "not both"),
        ({"source": SOURCE + 1}, r"\[0, 6\).*6"),
        ({"source": [[1, 2], [3]]}, r"rb\.pad"),
        ({"source": SOURCE[0]}, r"\(batch, time\).*\(7,\)"),
    ],
)
def test_wrong_arguments_to_generate(model, options, message):
    with pytest.raises(ValueError, match=message):
        model.generate(**{"source": SOURCE, "max_length": 3} | options)


def test_wrong_models_and_uses(model):
    sizes = {"source_features": 2, "target_vocabulary_size": 4}
    with pytest.raises(ValueError, match="forward only"):
        EncoderDecoder(GRU(2), Stacked([Bidirectional(GRU(2))]), **sizes)
    with pytest.raises(ValueError, match=r"end_token.*\[1, 4\)"):
        EncoderDecoder(GRU(2), GRU(2), end_token=4, **sizes)
    with pytest.raises(ValueError, match="generate"):
        model.predict(SOURCE, verbose=0)


def test_one_layer_cannot_be_both_encoder_and_decoder():
    layer = GRU(2)
    with pytest.raises(ValueError, match="decoder"):
        EncoderDecoder(layer, layer, source_features=2, target_features=2)


def test_empty_source_and_empty_batch(model):
    assert_tokens(
        model.generate(SOURCE[:1, :0], 6), [Reference(model, SOURCE[0, :0]).beam(6, 1, 1)]
    )
    with pytest.raises(ValueError, match="at least one source"):
        model.generate(SOURCE[:0], 6)
