"""Sums and control flow across the replicas of a distribution strategy.

Without a strategy there is one replica, and each function does the plain thing.
"""

from collections.abc import Callable
from typing import Generic

import tensorflow as tf

from keras_rnnbook._types import T


def count() -> int:
    """Return the number of replicas."""
    context = tf.distribute.get_replica_context()
    return 1 if context is None else context.num_replicas_in_sync


def sum_across(x: tf.Tensor) -> tf.Tensor:
    """Return the sum of `x` over all replicas."""
    if count() == 1:
        return x
    return tf.distribute.get_replica_context().all_reduce("SUM", x)


def max_across(x: tf.Tensor) -> tf.Tensor:
    """Return the largest of the replicas' values of a scalar that is not negative."""
    if count() == 1:
        return x
    # Replicas can only add, so each puts its value into a slot of its own.
    replica_id = tf.distribute.get_replica_context().replica_id_in_sync_group
    values = sum_across(tf.one_hot(replica_id, count()) * tf.cast(x, "float32"))
    return tf.cast(tf.reduce_max(values), x.dtype)


def batch_fraction(batch_size: tf.Tensor | int) -> tf.Tensor | float:
    """Return the fraction of the global batch that this replica holds."""
    if count() == 1:
        return 1.0
    size = tf.cast(batch_size, "float64")
    return size / sum_across(size)


def repeat(times: tf.Tensor, body: Callable[[tf.Tensor, T], T], carry: T) -> T:
    """Run `carry = body(i, carry)` so many `times`, on which all replicas must agree.

    The body may update weights. Replicas cannot meet inside loops of their own, so they share one.
    """
    if not tf.distribute.has_strategy():
        return _loop(times, body, carry)
    loop = _ReplicaLoop(times, body, carry)
    tf.distribute.get_replica_context().merge_call(_run_shared_loop, (loop,))
    return loop.carry


def run_if(condition: tf.Tensor, action: Callable[[], object]) -> None:
    """Run `action`, which may update weights, under a condition that all replicas agree on."""

    def act(*_: object) -> tuple[()]:
        action()
        return ()

    if tf.distribute.has_strategy():
        repeat(tf.cast(condition, tf.int32), act, ())
    else:
        tf.cond(condition, act, tuple)


class _ReplicaLoop(Generic[T]):
    """One replica's part in a shared loop. It is a plain class, which TensorFlow does not open."""

    def __init__(self, times: tf.Tensor, body: Callable[[tf.Tensor, T], T], carry: T) -> None:
        self.times = times
        self.body = body
        self.carry = carry

    def advance(self, i: tf.Tensor) -> None:
        self.carry = self.body(i, self.carry)


def _run_shared_loop(strategy: tf.distribute.Strategy, per_replica: object) -> None:
    """Run one loop outside the replicas, each iteration of which advances all of them."""
    loops = strategy.experimental_local_results(per_replica)

    def set_carries(carries: list[object]) -> None:
        for loop, carry in zip(loops, carries, strict=True):
            loop.carry = carry

    def advance_all(i: tf.Tensor, carries: list[object]) -> list[object]:
        set_carries(carries)
        strategy.run(_ReplicaLoop.advance, (per_replica, i))
        return [loop.carry for loop in loops]

    set_carries(_loop(loops[0].times, advance_all, [loop.carry for loop in loops]))


def _loop(times: tf.Tensor, body: Callable[[tf.Tensor, T], T], carry: T) -> T:
    _, carry = tf.while_loop(
        lambda i, _: i < times,
        lambda i, carry: (i + 1, body(i, carry)),
        (tf.constant(0), carry),
        parallel_iterations=1,
    )
    return carry
