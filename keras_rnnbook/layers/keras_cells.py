"""Support for cells written for `keras.layers.RNN`: inspecting one, and a loop to train it in."""

from collections import Counter
from typing import NamedTuple

import keras
import tensorflow as tf

from keras_rnnbook import _checks, _compat, verification
from keras_rnnbook._types import State, Tensors
from keras_rnnbook.cells.base import describe_shapes
from keras_rnnbook.cells.keras_adapter import KerasCellAdapter
from keras_rnnbook.engines import Context, UnrollResult
from keras_rnnbook.engines.time_loop import find_random_operations


class _StepSummary(NamedTuple):
    """What the trace of one time step holds."""

    operation_counts: Counter[str]
    num_assigned_variables: int


def inspect_keras_cell(adapter: KerasCellAdapter, input_size: int) -> None:
    """Trace one time step in each mode, and set `output_index` and `differs_in_training`.

    Raises:
        ValueError: If the step has the wrong shapes, or is not a pure function outside training.
    """

    def trace_both_modes() -> tuple[_StepSummary, _StepSummary]:
        in_inference = _trace_step(adapter, input_size, training=False)
        return in_inference, _trace_step(adapter, input_size, training=True)

    in_inference, in_training = verification.run_isolated(trace_both_modes)
    if in_inference.num_assigned_variables or find_random_operations(in_inference.operation_counts):
        raise ValueError(
            f"Expected a step of {_checks.describe(adapter.cell)} to be a pure function outside "
            "training. It draws random numbers or assigns to a variable. Run it in "
            "`keras.layers.RNN`."
        )
    adapter.differs_in_training = in_inference != in_training


def keras_unroll(
    adapter: KerasCellAdapter, x: tf.Tensor, state: State, context: Context
) -> UnrollResult:
    """Train a cell in Keras's own loop, which runs each time step only once."""
    layer = keras.layers.RNN(adapter.cell, return_sequences=True, return_state=True, name="stock")
    layer.dtype_policy = adapter.cell.dtype_policy
    outputs, *final_state = layer.call(x, adapter.nest_state(state), context.mask, training=True)
    outputs.set_shape([*x.shape[:2], adapter.output_size])
    return UnrollResult(outputs, outputs[:, -1], keras.tree.flatten(final_state))


def _trace_step(adapter: KerasCellAdapter, input_size: int, training: bool) -> _StepSummary:
    """Trace one time step and check its shapes. Outside training, set `output_index` too."""
    num_assigned_variables = 0

    def step(x: tf.Tensor) -> Tensors:
        nonlocal num_assigned_variables
        state = adapter.get_initial_state(tf.shape(x)[0])
        _check_widths(adapter, "an initial state", state, adapter.state_size)
        with _compat.StatelessScope() as scope:
            state = [tf.cast(tensor, x.dtype) for tensor in state]
            output, next_state = adapter.call(x, state, training)
        results = [output, *next_state]
        widths = [adapter.output_size, *adapter.state_size]
        _check_widths(adapter, "an output and a state", results, widths)
        if not training:
            matches = [i for i, tensor in enumerate(next_state) if tensor is output]
            adapter.output_index = matches[0] if matches else None
        num_assigned_variables = len(scope.state_mapping)
        return results

    try:
        spec = tf.TensorSpec((None, input_size), adapter.compute_dtype)
        traced = _compat.function(step).get_concrete_function(spec)
    finally:
        _reset_dropout_masks(adapter)
    return _StepSummary(_compat.operation_types(traced), num_assigned_variables)


def _check_widths(
    adapter: KerasCellAdapter, description: str, tensors: Tensors, widths: list[int]
) -> None:
    expected = [(None, width) for width in widths]
    received = describe_shapes(tensors)
    if received != expected:
        raise ValueError(
            f"Expected {_checks.describe(adapter.cell)} to give {description} with the shapes "
            f"{expected}, as its `output_size` and `state_size` say. Received {received}. Set "
            "those, and keep each tensor flat."
        )


def _reset_dropout_masks(adapter: KerasCellAdapter) -> None:
    """Drop the masks that Keras's cells have cached, which belong to a finished trace."""
    for layer in _compat.sublayers(adapter):
        if hasattr(layer, "reset_recurrent_dropout_mask"):
            layer.reset_dropout_mask()
            layer.reset_recurrent_dropout_mask()
