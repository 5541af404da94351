"""The clients that generate text, and that search an encoder-decoder's exported parts."""

import json
import runpy
import subprocess
import sys
from itertools import islice
from pathlib import Path

import keras
import numpy as np
import onnxruntime
import pytest
from reference.tools import assert_close, normal, randomise

import keras_rnnbook as rb

KIT = Path(__file__).parents[2] / "export"
VOCABULARY = ["", "a", "b", "é", " ", "\n"]


@pytest.fixture
def client(monkeypatch):
    monkeypatch.syspath_prepend(KIT)
    yield runpy.run_path(KIT / "onnx_generate.py")
    del sys.modules["onnx_stream"]


@pytest.fixture(scope="module")
def writer(kit, tmp_path_factory):
    """Return a language model, and the folder with its exported files."""
    front = [keras.Input((None,), dtype="int32"), keras.layers.Embedding(6, 4, mask_zero=True)]
    body = [rb.layers.LSTM(8, return_sequences=True), keras.layers.Dense(6, "softmax")]
    model = randomise(rb.Sequential(front + body), seed=0, scale=1.5)
    model.weights[-1].assign_add([9, 0, 0, 0, 0, 0])  # Padding is the likeliest.
    folder = tmp_path_factory.mktemp("writer")
    kit.unverified_onnx(model, folder / "m.onnx", streaming=True)
    (folder / "m.json").write_text(json.dumps(VOCABULARY))
    return model, folder


def run_client(folder, *arguments):
    command = [sys.executable, KIT / "onnx_generate.py", "m.onnx", "m.json", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


def test_the_client_writes_what_a_stream_generates(writer):
    model, folder = writer
    tokens = rb.Stream(model).generate([[3, 1, 4]], 12)[0]
    text = "".join(VOCABULARY[token] for token in tokens)
    assert run_client(folder, "éa ", "--length", "12").stdout == f"éa {text}\n"
    end = next(i for i, token in enumerate(tokens) if token != tokens[0])
    assert run_client(folder, "éa ", "--end-token", str(tokens[end])).stdout == f"éa {text[:end]}\n"
    assert "Received ['c']" in run_client(folder, "abc").stderr


def test_the_client_samples_as_a_stream_does(writer, client):
    model, _ = writer
    settings, count = {"temperature": 4, "top_k": 4, "top_p": 0.7}, 4000
    expected = rb.Stream(model).generate(np.tile([[3, 1]], (count, 1)), 1, seed=0, **settings)
    logits = np.log(np.array(model(np.array([[3, 1]])), float)[0, -1])
    logits[0], rng = -np.inf, np.random.default_rng(0)
    found = [client["choose"](logits, rng, **settings) for _ in range(count)]
    shares = [np.bincount(np.ravel(x), minlength=6) / count for x in (found, expected)]
    np.testing.assert_allclose(*shares, atol=0.03)
    assert set(found) == set(expected[:, 0])
    assert 1 < len(set(found)) < 4


@pytest.mark.slow
def test_the_client_takes_conditioning_inputs(kit, client, tmp_path):
    tokens, style = keras.Input((None,), dtype="int32"), keras.Input((8,), name="style")
    h = rb.layers.GRU(8)(keras.layers.Embedding(6, 4)(tokens), initial_state=style)
    model = randomise(rb.Model([tokens, style], keras.layers.Dense(6)(h)), seed=3, scale=1.5)
    kit.unverified_onnx(model, tmp_path / "m.onnx", streaming=True)
    session, styles = onnxruntime.InferenceSession(tmp_path / "m.onnx"), normal(3, 8)
    expected = rb.Stream(model).generate([np.tile([[3, 1]], (3, 1)), styles], 8)
    for x, text in zip(styles.astype("float32"), expected, strict=True):
        found = client["generate"](session, [3, 1], conditions={"style": x[None]})
        assert list(islice(found, 8)) == list(text)
    assert len(np.unique(expected, axis=0)) > 1


@pytest.mark.parametrize("attention", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_client_finds_what_beam_search_finds(kit, tmp_path, attention):
    sizes = {"source_vocabulary_size": 9, "target_vocabulary_size": 6, "embedding_dim": 3}
    layers = rb.layers.GRU(3), rb.layers.LSTM(3)
    model = randomise(rb.models.EncoderDecoder(*layers, attention=attention, **sizes), scale=1.5)
    paths = [kit.unverified_onnx(model, tmp_path / x, part=x).path for x in ("encoder", "decoder")]
    search = runpy.run_path(KIT / "onnx_search.py")["search"]
    source = np.array([3, 0, 8, 1, 0])
    tokens, scores = zip(*search(*map(onnxruntime.InferenceSession, paths), source, 5), strict=True)
    expected = model.beam_search(source[None], 5)
    np.testing.assert_array_equal(rb.pad(list(tokens)), expected.tokens[0])
    assert_close(np.array(scores), expected.scores[0])
