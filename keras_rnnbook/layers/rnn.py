"""The layer that runs any cell."""

from collections.abc import Sequence
from typing import Any, Self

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
from keras_rnnbook.layers.recurrent import Recurrent, with_dtype_of
from keras_rnnbook.ops import NoiseSource, masks

# The batch size of the random inputs on which an overridden `call` is compared with `step`.
_EXAMPLE_BATCH_SIZE = 3


@keras.saving.register_keras_serializable("keras_rnnbook.layers")
class RNN(Recurrent):
    """Runs a cell over sequences: `(batch, time, features) -> (batch, units)`.

    Call it as `layer(sequences, initial_state=None, mask=None, training=None)`. The initial state
    has one tensor `(batch, size)` for each of the cell's, and is zero by default. The mask is a
    boolean `(batch, time)`, and a time step at which it is False is skipped.

    This and the named layers differ from Keras's in a few ways:

    - Dropout samples one mask for a sequence, which all gates share.
    - `go_backwards` reverses the mask along with the outputs.
    - `implementation` is ignored, and `unroll` only turns cuDNN off.
    - Arguments after `use_bias` are passed by name.
    - On a list of `rb.cells`, `return_state` gives one flat list.

    A cell written for Keras keeps its own `get_initial_state`. It is refused if it is random or
    assigns to a variable outside training, or if an input or a state is not `(batch, size)`. If XLA
    lacks one of its operations, set its `supports_jit` to False.

    A subclass may have its own `call`, whose first argument is named `sequences`, with one
    `super().call` in it. Such a layer is refused within `Stacked`, `Bidirectional` or a decoder.

    Args:
        cell: An `rb.cells.Cell`, a cell written for `keras.layers.RNN`, or a list to stack.
        return_sequences: Whether to return the output of every time step, `(batch, time, units)`,
            instead of that of the last valid one, `(batch, units)`.
        **kwargs: The flags below, and the arguments of `keras.layers.Layer`. The dtype is the
            cell's.

    Keyword Args:
        return_state (bool): Whether to return each tensor of the final state too, `(batch, size)`.
        go_backwards (bool): Whether to read from the end. As in Keras, the outputs stay in reading
            order.
        stateful (bool): Whether each batch starts from the state that the previous one left. The
            batch size must then be fixed.
        zero_output_for_mask (bool): Whether a returned sequence has zeros at masked time steps,
            instead of repeating the previous output.

    Raises:
        ValueError: If `cell` is not a cell, its attributes contradict each other, or `dtype`
            differs from that of an `rb.cells.Cell`.

    Examples:
        >>> layer = rb.layers.RNN(rb.cells.GRUCell(4), return_sequences=True)
        >>> layer(np.ones((2, 5, 3))).shape
        TensorShape([2, 5, 4])
    """

    def __init__(
        self,
        cell: keras.Layer | Sequence[keras.Layer],
        return_sequences: bool = False,
        **kwargs: Any,
    ) -> None:
        user_cell = _stack_cells(cell) if isinstance(cell, list | tuple) else cell
        adapted = user_cell if isinstance(user_cell, Cell) else KerasCellAdapter(user_cell)
        _check_attributes(adapted)
        if adapted is user_cell:
            kwargs = with_dtype_of(adapted, kwargs)
        else:  # As in Keras, a Keras cell may have another dtype than its layer.
            kwargs.setdefault("dtype", adapted.dtype_policy)
        super().__init__(return_sequences=return_sequences, **kwargs)
        self.cell: keras.Layer = user_cell
        self._programs = _compat.TraceCache()
        self._adapter = _compat.Untracked(adapted)

    def get_config(self) -> Config:
        # Keras marks an object as shared once it has met it twice. By the time it meets a model's
        # own call of the cell, this config has been copied, so the cell is met twice here.
        keras.layers.serialize(self.cell)
        return super().get_config() | {"cell": keras.layers.serialize(self.cell)}

    @classmethod
    def from_config(cls, config: Config) -> Self:
        config = dict(config)
        if config.pop("time_major", False):  # Keras 2 wrote this key for every recurrent layer.
            raise ValueError(
                f"Expected layer '{config.get('name')}' to read (batch, time, features). Received "
                "a Keras 2 config with time_major=True. Build the model anew without it, call "
                "`load_weights` on this file, and swap the first two axes of its data."
            )
        if "cell" in config:
            config["cell"] = keras.layers.deserialize(config["cell"])
        return cls(**config)

    def _build_recurrence(self, input_size: int) -> None:
        cell = self._get_adapted_cell()
        if not cell.built:
            cell.build((None, input_size))
            cell.built = True
        built_shapes = _compat.built_shapes(self.cell)
        if built_shapes and built_shapes[0][-1] != input_size:
            raise ValueError(
                f"Expected {built_shapes[0][-1]} features, for which {_checks.describe(self.cell)} "
                f"is already built. Received {input_size}."
            )
        _build_sublayers(cell, input_size)
        if isinstance(cell, KerasCellAdapter):
            inspect_keras_cell(cell, input_size)
        else:
            _check_sublayers_are_pure(cell)
            _check_call_is_unchanged(cell, input_size)

    def _make_recurrence(self) -> Recurrence:
        use_cudnn = getattr(self, "use_cudnn", False)  # As in Keras, only LSTM and GRU have it.
        return _CellRecurrence(self._get_adapted_cell(), self._programs, use_cudnn)

    def _nest_returned_state(self, state: list[Any]) -> list[Any]:
        cell = self._get_adapted_cell()
        return cell.nest_state(state) if isinstance(cell, KerasCellAdapter) else state

    def _get_adapted_cell(self) -> Cell:
        """Return the layer's cell, or the adapter around it if it was written for Keras."""
        return self.cell if isinstance(self.cell, Cell) else self._adapter.value


class _CellRecurrence(Recurrence):
    """The recurrence of one cell, which the current unroll policy runs."""

    def __init__(self, cell: Cell, programs: _compat.TraceCache, use_cudnn: bool | str) -> None:
        self.cell = cell
        self.programs = programs
        self.use_cudnn = use_cudnn
        self.output_widths = [cell.output_size]
        self.state_sizes = dict(zip(get_state_names(cell), get_state_sizes(cell), strict=True))

    def unroll(
        self, x: tf.Tensor, state: State, context: Context, return_sequences: bool
    ) -> UnrollResult:
        cell = self.cell
        dtype = cell.compute_dtype
        # A masked time step is still computed, so it gets ones, at which gradients are usually
        # finite.
        x = masks.select(context.mask, tf.cast(x, dtype), tf.ones((), dtype))
        state = [tf.cast(tensor, dtype) for tensor in state]
        if context.training and isinstance(cell, KerasCellAdapter) and cell.differs_in_training:
            return keras_unroll(cell, x, state, context)

        weights = read_weights(cell, context.noise_samples)
        inputs = UnrollInputs(
            cell, weights, x, state, context, return_sequences, self.programs, self.use_cudnn
        )
        with self.programs.of(cell):
            unroll = current_policy().select_unroll(inputs)
            result = unroll(inputs)
        if context.transitions is not None:
            transition = Transition(cell, weights, x, context.mask, state, result.state)
            context.transitions.append(transition)
        return result

    def get_cells(self, input_size: int) -> list[tuple[Cell, int]]:
        return [(self.cell, input_size)]

    def get_noise_sources(self, input_size: int) -> list[NoiseSource]:
        return get_noise_sources(self.cell, input_size)


def _stack_cells(cells: Sequence[keras.Layer]) -> keras.Layer:
    """Return one cell that runs several. It is Keras's stack if any was written for Keras."""
    if all(isinstance(cell, Cell) for cell in cells):
        return StackedCell(cells)
    return keras.layers.StackedRNNCells(cells)


def _check_attributes(cell: Cell) -> None:
    """Raise a ValueError if what the cell declares about itself is missing or inconsistent."""
    get_state_names(cell)  # This checks both `state_size` and `state_names`.
    _checks.choice("recurrence_kind", cell.recurrence_kind, ("none", "elementwise", "dense"))
    index = output_state_index(cell)
    if index is None:
        return
    state_size = get_state_sizes(cell)[index]
    if cell.output_size != state_size:
        raise ValueError(
            f"Expected an `output_size` of {state_size}, as {_checks.describe(cell)} has no "
            f"`step_output` of its own. Received {cell.output_size}."
        )


def _build_sublayers(cell: Cell, input_size: int) -> None:
    """Run one time step if a sublayer is unbuilt, as it cannot add its weights inside the loop."""
    if all(layer.built for layer in _compat.sublayers(cell)):
        return
    with tf.init_scope():
        x = tf.zeros((1, input_size), cell.compute_dtype)
        state = cell.get_initial_state(1)
        weights = read_weights(cell, noise_samples={})
        projected = cell.project(weights, x)
        cell.step(weights, projected, state)
        cell.step_output(weights, projected, state)


def _check_sublayers_are_pure(cell: Cell) -> None:
    """Refuse sublayers that act differently in training, which a replayed step cannot follow."""
    for layer in _compat.sublayers(cell):
        # The state of a seed generator is a variable, but not a weight.
        is_random = len(layer.variables) > len(layer.weights) and not isinstance(layer, Cell)
        if is_random or isinstance(layer, keras.layers.BatchNormalization):
            raise ValueError(
                f"Expected the step of {_checks.describe(cell)} to be a pure function, but it "
                f"holds {_checks.describe(layer)}. Use the cell's `dropout` and "
                "`recurrent_dropout`, or LayerNormalization."
            )


def _check_call_is_unchanged(cell: Cell, input_size: int) -> None:
    """Refuse a cell whose own `call` computes something else than its `step` does."""
    input_shape = (_EXAMPLE_BATCH_SIZE, input_size)
    state_shapes = [(_EXAMPLE_BATCH_SIZE, size) for size in get_state_sizes(cell)]
    if verification.override_changes_result(cell, Cell, input_shape, state_shapes):
        raise ValueError(
            f"Expected the equations of {_checks.describe(cell)} in `project`, `step` and "
            "`step_output`. It overrides `call`, which this layer does not use. Move that "
            "work into them."
        )
