"""A streaming ONNX file behind a real server, started on loopback by the kit's own commands."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference.manual import CLIENTS, ROOT, blocks

import keras_rnnbook as rb

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("mlflow"),
    pytest.mark.skipif(not find_spec("mlflow"), reason="needs mlflow-skinny"),
]
DIRECT = build_opener(ProxyHandler({}))
LENGTHS = 1, 4, 2, 5  # of the chunks of a stream


@pytest.fixture(scope="module")
def model(kit):
    """It takes integers, and keeps its state in float32 and float64."""
    ids = keras.Input((None,), dtype="int32", name="ids")
    words = keras.layers.Embedding(7, 3, mask_zero=True, name="words")
    y = rb.layers.LSTM(4, return_sequences=True, name="y")(words(ids))
    return kit.randomised(rb.Model(ids, [y, keras.layers.GlobalAveragePooling1D(name="mean")(y)]))


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mlflow")
    (folder / "export").symlink_to(ROOT / "export")
    rb.export.to_onnx(model, folder / "model.onnx", streaming=True)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    (script,) = [x for x in blocks(CLIENTS, "sh") if "mlflow models serve" in x]
    assert "--host 127.0.0.1 --port 5001" in script
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            ["sh", "-ec", script.replace("5001", str(port))],
            cwd=folder,
            env=os.environ | {"PATH": path},
            stdout=log,
            stderr=log,
            start_new_session=True,  # so that its children can be stopped with it
        )
    try:
        deadline = time.monotonic() + 180
        # Once it says so, the port is its own.
        while f"running on http://127.0.0.1:{port}" not in (said := (folder / "log").read_text()):
            assert process.poll() is None and time.monotonic() < deadline, said
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}/invocations"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def step(server, ids, state):
    body = json.dumps({"inputs": {"ids": ids.tolist()} | state}).encode()
    request = Request(server, body, {"Content-Type": "application/json"})
    with DIRECT.open(request, timeout=60) as reply:
        results = json.load(reply)["predictions"]
    return results, {name: results[f"next_{name}"] for name in state}


def zeros(rows):
    sizes = {"y_h": 4, "y_c": 4, "mean_sum": 4, "mean_count": 1}
    return {f"state_{name}": [[0] * size] * rows for name, size in sizes.items()}


def test_four_clients_at_once_each_get_their_own_stream(model, server):
    def client(ids):
        state, outputs = zeros(len(ids)), []
        for chunk in np.split(ids, np.cumsum(LENGTHS)[:-1], axis=1):
            results, state = step(server, chunk, state)
            outputs.append(results["y"])
        return np.hstack(outputs), results["mean"]

    random = np.random.default_rng(0)
    streams = [random.integers(0, 7, (rows, sum(LENGTHS))) for rows in (1, 1, 2, 3)]
    with ThreadPoolExecutor(4) as pool:
        for ids, found in zip(streams, pool.map(client, streams), strict=True):
            for ours, expected in zip(found, model(ids), strict=True):
                assert_allclose(ours, expected, atol=1e-6)


def test_a_bad_id_is_an_error_reply_and_the_server_goes_on(model, server):
    with pytest.raises(HTTPError, match="400") as refusal:
        step(server, np.array([[-1]]), zeros(1))
    with refusal.value as reply:
        assert b"while evaluating the model" in reply.read()
    results, _ = step(server, ids := np.array([[3]]), zeros(1))
    assert_allclose(results["y"], model(ids)[0], atol=1e-6)
