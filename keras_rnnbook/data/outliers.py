"""The rules by which a reading is an error code or an outlier, on a stream and in a record.

A stream's guard runs `is_named`, `is_code` and `distance` on tensors, so those do not branch on
values.
"""

from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from keras_rnnbook.data.arrays import Array, is_in, namespace_of
from keras_rnnbook.data.scaling import varies

# A user's choice: the codes to take besides the usual ones, or False for none at all.
ErrorCodes: TypeAlias = float | Iterable[float] | bool | None
Codes: TypeAlias = Sequence[float] | bool  # the same, as `read_error_codes` returns it
_Bounds: TypeAlias = tuple[np.ndarray, np.ndarray]  # the low and the high of each channel

# These three are in the units of `distance`.
SPIKE_DISTANCE = 5  # from which a reading that comes straight back is a spike
NEAR_DISTANCE = 10  # up to which an outlier may well be real
FAR_DISTANCE = 30  # from which a reading in a record is not believed

RECURRING_COUNT = 3  # So many outliers are taken for real pulses.
HUGE_VALUE = 1e30  # Any value from here on is a code.

_EARLY_READINGS = 12  # Fewer say too little about a channel to show that a large code is real.
_SENSOR_CHANGES = 20  # So many changes show a sensor, and so does one at every other reading.
_MIN_CODE_RESOLUTIONS = 20  # the least distance of a code from the readings, in their finest steps
_RANGE_SETTLING_COUNT = 100  # At so many readings, an outlier must be twice as far out as usual.
_CONSTANT_RATIO = 300  # the distance of an outlier from a constant, in times the smaller value
_ROUNDED_ZERO = 1e-9  # what rounding may leave of a zero, which gives no size to go by
_MIN_DISTINCT_READINGS = 5  # among which one can be told to be an outlier
_RARE_INTERVAL = 200  # time steps. An event is rare if it comes less often.
_RESPONSE_STEPS = 200  # within which an output answers a pulse in an input
_DEAD_TIME_STEPS = 20  # within which a switch brings an output to zero
_SWITCH_DIVISOR = 20  # An input has switched if it left its range by this part of the width.


def _in_both_precisions(*codes: ArrayLike) -> np.ndarray:
    """Return the codes, and what they become when they pass through float32."""
    exact = np.hstack(codes).astype(float)
    return np.unique([exact, exact.astype(np.float32)])


# 99, 99.9, 99.99, 999, 999.9 and so on.
_NINES = np.round([10.0**digits - last for digits in range(2, 10) for last in (1, 0.1, 0.01)], 2)
_LARGEST_INTEGERS = 2.0 ** np.array([15, 16, 23, 24, 31, 32, 63, 64]) - 1
_SCALED_LARGEST_INTEGERS = 327.67, 655.35, 3276.7, 6553.5
_MAGNITUDES = np.r_[_NINES[1:], _LARGEST_INTEGERS, _SCALED_LARGEST_INTEGERS, 8888, 7777]

# What loggers write for no reading. Real set points and counts can take these values too.
_LIKELY_CODES = _in_both_precisions(
    _MAGNITUDES[_MAGNITUDES > 100],
    -_MAGNITUDES,
    -_LARGEST_INTEGERS - 1,
    10.0 ** np.arange(6, 30),
    [-99, -127, -128, -200, -273.15, -3276.8],
)
# An input takes these at its limits, so they count only in what is forecast or identified.
_LIKELY_CODES_IF_MEASURED = _in_both_precisions(
    _LIKELY_CODES, [-1, -9, 99.9, 255, -300, -900, -1e3, -1e4, -1e5]
)
# These are codes wherever they stand apart from the readings.
_SURE_CODES = _in_both_precisions(
    _NINES[_NINES >= 9999],
    -_NINES[_NINES >= 999],
    2.0 ** np.array([15, 16, 31, 32]) - 1,
    -(2**15),
)


class Range(NamedTuple):
    """What the real readings of each channel have been like, as numbers, arrays or tensors.

    Attributes:
        low: The lowest reading.
        high: The highest reading.
        resolution: The smallest change, or infinity.
        change_count: How many changes there were.
        reading_count: How many readings there were.
    """

    low: Any
    high: Any
    resolution: Any = np.inf
    change_count: Any = np.inf
    reading_count: Any = np.inf

    @classmethod
    def from_readings(cls, x: np.ndarray) -> "Range":
        """Return the range of one channel's readings."""
        levels = np.unique(x)
        return cls(
            low=x.min(initial=np.inf),
            high=x.max(initial=-np.inf),
            resolution=np.diff(levels).min(initial=np.inf),
            change_count=len(levels),
            reading_count=len(x),
        )


def read_error_codes(given: ErrorCodes) -> Codes:
    """Check the `error_codes` argument, and return it as a list of numbers or as False."""
    if given is False:
        return False
    if given is None or given is True:
        return []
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
    """Return whether each reading is a logger's code that stands apart from the real readings.

    Args:
        x: The readings.
        usual: The range of the real ones, which broadcasts against `x`.
        measured: Whether they are forecast or identified, and are not inputs.
    """
    xp = namespace_of(x)
    outside = xp.maximum(usual.low - x, x - usual.high)
    width = usual.high - usual.low
    is_very_negative = x <= -99
    negative_margin = xp.where(usual.low < 0, width / 10, 0)
    margin = xp.where(is_very_negative, negative_margin, width / 2)
    stands_apart = (outside > margin) & ((x < 0) | (x > 2 * usual.high))

    # A sensor changes often and finely, while a set point may well jump to a round number.
    changes_often = usual.change_count >= xp.minimum(usual.reading_count / 2, _SENSOR_CHANGES)
    is_sensor = changes_often & (outside > _MIN_CODE_RESOLUTIONS * usual.resolution)
    is_large = is_very_negative | ((x >= 999) & (x < 1e6))
    is_early_and_large = (usual.reading_count < _EARLY_READINGS) & is_large

    is_likely = is_in(x, _likely_codes(measured)) & (is_sensor | is_early_and_large)
    is_listed = is_in(x, _SURE_CODES) | is_likely
    return (stands_apart & is_listed) | (abs(x) >= HUGE_VALUE)


def distance(x: Array, usual: Range) -> Array:
    """Return how far each reading is outside the range, in its widths. An outlier's is over 1."""
    xp = namespace_of(x)
    outside = xp.maximum(usual.low - x, x - usual.high)
    width = usual.high - usual.low
    # A few readings say little about the range.
    margin = 1 + (_RANGE_SETTLING_COUNT / usual.reading_count) ** 2
    size = xp.minimum(abs(x), abs(usual.low))
    is_beside_constant = (size > _ROUNDED_ZERO) & (width == 0)
    from_constant = xp.where(is_beside_constant, outside / size, 0) / _CONSTANT_RATIO
    return xp.where(width > 0, outside / width / margin, from_constant)


@np.errstate(all="ignore")
def find_codes(x: np.ndarray, measured: bool, fitted: _Bounds | None = None) -> np.ndarray:
    """Return whether each reading of a record is an error code.

    Args:
        x: The record, `(time, channels)`.
        measured: Whether it is forecast or identified, and holds no inputs.
        fitted: The range of the records that a model was fitted on, which is real too.
    """
    flags = np.zeros(x.shape, bool)
    for channel, column in enumerate(x.T):
        is_candidate = np.isin(column, _likely_codes(measured)) | (abs(column) >= HUGE_VALUE)
        usual = Range.from_readings(column[~is_candidate & ~np.isnan(column)])
        if fitted is not None:
            lows, highs = fitted
            usual = usual._replace(
                low=min(usual.low, lows[channel]), high=max(usual.high, highs[channel])
            )
        # In a long record, the lack of other values shows a set point.
        if len(column) >= 2 * _EARLY_READINGS or fitted is None:
            usual = usual._replace(reading_count=max(usual.reading_count, _EARLY_READINGS))
        flags[is_candidate, channel] = is_code(column[is_candidate], usual, measured)
    return flags


@np.errstate(all="ignore")
def record_distances(x: np.ndarray, usual: _Bounds | None = None) -> np.ndarray:
    """Return each reading's `distance` from the usual range, or else from its column's middle 90%.

    It is zero where that range has no width.
    """
    if usual:
        low, high = np.array(usual)
    else:
        without_empty_columns = np.where(np.isnan(x).all(axis=0), 0, x)
        low, high = np.nanquantile(without_empty_columns, [0.05, 0.95], axis=0)
    return (high > low) * distance(x, Range(low, high))


def clip_spikes(x: np.ndarray) -> np.ndarray:
    """Return one channel's readings, clipped at the distance of a spike from their middle 96%."""
    if np.isnan(x).all():
        return x
    low, high = np.nanquantile(x, [0.02, 0.98])
    reach = SPIKE_DISTANCE * (high - low) or np.inf
    return x.clip(low - reach, high + reach)


def find_spikes(x: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """Return whether each reading is part of a jump far out and straight back.

    Such jumps count only in a channel where they are rare, or all go to one value.

    Args:
        x: The readings, `(time, channels)`.
        distances: Their distances from the usual range, in the same shape.
    """
    is_spike = np.zeros(x.shape, bool)
    are_rare = np.zeros(x.shape[1], bool)
    padded = np.pad(distances.T, [(0, 0), (1, 1)], constant_values=np.nan)
    for channel, column in enumerate(padded):
        runs = np.flatnonzero(np.diff(column > SPIKE_DISTANCE)).reshape(-1, 2)
        are_rare[channel] = _is_rare(len(runs), len(x))
        for start, stop in runs:
            before, *run, after = column[start : stop + 2]
            # At an end of the record, a longer run may be a change of level, so NaN rules it out.
            beside = np.fmax(before, after) if len(run) == 1 else np.maximum(before, after)
            is_spike[start:stop, channel] = beside < min(run) / NEAR_DISTANCE
    have_one_value = ~varies(np.where(is_spike, x, np.nan))
    return is_spike & (are_rare | have_one_value)


@np.errstate(all="ignore")
def has_outlier(x: np.ndarray) -> bool:
    """Return whether one of a few readings, `(time, channels)`, is far from all of its channel."""
    for column in x.T:
        levels = np.unique(column[~np.isnan(column)])
        if len(levels) < _MIN_DISTINCT_READINGS:
            continue
        below = record_distances(levels[:1], (levels[1], levels[-1]))
        above = record_distances(levels[-1:], (levels[0], levels[-2]))
        if max(below.item(), above.item()) > FAR_DISTANCE:
            return True
    return False


def find_error_spikes(
    errors: np.ndarray, usual_size: ArrayLike, typical_size: ArrayLike | None = None
) -> np.ndarray:
    """Return whether each of a model's errors is far larger than usual, and than the others.

    Args:
        errors: Some errors.
        usual_size: That of the model's errors in the past.
        typical_size: That of these errors. By default it is their median size.
    """
    if typical_size is None:
        typical_size = np.median(abs(errors))
    return abs(errors) > NEAR_DISTANCE * np.maximum(typical_size, usual_size)


def find_unexplained_spikes(u: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return flags for the spikes in a plant's inputs and outputs, each `(time, channels)`.

    A pulse in an input and the outputs' answer to it explain each other, and are no spikes.
    """
    input_distances = record_distances(u)
    output_distances = record_distances(y)
    is_driven = _is_soon_after((input_distances > 1).any(axis=1), _RESPONSE_STEPS)
    is_answered = _is_soon_before((output_distances > 1).any(axis=1), _RESPONSE_STEPS)
    input_spikes = find_spikes(u, input_distances) & ~is_answered[:, None]
    output_spikes = find_spikes(y, output_distances) & ~is_driven[:, None]
    dropouts = np.column_stack([(column == 0) & _has_dropouts(u, column) for column in y.T])
    return input_spikes, output_spikes | dropouts


def _likely_codes(measured: bool) -> np.ndarray:
    return _LIKELY_CODES_IF_MEASURED if measured else _LIKELY_CODES


def _has_dropouts(u: np.ndarray, y: np.ndarray) -> bool:
    """Return whether one output has rare zeros that it could not reach, and no input led it to."""
    is_zero = y == 0
    run_count = np.sum(np.diff(is_zero, prepend=False) & is_zero)
    if not run_count or not _is_rare(run_count, len(y)):
        return False
    nonzero = np.where(is_zero, np.nan, y)
    changes = abs(np.diff(nonzero))
    if not (changes > 0).any():
        return False
    reach = SPIKE_DISTANCE * np.nanquantile(changes, 0.99)
    if not 0 < reach < np.nanmin(abs(nonzero)):
        return False

    # A pump that is switched off does bring its flow to zero at once.
    precedes_zero = _is_soon_before(is_zero, _DEAD_TIME_STEPS)
    low = np.fmin.reduce(u[~precedes_zero], initial=np.nan)
    high = np.fmax.reduce(u[~precedes_zero], initial=np.nan)
    outside = np.maximum(low - u[precedes_zero], u[precedes_zero] - high)
    return not (outside > (high - low) / _SWITCH_DIVISOR).any()


def _is_soon_after(flags: np.ndarray | np.bool_, steps: int) -> np.ndarray:
    """Return whether each time step is flagged, or comes fewer than `steps` after one that is."""
    return np.convolve(flags, np.ones(steps))[: np.size(flags)] > 0


def _is_soon_before(flags: np.ndarray | np.bool_, steps: int) -> np.ndarray:
    return _is_soon_after(np.flip(flags), steps)[::-1]


def _is_rare(events: int, steps: int) -> bool:
    return events < max(RECURRING_COUNT, steps / _RARE_INTERVAL)
