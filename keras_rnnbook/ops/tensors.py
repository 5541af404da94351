"""Small helpers for nested tensors, shapes, dtypes and gradients."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice

import keras
import tensorflow as tf

from keras_rnnbook._types import T, Tensors


def flatten(structure: object) -> Tensors:
    """Return the tensors of a nested structure as a list, leaving out any None."""
    return [x for x in tf.nest.flatten(structure) if x is not None]


def unflatten(structure: T, flat: Iterable[tf.Tensor]) -> T:
    """Undo `flatten`: nest the tensors of `flat` as those of `structure` are nested."""
    remaining = iter(flat)
    return map_tensors(lambda _: next(remaining), structure)


def map_tensors(function: Callable[[tf.Tensor], object], structure: T) -> T:
    """Apply `function` to each tensor of a nested structure, and keep any None as it is."""
    return tf.nest.map_structure(lambda x: None if x is None else function(x), structure)


def add_nested(a: T, b: T) -> T:
    """Add two nested structures, tensor by tensor."""
    return tf.nest.map_structure(tf.add, a, b)


def ensure_shapes_like(structure: T, like: T) -> T:
    """Give nested tensors the static shapes of others, as the carry of a loop must have."""
    return tf.nest.map_structure(lambda x, other: tf.ensure_shape(x, other.shape), structure, like)


def partition(items: Sequence[T], counts: Sequence[int]) -> list[list[T]]:
    """Cut a list into consecutive lists of the given lengths."""
    remaining = iter(items)
    return [list(islice(remaining, count)) for count in counts]


def swap_batch_time(x: tf.Tensor | None) -> tf.Tensor:
    """Exchange the first two axes. None stays None."""
    return None if x is None else tf.transpose(x, [1, 0, *range(2, x.shape.rank)])


def merge_leading_axes(x: tf.Tensor) -> tf.Tensor:
    """Reshape `(a, b, ...)` to `(a * b, ...)`."""
    return tf.reshape(x, [-1, *keras.ops.shape(x)[2:]])


def split_leading_axis(x: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """Reshape `(a * b, n)` to `(a, b, n)`, where `a` and `b` are the first two sizes of `like`."""
    result = tf.reshape(x, [tf.shape(like)[0], tf.shape(like)[1], x.shape[-1]])
    result.set_shape([*like.shape[:2], None])
    return result


def accumulation_dtype(dtype: tf.DType | str) -> tf.DType:
    """Return the dtype in which to sum many values of `dtype`: float32, or float64 for itself."""
    return tf.float64 if tf.as_dtype(dtype) == tf.float64 else tf.float32


def densify_gradients(gradients: object, sources: T) -> T:
    """Return the gradients by `sources` as plain tensors, without None or `IndexedSlices`."""

    def densify(source: tf.Tensor, gradient: tf.Tensor | None) -> tf.Tensor:
        return tf.zeros_like(source) if gradient is None else tf.convert_to_tensor(gradient)

    return tf.nest.map_structure(densify, sources, gradients)
