"""Reads, edits and writes a `.tflite` file."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

Operator: TypeAlias = Any  # The schema's classes have no types.

_FILE_IDENTIFIER = b"TFL3"
_BUFFER_ALIGNMENT = 16
_TENSOR_TYPES = {
    "float32": schema.TensorType.FLOAT32,
    "int32": schema.TensorType.INT32,
    "int8": schema.TensorType.INT8,
}


class _AlignedBuffer(schema.BufferT):
    """A buffer with the alignment that the schema asks for, which its Python code leaves out."""

    def __init__(self, data: np.ndarray | None = None) -> None:
        super().__init__()
        self.data = data

    def Pack(self, builder: flatbuffers.Builder) -> int:
        if self.data is not None:
            builder.Prep(_BUFFER_ALIGNMENT, len(self.data))
        return super().Pack(builder)


class EditableGraph:
    """One graph of a `.tflite` file in memory. Its tensors are known by their index.

    Attributes:
        index: Its place among the file's graphs.
        operators: Its operators, in the order in which they run. Change the list in place.
    """

    def __init__(self, model: Any, index: int) -> None:
        self._model = model
        self._graph = model.subgraphs[index]
        self.index = index
        self.operators: list[Operator] = self._graph.operators

    def is_a(self, operator: Operator, name: str) -> bool:
        """Return whether an operator is the built-in one of this name."""
        code = self._model.operatorCodes[operator.opcodeIndex]
        number = max(code.builtinCode, code.deprecatedBuiltinCode)
        return number == getattr(schema.BuiltinOperator, name)

    def shape(self, tensor: int) -> list[int]:
        """Return the shape of a tensor."""
        return [int(size) for size in self._graph.tensors[tensor].shape]

    def float_constant(self, tensor: int) -> np.ndarray | None:
        """Return the value of a float32 constant, or None for any other tensor."""
        entry = self._graph.tensors[tensor]
        data = self._model.buffers[entry.buffer].data
        if data is None or entry.type != schema.TensorType.FLOAT32:
            return None
        return np.frombuffer(data, np.float32).reshape(self.shape(tensor))

    def add_tensor(
        self, shape: Sequence[int], dtype: str = "float32", scale: np.ndarray | None = None
    ) -> int:
        """Add a tensor. One of int8 needs a scale: a single one, or one for each of its rows."""
        entry = schema.TensorT()
        entry.name = f"q{len(self._graph.tensors)}"
        entry.shape = list(shape)
        entry.type = _TENSOR_TYPES[dtype]
        entry.hasRank = True
        if scale is not None:
            entry.quantization = schema.QuantizationParametersT()
            entry.quantization.scale = scale
            entry.quantization.zeroPoint = np.zeros(len(scale), np.int64)
        self._graph.tensors.append(entry)
        return len(self._graph.tensors) - 1

    def add_constant(self, value: np.ndarray, scale: np.ndarray | None = None) -> int:
        """Add a tensor that holds a value."""
        tensor = self.add_tensor(value.shape, value.dtype.name, scale)
        self._graph.tensors[tensor].buffer = len(self._model.buffers)
        self._model.buffers.append(_AlignedBuffer(np.frombuffer(value.tobytes(), np.uint8)))
        return tensor

    def add_operator(
        self, name: str, inputs: Sequence[int], output: int, version: int = 1, **options: object
    ) -> int:
        """Append a built-in operator, and return its output.

        Args:
            name: Its name in the schema, such as "MUL".
            inputs, output: Its tensors.
            version: The lowest version of the operator that takes such tensors.
            **options: The fields of its options, and as `table` the name of their type.
        """
        operator = schema.OperatorT()
        operator.opcodeIndex = self._code_index(getattr(schema.BuiltinOperator, name), version)
        operator.inputs = list(inputs)
        operator.outputs = [output]
        if table := options.pop("table", None):
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, str(table))
            operator.builtinOptions = getattr(schema, f"{table}T")()
            vars(operator.builtinOptions).update(options)
        self.operators.append(operator)
        return output

    def add_input(self, shape: Sequence[int]) -> int:
        """Add a float32 tensor as the graph's last input."""
        self._graph.inputs = [*self._graph.inputs, self.add_tensor(shape)]
        return self._graph.inputs[-1]

    def add_result(self, tensor: int) -> None:
        """Make a tensor the graph's last output."""
        self._graph.outputs = [*self._graph.outputs, tensor]

    def loop_body(self, operator: Operator) -> "EditableGraph | None":
        """Return the body of a WHILE operator, or None for any other."""
        if not self.is_a(operator, "WHILE"):
            return None
        return EditableGraph(self._model, operator.builtinOptions.bodySubgraphIndex)

    def with_loop_bodies(self) -> list["EditableGraph"]:
        """Return the graph and the bodies of its loops, at any depth."""
        bodies = filter(None, map(self.loop_body, self.operators))
        return [self, *(graph for body in bodies for graph in body.with_loop_bodies())]

    def collect_from_loop(self, loop: Operator, tensor: int, first: np.ndarray) -> int:
        """Return a float32 vector of `first` and then a body's tensor in each iteration."""
        options = loop.builtinOptions
        test = EditableGraph(self._model, options.condSubgraphIndex)
        body = EditableGraph(self._model, options.bodySubgraphIndex)
        test.add_input(first.shape)
        earlier = body.add_input(first.shape)
        # The interpreter works out the real sizes as it runs.
        any_size = body.add_constant(np.array([-1], np.int32))
        flat = body.add_operator("RESHAPE", [tensor, any_size], body.add_tensor([1]))
        joined = body.add_tensor(first.shape)
        body.add_operator("CONCATENATION", [earlier, flat], joined, table="ConcatenationOptions")
        body.add_result(joined)
        loop.inputs = [*loop.inputs, self.add_constant(first)]
        loop.outputs = [*loop.outputs, self.add_tensor(first.shape)]
        return loop.outputs[-1]

    def _code_index(self, number: int, version: int) -> int:
        codes = self._model.operatorCodes
        for index, code in enumerate(codes):
            if code.builtinCode == number and code.version == version:
                return index
        code = schema.OperatorCodeT()
        code.builtinCode = code.deprecatedBuiltinCode = number
        code.version = version
        codes.append(code)
        return len(codes) - 1


class EditableFile(EditableGraph):
    """A `.tflite` file in memory, which stands for its main graph too."""

    def __init__(self, content: bytes) -> None:
        model = schema.ModelT.InitFromPackedBuf(content, 0)
        self._signature = model.signatureDefs[0]
        super().__init__(model, self._signature.subgraphIndex)

    def add_output(self, key: str, tensor: int) -> None:
        """Make a tensor an output of the signature."""
        entry = schema.TensorMapT()
        entry.name = key
        entry.tensorIndex = tensor
        self._signature.outputs.append(entry)
        if tensor not in self._graph.outputs:
            self.add_result(tensor)

    def to_bytes(self) -> bytes:
        """Return the file, without the tensors and the weights that are no longer used."""
        model = self._model
        new_places = [_remove_unused_tensors(graph) for graph in model.subgraphs][self.index]
        for entry in (*self._signature.inputs, *self._signature.outputs):
            entry.tensorIndex = new_places[entry.tensorIndex]
        # The converter's notes, such as the oldest runtime that it needs, are about the old file.
        model.metadata = model.metadataBuffer = None
        tensors = [tensor for graph in model.subgraphs for tensor in graph.tensors]
        # The first buffer is the empty one, for all tensors that are not constant.
        kept = sorted({x.buffer for x in tensors if model.buffers[x.buffer].data is not None})
        new_indices = {old: new for new, old in enumerate(kept, 1)}
        for tensor in tensors:
            tensor.buffer = new_indices.get(tensor.buffer, 0)
        model.buffers = [_AlignedBuffer(), *(_AlignedBuffer(model.buffers[i].data) for i in kept)]
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), file_identifier=_FILE_IDENTIFIER)
        return bytes(builder.Output())


def _remove_unused_tensors(graph: Any) -> dict[int, int]:
    """Return the new index of each tensor that is kept."""
    users = [graph, *graph.operators]
    # An optional input that is left out has the index -1.
    kept = sorted({i for user in users for i in (*user.inputs, *user.outputs) if i >= 0})
    new_indices = {-1: -1} | {old: new for new, old in enumerate(kept)}
    graph.tensors = [graph.tensors[i] for i in kept]
    for user in users:
        user.inputs = [new_indices[i] for i in user.inputs]
        user.outputs = [new_indices[i] for i in user.outputs]
    return new_indices
