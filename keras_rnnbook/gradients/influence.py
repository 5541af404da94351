"""What a gradient method remembers of the past: the derivative of the state by the weights."""

import math
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from keras_rnnbook._types import State, Tensors, Values
from keras_rnnbook.engines import Transition
from keras_rnnbook.graph import Batch

# From the loss's gradient by some states, to its gradient by each weight through earlier steps.
Pull = Callable[[list[State]], dict[int, tf.Tensor]]
# The influence after a block; the states to differentiate its loss by; and their pull.
Advanced = tuple[Tensors, list[State], Pull]


class Block(NamedTuple):
    """Steps with fixed weights: those between two updates of the influence, or a whole window."""

    values: Values
    state: State  # before the block
    batch: Batch
    needed: tf.Tensor | bool  # whether anything reads the influence after it


class Influence:
    """Remembers nothing, which is truncated BPTT. Subclasses remember more."""

    def __init__(self, dtype: tf.DType, memory_limit: float = float("inf")) -> None:
        self.dtype, self.memory_limit = dtype, memory_limit
        self.cause = ""  # of its size, if a smaller one might be expected
        self.shapes: list[tuple[int, ...]] = []  # of each remembered tensor, for one row

    def block_size(self, steps: int) -> int:
        """How many of `steps` steps with fixed weights to take at a time."""
        return steps

    def advance(self, influence: Tensors, block: Block, steps: list[Transition]) -> Advanced:
        """`steps` holds each cell's transition over the block."""
        return [], [], lambda _: {}

    def zeros(self, batch: tf.Tensor | int) -> Tensors:
        with tf.control_dependencies(self.check_memory(batch)):
            return [tf.zeros((tf.identity(batch), *shape), self.dtype) for shape in self.shapes]

    def check_memory(self, batch: tf.Tensor | int) -> list[tf.Operation]:
        """Refuses a batch whose influence is over the limit: at once if its size is known."""
        row = sum(tf.TensorShape(shape).num_elements() for shape in self.shapes) * self.dtype.size
        rows = tf.get_static_value(batch)
        size = "" if rows is None else f"{_bytes(row * int(rows))} for this batch, "
        message = (
            f"The influence matrix would take {size}{_bytes(row)} for each row, and the limit is "
            f"{_bytes(self.memory_limit)}. {self.cause}Use a smaller batch, `rb.SnAp1()` or "
            "truncation with `rb.BPTT(truncate=k)`, or raise the method's `memory_limit`."
        )
        if rows is None:
            within = tf.cast(batch, tf.float64) * row <= self.memory_limit
            return [tf.debugging.Assert(within, [message, "Rows:", batch])] if row else []
        if row * int(rows) > self.memory_limit:
            raise ValueError(message)
        return []


def even_blocks(steps: int, longest: int) -> int:
    """The size of the fewest blocks, all about equal."""
    return math.ceil(steps / math.ceil(steps / longest))


def _bytes(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.3g} MiB"
