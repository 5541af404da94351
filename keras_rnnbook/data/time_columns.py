"""Finds the times among a frame's columns."""

import re
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np

from keras_rnnbook.data.times import Times, are_years, make_index, parse_times, time_gaps

# A column of numbers that can be read as dates or as years needs such a name.
_DATE_NAMES = re.compile(r"time|date|epoch|year|week|_at$|^(ts?|month|day)$", re.IGNORECASE)
# Plain numbers need a clearer name, such as "Time (s)". "T" is a temperature.
_ELAPSED_NAMES = re.compile(r"(t|ts|(?i:time(stamp)?|seconds))([\W_]+(?i:[mun]?s|sec|min|h)\W*)?")
_SURE_NAMES = ("date", "datetime", "timestamp")  # Any numbers there are times.
_DATE_PARTS = ("year", "month", "day", "hour", "minute", "second")


class TimeColumns(NamedTuple):
    """The columns that hold a frame's times.

    Attributes:
        times: What they hold, read together.
        names: Their names.
        may_be_inputs: Whether they are numbers, such as a month, that a model may also read.
    """

    times: Times
    names: list[Any]
    may_be_inputs: bool = False


def find_time_columns(
    frame: nw.DataFrame[Any], channels: Sequence[str] | None
) -> TimeColumns | None:
    """Return the columns whose times advance from row to row, or None if there is no clear choice.

    Args:
        frame: The table.
        channels: The names of the channels in earlier tables, which are not searched.
    """
    columns = [x for x in frame.iter_columns() if str(x.name) not in (channels or ())]
    candidates = {}
    for column in columns:
        name = str(column.name)
        has_time_name = _DATE_NAMES.search(name) or _ELAPSED_NAMES.fullmatch(name)
        if column.dtype.is_numeric() and not (has_time_name and frame.shape[1] > 1):
            continue
        times = parse_times(make_index(column.to_list(), column.name))
        if times and (times.unit == "seconds" or _are_times(times, name, channels is not None)):
            candidates[column.name] = times

    dates = [times for times in candidates.values() if times.values.dtype.kind == "M"]
    clock_times = [times for times in candidates.values() if times.values.dtype.kind == "m"]
    if len(dates) == len(clock_times) == 1 and not _advances(dates[0], if_single_row=False):
        return _join_date_and_clock(dates[0], clock_times[0])

    advancing = {key: x for key, x in candidates.items() if _advances(x, if_single_row=True)}
    in_seconds = {key: x for key, x in advancing.items() if x.unit == "seconds"}
    if not in_seconds:
        assembled = _assemble_date_parts(columns)
        if assembled:
            return assembled
    choices = in_seconds or advancing
    if len(choices) != 1:
        return None
    key, times = choices.popitem()
    return TimeColumns(times, [key], may_be_inputs=are_years(times.values))


def _are_times(numbers: Times, name: str, if_single_row: bool) -> bool:
    """Return whether plain numbers are a spreadsheet's dates, years, or the even times of a log."""
    if name.lower() in _SURE_NAMES or (_DATE_NAMES.search(name) and are_years(numbers.values)):
        return True
    if not _ELAPSED_NAMES.fullmatch(name):
        return False
    gaps = abs(time_gaps(numbers.values))
    if not len(gaps):
        return if_single_row
    usual_gap = np.median(gaps)
    return bool(np.mean(abs(gaps - usual_gap) < usual_gap / 4) > 0.5)


def _join_date_and_clock(dates: Times, clock_times: Times) -> TimeColumns | None:
    days = [label.date() if isinstance(label, datetime) else label for label in dates.labels]
    text = [f"{day} {time}" for day, time in zip(days, clock_times.labels, strict=True)]
    times = parse_times(make_index(text, dates.labels.name))
    return TimeColumns(times, [dates.labels.name, clock_times.labels.name]) if times else None


def _assemble_date_parts(columns: Sequence[nw.Series[Any]]) -> TimeColumns | None:
    """Return the dates in columns named `year`, `month` and so on, if there are such."""
    import pandas as pd

    parts = {str(x.name).lower(): x for x in columns if str(x.name).lower() in _DATE_PARTS}
    if "year" not in parts or "month" not in parts:
        return None
    table = pd.DataFrame({"day": 1} | {part: x.to_list() for part, x in parts.items()})
    dates = pd.DatetimeIndex(pd.to_datetime(table, errors="coerce"), name="date")
    times = Times(dates, dates)
    if not (dates.notna().mean() > 0.5 and _advances(times, if_single_row=True)):
        return None
    return TimeColumns(times, [x.name for x in parts.values()], may_be_inputs=True)


def _advances(times: Times, if_single_row: bool) -> bool:
    """Return whether most rows have another time than the row before."""
    gaps = time_gaps(times.values)
    return bool(np.mean(gaps != 0) > 0.5) if len(gaps) else if_single_row
