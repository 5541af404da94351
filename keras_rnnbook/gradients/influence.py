"""The influence: what a gradient method remembers of the past.

The influence is the derivative of the state by the weights, `M = ∂state/∂weights`. A gradient tape
sees only one block of time steps, and the chain rule supplies the rest:

    ∂loss/∂weights = (the tape's gradient within the block) + ∂loss/∂(incoming state) · M

Truncated BPTT takes `M` to be zero. RTRL keeps it exactly (`rtrl.py`, `elementwise.py`), and SnAp-1
keeps a sparse approximation (`snap.py`).
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from keras_rnnbook._types import State, Tensors, Values
from keras_rnnbook.engines import Transition
from keras_rnnbook.graph import Batch

# Maps the index of a trainable weight to a gradient of that weight's shape. The rest have none.
GradientsByIndex = dict[int, tf.Tensor]


class Block(NamedTuple):
    """The time steps between two updates of the influence. The weights are fixed over them.

    Attributes:
        weights: The values of all the model's weights.
        state: The state before the block, as `(batch, size)` tensors.
        batch: The data of the block, as `(batch, time, ...)` tensors.
        influence_needed: Whether anything will read the influence after this block. If not, its
            update, which is the costly part of RTRL, may be skipped.
    """

    weights: Values
    state: State
    batch: Batch
    influence_needed: tf.Tensor | bool


class InfluenceUpdate(NamedTuple):
    """The result of moving an influence past one block.

    Attributes:
        influence: The influence after the block.
        states: The states through which earlier time steps reach the block's loss. The caller
            differentiates the loss by them.
        past_gradients: A function that takes the gradient of the loss by those `states`, and
            returns what the time steps before the block add to the gradient by the weights.
    """

    influence: Tensors
    states: list[State]
    past_gradients: Callable[[list[State]], GradientsByIndex]


class Influence:
    """Computes how the influence changes. Its values are tensors that the caller holds.

    This base class remembers nothing, which gives truncated BPTT.

    Attributes:
        dtype: The dtype of the influence tensors.
        memory_limit: The most bytes that they may take for a whole batch.
        shapes: The shape of each influence tensor, without its leading batch axis.
        size_explanation: A sentence for the error about memory, if users may expect a smaller size.
    """

    def __init__(self, dtype: tf.DType, memory_limit: float = float("inf")) -> None:
        self.dtype = dtype
        self.memory_limit = memory_limit
        self.shapes: list[tuple[int, ...]] = []
        self.size_explanation = ""

    def block_size(self, window_length: int) -> int:
        """Return the number of hops in each block of a window of `window_length` hops."""
        return window_length

    def advance(
        self, influence: Tensors, block: Block, transitions: list[Transition]
    ) -> InfluenceUpdate:
        """Move the influence past a block.

        Args:
            influence: The influence before the block, with a tensor `(batch, *shape)` for each of
                `shapes`.
            block: The block's weights, incoming state and inputs.
            transitions: The inputs and states of each cell, as the block's forward pass saw them.
        """
        return InfluenceUpdate(influence=[], states=[], past_gradients=lambda _: {})

    def zeros(self, batch_size: tf.Tensor | int) -> Tensors:
        """Return the influence at the start of a sequence, after checking the memory limit."""
        with tf.control_dependencies(self.check_memory(batch_size)):
            # The identity makes the allocation wait for the check.
            return [
                tf.zeros((tf.identity(batch_size), *shape), self.dtype) for shape in self.shapes
            ]

    def check_memory(self, batch_size: tf.Tensor | int) -> list[tf.Operation]:
        """Refuse a batch whose influence would be larger than the memory limit.

        Returns:
            The assertions to run, if the batch size is not known until run time.

        Raises:
            ValueError: If the batch size is known, and too large.
        """
        values_per_element = sum(math.prod(shape) for shape in self.shapes)
        bytes_per_element = values_per_element * self.dtype.size
        if not bytes_per_element:
            return []

        known_size = tf.get_static_value(batch_size)
        if known_size is None:
            fits = tf.cast(batch_size, tf.float64) * bytes_per_element <= self.memory_limit
            message = self._memory_message(bytes_per_element)
            return [tf.debugging.Assert(fits, [message, "Batch size:", batch_size])]
        if bytes_per_element * int(known_size) > self.memory_limit:
            raise ValueError(self._memory_message(bytes_per_element, int(known_size)))
        return []

    def _memory_message(self, bytes_per_element: int, batch_size: int | None = None) -> str:
        size = f"{_format_bytes(bytes_per_element)} for each batch element"
        if batch_size is not None:
            size = f"{_format_bytes(bytes_per_element * batch_size)} for this batch, {size}"
        return (
            f"The influence matrix would take {size}, and the limit is "
            f"{_format_bytes(self.memory_limit)}. {self.size_explanation}Use a smaller batch, "
            "`rb.SnAp1()` or truncation with `rb.BPTT(truncate=k)`, or raise the method's "
            "`memory_limit`."
        )


def balanced_block_size(window_length: int, max_block_size: int) -> int:
    """Return the size that cuts a window into the fewest blocks, all about equally long."""
    block_count = math.ceil(window_length / max_block_size)
    return math.ceil(window_length / block_count)


def _format_bytes(count: float) -> str:
    if count >= 2**30:
        return f"{count / 2**30:.2f} GiB"
    return f"{count / 2**20:.3g} MiB"
