"""The gradient of a window of steps, from the state and the influence that enter it.

Truncated BPTT, RTRL and SnAp-1 all differentiate one block of steps by the tape. They differ in
the `Influence` that stands for the steps before the block.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Mask, State, Tensors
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
    state: State
    influence: Tensors


class LossSum(NamedTuple):
    """A loss before its division, so that it adds up over time and over replicas."""

    total: tf.Tensor
    count: tf.Tensor


class GradientSums(NamedTuple):
    """Kept apart for each part of the loss, whose divisor is known only at the end."""

    gradients: list[Tensors]
    scores: list[LossSum]
    statistics: Sequence[tf.Tensor] = ()  # how far the model's moving ones have moved


class WindowGradient(NamedTuple):
    model: PureModel
    influence: Influence
    score: Callable[[ChunkResult, Batch], list[LossSum]]
    parts: int  # of the loss

    def zeros(self) -> GradientSums:
        zero, parts = tf.zeros((), self.model.dtype), range(self.parts)
        gradients = [[tf.zeros(v.shape, v.dtype) for v in self.model.trainable] for _ in parts]
        statistics = [tf.zeros(v.shape, v.dtype) for v in self.model.statistics]
        return GradientSums(gradients, [LossSum(zero, zero) for _ in parts], statistics)

    def __call__(
        self, start: Block, influence: Tensors, length: tf.Tensor, scale: tf.Tensor
    ) -> tuple[Carry, GradientSums, Tensors, list[Mask]]:
        """Takes the first `length` steps of a window, with the gradients times `scale`.

        Also returns the outputs, all with a time axis, and their masks.
        """
        (values, state, window, continued), signals = start, self.model.graph.outputs
        steps, count = window.mask.shape[1], len(signals)
        size, own = self.influence.block_size(steps), [None] * count

        def body(before: tuple[Carry, GradientSums], row: tuple[Batch, tf.Tensor]) -> Any:
            (carry, earlier), (batch, end) = before, row
            needed = continued is True or tf.logical_or(continued, end < length)
            block = Block(values, carry.state, batch, needed)
            carry, sums, outputs = self._block(block, carry.influence, scale)
            outputs = self.model.fold_outputs(outputs, size)
            own[:] = map(_compat.get_mask, outputs)
            return (carry, add_nested(earlier, sums)), outputs + list(
                map(masks.materialize, own, outputs)
            )

        loop = Carry(state, influence), self.zeros()
        if steps == size:
            loop, flat = body(loop, (window, size))
        else:
            padded = window.pad_steps(-(-steps // size) * size)
            rows = padded.map(lambda x: split_time(x, size)), tf.range(size, steps + size, size)
            dtypes = [y.dtype for y in signals] + [tf.bool] * count
            # A GPU needs to know the number of trips, so it runs the masked blocks too.
            blocks = None if device.has_gpu() else (length + size - 1) // size
            loop, flat = scan(body, loop, rows, dtypes, length=blocks)
            flat = [join_time(x)[:, :steps] for x in flat]
        valid = [None if m is None else whole for m, whole in zip(own, flat[count:], strict=True)]
        return *loop, flat[:count], valid

    def _block(
        self, block: Block, past: Tensors, scale: tf.Tensor
    ) -> tuple[Carry, GradientSums, Tensors]:
        (values, state, batch, _), transitions = block, list[Transition]()
        weights = self.model.select_trainable(values)
        with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch((weights, state))
            computed = self.model.apply(values, batch, state, transitions=transitions)
            scores = self.score(computed, batch)
        block = block._replace(batch=Batch(batch.inputs, batch.masks, batch.noise))
        influence, states, pull = self.influence.advance(past, block, transitions)
        gradients, sources = [], (weights, states)
        for score in scores:
            direct, d_states = densify_gradients(
                tape.gradient(score.total, sources, scale), sources
            )
            earlier = pull(d_states)
            gradients.append([d + earlier.get(i, 0) for i, d in enumerate(direct)])
        sums = GradientSums(gradients, scores, list(computed.statistics))
        return Carry(computed.state, influence), sums, computed.outputs
