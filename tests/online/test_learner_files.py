"""A saved learner continues exactly, and no failure spoils the file."""

import errno
import json
import os
import signal
import subprocess
import sys

import keras
import numpy as np
import pytest
from training.support import assert_close, chain, normal, regressor

import keras_rnnbook as rb

# Learns a little more, and dies halfway through saving that.
KILLED = """
import os, signal, sys
import numpy as np
import keras_rnnbook as rb

def die(file, **arrays):
    file.write(b"PK half of a file")
    file.flush()
    os.kill(os.getpid(), signal.SIGKILL)

learner = rb.OnlineLearner.load(sys.argv[1])
learner.learn(np.ones((1, 7, 2)), np.ones((1, 7, 1)))
learner.save(sys.argv[1])
learner.learn(np.ones((1, 7, 2)), np.ones((1, 7, 1)))
np.savez = die
learner.save(sys.argv[1])
"""


@pytest.fixture
def saved(tmp_path):
    model = regressor()
    model.compile("adam", "mse", gradient=rb.RTRL(block=1))
    learner = rb.OnlineLearner(model, update_every=3)
    learner.save(tmp_path / "learner")
    return learner, tmp_path / "learner"


def continue_alike(a, b):
    x, y = normal(1, 9, 2, seed=1), normal(1, 9, 1, seed=1)
    assert_close(*([one.learn(x, y).astype(float), *one.model.get_weights()] for one in (a, b)), 0)


def rewrite(path, change):
    with np.load(path) as archive:
        arrays = dict(archive)
    change(arrays)
    with path.open("wb") as file:
        np.savez(file, **arrays)


@pytest.mark.parametrize(
    "method", [rb.RTRL(block=1), pytest.param("snap1", marks=pytest.mark.slow)]
)
def test_saved_in_the_middle_of_a_window_with_dropout_and_a_schedule(method, tmp_path):
    model = regressor(keras.layers.Dropout(0.3), recurrent_dropout=0.3)
    rate = keras.optimizers.schedules.ExponentialDecay(0.05, 1, 0.9)
    model.compile(keras.optimizers.Adam(rate), "mse", gradient=method)
    learner = rb.OnlineLearner(model, update_every=3)
    learner.learn(normal(1, 7, 2), normal(1, 7, 1))
    learner.save(tmp_path / "learner")
    continue_alike(rb.OnlineLearner.load(tmp_path / "learner"), learner)


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
def test_saved_in_mixed_precision(policy, tmp_path):
    model = chain(rb.layers.SRN(1, return_sequences=True, dtype=policy))
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(), 128.0)
    model.compile(optimizer, "mse", gradient=rb.RTRL(3, block=1))
    learner = rb.OnlineLearner(model)
    learner.learn(normal(1, 7, 2), normal(1, 7, 1))
    assert optimizer.inner_optimizer.iterations == 2
    learner.save(tmp_path / "learner")
    continue_alike(rb.OnlineLearner.load(tmp_path / "learner"), learner)


@pytest.mark.slow
def test_a_process_killed_while_saving_resumes_from_the_save_before(saved):
    learner, path = saved
    process = subprocess.run([sys.executable, "-c", KILLED, path], timeout=300)
    assert process.returncode == -signal.SIGKILL
    learner.learn(np.ones((1, 7, 2)), np.ones((1, 7, 1)))
    continue_alike(rb.OnlineLearner.load(path), learner)


def test_a_full_disk_leaves_the_old_file_and_nothing_else(saved, monkeypatch):
    def fill(file, **arrays):
        file.write(b"PK half of a file")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    learner, path = saved
    before = path.read_bytes()
    monkeypatch.setattr(np, "savez", fill)
    with pytest.raises(OSError, match="No space"):
        learner.save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_damaged_files(saved):
    _, path = saved
    whole = path.read_bytes()
    middle = len(whole) // 2
    flipped = whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :]
    for content in (b"", b"some text", whole[:middle], whole[:-1], flipped):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"saved keras-rnnbook learner.*damaged"):
            rb.OnlineLearner.load(path)


def test_foreign_files(tmp_path):
    model = chain(rb.layers.SRN(2))
    model.save(tmp_path / "model.keras")
    rb.Stream(model).save(tmp_path / "stream")
    np.save(tmp_path / "array.npy", np.ones(3))
    np.savez(tmp_path / "arrays.npz", header=np.ones(3))
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match=f"{path.name}.*saved keras-rnnbook learner"):
            rb.OnlineLearner.load(path)


def test_a_file_that_lacks_a_part(saved):
    _, path = saved
    rewrite(path, lambda arrays: arrays.pop("model"))
    with pytest.raises(ValueError, match="damaged"):
        rb.OnlineLearner.load(path)


def test_a_newer_format(saved):
    def advance(arrays):
        arrays["header"] = json.dumps(json.loads(str(arrays["header"])) | {"version": 99})

    rewrite(saved[1], advance)
    with pytest.raises(ValueError, match=r"format 99.*Upgrade"):
        rb.OnlineLearner.load(saved[1])
