"""A named state that stays in the form of its C struct from one call to the next."""

from collections.abc import Iterator, Mapping

import numpy as np

from keras_rnnbook.export.c.compiled import Buffer, CompiledStep


class PackedState(Mapping[str, np.ndarray]):
    """Shows some tensors of a C struct by name. Most calls only pass it on, and look at none.

    Args:
        tensors: The names to show, each with None. An empty tensor, which C lacks, has its value.

    Attributes:
        code: The step that it is the state of.
        buffer: The struct of each stream.
    """

    __slots__ = ("_tensors", "buffer", "code")

    def __init__(
        self, code: CompiledStep, buffer: Buffer, tensors: Mapping[str, np.ndarray | None]
    ) -> None:
        self.code = code
        self.buffer = buffer
        self._tensors = tensors

    def __getitem__(self, name: str) -> np.ndarray:
        empty = self._tensors[name]
        return self.code.view(self.buffer, name) if empty is None else empty

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)
