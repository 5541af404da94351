"""Arrays that pass from call to call, and the delay line."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from keras_rnnbook import _files

LIMIT = 2**30  # bytes, for the steps that wait for their targets
FRESH = -1  # among row numbers, stands for a new row


class Memory:
    """Its arrays, and those of the memories in its attributes, are all that it stores.

    It starts without rows. `blanks` names the arrays that have them, with a new row's value.
    """

    blanks: Mapping[str, Any] = {}

    def take(self, rows: np.ndarray) -> None:
        """Goes on with the rows of these numbers."""
        for name, blank in self.blanks.items():
            setattr(self, name, taken(getattr(self, name), rows, blank))
        for _, part in self._parts():
            part.take(rows)

    def row_bytes(self) -> int:
        own = [getattr(self, name) for name in self.blanks]
        sizes = [x.itemsize * int(np.prod(x.shape[1:], dtype=object)) for x in own]
        return sum(sizes) + sum(part.row_bytes() for _, part in self._parts())

    def arrays(self) -> dict[str, np.ndarray]:
        found = {name: x.copy() for name, x in vars(self).items() if _is_array(x)}
        for prefix, part in self._parts():
            found |= {f"{prefix}/{name}": x for name, x in part.arrays().items()}
        return found

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        """What an earlier format lacks stays as it is."""
        for name, x in vars(self).items():
            if _is_array(x) and name in arrays:
                setattr(self, name, arrays[name].astype(x.dtype))
        for prefix, part in self._parts():
            part.restore(_files.section(arrays, prefix))

    def _parts(self) -> Iterator[tuple[str, "Memory"]]:
        for name, x in vars(self).items():
            for key, part in x.items() if isinstance(x, dict) else [("", x)]:
                if isinstance(part, Memory):
                    yield f"{name.lstrip('_')}{key}", part


class DelayLine(Memory):
    """Gives back `(batch, time, ...)` some steps later. A call's time is that of its own steps."""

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

    def arrays(self) -> dict[str, np.ndarray]:
        """The oldest step first."""
        delay = self.ring.shape[1]
        return {"ring": self.ring[:, (self.steps + np.arange(delay)) % delay], "steps": np.array(0)}


def _is_array(x: object) -> bool:
    """Export puts tensors in their place."""
    return hasattr(x, "__array_function__")


def taken(x: np.ndarray, rows: np.ndarray, blank: Any = 0) -> np.ndarray:
    result = np.empty((len(rows), *x.shape[1:]), x.dtype)
    result[:], kept = blank, rows != FRESH
    result[kept] = x[rows[kept]]
    return result


def only(valid: np.ndarray, x: np.ndarray) -> np.ndarray:
    """NaN where the flags for its leading axes are False."""
    return np.where(valid.reshape(valid.shape + (1,) * (x.ndim - valid.ndim)), x, np.nan)


def check_size(size: int, name: str, value: int, advice: str) -> None:
    if size > LIMIT:
        raise ValueError(
            f"Expected what waits for its targets to fit in {LIMIT / 2**30:g} GiB. Received "
            f"{name}={value}, at which it takes {size / 2**30:.3g} GiB. {advice}."
        )
