import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import keras_rnnbook as rb

KIT = Path(__file__).parents[2] / "export"
# Runs a script in a process in which some packages cannot be imported.
WITHOUT = """
import runpy, sys
sys.modules.update(dict.fromkeys(sys.argv[1].split(",")))
sys.argv = sys.argv[2:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture(scope="module")
def model(kit):
    layers = [rb.layers.MaskNaN(), rb.layers.TDNN(3, 2), rb.layers.LSTM(4, return_sequences=True)]
    inputs, head = keras.Input((None, 3), name="x"), keras.layers.Dense(2, name="y")
    model = kit.randomised(rb.Sequential([inputs, *layers, head]))
    model.compile("sgd", "mse")
    model.train_on_batch(kit.padded(), np.ones((4, 11, 2)))  # leaves compiled loops behind
    return model


@pytest.fixture(scope="module")
def served(model, tmp_path_factory):
    return rb.export.to_saved_model(model, tmp_path_factory.mktemp("served"), version=2).path


def stream(kit, tmp_path, without, client, path):
    np.save(tmp_path / "x.npy", kit.padded())
    command = [sys.executable, "-c", WITHOUT, without, KIT / client, path, "x.npy", "y.npy", "3"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=300)
    return np.load(tmp_path / "y.npy")


def test_the_onnx_client_needs_no_tensorflow(kit, model, tmp_path):
    path = kit.unverified_onnx(model, tmp_path / "m.onnx", streaming=True).path
    y = stream(kit, tmp_path, "keras,keras_rnnbook,tensorflow,onnx", "onnx_stream.py", path)
    assert_allclose(y, model(kit.padded()), atol=1e-5)


@pytest.mark.slow
def test_the_saved_model_client_needs_no_keras(kit, model, served, tmp_path):
    y = stream(kit, tmp_path, "keras,keras_rnnbook", "saved_model_stream.py", served)
    assert_allclose(y, model(kit.padded()), atol=1e-5)


def test_the_saved_model_client_takes_all_steps_at_once_by_default(kit, model, served, tmp_path):
    np.save(source := tmp_path / "x.npy", kit.padded())
    runpy.run_path(KIT / "saved_model_stream.py")["main"](served, source, tmp_path / "y.npy")
    assert_allclose(np.load(tmp_path / "y.npy"), model(kit.padded()), atol=1e-5)


@pytest.mark.skipif("LIBTENSORFLOW" not in os.environ, reason="LIBTENSORFLOW is not set")
def test_the_c_program_needs_no_python(kit, model, served, tmp_path):
    root, program = os.environ["LIBTENSORFLOW"], tmp_path / "predict"
    flags = [f"-I{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-ltensorflow"]
    strict = ["-Wall", "-Werror", "-Wl,--allow-shlib-undefined"]
    subprocess.run(["cc", KIT / "predict.c", "-o", program, *flags, *strict], check=True)
    x = kit.padded()[2:3]
    text = subprocess.check_output(
        [program, served, "11", "3"], input=" ".join(map(str, x.flat)), text=True
    )
    assert_allclose(np.array(text.split(), float), np.ravel(model(x)), atol=1e-5)


def test_keras_own_export_holds_no_xla_even_in_its_gradient(kit, model, tmp_path):
    model.export(path := str(tmp_path / "m"), verbose=False)
    assert b"_XlaMustCompile" not in (tmp_path / "m/saved_model.pb").read_bytes()
    loaded = tf.saved_model.load(path)
    assert_allclose(loaded.serve(kit.padded()), model(kit.padded()), atol=1e-5)


def test_a_stateful_model_keeps_no_state_in_the_server(kit, tmp_path):
    layer = rb.layers.GRU(2, stateful=True, name="y")
    model = kit.randomised(rb.Sequential([keras.Input(batch_shape=(1, None, 3), name="x"), layer]))
    with pytest.raises(ValueError, match="stateful"):
        model.export(str(tmp_path / "hidden"))
    rb.export.to_saved_model(model, tmp_path / "m")
    serve = tf.saved_model.load(str(tmp_path / "m")).signatures["serving_default"]
    x = kit.padded()[:1]
    expected = model(x)
    for _ in range(2):
        assert_allclose(serve(x=x)["y"], expected, atol=1e-5)


def test_a_model_that_reads_text(tmp_path):
    words = keras.layers.TextVectorization(vocabulary=["a", "b", "c"])
    layers = [words, keras.layers.Embedding(5, 2, mask_zero=True), rb.layers.GRU(2, name="y")]
    model = rb.Sequential([keras.Input((), dtype="string", name="x"), *layers])
    rb.export.to_saved_model(model, tmp_path / "m")
    text = tf.constant(["c a b", "b"])
    loaded = tf.saved_model.load(str(tmp_path / "m"))
    assert_allclose(loaded.signatures["serving_default"](x=text)["y"], model(text), atol=1e-6)


def test_the_example_requests_fit_the_example_model(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["make_model.py", str(tmp_path)])
    model = runpy.run_path(str(KIT / "serving/make_model.py"))["model"]
    loaded, replies = tf.saved_model.load(str(tmp_path / "1")), {}
    for name in ("whole", "initial_state", "step"):
        request = json.loads((KIT / f"serving/{name}.json").read_text())
        inputs = {key: tf.constant(x) for key, x in request["inputs"].items()}
        replies[name] = loaded.signatures[request["signature_name"]](**inputs)
    expected = model(np.array([[[0.1, 0.2], [0.3, 0.4]]]))
    assert_allclose(replies["whole"]["forecast"], expected, atol=1e-6)
    assert_allclose(replies["step"]["forecast"], expected[:, :1], atol=1e-6)
    # The server names a reply's tensors only if there are several.
    start = {name: x.numpy().tolist() for name, x in replies["initial_state"].items()}
    assert len(start) > 1
    assert start == {name: x for name, x in request["inputs"].items() if name != "sensors"}
