"""The size of a file: protobuf and FlatBuffers both stop at 2 GiB."""

from collections.abc import Iterable
from math import prod

import keras
import tensorflow as tf

LARGEST = 2**31 - 1


def check_variables(variables: Iterable[keras.Variable], advice: str) -> None:
    """Refuses before anything is copied or converted, which at this size would take minutes."""
    size = sum(prod(v.shape) * tf.as_dtype(v.dtype).size for v in variables)
    if size > LARGEST:
        raise ValueError(
            f"Expected at most {LARGEST / 2**30:.3g} GiB, which is all that the file's format "
            f"holds. Received {size / 2**30:.3g} GiB. {advice}."
        )
