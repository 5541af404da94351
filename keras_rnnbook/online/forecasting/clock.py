"""Places a feed's rows on time steps, from call to call. No row's step depends on a later row."""

from datetime import timedelta, timezone
from typing import Any, NamedTuple

import numpy as np

from keras_rnnbook.data import calendar, steps
from keras_rnnbook.data.steps import GapLocator, Spacing
from keras_rnnbook.data.times import BY_POSITION, Index, Times, make_index, parse_times, to_numbers
from keras_rnnbook.online.forecasting import seasons

_KEPT = 32  # times. The step is estimated from the first so many, and then stays.
_LONGEST_GAP = 100_000  # steps


class Clock(NamedTuple):
    """It is stored as JSON."""

    dated: bool  # whether the times are dates or durations, in seconds, or else plain numbers
    times: list[float]  # the latest
    rows: int = 0
    step: float | None = None
    late: float = 0.0  # how far the latest row was past its step, in steps
    left_out: bool = False  # whether it came too early for a step of its own
    # Whether a Friday, a Saturday and a Sunday have had a row.
    weekend: tuple[bool, ...] = (False, False, False)
    # How the times were written.
    label: Any = None  # the last
    labels: tuple[Any, ...] = ()  # the latest, while they can be read in several ways
    spellings: tuple[str, ...] = ()
    name: Any = None
    kind: str = "dates"  # or "durations", "numbers", "integers", or "periods" of a `zone`
    zone: str | float | None = None  # its name, or the offset from UTC in seconds

    @property
    def last_time(self) -> Any:
        """Text that does not begin with the year does not sort, so a `Timestamp` stands for it."""
        is_text = isinstance(self.label, str) and self.spellings
        sorts = not is_text or list(self.spellings) == ["year first"]
        return self.label if sorts else self.to_index(self.times)[-1]

    def to_index(self, times: Any) -> Index:
        """From numbers such as its `times`."""
        import pandas as pd

        if not self.dated:
            return make_index(np.array(times, int if self.kind == "integers" else float), self.name)
        microseconds = np.round(np.multiply(times, 1e6)).astype("int64")
        if self.kind == "durations":
            return make_index(microseconds.astype("timedelta64[us]"), self.name)
        dates = pd.DatetimeIndex(microseconds.astype("datetime64[us]"), name=self.name)
        if self.zone is None or self.kind == "periods":
            return dates
        zone = self.zone if isinstance(self.zone, str) else timezone(timedelta(seconds=self.zone))
        return dates.tz_localize("UTC").tz_convert(zone)

    def counts(self, dates: Index) -> np.ndarray:
        """The steps from each of some other dates to the next."""
        gaps = np.diff(to_numbers(dates))
        step = self.step or steps.usual_step(gaps)
        ratios = gaps / step
        if steps.is_daily(dates, step):
            had = np.any([*steps.weekend_days(dates), self.weekend], axis=0)
            ratios -= steps.days_off(dates, had)
        return steps.whole_steps(ratios)[0]

    def labels_after(self, count: int) -> Index:
        """Those of the coming steps, or None while the step is unknown."""
        # A row that came too early got no step, so the steps go on from the one before.
        step = self.step or 0
        last = self.times[-1] - self.left_out * self.late * step
        values = self.to_index([*(time for time in self.times if time < last - step / 4), last])
        past = Times(values, values, tuple(self.spellings))
        if self.labels:
            written = parse_times(make_index(self.labels), self.spellings)
            past = past._replace(ambiguous=bool(written and written.ambiguous))
            past = past._replace(labels=make_index(self.labels))
        if self.kind == "periods":
            past = past._replace(labels=values.to_period(self.zone))
        spacing = None
        if self.step:
            daily = steps.is_daily(values, self.step)
            pauses = daily and steps.days_off(values, self.weekend).any()
            spacing = Spacing(self.step, past.unit, not pauses)
        return calendar.next_labels(past, count, spacing)


class Placed(NamedTuple):
    counts: np.ndarray  # for each row, the steps since the row before; zero if it is left out
    calendars: list[list[int]]  # for each row, the seasons that the step suggests
    clock: Clock | None
    notes: list[str]


class _Gaps(NamedTuple):
    """For each gap between the kept times and the new ones, as things were known at its end."""

    ratios: np.ndarray  # its length in steps, without any days off
    step: np.ndarray
    weekend: np.ndarray  # (gaps, 3)

    def last(self, count: int) -> "_Gaps":
        return _Gaps(*(x[len(x) - count :] for x in self))


def place(clock: Clock | None, times: Times, values: np.ndarray) -> Placed:
    """Refuses rows that do not go on from those before."""
    clock, times = _reread(clock or Clock(times.unit == "seconds", []), times)
    rows = steps.rows_with_times("rows", times, values)
    counts, calendars = np.zeros(len(values), int), [list[int]()] * len(values)
    if not len(rows):
        return Placed(counts, calendars, clock, [])
    clock, timed = _written_as(clock, times.take(rows)), times.take(rows)
    joined = np.r_[clock.times, to_numbers(timed.values)]
    # The checks also look at the gaps between the times that were kept.
    places = GapLocator(times, np.r_[np.arange(-len(clock.times), 0), rows][1:])
    advice = f"Take the rows after `last_time`, {clock.label}. " if clock.times else ""
    steps.check_order("rows", np.diff(joined), places, advice)
    gaps = _measured(clock, joined)
    steps.check_rate("rows", gaps.ratios, places)

    places = GapLocator(times, rows if clock.times else rows[1:])
    gaps = gaps.last(len(places.rows))
    _check_gaps(gaps.ratios, places)
    counts[rows[0]] = 1
    counts[places.rows], late = steps.whole_steps(gaps.ratios, clock.late)
    if clock.dated:
        days = np.where(steps.is_daily(timed.values, gaps.step), 4 + gaps.weekend.sum(axis=1), 7)
        for row, step, days_a_week in zip(places.rows, gaps.step, days, strict=True):
            calendars[row] = seasons.of_calendar(step, days_a_week)
    if len(gaps.step):
        clock = clock._replace(step=float(gaps.step[-1]), weekend=tuple(gaps.weekend[-1].tolist()))
    clock = clock._replace(
        times=joined[-_KEPT:].tolist(),
        rows=clock.rows + len(rows),
        late=late,
        left_out=not counts[rows[-1]],
        label=_last_label(timed),
    )
    return Placed(
        counts, calendars, clock, steps.describe_irregular_rows("rows", counts[places.rows], places)
    )


def _measured(clock: Clock, times: np.ndarray) -> _Gaps:
    lengths, dates = np.diff(times), clock.to_index(times)
    step = np.full(len(lengths), clock.step or np.nan)
    if clock.rows < _KEPT:
        for gap in range(max(len(clock.times) - 1, 0), min(len(lengths), _KEPT - 1)):
            step[gap:] = steps.usual_step(lengths[: gap + 1])
    ratios, weekend = lengths / step, np.tile(clock.weekend, (len(lengths), 1))
    if (daily := steps.is_daily(dates, step)).any():
        weekend |= np.logical_or.accumulate(steps.weekend_days(dates))[1:]
        ratios -= daily * steps.days_off(dates, weekend)
    return _Gaps(ratios, step, weekend)


def _reread(clock: Clock, times: Times) -> tuple[Clock, Times]:
    """Later labels can show that the day comes first in earlier ones, and the other way round."""
    if not times.spellings or not clock.spellings:
        return clock, times
    earlier = list(clock.labels) if times.labels.inferred_type == "string" else []
    both = (
        parse_times(make_index([*earlier, *times.labels], times.labels.name), clock.spellings)
        or times
    )
    if earlier:
        clock = clock._replace(times=to_numbers(both.values[: len(earlier)]).tolist())
    return clock, both.take(slice(len(earlier), None))


def _written_as(clock: Clock, times: Times) -> Clock:
    import pandas as pd

    values, zone = times.values, None
    if clock.dated != (times.unit == "seconds"):
        raise ValueError(
            f"Expected times like those of the rows before, such as {clock.label!r}. Received "
            f"{times.labels[0]!r}. Keep to one kind, or {BY_POSITION}"
        )
    kind = {"M": "dates", "m": "durations", "f": "numbers"}.get(values.dtype.kind, "integers")
    if isinstance(times.labels, pd.PeriodIndex):
        kind, zone = "periods", times.labels.freqstr
    elif kind == "dates" and values.tz is not None:
        name = getattr(values.tz, "key", None) or getattr(values.tz, "zone", None)
        zone = name or values[-1].utcoffset().total_seconds()
    undecided = len(times.spellings) > 1 or times.spellings == ("clock",)
    labels = (*clock.labels, *map(str, times.labels[-_KEPT:]))[-_KEPT:] if undecided else ()
    name = values.name if isinstance(values.name, str | int) else None
    return clock._replace(labels=labels, spellings=times.spellings, name=name, kind=kind, zone=zone)


def _last_label(times: Times) -> Any:
    """In a form that the feed's labels compare with, unless they are text that does not sort."""
    label = times.labels[-1]
    if isinstance(label, int | float | np.number):
        return np.asarray(label).item()
    sorts = isinstance(label, str) and times.spellings == ("year first",)
    return label if sorts else str(times.values[-1])


def _check_gaps(ratios: np.ndarray, places: GapLocator) -> None:
    if (long := ratios > _LONGEST_GAP).any():
        raise ValueError(
            f"Expected at most {_LONGEST_GAP:,} steps from a row to the next. Received "
            f"{ratios[long][0]:,.0f} before {places.of(int(long.argmax()))}. Correct its time, or "
            "start a new forecaster."
        )
