"""What `to_c` writes for a model, in a C program under the sanitisers, against the model's call."""

import importlib.util
import json
import re
import shutil
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from reference import c_program, catalogue, fronts, user_cells
from reference.c_program import STRICT, Device
from reference.tools import normal, randomise

import keras_rnnbook as rb
from keras_rnnbook.export import command, limits
from keras_rnnbook.export.c.generator import syntax

pytestmark = c_program.needs_gcc

OK, BAD_STATE, NOT_FINITE, BAD_ID, BAD_CLASS, BAD_INPUT = range(6)
SEQUENCES = {"return_sequences": True}


def model_of(*stack, shape=(None, 4), dtype=None, kind=rb.Sequential):
    return randomise(kind([keras.Input(shape, dtype=dtype, name="x"), *stack]))


def side_by_side(*functions, features=4, masked=False):
    x = keras.Input((None, features), name="x")
    h = rb.layers.MaskNaN()(x) if masked else x
    return randomise(rb.Model(x, [function(h) for function in functions]))


def device_of(model, folder, name="model", verify=False, **options):
    """It skips the export's own check, as each test compares the program with Keras."""
    return Device(rb.export.to_c(model, folder / name, verify=verify, **options))


def assert_close(actual, expected, tolerance=1e-5):
    assert np.isfinite(expected).all() and np.any(expected)
    np.testing.assert_allclose(actual, expected, 0, tolerance * np.abs(expected).max())


def assert_follows(device, model, *inputs, tolerance=1e-5):
    run = device(*inputs)
    assert not any(run.statuses)
    expected = keras.tree.flatten(model(list(inputs) if inputs[1:] else inputs[0]))
    for i, y in enumerate(np.asarray(y, "float64") for y in expected):
        if y.shape == run.outputs[-1][i].shape:
            assert_close(run.outputs[-1][i], y, tolerance)
        else:
            assert_close(run.joined(i)[:, -y.shape[1] :], y, tolerance)
    return run


def assert_refused_at(run, step, status):
    """That step has changed nothing, and all others have succeeded."""
    assert run.statuses[1:] == [status * (i == step) for i in range(len(run.statuses) - 1)]
    assert run.states[step + 1] == run.states[step] != run.states[0]
    np.testing.assert_equal(run.outputs[step + 1], run.outputs[step])


@pytest.fixture(scope="module")
def spotter(tmp_path_factory):
    """A mask, a stride with a warm-up, and an LSTM that is wider than a tile."""
    model = model_of(
        rb.layers.MaskNaN(),
        layers.Conv1D(5, 4, strides=2, activation="relu"),
        rb.layers.LSTM(20, **SEQUENCES),
        layers.Dense(3, "softmax", name="y"),
    )
    return model, device_of(model, tmp_path_factory.mktemp("c"), "spotter", verify=True)


def test_a_long_stream_follows_the_model(spotter):
    model, device = spotter
    run = assert_follows(device, model, normal(1, 1000, 4))
    assert (device.macros["HOP"], device.macros["LATENCY"]) == (2, 2)
    assert not run.outputs[1][0].any()


def test_padding_is_skipped(spotter):
    (model, device), x = spotter, normal(1, 20, 4)
    run = device(np.insert(x, [8] * 4, np.nan, axis=1))
    assert not any(run.statuses) and run.states[4] == run.states[6]
    assert_close(np.delete(run.joined(), [0, 4, 5], axis=1), model(x))


@pytest.mark.parametrize(("value", "status"), [(np.inf, NOT_FINITE), (np.nan, BAD_INPUT)])
def test_a_bad_input_gives_a_status_and_the_stream_goes_on(spotter, value, status):
    (model, device), x = spotter, normal(1, 20, 4)
    x[0, 9, 2] = value  # The NaN masks only half of a hop.
    assert_refused_at(run := device(x), 4, status)
    assert_close(np.delete(run.joined(), [0, 4], axis=1), model(np.delete(x, [8, 9], axis=1)))


def test_a_stored_state_goes_on_in_another_process(spotter):
    device, x = spotter[1], normal(1, 20, 4)
    whole = device(x)
    rest = device(x[:, 8:], stored=whole.states[4])
    assert not any(rest.statuses) and rest.states == whole.states[4:]
    np.testing.assert_array_equal(rest.joined(), whole.joined()[:, 4:])


def test_other_bytes_are_not_taken_for_a_state(spotter):
    device, x = spotter[1], normal(1, 4, 4)
    fresh, *_, stored = device(x).states
    for other in b"", stored[:3], stored[:-1], bytes(len(stored)), b"x" + stored:
        run = device(x, stored=other)
        assert (run.statuses, run.states[0]) == ([BAD_STATE, OK, OK], fresh)
    assert device(x, reset=False).statuses[1:] == [BAD_STATE, BAD_STATE]


def test_a_state_belongs_to_the_weights_that_were_exported(tmp_path):
    model, x = model_of(layers.Dropout(0.5), rb.layers.SRN(2)), normal(1, 2, 4)
    stored = device_of(model, tmp_path, "old")(x).states[-1]
    model.save(tmp_path / "model.keras")
    model = keras.models.load_model(tmp_path / "model.keras")
    assert device_of(model, tmp_path, "same")(x, stored=stored).statuses[0] == OK
    model.weights[-1].assign_add([0, 1e-3])
    assert device_of(model, tmp_path, "new")(x, stored=stored).statuses[0] == BAD_STATE


def test_it_needs_only_libm_and_has_no_variables_of_its_own(spotter, tmp_path):
    report = spotter[1].report
    flags = "-O2", "-fno-stack-protector", "-U_FORTIFY_SOURCE", "-fstack-usage"
    c_program.run("gcc", "-std=c99", *STRICT, *flags, "-c", report.path, "-o", tmp_path / "a.o")
    lines = c_program.run("nm", "-P", "-td", tmp_path / "a.o").decode().splitlines()
    symbols = [line.split() for line in lines]

    def named(kinds):
        return {name for name, kind, *_ in symbols if kind in kinds}

    assert named("U") <= {"memcmp", "memcpy", "memmove", "memset", "fabsf"}
    assert named("T") == {f"spotter_{x}" for x in ("reset", "step", "restore", "status_text")}
    assert named("UTtr") == {name for name, *_ in symbols}
    sizes = [int(x[3]) for x in symbols if x[0].startswith("rb_constant")]
    assert 0.9 * report.footprint.constants < sum(sizes) <= report.footprint.constants


def test_the_report_counts_what_a_step_needs(spotter):
    model, device = spotter
    report, weights = device.report, model.count_params()
    assert (report.inputs, report.outputs) == (
        {"x": "float32 (1, 2, 4)"},
        {"y": "float32 (1, 1, 3)"},
    )
    assert 4 * weights <= report.footprint.constants < 4.1 * weights
    assert 2 * weights < report.footprint.operations < 3 * weights
    assert report.footprint.state >= device.macros["STORED_SIZE"] > 4 * 2 * 20
    assert 0 < report.error < 1e-5
    assert all(word in str(report) for word in ("flash", "RAM", "operations"))


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_two_models_link_into_one_cpp_program(spotter, tmp_path):
    first = spotter[1].report.path
    second = rb.export.to_c(model_of(layers.Dense(1)), tmp_path / "Wake-2.h", verify=False).path
    (tmp_path / "main.cpp").write_text(
        f'#include <cstdio>\n#include "{first.with_suffix(".h")}"\n#include "Wake-2.h"\n'
        '#include "Wake-2.h"\nint main() { Wake_2_state state; Wake_2_reset(&state);\n'
        "std::puts(spotter_status_text(SPOTTER_BAD_ID)); return WAKE_2_OK; }\n"
    )
    sources = tmp_path / "main.cpp", "-xc", first, second
    c_program.run("g++", *STRICT, *sources, "-o", tmp_path / "both")
    assert b"vocabulary" in c_program.run(tmp_path / "both")


@pytest.mark.slow
def test_no_compiler_warns(spotter, tmp_path):
    compilers = [["gcc", "-O2"], ["gcc", "-O3", "-Wshadow", "-Wdouble-promotion", "-Wvla"]]
    if importlib.util.find_spec("ziglang"):
        compilers.append([sys.executable, "-m", "ziglang", "cc"])
    path = spotter[1].report.path
    for compiler in compilers:
        assert not c_program.run(*compiler, "-std=c99", *STRICT, "-c", path, "-o", tmp_path / "a.o")


def test_several_inputs_and_outputs_under_any_names(tmp_path):
    names = ["*\n#error ??(\\", "int", "INT", "温度"]
    x, start = keras.Input((None, 2), name=names[0]), keras.Input((3,), name=names[1])
    ids, flag = (
        keras.Input((None,), dtype=d, name=n) for d, n in [("int64", "INT"), ("bool", "温度")]
    )
    parts = [x, layers.Embedding(4, 2)(ids), ops.cast(ops.expand_dims(flag, -1), "float32")]
    h = rb.layers.GRU(3, **SEQUENCES)(layers.Concatenate()(parts), initial_state=start)
    outputs = {
        "*/ mean": layers.GlobalAveragePooling1D()(h),
        "class": ops.argmax(h, -1),
        "last": rb.layers.SRN(2)(h),
        "state": h > 0,
    }
    model = randomise(rb.Model([x, start, ids, flag], outputs))
    device = device_of(model, tmp_path)
    inputs = normal(1, 30, 2), normal(1, 3), np.arange(30)[None] % 4, normal(1, 30) > 0
    assert_follows(device, model, *inputs)
    described = re.findall(r'^ \* (?:in|out)put\w*: (".*"), of shape', device.header, re.M)
    assert list(map(json.loads, described)) == [*names, *outputs]
    assert "const int32_t *input_int_1" in device.header and "ids from 0 to 3" in device.header

    inputs[0][0, 7, 1] = np.nan
    assert_refused_at(device(*inputs), 7, NOT_FINITE)


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("dtype", ["uint8", "float32", "int32", "int64"])
def test_ids_are_int32_and_must_lie_in_the_vocabulary(dtype, tmp_path):
    stack = layers.Embedding(5, 3, mask_zero=True), rb.layers.GRU(3)
    model = model_of(*stack, shape=(None,), dtype=dtype)
    device, ids = device_of(model, tmp_path), np.array([[1, 4, 0, 2, 0, 3, 1]])
    assert device.report.inputs == {"x": "int32 (1, 1)"}
    assert_follows(device, model, ids)
    for unknown in 5, -1, 257, 2**31 - 1, -(2**31):
        assert_refused_at(device(np.insert(ids, 4, unknown, axis=1)), 4, BAD_ID)


@pytest.mark.slow
def test_every_layer_of_the_library_and_users_cells(tmp_path):
    stack = [make("float32", **SEQUENCES) for make in catalogue.CAUSAL.values()]
    stack += [rb.layers.RNN(cell()) for cell in (user_cells.LeakyCell, user_cells.DiagonalCell)]
    model = side_by_side(*stack, features=catalogue.FEATURES)
    assert_follows(device_of(model, tmp_path), model, normal(1, 20, catalogue.FEATURES))


def test_a_stock_model_that_is_stateful(tmp_path):
    model = keras.Sequential([keras.Input(batch_shape=(1, 20, 4))])
    for kind in layers.LSTM, layers.GRU, layers.SimpleRNN:
        model.add(kind(3, stateful=True, **SEQUENCES))
    assert_follows(device_of(randomise(model), tmp_path), model, normal(1, 20, 4))


@pytest.mark.slow
def test_activations_normalisations_and_summaries(tmp_path):
    names = "elu gelu hard_silu leaky_relu log_softmax mish relu6 selu silu softplus softsign"
    model = side_by_side(
        *map(layers.Activation, names.split()),
        layers.Activation(tf.math.expm1),
        layers.PReLU(shared_axes=[1]),
        layers.BatchNormalization(),
        layers.LayerNormalization(),
        layers.UnitNormalization(),
        layers.EinsumDense("abc,cde->abde", (None, 2, 3), bias_axes="de"),
        layers.GlobalMaxPooling1D(),
        lambda h: layers.TimeDistributed(layers.Conv1DTranspose(2, 3, 2))(ops.expand_dims(h, -1)),
    )
    assert_follows(device_of(model, tmp_path), model, 3 * normal(1, 20, 4))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*does not support masking")
@pytest.mark.parametrize("front", ["frames", "picture", "separable", "spectrogram", "two strides"])
def test_front_ends_behind_a_mask(front, tmp_path):
    model = side_by_side(lambda h: rb.layers.GRU(3)(fronts.FRONTS[front][0](h)), masked=True)
    x = normal(1, 40, 4)
    x[:, 12:20] = np.nan
    assert_follows(device_of(model, tmp_path), model, x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("policy", "dtype", "tolerance"),
    [
        ("float64", "float64", 1e-12),
        ("mixed_float16", "float32", 1e-2),
        ("float16", "float16", 1e-2),
    ],
)
def test_other_precisions(policy, dtype, tolerance, tmp_path):
    stack = rb.layers.MaskNaN(dtype=policy), rb.layers.LSTM(3, dtype=policy)
    model, x = model_of(*stack, dtype=dtype), normal(1, 20, 4)
    x[:, 5] = np.nan
    device = device_of(model, tmp_path, verify=True)
    assert ("double" in device.header) == (policy == "float64")
    assert_follows(device, model, x, tolerance=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make", [lambda: rb.models.NARX([1], 2, 2), lambda: rb.models.StateSpace(2, hidden_units=2)]
)
def test_a_plant_model(make, tmp_path):
    plant, u = make(), normal(200)
    plant.identify(u, 5 + np.convolve(np.tanh(u), [0, 1, 0.5])[:200], iterations=2, verbose=False)
    assert_follows(device_of(plant, tmp_path), plant, normal(1, 50, 1))


def test_int8_holds_a_quarter_and_multiplies_integers(tmp_path):
    stack = layers.Embedding(50, 64), rb.layers.GRU(128, **SEQUENCES), layers.Dense(10)
    model = randomise(model_of(*stack, shape=(None,), dtype="int32"), scale=0.1)
    ids = np.random.default_rng(0).integers(0, 50, (5, 100), "int32")
    device = device_of(model, tmp_path, verify=True, quantize="int8", samples=ids[1:])
    assert_follows(device, model, ids[:1], tolerance=0.05)
    assert device.report.footprint.constants < 0.3 * 4 * model.count_params()
    source = device.report.path.read_text()
    held = sum(map(int, re.findall(r"const int8_t \w+\[(\d+)\]", source)))
    assert held >= sum(np.prod(w.shape) for w in model.weights if "bias" not in w.name)
    assert re.search(r"\(int32_t\)\S+ \* \(int32_t\)", source)


@pytest.fixture
def old_files(tmp_path):
    """The path of an earlier export, which the test must leave as it is."""
    old = {tmp_path / "old.h": "header", tmp_path / "old.c": "source"}
    for path, text in old.items():
        path.write_text(text)
    yield tmp_path / "old"
    assert {path: path.read_text() for path in tmp_path.iterdir()} == old


def test_a_missing_operator_is_refused_by_name(old_files):
    resize = layers.TimeDistributed(layers.UpSampling2D(interpolation="bilinear"))
    with pytest.raises(rb.export.ExportError, match="no code for the operator Resize"):
        rb.export.to_c(model_of(resize, shape=(None, 2, 2, 1)), old_files, verify=False)


@pytest.mark.parametrize(
    ("code", "message"), [("rb_sigmoid({0})", "differs from Keras"), ("{0} +", "Compiling")]
)
def test_wrong_code_does_not_take_the_place_of_the_old(code, message, old_files, monkeypatch):
    monkeypatch.setitem(syntax._FLOAT32, "Tanh", code)
    with pytest.raises(rb.export.ExportError, match=message):
        rb.export.to_c(model_of(layers.Dense(2, "tanh")), old_files)


def test_what_cannot_work_is_refused(old_files, monkeypatch):
    model = model_of(layers.Dense(2))
    for name in "2fast", "a b", "a.onnx", "é", "_a", "math", "Time.c", 'a"b':
        with pytest.raises(ValueError, match="a name for the C code"):
            rb.export.to_c(model, old_files.with_name(name))
    for source, options, message in [
        (model_of(rb.layers.Bidirectional(rb.layers.SRN(2))), {}, "causal"),
        ("model.keras", {}, "a Keras model"),
        (model, {"rows": 2}, "only for a learner"),
        (model, {"quantize": "int8"}, "samples"),
    ]:
        with pytest.raises(ValueError, match=message):
            rb.export.to_c(source, old_files, **options)
    monkeypatch.setattr(limits, "MAX_C_BYTES", 8)
    with pytest.raises(ValueError, match="of weights for C code"):
        rb.export.to_c(model, old_files)


def test_the_command(tmp_path, capsys):
    model, x = model_of(layers.Dense(32, "tanh"), layers.Dense(8)), normal(4, 30, 4)
    model.save(saved := tmp_path / "model.keras")
    np.save(tmp_path / "x.npy", x)
    np.savez(tmp_path / "x.npz", x=x)
    target = tmp_path / "new folder é" / "net.c"
    for samples in "x.npy", "x.npz":
        flags = ["--quantize=int8", f"--samples={tmp_path / samples}"]
        assert command.main([str(saved), str(target), *flags]) == 0
        assert "flash" in capsys.readouterr().out and "int8_t rb_constant" in target.read_text()
        assert sorted(path.name for path in target.parent.iterdir()) == ["net.c", "net.h"]
    for flag, message in [
        ("--opset=17", "does not apply to C"),
        ("--quantize=int8", "samples"),
        (f"--samples={tmp_path / 'none.npy'}", "there is no file"),
        (f"--samples={saved}", "not a .npy or .npz file"),
    ]:
        assert command.main([str(saved), str(target), flag]) == 1
        assert message in capsys.readouterr().err
