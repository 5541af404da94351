"""The C struct that holds a step function's state. Its bytes are also the stored form."""

import hashlib
import re
import sys
import zlib
from collections.abc import Iterable, Mapping

import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks
from keras_rnnbook._types import ArrayLike

SIGNATURE = "signature"


def identifiers(prefix: str, names: Iterable[str]) -> list[str]:
    """Return a distinct C identifier for each name. The prefix keeps it from being a keyword."""
    taken: list[str] = []
    for name in names:
        # In lower case, they stay distinct in the capitals of a macro.
        words = map(str.lower, re.findall(r"[A-Za-z0-9]+", name))
        taken.append(_checks.unique_name("_".join([prefix, *words]), taken))
    return taken


class StateLayout:
    """Where each state tensor lies in the struct.

    A signature comes first. The tensors follow with the widest dtype first, so that no compiler
    puts padding between them.

    Args:
        specs: The dtype and the shape of each tensor, by name.
        batch_size: The number of streams that a step takes.
        exported: The values that tell one export from another: the weights and the first state.

    Attributes:
        dtype: The stored part of the struct, as a NumPy record with the signature and each tensor.
        members: The name in C of each tensor, in the order of the struct.
        signature: Four 32-bit words. The first is a hash of `specs`, the second is `batch_size`,
            and the other two are a hash of `exported`.
    """

    def __init__(
        self,
        specs: Mapping[str, tf.TensorSpec],
        batch_size: int,
        exported: Iterable[ArrayLike] = (),
    ) -> None:
        names = sorted(specs, key=lambda name: -specs[name].dtype.size)
        self.members = dict(zip(names, identifiers("state", names), strict=True))
        fields = [
            (member, specs[name].dtype.as_numpy_dtype, tuple(specs[name].shape))
            for name, member in self.members.items()
        ]
        described = [(name, specs[name].dtype.name, specs[name].shape.as_list()) for name in names]
        digest = zlib.crc32(ascii(described).encode())
        values = hashlib.blake2b(digest_size=8)
        for x in exported:
            values.update(np.asarray(x).tobytes())
        value_words = np.frombuffer(values.digest(), np.uint32)
        self.signature = np.array([digest, batch_size, *value_words], np.uint32)
        self.dtype = np.dtype([(SIGNATURE, np.uint32, self.signature.shape), *fields])

    @staticmethod
    def batch_size_of(stored: bytes) -> int:
        """Return the number of streams that a stored state claims, or 0 if it is too short."""
        return int.from_bytes(stored[4:8], sys.byteorder)

    def read(self, stored: bytes) -> dict[str, np.ndarray] | None:
        """Return the state at the start of some bytes, or None if it has another layout.

        It may come from any export, as a learner takes a state back after it has gone on learning.
        """
        if len(stored) < self.dtype.itemsize or not stored.startswith(self.signature[:2].tobytes()):
            return None
        return self.unpack(np.frombuffer(stored, self.dtype, 1))

    def pack(self, state: Mapping[str, ArrayLike], records: np.ndarray) -> None:
        """Write a state into some records. With several, its leading axis runs over them."""
        records[SIGNATURE] = self.signature
        for name, member in self.members.items():
            records[member] = np.reshape(state[name], records[member].shape)

    def unpack(self, records: np.ndarray) -> dict[str, np.ndarray]:
        """Return views of the state in some records, joined along the tensors' leading axis."""
        state = {}
        for name, member in self.members.items():
            shape = self.dtype[member].shape
            state[name] = records[member].reshape((-1, *shape[1:]) if shape else ())
        return state
