"""A forecaster's rows and known inputs, as they come from call to call: arrays or frames."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from keras_rnnbook._types import Config
from keras_rnnbook.data import calendar, frames, steps
from keras_rnnbook.data.frames import Table, TableForm
from keras_rnnbook.data.times import BY_POSITION, Times, make_index, to_numbers
from keras_rnnbook.online.forecasting.clock import Clock, Placed, place
from keras_rnnbook.online.preprocessing.preprocessor import DescribePlace

_UNTIMED = (
    "These `rows` have no times, unlike those before. So `last_time` is now None, and a row that "
    "comes twice is not noticed. Keep the times, or resume by `rows_seen`"
)


class Layout(NamedTuple):
    """What the calls so far have set."""

    channels: int
    known: int
    names: list[str] | None
    known_names: list[str] | None
    form: TableForm  # of the latest rows
    rows: int = 0
    clock: Clock | None = None
    planned: list[list[float]] | None = None  # the known inputs for the coming steps

    def to_json(self) -> Config:
        columns = [x if isinstance(x, str | int | None) else str(x) for x in self.form.columns]
        return dict(zip(self._fields, self, strict=True)) | {
            "form": list(self.form._replace(columns=columns)),
            "clock": self.clock and dict(zip(Clock._fields, self.clock, strict=True)),
        }

    @classmethod
    def from_json(cls, stored: Config) -> "Layout":
        clock = stored["clock"] and Clock(**stored["clock"])
        return cls(**stored)._replace(form=TableForm(*stored["form"]), clock=clock)

    def labelled(self, forecast: np.ndarray) -> Any:
        """`(horizon, channels)` in the form of the latest rows."""
        times = self.clock.labels_after(len(forecast)) if self.clock and self.form.library else None
        rows = make_index(range(self.rows, self.rows + len(forecast)))
        return self.form.make_table(forecast, rows if times is None else times, times)


class Call(NamedTuple):
    """The rows of one call on their time steps."""

    values: np.ndarray  # (steps, channels), with NaN at a missing row
    known: np.ndarray  # (steps + horizon, inputs)
    steps: np.ndarray  # of each row. One that is left out shares that of the row before.
    calendars: Sequence[list[int]]  # for each step, the seasons that the times suggest
    times: Times | None
    layout: Layout  # after the call
    notes: list[str]

    def places(self, start: int) -> tuple[DescribePlace, DescribePlace]:
        """How messages name a reading and a known input, at so many steps after `start`."""

        def place(names: list[str] | None, step: int, channel: int) -> str:
            row = int(np.searchsorted(self.steps, start + step))
            before = self.layout.rows - len(self.steps)
            when = f"row {before + row}" if self.times is None else self.times.labels[row]
            return f"{when}, " + (f"'{names[channel]}'" if names else f"channel {channel}")

        return partial(place, self.layout.names), partial(place, self.layout.known_names)


def read(rows: Any, known: Any, horizon: int, layout: Layout | None) -> Call:
    """Checks all, and changes nothing."""
    if layout and getattr(rows, "shape", ())[:1] == (0,):  # A poll has found nothing new.
        empty = np.zeros((0, layout.channels)), np.zeros((horizon, layout.known)), np.zeros(0, int)
        return Call(*empty, [], None, layout, [])
    table = _table("rows", rows, layout and layout.channels, layout and layout.names)
    inputs = _known_table(known, layout, len(table.values) + horizon)
    count, clock = len(table.values), layout and layout.clock
    times = table.times if _are_times(table.times, layout) else None
    if times is None:
        placed = Placed(np.ones(count, int), [[]] * count, None, [_UNTIMED] if clock else [])
    else:
        placed = place(clock, times, table.values)

    at = placed.counts.cumsum() - 1
    kept = np.where(placed.counts > 0, at, steps.LEFT_OUT)
    values = steps.place_rows(table.values, kept)
    planned = _on_steps(inputs, times, placed, kept, horizon)
    if layout and layout.planned:  # Missing rows take what the call before knew of them.
        earlier = np.array(layout.planned)[: at[kept >= 0].min(initial=horizon)]
        planned[: len(earlier)] = np.where(
            np.isnan(planned[: len(earlier)]), earlier, planned[: len(earlier)]
        )
    calendars = [
        own for own, n in zip(placed.calendars, placed.counts, strict=True) for _ in range(n)
    ]
    layout = layout or Layout(
        values.shape[1], planned.shape[1], table.names, inputs.names, table.form
    )
    layout = layout._replace(
        form=table.form,
        rows=layout.rows + count,
        clock=placed.clock,
        planned=planned[-horizon:].tolist() if planned.size else None,
    )
    return Call(values, planned, at, calendars, times, layout, placed.notes)


def _are_times(times: Times | None, layout: Layout | None) -> bool:
    """Row numbers may start afresh in each call, and may also grow to look like years."""
    if times is None or times.unit == "seconds":
        return times is not None
    if layout and times.labels.name is None and times.values.dtype.kind in "iu":
        return bool(layout.clock and not layout.clock.dated)
    return not times.row_numbers


def _table(name: str, given: Any, width: int | None, names: list[str] | None) -> Table:
    table = frames.read_table(name, given, names, inputs=name == "known")
    labelled = table.index is not None and table.index.inferred_type == "string" and not table.times
    found = table.values.shape[1]
    if found != (width or found) or (table.form.rank == 1 and labelled):
        raise ValueError(
            f"Expected `{name}` of shape (time, {width or 'channels'}). Received shape "
            f"{table.values.shape[: table.form.rank]}. A single row keeps its time axis: "
            "`x[t : t + 1]`, `frame.iloc[[t]]`."
        )
    return table


def _known_table(known: Any, layout: Layout | None, rows: int) -> Table:
    if layout and (known is None) != (layout.known == 0):
        wanted = f"to have {layout.known} column(s)" if layout.known else "to be None"
        raise ValueError(
            f"Expected `known` {wanted}, as in the first call. "
            f"Received: {'None' if known is None else type(known).__name__}"
        )
    if known is None:
        return Table(np.zeros((rows, 0)), TableForm(2))
    return _table("known", known, layout and layout.known, layout and layout.known_names)


def _on_steps(
    known: Table, times: Times | None, placed: Placed, kept: np.ndarray, horizon: int
) -> np.ndarray:
    """The known inputs at each step of the call, and at the `horizon` after them."""
    count, total = len(kept), int(placed.counts.sum())
    dated = times and known.times and times.unit == known.times.unit == "seconds"
    if dated and times and placed.clock and total:
        return _by_time(known, times, placed.clock, kept, horizon)
    if len(known.values) != count + horizon:
        raise ValueError(
            f"Expected `known` for the {count} row(s) given and the {horizon} after them, "
            f"{count + horizon} in all. Received {len(known.values)}. Fill up the end with NaN "
            "where it is not known."
        )
    return steps.place_rows(known.values, np.r_[kept, total + np.arange(horizon)])


def _by_time(
    known: Table, times: Times, clock: Clock, kept: np.ndarray, horizon: int
) -> np.ndarray:
    """So `known` may hold the rows that the feed lacks, and any before and after."""
    assert known.times is not None
    times, own = calendar.parse_together(times, known.times)
    rows = steps.rows_with_times("known", own, known.values)
    dates, values = own.values[rows], known.values[rows]
    given, wanted, at = to_numbers(dates), to_numbers(times.values[kept >= 0]), kept[kept >= 0]
    steps.check_order("known", np.diff(given), steps.GapLocator(own, rows[1:]))
    places = np.searchsorted(given, wanted)
    if (lacking := ~np.isin(wanted, given)).any() or places[-1] + horizon >= len(given):
        what = times.labels[kept >= 0][lacking.argmax()] if lacking.any() else "the latter"
        raise ValueError(
            f"Expected `known` at the times of the rows and at the {horizon} after them. It lacks "
            f"{what}. Align them and put in rows of NaN, or {BY_POSITION}"
        )
    # Each known row is counted in steps from the latest of the feed's rows, or from the first.
    offsets = np.r_[0, clock.counts(dates).cumsum()]
    anchors = (np.searchsorted(wanted, given, "right") - 1).clip(0)
    found = at[anchors] + offsets - offsets[places[anchors]]
    result = np.full((at[-1] + 1 + horizon, values.shape[1]), np.nan)
    within = (found >= 0) & (found < len(result))
    result[found[within]] = values[within]
    result[at] = values[places]
    return result
