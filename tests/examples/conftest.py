"""The examples run in the tests' own process, which saves importing TensorFlow for each."""

import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    """Return a function that runs an example with `--quick` on the data in `tmp_path`.

    It checks that the example has saved its plot, and returns what the example printed.
    """
    monkeypatch.setenv("RNNBOOK_DATA", str(tmp_path))
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(name, *flags):
        script, plots = str(EXAMPLES / f"{name}.py"), tmp_path / "plots"
        monkeypatch.setattr(sys, "argv", [script, "--quick", "--output", str(plots), *flags])
        runpy.run_path(script, run_name="__main__")
        assert (plots / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        return capsys.readouterr().out

    yield run
    # The examples import each other by plain names, which other tests must not find.
    for path in EXAMPLES.glob("*.py"):
        if getattr(sys.modules.get(path.stem), "__file__", None) == str(path):
            del sys.modules[path.stem]
