"""The one check of time: at which time step each row of a table stands."""

from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from keras_rnnbook import _checks
from keras_rnnbook.data.times import BY_POSITION, DAY, Index, Times, time_gaps

LEFT_OUT = -1  # the step of a row that stands at none
_JITTER = 0.2  # of a step
_PHASE_MEMORY = 0.8  # how much of a row's lateness the next one is expected to make up
_OTHER_RATE = 6  # gaps in a row that are too short, or too long for one step and too short for two
_ROUND_STEPS = np.outer([1e-3, 1, 60], [1, 2, 3, 5, 10, 15, 20, 30, 50, 60, 100, 120]).ravel()
_LONGEST_GAP = 1024  # steps. A model of a plant has forgotten by then, so no more are filled in.


class Spacing(NamedTuple):
    step: float  # the usual distance between rows
    unit: str  # "seconds"; "rows" for plain row numbers; or else "labels"
    gapless: bool = False  # whether the rows go on without a pause, such as a weekend


def usual_step(found: np.ndarray) -> float:
    """From the gaps between rows, most of which may span missing rows."""
    short = np.sort(found)[len(found) // 4]
    single = found[(found > 0.7 * short) & (found < 1.5 * short)]
    if np.mean(single == np.median(single)) < 0.5 and short < 12 * DAY:  # The times jitter.
        step = found[abs(found / np.median(single) - 1) < 0.6].mean()
        nearest = _ROUND_STEPS[abs(_ROUND_STEPS - step).argmin()]
        return float(nearest if abs(nearest / step - 1) < 0.03 else step)
    if short > 12 * DAY:  # Months differ in length.
        return float(single.mean())
    return float(np.sort(single)[(len(single) - 1) // 2])


def spacing_of(times: Times | None) -> Spacing | None:
    found = np.zeros(0) if times is None else time_gaps(times.values)
    if times is None or not (found > 0).any():
        return None
    step = usual_step(found[found > 0])
    weekends = is_daily(times.values, step) and weekend_days(times.values).any(axis=0).all()
    return Spacing(step, times.unit, bool(weekends or (found < 1.5 * step).all()))


def is_daily(values: Index, step: Any) -> Any:
    return (values.dtype.kind == "M") & (abs(step / DAY - 1) < _JITTER)


def weekend_days(dates: Index) -> np.ndarray:
    """`(time, 3)`: whether each date is a Friday, a Saturday or a Sunday. Any may be a day off."""
    return np.asarray(dates.day_of_week)[:, None] == [4, 5, 6]


def days_off(dates: Index, worked: Any) -> np.ndarray:
    """How many lie between each date and the next. `worked` flags the weekend days that count."""
    days = dates.tz_localize(None).to_numpy().astype("datetime64[D]")
    counts = [np.busday_count(days[:-1] + 1, days[1:], day) for day in ("Fri", "Sat", "Sun")]
    return (np.stack(counts, axis=1).clip(0) * ~np.asarray(worked)).sum(axis=1)


def rows_with_times(name: str, times: Times, values: np.ndarray) -> np.ndarray:
    """Blank lines are passed over, and other rows without a time are refused."""
    untimed = np.asarray(times.values.isna())
    if (filled := untimed & ~np.isnan(values).all(axis=1)).any():
        row = int(filled.argmax())
        raise ValueError(
            f"Expected a time in each row of `{name}`. Received {times.labels[row]!r} in row "
            f"{row}. Drop such rows as totals and notes, or {BY_POSITION}"
        )
    return np.flatnonzero(~untimed)


def check_order(name: str, found: np.ndarray, places: "GapLocator", advice: str = "") -> None:
    """`found` are the gaps, and `places` names the row at which each ends."""
    if not (found <= 0).any():
        return
    first = int((found <= 0).argmax())
    cause = "repeats the time of" if found[first] == 0 else "is earlier than"
    remedy = "Drop the repeated rows" if found[first] == 0 else "Sort them, as `.sort_index()` does"
    raise ValueError(
        f"Expected each row of `{name}` once, in order of time, with the oldest first. Received "
        f"{places.describe(first)}, which {cause} the row before. {advice}{remedy}. If the clocks "
        "went back, use UTC."
    )


def check_rate(name: str, ratios: np.ndarray, places: "GapLocator") -> None:
    """`ratios` are the gaps in steps. Rows at a half or a third of the rate are missing rows."""
    if len(ratios) < _OTHER_RATE:
        return
    windows = sliding_window_view(ratios, _OTHER_RATE)
    faster = (windows < 1 - _JITTER).all(axis=1)
    slower = (abs(windows - 1.5) < 0.5 - _JITTER).all(axis=1)
    if (faster | slower).any():
        first = int((faster | slower).argmax())
        raise ValueError(
            f"Expected one sampling rate in `{name}`. From {places.describe(first)} on, the rows "
            f"are {windows[first].mean():.2g} times as far apart as the others. Resample them, as "
            f"`.resample(...).mean()` does, or {BY_POSITION}"
        )


def round_to_steps(ratios: np.ndarray, late: float = 0.0) -> tuple[np.ndarray, float]:
    """The steps from each row to the next. A row that comes too early for a step gets zero.

    `late` is how far the row before was past its step. That of the last row is returned too.
    """
    counts = np.floor(ratios + 0.5).astype(int)
    if late or (ratios != counts).any():
        for row, ratio in enumerate(ratios.tolist()):
            counts[row] = count = max(int(late + ratio + 0.5), 0)
            late = (late + ratio - count) * (_PHASE_MEMORY if count else 1)
    return counts, late


def describe_irregular_rows(name: str, counts: np.ndarray, places: "GapLocator") -> list[str]:
    """What to warn of."""
    found = []
    if (counts > 1).any():
        found.append(
            f"{np.sum(counts[counts > 1] - 1)} row(s) of `{name}` are missing, the first before "
            f"{places.describe(int((counts > 1).argmax()))}. Each is taken as a step without "
            "a reading"
        )
    if (counts == 0).any():
        found.append(
            f"Left out {np.sum(counts == 0)} row(s) of `{name}` that came less than half a step "
            f"after the row before, first {places.describe(int((counts == 0).argmax()))}"
        )
    return found


class GapLocator(NamedTuple):
    """Names the row at which a gap ends."""

    times: Times
    rows: np.ndarray  # for each gap; negative if it ended in an earlier call

    def describe(self, gap: int) -> str:
        row = int(self.rows[gap])
        return self.times.describe(row) if row >= 0 else f"{-row} row(s) before this call"


def record_steps(
    name: str, times: Times | None, values: np.ndarray, fitted: Spacing | None
) -> np.ndarray:
    """The step of each row of a whole record. `fitted` is the spacing that a model is for."""
    if times is None:
        return np.arange(len(values))
    rows = rows_with_times(name, times, values)
    dated, places = times.values[rows], GapLocator(times, rows[1:])
    found, counts = time_gaps(dated), np.ones(len(rows) - 1, int)
    if len(found) and not (times.row_numbers and not _is_regular(found)):
        check_order(name, found, places)
        step = _step_for(name, times, usual_step(found), found, fitted)
        ratios = found / step
        if not (fitted and fitted.gapless):
            if is_daily(dated, step):
                ratios -= days_off(dated, weekend_days(dated).any(axis=0))
            if dated.dtype.kind == "M" and type(dated)(dated, freq="infer").freq:
                ratios = np.ones(len(found))
        check_rate(name, ratios, places)
        counts, _ = round_to_steps(ratios)
        for note in describe_irregular_rows(name, counts, places):
            _checks.warn(f"{note}.")
    steps = np.full(len(values), LEFT_OUT)
    steps[rows] = np.cumsum(np.r_[0, counts.clip(max=_LONGEST_GAP)])
    steps[rows[1:][counts == 0]] = LEFT_OUT
    return steps


def place_rows(values: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """A row for each step, with NaN where a row is missing."""
    result = np.full((steps.max(initial=LEFT_OUT) + 1, values.shape[1]), np.nan)
    result[steps[steps != LEFT_OUT]] = values[steps != LEFT_OUT]
    return result


def _is_regular(found: np.ndarray) -> bool:
    """Sorting or joining tables leaves row numbers that say nothing about time."""
    return bool((found > 0).all() and np.mean(found == found.min()) > 0.5)


def _step_for(
    name: str, times: Times, own: float, found: np.ndarray, fitted: Spacing | None
) -> float:
    if not fitted or times.row_numbers or fitted.unit != times.unit:
        return own
    # A few rows say little about their rate, as all their gaps may span a weekend or jitter.
    slack = 0.12 if own > 12 * DAY or len(found) < 20 else 0.03
    if abs(own / fitted.step - 1) > slack and len(found) > 2:
        raise ValueError(
            f"Expected `{name}` at the model's sampling rate, a row every {fitted.step:g} "
            f"{fitted.unit}. Received one every {own:g}, from {times.describe(0)} on. The model's "
            "lags count rows, so resample the record to that rate."
        )
    return fitted.step
