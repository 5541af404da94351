"""What one iteration of a TensorFlow loop does to its variables: what it counts and writes."""

from typing import NamedTuple

import onnx
import onnx_ir as ir

from keras_rnnbook.export.onnx.builder import given_inputs, scalar_constant
from keras_rnnbook.export.onnx.operands import Operand, as_tensor, as_tensor_list
from keras_rnnbook.export.onnx.tensor_lists import TensorList, Write, are_equal


class ListWrite(NamedTuple):
    """A write to the list that is the loop variable at `position`."""

    position: int
    write: Write


class Iteration(NamedTuple):
    """The body of a loop, as it has been inlined. Each list has one entry for each loop variable.

    Attributes:
        initial: What the variable is before the loop.
        before: What it is at the start of an iteration.
        after: What it is at the end of an iteration.
    """

    initial: list[Operand]
    before: list[Operand]
    after: list[Operand]

    def carried_positions(self) -> list[int]:
        """Return the positions of the variables that pass from one iteration to the next."""
        return [i for i, before in enumerate(self.before) if before is not self.initial[i]]

    def counts_from_zero(self, value: ir.Value) -> bool:
        """Return whether a value within the body is 0, 1, 2... in the successive iterations."""
        for initial, before, after in zip(*self, strict=True):
            if before is value:
                starts_at_zero = scalar_constant(as_tensor(initial)) == 0
                return starts_at_zero and _is_increment(as_tensor(after), value)
        return False

    def num_iterations(self, first_condition: ir.Value, condition: ir.Value) -> ir.Value | None:
        """Return `n` if the loop's only conditions are of the form `counter < n`, or else None."""
        counters = [
            after
            for before, after in zip(self.before, self.after, strict=True)
            if isinstance(before, ir.Value) and self.counts_from_zero(before)
        ]
        bounds = []
        for first, later in zip(_conjuncts(first_condition), _conjuncts(condition), strict=False):
            first_node = first.producer()
            later_node = later.producer()
            if first_node is None or later_node is None:
                return None
            if first_node.op_type != "Less" or later_node.op_type != "Less":
                return None
            counter, bound = given_inputs(later_node)
            _, first_bound = given_inputs(first_node)
            # The bound is the same before the loop and within it only if it never changes.
            if counter not in counters or not are_equal(bound, first_bound):
                return None
            bounds.append(first_bound)
        return bounds[0] if all(are_equal(bound, bounds[0]) for bound in bounds) else None


def changed_positions(function: onnx.GraphProto) -> list[int]:
    """Return the positions at which a function's output is not simply its input."""
    sources = {x.output[0]: x.input[0] for x in function.node if x.op_type == "Identity"}
    positions = []
    for i, output in enumerate(function.output):
        name = output.name
        while name in sources:
            name = sources[name]
        if name != function.input[i].name:
            positions.append(i)
    return positions


def list_writes(iteration: Iteration) -> tuple[list[ListWrite], list[ListWrite]]:
    """Return what one iteration writes to lists of tensors, and to lists of ragged rows."""
    writes: list[ListWrite] = []
    row_writes: list[ListWrite] = []
    for i, (before, after) in enumerate(zip(iteration.before, iteration.after, strict=True)):
        if not isinstance(before, TensorList):
            continue
        if not (isinstance(after, TensorList) and after.descends_from(before)):
            raise ValueError("ONNX cannot replace a TensorArray within a loop")
        for write in after.writes[len(before.writes) :]:
            if not isinstance(write, Write):
                raise ValueError("ONNX cannot write to one TensorArray in two nested loops")
            holds_rows = after.dtype == ir.DataType.UNDEFINED  # ONNX has no dtype for those.
            (row_writes if holds_rows else writes).append(ListWrite(i, write))
    return writes, row_writes


def refuse_reading_what_is_written(iteration: Iteration, lists_read: list[TensorList]) -> None:
    """Refuse such a read, as what earlier iterations wrote is a scan output and out of reach."""
    for before, after in zip(iteration.before, iteration.after, strict=True):
        is_written = isinstance(before, TensorList) and after is not before
        if is_written and any(x.descends_from(as_tensor_list(before)) for x in lists_read):
            raise ValueError("ONNX cannot read a TensorArray in the loop that writes it")


def carried_value(operand: Operand) -> ir.Value:
    """Return what a loop carries of a variable, which for a list is its length."""
    return operand.size if isinstance(operand, TensorList) else as_tensor(operand)


def _is_increment(after: ir.Value, before: ir.Value) -> bool:
    node = after.producer()
    if node is None or node.op_type != "Add" or before not in node.inputs:
        return False
    return any(scalar_constant(x) == 1 for x in given_inputs(node))


def _conjuncts(condition: ir.Value) -> list[ir.Value]:
    """Return the conditions that `And` nodes have joined into this one."""
    node = condition.producer()
    if node is None or node.op_type != "And":
        return [condition]
    return [part for x in given_inputs(node) for part in _conjuncts(x)]
