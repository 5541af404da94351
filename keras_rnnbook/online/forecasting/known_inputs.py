"""Prepares a forecaster's known inputs for its regression, its network and its guard."""

from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import numpy as np

from keras_rnnbook.online.component import Component, forward_fill
from keras_rnnbook.online.preprocessing.array_preprocessor import ArrayPreprocessor
from keras_rnnbook.online.preprocessing.guard import GuardOptions
from keras_rnnbook.online.preprocessing.preprocessor import (
    DescribePlace,
    Preprocessor,
    describe_events,
)

# An input that widens its range by this factor announces a pulse in the readings.
_ANNOUNCING_GROWTH = 1.5
_ANNOUNCED_STEPS = 16


class PreparedKnownInputs(NamedTuple):
    """The known inputs for some time steps.

    Attributes:
        values: `(time, 1 + horizon, inputs)`, with the latest value in each gap.
        standard: `(time, horizon * inputs)`, those of the coming time steps in standard units.
        expects_outlier: `(time,)`, whether the readings may well leave their range.
        messages: What to warn of.
    """

    values: np.ndarray
    standard: np.ndarray
    expects_outlier: np.ndarray
    messages: list[str]


class KnownInputs(Component):
    """Guards, fills and standardises the inputs that are known in advance."""

    keys: ClassVar = {"low": "_low", "high": "_high", "notice": "_announced_steps_left"}

    def __init__(self, horizon: int, inputs: int, guard: GuardOptions) -> None:
        # A known input is there to tell of rare events, so none of its values is an outlier.
        guard = guard._replace(find_outliers=False)
        self._future = ArrayPreprocessor(Preprocessor(horizon * inputs, guard, standardize=True))
        self._present = ArrayPreprocessor(Preprocessor(inputs, guard, standardize=False))
        self._low = np.full(inputs, np.nan)
        self._high = np.full(inputs, np.nan)
        self._announced_steps_left = np.array(0)

    def parts(self) -> Mapping[str, Component]:
        return {"ahead/": self._future, "present/": self._present}

    def __call__(self, known: np.ndarray, describe_place: DescribePlace) -> PreparedKnownInputs:
        """Advance over some time steps. `known` is `(time, 1 + horizon, inputs)`, from each on."""
        steps = len(known)
        if not known.size:
            return PreparedKnownInputs(known, np.zeros((steps, 0)), np.zeros(steps, bool), [])
        present = self._present(known[:, 0])
        future = self._future(known[:, 1:].reshape(steps, -1))
        future_values = np.where(future.is_good, future.values, np.nan).reshape(known[:, 1:].shape)
        future_values = forward_fill(future_values, present.values)
        messages = describe_events(
            present.events[None], known[None, :, 0], "`known`", describe_place
        )
        return PreparedKnownInputs(
            values=np.concatenate([present.values[:, None], future_values], axis=1),
            standard=np.asarray(future.standard),
            expects_outlier=self._track_announcements(present.values),
            messages=messages,
        )

    def _track_announcements(self, x: np.ndarray) -> np.ndarray:
        """Return whether each time step comes soon after an input has widened its range."""
        lows = np.fmin.accumulate(np.vstack([self._low, x]))
        highs = np.fmax.accumulate(np.vstack([self._high, x]))
        self._low = lows[-1]
        self._high = highs[-1]
        widths = highs - lows
        announces = (widths[1:] > _ANNOUNCING_GROWTH * widths[:-1]).any(axis=1)

        steps_left = int(self._announced_steps_left)
        is_announced = np.zeros(len(x), bool)
        for t in range(len(x)):
            steps_left = _ANNOUNCED_STEPS if announces[t] else max(steps_left - 1, 0)
            is_announced[t] = steps_left > 0
        self._announced_steps_left = np.array(steps_left)
        return is_announced
