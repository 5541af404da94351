"""Small helpers for shapes, dtypes and gradients."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any

import tensorflow as tf

Tensors = list[tf.Tensor]


def flatten(structure: Any) -> Tensors:
    """The tensors of a nested structure in which None may stand for one."""
    return [x for x in tf.nest.flatten(structure) if x is not None]


def unflatten(structure: Any, flat: Iterable[Any]) -> Any:
    """The inverse of `flatten`."""
    items = iter(flat)
    return apply(lambda _: next(items), structure)


def apply(function: Callable[[Any], Any], structure: Any) -> Any:
    """Maps over the tensors of a nested structure, and keeps its Nones."""
    return tf.nest.map_structure(lambda x: None if x is None else function(x), structure)


def partition(items: Sequence[Any], counts: Sequence[int]) -> list[list[Any]]:
    """Cuts a list into consecutive lists of the given lengths."""
    rest = iter(items)
    return [list(islice(rest, count)) for count in counts]


def swap(x: tf.Tensor | None) -> tf.Tensor | None:
    """Exchanges the batch and time axes."""
    return None if x is None else tf.transpose(x, [1, 0, *range(2, x.shape.rank)])


def fold(x: tf.Tensor) -> tf.Tensor:
    """Merges the two leading axes."""
    return tf.reshape(x, [-1, *x.shape[2:]])


def wide(dtype: Any) -> tf.DType:
    """The dtype for sums over many steps: float32 or wider."""
    return tf.float64 if tf.as_dtype(dtype) == tf.float64 else tf.float32


def dense(gradients: Any, sources: Any) -> Any:
    """Gradients as plain tensors: zeros for None, and no `IndexedSlices`."""

    def convert(source: tf.Tensor, gradient: Any) -> tf.Tensor:
        return tf.zeros_like(source) if gradient is None else tf.convert_to_tensor(gradient)

    return tf.nest.map_structure(convert, sources, gradients)
