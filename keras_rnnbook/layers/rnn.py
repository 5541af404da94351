"""The layer that runs any cell."""

from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook import _checks, _compat, verification
from keras_rnnbook._types import Config, State
from keras_rnnbook.cells.base import (
    Cell,
    get_noise_sources,
    get_state_names,
    get_state_sizes,
    output_state_index,
    read_weights,
)
from keras_rnnbook.cells.keras_adapter import KerasCellAdapter
from keras_rnnbook.cells.stacked import StackedCell
from keras_rnnbook.engines import Context, Transition, UnrollInputs, UnrollResult, current_policy
from keras_rnnbook.layers.keras_cells import inspect_keras_cell, keras_unroll
from keras_rnnbook.layers.recurrence import Recurrence
from keras_rnnbook.layers.recurrent import Recurrent, shared_dtype
from keras_rnnbook.ops import NoiseSource, masks


@keras.saving.register_keras_serializable("keras_rnnbook.layers")
class RNN(Recurrent):
    """Runs a cell over sequences `(batch, time, features)`.

    Args:
        cell: An `rb.cells.Cell`, a cell written for `keras.layers.RNN`, or a list to stack.
        return_sequences: Return `(batch, time, units)`, not the last valid `(batch, units)`.
        return_state: Also return each piece of the final state, `(batch, size)`.
        go_backwards: Read from the end. As in Keras the outputs stay in reading order.
        stateful: Start each batch from the state that the previous one left.
        zero_output_for_mask: In a returned sequence, give zeros at masked steps instead of
            repeating the previous output.

    Call arguments: `sequences`, `initial_state`, `mask` of shape `(batch, time)`, and `training`.

    >>> layer = rb.layers.RNN(rb.cells.GRUCell(4), return_sequences=True)
    >>> layer(np.ones((2, 5, 3))).shape
    TensorShape([2, 5, 4])
    """

    def __init__(self, cell: keras.Layer, return_sequences: bool = False, **kwargs: Any) -> None:
        if isinstance(cell, list | tuple):
            ours = all(isinstance(part, Cell) for part in cell)
            cell = StackedCell(cell) if ours else keras.layers.StackedRNNCells(cell)
        given, cell = cell, cell if isinstance(cell, Cell) else KerasCellAdapter(cell)
        get_state_names(cell)
        _checks.choice("recurrence_kind", cell.recurrence_kind, ("none", "elementwise", "dense"))
        if (i := output_state_index(cell)) is not None and cell.output_size != get_state_sizes(
            cell
        )[i]:
            raise ValueError(
                f"Expected an `output_size` of {get_state_sizes(cell)[i]}, "
                f"as {_checks.describe(cell)} has "
                f"no `step_output` of its own. Received {cell.output_size}."
            )
        # As in Keras, a cell of its kind may have another dtype than the layer.
        kwargs = (
            shared_dtype(cell, kwargs) if cell is given else {"dtype": cell.dtype_policy} | kwargs
        )
        super().__init__(return_sequences=return_sequences, **kwargs)
        self.cell = given
        self._programs, self._adapter = _compat.TraceCache(), _compat.Untracked(cell)

    def get_config(self) -> Config:
        # Keras marks an object as shared once it has met it twice. By the time a model's own call
        # of the cell is met, this config has been copied.
        keras.layers.serialize(self.cell)
        return {**super().get_config(), "cell": keras.layers.serialize(self.cell)}

    @classmethod
    def from_config(cls, config: Config) -> "RNN":
        config = dict(config)
        if config.pop("time_major", False):  # Keras 2 wrote it for every recurrent layer.
            raise ValueError(
                f"Expected layer '{config.get('name')}' to read (batch, time, features). Received "
                "a Keras 2 config with time_major=True. Build the model anew without it, call "
                "`load_weights` on this file, and swap the first two axes of its data."
            )
        if "cell" in config:
            config = config | {"cell": keras.layers.deserialize(config["cell"])}
        return cls(**config)

    def _build(self, width: int) -> None:
        cell = self._equations()
        if not cell.built:
            cell.build((None, width))
            cell.built = True
        for shape in _compat.built_shapes(self.cell)[:1]:
            if shape[-1] != width:
                raise ValueError(
                    f"Expected {shape[-1]} features, for which {_checks.describe(self.cell)} is "
                    f"already built. Received {width}."
                )
        if not all(layer.built for layer in _compat.sublayers(cell)):
            # Sublayers get their weights on their first call, which must precede the loop.
            with tf.init_scope():
                x, state = tf.zeros((1, width), cell.compute_dtype), cell.get_initial_state(1)
                projected = cell.project(weights := read_weights(cell, {}), x)
                cell.step(weights, projected, state)
                cell.step_output(weights, projected, state)
        if isinstance(cell, KerasCellAdapter):
            inspect_keras_cell(cell, width)
            return
        _check_pure(cell)
        shapes = [(3, width), [(3, size) for size in get_state_sizes(cell)]]
        if verification.override_changes_result(cell, Cell, *shapes):
            raise ValueError(
                f"Expected the equations of {_checks.describe(cell)} in `project`, `step` and "
                "`step_output`. It overrides `call`, which this layer does not use. Move that "
                "work into them."
            )

    def _core(self) -> Recurrence:
        return _CellCore(self._equations(), self._programs)

    def _returned_state(self, pieces: list[Any]) -> list[Any]:
        cell = self._equations()
        return cell.nested(pieces) if isinstance(cell, KerasCellAdapter) else pieces

    def _equations(self) -> Cell:
        return self.cell if isinstance(self.cell, Cell) else self._adapter.value


class _CellCore(Recurrence):
    def __init__(self, cell: Cell, programs: _compat.TraceCache) -> None:
        self.cell, self.programs, self.output_widths = cell, programs, [cell.output_size]
        self.state_sizes = dict(zip(get_state_names(cell), get_state_sizes(cell), strict=True))

    def unroll(
        self, x: tf.Tensor, state: State, context: Context, return_sequences: bool
    ) -> UnrollResult:
        cell, dtype = self.cell, self.cell.compute_dtype
        # A masked step still runs, so it gets an input at which gradients are usually finite.
        x = masks.select(context.mask, tf.cast(x, dtype), tf.ones((), dtype))
        state = [tf.cast(piece, dtype) for piece in state]
        if context.training and isinstance(cell, KerasCellAdapter) and cell.differs_in_training:
            return keras_unroll(cell, x, state, context)
        job = UnrollInputs(
            cell,
            read_weights(cell, context.noise_samples),
            x,
            state,
            context,
            return_sequences,
            self.programs,
        )
        with self.programs.of(cell):
            result = current_policy().select_unroll(job)(job)
        if (noted := context.transitions) is not None:
            noted.append(Transition(cell, job.weights, x, context.mask, state, result.state))
        return result

    def get_cells(self, width: int) -> list[tuple[Cell, int]]:
        return [(self.cell, width)]

    def get_noise_sources(self, width: int) -> list[NoiseSource]:
        return get_noise_sources(self.cell, width)


def _check_pure(cell: Cell) -> None:
    """Refuses sublayers that act differently in training, which a replayed step cannot follow."""
    for layer in _compat.sublayers(cell):
        random = len(layer.variables) > len(layer.weights) and not isinstance(layer, Cell)
        if random or isinstance(layer, keras.layers.BatchNormalization):
            raise ValueError(
                f"Expected the step of {_checks.describe(cell)} to be a pure function, but it "
                f"holds {_checks.describe(layer)}. Use the cell's `dropout` and "
                "`recurrent_dropout`, or LayerNormalization."
            )
