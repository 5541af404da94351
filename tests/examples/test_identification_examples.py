"""The identification examples, run as scripts with `--quick`, must beat their baselines."""

import re

import h5py
import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

pytestmark = pytest.mark.slow


def read_errors(output):
    """Return the first number that an example printed for each method."""
    errors = re.findall(r"^(.+): (?:MSE )?([\d.]+)", output, re.MULTILINE)
    return {method: float(error) for method, error in errors}


def test_tanks_on_a_made_up_tank(run_example, tmp_path):
    u = np.random.default_rng(0).uniform(0, 2, (2, 60)).repeat(5, axis=1)
    y = np.ones_like(u)
    for t in range(1, u.shape[1]):
        y[:, t] = 0.8 * y[:, t - 1] + 0.4 * u[:, t - 1] ** 2
    (tmp_path / "cascaded_tanks").mkdir()
    frame = pd.DataFrame(np.r_[u, y].T, columns=["uEst", "uVal", "yEst", "yVal"])
    frame.to_csv(tmp_path / "cascaded_tanks" / "dataBenchmark.csv", index=False)
    errors = read_errors(run_example("tanks"))
    assert errors["Selected"] < errors["Linear ARX"] / 2


@pytest.mark.optimised
def test_wiener_hammerstein_on_a_made_up_circuit(run_example, tmp_path):
    u = np.random.default_rng(0).normal(size=108_000)
    y = lfilter([0.2], [1, -1.2, 0.4], np.tanh(lfilter([0.4], [1, -0.6], u) + 0.5))
    (tmp_path / "wiener_hammerstein").mkdir()
    for part, rows in zip(("train", "valid", "test"), np.split(np.c_[u, y], 3), strict=True):
        path = tmp_path / "wiener_hammerstein" / f"WienerHammerstein_{part}.hdf5"
        with h5py.File(path, "w") as file:
            file["u"], file["y"] = rows.T
    errors = read_errors(run_example("wiener_hammerstein"))
    assert errors["State space"] < errors["Linear"] / 4


def test_sunspots(run_example):
    """The real series comes inside statsmodels."""
    errors = read_errors(run_example("sunspots"))
    assert max(errors["NARX"], errors["AR(9)"]) < errors["Previous year"] / 2
