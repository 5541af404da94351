"""ONNX's own RNN, LSTM and GRU operators.

While the model is traced, each cell that one of them can run emits a placeholder operation. During
the conversion each placeholder is handed back, to be turned into the node.
"""

from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks
from keras_rnnbook._types import Arrays, State
from keras_rnnbook.cells import Cell, GRUCell, LSTMCell, NARXCell, SRNCell, StackedCell
from keras_rnnbook.cells.base import output_state_index
from keras_rnnbook.cells.keras_adapter import unwrap_cell
from keras_rnnbook.engines import UnrollInputs, UnrollPolicy, UnrollResult, unrolls
from keras_rnnbook.ops import masks, partition, swap_batch_time

if TYPE_CHECKING:
    from keras_rnnbook.export.onnx.tf2onnx_adapter import NodeEditor


class _Operator(NamedTuple):
    name: str
    gate_order: list[int]  # For each of ONNX's gates, its place among Keras's.


# The type of TensorFlow operation that stands for a native node. It is never run.
PLACEHOLDER = "PyFunc"
_OPERATORS = {
    SRNCell: _Operator("RNN", [0]),
    LSTMCell: _Operator("LSTM", [0, 3, 1, 2]),  # ONNX has `iofc`, and Keras `ifco`.
    GRUCell: _Operator("GRU", [0, 1, 2]),
}
_ACTIVATIONS = {
    "Tanh": keras.activations.get("tanh"),
    "Sigmoid": keras.activations.get("sigmoid"),
    "Relu": keras.activations.get("relu"),
}
# ONNX Runtime's RNN node works value by value, so a Loop overtakes it at about this many values
# in a time step.
_MOST_VALUES_FOR_RNN_NODE = 512
# A narrower cell gets no Loop, as the largest batch that an export is verified on would miss it.
_FEWEST_UNITS_FOR_LOOP = 16
_UNROLLS_WITHOUT_LOOP = {
    unrolls.single_step_unroll: "matrix products, one step a call",
    unrolls.convolution_unroll: "convolution, no loop",
}


class NativeNodes(UnrollPolicy):
    """The unroll policy of an ONNX export, which uses a native node wherever one fits.

    Args:
        enabled: False uses none, so that each cell becomes plain products, in a Loop if need be.

    Attributes:
        outcomes: For each cell that has been traced, what it became.
    """

    def __init__(self, enabled: bool = True) -> None:
        super().__init__(portable=True)
        self._enabled = enabled
        self.outcomes: dict[Cell, str] = {}
        self._placeholders: dict[str, tuple[Cell, Arrays]] = {}

    def select_unroll(self, inputs: UnrollInputs) -> unrolls.UnrollFn:
        usual = super().select_unroll(inputs)
        reported = unwrap_cell(inputs.cell)
        if usual in _UNROLLS_WITHOUT_LOOP:
            self.outcomes[reported] = _UNROLLS_WITHOUT_LOOP[usual]
            return usual
        if not self._enabled:
            self.outcomes[reported] = "Loop of matrix products"
            return usual
        cells = _unstack(inputs.cell)
        for cell in cells:
            obstacle = _find_obstacle(cell)
            if obstacle is not None:
                self.outcomes[reported] = f"Loop: ONNX Runtime has no node for {obstacle}"
                return usual

        self.outcomes[reported] = ", ".join(f"{_OPERATORS[type(x)].name} node" for x in cells)
        native = partial(
            unrolls.packed_unroll, kernel=partial(self._run_nodes, cells, inputs.state)
        )
        if not all(type(x) is SRNCell and x.units >= _FEWEST_UNITS_FOR_LOOP for x in cells):
            return native
        largest_batch = max(_MOST_VALUES_FOR_RNN_NODE // max(x.units for x in cells), 1)
        note = f"; a Loop for more than {largest_batch} row(s), where it is faster"
        self.outcomes[reported] += note
        return partial(_unroll_by_batch_size, largest_batch, native, usual)

    def convert(self, node: "NodeEditor") -> None:
        """Turn a placeholder into its ONNX node."""
        token = node.attribute("token").decode()
        if token not in self._placeholders:
            raise ValueError(f"'{node.name}' runs Python code")
        cell, weights = self._placeholders[token]
        operator = _OPERATORS[type(cell)].name
        attributes = {"hidden_size": cell.units, "activations": _activation_names(cell)}
        if operator == "GRU":
            attributes["linear_before_reset"] = int(cell.reset_after)
        x, lengths, *state = node.inputs
        constants = [node.constant(weight, np.float32) for weight in weights]
        node.replace(operator, x, *constants, lengths, *state, **attributes)

    def _run_nodes(
        self, cells: list[Cell], state: State, x: tf.Tensor, lengths: tf.Tensor
    ) -> tuple[tf.Tensor, State]:
        """Return the outputs and the final state of stacked cells on right-padded sequences."""
        # ONNX Runtime dies of an empty batch, and before 1.26 of a sequence without time steps.
        # So an empty batch gets one element, and an empty sequence one time step.
        batch_size = tf.shape(x)[:1]
        batch_padding = tf.maximum(1 - batch_size, 0) * tf.constant([[0, 0], [0, 1], [0, 0]])
        padded_lengths = tf.maximum(tf.pad(lengths, batch_padding[1:2]), 1)

        def pad_batch(time_major: tf.Tensor) -> tf.Tensor:
            return tf.pad(time_major, batch_padding)

        def unpad_batch(batch_major: tf.Tensor) -> tf.Tensor:
            unpadded = tf.strided_slice(batch_major, [0], batch_size)
            return tf.ensure_shape(unpadded, batch_major.shape)

        y = pad_batch(swap_batch_time(x))
        final_state: State = []
        cell_states = partition(state, [len(cell.state_size) for cell in cells])
        for cell, cell_state in zip(cells, cell_states, strict=True):
            initial = [pad_batch(tf.expand_dims(tensor, 0)) for tensor in cell_state]
            y, final = self._emit_placeholder(cell, y, padded_lengths, initial)
            final_state += final

        nans = _nan_marks(x, state)
        outputs = unpad_batch(swap_batch_time(y)) + nans
        final_state = [unpad_batch(tensor) + tf.reduce_sum(nans, axis=1) for tensor in final_state]
        return outputs, masks.select_state(lengths > 0, final_state, state)

    def _emit_placeholder(
        self, cell: Cell, x: tf.Tensor, lengths: tf.Tensor, state: State
    ) -> tuple[tf.Tensor, State]:
        """Return one node's outputs, `(time, batch, units)`, and final state, `(batch, units)`.

        The node takes time-major sequences, and its state has a leading axis for the direction.
        """
        token = f"rnnbook_{len(self._placeholders)}"
        with tf.init_scope():
            self._placeholders[token] = (cell, _onnx_weights(cell))
        dtypes = [tf.float32] * (1 + len(state))
        y, *final = tf.raw_ops.PyFunc(input=[x, lengths, *state], token=token, Tout=dtypes)
        y = tf.squeeze(tf.ensure_shape(y, [None, 1, None, cell.units]), 1)
        return y, [tf.squeeze(tf.ensure_shape(s, [1, None, cell.units]), 0) for s in final]


def _unroll_by_batch_size(
    largest_batch: int, small: unrolls.UnrollFn, large: unrolls.UnrollFn, inputs: UnrollInputs
) -> UnrollResult:
    """Unroll by `small` up to the largest batch size, and by `large` above it."""

    def run(unroll: unrolls.UnrollFn) -> tuple[tf.Tensor, State]:
        outputs, _, state = unroll(inputs._replace(return_sequences=True))
        return outputs, state

    shape = tf.shape(inputs.x)
    is_large = (shape[0] > largest_batch) & (shape[1] > 0)
    outputs, state = tf.cond(is_large, partial(run, large), partial(run, small))
    return UnrollResult(outputs, state[output_state_index(inputs.cell) or 0], state)


def _nan_marks(x: tf.Tensor, state: State) -> tf.Tensor:
    """Return `(batch, time, 1)` zeros, with NaN from where Keras gives NaN and the nodes clip it.

    That is from a NaN on, or from two infinities in one time step, which cancel in some gate.
    """
    magnitudes = abs(x)
    # A sum of magnitudes may overflow, but only a NaN makes it NaN.
    state_sum = tf.reduce_sum(abs(tf.concat(state, 1)), axis=1, keepdims=True)
    total = tf.reduce_sum(magnitudes, axis=2, keepdims=True) + tf.expand_dims(state_sum, 1)
    num_infinities = tf.reduce_sum(tf.cast(magnitudes == np.inf, x.dtype), axis=2, keepdims=True)
    gives_nan = tf.math.is_nan(total) | (num_infinities > 1)
    return tf.cumsum(tf.where(gives_nan, np.nan, 0.0), axis=1)


def _unstack(cell: Cell) -> list[Cell]:
    """Return the cells of a stack at any depth, or else the cell itself."""
    if type(cell) is not StackedCell:
        return [cell]
    return [part for inner in cell.cells for part in _unstack(inner)]


def _find_obstacle(cell: Cell) -> str | None:
    """Return what keeps a cell from being a native node, or None if nothing does."""
    if type(cell) is NARXCell:
        return "a closed NARX loop"
    if type(cell) not in _OPERATORS:
        return f"the cell {type(unwrap_cell(cell)).__name__}"
    if _checks.is_user_defined(cell.step) or _checks.is_user_defined(cell.project):
        return "a step of your own"
    if cell.layer_norm:
        return "layer normalisation in a cell"
    if type(cell) is LSTMCell and cell.proj_size:
        return "an LSTM with a projection"
    if cell.compute_dtype != "float32":
        return f"a cell in {cell.compute_dtype}"
    if None in _activation_names(cell):
        return "this activation"
    return None


def _activation_names(cell: Cell) -> list[str | None]:
    """Return the node's attribute `activations`, with None for a function that it lacks."""
    functions = [cell.activation]
    if type(cell) is not SRNCell:
        # An LSTM applies its activation twice, and a GRU once.
        functions = [cell.recurrent_activation] + functions * len(cell.state_size)
    return [_activation_name(function) for function in functions]


def _activation_name(function: object) -> str | None:
    for name, known in _ACTIVATIONS.items():
        if function is known:
            return name
    return None


def _onnx_weights(cell: Cell) -> Arrays:
    """Return a cell's weights as the node's inputs W, R and B."""
    gate_order = _OPERATORS[type(cell)].gate_order

    def reorder_gates(weight: np.ndarray) -> np.ndarray:
        gates = np.split(np.asarray(weight, np.float32), len(gate_order), axis=-1)
        return np.concatenate([gates[i] for i in gate_order], axis=-1)

    # ONNX has one bias for the input and one for the state. Only a GRU may have the second.
    biases = np.zeros((2, len(gate_order) * cell.units))
    if cell.use_bias:
        biases[: len(cell.bias.shape)] = cell.bias.numpy()
    kernel = reorder_gates(cell.kernel.numpy()).T[None]
    recurrent_kernel = reorder_gates(cell.recurrent_kernel.numpy()).T[None]
    return [kernel, recurrent_kernel, reorder_gates(biases).reshape(1, -1)]
