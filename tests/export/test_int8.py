"""Files in int8, run as a client would run them and compared with the model's own `call`."""

import runpy
from pathlib import Path

import keras
import numpy as np
import onnx
import onnxruntime
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from numpy.testing import assert_allclose, assert_array_equal

import keras_rnnbook as rb
from keras_rnnbook.export.quantization import scheme

OnnxStream = runpy.run_path(str(Path(__file__).parents[2] / "export/onnx_stream.py"))["OnnxStream"]
FORMATS = ["onnx", "litert"]
FEATURES = 5
Conv1D = keras.layers.Conv1D


def model_of(*layers, ids=False, outputs=4):
    """Return a model with random weights of the size that keeps a signal's, and random biases."""
    first = keras.Input((None,), dtype="int32", name="x") if ids else sequence_input()
    return randomised(rb.Sequential([first, *layers, keras.layers.Dense(outputs, name="y")]))


def sequence_input():
    return keras.Input((None, FEATURES), name="x")


def randomised(model):
    random = np.random.default_rng(0)
    for weight in model.trainable_weights:
        fan_in = np.prod(weight.shape[:-1]) if len(weight.shape) > 1 else 25
        weight.assign(random.normal(0, fan_in**-0.5, weight.shape))
    return model


def recurrent(kind="GRU", units=24, **options):
    return getattr(rb.layers, kind)(units, return_sequences=True, **options)


def sequences(batch=6, steps=20, seed=1):
    return np.random.default_rng(seed).standard_normal((batch, steps, FEATURES), "float32")


def export(form, model, path, samples, quantize="int8", **options):
    if form == "onnx":
        options["streaming"] = True
    exporter = getattr(rb.export, f"to_{form}")
    return exporter(model, path, quantize=quantize, samples=samples, **options)


def stream(form, path, x, steps=1, **options):
    """Return the outputs of a file for a batch of sequences, fed in chunks of some time steps."""
    if form == "onnx":
        client = OnnxStream(onnxruntime.InferenceSession(path), len(x))
        return np.hstack([client({"x": c})["y"] for c in np.split(x, x.shape[1] // steps, 1)])
    signature = Interpreter(str(path), **options).get_signature_runner()
    details = signature.get_input_details()
    outputs = []
    for element in x:
        state = {k: np.zeros(v["shape"], v["dtype"]) for k, v in details.items() if k != "x"}
        for chunk in np.split(element[None], len(element) // steps, 1):
            results = signature(x=chunk, **state)
            state = {name: results[f"next_{name}"] for name in state}
            outputs.append(results["y"])
    return np.hstack(outputs).reshape(len(x), -1, outputs[0].shape[-1])


def error(actual, expected):
    expected = np.asarray(expected)
    assert actual.shape == expected.shape
    return abs(actual - expected).max() / abs(expected).max()


@pytest.fixture(scope="module")
def stacked():
    return model_of(rb.layers.MaskNaN(), recurrent("LSTM", 160), recurrent("GRU", 160))


@pytest.fixture(scope="module", params=FORMATS)
def exported(request, stacked, tmp_path_factory):
    """The format, and the report of the stacked model's file in int8."""
    samples = sequences()
    samples[1, 7:] = samples[2] = np.nan
    path = tmp_path_factory.mktemp("int8") / "model"
    return request.param, export(request.param, stacked, path, samples)


def test_the_state_survives_two_thousand_new_steps(stacked, exported):
    form, report = exported
    x = sequences(1, 2000, seed=2)
    measured = error(stream(form, report.path, x), stacked(x))
    assert 1e-4 < measured < 0.03
    assert measured / 2 < report.error < 2 * measured


def test_the_file_is_smaller_and_has_the_interface_of_the_float_one(stacked, exported, tmp_path):
    form, report = exported
    plain = export(form, stacked, tmp_path / "plain", None, quantize=None, verify=False)
    assert report.path.stat().st_size < 0.3 * plain.path.stat().st_size
    assert (report.inputs, report.outputs) == (plain.inputs, plain.outputs)
    if form == "onnx":
        assert onnx.load(report.path).metadata_props == onnx.load(plain.path).metadata_props


@pytest.mark.parametrize("exported", ["onnx"], indirect=True)
def test_onnx_products_are_unsigned_so_that_no_processor_saturates(exported, kit):
    path = exported[1].path
    assert not {"MatMul", "Gemm", "LSTM", "GRU"} & set(kit.operators(path))
    main = onnx.load(path).graph
    graphs = [main, *(x.g for node in main.node for x in node.attribute)]
    types = {x.name: x.data_type for graph in graphs for x in graph.initializer}
    products = [node for graph in graphs for node in graph.node if node.op_type == "MatMulInteger"]
    assert len(products) == 5
    assert {types[name] for node in products for name in node.input[1:]} == {onnx.TensorProto.UINT8}


@pytest.mark.parametrize("exported", ["litert"], indirect=True)
def test_litert_products_have_int8_weights_and_run_without_a_delegate(stacked, exported):
    path = exported[1].path
    graph = schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0).subgraphs[0]
    kernels = [
        graph.tensors[operator.inputs[1]]
        for operator in graph.operators
        if isinstance(operator.builtinOptions, schema.FullyConnectedOptionsT)
    ]
    assert [x.type for x in kernels] == [schema.TensorType.INT8] * 5
    assert all(len(x.quantization.scale) == x.shape[0] for x in kernels)
    x = sequences(2, 30, seed=2)
    resolver = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    assert (
        error(stream("litert", path, x, experimental_op_resolver_type=resolver), stacked(x)) < 0.03
    )


@pytest.mark.parametrize("exported", ["onnx"], indirect=True)
def test_results_depend_on_neither_the_chunks_nor_the_other_batch_elements(exported):
    path = exported[1].path
    x = sequences(3, 12, seed=2)
    alone = stream("onnx", path, x[:1])
    x[1] *= 1000
    x[2, 3, 0] = np.inf
    assert_allclose(stream("onnx", path, x, steps=6)[:1], alone, atol=1e-6)


@pytest.mark.parametrize("exported", ["onnx"], indirect=True)
def test_padding_leaves_the_state_alone(exported):
    client = OnnxStream(onnxruntime.InferenceSession(exported[1].path), 2)
    client({"x": sequences(2, 5)})
    before = client.state
    client({"x": np.full((2, 3, FEATURES), np.nan, "float32")})
    for name, value in before.items():
        assert_array_equal(client.state[name], value)


@pytest.fixture(scope="module", params=FORMATS)
def unbounded(request, tmp_path_factory):
    """A format, a model whose outputs grow with its inputs, and its file for four steps."""
    convolution = Conv1D(16, 3, padding="causal", dilation_rate=2, activation="relu")
    model = model_of(convolution, recurrent("SRN", 16, activation="relu"))
    samples = sequences()
    samples[..., 0] = 0
    path = tmp_path_factory.mktemp("int8") / "model"
    export(request.param, model, path, samples, steps=4)
    return request.param, model, path


@pytest.mark.parametrize("size", [1, 30, 1e4])
def test_inputs_beyond_the_samples_are_not_clipped(unbounded, size):
    form, model, path = unbounded
    x = size * sequences(1, 40, seed=2)  # Its first channel was always zero in the samples.
    assert error(stream(form, path, x, steps=4), model(x)) < 0.03


def test_a_spike_does_not_coarsen_the_earlier_time_steps_of_its_chunk(unbounded):
    form, _, path = unbounded
    x = sequences(1, 8, seed=2)
    calm = stream(form, path, x, steps=4)
    x[0, 7] = 1e5
    assert_array_equal(stream(form, path, x, steps=4)[:, :7], calm[:, :7])


@pytest.mark.parametrize("channel", range(FEATURES))
def test_an_unmasked_nan_comes_out_from_its_time_step_on(unbounded, channel):
    form, _, path = unbounded
    x = sequences(1, 12, seed=2)
    x[0, 6, channel] = np.nan
    y = stream(form, path, x, steps=4)
    assert np.isfinite(y[:, :6]).all()
    assert np.isnan(y[:, 6:]).all()


@pytest.mark.parametrize("form", FORMATS)
def test_channels_of_very_different_scales_are_calibrated_without_the_padding(form, tmp_path):
    scale = np.array([1e-3, 1, 1e3, 1, 10], "float32")
    offset = np.array([0, 1000, 0, -300, 0], "float32")
    model = model_of(rb.layers.MaskNaN(), layer := recurrent("LSTM"))
    kernel = layer.cell.kernel.numpy() / scale[:, None]
    layer.cell.kernel.assign(kernel)
    layer.cell.bias.assign_sub(offset @ kernel)
    samples = sequences() * scale + offset
    samples[::2, 4:] = np.nan
    export(form, model, tmp_path / "model", samples)
    x = sequences(2, 50, seed=2) * scale + offset
    assert error(stream(form, tmp_path / "model", x), model(x)) < 0.03


@pytest.mark.parametrize("form", FORMATS)
def test_an_embedding_is_stored_in_int8_and_still_refuses_unknown_ids(form, tmp_path):
    model = model_of(keras.layers.Embedding(4000, 32, mask_zero=True), recurrent(), ids=True)
    ids = np.random.default_rng(1).integers(1, 4000, (8, 20), "int32")
    path = export(form, model, tmp_path / "model", rb.pad([ids[0], ids[1, :5]])).path
    assert path.stat().st_size < 0.3 * 4 * model.count_params()
    assert error(stream(form, path, ids), model(ids)) < 0.03
    with pytest.raises(Exception, match=r"(?i)reshape"):
        stream(form, path, np.array([[4000]], "int32"))


@pytest.mark.parametrize("form", FORMATS)
def test_an_error_that_shows_only_in_a_long_stream_is_refused(form, tmp_path):
    # The state turns without loss, so a rounded matrix drifts out of phase.
    layer = recurrent("SRN", 8, activation=None)
    model = model_of(layer)
    square = np.random.default_rng(0).normal(size=(8, 8))
    skew = square - square.T
    layer.cell.recurrent_kernel.assign(np.linalg.solve(np.eye(8) - skew, np.eye(8) + skew))
    path = tmp_path / "model"
    path.write_text("old")
    with pytest.raises(rb.export.ExportError, match=r"joined inputs of shape \(1, 1000, 5\).*int8"):
        export(form, model, path, sequences(50, 4))
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_samples_that_are_all_padding_are_refused(tmp_path):
    model = model_of(rb.layers.MaskNaN(), recurrent())
    with pytest.raises(rb.export.ExportError, match="Received only padding"):
        export("onnx", model, tmp_path / "model", sequences() * np.nan)


def test_the_tolerance_is_the_users_to_set(tmp_path):
    model, path = model_of(recurrent()), tmp_path / "model"
    with pytest.raises(rb.export.ExportError, match=r"over the tolerance of 1\.00e-03"):
        export("onnx", model, path, sequences(), tolerance=1e-3)
    assert export("onnx", model, path, sequences(), tolerance=1e-3, verify=False).error is None


@pytest.mark.parametrize("opset", [18, pytest.param(13, marks=pytest.mark.slow)])
def test_whole_sequences_of_a_model_that_is_not_causal(opset, kit, tmp_path):
    layers = Conv1D(12, 4, strides=3, padding="same"), rb.layers.Bidirectional(rb.layers.GRU(12))
    model, path = model_of(*layers), tmp_path / "model.onnx"
    rb.export.to_onnx(model, path, quantize="int8", samples=sequences(), opset=opset)
    assert not {"Conv", "MatMul", "Gemm", "GRU"} & set(kit.operators(path))
    for steps in 30, 31, 32:
        x = sequences(8, steps, seed=2)
        assert error(kit.run(path, x=x)["y"], model(x)) < 0.03


OTHER_LAYERS = {
    "stock": lambda: [keras.layers.LSTM(16, return_sequences=True)],
    "reset before": lambda: [recurrent(reset_after=False)],
    "layer norm": lambda: [recurrent("LSTM", layer_norm=True)],
    "projection": lambda: [recurrent("LSTM", proj_size=8)],
    "linear": lambda: [recurrent("MinGRU"), recurrent("LRU")],
    "strides": lambda: [Conv1D(16, 4, strides=2), rb.layers.TDNN(16, 3), recurrent()],
    "separable": lambda: [keras.layers.SeparableConv1D(32, 3), recurrent()],
    "running mean": lambda: [recurrent(), keras.layers.GlobalAveragePooling1D()],
}


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("name", OTHER_LAYERS)
def test_other_layers_pass_the_verification(name, form, tmp_path):
    report = export(form, model_of(*OTHER_LAYERS[name]()), tmp_path / "model", sequences(), steps=2)
    assert 1e-4 < report.error < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("form", [*FORMATS, "whole"])
def test_several_inputs_of_which_one_has_no_time_axis(form, tmp_path):
    x, start = sequence_input(), keras.Input((3,), name="start")
    hidden = recurrent()(x, initial_state=[keras.layers.Dense(24, activation="tanh")(start)])
    model = randomised(rb.Model({"x": x, "start": start}, keras.layers.Dense(4, name="y")(hidden)))
    samples = {"x": sequences(), "start": sequences(seed=2)[:, 0, :3]}
    if form == "whole":
        report = rb.export.to_onnx(model, tmp_path / "model", quantize="int8", samples=samples)
    else:
        report = export(form, model, tmp_path / "model", samples)
    assert 1e-4 < report.error < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMATS)
def test_a_stateful_model_that_takes_one_batch_size_only(form, tmp_path):
    layer = keras.layers.GRU(16, stateful=True, return_sequences=True)
    model = randomised(keras.Sequential([keras.Input((None, FEATURES), batch_size=2), layer]))
    assert 1e-4 < export(form, model, tmp_path / "model", sequences(2)).error < 0.05


@pytest.mark.slow
def test_a_fixed_length_and_a_product_within_a_condition(kit, tmp_path):
    class Either(keras.layers.Layer):
        def build(self, shape):
            self.kernels = [self.add_weight(shape=(shape[-1], 8)) for _ in range(2)]

        def call(self, x):
            first, second = self.kernels
            return keras.ops.cond(x[0, 0] > 0, lambda: x @ first, lambda: x @ second)

    layers = rb.layers.GRU(8, return_sequences=True), keras.layers.Flatten(), Either(name="y")
    model = randomised(keras.Sequential([keras.Input((20, FEATURES), name="x"), *layers]))
    path = rb.export.to_onnx(model, tmp_path / "model", quantize="int8", samples=sequences()).path
    assert not {"MatMul", "Gemm"} & set(kit.operators(path))
    x = sequences(seed=2)
    for signed in x, -x:
        assert error(kit.run(path, x=signed)["y"], model(signed)) < 0.03


@pytest.mark.parametrize("exporter", [rb.export.to_onnx, rb.export.to_litert])
def test_arguments_that_cannot_work_are_refused(exporter, tmp_path):
    model, path = model_of(recurrent()), tmp_path / "model"
    with pytest.raises(ValueError, match=r"Expected `samples=`.*samples=None"):
        exporter(model, path, quantize="int8")
    for value in "int4", True, np.int8:
        with pytest.raises(ValueError, match='Expected `quantize` to be "int8"'):
            exporter(model, path, quantize=value, samples=sequences())
    model.compile("sgd", "mse", gradient="rtrl")
    with pytest.raises(ValueError, match="Received a learner"):
        exporter(rb.OnlineLearner(model), path, quantize="int8", samples=sequences())
    generator = rb.models.EncoderDecoder(
        rb.layers.GRU(8), rb.layers.GRU(8), source_vocabulary_size=9, target_features=2
    )
    with pytest.raises(ValueError, match="Received an EncoderDecoder"):
        exporter(generator, path, quantize="int8", samples=sequences())
    assert not path.exists()


@pytest.mark.parametrize("form", FORMATS)
def test_weights_that_stay_in_float32_do_not_go_unnoticed(form, tmp_path):
    path = tmp_path / "model"
    with pytest.raises(rb.export.ExportError, match="Expected weights to quantise"):
        export(form, model_of(recurrent("SRN", 2), outputs=1), path, sequences())
    model = model_of(keras.layers.DepthwiseConv1D(9), outputs=3)
    with pytest.warns(UserWarning, match="Only 15 of the 60 values"):
        export(form, model, path, sequences(), verify=False)


def test_statistics_skip_what_is_not_finite_and_keep_a_small_deviation():
    x = np.random.default_rng(0).normal([1e9, 0], [1, 1e-3], (300, 2))
    statistics = scheme.ChannelStatistics(2)
    for part in x[:1], np.array([[np.nan, 5], [5, np.inf]]), x[1:100], x[100:]:
        statistics.update(part)
    assert_allclose(statistics.mean, x.mean(axis=0))
    assert_allclose(statistics.deviation, x.std(axis=0), rtol=1e-5)


def test_a_product_with_an_unused_input_and_an_unused_output_keeps_its_value():
    random = np.random.default_rng(0)
    x, matrix = random.normal(3, 1, (100, 6)), random.normal(size=(6, 5)).astype("float32")
    matrix[2] = matrix[:, 1] = 0
    statistics = scheme.ChannelStatistics(6)
    statistics.update(x)
    mean, gain, (integers, scale), bias = scheme.quantize_product(matrix, statistics)
    assert error(((x - mean) * gain) @ integers * scale + bias, x @ matrix) < 0.005
