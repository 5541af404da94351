"""A file gives what the model gives on NaN, on huge values, on long streams and at two rates."""

from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from keras import layers, ops
from numpy.testing import assert_allclose

import keras_rnnbook as rb
from keras_rnnbook.export import limits


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("float32")


def chain(*parts, width=3):
    return rb.Sequential([keras.Input((None, width), name="x"), *parts])


def in_litert(model, folder, steps, verify=False):
    path = rb.export.to_litert(model, folder / "m.tflite", steps=steps, verify=verify).path
    step = Interpreter(str(path)).get_signature_runner()
    given = step.get_input_details()
    return step, {k: np.zeros(x["shape"], x["dtype"]) for k, x in given.items() if k != "x"}


@pytest.mark.parametrize("runtime", ["onnx", "litert"])
def test_a_nan_is_not_pooled_or_clamped_into_a_number(kit, tmp_path, runtime):
    given = keras.Input((None, 9), name="x")
    parts = {
        "largest": layers.GlobalMaxPooling1D(),
        "least": lambda h: ops.min(h, -1),
        "mean": layers.AveragePooling1D(2),
        "pairs": lambda h: ops.maximum(h, h[..., ::-1]) + ops.minimum(h, h[..., ::-1]),
        "logarithms": lambda h: ops.concatenate([ops.log(h * h + 1), ops.log1p(h * h)], -1),
        **{name: layers.Activation(name) for name in ("selu", "softplus", "exponential")},
    }
    model = keras.Model(given, {name: part(given) for name, part in parts.items()})
    if runtime == "onnx":
        path = kit.unverified_onnx(model, tmp_path / "m.onnx").path
    else:
        step, state = in_litert(model, tmp_path, 4)
    for place in range(0, 36, 5):
        x = normal(1, 4, 9)
        x.flat[place] = np.nan
        found = kit.run(path, x=x) if runtime == "onnx" else step(x=x, **state)
        for name, expected in model(x).items():
            assert_allclose(found[name], expected, 1e-5, 1e-6, err_msg=name)


def test_a_window_that_holds_a_nan_has_no_largest_value(kit, tmp_path):
    path = kit.unverified_onnx(
        chain(layers.MaxPooling1D(2, name="y"), width=1), tmp_path / "m"
    ).path
    x = np.float32([np.nan, 1, 2, np.nan, 3, 4]).reshape(1, 6, 1)
    assert_allclose(kit.run(path, x=x)["y"].ravel(), [np.nan, np.nan, 4])


@pytest.mark.parametrize("runtime", ["onnx", "litert"])
def test_a_vector_that_holds_a_nan_has_no_order(kit, tmp_path, runtime):
    given, x = keras.Input((None, 3), name="x"), np.float32([[[2, np.nan, 1], [3, 1, 2]]])
    model = keras.Model(given, {"y": ops.sort(given)})
    if runtime == "onnx":
        found = kit.run(kit.unverified_onnx(model, tmp_path / "m.onnx").path, x=x)
    else:
        found = in_litert(model, tmp_path, 2)[0](x=x)
    assert_allclose(found["y"], [[[np.nan] * 3, [1, 2, 3]]])


@pytest.mark.parametrize("kind", [rb.layers.LSTM, rb.layers.GRU, rb.layers.SRN])
def test_huge_and_infinite_readings(kit, tmp_path, kind):
    model, x = kit.randomised(chain(kind(8, return_sequences=True, name="y"))), normal(4, 7, 3)
    x[0, 2:4, 0], x[1, 2, :2], x[2, 2:4, 1], x[3, 3] = 3e38, -3e38, np.inf, -np.inf
    expected = np.array(model(x))
    assert np.isfinite(expected[:3]).all() and np.isnan(expected[3, 4:]).all()
    expected[3, 3] = np.nan  # In Keras it takes a step to reach every unit.
    found = kit.run(kit.unverified_onnx(model, tmp_path / "m.onnx").path, x=x)["y"]
    assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("runtime", ["onnx", "litert", "saved model"])
def test_a_running_mean_goes_on_past_the_range_of_float32(kit, tmp_path, runtime):
    model, x = chain(layers.GlobalAveragePooling1D(name="y"), width=1), np.full((1, 1, 1), 0.3, "f")
    stream = rb.Stream(model)
    stream.state = {"y_sum": [[2.0**24]], "y_count": [[2.0**25]]}
    state = {f"state_{name}": tensor for name, tensor in stream.state.items()}
    if runtime == "litert":
        step, zeros = in_litert(model, tmp_path, 1, verify=True)
        state = zeros | {name: tensor.astype("float32") for name, tensor in state.items()}
    elif runtime == "onnx":
        path = kit.unverified_onnx(model, tmp_path / "m", streaming=True).path

        def step(**inputs):
            return kit.run(path, **inputs)
    else:
        report = rb.export.to_saved_model(model, tmp_path / "m", verify=False)
        loaded = tf.saved_model.load(report.path)
        step = loaded.signatures["step"]
    for _ in range(101):
        results = step(x=x, **state)
        state = {name: results[f"next_{name}"] for name in state}
    assert_allclose(results["y"], (2**24 + 30.3) / (2**25 + 101), 2e-7)
    for name, expected in ("state_y_sum", 2**24 + 30.3), ("state_y_count", 2**25 + 101):
        total = np.float64(state[name]) + state.get(f"{name}_low", 0)
        assert_allclose(total, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("resampling", "given"), [("up", False), ("down", False), ("down", True)])
def test_inputs_at_two_rates(kit, tmp_path, resampling, given):
    fast, slow = keras.Input((None, 2), name="fast"), keras.Input((None, 1), name="slow")
    if resampling == "up":
        joined = layers.Concatenate()([fast, layers.UpSampling1D(10)(slow)])
    else:
        joined = layers.Concatenate()([layers.Conv1D(2, 10, 10)(fast), slow])
    model = keras.Model([fast, slow], layers.Dense(2, name="y")(joined))
    samples = [normal(2, 30, 2), normal(2, 3, 1)] if given else None
    path = rb.export.to_onnx(model, tmp_path / "m.onnx", samples=samples).path
    x = {"fast": normal(1, 50, 2), "slow": normal(1, 5, 1)}
    assert_allclose(kit.run(path, **x)["y"], model(list(x.values())), atol=1e-5)


class Traced(layers.Layer):
    """Is the identity, except in a trace."""

    def __init__(self, traced):
        super().__init__()
        self.traced = traced

    def call(self, x):
        return x if tf.executing_eagerly() else self.traced(x)


@pytest.mark.parametrize(
    ("traced", "message"),
    [
        (lambda x: tf.where(tf.math.is_nan(x), 0.0, x), "unmasked NaN"),
        (lambda x: tf.reshape(x[:, :50], tf.shape(x)), r"take.*\(3, 67, 3\)"),
    ],
)
def test_a_file_that_hides_a_nan_or_fails_is_refused(tmp_path, traced, message):
    with pytest.raises(rb.export.ExportError, match=message):
        rb.export.to_onnx(chain(Traced(traced)), tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("export", [rb.export.to_onnx, rb.export.to_litert])
def test_weights_past_the_formats_limit_are_refused_at_once(tmp_path, export):
    def without_values():
        with keras.StatelessScope(initialize_variables=False):
            return chain(layers.Dense(2**15), width=2**14)

    # In this thread, Keras would allocate the 2 GiB during some later test.
    with ThreadPoolExecutor(1) as thread:
        model = thread.submit(without_values).result()
    with pytest.raises(ValueError, match=r"at most 2 GiB.*SavedModel"):
        export(model, tmp_path / "m")


def test_a_learners_optimiser_counts_towards_the_limit(tmp_path, monkeypatch):
    (model := chain(layers.Dense(10))).compile("adam", "mse", gradient="rtrl")
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 2 * 4 * model.count_params())
    with pytest.raises(ValueError, match="at most"):
        rb.export.to_saved_model(rb.OnlineLearner(model), tmp_path / "m")
