"""Arrays that pass from call to call, and the delay line."""

from collections.abc import Mapping
from typing import Any

import numpy as np

LIMIT = 2**30  # bytes, for the steps that wait for their targets
FRESH = -1  # among row numbers, stands for a new row


class Memory:
    """What a file holds is spelled out: the arrays named in `keys`, and those of the `parts`.

    It starts without rows. `blanks` names the arrays that have them, with a new row's value.
    """

    keys: tuple[str, ...] = ()
    blanks: Mapping[str, Any] = {}

    def parts(self) -> Mapping[str, "Memory | None"]:
        """Each under the prefix of its keys."""
        return {}

    def take(self, rows: np.ndarray) -> None:
        """Goes on with the rows of these numbers."""
        for name, blank in self.blanks.items():
            setattr(self, name, taken(getattr(self, name), rows, blank))
        for _, part in self._existing_parts():
            part.take(rows)

    def row_bytes(self) -> int:
        own = [getattr(self, name) for name in self.blanks]
        sizes = [x.itemsize * int(np.prod(x.shape[1:], dtype=object)) for x in own]
        return sum(sizes) + sum(part.row_bytes() for _, part in self._existing_parts())

    def arrays(self) -> dict[str, np.ndarray]:
        found = {key: getattr(self, key).copy() for key in self.keys}
        for prefix, part in self._existing_parts():
            found |= {prefix + key: x for key, x in part.arrays().items()}
        return found

    def restore(self, arrays: Mapping[str, np.ndarray], prefix: str = "") -> None:
        for key in self.keys:
            setattr(self, key, stored(arrays, prefix + key).astype(getattr(self, key).dtype))
        for own, part in self._existing_parts():
            part.restore(arrays, prefix + own)

    def _existing_parts(self) -> list[tuple[str, "Memory"]]:
        return [(prefix, part) for prefix, part in self.parts().items() if part is not None]


class DelayLine(Memory):
    """Gives back `(batch, time, ...)` some steps later. A call's time is that of its own steps."""

    keys = ("ring", "steps")

    def __init__(
        self, delay: int, shape: tuple[int, ...], dtype: Any = float, blank: Any = np.nan
    ) -> None:
        self.ring, self.steps = np.zeros((0, delay, *shape), dtype), np.array(0)
        self.blanks = {"ring": blank}

    def __call__(self, x: np.ndarray) -> np.ndarray:
        if not (delay := self.ring.shape[1]):
            return x
        steps, held = x.shape[1], min(x.shape[1], delay)
        at = self.steps + np.arange(held)
        earlier = np.concatenate([self.ring[:, at % delay], x[:, : steps - held]], axis=1)
        self.ring[:, (at + steps - held) % delay] = x[:, steps - held :]
        self.steps = np.array(self.steps + steps)
        return earlier

    def place(self, ago: np.ndarray | int) -> np.ndarray:
        """The places in the `ring` of the steps that it took so many steps ago, from 1."""
        return (self.steps - ago) % self.ring.shape[1]

    def arrays(self) -> dict[str, np.ndarray]:
        """The oldest step first."""
        delay = self.ring.shape[1]
        return {"ring": self.ring[:, (self.steps + np.arange(delay)) % delay], "steps": np.array(0)}


def stored(arrays: Mapping[str, np.ndarray], key: str) -> np.ndarray:
    if key not in arrays:
        raise ValueError(
            f"Expected the stored state to hold '{key}'. It does not, so it is damaged. "
            "Use another copy."
        )
    return arrays[key]


def taken(x: np.ndarray, rows: np.ndarray, blank: Any = 0) -> np.ndarray:
    result = np.empty((len(rows), *x.shape[1:]), x.dtype)
    result[:], kept = blank, rows != FRESH
    result[kept] = x[rows[kept]]
    return result


def only(valid: np.ndarray, x: np.ndarray) -> np.ndarray:
    """NaN where the flags for its leading axes are False."""
    return np.where(valid.reshape(valid.shape + (1,) * (x.ndim - valid.ndim)), x, np.nan)


def carried_forward(x: np.ndarray, before: np.ndarray) -> np.ndarray:
    """`(batch, time, ...)` with the latest value for each NaN, which at first is `before`."""
    if x.shape[1] == 1:
        return np.where(np.isnan(x), before[:, None], x)
    if not np.isnan(x).any():
        return x
    x = np.concatenate([before[:, None], x], axis=1)
    steps = np.arange(x.shape[1]).reshape(-1, *[1] * (x.ndim - 2))
    return np.take_along_axis(x, np.maximum.accumulate(steps * ~np.isnan(x), axis=1), 1)[:, 1:]


def check_size(size: int, name: str, value: int, advice: str, limit: int = LIMIT) -> None:
    if size > limit:
        raise ValueError(
            f"Expected what waits for its targets to fit in {limit / 2**30:g} GiB. Received "
            f"{name}={value}, at which it takes {size / 2**30:.3g} GiB. {advice}."
        )
