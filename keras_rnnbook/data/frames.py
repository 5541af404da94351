"""Data frames and series of any library, through Narwhals."""

from collections.abc import Sequence
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple, Protocol, TypeAlias

import narwhals as nw
import numpy as np
from numpy.typing import ArrayLike

from keras_rnnbook.data import time_columns
from keras_rnnbook.data.times import Index, Times, parse_times


class NativeTable(Protocol):
    """A data frame or a series of pandas, Polars, Arrow or another library that Narwhals reads."""

    def __getattr__(self, name: str) -> Any: ...


TableLike: TypeAlias = ArrayLike | NativeTable


class TableForm(NamedTuple):
    """How a table was given, so that results can be given alike."""

    rank: int  # 1 for a vector or a series
    library: str | None = None  # None for an array
    columns: Sequence[Any] = ()
    time_column: Any = None

    def make_table(self, values: np.ndarray, index: Index, times: Index = None) -> Any:
        """`(time, channels)` in this form. A library without an index gets a column of `times`."""
        if self.library is None:
            return values[:, 0] if self.rank == 1 else values
        backend: Any = nw.Implementation(self.library)
        indexed = backend.is_pandas_like()
        if self.rank == 1:
            result = nw.new_series(self.columns[0], values[:, 0], backend=backend).to_native()
        else:
            columns = dict(zip(self.columns, values.T, strict=True))
            if not indexed and self.time_column is not None and times is not None:
                columns = {self.time_column: times.tolist()} | columns
            result = nw.from_dict(columns, backend=backend).to_native()
        if indexed and index is not None:
            result.index = index
        return result


class Table(NamedTuple):
    values: np.ndarray  # (rows, channels), float64
    form: TableForm
    index: Index = None
    times: Times | None = None  # from a column of times, or else from the index

    @property
    def names(self) -> list[str] | None:
        named = self.form.library is not None and self.form.rank == 2
        return list(map(str, self.form.columns)) if named else None


def to_narwhals(
    x: Any, what: str, names: Sequence[str] | None = None
) -> nw.DataFrame[Any] | nw.Series[Any] | None:
    """None for anything else. A frame must have each of the `names` once, or else each column."""
    try:
        found = nw.from_native(x, allow_series=True, pass_through=True)
    except nw.exceptions.DuplicateError:
        present = list(map(str, x.columns))
        if not names or any(present.count(name) != 1 for name in names):
            raise _not_once(what, names or sorted(set(present)), present) from None
        return to_narwhals(x[[column for column in x.columns if str(column) in names]], what)
    if isinstance(found, nw.LazyFrame):
        return found.collect()
    return found if isinstance(found, nw.DataFrame | nw.Series) else None


def select_columns(frame: nw.DataFrame[Any], what: str, names: Sequence[str]) -> nw.DataFrame[Any]:
    present = list(map(str, frame.columns))
    if any(present.count(name) != 1 for name in names):
        raise _not_once(what, names, present)
    return frame[:, [present.index(name) for name in names]]


def read_table(name: str, given: Any, names: Sequence[str] | None, inputs: bool = False) -> Table:
    """An array or a table, cut to the columns of these `names`.

    Among `inputs`, columns of years or months also stay inputs, as for a trend or a season.
    """
    what = f"`{name}`"
    found = to_narwhals(given, what, names)
    index = None if found is None else nw.maybe_get_index(found)
    times = None if index is None else parse_times(index)
    if isinstance(found, nw.DataFrame):
        present, time_column = found.columns, None
        undated = times is None or times.unit != "seconds"
        if undated and (own := time_columns.find(found, names)):
            times, time_column = own.times, own.times.labels.name
            present = [
                key for key in present if key not in own.columns or (inputs and own.calendar)
            ]
        found = select_columns(found, what, names or list(map(str, present)))
        parts = [_numbers(f"column '{x.name}' of {what}", x) for x in found.iter_columns()]
        values = np.column_stack(parts) if parts else np.zeros((0, 0))
        form = TableForm(2, found.implementation.value, found.columns, time_column)
    elif found is not None:
        values = _numbers(what, found)
        form = TableForm(1, found.implementation.value, [found.name])
    else:
        values = _numbers(what, given)
        form = TableForm(values.ndim)
    if values.ndim not in (1, 2) or not values.size:
        raise ValueError(
            f"Expected `{name}` of shape (time,) or (time, channels), and not empty. "
            f"Received shape {values.shape}."
        )
    return Table(values.reshape(len(values), -1), form, index, times)


def _not_once(what: str, names: Sequence[str], present: list[str]) -> ValueError:
    return ValueError(
        f"Expected {what} to have each of the columns {list(names)} once. Received: {present}. "
        "Pass `.to_numpy()` to match columns by position."
    )


def _numbers(what: str, given: Any) -> np.ndarray:
    if isinstance(given, nw.Series):
        numeric = given.dtype.is_numeric() or given.dtype == nw.Boolean
        given = (given.cast(nw.Float64) if numeric else given).to_numpy()
    try:
        array = np.asanyarray(given)
    except ValueError:
        raise ValueError(f"Expected the rows of {what} to be of one length.") from None
    if array.dtype.kind not in "biuf":
        for item in array.flat:
            if array.dtype != object or not (item is None or isinstance(item, Real | Decimal)):
                raise ValueError(
                    f"Expected {what} to hold real numbers. Received {item!r}. "
                    "Drop or encode text and dates, or make them NaN by `pd.to_numeric`. If it is "
                    "the row's time, parse it by `pd.to_datetime`. Pass one row as `.iloc[[i]]`."
                )
    return np.asarray(np.ma.filled(array.astype(np.float64), np.nan))
