"""Reads a forecaster's rows and known inputs, which come as arrays or frames from call to call."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from keras_rnnbook._types import Config
from keras_rnnbook.data import calendar, frames, steps
from keras_rnnbook.data.frames import NativeTable, Table, TableForm, TableLike
from keras_rnnbook.data.times import BY_POSITION, Times, make_index, to_numbers
from keras_rnnbook.online.forecasting.clock import Clock, Placement, place_rows
from keras_rnnbook.online.preprocessing.preprocessor import DescribePlace

_LOST_TIMES_MESSAGE = (
    "These `rows` have no times, unlike those before. So `last_time` is now None, and a row that "
    "comes twice is not noticed. Keep the times, or resume by `rows_seen`"
)


class FeedLayout(NamedTuple):
    """What the calls so far have shown of a feed.

    Attributes:
        channels: How many are forecast.
        known_inputs: How many inputs are known in advance.
        names: Those of the channels, if the first rows were a frame.
        known_names: The same for the known inputs.
        form: That of the latest rows, which a forecast takes.
        rows_seen: How many rows have come.
        clock: Their times, if they have any.
        future_known: The known inputs for the coming time steps, `(horizon, inputs)`, if any.
    """

    channels: int
    known_inputs: int
    names: list[str] | None
    known_names: list[str] | None
    form: TableForm
    rows_seen: int = 0
    clock: Clock | None = None
    future_known: list[list[float]] | None = None

    def to_json(self) -> Config:
        """Return what a file's header holds of the layout."""
        columns = [x if isinstance(x, str | int | None) else str(x) for x in self.form.columns]
        return {
            "channels": self.channels,
            "known": self.known_inputs,
            "names": self.names,
            "known_names": self.known_names,
            "form": list(self.form._replace(columns=columns)),
            "rows": self.rows_seen,
            "clock": self.clock.to_json() if self.clock else None,
            "planned": self.future_known,
        }

    @classmethod
    def from_json(cls, stored: Config) -> "FeedLayout":
        """Return the layout for which `to_json` gave this."""
        return cls(
            channels=stored["channels"],
            known_inputs=stored["known"],
            names=stored["names"],
            known_names=stored["known_names"],
            form=TableForm(*stored["form"]),
            rows_seen=stored["rows"],
            clock=Clock.from_json(stored["clock"]) if stored["clock"] else None,
            future_known=stored["planned"],
        )

    def label_forecast(self, forecast: np.ndarray) -> np.ndarray | NativeTable:
        """Return `(horizon, channels)` in the form of the latest rows, and with the next labels."""
        times = None
        if self.clock and self.form.library:
            times = self.clock.next_labels(len(forecast))
        row_numbers = make_index(range(self.rows_seen, self.rows_seen + len(forecast)))
        return self.form.make_table(forecast, row_numbers if times is None else times, times)


class FeedChunk(NamedTuple):
    """The rows of one call, on their time steps.

    Attributes:
        values: `(time, channels)`, with NaN where a row is missing.
        known: The known inputs, `(time + horizon, inputs)`.
        row_steps: The time step of each row. One that is left out has that of the row before.
        calendar_seasons: For each time step, the seasons that the times suggest.
        times: Those of the rows, if they have any.
        layout: The feed's layout after these rows.
        messages: What to warn of.
    """

    values: np.ndarray
    known: np.ndarray
    row_steps: np.ndarray
    calendar_seasons: Sequence[list[int]]
    times: Times | None
    layout: FeedLayout
    messages: list[str]

    def make_describer(self, start: int, names: list[str] | None) -> DescribePlace:
        """Return a function that names a time step, counted from `start`, and a column."""

        def describe(step: int, channel: int) -> str:
            row = int(np.searchsorted(self.row_steps, start + step))
            rows_before = self.layout.rows_seen - len(self.row_steps)
            when = f"row {rows_before + row}" if self.times is None else self.times.labels[row]
            column = f"'{names[channel]}'" if names else f"channel {channel}"
            return f"{when}, {column}"

        return describe


def read_chunk(
    rows: TableLike, known: TableLike | None, horizon: int, layout: FeedLayout | None
) -> FeedChunk:
    """Check the arguments of an `update`, and place them on time steps. Nothing is changed.

    Args:
        rows: The readings, `(rows, channels)`.
        known: The known inputs, for the rows and the `horizon` after them.
        horizon: How many time steps ahead are forecast.
        layout: That after the calls before, or None in the first.
    """
    if layout and getattr(rows, "shape", ())[:1] == (0,):  # A poll has found nothing new.
        return _empty_chunk(horizon, layout)
    if layout:
        table = _read_table("rows", rows, layout.channels, layout.names)
    else:
        table = _read_table("rows", rows)
    row_count = len(table.values)
    known_table = _read_known(known, layout, row_count + horizon)

    clock = layout.clock if layout else None
    times = _select_times(table.times, layout)
    if times is None:
        messages = [_LOST_TIMES_MESSAGE] if clock else []
        placement = Placement(np.ones(row_count, int), [[]] * row_count, None, messages)
    else:
        placement = place_rows(clock, times, table.values)

    row_steps = placement.step_counts.cumsum() - 1
    used_steps = np.where(placement.step_counts > 0, row_steps, steps.LEFT_OUT)
    values = steps.place_rows(table.values, used_steps)
    known_values = _place_known(known_table, times, placement, used_steps, horizon)
    if layout and layout.future_known:
        _fill_missing_rows(known_values, np.array(layout.future_known), used_steps)

    calendar_seasons = []
    for seasons, count in zip(placement.calendar_seasons, placement.step_counts, strict=True):
        calendar_seasons += [seasons] * count

    if not layout:
        widths = values.shape[1], known_values.shape[1]
        layout = FeedLayout(*widths, table.names, known_table.names, table.form)
    layout = layout._replace(
        form=table.form,
        rows_seen=layout.rows_seen + row_count,
        clock=placement.clock,
        future_known=known_values[-horizon:].tolist() if known_values.size else None,
    )
    return FeedChunk(
        values, known_values, row_steps, calendar_seasons, times, layout, placement.messages
    )


def _empty_chunk(horizon: int, layout: FeedLayout) -> FeedChunk:
    return FeedChunk(
        values=np.zeros((0, layout.channels)),
        known=np.zeros((horizon, layout.known_inputs)),
        row_steps=np.zeros(0, int),
        calendar_seasons=[],
        times=None,
        layout=layout,
        messages=[],
    )


def _select_times(times: Times | None, layout: FeedLayout | None) -> Times | None:
    """Return a table's times, unless they only number its rows."""
    if times is None or times.unit == "seconds":
        return times
    if layout and times.labels.name is None and times.values.dtype.kind in "iu":
        # Row numbers may start afresh in each call, and may also grow to look like years. So
        # such labels stay what they were in the calls before.
        had_numeric_times = layout.clock is not None and not layout.clock.in_seconds
        return times if had_numeric_times else None
    return None if times.row_numbers else times


def _read_table(
    name: str, given: TableLike, width: int | None = None, names: list[str] | None = None
) -> Table:
    """Read an argument, which must have the width and the columns of earlier calls, if any."""
    table = frames.read_table(name, given, names, inputs=name == "known")
    has_other_width = bool(width) and table.values.shape[1] != width
    # One row of a frame is a series whose index holds the names of the columns.
    has_text_index = table.index is not None and table.index.inferred_type == "string"
    is_row_of_frame = table.form.rank == 1 and has_text_index and not table.times
    if has_other_width or is_row_of_frame:
        raise ValueError(
            f"Expected `{name}` of shape (time, {width or 'channels'}). Received shape "
            f"{table.values.shape[: table.form.rank]}. A single row keeps its time axis: "
            "`x[t : t + 1]`, `frame.iloc[[t]]`."
        )
    return table


def _read_known(known: TableLike | None, layout: FeedLayout | None, row_count: int) -> Table:
    """Read the known inputs. None gives a table of `row_count` rows without columns."""
    if layout and (known is None) != (layout.known_inputs == 0):
        wanted = f"to have {layout.known_inputs} column(s)" if layout.known_inputs else "to be None"
        raise ValueError(
            f"Expected `known` {wanted}, as in the first call. "
            f"Received: {'None' if known is None else type(known).__name__}"
        )
    if known is None:
        return Table(np.zeros((row_count, 0)), TableForm(rank=2))
    if layout:
        return _read_table("known", known, layout.known_inputs, layout.known_names)
    return _read_table("known", known)


def _place_known(
    known: Table, times: Times | None, placement: Placement, used_steps: np.ndarray, horizon: int
) -> np.ndarray:
    """Return the known inputs at each time step of the call, and at the `horizon` after them."""
    step_count = int(placement.step_counts.sum())
    both_have_dates = times and known.times and times.unit == known.times.unit == "seconds"
    if both_have_dates and times and placement.clock and step_count:
        return _place_known_by_time(known, times, placement.clock, used_steps, horizon)
    row_count = len(used_steps)
    if len(known.values) != row_count + horizon:
        raise ValueError(
            f"Expected `known` for the {row_count} row(s) given and the {horizon} after them, "
            f"{row_count + horizon} in all. Received {len(known.values)}. Fill up the end with NaN "
            "where it is not known."
        )
    return steps.place_rows(known.values, np.r_[used_steps, step_count + np.arange(horizon)])


def _place_known_by_time(
    known: Table, times: Times, clock: Clock, used_steps: np.ndarray, horizon: int
) -> np.ndarray:
    """Match by time, so that `known` may hold rows that the feed lacks, and any around them."""
    assert known.times is not None
    times, known_times = calendar.parse_together(times, known.times)
    known_rows = steps.rows_with_times("known", known_times, known.values)
    known_dates = known_times.values[known_rows]
    known_values = known.values[known_rows]
    known_seconds = to_numbers(known_dates)
    locator = steps.GapLocator(known_times, known_rows[1:])
    steps.check_order("known", np.diff(known_seconds), locator)

    is_used = used_steps != steps.LEFT_OUT
    feed_steps = used_steps[is_used]
    feed_seconds = to_numbers(times.values[is_used])
    matches = np.searchsorted(known_seconds, feed_seconds)
    is_lacking = ~np.isin(feed_seconds, known_seconds)
    if is_lacking.any() or matches[-1] + horizon >= len(known_seconds):
        what = times.labels[is_used][is_lacking.argmax()] if is_lacking.any() else "the latter"
        raise ValueError(
            f"Expected `known` at the times of the rows and at the {horizon} after them. It lacks "
            f"{what}. Align them and put in rows of NaN, or {BY_POSITION}"
        )

    # Each known row is counted in time steps from the feed's latest row before it, or its first.
    offsets = np.r_[0, clock.count_steps(known_dates).cumsum()]
    anchors = (np.searchsorted(feed_seconds, known_seconds, "right") - 1).clip(0)
    known_steps = feed_steps[anchors] + offsets - offsets[matches[anchors]]
    placed = np.full((feed_steps[-1] + 1 + horizon, known_values.shape[1]), np.nan)
    is_within = (known_steps >= 0) & (known_steps < len(placed))
    placed[known_steps[is_within]] = known_values[is_within]
    placed[feed_steps] = known_values[matches]
    return placed


def _fill_missing_rows(known: np.ndarray, earlier: np.ndarray, used_steps: np.ndarray) -> None:
    """Fill `known` before the call's first row with what the call before knew of those steps."""
    count = used_steps[used_steps != steps.LEFT_OUT].min(initial=len(earlier))
    known[:count] = np.where(np.isnan(known[:count]), earlier[:count], known[:count])
