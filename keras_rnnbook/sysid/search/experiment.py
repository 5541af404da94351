"""The records that `select` was given, made ready to fit and to judge models on."""

import math

import keras
import numpy as np

from keras_rnnbook.data.outliers import ErrorCodes
from keras_rnnbook.data.scaling import fixed_moments, varies
from keras_rnnbook.sysid.estimation.fitting import LONGEST_HORIZON, SERIES_HORIZON, interpolated
from keras_rnnbook.sysid.plant import needs_float64
from keras_rnnbook.sysid.preparation import cleaning, records
from keras_rnnbook.sysid.preparation.records import Pair, Records
from keras_rnnbook.sysid.search import structure
from keras_rnnbook.sysid.search.holdout import Course, Stretch, split

_FEWEST_ROWS, _SHORTEST_PART, _HISTORY = 100, 20, 50
_FITTED_RUN = 256  # so that no one start decides how well a model fits
_SHORT_GAP = 8  # steps


class Experiment:
    def __init__(self, u: Records | None, y: Records, error_codes: ErrorCodes = None) -> None:
        pairs, self.columns = cleaning.for_identification(u, y, error_codes)
        self.parts = records.unbroken(
            pairs, _SHORTEST_PART, sparse=True, what="the shortest that can be judged"
        )
        signals = [np.concatenate(x) for x in zip(*self.parts, strict=True)]
        self.rows, self.horizon = len(signals[1]), SERIES_HORIZON if u is None else LONGEST_HORIZON
        if self.rows < _FEWEST_ROWS:
            raise ValueError(
                f"Expected at least {_FEWEST_ROWS} rows, since a part is held out. Received "
                f"{self.rows}. Use a longer record, or `rb.models.AR`."
            )
        self.training, held = split(self.parts, 0)
        for name, some in ("training", self.training), ("held-out", held):
            if np.isnan(np.concatenate([part[1] for part in some])).all(axis=0).any():
                raise ValueError(
                    "Expected each output to be measured throughout the records. One has no value "
                    f"in the {name} parts. Cut the records to where it has, or use `StateSpace`."
                )
        (u_mean, u_spread), (y_mean, y_spread) = map(fixed_moments, signals)
        self.dtype = "float64" if needs_float64(self.parts) else keras.config.floatx()
        self.measured = float(np.mean(~np.isnan(signals[1]).any(axis=1)))  # the share of rows

        self.scaled = [((a - u_mean) / u_spread, (b - y_mean) / y_spread) for a, b in self.parts]
        guess = structure.estimate(self.scaled)
        history = _HISTORY * math.ceil(1 / max(4 * self.measured, 0.1))
        _, held = split(self.parts, max(history, max(guess.dead_times) + _HISTORY // 2))
        # One short recording must not limit the lags of all.
        held = [stretch for stretch in held if stretch.known > max(s.known for s in held) / 2]
        self.known = min(stretch.known for stretch in held)  # rows that start any run
        self.guess = guess.within(self.known)
        self.held = Course(held, self.horizon, np.where(varies(signals[1]), y_spread, np.inf))
        self.unseen = self._course(self.parts, self.horizon).unseen()
        # Many gaps leave only short parts, on which a model's drift does not show.
        joined = records.stretches([(_bridged(a), b) for a, b in pairs], sparse=True)
        count = len(records.stretches(pairs, sparse=True))
        broken = count > max(len(joined), self.rows / _FITTED_RUN)
        self.across_gaps = self._course(joined, self.horizon) if broken else None

    def fitted(self, parts: list[Pair]) -> Course:
        return self._course(parts, min(self.horizon, _FITTED_RUN))

    def _course(self, parts: list[Pair], horizon: int) -> Course:
        long = [(u, y) for u, y in parts if len(y) > self.known]
        stretches = [Stretch(u, y, self.known) for u, y in long]
        return Course(stretches or self.held.stretches, horizon, self.held.spread)


def _bridged(u: np.ndarray) -> np.ndarray:
    """With straight lines through its short gaps."""
    filled = interpolated(u)
    for gap in records.between(~np.isnan(u).any(axis=1, keepdims=True)):
        if gap.stop - gap.start > _SHORT_GAP:
            filled[gap] = np.nan
    return filled
