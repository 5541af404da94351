"""Runs the code in the README, the manual and the docstrings."""

import doctest
import importlib
import pkgutil
import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from reference.manual import PAGES, ROOT, blocks, run

import keras_rnnbook as rb

MODULES = [found.name for found in pkgutil.walk_packages(rb.__path__, "keras_rnnbook.")]

# The tutorials have tests of their own, which also check what they find.
GUIDES = [page for page in PAGES if blocks(page) and page.parent.name != "tutorials"]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=pytest.mark.optimised) for page in GUIDES],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_the_code_of_a_page_runs(page):
    assert run(page)["rb"] is rb


@pytest.mark.slow
def test_uses_that_the_manual_describes_without_code():
    """A plant's open-loop model learns online, and `batches` feeds a model that masks NaN."""
    u = np.random.default_rng(0).uniform(-1, 1, 200)
    y = np.convolve(u, [0, 1, 0.5])[:200]
    plant = rb.models.NARX(input_delays=[1], output_delays=2, hidden_units=2)
    plant.identify(u[:150], y[:150], iterations=3, verbose=False)
    tracker = plant.open_loop()
    tracker.compile(keras.optimizers.SGD(1e-3), "mse", gradient="rtrl")
    predicted = rb.OnlineLearner(tracker).learn([u[None, 150:], y[None, 150:]], y[None, 150:])
    assert np.isfinite(predicted).all()

    recurrent = rb.layers.SRN(1, return_sequences=True)
    model = rb.Sequential([keras.Input((None, 3)), rb.layers.MaskNaN(), recurrent])
    model.compile("adam", "mse")
    sequences = [np.ones((steps, 3)) for steps in (4, 9, 2, 7)]
    batches = rb.batches(sequences, [x[:, :1] for x in sequences], batch_size=2)
    assert np.isfinite(model.fit(batches, verbose=0).history["loss"]).all()


@pytest.mark.slow
def test_the_examples_in_docstrings_hold():
    names = {"keras": keras, "np": np, "rb": rb, "tf": tf}
    results = [doctest.testmod(importlib.import_module(m), globs=names) for m in MODULES]
    assert sum(result.attempted for result in results) > 50
    assert sum(result.failed for result in results) == 0


def test_the_scripts_that_the_manual_names_take_its_flags():
    text = "\n".join(page.read_text("utf-8") for page in PAGES if page.stem != "architecture")
    commands = re.findall(r"(?:python |`)(?:examples/|benchmarks/)?(\w+\.py)([^`#\n]*)", text)
    assert len(commands) > 20
    for script, flags in commands:
        (path,) = [*ROOT.glob(f"examples/{script}"), *ROOT.glob(f"benchmarks/{script}")]
        source = path.read_text("utf-8")
        imported = [x for x in path.parent.glob("*.py") if re.search(rf"\b{x.stem}\b", source)]
        source += "".join(x.read_text("utf-8") for x in imported)
        assert all(f'"{flag}"' in source for flag in re.findall(r"--[\w-]+", flags)), script
