"""A stream of a language model feeds its tokens back."""

from functools import cache

import keras
import numpy as np
import pytest
from keras import layers
from reference.tools import assert_close, normal, randomise

import keras_rnnbook as rb


@cache
def language_model(one_hot, activation):
    front = [keras.Input((None,), dtype="int32"), layers.Embedding(6, 4, mask_zero=True)]
    front = [keras.Input((None, 6))] if one_hot else front
    body = [rb.layers.LSTM(8, return_sequences=not one_hot), layers.Dense(6, activation)]
    return randomise(rb.Sequential(front + body), seed=3, scale=1.5)


@pytest.mark.parametrize("one_hot", [False, True])
def test_greedy_tokens_are_those_of_calling_the_model_again_and_again(one_hot):
    model, text = language_model(one_hot, None), np.array([[3, 1, 4], [5, 2, 2]])
    code = (lambda ids: np.eye(6)[ids]) if one_hot else (lambda ids: ids)
    stream = rb.Stream(model)
    first = stream.generate(code(text), 4)
    found = np.hstack([first, stream.generate(first[:, -1:], 3)])
    for _ in range(7):
        scores = np.array(model(code(text)))
        token = scores.argmax(1) if one_hot else scores[:, -1, 1:].argmax(1) + 1  # 0 is padding
        text = np.hstack([text, token[:, None]])
    np.testing.assert_array_equal(found, text[:, 3:])
    assert len(np.unique(found)) > 1


@pytest.mark.parametrize("activation", [None, "softmax"])
def test_samples_follow_the_tempered_distribution(activation):
    model, prompts = language_model(False, activation), np.tile([[3, 1, 0]], (8000, 1))
    stream = rb.Stream(model)
    tokens = stream.generate(prompts, 1, temperature=2, seed=0)
    scores = np.array(model(prompts[:1, :2]))[0, -1, 1:]
    expected = scores**0.5 if activation else np.exp(scores / 2)
    shares = np.bincount(tokens[:, 0], minlength=6) / len(tokens)
    np.testing.assert_allclose(shares, [0, *expected / expected.sum()], atol=0.02)
    stream.reset()
    assert (stream.generate(prompts, 1, temperature=2, seed=0) == tokens).all()


def test_what_is_no_language_model_is_refused():
    stream = rb.Stream(language_model(True, None))
    with pytest.raises(ValueError, match="language model"):
        stream.generate(np.full((1, 2, 6), 0.3), 3)
    with pytest.raises(ValueError, match=r"ids in \[0, 6\)"):
        stream.generate([[1, -1]], 3)
    with pytest.raises(ValueError, match="positive temperature"):
        stream.generate(np.eye(6)[None], 3, temperature=0)
    assert stream.state == {}


def test_a_short_prompt_and_scores_of_nan_are_refused():
    model = rb.Sequential([keras.Input((None, 3)), layers.Conv1D(3, 2)])
    stream = rb.Stream(model)
    with pytest.raises(ValueError, match="latency"):
        stream.generate([[1]], 3)
    model.weights[-1].assign([0, np.nan, 0])
    with pytest.raises(ValueError, match="NaN"):
        stream.generate([[1, 2]], 3)
    assert stream.state == {}


@pytest.mark.parametrize(("top_k", "top_p"), [(3, None), (None, 0.6), (4, 0.7), (99, 1), (1, None)])
def test_top_k_and_top_p_cut_the_tempered_distribution(top_k, top_p):
    model, prompts = language_model(False, None), np.tile([[3, 1]], (8000, 1))
    tokens = rb.Stream(model).generate(prompts, 1, temperature=4, top_k=top_k, top_p=top_p, seed=0)
    weights = np.exp(np.array(model(prompts[:1]))[0, -1] / 4) * (np.arange(6) > 0)
    kept = sorted(range(6), key=lambda i: -weights[i])[:top_k]
    total = weights[kept].sum()
    while top_p and weights[kept[:-1]].sum() > top_p * total:
        kept.pop()
    expected = weights * np.isin(np.arange(6), kept)
    shares = np.bincount(tokens[:, 0], minlength=6) / len(tokens)
    np.testing.assert_allclose(shares, expected / expected.sum(), atol=0.02)
    np.testing.assert_array_equal(shares > 0, expected > 0)


def test_top_k_alone_samples_at_temperature_one():
    stream, prompts = rb.Stream(language_model(False, None)), np.tile([[3, 1]], (50, 1))
    tokens = stream.generate(prompts, 4, top_k=3, seed=0)
    stream.reset()
    assert (stream.generate(prompts, 4, temperature=1, top_k=3, seed=0) == tokens).all()
    assert len(np.unique(tokens, axis=0)) > 1


def test_a_batch_element_stops_at_the_end_token_and_so_does_its_state():
    model, prompts = language_model(False, None), np.array([[3, 1], [5, 2], [4, 4], [1, 1]])
    stream = rb.Stream(model)
    endless = stream.generate(prompts, 60, temperature=9, seed=1)
    texts = [list(row[: list(row).index(2) + 1]) for row in endless]
    assert len(set(map(len, texts))) > 2
    stream.reset()
    tokens = stream.generate(prompts, 60, temperature=9, seed=1, end_token=2)
    np.testing.assert_array_equal(tokens, rb.pad(texts))
    for scores, prompt, text in zip(stream(np.full((4, 1), 2)), prompts, texts, strict=True):
        assert_close(scores[0], model(np.array([[*prompt, *text]]))[0, -1])


@cache
def conditioned_model():
    """Its tokens come last, after a style that sets the state and a tag for each time step."""
    style = keras.Input((2,), name="style")
    tags = keras.Input((None,), dtype="int32", name="tags")
    pitch = keras.Input((None, 1), name="pitch")
    tokens = keras.Input((None,), dtype="int32", name="tokens")
    x = layers.Concatenate()([layers.Embedding(6, 4)(tokens), layers.Embedding(7, 4)(tags), pitch])
    h = rb.layers.GRU(8, return_sequences=True)(x, initial_state=layers.Dense(8)(style))
    model = rb.Model([style, tags, pitch, tokens], layers.Dense(6)(h))
    return randomise(model, seed=3, scale=1.5)


def conditions():
    return normal(3, 2), np.random.default_rng(0).integers(7, size=(3, 9)), normal(3, 9, 1)


def test_conditioning_inputs_are_read_beside_each_token():
    model, text = conditioned_model(), np.array([[3, 1], [5, 2], [0, 4]])
    style, tags, pitch = conditions()
    stream = rb.Stream(model)
    first = stream.generate([style, tags[:, :5], pitch, text], 4)
    rest = {"style": style, "tags": tags[:, 5:], "pitch": pitch[:, 5:], "tokens": first[:, -1:]}
    found = np.hstack([first, stream.generate(rest, 4)])
    for steps in range(2, 10):
        scores = np.array(model([style, tags[:, :steps], pitch[:, :steps], text]))
        text = np.hstack([text, scores[:, -1:].argmax(2)])
    np.testing.assert_array_equal(found, text[:, 2:])
    assert len(np.unique(found)) > 2


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("one_hot", [False, True])
def test_a_padded_prompt_reads_its_conditions_from_its_own_end(one_hot):
    tokens, tags = keras.Input((None, 9) if one_hot else (None,)), keras.Input((None, 9))
    x = layers.Masking()(tokens) if one_hot else layers.Embedding(9, 9, mask_zero=True)(tokens)
    model = rb.Model([tokens, tags], x + 9 * tags)  # It says the tag of each time step.
    prompts = np.array([[3, 1, 4], [5, 0, 0], [0, 2, 0]])
    given = np.tile(np.eye(9)[1:7], (3, 1, 1)) * 0.9
    given[1, 4:] = np.nan
    if one_hot:
        prompts = np.diag(np.arange(9) > 0)[prompts].astype("float32")
    found = rb.Stream(model).generate([prompts, given], 4)
    np.testing.assert_array_equal(found, [[3, 4, 5, 6], [1, 2, 3, 4], [2, 3, 4, 5]])


def test_wrong_conditions_are_refused():
    stream, text = rb.Stream(conditioned_model()), np.ones((3, 2), int)
    style, tags, pitch = conditions()
    is_last = np.arange(9) == 8
    for inputs, message in [
        ([style, tags, pitch[:, :8], text], "at least 9 steps of input 'pitch'"),
        ([style, tags + 7 * is_last, pitch, text], r"'tags' to lie in \[0, 7\)"),
        ([style, tags, np.where(is_last[:, None], np.nan, pitch), text], "'pitch' to be finite"),
        ([style[:2], tags, pitch, text], "shape"),
        (text, "4 inputs"),
    ]:
        with pytest.raises(ValueError, match=message):
            stream.generate(inputs, 8)
    assert stream.state == {}


@pytest.mark.parametrize(
    "setting",
    ["top_k=0", "top_p=0", "top_p=1.5", "temperature=inf", "end_token=0", "end_token=6"],
)
def test_settings_out_of_range_are_refused(setting):
    name, value = setting.split("=")
    options = {name: int(value) if value.isdigit() else float(value)}
    with pytest.raises(ValueError, match=setting):
        rb.Stream(language_model(False, None)).generate([[1]], 3, **options)
