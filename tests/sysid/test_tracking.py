"""Run with `-s` to see how soon `adapt` recovers."""

import keras
import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import keras_rnnbook as rb

MODELS = {"NARX": lambda: rb.models.NARX(2, 2, 4), "StateSpace": lambda: rb.models.StateSpace(2, 4)}


def record(seed, steps, changed=False, noise=0.5, u=None):
    """Outputs near 1,000, with a spread of 14. The change is to the gain and the resonance."""
    random = np.random.default_rng(seed)
    u = random.uniform(-1, 1, steps) if u is None else np.full(steps, u)
    y = lfilter([0, 13 if changed else 10], [1, -1.1 if changed else -1.2, 0.5], np.tanh(2 * u))
    return u, 1000 + y + noise * random.normal(size=steps)


def error(model, changed=False):
    u, y = record(99, 1000, changed, noise=0)
    return np.sqrt(np.mean((model.simulate(u, y[:50]) - y)[50:] ** 2))


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_it_does_no_harm_and_follows_a_change(name):
    model = MODELS[name]()
    model.identify(*record(0, 1500), verbose=False)

    def does_no_harm(changed):
        before, (u, y) = error(model, changed), record(1, 1500, changed)
        y[700], y[900:905], u[1200] = 5000, np.nan, np.nan
        model.adapt(u, y)
        model.adapt(*record(2, 10_000, changed, u=0.9))
        return error(model, changed) < 1.1 * before

    assert does_no_harm(changed=False)
    before, errors, (u, y) = error(model), [error(model, True)], record(3, 2048, changed=True)
    y[330] = 0
    for rows in np.split(np.arange(2048), [256, 512, 1024]):
        model.adapt(u[rows], y[rows])
        errors.append(error(model, True))
    print(f"\n{name}: {before:.2f}; after 0, 256, 512, 1024, 2048 rows {np.round(errors, 2)}")
    assert errors[2] < errors[0] / 5 and errors[-1] < 2 * before
    assert does_no_harm(changed=True)


@pytest.fixture
def linear():
    model = rb.models.AR(2, input_delays=[1])
    u, y = record(0, 500, noise=0)
    model.identify(np.tanh(2 * u), y + 1e-3 * np.random.default_rng(0).normal(size=500))
    return model


def test_chunks_and_saving_change_nothing_and_the_new_coefficients_are_found(linear, tmp_path):
    linear.save(tmp_path / "m.keras")
    loaded, (u, y) = keras.saving.load_model(tmp_path / "m.keras"), record(1, 1000, True, noise=0)
    y[300] = -9999  # just as it forgets fastest
    history = linear.adapt(u := np.tanh(2 * u), y)
    for rows in np.split(np.arange(1000), [1, 2, 45, 700]):
        loaded.adapt(u[rows], y[rows])
    np.testing.assert_array_equal(loaded.coefficients, linear.coefficients)
    np.testing.assert_allclose(linear.coefficients.ravel(), [1.1, -0.5], atol=1e-3)
    np.testing.assert_allclose(linear.input_coefficients[1], 13, rtol=1e-3)
    assert history["row"][:2] == [32, 64] and history["forgetting"][5:7] == [1, 0.99]


def test_a_model_whose_file_has_no_curvature_measures_it_first(linear):
    linear._information.value, before = None, linear.coefficients
    for changed in False, True:
        np.testing.assert_array_equal(linear.coefficients, before)
        u, y = record(1, 1000 if changed else 600, changed, noise=1e-3)
        linear.adapt(np.tanh(2 * u), y, restart=True)
    np.testing.assert_allclose(linear.coefficients.ravel(), [1.1, -0.5], atol=1e-3)


def test_refusals(linear):
    u, y = record(0, 300)
    with pytest.warns(UserWarning, match="StateSpace"):
        linear.adapt(u, np.where(np.arange(300) % 5, np.nan, y))
    with pytest.raises(ValueError, match="forgetting"):
        linear.adapt(*record(0, 9), forgetting=0)
    linear.trainable = False
    with pytest.raises(ValueError, match="frozen"):
        linear.adapt(*record(0, 9))


def test_times_show_a_gap_or_rows_that_come_twice_and_a_stuck_sensor_teaches_nothing(linear):
    (u, y), before = record(1, 4000, noise=1e-3), linear.coefficients
    hours = pd.date_range("2026", periods=4000, freq="h")
    u, y = pd.Series(np.tanh(2 * u), hours), pd.Series(y, hours)
    for rows in slice(0, 30), slice(30, 31), slice(31, 90):
        linear.adapt(u[rows], y[rows])
    with pytest.raises(ValueError, match=r"earlier.*`restart=True`"):
        linear.adapt(u[60:120], y[60:120])
    for start in range(120, 3000, 360):
        with pytest.warns(UserWarning, match="Rows are missing"):
            linear.adapt(u[start : start + 40], y[start : start + 40])
    y.iloc[3100:3600] = 1000
    linear.adapt(u[3000:], y[3000:], restart=True)
    np.testing.assert_array_equal(linear.coefficients, before)
