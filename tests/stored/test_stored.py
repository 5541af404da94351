"""What users stored with a release opens whole in this one."""

from pathlib import Path

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

import keras_rnnbook as rb


@pytest.fixture(params=sorted(Path(__file__).parent.glob("format-*")), ids=lambda path: path.name)
def folder(request):
    return request.param


@pytest.fixture
def expected(folder):
    return dict(np.load(folder / "expected.npz"))


@pytest.mark.parametrize(
    ("name", "given", "gradient"),
    [
        ("layers", ["x"], rb.BPTT()),
        ("truncated", ["x"], rb.BPTT(truncate=3)),
        ("snap1", ["x"], rb.SnAp1(update_every=2)),
        ("rtrl", ["x"], rb.RTRL(update_every=3, block=2)),
        ("classifier", ["x"], rb.BPTT()),
        ("tagger", ["ids"], rb.BPTT()),
        ("encoder_decoder", ["ids", "ids"], rb.BPTT()),
    ],
)
def test_models(folder, expected, name, given, gradient):
    model = keras.saving.load_model(folder / f"{name}.keras")
    inputs = [expected[key] for key in given]
    assert_allclose(model(inputs if len(inputs) > 1 else inputs[0]), expected[name], atol=1e-5)
    assert model.gradient == gradient


@pytest.mark.parametrize("name", ["ar", "narx"])
def test_identified_models(folder, expected, name):
    model = keras.saving.load_model(folder / f"{name}.keras")
    found = model.predict_ahead(expected["u"], expected["record"], steps=2)
    assert_allclose(found, expected[name], atol=1e-5)


def test_stream(folder, expected):
    stream = rb.Stream.load(folder / "stream.npz", keras.saving.load_model(folder / "rtrl.keras"))
    assert_allclose(stream(expected["x"][:, 4:]), expected["rtrl"][:, 4:], atol=1e-5)


def test_learner(folder, expected):
    learner = rb.OnlineLearner.load(folder / "learner.npz")
    found = learner.learn(expected["x"][:, 4:], expected["y"][:, 4:])
    assert_allclose(found, expected["learner"], atol=1e-5)
