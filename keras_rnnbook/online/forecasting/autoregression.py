"""Forecasts each channel's changes from many of its latest values."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from keras_rnnbook.data.ridge import solve_ridge
from keras_rnnbook.online.component import Component
from keras_rnnbook.online.forecasting.robust_scale import RobustScale

_LAGS = 192
_REFIT_INTERVAL = 24  # time steps
_MEMORY = 8192  # samples, over which the normal equations fade
_NOISE_MEMORY = 200  # samples
# The precision of a weight's prior grows with its lag. The longest lag comes first.
_PRIOR_PRECISION = 100.0 * np.arange(_LAGS, 0, -1)
_PER_CHANNEL = 1  # the index of the second regression among the weights


class Autoregression(Component):
    """Two ridge regressions: one that all channels share, and one for each, drawn toward that.

    They see a path in which any large change is clipped. A jump then moves the forecasts along,
    where the lags would take it for a swing that is bound to come back.
    """

    keys: ClassVar = {
        "rows": "_steps",
        "path": "_path",
        "measured": "_is_measured",
        "noise": "_noise_variance",
        "gram": "_gram",
        "moments": "_cross",
        "weights": "_weights",
    }

    def __init__(self, horizon: int, channels: int) -> None:
        self._steps = np.array(0)
        # The path is relative to its last point, and is as long as the windows of one refit need.
        self._path = np.zeros((channels, _LAGS + horizon + _REFIT_INTERVAL))
        self._is_measured = np.zeros(self._path.shape, bool)
        self._change_scale = RobustScale(channels)
        self._noise_variance = np.zeros(channels)
        self._gram = np.zeros((channels, _LAGS, _LAGS))
        self._cross = np.zeros((channels, _LAGS, horizon))
        self._weights = np.zeros((channels, _LAGS, 2, horizon))

    def parts(self) -> Mapping[str, Component]:
        return {"step/": self._change_scale}

    @staticmethod
    def bytes_for(horizon: int, channels: int) -> int:
        """Return the memory that the normal equations and the weights take."""
        return 8 * channels * _LAGS * (_LAGS + 3 * horizon)

    def __call__(self, change: np.ndarray, is_measured: np.ndarray) -> np.ndarray:
        """Advance by one time step's change, `(channels,)`, and forecast the changes from there.

        Returns:
            `(2, horizon, channels)`: by the shared regression, and by each channel's.
        """
        channels = len(change)
        clipped = self._change_scale.update(change, is_measured)
        self._path = np.column_stack([self._path[:, 1:] - clipped[:, None], np.zeros(channels)])
        self._is_measured = np.column_stack([self._is_measured[:, 1:], is_measured])
        self._steps = np.array(self._steps + 1)
        if self._steps % _REFIT_INTERVAL == 0:
            self._clip_path()
            self._add_samples()
            self._solve()
        lags = self._path[:, None, -_LAGS - 1 : -1]
        forecasts = lags @ self._weights.reshape(channels, _LAGS, -1)
        return forecasts.T.reshape(2, -1, channels)

    def _clip_path(self) -> None:
        """Clip each change again. One from the feed's start may prove to be large only now."""
        backward_changes = np.diff(self._path[:, ::-1])
        backward_path = self._change_scale.clip(backward_changes.T).T.cumsum(axis=1)
        self._path = np.column_stack([backward_path[:, ::-1], self._path[:, -1]])

    def _add_samples(self) -> None:
        """Add the windows whose last target has come since the last refit."""
        # A window holds the lags, then the origin, and then the targets.
        length = self._path.shape[1] - _REFIT_INTERVAL + 1
        windows = sliding_window_view(self._path, length, axis=1)
        is_measured = sliding_window_view(self._is_measured, length, axis=1)
        has_target = is_measured[..., _LAGS + 1 :] & is_measured[..., _LAGS, None]
        has_scale = self._change_scale.scale > 0
        is_used = has_target.any(axis=-1, keepdims=True) & has_scale[:, None, None]
        from_origin = windows - windows[..., _LAGS, None]
        samples = is_used * self._change_scale.standardize(from_origin.T).T

        x = samples[..., :_LAGS]
        predicted = x @ self._weights[:, :, _PER_CHANNEL]
        # A missing target leaves the weights where they are.
        y = np.where(has_target, samples[..., _LAGS + 1 :], predicted)

        count = is_used.sum(axis=(1, 2))
        target_count = np.maximum(has_target.sum(axis=(1, 2)), 1)
        variance = ((y - predicted) ** 2).sum(axis=(1, 2)) / target_count
        running = count / min(int(self._steps), _NOISE_MEMORY)
        rate = np.where(self._noise_variance > 0, running, count > 0)
        self._noise_variance = self._noise_variance + rate * (variance - self._noise_variance)

        decay = 1 - count[:, None, None] / _MEMORY
        self._gram = decay * self._gram + x.swapaxes(1, 2) @ x
        self._cross = decay * self._cross + x.swapaxes(1, 2) @ y

    def _solve(self) -> None:
        traces = np.trace(self._gram, axis1=1, axis2=2)
        has_samples = traces > 0
        if not has_samples.any():
            return
        # The added terms let a channel without noise, or without samples, be solved.
        noise = self._noise_variance + 1e-12 * traces + ~has_samples

        # Each channel counts alike, however far it wanders in a window.
        shares = np.divide(1, traces, np.zeros(len(traces)), where=has_samples)
        shared_gram = np.tensordot(shares, self._gram, 1)
        shared_cross = np.tensordot(shares, self._cross, 1)
        shared_noise = (shares * noise)[has_samples].mean()
        shared = solve_ridge(shared_gram, shared_cross, shared_noise * _PRIOR_PRECISION)

        penalty = noise[:, None] * _PRIOR_PRECISION
        per_channel = solve_ridge(self._gram, self._cross, penalty, prior_mean=shared)
        self._weights = np.stack(np.broadcast_arrays(shared, per_channel), axis=2)
