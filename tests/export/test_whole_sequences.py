"""Whole sequences of fixed length in LiteRT and C, each run apart from the export's own check."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from keras import layers, ops
from reference import c_program, tools
from reference.c_program import Device
from reference.tools import randomise

import keras_rnnbook as rb
from keras_rnnbook.export import command

pytestmark = c_program.needs_gcc

OK, BAD_STATE, NOT_FINITE, BAD_ID = range(4)
SEQUENCES = {"return_sequences": True}
BOTH = pytest.mark.parametrize("export", [rb.export.to_c, rb.export.to_litert])


def normal(*shape):
    return tools.normal(*shape).astype("float32")


def model_of(*stack, shape=(None, 3), dtype=None):
    return randomise(rb.Sequential([keras.Input(shape, dtype=dtype, name="x"), *stack]))


def side_by_side(*functions, shape=(None, 3)):
    x = keras.Input(shape, name="x")
    return randomise(rb.Model(x, [function(x) for function in functions]))


def both_ways(units=3, **options):
    return rb.layers.Bidirectional(rb.layers.GRU(units, **options), name="both")


def run_file(report, *inputs):
    """Return the flat outputs of a LiteRT file or of a C program, on one sequence."""
    if report.path.suffix == ".c":
        run = Device(report)(*inputs)
        assert run.statuses == [OK, OK]
        return run.outputs[-1]
    signature = Interpreter(str(report.path)).get_signature_runner()
    results = signature(**dict(zip(report.inputs, inputs, strict=True)))
    return [results[name] for name in report.outputs]


def assert_close(actual, expected, tolerance=1e-5):
    for y, correct in zip(actual, map(np.asarray, keras.tree.flatten(expected)), strict=True):
        assert y.shape == correct.shape and np.isfinite(correct).all() and correct.any()
        np.testing.assert_allclose(y, correct, 0, tolerance * np.abs(correct).max())


@BOTH
def test_a_padded_sequence_gives_what_the_unpadded_one_does(export, tmp_path):
    model, x = model_of(rb.layers.MaskNaN(), both_ways(), layers.Dense(2)), normal(1, 7, 3)
    report = export(model, tmp_path / "m", steps=7)
    assert report.streaming is False and "a whole sequence" in repr(report)
    assert report.inputs == {"x": "float32 (1, 7, 3)"} and len(report.outputs) == 1
    unpadded = x[:, [1, 2, 4]]
    x[:, [0, 3, 5, 6]] = np.nan
    assert_close(run_file(report, x), model(unpadded))


def attention():
    x = keras.Input((None, 3), name="x")
    h = layers.Masking()(x)
    h = layers.LayerNormalization()(h + layers.MultiHeadAttention(2, 3)(h, h))
    return randomise(rb.Model(x, layers.GlobalAveragePooling1D()(h)))


MASKED = {
    "attention": attention,
    "backwards": lambda: model_of(
        layers.Masking(),
        layers.LSTM(3, go_backwards=True, **SEQUENCES),
        rb.layers.MinGRU(3, go_backwards=True),
    ),
    # After the pooling, 13 steps are 7, whose positions are clipped as a Relu6 would.
    "same": lambda: model_of(
        layers.Masking(),
        layers.Conv1D(3, 3, padding="same"),
        layers.MaxPooling1D(2, padding="same"),
        layers.Bidirectional(layers.SimpleRNN(3, **SEQUENCES)),
        layers.GlobalMaxPooling1D(),
    ),
}


@pytest.mark.slow
@BOTH
@pytest.mark.parametrize("name", MASKED)
def test_layers_that_look_ahead_skip_padding(name, export, tmp_path):
    model, x = MASKED[name](), normal(1, 13, 3)
    report = export(model, tmp_path / "m", streaming=False, steps=13, verify=False)
    x[:, 9:] = 0
    assert_close(run_file(report, x), model(x[:, :9]))


@pytest.mark.slow
@BOTH
def test_several_inputs_at_two_rates_and_several_outputs(export, tmp_path):
    ids = keras.Input((None,), dtype="int32", name="ids")
    frames, gain = keras.Input((None, 2), name="frames"), keras.Input((4,), name="gain")
    h = layers.Concatenate()([layers.Embedding(9, 3)(ids), layers.UpSampling1D(2)(frames)])
    h = layers.Bidirectional(layers.LSTM(2, **SEQUENCES))(h)
    outputs = [h, layers.GlobalMaxPooling1D()(h) * gain]
    model = randomise(keras.Model([ids, frames, gain], outputs))
    inputs = [np.array([[3, 0, 8, 1, 5, 2]], "int32"), normal(1, 3, 2), normal(1, 4)]
    assert_close(run_file(export(model, tmp_path / "m", steps=6), *inputs), model(inputs))


@pytest.mark.slow
@BOTH
def test_a_stock_layer_with_no_counterpart_keeps_its_loop(export, tmp_path):
    model = model_of(layers.Bidirectional(layers.ConvLSTM1D(2, 2)), shape=(4, 3, 2))
    x = normal(1, 4, 3, 2)
    assert_close(run_file(export(model, tmp_path / "m", verify=False), x), model(x))


@pytest.mark.slow
def test_ids_are_checked(tmp_path):
    stack = layers.Embedding(9, 3, mask_zero=True), layers.Bidirectional(layers.GRU(2))
    model = model_of(*stack, shape=(5,), dtype="int32")
    good, bad = np.array([[[3, 8, 1, 0, 0]], [[3, 9, 1, 0, 0]]], "int32")
    run = Device(rb.export.to_c(model, tmp_path / "m", verify=False))(np.hstack([good, bad, -good]))
    assert run.statuses[1:] == [OK, BAD_ID, BAD_ID]
    assert_close(run.outputs[-1], model(good[:, :3]))
    report = rb.export.to_litert(model, tmp_path / "m.tflite", verify=False)
    assert_close(run_file(report, good), model(good[:, :3]))
    for ids in bad, -good:
        with pytest.raises(RuntimeError):
            run_file(report, ids)


def test_c_remembers_nothing_and_refuses_what_is_not_finite(tmp_path):
    model = model_of(rb.layers.GRU(2, **SEQUENCES), layers.Flatten(), shape=(4, 3))
    device = Device(rb.export.to_c(model, tmp_path / "m", verify=False))
    assert device.macros["SEQUENCE_LENGTH"] == 4 and "HOP" not in device.macros
    assert "It is not a stream" in device.header
    x = normal(1, 16, 3)
    x[0, 5, 1], x[0, 10, 0] = np.nan, np.inf
    run = device(x)
    assert run.statuses[1:] == [OK, NOT_FINITE, NOT_FINITE, OK]
    assert_close(run.outputs[3], model(x[:, :4]))
    assert_close(run.outputs[4], model(x[:, 12:]))
    assert device(x[:, :4], reset=False).statuses[1:] == [BAD_STATE]


def test_c_refuses_padding_that_another_layer_reads(tmp_path):
    x = keras.Input((4, 3), name="x")
    model = randomise(keras.Model(x, [rb.layers.MaskNaN()(x), layers.Flatten()(x)]))
    x = normal(1, 8, 3)
    x[0, 6] = np.nan
    run = Device(rb.export.to_c(model, tmp_path / "m"))(x)
    assert run.statuses[1:] == [OK, NOT_FINITE]


@pytest.mark.slow
@BOTH
def test_a_model_that_can_stream_does_unless_told(export, tmp_path):
    model, x = model_of(rb.layers.GRU(2, **SEQUENCES), shape=(6, 3)), normal(1, 6, 3)
    stream = export(model, tmp_path / "stream", verify=False)
    assert stream.streaming and stream.inputs["x"] == "float32 (1, 1, 3)"
    assert "a stream" in repr(stream)
    assert_close(run_file(export(model, tmp_path / "m", streaming=False), x), model(x))


@pytest.mark.slow
def test_a_stream_in_c_takes_chunks_of_several_hops(tmp_path):
    model = model_of(layers.Conv1D(3, 2, strides=2), rb.layers.GRU(2, **SEQUENCES))
    device, x = Device(rb.export.to_c(model, tmp_path / "m", steps=6)), normal(1, 18, 3)
    assert device.macros["HOP"] == 6
    assert_close([device(x).joined()], model(x))
    x[0, 11, 0] = np.nan
    assert device(x).statuses[1:] == [OK, NOT_FINITE, OK]


@BOTH
def test_what_cannot_work_is_refused(export, tmp_path):
    free, flat = model_of(both_ways()), model_of(layers.Flatten(), layers.Dense(1), shape=(4, 3))
    stateful = rb.Sequential([keras.Input((4, 3), batch_size=1), rb.layers.SRN(2, stateful=True)])
    whole = {"streaming": False}
    for model, options, message in [
        (free, {}, "Pass `steps`.*Bidirectional 'both'"),
        (free, whole, "a length for input 'x'.*Pass `steps`"),
        (free, {"streaming": True, "steps": 4}, "causal model.*'both'"),
        (free, {"steps": 0}, "steps"),
        (free, {"streaming": "no"}, "`streaming` to be True, False"),
        (flat, {"steps": 5}, r"other `steps`.*\(1, 5, 3\)"),
        (stateful, whole, "is stateful"),
        (model_of(layers.Dense(1), shape=(3,)), {"steps": 4}, "with a time axis"),
        (model_of(layers.ReLU(), shape=(4, None)), whole, "declare each size"),
    ]:
        with pytest.raises(ValueError, match=message):
            export(model, tmp_path / "m", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_an_encoder_decoder_and_a_learner_are_refused(tmp_path):
    model = rb.models.EncoderDecoder(
        rb.layers.GRU(3), rb.layers.GRU(3), source_vocabulary_size=5, target_vocabulary_size=5
    )
    for export in rb.export.to_c, rb.export.to_litert:
        with pytest.raises(ValueError, match="the EncoderDecoder"):
            export(model, tmp_path / "m", steps=4)
    model = model_of(rb.layers.SRN(2, **SEQUENCES))
    model.compile("sgd", "mse", gradient="rtrl")
    for options in {"steps": 4}, {"streaming": False}:
        with pytest.raises(ValueError, match="for a learner"):
            rb.export.to_c(rb.OnlineLearner(model), tmp_path / "m", **options)


def convolved_both_ways():
    return model_of(
        layers.Conv1D(16, 5, padding="same"),
        layers.MaxPooling1D(3, 1, "same"),
        layers.Conv1DTranspose(4, 3, 2, "same"),
        both_ways(**SEQUENCES),
    )


@pytest.mark.slow
def test_the_code_does_not_grow_with_the_length(tmp_path):
    model, x = convolved_both_ways(), normal(1, 600, 3)
    short, long = (rb.export.to_c(model, tmp_path / "m", steps=n, verify=False) for n in (60, 600))
    assert long.footprint.flash < 1.1 * short.footprint.flash
    assert_close(run_file(long, x), model(x))
    report = rb.export.to_litert(model, tmp_path / "m.tflite", steps=600, verify=False)
    assert all("WHILE" in outcome for outcome in report.layers.values())
    assert list(report.outputs.values()) == ["float32 (1, 1200, 6)"]
    assert_close(run_file(report, x), model(x))


@pytest.mark.slow
def test_attention_over_a_long_sequence_in_c(tmp_path):
    model, x = attention(), normal(1, 500, 3)
    report = rb.export.to_c(model, tmp_path / "m", streaming=False, steps=500, verify=False)
    assert_close(run_file(report, x), model(x))


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Only .* become int8")
@BOTH
@pytest.mark.parametrize("steps", [4, 80])
def test_int8(steps, export, tmp_path):
    stack = rb.layers.MaskNaN(), both_ways(96, **SEQUENCES), layers.Dense(72)
    model, x = randomise(model_of(*stack), scale=0.1), normal(1, steps, 3)
    # The samples are cut into sequences of the file's length.
    samples = normal(3, 170, 3)
    small = export(model, tmp_path / "small", steps=steps, quantize="int8", samples=samples)
    assert_close(run_file(small, x), model(x), tolerance=0.05)
    size = small.footprint.flash if small.footprint else small.path.stat().st_size
    assert size < 4 * model.count_params() * 0.7


def resampling():
    transposed = [
        layers.Conv1DTranspose(2, size, stride, padding)
        for size, stride in [(3, 2), (2, 3)]
        for padding in ("same", "valid")
    ]
    pooled = [
        kind(size, stride, "same")
        for kind in (layers.MaxPooling1D, layers.AveragePooling1D)
        for size, stride in [(4, 2), (2, 4)]
    ]
    return side_by_side(
        *transposed,
        *pooled,
        keras.Sequential([layers.UpSampling1D(3), layers.Cropping1D(1), layers.ZeroPadding1D(2)]),
        lambda x: ops.extract_sequences(layers.ZeroPadding1D(2)(x)[..., 0], 5, 3),
        lambda x: ops.cumprod(x, axis=1),
        lambda x: ops.expm1(x / 1e6),
        lambda x: ops.expm1(x),
    )


def resampling_2d():
    return side_by_side(
        *(layers.Conv2DTranspose(2, (3, 2), (2, 3), padding) for padding in ("same", "valid")),
        layers.Conv2DTranspose(2, (2, 3), (3, 1), "same"),
        keras.Sequential([layers.UpSampling2D(), layers.Cropping2D(((0, 1), (1, 2)))]),
        keras.Sequential([layers.ZeroPadding2D(((2, 0), (0, 1))), layers.Conv2D(2, 3)]),
        layers.MaxPooling2D(2, (3, 1), "same"),
        layers.AveragePooling2D((2, 3), (4, 2), "same"),
        shape=(None, 4, 2),
    )


@pytest.mark.slow
@pytest.mark.parametrize("make", [resampling, resampling_2d])
def test_layers_that_change_the_length(make, kit, tmp_path):
    model = make()
    path = kit.unverified_onnx(model, tmp_path / "m.onnx").path
    for length in 1, 3, 4, 6, 13:
        x = normal(2, length, *model.input_shape[2:])
        assert_close(kit.run(path, x=x).values(), model(x))
    for export in rb.export.to_c, rb.export.to_litert:
        report = export(model, tmp_path / "m", streaming=False, steps=13, verify=False)
        assert_close(run_file(report, x[:1]), model(x[:1]))


def test_each_kind_of_cumulative_product(tmp_path):
    def products(x):
        flags = False, True
        return tf.stack([tf.math.cumprod(x, -2, a, b) for a in flags for b in flags], 1)

    model, x = model_of(layers.Lambda(products), shape=(5, 3)), normal(1, 5, 3)
    x[0, 2, 0] = 0
    report = rb.export.to_c(model, tmp_path / "m", streaming=False, verify=False)
    assert_close(run_file(report, x), model(x))


@pytest.mark.slow
def test_the_command_says_which_kind_it_wrote(tmp_path, capsys):
    model_of(both_ways()).save(both := str(tmp_path / "both.keras"))
    model_of(rb.layers.GRU(2)).save(forward := str(tmp_path / "forward.keras"))
    for saved, target, flags, status, text in [
        (both, "m.c", ["--steps=3"], 0, "a whole sequence"),
        (both, "m.c", [], 1, "Pass `steps`"),
        (both, "m.tflite", ["--steps=3", "--streaming"], 1, "causal"),
        (forward, "m.tflite", ["--steps=3"], 0, "a stream"),
        (forward, "m.tflite", ["--steps=3", "--no-streaming"], 0, "a whole sequence"),
        (forward, "served", ["--no-streaming"], 1, "does not apply"),
    ]:
        assert command.main([saved, str(tmp_path / target), *flags, "--no-verify"]) == status
        assert text in "".join(capsys.readouterr())
