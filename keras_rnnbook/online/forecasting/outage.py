"""How far a forecast may be off once a channel has had no reading for a while."""

from typing import NamedTuple

import numpy as np

from keras_rnnbook.online.forecasting.history import whole_seasons
from keras_rnnbook.online.forecasting.linear_part import LinearPart

_SAMPLED_STEPS = 4096  # before the outage, over which the naive errors are measured
_MAX_PAIRS = 256  # of readings, for each lag
_MIN_PAIRS = 6


class Outage(NamedTuple):
    """A channel without readings, whose forecast looks further ahead than usual.

    That forecast is taken to lose its advantage over the naive ones as it does so. Their errors can
    be measured at any lead.

    Attributes:
        channel: Its index.
        length: The time steps since its last reading.
        naive_rmse: The error of the naive forecasts at each lead, `(horizon,)`.
        extended_naive_rmse: The same, `length` time steps beyond each lead.
    """

    channel: int
    length: int
    naive_rmse: np.ndarray
    extended_naive_rmse: np.ndarray

    @np.errstate(all="ignore")
    def widen(self, radius: np.ndarray, quantile: float) -> np.ndarray:
        """Return the channel's radii, from its usual ones of `quantile` standard deviations."""
        leads = np.arange(1, len(radius) + 1)
        error_ratio = radius / (quantile * self.naive_rmse)
        error_ratio = np.maximum(error_ratio, error_ratio ** (leads / (leads + self.length)))
        widened = np.maximum(quantile * self.extended_naive_rmse * error_ratio, radius)
        # Without enough history, the error is taken to grow as a random walk's does.
        as_random_walk = radius * np.sqrt(1 + self.length / leads)
        return np.where(np.isfinite(widened), widened, as_random_walk)


def find_outages(linear: LinearPart, season: int) -> list[Outage]:
    """Return an outage for each channel that has had a reading, but none at the latest step."""
    leads = np.arange(1, linear.history.horizon + 1)
    is_out = (linear.steps_since_reading > 0) & ~np.isnan(linear.level)
    outages = []
    for channel in np.flatnonzero(is_out).tolist():
        length = int(linear.steps_since_reading[channel])
        readings = linear.history.latest_readings(_SAMPLED_STEPS + 2 * season + length, channel)
        rmse = _naive_rmse(readings[:-length], np.r_[leads, leads + length], season)
        outages.append(Outage(channel, length, *np.split(rmse, 2)))
    return outages


@np.errstate(all="ignore")
def _naive_rmse(x: np.ndarray, leads: np.ndarray, season: int) -> np.ndarray:
    """Return the RMSE of the last value or of the last season, whichever is less, at each lead."""
    measurable_leads = np.clip(leads, 1, max(len(x) // 2, 1))
    rmse = _rms_change(x, measurable_leads) * np.sqrt(leads / measurable_leads)
    if season:
        rmse = np.fmin(rmse, _rms_change(x, whole_seasons(leads, season)))
    return rmse


def _rms_change(x: np.ndarray, lags: np.ndarray) -> np.ndarray:
    """Return the root mean square of the changes over each lag, or NaN if there are too few."""
    measured_steps = np.flatnonzero(~np.isnan(x))
    ends = measured_steps[:: len(measured_steps) // _MAX_PAIRS + 1]
    starts = ends - lags[:, None]
    squares = np.where(starts >= 0, x[ends] - x[starts.clip(0)], np.nan) ** 2
    count = np.sum(~np.isnan(squares), axis=1)
    return np.sqrt(np.nansum(squares, axis=1) / np.where(count >= _MIN_PAIRS, count, np.nan))
