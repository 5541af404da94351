"""Data frames and series of any library, through Narwhals."""

from collections.abc import Sequence
from decimal import Decimal
from numbers import Real
from typing import Any

import narwhals as nw
import numpy as np

from keras_rnnbook import _indexes
from keras_rnnbook._indexes import Index

Table = nw.DataFrame[Any] | nw.Series[Any]


def table(x: Any, what: str, names: Sequence[str] | None = None) -> Table | None:
    """None for anything else. A frame must have each of the `names` once, or else each column."""
    try:
        found = nw.from_native(x, allow_series=True, pass_through=True)
    except nw.exceptions.DuplicateError:
        present = list(map(str, x.columns))
        if not names or any(present.count(name) != 1 for name in names):
            raise _not_once(what, names or sorted(set(present)), present) from None
        return table(x[[column for column in x.columns if str(column) in names]], what)
    if isinstance(found, nw.LazyFrame):
        return found.collect()
    return found if isinstance(found, nw.DataFrame | nw.Series) else None


def by_name(frame: nw.DataFrame[Any], what: str, names: Sequence[str]) -> nw.DataFrame[Any]:
    present = list(map(str, frame.columns))
    if any(present.count(name) != 1 for name in names):
        raise _not_once(what, names, present)
    return frame[:, [present.index(name) for name in names]]


def read(
    name: str, given: Any, names: Sequence[str] | None
) -> tuple[np.ndarray, Any, Index, Index]:
    """The numbers of an array or a table, `(time,)` or `(time, channels)`.

    Also returns what was given, cut to those columns; its index; and its times, or else that again.
    """
    what = f"`{name}`"
    found = table(given, what, names)
    index = times = None if found is None else nw.maybe_get_index(found)
    if isinstance(found, nw.DataFrame):
        present = found.columns
        if not _indexes.is_timed(index) and (column := _column_of_times(found)) is not None:
            times, present = column, [key for key in present if key != column.name]
        given = by_name(found, what, names or list(map(str, present)))
        parts = [_numbers(f"column '{x.name}' of {what}", x) for x in given.iter_columns()]
        values = np.column_stack(parts) if parts else np.zeros((0, 0))
    else:
        values = _numbers(what, given := given if found is None else found)
    if values.ndim not in (1, 2) or not values.size:
        raise ValueError(
            f"Expected `{name}` of shape (time,) or (time, channels), and not empty. "
            f"Received shape {values.shape}."
        )
    return values, given, index, times


def _not_once(what: str, names: Sequence[str], present: list[str]) -> ValueError:
    return ValueError(
        f"Expected {what} to have each of the columns {list(names)} once. Received: {present}. "
        "Pass `.to_numpy()` to match columns by position."
    )


def _column_of_times(frame: nw.DataFrame[Any]) -> Index:
    """A frame's only column of dates, as such or in ISO text, if that moves on from row to row."""
    dated = (x for x in frame.iter_columns() if x.dtype in (nw.Date, nw.Datetime, nw.String))
    labels = (_indexes.of_values(x.to_list()).rename(x.name) for x in dated)
    if len(found := list(filter(_indexes.is_timed, labels))) != 1:
        return None
    usual = _indexes.spacing(times := found[0])
    return times if len(times) == 1 or (usual and usual.step) else None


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
                    "Drop or encode text and dates, or make them NaN by `pd.to_numeric`."
                )
    return np.asarray(np.ma.filled(array.astype(np.float64), np.nan))
