"""The online examples run from end to end, on made-up data."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest

pytestmark = pytest.mark.slow


def read_table(output):
    """Return the figure that an example printed in each row of its table."""
    rows = re.findall(r"^(.+?) {2,}([\d.]+)%?$", output, re.MULTILINE)
    return {row: float(value) for row, value in rows}


@pytest.fixture
def table(tmp_path):
    """Write and return a table of bike rentals, whose demand triples at the new year."""
    generator = np.random.default_rng(0)
    hours = pd.date_range("2011-11-15", "2012-02-15", freq="h")
    table = pd.DataFrame({"dteday": hours.date, "yr": hours.year - 2011, "hr": hours.hour})
    table["workingday"] = (hours.day_of_week < 5).astype(int)
    table["weathersit"] = generator.integers(1, 4, len(table))
    table[["temp", "hum", "windspeed"]] = generator.uniform(size=(len(table), 3))
    table["cnt"] = generator.poisson((1 + 2 * table.yr) * (60 + 50 * np.sin(table.hr * np.pi / 6)))
    (tmp_path / "bike_sharing").mkdir()
    table.to_csv(tmp_path / "bike_sharing" / "hour.csv")
    return table


def test_bikes(run_example, table):
    errors = read_table(run_example("bikes"))
    previous = (table.cnt.diff()[table.yr == 1] ** 2).mean() ** 0.5
    assert errors["Previous hour"] == pytest.approx(previous, abs=0.06)
    for name in ("Online linear", "RTRL", "SnAp1", "BPTT(truncate=8)", "OnlineForecaster"):
        assert errors[name] < min(previous, errors["RTRL, frozen after 2011"])
    assert 85 < errors["Within its 90% interval"] < 95


@pytest.mark.skipif(not all(map(shutil.which, ["make", "cc"])), reason="needs make and cc")
def test_bikes_on_device(run_example, table):
    errors = read_table(run_example("bikes_on_device"))
    for name, furthest in [("Learning file", "The file"), ("Learning in C", "The C")]:
        assert errors[name] < errors["Frozen file"] / 2
        assert errors[name] == pytest.approx(errors["RTRL in Python"], abs=0.011)
        assert errors[furthest] < 1e-4 * table.cnt.max()


def test_recall(run_example):
    errors = read_table(run_example("recall"))
    assert errors["Always zero"] == pytest.approx(3**-0.5, abs=0.05)
    assert errors["RTRL"] < errors["Always zero"] / 2 < errors["BPTT(truncate=32)"]


def test_ett(run_example, tmp_path):
    t, generator = np.arange(1800)[:, None], np.random.default_rng(0)
    x = 30 + 5 * np.sin(t * np.pi / 12 + [0, 1]) + generator.normal(size=(1800, 2))
    (tmp_path / "ett").mkdir()
    hours = pd.date_range("2016-07-01", periods=1800, freq="h", name="date")
    pd.DataFrame(x, hours, ["HUFL", "OT"]).to_csv(tmp_path / "ett" / "ETTh2.csv")

    errors, z = read_table(run_example("ett")), x / x[:360].std(axis=0)
    last = np.mean([(z[t + 1 : t + 25] - z[t]) ** 2 for t in range(449, 1776)])
    assert errors["Last value"] == pytest.approx(last, abs=6e-4)
    # No honest forecast is below the noise.
    for name in ("Online ridge", "OnlineForecaster"):
        assert 1 < errors[name] * x[:360].var() < 1.5
    assert 85 < errors["Within its 90% interval"] < 95


def test_reber(run_example):
    shares = read_table(run_example("reber"))
    # A short run learns that a `T` or a `P` is due, though not yet which.
    assert list(shares) == ["Chance", "RTRL", "BPTT(truncate=2)"]
    assert min(shares.values()) > 25
