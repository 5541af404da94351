"""What the forecaster does around its network: the linear part before it, and the blend after."""

from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from keras_rnnbook._types import Config
from keras_rnnbook.data import outliers
from keras_rnnbook.online.component import NEW, Component, DelayBuffer, check_size
from keras_rnnbook.online.forecasting import outage
from keras_rnnbook.online.forecasting.autoregression import Autoregression
from keras_rnnbook.online.forecasting.blend import Blend
from keras_rnnbook.online.forecasting.history import History
from keras_rnnbook.online.forecasting.known_inputs import KnownInputs
from keras_rnnbook.online.forecasting.linear_part import LinearPart
from keras_rnnbook.online.forecasting.naive import NaiveForecasts
from keras_rnnbook.online.forecasting.outage import Outage
from keras_rnnbook.online.forecasting.regression import size_of_lead
from keras_rnnbook.online.forecasting.robust_scale import ChangeSize
from keras_rnnbook.online.preprocessing.array_preprocessor import ArrayPreprocessor
from keras_rnnbook.online.preprocessing.guard import GuardOptions
from keras_rnnbook.online.preprocessing.preprocessor import (
    DescribePlace,
    Preprocessed,
    Preprocessor,
    describe_events,
)
from keras_rnnbook.online.scores import ConformalRadii, ErrorSums, RunningError

_CHECKS = 8, 24  # steps
_LIMIT = 2**31  # bytes
_HEAD_START = 30  # steps, by which the linear part is ahead of the network at first
_LARGEST_INPUT = 8  # standard deviations


class Examples(NamedTuple):
    """For each of some steps: what the network learns from, and what the blend needs after it.

    The network has two heads. One corrects the latest row, and the other the linear part's
    forecast. `targets`, `bases` and `units` are `(time, heads, horizon, channels)`.
    """

    inputs: np.ndarray  # the row, the known inputs, and the linear part's next change
    targets: np.ndarray  # for the horizon that ends here
    bases: np.ndarray  # the forecasts that the heads correct
    units: np.ndarray  # the usual size of each correction
    naive: np.ndarray  # the last value and the last season's, `(2, time, horizon, channels)`
    readings: np.ndarray  # the good ones
    real: np.ndarray  # with the outliers too
    floor: np.ndarray  # zero for a channel that has never been negative
    outages: list[list[Outage]]

    @property
    def linear(self) -> np.ndarray:
        return self.bases[:, 1]


class Ensemble(Component):
    keys: ClassVar = {
        "forecast": "forecast",
        "radius": "radius",
        "recent": "recent",
        "recent_real": "recent_real",
    }

    def __init__(self, horizon: int, channels: int, known: int, options: Config) -> None:
        self.check_size(horizon, channels, known, options["season"])
        shape, self._horizon = (horizon, channels), horizon
        self._quantile = NormalDist().inv_cdf((1 + options["coverage"]) / 2)
        guard = GuardOptions(options["guard"], options["guard"], options["error_codes"])
        self._rows = ArrayPreprocessor(
            Preprocessor(channels, guard._replace(role="measured"), True)
        )
        self._known = KnownInputs(horizon, known, guard)
        self.linear = LinearPart(horizon, channels, known, options["season"])
        self._naive = NaiveForecasts(*shape)

        self._origins = DelayBuffer(horizon, (channels,))
        self._linear_forecasts = DelayBuffer(horizon, shape)
        self._changes, self._misses = ChangeSize(*shape), ChangeSize(*shape)
        self._expected = ChangeSize(channels)
        self._blend = Blend(3, *shape, head_start=_HEAD_START)

        self.recent, self.recent_real = np.full((2, horizon - 1, channels), np.nan)
        self._errors, self._season_errors = ErrorSums(shape, horizon), ErrorSums(shape, horizon, 1)
        self._intervals = ConformalRadii(shape, horizon, options["coverage"])
        self._widening = DelayBuffer(horizon, shape, fresh_value=1)
        self.forecast, self.radius = np.full((2, *shape), np.nan)  # the latest
        self.select(np.array([NEW]))

    def parts(self) -> Mapping[str, Component]:
        return {
            "rows/": self._rows,
            "known/": self._known,
            "linear/": self.linear,
            "naive/": self._naive,
            "origin/": self._origins,
            "linear_forecasts/": self._linear_forecasts,
            "changes/": self._changes,
            "misses/": self._misses,
            "expected/": self._expected,
            "blend/": self._blend,
            "errors/": self._errors,
            "season_errors/": self._season_errors,
            "intervals/": self._intervals,
            "widening/": self._widening,
        }

    @staticmethod
    def check_size(horizon: int, channels: int, known: int, seasons: Sequence[int] | None) -> None:
        # Each forecast waits, in some twenty forms, until its last row has come.
        size = 8 * horizon**2 * (20 * channels + known) + Autoregression.size(horizon, channels)
        size += size_of_lead(channels, known)
        advice = f"That is for {channels} channel(s). Use fewer, or a coarser step"
        check_size(size, "horizon", horizon, advice, _LIMIT)
        longest = max(seasons or [0])
        size = History.capacity_for(horizon, longest) * (9 * channels + 8 * known)
        check_size(size, "season", longest, advice, _LIMIT)

    @property
    def floor(self) -> np.ndarray:
        return np.where(self.linear.low >= 0, 0, -np.inf)

    def steps_to_check(self) -> int | None:
        """Until its first readings are next looked at again. None once they have passed."""
        steps = int(self.linear.history.steps)
        return min((check - steps for check in _CHECKS if check > steps), default=None)

    def began_with_outlier(self) -> bool:
        """No guard can judge the first readings, and a wild one would stay in every statistic."""
        history = self.linear.history
        if history.steps not in _CHECKS:
            return False
        readings = history.readings(_CHECKS[-1])
        return self._rows.preprocessor.guard.find_outliers and outliers.has_outlier(readings)

    def error(self) -> RunningError:
        result = RunningError(*self._errors.rmse())
        result.last_season = self._season_errors.rmse()[0]
        return result

    def examples(
        self,
        x: np.ndarray,
        known: np.ndarray,
        calendars: Sequence[Sequence[int]],
        places: tuple[DescribePlace, DescribePlace],
    ) -> tuple[Examples, list[str]]:
        """Advances over some steps. `known` is `(time, 1 + horizon, inputs)`, from each step on.

        Also returns what to warn of, which the `places` name for the rows and the known inputs.
        """
        coming = self._known(known, places[1])
        read = self._rows(x, coming.announcing)
        readings, real = (np.where(flags, x, np.nan) for flags in (read.is_good, read.is_real))

        bases = np.empty((len(x), 2, self._horizon, x.shape[1]))
        naive, floor, outages = np.empty_like(bases).swapaxes(0, 1), np.empty(x.shape), []
        for t in range(len(x)):
            bases[t, 1] = self.linear(readings[t], real[t], coming.values[t], calendars[t])
            bases[t, 0], floor[t] = self.linear.level, self.floor
            season = int(self.linear.regression.seasons.max(initial=0))
            naive[:, t] = self._naive(real[t], self.linear.history, season)
            outages.append(outage.current(self.linear, season))

        level = bases[:, 0, 0]
        inputs = self._inputs(read, level, coming.standard, bases[:, 1, 0] - level)
        targets, units = self._targets(readings, bases)
        examples = Examples(inputs, targets, bases, units, naive, readings, real, floor, outages)
        return examples, describe_events(
            read.events[None], x[None], "`rows`", places[0]
        ) + coming.notes

    def forecasts(self, examples: Examples, network: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From the network's outputs for the examples. Also returns the intervals' radii."""
        corrected = examples.bases + np.where(np.isfinite(network), network, 0) * examples.units
        members = np.concatenate([examples.linear[:, None], corrected], axis=1)
        forecasts = np.array(list(map(self._blend, members, examples.readings)))
        forecasts = np.maximum(forecasts, examples.floor[:, None])

        outcomes, self.recent_real = self._windows(self.recent_real, examples.real)
        errors = self._errors([forecasts[None], examples.naive[:1]], outcomes[None])[0]
        self._season_errors([examples.naive[1:]], outcomes[None])
        radii = np.array(list(map(self._radius, errors, examples.outages)))
        self.forecast, self.radius = forecasts[-1].copy(), radii[-1].copy()
        return forecasts, radii

    def _inputs(
        self, read: Preprocessed, level: np.ndarray, known: np.ndarray, change: np.ndarray
    ) -> np.ndarray:
        mean, deviation = np.asarray(read.mean), np.asarray(read.deviation)
        row = (level - mean) / np.where(deviation > 0, deviation, np.inf)
        expected = [self._expected.standard(self._expected(x)) for x in change]
        inputs = np.nan_to_num(np.hstack([row, known, expected]))
        return inputs.clip(-_LARGEST_INPUT, _LARGEST_INPUT)

    def _targets(self, readings: np.ndarray, bases: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What each base missed by, in its usual size. Also returns those sizes."""
        outcomes, self.recent = self._windows(self.recent, readings)
        changes = outcomes - self._origins(bases[None, :, 0, 0])[0, :, None]
        misses = outcomes - self._linear_forecasts(bases[None, :, 1])[0]
        targets, units = np.empty((2, *bases.shape))
        for head, (size, errors) in enumerate([(self._changes, changes), (self._misses, misses)]):
            for t, error in enumerate(errors):
                targets[t, head], units[t, head] = size.standard(size(error)), size.size
        return targets, units

    def _radius(self, errors: np.ndarray, outages: list[Outage]) -> np.ndarray:
        """The intervals are calibrated on errors as they would have been without the outages."""
        widening = self._widening.held[0, 0]
        usual = self._intervals((errors / widening)[None, None])[0, 0]
        radius = usual.copy()
        for own in outages:
            radius[:, own.channel] = own.widened(usual[:, own.channel], self._quantile)
        with np.errstate(invalid="ignore", divide="ignore"):
            self._widening(np.where(radius > usual, radius / usual, 1)[None, None])
        return radius

    def _windows(self, recent: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The horizon that ends at each step of `x`, and the steps to keep for the next call."""
        joined = np.vstack([recent, x])
        return sliding_window_view(joined, self._horizon, axis=0).swapaxes(1, 2), joined[len(x) :]
