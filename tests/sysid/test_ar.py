import keras
import numpy as np
import pytest
from scipy.signal import lfilter
from statsmodels.tsa.api import VAR, AutoReg

import keras_rnnbook as rb

random = np.random.default_rng(0)
U = random.normal(3, 2, (320, 2))
Y = 50 + lfilter([1], [1, -1.2, 0.5, -0.1], U @ [0.7, -0.3] + random.normal(size=320))


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize(("order", "exogenous"), [(3, False), ([1, 2, 7], True)])
def test_agrees_with_autoreg(order, exogenous):
    u, future = (U[:300], U[300:]) if exogenous else (None, None)
    model, theirs = rb.models.AR(order), AutoReg(Y[:300], order, exog=u).fit()
    model.identify(u, Y[:300])
    lags = np.array(theirs.ar_lags) - 1
    parts = model.intercept, model.coefficients[lags], model.input_coefficients
    close(np.concatenate([part.ravel() for part in parts]), theirs.params)
    assert not np.delete(model.coefficients, lags).any()
    close(model.noise_variance, theirs.sigma2)
    close(model.predict_ahead(u, Y[:300]), theirs.predict())

    expected = theirs.get_prediction(300, 319, exog_oos=future)
    mean, *bounds = model.forecast(u, Y[:300], 20, future, level=0.9)
    close(mean, expected.predicted_mean)
    close(np.transpose(bounds), expected.conf_int(alpha=0.1))


def test_several_outputs_agree_with_var():
    y = np.column_stack([Y, 1e-3 * (np.roll(Y, 1) + U[:, 0])])
    model, theirs = rb.models.AR(2), VAR(y).fit(2)
    model.identify(None, y)
    close(model.coefficients, theirs.coefs.swapaxes(1, 2))
    mean, lower, upper = model.forecast(None, y, 6, level=0.95)
    expected, _, their_upper = theirs.forecast_interval(y[-2:], 6)
    close(mean, expected)
    # VAR's noise variance allows for the degrees of freedom, and AutoReg's does not.
    close((upper - lower) / 2, (their_upper - expected) * np.sqrt(theirs.df_resid / theirs.nobs))


@pytest.fixture(scope="module")
def exact():
    """A plant with a dead time and lags for each input, and a model that holds it exactly."""
    y = lfilter([0, 0, 0, 2], [1, -0.5], U[:, 0]) + lfilter([1, -1], [1, -0.5], U[:, 1])
    model = rb.models.AR(1, input_delays=[[3], [0, 1]])
    model.identify([U[:100], U[150:]], [y[:100], y[150:]])
    return model, y


def test_recordings_are_not_joined_and_lags_are_per_input(exact):
    model, _ = exact
    close(model.input_coefficients[..., 0], [[0, 1], [0, -1], [0, 0], [2, 0]])
    close(model.coefficients, [[[0.5]]])


def test_results_are_aligned(exact):
    model, y = exact
    assert model.lags == 3
    close(model.simulate(U[9:], y[9:12]), y[9:])
    close(model.simulate(U[:5], y[:5]), y[:5])
    close(model.forecast(U[:40], y[:40], 7, U[40:47]), y[40:47])


def test_predict_ahead_reads_just_the_outputs_that_it_may(exact):
    model, y = exact
    kicked = y.copy()
    kicked[50] += 1
    expected = y.copy()
    expected[:6], expected[54] = np.nan, y[54] + 0.5**4
    close(model.predict_ahead(U, kicked, steps=4), expected)


def test_a_free_run_without_inputs():
    model = rb.models.AR(1)
    model.identify(None, [1, 2, 4, 8, 16])
    close(model.simulate(None, [3], steps=4), [3, 6, 12, 24])
    with pytest.raises(ValueError, match="`steps`"):
        model.simulate(None, [3])
    with pytest.warns(RuntimeWarning, match="unstable"):
        model.forecast(None, [3], 1100)


def test_survives_saving(exact, tmp_path):
    model, y = exact
    model.save(tmp_path / "ar.keras")
    loaded = keras.saving.load_model(tmp_path / "ar.keras")
    arguments = U[:9], y[:9], 3, U[9:12], 0.9
    np.testing.assert_array_equal(loaded.forecast(*arguments), model.forecast(*arguments))
    np.testing.assert_array_equal(loaded.noise_variance, model.noise_variance)


def test_refusals(exact):
    model, y = exact
    for message, call in {
        "order": lambda: rb.models.AR(-1),
        "4 coefficients": lambda: rb.models.AR(3).identify(None, Y[:7]),
        "as before": lambda: model.identify(U[:, 0], y),
        r"identify\(u, y\)": lambda: rb.models.AR(1).coefficients,
        "`level`": lambda: model.forecast(U, y, 2, U[:2], level=95),
        "`u_future`.*2 column": lambda: model.forecast(U, y, 2),
        "steps=2 rows": lambda: model.forecast(U, y, 2, U[:3]),
        "3 complete row": lambda: model.simulate(U, y[:2]),
        "use `forecast`": lambda: model.simulate(U[:5], y),
        "either `u` or `steps`": lambda: model.simulate(U, y[:3], steps=9),
        "at least 8 rows": lambda: model.predict_ahead(U[:7], y[:7], 5),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_litert_says_that_it_needs_float32(tmp_path):
    model = rb.models.AR(1)
    model.identify(*np.random.default_rng(0).normal(size=(2, 300)))
    with pytest.raises(ValueError, match='dtype="float32"'):
        rb.export.to_litert(model, tmp_path / "m.tflite")


def test_a_warm_up_longer_than_the_record_is_refused():
    model, (u, y) = rb.models.AR(1), np.random.default_rng(0).normal(size=(2, 300))
    model.identify(u, y)
    with pytest.raises(ValueError, match="`warmup`, 999"):
        rb.models.diagnose(model, u, y, warmup=999)
