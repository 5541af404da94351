"""Reads the labels of a table's rows as times, whatever library the table is from.

pandas parses them, and is imported on use.
"""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

Index: TypeAlias = "pd.Index"
BY_POSITION = "pass `.to_numpy()` to take each row as one step."
DAY = 86_400
_SAMPLE = 1000  # labels, which decide between formats
_YEARS = 1500, 2200
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_EPOCH = 1e8, 5e9  # seconds, from 1973 to 2128
_DIGITS = {6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
# The arguments of `pd.to_datetime` for each spelling.
_SPELLINGS: dict[str, dict[str, Any]] = {
    "month first": {"format": "mixed"},
    "day first": {"format": "mixed", "dayfirst": True},
    "year first": {"format": "mixed", "yearfirst": True},
    "clock": {"format": "mixed"},
    "%G%V": {"format": "%G%V%u"},
    "%b-%y": {"format": "%b-%y"},
    **{form: {"format": form} for form in _DIGITS.values()},
    **{unit: {"unit": unit} for unit in _PER_SECOND},
}


class Times(NamedTuple):
    labels: Index  # as the table has them
    values: Index  # dates, durations or numbers, with NaT or NaN for a label that is none
    formats: tuple[str, ...] = ()  # those that suit the labels best; the first was used
    ambiguous: bool = False  # whether those give different dates
    row_numbers: bool = False  # whether the labels may only count the rows

    @property
    def unit(self) -> str:
        if self.values.dtype.kind in "mM":
            return "seconds"
        return "rows" if self.row_numbers else "labels"

    def take(self, rows: Any) -> "Times":
        return self._replace(labels=self.labels[rows], values=self.values[rows])

    def describe(self, row: int) -> str:
        return f"row {row} ({self.labels[row]})"

    def check_unambiguous(self) -> None:
        if self.ambiguous:
            raise ValueError(
                f"Expected dates that can be read in one way. Received {self.labels[-1]!r}, which "
                f"may be {' or '.join(self.formats)}. Parse them with "
                "`pd.to_datetime(..., format=...)`."
            )


def make_index(labels: Sequence[Any] | np.ndarray, name: Any = None) -> Index:
    import pandas as pd

    return pd.Index(labels, name=name)


def parse_times(labels: Index, formats: Sequence[str] = ()) -> Times | None:
    """None if the labels are no times. `formats` are those that earlier labels have left."""
    import pandas as pd

    if labels.nlevels > 1:
        levels = (parse_times(labels.get_level_values(i), formats) for i in range(labels.nlevels))
        dated = [times for times in levels if times and times.unit == "seconds"]
        return dated[0] if len(dated) == 1 else None
    if isinstance(labels, pd.PeriodIndex):
        return Times(labels, labels.to_timestamp())
    kind = pd.api.types.infer_dtype(labels, skipna=True)
    if isinstance(labels, pd.DatetimeIndex):
        return Times(labels, labels)
    if labels.dtype.kind == "m" or kind == "timedelta":
        return Times(labels, pd.TimedeltaIndex(list(labels), name=labels.name))
    if kind == "boolean" or not len(labels):
        return None
    if labels.dtype.kind == "M" or kind in ("date", "datetime"):
        return Times(labels, _dates(labels, "year first"))
    numbers = pd.to_numeric(labels, errors="coerce")
    if pd.notna(numbers).mean() > 0.5:
        return _parse_numbers(labels, pd.Index(numbers), formats)
    text = labels.astype(object).astype(str).str.strip()
    typical = str(text[(len(text) - 1) // 2])
    if text.str.fullmatch(r"\d{4}-?Q\d").all():
        return Times(labels, pd.PeriodIndex(text, freq="Q").to_timestamp(), ("year first",))
    return _most_even(labels, text, _narrowed(_spellings_of_text(typical), formats))


def to_numbers(values: Index) -> np.ndarray:
    """Dates and durations in seconds. A date without a zone counts as UTC."""
    if values.dtype.kind not in "mM":
        return values.to_numpy(float, na_value=np.nan)
    return np.where(values.isna(), np.nan, values.asi8 / _PER_SECOND[values.unit])


def time_gaps(values: Index) -> np.ndarray:
    """From each time to the next. Dates are subtracted first, which keeps their last digits."""
    values = values.dropna()
    return (
        to_numbers(values[1:] - values[:-1])
        if values.dtype.kind == "M"
        else np.diff(to_numbers(values))
    )


def restore_numeric_format(values: Index, formats: Sequence[str]) -> Index:
    """Dates as numbers again, if that is how they came."""
    spelling = formats[0] if formats else None
    if spelling in (*_DIGITS.values(), "%G%V"):
        return values.strftime(spelling).astype("int64")
    if spelling in _PER_SECOND:
        whole, rest = np.divmod(values.as_unit("ns").asi8, 10**9 // _PER_SECOND[spelling])
        fractions = rest * _PER_SECOND[spelling] / 1e9
        return make_index(whole + fractions if rest.any() else whole, values.name)
    return values


def are_years(values: Index) -> bool:
    found = to_numbers(values)
    return (
        values.dtype.kind in "iuf"
        and _YEARS[0] <= np.nanmin(found) <= np.nanmax(found) <= _YEARS[1]
    )


def _parse_numbers(labels: Index, values: Index, formats: Sequence[str]) -> Times:
    typical = np.nanmedian(to_numbers(values))
    found = [unit for unit, k in _PER_SECOND.items() if _EPOCH[0] < typical / k < _EPOCH[1]]
    whole = bool(np.all(to_numbers(values.dropna()) % 1 == 0))
    digits = f"{typical:.0f}"
    if whole and len(digits) in _DIGITS and _YEARS[0] <= int(digits[:4]) <= _YEARS[1]:
        forms = [_DIGITS[len(digits)], *["%G%V"] * (len(digits) == 6)]
        found = [form for form in forms if _dates(values.dropna(), form).notna().all()][:1] or found
    dates = _most_even(labels, values, _narrowed(found, formats))
    counting = values.dtype.kind in "iu" and labels.name is None and not are_years(values)
    return dates or Times(labels, values, row_numbers=counting)


def _spellings_of_text(typical: str) -> list[str]:
    if re.match(r"\d{4}", typical):
        return ["year first"]
    if re.fullmatch(r"\d\d?:[\d:.]+( ?[AaPp][Mm])?", typical):
        return ["clock"]
    if re.fullmatch(r"[A-Za-z]{3}-\d\d", typical):
        return ["%b-%y"]
    if re.match(r"\d\d?\W\w+\W\d\d(\s|$)", typical):
        return ["month first", "day first", "year first"]
    return ["month first", "day first"] if re.search(r"\d{4}|\d:\d", typical) else []


def _narrowed(possible: Sequence[str], earlier: Sequence[str]) -> Sequence[str]:
    return [spelling for spelling in earlier if spelling in possible] or possible


def _most_even(labels: Index, given: Index, formats: Sequence[str]) -> Times | None:
    """01/02/2024 is read in the way that spaces the rows most evenly."""
    if not formats:
        return None
    sample = given[:: len(given) // _SAMPLE + 1]
    tried = {spelling: _dates(sample, spelling) for spelling in formats}
    scores = {spelling: _unevenness(dates) for spelling, dates in tried.items()}
    least = min(score[:-1] for score in scores.values())
    best = sorted((key for key in formats if scores[key][:-1] == least), key=scores.__getitem__)
    values = tried[best[0]] if len(sample) == len(given) else _dates(given, best[0])
    if values.notna().mean() < 0.5:
        return None
    ambiguous = not all(tried[spelling].equals(tried[best[0]]) for spelling in best)
    return Times(labels, values, tuple(best), ambiguous)


def _unevenness(dates: Index) -> tuple[int, int, int, float]:
    """The labels that fail, that go against the others and that jump; and the usual gap."""
    found = time_gaps(dates)
    usual = float(np.sort(abs(found))[(len(found) - 1) // 2]) if len(found) else 0.0
    against = min(np.sum(found < 0), np.sum(found > 0))
    # A day for a month makes a gap about thirty times as long.
    return int(dates.isna().sum()), int(against), int(np.sum(abs(found) > 10 * usual)), usual


def _dates(given: Index, spelling: str) -> Index:
    import pandas as pd

    if spelling in (*_DIGITS.values(), "%G%V"):  # A week is dated by its first day.
        given = given.astype("Int64").astype(str) + "1" * (spelling == "%G%V")
    if spelling in _PER_SECOND and given.dtype.kind == "f":  # A float holds no nanoseconds.
        given, spelling = (given * (1e6 / _PER_SECOND[spelling])).round(), "us"
    options = _SPELLINGS[spelling] | {"errors": "coerce"}
    # By way of UTC, as the offset in a text changes with summer time.
    dates = pd.DatetimeIndex(pd.to_datetime(list(given), utc=True, **options), name=given.name)
    if spelling == "clock":
        seconds = to_numbers(dates) % DAY
        seconds[dates.notna()] = np.unwrap(seconds[dates.notna()], period=DAY)
        return pd.to_timedelta(seconds.round(6), unit="s").rename(given.name)
    if dates.isna().all():
        return dates
    return dates.tz_convert(pd.to_datetime(given[dates.notna()][-1], **options).tzinfo)
