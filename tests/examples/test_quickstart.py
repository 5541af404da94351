"""The first example, which runs as a process of its own, just as a user starts it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "examples/quickstart.py"


@pytest.mark.optimised
def test_both_methods_and_both_exports_agree(tmp_path):
    command = [sys.executable, SCRIPT, "--quick", "--output", tmp_path]
    text = subprocess.check_output(command, text=True, timeout=600).partition("squared error")[2]
    errors = {name: float(value) for name, value in re.findall(r"^  (.*?) +([\d.]+)$", text, re.M)}
    assert (round(errors["previous year"]), round(errors["AR(9)"])) == (638, 189)
    for name in ("LSTM by RTRL", "ONNX Runtime", "SavedModel"):
        assert errors[name] == pytest.approx(errors["LSTM by BPTT"], rel=1e-3)
    assert (tmp_path / "quickstart.png").stat().st_size > 0
