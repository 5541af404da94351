"""Loops over the leading axis of some tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from keras_rnnbook.ops.tensors import apply, flatten, unflatten

Body = Callable[[Any, Any], tuple[Any, Sequence[tf.Tensor]]]


def scan(
    body: Body,
    carry: Any,
    rows: Any,
    stacked: Sequence[tf.DType] = (),
    *,
    length: tf.Tensor | None = None,
    reverse: bool = False,
) -> tuple[Any, list[tf.Tensor]]:
    """Runs `carry, results = body(carry, row)` and returns the carry and the stacked results.

    Args:
        rows: Nested tensors with one leading axis in common. None may stand for a tensor.
        stacked: The dtype of each result.
        length: Visit only this many rows. It is a run-time value, so XLA does not recompile for
            it. The results keep their full size, with zeros for the rest.
    """
    present = flatten(rows)
    size = tf.shape(present[0])[0]
    count = size if length is None else length

    def position(i: tf.Tensor) -> tf.Tensor:
        return tf.maximum(count - 1 - i, 0) if reverse else tf.minimum(i, size - 1)

    def read(i: tf.Tensor) -> list[tf.Tensor]:
        return [tf.gather(r, position(i)) for r in present]

    def iterate(i: tf.Tensor, carry: Any, row: list[tf.Tensor], buffers: list[Any]) -> Any:
        after, results = body(carry, unflatten(rows, row))
        after = tf.nest.map_structure(lambda a, b: tf.ensure_shape(a, b.shape), after, carry)
        buffers = [b.write(position(i), r) for b, r in zip(buffers, results, strict=True)]
        # Rows are read a turn ahead: XLA does not vectorise arithmetic that it fuses with a read.
        return i + 1, after, read(i + 1), buffers

    start = tf.constant(0)
    buffers = [tf.TensorArray(dtype, size) for dtype in stacked]
    _, carry, _, buffers = tf.while_loop(
        lambda i, *_: i < count, iterate, (start, carry, read(start), buffers)
    )
    return carry, [b.stack() for b in buffers]


def map_rows(function: Callable[[Any], Any], rows: Any) -> Any:
    """Applies `function` to all rows at once, vectorised."""
    if flatten(rows)[0].shape[0] == 1:  # Vectorising is slow to trace.
        return apply(lambda y: y[None], function(apply(lambda x: x[0], rows)))
    return tf.vectorized_map(function, rows, warn=False)
