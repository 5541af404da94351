"""Short ways into a traced function. TensorFlow's own takes longer than a small step does."""

import re
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.eager.execute import quick_execute
from tensorflow.python.eager.polymorphic_function.atomic_function import InterpolateRuntimeError
from tensorflow.python.framework.ops import EagerTensor
from tensorflow.python.util.nest import flatten_with_tuple_paths

from keras_rnnbook._compat.tensorflow import TRACING_LOCK, function, operation_types
from keras_rnnbook._types import Data, Tensors

FlatFunction = Callable[..., Tensors]
_BRANCHING = re.compile("If$|While$|Case$|Switch$")


def trace_flat(
    body: Callable[..., object], specs: Sequence[object], xla: bool = False, serial: bool = False
) -> FlatFunction:
    """Traces `body(*specs)` once. The result takes flat arrays or tensors, which must already fit.

    With `serial`, one thread runs all the operations if it can, which saves handing them over.
    """
    with TRACING_LOCK:
        traced = function(body, jit_compile=xla or None).get_concrete_function(*specs)
    runtime, callee, captured = context.context(), traced.inference_fn, traced.captured_inputs
    name, count = callee.name.decode(), len(traced.outputs)
    host = tf.config.list_logical_devices("CPU")[0].name
    # That executor takes neither control flow nor a second device.
    serial = serial and len(tf.config.list_logical_devices()) == 1
    serial = serial and not any(map(_BRANCHING.search, operation_types(traced)))
    config = runtime.function_call_options.config_proto_serialized
    options = "executor_type", "SINGLE_THREADED_EXECUTOR" * serial, "config_proto", config

    def run(*given: Any) -> Tensors:
        tensors = [EagerTensor(x, host) if type(x) is np.ndarray else x for x in given] + captured
        with InterpolateRuntimeError(callee):  # Holding it also keeps the function registered.
            return quick_execute(name, count, tensors, options, runtime) or []

    return run


def cache_traces(step: tf.types.experimental.Callable) -> Callable[[Data], Data]:
    """Looks a batch's trace up by its shapes, where `tf.function` would work it out each time."""
    known: dict[object, Any] = {}

    @wraps(step, updated=())
    def call(data: Data) -> Data:
        leaves = [(path, x) for path, x in flatten_with_tuple_paths(data) if x is not None]
        if tf.config.functions_run_eagerly() or any(type(x) is not EagerTensor for _, x in leaves):
            return step(data)
        key = tuple((path, x._shape_tuple(), x._datatype_enum()) for path, x in leaves)
        if traced := known.get(key):
            return traced._call_flat([x for _, x in leaves], traced.captured_inputs)
        logs = step(data)
        known[key] = step.get_concrete_function(data)
        return logs

    return call
