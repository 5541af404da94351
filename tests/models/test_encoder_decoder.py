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


@functools.cache
def make_model(attention):
    encoder = Bidirectional(TDNN(2, 1, dtype="float64"), name="encoder")
    decoder = Stacked([TDNN(3, 1, dtype="float64"), GRU(3, dtype="float64")], name="decoder")
    sizes = {"source_vocabulary_size": 6, "target_vocabulary_size": IDS, "embedding_dim": 3}
    model = EncoderDecoder(encoder, decoder, dropout=0.3, attention=attention, **sizes)
    randomise(model, seed=0 if attention else 30, scale=1.5)  # These give the searches a choice.
    model.compile(loss="sparse_categorical_crossentropy")
    return model


@pytest.fixture(scope="module", params=[False, True], ids=["plain", "attention"])
def model(request):
    return make_model(request.param)


class Reference:
    """The model on one source, in NumPy."""

    def __init__(self, model, source):
        self.weights = {layer.name: layer.get_weights() for layer in model.layers}
        self.decoder = model.get_layer("decoder")
        x = self.weights["source_embedding"][0][source]
        outputs, *state = networks.call(model.get_layer("encoder"), x[None], source[None] > 0)
        self.memory = outputs[0, source > 0] if "attention" in self.weights else None
        bridges = [self.weights[f"bridge_{name}"] for name in ("0_h", "0_inputs", "1_h")]
        self.state = [np.hstack(state)[0] @ kernel + bias for kernel, bias in bridges]
        self._logs = functools.cache(self._compute_logs)

    def logs(self, tokens):
        """Return the log-probabilities after the start, and after each of the tokens."""
        return self._logs(tuple(tokens))

    def _compute_logs(self, tokens):
        h = self._decode(tokens)
        if self.memory is not None:
            _, kernel, bias = self.weights["attention"]
            h = np.tanh(np.hstack([h, self.alignment(tokens) @ self.memory]) @ kernel + bias)
        kernel, bias = self.weights["next"]
        return np.log(softmax(h @ kernel + bias))

    def _decode(self, tokens):
        x = self.weights["target_embedding"][0][[START, *tokens]]
        return networks.run(self.decoder, x, self.state)[0]

    def alignment(self, tokens):
        scores = self._decode(tokens) @ self.weights["attention"][0] @ self.memory.T
        return softmax(scores) if scores.size else scores

    def score(self, tokens):
        return self.logs(tokens[:-1])[range(len(tokens)), tokens].sum()

    def beam(self, length, width, penalty):
        return self.beams(length, width, penalty)[0]

    def beams(self, length, width, penalty):
        beams = [[]]
        for _ in range(length):
            longer = [[*b, t] for b in beams if END not in b for t in range(1, IDS)]
            beams = [b for b in beams if END in b] + longer
            beams = sorted(beams, key=lambda b: -self.score(b) / len(b) ** penalty)[:width]
        return beams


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


@pytest.mark.parametrize(("width", "length"), [(1, 5), (2, 5), (64, 2)])
def test_beam_search_gives_its_best_few_with_their_scores(model, references, width, length):
    found = model.beam_search(SOURCE, length, width, length_penalty=0.7)
    for reference, tokens, scores, logs in zip(references, *found, strict=True):
        expected = reference.beams(length, width, 0.7)
        count = len(expected)
        assert [list(np.trim_zeros(x)) for x in tokens] == expected + [[]] * (width - count)
        assert_close(list(logs[:count]), [reference.score(x) for x in expected])
        assert_close(list(scores[:count]), [reference.score(x) / len(x) ** 0.7 for x in expected])
        assert (scores[count:] == -np.inf).all()


@pytest.mark.parametrize("side", ["right", "left"])
def test_alignments_are_those_of_each_pair_alone(side):
    model, targets = make_model(True), [[3, 4, END], [END], [4, 4, 3, END], [3, END], [1, END]]
    padded = rb.pad(targets, side=side)
    expected = np.zeros((*padded.shape, SOURCE.shape[1]))
    for i, (source, target) in enumerate(zip(SOURCE, targets, strict=True)):
        valid = np.ix_(padded[i] > 0, source > 0)
        expected[i][valid] = Reference(model, source).alignment(target[:-1])
    assert_close(model.align(SOURCE, padded), expected)
    assert np.ptp(expected[expected > 0]) > 0.5


def test_the_plot_shows_the_alignment_without_padding():
    model = make_model(True)
    figure = model.plot_alignment([3, 0, 4, 5], [4, END, 0], ["a", "$b_$", "c"], ["A", "end"])
    figure.canvas.draw()
    axes = figure.axes[0]
    assert_close(axes.images[0].get_array(), model.align([[3, 4, 5]], [[4, END]])[0])
    assert [x.get_text() for x in axes.get_xticklabels()] == ["a", "$b_$", "c"]
    assert [x.get_text() for x in axes.get_yticklabels()] == ["A", "end"]
    with pytest.raises(ValueError, match=r"2 `target_labels`.*Received 1"):
        model.plot_alignment([3, 4], [4, END], target_labels=["A"])
    with pytest.raises(ValueError, match="each of 2 sources"):
        model.align([[3], [4]], [[END]])
    with pytest.raises(ValueError, match="attention=True"):
        make_model(False).align([[3]], [[END]])


@pytest.mark.parametrize("dtype", ["float32", "mixed_float16"])
def test_attention_over_vectors_ignores_padding_in_training_and_generation(dtype):
    layers = GRU(3, dtype=dtype), GRU(4, dtype=dtype)
    model = randomise(EncoderDecoder(*layers, source_features=2, target_features=1, attention=True))
    tolerance = 1e-5 if dtype == "float32" else 1e-2
    source = np.concatenate([hide(X), np.full_like(X[:1], np.nan)])
    forecast = model.generate(source, 3)
    for x, y in zip(source, forecast, strict=True):
        assert_close(model.generate(x[None, ~np.isnan(x[:, 0])], 3)[0], y, tolerance)
    model.compile("sgd", "mae")
    assert_close(model.train_on_batch(source, forecast), 0, tolerance)
    assert all(np.isfinite(w).all() for w in model.get_weights())


def test_attention_is_refused_where_the_source_would_come_in_windows():
    model = EncoderDecoder(GRU(2), GRU(2), source_features=2, target_features=1, attention=True)
    with pytest.raises(ValueError, match=r"'attention'.*BPTT"):
        model.compile("sgd", "mse", gradient="rtrl")


def test_sampling_keeps_to_the_likeliest_tokens(model, references):
    source = np.repeat(SOURCE[:1], 300, 0)
    order = np.argsort(-references[0].logs([])[0, 1:]) + 1
    assert set(model.generate(source, 1, temperature=50, top_k=2, seed=0)[:, 0]) == set(order[:2])
    assert_tokens(model.generate(SOURCE, 6, top_p=1e-3), [x.beam(6, 1, 1) for x in references])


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
@pytest.mark.parametrize("attention", [False, True])
def test_it_learns_to_reverse_words(attention):
    words = [list(w) for n in (1, 2, 3) for w in itertools.product((3, 4, 5), repeat=n)]
    targets = [[*word[::-1], END] for word in words]
    sizes = {"source_vocabulary_size": 6, "target_vocabulary_size": 6, "embedding_dim": 8}
    model = EncoderDecoder(LSTM(24), LSTM(24), attention=attention, **sizes)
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
        ({"length_penalty": np.nan, "beam_width": 2}, "length_penalty=nan"),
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
