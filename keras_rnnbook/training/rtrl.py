"""The exact influence matrix, `M = ∂state/∂weights`, of shape `(batch, state, weights)`.

Over a block of steps `M' = J M + D`, where `J` and `D` are the block's own derivatives by the state
that enters it and by the weights (Schmidhuber 1992). With one step a block this is the algorithm
of Williams and Zipser.
"""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_rnnbook.ops.scan import map_rows, scan
from keras_rnnbook.ops.tensors import Tensors, apply, dense, flatten, swap, unflatten
from keras_rnnbook.streaming.form import Chunk, Feed
from keras_rnnbook.training.influence import Influence, Passage, Pull
from keras_rnnbook.training.pure import PureForm

Read = Callable[[Chunk], Tensors]


class ExactInfluence(Influence):
    def __init__(
        self, pure: PureForm, block: int | None, memory_limit: float, every_weight: bool = False
    ) -> None:
        super().__init__(pure.dtype, memory_limit)
        self._pure, self._block = pure, block
        self._places = list(range(len(pure.trainable))) if every_weight else pure.shaping_state()
        self._sizes = [math.prod(pure.trainable[i].shape) for i in self._places]
        self._widths = [spec.shape[1] for spec in pure.form.state.values()]
        if every_weight or (self._widths and self._places):
            self.shapes = [(sum(self._widths), sum(self._sizes))]

    def block(self, steps: int) -> int:
        # `J M` costs about as much as one step for each element of the state, so it is spread
        # over more steps than that.
        longest = self._block or min(max(2 * sum(self._widths), 16), 256)
        return math.ceil(steps / math.ceil(steps / longest))

    def advance(self, influence: Tensors, passage: Passage) -> tuple[Tensors, Any, Pull]:
        if not self.shapes:
            return super().advance(influence, passage)
        (matrix,), (values, state, feed, _, needed) = influence, passage

        def pull(d_state: Tensors) -> dict[int, tf.Tensor]:
            flat = tf.reduce_sum(self.join(d_state)[:, :, None] * matrix, axis=[0, 1])
            variables = self._pure.trainable
            return {
                i: tf.cast(tf.reshape(part, variables[i].shape), variables[i].dtype)
                for i, part in zip(self._places, tf.split(flat, self._sizes), strict=True)
            }

        if flatten(feed)[0].shape[1] == 1:
            return [self.step(matrix, values, state, feed, lambda chunk: chunk.state)], state, pull

        def moved() -> tf.Tensor:
            states, cotangents, by_state = self._sweep(values, self.join(state), feed)
            _, by_weights = self._jacobians(values, states, feed, cotangents, lambda c: c.state)
            return by_state @ matrix + by_weights

        return [moved() if needed is True else tf.cond(needed, moved, lambda: matrix)], state, pull

    def step(
        self, matrix: tf.Tensor, values: Tensors, state: Tensors, feed: Feed, read: Read
    ) -> tf.Tensor:
        """The derivative by the weights of whatever `read` takes from one step."""
        rows = self.join(read(self._pure(values, feed, state))).shape[1]
        identity = tf.eye(rows, batch_shape=tf.shape(matrix)[:1], dtype=self.dtype)
        states = self.join(state, tf.shape(matrix)[0])[:, None]
        by_state, by_weights = self._jacobians(values, states, feed, identity[:, :, None], read)
        return by_state @ matrix + by_weights

    def _sweep(self, values: Tensors, start: tf.Tensor, feed: Feed) -> Tensors:
        """Forward through a block, then back with one cotangent for each element of the state.

        Returns the state before each step `(batch, time, state)`, the derivative of the final
        state by the state after each step `(batch, state, time, state)`, and that by the first.
        """

        def forward(state: tf.Tensor, row: Feed) -> Any:
            return self._transition(values, state, row, lambda chunk: chunk.state), [state]

        def backward(cotangents: tf.Tensor, at: tuple[tf.Tensor, Feed]) -> Any:
            with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
                tape.watch(at[0])
                after, _ = forward(*at)
            before = map_rows(lambda d: dense(tape.gradient(after, at[0], d), at[0]), cotangents)
            return before, [cotangents]

        rows = apply(swap, feed)
        _, (states,) = scan(forward, start, rows, [self.dtype])
        identity = swap(tf.eye(start.shape[1], batch_shape=tf.shape(start)[:1], dtype=self.dtype))
        first, (cotangents,) = scan(backward, identity, (states, rows), [self.dtype], reverse=True)
        return [swap(states), tf.transpose(cotangents, [2, 1, 0, 3]), swap(first)]

    def _jacobians(
        self, values: Tensors, states: tf.Tensor, feed: Feed, cotangents: tf.Tensor, read: Read
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Pulls each row of cotangents back to the first state, and to the weights.

        An example's steps stand in for a batch, which makes each weight's sum over time one
        large product.
        """
        trainable = self._pure.trainable_of(values)
        weights = [trainable[i] for i in self._places]

        def example(flat: Tensors) -> Any:
            states, rows, cotangents = unflatten((0, feed, 0), flat)
            with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
                tape.watch(sources := (states, weights))
                result = self._transition(values, states, rows, read)

            def row(d: tf.Tensor) -> Any:
                d_states, d_weights = dense(tape.gradient(result, sources, d), sources)
                flat = [tf.reshape(tf.cast(g, self.dtype), [-1]) for g in d_weights]
                return d_states[0], tf.concat(flat, axis=0)

            return map_rows(row, cotangents)

        return map_rows(example, flatten((states, feed, cotangents)))

    def _transition(self, values: Tensors, state: tf.Tensor, row: Feed, read: Read) -> tf.Tensor:
        specs = self._pure.form.state.values()
        pieces = tf.split(state, self._widths, axis=1) if self._widths else []
        pieces = [tf.cast(x, spec.dtype) for x, spec in zip(pieces, specs, strict=True)]
        feed = apply(lambda x: tf.expand_dims(x, 1), row)
        return self.join(read(self._pure(values, feed, pieces)))

    def join(self, pieces: Tensors, batch: Any = None) -> tf.Tensor:
        flat = [tf.reshape(x, [tf.shape(x)[0], x.shape[1:].num_elements()]) for x in pieces]
        flat = [tf.cast(x, self.dtype) for x in flat]
        return tf.concat(flat, axis=1) if flat else tf.zeros((batch, 0), self.dtype)
