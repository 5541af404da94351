"""Places the rows of a table on evenly spaced time steps, and checks their times."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from keras_rnnbook import _checks
from keras_rnnbook.data.times import BY_POSITION, DAY, Index, Times, time_gaps

LEFT_OUT = -1  # in the place of a time step, for a row that has none

_JITTER = 0.2  # the share of a step by which a gap may be off
_LATENESS_MEMORY = 0.8  # how much of a row's lateness the next one is expected to make up
_OTHER_RATE_GAPS = 6  # So many successive gaps of a wrong length show another sampling rate.
_MAX_FILLED_GAP = 1024  # time steps. A model of a plant has forgotten by then.
_MONTHLY_STEP = 12 * DAY  # Longer steps follow the months, which differ in length.

# A step that is estimated from times that jitter is rounded to one of these seconds, if it is near.
_ROUND_STEPS = np.outer([1e-3, 1, 60], [1, 2, 3, 5, 10, 15, 20, 30, 50, 60, 100, 120]).ravel()
_RATE_TOLERANCE = 0.03
_SINGLE_STEP_TOLERANCE = 0.6  # the share of a step within which a gap counts in that estimate
# A few rows say little about their rate, as all their gaps may span a weekend or jitter.
_FEW_GAPS = 20
_WIDE_RATE_TOLERANCE = 0.12

_WEEKEND = {"Fri": 4, "Sat": 5, "Sun": 6}  # Any of these may be a day off.


class Spacing(NamedTuple):
    """How far apart the rows of a table are.

    Attributes:
        step: The usual gap between rows.
        unit: That of the step, as `Times.unit` gives it.
        gapless: Whether the rows go on without a pause, such as a weekend.
    """

    step: float
    unit: str
    gapless: bool = False


class GapLocator(NamedTuple):
    """Names, in a message, the row at which a gap ends.

    Attributes:
        times: Those of the table's rows.
        rows: The row at the end of each gap. It is negative if that came in an earlier call.
    """

    times: Times
    rows: np.ndarray

    def describe(self, gap: int) -> str:
        """Name the row at the end of the gap of this index."""
        row = int(self.rows[gap])
        return self.times.describe(row) if row >= 0 else f"{-row} row(s) before this call"


def usual_step(gaps: np.ndarray) -> float:
    """Return the length of a time step from the gaps between rows, most of which may be longer."""
    short_gap = np.sort(gaps)[len(gaps) // 4]
    single_steps = gaps[(gaps > 0.7 * short_gap) & (gaps < 1.5 * short_gap)]
    if short_gap > _MONTHLY_STEP:
        return float(single_steps.mean())
    median = np.median(single_steps)
    has_jitter = np.mean(single_steps == median) < 0.5
    if has_jitter and short_gap < _MONTHLY_STEP:
        step = gaps[abs(gaps / median - 1) < _SINGLE_STEP_TOLERANCE].mean()
        nearest = _ROUND_STEPS[abs(_ROUND_STEPS - step).argmin()]
        return float(nearest if abs(nearest / step - 1) < _RATE_TOLERANCE else step)
    return float(np.sort(single_steps)[(len(single_steps) - 1) // 2])


def spacing_of(times: Times | None) -> Spacing | None:
    """Return the spacing of these times, or None unless some of them rise."""
    if times is None:
        return None
    gaps = time_gaps(times.values)
    if not (gaps > 0).any():
        return None
    step = usual_step(gaps[gaps > 0])
    has_whole_weekend = is_daily(times.values, step) and weekend_days(times.values).any(0).all()
    return Spacing(step, times.unit, gapless=bool(has_whole_weekend or (gaps < 1.5 * step).all()))


def is_daily(values: Index, step: float | np.ndarray) -> Any:
    """Return whether these are dates with a step of a day, as one flag for each given step."""
    return (values.dtype.kind == "M") & (abs(step / DAY - 1) < _JITTER)


def weekend_days(dates: Index) -> np.ndarray:
    """Return `(time, 3)`: whether each date is a Friday, a Saturday or a Sunday."""
    return np.asarray(dates.day_of_week)[:, None] == list(_WEEKEND.values())


def days_off(dates: Index, weekend_worked: Sequence[bool] | np.ndarray | np.bool_) -> np.ndarray:
    """Return how many days off lie between each date and the next.

    Args:
        dates: Rising dates.
        weekend_worked: Whether Friday, Saturday and Sunday are working days, `(3,)` or `(gaps, 3)`.
    """
    days = dates.tz_localize(None).to_numpy().astype("datetime64[D]")
    counts = [np.busday_count(days[:-1] + 1, days[1:], weekday) for weekday in _WEEKEND]
    return (np.stack(counts, axis=1).clip(0) * ~np.asarray(weekend_worked)).sum(axis=1)


def rows_with_times(name: str, times: Times, values: np.ndarray) -> np.ndarray:
    """Return the indices of the rows that have a time. All others must be blank lines."""
    lacks_time = np.asarray(times.values.isna())
    is_refused = lacks_time & ~np.isnan(values).all(axis=1)
    if is_refused.any():
        row = int(is_refused.argmax())
        raise ValueError(
            f"Expected a time in each row of `{name}`. Received {times.labels[row]!r} in row "
            f"{row}. Drop such rows as totals and notes, or {BY_POSITION}"
        )
    return np.flatnonzero(~lacks_time)


def check_order(name: str, gaps: np.ndarray, locator: GapLocator, advice: str = "") -> None:
    """Refuse times that do not rise. The message gives the `advice` first."""
    if not (gaps <= 0).any():
        return
    first = int((gaps <= 0).argmax())
    if gaps[first] == 0:
        cause = "repeats the time of"
        remedy = "Drop the repeated rows"
    else:
        cause = "is earlier than"
        remedy = "Sort them, as `.sort_index()` does"
    raise ValueError(
        f"Expected each row of `{name}` once, in order of time, with the oldest first. Received "
        f"{locator.describe(first)}, which {cause} the row before. {advice}{remedy}. If the clocks "
        "went back, use UTC."
    )


def check_rate(name: str, gaps_in_steps: np.ndarray, locator: GapLocator) -> None:
    """Refuse a change of the sampling rate. A half or a third of it passes as missing rows."""
    if len(gaps_in_steps) < _OTHER_RATE_GAPS:
        return
    windows = sliding_window_view(gaps_in_steps, _OTHER_RATE_GAPS)
    are_under_one = (windows < 1 - _JITTER).all(axis=1)
    are_between_one_and_two = (abs(windows - 1.5) < 0.5 - _JITTER).all(axis=1)
    has_other_rate = are_under_one | are_between_one_and_two
    if has_other_rate.any():
        first = int(has_other_rate.argmax())
        raise ValueError(
            f"Expected one sampling rate in `{name}`. From {locator.describe(first)} on, the rows "
            f"are {windows[first].mean():.2g} times as far apart as the others. Resample them, as "
            f"`.resample(...).mean()` does, or {BY_POSITION}"
        )


def round_to_steps(gaps_in_steps: np.ndarray, lateness: float = 0.0) -> tuple[np.ndarray, float]:
    """Round the gaps between rows to whole time steps.

    Args:
        gaps_in_steps: The gaps, in units of a time step.
        lateness: How far the row before the first gap was past its time step, in those units.

    Returns:
        The time steps in each gap, which are zero if a row comes too early for one of its own, and
        the lateness of the last row.
    """
    counts = np.floor(gaps_in_steps + 0.5).astype(int)
    if lateness or (gaps_in_steps != counts).any():
        for index, gap in enumerate(gaps_in_steps.tolist()):
            count = max(int(lateness + gap + 0.5), 0)
            counts[index] = count
            lateness = lateness + gap - count
            if count:
                lateness *= _LATENESS_MEMORY
    return counts, lateness


def describe_irregular_rows(name: str, step_counts: np.ndarray, locator: GapLocator) -> list[str]:
    """Return the warnings for missing rows and for rows left out, from the steps in each gap."""
    messages = []
    has_missing = step_counts > 1
    if has_missing.any():
        first = locator.describe(int(has_missing.argmax()))
        messages.append(
            f"{np.sum(step_counts[has_missing] - 1)} row(s) of `{name}` are missing, the first "
            f"before {first}. Each is taken as a step without a reading"
        )
    is_early = step_counts == 0
    if is_early.any():
        first = locator.describe(int(is_early.argmax()))
        messages.append(
            f"Left out {is_early.sum()} row(s) of `{name}` that came less than half a step after "
            f"the row before, first {first}"
        )
    return messages


def record_steps(
    name: str, times: Times | None, values: np.ndarray, fitted: Spacing | None
) -> np.ndarray:
    """Return the time step of each row of a whole record, or `LEFT_OUT`, and warn of odd rows.

    Args:
        name: That of the argument, for messages.
        times: Those of the rows. Without any, each row is one time step.
        values: The rows, `(rows, channels)`, by which blank lines are recognised.
        fitted: The spacing of the records that a model was fitted on, which this must have too.
    """
    if times is None:
        return np.arange(len(values))
    rows = rows_with_times(name, times, values)
    step_counts = _count_steps(name, times, rows, fitted)
    row_steps = np.full(len(values), LEFT_OUT)
    row_steps[rows] = np.cumsum(np.r_[0, step_counts.clip(max=_MAX_FILLED_GAP)])
    row_steps[rows[1:][step_counts == 0]] = LEFT_OUT
    return row_steps


def place_rows(values: np.ndarray, row_steps: np.ndarray) -> np.ndarray:
    """Return `(time, channels)`: each row at its time step, and NaN where there is none."""
    is_placed = row_steps != LEFT_OUT
    placed = np.full((row_steps.max(initial=LEFT_OUT) + 1, values.shape[1]), np.nan)
    placed[row_steps[is_placed]] = values[is_placed]
    return placed


def _count_steps(name: str, times: Times, rows: np.ndarray, fitted: Spacing | None) -> np.ndarray:
    """Return the time steps from each of these rows of a record to the next."""
    values = times.values[rows]
    gaps = time_gaps(values)
    if not len(gaps) or (times.row_numbers and not _is_regular(gaps)):
        return np.ones(len(rows) - 1, int)
    locator = GapLocator(times, rows[1:])
    check_order(name, gaps, locator)

    step = _choose_step(name, times, gaps, fitted)
    gaps_in_steps = gaps / step
    if not (fitted and fitted.gapless):
        if is_daily(values, step):
            gaps_in_steps -= days_off(values, weekend_days(values).any(axis=0))
        # Dates that keep to a rule of pandas, such as business hours, lack no row.
        if values.dtype.kind == "M" and type(values)(values, freq="infer").freq:
            gaps_in_steps = np.ones(len(gaps))
    check_rate(name, gaps_in_steps, locator)

    step_counts, _ = round_to_steps(gaps_in_steps)
    for message in describe_irregular_rows(name, step_counts, locator):
        _checks.warn(f"{message}.")
    return step_counts


def _is_regular(gaps: np.ndarray) -> bool:
    """Return whether row numbers rise evenly, unlike those that sorting or joining leaves."""
    return bool((gaps > 0).all() and np.mean(gaps == gaps.min()) > 0.5)


def _choose_step(name: str, times: Times, gaps: np.ndarray, fitted: Spacing | None) -> float:
    """Return the model's time step if the record must have that, and otherwise the record's."""
    step = usual_step(gaps)
    if not fitted or times.row_numbers or fitted.unit != times.unit:
        return step
    is_uncertain = step > _MONTHLY_STEP or len(gaps) < _FEW_GAPS
    tolerance = _WIDE_RATE_TOLERANCE if is_uncertain else _RATE_TOLERANCE
    if abs(step / fitted.step - 1) > tolerance and len(gaps) > 2:
        raise ValueError(
            f"Expected `{name}` at the model's sampling rate, a row every {fitted.step:g} "
            f"{fitted.unit}. Received one every {step:g}, from {times.describe(0)} on. The model's "
            "lags count rows, so resample the record to that rate."
        )
    return fitted.step
