"""Searches over a decoder's outputs, each a loop inside the graph."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_rnnbook.ops.tensors import Tensors, fold, swap

# (previous output, state) -> (log-probabilities or values, state)
Step = Callable[[tf.Tensor, Tensors], tuple[tf.Tensor, Tensors]]


def unfold(
    step: Step,
    first: tf.Tensor,
    state: Tensors,
    length: tf.Tensor,
    choose: Callable[[tf.Tensor, tf.Tensor], tf.Tensor],
    end: int | None = None,
) -> tf.Tensor:
    """Feeds each chosen output back. With an `end` token, 0 follows it and the loop stops early."""

    def body(i: tf.Tensor, y: tf.Tensor, state: Tensors, done: tf.Tensor, outputs: Any) -> Any:
        scores, after = step(y, state)
        y = tf.ensure_shape(choose(scores, i), y.shape)
        if end is not None:
            y *= 1 - tf.cast(done, y.dtype)
            done |= tf.equal(y, end)
        return i + 1, y, _like(after, state), done, outputs.write(i, y)

    def unfinished(i: tf.Tensor, y: tf.Tensor, state: Tensors, done: tf.Tensor, _: Any) -> Any:
        return (i < length) & ~tf.reduce_all(done)

    done = tf.zeros(tf.shape(first)[:1], tf.bool)
    outputs = tf.TensorArray(first.dtype, 0, dynamic_size=True, element_shape=first.shape)
    return swap(tf.while_loop(unfinished, body, (0, first, state, done, outputs))[-1].stack())


def beam_search(
    step: Step,
    first: tf.Tensor,
    state: Tensors,
    length: tf.Tensor,
    end: int,
    width: int,
    penalty: tf.Tensor,
) -> tf.Tensor:
    """The best of `width` hypotheses, by log-probability over `length ** penalty`."""
    batch, dtype = tf.shape(first)[0], penalty.dtype
    never = tf.constant(float("-inf"), dtype)

    def body(
        i: tf.Tensor, y: tf.Tensor, state: Tensors, sums: tf.Tensor, sizes: tf.Tensor, tokens: Any
    ) -> Any:
        logs, after = step(fold(y), state)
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
        rows = fold(parents + tf.range(batch)[:, None] * width)
        sums = tf.gather(tf.reshape(totals, [batch, width * ids]), best, batch_dims=1)
        sizes, tokens = (tf.gather(x, parents, batch_dims=1) for x in (sizes, tokens))
        after = _like([tf.gather(piece, rows) for piece in after], state)
        return i + 1, y, after, sums, sizes, tf.concat([tokens, y[..., None]], axis=2)

    def finished(y: tf.Tensor, i: tf.Tensor) -> tf.Tensor:
        return (tf.equal(y, end) | tf.equal(y, 0)) & (i > 0)

    state = [tf.repeat(piece, width, axis=0) for piece in state]
    # The hypotheses start out alike, so only the first may be extended.
    sums = tf.one_hot(tf.zeros(batch, tf.int32), width, tf.zeros((), dtype), never)
    beams = tf.TensorShape([None, width])
    tokens = tf.while_loop(
        lambda i, y, *_: (i < length) & ~tf.reduce_all(finished(y, i)),
        body,
        (
            0,
            tf.repeat(first[:, None], width, 1),
            state,
            sums,
            tf.zeros_like(sums),
            tf.zeros([batch, width, 0], tf.int32),
        ),
        (
            tf.TensorShape([]),
            beams,
            [x.shape for x in state],
            beams,
            beams,
            beams.concatenate([None]),
        ),
    )[-1][:, 0]
    return tokens[:, : tf.reduce_max(tf.math.count_nonzero(tokens, axis=1, dtype=tf.int32))]


def _like(state: Tensors, before: Tensors) -> Tensors:
    return [
        tf.ensure_shape(tf.cast(a, b.dtype), b.shape) for a, b in zip(state, before, strict=True)
    ]
