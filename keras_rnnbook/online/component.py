"""NumPy state that passes from call to call, and a delay line that is made of it."""

import math
from collections.abc import Mapping
from typing import ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from keras_rnnbook._types import T

MAX_DELAY_BYTES = 2**30  # for all the time steps that wait for their targets
NEW = -1  # Among the indices of batch elements, this stands for a new one.
_MIN_SPARE_STEPS = 8


class Component:
    """A part of a learner or a forecaster that remembers arrays between calls.

    A call works on a `copy`, and keeps it only if it succeeds. The copy shares its arrays with the
    original, so a component replaces an array instead of changing it in place.

    Attributes:
        keys: For each key in a stored file, the attribute that holds its array.
        fresh_values: For each attribute that has a batch axis, the value of a new batch element.
            A component starts with no batch elements.
    """

    keys: ClassVar[Mapping[str, str]] = {}
    fresh_values: Mapping[str, ArrayLike] = {}

    def parts(self) -> Mapping[str, "Component | None"]:
        """Return the components that this one holds, each under the prefix of its keys."""
        return {}

    def copy(self) -> Self:
        """Return a component that goes on from here without affecting this one."""
        clone = shallow_copy(self)
        for name, value in vars(self).items():
            if isinstance(value, Component):
                setattr(clone, name, value.copy())
        return clone

    def select(self, elements: np.ndarray) -> None:
        """Go on with the batch elements of these indices, among which may be `NEW`."""
        for name, fresh in self.fresh_values.items():
            setattr(self, name, select_elements(getattr(self, name), elements, fresh))
        for part in self._existing_parts().values():
            part.select(elements)

    def bytes_per_element(self) -> int:
        """Return the memory that each batch element takes."""
        arrays = [getattr(self, name) for name in self.fresh_values]
        size = sum(x.itemsize * math.prod(x.shape[1:]) for x in arrays)
        return size + sum(part.bytes_per_element() for part in self._existing_parts().values())

    def arrays(self) -> dict[str, np.ndarray]:
        """Return a copy of everything that a file holds of this component, by key."""
        arrays = {key: getattr(self, name).copy() for key, name in self.keys.items()}
        for prefix, part in self._existing_parts().items():
            arrays |= {prefix + key: x for key, x in part.arrays().items()}
        return arrays

    def restore(self, arrays: Mapping[str, np.ndarray], prefix: str = "") -> None:
        """Go on from what `arrays` returned. A missing key is an error."""
        for key, name in self.keys.items():
            dtype = getattr(self, name).dtype
            setattr(self, name, stored_array(arrays, prefix + key).astype(dtype))
        for part_prefix, part in self._existing_parts().items():
            part.restore(arrays, prefix + part_prefix)

    def _existing_parts(self) -> dict[str, "Component"]:
        return {prefix: part for prefix, part in self.parts().items() if part is not None}


class DelayBuffer(Component):
    """Returns each time step of `(batch, time, *shape)` again, `delay` time steps later.

    A call takes time in proportion to its own length, and not to the delay. It appends to spare
    room behind the time steps that are held, which a copy cannot see.
    """

    keys: ClassVar = {"ring": "held"}

    def __init__(
        self,
        delay: int,
        shape: tuple[int, ...],
        dtype: DTypeLike = float,
        fresh_value: ArrayLike = np.nan,
    ) -> None:
        self._delay = delay
        self.held = np.zeros((0, delay, *shape), dtype)
        self.fresh_values = {"held": fresh_value}

    @property
    def held(self) -> np.ndarray:
        """The last `delay` time steps, `(batch, delay, *shape)`, with the oldest first."""
        return self._buffer[:, self._start : self._start + self._delay]

    @held.setter
    def held(self, steps: np.ndarray) -> None:
        self._buffer = steps
        self._start = 0

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """Take the next time steps, and return as many earlier ones. Do not change the result."""
        if not self._delay:
            return x
        length = x.shape[1]
        if self._start + self._delay + length > self._buffer.shape[1]:
            self._make_room(length)
        start = self._start
        self._buffer[:, start + self._delay : start + self._delay + length] = x
        self._start = start + length
        return self._buffer[:, start : start + length]

    def _make_room(self, length: int) -> None:
        held = self.held
        spare = max(length, self._delay // 4, _MIN_SPARE_STEPS)
        buffer = np.empty((len(held), self._delay + spare, *held.shape[2:]), held.dtype)
        buffer[:, : self._delay] = held
        self.held = buffer


def shallow_copy(original: T) -> T:
    """Return what `copy.copy` would, in a fraction of its time. Each call makes several."""
    clone = object.__new__(type(original))
    vars(clone).update(vars(original))
    return clone


def stored_array(arrays: Mapping[str, np.ndarray], key: str) -> np.ndarray:
    """Return one array of a stored state, or raise an error that names it."""
    if key not in arrays:
        raise ValueError(
            f"Expected the stored state to hold '{key}'. It does not, so it is damaged. "
            "Use another copy."
        )
    return arrays[key]


def select_elements(x: np.ndarray, elements: np.ndarray, fresh_value: ArrayLike) -> np.ndarray:
    """Return the batch elements of these indices, with `fresh_value` for each `NEW`."""
    selected = np.empty((len(elements), *x.shape[1:]), x.dtype)
    selected[:] = fresh_value
    exists = elements != NEW
    selected[exists] = x[elements[exists]]
    return selected


def nan_unless(valid: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Return `x` with NaN where the flags for its leading axes are False."""
    return np.where(valid.reshape(valid.shape + (1,) * (x.ndim - valid.ndim)), x, np.nan)


def forward_fill(x: np.ndarray, before: np.ndarray) -> np.ndarray:
    """Replace each NaN in `(batch, time, ...)` by the latest value, which at first is `before`."""
    if x.shape[1] == 1:
        return np.where(np.isnan(x), before[:, None], x)
    if not np.isnan(x).any():
        return x
    x = np.concatenate([before[:, None], x], axis=1)
    steps = np.arange(x.shape[1]).reshape(-1, *[1] * (x.ndim - 2))
    latest_steps = np.maximum.accumulate(steps * ~np.isnan(x), axis=1)
    return np.take_along_axis(x, latest_steps, axis=1)[:, 1:]


def check_size(size: int, name: str, value: int, advice: str, limit: int = MAX_DELAY_BYTES) -> None:
    """Refuse the `value` of an argument, at which the delayed time steps take `size` bytes."""
    if size > limit:
        raise ValueError(
            f"Expected what waits for its targets to fit in {limit / 2**30:g} GiB. Received "
            f"{name}={value}, at which it takes {size / 2**30:.3g} GiB. {advice}."
        )
