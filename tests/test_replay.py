"""What `fit` runs on a GPU, without one: compiled for an H100, and replayed on the CPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="The CUDA plugin needs Linux.")

WITHOUT_TENSORFLOW = (
    "import runpy, sys; sys.modules['tensorflow'] = None; sys.path.insert(0, '.'); "
    "runpy.run_path('replay.py', run_name='__main__')"
)
COMPILE_ALL = """
import json, pathlib, sys, kernels
for file in pathlib.Path(sys.argv[1]).iterdir():
    case = json.loads(file.read_text())
    for program in case["programs"]:
        unknown = kernels.launches(kernels.compiled(program["text"])).unknown
        print(case["peer"], unknown > 0)
"""


def python(*arguments):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=Path(__file__).parents[1] / "benchmarks",
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
        timeout=1200,
    )


@linux_only
def test_an_h100_knows_every_trip_count_and_launches_six_kernels_a_step():
    done = python("kernels.py", "--cases", "LSTM", "LSTM rtrl")
    assert done.returncode == 0, done.stderr
    rows = [line.strip("| ").split(" | ") for line in done.stdout.splitlines() if "| LSTM" in line]
    figures = {name: list(map(float, numbers)) for name, *numbers in rows}
    assert list(figures) == ["LSTM", "LSTM rtrl"]
    for programs, loops, unknown, _ in figures.values():
        assert 0 < programs <= 6  # for 20 lengths: three lengths of segment, forward and backward
        assert loops > 0
        assert unknown == 0
    assert figures["LSTM"][-1] <= 6


@linux_only
def test_recorded_steps_compile_for_an_h100_and_give_the_same_results_through_jax(tmp_path):
    recorded = python("record.py", tmp_path, "--kinds", "SRN", "--shapes", "4x16x3x8")
    assert recorded.returncode == 0, recorded.stderr
    replayed = python("-c", WITHOUT_TENSORFLOW, tmp_path)
    assert "8 programs agree" in replayed.stdout, replayed.stderr
    compiled = python("-c", COMPILE_ALL, tmp_path)
    # Only stock Keras's program has a loop of unknown trip count, which shows that we see one.
    peers = [*2 * ["bptt", "any length"], "rtrl", "snap1", "whole step"]
    ours = [f"{peer} False" for peer in peers]
    assert sorted(compiled.stdout.splitlines()) == sorted([*ours, "stock XLA True"]), (
        compiled.stderr
    )

    first, *others = sorted(tmp_path.iterdir())
    for file in others:
        file.unlink()
    case = json.loads(first.read_text())
    case["programs"][0]["expected"][0][0] *= 1.01
    first.write_text(json.dumps(case))
    assert "AssertionError" in python("-c", WITHOUT_TENSORFLOW, tmp_path).stderr
