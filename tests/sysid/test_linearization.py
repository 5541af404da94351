import keras
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import signal
from sysid import plants

import keras_rnnbook as rb

U, Y = plants.coupled(200, seed=0)
U, Y = pd.DataFrame(U * [10, 0.1] + [50, 0], columns=["valve", "pump"]), Y * [2, 30] + [5, -100]
POINT = np.array([53, -0.04])
MODELS = {
    "narx": lambda: rb.models.NARX([[0, 1], [3]], [[1], [1, 2]], 3, dtype="float64"),
    "state space": lambda: rb.models.StateSpace(2, 3, input_delays=[[1], [2]], dtype="float64"),
}


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", MODELS)
def test_the_matrices_agree_with_finite_differences_of_a_stream(name):
    keras.utils.set_random_seed(0)
    model = MODELS[name]()
    model.identify(U, Y, horizon=16, iterations=4, weight_decay=1.0, verbose=False)
    linear = model.linearize({"pump": POINT[1], "valve": POINT[0]})
    # Each batch element settles at the point, and then one input steps up or down a little.
    changes, drive = 1e-5 * np.diag(U.std()), np.tile(POINT, (4, 500, 1))
    drive[:, 470:] += np.r_[changes, -changes][:, None]
    run = rb.Stream(model)(drive)
    expected = (run[:2, 470:] - run[2:, 470:]).swapaxes(0, 1) / (2 * np.diag(changes)[:, None])
    assert linear.steady
    np.testing.assert_allclose(linear.y, run[0, 469])
    np.testing.assert_allclose(linear.step_response(30), expected, rtol=1e-5, atol=1e-6)
    scipys = signal.dstep(signal.StateSpace(*linear, dt=0.1), n=30)[1]
    np.testing.assert_allclose(np.swapaxes(scipys, 0, 1), expected, rtol=1e-5, atol=1e-6)
    there = model.linearize(POINT, linear.y)
    np.testing.assert_allclose(there.step_response(30), expected, rtol=1e-3, atol=1e-3)


def test_the_diagnosis_has_the_responses_of_the_transfer_function():
    b, a, u = [0, 0, 3, 1], [1, -1.2, 0.5], U["valve"].to_numpy()
    model, y = rb.models.AR(2, input_delays=[2, 3]), signal.lfilter(b, a, u)
    model.identify(u, y)
    report = rb.models.diagnose(model, u, y)
    steps, gains = report.step_response.ravel(), report.frequency_response.ravel()
    np.testing.assert_allclose(steps, signal.lfilter(b, a, np.ones(len(steps))), atol=1e-8)
    np.testing.assert_allclose(gains, signal.freqz(b, a, report.frequencies)[1], atol=1e-8)
    np.testing.assert_array_equal(report.plot_responses().axes[0].lines[0].get_ydata(), steps)
    plt.close()


def test_an_integrator_is_steady_only_without_input():
    model, u = rb.models.AR(1), U["pump"].to_numpy()
    model.identify(u, np.cumsum(u))
    with pytest.warns(UserWarning, match="no steady state"):
        model.linearize(1.0)
    assert model.linearize(0, 7).steady and not model.linearize(1, 7).steady
    for point in [1, 2], np.nan, None:
        with pytest.raises(ValueError, match="`u`"):
            model.linearize(point)
