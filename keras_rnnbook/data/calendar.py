"""The times that follow a table's last row, which label a forecast."""

from typing import Any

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

_MONTH = 30.44 * DAY


def check_same_index(what: str, a: Index, b: Index) -> None:
    """Times may be in any form or zone."""
    if a is None or b is None or a.equals(b):
        return
    first, second = parse_times(a), parse_times(b)
    dated = first and second and first.unit == second.unit == "seconds"
    if not (first and second and dated and _same_instants(first, second)):
        raise ValueError(
            f"Expected {what} to have the same index. Received {a[0]} … {a[-1]} and "
            f"{b[0]} … {b[-1]}. Align them, or {BY_POSITION}"
        )


def parse_together(past: Times, future: Times) -> tuple[Times, Times]:
    """Both, read together, since more labels tell better whether the day or the month is first."""
    if not (past.formats and future.formats and past.labels.dtype == future.labels.dtype):
        return past, future
    both = parse_times(past.labels.append(future.labels), past.formats)
    count = len(past.labels)
    return (both.take(slice(count)), both.take(slice(count, None))) if both else (past, future)


def follows(past: Times, future: Times, fitted: Spacing | None) -> bool:
    """Whether one begins a step after the end of the other."""
    past, future = parse_together(past, future)
    if (past.unit == "seconds") != (future.unit == "seconds"):
        return False
    last, first = to_numbers(past.values.dropna()[-1:]), to_numbers(future.values[:1])
    if (coming := continued(past, 2, fitted)) is None:
        return bool(first > last)
    return bool(abs(np.r_[last, to_numbers(coming)] - first).argmin() == 1)


def forecast_labels(past: Table, future: Table, fitted: Spacing | None) -> tuple[Index, Index]:
    """Its index and its times: those of its inputs, or the past's continued, or row numbers."""
    rows, count = len(past.values), len(future.values)
    past_index = None if past.index is None else parse_times(past.index)
    times = _times_of_inputs(past, future, fitted)
    if future.index is not None and not future.index.equals(make_index(range(count))):
        if past_index:
            _check_follows(past_index, parse_times(future.index), future.index[0], fitted)
        return future.index, times
    if past.index is None and past.times is None:
        return future.index, times

    if times is None and past.times:
        times = next_labels(past.times, count, fitted)
    # Beside a column of times, the index goes on by itself.
    separate = past.form.time_column is not None
    index = next_labels(past_index, count, None) if separate and past_index else times
    return make_index(range(rows, rows + count)) if index is None else index, times


def _times_of_inputs(past: Table, future: Table, fitted: Spacing | None) -> Index:
    """None unless they have dates, or a column of times."""
    if not future.times or (future.form.time_column is None and future.times.unit != "seconds"):
        return None
    if past.times and not past.times.row_numbers:
        _check_follows(past.times, future.times, future.times.labels[0], fitted)
    return future.times.labels


def next_labels(past: Times, count: int, fitted: Spacing | None) -> Index:
    """The next labels in the form of the past ones, or None if those keep to no rule."""
    import pandas as pd

    past.check_unambiguous()
    if (coming := continued(past, count, fitted)) is None:
        return None
    if isinstance(past.labels, pd.PeriodIndex):
        return coming.to_period(past.labels.freq)
    if past.labels.inferred_type == "date":
        return make_index(coming.date, coming.name)
    return restore_numeric_format(coming, past.formats)


def continued(past: Times, count: int, fitted: Spacing | None) -> Index:
    """The next times of rows that are regular but for some missing ones, or else None."""
    import pandas as pd

    own, ahead = past.values.dropna(), np.arange(1, count + 1)
    usual = fitted if fitted and fitted.unit == past.unit != "rows" else steps.spacing_of(past)
    if isinstance(own, pd.RangeIndex) and (past.row_numbers or not usual):
        return make_index(own[-1] + own.step * ahead, own.name)
    if not usual or (past.row_numbers and not np.mean(time_gaps(own) == usual.step) > 0.5):
        return None
    if own.dtype.kind == "m":
        return make_index(own[-1] + pd.to_timedelta(usual.step * ahead, unit="s"), own.name)
    if own.dtype.kind != "M":
        whole = own.dtype.kind in "iu" and float(usual.step).is_integer()
        return make_index(
            own[-1].item() + (int(usual.step) if whole else usual.step) * ahead, own.name
        )
    if (rule := _rule(own, usual)) is None:
        return None
    return pd.date_range(own[-1], periods=count + 1, freq=rule, name=own.name)[1:]


def _check_follows(past: Times, future: Times | None, first: Any, fitted: Spacing | None) -> None:
    if not (future and follows(past, future, fitted)):
        raise ValueError(
            f"Expected `u_future` to begin one row after the end of `y`, which is "
            f"{past.labels[-1]}. Received an index from {first}. Align them, or {BY_POSITION}"
        )


def _rule(dates: Index, usual: Spacing) -> Any:
    """The pandas offset that best gives the latest dates. None if they keep to none."""
    import pandas as pd

    offsets, days, months = pd.offsets, usual.step / DAY, round(usual.step / _MONTH)
    plain = pd.DateOffset(days=int(days)) if days.is_integer() else pd.Timedelta(seconds=usual.step)
    if steps.is_daily(dates, usual.step):
        had = np.any(steps.weekend_days(dates), axis=0)
        had[0] |= not steps.days_off(dates, [False, True, True]).any()  # Most work on Fridays.
        if had.all() or (usual.gapless and dates.freqstr != "B"):
            return plain
        return offsets.CustomBusinessDay(weekmask=np.r_[np.ones(4, bool), had].tolist())
    if days < 1:
        return plain
    rules = [plain, offsets.SemiMonthBegin(), offsets.SemiMonthEnd()]
    rules += map(offsets.BusinessDay, range(2, 5))
    if days > 25:
        ends = offsets.MonthEnd, offsets.BMonthEnd, offsets.BMonthBegin
        rules = [pd.DateOffset(months=months), *(end(months) for end in ends), plain]
        if dates.is_month_end.all():
            return offsets.MonthEnd(months)
    recent = dates[-100:].tz_localize(None).normalize()

    def fit(rule: Any) -> float:
        grid = pd.date_range(end=recent[-1], periods=len(recent), freq=rule)
        own, given = (set(x[x >= max(grid[0], recent[0])]) for x in (recent, grid))
        return len(own & given) / len(own | given)

    best = max(rules, key=fit)
    # Clock times that jitter have no exact rule.
    return best if fit(best) > 0.5 else plain if len(set(dates[-100:].time)) > 1 else None


def _same_instants(a: Times, b: Times) -> bool:
    return np.array_equal(to_numbers(a.values), to_numbers(b.values), equal_nan=True)
