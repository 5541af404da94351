"""Compares what was written with Keras."""

from numbers import Real

import numpy as np

from keras_rnnbook.export.endpoints import Endpoint, Exported
from keras_rnnbook.export.report import ExportError, failing_as


def checked_tolerance(tolerance: float | None, default: float) -> float:
    if tolerance is not None and not (isinstance(tolerance, Real) and float(tolerance) >= 0):
        raise ValueError(
            f"Expected `tolerance` to be at least 0. Received: tolerance={tolerance!r}"
        )
    return default if tolerance is None else tolerance


def largest_error(endpoint: Endpoint, run: Exported, tolerance: float) -> float:
    with failing_as("Checking the exported model failed"):
        trials = list(endpoint.trials(run))
    errors = []
    for results, expected in trials:
        for name, ours, theirs in zip(endpoint.outputs, results, expected, strict=False):
            if ours.shape != theirs.shape:
                raise ExportError(
                    f"Expected the exported output '{name}' to have shape {theirs.shape}, as in "
                    f"Keras. Received shape {ours.shape}."
                )
            error = _error(ours.astype(np.float64), theirs.astype(np.float64))
            if error is not None and error > tolerance:
                raise ExportError(
                    f"The exported output '{name}', of shape {ours.shape}, differs from Keras by "
                    f"{error:.2e}, over the tolerance of {tolerance:.2e}. A layer may be random or "
                    "converted wrongly. If the network is chaotic, pass shorter `samples=` or a "
                    "larger `tolerance=`."
                )
            errors.append(error)
    if all(error is None for error in errors):
        raise ExportError(
            "Keras gives no finite output to compare. Pass valid inputs as `samples=`."
        )
    return max(error or 0.0 for error in errors)


def _error(ours: np.ndarray, theirs: np.ndarray) -> float | None:
    finite = np.isfinite(theirs)
    if not np.isfinite(ours[finite]).all():
        return float("inf")
    if not finite.any():
        return None
    ours, theirs = ours[finite], theirs[finite]
    return float(np.abs(ours - theirs).max() / max(np.abs(theirs).max(), 1))
