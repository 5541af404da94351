"""The files of format 3, as `make_release.py` wrote them, open whole."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from keras.saving import load_model
from numpy.testing import assert_allclose
from reference.pickles import read_pickle

import keras_rnnbook as rb

FOLDER = Path(__file__).parent / "release-3"
EXPECTED = dict(np.load(FOLDER / "expected.npz"))
unpickled = partial(read_pickle, FOLDER)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("is_pickle", [False, True])
def test_a_stream_within_a_hop_and_a_look_ahead(is_pickle):
    model, sound = load_model(FOLDER / "speech.keras"), EXPECTED["sound"]
    assert_allclose(model(sound), EXPECTED["speech"], atol=1e-5)
    stream = unpickled("stream") if is_pickle else rb.Stream.load(FOLDER / "stream.npz", model)
    stream(sound[:, 43:])
    assert_allclose(stream.flush(), EXPECTED["speech"], atol=1e-5)


def test_a_decoder_goes_on_as_one_that_was_never_stored():
    stored, fresh, logits = unpickled("decoder"), rb.ctc.Decoder(beam_width=3), EXPECTED["logits"]
    assert stored.update(logits[:, 4:]) == fresh.update(logits)
    assert_allclose(stored.scores, fresh.scores)


def test_an_encoder_decoder_with_attention():
    found = load_model(FOLDER / "attention.keras")([EXPECTED["ids"], EXPECTED["ids"]])
    assert_allclose(found, EXPECTED["attention"], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("is_pickle", [False, True])
def test_a_learner_within_a_window(is_pickle):
    learner = unpickled("learner") if is_pickle else rb.OnlineLearner.load(FOLDER / "learner.npz")
    assert learner.steps_seen == 21
    x = EXPECTED["x"][:, 21:]
    assert_allclose(learner.learn(x, x, interval=True), EXPECTED["learner"], atol=1e-4)


@pytest.mark.slow
def test_a_forecaster_with_its_season_and_its_times():
    forecaster = rb.OnlineForecaster.load(FOLDER / "forecaster.npz")
    assert (forecaster.rows_seen, forecaster.seasons) == (100, [24])
    hours = pd.date_range("2026-01-05 04:00", periods=30, freq="h")
    feed = pd.DataFrame({"load": EXPECTED["y"][100:130]}, hours)
    found = forecaster.update(feed, EXPECTED["u"][100:132], interval=True)
    assert_allclose(found, EXPECTED["forecaster"], atol=1e-4)


def test_a_plant_with_its_residual_model():
    plant, u, y = load_model(FOLDER / "plant.keras"), EXPECTED["u"], EXPECTED["y"]
    found = plant.forecast(u[:250], y[:250], 5, u[250:255], level=0.9)
    assert_allclose(found, EXPECTED["plant"], atol=1e-4)
