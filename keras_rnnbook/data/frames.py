"""Reads arrays, and the data frames and series of any library, through Narwhals."""

from collections.abc import Sequence
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple, Protocol, TypeAlias

import narwhals as nw
import numpy as np
from numpy.typing import ArrayLike

from keras_rnnbook.data.time_columns import find_time_columns
from keras_rnnbook.data.times import Index, Times, parse_times


class NativeTable(Protocol):
    """A data frame or a series of pandas, Polars, Arrow or another library that Narwhals reads."""

    def __getattr__(self, name: str) -> Any: ...


TableLike: TypeAlias = ArrayLike | NativeTable


class TableForm(NamedTuple):
    """How a table was given, so that results can be returned alike.

    Attributes:
        rank: 1 for a vector or a series, and 2 for a matrix or a frame.
        library: The name that Narwhals has for it, or None for an array.
        columns: The names of the channels.
        time_column: The name of the column that held the times, if one did.
    """

    rank: int
    library: str | None = None
    columns: Sequence[Any] = ()
    time_column: Any = None

    def make_table(
        self, values: np.ndarray, index: Index, times: Index = None
    ) -> np.ndarray | NativeTable:
        """Return `(time, channels)` in this form.

        Args:
            values: The table's numbers.
            index: Its index, if the library has such a thing, or None for the default one.
            times: Otherwise, these fill the time column, if the form has one.
        """
        if self.library is None:
            return values[:, 0] if self.rank == 1 else values
        backend: Any = nw.Implementation(self.library)
        has_index = backend.is_pandas_like()
        if self.rank == 1:
            table = nw.new_series(self.columns[0], values[:, 0], backend=backend).to_native()
        else:
            columns = dict(zip(self.columns, values.T, strict=True))
            if not has_index and self.time_column is not None and times is not None:
                columns = {self.time_column: times.tolist()} | columns
            table = nw.from_dict(columns, backend=backend).to_native()
        if has_index and index is not None:
            table.index = index
        return table


class Table(NamedTuple):
    """A table as it was read.

    Attributes:
        values: `(rows, channels)` in float64, with NaN for a missing value.
        form: How it was given.
        index: Its index, if its library has such a thing.
        times: Those of its rows, from the index or from some columns, if it has any.
    """

    values: np.ndarray
    form: TableForm
    index: Index = None
    times: Times | None = None

    @property
    def names(self) -> list[str] | None:
        """Those of a frame's channels, as text. Other tables have none."""
        is_frame = self.form.library is not None and self.form.rank == 2
        return list(map(str, self.form.columns)) if is_frame else None


def to_narwhals(
    x: Any, description: str, names: Sequence[str] | None = None
) -> nw.DataFrame[Any] | nw.Series[Any] | None:
    """Return a frame or a series wrapped by Narwhals, or None for anything else.

    Args:
        x: What the user gave.
        description: Names it in a message.
        names: The columns that a frame must have exactly once. By default that is all of them.
    """
    if isinstance(x, np.ndarray):  # Narwhals would try each library in turn.
        return None
    try:
        wrapped = nw.from_native(x, allow_series=True, pass_through=True)
    except nw.exceptions.DuplicateError:
        present = list(map(str, x.columns))
        if not names or any(present.count(name) != 1 for name in names):
            raise _columns_error(description, names or sorted(set(present)), present) from None
        wanted = [column for column in x.columns if str(column) in names]
        return to_narwhals(x[wanted], description)
    if isinstance(wrapped, nw.LazyFrame):
        return wrapped.collect()
    return wrapped if isinstance(wrapped, nw.DataFrame | nw.Series) else None


def select_columns(
    frame: nw.DataFrame[Any], description: str, names: Sequence[str]
) -> nw.DataFrame[Any]:
    """Return the columns of these names, in this order. The frame must have each exactly once."""
    present = list(map(str, frame.columns))
    if any(present.count(name) != 1 for name in names):
        raise _columns_error(description, names, present)
    return frame[:, [present.index(name) for name in names]]


def read_table(name: str, given: Any, names: Sequence[str] | None, inputs: bool = False) -> Table:
    """Read an array, a series or a frame.

    Args:
        name: That of the argument, for messages.
        given: What the user gave.
        names: The columns to take from a frame. By default those are all but the times.
        inputs: Whether it holds inputs. Columns of years or months then also stay channels, as
            for a trend or a season.
    """
    description = f"`{name}`"
    wrapped = to_narwhals(given, description, names)
    index = None if wrapped is None else nw.maybe_get_index(wrapped)
    times = None if index is None else parse_times(index)
    if isinstance(wrapped, nw.DataFrame):
        values, form, times = _read_frame(wrapped, description, names, inputs, times)
    elif wrapped is not None:
        values = _to_floats(wrapped, description)
        form = TableForm(1, wrapped.implementation.value, [wrapped.name])
    else:
        values = _to_floats(given, description)
        form = TableForm(values.ndim)
    if values.ndim not in (1, 2) or not values.size:
        raise ValueError(
            f"Expected `{name}` of shape (time,) or (time, channels), and not empty. "
            f"Received shape {values.shape}."
        )
    return Table(values.reshape(len(values), -1), form, index, times)


def _read_frame(
    frame: nw.DataFrame[Any],
    description: str,
    names: Sequence[str] | None,
    inputs: bool,
    index_times: Times | None,
) -> tuple[np.ndarray, TableForm, Times | None]:
    """Return a frame's values, form and times. Dates in the index take precedence over columns."""
    index_has_dates = index_times is not None and index_times.unit == "seconds"
    time_columns = None if index_has_dates else find_time_columns(frame, names)
    times = index_times
    time_column = None
    channels = frame.columns
    if time_columns:
        times = time_columns.times
        time_column = times.labels.name
        if not (inputs and time_columns.may_be_inputs):
            channels = [name for name in channels if name not in time_columns.names]

    frame = select_columns(frame, description, names or list(map(str, channels)))
    columns = [_to_floats(x, f"column '{x.name}' of {description}") for x in frame.iter_columns()]
    values = np.column_stack(columns) if columns else np.zeros((0, 0))
    return values, TableForm(2, frame.implementation.value, frame.columns, time_column), times


def _columns_error(description: str, names: Sequence[str], present: list[str]) -> ValueError:
    return ValueError(
        f"Expected {description} to have each of the columns {list(names)} once. "
        f"Received: {present}. Pass `.to_numpy()` to match columns by position."
    )


def _to_floats(given: Any, description: str) -> np.ndarray:
    """Return a series or anything like an array in float64, with NaN for a missing value."""
    if isinstance(given, nw.Series):
        if given.dtype.is_numeric() or given.dtype == nw.Boolean:
            given = given.cast(nw.Float64)
        given = given.to_numpy()
    try:
        array = np.asanyarray(given)
    except ValueError:
        raise ValueError(f"Expected the rows of {description} to be of one length.") from None
    if array.dtype.kind not in "biuf":
        for item in array.flat:
            is_number_or_missing = item is None or isinstance(item, Real | Decimal)
            if array.dtype != object or not is_number_or_missing:
                raise ValueError(
                    f"Expected {description} to hold real numbers. Received {item!r}. "
                    "Drop or encode text and dates, or make them NaN by `pd.to_numeric`. If it is "
                    "the row's time, parse it by `pd.to_datetime`. Pass one row as `.iloc[[i]]`."
                )
    return np.asarray(np.ma.filled(array.astype(np.float64), np.nan))
