"""Generates the body of the C function for an ONNX model, and the definitions that it needs."""

import math
from collections.abc import Callable, Sequence
from importlib import resources
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from keras_rnnbook.export.c.generator import nodes, syntax
from keras_rnnbook.export.c.generator.fusion import Plan
from keras_rnnbook.export.c.generator.lowering import Lowering
from keras_rnnbook.export.c.generator.memory import Arena, Memory
from keras_rnnbook.export.c.generator.statements import (
    Array,
    Arrays,
    Compound,
    Copy,
    Statement,
    flatten,
)

if TYPE_CHECKING:
    from onnx import ModelProto

_VALUES_PER_LINE = 8
# Fitted to GCC 12's code for a Cortex-M4 at -Os. The fixed part is the helpers and other functions.
_CODE_BYTES_PER_LINE = 6.5
_FIXED_CODE_BYTES = 550


class Argument(NamedTuple):
    """An input, an output or a state tensor, with the C expression that points to its values."""

    location: str
    dtype: np.dtype
    shape: tuple[int, ...]

    def as_array(self, is_state: bool = False) -> Array:
        """Return the array that the statements use for it."""
        return Array(self.location, self.dtype, math.prod(self.shape), True, is_state)


class Function(NamedTuple):
    """The generated code.

    Attributes:
        outputs: The dtype and the shape of each output.
        definitions: The lines of the constants and of the helper functions.
        body: The lines of the function's body, without the last `return`.
        workspace: The members that the struct `state` must have for large temporary arrays, each
            with its dtype and its length.
        constant_bytes: The size of the constants.
        code_bytes: An estimate of the size of the machine code.
        stack_bytes: The size of the local variables, if none is kept in a register.
        operations: The most arithmetic operations that a call makes.
    """

    outputs: list[Argument]
    definitions: list[str]
    body: list[str]
    workspace: dict[str, tuple[np.dtype, int]]
    constant_bytes: int
    code_bytes: int
    stack_bytes: int
    operations: int


def generate_function(
    model: "ModelProto",
    inputs: Sequence[Argument],
    output_locations: Sequence[str],
    state: Sequence[Argument],
    status_of: Callable[[str], str],
) -> Function:
    """Return code that computes the model's outputs, and replaces the state by the next one.

    Args:
        model: It takes the inputs and then the state, and gives the outputs and the next state.
        inputs, output_locations, state: Where those are. An output may be where an input is.
        status_of: Gives what to return if a check fails, from its message. Nothing is then written.

    Raises:
        UnsupportedError: If there is no code for one of the model's operators.
    """
    # ONNX takes long to import, so only generating does that.
    from keras_rnnbook.export.c.generator.importing import import_model

    arrays = Arrays()
    input_arrays = [x.as_array() for x in inputs]
    state_arrays = [x.as_array(is_state=True) for x in state]
    parameters: dict[nodes.Node, Array] = {
        nodes.Parameter(x.dtype, x.size): x for x in input_arrays + state_arrays
    }
    shapes = [x.shape for x in [*inputs, *state]]
    block, result_shapes = import_model(model, list(map(nodes.Tensor, parameters, shapes)))
    dtypes = [result.dtype for result in block.results]
    outputs = list(map(Argument, output_locations, dtypes, result_shapes))
    targets = dict(enumerate([x.as_array() for x in outputs] + state_arrays))

    lowering = Lowering(Plan(block), parameters, arrays, status_of)
    statements = lowering.write_block(block, targets)
    memory = Memory(statements, state_arrays)
    printer = _Printer(memory)
    lines = printer.print_block(statements)
    unread = [f"(void){x.name};" for x in input_arrays if x not in printer.used]
    constants = {x: values for x, values in arrays.constants.items() if x in printer.used}
    temporaries = [x for x in printer.used if not x.is_external]

    on_stack = {arena: size for arena, size in memory.arenas.items() if arena[0]}
    declarations = [
        f"RB_ALIGNED {syntax.c_type(arena[1])} {_arena_name(arena)}[{size}];"
        for arena, size in on_stack.items()
    ]
    declarations += [printer.declare(array) for array in temporaries]
    read = {array for x in flatten(statements) if not isinstance(x, Compound) for array in x.reads}
    unread += [f"(void){x.name};" for x in temporaries if x.is_variable and x not in read]
    stack_bytes = sum(dtype.itemsize * size for (_, dtype), size in on_stack.items())
    stack_bytes += max((x.local_bytes for x in flatten(statements)), default=0)
    return Function(
        outputs=outputs,
        definitions=[*_helpers("\n".join(lines)), *_define_constants(constants)],
        body=[*declarations, *unread, "", *lines],
        workspace={
            _arena_name(x): (x[1], n) for x, n in memory.arenas.items() if x not in on_stack
        },
        constant_bytes=sum(x.nbytes for x in constants),
        code_bytes=_FIXED_CODE_BYTES + round(_CODE_BYTES_PER_LINE * len(lines)),
        stack_bytes=stack_bytes + sum(x.nbytes for x in temporaries if x.is_variable),
        operations=sum(x.operations for x in statements),
    )


class _Printer:
    """Prints statements, and notes the arrays that appear in them."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self.used: dict[Array, None] = {}

    def print_block(self, statements: Sequence[Statement]) -> list[str]:
        return [line for statement in statements for line in self._print(statement)]

    def declare(self, array: Array) -> str:
        c_type = syntax.c_type(array.dtype)
        if array.is_variable:
            return f"{c_type} {array.name} = 0;"
        owner = self._memory.owner(array)
        location = owner.name
        if not owner.is_state:
            arena, offset = self._memory.place_of(array)
            location = f"{'' if arena[0] else 'state->'}{_arena_name(arena)} + {offset}"
        return f"{c_type} *const {array.name} = {location};"

    def _print(self, statement: Statement) -> list[str]:
        if isinstance(statement, Compound):
            self.used |= dict.fromkeys(statement.condition)
            blocks = map(self.print_block, statement.blocks)
            return [
                x
                for pair in zip(statement.lines, blocks, strict=True)
                for x in syntax.braced(*pair)
            ]
        lines = self._print_copy(statement) if isinstance(statement, Copy) else statement.lines
        if lines:
            self.used |= dict.fromkeys([*statement.reads, *statement.writes])
        return list(lines)

    def _print_copy(self, copy: Copy) -> list[str]:
        source, target = copy.source, copy.target
        if self._memory.owner(source) is self._memory.owner(target):
            return []
        if source.size == 1:
            return [f"{target.at(0)} = {source.at(0)};"]
        return [f"memmove({target.name}, {source.name}, {source.nbytes});"]


def _arena_name(arena: Arena) -> str:
    is_on_stack, dtype = arena
    return f"{'stack' if is_on_stack else 'workspace'}_{dtype.name}"


def _helpers(code: str) -> list[str]:
    """Return those parts of `helpers.h` that the code needs, with the parts that they need."""
    text = resources.files(__package__).joinpath("helpers.h").read_text()
    preamble, *parts = text.split("\n\n\n")
    needed: list[str] = []
    for part in reversed(parts):
        name = part.split("static inline ")[1].split("(")[0].split()[-1]
        if f"{name}(" in code + "".join(needed):
            needed.insert(0, part)
    return "\n\n".join([preamble, *needed]).splitlines()


def _define_constants(constants: dict[Array, np.ndarray]) -> list[str]:
    lines = []
    for array, values in constants.items():
        lines += ["", *define_constant(array.name, values)]
    return lines


def define_constant(name: str, values: np.ndarray) -> list[str]:
    """Return the lines that define a constant array."""
    texts = syntax.literals(values)
    starts = range(0, len(texts), _VALUES_PER_LINE)
    rows = [f"  {', '.join(texts[i : i + _VALUES_PER_LINE])}," for i in starts]
    aligned = "RB_ALIGNED " if values.size >= 2 * _VALUES_PER_LINE else ""
    declaration = f"{aligned}static const {syntax.c_type(values.dtype)} {name}[{values.size}]"
    return [f"{declaration} = {{", *rows, "};"]
