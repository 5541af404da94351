"""Small helpers for shapes, dtypes and gradients."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice

import keras
import tensorflow as tf

from keras_rnnbook._types import T, Tensors


def flatten(structure: object) -> Tensors:
    """The tensors of a nested structure in which None may stand for one."""
    return [x for x in tf.nest.flatten(structure) if x is not None]


def unflatten(structure: T, flat: Iterable[tf.Tensor]) -> T:
    """The inverse of `flatten`."""
    items = iter(flat)
    return map_tensors(lambda _: next(items), structure)


def map_tensors(function: Callable[[tf.Tensor], object], structure: T) -> T:
    """Maps over the tensors of a nested structure, and keeps its Nones."""
    return tf.nest.map_structure(lambda x: None if x is None else function(x), structure)


def add_nested(a: T, b: T) -> T:
    return tf.nest.map_structure(tf.add, a, b)


def ensure_shapes_like(after: T, before: T) -> T:
    """Gives a loop's carry the static shapes with which it came in."""
    return tf.nest.map_structure(lambda a, b: tf.ensure_shape(a, b.shape), after, before)


def partition(items: Sequence[T], counts: Sequence[int]) -> list[list[T]]:
    """Cuts a list into consecutive lists of the given lengths."""
    rest = iter(items)
    return [list(islice(rest, count)) for count in counts]


def swap_batch_time(x: tf.Tensor) -> tf.Tensor:
    """Exchanges the batch and time axes. None stays None."""
    return None if x is None else tf.transpose(x, [1, 0, *range(2, x.shape.rank)])


def merge_leading_axes(x: tf.Tensor) -> tf.Tensor:
    """Merges the two leading axes."""
    return tf.reshape(x, [-1, *keras.ops.shape(x)[2:]])


def split_leading_axis(rows: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """Gives `(rows, n)` the two leading axes of a tensor that was folded."""
    x = tf.reshape(rows, [tf.shape(like)[0], tf.shape(like)[1], rows.shape[-1]])
    x.set_shape([*like.shape[:2], None])
    return x


def accumulation_dtype(dtype: tf.DType | str) -> tf.DType:
    """The dtype for sums over many steps: float32 or wider."""
    return tf.float64 if tf.as_dtype(dtype) == tf.float64 else tf.float32


def densify_gradients(gradients: object, sources: T) -> T:
    """Gradients as plain tensors: zeros for None, and no `IndexedSlices`."""

    def convert(source: tf.Tensor, gradient: tf.Tensor | None) -> tf.Tensor:
        return tf.zeros_like(source) if gradient is None else tf.convert_to_tensor(gradient)

    return tf.nest.map_structure(convert, sources, gradients)
