import json
from functools import partial
from types import SimpleNamespace

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import keras_rnnbook as rb

L, K = rb.layers, keras.layers


class Leaky(rb.cells.Cell):
    state_size = 3

    def build(self, input_shape):
        self.feedback = self.add_weight(shape=(3, 3))

    def step(self, weights, projected, state):
        return [0.5 * state[0] + tf.tanh(weights.dot(state[0], self.feedback, projected))]


def masked(*layers):
    return rb.Sequential([keras.Input((None, 3), name="x"), L.MaskNaN(), *layers])


def test_native_nodes_give_keras_values_at_every_masked_position(kit, tmp_path, capfd):
    model = masked(
        L.TDNN(4, [0, 3]),
        L.Bidirectional(
            L.Stacked([L.LSTM(3, recurrent_dropout=0.2), L.GRU(2)], return_sequences=True)
        ),
        L.GRU(3, reset_after=False, return_sequences=True),
        L.RNN([rb.cells.SRNCell(2, "relu"), rb.cells.LSTMCell(2, use_bias=False)], True),
        K.TimeDistributed(K.Dense(2), name="y"),
    )
    report = rb.export.to_onnx(kit.randomised(model), path := tmp_path / "m.onnx")
    used = kit.operators(path)
    assert [used.count(op) for op in ("LSTM", "GRU", "RNN", "Loop")] == [3, 3, 1, 0]
    assert_allclose(kit.run(path, x=kit.padded())["y"], model(kit.padded()), atol=1e-5)
    assert 0 < report.error < 1e-5
    assert "RNN node, LSTM node" in str(report)
    assert "tf2onnx" not in capfd.readouterr().err


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("streaming", [False, True])
def test_a_wide_srn_gives_the_same_values_by_node_and_by_loop(kit, tmp_path, streaming):
    model = kit.randomised(masked(L.SRN(16, return_sequences=True), L.SRN(20, name="y")))
    model.set_weights([w / 2 for w in model.get_weights()])
    report = kit.unverified_onnx(model, path := tmp_path / "m.onnx", streaming=streaming)
    assert [kit.operators(path).count(op) for op in ("If", "RNN", "Loop")] == [2, 2, 2]
    assert "a Loop for more than 32 row(s)" in str(report)
    for rows in (4, 28, 40):
        x = np.tile(kit.padded(), (rows // 4, 1, 1))
        ports = [name for name in report.inputs if name != "x"]
        state = {k: np.zeros((rows, n), "float32") for k, n in zip(ports, (16, 20), strict=False)}
        assert_allclose(kit.run(path, x=x, **state)["y"], model(x), atol=1e-5)


def test_an_unnamed_input_has_one_name_when_built_loaded_or_converted(kit, tmp_path):
    x = keras.Input((None, 3))
    model = keras.Model(x, K.GRU(2)(x))
    model.save(tmp_path / "m.keras")
    for same in model, keras.saving.load_model(tmp_path / "m.keras"), rb.convert(model):
        kit.unverified_onnx(same, path := tmp_path / "m.onnx")
        assert [port.name for port in onnx.load(path).graph.input] == [model.layers[0].name]


@pytest.mark.slow
def test_what_onnx_lacks_becomes_a_correct_loop_with_a_reason(kit, tmp_path):
    model = masked(
        L.RNN(Leaky(), return_sequences=True, name="own"),
        L.NARX(2, 1, 2, (3,), name="narx"),
        L.GRU(3, "softplus", return_sequences=True, name="odd"),
        L.LSTM(3, proj_size=2, return_sequences=True, name="narrow"),
        L.LSTM(2, layer_norm=True, name="y"),
    )
    report = rb.export.to_onnx(kit.randomised(model), path := tmp_path / "m.onnx", opset=13)
    assert kit.operators(path).count("Loop") == 5
    assert [entry.version for entry in onnx.load(path).opset_import] == [13]
    for name, reason in {
        "own": "Leaky",
        "narx": "NARX",
        "odd": "activation",
        "narrow": "projection",
        "y": "normal",
    }.items():
        assert reason in report.layers[name]
    assert_allclose(kit.run(path, x=kit.padded())["y"], model(kit.padded()), atol=1e-5)


@pytest.mark.parametrize(("dtype", "node"), [("float64", "Loop"), ("mixed_float16", "GRU")])
def test_other_dtypes(kit, tmp_path, dtype, node):
    x = keras.Input((None, 3), name="x", dtype="float64" if dtype == "float64" else "float32")
    model = kit.randomised(rb.Model(x, L.GRU(2, dtype=dtype, name="y")(x)))
    rb.export.to_onnx(model, path := tmp_path / "m.onnx")
    given = kit.padded()[:1].astype(x.dtype)
    assert node in kit.operators(path)
    assert model.layers[-1].dtype_policy.name == dtype
    atol = 1e-7 if dtype == "float64" else 5e-3
    assert_allclose(kit.run(path, x=given)["y"], model(given), atol=atol)


def test_streaming_chunks_equal_the_whole_with_masks_and_odd_names(kit, tmp_path):
    x, start = keras.Input((None, 3), name="capteur à 1"), keras.Input((2,), name="start")
    h = L.TDNN(3, 2, name="a 层")(L.MaskNaN()(x))
    h = L.GRU(2, return_sequences=True, name="gru")(h, initial_state=start)
    model = kit.randomised(rb.Model([x, start], {"steps": h, "last one": L.LSTM(2)(h)}))
    rb.export.to_onnx(model, path := tmp_path / "m.onnx", streaming=True)

    pieces = json.loads(onnx.load(path).metadata_props[0].value)["state"]
    assert pieces[0] == {
        "name": "a 层_h",
        "input": "state_a 层_h",
        "output": "next_state_a 层_h",
        "size": 3,
        "dtype": "float32",
    }
    state = {p["input"]: np.zeros((4, p["size"]), "float32") for p in pieces}
    given, first, parts = kit.padded(), np.full((4, 2), 0.3, "float32"), []
    for chunk in np.split(given, [1, 3, 7, 8], axis=1):
        results = kit.run(path, **{"capteur à 1": chunk, "start": first}, **state)
        state = {p["input"]: results[p["output"]] for p in pieces}
        parts.append(results["steps"])
    expected = model([given, first])
    assert_allclose(np.concatenate(parts, axis=1), expected["steps"], atol=1e-5)
    assert_allclose(results["last one"], expected["last one"], atol=1e-5)


@pytest.mark.parametrize("layer", [L.LSTM, K.LSTM])
def test_a_stateful_model_exports_only_with_explicit_state(kit, tmp_path, layer):
    lstm = layer(2, stateful=True, return_sequences=True, name="y")
    model = kit.randomised(keras.Sequential([keras.Input(batch_shape=(1, 4, 3), name="x"), lstm]))
    x = kit.padded()[:1]
    first, held = model(x[:, :4]), [v.numpy() for v in lstm.states]
    with pytest.raises(ValueError, match="streaming=True"):
        rb.export.to_onnx(model, path := tmp_path / "m.onnx")
    rb.export.to_onnx(model, path, streaming=True, verify=layer is K.LSTM)
    assert_allclose([v.numpy() for v in lstm.states], held)
    zeros = np.zeros((1, 2), "float32")
    results = kit.run(path, x=x[:, :8], state_y_h=zeros, state_y_c=zeros)
    assert_allclose(results["y"], np.hstack([first, model(x[:, 4:8])]), atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*does not support masking")
def test_a_stock_masked_model_gets_native_nodes_and_keras_numbers(kit, tmp_path, recwarn):
    both = K.Bidirectional(K.GRU(3, return_sequences=True))
    layers = [K.Embedding(9, 3, mask_zero=True), both, K.SimpleRNN(2, name="y")]
    model = kit.randomised(keras.Sequential([keras.Input((6,), dtype="int32", name="x"), *layers]))
    rb.export.to_onnx(model, path := tmp_path / "m.onnx")
    warned = any("drops the mask" in str(w.message) for w in recwarn)
    assert warned == (not both.supports_masking)
    assert "Loop" not in kit.operators(path)
    assert "call" not in vars(both)
    ids = np.array([[0, 0, 3, 8, 1, 2], [5, 0, 4, 0, 0, 0]], "int32")
    assert_allclose(kit.run(path, x=ids)["y"], model(ids), atol=1e-5)
    assert kit.run(path, x=ids[:1, :3])["y"].shape == (1, 2)


def test_a_subclassed_model_keeps_a_dynamic_length(kit, tmp_path):
    class Own(keras.Model):
        def __init__(self):
            super().__init__()
            self.first, self.second = K.LSTM(3, return_sequences=True), L.GRU(2)

        def call(self, x):
            return self.second(self.first(x))

    model, x, path = Own(), kit.padded()[:1], tmp_path / "m.onnx"
    with pytest.raises(ValueError, match="samples="):
        rb.export.to_onnx(model, path)
    model(x[:, :5])
    rb.export.to_onnx(model, path)
    assert "Loop" not in kit.operators(path)
    assert_allclose(kit.run(path, input=x)["output"], model(x), atol=1e-5)


def test_a_length_that_the_model_needs_stays_fixed(kit, tmp_path):
    layers = [L.SRN(2, return_sequences=True), K.Flatten(), K.Dense(1)]
    model = rb.Sequential([keras.Input((5, 3), name="x"), *layers])
    assert rb.export.to_onnx(model, tmp_path / "m.onnx").inputs == {"x": "float32 (?, 5, 3)"}


def test_a_mean_classifier_with_padding(kit, tmp_path):
    model = rb.models.SequenceClassifier(L.GRU(3), 4, vocabulary_size=9, pooling="mean")
    kit.unverified_onnx(kit.randomised(model), path := tmp_path / "m.onnx")
    ids = rb.pad([[3, 8, 1], [2], []]).astype("int32")
    assert_allclose(kit.run(path, tokens=ids)["probabilities"], model(ids), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "target",
    [
        {"target_vocabulary_size": 6},
        {"target_features": 2},
        {"target_vocabulary_size": 6, "attention": True},
    ],
)
def test_an_encoder_decoder_whole_and_in_parts(kit, tmp_path, target):
    model = rb.models.EncoderDecoder(
        L.Bidirectional(L.GRU(2)), L.LSTM(3), source_vocabulary_size=9, embedding_dim=3, **target
    )
    kit.randomised(model)
    has_ids = "target_vocabulary_size" in target
    for part in ("generate", "encoder", "decoder"):
        rb.export.to_onnx(model, tmp_path / part, part=part, verify=has_ids or part == "decoder")
    source = rb.pad([[3, 8, 1, 4], [2]]).astype("int32")
    expected = model.generate(source, 9)
    generated = kit.run(tmp_path / "generate", source=source, max_length=np.array(9, "int32"))
    assert_allclose(generated["target"], expected, atol=1e-5)

    previous = np.ones(2, "int32") if has_ids else np.zeros((2, 2), "float32")
    state = kit.run(tmp_path / "encoder", source=source)
    scores = kit.run(tmp_path / "decoder", previous=previous, **state)["next"]
    assert_allclose(scores.argmax(1) if has_ids else scores, expected[:, 0], atol=1e-5)


@pytest.mark.slow
def test_keras_own_onnx_export_is_correct_under_a_mask(kit, tmp_path):
    model = kit.randomised(masked(L.TDNN(3, 1), L.Bidirectional(L.LSTM(2, return_sequences=True))))
    expected = model(kit.padded())
    model.export(path := str(tmp_path / "m.onnx"), "onnx", verbose=False)
    (result,) = kit.run(path, x=kit.padded()).values()
    assert_allclose(result, expected, atol=1e-5)


def test_a_convolutional_front_with_normalisation(kit, tmp_path):
    scale = K.Normalization()
    scale.adapt(3 * kit.padded()[:1] + 1)
    front = [scale, K.Conv1D(3, 4, activation="gelu"), K.MaxPooling1D(3)]
    model = keras.Sequential([keras.Input((None, 3), name="x"), *front, K.GRU(2, name="y")])
    kit.unverified_onnx(model, path := tmp_path / "m.onnx")
    assert_allclose(kit.run(path, x=kit.padded()[:1])["y"], model(kit.padded()[:1]), atol=1e-5)


def test_a_masked_stock_mean_streams(kit, tmp_path):
    model = masked(L.SRN(2, return_sequences=True), K.GlobalAveragePooling1D(name="y"))
    report = rb.export.to_onnx(kit.randomised(model), tmp_path / "m.onnx", streaming=True)
    assert "state_y_count" in report.inputs
    assert report.error < 1e-5


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    "route",
    [
        lambda layer: lambda x: layer(x),
        lambda layer: lambda x, own=layer: own(x),
        lambda layer: partial(layer, training=False),
        lambda layer: partial(lambda held, x: held.layer(x), SimpleNamespace(layer=layer)),
        lambda layer: eval("lambda x: layer(x)", {"layer": layer}),
    ],
    ids=["closure", "default", "partial", "object", "global"],
)
def test_a_layer_is_native_by_whatever_route_a_model_calls_it(kit, tmp_path, route):
    class Own(keras.Model):
        def __init__(self):
            super().__init__()
            self.gru = K.GRU(2)
            self.run = route(self.gru)

        def call(self, x):
            return self.run(x)

    model, x = Own(), kit.padded()[:1]
    model(x)
    kit.unverified_onnx(kit.randomised(model), path := tmp_path / "m.onnx")
    assert "GRU" in kit.operators(path)
    (y,) = kit.run(path, **{onnx.load(path).graph.input[0].name: x}).values()
    assert_allclose(y, model(x), atol=1e-5)
