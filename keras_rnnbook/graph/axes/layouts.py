"""Layouts, which say where the batch and time lie in the axes of a tensor.

An axis is a product of factors, of which the first varies slowest. A tensor `(batch, time, 8, 4)`
has the layout `((BATCH,), (TIME,), (8,), (4,))`. With its 8 bands moved into the batch, it has
`((BATCH, 8), (TIME,), (4,))`. `BATCH` and `TIME` are the free factors, and all others are fixed.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from math import prod
from typing import Any, NamedTuple, TypeAlias

import numpy as np


class Free(Enum):
    """A factor whose size differs between a chunk and a whole batch of sequences."""

    BATCH = "the batch"
    TIME = "time"


BATCH = Free.BATCH
TIME = Free.TIME

Factor: TypeAlias = Free | int | None  # None is a size that is not known.
Axis: TypeAlias = tuple[Factor, ...]  # An axis of size 1 has no factors.
Layout: TypeAlias = tuple[Axis, ...]


class AxisError(Exception):
    """Code cannot be shown to treat each step alone. The message is a clause about "it".

    Attributes:
        is_certain: Whether the code is seen to mix, and is not just beyond the analysis.
    """

    def __init__(self, reason: str, is_certain: bool = False) -> None:
        super().__init__(reason)
        self.is_certain = is_certain


class MixingError(AxisError):
    """An operation is seen to read other time steps or batch elements."""

    def __init__(self, reason: str, is_certain: bool = True) -> None:
        super().__init__(reason, is_certain)


@dataclass(frozen=True)
class Size:
    """A number that is `count` times the batch size, the length, or both."""

    count: int
    free: frozenset[Free]

    def __mul__(self, other: "Size | int") -> "Size | int":
        if isinstance(other, Size):
            if self.free & other.free:
                raise AxisError("squares the length or the batch size")
            return Size(self.count * other.count, self.free | other.free)
        return Size(self.count * int(other), self.free) if other else 0

    __rmul__ = __mul__


class Window(NamedTuple):
    """Which steps of a call's input each step of a tensor reads.

    Step `t` reads those from `stride * t + first` to `stride * t + last`, where the input is zero
    outside its length. The tensor has that step if the input has the step `stride * t + end`.

    Attributes:
        is_input: Whether the tensor holds only values of the input and zeros.
    """

    first: int = 0
    last: int = 0
    end: int = 0
    stride: int = 1
    is_input: bool = False

    @property
    def is_one_step(self) -> bool:
        """Whether each step reads just that step of the input."""
        return self._replace(is_input=False) == Window()


@dataclass(frozen=True)
class Value:
    """What is known of a tensor.

    Unless it has a fault, its entries for one batch element and time step depend neither on other
    batch elements, nor on later steps, nor on where the chunk starts or ends.

    Attributes:
        layout: Its layout, or None if not even the rank is known.
        reads_steps: Whether it may differ from one time step to the next.
        is_summary: Whether it sums up a whole sequence, as a last state does.
        contents: The entries of a small tensor of integers, if they are known. They may be `Size`s.
        fault: Why the above does not hold. That matters only if the tensor reaches an output.
        window: The steps that each step reads, if windows are followed. Those may be later ones.
        statistics: Those of the input over time that it is computed from, if windows are followed.
    """

    layout: Layout | None
    reads_steps: bool = False
    is_summary: bool = False
    contents: np.ndarray | None = None
    fault: AxisError | None = None
    window: Window = field(default_factory=Window)
    statistics: frozenset[str] = frozenset()

    @property
    def axes(self) -> Layout:
        """The layout, which must be known."""
        if self.layout is None:
            raise AxisError("takes a tensor of unknown rank")
        return self.layout

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self.axes)

    @property
    def free(self) -> list[Free]:
        """The free factors of all axes."""
        return free_factors(*self.layout or ())

    @property
    def holds_sizes(self) -> bool:
        """Whether some entry may depend on the batch size or the length."""
        return self.contents is not None and self.contents.dtype == object

    def entries(self) -> list[Any]:
        """Return the contents, which must be known, as a flat list."""
        entries = None if self.contents is None else self.contents.ravel().tolist()
        if entries is None or not all(isinstance(x, int | Size) for x in entries):
            raise AxisError("takes an axis or a shape that is not known in advance")
        return entries


def free_factors(*axes: Axis) -> list[Free]:
    """Return the free factors of some axes, in order."""
    return [factor for axis in axes for factor in axis if isinstance(factor, Free)]


def make_axis(factors: Iterable[Factor]) -> Axis:
    """Return an axis in its one spelling: without ones, and with neighbouring numbers joined."""
    axis: list[Factor] = []
    for factor in factors:
        if isinstance(factor, int) and axis and isinstance(axis[-1], int):
            axis[-1] *= factor
        elif factor != 1:
            axis.append(factor)
    return tuple(axis)


def fixed_layout(shape: Iterable[int | None]) -> Layout:
    """Return the layout of a shape that has neither a batch axis nor a time axis."""
    return tuple(make_axis([size]) for size in shape)


def size_of(*axes: Axis) -> Size | int | None:
    """Return the number of entries in some axes together, or None if it is not known."""
    factors = [factor for axis in axes for factor in axis]
    if None in factors:
        return None
    count = prod(factor for factor in factors if isinstance(factor, int))
    free = free_factors(*axes)
    return Size(count, frozenset(free)) if free else count


def axis_of(size: Size | int) -> Axis:
    """Return a new axis of this size. The batch comes first in it, as it does in most code."""
    if isinstance(size, Size):
        return make_axis([*(factor for factor in Free if factor in size.free), size.count])
    return make_axis([size])


def static_shape(layout: Layout) -> list[int | None]:
    """Return the shape that a layout gives, with None for each size that is not fixed."""
    sizes = [size_of(axis) for axis in layout]
    return [size if isinstance(size, int) else None for size in sizes]


def divide(size: Size | int, divisor: Size | int) -> Size | int:
    """Return a quotient of sizes, which must be exact for every batch size and length."""
    count, free = _parts(size)
    divisor_count, divisor_free = _parts(divisor)
    if not divisor_count or count % divisor_count or not divisor_free <= free:
        raise AxisError("cuts time or the batch into parts", is_certain=True)
    left = free - divisor_free
    return Size(count // divisor_count, left) if left else count // divisor_count


def regroup(layout: Layout, sizes: Sequence[Size | int]) -> Layout:
    """Return the layout after a reshape to `sizes`, of which one may be -1."""
    total = size_of(*layout)
    if total is None:
        raise AxisError("reshapes a tensor whose size is not known")
    given: Any = prod(size for size in sizes if size != -1)
    sizes = [divide(total, given) if size == -1 else size for size in sizes]
    shuffles = AxisError("moves values between time steps or batch elements", is_certain=True)

    remaining = list(make_axis(factor for axis in layout for factor in axis))
    axes = []
    for size in sizes:
        taken: list[Factor] = []
        while _parts(size)[1] - set(taken):
            if not remaining:
                raise shuffles
            taken.append(remaining.pop(0))
        missing = divide(size, size_of(tuple(taken)) or 0)
        if missing != 1:
            head = remaining[0] if remaining else None
            if not (isinstance(head, int) and isinstance(missing, int)) or head % missing:
                raise shuffles
            remaining = list(make_axis([head // missing, *remaining[1:]]))
            taken.append(missing)
        axes.append(make_axis(taken))
    if remaining:
        raise shuffles
    return tuple(axes)


def broadcast(axes: Iterable[Axis]) -> Axis:
    """Return the axis on which an operation pairs the entries of several."""
    distinct = set(axes) - {()}
    free = free_factors(*distinct)
    if len(distinct) > 1 and free:
        along = TIME if TIME in free else BATCH
        raise AxisError(f"pairs {along.value} with another axis", (None,) not in distinct)
    return min(distinct, key=lambda axis: None in axis, default=())


def _parts(size: Size | int) -> tuple[int, frozenset[Free]]:
    return (size.count, size.free) if isinstance(size, Size) else (size, frozenset())
