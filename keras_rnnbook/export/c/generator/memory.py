"""Gives each array its storage, as a compiler gives variables their registers (Chaitin 1982).

Two arrays interfere if one is written while the other is still needed. A result takes the storage
of an operand that it does not interfere with, which is how the state comes to be updated in place.
The arrays that remain are packed, so that only those which interfere are kept apart.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from keras_rnnbook.export.c.generator.statements import Array, Compound, Copy, Statement, flatten

# Larger arrays are kept in the caller's struct, as a stack is often small.
_MAX_STACK_ARRAY_BYTES = 4096
_VECTOR_BYTES = 64

Arena = tuple[bool, np.dtype]  # whether it is on the stack, and the dtype of its arrays


class Memory:
    """The storage of the arrays that some statements use.

    Args:
        statements: The whole function.
        state: The arrays that must hold their values at its end.

    Attributes:
        arenas: The number of values in each block of storage for temporary arrays.
    """

    def __init__(self, statements: Sequence[Statement], state: Collection[Array]) -> None:
        self._interfering: dict[Array, set[Array]] = defaultdict(set)
        self._merged_into: dict[Array, Array] = {}
        self._offsets: dict[Array, int] = {}
        self.arenas: dict[Arena, int] = {}
        self._find_interference(statements, set(state))
        flat = [x for x in flatten(statements) if not isinstance(x, Compound)]
        # Each merger can rule out others, so those that save a copy come first.
        by_worth = sorted(flat, key=lambda x: isinstance(x, Copy))
        for statement in reversed(by_worth):
            for operand in statement.overwritable:
                self._try_to_merge(next(iter(statement.writes)), operand)
        owners = dict.fromkeys(self.owner(array) for x in flat for array in x.writes)
        for array in sorted(owners, key=lambda x: -x.size):
            if array.can_share and not array.is_state:
                self._place(array)

    def owner(self, array: Array) -> Array:
        """Return the array that stands for all which have the same storage as this one."""
        while array in self._merged_into:
            array = self._merged_into[array]
        return array

    def place_of(self, array: Array) -> tuple[Arena, int]:
        """Return the arena of a temporary array, and the number of values that come before it."""
        return _arena_of(array), self._offsets[self.owner(array)]

    def _find_interference(self, statements: Sequence[Statement], live: set[Array]) -> set[Array]:
        """Go backwards through some statements, and return the arrays needed before them."""
        for statement in reversed(statements):
            if isinstance(statement, Compound):
                if statement.is_loop:  # The next iteration follows too.
                    live = live | _sharing(statement.reads)
                by_block = [self._find_interference(block, live) for block in statement.blocks]
                live = set().union(*by_block, live if statement.is_loop else ())
                live |= _sharing(statement.condition)
                continue
            written = _sharing(statement.writes)
            read = _sharing(statement.reads)
            for i, array in enumerate(statement.writes):
                others = live | written | (read - set(statement.overwritable if i == 0 else ()))
                if isinstance(statement, Copy):  # Both then hold the same values.
                    others -= read
                if array.can_share:
                    self._interfering[array] |= others - {array}
                    for other in others - {array}:
                        self._interfering[other].add(array)
            live = (live - written) | read
        return live

    def _try_to_merge(self, first: Array, second: Array) -> None:
        kept, merged = sorted([self.owner(first), self.owner(second)], key=lambda x: not x.is_state)
        is_alike = (kept.dtype, kept.size) == (merged.dtype, merged.size)
        if not (is_alike and kept.can_share and merged.can_share) or merged.is_state:
            return
        if kept is not merged and merged not in map(self.owner, self._interfering[kept]):
            self._merged_into[merged] = kept
            self._interfering[kept] |= self._interfering[merged]

    def _place(self, array: Array) -> None:
        """Put an array at the first aligned offset at which it overlaps none that it must not."""
        arena = _arena_of(array)
        neighbours = set(map(self.owner, self._interfering[array]))
        placed = [x for x in neighbours if x in self._offsets and _arena_of(x) == arena]
        alignment = _VECTOR_BYTES // array.dtype.itemsize if array.nbytes >= _VECTOR_BYTES else 1
        offset = 0
        for other in sorted(placed, key=self._offsets.__getitem__):
            if offset + array.size <= self._offsets[other]:
                break
            end = self._offsets[other] + other.size
            offset = max(offset, end + -end % alignment)
        self._offsets[array] = offset
        self.arenas[arena] = max(self.arenas.get(arena, 0), offset + array.size)


def _arena_of(array: Array) -> Arena:
    return array.nbytes <= _MAX_STACK_ARRAY_BYTES, array.dtype


def _sharing(arrays: Collection[Array]) -> set[Array]:
    return {array for array in arrays if array.can_share}
