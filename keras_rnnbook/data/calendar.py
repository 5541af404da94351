"""Continues the times of a table past its last row, to label a forecast.

An argument named `fitted` is the spacing that a model or a feed has had so far. It takes precedence
over what a few rows suggest.
"""

from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from keras_rnnbook.data import steps
from keras_rnnbook.data.frames import Table
from keras_rnnbook.data.steps import Spacing
from keras_rnnbook.data.times import (
    BY_POSITION,
    DAY,
    Index,
    Times,
    make_index,
    parse_times,
    restore_numeric_format,
    time_gaps,
    to_numbers,
)

if TYPE_CHECKING:
    import pandas as pd

_Frequency: TypeAlias = "pd.DateOffset | pd.Timedelta"

_MONTH = 30.44 * DAY
_MONTHLY_DAYS = 25  # A longer step is taken for whole months.
_RECENT_DATES = 100  # which decide between frequencies


def check_same_index(description: str, first: Index, second: Index) -> None:
    """Refuse two indexes unless they are equal, or are the same times in another form or zone."""
    if first is None or second is None or first.equals(second):
        return
    if not _are_same_instants(parse_times(first), parse_times(second)):
        raise ValueError(
            f"Expected {description} to have the same index. Received {first[0]} … {first[-1]} and "
            f"{second[0]} … {second[-1]}. Align them, or {BY_POSITION}"
        )


def parse_together(past: Times, future: Times) -> tuple[Times, Times]:
    """Parse both again as one, since more labels show better whether the day is first."""
    if not (past.formats and future.formats and past.labels.dtype == future.labels.dtype):
        return past, future
    together = parse_times(past.labels.append(future.labels), past.formats)
    if together is None:
        return past, future
    count = len(past.labels)
    return together.take(slice(count)), together.take(slice(count, None))


def follows(past: Times, future: Times, fitted: Spacing | None) -> bool:
    """Return whether `future` begins one time step after the end of `past`."""
    past, future = parse_together(past, future)
    if (past.unit == "seconds") != (future.unit == "seconds"):
        return False
    last = to_numbers(past.values.dropna()[-1:])
    first = to_numbers(future.values[:1])
    next_two = _next_times(past, 2, fitted)
    if next_two is None:
        return bool(first > last)
    # It must be nearer to the next time than to the last one, or to the one after the next.
    candidates = np.r_[last, to_numbers(next_two)]
    return bool(abs(candidates - first).argmin() == 1)


def forecast_labels(past: Table, future: Table, fitted: Spacing | None) -> tuple[Index, Index]:
    """Return a forecast's index and its times, either of which may be None.

    They are those of the future inputs, or else those of the past continued, or else row numbers.

    Args:
        past: The measured outputs.
        future: The inputs at the time steps that are forecast.
        fitted: The spacing that the model was fitted on.
    """
    count = len(future.values)
    past_index = None if past.index is None else parse_times(past.index)
    times = _times_of_inputs(past, future, fitted)
    has_default_index = future.index is None or future.index.equals(make_index(range(count)))
    if not has_default_index:
        if past_index:
            _check_follows(past_index, parse_times(future.index), future.index[0], fitted)
        return future.index, times
    if past.index is None and past.times is None:
        return future.index, times

    if times is None and past.times:
        times = next_labels(past.times, count, fitted)
    index = times
    if past.form.time_column is not None and past_index:
        index = next_labels(past_index, count, None)  # It goes on apart from the column of times.
    if index is None:
        index = make_index(range(len(past.values), len(past.values) + count))
    return index, times


def next_labels(past: Times, count: int, fitted: Spacing | None) -> Index:
    """Return the next labels in the form of the past ones, or None if those keep to no rule."""
    import pandas as pd

    past.check_unambiguous()
    times = _next_times(past, count, fitted)
    if times is None:
        return None
    if isinstance(past.labels, pd.PeriodIndex):
        return times.to_period(past.labels.freq)
    if past.labels.inferred_type == "date":
        return make_index(times.date, times.name)
    return restore_numeric_format(times, past.formats)


def _are_same_instants(first: Times | None, second: Times | None) -> bool:
    if not (first and second and first.unit == second.unit == "seconds"):
        return False
    return np.array_equal(to_numbers(first.values), to_numbers(second.values), equal_nan=True)


def _times_of_inputs(past: Table, future: Table, fitted: Spacing | None) -> Index:
    """Return the future inputs' labels if they are dates or a column of times, or else None."""
    if not future.times or (future.form.time_column is None and future.times.unit != "seconds"):
        return None
    if past.times and not past.times.row_numbers:
        _check_follows(past.times, future.times, future.times.labels[0], fitted)
    return future.times.labels


def _check_follows(
    past: Times, future: Times | None, first_label: object, fitted: Spacing | None
) -> None:
    if not (future and follows(past, future, fitted)):
        raise ValueError(
            f"Expected `u_future` to begin one row after the end of `y`, which is "
            f"{past.labels[-1]}. Received an index from {first_label}. Align them, or {BY_POSITION}"
        )


def _next_times(past: Times, count: int, fitted: Spacing | None) -> Index:
    """Return the next times of rows that are regular but for some missing ones, or else None."""
    import pandas as pd

    values = past.values.dropna()
    leads = np.arange(1, count + 1)
    fitted_applies = fitted and fitted.unit == past.unit and past.unit != "rows"
    spacing = fitted if fitted_applies else steps.spacing_of(past)
    if isinstance(values, pd.RangeIndex) and (past.row_numbers or not spacing):
        return make_index(values[-1] + values.step * leads, values.name)
    if not spacing:
        return None
    if past.row_numbers and not np.mean(time_gaps(values) == spacing.step) > 0.5:
        return None

    if values.dtype.kind == "m":
        return make_index(values[-1] + pd.to_timedelta(spacing.step * leads, unit="s"), values.name)
    if values.dtype.kind != "M":
        stays_integer = values.dtype.kind in "iu" and float(spacing.step).is_integer()
        step = int(spacing.step) if stays_integer else spacing.step
        return make_index(values[-1].item() + step * leads, values.name)
    frequency = _infer_frequency(values, spacing)
    if frequency is None:
        return None
    return pd.date_range(values[-1], periods=count + 1, freq=frequency, name=values.name)[1:]


def _infer_frequency(dates: Index, spacing: Spacing) -> "_Frequency | None":
    """Return the pandas frequency that best gives the latest dates, or None if none does."""
    import pandas as pd

    days = spacing.step / DAY
    # Unlike a fixed duration, whole days keep the clock time when the clocks change.
    even = (
        pd.DateOffset(days=int(days)) if days.is_integer() else pd.Timedelta(seconds=spacing.step)
    )
    if steps.is_daily(dates, spacing.step):
        return _working_days(dates, spacing) or even
    if days < 1:
        return even

    offsets = pd.offsets
    if days > _MONTHLY_DAYS:
        months = round(spacing.step / _MONTH)
        if dates.is_month_end.all():
            return offsets.MonthEnd(months)
        candidates = [
            pd.DateOffset(months=months),
            offsets.MonthEnd(months),
            offsets.BMonthEnd(months),
            offsets.BMonthBegin(months),
            even,
        ]
    else:
        candidates = [even, offsets.SemiMonthBegin(), offsets.SemiMonthEnd()]
        candidates += map(offsets.BusinessDay, range(2, 5))

    recent = dates[-_RECENT_DATES:]
    best = max(candidates, key=lambda frequency: _agreement(recent, frequency))
    if _agreement(recent, best) > 0.5:
        return best
    has_jitter = len(set(recent.time)) > 1  # Such times keep to no exact frequency.
    return even if has_jitter else None


def _working_days(dates: Index, spacing: Spacing) -> "_Frequency | None":
    """Return the frequency of daily dates that pause at weekends, or None if they do not."""
    import pandas as pd

    weekend_worked = np.any(steps.weekend_days(dates), axis=0)
    skips_a_friday = steps.days_off(dates, [False, True, True]).any()
    weekend_worked[0] |= not skips_a_friday  # Most work on Fridays.
    if weekend_worked.all() or (spacing.gapless and dates.freqstr != "B"):
        return None
    monday_to_thursday = [True] * 4
    return pd.offsets.CustomBusinessDay(weekmask=monday_to_thursday + weekend_worked.tolist())


def _agreement(dates: Index, frequency: _Frequency) -> float:
    """Return the share of days that the dates and the frequency have in common, where both run."""
    import pandas as pd

    days = dates.tz_localize(None).normalize()
    grid = pd.date_range(end=days[-1], periods=len(days), freq=frequency)
    start = max(grid[0], days[0])
    actual = set(days[days >= start])
    expected = set(grid[grid >= start])
    return len(actual & expected) / len(actual | expected)
