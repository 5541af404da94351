"""Several cells as one."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook import _checks
from keras_rnnbook._types import Config, Shape, State
from keras_rnnbook.cells import base
from keras_rnnbook.cells.base import (
    Cell,
    delay_line_shifts,
    get_noise_sources,
    get_state_names,
    get_state_sizes,
    output_state_index,
)
from keras_rnnbook.cells.standard import StandardCell
from keras_rnnbook.ops import NoiseSource, Weights, partition

_ELEMENT_WISE = "elu gelu hard_sigmoid leaky_relu linear relu selu sigmoid silu softplus tanh"


@keras.saving.register_keras_serializable("keras_rnnbook.cells")
class StackedCell(Cell):
    """Each cell reads the output of the one before it, at the same step.

    The state lists every cell's pieces, first cell first. Over whole sequences
    `rb.layers.Stacked` is faster, as it projects each layer's inputs at once.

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
        super().__init__(**{"dtype": cells[0].dtype_policy, **kwargs})
        self.cells = cells
        self.state_size = [size for cell in cells for size in get_state_sizes(cell)]
        self.state_names = [
            f"{i}_{name}" for i, cell in enumerate(cells) for name in get_state_names(cell)
        ]
        self.output_size = cells[-1].output_size

    def build(self, input_shape: Shape) -> None:
        for cell, width in _with_widths(self, input_shape[-1]):
            if not cell.built:
                cell.build((input_shape[0], width))
        self.state_size = [size for cell in self.cells for size in get_state_sizes(cell)]

    def step(self, weights: Weights, projected: tf.Tensor, state: State) -> State:
        x, after = projected, []
        for cell, own in self._with_states(state):
            x, own = base.run_step(cell, weights, x, own)
            after += own
        return after

    def step_output(self, weights: Weights, projected: tf.Tensor, state: State) -> tf.Tensor:
        x = projected
        for cell, own in self._with_states(state):
            projected = cell.project(weights, base.apply_input_dropout(cell, weights, x))
            x = base.compute_output(cell, weights, projected, own)
        return x

    def get_config(self) -> Config:
        cells = [keras.layers.serialize(cell) for cell in self.cells]
        return {**super().get_config(), "cells": cells}

    @classmethod
    def from_config(cls, config: Config) -> "StackedCell":
        return cls(**config | {"cells": [keras.layers.deserialize(c) for c in config["cells"]]})

    def _with_states(self, state: State) -> Iterator[tuple[Cell, State]]:
        counts = [len(get_state_sizes(cell)) for cell in self.cells]
        return zip(self.cells, partition(state, counts), strict=True)


def _with_widths(stack: StackedCell, first: int) -> Iterator[tuple[Cell, int]]:
    return zip(stack.cells, [first, *(cell.output_size for cell in stack.cells)], strict=False)


@output_state_index.register
def _(stack: StackedCell) -> int | None:
    own = output_state_index(last := stack.cells[-1])
    if own is None or type(stack).step_output is not StackedCell.step_output:
        return None
    return len(get_state_sizes(stack)) - len(get_state_sizes(last)) + own


@delay_line_shifts.register
def _(stack: StackedCell) -> dict[int, int]:
    found: dict[int, int] = {}
    start = 0
    for cell in () if _checks.is_user_defined(stack.step) else stack.cells:
        found |= {start + piece: channels for piece, channels in delay_line_shifts(cell).items()}
        start += len(get_state_sizes(cell))
    return found


@get_noise_sources.register
def _(stack: StackedCell, width: int) -> list[NoiseSource]:
    return [noise for cell, n in _with_widths(stack, width) for noise in get_noise_sources(cell, n)]


def is_built_in(cell: Cell) -> bool:
    """Whether a step is all this library's code, with activations that are known to be simple."""
    if type(cell) is StackedCell:
        return all(map(is_built_in, cell.cells))
    code = [type(cell), *filter(inspect.isroutine, vars(cell).values())]
    if not isinstance(cell, StandardCell) or any(map(_checks.is_user_defined, code)):
        return False
    simple = list(map(keras.activations.get, _ELEMENT_WISE.split()))
    return all(f in simple for name, f in vars(cell).items() if name.endswith("activation"))
