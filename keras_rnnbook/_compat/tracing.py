"""Controls how TensorFlow traces, and tells where a trace is running."""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.eager import record
from tensorflow.python.eager.polymorphic_function import eager_function_run
from tensorflow.python.framework.ops import gradient_registry
from tensorflow.python.ops import gradients_util
from tensorflow.python.ops.resource_variable_ops import default_variable_creator_v2

from keras_rnnbook._compat.programs import SharingCache
from keras_rnnbook._types import T

# Streams and learners of one model share its layers, which two threads must not trace at once.
TRACING_LOCK = threading.RLock()


def function(body: Callable[..., object], **options: object) -> tf.types.experimental.Callable:
    """Return a `tf.function` without AutoGraph. Under XLA, equal traces share their program."""
    # TensorFlow counts the traces of a plain function by its code, so it would warn of retracing
    # when many objects each trace the same method once. A `partial` has a count to itself.
    result = tf.function(partial(body), autograph=False, **options)
    if options.get("jit_compile"):
        result._function_cache = SharingCache()
    return result


def custom_gradient(body: Callable[..., object]) -> Callable[..., Any]:
    """Do what `tf.custom_gradient` does, but let the trace be freed.

    TensorFlow files each gradient function for good, and with it the graph and its variables. Here
    the operation holds that function, and the registry only points to it.
    """
    decorated = tf.custom_gradient(body)

    def call(*arguments: object) -> Any:
        results = decorated(*arguments)
        if not tf.executing_eagerly():
            operation = tf.nest.flatten(results)[0].op
            entry = gradient_registry._registry[operation.get_attr("_gradient_op_type").decode()]
            operation._gradient_function = entry["type"]
            reference = weakref.ref(entry["type"])
            entry["type"] = lambda *arguments: reference()(*arguments)  # type: ignore[misc]
        return results

    return call


def call_eagerly(body: Callable[[], T]) -> T:
    """Return `body()`, run in another thread so that it is eager even during a trace.

    `tf.init_scope` would do that too, but it stops gradient tapes.
    """
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(body).result()


@contextmanager
def hidden_from_trace() -> Iterator[None]:
    """Hide new variables from a running trace, which TensorFlow would repeat if it saw them."""

    def create(next_creator: Callable[..., tf.Variable], **options: object) -> tf.Variable:
        if tf.distribute.has_strategy():  # The strategy's creator must mirror the variable.
            return next_creator(**options)
        return default_variable_creator_v2(**options)

    with tf.init_scope(), tf.variable_creator_scope(create):
        yield


class _PerThreadEagerFlag:
    """Stands in for TensorFlow's global `run_functions_eagerly`, while any thread overrides it."""

    def __init__(self) -> None:
        self._override: ContextVar[bool | None] = ContextVar("inline_functions", default=None)
        self._lock = threading.Lock()
        self._users = 0
        self._global_value = False  # what TensorFlow's flag was, and still is for other threads

    def __bool__(self) -> bool:
        override = self._override.get()
        return self._global_value if override is None else override

    @contextmanager
    def overridden(self, value: bool) -> Iterator[None]:
        token = self._override.set(value)
        with self._lock:
            if self._users == 0:
                self._global_value = eager_function_run.RUN_FUNCTIONS_EAGERLY
                eager_function_run.RUN_FUNCTIONS_EAGERLY = self
            self._users += 1
        try:
            yield
        finally:
            self._override.reset(token)
            with self._lock:
                self._users -= 1
                if self._users == 0:
                    eager_function_run.RUN_FUNCTIONS_EAGERLY = self._global_value


_EAGER_FLAG = _PerThreadEagerFlag()


@contextmanager
def inline_functions(on: bool = True) -> Iterator[None]:
    """In this thread, run each `tf.function` as its Python body, so that it keeps no trace."""
    with _EAGER_FLAG.overridden(on):
        yield


def operation_types(traced: tf.types.experimental.ConcreteFunction) -> Counter[str]:
    """Count the operations of each type in a trace, and in all the functions that it calls."""
    graph = traced.graph.as_graph_def()
    counts = Counter(node.op for node in graph.node)
    for called in graph.library.function:
        counts.update(node.op for node in called.node_def)
    return counts


def runs_loop(operation: tf.Operation) -> bool:
    """Return whether an operation is a loop, or calls a function that has one."""

    def has_loop(node: tf.compat.v1.NodeDef) -> bool:
        if node.op.endswith("PartitionedCall"):
            called = operation.graph._get_function(node.attr["f"].func.name)
            return any(map(has_loop, called.cached_definition.node_def))
        return node.op.endswith("While")

    return has_loop(operation.node_def)


def inside_xla() -> bool:
    """Return whether the function that is being traced is compiled by XLA."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def tape_is_recording() -> bool:
    """Return whether a gradient tape may be recording in this thread."""
    return record.could_possibly_record()


def may_differentiate_twice(tensors: list[tf.Tensor]) -> bool:
    """Return whether two tapes, or a persistent one, are watching any of the tensors."""
    kind = gradients_util.PossibleTapeGradientTypes(tensors)
    return kind == gradients_util.POSSIBLE_GRADIENT_TYPES_HIGHER_ORDER


def optimization_barrier(x: tf.Tensor) -> tf.Tensor:
    """Return `x`, and keep XLA from fusing what computes it with what reads it."""
    return xla.optimization_barrier(x)[0]
