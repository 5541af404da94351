"""The rules by which a reading is an error code or an outlier, on a stream and in a record.

A stream's guard runs `is_named`, `is_code` and `distance` on tensors, so those do not branch on
values.
"""

from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from keras_rnnbook.data.arrays import Array, is_in, namespace_of
from keras_rnnbook.data.scaling import varies

# A user's choice: the codes to take besides the usual ones, or False for none at all.
ErrorCodes: TypeAlias = float | Iterable[float] | bool | None
Codes: TypeAlias = Sequence[float] | bool


def _in_both_precisions(*codes: Any) -> np.ndarray:
    """A reading may have passed through float32."""
    exact = np.hstack(codes).astype(float)
    return np.unique([exact, exact.astype(np.float32)])


_NINES = np.round([10.0**k - last for k in range(2, 10) for last in (1, 0.1, 0.01)], 2)
_INTEGER_ENDS = 2.0 ** np.array([15, 16, 23, 24, 31, 32, 63, 64]) - 1
_LOGGERS = np.r_[_NINES[1:], _INTEGER_ENDS, 8888, 7777, 327.67, 655.35, 3276.7, 6553.5]
# What loggers write for no reading. Real set points and counts can take these values too.
_LIKELY = _in_both_precisions(
    *(_LOGGERS[_LOGGERS > 100], 10.0 ** np.arange(6, 30), -_LOGGERS, -_INTEGER_ENDS - 1),
    *(-99, -127, -128, -200, -273.15, -3276.8),
)
# An input takes these at its limits, so they count only in what is forecast or identified.
_LIKELY_IF_MEASURED = _in_both_precisions(_LIKELY, -1, -9, 99.9, 255, -300, -900, -1e3, -1e4, -1e5)
_SURE = _in_both_precisions(
    _NINES[_NINES >= 9999], -_NINES[_NINES >= 999], 2.0 ** np.array([15, 16, 31, 32]) - 1, -(2**15)
)
HUGE_VALUE = 1e30  # Any value from here on is a code.
_FIRST_READINGS = 12  # which say too little about a channel to vouch for a large code
_RESOLUTIONS = 20  # the least distance of a code from the readings, in their finest steps
_RATIO = 300  # the distance of an outlier from a constant channel, in times the smaller value
_RESIDUE = 1e-9  # what rounding may leave of a zero, which gives no size to go by
FAR_DISTANCE, SPIKE_DISTANCE = 30, 5  # times a record's usual range; the latter for a single step
NEAR_DISTANCE = 10  # the distance up to which an outlier may well be real
RECURRING_COUNT = 3  # outliers, which are then taken for real pulses
_RESPONSE = 200  # steps, within which an output answers a pulse in an input
_DEAD_TIME = 20  # steps, within which a switch brings an output to zero


class Range(NamedTuple):
    """What the real readings of each channel have been like."""

    low: Any
    high: Any
    resolution: Any  # the smallest change, or infinity
    changes: Any  # how many there were
    count: Any

    @classmethod
    def of(cls, x: np.ndarray) -> "Range":
        """Of one channel's readings."""
        levels = np.unique(x)
        resolution = np.diff(levels).min(initial=np.inf)
        return cls(x.min(initial=np.inf), x.max(initial=-np.inf), resolution, len(levels), len(x))


def read_error_codes(given: ErrorCodes) -> Codes:
    if given is None or isinstance(given, bool):
        return False if given is False else []
    codes = list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(code, Real) and np.isfinite(float(code)) for code in codes):
        raise ValueError(
            "Expected `error_codes` to be a number, a list of numbers, or False. "
            f"Received: error_codes={given!r}"
        )
    return list(map(float, codes))


def is_named(x: Array, codes: Codes) -> Array:
    """Return whether each reading is one of the codes that the user has named."""
    if isinstance(codes, bool) or not codes:
        return namespace_of(x).zeros_like(x, dtype=bool)
    return is_in(x, _in_both_precisions(codes))


def is_code(x: Array, usual: Range, measured: bool) -> Array:
    """Return whether each reading is a logger's code that stands apart from the real readings."""
    xp = namespace_of(x)
    outside = xp.maximum(usual.low - x, x - usual.high)
    width = usual.high - usual.low
    is_very_negative = x <= -99
    margin = xp.where(is_very_negative, xp.where(usual.low < 0, width / 10, 0), width / 2)
    stands_apart = (outside > margin) & ((x < 0) | (x > 2 * usual.high))
    # A sensor changes often and finely, while a set point may well jump to a round number.
    changes_often = usual.changes >= xp.minimum(usual.count / 2, 20)
    is_sensor = changes_often & (outside > _RESOLUTIONS * usual.resolution)
    is_early = (usual.count < _FIRST_READINGS) & (is_very_negative | ((x >= 999) & (x < 1e6)))
    is_likely = is_in(x, _LIKELY_IF_MEASURED if measured else _LIKELY)
    is_listed = is_in(x, _SURE) | (is_likely & (is_sensor | is_early))
    return (stands_apart & is_listed) | (abs(x) >= HUGE_VALUE)


def distance(x: Array, usual: Range) -> Array:
    """Return how far each reading is outside the range, in its widths. An outlier's is over 1."""
    xp = namespace_of(x)
    outside = xp.maximum(usual.low - x, x - usual.high)
    width = usual.high - usual.low
    margin = 1 + (100 / usual.count) ** 2  # A few readings say little about the range.
    size = xp.minimum(abs(x), abs(usual.low))
    from_constant = xp.where((size > _RESIDUE) & (width == 0), outside / size, 0) / _RATIO
    return xp.where(width > 0, outside / width / margin, from_constant)


@np.errstate(all="ignore")
def find_codes(
    x: np.ndarray, measured: bool, before: tuple[np.ndarray, np.ndarray] | None = None
) -> np.ndarray:
    """Flags for a record, `(time, channels)`. `before` is the range that a model knows."""
    found = np.zeros(x.shape, bool)
    for j, column in enumerate(x.T):
        doubtful = np.isin(column, _LIKELY_IF_MEASURED if measured else _LIKELY) | (
            abs(column) >= HUGE_VALUE
        )
        usual = Range.of(column[~doubtful & ~np.isnan(column)])
        if before is not None:
            usual = usual._replace(
                low=min(usual.low, before[0][j]), high=max(usual.high, before[1][j])
            )
        # In a long record, the lack of other values shows a set point.
        if len(column) >= 2 * _FIRST_READINGS or before is None:
            usual = usual._replace(count=max(usual.count, _FIRST_READINGS))
        found[doubtful, j] = is_code(column[doubtful], usual, measured)
    return found


@np.errstate(all="ignore")
def record_distances(
    x: np.ndarray, usual: tuple[np.ndarray, np.ndarray] | None = None
) -> np.ndarray:
    """Of a record's readings from the `usual` lows and highs, or else from most of the record."""
    some = np.where(np.isnan(x).all(axis=0), 0, x)
    low, high = np.array(usual or np.nanquantile(some, [0.05, 0.95], axis=0))
    return (high > low) * distance(x, Range(low, high, np.inf, np.inf, np.inf))


def clip_spikes(x: np.ndarray) -> np.ndarray:
    """One channel's readings, with those that are as far out as a spike moved in to that bound."""
    if np.isnan(x).all():
        return x
    low, high = np.nanquantile(x, [0.02, 0.98])
    reach = SPIKE_DISTANCE * (high - low) or np.inf
    return x.clip(low - reach, high + reach)


def find_spikes(x: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """Flags for readings that jump far out and straight back, if that is rare or to one value."""
    found, rare = np.zeros(x.shape, bool), np.zeros(x.shape[1], bool)
    for j, column in enumerate(np.pad(distances.T, [(0, 0), (1, 1)], constant_values=np.nan)):
        runs = np.flatnonzero(np.diff(column > SPIKE_DISTANCE)).reshape(-1, 2)
        rare[j] = _is_rare(len(runs), len(x))
        for start, stop in runs:
            # A longer run at an end of the record may be a change of level.
            beside = (np.fmax if stop == start + 1 else np.maximum)(column[start], column[stop + 1])
            found[start:stop, j] = beside < column[start + 1 : stop + 1].min() / NEAR_DISTANCE
    return found & (rare | ~varies(np.where(found, x, np.nan)))


@np.errstate(all="ignore")
def has_outlier(x: np.ndarray) -> bool:
    """Whether one of a few readings, `(time, channels)`, is far from all others of its channel."""
    for column in x.T:
        if len(levels := np.unique(column[~np.isnan(column)])) > 4:
            below, above = (
                record_distances(levels[:1], (levels[1], levels[-1])),
                record_distances(levels[-1:], (levels[0], levels[-2])),
            )
            if max(below.item(), above.item()) > FAR_DISTANCE:
                return True
    return False


def find_error_spikes(errors: np.ndarray, usual: Any, typical: Any = None) -> np.ndarray:
    """Flags for a model's errors that are far larger than the `usual` one, and than the others.

    `typical` is the size of the others, if that is not their median.
    """
    typical = np.median(abs(errors)) if typical is None else typical
    return abs(errors) > NEAR_DISTANCE * np.maximum(typical, usual)


def find_unexplained_spikes(u: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Flags for the spikes in a plant's record that the plant does not explain."""
    inputs, outputs = record_distances(u), record_distances(y)
    driven = _soon_after((inputs > 1).any(axis=1), _RESPONSE)[:, None]
    answered = _soon_before((outputs > 1).any(axis=1), _RESPONSE)[:, None]
    dropouts = np.column_stack([_dropouts(u, column) for column in y.T])
    return find_spikes(u, inputs) & ~answered, (find_spikes(y, outputs) & ~driven) | dropouts


def _dropouts(u: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Flags for one output's rare zeros, if it could not have moved there and no input led it."""
    zero, none = y == 0, np.zeros(len(y), bool)
    others = np.where(zero, np.nan, y)
    moves = abs(np.diff(others))
    runs = np.sum(np.diff(zero, prepend=False) & zero)
    if not runs or not _is_rare(runs, len(y)) or not (moves > 0).any():
        return none
    if not 0 < SPIKE_DISTANCE * np.nanquantile(moves, 0.99) < np.nanmin(abs(others)):
        return none
    # A pump that is switched off does bring its flow to zero at once.
    near = _soon_before(zero, _DEAD_TIME)
    low, high = (f.reduce(u[~near], initial=np.nan) for f in (np.fmin, np.fmax))
    switched = np.maximum(low - u[near], u[near] - high) > (high - low) / 20
    return none if switched.any() else zero


def _soon_after(flags: Any, steps: int) -> np.ndarray:
    """Whether a step is flagged, or comes fewer than `steps` after one that is."""
    return np.convolve(flags, np.ones(steps))[: len(flags)] > 0


def _soon_before(flags: Any, steps: int) -> np.ndarray:
    return _soon_after(flags[::-1], steps)[::-1]


def _is_rare(events: int, steps: int) -> bool:
    return events < max(RECURRING_COUNT, steps / 200)
