"""A cell that runs several cells in turn at each time step."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any, Self

import keras
import tensorflow as tf

from keras_rnnbook import _checks
from keras_rnnbook._types import Config, Shape, State
from keras_rnnbook.cells.base import (
    Cell,
    apply_input_dropout,
    compute_output,
    delay_line_shifts,
    get_noise_sources,
    get_state_names,
    get_state_sizes,
    output_state_index,
    run_step,
)
from keras_rnnbook.cells.standard import StandardCell
from keras_rnnbook.ops import NoiseSource, Weights, partition

_ELEMENTWISE_ACTIVATIONS = (
    "elu",
    "gelu",
    "hard_sigmoid",
    "leaky_relu",
    "linear",
    "relu",
    "selu",
    "sigmoid",
    "silu",
    "softplus",
    "tanh",
)


@keras.saving.register_keras_serializable("keras_rnnbook.cells")
class StackedCell(Cell):
    """Several cells as one. Each reads the output of the one before it, at the same time step.

    The state lists the state tensors of every cell, first cell first. Over whole sequences
    `rb.layers.Stacked` is faster, as it projects each layer's inputs for all time steps at once.

    Args:
        cells: The cells, from the one that reads the input to the one that gives the output.
        **kwargs: The arguments of `keras.layers.Layer`. `dtype` defaults to the first cell's.

    Raises:
        ValueError: If `cells` is not a list of `rb.cells.Cell`, or if dropout is given to the
            stack instead of to its cells.

    Examples:
        >>> cell = rb.cells.StackedCell([rb.cells.LSTMCell(8), rb.cells.GRUCell(4)])
        >>> rb.layers.RNN(cell)(np.ones((2, 5, 3))).shape
        TensorShape([2, 4])
    """

    def __init__(self, cells: Sequence[Cell], **kwargs: Any) -> None:
        cells = list(cells) if isinstance(cells, Sequence) else [cells]
        if not cells or not all(isinstance(cell, Cell) for cell in cells):
            raise ValueError(f"Expected a list of `rb.cells.Cell`. Received: cells={cells}")
        if kwargs.get("dropout") or kwargs.get("recurrent_dropout"):
            raise ValueError(f"Give dropout to the cells, not to their stack. Received: {kwargs}")
        kwargs.setdefault("dtype", cells[0].dtype_policy)
        super().__init__(**kwargs)
        self.cells = cells
        self.state_size = _join_state_sizes(cells)
        self.state_names = [
            f"{i}_{name}" for i, cell in enumerate(cells) for name in get_state_names(cell)
        ]
        self.output_size = cells[-1].output_size

    def build(self, input_shape: Shape) -> None:
        for cell, input_size in _pair_with_input_sizes(self.cells, input_shape[-1]):
            if not cell.built:
                cell.build((input_shape[0], input_size))
        # A delay line has no size until its cell is built.
        self.state_size = _join_state_sizes(self.cells)

    def step(self, weights: Weights, projected: tf.Tensor, state: State) -> State:
        x = projected
        next_state = []
        for cell, cell_state in _pair_with_states(self.cells, state):
            x, next_cell_state = run_step(cell, weights, x, cell_state)
            next_state += next_cell_state
        return next_state

    def step_output(self, weights: Weights, projected: tf.Tensor, state: State) -> tf.Tensor:
        x = projected
        for cell, cell_state in _pair_with_states(self.cells, state):
            projected = cell.project(weights, apply_input_dropout(cell, weights, x))
            x = compute_output(cell, weights, projected, cell_state)
        return x

    def get_config(self) -> Config:
        cells = [keras.layers.serialize(cell) for cell in self.cells]
        return super().get_config() | {"cells": cells}

    @classmethod
    def from_config(cls, config: Config) -> Self:
        cells = [keras.layers.deserialize(cell) for cell in config["cells"]]
        return cls(**config | {"cells": cells})


def is_built_in(cell: Cell) -> bool:
    """Return whether a step runs only this library's code, with element-wise activations."""
    if type(cell) is StackedCell:
        return all(is_built_in(inner) for inner in cell.cells)
    if not isinstance(cell, StandardCell) or _checks.is_user_defined(type(cell)):
        return False
    known_activations = [keras.activations.get(name) for name in _ELEMENTWISE_ACTIVATIONS]
    for name, value in vars(cell).items():
        if inspect.isroutine(value) and _checks.is_user_defined(value):
            return False
        if name.endswith("activation") and value not in known_activations:
            return False
    return True


def _join_state_sizes(cells: Sequence[Cell]) -> list[int]:
    return [size for cell in cells for size in get_state_sizes(cell)]


def _pair_with_states(cells: Sequence[Cell], state: State) -> Iterator[tuple[Cell, State]]:
    """Pair each cell with its part of the stack's state."""
    counts = [len(get_state_sizes(cell)) for cell in cells]
    return zip(cells, partition(state, counts), strict=True)


def _pair_with_input_sizes(cells: Sequence[Cell], input_size: int) -> Iterator[tuple[Cell, int]]:
    """Pair each cell with the width of its input, given that of the stack's input."""
    input_sizes = [input_size, *(cell.output_size for cell in cells)]
    return zip(cells, input_sizes, strict=False)


@output_state_index.register
def _output_state_index(stack: StackedCell) -> int | None:
    last_cell = stack.cells[-1]
    index = output_state_index(last_cell)
    if index is None or type(stack).step_output is not StackedCell.step_output:
        return None
    offset = len(get_state_sizes(stack)) - len(get_state_sizes(last_cell))
    return offset + index


@delay_line_shifts.register
def _delay_line_shifts(stack: StackedCell) -> dict[int, int]:
    if _checks.is_user_defined(stack.step):
        return {}
    shifts = {}
    offset = 0
    for cell in stack.cells:
        for index, shift in delay_line_shifts(cell).items():
            shifts[offset + index] = shift
        offset += len(get_state_sizes(cell))
    return shifts


@get_noise_sources.register
def _get_noise_sources(stack: StackedCell, input_size: int) -> list[NoiseSource]:
    sources = []
    for cell, cell_input_size in _pair_with_input_sizes(stack.cells, input_size):
        sources += get_noise_sources(cell, cell_input_size)
    return sources
