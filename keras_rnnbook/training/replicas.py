"""Control flow and sums that hold across the replicas of a distribution strategy."""

from collections.abc import Callable
from typing import Any, Generic

import tensorflow as tf

from keras_rnnbook._types import T


def count() -> int:
    context = tf.distribute.get_replica_context()
    return 1 if context is None else context.num_replicas_in_sync


def total(x: tf.Tensor) -> tf.Tensor:
    return x if count() == 1 else tf.distribute.get_replica_context().all_reduce("SUM", x)


def share(rows: tf.Tensor | int) -> tf.Tensor | float:
    """This replica's part of the batch."""
    return 1.0 if count() == 1 else tf.cast(rows, "float64") / total(tf.cast(rows, "float64"))


def largest(x: tf.Tensor) -> tf.Tensor:
    if count() == 1:
        return x
    own = tf.distribute.get_replica_context().replica_id_in_sync_group
    return tf.cast(tf.reduce_max(total(tf.one_hot(own, count()) * tf.cast(x, "float32"))), x.dtype)


class _Share(Generic[T]):
    """One replica's part in a loop. A plain class, so that TensorFlow passes it on unopened."""

    def __init__(self, times: tf.Tensor, body: Callable[[tf.Tensor, T], T], carry: T):
        self.times, self.body, self.carry = times, body, carry

    def advance(self, i: tf.Tensor) -> None:
        self.carry = self.body(i, self.carry)


def repeat(times: tf.Tensor, body: Callable[[tf.Tensor, T], T], carry: T) -> T:
    """Runs `carry = body(i, carry)` so many `times`, which all replicas must agree on.

    The body may update weights. Replicas cannot meet inside their own loops, so they share one.
    """

    def loop(step: Callable[..., object], times: tf.Tensor, start: object) -> Any:
        return tf.while_loop(
            lambda i, _: i < times,
            lambda i, carry: (i + 1, step(i, carry)),
            (tf.constant(0), start),
            parallel_iterations=1,
        )[1]

    def together(strategy: tf.distribute.Strategy, all_shares: object) -> None:
        shares = strategy.experimental_local_results(all_shares)

        def hand_out(carries: list[T]) -> None:
            for share, carry in zip(shares, carries, strict=True):
                share.carry = carry

        def step(i: tf.Tensor, carries: list[T]) -> list[T]:
            hand_out(carries)
            strategy.run(_Share.advance, (all_shares, i))
            return [share.carry for share in shares]

        hand_out(loop(step, shares[0].times, [share.carry for share in shares]))

    if not tf.distribute.has_strategy():
        return loop(body, times, carry)
    share = _Share(times, body, carry)
    tf.distribute.get_replica_context().merge_call(together, (share,))
    return share.carry


def when(condition: tf.Tensor, action: Callable[[], object]) -> None:
    """Runs `action`, which may update weights, if the condition that all replicas share holds."""

    def act(*_: object) -> tuple[()]:
        action()
        return ()

    if not tf.distribute.has_strategy():
        tf.cond(condition, act, tuple)
    else:
        repeat(tf.cast(condition, tf.int32), act, ())
