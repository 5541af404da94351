"""Joins translated graphs into one, with ONNX's `If` and `Loop` for TensorFlow's control flow."""

from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import onnx
import onnx_ir as ir

from keras_rnnbook.export.onnx.builder import GraphBuilder
from keras_rnnbook.export.onnx.loops import (
    Iteration,
    carried_value,
    changed_positions,
    list_writes,
    refuse_reading_what_is_written,
)
from keras_rnnbook.export.onnx.operands import Operand, as_tensor, as_tensor_list
from keras_rnnbook.export.onnx.ragged import RaggedRows, collect_row
from keras_rnnbook.export.onnx.tensor_lists import BlockWrite, TensorList, Write
from keras_rnnbook.export.onnx.tf2onnx_adapter import TENSORFLOW_DOMAIN, Translation

_CONDITIONS = ("If", "StatelessIf")
_LOOPS = ("While", "StatelessWhile")
_LIST_OPERATIONS = (
    "TensorListReserve",
    "TensorListFromTensor",
    "TensorListSetItem",
    "TensorListGetItem",
    "TensorListStack",
    "TensorListLength",
)
_RAGGED_OPERATIONS = ("RaggedTensorToVariant", "RaggedTensorFromVariant")
# The TensorFlow operations that this module converts, and that tf2onnx must leave alone.
OPERATIONS = (*_CONDITIONS, *_LOOPS, *_LIST_OPERATIONS, *_RAGGED_OPERATIONS)

Scope: TypeAlias = MutableMapping[str, Operand]


def assemble(translation: Translation, opset: int) -> ir.Graph:
    """Return the one ONNX graph of a translation. It may hold nodes that no output needs."""
    builder = GraphBuilder(opset)
    main = translation.main
    inputs = [builder.value(_declared(info)) for info in main.input]
    builder.main.inputs.extend(inputs)
    results = _Assembler(builder, translation.functions).inline(main, inputs)
    for result, info in zip(results, main.output, strict=True):
        builder.add_output(as_tensor(result), _declared(info))
    return builder.main


class _Assembler:
    """Copies graphs into the builder's open graph, and converts TensorFlow's operations in them."""

    def __init__(self, builder: GraphBuilder, functions: Mapping[str, onnx.GraphProto]) -> None:
        self._builder = builder
        self._functions = functions
        self._lists_read: list[TensorList] = []

    def inline(
        self, graph: onnx.GraphProto, inputs: Sequence[Operand], outer: Scope | None = None
    ) -> list[Operand]:
        """Append a graph's nodes on these inputs, and return its results."""
        scope: Scope = ChainMap({}, outer) if outer else {}
        scope.update(zip((info.name for info in graph.input), inputs, strict=True))
        for tensor in graph.initializer:
            scope[tensor.name] = self._builder.initializer(ir.serde.deserialize_tensor(tensor))
        declared = {info.name: info for info in graph.value_info}
        for node in graph.node:
            if node.op_type == "Identity":
                outputs = [scope[node.input[0]]]
            elif node.domain == TENSORFLOW_DOMAIN:
                output_types = [_declared(declared[name]) for name in node.output]
                outputs = self._convert(node, [scope[name] for name in node.input], output_types)
            else:
                outputs = self._copy(node, scope)
            scope.update(zip(node.output, outputs, strict=True))
        return [scope[info.name] for info in graph.output]

    def _copy(self, node: onnx.NodeProto, scope: Scope) -> list[Operand]:
        """Append one of ONNX's own nodes."""
        inputs = []
        for name in node.input:
            operand = scope[name] if name else None
            if isinstance(operand, RaggedRows):  # `tf.map_fn` asks for their shape.
                operand = operand.starts(self._builder)
            # An operation on a list that was not converted is reported later, by its type.
            inputs.append(operand.size if isinstance(operand, TensorList) else operand)
        attributes = []
        for attribute in node.attribute:
            if attribute.HasField("g"):
                subgraph = self._copy_subgraph(attribute.g, scope)
                attributes.append(ir.AttrGraph(attribute.name, subgraph))
            else:
                attributes.append(ir.serde.deserialize_attribute(attribute))
        outputs = self._builder.node(
            node.op_type, inputs, attributes, len(node.output), node.name, node.domain
        )
        return list(outputs)

    def _copy_subgraph(self, graph: onnx.GraphProto, outer: Scope) -> ir.Graph:
        """Return a copy of a subgraph that tf2onnx has made for one operation."""
        with self._builder.subgraph() as copy:
            copy.inputs.extend(self._builder.value(_declared(info)) for info in graph.input)
            results = self.inline(graph, list(copy.inputs), outer)
            for result, info in zip(results, graph.output, strict=True):
                self._builder.add_output(as_tensor(result), _declared(info))
        return copy

    def _convert(
        self, node: onnx.NodeProto, inputs: list[Operand], output_types: list[ir.Value]
    ) -> list[Operand]:
        if node.op_type in _CONDITIONS:
            return self._convert_condition(node, inputs, output_types)
        if node.op_type in _LOOPS:
            return self._convert_loop(node, inputs, output_types)
        if node.op_type == "RaggedTensorToVariant":
            return [self._pack_rows(node, inputs)]
        if node.op_type == "RaggedTensorFromVariant":
            return self._unpack_rows(inputs[0], output_types)
        return [self._convert_list_operation(node, inputs)]

    def _pack_rows(self, node: onnx.NodeProto, inputs: list[Operand]) -> Operand:
        *splits, values = map(as_tensor, inputs)
        if len(splits) != _attribute(node, "batched_input"):
            raise ValueError("ONNX can map only over the rows of a tensor with one ragged axis")
        if splits:
            return RaggedRows(self._builder.to_int64(splits[0]), values)
        row = self._builder.add("Identity", values)
        row.dtype = ir.DataType(_attribute(node, "Tvalues"))
        return row

    def _unpack_rows(self, packed: Operand, output_types: list[ir.Value]) -> list[Operand]:
        if not isinstance(packed, RaggedRows):
            return [as_tensor(packed)]
        splits = self._builder.add("Cast", packed.splits, to=int(output_types[0].dtype or 0))
        return [splits, packed.values]

    def _convert_list_operation(self, node: onnx.NodeProto, inputs: list[Operand]) -> Operand:
        builder = self._builder
        if isinstance(rows := inputs[0], RaggedRows):
            if node.op_type == "TensorListGetItem":
                return rows.row(builder, as_tensor(inputs[1]))
            if node.op_type in ("TensorListFromTensor", "TensorListStack"):
                return rows
        if node.op_type == "TensorListReserve":
            _, size = inputs
            return TensorList(ir.DataType(_attribute(node, "element_dtype")), as_tensor(size))
        if node.op_type == "TensorListFromTensor":
            dtype = ir.DataType(_attribute(node, "element_dtype"))
            return TensorList.from_tensor(builder, as_tensor(inputs[0]), dtype)
        tensor_list = as_tensor_list(inputs[0])
        if node.op_type == "TensorListSetItem":
            _, index, element = inputs
            declared = _declared(onnx.ValueInfoProto(type=_attribute(node, "element_type")))
            grows = bool(_attribute(node, "resize_if_index_out_of_bounds"))
            write = Write(as_tensor(index), as_tensor(element), declared, grows)
            return tensor_list.after(builder, write)
        if node.op_type == "TensorListLength":
            return builder.add("Cast", tensor_list.size, to=int(ir.DataType.INT32))
        self._lists_read.append(tensor_list)
        if node.op_type == "TensorListGetItem":
            return builder.add("Gather", tensor_list.stack(builder), as_tensor(inputs[1]))
        return tensor_list.stack(builder)

    def _convert_condition(
        self, node: onnx.NodeProto, inputs: list[Operand], output_types: list[ir.Value]
    ) -> list[Operand]:
        condition, *arguments = inputs
        branches = []
        for name in ("then_branch", "else_branch"):
            with self._builder.subgraph() as branch:
                results = self.inline(self._function(node, name), arguments)
                for result, declared in zip(results, output_types, strict=True):
                    self._builder.add_output(as_tensor(result), declared)
            branches.append(ir.AttrGraph(name, branch))
        outputs = self._builder.node(
            "If", [as_tensor(condition)], branches, len(output_types), node.name
        )
        return list(outputs)

    def _convert_loop(
        self, node: onnx.NodeProto, initial: list[Operand], output_types: list[ir.Value]
    ) -> list[Operand]:
        """Append a `Loop`, and return the final value of each of TensorFlow's loop variables.

        A tensor that an iteration changes is carried. One that it leaves as it is, such as the
        sequence, is read from outside. What it writes to a list is a scan output, and the list's
        length is carried.
        """
        builder = self._builder
        test = self._function(node, "cond")
        first_condition = as_tensor(self.inline(test, initial)[0])
        num_read_earlier = len(self._lists_read)
        with builder.subgraph() as body:
            iteration = self._inline_body(self._function(node, "body"), initial, output_types)
            condition = as_tensor(self.inline(test, iteration.after)[0])
            refuse_reading_what_is_written(iteration, self._lists_read[num_read_earlier:])
            body.inputs.append(builder.value(_scalar(ir.DataType.INT64)))
            body.inputs.append(builder.value(_scalar(ir.DataType.BOOL)))
            builder.add_output(condition, _scalar(ir.DataType.BOOL))

            carried = iteration.carried_positions()
            for i in carried:
                before = carried_value(iteration.before[i])
                body.inputs.append(before)
                builder.add_output(carried_value(iteration.after[i]), before)
            writes, row_writes = list_writes(iteration)
            dtypes = [x for w in row_writes for x in collect_row(builder, body, w.write.element)]
            for list_write in writes:
                builder.add_output(list_write.write.place, _scalar(ir.DataType.INT32))
                builder.add_output(list_write.write.element, list_write.write.declared)

        inputs = [None, first_condition, *(self._first_carried(initial[i]) for i in carried)]
        inputs += [builder.add("SequenceEmpty", dtype=int(dtype)) for dtype in dtypes]
        num_outputs = len(body.outputs) - 1  # The body also gives the condition.
        loop = builder.node("Loop", inputs, [ir.AttrGraph("body", body)], num_outputs, node.name)
        num_iterations = iteration.num_iterations(first_condition, condition)
        return self._final_variables(iteration, iter(loop), num_iterations)

    def _final_variables(
        self, iteration: Iteration, outputs: Iterator[ir.Value], num_iterations: ir.Value | None
    ) -> list[Operand]:
        """Return what each loop variable is afterwards, given the outputs of the `Loop`."""
        builder = self._builder
        initial = iteration.initial
        carried = iteration.carried_positions()
        writes, row_writes = list_writes(iteration)
        last_carried = {i: next(outputs) for i in carried}
        final = list(initial)

        def fills_list(position: int, write: Write) -> bool:
            is_filled = as_tensor_list(final[position]).is_filled_by(num_iterations, write.grows)
            return is_filled and iteration.counts_from_zero(write.place)

        for position, write in row_writes:
            if not fills_list(position, write):
                raise ValueError("ONNX can collect ragged rows only in order, as `tf.map_fn` does")
            final[position] = RaggedRows.from_sequences(builder, next(outputs), next(outputs))
        for position, write in writes:
            block = BlockWrite(indices=next(outputs), elements=next(outputs))
            if fills_list(position, write):
                block = block._replace(indices=None)
            tensor_list = as_tensor_list(final[position]).after(builder, block)
            size = last_carried[position] if write.grows else tensor_list.size
            final[position] = replace(tensor_list, size=size)
        for i in carried:
            if isinstance(initial[i], ir.Value):
                final[i] = last_carried[i]
        return final

    def _first_carried(self, initial: Operand) -> ir.Value:
        value = carried_value(initial)
        return self._builder.to_int64(value) if isinstance(initial, TensorList) else value

    def _inline_body(
        self, function: onnx.GraphProto, initial: list[Operand], types: list[ir.Value]
    ) -> Iteration:
        """Append a loop's body, in which a variable that it does not change is the initial one."""
        before = list(initial)
        for i in changed_positions(function):
            variable = initial[i]
            if isinstance(variable, ir.Value):
                before[i] = self._builder.value(types[i])
            elif isinstance(variable, TensorList):
                before[i] = replace(variable, size=self._builder.value(_scalar(ir.DataType.INT64)))
        return Iteration(initial, before, self.inline(function, before))

    def _function(self, node: onnx.NodeProto, attribute: str) -> onnx.GraphProto:
        return self._functions[_attribute(node, attribute).decode()]


def _attribute(node: onnx.NodeProto, name: str) -> Any:
    """Return the value of a node's attribute, or None if it has none of that name."""
    for attribute in node.attribute:
        if attribute.name == name:
            return onnx.helper.get_attribute_value(attribute)
    return None


def _declared(info: onnx.ValueInfoProto) -> ir.Value:
    """Return a value that stands only for a dtype and a shape."""
    return ir.serde.deserialize_value_info_proto(info, None)


def _scalar(dtype: ir.DataType) -> ir.Value:
    return ir.Value(type=ir.TensorType(dtype), shape=ir.Shape([]))
