"""What the forecaster does around its network: the linear part before it, and the blend after."""

from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from keras_rnnbook._types import Config
from keras_rnnbook.data import outliers
from keras_rnnbook.data.intervals import PredictionInterval
from keras_rnnbook.online.component import NEW, Component, DelayBuffer, check_size
from keras_rnnbook.online.forecasting.autoregression import Autoregression
from keras_rnnbook.online.forecasting.blend import Blend
from keras_rnnbook.online.forecasting.history import History
from keras_rnnbook.online.forecasting.known_inputs import KnownInputs
from keras_rnnbook.online.forecasting.linear_part import LinearPart
from keras_rnnbook.online.forecasting.naive import NaiveForecasts
from keras_rnnbook.online.forecasting.outage import Outage, find_outages
from keras_rnnbook.online.forecasting.regression import bytes_per_lead
from keras_rnnbook.online.forecasting.robust_scale import RobustScale
from keras_rnnbook.online.preprocessing.array_preprocessor import ArrayPreprocessor
from keras_rnnbook.online.preprocessing.guard import GuardOptions
from keras_rnnbook.online.preprocessing.preprocessor import (
    DescribePlace,
    Preprocessed,
    Preprocessor,
    describe_events,
)
from keras_rnnbook.online.scores import ConformalRadii, ErrorSums, RunningError

# The network has two heads. One corrects the last value, and the other the linear part's forecast.
HEADS = 2
_LAST_VALUE_HEAD = 0
_LINEAR_HEAD = 1

_EARLY_CHECKS = 8, 24  # After so many time steps, the first readings are searched for an outlier.
_MAX_BYTES = 2**31
_PENDING_COPIES = 20  # about the number of forms in which a forecast waits for its last reading
_LINEAR_HEAD_START = 30  # time steps, by which the linear part is ahead of the network at first
_MAX_INPUT = 8  # standard deviations


class Examples(NamedTuple):
    """For some time steps: what the network learns from, and what the blend needs after it.

    Attributes:
        inputs: `(time, features)`: the level, the coming known inputs and the linear part's next
            change, in standard units.
        targets: `(time, heads, horizon, channels)`: the errors of the base forecasts whose horizon
            ends at each time step, in units of `scales`.
        bases: The forecasts that the heads correct, in the shape of `targets`.
        scales: The usual size of each correction, in the shape of `targets`.
        naive: `(2, time, horizon, channels)`: the last value, and the last season's.
        readings: `(time, channels)`, with NaN for a gap, an error code or an outlier.
        with_outliers: The same, but with the outliers.
        floor: `(time, channels)`: zero for a channel that has never been negative, or else `-inf`.
        outages: Those at each time step.
    """

    inputs: np.ndarray
    targets: np.ndarray
    bases: np.ndarray
    scales: np.ndarray
    naive: np.ndarray
    readings: np.ndarray
    with_outliers: np.ndarray
    floor: np.ndarray
    outages: list[list[Outage]]

    @property
    def linear(self) -> np.ndarray:
        """The linear part's forecasts, `(time, horizon, channels)`."""
        return self.bases[:, _LINEAR_HEAD]


class Ensemble(Component):
    """All of a forecaster's statistics but the network's.

    Time steps pass through `make_examples`, then the network, and then `make_forecasts`.

    Args:
        horizon: How many time steps ahead to forecast.
        channels: How many are forecast.
        known_inputs: How many inputs are known in advance.
        options: The keyword arguments of `OnlineForecaster`.
    """

    keys: ClassVar = {
        "forecast": "_latest_forecast",
        "radius": "_latest_radius",
        "recent": "_recent_readings",
        "recent_real": "_recent_with_outliers",
    }

    def __init__(self, horizon: int, channels: int, known_inputs: int, options: Config) -> None:
        check_memory(horizon, channels, known_inputs, options["season"])
        shape = horizon, channels
        self._horizon = horizon

        guard = GuardOptions(
            find_codes=options["guard"],
            find_outliers=options["guard"],
            codes=options["error_codes"],
        )
        preprocessor = Preprocessor(channels, guard._replace(role="measured"), standardize=True)
        self._preprocessor = ArrayPreprocessor(preprocessor)
        self._known_inputs = KnownInputs(horizon, known_inputs, guard)
        self.linear = LinearPart(horizon, channels, known_inputs, options["season"])
        self._naive = NaiveForecasts(horizon, channels)

        # These make the network's inputs and targets.
        self._next_change_scale = RobustScale(channels)
        self._recent_readings = np.full((horizon - 1, channels), np.nan)
        self._pending_levels = DelayBuffer(horizon, (channels,))
        self._pending_linear = DelayBuffer(horizon, shape)
        self._change_scale = RobustScale(*shape)
        self._linear_error_scale = RobustScale(*shape)

        # These make the forecasts, and score them.
        self._blend = Blend(1 + HEADS, horizon, channels, head_start=_LINEAR_HEAD_START)
        self._recent_with_outliers = np.full((horizon - 1, channels), np.nan)
        self._errors = ErrorSums(shape, horizon)
        self._last_season_errors = ErrorSums(shape, horizon, forecasts=1)
        self._radii = ConformalRadii(shape, horizon, options["coverage"])
        self._normal_quantile = NormalDist().inv_cdf((1 + options["coverage"]) / 2)
        self._pending_widening = DelayBuffer(horizon, shape, fresh_value=1)
        self._latest_forecast = np.full(shape, np.nan)
        self._latest_radius = np.full(shape, np.nan)

        self.select(np.array([NEW]))  # The feed is the one batch element of the parts.

    def parts(self) -> Mapping[str, Component]:
        return {
            "rows/": self._preprocessor,
            "known/": self._known_inputs,
            "linear/": self.linear,
            "naive/": self._naive,
            "origin/": self._pending_levels,
            "linear_forecasts/": self._pending_linear,
            "changes/": self._change_scale,
            "misses/": self._linear_error_scale,
            "expected/": self._next_change_scale,
            "blend/": self._blend,
            "errors/": self._errors,
            "season_errors/": self._last_season_errors,
            "intervals/": self._radii,
            "widening/": self._pending_widening,
        }

    def latest_forecast(self) -> PredictionInterval:
        """Return the forecast from the latest time step, as new arrays `(horizon, channels)`."""
        return _make_interval(self._latest_forecast.copy(), self._latest_radius, self._floor())

    def error(self) -> RunningError:
        """Return the running RMSE of the forecasts, and those of the naive ones."""
        error = RunningError(*self._errors.rmse())
        error.last_season = self._last_season_errors.rmse()[0]
        return error

    def steps_to_early_check(self) -> int | None:
        """Return the time steps until `began_with_outlier` is next due, or None if it never is."""
        steps = int(self.linear.history.steps)
        return min((check - steps for check in _EARLY_CHECKS if check > steps), default=None)

    def began_with_outlier(self) -> bool:
        """Return whether a check is due now, and finds an outlier among the first readings.

        No guard can judge those as they come, and an outlier would stay in every statistic.
        """
        history = self.linear.history
        is_guarded = self._preprocessor.preprocessor.guard.find_outliers
        if not is_guarded or int(history.steps) not in _EARLY_CHECKS:
            return False
        return outliers.has_outlier(history.latest_readings(_EARLY_CHECKS[-1]))

    def make_examples(
        self,
        x: np.ndarray,
        known: np.ndarray,
        calendar_seasons: Sequence[Sequence[int]],
        describe_reading: DescribePlace,
        describe_known: DescribePlace,
    ) -> tuple[Examples, list[str]]:
        """Advance the guard and the linear part over some time steps.

        Args:
            x: The raw readings, `(time, channels)`.
            known: The known inputs from each time step on, `(time, 1 + horizon, inputs)`.
            calendar_seasons: For each time step, the seasons that the feed's times suggest.
            describe_reading: Names a time step and a channel of `x` in a warning.
            describe_known: The same for a known input.

        Returns:
            The examples for the network, and what to warn of.
        """
        prepared = self._known_inputs(known, describe_known)
        guarded = self._preprocessor(x, prepared.expects_outlier)
        readings = np.where(guarded.is_good, x, np.nan)
        with_outliers = np.where(guarded.is_real, x, np.nan)

        steps, channels = x.shape
        bases = np.empty((steps, HEADS, self._horizon, channels))
        naive = np.empty((2, steps, self._horizon, channels))
        floor = np.empty((steps, channels))
        outages = []
        for t in range(steps):
            bases[t, _LINEAR_HEAD] = self.linear(
                readings[t], with_outliers[t], prepared.values[t], calendar_seasons[t]
            )
            bases[t, _LAST_VALUE_HEAD] = self.linear.level
            floor[t] = self._floor()
            season = self.linear.regression.longest_season
            naive[:, t] = self._naive(with_outliers[t], self.linear.history, season)
            outages.append(find_outages(self.linear, season))

        levels = bases[:, _LAST_VALUE_HEAD, 0]
        linear = bases[:, _LINEAR_HEAD]
        inputs = self._make_inputs(guarded, levels, prepared.standard, linear[:, 0] - levels)
        targets, scales = self._make_targets(readings, levels, linear)
        examples = Examples(
            inputs, targets, bases, scales, naive, readings, with_outliers, floor, outages
        )
        messages = describe_events(guarded.events[None], x[None], "`rows`", describe_reading)
        return examples, messages + prepared.messages

    def make_forecasts(self, examples: Examples, outputs: np.ndarray) -> PredictionInterval:
        """Blend the linear part with the network's corrections, and score what has come true.

        Args:
            examples: What `make_examples` has just returned.
            outputs: The network's outputs for them, `(time, heads, horizon, channels)`.

        Returns:
            The forecasts and their bounds, each `(time, horizon, channels)`.
        """
        corrections = np.where(np.isfinite(outputs), outputs, 0) * examples.scales
        members = np.concatenate([examples.linear[:, None], examples.bases + corrections], axis=1)
        forecasts = np.array(list(map(self._blend, members, examples.readings)))
        floor = examples.floor[:, None]
        forecasts = np.maximum(forecasts, floor)

        outcomes, self._recent_with_outliers = self._horizon_windows(
            self._recent_with_outliers, examples.with_outliers
        )
        last_value, last_season = examples.naive
        errors = self._errors([forecasts[None], last_value[None]], outcomes[None])[0]
        self._last_season_errors([last_season[None]], outcomes[None])
        radii = np.array(list(map(self._next_radius, errors, examples.outages)))
        self._latest_forecast = forecasts[-1].copy()
        self._latest_radius = radii[-1].copy()
        return _make_interval(forecasts, radii, floor)

    def _floor(self) -> np.ndarray:
        """Return the least forecast of each channel: zero if it has never been negative."""
        return np.where(self.linear.low >= 0, 0, -np.inf)

    def _make_inputs(
        self,
        guarded: Preprocessed,
        levels: np.ndarray,
        standard_known: np.ndarray,
        next_changes: np.ndarray,
    ) -> np.ndarray:
        """Return the network's inputs, `(time, features)`, in standard units."""
        deviation = np.asarray(guarded.deviation)
        centred = levels - np.asarray(guarded.mean)
        standard_levels = centred / np.where(deviation > 0, deviation, np.inf)
        scale = self._next_change_scale
        standard_changes = [scale.standardize(scale.update(change)) for change in next_changes]
        inputs = np.hstack([standard_levels, standard_known, standard_changes])
        return np.nan_to_num(inputs).clip(-_MAX_INPUT, _MAX_INPUT)

    def _make_targets(
        self, readings: np.ndarray, levels: np.ndarray, linear: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the standardised errors of the base forecasts that end here, and their scales."""
        outcomes, self._recent_readings = self._horizon_windows(self._recent_readings, readings)
        changes = outcomes - self._pending_levels(levels[None])[0, :, None]
        linear_errors = outcomes - self._pending_linear(linear[None])[0]
        targets = np.empty((len(readings), HEADS, *linear.shape[1:]))
        scales = np.empty_like(targets)
        for head, scale, errors in (
            (_LAST_VALUE_HEAD, self._change_scale, changes),
            (_LINEAR_HEAD, self._linear_error_scale, linear_errors),
        ):
            for t, error in enumerate(errors):
                targets[t, head] = scale.standardize(scale.update(error))
                scales[t, head] = scale.scale
        return targets, scales

    def _next_radius(self, errors: np.ndarray, outages: list[Outage]) -> np.ndarray:
        """Take one time step's errors, `(horizon, channels)`, and return its intervals' radii."""
        # The intervals are calibrated on the errors as they would have been without outages.
        past_widening = self._pending_widening.held[0, 0]
        usual = self._radii((errors / past_widening)[None, None])[0, 0]
        radius = usual.copy()
        for outage in outages:
            channel = outage.channel
            radius[:, channel] = outage.widen(usual[:, channel], self._normal_quantile)
        with np.errstate(invalid="ignore", divide="ignore"):
            widening = np.where(radius > usual, radius / usual, 1)
        self._pending_widening(widening[None, None])
        return radius

    def _horizon_windows(self, recent: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the horizon that ends at each time step of `x`, and the next call's `recent`."""
        joined = np.vstack([recent, x])
        windows = sliding_window_view(joined, self._horizon, axis=0).swapaxes(1, 2)
        return windows, joined[len(x) :]


def check_memory(
    horizon: int, channels: int, known_inputs: int, seasons: Sequence[int] | None
) -> None:
    """Refuse a horizon or a season at which an `Ensemble` would take too much memory."""
    advice = f"That is for {channels} channel(s). Use fewer, or a coarser step"
    size = 8 * horizon**2 * (_PENDING_COPIES * channels + known_inputs)
    size += Autoregression.bytes_for(horizon, channels) + bytes_per_lead(channels, known_inputs)
    check_size(size, "horizon", horizon, advice, _MAX_BYTES)

    longest_season = max(seasons or [0])
    bytes_per_step = 9 * channels + 8 * known_inputs  # A reading is a float64 and a flag.
    size = History.capacity_for(horizon, longest_season) * bytes_per_step
    check_size(size, "season", longest_season, advice, _MAX_BYTES)


def _make_interval(
    forecast: np.ndarray, radius: np.ndarray, floor: np.ndarray
) -> PredictionInterval:
    return PredictionInterval(forecast, np.maximum(forecast - radius, floor), forecast + radius)
