"""The forecaster's linear part: a blend of regressions and of the simplest forecasts."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from keras_rnnbook.data.outliers import RECURRING_COUNT
from keras_rnnbook.online.component import Component
from keras_rnnbook.online.forecasting.autoregression import Autoregression
from keras_rnnbook.online.forecasting.blend import Blend
from keras_rnnbook.online.forecasting.history import History
from keras_rnnbook.online.forecasting.regression import Regression

_FORECASTS = 6


class LinearPart(Component):
    keys: ClassVar = {
        "level": "level",
        "low": "low",
        "high": "high",
        "next": "next",
        "age": "age",
        "outliers": "outliers",
        "outlier_steps": "outlier_steps",
    }

    def __init__(
        self, horizon: int, channels: int, known: int, seasons: Sequence[int] | None
    ) -> None:
        self.history = History(horizon, channels, known, max(seasons or [0]))
        self.regression = Regression(self.history, seasons)
        self._lags, self._blend = (
            Autoregression(horizon, channels),
            Blend(_FORECASTS, horizon, channels),
        )
        # The latest row with its gaps filled, the range so far, and the forecast of the next row.
        self.level, self.low, self.high, self.next = np.full((4, channels), np.nan)
        self.age = np.zeros(channels)  # the steps since each channel's latest reading
        # The latest that the guard left out of each channel.
        self.outliers = np.full((RECURRING_COUNT, channels), np.nan)
        self.outlier_steps = np.zeros((RECURRING_COUNT, channels), int)

    def parts(self) -> Mapping[str, Component]:
        regressions = {"regression/": self.regression, "lags/": self._lags}
        return {"history/": self.history, "blend/": self._blend, **regressions}

    def __call__(
        self, row: np.ndarray, real: np.ndarray, known: np.ndarray, calendar: Sequence[int]
    ) -> np.ndarray:
        """Advances over one row, in which its own forecast stands for a NaN.

        `real` is the row with its outliers. Returns the forecast, `(horizon, channels)`.
        """
        measured = ~np.isnan(row)
        level = np.where(measured, row, np.minimum(np.maximum(self.next, self.low), self.high))
        step = np.where(np.isnan(self.level), 0, level - self.level)
        self.level, self.age = level, (self.age + 1) * ~measured
        self.low, self.high = np.fmin(self.low, level), np.fmax(self.high, level)
        self.history.append(level, measured, known)
        self._reconsider(np.where(measured, np.nan, real))

        changes = np.zeros((_FORECASTS, self.history.horizon, len(row)))  # The last one stays zero.
        changes[1:3] = self._lags(step, measured)
        changes[0] = changes[2]  # past the steps that the regression reaches
        changes[0, : self.regression.leads] = self.regression(calendar)
        changes[3:5] = self._seasonal()
        forecast = self._blend(level + changes, row)
        self.next = forecast[0]
        return forecast

    def _reconsider(self, left_out: np.ndarray) -> None:
        """An outlier enters the history after all once readings like it have been believed."""
        for channel in np.flatnonzero(~np.isnan(left_out)):
            oldest = self.outlier_steps[:, channel].argmin()
            self.outliers[oldest, channel] = left_out[channel]
            self.outlier_steps[oldest, channel] = self.history.now
        margin = (self.high - self.low) / 2
        usual = (self.low - margin <= self.outliers) & (self.outliers <= self.high + margin)
        for place, channel in zip(*usual.nonzero(), strict=True):
            self.history.amend(
                self.outlier_steps[place, channel], channel, self.outliers[place, channel]
            )
            self.outliers[place, channel], self.outlier_steps[place, channel] = np.nan, 0

    def _seasonal(self) -> np.ndarray:
        """The change to the longest season's profile, and the change that the profile makes."""
        history, regressors = self.history, self.regression.regressors
        if not (season := self.regression.seasons.max(initial=0)):
            return np.zeros(1)
        leads = np.arange(1, history.horizon + 1)
        target = history.same_phase(history.now, season, leads)
        start = target - leads
        usual, usual_start = regressors.profile(np.stack([target, start]), season)
        return np.stack(
            [usual - history.at(history.values, np.array(history.now)), usual - usual_start]
        )
