"""Changes to a graph on its way into a file."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_callbacks

from keras_rnnbook._types import Tensors


@contextmanager
def substitute_operations(bodies: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """In this thread's traces, replace an operation by `bodies[type](*inputs, **attributes)`.

    A body that returns None keeps the operation.
    """

    def callback(
        op_type: str,
        inputs: Tensors,
        attrs: object,
        outputs: Tensors,
        op_name: str | None = None,
        graph: tf.Graph | None = None,
    ) -> Tensors | None:
        is_eager = graph is None
        if is_eager:
            return None
        if op_type not in bodies or outputs[0].op.type != op_type:
            # The callback of a nested scope gets this result as its `outputs`. TensorFlow passes
            # a tuple, but its operations with a list of outputs need a list back.
            return list(outputs)
        operation = outputs[0].op
        attributes = {name: operation.get_attr(name) for name in operation.node_def.attr}
        replacement = bodies[op_type](*inputs, **attributes)
        results = list(outputs) if replacement is None else tf.nest.flatten(replacement)
        for result, output in zip(results, outputs, strict=True):
            result.set_shape(output.shape)
        return results

    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)
