import errno
import os
from collections import deque

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_rnnbook as rb
from keras_rnnbook.export.command import main

EXPORTS = [(rb.export.to_onnx, "m.onnx"), (rb.export.to_saved_model, "m")]


class Unfaithful(keras.layers.Layer):
    def call(self, x):
        return x if tf.executing_eagerly() else x + 0.01


def model_of(*layers):
    return rb.Sequential([keras.Input((None, 2), name="x"), *layers])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("export", "name"), EXPORTS)
def test_a_mismatch_or_a_full_disk_leaves_the_old_export(tmp_path, monkeypatch, export, name):
    good, bad = model_of(keras.layers.Dense(1)), model_of(Unfaithful())
    export(good, tmp_path / name)
    before = contents(tmp_path)
    with pytest.raises(rb.export.ExportError, match="differs from Keras"):
        export(bad, tmp_path / name)

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", full)
        export(bad, tmp_path / name, verify=False)
    assert contents(tmp_path) == before
    assert 1e-3 < export(bad, tmp_path / name, tolerance=0.1).error < 0.011
    assert contents(tmp_path) != before
    assert export(bad, tmp_path / name, verify=False).error is None
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_chaotic_network_passes_on_short_sequences_only(tmp_path):
    wild = keras.initializers.RandomNormal(stddev=2.5 / 8, seed=1)
    model = model_of(rb.layers.SRN(64, recurrent_initializer=wild, return_sequences=True))
    assert rb.export.to_onnx(model, tmp_path / "m.onnx").error < 1e-4
    with pytest.raises(rb.export.ExportError, match="chaotic"):
        rb.export.to_onnx(model, tmp_path / "m.onnx", samples=np.full((1, 400, 2), 0.01))


@pytest.mark.parametrize(("export", "name"), EXPORTS)
def test_python_code_in_a_layer_is_refused(tmp_path, export, name):
    def python(x):
        return tf.ensure_shape(tf.numpy_function(np.tanh, [x], x.dtype), x.shape)

    with pytest.raises(rb.export.ExportError, match="PyFunc"):
        export(model_of(keras.layers.Lambda(python, lambda s: s)), tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_bad_arguments(tmp_path):
    model, path = model_of(rb.layers.Bidirectional(rb.layers.SRN(1), name="both")), tmp_path / "m"
    for arguments, message in [
        ({"opset": 7}, "opset=7"),
        ({"tolerance": -1}, "tolerance=-1"),
        ({"part": "encoder"}, "EncoderDecoder"),
        ({"streaming": True}, "'both' reads the future"),
        ({"samples": np.ones((1, 4, 3))}, r"\(1, 4, 3\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            rb.export.to_onnx(model, path, **arguments)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ValueError, match="would be lost"):
        rb.export.to_saved_model(model, tmp_path)


def test_the_command_exports_both_kinds(tmp_path, capsys):
    model_of(rb.layers.GRU(2, name="gru")).save(source := str(tmp_path / "m.keras"))
    assert main([source, str(tmp_path / "m.onnx"), "--streaming"]) == 0
    assert "next_state_gru_h" in capsys.readouterr().out
    assert main([source, str(tmp_path / "served"), "--version", "3", "--no-verify"]) == 0
    assert (tmp_path / "served/3/saved_model.pb").is_file()


@pytest.mark.parametrize("fault", ["missing", "truncated", "text", "zip", "lambda"])
def test_the_command_refuses_a_bad_file_in_one_line(tmp_path, capsys, fault):
    path = tmp_path / "m.keras"
    model_of(keras.layers.Lambda(lambda x: 2 * x)).save(path)
    if fault == "missing":
        path.unlink()
    elif fault == "zip":
        with path.open("wb") as file:
            np.savez(file, x=1)
    elif fault != "lambda":
        path.write_bytes(path.read_bytes()[:500] if fault == "truncated" else b"hello")
    assert main([str(path), str(tmp_path / "m.onnx")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert ("Lambda" if fault == "lambda" else "m.keras") in line
    assert not (tmp_path / "m.onnx").exists()


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("export", "name"), EXPORTS)
def test_the_live_model_is_not_altered_even_briefly(kit, tmp_path, export, name):
    # An export does not look into these, so the spy goes on watching the originals.
    seen, watching = deque(), deque()

    class Spy(keras.layers.Layer):
        per_step = True

        def call(self, x):
            seen.extend((tf.executing_eagerly(), look()) for look in watching)
            return x

    stock = keras.layers.GRU(2, return_sequences=True, dtype="mixed_float16", name="a gru")
    layers = [stock, Spy(), keras.layers.TimeDistributed(keras.layers.Dense(1))]
    model = kit.randomised(keras.Sequential([keras.Input((None, 3)), *layers]))
    watching.append(lambda: [(x.name, x.dtype_policy.name, x.call) for x in layers])
    before = watching[0]()
    export(model, tmp_path / name)
    assert any(not eager for eager, _ in seen)
    assert all(during == before for _, during in seen)
