"""Converts between a nested state and one name for each of its tensors."""

from collections.abc import Mapping

import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import T
from keras_rnnbook.graph import NamedState
from keras_rnnbook.ops import unflatten


def to_names(state: object) -> NamedState:
    """Return each tensor under its path, such as `carry/influence/0`. None is left out."""
    leaves = _compat.flatten_with_tuple_paths(state)
    return {"/".join(map(str, path)): x for path, x in leaves if x is not None}


def from_names(like: T, named: Mapping[str, tf.Tensor]) -> T:
    """Return the named tensors in the structure of `like`."""
    return unflatten(like, [named[name] for name in to_names(like)])
