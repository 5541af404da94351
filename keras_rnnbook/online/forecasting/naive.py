"""The two forecasts that any other must beat: the last reading, and the last season's."""

from typing import ClassVar

import numpy as np

from keras_rnnbook.online.component import Component
from keras_rnnbook.online.forecasting.history import History, same_phase_steps

_SEARCHED_CYCLES = 4  # how far back a reading in the same phase is sought


class NaiveForecasts(Component):
    """Repeats readings. Unlike the linear part, it never fills a gap with a forecast."""

    keys: ClassVar = {"latest": "_last_reading"}

    def __init__(self, horizon: int, channels: int) -> None:
        self._last_reading = np.full(channels, np.nan)
        self._leads = np.arange(1, horizon + 1)

    def __call__(self, readings: np.ndarray, history: History, season: int) -> np.ndarray:
        """Return both forecasts, `(2, horizon, channels)`, with NaN where there is none.

        Args:
            readings: Those of the history's latest time step, `(channels,)`, with NaN for a gap.
            history: The feed so far.
            season: Its length in time steps, or zero for none.
        """
        self._last_reading = np.where(np.isnan(readings), self._last_reading, readings)
        forecasts = np.full((2, len(self._leads), len(readings)), np.nan)
        forecasts[0] = self._last_reading
        if season:
            forecasts[1] = self._last_season(history, season)
        return forecasts

    def _last_season(self, history: History, season: int) -> np.ndarray:
        cycles = np.arange(_SEARCHED_CYCLES)[:, None]
        steps = same_phase_steps(history.latest, self._leads, season) - season * cycles
        is_measured = history.is_measured_at(steps) & (steps >= history.oldest)[..., None]
        values = np.where(is_measured, history.values_at(steps), np.nan)
        latest_cycle = is_measured.argmax(axis=0)
        return history.offset + np.take_along_axis(values, latest_cycle[None], axis=0)[0]
