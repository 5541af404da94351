"""Fast ways to call a traced function. TensorFlow's dispatch takes longer than a small step."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import wraps
from typing import Self

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.eager.execute import quick_execute
from tensorflow.python.eager.polymorphic_function.atomic_function import (
    AtomicFunction,
    InterpolateRuntimeError,
)
from tensorflow.python.framework.ops import EagerTensor
from tensorflow.python.pywrap_tfe import TFE_Py_FastPathExecute
from tensorflow.python.util.nest import flatten_with_tuple_paths

from keras_rnnbook._compat.tracing import TRACING_LOCK, function, operation_types
from keras_rnnbook._types import Data, Tensors

FlatFunction = Callable[..., Tensors]  # from flat arrays or tensors to flat tensors
_CONTROL_FLOW = re.compile("If$|While$|Case$|Switch$")


@dataclass(frozen=True)
class FlatTrace:
    """A trace that runs with no checks, on flat arrays or tensors that already fit its specs.

    Attributes:
        function: What the runtime runs. Holding it also keeps it registered there.
        output_count: The number of its results.
        captured: The variables' handles and the constants that follow its arguments.
        attributes: Those of the call.
        cpu: The name of the device on which arrays are put.
    """

    function: AtomicFunction
    output_count: int
    captured: Tensors
    attributes: tuple[object, ...]
    cpu: str

    def __call__(self, *arguments: np.ndarray | tf.Tensor) -> Tensors:
        tensors = [EagerTensor(x, self.cpu) if type(x) is np.ndarray else x for x in arguments]
        inputs = tensors + self.captured
        name = self.function.name
        runtime = context.context()
        with InterpolateRuntimeError(self.function):
            return quick_execute(name, self.output_count, inputs, self.attributes, runtime) or []

    def with_variables(self, old: Sequence[tf.Variable], new: Sequence[tf.Variable]) -> Self:
        """Return the same trace on other variables, which have the old ones' shapes and dtypes."""
        handles = {id(a.handle): b.handle for a, b in zip(old, new, strict=True)}
        captured = [handles[id(x)] if x.dtype == tf.resource else x for x in self.captured]
        return replace(self, captured=captured)


def trace_flat(
    body: Callable[..., object], specs: Sequence[object], xla: bool = False, serial: bool = False
) -> FlatTrace:
    """Trace `body(*specs)` once.

    With `serial`, one thread runs all the operations if it can, which saves handing them over.
    """
    with TRACING_LOCK:
        traced = function(body, jit_compile=xla or None).get_concrete_function(*specs)
    executor = "SINGLE_THREADED_EXECUTOR" if serial and _can_run_serially(traced) else ""
    config = context.context().function_call_options.config_proto_serialized
    return FlatTrace(
        traced.inference_fn,
        len(traced.outputs),
        traced.captured_inputs,
        attributes=("executor_type", executor, "config_proto", config),
        cpu=tf.config.list_logical_devices("CPU")[0].name,
    )


def variable_reader(variables: Sequence[tf.Variable]) -> Callable[[], Tensors]:
    """Return a function that reads these variables, in one eager operation for each device."""
    runtime = context.context()
    # A variable of a distribution strategy has the same value on each replica.
    variables = [getattr(variable, "values", [variable])[0] for variable in variables]
    reads = []
    for device in {variable.device for variable in variables}:
        indices = [i for i, variable in enumerate(variables) if variable.device == device]
        handles = [variables[i].handle for i in indices]
        dtypes = [variables[i].dtype.as_datatype_enum for i in indices]
        reads.append((indices, handles, ("N", len(handles), "dtypes", dtypes)))

    def read() -> Tensors:
        values: dict[int, tf.Tensor] = {}
        for indices, handles, attributes in reads:
            tensors = quick_execute("_ReadVariablesOp", len(handles), handles, attributes, runtime)
            values.update(zip(indices, tensors, strict=True))
        return [values[i] for i in range(len(variables))]

    return read


def array_reader(variables: Sequence[tf.Variable]) -> Callable[[], list[np.ndarray]]:
    """Return a function that gives views of these variables' values. They must not be changed."""
    read = variable_reader(variables)
    return lambda: [x._numpy() for x in read()]


def array_writer(variables: Sequence[tf.Variable]) -> Callable[[Sequence[np.ndarray]], None]:
    """Return a function that assigns arrays, which must have these variables' shapes and dtypes.

    It runs on the calling thread. A traced function waits for another, which is slow under load.
    """
    runtime = context.context()
    cpu = tf.config.list_logical_devices("CPU")[0].name
    handles = [variable.handle for variable in variables]

    def write(arrays: Sequence[np.ndarray]) -> None:
        for handle, x in zip(handles, arrays, strict=True):
            # A tensor may share the memory of an array, so it gets a copy.
            value = EagerTensor(np.array(x), cpu)
            TFE_Py_FastPathExecute(runtime, "AssignVariableOp", None, handle, value)

    return write


def _can_run_serially(traced: tf.types.experimental.ConcreteFunction) -> bool:
    """Return whether there is one device and no control flow, as the serial executor needs."""
    if len(tf.config.list_logical_devices()) > 1:
        return False
    return not any(map(_CONTROL_FLOW.search, operation_types(traced)))


def cache_traces(step: tf.types.experimental.Callable) -> Callable[[Data], Data]:
    """Wrap a `tf.function` so that it finds a batch's trace by structure, shapes and dtypes."""
    traces: dict[object, tf.types.experimental.ConcreteFunction] = {}

    @wraps(step, updated=())
    def call(data: Data) -> Data:
        leaves = [(path, x) for path, x in flatten_with_tuple_paths(data) if x is not None]
        if tf.config.functions_run_eagerly() or any(type(x) is not EagerTensor for _, x in leaves):
            return step(data)
        key = tuple((path, x._shape_tuple(), x._datatype_enum()) for path, x in leaves)
        traced = traces.get(key)
        if traced is not None:
            return traced._call_flat([x for _, x in leaves], traced.captured_inputs)
        logs = step(data)
        traces[key] = step.get_concrete_function(data)
        return logs

    return call
