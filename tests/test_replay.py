"""The train steps that a GPU host would replay through JAX, replayed on the CPU."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
WITHOUT_TENSORFLOW = (
    "import runpy, sys; sys.modules['tensorflow'] = None; sys.path.insert(0, '.'); "
    "runpy.run_path('replay.py', run_name='__main__')"
)


@pytest.mark.slow
def test_recorded_steps_give_the_same_gradients_through_jax(tmp_path):
    def python(*arguments):
        command = [sys.executable, *arguments, tmp_path]
        return subprocess.run(command, cwd=BENCHMARKS, capture_output=True, text=True, timeout=900)

    recorded = python("record.py", "--quick")
    assert recorded.returncode == 0, recorded.stderr
    replayed = python("-c", WITHOUT_TENSORFLOW)
    assert "6 programs agree" in replayed.stdout, replayed.stderr

    first, *others = sorted(tmp_path.iterdir())
    for file in others:
        # Nothing calls out to the host or to a vendor's library.
        assert "custom_call" not in json.loads(file.read_text())["program"]
        file.unlink()
    case = json.loads(first.read_text())
    case["expected"][1][0] *= 1.01
    first.write_text(json.dumps(case))
    assert "AssertionError" in python("-c", WITHOUT_TENSORFLOW).stderr
