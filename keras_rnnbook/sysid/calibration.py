"""How a model forecasts the held-out parts, which sets its intervals and settles close choices."""

import numpy as np

from keras_rnnbook.sysid import residual
from keras_rnnbook.sysid.fitted import Workshop
from keras_rnnbook.sysid.fitting import LONGEST_HORIZON, Fit, measured_errors
from keras_rnnbook.sysid.holdout import Course

_LEADS = np.array([1, 2, 4, 8, 16, 32, 64, 128, 256])


def held_out_errors(fit: Fit, workshop: Workshop, held: Course) -> np.ndarray:
    """The RMS errors, `(steps ahead, outputs)`, of a fit that has not seen these stretches."""
    fit.install()
    parts = workshop.usable([(u, y) for u, y, _ in held.stretches])
    steps = min(max(len(y) - known for _, y, known in held.stretches) // 2, LONGEST_HORIZON)
    return measured_errors(fit.network, residual.fit(fit.network, fit.parts), parts, max(steps, 1))


def forecast_score(errors: np.ndarray) -> float:
    """Their geometric mean, in which each doubling of the distance counts alike."""
    chosen = errors[_LEADS[len(errors) >= _LEADS] - 1]
    return float(np.exp(np.log(chosen.clip(1e-12)).mean()))


def calibrated(fitted: np.ndarray, held_out: np.ndarray) -> np.ndarray:
    """The errors on all the records, raised to the held-out ones, which reach fewer steps ahead."""
    steps = min(len(fitted), len(held_out))
    with np.errstate(all="ignore"):
        ratios = np.nan_to_num(held_out[:steps] / fitted[:steps], nan=1, posinf=1).clip(1)
    return fitted * ratios.take(np.arange(len(fitted)), axis=0, mode="clip")
