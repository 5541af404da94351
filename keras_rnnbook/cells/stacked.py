"""Several cells as one."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook._released import register
from keras_rnnbook.cells.base import Cell, names, sizes
from keras_rnnbook.ops.noise import Noise
from keras_rnnbook.ops.tensors import Tensors, partition
from keras_rnnbook.ops.weights import Weights


@register("keras_rnnbook.cells")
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
        self.state_size = [size for cell in cells for size in sizes(cell)]
        self.state_names = [f"{i}_{name}" for i, cell in enumerate(cells) for name in names(cell)]
        self._output_index = len(self.state_size) - len(sizes(cells[-1])) + cells[-1]._output_index

    def build(self, input_shape: Any) -> None:
        for cell, width in zip(self.cells, self._widths(input_shape[-1]), strict=True):
            if not cell.built:
                cell.build((input_shape[0], width))
        self.state_size = [size for cell in self.cells for size in sizes(cell)]

    def step(self, weights: Weights, projected: tf.Tensor, state: Tensors) -> Tensors:
        x, after = projected, []
        for cell, own in zip(self.cells, self._partition(state), strict=True):
            own = cell._advance(weights, x, own)
            x = own[cell._output_index]
            after += own
        return after

    def get_config(self) -> dict[str, Any]:
        cells = [keras.layers.serialize(cell) for cell in self.cells]
        return {**super().get_config(), "cells": cells}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "StackedCell":
        return cls(**config | {"cells": [keras.layers.deserialize(c) for c in config["cells"]]})

    def _partition(self, state: Tensors) -> list[Tensors]:
        return partition(state, [len(sizes(cell)) for cell in self.cells])

    def _widths(self, first: int) -> list[int]:
        return [first, *(cell.output_size for cell in self.cells[:-1])]

    def _noises(self, width: int) -> list[Noise]:
        pairs = zip(self.cells, self._widths(width), strict=True)
        return [noise for cell, width in pairs for noise in cell._noises(width)]
