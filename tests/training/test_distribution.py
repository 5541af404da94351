"""Two replicas reach the weights, losses and metrics of one device."""

import functools
import json
import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import tensorflow as tf
from training import replicated
from training.support import assert_close

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("replicas"),  # so that only one worker trains them
]


def run(kind, folder, environments):
    """Runs one process for each environment, all at once, and returns their results."""
    files = [folder / f"{i}.pickle" for i in range(len(environments))]
    shared = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "no_proxy": "127.0.0.1"}
    processes = [
        subprocess.Popen([sys.executable, replicated.__file__, kind, file], env=shared | own)
        for file, own in zip(files, environments, strict=True)
    ]
    try:
        assert not any(process.wait(timeout=900) for process in processes)
    finally:
        for process in processes:
            process.kill()
    return [pickle.loads(file.read_bytes()) for file in files]


@pytest.fixture(scope="module")
def mirrored(tmp_path_factory):
    return run("mirrored", tmp_path_factory.mktemp("mirrored"), [{}])


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{s.getsockname()[1]}" for s in (a, b)]}
    configs = [{"cluster": cluster, "task": {"type": "worker", "index": i}} for i in range(2)]
    environments = [{"TF_CONFIG": json.dumps(config)} for config in configs]
    return run("workers", tmp_path_factory.mktemp("workers"), environments)


@functools.cache
def alone(name):
    return replicated.train(tf.distribute.get_strategy(), name)


def check(result, name):
    if isinstance(result, str):
        pytest.fail(result, pytrace=False)
    assert_close(result["weights"], alone(name)["weights"], 1e-5)
    assert_close(result["history"], alone(name)["history"], 1e-5)


@pytest.mark.parametrize("name", replicated.METHODS)
def test_two_devices(mirrored, name):
    check(mirrored[0][name], name)


@pytest.mark.parametrize("name", replicated.ACROSS_WORKERS)
def test_two_workers(workers, name):
    for results in workers:
        check(results[name], name)
