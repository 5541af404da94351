"""Lets one rule serve both NumPy arrays and the tensors of a learner's step."""

from types import ModuleType
from typing import TypeVar

import numpy as np
import tensorflow as tf

Array = TypeVar("Array", np.ndarray, tf.Tensor)


def namespace_of(x: object) -> ModuleType:
    """Return `np` or `tf`, in which `where`, `minimum`, `maximum` and `tile` mean the same."""
    if isinstance(x, np.ndarray):  # `tf.is_tensor` is slow to say no.
        return np
    return tf if tf.is_tensor(x) else np


def is_in(x: Array, values: np.ndarray) -> Array:
    """Return whether each entry of `x` is among the values."""
    if tf.is_tensor(x):
        return tf.reduce_any(x[..., None] == tf.constant(values, x.dtype), axis=-1)
    return np.isin(x, values)
