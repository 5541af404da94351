import keras
import numpy as np
import pytest

import keras_rnnbook as rb
from keras_rnnbook.sysid.least_squares.causal_model import CausalModelProblem
from keras_rnnbook.sysid.least_squares.solver import correlation_time


def sequential(*layers):
    return rb.Sequential([keras.Input((None, 2)), *layers])


def test_the_equations_agree_with_finite_differences(float64):
    """The data spans several tiles. Some steps are masked, and some targets are missing."""
    model = sequential(rb.layers.MaskNaN(), rb.layers.NARX(2, 1, 1, 1), keras.layers.Dense(2))
    random = np.random.default_rng(0)
    x, y = random.normal(size=(2, 5, 70, 2))
    x[1, 60:66] = y[2, 5:9, 0] = np.nan
    state = {name: random.normal(size=(5, s.shape[1])) for name, s in stream_state(model).items()}
    problem, stream = CausalModelProblem(model), rb.Stream(model)
    weights, data = random.uniform(-0.3, 0.3, problem.weight_count), problem.read_data(x, y, state)
    due = ~np.isnan(x + y)

    def residuals(weights):
        problem.set_weights(weights)
        stream.state = state
        return (stream(x) - y)[due]

    perturbations = 1e-6 * np.eye(problem.weight_count)
    j = (
        np.transpose([residuals(weights + d) - residuals(weights - d) for d in perturbations])
        / 2e-6
    )
    r, equations = residuals(weights), problem.normal_equations(weights, data)
    assert equations.samples == len(r) and equations.squared_error == pytest.approx(r @ r)
    np.testing.assert_allclose(problem.residuals(weights, data)[due], r, atol=1e-12)
    np.testing.assert_allclose(equations.gradient, j.T @ r, atol=1e-6)
    np.testing.assert_allclose(equations.curvature, j.T @ j, atol=1e-6)


def stream_state(model):
    stream = rb.Stream(model)
    stream(np.zeros((1, 1, 2)))
    return stream.state


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("decay", ["evidence", 30.0])
def test_a_linear_model_reaches_the_ridge_solution(float64, decay):
    random = np.random.default_rng(0)
    x = random.normal(size=(600, 2))
    taps = np.c_[x, np.r_[[[0, 0]], x[:-1]], np.ones(600)]
    truth = np.array([1, -2, 0.5, 0.3, 1])
    y = taps @ truth + 0.5 * random.normal(size=600)
    model = sequential(rb.layers.TDNN(1, 1, activation=None))
    history = rb.levenberg_marquardt(model, x[None], y[None], weight_decay=decay, verbose=False)
    if decay == "evidence":
        decay = history["weight_decay"][-1]
        assert decay == pytest.approx(0.5**2 / np.mean(truth**2), rel=0.25)
    expected = np.linalg.lstsq(np.r_[taps, decay**0.5 * np.eye(5)], np.r_[y, np.zeros(5)])[0]
    np.testing.assert_allclose(np.append(*model.get_weights()), expected, atol=1e-7)
    assert history["loss"][-1] == pytest.approx(np.mean((taps @ expected - y) ** 2))


@pytest.mark.slow
def test_an_output_without_a_time_axis_is_learned():
    x = np.random.default_rng(0).normal(size=(20, 6, 2))
    model = sequential(rb.layers.SRN(1, activation=None, recurrent_initializer="zeros"))
    rb.levenberg_marquardt(model, x, x[..., 0] @ 0.5 ** np.arange(5, -1, -1), verbose=False)
    np.testing.assert_allclose(model.get_weights()[1], 0.5, atol=1e-5)


def test_coloured_residuals_count_as_fewer():
    noise = np.random.default_rng(0).normal(size=(1, 20_000, 1))
    assert correlation_time(noise) == pytest.approx(1, abs=0.1)
    assert correlation_time(noise.repeat(8, axis=1)) == pytest.approx(8, rel=0.1)


@pytest.mark.parametrize(
    ("layer", "options", "message"),
    [
        (lambda: rb.layers.LSTM(32), {}, "`fit`"),
        (lambda: rb.layers.Bidirectional(rb.layers.SRN(1)), {}, "reads the future"),
        (lambda: rb.layers.SRN(1, kernel_regularizer="l2"), {}, "regularizers"),
        (lambda: rb.layers.SRN(1, trainable=False), {}, "trainable"),
        (lambda: rb.layers.SRN(2), {}, "targets of shape"),
        (lambda: rb.layers.SRN(1), {"weight_decay": -1}, "weight_decay"),
        (lambda: rb.layers.SRN(1), {"y": np.full((3, 1), np.inf)}, "finite targets"),
        (lambda: rb.layers.SRN(1), {"x": np.full((3, 4, 2), np.nan)}, "finite inputs"),
    ],
)
def test_refusals(layer, options, message):
    data = {"x": np.ones((3, 4, 2)), "y": np.ones((3, 1))}
    with pytest.raises(ValueError, match=message):
        rb.levenberg_marquardt(sequential(layer()), **data | options)


def test_an_unstable_start_is_refused():
    model = sequential(rb.layers.SRN(1, activation=None))
    model.set_weights([np.ones((2, 1)), np.full((1, 1), 9), np.zeros(1)])
    with pytest.raises(FloatingPointError, match="stable"):
        rb.levenberg_marquardt(model, np.ones((1, 99, 2)), np.ones((1, 1)), verbose=False)
