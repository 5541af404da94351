"""A file that learns, against the Python learner that it came from."""

import copy
import runpy
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf

import keras_rnnbook as rb
from keras_rnnbook.export import command
from keras_rnnbook.export.learning import lowering

pytestmark = pytest.mark.filterwarnings("ignore:.*The learner goes on:RuntimeWarning")

CLIENT = Path(__file__).parents[2] / "export/onnx_learner.py"
layers, optimizers = keras.layers, keras.optimizers


def learner_of(*stack, optimizer="adam", loss="mse", gradient="rtrl", ids=False, **options):
    first = (
        keras.Input((None,), dtype="int32", name="x") if ids else keras.Input((None, 2), name="x")
    )
    model, random = rb.Sequential([first, *stack]), np.random.default_rng(1)
    model.set_weights([random.uniform(-0.6, 0.6, w.shape) for w in model.weights])
    model.compile(optimizer, loss, gradient=gradient)
    return rb.OnlineLearner(model, **options)


def small(kind=rb.layers.SRN, **options):
    return learner_of(kind(3, return_sequences=True), layers.Dense(1, name="y"), **options)


def feed(steps, rows=1):
    x = np.random.default_rng(2).normal(size=(rows, steps, 2)).astype("float32")
    y = np.roll(x[..., :1], 1, 1) - x[..., 1:] / 2
    y[:, 4::9] = np.nan
    return x, y


class Device:
    """Knows only the convention: zeros start it, and each `next_state_*` comes back."""

    def __init__(self, path):
        self.session = onnxruntime.InferenceSession(path)
        kinds = {"tensor(float)": "float32", "tensor(double)": "float64", "tensor(int64)": "int64"}
        pieces = [x for x in self.session.get_inputs() if x.name.startswith("state_")]
        self.state = {x.name: np.zeros(x.shape, kinds[x.type]) for x in pieces}

    def __call__(self, x, y, size=None):
        names, parts = [y.name for y in self.session.get_outputs()], []
        for at in range(0, x.shape[1], size := size or x.shape[1]):
            given = {
                "x": x[:, at : at + size],
                "target": y[:, at : at + size] if size < x.shape[1] else y,
            }
            results = dict(zip(names, self.session.run(None, given | self.state), strict=True))
            self.state = {name: results[f"next_{name}"] for name in self.state}
            parts.append(results[names[0]])
        return np.concatenate(parts, 1)


def assert_close(found, expected, tolerance=1e-4):
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(found, expected, 0, tolerance * abs(expected).max())


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """An LSTM that is exported in the middle of its stream, and a way to a copy from before."""
    learner = small(rb.layers.LSTM, optimizer=optimizers.Adam(0.01, clipnorm=0.5))
    learner.learn(*(x[:, :10] for x in feed(210)))
    copied, stored = copy.deepcopy(learner), learner.__reduce__()[2]

    def before():  # Each new copy would compile again.
        copied.__setstate__(stored)
        return copied

    return learner, before, rb.export.to_onnx(learner, tmp_path_factory.mktemp("a") / "a.onnx")


def test_200_updates_follow_the_learner(exported, kit):
    _, before, report = exported
    x, y = (a[:, 10:] for a in feed(240))
    assert np.isfinite(y).sum() >= 200
    learner, device = before(), Device(report.path)
    frozen, expected = learner.predict(x), learner.learn(x, y)
    assert abs(expected - frozen).max() > 0.3
    assert_close(device(x, y, 1), expected)
    assert_close(Device(report.path)(x, y, 37), expected)
    assert "If" in kit.operators(report.path)  # which also holds all to the standard domain
    assert report.error < 1e-4 and len(str(report).splitlines()) < 15


def test_export_leaves_the_learner_as_it_was(exported):
    (learner, before, _), (x, y) = exported, feed(5)
    np.testing.assert_equal(learner.__reduce__()[2], before().__reduce__()[2])
    np.testing.assert_array_equal(learner.learn(x, y), before().learn(x, y))


def test_targets_of_another_length_are_an_error(exported):
    x, y = feed(6)
    for steps in 2, 6:
        with pytest.raises(Exception, match="must_span_the_same_steps"):
            Device(exported[2].path)(x[:, :3], y[:, :steps])


def test_a_refused_state_changes_nothing(exported):
    _, before, report = exported
    learner, device = before(), Device(report.path)
    zeros, unchanged = device.state, learner.__reduce__()[2]
    device(*feed(3))
    good = device.state
    for state, message in [
        (zeros, "a file that has run"),
        ({k: x for k, x in good.items() if "optimizer" not in k}, "lacks"),
        (good | {"state_learner_weights_0": np.ones((1, 2))}, "weights_0"),
        (good | {"state_learner_weights_0": good["state_learner_weights_0"] * np.nan}, "finite"),
        ("state.npz", "a mapping"),
    ]:
        with pytest.raises(ValueError, match=message):
            rb.export.load_state(learner, state)
    np.testing.assert_equal(learner.__reduce__()[2], unchanged)


def test_the_client_goes_on_after_a_restart_with_no_tensorflow(exported, tmp_path):
    _, before, report = exported
    (x, y), parts = feed(30), []
    start = "import runpy, sys; sys.modules.update(keras=None, tensorflow=None, onnx=None); "
    start += "sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
    for cut in slice(12), slice(12, 20):
        np.save(tmp_path / "x.npy", x[:, cut].astype(float))
        np.save(tmp_path / "y.npy", y[:, cut])
        arguments = CLIENT, report.path, "state.npz", "x.npy", "y.npy", "out.npy"
        subprocess.run([sys.executable, "-c", start, *arguments], cwd=tmp_path, check=True)
        parts.append(np.load(tmp_path / "out.npy"))
    rb.export.load_state(home := before(), np.load(tmp_path / "state.npz"))
    parts.append(home.learn(x[:, 20:], y[:, 20:]))
    assert_close(np.hstack(parts), before().learn(x, y))

    other = tmp_path / "other.onnx"
    other.write_bytes(report.path.read_bytes().replace(b"learner_weights", b"learner_Weights"))
    with pytest.raises(ValueError, match="another file wrote it"):
        runpy.run_path(CLIENT)["OnnxLearner"](other, tmp_path / "state.npz")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: small(gradient=rb.BPTT(truncate=4)), "truncated BPTT"),
        (lambda: small(optimizer="adagrad"), "Adagrad"),
        (lambda: small(optimizer=optimizers.SGD(gradient_accumulation_steps=2)), "accumulation"),
        (lambda: small(coverage=0.9), "coverage"),
        (lambda: rb.OnlineForecaster(1), "OnlineForecaster"),
    ],
)
def test_what_is_not_covered_is_refused_by_name(make, message, tmp_path):
    learner = make()
    for export in rb.export.to_onnx, rb.export.to_saved_model:
        with pytest.raises(ValueError, match=message):
            export(learner, tmp_path / "a")
    assert not list(tmp_path.iterdir())


def test_arguments_that_do_not_fit_are_refused(exported, tmp_path):
    learner, path = exported[0], tmp_path / "a.onnx"
    for export, what, options, message in [
        (rb.export.to_onnx, learner, {"rows": 2}, "the learner's, 1"),
        (rb.export.to_onnx, learner, {"part": "encoder"}, "part"),
        (rb.export.to_onnx, learner, {"samples": feed(4)[0]}, r"\(inputs, targets\)"),
        (rb.export.to_onnx, learner.model, {"rows": 1}, "only for a learner"),
        (rb.export.to_litert, learner, {}, "to_onnx"),
    ]:
        with pytest.raises(ValueError, match=message):
            export(what, path, **options)


@pytest.mark.slow
def test_a_wrong_gradient_is_caught_at_a_rate_that_hides_it(monkeypatch, tmp_path):
    monkeypatch.setitem(lowering._LOWERED, "TanhGrad", lambda y, d, **_: -d * (1 - y * y))
    learner = small(optimizer=optimizers.SGD(3e-6))
    with pytest.raises(rb.export.ExportError, match="gradient may be converted wrongly"):
        rb.export.to_onnx(learner, tmp_path / "a.onnx", steps=1)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_rough_feed_and_the_way_back(tmp_path):
    """Late targets, raw units, faults and two rows; each hand-over falls inside a window."""
    options = {"update_every": 3, "delay": 2, "standardize": True, "guard": True}
    learner = small(rb.layers.GRU, optimizer=optimizers.RMSprop(0.003, momentum=0.5), **options)
    x, y = feed(700, rows=2)
    x, y = 300 + 20 * x, 7 + y
    x[0, 50], x[1, 60, 0], x[0, 400, 1], y[1, 420], y[0, 430] = np.nan, np.nan, 1e6, -9999, np.inf
    x[1, 500:, 0] += 900
    expected = copy.deepcopy(learner).learn(x, y)

    parts = [learner.learn(x[:, :31], y[:, :31])]
    device = Device(rb.export.to_onnx(learner, tmp_path / "a.onnx").path)
    parts.append(device(x[:, 31:661], y[:, 31:661], 11))
    assert all(np.isfinite(piece).all() for piece in device.state.values())
    rb.export.load_state(learner, device.state)
    parts.append(learner.learn(x[:, 661:], y[:, 661:]))
    assert_close(np.hstack(parts), expected)


CASES = {
    "snap1 on a stack": lambda: learner_of(
        rb.layers.MaskNaN(),
        rb.layers.GRU(3, return_sequences=True),
        rb.layers.MinGRU(1, return_sequences=True),
        optimizer=optimizers.SGD(0.02, momentum=0.9, clipvalue=0.1),
        gradient="snap1",
    ),
    "lru": lambda: small(rb.layers.LRU, optimizer=optimizers.SGD(0.01, global_clipnorm=1.0)),
    "dilated": lambda: learner_of(
        layers.Conv1D(2, 2, padding="causal", dilation_rate=2, activation="gelu"),
        rb.layers.NARX(1, 1, 2, hidden_units=(2,)),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_other_models_and_optimisers(name, tmp_path):
    learner, (x, y) = CASES[name](), feed(230)
    x[:, 20:23] = np.nan
    device = Device(rb.export.to_onnx(learner, tmp_path / "a.onnx", steps=1, verify=False).path)
    assert_close(device(x, y, 1), learner.learn(x, y))


@pytest.mark.slow
def test_a_classifier_of_ids_in_float64(float64, tmp_path):
    stack = layers.Embedding(5, 2, mask_zero=True), rb.layers.SRN(3), layers.Dense(3, "softmax")
    learner = learner_of(*stack, loss="sparse_categorical_crossentropy", ids=True)
    device = Device(rb.export.to_onnx(learner, tmp_path / "a.onnx", rows=2, verify=False).path)
    random = np.random.default_rng(0)
    for _ in range(40):
        x, y = random.integers(0, 5, (2, 4), "int32"), random.integers(0, 3, 2).astype(float)
        assert_close(device(x, y), learner.learn(x, y), 1e-9)


@pytest.mark.slow
def test_the_command_writes_a_saved_model_that_learns(tmp_path):
    (learner := small()).save(tmp_path / "learner.npz")
    assert command.main([str(tmp_path / "learner.npz"), str(tmp_path / "served"), "--rows=2"]) == 0
    served, (x, y) = tf.saved_model.load(tmp_path / "served").signatures, feed(230, rows=2)
    state, parts = served["initial_state"](batch_size=tf.constant(2)), []
    for at in range(0, 220, 10):
        results = served["step"](x=x[:, at : at + 10], target=y[:, at : at + 10], **state)
        state = {name: results[f"next_{name}"] for name in state}
        parts.append(results["y"])
    expected = copy.deepcopy(learner).learn(x, y)
    rb.export.load_state(learner, results)
    assert_close(np.hstack([*parts, learner.learn(x[:, 220:], y[:, 220:])]), expected)
