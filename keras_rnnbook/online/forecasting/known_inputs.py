"""A forecaster's known inputs, made ready for its regression, its network and its guard."""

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

_NOVEL = 1.5  # the growth of an input's range by which it announces a pulse
_NOTICE = 16  # steps, for which it does


class Coming(NamedTuple):
    values: np.ndarray  # (time, 1 + horizon, inputs), with the latest value at a gap
    standard: np.ndarray  # (time, horizon * inputs), for the steps ahead
    announcing: np.ndarray  # (time,): whether the rows may well leave their range
    notes: list[str]


class KnownInputs(Component):
    keys: ClassVar = {"low": "low", "high": "high", "notice": "notice"}

    def __init__(self, horizon: int, inputs: int, guard: GuardOptions) -> None:
        # A known input is there to tell of rare events, so none of its values is an outlier.
        guard = guard._replace(find_outliers=False)
        self._ahead = ArrayPreprocessor(Preprocessor(horizon * inputs, guard, standardize=True))
        self._present = ArrayPreprocessor(Preprocessor(inputs, guard, standardize=False))
        self.low, self.high = np.full((2, inputs), np.nan)
        self.notice = np.array(0)

    def parts(self) -> Mapping[str, Component]:
        return {"ahead/": self._ahead, "present/": self._present}

    def __call__(self, known: np.ndarray, place: DescribePlace) -> Coming:
        """Advances over some steps. `known` is `(time, 1 + horizon, inputs)`, from each step on."""
        steps = len(known)
        if not known.size:
            return Coming(known, np.zeros((steps, 0)), np.zeros(steps, bool), [])
        present = self._present(known[:, 0])
        ahead = self._ahead(known[:, 1:].reshape(steps, -1))
        now = present.values
        later = np.where(ahead.is_good, ahead.values, np.nan).reshape(known[:, 1:].shape)
        values = np.concatenate([now[:, None], forward_fill(later, now)], axis=1)
        notes = describe_events(present.events[None], known[None, :, 0], "`known`", place)
        return Coming(values, np.asarray(ahead.standard), self._announcing(now), notes)

    def _announcing(self, x: np.ndarray) -> np.ndarray:
        low = np.fmin.accumulate(np.vstack([self.low, x]))
        high = np.fmax.accumulate(np.vstack([self.high, x]))
        self.low, self.high, width = low[-1], high[-1], high - low
        found = np.zeros(len(x), bool)
        for t, novel in enumerate((width[1:] > _NOVEL * width[:-1]).any(axis=1)):
            self.notice = np.array(_NOTICE if novel else max(self.notice - 1, 0))
            found[t] = self.notice > 0
        return found
