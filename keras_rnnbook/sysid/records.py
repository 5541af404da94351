"""Records as people hold them, read into `(time, channels)` arrays and given back alike."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import narwhals as nw
import numpy as np

from keras_rnnbook import _checks, _frames, _indexes
from keras_rnnbook._indexes import Index, Spacing
from keras_rnnbook._types import ArrayLike

Records: TypeAlias = ArrayLike | Sequence[ArrayLike]  # one or several; a frame is array-like
Pair = tuple[np.ndarray, np.ndarray]  # inputs and outputs of one length
_WILD = 30  # times a column's usual range, by which a value lies outside it


class Columns(NamedTuple):
    """What a model remembers of the records from which it was identified."""

    width: int
    names: list[str] | None
    spacing: Spacing | None = None

    @classmethod
    def from_list(cls, width: int, names: Any, spacing: list[Any] | None = None) -> "Columns":
        """As a config holds them. Format version 1 has no spacing."""
        return cls(width, names, Spacing(*spacing) if spacing else None)


class Record(NamedTuple):
    values: np.ndarray  # (time, channels), float64, NaN at gaps
    source: Any  # what the user gave; a table is cut to the model's columns
    index: Index = None  # its own, or else its column of times
    times: Index = None  # that column, or else its index

    @property
    def columns(self) -> Columns:
        if self.source is None:  # the inputs of a model that has none
            return Columns(0, None)
        named = isinstance(self.source, nw.DataFrame)
        names = list(map(str, self.source.columns)) if named else None
        return Columns(self.values.shape[1], names, _indexes.spacing(self.times))

    def like(self, values: np.ndarray, index: Index) -> Any:
        """`values` in this record's form: a frame, a series, or an array of the same rank."""
        if not isinstance(source := self.source, nw.DataFrame | nw.Series):
            return values[:, 0] if np.ndim(source) == 1 else values
        backend, indexed = source.implementation, nw.maybe_get_index(source) is not None
        if isinstance(source, nw.Series):
            result = nw.new_series(source.name, values[:, 0], backend=backend).to_native()
        else:
            columns = dict(zip(source.columns, values.T, strict=True))
            if not indexed and self.times is not None and _indexes.is_timed(index):
                columns = {self.times.name: list(index)} | columns
            result = nw.from_dict(columns, backend=backend).to_native()
        if indexed and index is not None:
            result.index = index
        return result


def is_several(given: Any) -> bool:
    """A list of arrays holds recordings, while a plain nested list is one record's rows."""
    if not isinstance(given, list | tuple):
        return getattr(given, "ndim", 0) == 3
    sized = (hasattr(x, "__len__") or hasattr(x, "collect") for x in given)
    if not given or not all(sized) or any(isinstance(x, str) for x in given):
        return False
    plain = all(isinstance(x, list | tuple) and np.ndim(x[:1]) == 1 for x in given)
    return not plain or len({len(x) for x in given}) > 1


def read(name: str, given: Any, columns: Columns | None = None) -> list[Record]:
    """One or several recordings, all with the same columns."""
    if not is_several(given):
        return [_record(name, given, columns)]
    records: list[Record] = []
    for i, item in enumerate(given):
        records.append(_record(f"{name}[{i}]", item, columns))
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
        return [Record(np.zeros((size, 1)), None) for size in sizes]
    records = read(name, given, columns)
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
    pairs = list(zip(read_inputs("u", u, inputs, [len(r.values) for r in ys]), ys, strict=True))
    for i, (a, b) in enumerate(pairs):
        where = f" in recording {i}" if len(pairs) > 1 else ""
        if len(a.values) != len(b.values):
            raise ValueError(
                f"Expected `u` and `y` of equal length{where}, one row a step. "
                f"Received {len(a.values)} and {len(b.values)} rows."
            )
        _indexes.check_same(f"`u` and `y`{where}", a.index, b.index)
        if a.times is not a.index and b.times is not b.index:
            _indexes.check_same(f"`u` and `y`{where}", a.times, b.times)
    return pairs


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


def values(pairs: Sequence[tuple[Record, Record]]) -> list[Pair]:
    return [(u.values, y.values) for u, y in pairs]


def varies(x: np.ndarray) -> np.ndarray:
    """For each column, whether it holds two different numbers."""
    return np.fmax.reduce(x) > np.fmin.reduce(x)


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
    if not kept:
        longest = max((len(y) for _, y in found), default=0)
        hint = " A list of arrays means several recordings." if len(pairs) > 1 else ""
        raise ValueError(
            f"Expected a record longer than {what}, {lags}. Received at most {longest} "
            f"row(s){' between gaps (NaN)' if missing else ''}.{hint}"
        )
    if unknown := np.flatnonzero(
        np.all([np.isnan(y).all(axis=0) for _, y in kept], axis=0)
    ).tolist():
        raise ValueError(
            f"Expected some values of each output. Column(s) {unknown} of `y` are all NaN."
        )
    notes = []
    if missing:
        notes.append(f"{missing} row(s) hold NaN, which leaves {len(found)} unbroken part(s).")
    if short := len(found) - len(kept):
        notes.append(f"Left out {short} part(s) no longer than {what}, {lags}.")
    if notes:
        _checks.warn(" ".join(notes))
    return kept


def check_plausible(parts: Sequence[Pair]) -> None:
    """Warns of what least squares would fit without complaint."""
    u, y = map(np.concatenate, zip(*parts, strict=True))
    for name, x in ("u", u), ("y", y):
        low, high = np.nanquantile(x, [0.02, 0.98], axis=0)
        wild = (np.maximum(low - x, x - high) > _WILD * (high - low)) & (high > low)
        for column in np.flatnonzero(wild.any(axis=0)):
            found = x[wild[:, column], column]
            _checks.warn(
                f"Column {column} of `{name}` has {len(found)} value(s), such as {found[0]:g}, far "
                f"outside its usual {low[column]:g} to {high[column]:g}. If they are faults, they "
                "will spoil the model: replace them by NaN."
            )
    for j in np.flatnonzero(varies(y)):
        for i in np.flatnonzero(((u == y[:, j, None]) | np.isnan(y[:, j, None])).all(axis=0)):
            _checks.warn(f"Column {i} of `u` is column {j} of `y`. Leave the outputs out of `u`.")


def _record(name: str, given: Any, columns: Columns | None) -> Record:
    values, given, index, times = _frames.read(name, given, columns.names if columns else None)
    shape, values = values.shape, values.reshape(len(values), -1)
    rows, width = values.shape
    if width != (columns.width if columns else min(rows, width)):
        hint = " It looks transposed: pass its `.T`." if width > rows else ""
        raise ValueError(
            f"Expected `{name}` of shape (time, {columns.width if columns else 'channels'}). "
            f"Received shape {shape}.{hint}"
        )
    if np.isinf(values).any():
        row, column = np.argwhere(np.isinf(values))[0]
        raise ValueError(
            f"Expected `{name}` to be finite. Received infinity at row {row}, column {column}. "
            "Replace it by NaN to mark a gap."
        )
    _indexes.check(name, times, columns.spacing if columns else None)
    return Record(values, given, times if index is None else index, times)
