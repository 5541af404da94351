import json
import shutil
import subprocess
from pathlib import Path

import keras
import numpy as np
import onnx.parser
import pytest
from numpy.testing import assert_allclose

import keras_rnnbook as rb

KIT = Path(__file__).parents[2] / "export"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("javascript"),  # so that the model is exported once
    pytest.mark.skipif(
        not (shutil.which("node") and (KIT / "node_modules/onnxruntime-web").exists()),
        reason="needs node, and `npm install` in export/",
    ),
]
# Two streams share a session. No call is awaited, and each buffer is overwritten at once.
DRIVER = """
import { InferenceSession, Tensor } from "onnxruntime-web";
import { OnnxStream } from "./onnx_stream.mjs";

const { path, batch, chunks } = await new Response(process.stdin).json();
const session = await InferenceSession.create(path);
const streams = [new OnnxStream(session, batch), new OnnxStream(session, batch)];
const plain = (results) => Object.entries(results).map(([name, y]) => [name, y.dims, [...y.data]]);
const calls = chunks.map((chunk) => streams.map((stream) => {
  const feed = {};
  for (const [name, type, data, dims] of chunk)
    feed[name] = new Tensor(type, data.map(Number), dims);
  const call = stream.run(feed);
  for (const x of Object.values(feed)) x.data.fill(1);
  return call.then(plain, () => null);
}));
console.log(JSON.stringify(await Promise.all(calls.flat())));
"""


def node(*arguments, text):
    options = {"cwd": KIT, "capture_output": True, "text": True, "timeout": 300}
    # Optimising the WebAssembly would take seconds in each process.
    return subprocess.run(["node", "--liftoff-only", *arguments], input=text, **options)


def streamed(path, batch, chunks):
    """The outputs of each chunk by name, or None where the call failed."""
    chunks = [
        [(name, x.dtype.name, x.ravel().astype(str).tolist(), x.shape) for name, x in chunk.items()]
        for chunk in chunks
    ]
    job = json.dumps({"path": str(path), "batch": batch, "chunks": chunks})
    done = node("--input-type=module", "--eval", DRIVER, text=job)
    assert done.returncode == 0, done.stderr[-2000:]
    results = json.loads(done.stdout)
    assert results[::2] == results[1::2]
    return [ys and {name: np.reshape(y, dims) for name, dims, y in ys} for ys in results[::2]]


def exported(kit, folder, *layers):
    model = kit.randomised(rb.Sequential([*layers, keras.layers.Dense(2, name="y")]))
    return model, rb.export.to_onnx(model, folder / "m.onnx", streaming=True, verify=False).path


@pytest.fixture(scope="module")
def sensors(kit, tmp_path_factory):
    return exported(
        kit,
        tmp_path_factory.mktemp("sensors"),
        keras.Input((None, 3), name="x"),
        rb.layers.MaskNaN(),
        rb.layers.TDNN(3, 2),
        rb.layers.LSTM(4, return_sequences=True),
        rb.layers.GRU(5, return_sequences=True),
    )


def test_uneven_overlapping_calls_agree_with_keras_and_a_failed_one_is_forgotten(kit, sensors):
    (model, path), x = sensors, kit.padded()
    first, *rest = ({"x": chunk} for chunk in np.split(x, [1, 5, 7], axis=1))
    results = streamed(path, len(x), [first, {"x": x[..., :2]}, {"z": x}, *rest])
    assert results[1:3] == [None, None]
    assert list(results[0]) == ["y"]
    assert_allclose(np.hstack([ys["y"] for ys in results if ys]), model(x), atol=1e-5)


def test_token_ids(kit, tmp_path):
    model, path = exported(
        kit,
        tmp_path,
        keras.Input((None,), dtype="int32", name="ids"),
        keras.layers.Embedding(9, 3, mask_zero=True),
        rb.layers.GRU(4, return_sequences=True),
    )
    ids = np.array([[3, 8, 1, 0, 5, 2], [7, 7, 4, 6, 0, 0]], "int32")
    results = streamed(path, 2, [{"ids": chunk} for chunk in np.split(ids, [3, 4], axis=1)])
    assert_allclose(np.hstack([ys["y"] for ys in results]), model(ids), atol=1e-5)


def test_outputs_may_be_short_or_empty_and_state_may_be_integers(tmp_path):
    # Withholds the first three steps of a stream.
    graph = """<ir_version: 8, opset_import: ["": 17]>
    late (float[b, t] x, int64[b, 1] state_n) => (float[b, u] y, int64[b, 1] next_state_n)
    <int64[1] one = {1}, int64[1] three = {3}, int64[1] end = {99}, int64 zero = {0}> {
        steps = Shape<start = 1>(x)
        next_state_n = Add(state_n, steps)
        seen = Gather(state_n, zero)
        due = Sub(three, seen)
        start = Max(due, zero)
        y = Slice(x, start, end, one)
    }"""
    onnx.save(onnx.parser.parse_model(graph), path := tmp_path / "m.onnx")
    chunks = [{"x": x} for x in np.arange(6, dtype="float32").reshape(3, 1, 2)]
    assert [ys["y"].tolist() for ys in streamed(path, 1, chunks)] == [[[]], [[3]], [[4, 5]]]


def test_the_command(kit, sensors):
    (model, path), x = sensors, kit.padded()[2:3]
    done = node("onnx_stream.mjs", path, "4", text=" ".join(map(str, x.flat)))
    assert_allclose(np.array(done.stdout.split(), float), np.ravel(model(x)), atol=1e-5)


def test_a_file_without_state_is_refused(tmp_path):
    graph = '<ir_version: 8, opset_import: ["": 17]> g (float[1] x) => (float[1] y) {y = Neg(x)}'
    onnx.save(onnx.parser.parse_model(graph), path := tmp_path / "m.onnx")
    done = node("onnx_stream.mjs", path, text="1")
    assert done.returncode == 1
    assert "streaming=True" in done.stderr
