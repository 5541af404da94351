"""C statements, with the arrays that each of them reads and writes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np


@dataclass(eq=False)
class Array:
    """An array in the generated code. One that holds a single value is a plain variable.

    Attributes:
        name: Its name in the code.
        is_external: Whether it exists outside the function, as an argument or as a constant.
        is_state: Whether it is a state tensor, whose storage other arrays may take over.
    """

    name: str
    dtype: np.dtype
    size: int
    is_external: bool = False
    is_state: bool = False

    @property
    def is_variable(self) -> bool:
        """Whether it is declared as a plain variable."""
        return self.size == 1 and not self.is_external

    @property
    def can_share(self) -> bool:
        """Whether its storage may also be that of other arrays."""
        return self.is_state or (self.size > 1 and not self.is_external)

    @property
    def nbytes(self) -> int:
        """The size of its values."""
        return self.size * self.dtype.itemsize

    def at(self, index: str | int) -> str:
        """Return the expression for one of its values."""
        return self.name if self.is_variable else f"{self.name}[{index}]"


class Arrays:
    """Makes the arrays of one function. Equal constants are stored once."""

    def __init__(self) -> None:
        self.constants: dict[Array, np.ndarray] = {}
        self._by_content: dict[tuple[np.dtype, bytes], Array] = {}
        self._count = 0

    def new(self, dtype: np.dtype, size: int) -> Array:
        """Return an array under a new name."""
        self._count += 1
        return Array(f"v{self._count}", dtype, size)

    def constant(self, values: np.ndarray) -> Array:
        """Return the array that holds these values."""
        content = values.dtype, values.tobytes()
        if content not in self._by_content:
            name = f"rb_constant_{len(self.constants)}"
            self._by_content[content] = Array(name, values.dtype, values.size, is_external=True)
            self.constants[self._by_content[content]] = values.ravel()
        return self._by_content[content]


@dataclass(eq=False)
class Statement:
    """Some lines of code.

    Attributes:
        reads: The arrays whose earlier values it needs.
        writes: The arrays that it fills.
        overwritable: Those of `reads` whose storage it could write its one result to.
        operations: The number of arithmetic operations that it makes, at most.
        can_fail: Whether it may end the function with an error.
        local_bytes: The size of the sums that it declares for itself.
    """

    lines: Sequence[str] = ()
    reads: Collection[Array] = ()
    writes: Collection[Array] = ()
    overwritable: Collection[Array] = ()
    operations: int = 0
    can_fail: bool = False
    local_bytes: int = 0


class Copy(Statement):
    """Copies an array. It is left out if the two end up sharing their storage."""

    def __init__(self, source: Array, target: Array) -> None:
        super().__init__(reads=[source], writes=[target], overwritable=[source])
        self.source = source
        self.target = target


@dataclass(eq=False)
class Compound(Statement):
    """A branch or a loop. `lines` holds the line that opens each of its blocks.

    `reads` holds all that it needs from outside, and `condition` what those lines themselves read.
    """

    blocks: Sequence[Sequence[Statement]] = field(default_factory=list)
    condition: Collection[Array] = ()
    is_loop: bool = False


def flatten(statements: Sequence[Statement]) -> list[Statement]:
    """Return the statements and all those within them."""
    flat = []
    for statement in statements:
        flat.append(statement)
        if isinstance(statement, Compound):
            flat += [inner for block in statement.blocks for inner in flatten(block)]
    return flat
