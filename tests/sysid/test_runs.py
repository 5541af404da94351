"""The normal equations of `identify`, against finite differences of a stream of the same cell."""

import keras
import numpy as np
import pytest

import keras_rnnbook as rb
from keras_rnnbook.cells.state_space import StateSpaceCell
from keras_rnnbook.sysid.least_squares.loop import set_flat_weights
from keras_rnnbook.sysid.least_squares.runs import FreeRunProblem, Runs

CELLS = {
    "narx": lambda: rb.cells.NARXCell(2, [[0, 2], [1]], [[1, 3], [2]], (3, 2)),
    "state space": lambda: StateSpaceCell(2, 3, 2, input_delays=[1]),
    "many lags": lambda: rb.cells.NARXCell(2, 0, 17, ()),
}


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("name", CELLS)
def test_the_equations_agree_with_finite_differences(float64, name):
    """The runs begin and end within the loop's chunks, and some targets are missing."""
    cell, random = CELLS[name](), np.random.default_rng(0)
    layer = rb.layers.RNN(cell, return_sequences=True)
    stream = rb.Stream(rb.Sequential([keras.Input((None, 2)), layer]))
    problem, free = FreeRunProblem(cell, 32), 3 * (name == "state space")
    u, y = random.normal(size=(2, 3, 25, 2))
    y[1, 5:9, 0] = y[2, 20:] = np.nan
    runs = Runs(random.normal(size=(3, sum(cell.state_size))), u, y, bool(free))
    stream(u)

    def residuals(z):
        set_flat_weights(cell, z[: problem.weight_count])
        state = runs.shift_feedback(z[problem.weight_count :].reshape(3, free)).state
        tensors = np.split(state, np.cumsum(cell.state_size)[:-1], axis=1)
        stream.state = dict(zip(stream.state, tensors, strict=True))
        return (stream(u) - y)[~np.isnan(y)]

    weights = random.uniform(-0.2, 0.2, problem.weight_count)
    z = np.r_[weights, np.zeros(3 * free)]
    j = np.transpose([residuals(z + d) - residuals(z - d) for d in 1e-6 * np.eye(len(z))]) / 2e-6
    r, equations = residuals(z), problem.normal_equations(weights, runs)
    assert equations.samples == len(r) and equations.squared_error == pytest.approx(r @ r)
    np.testing.assert_allclose(problem.residuals(weights, runs)[~np.isnan(y)], r, atol=1e-12)
    if not free:
        np.testing.assert_allclose(equations.gradient, j.T @ r, atol=1e-6)
        np.testing.assert_allclose(equations.curvature, j.T @ j, atol=1e-6)
        return
    # The starts, which are drawn towards zero, are eliminated: the step is that of the whole.
    starts = np.r_[0 * weights, runs.state[:, -free:].ravel()]
    decay = equations.state_penalty(runs) / (starts @ starts)
    damping = np.r_[np.ones(problem.weight_count), np.full(9, decay)]
    expected = -np.linalg.solve(j.T @ j + np.diag(damping), j.T @ r + decay * starts)
    step = -np.linalg.solve(equations.curvature + np.eye(problem.weight_count), equations.gradient)
    moves = (equations.move_states(step, 1).state - runs.state)[:, -free:]
    np.testing.assert_allclose(np.r_[step, moves.ravel()], expected, atol=1e-6)
