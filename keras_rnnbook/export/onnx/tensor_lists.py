"""TensorFlow's tensor lists, which `tf.TensorArray` uses, in terms of ONNX's plain tensors.

A list is never a value of the ONNX graph. It is a record of what has been written to it, from
which `stack` makes a tensor where one is needed. So no loop copies a list at each iteration.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
import onnx_ir as ir

from keras_rnnbook.export.onnx.builder import GraphBuilder, scalar_constant


class Write(NamedTuple):
    """One element written to a list.

    Attributes:
        place: Its index, a scalar.
        element: Its value.
        declared: A value that stands only for the element's dtype and shape.
        grows: Whether the list gets longer if that index is past its end.
    """

    place: ir.Value
    element: ir.Value
    declared: ir.Value
    grows: bool


class BlockWrite(NamedTuple):
    """Several elements written to a list, as by a loop.

    Attributes:
        indices: Their places, `(count,)`. None means that they are the whole list, in order.
        elements: Their values, `(count, ...)`.
    """

    indices: ir.Value | None
    elements: ir.Value


@dataclass(frozen=True, eq=False)
class TensorList:
    """A list of tensors. The elements that have not been written are zeros.

    Attributes:
        dtype: The dtype of the elements.
        size: Its present length, a scalar.
        writes: What has been written, the earliest first.
        origin: What the list has in common with those that writes make of it.
    """

    dtype: ir.DataType
    size: ir.Value
    writes: tuple[Write | BlockWrite, ...] = ()
    origin: object = field(default_factory=object)

    @classmethod
    def from_tensor(cls, builder: GraphBuilder, tensor: ir.Value, dtype: ir.DataType) -> Self:
        """Return the list of a tensor's slices along its first axis."""
        return cls(dtype, _length(builder, tensor), (BlockWrite(None, tensor),))

    def after(self, builder: GraphBuilder, write: Write | BlockWrite) -> Self:
        """Return the list after one more write. A loop sets the size after its block itself."""
        size = self.size
        if isinstance(write, Write) and write.grows:
            end = builder.add("Add", builder.to_int64(write.place), builder.integers(1))
            size = builder.add("Max", builder.to_int64(size), end)
        return replace(self, size=size, writes=(*self.writes, write))

    def descends_from(self, other: Self) -> bool:
        """Return whether this is the other list, or has come of it by writes."""
        return self.origin is other.origin and self.writes[: len(other.writes)] == other.writes

    def is_filled_by(self, num_iterations: ir.Value | None, grows: bool) -> bool:
        """Return whether a loop that writes at 0, 1, 2... writes exactly the whole list.

        `num_iterations` is None if it is not known before the loop.
        """
        if self.writes:
            return False
        if grows and scalar_constant(self.size) == 0:
            return True
        return num_iterations is not None and are_equal(num_iterations, self.size)

    def stack(self, builder: GraphBuilder) -> ir.Value:
        """Return the elements as one tensor, `(length, ...)`."""
        if not self.writes:
            raise ValueError("a TensorArray is read, but nothing has been written to it")
        last = self.writes[-1]
        if isinstance(last, BlockWrite) and last.indices is None:
            return last.elements

        blocks = [_as_block(builder, write) for write in self.writes]
        indices = builder.add("Concat", *(indices for indices, _ in blocks), axis=0)
        elements = builder.add("Concat", *(elements for _, elements in blocks), axis=0)
        # Each place takes the last element written to it, or else the zeros put before them all.
        numbers = builder.add(
            "Add", _range(builder, _length(builder, indices)), builder.integers(1)
        )
        unwritten = builder.add(
            "Expand", builder.integers(0), _add_axis(builder, builder.to_int64(self.size))
        )
        sources = builder.add("ScatterElements", unwritten, indices, numbers)
        return builder.add("Gather", _prepend_zeros(builder, elements, self.dtype), sources)


def are_equal(a: ir.Value, b: ir.Value) -> bool:
    """Return whether two scalars are known to be equal."""
    return a is b or (scalar_constant(a) is not None and scalar_constant(a) == scalar_constant(b))


def _as_block(builder: GraphBuilder, write: Write | BlockWrite) -> tuple[ir.Value, ir.Value]:
    """Return the int64 indices, `(count,)`, and the elements, `(count, ...)`, of any write."""
    if isinstance(write, Write):
        index = builder.to_int64(write.place)
        return _add_axis(builder, index), _add_axis(builder, write.element)
    if write.indices is None:
        return _range(builder, _length(builder, write.elements)), write.elements
    return builder.to_int64(write.indices), write.elements


def _prepend_zeros(builder: GraphBuilder, elements: ir.Value, dtype: ir.DataType) -> ir.Value:
    """Return the elements behind one of zeros, whatever their rank."""
    shape = builder.add("Shape", elements)
    end = builder.integers([np.iinfo(np.int64).max])
    element_shape = builder.add("Slice", shape, builder.integers([1]), end)
    zeros_shape = builder.add("Concat", builder.integers([1]), element_shape, axis=0)
    zero = ir.Tensor(np.zeros(1, dtype.numpy()))
    zeros = builder.add("ConstantOfShape", zeros_shape, value=zero)
    return builder.add("Concat", zeros, elements, axis=0)


def _add_axis(builder: GraphBuilder, value: ir.Value) -> ir.Value:
    return builder.add("Unsqueeze", value, builder.integers([0]))


def _length(builder: GraphBuilder, tensor: ir.Value) -> ir.Value:
    return builder.add("Gather", builder.add("Shape", tensor), builder.integers(0))


def _range(builder: GraphBuilder, stop: ir.Value) -> ir.Value:
    return builder.add("Range", builder.integers(0), stop, builder.integers(1))
