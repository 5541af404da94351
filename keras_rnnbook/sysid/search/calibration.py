"""How a model forecasts the held-out parts, which sets its intervals and settles close choices."""

from typing import NamedTuple

import numpy as np

from keras_rnnbook.sysid.estimation.fitting import LONGEST_HORIZON, Fit, measured_errors
from keras_rnnbook.sysid.fitted import Workshop
from keras_rnnbook.sysid.prediction import residual
from keras_rnnbook.sysid.search.holdout import Course

_LEADS = np.array([1, 2, 4, 8, 16, 32, 64, 128, 256])


class HeldOut(NamedTuple):
    errors: np.ndarray  # RMS, (steps ahead, outputs)
    samples: residual.Samples


def held_out_forecasts(fit: Fit, workshop: Workshop, held: Course) -> HeldOut:
    """Of a fit that has not seen these stretches."""
    fit.install()
    network, parts = fit.network, workshop.usable([(u, y) for u, y, _ in held.stretches])
    steps = min(max(len(y) - known for _, y, known in held.stretches) // 2, LONGEST_HORIZON)
    errors = measured_errors(network, residual.fit(network, fit.parts), parts, max(steps, 1))
    return HeldOut(errors, residual.samples_of(network, parts))


def forecast_score(errors: np.ndarray) -> float:
    """Their geometric mean. The far ones count less, as a record holds few that are independent."""
    leads = _LEADS[len(errors) >= _LEADS]
    logarithms = np.log(errors[leads - 1].clip(1e-12)).mean(axis=1)
    return float(np.exp(np.average(logarithms, weights=leads**-0.5)))


def calibrated(fitted: np.ndarray, held_out: np.ndarray) -> np.ndarray:
    """The errors on all the records, raised to the held-out ones, which reach fewer steps ahead."""
    steps = min(len(fitted), len(held_out))
    with np.errstate(all="ignore"):
        ratios = np.nan_to_num(held_out[:steps] / fitted[:steps], nan=1, posinf=1).clip(1)
    return fitted * ratios.take(np.arange(len(fitted)), axis=0, mode="clip")
