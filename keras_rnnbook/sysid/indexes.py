"""What a pandas index says about the order of rows. None stands for a record without one."""

import sys
from collections.abc import Hashable
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

Index: TypeAlias = "pd.Index"
_BY_POSITION = "pass `.to_numpy()` to take the rows as they come."


def is_pandas(x: object, *classes: str) -> bool:
    """Whoever holds a pandas object has imported pandas, so this library need not."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(x, tuple(getattr(pandas, c) for c in classes))


def check_order(name: str, index: Index) -> None:
    timed = is_pandas(index, "DatetimeIndex", "PeriodIndex", "TimedeltaIndex")
    if timed and not index.dropna().is_monotonic_increasing:
        raise ValueError(
            f"Expected the rows of `{name}` in order of time. Received an index that steps back. "
            f"Call `.sort_index()`, or {_BY_POSITION}"
        )


def check_same(what: str, a: Index, b: Index) -> None:
    if a is not None and b is not None and not a.equals(b):
        raise ValueError(
            f"Expected {what} to have the same index. Received {a[0]} … {a[-1]} and "
            f"{b[0]} … {b[-1]}. Align them, or {_BY_POSITION}"
        )


def after(past: Index, future: Index, steps: int) -> Index:
    """The index of a forecast: that of its inputs, or the past continued, or row numbers."""
    if past is None:
        return future
    if future is None or future.equals(sys.modules["pandas"].RangeIndex(steps)):  # not chosen
        continued = _continued(past, steps)
        return np.arange(steps) + len(past) if continued is None else continued
    if not _follows(past, future[0]):
        raise ValueError(
            f"Expected `u_future` to begin one row after the end of `y`, which is {past[-1]}. "
            f"Received an index from {future[0]}. Align them, or {_BY_POSITION}"
        )
    return future


def _follows(past: Index, label: Hashable) -> bool:
    continued = _continued(past, 2)
    try:
        if continued is None:
            return bool(label > past[-1] if past.dtype.kind in "ifmM" else label != past[-1])
        around = sys.modules["pandas"].Index([past[-1], *continued])
        return bool(around.get_indexer([label], method="nearest")[0] == 1)
    except TypeError:  # labels of different kinds
        return False


def _continued(index: Index, steps: int) -> Index:
    """The next labels of a regular index, or None."""
    ahead = np.arange(1, steps + 1)
    if is_pandas(index, "DatetimeIndex"):
        step = index.freq or type(index)(index, "infer").freq
        dates = sys.modules["pandas"].date_range
        return dates(index[-1], periods=steps + 1, freq=step)[1:] if step else None
    if is_pandas(index, "PeriodIndex"):
        return [index[-1] + int(n) for n in ahead]
    if index.dtype.kind in "ifm":
        gaps = np.diff(index) if len(index) > 1 else np.array([getattr(index, "step", 0)])
        if gaps[0] and np.allclose(gaps / gaps[0], 1):
            return index[-1] + gaps[0] * ahead
    return None
