"""The passes that tidy an assembled ONNX model. Those that `onnx-ir` lacks are here."""

import sys
from collections import defaultdict
from collections.abc import Iterator, MutableSequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from keras_rnnbook.export.onnx.builder import given_inputs

# A Loop and its body take the trip count or the iteration, and the condition, before the carry.
_LOOP_INPUTS_BEFORE_CARRY = 2
# The body gives the condition before the carry.
_BODY_OUTPUTS_BEFORE_CARRY = 1
# A constant with more values than this is not copied into each subgraph that reads it.
_LARGEST_COPIED_CONSTANT = 1024
_SQUEEZES = {"Squeeze", "Unsqueeze"}
_FOLDED = {"Cast", "Reshape", "Transpose", *_SQUEEZES}


def optimize(model: ir.Model) -> None:
    """Remove what is unused or computed twice, as a small operation costs its dispatch."""
    _fold_constants(model.graph)
    common.DeduplicateInitializersPass(size_limit=sys.maxsize)(model)
    _cancel_squeezes(model.graph)
    _prune_control_flow(model.graph)
    common.RemoveUnusedNodesPass()(model)
    # This pass looks only at a model's main graph, so each subgraph is handed to it as a model.
    for graph in list(model.graphs()):
        common.CommonSubexpressionEliminationPass()(ir.Model(graph, ir_version=model.ir_version))
    common.IdentityEliminationPass()(model)
    _localize_constants(model.graph)


def name_interface(model: ir.Model, input_names: list[str], output_names: list[str]) -> None:
    """Name the inputs and the outputs, and make all other names unique."""
    values = [*model.graph.inputs, *model.graph.outputs]
    for value, name in zip(values, input_names + output_names, strict=True):
        value.name = name
    common.NameFixPass()(model)


def _fold_constants(graph: ir.Graph) -> None:
    """Fold the casts and changes of shape that tf2onnx puts behind weights and other constants.

    A runtime would do so on loading, but tools such as quantisers need to see a constant.
    """
    for node in graph.all_nodes():
        if node.op_type not in _FOLDED:
            continue
        inputs = given_inputs(node)
        tensors = [x.const_value for x in inputs if x.const_value is not None]
        if len(tensors) < len(inputs):
            continue
        folded = _evaluate(node, *(tensor.numpy() for tensor in tensors))
        if folded is not None:
            constant = ir.val(node.outputs[0].name, const_value=ir.Tensor(folded))
            graph.register_initializer(constant)
            ir.convenience.replace_all_uses_with(node.outputs[0], constant)


def _evaluate(node: ir.Node, x: np.ndarray, *operands: np.ndarray) -> np.ndarray | None:
    """Return the output of a node whose inputs are constants, or None if NumPy might differ."""
    if x.dtype.kind not in "biuf" or x.size == 0:
        return None
    if node.op_type == "Cast":
        dtype = ir.DataType(node.attributes.get_int("to")).numpy()
        return x.astype(dtype) if np.can_cast(x.dtype, dtype, "same_kind") else None
    if node.op_type == "Transpose":
        return np.ascontiguousarray(x.transpose(node.attributes.get_ints("perm")))
    sizes_or_axes = tuple(operands[0].ravel().tolist()) if operands else ()
    if node.op_type == "Squeeze":
        return x.squeeze(sizes_or_axes or None)
    if node.op_type == "Unsqueeze":
        return np.expand_dims(x, sizes_or_axes)
    # A Reshape that does not fit is an assertion, which must fail when the file is run.
    fits = -1 in sizes_or_axes or np.prod(sizes_or_axes) == x.size
    return x.reshape(sizes_or_axes) if fits and 0 not in sizes_or_axes else None


def _cancel_squeezes(graph: ir.Graph) -> None:
    """Bypass each Squeeze and Unsqueeze that undo each other, as in most arithmetic on shapes."""
    for node in graph.all_nodes():
        if node.op_type not in _SQUEEZES:
            continue
        previous = given_inputs(node)[0].producer()
        if previous is None or {node.op_type, previous.op_type} != _SQUEEZES:
            continue
        # Equal axes are one value, as the constants have been deduplicated.
        if node.inputs[1:] == previous.inputs[1:]:
            ir.convenience.replace_all_uses_with(node.outputs[0], given_inputs(previous)[0])


def _localize_constants(main: ir.Graph) -> None:
    """Put constants into the subgraphs that read them, as outer values cost at each iteration."""
    for constant in list(main.initializers.values()):
        tensor = constant.const_value
        uses_by_graph = defaultdict(list)
        for use in constant.uses():
            uses_by_graph[use.node.graph].append(use)
        if tensor is None or (len(uses_by_graph) > 1 and tensor.size > _LARGEST_COPIED_CONSTANT):
            continue
        for graph, uses in uses_by_graph.items():
            if graph is None or graph is main:
                continue
            copy = ir.val(f"{constant.name}_{graph.name}", const_value=tensor)
            graph.register_initializer(copy)
            for node, position in uses:
                node.replace_input_with(position, copy)
        if not constant.uses():
            del main.initializers[str(constant.name)]


def _prune_control_flow(graph: ir.Graph) -> None:
    """Remove the results of loops and conditions that no output of the graph needs."""
    needed: set[ir.Value] = set()
    pending: list[ir.Value | None] = list(graph.outputs)
    carry_outputs = _carry_outputs(graph)
    while pending:
        value = pending.pop()
        if value is None or value in needed:
            continue
        needed.add(value)
        pending.extend(_dependencies(value))
        if value in carry_outputs:
            pending.append(carry_outputs[value])

    for node in list(graph.all_nodes()):
        if node.op_type in ("If", "Loop") and not needed.issuperset(node.outputs):
            _keep_outputs(node, [i for i, output in enumerate(node.outputs) if output in needed])


def _carry_outputs(graph: ir.Graph) -> dict[ir.Value, ir.Value]:
    """Map each input that a loop's body carries to the loop's output for the same variable."""
    outputs: dict[ir.Value, ir.Value] = {}
    for node in graph.all_nodes():
        if node.op_type == "Loop":
            (body,) = _subgraphs(node)
            carried = body.inputs[_LOOP_INPUTS_BEFORE_CARRY:]
            outputs.update(zip(carried, node.outputs, strict=False))
    return outputs


def _dependencies(value: ir.Value) -> Iterator[ir.Value | None]:
    """Yield the values that a node needs for this one of its outputs."""
    node = value.producer()
    if node is None:
        return
    position = node.outputs.index(value)
    if node.op_type == "Loop":
        (body,) = _subgraphs(node)
        yield from node.inputs[:_LOOP_INPUTS_BEFORE_CARRY]
        yield from body.outputs[:_BODY_OUTPUTS_BEFORE_CARRY]
        yield body.outputs[_BODY_OUTPUTS_BEFORE_CARRY + position]
        initial = node.inputs[_LOOP_INPUTS_BEFORE_CARRY:]
        if position < len(initial):
            yield initial[position]
    elif node.op_type == "If":
        yield from node.inputs
        yield from (branch.outputs[position] for branch in _subgraphs(node))
    else:
        yield from node.inputs
        for subgraph in _subgraphs(node):
            yield from subgraph.outputs


def _keep_outputs(node: ir.Node, kept: list[int]) -> None:
    """Put a loop or a condition that has only these outputs in the place of a node."""
    inputs = list(node.inputs)
    if node.op_type == "If":
        for branch in _subgraphs(node):
            _keep_positions(branch.outputs, kept, num_leading=0)
    else:
        (body,) = _subgraphs(node)
        _keep_positions(inputs, kept, _LOOP_INPUTS_BEFORE_CARRY)
        _keep_positions(body.inputs, kept, _LOOP_INPUTS_BEFORE_CARRY)
        _keep_positions(body.outputs, kept, _BODY_OUTPUTS_BEFORE_CARRY)
    if not kept:
        # The nodes within would otherwise go on counting as readers of the values outside.
        for subgraph in _subgraphs(node):
            for inner in subgraph.all_nodes():
                inner.resize_inputs(0)
        return

    old_outputs = [node.outputs[i] for i in kept]
    new_outputs = [ir.Value(name=output.name) for output in old_outputs]
    attributes = list(node.attributes.values())
    pruned = ir.Node("", node.op_type, inputs, attributes, outputs=new_outputs, name=node.name)
    node.prepend(pruned)
    ir.convenience.replace_all_uses_with(old_outputs, new_outputs)
    # What still reads the old node is unused too, and is removed with it.
    node.attributes.clear()


def _keep_positions(values: MutableSequence, kept: list[int], num_leading: int) -> None:
    """Remove each value after the leading ones whose position among the rest is not kept."""
    for i in reversed(range(len(values) - num_leading)):
        if i not in kept:
            values.pop(num_leading + i)


def _subgraphs(node: ir.Node) -> list[ir.Graph]:
    attributes = node.attributes.values()
    return [x.as_graph() for x in attributes if x.type == ir.AttributeType.GRAPH]
