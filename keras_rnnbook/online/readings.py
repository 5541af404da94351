"""A feed's readings on their way to a model: guarded, and then standardised."""

from collections.abc import Callable, Mapping
from copy import copy
from typing import NamedTuple

import numpy as np

from keras_rnnbook.online.guard import EVENTS, Guard, Handling
from keras_rnnbook.online.memory import Memory
from keras_rnnbook.online.scale import RunningScaler, Scaled

Place = Callable[[int, int], str]  # names a step and a channel


class Read(NamedTuple):
    """Each array is `(batch, time, channels)`."""

    values: np.ndarray  # where a reading is not good, the last good one, or NaN before any
    good: np.ndarray
    real: np.ndarray  # whether it is neither missing nor an error code
    events: np.ndarray
    given: np.ndarray
    scaled: Scaled | None

    @property
    def for_model(self) -> np.ndarray:
        if self.scaled is not None:
            return self.scaled.standard
        return np.where(np.isnan(self.values), 0, self.values)

    def report(self, what: str, place: Place = "step {}, channel {}".format) -> list[str]:
        """A trace has no values to tell of."""
        if type(self.events) is not np.ndarray or not self.events.any():
            return []
        messages = []
        for kind, text in enumerate(EVENTS, 1):
            if len(found := np.argwhere(self.events == kind)):
                row, step, channel = found[0]
                where = f"row {row}, " * (len(self.events) > 1) + place(step, channel)
                more = f", and in {len(found) - 1} later place(s)" * (len(found) > 1)
                value = self.given[row, step, channel]
                messages.append(text.format(value=value, place=f"{what}, at {where}{more}"))
        return messages


class Readings(Memory):
    def __init__(self, channels: int, handling: Handling) -> None:
        self.guard = Guard(channels, handling)
        self.scaler = RunningScaler(channels) if handling.standardize else None

    def parts(self) -> Mapping[str, Memory | None]:
        return {"guard/": self.guard, "scaler/": self.scaler}

    def __copy__(self) -> "Readings":
        """One that moves on alone. That is cheap, as neither part changes an array in place."""
        other = object.__new__(Readings)
        other.guard, other.scaler = copy(self.guard), copy(self.scaler)
        return other

    def __call__(
        self, x: np.ndarray, valid: np.ndarray, announced: np.ndarray | None = None
    ) -> Read:
        """Advances over the `valid` steps of `(batch, time, channels)`."""
        verdict = self.guard(x, valid, announced)
        scaled = self.scaler(verdict) if self.scaler else None
        return Read(verdict.values, verdict.good, verdict.real, verdict.events, x, scaled)

    def trying(self, x: np.ndarray, valid: np.ndarray, rows: np.ndarray) -> Read:
        """Changes nothing, and reads each row of `x` as if it alone went on from one of `rows`.

        A candidate may well lie outside the range so far, so none is an outlier.
        """
        reads = []
        for i in range(len(x)):
            (own := copy(self)).take(rows[i : i + 1])
            own.guard.handling = own.guard.handling._replace(find_outliers=False)
            reads.append(own(x[i : i + 1], valid[i : i + 1]))
        *arrays, scaled = zip(*reads, strict=True)
        joined = Scaled(*map(np.concatenate, zip(*scaled, strict=True))) if self.scaler else None
        values, good, real, events, given = map(np.concatenate, arrays)
        return Read(values, good, real, events, given, joined)
