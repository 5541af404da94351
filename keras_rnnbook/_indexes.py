"""What the rows' labels say about their order and spacing. None stands for no labels.

The calendar is pandas's, whatever library the table is from. It is imported on use.
"""

from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from keras_rnnbook import _checks

if TYPE_CHECKING:
    import pandas as pd

Index: TypeAlias = "pd.Index"
BY_POSITION = "pass `.to_numpy()` to take the rows as they come."
_DAY = 86_400


class Spacing(NamedTuple):
    step: float  # the usual distance between rows
    unit: str  # "seconds"; "rows" for plain row numbers; or else "labels"
    gapless: bool = False  # whether the rows go on without a pause, such as a weekend


def of_values(values: list[Any]) -> Index:
    import pandas as pd

    return pd.Index(values)


def is_timed(index: Index) -> bool:
    return index is not None and readable(index).dtype.kind in "mM"


def seconds(index: Index) -> np.ndarray:
    """Times as numbers, with NaN where there is none. Other labels give an empty array."""
    if not is_timed(index):
        return np.zeros(0)
    times = readable(index)
    return np.where(times.isna(), np.nan, times.as_unit("us").asi8 / 1e6)


def spacing(index: Index) -> Spacing | None:
    if not len(gaps := _gaps(index)):
        return None
    step = float(np.sort(gaps)[(len(gaps) - 1) // 2])
    if is_timed(index):
        return Spacing(step, "seconds", bool(_usual(gaps, step, 0.5).all()))
    return Spacing(step, "rows" if step == 1 and index.dtype.kind in "iu" else "labels")


def check(name: str, index: Index, fitted: Spacing | None) -> None:
    """Refuses times that step back. Warns of missing rows, and of another rate than `fitted`."""
    if (own := spacing(index)) is None:
        return
    gaps, untimed = _gaps(index), readable(index).isna()
    if untimed.any():
        _checks.warn(
            f"The spacing of `{name}` is unknown at {untimed.sum()} row(s) without a time, first "
            f"row {untimed.argmax()}, labelled {index[untimed.argmax()]!r}. They are taken as "
            "steps. Drop those that are not, such as totals and blank lines."
        )
    if own.unit == "seconds" and (gaps < 0).any():
        raise ValueError(
            f"Expected the rows of `{name}` in order of time. Received times that step back. "
            f"Sort them, as `.sort_index()` does, or {BY_POSITION}"
        )
    odd = ~_usual(gaps, own.step, 0.5)
    if odd.any() and (not _frequency(index) or (fitted and fitted.gapless)):
        _checks.warn(
            f"The spacing of `{name}` is uneven: in {odd.sum()} place(s), first after "
            f"{index[~untimed][odd.argmax()]}, rows are missing or repeated. They are taken as "
            "evenly spaced. Put in a row of NaN for each missing one, as `.asfreq()` does."
        )
    comparable = (
        fitted and own.unit != "rows" and (own.unit == "seconds") == (fitted.unit == "seconds")
    )
    slack = 0.12 if own.unit == "seconds" and own.step > 27 * _DAY else 0.02  # Months differ.
    if fitted and comparable and not _usual(np.array(own.step), fitted.step, slack):
        _checks.warn(
            f"The spacing of `{name}` is {own.step:g} {own.unit}, and the model is for one of "
            f"{fitted.step:g}. Its lags count rows, so resample the record to that rate."
        )


def check_same(what: str, a: Index, b: Index) -> None:
    """Times may be in any form or zone."""
    if a is None or b is None or a.equals(b):
        return
    if not (is_timed(a) and np.array_equal(seconds(a), seconds(b))):
        raise ValueError(
            f"Expected {what} to have the same index. Received {a[0]} … {a[-1]} and "
            f"{b[0]} … {b[-1]}. Align them, or {BY_POSITION}"
        )


def after(past: Index, future: Index, steps: int, fitted: Spacing | None) -> Index:
    """The index of a forecast: that of its inputs, or the past continued, or row numbers."""
    if past is None:
        return future
    if future is None or future.equals(of_values(list(range(steps)))):  # not chosen
        continued = _continued(past, steps, fitted)
        return of_values([*range(len(past), len(past) + steps)]) if continued is None else continued
    if not follows(past, future, fitted):
        raise ValueError(
            f"Expected `u_future` to begin one row after the end of `y`, which is {past[-1]}. "
            f"Received an index from {future[0]}. Align them, or {BY_POSITION}"
        )
    return future


def follows(past: Index, future: Index, fitted: Spacing | None) -> bool:
    """Whether one begins a row after the end of the other."""
    continued, own, label = _continued(past, 2, fitted), readable(past), readable(future)[0]
    try:
        if continued is None:
            return bool(label > own[-1] if own.dtype.kind in "iufmM" else label != own[-1])
        around = of_values([own[-1], *readable(continued)])
        nearest = around.get_indexer([label], method="nearest")[0]
        if nearest != 2 or _frequency(past):
            return bool(nearest == 1)
        # A pause such as a night or a holiday is no mistake if the past has several as long.
        return bool(np.sum(abs(_gaps(past)) >= abs(_gaps(of_values([own[-1], label])))) > 1)
    except TypeError:  # labels of different kinds
        return False


def _continued(index: Index, steps: int, fitted: Spacing | None) -> Index:
    """The next labels of an index that is regular but for some missing rows, or None."""
    import pandas as pd

    own, usual, ahead = readable(index), spacing(index), np.arange(1, steps + 1)
    if isinstance(index, pd.PeriodIndex):
        step = int(np.median(np.diff(index.asi8))) // index.freq.n if usual else 1
        return pd.PeriodIndex([index[-1] + int(n) * max(step, 1) for n in ahead], name=index.name)
    if not (frequency := _frequency(index)):
        if isinstance(index, pd.RangeIndex):
            usual = Spacing(index.step, "labels")
        elif len(index) == 1 and fitted and is_timed(index) == (fitted.unit == "seconds"):
            usual = fitted if own.dtype.kind != "O" else None
        elif usual and not np.mean(_usual(_gaps(index), usual.step, 0.12)) > 0.5:
            return None
        if not usual or not usual.step or pd.isna(own[-1]):
            return None
        if own.dtype.kind != "M":
            step = pd.Timedelta(seconds=usual.step) if is_timed(index) else usual.step
            labels = own[-1] + (int(step) if own.dtype.kind in "iu" else step) * ahead
            return pd.Index(labels, None if own.dtype.kind != "u" else own.dtype, name=index.name)
        if (frequency := _calendar_step(own, usual.step)) is None:
            return None
    times = pd.date_range(own[-1], periods=steps + 1, freq=frequency, name=index.name)[1:]
    return pd.Index(times.date, name=index.name) if index.inferred_type == "date" else times


def _calendar_step(times: Index, seconds: float) -> Any:
    """The rule that best gives the latest dates. None if they keep to no rule."""
    import pandas as pd

    days, months = seconds / _DAY, round(seconds / _DAY / 30.44)
    plain = pd.DateOffset(days=int(days)) if days.is_integer() else pd.Timedelta(seconds=seconds)
    if not (months or days.is_integer()):
        return plain
    offsets, recent = pd.offsets, times.dropna()[-100:]
    rules = [offsets.SemiMonthBegin(), offsets.SemiMonthEnd()]
    rules += map(offsets.BusinessDay, range(1, 5))
    if months:
        ends = offsets.MonthEnd, offsets.BMonthEnd, offsets.BMonthBegin
        rules = [*(end(months) for end in ends), pd.DateOffset(months=months)]

    def fit(rule: Any) -> float:
        grid = pd.date_range(end=dates[-1], periods=len(dates), freq=rule)
        own, given = (set(x[x >= max(grid[0], dates[0])]) for x in (dates, grid))
        return len(own & given) / len(own | given)

    dates = recent.tz_localize(None).normalize()
    best = max([*rules, plain] if months else [plain, *rules], key=fit)
    # Clock times that jitter have no exact rule.
    return best if fit(best) > 0.5 else plain if len(set(recent.time)) > 1 else None


def readable(index: Index) -> Index:
    """As NumPy's times or numbers, where they are kept in another form, such as ISO text."""
    import pandas as pd

    if isinstance(index, pd.PeriodIndex):
        return index.to_timestamp()
    kind = pd.api.types.infer_dtype(index, skipna=True)
    if index.dtype.kind == "M" or kind in ("date", "datetime", "string"):
        dated = kind != "string" or "-" in str(index[0])
        with suppress(TypeError, ValueError):
            if dated and not isinstance(index, pd.DatetimeIndex):
                # By way of UTC, as the offset in a text changes with summer time.
                times = pd.to_datetime(list(index), format="ISO8601", errors="coerce", utc=True)
                if times.notna().mean() > 0.5:
                    return times.tz_convert(pd.Timestamp(index[times.notna()][-1]).tzinfo)
    return index


def _gaps(index: Index) -> np.ndarray:
    if index is None or (own := readable(index)).dtype.kind not in "iufmM":
        return np.zeros(0)
    own = own.dropna()
    if own.dtype.kind in "mM":
        return np.asarray((own[1:] - own[:-1]).total_seconds())
    return np.diff(own.to_numpy(float if own.dtype.kind == "f" else np.int64)).astype(float)


def _usual(gaps: np.ndarray, step: float, slack: float) -> np.ndarray:
    return abs(gaps - step) < slack * abs(step)


def _frequency(index: Index) -> Any:
    """That of dates which keep to a calendar, such as working days."""
    own = readable(index)
    return (own.freq or type(own)(own, freq="infer").freq) if own.dtype.kind == "M" else None
