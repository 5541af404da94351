"""What users stored with a release opens whole in this one."""

import pickle
from functools import partial
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
from keras.saving import load_model
from numpy.testing import assert_allclose
from reference.pickles import read_pickle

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
    model = load_model(folder / f"{name}.keras")
    inputs = [expected[key] for key in given]
    assert_allclose(model(inputs if len(inputs) > 1 else inputs[0]), expected[name], atol=1e-5)
    assert model.gradient == gradient


@pytest.mark.parametrize("name", ["ar", "narx"])
def test_identified_models(folder, expected, name):
    model = load_model(folder / f"{name}.keras")
    found = model.predict_ahead(expected["u"], expected["record"], steps=2)
    assert_allclose(found, expected[name], atol=1e-5)


def test_stream(folder, expected):
    stream = rb.Stream.load(folder / "stream.npz", load_model(folder / "rtrl.keras"))
    assert_allclose(stream(expected["x"][:, 4:]), expected["rtrl"][:, 4:], atol=1e-5)


def test_learner(folder, expected):
    learner = rb.OnlineLearner.load(folder / "learner.npz")
    found = learner.learn(expected["x"][:, 4:], expected["y"][:, 4:])
    assert_allclose(found, expected["learner"], atol=1e-5)


@pytest.mark.parametrize(
    "name", ["bptt", *(pytest.param(name, marks=pytest.mark.slow) for name in ("rtrl", "snap1"))]
)
def test_learner_of_several_inputs_and_outputs_inside_a_window(name, tmp_path):
    """The release that wrote it lost the mask at the convolution, and so read gaps as zeros."""
    folder = Path(__file__).parent / "learners-1"
    expected, stored = np.load(folder / "expected.npz"), dict(np.load(folder / f"{name}.npz"))
    stored["waiting/0"] = np.nan_to_num(stored["waiting/0"])
    np.savez(tmp_path / "learner.npz", **stored)
    learner = rb.OnlineLearner.load(tmp_path / "learner.npz")
    x, point, each, last = (np.nan_to_num(expected[key]) for key in ("x", "point", "each", "last"))
    learner.learn([x[:, 5:10], point], [each[:, 5:10], last])
    for found, key in zip(learner.predict([x[:, 10:], point]), ("each", "last"), strict=True):
        assert_allclose(found, expected[f"{name}_{key}"], atol=1e-5)


@pytest.mark.slow
def test_a_learner_of_a_raw_feed_and_a_forecaster():
    folder = Path(__file__).parent / "feeds-2"
    expected = np.load(folder / "expected.npz")
    x, known = expected["x"][51:], expected["known"][51:]
    found = rb.OnlineLearner.load(folder / "learner.npz").learn(x[None], x[None], interval=True)
    assert_allclose(found.prediction, expected["learner"][0], rtol=1e-5)
    # The other channel jumps, and its outliers now count in its intervals.
    assert_allclose(np.array(found)[..., 1], expected["learner"][..., 1], rtol=1e-5)
    forecaster = rb.OnlineForecaster.load(folder / "forecaster.npz")
    assert forecaster.rows_seen == 51
    found = forecaster.update(x[:, :1], known)
    # The level has just jumped by 5,000, and moves by about 1 a step.
    assert_allclose(found[1:], expected["forecaster"][0, 1:], atol=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "read"), [("device-2/state.npz", np.load), ("device-3/state.bin", Path.read_bytes)]
)
def test_the_state_that_a_device_reached_comes_home(file, read):
    path = Path(__file__).parent / file
    expected = np.load(path.with_name("expected.npz"))
    learner = rb.OnlineLearner.load(path.with_name("learner.npz"))
    rb.export.load_state(learner, read(path))
    x = expected["x"][:, 40:]
    assert_allclose(learner.learn(x, x), expected["learner"], atol=1e-4)


PICKLES = Path(__file__).parent / "pickles-2"
unpickled = partial(read_pickle, PICKLES)


def test_pickled_models_streams_and_results():
    expected = np.load(PICKLES / "expected.npz")
    x, u, y = (expected[key] for key in "xuy")
    assert_allclose(unpickled("model")(x), expected["model"], atol=1e-5)
    assert_allclose(unpickled("stream")(x[:, 21:]), expected["model"][:, 21:], atol=1e-5)
    found = unpickled("plant").forecast(u[:300], y[:300], 5, u[300:305], level=0.9)
    assert_allclose(found, expected["plant"], atol=1e-4)
    assert_allclose(unpickled("forecast").upper, expected["plant"][2])
    assert_allclose(unpickled("error"), expected["guarded_error"])


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", ["plain", "guarded"])
def test_a_pickled_learner_keeps_the_guard_that_it_had(name):
    expected, learner = np.load(PICKLES / "expected.npz"), unpickled(name)
    x = expected["x"][:, 21:]
    assert_allclose(learner.learn(x, x), expected[name], atol=1e-5)
    assert_allclose(learner.error, expected[f"{name}_error"], atol=1e-5)
    assert pickle.loads(pickle.dumps(learner))._keyword_options()["guard"] == (name == "guarded")


def test_a_pickled_forecaster_keeps_all_that_it_had_learned():
    expected, forecaster = np.load(PICKLES / "expected.npz"), unpickled("forecaster")
    assert (forecaster.rows_seen, forecaster.last_time) == (400, "2026-01-17 15:00:00")
    assert_allclose(forecaster.error, expected["forecaster_error"])
    latest = forecaster.forecast(interval=True)
    assert_allclose(latest, expected["latest"])
    hours = pd.date_range("2026-01-17 16:00", periods=300, freq="h")
    assert latest.prediction["load"].index.equals(hours[:2])
    u, y = expected["u"][400:], expected["y"][400:]
    found = forecaster.update(pd.DataFrame({"load": y}, hours), u)
    new, old = (abs(x[:-1, 0, 0] - y[1:]) for x in (found, expected["forecaster"]))
    assert new[:10].mean() < 1.5 * old[:10].mean() and new.mean() < old.mean()


def test_a_key_that_a_file_lacks_is_an_error():
    learner = unpickled("guarded")
    arrays = learner.__reduce__()[2]
    del arrays["step/inputs/0/guard/low"]
    with pytest.raises(ValueError, match="inputs/0/guard/low"):
        learner.__setstate__(arrays)


MODELS = Path(__file__).parent / "models-2"


@pytest.mark.parametrize(
    "name",
    ["narx", *(pytest.param(x, marks=pytest.mark.slow) for x in ("state_space", "selected"))],
)
def test_a_plant_keeps_its_columns_its_intervals_and_what_adapt_starts_from(name):
    expected, plant = np.load(MODELS / "expected.npz"), load_model(MODELS / f"{name}.keras")
    u, y = expected["u"], expected["y"]
    valve = pd.DataFrame({"other": 0, "valve": u[:250]})
    found = plant.forecast(valve, y[:250], 20, u[250:270], level=0.9)
    assert_allclose(found, expected[name], atol=1e-4)
    assert len(plant.trials) == (name == "selected")
    plant.adapt(u[300:800], y[300:800])
    assert_allclose(plant.simulate(u[800:], y[800:850]), expected[f"{name}_adapted"], atol=1e-3)


def test_element_wise_layers_and_their_learner():
    expected, model = np.load(MODELS / "expected.npz"), load_model(MODELS / "elementwise.keras")
    x = expected["x"]
    assert_allclose(model(x), expected["elementwise"], atol=1e-5)
    assert (model.gradient, model.get_compile_config()["missing"]) == (rb.SnAp1(), "value")
    assert model.layers[0].get_config()["min_radius"] == 0.5
    found = rb.OnlineLearner.load(MODELS / "learner.npz").learn(x[:, 4:], x[:, 4:])
    assert_allclose(found, expected["learner"], atol=1e-5)


def test_a_stream_within_its_warm_up():
    expected = np.load(MODELS / "expected.npz")
    stream = rb.Stream.load(MODELS / "stream.npz", load_model(MODELS / "strided.keras"))
    assert_allclose(stream(expected["x"][:, 2:8]), expected["strided"], atol=1e-5)


REGISTERED = {
    "cells": "GRUCell KalmanCell LRUCell LSTMCell MinGRUCell NARXCell SRNCell StackedCell "
    "StateSpaceCell TDNNCell",
    "ctc": "ErrorRate",
    "layers": "Bidirectional GRU LRU LSTM LogMel MaskNaN MaskedMean MinGRU NARX RNN SRN Stacked "
    "TDNN",
    "models": "AR Correction EncoderDecoder NARX Scaling SequenceClassifier SequenceTagger "
    "SourceAttention StateSpace",
    "training": "BPTT Functional RTRL Sequential SnAp1",
}


def test_classes_keep_the_names_that_files_know_them_by():
    known = keras.saving.get_custom_objects()
    names = {f"keras_rnnbook.{p}>{name}" for p, own in REGISTERED.items() for name in own.split()}
    assert {name for name in known if name.startswith("keras_rnnbook")} == names
    assert all(keras.saving.get_registered_name(known[name]) == name for name in names)


# A pickle names each class by its module. These are where release 0.2.0 had them.
PICKLED_PATHS = {
    "cells.base": "Cell",
    "cells.gru": "GRUCell",
    "cells.lru": "LRUCell",
    "cells.lstm": "LSTMCell",
    "cells.min_gru": "MinGRUCell",
    "cells.narx": "NARXCell",
    "cells.srn": "SRNCell",
    "cells.stacked": "StackedCell",
    "cells.tdnn": "TDNNCell",
    "export.report": "ExportError Report",
    "gradients.methods": "BPTT RTRL SnAp1",
    "graph.stream": "Stream",
    "layers.bidirectional": "Bidirectional",
    "layers.masking": "MaskNaN",
    "layers.named": "GRU LRU LSTM MinGRU NARX SRN TDNN",
    "layers.rnn": "RNN",
    "layers.stacked": "Stacked",
    "layers.streamable": "Streamable",
    "models.encoder_decoder": "EncoderDecoder",
    "models.labelling": "SequenceClassifier SequenceTagger",
    "online.forecaster": "OnlineForecaster",
    "online.learner": "OnlineLearner",
    "online.scores": "Bounded RunningError",
    "ops.weights": "Weights",
    "sysid.ar": "AR",
    "sysid.diagnostics": "Diagnosis",
    "sysid.dynamic": "Forecast",
    "sysid.linearization": "Linearization",
    "sysid.narx": "NARX",
    "sysid.state_space": "StateSpace",
    "training.flow": "GradientFlow",
    "training.model": "Functional Model Sequential",
    "training.storing": "_unpickled",
}


def test_a_pickle_finds_each_public_class_and_result_where_it_was_released():
    for module, names in PICKLED_PATHS.items():
        for name in names.split():
            reference = f"ckeras_rnnbook.{module}\n{name}\n.".encode()
            assert callable(pickle.loads(reference))
