"""An export leaves the process, and the model that other threads use, as they are."""

import logging
import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import keras_rnnbook as rb
from keras_rnnbook.export import host
from keras_rnnbook.online.learning.session import Session

ROOT = Path(__file__).parents[2]
SWITCH = "ORT_DISABLE_TELEMETRY"
# It takes the runtime's place, so that nothing can be sent.
STAND_IN = f"""
import os
seen, calls = os.environ.get("{SWITCH}"), []
InferenceSession = None
def disable_telemetry_events():
    calls.append("off")
"""


def model():
    return rb.Sequential([keras.Input((None, 2)), rb.layers.TDNN(1, 1)])


@pytest.mark.parametrize("before", [None, "0"])
def test_the_runtime_is_imported_with_telemetry_off(tmp_path, monkeypatch, before):
    (tmp_path / "onnxruntime.py").write_text(STAND_IN)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "onnxruntime")
    monkeypatch.delenv(SWITCH) if before is None else monkeypatch.setenv(SWITCH, before)
    runtime = host.import_onnx_runtime()
    assert (runtime.seen, runtime.calls, os.environ.get(SWITCH)) == ("1", ["off"], before)


@pytest.mark.parametrize(
    "script",
    [
        "export/onnx_stream.py",
        "export/onnx_learner.py",
        "export/onnx_search.py",
        "examples/common.py",
        "benchmarks/harness.py",
    ],
)
def test_the_scripts_turn_telemetry_off(tmp_path, script):
    (tmp_path / "onnxruntime.py").write_text(STAND_IN)
    code = "import runpy, sys; runpy.run_path(sys.argv[1]); import onnxruntime as o; print(o.seen)"
    environment = {name: x for name, x in os.environ.items() if name != SWITCH}
    environment["PYTHONPATH"] = str(tmp_path)
    command = [sys.executable, "-c", code, ROOT / script]
    assert subprocess.check_output(command, env=environment, text=True).strip() == "1"


@pytest.mark.parametrize("export", ["to_litert", "to_onnx", "to_saved_model"])
def test_the_root_logger_is_left_alone(tmp_path, monkeypatch, export):
    monkeypatch.setattr(logging.root, "handlers", [])
    level = logging.root.level
    getattr(rb.export, export)(model(), tmp_path / "m")
    assert (logging.root.handlers, logging.root.level) == ([], level)


@pytest.mark.slow
def test_a_learners_variables_never_move(tmp_path, monkeypatch):
    (live := model()).compile("adam", "mse", gradient="rtrl")
    learner, seen, learn = rb.OnlineLearner(live), [], Session.learn
    variables = [v.value for v in live.weights + live.optimizer.variables]

    def values():
        return np.concatenate([np.ravel(v) for v in variables])

    def watched(*args):
        outputs = learn(*args)
        seen.append(values())
        return outputs

    before = values()
    monkeypatch.setattr(Session, "learn", watched)
    rb.export.to_onnx(learner, tmp_path / "m.onnx")
    assert len(seen) > 1
    for during in seen:
        assert_array_equal(during, before)


def test_an_export_that_succeeds_logs_no_failure(tmp_path, caplog):
    """tf2onnx does not rewrite float64 products, but C has them."""
    x = keras.Input((None, 2), dtype="float64")
    y = keras.layers.Dense(2, keras.ops.expm1, dtype="float64")(x)
    assert rb.export.to_c(rb.Model(x, y), tmp_path / "model").error < 1e-9
    assert not [record for record in caplog.records if record.name.startswith("tf2onnx")]


def test_litert_without_its_extra_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert.interpreter", None)
    model = rb.Sequential([keras.Input((None, 1)), rb.layers.SRN(1)])
    with pytest.raises(ImportError, match="extra `litert`"):
        rb.export.to_litert(model, tmp_path / "model.tflite")
    assert not any(tmp_path.iterdir())
