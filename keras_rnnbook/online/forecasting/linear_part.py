"""The forecaster's linear part: a blend of regressions and of the simplest forecasts."""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import ClassVar

import numpy as np

from keras_rnnbook.data.outliers import RECURRING_COUNT
from keras_rnnbook.online.component import Component
from keras_rnnbook.online.forecasting.autoregression import Autoregression
from keras_rnnbook.online.forecasting.blend import Blend
from keras_rnnbook.online.forecasting.history import History, same_phase_steps
from keras_rnnbook.online.forecasting.regression import Regression
from keras_rnnbook.online.forecasting.regressors import seasonal_profile


class _Member(IntEnum):
    """The forecasts that are blended, in the order of the stored weights."""

    REGRESSION = 0
    SHARED_AUTOREGRESSION = 1
    CHANNEL_AUTOREGRESSION = 2
    PROFILE = 3  # the longest season's profile
    PROFILE_CHANGE = 4  # the latest value, plus the change that the profile makes from here
    LAST_VALUE = 5


class LinearPart(Component):
    """Forecasts a feed one time step at a time, and fills its gaps with those forecasts.

    Attributes:
        level: The latest time step with its gaps filled, `(channels,)`.
        low: The lowest level of each channel so far.
        steps_since_reading: For each channel, the length of the gap that it is in, or zero.
    """

    keys: ClassVar = {
        "level": "level",
        "low": "low",
        "high": "_high",
        "next": "_next_forecast",
        "age": "steps_since_reading",
        "outliers": "_outliers",
        "outlier_steps": "_outlier_steps",
    }

    def __init__(
        self, horizon: int, channels: int, known_inputs: int, seasons: Sequence[int] | None
    ) -> None:
        self.history = History(horizon, channels, known_inputs, max(seasons or [0]))
        self.regression = Regression(self.history, seasons)
        self._autoregression = Autoregression(horizon, channels)
        self._blend = Blend(len(_Member), horizon, channels)
        self.level = np.full(channels, np.nan)
        self.low = np.full(channels, np.nan)
        self._high = np.full(channels, np.nan)
        self._next_forecast = np.full(channels, np.nan)
        self.steps_since_reading = np.zeros(channels)
        # The latest outliers that the guard left out of each channel. NaN marks a free slot.
        self._outliers = np.full((RECURRING_COUNT, channels), np.nan)
        self._outlier_steps = np.zeros((RECURRING_COUNT, channels), int)

    def parts(self) -> Mapping[str, Component]:
        return {
            "history/": self.history,
            "blend/": self._blend,
            "regression/": self.regression,
            "lags/": self._autoregression,
        }

    def __call__(
        self,
        readings: np.ndarray,
        with_outliers: np.ndarray,
        known: np.ndarray,
        calendar_seasons: Sequence[int],
    ) -> np.ndarray:
        """Advance over one time step, and return the forecast from it, `(horizon, channels)`.

        Args:
            readings: `(channels,)`, with NaN for a gap, an error code or an outlier.
            with_outliers: The same, but with the outliers.
            known: `(1 + horizon, inputs)`, from this time step on.
            calendar_seasons: The seasons that the feed's times suggest.
        """
        is_measured = ~np.isnan(readings)
        filling = np.minimum(np.maximum(self._next_forecast, self.low), self._high)
        level = np.where(is_measured, readings, filling)
        change = np.where(np.isnan(self.level), 0, level - self.level)
        self.level = level
        self.steps_since_reading = (self.steps_since_reading + 1) * ~is_measured
        self.low = np.fmin(self.low, level)
        self._high = np.fmax(self._high, level)
        self.history.append(level, is_measured, known)
        self._remember_outliers(np.where(is_measured, np.nan, with_outliers))
        self._readmit_outliers()

        changes = self._forecast_changes(change, is_measured, calendar_seasons)
        forecast = self._blend(level + changes, readings)
        self._next_forecast = forecast[0]
        return forecast

    def _forecast_changes(
        self, change: np.ndarray, is_measured: np.ndarray, calendar_seasons: Sequence[int]
    ) -> np.ndarray:
        """Return each member's changes from the level, `(members, horizon, channels)`."""
        history = self.history
        changes = np.zeros((len(_Member), history.horizon, history.channels))
        shared, per_channel = self._autoregression(change, is_measured)
        changes[_Member.SHARED_AUTOREGRESSION] = shared
        changes[_Member.CHANNEL_AUTOREGRESSION] = per_channel

        leads = self.regression.leads
        changes[_Member.REGRESSION, :leads] = self.regression(history, calendar_seasons)
        changes[_Member.REGRESSION, leads:] = per_channel[leads:]

        if season := self.regression.longest_season:
            all_leads = np.arange(1, history.horizon + 1)
            past_targets = same_phase_steps(history.latest, all_leads, season)
            steps = np.stack([past_targets, past_targets - all_leads])
            at_target, at_origin = seasonal_profile(history, steps, season)
            changes[_Member.PROFILE] = at_target - history.values_at(np.array(history.latest))
            changes[_Member.PROFILE_CHANGE] = at_target - at_origin
        return changes

    def _remember_outliers(self, outliers: np.ndarray) -> None:
        """Put this time step's outliers, which are NaN elsewhere, in the place of the oldest."""
        channels = np.flatnonzero(~np.isnan(outliers))
        if not len(channels):
            return
        slots = self._outlier_steps[:, channels].argmin(axis=0)
        self._outliers = self._outliers.copy()
        self._outliers[slots, channels] = outliers[channels]
        self._outlier_steps = self._outlier_steps.copy()
        self._outlier_steps[slots, channels] = self.history.latest

    def _readmit_outliers(self) -> None:
        """Enter an outlier in the history after all, once readings like it have been accepted."""
        margin = (self._high - self.low) / 2
        is_usual = (self.low - margin <= self._outliers) & (self._outliers <= self._high + margin)
        if not is_usual.any():
            return
        for slot, channel in np.argwhere(is_usual):
            step = self._outlier_steps[slot, channel]
            self.history.amend(step, channel, self._outliers[slot, channel])
        self._outliers = np.where(is_usual, np.nan, self._outliers)
        self._outlier_steps = np.where(is_usual, 0, self._outlier_steps)
