"""A forecaster's known inputs, made ready for its regression, its network and its guard."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from keras_rnnbook.online.guard import Handling
from keras_rnnbook.online.memory import Memory, carried_forward
from keras_rnnbook.online.readings import Place, Readings

_NOVEL = 1.5  # the growth of an input's range by which it announces a pulse
_NOTICE = 16  # steps, for which it does


class Coming(NamedTuple):
    values: np.ndarray  # (time, 1 + horizon, inputs), with the latest value at a gap
    standard: np.ndarray  # (time, horizon * inputs), for the steps ahead
    announcing: np.ndarray  # (time,): whether the rows may well leave their range
    notes: list[str]


class KnownInputs(Memory):
    keys = ("low", "high", "notice")

    def __init__(self, horizon: int, inputs: int, handling: Handling) -> None:
        # A known input is there to tell of rare events, so none of its values is an outlier.
        handling = handling._replace(find_outliers=False)
        self._ahead = Readings(horizon * inputs, handling)
        self._present = Readings(inputs, handling._replace(standardize=False))
        self.low, self.high = np.full((2, inputs), np.nan)
        self.notice = np.array(0)

    def parts(self) -> Mapping[str, Memory]:
        return {"ahead/": self._ahead, "present/": self._present}

    def __call__(self, known: np.ndarray, place: Place) -> Coming:
        """Advances over some steps. `known` is `(time, 1 + horizon, inputs)`, from each step on."""
        steps, every = len(known), np.ones((1, len(known)), bool)
        if not known.size:
            return Coming(known, np.zeros((steps, 0)), np.zeros(steps, bool), [])
        present = self._present(known[None, :, 0], every)
        ahead = self._ahead(known[None, :, 1:].reshape(1, steps, -1), every)
        now = present.values[0]
        later = np.where(ahead.good, ahead.values, np.nan).reshape(known[:, 1:].shape)
        values = np.concatenate([now[:, None], carried_forward(later, now)], axis=1)
        notes = present.report("`known`", place)
        return Coming(values, ahead.for_model[0], self._announcing(now), notes)

    def _announcing(self, x: np.ndarray) -> np.ndarray:
        low = np.fmin.accumulate(np.vstack([self.low, x]))
        high = np.fmax.accumulate(np.vstack([self.high, x]))
        self.low, self.high, width = low[-1], high[-1], high - low
        found = np.zeros(len(x), bool)
        for t, novel in enumerate((width[1:] > _NOVEL * width[:-1]).any(axis=1)):
            self.notice = np.array(_NOTICE if novel else max(self.notice - 1, 0))
            found[t] = self.notice > 0
        return found
