"""Loops over the leading axis of some tensors."""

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

Row = TypeVar("Row")


def scan(
    body: Callable[[T, Row], tuple[T, Tensors]],
    carry: T,
    rows: Row,
    stacked: Sequence[tf.DType] = (),
    *,
    length: tf.Tensor | None = None,
    reverse: bool = False,
    leading: Sequence[tf.Tensor] = (),
    taped: bool = False,
) -> tuple[T, Tensors]:
    """Runs `carry, results = body(carry, row)` and returns the carry and the stacked results.

    Args:
        rows: Nested tensors with one leading axis in common. None may stand for a tensor.
        stacked: The dtype of each result.
        length: Visit only this many rows. It is a run-time value, so XLA does not recompile for
            it. The results keep their full size, with zeros for the rest.
        leading: For the first few results, a row to put before all the others.
        taped: Whether a tape will differentiate the loop itself.
    """
    size = tf.shape(flatten(rows)[0])[0]
    count = size if length is None else length

    fence = _fenced if not taped and device.is_compiling_for_cpu() else lambda x: x
    shifts = [int(k < len(leading)) for k in range(len(stacked))]

    def iterate(i: tf.Tensor, carry: T, buffers: list[tf.TensorArray]) -> object:
        at = count - 1 - i if reverse else i
        after, results = fence(body(carry, fence(map_tensors(lambda x: tf.gather(x, at), rows))))
        after = ensure_shapes_like(after, carry)
        writes = zip(buffers, shifts, results, strict=True)
        return i + 1, after, [buffer.write(at + 1 if n else at, x) for buffer, n, x in writes]

    buffers = [tf.TensorArray(dtype, size + n) for dtype, n in zip(stacked, shifts, strict=True)]
    buffers[: len(leading)] = [b.write(0, row) for b, row in zip(buffers, leading, strict=False)]
    start = tf.constant(0), carry, buffers
    most = size if taped else None  # XLA sizes the tape's own buffers by it.
    _, carry, buffers = tf.while_loop(
        lambda i, *_: i < count, iterate, start, maximum_iterations=most
    )
    return carry, [buffer.stack() for buffer in buffers]


def unrolled_scan(
    body: Callable[[T, Row], tuple[T, Tensors]],
    carry: T,
    rows: Row,
    stacked: Sequence[tf.DType],
    *,
    factor: int,
    reverse: bool = False,
    leading: Sequence[tf.Tensor] = (),
) -> tuple[T, Tensors]:
    """`scan` with `factor` rows written out in each trip. It must divide their number."""

    def trip(carry: T, group: Row) -> tuple[T, Tensors]:
        results: list[Tensors] = [[]] * factor
        for k in range(factor)[:: -1 if reverse else 1]:
            after, results[k] = body(carry, map_tensors(itemgetter(k), group))
            carry = ensure_shapes_like(after, carry)
        return carry, list(map(tf.stack, zip(*results, strict=True)))

    def grouped(x: tf.Tensor) -> tf.Tensor:
        return tf.reshape(x, [-1, factor, *keras.ops.shape(x)[1:]])

    carry, stacks = scan(trip, carry, map_tensors(grouped, rows), stacked, reverse=reverse)
    stacks = list(map(merge_leading_axes, stacks))
    for k, row in enumerate(leading):
        stacks[k] = tf.concat([row[None], stacks[k]], 0)
    return carry, stacks


def _fenced(structure: T) -> T:
    """On a CPU, XLA does not vectorise arithmetic that it has fused with a row's read or write."""
    distinct = {id(x): x for x in flatten(structure) if not _is_small(x)}
    fenced = {key: _compat.optimization_barrier(x) for key, x in distinct.items()}
    return map_tensors(lambda x: fenced.get(id(x), x), structure)


def _is_small(x: tf.Tensor) -> bool:
    """Whether its arithmetic takes less time than one more kernel would."""
    return x.shape.is_fully_defined() and x.shape.num_elements() <= 64


def vectorized_map(function: Callable[[Row], T], rows: Row) -> T:
    """Applies `function` to all rows at once, vectorised."""
    if flatten(rows)[0].shape[0] == 1:  # Vectorising is slow to trace.
        results = function(map_tensors(lambda x: tf.squeeze(x, 0), rows))
        return map_tensors(lambda y: tf.expand_dims(y, 0), results)
    return tf.vectorized_map(function, rows, warn=False)


def split_time(x: tf.Tensor, steps: int) -> tf.Tensor:
    """`(batch, time, ...) -> (pieces, batch, steps, ...)`, padded with zeros, to scan over."""
    count = (x.shape[1] + steps - 1) // steps
    return swap_batch_time(
        tf.reshape(pad_to(x, count * steps), [tf.shape(x)[0], count, steps, *x.shape[2:]])
    )


def join_time(x: tf.Tensor) -> tf.Tensor:
    """`(pieces, batch, steps, ...) -> (batch, time, ...)`."""
    shape = tf.shape(x)
    return tf.reshape(swap_batch_time(x), [shape[1], shape[0] * shape[2], *x.shape[3:]])
