"""The first example, which runs as a process of its own, just as `make demo` starts it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "examples/quickstart.py"


@pytest.mark.optimised
def test_every_way_to_run_the_model_agrees_and_tensorflow_stays_quiet(tmp_path):
    command = [sys.executable, SCRIPT, "--quick", "--output", tmp_path]
    environment = {key: value for key, value in os.environ.items() if not key.startswith("TF_")}
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, env=environment)
    assert (done.returncode, done.stderr) == (0, "")
    lines = re.findall(r"^  (.*?) +([\d.]+)$", done.stdout, re.M)
    errors = {name: float(value) for name, value in lines}
    assert (round(errors["Previous year"]), round(errors["AR(9)"])) == (638, 189)
    for name in "LSTM by RTRL", "ONNX Runtime", "SavedModel", "In TensorFlow", "In native code":
        assert errors[name] == pytest.approx(errors["LSTM by BPTT"], rel=1e-3)
    assert (tmp_path / "quickstart.png").stat().st_size > 0
