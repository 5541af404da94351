"""Data frames and series of any library, through Narwhals."""

from collections.abc import Sequence
from typing import Any

import narwhals as nw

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


def _not_once(what: str, names: Sequence[str], present: list[str]) -> ValueError:
    return ValueError(
        f"Expected {what} to have each of the columns {list(names)} once. Received: {present}. "
        "Pass `.to_numpy()` to match columns by position."
    )
