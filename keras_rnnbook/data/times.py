"""Reads the labels of a table's rows as times, whatever library the table is from.

pandas parses them, and is imported on use.
"""

import re
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

Index: TypeAlias = "pd.Index"
BY_POSITION = "pass `.to_numpy()` to take each row as one step."  # ends several messages
DAY = 86_400  # seconds

_SAMPLED_LABELS = 1000  # which decide between formats
_JUMP_FACTOR = 10  # A day that is read as a month makes a gap about thirty times as long.
_YEAR_RANGE = 1500, 2200
_EPOCH_RANGE = 1e8, 5e9  # seconds, from 1973 to 2128
_UNITS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_ISO_WEEK = "%G%V"
_FORMAT_BY_DIGITS = {6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_DIGIT_FORMATS = (*_FORMAT_BY_DIGITS.values(), _ISO_WEEK)

# The arguments of `pd.to_datetime` for each format. Stored forecasters hold these names.
_PARSER_OPTIONS: dict[str, dict[str, Any]] = {
    "month first": {"format": "mixed"},
    "day first": {"format": "mixed", "dayfirst": True},
    "year first": {"format": "mixed", "yearfirst": True},
    "clock": {"format": "mixed"},
    _ISO_WEEK: {"format": "%G%V%u"},
    "%b-%y": {"format": "%b-%y"},
    **{digits: {"format": digits} for digits in _FORMAT_BY_DIGITS.values()},
    **{unit: {"unit": unit} for unit in _UNITS_PER_SECOND},
}


class Times(NamedTuple):
    """The labels of some rows, and the times that they stand for.

    Attributes:
        labels: As the table has them.
        values: Dates, durations or numbers, with NaT or NaN for a label that is no time.
        formats: Those that suit the labels best, of which the first was used.
        ambiguous: Whether those formats give different dates.
        row_numbers: Whether the labels may only count the rows.
    """

    labels: Index
    values: Index
    formats: tuple[str, ...] = ()
    ambiguous: bool = False
    row_numbers: bool = False

    @property
    def unit(self) -> Literal["seconds", "rows", "labels"]:
        """That of the gaps between the times. Dates and durations are in seconds."""
        if self.values.dtype.kind in "mM":
            return "seconds"
        return "rows" if self.row_numbers else "labels"

    def take(self, rows: slice | np.ndarray) -> "Times":
        """Return the times of these rows."""
        return self._replace(labels=self.labels[rows], values=self.values[rows])

    def describe(self, row: int) -> str:
        """Name a row in a message."""
        return f"row {row} ({self.labels[row]})"

    def check_unambiguous(self) -> None:
        """Refuse dates that can be read in several ways."""
        if self.ambiguous:
            raise ValueError(
                f"Expected dates that can be read in one way. Received {self.labels[-1]!r}, which "
                f"may be {' or '.join(self.formats)}. Parse them with "
                "`pd.to_datetime(..., format=...)`."
            )


def make_index(labels: Sequence[Any] | np.ndarray, name: Hashable = None) -> Index:
    """Return a pandas index of these labels."""
    import pandas as pd

    return pd.Index(labels, name=name)


def parse_times(labels: Index, earlier_formats: Sequence[str] = ()) -> Times | None:
    """Return the times that the labels stand for, or None if they are no times.

    Args:
        labels: An index, which may have several levels.
        earlier_formats: Those that suited the labels before these, which are preferred.
    """
    import pandas as pd

    if labels.nlevels > 1:
        return _parse_levels(labels, earlier_formats)
    if isinstance(labels, pd.PeriodIndex):
        return Times(labels, labels.to_timestamp())
    if isinstance(labels, pd.DatetimeIndex):
        return Times(labels, labels)
    inferred_type = pd.api.types.infer_dtype(labels, skipna=True)
    if labels.dtype.kind == "m" or inferred_type == "timedelta":
        return Times(labels, pd.TimedeltaIndex(list(labels), name=labels.name))
    if inferred_type == "boolean" or not len(labels):
        return None
    if labels.dtype.kind == "M" or inferred_type in ("date", "datetime"):
        return Times(labels, _parse_as(labels, "year first"))
    numbers = pd.to_numeric(labels, errors="coerce")
    if pd.notna(numbers).mean() > 0.5:
        return _parse_numbers(labels, pd.Index(numbers), earlier_formats)
    return _parse_text(labels, earlier_formats)


def to_numbers(values: Index) -> np.ndarray:
    """Return times as floats, in seconds for dates and durations. A date without a zone is UTC."""
    if values.dtype.kind not in "mM":
        return values.to_numpy(float, na_value=np.nan)
    return np.where(values.isna(), np.nan, values.asi8 / _UNITS_PER_SECOND[values.unit])


def time_gaps(values: Index) -> np.ndarray:
    """Return the gap from each time to the next, in the units of `to_numbers`."""
    values = values.dropna()
    if values.dtype.kind == "M":  # Subtracting dates first keeps their last digits.
        return to_numbers(values[1:] - values[:-1])
    return np.diff(to_numbers(values))


def restore_numeric_format(values: Index, formats: Sequence[str]) -> Index:
    """Return dates as numbers again, if the first of the formats says that they came so."""
    if not formats:
        return values
    if formats[0] in _DIGIT_FORMATS:
        return values.strftime(formats[0]).astype("int64")
    if formats[0] in _UNITS_PER_SECOND:
        per_second = _UNITS_PER_SECOND[formats[0]]
        whole, nanoseconds = np.divmod(values.as_unit("ns").asi8, 10**9 // per_second)
        fractions = nanoseconds * per_second / 1e9
        return make_index(whole + fractions if nanoseconds.any() else whole, values.name)
    return values


def are_years(values: Index) -> bool:
    """Return whether these are plain numbers that all look like years."""
    if values.dtype.kind not in "iuf":
        return False
    numbers = to_numbers(values)
    return bool(_YEAR_RANGE[0] <= np.nanmin(numbers) <= np.nanmax(numbers) <= _YEAR_RANGE[1])


def _parse_levels(labels: Index, earlier_formats: Sequence[str]) -> Times | None:
    """Return the dates of an index with several levels, if exactly one of those has any."""
    dated_levels = []
    for level in range(labels.nlevels):
        times = parse_times(labels.get_level_values(level), earlier_formats)
        if times and times.unit == "seconds":
            dated_levels.append(times)
    return dated_levels[0] if len(dated_levels) == 1 else None


def _parse_numbers(labels: Index, numbers: Index, earlier_formats: Sequence[str]) -> Times:
    formats = _prefer_earlier(_formats_for_numbers(numbers), earlier_formats)
    dates = _parse_most_evenly(labels, numbers, formats)
    if dates:
        return dates
    are_unnamed_integers = numbers.dtype.kind in "iu" and labels.name is None
    return Times(labels, numbers, row_numbers=are_unnamed_integers and not are_years(numbers))


def _parse_text(labels: Index, earlier_formats: Sequence[str]) -> Times | None:
    import pandas as pd

    text = labels.astype(object).astype(str).str.strip()
    if text.str.fullmatch(r"\d{4}-?Q\d").all():
        return Times(labels, pd.PeriodIndex(text, freq="Q").to_timestamp(), ("year first",))
    middle_label = str(text[(len(text) - 1) // 2])
    formats = _prefer_earlier(_formats_for_text(middle_label), earlier_formats)
    return _parse_most_evenly(labels, text, formats)


def _formats_for_numbers(numbers: Index) -> list[str]:
    """Return the formats in which numbers may be dates: digits such as 20260131, or an epoch's."""
    median = np.nanmedian(to_numbers(numbers))
    present = numbers.dropna()
    digits = f"{median:.0f}"
    may_be_digits = (
        np.all(to_numbers(present) % 1 == 0)
        and len(digits) in _FORMAT_BY_DIGITS
        and _YEAR_RANGE[0] <= int(digits[:4]) <= _YEAR_RANGE[1]
    )
    if may_be_digits:
        candidates = [_FORMAT_BY_DIGITS[len(digits)]]
        if candidates == ["%Y%m"]:
            candidates.append(_ISO_WEEK)
        for candidate in candidates:
            if _parse_as(present, candidate).notna().all():
                return [candidate]
    return [
        unit
        for unit, per_second in _UNITS_PER_SECOND.items()
        if _EPOCH_RANGE[0] < median / per_second < _EPOCH_RANGE[1]
    ]


def _formats_for_text(label: str) -> list[str]:
    """Return the formats in which labels like this one may be times."""
    if re.match(r"\d{4}", label):
        return ["year first"]
    if re.fullmatch(r"\d\d?:[\d:.]+( ?[AaPp][Mm])?", label):  # 10:00:00
        return ["clock"]
    if re.fullmatch(r"[A-Za-z]{3}-\d\d", label):  # Jan-26
        return ["%b-%y"]
    if re.match(r"\d\d?\W\w+\W\d\d(\s|$)", label):  # 31.01.26
        return ["month first", "day first", "year first"]
    if re.search(r"\d{4}|\d:\d", label):  # anything else with a year or a clock time
        return ["month first", "day first"]
    return []


def _prefer_earlier(possible: Sequence[str], earlier: Sequence[str]) -> Sequence[str]:
    """Return the earlier formats that are still possible, or else all that are."""
    return [name for name in earlier if name in possible] or possible


class _Unevenness(NamedTuple):
    """How badly a format suits some labels. The first field weighs most."""

    unparsed: int
    out_of_order: int
    jumps: int


def _parse_most_evenly(labels: Index, given: Index, formats: Sequence[str]) -> Times | None:
    """Parse `given`, the labels as text or numbers, in the format that spaces them most evenly."""
    if not formats:
        return None
    sample = given[:: len(given) // _SAMPLED_LABELS + 1]
    parsed = {name: _parse_as(sample, name) for name in formats}
    unevenness = {}
    usual_gaps = {}
    for name, dates in parsed.items():
        unevenness[name], usual_gaps[name] = _measure_unevenness(dates)
    least = min(unevenness.values())
    best_formats = [name for name in formats if unevenness[name] == least]
    best_formats.sort(key=usual_gaps.__getitem__)

    best = best_formats[0]
    values = parsed[best] if len(sample) == len(given) else _parse_as(given, best)
    if values.notna().mean() < 0.5:
        return None
    ambiguous = not all(parsed[name].equals(parsed[best]) for name in best_formats)
    return Times(labels, values, tuple(best_formats), ambiguous)


def _measure_unevenness(dates: Index) -> tuple[_Unevenness, float]:
    """Return how uneven the dates are, and their median gap."""
    gaps = time_gaps(dates)
    usual_gap = float(np.sort(abs(gaps))[(len(gaps) - 1) // 2]) if len(gaps) else 0.0
    unevenness = _Unevenness(
        unparsed=int(dates.isna().sum()),
        out_of_order=int(min(np.sum(gaps < 0), np.sum(gaps > 0))),
        jumps=int(np.sum(abs(gaps) > _JUMP_FACTOR * usual_gap)),
    )
    return unevenness, usual_gap


def _parse_as(given: Index, format_name: str) -> Index:
    """Return dates, or durations for clock times, with NaT where the format does not fit."""
    import pandas as pd

    if format_name in _DIGIT_FORMATS:
        given = given.astype("Int64").astype(str)
    if format_name == _ISO_WEEK:
        given = given + "1"  # A week is dated by its first day.
    if format_name in _UNITS_PER_SECOND and given.dtype.kind == "f":
        given = (given * (1e6 / _UNITS_PER_SECOND[format_name])).round()
        format_name = "us"  # A float holds no nanoseconds.
    options = _PARSER_OPTIONS[format_name] | {"errors": "coerce"}
    # They pass through UTC, as the offset in a text changes with summer time.
    dates = pd.DatetimeIndex(pd.to_datetime(list(given), utc=True, **options), name=given.name)
    if format_name == "clock":
        seconds = to_numbers(dates) % DAY
        seconds[dates.notna()] = np.unwrap(seconds[dates.notna()], period=DAY)
        return pd.to_timedelta(seconds.round(6), unit="s").rename(given.name)
    if dates.isna().all():
        return dates
    last_date = pd.to_datetime(given[dates.notna()][-1], **options)
    return dates.tz_convert(last_date.tzinfo)
