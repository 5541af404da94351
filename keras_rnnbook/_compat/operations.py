"""The operations of a TensorFlow graph, for code that reads them one by one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.eager.execute import quick_execute
from tensorflow.python.eager.record import VariableWatcher
from tensorflow.python.framework.func_graph import FuncGraph
from tensorflow.python.ops.control_flow_util_v2 import get_func_graph


@contextmanager
def scratch_graph() -> Iterator[tf.Graph]:
    """Record operations in a graph that may read variables, and that is never run."""
    with FuncGraph("scratch").as_default() as graph:
        yield graph


@contextmanager
def watching_variables() -> Iterator[list[tf.Variable]]:
    """Yield a list that afterwards holds the trainable variables which the block has read."""
    variables: list[tf.Variable] = []
    with VariableWatcher() as watcher:
        yield variables
    variables += watcher.watched_variables()


def called_graph(operation: tf.Operation, attribute: str, inputs: Sequence[tf.Tensor]) -> tf.Graph:
    """Return the graph of a function that an operation calls on `inputs`, such as a branch."""
    with operation.graph.as_default():
        name = operation.get_attr(attribute).name
        return get_func_graph(operation, [x.shape for x in inputs], name)


def run_operation(operation: tf.Operation, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return what an operation of a graph gives on these arrays."""
    attributes = []
    for name in operation.node_def.attr:
        if not name.startswith("_"):
            attributes += [name, operation.get_attr(name)]
    with context.eager_mode():
        pairs = zip(inputs, operation.inputs, strict=True)
        tensors = [tf.constant(np.asarray(x, like.dtype.as_numpy_dtype)) for x, like in pairs]
        count = len(operation.outputs)
        outputs = quick_execute(
            operation.type, count, tensors, tuple(attributes), context.context()
        )
        return [np.asarray(y) for y in outputs]
