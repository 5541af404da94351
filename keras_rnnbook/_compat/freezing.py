"""Freezing a trace: its weights become constants, and Grappler simplifies what is left."""

from typing import TypeAlias

import tensorflow as tf
from tensorflow.python.framework import convert_to_constants
from tensorflow.python.grappler.tf_optimizer import OptimizeGraph

_GraphDef: TypeAlias = tf.compat.v1.GraphDef
_ConcreteFunction: TypeAlias = tf.types.experimental.ConcreteFunction

_ASSIGNMENTS = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")
_REGROUPED = ("Add", "AddV2", "Sub", "Mul", "Div", "RealDiv")


def freeze_graph(traced: _ConcreteFunction) -> _GraphDef:
    """Return a trace's graph with its variables and captured tensors as constants.

    Calls are inlined, constants are folded, and operations that nothing reads are dropped. Loops
    and conditions stay whole. The inputs and the outputs keep their names.
    """
    graph = _freeze_variables(traced) if traced.graph.variables else _freeze_tensors(traced)
    num_inputs = len(traced.inputs) - len(traced.captured_inputs)
    return _simplify(graph, [x.name for x in traced.inputs[:num_inputs] + traced.outputs])


def _freeze_variables(traced: _ConcreteFunction) -> _GraphDef:
    data = convert_to_constants._FunctionConverterDataInEager(
        traced, lower_control_flow=False, aggressive_inlining=True
    )
    graph, _ = convert_to_constants._replace_variables_by_constants(data)

    # A constant cannot be assigned to. If an output depended on that, verification will tell.
    assignments = [node for node in graph.node if node.op in _ASSIGNMENTS]
    control_edges = {f"^{node.name}" for node in assignments}
    for node in assignments:
        graph.node.remove(node)
    for node in graph.node:
        node.input[:] = [name for name in node.input if name not in control_edges]

    # TensorFlow misses a gather from a variable within a loop or a condition.
    for node in _all_nodes(graph):
        if node.op == "ResourceGather" and node.attr["batch_dims"].i == 0:
            node.op = "Gather"
            node.attr["Tparams"].type = node.attr["dtype"].type
            del node.attr["dtype"]
            del node.attr["batch_dims"]
    return graph


def _freeze_tensors(traced: _ConcreteFunction) -> _GraphDef:
    """Return the graph of a trace without variables, which needs no run of Grappler."""
    graph = traced.graph.as_graph_def(add_shapes=True)
    captured = {
        placeholder.op.name: value
        for value, placeholder in traced.graph.captures
        if value.dtype != tf.resource
    }
    for node in graph.node:
        if node.name in captured:
            node.op = "Const"
            node.attr.pop("shape", None)
            node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(captured[node.name].numpy()))
    return graph


def _simplify(graph: _GraphDef, kept: list[str]) -> _GraphDef:
    config = tf.compat.v1.ConfigProto()
    options = config.graph_options.rewrite_options
    options.optimizers[:] = ["function", "constfold", "dependency"]
    options.min_graph_nodes = -1  # Grappler would skip a small graph.
    options.disable_tfg_optimizer = True  # Its MLIR passes break a condition inside a loop.
    options.experimental_disable_folding_quantization_emulation = True
    # Loops and conditions would otherwise become `Switch` and `Merge` operations.
    for node in _all_nodes(graph):
        node.attr.pop("_lower_using_switch_merge", None)
    meta_graph = tf.compat.v1.train.export_meta_graph(graph_def=graph, graph=tf.Graph())
    meta_graph.collection_def["train_op"].node_list.value.extend(kept)
    graph = OptimizeGraph(config, meta_graph)
    # To fold constants Grappler regroups sums and products, but leaves them their old shapes.
    for node in _all_nodes(graph):
        if node.op in _REGROUPED:
            node.attr.pop("_output_shapes", None)
    return graph


def _all_nodes(graph: _GraphDef) -> list[tf.compat.v1.NodeDef]:
    nodes = list(graph.node)
    for function in graph.library.function:
        nodes.extend(function.node_def)
    return nodes
