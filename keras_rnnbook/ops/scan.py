"""Loops over the leading axis of nested tensors. One slice along that axis is called an item."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import TypeVar

import keras
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import T, Tensors
from keras_rnnbook.ops import device
from keras_rnnbook.ops.buckets import pad_to
from keras_rnnbook.ops.tensors import (
    ensure_shapes_like,
    flatten,
    map_tensors,
    merge_leading_axes,
    swap_batch_time,
)

Items = TypeVar("Items")

# Arithmetic on a tensor with no more values than this takes less time than one more kernel.
_MAX_UNFENCED_SIZE = 64


def scan(
    body: Callable[[T, Items], tuple[T, Tensors]],
    carry: T,
    items: Items,
    dtypes: Sequence[tf.DType] = (),
    *,
    length: tf.Tensor | None = None,
    reverse: bool = False,
    leading: Sequence[tf.Tensor] = (),
    taped: bool = False,
) -> tuple[T, Tensors]:
    """Run `carry, results = body(carry, item)` for each item, in a `tf.while_loop`.

    Args:
        body: Returns the next carry, and a list of results.
        carry: The nested tensors that the first iteration gets.
        items: Nested tensors that share their leading axis. None may stand for a tensor.
        dtypes: The dtype of each result.
        length: Visit only this many items. It is a run-time value, so XLA does not recompile for
            it. The results keep their full size, with zeros for the items that were left out.
        reverse: Visit the last item first. The results stay in the order of the items.
        leading: For each of the first few results, a value to stack before all the others.
        taped: Whether a gradient tape will differentiate the loop itself.

    Returns:
        The final carry, and each result stacked along a new leading axis.
    """
    num_items = tf.shape(flatten(items)[0])[0]
    num_iterations = num_items if length is None else length
    needs_fences = not taped and device.is_compiling_for_cpu()

    def iterate(i: tf.Tensor, carry: T, buffers: list[tf.TensorArray]) -> object:
        position = num_iterations - 1 - i if reverse else i
        item = map_tensors(lambda x: tf.gather(x, position), items)
        if needs_fences:
            next_carry, results = _fence(body(carry, _fence(item)))
        else:
            next_carry, results = body(carry, item)
        next_carry = ensure_shapes_like(next_carry, carry)
        next_i = i + 1
        written = []
        for k, (buffer, result) in enumerate(zip(buffers, results, strict=True)):
            index = position + 1 if k < len(leading) else position
            written.append(buffer.write(index, result))
        return next_i, next_carry, written

    buffers = []
    for k, dtype in enumerate(dtypes):
        num_leading = 1 if k < len(leading) else 0
        buffers.append(tf.TensorArray(dtype, num_items + num_leading))
    for k, value in enumerate(leading):
        buffers[k] = buffers[k].write(0, value)
    _, carry, buffers = tf.while_loop(
        lambda i, *_: i < num_iterations,
        iterate,
        (tf.constant(0), carry, buffers),
        # XLA needs this bound to size the buffers that a tape adds to the loop.
        maximum_iterations=num_items if taped else None,
    )
    return carry, [buffer.stack() for buffer in buffers]


def unrolled_scan(
    body: Callable[[T, Items], tuple[T, Tensors]],
    carry: T,
    items: Items,
    dtypes: Sequence[tf.DType],
    *,
    factor: int,
    reverse: bool = False,
    leading: Sequence[tf.Tensor] = (),
) -> tuple[T, Tensors]:
    """Run `scan` with `factor` items written out in each iteration.

    The number of items must be a multiple of `factor`.
    """

    def group_items(x: tf.Tensor) -> tf.Tensor:
        return tf.reshape(x, [-1, factor, *keras.ops.shape(x)[1:]])

    def run_group(carry: T, group: Items) -> tuple[T, Tensors]:
        results_by_item: list[Tensors] = [[] for _ in range(factor)]
        for k in reversed(range(factor)) if reverse else range(factor):
            next_carry, results_by_item[k] = body(carry, map_tensors(itemgetter(k), group))
            carry = ensure_shapes_like(next_carry, carry)
        return carry, [tf.stack(values) for values in zip(*results_by_item, strict=True)]

    groups = map_tensors(group_items, items)
    carry, grouped_results = scan(run_group, carry, groups, dtypes, reverse=reverse)
    results = [merge_leading_axes(result) for result in grouped_results]
    for k, value in enumerate(leading):
        results[k] = tf.concat([value[None], results[k]], 0)
    return carry, results


def vectorized_map(function: Callable[[Items], T], items: Items) -> T:
    """Apply `function` to all items at once, as `tf.vectorized_map` does."""
    if flatten(items)[0].shape[0] == 1:  # Vectorising is slow to trace, so one item avoids it.
        results = function(map_tensors(lambda x: tf.squeeze(x, 0), items))
        return map_tensors(lambda y: tf.expand_dims(y, 0), results)
    return tf.vectorized_map(function, items, warn=False)


def split_time(x: tf.Tensor, steps: int) -> tf.Tensor:
    """Cut `(batch, time, ...)` into `(segments, batch, steps, ...)`, padded with zeros."""
    num_segments = (x.shape[1] + steps - 1) // steps
    padded = pad_to(x, num_segments * steps)
    return swap_batch_time(tf.reshape(padded, [tf.shape(x)[0], num_segments, steps, *x.shape[2:]]))


def join_time(x: tf.Tensor) -> tf.Tensor:
    """Undo `split_time`: join `(segments, batch, steps, ...)` into `(batch, time, ...)`."""
    shape = tf.shape(x)
    return tf.reshape(swap_batch_time(x), [shape[1], shape[0] * shape[2], *x.shape[3:]])


def _fence(structure: T) -> T:
    """Put an optimisation barrier on each large tensor, so that XLA fuses nothing across it.

    On a CPU, XLA does not vectorise arithmetic that it has fused with an item's read or write.
    """
    fenced = {}
    for x in flatten(structure):
        is_small = x.shape.is_fully_defined() and x.shape.num_elements() <= _MAX_UNFENCED_SIZE
        if not is_small and id(x) not in fenced:
            fenced[id(x)] = _compat.optimization_barrier(x)
    return map_tensors(lambda x: fenced.get(id(x), x), structure)
