"""The two forecasts that any other must beat: the last reading, and the last season's."""

from typing import ClassVar

import numpy as np

from keras_rnnbook.online.component import Component
from keras_rnnbook.online.forecasting.history import History

_CYCLES = 4  # that are searched for a reading


class NaiveForecasts(Component):
    keys: ClassVar = {"latest": "latest"}

    def __init__(self, horizon: int, channels: int) -> None:
        self.latest, self._leads = np.full(channels, np.nan), np.arange(1, horizon + 1)

    def __call__(self, row: np.ndarray, history: History, season: int) -> np.ndarray:
        """`(2, horizon, channels)` after `row`, which is the history's latest."""
        self.latest = np.where(np.isnan(row), self.latest, row)
        found = np.full((2, len(self._leads), len(row)), np.nan)
        found[0] = self.latest
        if season:
            steps = (
                history.same_phase(history.now, season, self._leads)
                - season * np.arange(_CYCLES)[:, None]
            )
            measured = history.at(history.measured, steps) & (steps >= history.oldest)[..., None]
            values = np.where(measured, history.at(history.values, steps), np.nan)
            found[1] = (
                history.first + np.take_along_axis(values, measured.argmax(axis=0)[None], 0)[0]
            )
        return found
