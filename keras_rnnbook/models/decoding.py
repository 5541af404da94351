"""Searches over a decoder's outputs, each a loop inside the graph."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook._types import State
from keras_rnnbook.engines import Context
from keras_rnnbook.layers.recurrent import Recurrent, get_recurrence
from keras_rnnbook.layers.wrapping import check_call_not_overridden
from keras_rnnbook.ops import ensure_shapes_like, merge_leading_axes, swap_batch_time


class Decoder(NamedTuple):
    """An encoder-decoder, step by step."""

    encoder: keras.Model
    read: keras.Layer
    layer: Recurrent
    head: keras.Layer
    previous: keras.KerasTensor
    start_token: int
    end_token: int | None  # None if the targets are vectors

    def encode(self, source: tf.Tensor) -> State:
        return keras.tree.flatten(self.encoder(source, training=False))

    def first(self, rows: tf.Tensor | int) -> tf.Tensor:
        """What the decoder reads before any output of its own."""
        if self.end_token:
            return tf.fill([rows], self.start_token)
        return tf.zeros([rows, self.previous.shape[-1]], self.previous.dtype)

    def step(self, previous: tf.Tensor, state: State) -> tuple[tf.Tensor, State]:
        """The next values, or the next token's log-probabilities, which rule out padding."""
        x = tf.identity(self.read(tf.expand_dims(previous, 1)))
        check_call_not_overridden(self.layer, x.shape[-1])
        result = get_recurrence(self.layer).unroll(x, state, Context(), return_sequences=False)
        y = self.head(result.last)
        if self.end_token:
            y = tf.math.log(y) + tf.constant([-np.inf] + [0] * (self.head.units - 1), y.dtype)
        return y, result.state

    def unfold(
        self, source: tf.Tensor, length: tf.Tensor, choose: Callable[..., tf.Tensor] | None = None
    ) -> tf.Tensor:
        """Feeds each output back. Tokens are the likeliest, or those of `choose(scores, step)`."""

        def body(i: tf.Tensor, y: tf.Tensor, state: State, done: tf.Tensor, outputs: Any) -> object:
            chosen, after = self.step(y, state)
            if self.end_token:
                chosen = choose(chosen, i) if choose else tf.argmax(chosen, 1, tf.int32)
                chosen = tf.ensure_shape(chosen, y.shape) * (1 - tf.cast(done, y.dtype))
                done |= tf.equal(chosen, self.end_token)
            y = tf.ensure_shape(chosen, y.shape)
            return i + 1, y, _like(after, state), done, outputs.write(i, y)

        def unfinished(i: tf.Tensor, y: tf.Tensor, state: State, done: tf.Tensor, _: Any) -> bool:
            return (i < length) & ~tf.reduce_all(done)

        first = self.first(tf.shape(source)[0])
        done = tf.zeros(tf.shape(first)[:1], tf.bool)
        outputs = tf.TensorArray(first.dtype, 0, dynamic_size=True, element_shape=first.shape)
        start = 0, first, self.encode(source), done, outputs
        return swap_batch_time(tf.while_loop(unfinished, body, start)[-1].stack())

    def beam_search(
        self, source: tf.Tensor, length: tf.Tensor, width: int, penalty: tf.Tensor
    ) -> tf.Tensor:
        """The best of `width` hypotheses, by log-probability over `length ** penalty`."""
        batch, dtype, end = tf.shape(source)[0], penalty.dtype, self.end_token
        never = tf.constant(float("-inf"), dtype)

        def body(i: tf.Tensor, y: tf.Tensor, state: State, *beams: tf.Tensor) -> object:
            sums, sizes, tokens = beams
            logs, after = self.step(merge_leading_axes(y), state)
            ids = logs.shape[-1]
            logs = tf.reshape(tf.cast(logs, dtype), [batch, width, ids])
            # A finished hypothesis has one continuation, padding, which is free.
            done = finished(y, i)
            logs = tf.where(done[..., None], tf.one_hot(0, ids, tf.zeros((), dtype), never), logs)
            sizes += tf.cast(~done, dtype)
            totals = sums[..., None] + logs
            ranked = tf.reshape(totals / sizes[..., None] ** penalty, [batch, width * ids])
            best = tf.math.top_k(ranked, width).indices
            parents, y = best // ids, best % ids
            rows = merge_leading_axes(parents + tf.range(batch)[:, None] * width)
            sums = tf.gather(tf.reshape(totals, [batch, width * ids]), best, batch_dims=1)
            sizes, tokens = (tf.gather(x, parents, batch_dims=1) for x in (sizes, tokens))
            after = _like([tf.gather(piece, rows) for piece in after], state)
            return i + 1, y, after, sums, sizes, tf.concat([tokens, y[..., None]], axis=2)

        def finished(y: tf.Tensor, i: tf.Tensor) -> tf.Tensor:
            return (tf.equal(y, end) | tf.equal(y, 0)) & (i > 0)

        state = [tf.repeat(piece, width, axis=0) for piece in self.encode(source)]
        # The hypotheses start out alike, so only the first may be extended.
        sums = tf.one_hot(tf.zeros(batch, tf.int32), width, tf.zeros((), dtype), never)
        y = tf.repeat(self.first(batch)[:, None], width, 1)
        start = 0, y, state, sums, tf.zeros_like(sums), tf.zeros([batch, width, 0], tf.int32)
        beam, pieces = tf.TensorShape([None, width]), [x.shape for x in state]
        shapes = tf.TensorShape([]), beam, pieces, beam, beam, beam.concatenate([None])
        tokens = tf.while_loop(
            lambda i, y, *_: (i < length) & ~tf.reduce_all(finished(y, i)), body, start, shapes
        )[-1][:, 0]
        return tokens[:, : tf.reduce_max(tf.math.count_nonzero(tokens, axis=1, dtype=tf.int32))]


def _like(state: State, before: State) -> State:
    return ensure_shapes_like(
        [tf.cast(a, b.dtype) for a, b in zip(state, before, strict=True)], before
    )
