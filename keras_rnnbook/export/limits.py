"""The limit on the size of a file: protobuf and FlatBuffers both stop at 2 GiB."""

from collections.abc import Iterable
from math import prod

import keras
import tensorflow as tf

MAX_FILE_BYTES = 2**31 - 1
_GIB = 2**30


def check_variables(variables: Iterable[keras.Variable], advice: str) -> None:
    """Raise a ValueError with the advice if the variables alone would not fit into a file.

    It is meant to come before any copy or conversion, which at that size would take minutes.
    """
    size = sum(prod(v.shape) * tf.as_dtype(v.dtype).size for v in variables)
    if size > MAX_FILE_BYTES:
        raise ValueError(
            f"Expected at most {MAX_FILE_BYTES / _GIB:.3g} GiB, which is all that the file's "
            f"format holds. Received {size / _GIB:.3g} GiB. {advice}."
        )
