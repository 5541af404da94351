"""Applies the rules for error codes and outliers to a stream.

Export runs this code on tensors, one step at a time, so a single step does not branch on values.
"""

from typing import Any, NamedTuple

import numpy as np

from keras_rnnbook.data import outliers
from keras_rnnbook.data.outliers import Codes, Range
from keras_rnnbook.online.memory import Memory, carried_forward

_LARGEST = 1e100  # so that squares stay finite
_MEMORY = 8192  # steps. The range is that of the last one or two such periods.
_ALIKE = 5  # the ratio of sizes up to which two outliers agree
_LOOK_AHEAD = 256  # steps
EVENTS = (
    "Left out an outlier, {value:g}, in {place}",
    "Following a change of level in {place}",
    "Going on without a reading in {place}",
    "Left out an error code, {value:g}, in {place}. If it is real, pass `error_codes=False`",
)


class Handling(NamedTuple):
    """What is done to the readings."""

    standardize: bool = False
    find_codes: bool = False
    find_outliers: bool = False
    codes: Codes = False  # those that the user has named
    role: str = "input"  # or a learner's "target", or what a forecaster has "measured"

    @property
    def guards(self) -> bool:
        return self.find_codes or self.find_outliers

    @property
    def active(self) -> bool:
        return self.standardize or self.guards or bool(self.codes)


class Verdict(NamedTuple):
    """Each is `(batch, time, channels)`."""

    values: np.ndarray  # where a reading is not good, the last good one, or NaN before any
    good: np.ndarray
    real: np.ndarray  # whether it is neither missing nor an error code
    jump: np.ndarray  # the size of a change to a level outside the range so far
    events: np.ndarray  # one of `EVENTS` from 1, at the step where it begins


class Guard(Memory):
    """All rows share the range. No array is changed in place.

    An outlier is left out until others agree with it: at once after a change of level, or later
    when a pulse recurs.
    """

    keys = (
        *("low", "high", "resolution", "changes", "readings", "recent_low", "recent_high", "age"),
        *("last", "previous", "evidence", "doubting", "coded", "silent"),
    )

    def __init__(self, channels: int, handling: Handling) -> None:
        self.handling = handling
        self.low, self.recent_low, self.resolution = np.full((3, 1, channels), np.inf)
        self.high, self.recent_high = np.full((2, 1, channels), -np.inf)
        self.changes, self.readings = np.zeros((2, 1, channels))
        self.age = np.zeros((1, 1))  # the steps that the recent range covers
        # For each row: its last good reading, its last outlier, and the case for believing that.
        self.last, self.previous, self.evidence = np.zeros((3, 0, channels))
        # Whether the reading before was an outlier, an error code, or missing.
        self.doubting, self.coded, self.silent = np.zeros((3, 0, channels), bool)
        self.blanks = {"last": np.nan, "previous": np.nan, "evidence": 0}
        self.blanks |= {"doubting": False, "coded": False, "silent": False}

    @property
    def range(self) -> Range:
        return Range(self.low, self.high, self.resolution, self.changes, self.readings)

    def __call__(
        self, x: np.ndarray, valid: np.ndarray, announced: np.ndarray | None = None
    ) -> Verdict:
        """Advances over the `valid` steps of `(batch, time, channels)`.

        At steps that are `announced`, `(batch, time)`, an outlier is believed at once.
        """
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            given = valid[..., None] & (abs(x) < _LARGEST)
            x, parts, start = np.where(given, x, np.nan), [], 0
            while start < x.shape[1]:
                plain = self._plain_steps(x[:, start:])
                span = np.s_[:, start : start + max(plain, 1)]
                if plain:
                    nothing = np.zeros(x[span].shape, np.int8)
                    verdict = Verdict(x[span], given[span], given[span], nothing, nothing)
                else:
                    expected = np.False_ if announced is None else announced[span]
                    verdict = self._judge(x[:, start], valid[span], expected)
                parts.append(verdict._replace(values=self._count(verdict, valid[span])))
                start += max(plain, 1)
        if len(parts) == 1:
            return parts[0]
        return Verdict(*(np.concatenate(arrays, axis=1) for arrays in zip(*parts, strict=True)))

    def _plain_steps(self, x: np.ndarray) -> int:
        """How many of the next steps need no verdict. Most do not, and they go much faster."""
        if type(x) is not np.ndarray:  # A trace has no values to look ahead at.
            return 0
        x = x[:, : min(_LOOK_AHEAD, int(_MEMORY - self.age.item()))]
        given = ~np.isnan(x)
        watched = (self.doubting | self.coded | self.silent)[:, None]
        unusual = (x < self.low) | (x > self.high) | (given & watched)
        unusual |= outliers.is_named(x, self.handling.codes)
        if self.handling.find_outliers:
            unusual |= given.any(axis=2, keepdims=True) & ~given & ~self.silent[:, None]
        steps = unusual.any(axis=(0, 2))
        return int(steps.argmax()) if steps.any() else len(steps)

    def _judge(self, x: np.ndarray, valid: np.ndarray, announced: Any) -> Verdict:
        """Of one step, `(batch, channels)`."""
        given = ~np.isnan(x)
        handling, named = self.handling, outliers.is_named(x, self.handling.codes)
        if handling.role == "input":  # The zeros of a flag are real, even if 0 is named.
            named = named & ((x != 0) | ((self.high > self.low) & (self.low * self.high > 0)))
        code = outliers.is_code(x, self.range, handling.role == "measured") & given & ~named
        code = code & np.bool_(handling.find_codes and handling.codes is not False)
        real, distance = given & ~code & ~named, outliers.distance(x, self.range)
        suspect = real & (distance > 1) & ~announced & np.bool_(handling.find_outliers)
        held = np.where(np.isnan(self.last), (self.low + self.high) / 2, self.last)
        ratio = (x - held) / (self.previous - held)
        agrees = (ratio > 1 / _ALIKE) & (ratio < _ALIKE)
        # A fault gives two wrong readings in a row more often than the same one twice apart.
        near = np.where(
            agrees & ~self.doubting, distance < outliers.NEAR**2, distance < outliers.NEAR
        )
        weight = np.where(near, np.where(agrees, 2 / 3, 1 / 2), 1 / outliers.RECURRING)
        evidence = weight + np.where(agrees, self.evidence, 0)
        believed = suspect & (evidence >= 1)
        changed = believed & self.doubting
        # A step with no reading at all is no dead sensor.
        heard = valid & given.any(1, keepdims=True) & np.bool_(handling.find_outliers)
        begins = [
            suspect & ~believed & ~self.doubting,
            changed,
            heard & ~given & ~self.silent,
            code & ~self.coded,
        ]
        events: Any = sum(kind * flags for kind, flags in enumerate(begins, 1))

        self.evidence = np.where(suspect, evidence * ~believed, self.evidence)
        self.previous = np.where(suspect, x, self.previous)
        self.doubting = np.where(real, suspect & ~believed, self.doubting)
        self.coded = np.where(given, code, self.coded)
        self.silent = np.where(heard, ~given, self.silent)
        found = x, real & (believed | ~suspect), real, np.where(changed, x - held, 0), events
        return Verdict(*(array[:, None] for array in found))

    def _count(self, verdict: Verdict, valid: np.ndarray) -> np.ndarray:
        """Takes the good readings into the range. Returns them, held over the other steps."""
        x, good = verdict.values, verdict.good
        values = carried_forward(np.where(good, x, np.nan), self.last)
        change = abs(values - np.concatenate([self.last[:, None], values], axis=1)[:, :-1])
        moved = change > 0
        self.last = values[:, -1].copy()
        self.readings = self.readings + good.any(0).sum(0)
        self.changes = self.changes + moved.any(0).sum(0)
        self.resolution = np.minimum(self.resolution, np.where(moved, change, np.inf).min(0).min(0))
        low = np.minimum(self.recent_low, np.where(good, x, np.inf).min(0).min(0))
        high = np.maximum(self.recent_high, np.where(good, x, -np.inf).max(0).max(0))

        age = self.age + valid.any(0).sum(0)
        ended = age >= _MEMORY
        renewed = ended & (high > low)
        self.low = np.where(renewed, low, np.minimum(self.low, low))
        self.high = np.where(renewed, high, np.maximum(self.high, high))
        self.recent_low = np.where(ended, np.inf, low)
        self.recent_high = np.where(ended, -np.inf, high)
        self.age = np.where(ended, 0, age)
        self.evidence = np.where(ended & ~self.doubting, 0, self.evidence)
        return values
