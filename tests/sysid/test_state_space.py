import keras
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from scipy.signal import lfilter
from sysid import plants

import keras_rnnbook as rb
from keras_rnnbook.sysid.dynamic import get_predictor
from keras_rnnbook.sysid.estimation import state_space_fit

U, Y = plants.coupled(500, seed=0)
U, Y = U * [10, 0.1] + [50, 0], plants.noisy(Y, 0.02, seed=0) * [2, 30] + [5, -100]
SPREAD = Y.std(axis=0)
DRIVE = np.random.default_rng(0).normal(size=1200)
POLES = 0.99 * np.exp([0.4j, -0.4j])
RINGING = lfilter([0, 1], np.poly(POLES).real, DRIVE)


def close(actual, expected, tolerance=1e-4):
    np.testing.assert_allclose(actual / SPREAD, expected / SPREAD, atol=tolerance, rtol=0)


def error(model, u, y, history=50):
    """Of the free run, in units of each output's spread."""
    errors = model.simulate(u, plants.noisy(y, 0.02, seed=1)[:history]) - y
    return np.sqrt(np.mean(errors[history:] ** 2, axis=0)) / y.std(axis=0)


@pytest.fixture(scope="module")
def model():
    keras.utils.set_random_seed(0)
    model = rb.models.StateSpace(2, 6, input_delays=[[1], [2]])
    model.identify([U[:150], U[150:380]], [Y[:150], Y[150:380]], iterations=12, verbose=False)
    return model


@pytest.fixture(scope="module")
def linear():
    return rb.models.StateSpace(2, ())


def test_the_free_run_follows_the_plant_on_new_data(model):
    assert (error(model, U[380:], Y[380:]) < 0.1).all()


def test_the_model_is_the_equations(model):
    u_mean, u_scale, hidden, bias, out, offset, matrix, y_mean, y_scale = model.get_weights()
    scaled, expected = (U[:40] - u_mean) / u_scale, []
    x = model.state_from(U[:20], Y[:20])["plant_x"][0]
    for t in range(20, 40):
        taps = np.r_[scaled[t - 1, 0], scaled[t - 2, 1], x]
        y, x = np.split(taps @ matrix + np.tanh(taps @ hidden + bias) @ out + offset, 2)
        expected.append(y * y_scale + y_mean)
    close(model.simulate(U[:40], Y[:20])[20:], np.array(expected))
    stream = rb.Stream(model)
    stream.state = model.state_from(U[:20], Y[:20])
    close(stream(U[None, 20:40])[0], model.forecast(U[:20], Y[:20], 20, U[20:40]))


def test_predictions_ahead_are_those_of_the_open_loop_and_of_a_free_run(model):
    ahead = model.predict_ahead(U, Y)
    assert np.isnan(ahead[:4]).all() and np.isfinite(ahead[4:]).all() and model.lags == 4
    close(model.open_loop()([U[None], Y[None]]).numpy()[0, 100], model.simulate(U, Y[:100])[100])
    close(model.predict_ahead(U, Y, steps=5)[24], model.forecast(U[:20], Y[:20], 5, U[20:25])[4])


def test_saving_keeps_the_filter_and_intervals(model, tmp_path):
    model.save(tmp_path / "m.keras")
    arguments = U[:9], Y[:9], 5, U[9:14], 0.9
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    np.testing.assert_array_equal(loaded.forecast(*arguments), model.forecast(*arguments))


def test_an_old_measurement_widens_the_interval_as_more_steps_would(model):
    stale = np.r_[Y[:50], np.full((3, 2), np.nan)]
    later = model.forecast(U[:53], stale, 2, U[53:55], level=0.9)
    close(np.array(later), np.array(model.forecast(U[:50], Y[:50], 5, U[50:55], level=0.9))[:, 3:])


def test_a_linear_model_finds_the_poles_and_filters_as_kalman_did(linear):
    y = plants.noisy(RINGING, 0.05, seed=0)
    linear.identify(DRIVE[:800], y[:800], iterations=10, verbose=False)
    poles = np.sort_complex(np.linalg.eigvals(linear.linearize(0).A))
    np.testing.assert_allclose(poles, np.sort_complex(POLES), atol=1e-3)
    assert error(linear, DRIVE[800:], RINGING[800:]) < 0.02

    u_mean, u_scale, matrix, offset, y_mean, y_scale = linear.get_weights()
    (p, q, r), x, expected = map(np.array, linear.get_config()["noises"]), np.zeros(2), []
    a, c, y[30:40] = matrix[1:, 1:].T, matrix[1:, 0], np.nan
    for u, measured in zip((DRIVE[:60] - u_mean) / u_scale, (y[:60] - y_mean) / y_scale):  # noqa: B905
        expected.append(c @ x + matrix[0, 0] * u + offset[0])
        if not np.isnan(measured):
            gain = p @ c / (c @ p @ c + r)
            x, p = x + gain * (measured - expected[-1]), p - np.outer(gain, c @ p)
        x, p = a @ x + matrix[0, 1:] * u + offset[1:], a @ p @ a.T + q
    alone = get_predictor(linear)._replace(residual_model=None)
    history = alone.make_history(DRIVE[:60, None], y[:60, None])
    found = (alone.predict_ahead(history, 1)[:, 0] - y_mean) / y_scale
    np.testing.assert_allclose(found[2:], expected[2:], atol=1e-4)


@pytest.mark.slow
def test_outputs_measured_now_and_then(linear):
    """One row in twelve is too few to show the oscillation, whose period is sixteen."""
    seen = np.random.default_rng(1).random(1200) < 1 / 12
    y = pd.Series(np.where(seen, plants.noisy(RINGING, 0.02, seed=0), np.nan), name="lab")
    linear.identify(DRIVE[:1000], y[:1000], iterations=20, verbose=False)
    assert error(linear, DRIVE[1000:], RINGING[1000:]) < 0.05
    assert rb.models.diagnose(linear, DRIVE, y).fit > 90
    assert np.isfinite(linear.forecast(DRIVE[:99], y[:99], 30, DRIVE[99:129], level=0.9)).all()


@pytest.mark.slow
def test_an_integrator_is_fitted_and_stays_stable(linear):
    y = lfilter([0, 1], np.poly([1, 0.7]), DRIVE)
    linear.identify(DRIVE[:900], plants.noisy(y[:900], 0.01, seed=0), iterations=20, verbose=False)
    assert 0.999 < abs(np.linalg.eigvals(linear.linearize(0, 0).A)).max() < 1 + 1e-6
    assert error(linear, DRIVE[900:], y[900:]) < 0.1


def test_refusals(model):
    for message, call in {
        "`states`": lambda: rb.models.StateSpace(0),
        "4 complete row": lambda: model.simulate(U, Y[:3]),
        r"Column\(s\) \[1\]": lambda: model.identify(U, Y * [1, np.nan]),
        "2000 weights": lambda: rb.models.StateSpace(50).identify(U, Y),
        "more measured": lambda: rb.models.StateSpace(4).identify(U[:8], Y[:8]),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.slow
def test_it_learns_online_and_exports(model, tmp_path):
    model.save(tmp_path / "m.keras")
    model = keras.saving.load_model(tmp_path / "m.keras")
    state = {f"state_{name}": x for name, x in model.state_from(U[:50], Y[:50]).items()}
    rb.export.to_onnx(model, tmp_path / "m.onnx", streaming=True)
    feed = {"u": U[None, 50:].astype("float32"), **state}
    found = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(["prediction"], feed)
    close(found[0][0], model.forecast(U[:50], Y[:50], len(U) - 50, U[50:]))

    model.open_loop().save(tmp_path / "open.keras")
    rb.export.to_onnx(keras.saving.load_model(tmp_path / "open.keras"), tmp_path / "open.onnx")
    feed = {"u": U[None].astype("float32"), "y": Y[None].astype("float32")}
    (found,) = onnxruntime.InferenceSession(tmp_path / "open.onnx").run(None, feed)
    close(found[0, 100:], model.open_loop()([U[None], Y[None]]).numpy()[0, 100:])

    target = Y[None] + SPREAD / 2
    model.compile(keras.optimizers.Adam(2e-3), "mse", gradient="rtrl")
    before, after = model(U[None]).numpy(), rb.OnlineLearner(model).learn(U[None], target)
    before, after = (np.mean((y - target)[0, -100:] ** 2) for y in (before, after))
    assert after < before / 4


@pytest.mark.slow
def test_a_time_series_is_predicted_better_than_by_its_last_value():
    y, model = lfilter([1], [1, -1.5, 0.7], DRIVE), rb.models.StateSpace(2, 2)
    model.identify(None, y[:800], iterations=10, verbose=False)
    assert np.std((model.predict_ahead(None, y) - y)[800:]) < np.diff(y[800:]).std()


@pytest.mark.optimised
def test_a_long_record_with_hysteresis_and_a_constant_column(monkeypatch):
    """A record counts as long, and is fitted by minibatches, from twice `EARLY_SAMPLES`."""
    monkeypatch.setattr(state_space_fit, "EARLY_SAMPLES", 4096)
    u, y = plants.hysteresis(9000, seed=0)
    new_u, new_y = plants.hysteresis(1000, seed=1)
    model = rb.models.StateSpace(3, 8)
    model.identify(np.c_[u, 0 * u], plants.noisy(y, 0.02, seed=0), iterations=8, verbose=False)
    assert error(model, np.c_[new_u, new_u], new_y) < 0.03
