"""Each channel's coming changes, from many of its own latest ones."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from keras_rnnbook.online.component import Component
from keras_rnnbook.online.forecasting.robust_scale import ChangeSize

LAGS = 192
_REFIT, _MEMORY, _NOISE_MEMORY = 24, 8192, 200  # rows
# A weight's prior precision grows with its lag.
_PRIOR = np.diag(100.0 * np.arange(LAGS, 0, -1))


class Autoregression(Component):
    """Two ridge regressions: one for all channels, and one for each, which is drawn toward that.

    They see a path from which the excess of any large step is cut. A jump then moves the
    forecasts along, where the lags would take it for a swing that is bound to come back.
    """

    keys: ClassVar = {
        "rows": "rows",
        "path": "path",
        "measured": "measured",
        "noise": "noise",
        "gram": "gram",
        "moments": "moments",
        "weights": "weights",
    }

    def __init__(self, horizon: int, channels: int) -> None:
        self.rows = np.array(0)
        # Relative to its last point. It is as long as the windows of one refit.
        self.path = np.zeros((channels, LAGS + horizon + _REFIT))
        self.measured = np.zeros(self.path.shape, bool)
        self.step, self.noise = ChangeSize(channels), np.zeros(channels)
        self.gram = np.zeros((channels, LAGS, LAGS))
        self.moments = np.zeros((channels, LAGS, horizon))
        self.weights = np.zeros((channels, LAGS, 2, horizon))

    def parts(self) -> Mapping[str, Component]:
        return {"step/": self.step}

    @staticmethod
    def size(horizon: int, channels: int) -> int:
        return 8 * channels * LAGS * (LAGS + 3 * horizon)

    def __call__(self, x: np.ndarray, measured: np.ndarray) -> np.ndarray:
        """Advances by the change `x`. Returns both forecasts, `(2, horizon, channels)`."""
        step = self.step(x, measured)
        self.path = np.column_stack([self.path[:, 1:] - step[:, None], np.zeros(len(x))])
        self.measured = np.column_stack([self.measured[:, 1:], measured])
        self.rows = np.array(self.rows + 1)
        if self.rows % _REFIT == 0:
            self._refit()
        changes = self.path[:, None, -LAGS - 1 : -1] @ self.weights.reshape(len(x), LAGS, -1)
        return changes.T.reshape(2, -1, len(x))

    def _refit(self) -> None:
        """Adds the windows whose last target has come since the refit before."""
        # A step from the feed's start may show itself as large only now.
        back = self.step.clipped(np.diff(self.path[:, ::-1]).T).T
        self.path[:, -2::-1] = back.cumsum(axis=1)
        span = self.path.shape[1] - _REFIT + 1
        windows = sliding_window_view(self.path, span, 1)
        measured = sliding_window_view(self.measured, span, 1)
        known = measured[..., LAGS + 1 :] & measured[..., LAGS, None]
        used = known.any(-1, keepdims=True) & (self.step.size > 0)[:, None, None]
        windows = used * self.step.standard((windows - windows[..., LAGS, None]).T).T
        x, y = windows[..., :LAGS], windows[..., LAGS + 1 :]
        expected = x @ self.weights[:, :, 1]
        y = np.where(known, y, expected)  # A missing target leaves the weights where they are.

        count = used.sum((1, 2))
        noise = ((y - expected) ** 2).sum((1, 2)) / np.maximum(known.sum((1, 2)), 1)
        rate = np.where(self.noise > 0, count / min(self.rows, _NOISE_MEMORY), count > 0)
        self.noise = self.noise + rate * (noise - self.noise)
        fading = 1 - count[:, None, None] / _MEMORY
        self.gram = fading * self.gram + x.swapaxes(1, 2) @ x
        self.moments = fading * self.moments + x.swapaxes(1, 2) @ y

        # Each channel counts alike, however far it wanders in a window.
        traces = np.trace(self.gram, axis1=1, axis2=2)
        if not (live := traces > 0).any():
            return
        shares = np.divide(1, traces, np.zeros(len(traces)), where=live)
        noise = self.noise + 1e-12 * traces + ~live  # so that a noiseless feed can be solved
        gram, moments = (np.tensordot(shares, x, 1) for x in (self.gram, self.moments))
        shared = np.linalg.solve(gram + (shares * noise)[live].mean() * _PRIOR, moments)
        priors = noise[:, None, None] * _PRIOR
        self.weights[:, :, 0] = shared
        self.weights[:, :, 1] = np.linalg.solve(
            self.gram + priors, self.moments + priors.diagonal(0, 1, 2)[..., None] * shared
        )
