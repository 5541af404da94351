"""Records as people hold them, read into `(time, channels)` arrays and given back alike."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from keras_rnnbook import _checks
from keras_rnnbook._types import ArrayLike
from keras_rnnbook.data import calendar, frames, steps
from keras_rnnbook.data.frames import Form, Table
from keras_rnnbook.data.steps import LEFT_OUT, Spacing
from keras_rnnbook.data.times import Index

Records: TypeAlias = ArrayLike | Sequence[ArrayLike]  # one or several; a frame is array-like
Pair = tuple[np.ndarray, np.ndarray]  # inputs and outputs of one length


class Columns(NamedTuple):
    """What a model remembers of the records from which it was identified."""

    width: int
    names: list[str] | None
    spacing: Spacing | None = None
    codes: list[list[float]] | bool = True  # of each column. With False, none are looked for.

    @classmethod
    def from_list(cls, width: int, names: Any, spacing: Any = None, codes: Any = True) -> "Columns":
        """As a config holds them. Format 1 has no spacing, and format 2 no codes."""
        return cls(width, names, Spacing(*spacing) if spacing else None, codes)


class Record(NamedTuple):
    table: Table  # as it was given, cut to the model's columns
    steps: np.ndarray  # at which each of its rows stands
    values: np.ndarray  # (steps, channels), float64, NaN at gaps

    @classmethod
    def of(cls, table: Table, at: np.ndarray) -> "Record":
        values = steps.placed(table.values, at)
        # Inputs that do not exist have no gaps.
        return cls(table, at, values if table.form.rank else np.zeros_like(values))

    @property
    def columns(self) -> Columns:
        if not self.table.form.rank:  # the inputs of a model that has none
            return Columns(0, None)
        return Columns(self.values.shape[1], self.table.names, steps.spacing_of(self.table.times))

    @property
    def labels(self) -> Index:
        """Its index, or else its column of times."""
        table = self.table
        return table.times.labels if table.index is None and table.times else table.index

    def at_rows(self, values: np.ndarray, form: Form) -> Any:
        """A result for each step, as one for each row that was given."""
        values = np.where((self.steps != LEFT_OUT)[:, None], values[self.steps], np.nan)
        return form.table(values, self.labels, self.table.times and self.table.times.labels)


def is_several(given: Any) -> bool:
    """A list of arrays holds recordings, while a plain nested list is one record's rows."""
    if not isinstance(given, list | tuple):
        return getattr(given, "ndim", 0) == 3
    sized = (hasattr(x, "__len__") or hasattr(x, "collect") for x in given)
    if not given or not all(sized) or any(isinstance(x, str) for x in given):
        return False
    plain = all(isinstance(x, list | tuple) and np.ndim(x[:1]) == 1 for x in given)
    return not plain or len({len(x) for x in given}) > 1


def read(
    name: str, given: Any, columns: Columns | None = None, inputs: bool = False
) -> list[Record]:
    """One or several recordings, all with the same columns."""
    if not is_several(given):
        return [_record(name, given, columns, inputs)]
    records: list[Record] = []
    for i, item in enumerate(given):
        records.append(_record(f"{name}[{i}]", item, columns, inputs))
        columns = columns or records[0].columns
    return records


def read_inputs(
    name: str, given: Records | None, columns: Columns | None, sizes: list[int]
) -> list[Record]:
    """Inputs, or for a model without any a column of zeros for each of `sizes`."""
    if columns is not None and (given is None) != (columns.width == 0):
        wanted = f"to have {columns.width} column(s)" if columns.width else "to be None"
        raise ValueError(
            f"Expected `{name}` {wanted}, as when the model was identified. "
            f"Received: {'None' if given is None else type(given).__name__}"
        )
    if given is None:
        return [Record.of(Table(np.zeros((size, 1)), Form(0)), np.arange(size)) for size in sizes]
    records = read(name, given, columns, inputs=True)
    if len(records) != len(sizes):
        raise ValueError(
            f"Expected `{name}` to hold {len(sizes)} recording(s), as the outputs do. Received "
            f"{len(records)}. A list of arrays means several recordings; join the channels of "
            "one with `np.column_stack`."
        )
    return records


def read_pairs(
    u: Records | None, y: Records, inputs: Columns | None = None, outputs: Columns | None = None
) -> list[tuple[Record, Record]]:
    ys = read("y", y, outputs)
    pairs = list(zip(read_inputs("u", u, inputs, [len(r.steps) for r in ys]), ys, strict=True))
    for i, (a, b) in enumerate(pairs):
        where = f" in recording {i}" if len(pairs) > 1 else ""
        if len(a.steps) != len(b.steps):
            raise ValueError(
                f"Expected `u` and `y` of equal length{where}, one row a step. "
                f"Received {len(a.steps)} and {len(b.steps)} rows."
            )
        calendar.check_same(f"`u` and `y`{where}", a.labels, b.labels)
        if a.table.times and b.table.times and a.table.times.unit == b.table.times.unit != "rows":
            calendar.check_same(f"`u` and `y`{where}", a.table.times.labels, b.table.times.labels)
        at = best_steps(a, b)
        pairs[i] = Record.of(a.table, at), Record.of(b.table, at)
    return pairs


def best_steps(a: Record, b: Record) -> np.ndarray:
    """Of two tables with the same rows, one may have no times, or only row numbers."""

    def rank(record: Record) -> int:
        return (
            ("rows", "labels", "seconds").index(times.unit) if (times := record.table.times) else -1
        )

    return (a if rank(a) > rank(b) else b).steps


def point(name: str, given: Any, columns: Columns) -> np.ndarray:
    """One row: a number, a sequence, a table, or a mapping by name."""
    import pandas as pd

    if given is not None and not hasattr(given, "columns"):
        named = hasattr(given, "keys")
        if not named and columns.width and np.size(given) != columns.width:
            raise ValueError(
                f"Expected `{name}` to be one point, of {columns.width} value(s). "
                f"Received shape {np.shape(given)}."
            )
        given = pd.DataFrame([dict(given)]) if named else np.reshape(given, (1, -1))
    (record,) = read_inputs(name, given, columns, [1])
    if len(record.values) != 1 or np.isnan(record.values).any():
        raise ValueError(f"Expected `{name}` to be one row without NaN. Received: {given!r}")
    return record.values[0]


def between(gap: np.ndarray) -> list[slice]:
    """The stretches of rows in which no column is a gap."""
    edges = [-1, *np.flatnonzero(gap.any(axis=1)), len(gap)]
    return [slice(a + 1, b) for a, b in pairwise(edges) if b > a + 1]


def stretches(pairs: Sequence[Pair], sparse: bool) -> list[Pair]:
    """The records, cut at their gaps. If `sparse`, a missing output is no gap."""
    gaps = ((u, y, np.isnan(u if sparse else np.c_[u, y])) for u, y in pairs)
    return [(u[cut], y[cut]) for u, y, gap in gaps for cut in between(gap)]


def unbroken(
    pairs: Sequence[Pair], lags: int, sparse: bool = False, what: str = "the longest lag"
) -> list[Pair]:
    """The stretches that are longer than the lags. It warns of what it leaves out."""
    found = stretches(pairs, sparse)
    missing = sum(len(y) for _, y in pairs) - sum(len(y) for _, y in found)
    kept = [pair for pair in found if len(pair[1]) > lags]
    _check_has_values("u", [u for u, _ in kept or pairs])
    _check_has_values("y", [y for _, y in kept or pairs])
    if not kept:
        longest = max((len(y) for _, y in found), default=0)
        hint = " A list of arrays means several recordings." if len(pairs) > 1 else ""
        raise ValueError(
            f"Expected a record longer than {what}, {lags}. Received at most {longest} "
            f"row(s){' between gaps (NaN)' if missing else ''}.{hint}"
        )
    notes = []
    if missing:
        notes.append(
            f"{missing} step(s) lack a reading, which leaves {len(found)} unbroken part(s)."
        )
    if short := len(found) - len(kept):
        notes.append(f"Left out {short} part(s) no longer than {what}, {lags}.")
    if notes:
        _checks.warn(" ".join(notes))
    return kept


def _check_has_values(name: str, parts: list[np.ndarray]) -> None:
    empty = np.all([np.isnan(part).all(axis=0) for part in parts], axis=0)
    if empty.any():
        raise ValueError(
            f"Expected some values in each column of `{name}`. "
            f"Column(s) {np.flatnonzero(empty).tolist()} are all NaN. Leave them out."
        )


def _record(name: str, given: Any, columns: Columns | None, inputs: bool) -> Record:
    table = frames.read(name, given, columns.names if columns else None, inputs)
    rows, width = table.values.shape
    if width != (columns.width if columns else min(rows, width)):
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
    return Record.of(
        table, steps.of_record(name, table.times, table.values, columns and columns.spacing)
    )
