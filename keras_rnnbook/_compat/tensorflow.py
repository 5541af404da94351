"""Tracing and XLA."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.eager import record
from tensorflow.python.eager.polymorphic_function import eager_function_run
from tensorflow.python.ops.resource_variable_ops import default_variable_creator_v2

from keras_rnnbook._types import T

# Streams and learners of one model share its layers, which two threads must not trace at once.
TRACING_LOCK = threading.RLock()


def function(body: Callable[..., object], **options: object) -> tf.types.experimental.Callable:
    """`tf.function`, with a count of traces of its own: a plain function's is its code's."""
    return tf.function(partial(body), autograph=False, **options)


def call_eagerly(body: Callable[[], T]) -> T:
    """Another thread runs eagerly even during a trace, where `tf.init_scope` would stop tapes."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(body).result()


@contextmanager
def hidden_from_trace() -> Iterator[None]:
    """Variables made in it are hidden from a trace, which would be repeated if it had made any."""

    def create(further: Callable[..., tf.Variable], **options: object) -> tf.Variable:
        mirrored = tf.distribute.has_strategy()
        return (further if mirrored else default_variable_creator_v2)(**options)

    with tf.init_scope(), tf.variable_creator_scope(create):
        yield


class _Inlining:
    """Stands in for TensorFlow's one flag `run_functions_eagerly`, with a value for each thread."""

    here: ContextVar[bool | None] = ContextVar("inlining", default=None)
    lock, users, elsewhere = threading.Lock(), 0, False

    def __bool__(self) -> bool:
        return self.elsewhere if (here := self.here.get()) is None else here


@contextmanager
def inline_functions(on: bool = True) -> Iterator[None]:
    """In this thread a `tf.function` runs as its Python body, so it keeps no trace of the call."""
    flag, token = _Inlining, _Inlining.here.set(on)
    with flag.lock:
        if not flag.users:
            flag.elsewhere = eager_function_run.RUN_FUNCTIONS_EAGERLY
            eager_function_run.RUN_FUNCTIONS_EAGERLY = flag()
        flag.users += 1
    try:
        yield
    finally:
        flag.here.reset(token)
        with flag.lock:
            flag.users -= 1
            if not flag.users:
                eager_function_run.RUN_FUNCTIONS_EAGERLY = flag.elsewhere


def operation_types(traced: tf.types.experimental.ConcreteFunction) -> Counter[str]:
    """Those in its graph, and in all the functions that it calls."""
    graph = traced.graph.as_graph_def()
    bodies = [graph.node, *(body.node_def for body in graph.library.function)]
    return Counter(node.op for body in bodies for node in body)


def inside_xla() -> bool:
    """Whether the function that is being traced is compiled by XLA."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def tape_is_recording() -> bool:
    return record.could_possibly_record()


def optimization_barrier(x: tf.Tensor) -> tf.Tensor:
    return xla.optimization_barrier(x)[0]
