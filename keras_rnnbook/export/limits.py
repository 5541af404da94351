"""The limits on the size of a file. Protobuf and FlatBuffers both stop at 2 GiB."""

from collections.abc import Iterable
from math import prod

import keras
import tensorflow as tf

MAX_FILE_BYTES = 2**31 - 1
# This many weights are over 100 MB of text, which take a minute and 2 GB to write and compile.
MAX_C_BYTES = 2**25
# The generator holds the position of each value, and so needs about eight times a state's size.
MAX_C_STATE_BYTES = 2**28
_MIB = 2**20
_GIB = 2**30


def check_variables(variables: Iterable[keras.Variable], advice: str) -> None:
    """Raise a ValueError with the advice if the variables alone would not fit into a file.

    It is meant to come before any copy or conversion, which at that size would take minutes.
    """
    size = _size_of(variables)
    if size > MAX_FILE_BYTES:
        raise ValueError(
            f"Expected at most {MAX_FILE_BYTES / _GIB:.3g} GiB, which is all that the file's "
            f"format holds. Received {size / _GIB:.3g} GiB. {advice}."
        )


def check_c_variables(variables: Iterable[keras.Variable]) -> None:
    """Raise a ValueError if the variables are too large to be compiled as C."""
    size = _size_of(variables)
    if size > MAX_C_BYTES:
        raise ValueError(
            f"Expected at most {MAX_C_BYTES // _MIB} MiB of weights for C code. Received "
            f"{size / _MIB:.0f} MiB. Run a model of this size in TensorFlow or ONNX Runtime."
        )


def check_c_state(specs: Iterable[tf.TensorSpec]) -> None:
    """Raise a ValueError if a state is too large for C code to be generated."""
    size = _size_of(specs)
    if size > MAX_C_STATE_BYTES:
        raise ValueError(
            f"Expected at most {MAX_C_STATE_BYTES // _MIB} MiB of state for C code. Received "
            f'{size / _MIB:.0f} MiB. A learner has less with `gradient="snap1"` or fewer rows.'
        )


def _size_of(variables: Iterable[keras.Variable | tf.TensorSpec]) -> int:
    return sum(prod(v.shape) * tf.as_dtype(v.dtype).size for v in variables)
