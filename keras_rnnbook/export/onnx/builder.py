"""Building an ONNX graph and its subgraphs, node by node."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike


class GraphBuilder:
    """Appends nodes to the innermost open graph. All constants belong to the main graph.

    Attributes:
        main: The main graph.
    """

    def __init__(self, opset: int) -> None:
        self.main = ir.Graph([], [], nodes=[], opset_imports={"": opset}, name="main")
        self._graph = self.main
        self._numbers = count()

    @contextmanager
    def subgraph(self) -> Iterator[ir.Graph]:
        """Open a graph that may read the values of those around it."""
        outer = self._graph
        self._graph = ir.Graph([], [], nodes=[], name=self._new_name())
        try:
            yield self._graph
        finally:
            self._graph = outer

    def value(self, like: ir.Value | None = None) -> ir.Value:
        """Return a new value under a unique name, with the dtype and the shape of `like`."""
        value = ir.Value(name=self._new_name())
        if like is not None:
            value.type = like.type
            value.shape = like.shape
        return value

    def node(
        self,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        attributes: Iterable[ir.Attr] = (),
        num_outputs: int = 1,
        name: str = "",
        domain: str = "",
    ) -> list[ir.Value]:
        """Append a node, and return its outputs. A runtime's errors cite the name."""
        outputs = [self.value() for _ in range(num_outputs)]
        name = name or self._new_name()
        node = ir.Node(domain, op_type, inputs, list(attributes), outputs=outputs, name=name)
        self._graph.append(node)
        return outputs

    def add(self, op_type: str, *inputs: ir.Value, **attributes: int | ir.Tensor) -> ir.Value:
        """Append a node that has one output, and return that."""
        return self.node(op_type, inputs, ir.convenience.convert_attributes(attributes))[0]

    def add_output(self, result: ir.Value, like: ir.Value | None = None) -> ir.Value:
        """Make a value the next output of the open graph, declared with the type of `like`."""
        # An output needs a node of its own if it is an input, a constant or another output.
        output = self.value(like)
        self._graph.append(ir.Node("", "Identity", [result], outputs=[output], name=output.name))
        self._graph.outputs.append(output)
        return output

    def initializer(self, tensor: ir.TensorProtocol) -> ir.Value:
        """Return a constant that holds a tensor."""
        value = ir.Value(
            name=self._new_name(),
            type=ir.TensorType(tensor.dtype),
            shape=ir.Shape(tensor.shape.numpy()),
            const_value=tensor,
        )
        self.main.register_initializer(value)
        return value

    def integers(self, values: ArrayLike) -> ir.Value:
        """Return a constant of int64, which ONNX uses for shapes, axes and indices."""
        return self.initializer(ir.Tensor(np.array(values, np.int64)))

    def to_int64(self, value: ir.Value) -> ir.Value:
        """Return a value cast to int64."""
        return self.add("Cast", value, to=int(ir.DataType.INT64))

    def _new_name(self) -> str:
        return f"rnnbook_{next(self._numbers)}"


def given_inputs(node: ir.Node) -> list[ir.Value]:
    """Return a node's inputs, without the optional ones that are left out."""
    return [value for value in node.inputs if value is not None]


def scalar_constant(value: ir.Value) -> object:
    """Return the number that a constant scalar holds, or None for any other value."""
    tensor = value.const_value
    if tensor is None or len(tensor.shape) != 0:
        return None
    return tensor.numpy().item()
