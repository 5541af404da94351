"""How a cell in Keras's manner is taken in: what it is found to do, and where it trains."""

from collections import Counter

import keras
import tensorflow as tf

from keras_rnnbook import _checks, _compat, verification
from keras_rnnbook._types import State
from keras_rnnbook.cells.keras_adapter import KerasCellAdapter
from keras_rnnbook.engines import Context, UnrollResult
from keras_rnnbook.engines.time_loop import random_operations


def inspect_keras_cell(cell: KerasCellAdapter, width: int) -> None:
    """Traces a step in each mode. Notes what the cell is like, or refuses it."""
    name, widths = _checks.describe(cell.cell), [cell.output_size, *cell.state_size]

    def operations(training: bool) -> tuple[Counter[str], int]:
        """Those of a step, and how many variables it assigns."""

        def body(x: tf.Tensor) -> State:
            state = cell.get_initial_state(tf.shape(x)[0])
            _check_widths(name, "an initial state", state, widths[1:])
            with _compat.StatelessScope() as scope:
                y, after = cell.call(x, [tf.cast(piece, x.dtype) for piece in state], training)
            _check_widths(name, "an output and a state", [y, *after], widths)
            if not training:
                cell.output_index = next((i for i, piece in enumerate(after) if piece is y), None)
            assigned.append(len(scope.state_mapping))
            return [y, *after]

        assigned: list[int] = []
        try:
            spec = tf.TensorSpec((None, width), cell.compute_dtype)
            traced = _compat.function(body).get_concrete_function(spec)
        finally:
            _forget_dropout_masks(cell)
        return _compat.operation_types(traced), assigned[-1]

    plain, noisy = verification.run_isolated(lambda: (operations(False), operations(True)))
    if plain[1] or random_operations(plain[0]):
        raise ValueError(
            f"Expected a step of {name} to be a pure function outside training. It draws random "
            "numbers or assigns to a variable. Run it in `keras.layers.RNN`."
        )
    cell.differs_in_training = plain != noisy


def keras_unroll(
    cell: KerasCellAdapter, x: tf.Tensor, state: State, context: Context
) -> UnrollResult:
    """In training a modal cell runs once for each step, in Keras's own loop."""
    layer = keras.layers.RNN(cell.cell, return_sequences=True, return_state=True, name="stock")
    layer.dtype_policy = cell.cell.dtype_policy
    outputs, *after = layer.call(x, cell.nested(state), context.mask, training=True)
    outputs.set_shape([*x.shape[:2], cell.output_size])
    return UnrollResult(outputs, outputs[:, -1], keras.tree.flatten(after))


def _check_widths(name: str, what: str, tensors: State, widths: list[int]) -> None:
    expected = [(None, n) for n in widths]
    received = [(None, *x.shape[1:]) if tf.is_tensor(x) else type(x).__name__ for x in tensors]
    if received != expected:
        raise ValueError(
            f"Expected {name} to give {what} with the shapes {expected}, as its `output_size` and "
            f"`state_size` say. Received {received}. Set those, and keep each tensor flat."
        )


def _forget_dropout_masks(cell: KerasCellAdapter) -> None:
    for part in _compat.sublayers(cell):
        if hasattr(part, "reset_recurrent_dropout_mask"):
            part.reset_dropout_mask()
            part.reset_recurrent_dropout_mask()
