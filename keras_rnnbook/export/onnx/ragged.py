"""The rows of a ragged tensor, as `tf.map_fn` reads them or collects them in a loop.

TensorFlow packs each row into an opaque scalar. Here a row stays the plain tensor that it is.
"""

from typing import NamedTuple, Self

import onnx_ir as ir

from keras_rnnbook.export.onnx.builder import GraphBuilder


class RaggedRows(NamedTuple):
    """Rows of unequal lengths, laid end to end.

    Attributes:
        splits: Where each row starts, and where the last ends, `(rows + 1,)` of int64.
        values: The rows, joined along their first axis.
    """

    splits: ir.Value
    values: ir.Value

    @classmethod
    def from_sequences(cls, builder: GraphBuilder, rows: ir.Value, lengths: ir.Value) -> Self:
        """Join an ONNX sequence of rows, given the sequence of their lengths, each `(1,)`."""
        all_lengths = builder.add("ConcatFromSequence", lengths, axis=0)
        ends = builder.add("CumSum", all_lengths, builder.integers(0))
        splits = builder.add("Concat", builder.integers([0]), ends, axis=0)
        return cls(splits, builder.add("ConcatFromSequence", rows, axis=0))

    def row(self, builder: GraphBuilder, index: ir.Value) -> ir.Value:
        """Return the row at a scalar index."""
        start, end = (
            builder.add("Gather", self.splits, builder.add("Add", builder.to_int64(index), offset))
            for offset in (builder.integers([0]), builder.integers([1]))
        )
        return builder.add("Slice", self.values, start, end)

    def starts(self, builder: GraphBuilder) -> ir.Value:
        """Return where each row starts. That has the shape of TensorFlow's packed rows."""
        return builder.add("Slice", self.splits, builder.integers([0]), builder.integers([-1]))


def collect_row(builder: GraphBuilder, body: ir.Graph, row: ir.Value) -> list[ir.DataType]:
    """Have the open body of a loop append a row, and its length, to two sequences that it carries.

    Returns:
        The dtypes of the two sequences.
    """
    length = builder.add("Gather", builder.add("Shape", row), builder.integers([0]))
    dtypes = [row.dtype or ir.DataType.UNDEFINED, ir.DataType.INT64]
    for element, dtype in zip((row, length), dtypes, strict=True):
        declared = ir.Value(type=ir.SequenceType(ir.TensorType(dtype)))
        before = builder.value(declared)
        after = builder.add("SequenceInsert", before, element)
        after.type = declared.type
        body.inputs.append(before)
        body.outputs.append(after)
    return dtypes
