"""Finds the times among a frame's columns."""

import re
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np

from keras_rnnbook.data.times import Times, are_years, make_index, parse_times, time_gaps

_NAMES = re.compile(r"time|date|epoch|year|week|_at$|^(ts?|month|day)$", re.IGNORECASE)
# Plain numbers need a clearer name, such as "Time (s)". "T" is a temperature.
_PLAIN_NAMES = re.compile(r"(t|ts|(?i:time(stamp)?|seconds))([\W_]+(?i:[mun]?s|sec|min|h)\W*)?")
_SURE_NAMES = ("date", "datetime", "timestamp")  # Any numbers there are times.
_PARTS = ("year", "month", "day", "hour", "minute", "second")


class TimeColumns(NamedTuple):
    times: Times
    columns: list[Any]
    calendar: bool = False  # whether they are numbers, such as a month, that may also be inputs


def find(frame: nw.DataFrame[Any], channels: Sequence[str] | None) -> TimeColumns | None:
    """Those that move on from row to row. `channels` names the columns that earlier rows had."""
    others = [x for x in frame.iter_columns() if str(x.name) not in (channels or ())]
    found = {}
    for column in others:
        numeric, name = column.dtype.is_numeric(), str(column.name)
        if numeric and not (
            frame.shape[1] > 1 and (_NAMES.search(name) or _PLAIN_NAMES.fullmatch(name))
        ):
            continue
        times = parse_times(make_index(column.to_list(), column.name))
        if times and (times.unit == "seconds" or _counts_time(times, name, channels is not None)):
            found[column.name] = times
    dates = [times for times in found.values() if times.values.dtype.kind == "M"]
    clocks = [times for times in found.values() if times.values.dtype.kind == "m"]
    if len(dates) == len(clocks) == 1 and not _moves_on(dates[0], alone=False):
        return _date_and_clock(dates[0], clocks[0])
    moving = {key: times for key, times in found.items() if _moves_on(times, alone=True)}
    dated = {key: times for key, times in moving.items() if times.unit == "seconds"}
    if not dated and (assembled := _from_parts(others)):
        return assembled
    if len(chosen := dated or moving) != 1:
        return None
    ((key, times),) = chosen.items()
    return TimeColumns(times, [key], are_years(times.values))


def _counts_time(times: Times, name: str, alone: bool) -> bool:
    """Whether plain numbers are a spreadsheet's dates, years, or the even times of a log."""
    if name.lower() in _SURE_NAMES or (_NAMES.search(name) and are_years(times.values)):
        return True
    found = abs(time_gaps(times.values))
    even = (
        np.mean(abs(found - np.median(found)) < np.median(found) / 4) > 0.5 if len(found) else alone
    )
    return bool(_PLAIN_NAMES.fullmatch(name) and even)


def _date_and_clock(date: Times, clock: Times) -> TimeColumns | None:
    days = (label.date() if isinstance(label, datetime) else label for label in date.labels)
    text = [f"{day} {time}" for day, time in zip(days, clock.labels, strict=True)]
    both = parse_times(make_index(text, date.labels.name))
    return both and TimeColumns(both, [date.labels.name, clock.labels.name])


def _from_parts(columns: Sequence[nw.Series[Any]]) -> TimeColumns | None:
    import pandas as pd

    parts = {str(x.name).lower(): x for x in columns if str(x.name).lower() in _PARTS}
    if not {"year", "month"} <= parts.keys():
        return None
    table = pd.DataFrame({"day": 1} | {part: x.to_list() for part, x in parts.items()})
    dates = pd.DatetimeIndex(pd.to_datetime(table, errors="coerce"), name="date")
    if not (dates.notna().mean() > 0.5 and _moves_on(times := Times(dates, dates), alone=True)):
        return None
    return TimeColumns(times, [x.name for x in parts.values()], calendar=True)


def _moves_on(times: Times, alone: bool) -> bool:
    """`alone` is the answer for a single row."""
    found = time_gaps(times.values)
    return bool(np.mean(found != 0) > 0.5) if len(found) else alone
