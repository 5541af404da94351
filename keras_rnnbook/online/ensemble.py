"""What the forecaster does around its network: features before it, and the blend after it."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from keras_rnnbook.online.autoregression import Autoregression
from keras_rnnbook.online.memory import FRESH, DelayLine, Memory, check_size
from keras_rnnbook.online.readings import Place, Readings
from keras_rnnbook.online.scale import Scale
from keras_rnnbook.online.scores import Errors, Intervals

_BLEND_MEMORY = 2000  # rows
_START = np.array([0.5, 0.5, 0])  # the weights of the two regressions and of the network
_CONVICTION = 10  # the precision of that, as a prior
_LARGEST_INPUT = 8  # standard deviations


class Lesson(NamedTuple):
    """For each of some rows. Changes are from the row at which a forecast is made."""

    inputs: np.ndarray  # the network's: the row, the known inputs, the linear part's next change
    targets: np.ndarray  # the changes over the horizon that ends here, by their usual size
    size: np.ndarray
    outcomes: np.ndarray  # the readings of that horizon
    level: np.ndarray  # the row, with its gaps filled
    linear: np.ndarray  # both forecasts of the changes to come
    age: np.ndarray  # the rows since each channel's latest reading


class Ensemble(Memory):
    def __init__(
        self, horizon: int, channels: int, known: int, coverage: float, guard: bool
    ) -> None:
        self.check_size(horizon, channels, known)
        shape, self._horizon = (horizon, channels), horizon
        self._rows, self._known = Readings(channels, guard), Readings(horizon * known, guard)
        self._linear, self._blend = Autoregression(*shape), Blend(*shape)
        self._expected, self._changes = Scale(channels), Scale(*shape)
        self.recent = np.full((horizon - 1, channels), np.nan)
        self._origin, self.age = DelayLine(horizon, (channels,)), np.zeros(channels)
        self._widening = DelayLine(horizon, shape, blank=1)
        self.errors, self._intervals = Errors(shape, horizon), Intervals(shape, horizon, coverage)
        self.take(np.array([FRESH]))

    @staticmethod
    def check_size(horizon: int, channels: int, known: int) -> None:
        # Each forecast waits, in a dozen forms, until its last row has come.
        size = 8 * horizon**2 * (12 * channels + known) + Autoregression.size(horizon, channels)
        advice = f"That is for {channels} channel(s). Use fewer, or a coarser step"
        check_size(size, "horizon", horizon, advice)

    @property
    def rows_seen(self) -> int:
        return int(self._linear.rows)

    def lesson(
        self, x: np.ndarray, known: np.ndarray, place: Place, known_place: Place
    ) -> tuple[Lesson, list[str]]:
        """Advances over some rows. The places are for what it has to tell of each table."""
        every, width = np.ones((1, len(x)), bool), known.shape[1]
        read, ahead = self._rows(x[None], every), self._windows(known[1:]).reshape(1, len(x), -1)
        told, x = read.report("`rows`", place), np.where(read.good[0], x, np.nan)
        if width:
            coming = self._known(ahead, every)
            told += coming._replace(events=coming.events[..., :width]).report(
                "`known`", known_place
            )
            ahead = coming.standard

        level, linear = map(np.array, zip(*map(self._linear, x), strict=True))
        expected = [self._expected.standard(self._expected(y)) for y in linear[:, :, 0].mean(1)]
        row = (level - read.mean[0]) / np.where(read.deviation[0] > 0, read.deviation[0], np.inf)
        inputs = np.nan_to_num(np.hstack([row, ahead[0], expected]))

        joined = np.vstack([self.recent, x])
        outcomes, self.recent = self._windows(joined), joined[len(x) :]
        changes = outcomes - self._origin(level[None])[0, :, None]
        targets, size = np.empty((2, *changes.shape))
        for t, change in enumerate(changes):
            targets[t], size[t] = self._changes.standard(self._changes(change)), self._changes.size
        inputs, age = inputs.clip(-_LARGEST_INPUT, _LARGEST_INPUT), np.empty(x.shape)
        for t, missing in enumerate(np.isnan(x)):
            age[t] = self.age = (self.age + 1) * missing
        return Lesson(inputs, targets, size, outcomes, level, linear, age), told

    def forecasts(self, lesson: Lesson, network: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From the network's outputs for a lesson. Also returns the intervals' radii."""
        own = np.where(np.isfinite(network), network, 0) * lesson.size
        changes = self._blend(np.concatenate([lesson.linear, own[:, None]], axis=1), lesson)
        naive = np.broadcast_to(lesson.level[:, None], changes.shape)
        forecasts = naive + changes
        errors = self.errors(forecasts[None], naive[None], lesson.outcomes[None])
        # From an old reading a forecast looks further ahead. Its error grows as a random walk's.
        widening = np.sqrt(1 + lesson.age[:, None] / np.arange(1, self._horizon + 1)[:, None])
        return forecasts, self._intervals(errors / self._widening(widening[None]))[0] * widening

    def _windows(self, x: np.ndarray) -> np.ndarray:
        return sliding_window_view(x, self._horizon, axis=0).swapaxes(1, 2)


class Blend(Memory):
    """Each channel's least-squares weights in [0, 1] for the forecasts, by how they have fared.

    They need not add up to one: what they lack goes to repeating the last value.
    """

    def __init__(self, horizon: int, channels: int) -> None:
        self._made, self._horizon = DelayLine(horizon, (len(_START), horizon, channels)), horizon
        # Products of the forecasts and the outcome, which comes last.
        self.moments = np.zeros((len(_START) + 1, len(_START) + 1, channels))
        self.count, self.weights = np.zeros(channels), np.tile(_START[:, None], channels)

    def __call__(self, changes: np.ndarray, lesson: Lesson) -> np.ndarray:
        """`(time, forecasts, horizon, channels)` to `(time, horizon, channels)`."""
        size = np.where(lesson.size > 0, lesson.size, np.nan)[:, None]
        late = np.concatenate(
            [self._made(changes[None])[0] / size, lesson.targets[:, None]], axis=1
        )
        scored = ~np.isnan(late).any(axis=1)
        late = np.where(scored[:, None], late, 0).clip(-_LARGEST_INPUT, _LARGEST_INPUT)
        blended = np.empty(lesson.size.shape)
        for t, (z, share) in enumerate(zip(late, scored.mean(axis=1), strict=True)):
            fading = 1 - share / _BLEND_MEMORY
            self.moments = fading * self.moments + (z[:, None] * z).mean(axis=2)
            self.count = fading * self.count + share
            self._descend()
            blended[t] = (self.weights[:, None] * changes[t]).sum(axis=0)
        return blended

    def _descend(self) -> None:
        """One sweep of coordinate descent keeps up, as a row moves the solution little."""
        w, moments = np.vstack([self.weights, -np.ones(len(self.count))]), self.moments
        noise = (w[:, None] * moments * w).sum(axis=(0, 1)) / np.maximum(self.count, 1)
        # Forecasts that overlap are fewer than they seem.
        prior = _CONVICTION * np.sqrt(self._horizon) * np.maximum(noise, 1e-9)
        for i, start in enumerate(_START):
            slope = (moments[i] * w).sum(axis=0) + prior * (w[i] - start)
            w[i] = np.minimum(np.maximum(w[i] - slope / (moments[i, i] + prior), 0), 1)
        self.weights = w[:-1]
