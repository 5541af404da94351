"""The gradient of the loss over one window of time steps.

A window is the time steps between two updates of the weights. It is cut into one or more blocks.
For each block, a gradient tape differentiates the loss, and the `Influence` adds what the time
steps before the block contribute. Truncated BPTT, RTRL and SnAp-1 differ only in that influence.

Here the time axis counts hops, which are time steps unless the model has a stride.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Mask, State, Tensors, Values
from keras_rnnbook.engines import Transition
from keras_rnnbook.gradients.influence import Block, Influence
from keras_rnnbook.gradients.pure import PureModel
from keras_rnnbook.graph import Batch, ChunkResult
from keras_rnnbook.ops import (
    add_nested,
    densify_gradients,
    device,
    join_time,
    masks,
    scan,
    split_time,
)


class Carry(NamedTuple):
    """What passes from one window to the next, besides the weights.

    Attributes:
        state: The model's state, as `(batch, size)` tensors.
        influence: The derivative of that state by the weights, as `(batch, ...)` tensors. It is
            empty under truncated BPTT.
    """

    state: State
    influence: Tensors


class LossSum(NamedTuple):
    """A loss before it is divided into a mean. In this form it adds up over time and replicas.

    Attributes:
        total: The scalar sum of the loss over the targets that count.
        count: The scalar number of those targets.
    """

    total: tf.Tensor
    count: tf.Tensor


class GradientSums(NamedTuple):
    """The losses and their gradients, summed over some time steps.

    The whole loss has several parts: the compiled losses, and then the activity penalties. Each has
    its own divisor, which is known only when all time steps are in, so their sums are kept apart.

    Attributes:
        gradients: `gradients[p][w]` is the gradient of part `p`'s total by trainable weight `w`.
        loss_sums: The sum of each part.
        statistics: The change in each of the model's `moving_statistics`.
    """

    gradients: list[Tensors]
    loss_sums: list[LossSum]
    statistics: Sequence[tf.Tensor] = ()


class WindowResult(NamedTuple):
    """The result of differentiating a window, or one block of it.

    Attributes:
        carry: The state and the influence after the last time step.
        sums: The losses and gradients.
        outputs: The model's outputs, each `(batch, time, ...)`, as `fold_outputs` gives them.
        masks: The mask of each output, or None if it has none.
    """

    carry: Carry
    sums: GradientSums
    outputs: Tensors
    masks: list[Mask]


class WindowGradient(NamedTuple):
    """A pure function that runs a model over a window and differentiates the loss.

    Attributes:
        model: The model.
        influence: The gradient method's way to account for earlier time steps.
        compute_loss_sums: Returns the sum of each part of the loss, from a forward pass and the
            batch that holds its targets.
        part_count: The number of those parts.
    """

    model: PureModel
    influence: Influence
    compute_loss_sums: Callable[[ChunkResult, Batch], list[LossSum]]
    part_count: int

    def __call__(
        self,
        weights: Values,
        carry: Carry,
        window: Batch,
        length: tf.Tensor | int,
        continues: tf.Tensor | bool,
        gradient_scale: tf.Tensor,
    ) -> WindowResult:
        """Differentiate the loss of one window.

        Args:
            weights: The values of all the model's weights.
            carry: The state and the influence before the window.
            window: The inputs, masks, noise and targets, each `(batch, time, ...)`. The size of
                the time axis is static.
            length: The number of hops that hold data. The later ones must be masked.
            continues: Whether the sequence goes on after this window.
            gradient_scale: A scalar by which all gradients are multiplied.
        """
        window_length = window.mask.shape[1]
        block_size = self.influence.block_size(window_length)
        output_count = len(self.model.graph.outputs)
        has_mask: list[bool] = []  # It is filled in when the loop's body is traced.

        def run_block(
            before: tuple[Carry, GradientSums], batch_and_end: tuple[Batch, tf.Tensor]
        ) -> tuple[tuple[Carry, GradientSums], Tensors]:
            carry, earlier_sums = before
            batch, end = batch_and_end
            # A Python True lets the influence leave the condition out of the graph.
            influence_needed = continues is True or tf.logical_or(continues, end < length)
            block = Block(weights, carry.state, batch, influence_needed)
            result = self._differentiate_block(block, carry.influence, gradient_scale)
            # A loop cannot stack None, so a missing mask is spelled out, and dropped afterwards.
            has_mask[:] = [mask is not None for mask in result.masks]
            full_masks = list(map(masks.materialize, result.masks, result.outputs))
            after = result.carry, add_nested(earlier_sums, result.sums)
            return after, result.outputs + full_masks

        start = carry, self.zero_sums()
        if block_size == window_length:
            (carry, sums), results = run_block(start, (window, block_size))
        else:
            padded_length = math.ceil(window_length / block_size) * block_size
            blocks = window.pad_steps(padded_length).map(lambda x: split_time(x, block_size))
            block_ends = tf.range(block_size, window_length + block_size, block_size)
            dtypes = [y.dtype for y in self.model.graph.outputs] + [tf.bool] * output_count
            # A GPU is faster if it knows the number of iterations, so it runs masked blocks too.
            block_count = None if device.has_gpu() else (length + block_size - 1) // block_size
            (carry, sums), stacked = scan(
                run_block, start, (blocks, block_ends), dtypes, length=block_count
            )
            results = [join_time(x)[:, :window_length] for x in stacked]

        outputs = results[:output_count]
        output_masks = drop_filler_masks(results[output_count:], has_mask)
        return WindowResult(carry, sums, outputs, output_masks)

    def zero_sums(self) -> GradientSums:
        """Return the sums over no time steps."""
        zero = tf.zeros((), self.model.dtype)

        def zeros_like(variables: Tensors) -> Tensors:
            return [tf.zeros(variable.shape, variable.dtype) for variable in variables]

        return GradientSums(
            gradients=[zeros_like(self.model.trainable) for _ in range(self.part_count)],
            loss_sums=[LossSum(zero, zero) for _ in range(self.part_count)],
            statistics=zeros_like(self.model.moving_statistics),
        )

    def _differentiate_block(
        self, block: Block, influence: Tensors, gradient_scale: tf.Tensor
    ) -> WindowResult:
        """Run one block under a tape, and add the gradient that comes through the influence."""
        batch = block.batch
        trainable = self.model.select_trainable(block.weights)
        transitions: list[Transition] = []  # The forward pass appends one for each cell.
        with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch((trainable, block.state))
            forward = self.model.apply(block.weights, batch, block.state, transitions=transitions)
            loss_sums = self.compute_loss_sums(forward, batch)

        # The influence depends on the inputs alone, and not on the targets.
        inputs_only = block._replace(batch=batch.without_targets())
        update = self.influence.advance(influence, inputs_only, transitions)

        sources = trainable, update.states
        gradients = []
        for loss_sum in loss_sums:
            by_sources = tape.gradient(loss_sum.total, sources, gradient_scale)
            within_block, by_states = densify_gradients(by_sources, sources)
            from_past = update.past_gradients(by_states)
            gradients.append([g + from_past.get(i, 0) for i, g in enumerate(within_block)])

        outputs = self.model.fold_outputs(forward.outputs, batch.mask.shape[1])
        return WindowResult(
            carry=Carry(forward.state, update.influence),
            sums=GradientSums(gradients, loss_sums, list(forward.statistics)),
            outputs=outputs,
            masks=[_compat.get_mask(y) for y in outputs],
        )


def drop_filler_masks(full_masks: Tensors, has_mask: list[bool]) -> list[Mask]:
    """Return the masks, with None for each that was spelled out only to pass through a loop."""
    return [mask if real else None for mask, real in zip(full_masks, has_mask, strict=True)]
