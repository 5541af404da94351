"""What a gradient method remembers of the past: the derivative of the state by the weights."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from keras_rnnbook.ops.tensors import Tensors
from keras_rnnbook.streaming.form import Feed

# From the loss's gradient by some states, to its gradient by each weight through earlier steps.
Pull = Callable[[Any], dict[int, tf.Tensor]]


class Passage(NamedTuple):
    """One block of steps."""

    values: Tensors  # of the weights
    state: Tensors  # before the block
    feed: Feed
    transitions: list[Any]  # of each layer, if the block is a single step
    needed: tf.Tensor | bool  # whether anything reads the influence after it


class Influence:
    """Remembers nothing, which is truncated BPTT. Subclasses remember more.

    Attributes:
        shapes: The shape of each remembered tensor, for one row of the batch.
    """

    def __init__(self, dtype: tf.DType, memory_limit: float = float("inf")) -> None:
        self.dtype, self.memory_limit = dtype, memory_limit
        self.shapes: list[tuple[int, ...]] = []

    def block(self, steps: int) -> int:
        """How many of `steps` steps with fixed weights to take at a time."""
        return steps

    def advance(self, influence: Tensors, passage: Passage) -> tuple[Tensors, Any, Pull]:
        """The influence after a block; the states to differentiate its loss by; and their pull."""
        return [], [], lambda _: {}

    def zeros(self, batch: Any) -> Tensors:
        with tf.control_dependencies(self.check_memory(batch)):
            return [tf.zeros((tf.identity(batch), *shape), self.dtype) for shape in self.shapes]

    def check_memory(self, batch: Any) -> list[Any]:
        """Refuses a batch whose influence is over the limit: at once if its size is known."""
        row = sum(tf.TensorShape(shape).num_elements() for shape in self.shapes) * self.dtype.size
        rows = tf.get_static_value(batch)
        size = "" if rows is None else f"{_bytes(row * int(rows))} for this batch, "
        message = (
            f"The influence matrix would take {size}{_bytes(row)} for each row, and the limit is "
            f"{_bytes(self.memory_limit)}. Use a smaller batch, `rb.SnAp1()` or truncation with "
            "`rb.BPTT(truncate=k)`, or raise the method's `memory_limit`."
        )
        if rows is None:
            within = tf.cast(batch, tf.float64) * row <= self.memory_limit
            return [tf.debugging.Assert(within, [message, "Rows:", batch])] if row else []
        if row * int(rows) > self.memory_limit:
            raise ValueError(message)
        return []


def _bytes(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.3g} MiB"
