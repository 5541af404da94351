"""LiteRT files, and streaming files of models that change rate or lag."""

import json
import runpy

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from keras import layers
from reference.fronts import FRONTS, model_on
from reference.manual import ROOT
from reference.tools import assert_close, normal, randomise

import keras_rnnbook as rb
from keras_rnnbook.export import command
from keras_rnnbook.export.samples import FreeAxes


def in_chunks(run, state, x, steps):
    """Lists the first output of `run(x=, **state)` for each chunk."""
    outputs = []
    for chunk in np.split(x, x.shape[1] // steps, axis=1):
        results = run(x=chunk, **state)
        state = {name: results[f"next_{name}"] for name in state}
        outputs.append(np.asarray(results["y"]))
    return outputs


def onnx_runtime(path):
    session = onnxruntime.InferenceSession(path)
    names = [y.name for y in session.get_outputs()]
    metadata = json.loads(session.get_modelmeta().custom_metadata_map["keras_rnnbook"])
    state = {piece["input"]: np.zeros((1, piece["size"]), "float32") for piece in metadata["state"]}
    return lambda **feed: dict(zip(names, session.run(None, feed), strict=True)), state, metadata


def litert(path, x, steps):
    plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(str(path), experimental_op_resolver_type=plain)
    assert not [op for op in interpreter._get_ops_details() if op["op_name"] in ("WHILE", "CUSTOM")]
    run = interpreter.get_signature_runner()
    given = run.get_input_details().items()
    state = {name: np.zeros(d["shape"], d["dtype"]) for name, d in given if name != "x"}
    return in_chunks(run, state, x, steps)


LONG = ["picture", "dilated picture", "groups", "separable", "frames", "spectrogram"]


def by_the_client(path, x):
    """In the chunks that it chooses itself."""
    np.save(source := path.with_name("x.npy"), x)
    runpy.run_path(ROOT / "export/onnx_stream.py")["main"](path, source, path.with_name("y.npy"))
    return np.load(path.with_name("y.npy"))


@pytest.mark.parametrize(
    "front", ["two strides", *(pytest.param(x, marks=pytest.mark.slow) for x in LONG)]
)
def test_onnx_and_litert_stream_as_the_model_does(front, tmp_path, caplog):
    model, (_, hop, latency) = model_on(front), FRONTS[front]
    x = normal(1, 8 * hop, 4, dtype="float32")
    path = rb.export.to_onnx(model, tmp_path / "m.onnx", streaming=True).path
    run, state, metadata = onnx_runtime(path)
    assert (metadata["hop"], metadata["latency"]) == (hop, latency)
    assert "PyFunc" not in caplog.text
    assert_close(by_the_client(path, x), model(x))
    assert_close(np.hstack(in_chunks(run, state, x, hop)), model(x))
    if hop > 1:
        with pytest.raises(Exception, match="multiple_of_the_hop"):
            run(x=x[:, : hop + 1], **state)

    path = rb.export.to_litert(model, tmp_path / "m.tflite", steps=2 * hop).path
    found = np.hstack(litert(path, x, 2 * hop))
    assert_close(found[:, latency // hop :], model(x))
    assert not found[:, : latency // hop].any()


@pytest.mark.parametrize("hops", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_an_onnx_file_of_fixed_shapes_gives_zeros_for_the_warm_up(hops, tmp_path):
    model, x = model_on("unpadded"), normal(1, 18, 4, dtype="float32")
    report = rb.export.to_onnx(model, tmp_path / "m.onnx", streaming=True, steps=3 * hops)
    assert report.inputs["x"] == f"float32 (1, {3 * hops}, 4)"
    run, state, _ = onnx_runtime(report.path)
    found = np.hstack(in_chunks(run, state, x, 3 * hops))
    assert_close(found[:, 1:], model(x))
    assert not found[:, 0].any()
    assert_close(by_the_client(report.path, x), found)


def test_a_saved_model_cuts_the_warm_up_except_in_a_servers_batch(tmp_path):
    model, x = model_on("unpadded"), normal(2, 9, 4, dtype="float32")
    signatures = tf.saved_model.load(rb.export.to_saved_model(model, tmp_path).path).signatures
    state = signatures["initial_state"](batch_size=tf.constant(2))
    assert_close(np.hstack(in_chunks(signatures["step"], state, x, 3)), model(x))
    batched = signatures["batched_step"](x=x, x_length=[9, 9], **state)["y"]
    assert_close(batched[:, 1:], model(x))


def test_the_command_writes_a_stock_model_with_masks_and_pooling_for_litert(tmp_path, capsys):
    ids = keras.Input((None,), dtype="int32", name="x")
    h = layers.LSTM(3, return_sequences=True)(layers.Embedding(9, 3, mask_zero=True)(ids))
    h = rb.layers.TDNN(3, 2)(h)
    pooled = [layers.GlobalAveragePooling1D()(h), layers.GlobalMaxPooling1D()(h)]
    model = randomise(keras.Model(ids, layers.Add(name="y")(pooled)))
    model.save(source := tmp_path / "m.keras")
    path = tmp_path / "m.tflite"
    assert command.main([str(source), str(path), "--steps", "3"]) == 0
    x = np.array([[3, 0, 8, 1, 5, 0]], "int32")
    assert_close(litert(path, x, 3)[-1], model(x))
    assert command.main([str(source), str(tmp_path / "m.onnx"), "--steps", "3"]) == 1
    assert "only for a streaming file" in capsys.readouterr().err


def test_what_litert_cannot_take_is_refused_and_an_old_file_stays(tmp_path):
    (path := tmp_path / "m.tflite").write_text("old")
    odd = layers.Lambda(tf.math.bessel_i0e)
    odd.per_step = True
    with pytest.raises(rb.export.ExportError, match=r"SavedModel(?s:.*)BesselI0e"):
        rb.export.to_litert(rb.Sequential([keras.Input((None, 2)), odd]), path)
    with pytest.raises(ValueError, match="multiple of the model's hop, 2"):
        rb.export.to_litert(model_on("strided"), path, steps=3)
    with pytest.raises(rb.export.ExportError, match="at most 512 steps"):
        rb.export.to_litert(model_on("strided"), path, steps=2000)
    assert path.read_text() == "old"


def test_made_up_samples_are_long_enough_for_a_users_frames(tmp_path):
    frames = layers.Lambda(lambda x: tf.signal.frame(x, 200, 50), output_shape=(None, 200))
    model = randomise(rb.Sequential([keras.Input((None,)), frames, rb.layers.GRU(2)]), scale=0.1)
    source = rb.export.source.Source(model, None)
    assert (
        min(case.inputs[0].shape[1] for case in source.samples.cases(FreeAxes(True, True))) >= 200
    )
