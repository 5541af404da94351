"""An adapter that gives a cell written for `keras.layers.RNN` the interface of `Cell`."""

from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Mask, Shape, State
from keras_rnnbook.cells.base import (
    Cell,
    output_state_index,
    run_projected_step,
    substitute_weights,
)
from keras_rnnbook.ops import Weights, masks


class KerasCellAdapter(Cell):
    """Wraps a layer that has a `state_size` and `call(inputs, states) -> (output, states)`.

    The recurrent layer keeps the user's cell as its `cell`, so the adapter appears in no file and
    no config. `layers.keras_cells.inspect_keras_cell` fills in the last two attributes.

    Attributes:
        cell: The user's cell.
        output_index: The index of the state tensor that is also the output, or None if none is.
        differs_in_training: Whether the cell does other work in training, such as dropout. A step
            that samples noise or assigns to variables cannot be run again for its gradient.
    """

    def __init__(self, cell: keras.Layer) -> None:
        state_sizes = keras.tree.flatten(getattr(cell, "state_size", None))
        has_integer_sizes = all(isinstance(size, int) for size in state_sizes)
        if not isinstance(cell, keras.Layer) or not has_integer_sizes:
            raise ValueError(
                "Expected `cell` to be an `rb.cells.Cell`, or a layer with `call(inputs, states)` "
                f"and a `state_size` that is an integer or a list of them. Received: cell={cell!r}"
            )
        super().__init__(name=cell.name, dtype=cell.dtype_policy)
        self.cell = cell
        self.output_index: int | None = None
        self.differs_in_training = False
        # With 0 the property falls back to the width of the first state tensor.
        self.output_size = getattr(cell, "output_size", None) or 0
        self.supports_jit = all(layer.supports_jit for layer in _compat.sublayers(self))

    @property
    def state_size(self) -> list[int]:
        return keras.tree.flatten(self.cell.state_size)

    @property
    def compute_dtype(self) -> str:
        return self.cell.compute_dtype

    def build(self, input_shape: Shape) -> None:
        if not self.cell.built:
            self.cell.build(input_shape)
            self.cell.built = True

    def step(self, weights: Weights, projected: tf.Tensor, state: State) -> State:
        with substitute_weights(weights):
            _, next_state = self.call(projected, state)
        return next_state

    def call(
        self, inputs: tf.Tensor, states: State, training: bool = False
    ) -> tuple[tf.Tensor, State]:
        cell = self.cell if training else _without_unused_dropout(self.cell)
        # Keras hands the mode to the layers within a cell even if its `call` does not take it.
        output, next_state = cell(inputs, self.nest_state(states), training=training)
        output = _flatten_with_widths([output], [self.output_size])[0]
        return output, _flatten_with_widths(next_state, self.state_size)

    def get_initial_state(self, batch_size: tf.Tensor | int | None = None) -> State:
        if not has_custom_initial_state(self):
            return super().get_initial_state(batch_size)
        with _compat.autocast(self.cell):
            state = self.cell.get_initial_state(batch_size=batch_size)
            return _flatten_with_widths(state, self.state_size)

    def nest_state(self, state: State) -> list[Any]:
        """Nest a flat state as `keras.layers.RNN` does, with one entry for each cell of a stack."""
        sizes = keras.tree.lists_to_tuples(self.cell.state_size)
        if isinstance(self.cell, keras.layers.StackedRNNCells):
            # A cell that makes its own initial state makes a list, even of one tensor.
            sizes = tuple(
                tuple(keras.tree.flatten(size)) if hasattr(cell, "get_initial_state") else size
                for cell, size in zip(self.cell.cells, sizes, strict=True)
            )
        if not isinstance(sizes, tuple):
            sizes = (sizes,)
        remaining = iter(state)
        nested = []
        for size in sizes:
            if isinstance(size, tuple):
                nested.append([next(remaining) for _ in size])
            else:
                nested.append(next(remaining))
        return nested


def has_custom_initial_state(cell: Cell) -> bool:
    """Return whether the state starts from a user's `get_initial_state`, and not from zero."""
    if not isinstance(cell, KerasCellAdapter) or not hasattr(cell.cell, "get_initial_state"):
        return False
    methods = [getattr(layer, "get_initial_state", None) for layer in _compat.sublayers(cell)]
    return any(_checks.is_user_defined(method) for method in methods if method is not None)


def unwrap_cell(cell: Cell) -> keras.Layer:
    """Return the cell that the user gave, without any adapter around it."""
    return cell.cell if isinstance(cell, KerasCellAdapter) else cell


def _flatten_with_widths(tensors: object, widths: list[int]) -> State:
    """Flatten nested tensors, and restore any static width that a trace has lost, as by `tile`."""
    flat = keras.tree.flatten(tensors)
    for i, (x, width) in enumerate(zip(flat, widths, strict=False)):
        if tf.is_tensor(x) and x.shape.rank == 2 and x.shape[1] is None:
            flat[i] = tf.ensure_shape(x, (None, width))
    return flat


def _without_unused_dropout(cell: keras.Layer) -> keras.Layer:
    """Return a variant of the cell that samples no dropout masks outside training.

    Keras's `SimpleRNNCell` samples them in either mode, so its step would not be pure.
    """
    if type(cell) is keras.layers.StackedRNNCells:
        cells = [_without_unused_dropout(inner) for inner in cell.cells]
        return _compat.rebound_view(cell, cells=cells)
    if type(cell).call is keras.layers.SimpleRNNCell.call:
        return _compat.rebound_view(cell, dropout=0, recurrent_dropout=0)
    return cell


@output_state_index.register
def _output_state_index(cell: KerasCellAdapter) -> int | None:
    return cell.output_index


@run_projected_step.register
def _run_projected_step(
    cell: KerasCellAdapter, weights: Weights, projected: tf.Tensor, state: State, valid: Mask = None
) -> tuple[tf.Tensor, State]:
    # A Keras cell gives its output and its state in one call.
    with substitute_weights(weights):
        output, next_state = cell.call(projected, state)
    next_state = masks.select_state(valid, next_state, state)
    if cell.output_index is not None:
        output = next_state[cell.output_index]
    return output, next_state
