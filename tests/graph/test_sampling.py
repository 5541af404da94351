"""A stream of a language model feeds its tokens back."""

from functools import cache

import keras
import numpy as np
import pytest
from keras import layers
from reference.tools import randomise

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
