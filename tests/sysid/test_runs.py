"""The normal equations of `identify`, against finite differences of a stream of the same cell."""

import keras
import numpy as np
import pytest

import keras_rnnbook as rb
from keras_rnnbook.cells.state_space import StateSpaceCell
from keras_rnnbook.sysid.least_squares import loop
from keras_rnnbook.sysid.least_squares.runs import FreeRuns, Runs

CELLS = {
    "narx": lambda: rb.cells.NARXCell(2, [[0, 2], [1]], [[1, 3], [2]], (3, 2)),
    "many lags": lambda: rb.cells.NARXCell(2, 0, 17, ()),
    "state space": lambda: StateSpaceCell(2, 3, 2, input_delays=[1]),
}


@pytest.mark.parametrize("name", CELLS)
def test_the_equations_agree_with_finite_differences(float64, name):
    """The runs begin and end within the loop's pieces, and some targets are missing."""
    cell, random = CELLS[name](), np.random.default_rng(0)
    layer = rb.layers.RNN(cell, return_sequences=True)
    stream = rb.Stream(rb.Sequential([keras.Input((None, 2)), layer]))
    problem, free = FreeRuns(cell, 32), 3 * (name == "state space")
    u, y = random.normal(size=(2, 3, 25, 2))
    y[1, 5:9, 0] = y[2, 20:] = np.nan
    runs = Runs(random.normal(size=(3, sum(cell.state_size))), u, y, bool(free))
    stream(u)

    def residuals(z):
        loop.assign(cell, z[: problem.size])
        state = runs.moved(z[problem.size :].reshape(3, free)).state
        pieces = np.split(state, np.cumsum(cell.state_size)[:-1], axis=1)
        stream.state = dict(zip(stream.state, pieces, strict=True))
        return (stream(u) - y)[~np.isnan(y)]

    weights = random.uniform(-0.2, 0.2, problem.size)
    z = np.r_[weights, np.zeros(3 * free)]
    j = np.transpose([residuals(z + d) - residuals(z - d) for d in 1e-6 * np.eye(len(z))]) / 2e-6
    r, found = residuals(z), problem.equations(weights, runs)
    assert found.samples == len(r) and found.squares == pytest.approx(r @ r)
    np.testing.assert_allclose(problem.residuals(weights, runs)[~np.isnan(y)], r, atol=1e-12)
    if not free:
        np.testing.assert_allclose(found.gradient, j.T @ r, atol=1e-6)
        np.testing.assert_allclose(found.curvature, j.T @ j, atol=1e-6)
        return
    # The starts, which are drawn towards zero, are eliminated: the step is that of the whole.
    starts = np.r_[0 * weights, runs.state[:, -free:].ravel()]
    pull = found.penalty(runs) / (starts @ starts)
    damping = np.r_[np.ones(problem.size), np.full(9, pull)]
    expected = -np.linalg.solve(j.T @ j + np.diag(damping), j.T @ r + pull * starts)
    step = -np.linalg.solve(found.curvature + np.eye(problem.size), found.gradient)
    moves = (found.follow(step, 1).state - runs.state)[:, -free:]
    np.testing.assert_allclose(np.r_[step, moves.ravel()], expected, atol=1e-6)
