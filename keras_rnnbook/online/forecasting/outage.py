"""How far a forecast may be off once a channel has had no reading for a while."""

from typing import NamedTuple

import numpy as np

from keras_rnnbook.online.forecasting.linear_part import LinearPart

_HISTORY, _ORIGINS = 4096, 256  # steps


class Outage(NamedTuple):
    """A forecast looks `age` steps further ahead than usual.

    It is taken to lose its advantage over the simplest forecasts as it does so. Their errors can be
    measured at any distance.
    """

    channel: int
    age: int
    usual: np.ndarray  # the simplest forecasts' RMSE at each step of the horizon
    further: np.ndarray  # and `age` steps beyond each

    @np.errstate(all="ignore")
    def widened(self, radius: np.ndarray, quantile: float) -> np.ndarray:
        """From the channel's usual radii, which are `quantile` standard deviations."""
        leads = np.arange(1, len(radius) + 1)
        ratio = radius / (quantile * self.usual)  # of its error to theirs
        ratio = np.maximum(ratio, ratio ** (leads / (leads + self.age)))
        found = np.maximum(quantile * self.further * ratio, radius)
        # Without enough history, the error is taken to grow as a random walk's does.
        return np.where(np.isfinite(found), found, radius * np.sqrt(1 + self.age / leads))


def current(linear: LinearPart, season: int) -> list[Outage]:
    """Those of the channels that have had a reading, but none at the latest step."""
    history, found = linear.history, []
    leads = np.arange(1, history.horizon + 1)
    for channel in np.flatnonzero((linear.age > 0) & ~np.isnan(linear.level)).tolist():
        age = int(linear.age[channel])
        readings = history.readings(_HISTORY + 2 * season + age, channel)[:-age]
        errors = _simplest_error(readings, np.r_[leads, leads + age], season)
        found.append(Outage(channel, age, *np.split(errors, 2)))
    return found


@np.errstate(all="ignore")
def _simplest_error(x: np.ndarray, leads: np.ndarray, season: int) -> np.ndarray:
    """The RMSE of the last value or of the last season, whichever is less, at each lead."""
    measurable = np.clip(leads, 1, max(len(x) // 2, 1))
    error = _variogram(x, measurable) * np.sqrt(leads / measurable)
    if season:
        error = np.fmin(error, _variogram(x, season * -(-leads // season)))
    return error


def _variogram(x: np.ndarray, lags: np.ndarray) -> np.ndarray:
    """The root mean square of the changes over each lag."""
    given = np.flatnonzero(~np.isnan(x))
    ends = given[:: len(given) // _ORIGINS + 1]
    starts = ends - lags[:, None]
    squares = np.where(starts >= 0, x[ends] - x[starts.clip(0)], np.nan) ** 2
    count = np.sum(~np.isnan(squares), axis=1)
    return np.sqrt(np.nansum(squares, axis=1) / np.where(count > 5, count, np.nan))
