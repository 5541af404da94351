"""Reads records in any form into `(time, channels)` arrays, and gives results back in that form."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from keras_rnnbook import _checks
from keras_rnnbook._types import ArrayLike
from keras_rnnbook.data import calendar, frames, steps
from keras_rnnbook.data.frames import Table, TableForm
from keras_rnnbook.data.steps import LEFT_OUT, Spacing
from keras_rnnbook.data.times import Index
from keras_rnnbook.sysid.preparation.signals import Pair, count_steps, slices_between

Records: TypeAlias = ArrayLike | Sequence[ArrayLike]  # one or several; a frame is array-like
Prediction: TypeAlias = Any  # an array, series or frame in the form of `y`, or a list of those
Point: TypeAlias = ArrayLike | Mapping[str, float]  # one value for each channel

_TIME_UNITS = ("rows", "labels", "seconds")  # from the least informative to the most


class Columns(NamedTuple):
    """What a model remembers about the inputs or the outputs from which it was identified."""

    width: int
    names: list[str] | None
    spacing: Spacing | None = None
    # The error codes of each column. True means only the usual ones, and False none at all.
    codes: list[list[float]] | bool = True

    def to_list(self) -> list[Any]:
        """Return the form in which a model's config holds this."""
        spacing = list(self.spacing) if self.spacing else None
        return [self.width, self.names, spacing, self.codes]

    @classmethod
    def from_list(cls, width: int, names: Any, spacing: Any = None, codes: Any = True) -> Self:
        """Undo `to_list`. Format 1 has no spacing, and format 2 no codes."""
        return cls(width, names, Spacing(*spacing) if spacing else None, codes)


class Record(NamedTuple):
    """The inputs or the outputs of one recording, with each row of the table at its time step."""

    table: Table  # as it was given, cut to the model's columns
    steps: np.ndarray  # the time step of each row of the table
    values: np.ndarray  # (time, channels), float64, NaN at gaps

    @classmethod
    def from_table(cls, table: Table, row_steps: np.ndarray) -> Self:
        """Return the record that has the table's rows at the time steps `row_steps`."""
        values = steps.place_rows(table.values, row_steps)
        if not table.form.rank:  # The placeholder for absent inputs has no gaps.
            values = np.zeros_like(values)
        return cls(table, row_steps, values)

    @property
    def columns(self) -> Columns:
        """The description of its columns. The placeholder for absent inputs has none."""
        if not self.table.form.rank:
            return Columns(0, None)
        return Columns(self.values.shape[1], self.table.names, steps.spacing_of(self.table.times))

    @property
    def labels(self) -> Index:
        """The table's index, or else its column of times."""
        if self.table.index is None and self.table.times:
            return self.table.times.labels
        return self.table.index

    def to_table(self, values: np.ndarray, form: TableForm) -> Prediction:
        """Turn a result for each time step into a table with the rows that the user gave."""
        has_step = (self.steps != LEFT_OUT)[:, None]
        rows = np.where(has_step, values[self.steps], np.nan)
        times = self.table.times.labels if self.table.times else None
        return form.make_table(rows, self.labels, times)


def is_several(given: Any) -> bool:
    """Return whether this holds several recordings.

    A list of arrays does, while a plain nested list is the rows of one record.
    """
    if not isinstance(given, list | tuple):
        return getattr(given, "ndim", 0) == 3
    if not given or not all(map(_is_collection, given)):
        return False
    all_plain_rows = all(isinstance(x, list | tuple) and np.ndim(x[:1]) == 1 for x in given)
    return not all_plain_rows or len({len(x) for x in given}) > 1


def read(
    name: str, given: Any, columns: Columns | None = None, inputs: bool = False
) -> list[Record]:
    """Read one or several recordings, which must all have the same columns."""
    if not is_several(given):
        return [_read_one(name, given, columns, inputs)]
    records: list[Record] = []
    for i, item in enumerate(given):
        records.append(_read_one(f"{name}[{i}]", item, columns, inputs))
        columns = columns or records[0].columns
    return records


def read_inputs(
    name: str, given: Records | None, columns: Columns | None, lengths: list[int]
) -> list[Record]:
    """Read the inputs of as many recordings as there are `lengths`.

    A model without inputs gets a placeholder of each length, which is one column of zeros.
    """
    if columns is not None and (given is None) != (columns.width == 0):
        wanted = f"to have {columns.width} column(s)" if columns.width else "to be None"
        raise ValueError(
            f"Expected `{name}` {wanted}, as when the model was identified. "
            f"Received: {'None' if given is None else type(given).__name__}"
        )
    if given is None:
        return [_placeholder_inputs(length) for length in lengths]
    records = read(name, given, columns, inputs=True)
    if len(records) != len(lengths):
        raise ValueError(
            f"Expected `{name}` to hold {len(lengths)} recording(s), as the outputs do. Received "
            f"{len(records)}. A list of arrays means several recordings; join the channels of "
            "one with `np.column_stack`."
        )
    return records


def read_pairs(
    u: Records | None, y: Records, inputs: Columns | None = None, outputs: Columns | None = None
) -> list[tuple[Record, Record]]:
    """Read the inputs and the outputs of each recording, and put both on the same time steps."""
    y_records = read("y", y, outputs)
    u_records = read_inputs("u", u, inputs, [len(record.steps) for record in y_records])
    pairs = []
    for i, (u_record, y_record) in enumerate(zip(u_records, y_records, strict=True)):
        where = f" in recording {i}" if len(y_records) > 1 else ""
        _check_aligned(u_record, y_record, where)
        # One of the two tables may have no times, or only row numbers.
        row_steps = max(y_record, u_record, key=_time_quality).steps
        u_record = Record.from_table(u_record.table, row_steps)
        y_record = Record.from_table(y_record.table, row_steps)
        pairs.append((u_record, y_record))
    return pairs


def values_of(pairs: Sequence[tuple[Record, Record]]) -> list[Pair]:
    """Return the arrays of each recording's inputs and outputs."""
    return [(u_record.values, y_record.values) for u_record, y_record in pairs]


def read_point(name: str, given: Any, columns: Columns) -> np.ndarray:
    """Read one value for each column from a number, a sequence, a table or a mapping by name."""
    import pandas as pd

    if given is not None and not hasattr(given, "columns"):
        if hasattr(given, "keys"):
            given = pd.DataFrame([dict(given)])
        elif columns.width and np.size(given) != columns.width:
            raise ValueError(
                f"Expected `{name}` to be one point, of {columns.width} value(s). "
                f"Received shape {np.shape(given)}."
            )
        else:
            given = np.reshape(given, (1, -1))
    (record,) = read_inputs(name, given, columns, [1])
    if len(record.values) != 1 or np.isnan(record.values).any():
        raise ValueError(f"Expected `{name}` to be one row without NaN. Received: {given!r}")
    return record.values[0]


def split_at_gaps(pairs: Sequence[Pair], allow_missing_outputs: bool) -> list[Pair]:
    """Return the parts of the recordings that lie between their gaps."""
    parts = []
    for u, y in pairs:
        required = u if allow_missing_outputs else np.c_[u, y]
        parts += [(u[span], y[span]) for span in slices_between(np.isnan(required))]
    return parts


def usable_parts(
    pairs: Sequence[Pair],
    history_steps: int,
    allow_missing_outputs: bool,
    limit_name: str = "the longest lag",
) -> list[Pair]:
    """Return the parts that are longer than `history_steps`, and warn of what is left out.

    `limit_name` is what the messages call that length.
    """
    parts = split_at_gaps(pairs, allow_missing_outputs)
    missing_steps = count_steps(pairs) - count_steps(parts)
    usable = [(u, y) for u, y in parts if len(y) > history_steps]
    _check_has_values("u", [u for u, _ in usable or pairs])
    _check_has_values("y", [y for _, y in usable or pairs])
    if not usable:
        longest = max((len(y) for _, y in parts), default=0)
        hint = " A list of arrays means several recordings." if len(pairs) > 1 else ""
        raise ValueError(
            f"Expected a record longer than {limit_name}, {history_steps}. Received at most "
            f"{longest} row(s){' between gaps (NaN)' if missing_steps else ''}.{hint}"
        )
    notes = []
    if missing_steps:
        notes.append(
            f"{missing_steps} step(s) lack a reading, which leaves {len(parts)} unbroken part(s)."
        )
    too_short = len(parts) - len(usable)
    if too_short:
        notes.append(f"Left out {too_short} part(s) no longer than {limit_name}, {history_steps}.")
    if notes:
        _checks.warn(" ".join(notes))
    return usable


def _is_collection(item: Any) -> bool:
    """Return whether this could be a record. A lazy frame has no length until it is collected."""
    return not isinstance(item, str) and (hasattr(item, "__len__") or hasattr(item, "collect"))


def _placeholder_inputs(length: int) -> Record:
    return Record.from_table(Table(np.zeros((length, 1)), TableForm(0)), np.arange(length))


def _time_quality(record: Record) -> int:
    """Return a number that is larger the more the record's times say."""
    times = record.table.times
    return _TIME_UNITS.index(times.unit) if times else -1


def _check_aligned(u_record: Record, y_record: Record, where: str) -> None:
    """Refuse inputs and outputs that differ in length, index or times."""
    if len(u_record.steps) != len(y_record.steps):
        raise ValueError(
            f"Expected `u` and `y` of equal length{where}, one row a step. "
            f"Received {len(u_record.steps)} and {len(y_record.steps)} rows."
        )
    calendar.check_same_index(f"`u` and `y`{where}", u_record.labels, y_record.labels)
    u_times = u_record.table.times
    y_times = y_record.table.times
    if u_times and y_times and u_times.unit == y_times.unit != "rows":
        calendar.check_same_index(f"`u` and `y`{where}", u_times.labels, y_times.labels)


def _check_has_values(name: str, arrays: list[np.ndarray]) -> None:
    """Refuse a column that is NaN throughout all the arrays."""
    empty = np.all([np.isnan(array).all(axis=0) for array in arrays], axis=0)
    if empty.any():
        raise ValueError(
            f"Expected some values in each column of `{name}`. "
            f"Column(s) {np.flatnonzero(empty).tolist()} are all NaN. Leave them out."
        )


def _read_one(name: str, given: Any, columns: Columns | None, inputs: bool) -> Record:
    """Read a single recording, and check its shape and that it is finite."""
    table = frames.read_table(name, given, columns.names if columns else None, inputs)
    rows, width = table.values.shape
    has_right_shape = width == columns.width if columns else width <= rows
    if not has_right_shape:
        hint = " It looks transposed: pass its `.T`." if width > rows else ""
        raise ValueError(
            f"Expected `{name}` of shape (time, {columns.width if columns else 'channels'}). "
            f"Received shape {table.values.shape[: table.form.rank]}.{hint}"
        )
    if np.isinf(table.values).any():
        row, column = np.argwhere(np.isinf(table.values))[0]
        raise ValueError(
            f"Expected `{name}` to be finite. Received infinity at row {row}, column {column}. "
            "Replace it by NaN to mark a gap."
        )
    spacing = columns.spacing if columns else None
    return Record.from_table(table, steps.record_steps(name, table.times, table.values, spacing))
