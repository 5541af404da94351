import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter
from statsmodels.tsa.stattools import acf, ccf

import keras_rnnbook as rb

random = np.random.default_rng(0)
U = lfilter([1], [1, -0.8], random.normal(size=3000))
Y = lfilter([1], [1, -1.2, 0.5], U + lfilter([0, 0, 0, 0, 1], [1], U) + random.normal(size=3000))


def identified(order, input_delays):
    model = rb.models.AR(order, input_delays)
    model.identify(U, Y)
    return model


@pytest.fixture(scope="module")
def model():
    return identified(2, [0, 4])


def test_the_figures_agree_with_statsmodels(model):
    report = rb.models.diagnose(model, U, Y, warmup=10, max_lag=6)
    errors = (model.simulate(U, Y[:10]) - Y)[10:]
    residuals, u = (Y - model.predict_ahead(U, Y))[10:], U[10:]
    cross = [*ccf(u, residuals, adjusted=False)[6:0:-1], *ccf(residuals, u, adjusted=False)[:7]]
    for actual, expected in [
        (report.rmse, np.sqrt(np.mean(errors**2))),
        (report.fit, 100 * (1 - np.linalg.norm(errors) / np.linalg.norm(Y[10:] - Y[10:].mean()))),
        (report.autocorrelation, acf(residuals, nlags=6)),
        (report.autocorrelation_band, 1.959963985 / np.sqrt(2990)),
        (report.cross_correlation, cross),
    ]:
        np.testing.assert_allclose(np.ravel(actual), expected, atol=1e-9)


def test_the_tests_pass_a_right_model_and_fail_a_wrong_one(model):
    def outside(model):
        report = rb.models.diagnose(model, U, Y, level=0.999)
        own = abs(report.autocorrelation[1:]) > report.autocorrelation_band
        return own.any(), (abs(report.cross_correlation) > report.cross_correlation_band).any()

    assert outside(model) == (False, False)
    assert outside(identified(1, 0)) == (True, True)


def test_the_cross_band_allows_for_coloured_signals():
    model = rb.models.AR([], input_delays=0)
    y = lfilter([1], [1, -0.8], np.random.default_rng(1).normal(size=3000))
    model.identify(U, y)
    report = rb.models.diagnose(model, U, y)
    # Two independent AR(1) signals widen the band by √((1 + ab) / (1 - ab)).
    widening = report.cross_correlation_band / report.autocorrelation_band
    np.testing.assert_allclose(widening, np.sqrt(1.64 / 0.36), rtol=0.1)


def test_recordings_are_scored_apart(model):
    once = rb.models.diagnose(model, U[:99], Y[:99])
    twice = rb.models.diagnose(model, [U[:99]] * 2, [Y[:99]] * 2)
    np.testing.assert_allclose(twice.rmse, once.rmse)
    np.testing.assert_allclose(twice.autocorrelation, once.autocorrelation)


@pytest.mark.parametrize("u", [None, pd.DataFrame({"pump": U})])
def test_the_plot_has_a_row_for_each_output(u):
    model, y = rb.models.AR(2), pd.DataFrame({"level": Y, "flow": Y[::-1]})
    model.identify(u, y)
    report = rb.models.diagnose(model, u, y)
    axes = np.reshape(report.plot().axes, (2, 2 if u is None else 3))
    assert axes[1, 0].get_ylabel() == "flow"
    np.testing.assert_array_equal(axes[1, 0].lines[0].get_ydata(), y["flow"][2:])
    np.testing.assert_array_equal(axes[1, 0].lines[1].get_ydata(), report.simulated[:, 1])
    plt.close()


def test_refusals(model):
    with pytest.raises(ValueError, match=r"`warmup`.* at least 4"):
        rb.models.diagnose(model, U, Y, warmup=2)
    with pytest.raises(ValueError, match=r"rb\.models\.AR"):
        rb.models.diagnose("model", U, Y)
