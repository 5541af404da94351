"""The package as pip installs it, used away from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import keras_rnnbook as rb

ROOT = Path(__file__).parents[1]
JOB = """
import keras, numpy as np, keras_rnnbook as rb
assert "installed" in rb.__file__
model = rb.Sequential([keras.Input((None, 1)), rb.layers.GRU(2)])
model.compile("adam", "mse", gradient="rtrl")
model.fit(np.ones((2, 40, 1)), np.ones((2, 2)), verbose=0)
model.save("model.keras")
x, stream = np.random.rand(1, 4, 1), rb.Stream(model)
assert np.allclose([stream(x[:, :1]), stream(x[:, 1:])][1], model(x), atol=1e-5)
assert np.allclose(rb.Stream(model, native=True)(x), model(x), atol=1e-5)
assert rb.export.to_litert(model, "model.tflite").error < 1e-4
"""


@pytest.mark.slow
def test_a_wheel_and_a_git_url_install_the_same_package_which_does_the_job_quietly(tmp_path):
    def run(*command, **options):
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, **options)

    def installed(source, folder):
        run(*pip, "install", "--no-deps", "--no-compile", "--target", folder, source, check=True)
        files = (tmp_path / folder).glob("keras_rnnbook/**/*.*")
        return {path.relative_to(tmp_path / folder): path.read_bytes() for path in files}

    skipped = shutil.ignore_patterns(
        "node_modules", ".*", "build", "output", "*.egg-info", "__pycache__"
    )
    shutil.copytree(ROOT, tmp_path / "source", ignore=skipped)
    git = "git", "-C", "source", "-c", "user.name=test", "-c", "user.email=test@example.org"
    for step in ["init"], ["add", "."], ["commit", "-m", "All"]:
        run(*git, *step, check=True)
    pip = sys.executable, "-m", "pip"
    run(*pip, "wheel", "--no-deps", "./source", check=True)
    (wheel,) = tmp_path.glob(f"keras_rnnbook-{rb.__version__}-*.whl")
    files = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in files if ".dist-info/" not in name} == {
        "keras_rnnbook",
        "_rnnbook_export.py",
    }
    assert "keras_rnnbook/py.typed" in files

    url = f"git+{(tmp_path / 'source').as_uri()}"
    assert installed(wheel, "installed") == installed(url, "cloned")
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "installed")}
    trained = run(sys.executable, "-c", JOB, env=environment | {"PATH": ""})  # with no `cc`
    assert trained.returncode == 0, trained.stderr
    assert "Warning" not in trained.stderr and "retracing" not in trained.stderr

    del environment["TF_CPP_MIN_LOG_LEVEL"]
    command = tmp_path / "installed/bin/rnnbook-export"
    exported = run(command, "model.keras", "model.onnx", env=environment)
    assert (exported.returncode, exported.stderr) == (0, "")
    assert "GRU node" in exported.stdout
    refused = run(command, "absent.keras", "model.onnx", env=environment)
    assert (refused.returncode, len(refused.stderr.splitlines())) == (1, 1)
