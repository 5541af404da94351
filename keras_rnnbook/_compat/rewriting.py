"""Changes to a graph on its way into a file."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_callbacks
from tensorflow.python.grappler.tf_optimizer import OptimizeGraph

from keras_rnnbook._types import Tensors

# To fold constants Grappler regroups these operations, but leaves them the shapes that they had.
_REGROUPED_OPERATIONS = ("Add", "AddV2", "Sub", "Mul", "Div", "RealDiv")


@contextmanager
def substitute_operations(bodies: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """In this thread's traces, replace an operation by `bodies[type](*inputs, **attributes)`."""

    def callback(
        op_type: str,
        inputs: Tensors,
        attrs: object,
        outputs: Tensors,
        op_name: str | None = None,
        graph: tf.Graph | None = None,
    ) -> Tensors | None:
        is_eager = graph is None
        if is_eager or op_type not in bodies:
            return None
        operation = outputs[0].op
        attributes = {name: operation.get_attr(name) for name in operation.node_def.attr}
        results = tf.nest.flatten(bodies[op_type](*inputs, **attributes))
        for result, output in zip(results, outputs, strict=True):
            result.set_shape(output.shape)
        return results

    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


def simplify_graph(traced: tf.types.experimental.ConcreteFunction) -> tf.compat.v1.GraphDef:
    """Return the graph with calls inlined, constants folded and unread operations dropped."""
    config = tf.compat.v1.ConfigProto()
    options = config.graph_options.rewrite_options
    options.optimizers[:] = ["function", "constfold", "dependency"]
    options.disable_tfg_optimizer = True  # Grappler's MLIR passes break a condition inside a loop.
    options.min_graph_nodes = -1  # Small graphs are optimised too.

    graph = traced.graph.as_graph_def(add_shapes=True)
    # The converter wants loops and conditions whole, not lowered to `Switch` and `Merge`.
    for node in _all_nodes(graph):
        node.attr.pop("_lower_using_switch_merge", None)
    meta_graph = tf.compat.v1.train.export_meta_graph(graph_def=graph, graph=tf.Graph())
    kept_names = [x.name for x in traced.inputs + traced.outputs]
    meta_graph.collection_def["train_op"].node_list.value.extend(kept_names)

    graph = OptimizeGraph(config, meta_graph)
    for node in _all_nodes(graph):
        if node.op in _REGROUPED_OPERATIONS:
            node.attr.pop("_output_shapes", None)
    return graph


def _all_nodes(graph: tf.compat.v1.GraphDef) -> list[tf.compat.v1.NodeDef]:
    nodes = list(graph.node)
    for function in graph.library.function:
        nodes += function.node_def
    return nodes
