"""Ridge regression, from samples or from their accumulated normal equations."""

import numpy as np
from numpy.typing import ArrayLike


def ridge(x: np.ndarray, y: np.ndarray, penalty: ArrayLike) -> np.ndarray:
    """Return the weights `w` that minimise `‖x w - y‖² + Σ penalty · w²`.

    Args:
        x: The regressors, `(samples, regressors)`.
        y: The targets, `(samples, targets)` or `(samples,)`.
        penalty: A number, or one for each regressor. Zero gives the limit of a vanishing
            penalty, which is the least-squares solution of the smallest norm.

    Returns:
        The weights, `(regressors, targets)` or `(regressors,)`.
    """
    if not np.any(penalty):
        # Without a penalty the normal equations may be singular, and lose half the digits.
        return np.linalg.lstsq(x, y, rcond=None)[0]
    return solve_ridge(x.T @ x, x.T @ y, penalty)


def solve_ridge(
    gram: np.ndarray, cross: np.ndarray, penalty: ArrayLike, prior_mean: np.ndarray | None = None
) -> np.ndarray:
    """Return the weights of a ridge regression from its normal equations.

    Leading axes hold independent regressions, and are broadcast against each other.

    Args:
        gram: `xᵀx`, of shape `(..., regressors, regressors)`.
        cross: `xᵀy`, of shape `(..., regressors, targets)`, or `(regressors,)` for one target.
        penalty: A number, or an array that broadcasts to `(..., regressors)`.
        prior_mean: The weights towards which the penalty draws the solution, in a shape that
            broadcasts to that of `cross`. The default is zero.

    Returns:
        The weights, in the shape of `cross`.
    """
    if prior_mean is not None:
        strength = np.asarray(penalty)
        if cross.ndim > 1:
            strength = strength[..., None]
        cross = cross + strength * prior_mean
    return np.linalg.solve(add_penalty(gram, penalty), cross)


def ridge_posterior(
    gram: np.ndarray, cross: np.ndarray, penalty: ArrayLike
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights of ridge regressions on one target, and their posterior covariance.

    Args:
        gram: `xᵀx`, of shape `(..., regressors, regressors)`.
        cross: `xᵀy`, of shape `(..., regressors)`.
        penalty: A number, or an array that broadcasts to `(..., regressors)`.

    Returns:
        The weights in the shape of `cross`, and their covariance in the shape of `gram` and in
        units of the noise variance.
    """
    covariance = np.linalg.inv(add_penalty(gram, penalty))
    return (covariance @ cross[..., None])[..., 0], covariance


def add_penalty(gram: np.ndarray, penalty: ArrayLike) -> np.ndarray:
    """Return `gram` with the penalty added to its diagonal.

    The inverse of the result is the weights' posterior covariance, in units of the noise variance.
    """
    return gram + np.asarray(penalty)[..., None] * np.eye(gram.shape[-1])
