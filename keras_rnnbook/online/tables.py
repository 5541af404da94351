"""A forecaster's rows and known inputs, as they come from call to call: arrays or frames."""

from functools import partial
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np

from keras_rnnbook import _frames, _indexes
from keras_rnnbook._indexes import BY_POSITION, Index
from keras_rnnbook.online.readings import Place

_UNEVEN = 1.75  # times the shortest gap; months and jitter stay below it
_UNTIMED = (
    "These `rows` have no times, unlike those before. So `last_time` is now None, and a row that "
    "comes twice is not noticed. Keep the times, or resume by `rows_seen`"
)


class Layout(NamedTuple):
    """What the first call has set. It is stored as JSON."""

    channels: int
    known: int
    names: list[str] | None
    known_names: list[str] | None
    latest: float | None = None  # the last row's time, in seconds
    step: float | None = None  # the shortest time from a row to the next
    label: str | None = None  # the last row's time, as the feed gave it

    def after(self, times: Index, rows: slice) -> "Layout":
        """Once those rows of a call have been taken."""
        if times is None:
            return self._replace(latest=None, label=None)
        return self._replace(latest=_indexes.seconds(times[rows])[-1], label=str(times[rows][-1]))

    def labels(self, times: Index, rows: slice, seen: int) -> tuple[Place, Place]:
        """How messages name a reading among those rows, and a known input for the row after."""

        def place(words: str, names: list[str] | None, step: int, channel: int) -> str:
            when = f"row {seen + step}" if times is None else times[rows][step]
            return f"{words}{when}, " + (f"'{names[channel]}'" if names else f"channel {channel}")

        return partial(place, "", self.names), partial(place, "the row after ", self.known_names)


def read(
    rows: Any, known: Any, horizon: int, layout: Layout | None
) -> tuple[np.ndarray, np.ndarray, Index, Layout, list[str]]:
    """Both as `(time, channels)`, the rows' times if any, their layout, and what to tell."""
    if layout and getattr(rows, "shape", ())[:1] == (0,):  # A poll has found nothing new.
        return np.zeros((0, layout.channels)), np.zeros((horizon, layout.known)), None, layout, []
    x, names, times = _table("rows", rows, layout and layout.channels, layout and layout.names)
    inputs, known_names = np.zeros((len(x) + horizon, 0)), None
    if layout and (known is None) != (layout.known == 0):
        wanted = f"to have {layout.known} column(s)" if layout.known else "to be None"
        raise ValueError(
            f"Expected `known` {wanted}, as in the first call. "
            f"Received: {'None' if known is None else type(known).__name__}"
        )
    if known is not None:
        width, own = (layout.known, layout.known_names) if layout else (None, None)
        inputs, known_names, known_times = _table("known", known, width, own)
        if len(inputs) != len(x) + horizon:
            raise ValueError(
                f"Expected `known` for the {len(x)} row(s) given and the {horizon} after them, "
                f"{len(x) + horizon} in all. Received {len(inputs)}. Fill up the end with NaN "
                "where it is not known."
            )
        if _indexes.is_timed(times) and _indexes.is_timed(known_times):
            _indexes.check_same("`rows` and the start of `known`", times, known_times[: len(x)])
    layout = layout or Layout(x.shape[1], inputs.shape[1], names, known_names)
    if not _indexes.is_timed(times):
        return x, inputs, None, layout, [] if layout.latest is None else [_UNTIMED]
    return x, inputs, _indexes.readable(times), *_timed(layout, times)


def _table(
    name: str, given: Any, width: int | None, names: list[str] | None
) -> tuple[np.ndarray, list[str] | None, Index]:
    values, source, index, times = _frames.read(name, given, names)
    labelled = (
        index is not None and index.inferred_type == "string" and not _indexes.is_timed(index)
    )
    x = values.reshape(len(values), -1)
    if x.shape[1] != (width or x.shape[1]) or (values.ndim == 1 and labelled):
        raise ValueError(
            f"Expected `{name}` of shape (time, {width or 'channels'}). Received shape "
            f"{values.shape}. A single row keeps its time axis: `x[t : t + 1]`, `frame.iloc[[t]]`."
        )
    return x, list(map(str, source.columns)) if isinstance(source, nw.DataFrame) else None, times


def _timed(layout: Layout, times: Index) -> tuple[Layout, list[str]]:
    """Rows are steps, so their times must go on evenly, also from one call to the next."""
    if (blank := np.isnan(seconds := _indexes.seconds(times))).any():
        raise ValueError(
            f"Expected a time for each of the `rows`. Received {times[blank.argmax()]!r}. Drop "
            f"such rows as totals and blank lines, or {BY_POSITION}"
        )
    gaps = np.diff(seconds, prepend=np.nan if layout.latest is None else layout.latest)
    if (back := gaps <= 0).any():
        raise ValueError(
            f"Expected each of the `rows` once, in order of time. Received {times[back.argmax()]}, "
            "which is no later than the row before. Take the rows after `last_time`, "
            f"{layout.label}, and sort them. If the clocks went back, use UTC."
        )
    step = np.fmin.reduce(gaps, initial=layout.step or np.inf)
    uneven = (gaps > _UNEVEN * step).any() or _UNEVEN * step < (layout.step or 0)
    advice = (
        "The times of `rows` are uneven, and each row is taken as one step. Put in a row of NaN "
        "for each missing one, as `.asfreq()` does, unless it is a pause such as a weekend"
    )
    return layout._replace(step=step if step < np.inf else None), [advice] if uneven else []
