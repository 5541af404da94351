"""The identification examples, run as scripts with `--quick`, must beat their baselines."""

import os
import re
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

pytestmark = pytest.mark.slow


def run(example, folder):
    """The first number that the example printed for each method."""
    script = Path(__file__).parents[2] / "examples" / f"{example}.py"
    result = subprocess.run(
        [sys.executable, script, "--quick", "--output", folder],
        env=os.environ | {"RNNBOOK_DATA": str(folder)},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    assert (folder / f"{example}.png").read_bytes().startswith(b"\x89PNG")
    scores = re.findall(r"^(.+): (?:MSE )?([\d.]+)", result.stdout, re.MULTILINE)
    return {method: float(score) for method, score in scores}


def test_tanks_on_a_made_up_tank(tmp_path):
    u = np.random.default_rng(0).uniform(0, 2, (2, 60)).repeat(5, axis=1)
    y = np.ones_like(u)
    for t in range(1, u.shape[1]):
        y[:, t] = 0.8 * y[:, t - 1] + 0.4 * u[:, t - 1] ** 2
    (tmp_path / "cascaded_tanks").mkdir()
    frame = pd.DataFrame(np.r_[u, y].T, columns=["uEst", "uVal", "yEst", "yVal"])
    frame.to_csv(tmp_path / "cascaded_tanks" / "dataBenchmark.csv", index=False)
    scores = run("tanks", tmp_path)
    assert scores["Selected"] < scores["Linear ARX"] / 2


@pytest.mark.optimised
def test_wiener_hammerstein_on_a_made_up_circuit(tmp_path):
    u = np.random.default_rng(0).normal(size=108_000)
    y = lfilter([0.2], [1, -1.2, 0.4], np.tanh(lfilter([0.4], [1, -0.6], u) + 0.5))
    (tmp_path / "wiener_hammerstein").mkdir()
    for part, rows in zip(("train", "valid", "test"), np.split(np.c_[u, y], 3), strict=True):
        path = tmp_path / "wiener_hammerstein" / f"WienerHammerstein_{part}.hdf5"
        with h5py.File(path, "w") as file:
            file["u"], file["y"] = rows.T
    scores = run("wiener_hammerstein", tmp_path)
    assert scores["State space"] < scores["Linear"] / 4


def test_sunspots(tmp_path):
    """The real series comes inside statsmodels."""
    scores = run("sunspots", tmp_path)
    assert max(scores["NARX"], scores["AR(9)"]) < scores["Previous year"] / 2
