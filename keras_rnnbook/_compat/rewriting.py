"""Changes to a graph on its way into a file."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_callbacks
from tensorflow.python.grappler.tf_optimizer import OptimizeGraph


@contextmanager
def substitute_operations(bodies: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """In this thread a trace gets `body(*inputs, **attributes)` for an operation of such a type."""

    def callback(
        kind: str, inputs: Any, _: Any, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> Any:
        if kind not in bodies or graph is None:
            return None
        own = outputs[0].op
        attributes = {name: own.get_attr(name) for name in own.node_def.attr}
        results = tf.nest.flatten(bodies[kind](*inputs, **attributes))
        for new, old in zip(results, outputs, strict=True):
            new.set_shape(old.shape)
        return results

    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


def simplify_graph(traced: tf.types.experimental.ConcreteFunction) -> tf.compat.v1.GraphDef:
    """With calls inlined, constants folded and unread operations dropped.

    Grappler's MLIR passes are left out, as they break a condition inside a loop.
    """
    config = tf.compat.v1.ConfigProto()
    options = config.graph_options.rewrite_options
    options.optimizers[:] = ["function", "constfold", "dependency"]
    options.disable_tfg_optimizer, options.min_graph_nodes = True, -1
    graph = traced.graph.as_graph_def(add_shapes=True)
    # The converter wants them whole, and not in the `Switch` and `Merge` that they would become.
    for node in _nodes(graph):
        node.attr.pop("_lower_using_switch_merge", None)
    meta = tf.compat.v1.train.export_meta_graph(graph_def=graph, graph=tf.Graph())
    kept = [x.name for x in traced.inputs + traced.outputs]
    meta.collection_def["train_op"].node_list.value.extend(kept)
    graph = OptimizeGraph(config, meta)
    # To fold constants it regroups sums and products, and leaves them the shapes that they had.
    for node in _nodes(graph):
        if node.op in ("Add", "AddV2", "Sub", "Mul", "Div", "RealDiv"):
            node.attr.pop("_output_shapes", None)
    return graph


def _nodes(graph: tf.compat.v1.GraphDef) -> list[tf.compat.v1.NodeDef]:
    return [*graph.node, *(x for function in graph.library.function for x in function.node_def)]
