"""The exact influence matrix, `M = ∂state/∂weights`, of shape `(batch, state, weights)`.

Over a block of steps `M' = J M + D`, where `J` and `D` are the block's own derivatives by the state
that enters it and by the weights (Schmidhuber 1992). With one step a block this is the algorithm
of Williams and Zipser.
"""

import math
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import tensorflow as tf

from keras_rnnbook._types import State, Tensors, Values
from keras_rnnbook.engines import StaticUnrollPolicy, Transition, use_policy
from keras_rnnbook.gradients.influence import Advanced, Block, Influence, even_blocks
from keras_rnnbook.gradients.pure import PureModel
from keras_rnnbook.graph import Batch, ChunkResult
from keras_rnnbook.ops import (
    densify_gradients,
    flatten,
    scan,
    swap_batch_time,
    unflatten,
    vectorized_map,
)

Read = Callable[[ChunkResult], Tensors]
_STATE: Read = attrgetter("state")


class ExactInfluence(Influence):
    def __init__(
        self, model: PureModel, block: int | None, memory_limit: float, all_weights: bool = False
    ) -> None:
        super().__init__(model.dtype, memory_limit)
        if model.random_rules:
            raise ValueError(
                f"{model.purpose} runs each step more than once, but "
                f"{model.random_rules[0].call} draws "
                "noise that cannot be replayed. Use a separate Dropout or GaussianNoise, or BPTT."
            )
        self._model, self._block = model, block
        self._places = (
            list(range(len(model.trainable))) if all_weights else model.state_weight_indices()
        )
        self._sizes = [math.prod(model.trainable[i].shape) for i in self._places]
        self._widths = [spec.shape[1] for spec in model.state_specs.values()]
        if all_weights or (self._widths and self._places):
            self.shapes = [(sum(self._widths), sum(self._sizes))]

    def block_size(self, steps: int) -> int:
        # `J M` costs about as much as one step for each element of the state, so it is spread
        # over more steps than that.
        return even_blocks(steps, self._block or min(max(2 * sum(self._widths), 16), 256))

    def advance(self, influence: Tensors, block: Block, steps: list[Transition]) -> Advanced:
        if not self.shapes:
            return super().advance(influence, block, steps)
        (matrix,), (values, state, batch, needed) = influence, block

        def pull(d_states: list[State]) -> dict[int, tf.Tensor]:
            flat = tf.tensordot(self.concat_flat(d_states[0]), matrix, 2)
            variables = self._model.trainable
            return {
                i: tf.cast(tf.reshape(part, variables[i].shape), variables[i].dtype)
                for i, part in zip(self._places, tf.split(flat, self._sizes), strict=True)
            }

        def moved() -> tf.Tensor:
            states, cotangents, by_state = self._through(values, self.concat_flat(state), batch)
            _, by_weights = self._jacobians(values, states, batch, cotangents, _STATE)
            return by_state @ matrix + by_weights

        if batch.mask.shape[1] == 1:
            return [self.step_jacobian(matrix, block, _STATE)], [state], pull
        after = moved() if needed is True else tf.cond(needed, moved, lambda: matrix)
        return [after], [state], pull

    def step_jacobian(self, matrix: tf.Tensor, block: Block, read: Read) -> tf.Tensor:
        """The derivative by the weights of whatever `read` takes from one step."""
        values, state, batch, _ = block
        rows = self.concat_flat(read(self._model.apply(values, batch, state))).shape[1]
        identity = tf.eye(rows, batch_shape=tf.shape(matrix)[:1], dtype=self.dtype)
        states = self.concat_flat(state, tf.shape(matrix)[0])[:, None]
        by_state, by_weights = self._jacobians(values, states, batch, identity[:, :, None], read)
        return by_state @ matrix + by_weights

    def _through(self, values: Values, start: tf.Tensor, batch: Batch) -> Tensors:
        """Forward through a block, then back with one cotangent for each element of the state.

        Returns the state before each step `(batch, time, state)`, the derivative of the final
        state by the state after each step `(batch, state, time, state)`, and that by the first.
        """

        def forward(state: tf.Tensor, row: Batch) -> tuple[tf.Tensor, Tensors]:
            return self._transition(values, state, row, _STATE), [state]

        def backward(cotangents: tf.Tensor, at: tuple[tf.Tensor, Batch]) -> tuple[Any, Tensors]:
            with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
                tape.watch(at[0])
                after, _ = forward(*at)
            before = vectorized_map(
                lambda d: densify_gradients(tape.gradient(after, at[0], d), at[0]), cotangents
            )
            return before, [cotangents]

        rows = batch.map(swap_batch_time)
        _, (states,) = scan(forward, start, rows, [self.dtype])
        identity = swap_batch_time(
            tf.eye(start.shape[1], batch_shape=tf.shape(start)[:1], dtype=self.dtype)
        )
        first, (cotangents,) = scan(backward, identity, (states, rows), [self.dtype], reverse=True)
        return [
            swap_batch_time(states),
            tf.transpose(cotangents, [2, 1, 0, 3]),
            swap_batch_time(first),
        ]

    def _jacobians(
        self, values: Values, states: tf.Tensor, batch: Batch, cotangents: tf.Tensor, read: Read
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Pulls each row of cotangents back to the first state, and to the weights.

        An example's steps stand in for a batch, which makes each weight's sum over time one
        large product.
        """
        trainable = self._model.select_trainable(values)
        weights = [trainable[i] for i in self._places]
        given = states, batch, cotangents

        def example(flat: Tensors) -> tuple[tf.Tensor, tf.Tensor]:
            states, rows, cotangents = unflatten(given, flat)
            with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
                tape.watch(sources := (states, weights))
                result = self._transition(values, states, rows, read)

            def row(d: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
                d_states, d_weights = densify_gradients(tape.gradient(result, sources, d), sources)
                flat = [tf.reshape(tf.cast(g, self.dtype), [-1]) for g in d_weights]
                return d_states[0], tf.concat(flat, axis=0)

            return vectorized_map(row, cotangents)

        return vectorized_map(example, flatten(given))

    def _transition(self, values: Values, state: tf.Tensor, row: Batch, read: Read) -> tf.Tensor:
        pieces = tf.split(state, self._widths, axis=1) if self._widths else []
        pieces = list(map(tf.cast, pieces, self._model.state_dtypes))
        batch = row.map(lambda x: tf.expand_dims(x, 1))
        with use_policy(
            StaticUnrollPolicy()
        ):  # A cell before a stride takes several steps, to be vectorised.
            return self.concat_flat(read(self._model.apply(values, batch, pieces)))

    def concat_flat(self, pieces: Tensors, rows: tf.Tensor | None = None) -> tf.Tensor:
        flat = [tf.reshape(x, [tf.shape(x)[0], x.shape[1:].num_elements()]) for x in pieces]
        flat = [tf.cast(x, self.dtype) for x in flat]
        return tf.concat(flat, axis=1) if flat else tf.zeros((rows, 0), self.dtype)
