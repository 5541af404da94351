"""What users stored with a release opens whole in this one."""

import pickle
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


@pytest.mark.parametrize(
    "name", ["bptt", *(pytest.param(name, marks=pytest.mark.slow) for name in ("rtrl", "snap1"))]
)
def test_learner_of_several_inputs_and_outputs_inside_a_window(name):
    folder = Path(__file__).parent / "learners-1"
    expected, learner = (
        np.load(folder / "expected.npz"),
        rb.OnlineLearner.load(folder / f"{name}.npz"),
    )
    x, point, each, last = (expected[key] for key in ("x", "point", "each", "last"))
    learner.learn([x[:, 5:10], point], [each[:, 5:10], last])
    for found, key in zip(learner.predict([x[:, 10:], point]), ("each", "last"), strict=True):
        assert_allclose(found, expected[f"{name}_{key}"], atol=1e-5)


@pytest.mark.slow
def test_a_learner_of_a_raw_feed_and_a_forecaster():
    folder = Path(__file__).parent / "feeds-2"
    expected = np.load(folder / "expected.npz")
    x, known = expected["x"][51:], expected["known"][51:]
    found = rb.OnlineLearner.load(folder / "learner.npz").learn(x[None], x[None], interval=True)
    assert_allclose(found, expected["learner"], rtol=1e-5)
    found = rb.OnlineForecaster.load(folder / "forecaster.npz").update(
        x[:, :1], known, interval=True
    )
    assert_allclose(found, expected["forecaster"], rtol=1e-5)


REGISTERED = {
    "cells": "GRUCell KalmanCell LRUCell LSTMCell MinGRUCell NARXCell SRNCell StackedCell "
    "StateSpaceCell TDNNCell",
    "layers": "Bidirectional GRU LRU LSTM MaskNaN MaskedMean MinGRU NARX RNN SRN Stacked TDNN",
    "models": "AR EncoderDecoder NARX Scaling SequenceClassifier SequenceTagger StateSpace",
    "training": "BPTT Functional RTRL Sequential SnAp1",
}


def test_classes_keep_the_names_that_files_know_them_by():
    known = keras.saving.get_custom_objects()
    names = {f"keras_rnnbook.{p}>{name}" for p, own in REGISTERED.items() for name in own.split()}
    assert {name for name in known if name.startswith("keras_rnnbook")} == names
    assert all(keras.saving.get_registered_name(known[name]) == name for name in names)


@pytest.mark.parametrize(
    "path",
    [
        *("training.model.Sequential", "training.model.Functional", "training.methods.RTRL"),
        *("training.flow.GradientFlow", "models.ar.AR", "models.narx.NARX"),
        *("models.dynamic.Forecast", "models.diagnostics.Diagnosis", "export.report.Report"),
        *("models.labelling.SequenceTagger", "models.encoder_decoder.EncoderDecoder"),
        *("layers.named.LSTM", "layers.rnn.RNN", "layers.stacked.Stacked", "cells.gru.GRUCell"),
    ],
)
def test_a_pickle_finds_a_class_where_it_was_released(path):
    module, _, name = path.rpartition(".")
    assert pickle.loads(f"ckeras_rnnbook.{module}\n{name}\n.".encode()).__name__ == name
