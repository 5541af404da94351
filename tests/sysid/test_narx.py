import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from sysid import plants

import keras_rnnbook as rb
from keras_rnnbook.sysid.estimation import fitting

U, Y = plants.coupled(400, seed=0)
U, Y = U * [10, 0.1] + [50, 0], plants.noisy(Y, 0.02, seed=0) * [2, 30] + [5, -100]
SPREAD = Y.std(axis=0)


def new():
    return rb.models.NARX([[1], [3]], 1, hidden_units=6)


def close(actual, expected, tolerance=1e-4):
    np.testing.assert_allclose(actual / SPREAD, expected / SPREAD, atol=tolerance, rtol=0)


@pytest.fixture(scope="module")
def identified():
    keras.utils.set_random_seed(0)
    model = new()
    history = model.identify([U[:120], U[120:300]], [Y[:120], Y[120:300]], iterations=40)
    return model, history


@pytest.fixture
def model(identified):
    weights = identified[0].get_weights()
    yield identified[0]
    identified[0].set_weights(weights)


def test_the_free_run_follows_the_plant_on_new_data(model):
    """With this seed the first start loses hidden units, and only the second gets there."""
    errors = model.simulate(U[300:], Y[300:303]) - Y[300:]
    assert (np.sqrt(np.mean(errors**2, axis=0)) < 0.06 * SPREAD).all()


def test_the_history_shows_the_stages(identified):
    history = identified[1]
    assert list(dict.fromkeys(history["horizon"])) == [1, 16, 64, 177]
    assert history["stage"][-1] >= 5 and history["weight_decay"][-1] < 0.1


def test_the_methods_agree_with_the_keras_models(model):
    opened = model.open_loop()
    first = model.simulate(U[:21], Y[:20])[20]
    close(opened.predict([U[None], Y[None]], verbose=0)[0, 20], first)
    measured, free = rb.Stream(opened), rb.Stream(model)
    measured([U[None, :20], Y[None, :20]])
    free.state = measured.state
    close(free(U[None, 20:])[0], model.simulate(U, Y[:20])[20:])
    free.state, forecast = (
        model.state_from(U[:20], Y[:20]),
        model.forecast(U[:20], Y[:20], 99, U[20:119]),
    )
    close(np.vstack([free(x[None])[0] for x in np.split(U[20:119], [1, 30])]), forecast)
    close(model.predict_ahead(U, Y, steps=5)[24], forecast[4])
    close(model(U[None]).numpy()[0, 99:], model.simulate(U, Y[:3])[99:])


def test_saving_keeps_scaling_and_intervals(model, tmp_path):
    model.save(tmp_path / "closed.keras")
    model.open_loop().save(tmp_path / "open.keras")
    closed, opened = (keras.saving.load_model(tmp_path / f"{n}.keras") for n in ("closed", "open"))
    arguments = U[:9], Y[:9], 5, U[9:14], 0.9
    np.testing.assert_array_equal(closed.forecast(*arguments), model.forecast(*arguments))
    close(*(x([U[None], Y[None]]).numpy() for x in (opened, model.open_loop())))


@pytest.mark.slow
def test_fit_trains_the_closed_loop_alike_by_either_gradient(model):
    target, start, steps = Y[None] + SPREAD / 2, model.get_weights(), []
    for gradient in "bptt", "rtrl":
        model.set_weights(start)
        model.compile(keras.optimizers.SGD(1e-5), "mse", gradient=gradient)
        losses = model.fit(U[None], target, epochs=2, verbose=0).history["loss"]
        assert losses[1] < losses[0]
        moves = [(a - b).ravel() for a, b in zip(model.get_weights(), start, strict=True)]
        steps.append(np.concatenate(moves))
    np.testing.assert_allclose(*steps, atol=1e-3 * abs(steps[0]).max())


@pytest.mark.slow
def test_the_learner_trains_the_open_loop(model):
    opened, x, target = model.open_loop(), [U[None], Y[None]], Y[None] + SPREAD / 2
    opened.compile(keras.optimizers.Adam(2e-3), "mse", gradient="rtrl")
    before, after = opened(x).numpy(), rb.OnlineLearner(opened).learn(x, target)
    before, after = (np.mean((y - target)[0, -100:] ** 2) for y in (before, after))
    assert after < before / 4


@pytest.mark.slow
def test_exports_start_from_measured_history(model, tmp_path):
    state = {f"state_{name}": x for name, x in model.state_from(U[:20], Y[:20]).items()}
    feed, expected = (
        {"u": U[None, 20:].astype("float32"), **state},
        model.forecast(U[:20], Y[:20], len(U) - 20, U[20:]),
    )
    rb.export.to_onnx(model, tmp_path / "m.onnx", streaming=True)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    close(session.run(["prediction"], feed)[0][0], expected)
    rb.export.to_saved_model(model, tmp_path / "m")
    loaded = tf.saved_model.load(tmp_path / "m")
    close(loaded.signatures["step"](**feed)["prediction"].numpy()[0], expected)

    rb.export.to_onnx(model.open_loop(), tmp_path / "open.onnx")
    feed = {"u": U[None].astype("float32"), "y": Y[None].astype("float32")}
    (predicted,) = onnxruntime.InferenceSession(tmp_path / "open.onnx").run(None, feed)
    close(predicted, model.open_loop()([U[None], Y[None]]).numpy())


@pytest.mark.slow
def test_units_and_constant_columns_change_nothing():
    def run(u, y):
        keras.utils.set_random_seed(0)
        model = rb.models.NARX(3, 1, hidden_units=3, dtype="float32")
        model.identify(u, y, horizon=1, iterations=5, verbose=False)
        return model.simulate(u, y[:3])

    clean = run(U, Y)
    close(run(U * 1e9, Y * 1e-6) * 1e6, clean)
    with pytest.warns(UserWarning, match="float64"):
        padded = run(np.c_[U, [7] * 400], np.c_[Y + 1e9, [1e-6] * 400])
    close(padded[:, :2] - 1e9, clean)
    np.testing.assert_allclose(padded[:, 2], 1e-6, rtol=1e-4)


@pytest.mark.parametrize("fault", [KeyboardInterrupt, FloatingPointError])
def test_a_broken_stage_leaves_the_best_weights(model, monkeypatch, fault):
    """Its first stage ends at a good fit, and its second goes astray."""
    good = np.concatenate([w.numpy().ravel() for w in model.trainable_weights])
    stages = iter([good, good + 0.5])

    def minimize(problem, data, start, decay, initial_decay):
        weights = next(stages)
        yield fitting.Iterate(weights, 1.0, initial_decay, 0.0)
        if weights is not good:
            raise fault

    monkeypatch.setattr(fitting, "minimize", minimize)
    monkeypatch.setattr(model._errors, "value", model._errors.value)
    expected = model.simulate(U, Y[:3])
    stops = fault is KeyboardInterrupt
    with pytest.raises(fault) if stops else pytest.warns(RuntimeWarning, match="diverged"):
        model.identify([U[:120], U[120:300]], [Y[:120], Y[120:300]], verbose=False)
    close(model.simulate(U, Y[:3]), expected)


def test_a_model_is_saved_before_identify_too(tmp_path):
    with pytest.warns(UserWarning, match="not yet been built"):
        new().save(tmp_path / "m.keras")
    config = keras.saving.load_model(tmp_path / "m.keras").get_config()
    assert config["input_delays"] == [[1], [3]] and config["hidden_units"] == [6]


def test_refusals(model):
    for message, call in {
        r"identify\(u, y\)": lambda: new().simulate(U, Y[:3]),
        "from data": lambda: new().compile("adam", "mse"),
        "widths": lambda: new()(U[None]),
        "each of the 1 channels": lambda: new().identify(U[:, 0], Y),
        "`fit`": lambda: rb.models.NARX(20, 20, 64).identify(U, Y),
        "weight_decay": lambda: new().identify(U, Y, weight_decay="auto"),
        "horizon": lambda: new().identify(U, Y, horizon=0),
        "dtype": lambda: rb.models.NARX(1, 1, dtype="mixed_float16"),
        "at most 88 steps": lambda: model.forecast(U, Y, 89, U[:89], level=0.9),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
