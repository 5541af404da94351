import numpy as np
from numpy.testing import assert_allclose

from keras_rnnbook.data.ridge import ridge, solve_ridge

random = np.random.default_rng(0)
X = random.normal(size=(2, 30, 4))
Y = random.normal(size=(2, 30, 3))
PENALTIES = random.uniform(1, 9, (2, 4))


def by_extra_samples(x, y, penalty, prior_mean):
    """Solve as plain least squares, with one made-up sample for each weight's penalty."""
    extra = np.diag(np.sqrt(penalty))
    return np.linalg.lstsq(np.r_[x, extra], np.r_[y, extra @ prior_mean], rcond=None)[0]


def test_one_penalty_and_one_target():
    expected = by_extra_samples(X[0], Y[0, :, 0], np.full(4, 2.0), np.zeros(4))
    assert_allclose(ridge(X[0], Y[0, :, 0], 2.0), expected)


def test_stacked_normal_equations_with_a_prior_mean():
    prior_mean = np.arange(12.0).reshape(4, 3)
    transposed = X.swapaxes(1, 2)
    weights = solve_ridge(transposed @ X, transposed @ Y, PENALTIES, prior_mean)
    for i in range(2):
        assert_allclose(weights[i], by_extra_samples(X[i], Y[i], PENALTIES[i], prior_mean))


def test_no_penalty_shares_the_weight_between_equal_regressors():
    column = X[0, :, 0]
    assert_allclose(ridge(np.c_[column, column], 2 * column, 0), [1, 1])
