"""A cell in Keras's manner, `call(inputs, states) -> (output, states)`, behind our contract."""

from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Mask, Shape, State
from keras_rnnbook.cells import base
from keras_rnnbook.cells.base import Cell
from keras_rnnbook.ops import Weights, masks


class KerasCellAdapter(Cell):
    """The layer keeps the user's `cell` as its own, so this stands in no file and no config.

    Attributes:
        piece: Which piece of the state the output is, if any.
        modal: Whether the cell does other work in training, such as dropout. A step that draws or
            assigns cannot be run again for its gradient.
    """

    def __init__(self, cell: keras.Layer) -> None:
        widths = keras.tree.flatten(getattr(cell, "state_size", None))
        if not isinstance(cell, keras.Layer) or not all(isinstance(n, int) for n in widths):
            raise ValueError(
                "Expected `cell` to be an `rb.cells.Cell`, or a layer with `call(inputs, states)` "
                f"and a `state_size` that is an integer or a list of them. Received: cell={cell!r}"
            )
        super().__init__(name=cell.name, dtype=cell.dtype_policy)
        self.cell, self.differs_in_training = cell, False
        self.output_size = getattr(cell, "output_size", None) or 0  # else the first piece's
        self.supports_jit = all(part.supports_jit for part in _compat.sublayers(self))
        self.output_index: int | None = None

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
        with base.substitute_weights(weights):
            return self.call(projected, state)[1]

    def call(self, inputs: tf.Tensor, states: State, training: bool = False) -> tuple[Any, State]:
        mode = {"training": training} if "training" in _compat.call_parameters(self.cell) else {}
        cell = self.cell if training else _without_idle_draws(self.cell)
        output, after = cell(inputs, self.nested(states), **mode)
        return _sized([output], [self.output_size])[0], _sized(after, self.state_size)

    def nested(self, state: State) -> list[Any]:
        """As the stock layer hands it over: a list, with one for each cell of a stack within."""
        sizes = keras.tree.lists_to_tuples(self.cell.state_size)
        if isinstance(self.cell, keras.layers.StackedRNNCells):
            # A cell that makes its own initial state makes a list, even of one piece.
            sizes = tuple(
                tuple(keras.tree.flatten(size)) if hasattr(cell, "get_initial_state") else size
                for cell, size in zip(self.cell.cells, sizes, strict=True)
            )
        pieces = iter(state)
        return [
            [next(pieces) for _ in size] if isinstance(size, tuple) else next(pieces)
            for size in (sizes if isinstance(sizes, tuple) else [sizes])
        ]

    def get_initial_state(self, batch_size: tf.Tensor | int | None = None) -> State:
        if not has_custom_initial_state(self):
            return super().get_initial_state(batch_size)
        with _compat.autocast(self.cell):
            return _sized(self.cell.get_initial_state(batch_size=batch_size), self.state_size)


def _sized(tensors: Any, widths: list[int]) -> State:
    """A flat list. A width that a trace has lost, as after `tile`, is checked when it runs."""
    flat = keras.tree.flatten(tensors)
    for i, (x, width) in enumerate(zip(flat, widths, strict=False)):
        if tf.is_tensor(x) and x.shape.rank == 2 and x.shape[1] is None:
            flat[i] = tf.ensure_shape(x, (None, width))
    return flat


def _without_idle_draws(cell: keras.Layer) -> keras.Layer:
    """Keras's simple cell draws its dropout masks outside training too, and leaves them unused."""
    if type(cell) is keras.layers.StackedRNNCells:
        return _compat.rebound_view(cell, cells=list(map(_without_idle_draws, cell.cells)))
    if type(cell).call is keras.layers.SimpleRNNCell.call:
        return _compat.rebound_view(cell, dropout=0, recurrent_dropout=0)
    return cell


def has_custom_initial_state(cell: Cell) -> bool:
    """Whether its state starts from a user's `get_initial_state`, and not from zero."""
    if not (isinstance(cell, KerasCellAdapter) and hasattr(cell.cell, "get_initial_state")):
        return False
    starts = [getattr(x, "get_initial_state", None) for x in _compat.sublayers(cell)]
    return any(map(_checks.is_user_defined, filter(None, starts)))


def unwrap_cell(cell: Cell) -> keras.Layer:
    """The one that the user knows."""
    return cell.cell if isinstance(cell, KerasCellAdapter) else cell


@base.output_state_index.register
def _(cell: KerasCellAdapter) -> int | None:
    return cell.output_index


@base.run_projected_step.register
def _(
    cell: KerasCellAdapter, weights: Weights, projected: tf.Tensor, state: State, valid: Mask = None
) -> tuple[tf.Tensor, State]:
    with base.substitute_weights(weights):
        output, after = cell.call(projected, state)
    after = masks.select_state(valid, after, state)
    return output if cell.output_index is None else after[cell.output_index], after
