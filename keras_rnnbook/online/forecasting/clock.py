"""Places a feed's rows on time steps, from call to call. No row's step depends on a later row."""

import re
from collections.abc import Hashable, Sequence
from datetime import datetime, timedelta, timezone
from typing import NamedTuple, TypeAlias

import numpy as np

from keras_rnnbook._types import Config
from keras_rnnbook.data import calendar, steps
from keras_rnnbook.data.steps import GapLocator, Spacing
from keras_rnnbook.data.times import BY_POSITION, Index, Times, make_index, parse_times, to_numbers
from keras_rnnbook.online.forecasting import seasons

# A time in a form that the labels of a feed compare with.
TimeLabel: TypeAlias = str | int | float | datetime | timedelta

# Text sorts by time if it runs from the year down, in fields of fixed width, with no local offset.
_SORTS_BY_TIME = re.compile(r"\d{4}([-/.]\d\d){1,2}([T ]\d\d(:\d\d){0,2}(\.\d+)?)?(Z|\+00:?00)?")
_KEPT_TIMES = 32  # The step is also estimated from the first so many, and then stays.
_MAX_GAP = 100_000  # time steps
_DAYS_BEFORE_WEEKEND = 4  # Monday to Thursday
_TYPE_BY_DTYPE_KIND = {"M": "dates", "m": "durations", "f": "numbers"}

# For each key in a stored file, the field of `Clock` that it holds.
_JSON_KEYS = {
    "dated": "in_seconds",
    "times": "recent_times",
    "rows": "row_count",
    "step": "step",
    "late": "lateness",
    "left_out": "last_was_left_out",
    "weekend": "weekend_worked",
    "label": "last_label",
    "labels": "undecided_labels",
    "spellings": "formats",
    "name": "name",
    "kind": "time_type",
    "zone": "zone",
}


class Clock(NamedTuple):
    """What a forecaster remembers of its feed's times.

    Attributes:
        in_seconds: Whether the times are dates or durations, and not plain numbers.
        recent_times: The latest ones, as numbers.
        row_count: How many rows have had a time.
        step: The length of a time step, once two rows have come.
        lateness: How far the latest row was past its time step, in time steps.
        last_was_left_out: Whether the latest row came too early for a time step of its own.
        weekend_worked: Whether a Friday, a Saturday and a Sunday have had a row.
        last_label: The latest time, as it was written.
        undecided_labels: The latest labels, as long as they can be read in several ways.
        formats: Those in which the labels can be read.
        name: That of the index or the column that holds the times.
        time_type: "dates", "periods", "durations", "numbers" or "integers".
        zone: The name of the dates' zone, or its offset in seconds. For periods, their frequency.
    """

    in_seconds: bool
    recent_times: list[float]
    row_count: int = 0
    step: float | None = None
    lateness: float = 0.0
    last_was_left_out: bool = False
    weekend_worked: tuple[bool, ...] = (False, False, False)
    last_label: str | int | float | None = None
    undecided_labels: tuple[str, ...] = ()
    formats: tuple[str, ...] = ()
    name: Hashable = None
    time_type: str = "dates"
    zone: str | float | None = None

    def to_json(self) -> Config:
        """Return what a file's header holds of the clock."""
        return {key: getattr(self, field) for key, field in _JSON_KEYS.items()}

    @classmethod
    def from_json(cls, stored: Config) -> "Clock":
        """Return the clock for which `to_json` gave this."""
        return cls(**{field: stored[key] for key, field in _JSON_KEYS.items()})

    @property
    def last_time(self) -> TimeLabel | None:
        """The latest label, or a `Timestamp` for text that does not sort by time."""
        if not isinstance(self.last_label, str) or not self.formats:
            return self.last_label
        if list(self.formats) == ["year first"] and _SORTS_BY_TIME.fullmatch(self.last_label):
            return self.last_label
        return self.to_index(self.recent_times)[-1]

    def to_index(self, times: Sequence[float] | np.ndarray) -> Index:
        """Return numbers such as the `recent_times` as times of the feed's type."""
        import pandas as pd

        if not self.in_seconds:
            dtype = int if self.time_type == "integers" else float
            return make_index(np.array(times, dtype), self.name)
        microseconds = np.round(np.multiply(times, 1e6)).astype("int64")
        if self.time_type == "durations":
            return make_index(microseconds.astype("timedelta64[us]"), self.name)
        dates = pd.DatetimeIndex(microseconds.astype("datetime64[us]"), name=self.name)
        if self.zone is None or self.time_type == "periods":
            return dates
        zone = self.zone if isinstance(self.zone, str) else timezone(timedelta(seconds=self.zone))
        return dates.tz_localize("UTC").tz_convert(zone)

    def count_steps(self, dates: Index) -> np.ndarray:
        """Return the time steps from each of some other dates to the next."""
        gaps = np.diff(to_numbers(dates))
        step = self.step or steps.usual_step(gaps)
        gaps_in_steps = gaps / step
        if steps.is_daily(dates, step):
            worked = np.any([*steps.weekend_days(dates), self.weekend_worked], axis=0)
            gaps_in_steps -= steps.days_off(dates, worked)
        return steps.round_to_steps(gaps_in_steps)[0]

    def next_labels(self, count: int) -> Index:
        """Return the labels of the coming time steps, or None while the step is unknown."""
        step = self.step or 0
        last = self.recent_times[-1]
        if self.last_was_left_out:  # The time steps go on from that of the row before.
            last -= self.lateness * step
        earlier = [time for time in self.recent_times if time < last - step / 4]
        values = self.to_index([*earlier, last])

        past = Times(values, values, tuple(self.formats))
        if self.undecided_labels:
            labels = make_index(self.undecided_labels)
            parsed = parse_times(labels, self.formats)
            past = past._replace(labels=labels, ambiguous=bool(parsed and parsed.ambiguous))
        if self.time_type == "periods":
            past = past._replace(labels=values.to_period(self.zone))

        spacing = None
        if self.step:
            is_daily = steps.is_daily(values, self.step)
            has_days_off = is_daily and steps.days_off(values, self.weekend_worked).any()
            spacing = Spacing(self.step, past.unit, gapless=not has_days_off)
        return calendar.next_labels(past, count, spacing)


class Placement(NamedTuple):
    """Where the rows of one call stand.

    Attributes:
        step_counts: For each row, the time steps since the row before, or zero if it is left out.
        calendar_seasons: For each row, the seasons that the length of a step suggests.
        clock: The clock after these rows.
        messages: What to warn of.
    """

    step_counts: np.ndarray
    calendar_seasons: list[list[int]]
    clock: Clock | None
    messages: list[str]


class _Gaps(NamedTuple):
    """The gaps between some times, each as things were known at its end."""

    in_steps: np.ndarray  # its length in time steps, without any days off
    step: np.ndarray  # the estimated length of a time step
    weekend_worked: np.ndarray  # (gaps, 3)

    def take_last(self, count: int) -> "_Gaps":
        return _Gaps(*(x[len(x) - count :] for x in self))


def place_rows(clock: Clock | None, times: Times, values: np.ndarray) -> Placement:
    """Place the rows of a call on time steps, or refuse them if they do not follow those before.

    Args:
        clock: That after the calls before, or None in the first with times.
        times: Those of the rows.
        values: The rows, `(rows, channels)`, by which blank lines are recognised.
    """
    if clock is None:
        clock = Clock(in_seconds=times.unit == "seconds", recent_times=[])
    clock, times = _parse_with_earlier_labels(clock, times)
    rows = steps.rows_with_times("rows", times, values)
    step_counts = np.zeros(len(values), int)
    calendar_seasons: list[list[int]] = [[]] * len(values)
    if not len(rows):
        return Placement(step_counts, calendar_seasons, clock, [])
    row_times = times.take(rows)
    clock = _note_format(clock, row_times)
    all_times = np.r_[clock.recent_times, to_numbers(row_times.values)]

    # These checks also look at the gaps between the times that were kept.
    all_rows = np.r_[np.arange(-len(clock.recent_times), 0), rows]
    locator = GapLocator(times, all_rows[1:])
    advice = f"Take the rows after `last_time`, {clock.last_label}. " if clock.recent_times else ""
    steps.check_order("rows", np.diff(all_times), locator, advice)
    gaps = _measure_gaps(clock, all_times)
    steps.check_rate("rows", gaps.in_steps, locator)

    # From here on, only the gaps that end in this call matter.
    ends = rows if clock.recent_times else rows[1:]
    locator = GapLocator(times, ends)
    gaps = gaps.take_last(len(ends))
    _check_gap_lengths(gaps.in_steps, locator)
    step_counts[rows[0]] = 1  # for the feed's first row, which ends no gap
    step_counts[ends], lateness = steps.round_to_steps(gaps.in_steps, clock.lateness)

    if clock.in_seconds:
        days_worked = _DAYS_BEFORE_WEEKEND + gaps.weekend_worked.sum(axis=1)
        days_per_week = np.where(steps.is_daily(row_times.values, gaps.step), days_worked, 7)
        for row, step, days in zip(ends, gaps.step, days_per_week, strict=True):
            calendar_seasons[row] = seasons.calendar_seasons(step, days)
    if len(ends):
        weekend_worked = tuple(gaps.weekend_worked[-1].tolist())
        clock = clock._replace(step=float(gaps.step[-1]), weekend_worked=weekend_worked)
    clock = clock._replace(
        recent_times=all_times[-_KEPT_TIMES:].tolist(),
        row_count=clock.row_count + len(rows),
        lateness=lateness,
        last_was_left_out=not step_counts[rows[-1]],
        last_label=_last_label(row_times),
    )
    messages = steps.describe_irregular_rows("rows", step_counts[ends], locator)
    return Placement(step_counts, calendar_seasons, clock, messages)


def _measure_gaps(clock: Clock, times: np.ndarray) -> _Gaps:
    """Measure the gaps between the clock's recent times and the new ones that follow them."""
    lengths = np.diff(times)
    step = np.full(len(lengths), clock.step or np.nan)
    if clock.row_count < _KEPT_TIMES:
        first_new_gap = max(len(clock.recent_times) - 1, 0)
        for gap in range(first_new_gap, min(len(lengths), _KEPT_TIMES - 1)):
            step[gap:] = steps.usual_step(lengths[: gap + 1])
    in_steps = lengths / step

    dates = clock.to_index(times)
    weekend_worked = np.tile(clock.weekend_worked, (len(lengths), 1))
    is_daily = steps.is_daily(dates, step)
    if is_daily.any():
        weekend_worked |= np.logical_or.accumulate(steps.weekend_days(dates))[1:]
        in_steps -= is_daily * steps.days_off(dates, weekend_worked)
    return _Gaps(in_steps, step, weekend_worked)


def _parse_with_earlier_labels(clock: Clock, times: Times) -> tuple[Clock, Times]:
    """Parse the new labels with the earlier ones, as either may show that the day is first."""
    if not times.formats or not clock.formats:
        return clock, times
    earlier = list(clock.undecided_labels) if times.labels.inferred_type == "string" else []
    labels = make_index([*earlier, *times.labels], times.labels.name)
    together = parse_times(labels, clock.formats) or times
    if earlier:
        clock = clock._replace(recent_times=to_numbers(together.values[: len(earlier)]).tolist())
    return clock, together.take(slice(len(earlier), None))


def _note_format(clock: Clock, times: Times) -> Clock:
    """Return the clock with how these times are written, so that forecasts are labelled alike."""
    import pandas as pd

    if clock.in_seconds != (times.unit == "seconds"):
        raise ValueError(
            f"Expected times like those of the rows before, such as {clock.last_label!r}. Received "
            f"{times.labels[0]!r}. Keep to one kind, or {BY_POSITION}"
        )
    values = times.values
    time_type = _TYPE_BY_DTYPE_KIND.get(values.dtype.kind, "integers")
    zone = None
    if isinstance(times.labels, pd.PeriodIndex):
        time_type = "periods"
        zone = times.labels.freqstr
    elif time_type == "dates" and values.tz is not None:
        zone_name = getattr(values.tz, "key", None) or getattr(values.tz, "zone", None)
        zone = zone_name or values[-1].utcoffset().total_seconds()

    undecided_labels: tuple[str, ...] = ()
    # A clock time needs the labels before it to tell its day.
    if len(times.formats) > 1 or times.formats == ("clock",):
        new_labels = map(str, times.labels[-_KEPT_TIMES:])
        undecided_labels = (*clock.undecided_labels, *new_labels)[-_KEPT_TIMES:]
    return clock._replace(
        undecided_labels=undecided_labels,
        formats=times.formats,
        name=values.name if isinstance(values.name, str | int) else None,
        time_type=time_type,
        zone=zone,
    )


def _last_label(times: Times) -> str | int | float:
    """Return the last label as a number, or as text that sorts by time."""
    label = times.labels[-1]
    if isinstance(label, int | float | np.number):
        return np.asarray(label).item()
    if isinstance(label, str) and times.formats == ("year first",):
        return label
    return str(times.values[-1])


def _check_gap_lengths(gaps_in_steps: np.ndarray, locator: GapLocator) -> None:
    is_too_long = gaps_in_steps > _MAX_GAP
    if is_too_long.any():
        gap = int(is_too_long.argmax())
        raise ValueError(
            f"Expected at most {_MAX_GAP:,} steps from a row to the next. Received "
            f"{gaps_in_steps[gap]:,.0f} before {locator.describe(gap)}. Correct its time, or "
            "start a new forecaster."
        )
