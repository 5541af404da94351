"""The tutorials run as they are written, and find what they say.

Two of them download their data. Those run on a made-up table, unless `RNNBOOK_DATA` has the file.
"""

import os
import runpy
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from reference.manual import ROOT, blocks, run

import keras_rnnbook as rb

pytestmark = pytest.mark.optimised
TUTORIALS = ROOT / "docs/tutorials"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def provide(page, folder, file, made_up):
    """Stand in for a page's download, after checking that its address is that of the examples."""
    datasets = runpy.run_path(str(ROOT / "examples/datasets.py"))
    address = f"{datasets['HOST']}/{datasets['SOURCES'][folder]}/{file}"
    assert blocks(page, "sh") == [f"curl -O {address}\n"]
    if "RNNBOOK_DATA" in os.environ:
        shutil.copy(datasets["fetch"](folder, file), file)
    else:
        made_up.to_csv(file, index=False)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs cc")
def test_train_stream_and_deploy():
    page = TUTORIALS / "stream.md"
    names = run(page)
    assert names["accuracy"] > 0.85
    Path("main.c").write_text(*blocks(page, "c"))
    subprocess.run(["sh", "-ec", *blocks(page, "sh")], check=True)
    assert np.array_equal(np.loadtxt("guesses.txt"), names["live"][0].argmax(axis=1))
    assert Path("stream.png").stat().st_size > 0


def test_learn_online():
    hours = pd.date_range("2011-11-01", "2012-03-01", freq="h")
    demand = np.linspace(1, 4, len(hours)) ** 2 * (30 + 25 * np.sin(hours.hour * np.pi / 12))
    counts = np.random.default_rng(0).poisson(demand)
    table = pd.DataFrame({"dteday": hours.date, "hr": hours.hour, "cnt": counts})
    page = TUTORIALS / "online.md"
    provide(page, "bike_sharing", "hour.csv", table.drop([100, 2000]))
    names = run(page)
    assert names["rmse"].idxmin() == "Learning"
    assert {24, 168} <= set(names["forecaster"].seasons)
    assert names["forecast"].index[0] == names["rentals"].index[-1] + pd.Timedelta(hours=1)
    assert Path("online.png").stat().st_size > 0


def test_identify_a_plant(monkeypatch):
    u = np.random.default_rng(0).uniform(1, 4, (2, 120)).repeat(5, axis=1)
    y = np.ones_like(u)
    for t in range(1, u.shape[1]):
        y[:, t] = 0.8 * y[:, t - 1] + 0.1 * u[:, t - 1] ** 2
    table = pd.DataFrame(np.r_[u, y].T, columns=["uEst", "uVal", "yEst", "yVal"])
    page = TUTORIALS / "plant.md"
    provide(page, "cascaded_tanks", "dataBenchmark.csv", table)
    if "RNNBOOK_DATA" not in os.environ:  # The made-up tank needs no long search.
        select = rb.models.select
        monkeypatch.setattr(rb.models, "select", lambda u, y, seconds: select(u, y, seconds=25))
    names = run(page)
    assert names["report"].rmse < names["baseline"].rmse
    assert Path("plant.png").stat().st_size > 0
