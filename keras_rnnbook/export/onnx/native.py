"""ONNX's own RNN, LSTM and GRU operators.

While the model is traced, each such layer emits one placeholder operation. tf2onnx converts the
rest of the graph, and hands the placeholders back to be turned into nodes.
"""

from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks
from keras_rnnbook._types import Arrays, State
from keras_rnnbook.cells import Cell, GRUCell, LSTMCell, NARXCell, SRNCell, StackedCell
from keras_rnnbook.cells.base import output_state_index
from keras_rnnbook.cells.keras_adapter import unwrap_cell
from keras_rnnbook.engines import UnrollInputs, UnrollPolicy, UnrollResult, unrolls
from keras_rnnbook.layers.streamable import StreamResult
from keras_rnnbook.ops import masks, swap_batch_time

PLACEHOLDER = "PyFunc"
# Each operator, and the places of its gates in Keras's order: ONNX has `iofc` and `zrh`.
_OPERATORS = {SRNCell: ("RNN", [0]), LSTMCell: ("LSTM", [0, 3, 1, 2]), GRUCell: ("GRU", [0, 1, 2])}
_ACTIVATIONS = [(keras.activations.get(name.lower()), name) for name in ("Tanh", "Sigmoid", "Relu")]
# ONNX Runtime's RNN node works value by value, so a Loop overtakes it at about this many a step.
_SLOW_FROM = 512
_WIDE = 16  # units, with which the largest batch that an export is checked on reaches the Loop
_WITHOUT_LOOP = {
    unrolls.single_step_unroll: "matrix products, one step a call",
    unrolls.convolution_unroll: "convolution, no loop",
}


class NativeNodes(UnrollPolicy):
    """The engine of an ONNX export."""

    def __init__(self) -> None:
        super().__init__(portable=True)
        self.outcomes: dict[Cell, str] = {}  # what became of each
        self._cells: dict[str, tuple[Cell, Arrays]] = {}

    def select_unroll(self, job: UnrollInputs) -> unrolls.UnrollFn:
        way, parts, cell = super().select_unroll(job), _parts(job.cell), unwrap_cell(job.cell)
        if way in _WITHOUT_LOOP:
            self.outcomes[cell] = _WITHOUT_LOOP[way]
        elif reason := next(filter(None, map(_obstacle, parts)), None):
            self.outcomes[cell] = f"Loop: ONNX Runtime has no node for {reason}"
        else:
            self.outcomes[cell] = ", ".join(f"{_OPERATORS[type(c)][0]} node" for c in parts)
            node = partial(unrolls.packed_unroll, kernel=partial(self._emit, parts, job.state))
            if all(type(c) is SRNCell and c.units >= _WIDE for c in parts):
                rows = max(_SLOW_FROM // max(c.units for c in parts), 1)
                self.outcomes[cell] += f"; a Loop for more than {rows} row(s), where it is faster"
                return partial(_by_batch_size, rows, node, way)
            return node
        return way

    def _emit(
        self, parts: list[Cell], state: State, x: tf.Tensor, lengths: tf.Tensor
    ) -> StreamResult:
        # ONNX Runtime dies of an empty batch, and before 1.26 of a row without steps.
        rows, valid, poison = tf.shape(x)[:1], lengths > 0, _poison(x, state)
        extra = tf.maximum(1 - rows, 0)
        margins = extra * tf.constant([[0, 0], [0, 1], [0, 0]])

        def padded(x: tf.Tensor) -> tf.Tensor:
            return tf.pad(x, margins)

        x, after = (
            padded(swap_batch_time(x)),
            list[tf.Tensor](),
        )  # It takes time-major sequences only.
        lengths = tf.maximum(tf.pad(lengths, margins[1:2]), 1)
        for cell in parts:
            own = state[len(after) : len(after) + len(cell.state_size)]
            token = f"rnnbook_{len(self._cells)}"
            with tf.init_scope():
                self._cells[token] = cell, _weights(cell)
            given = [x, lengths, *(padded(tf.expand_dims(piece, 0)) for piece in own)]
            dtypes = [tf.float32] * (1 + len(own))
            y, *final = tf.raw_ops.PyFunc(input=given, token=token, Tout=dtypes)
            x = tf.squeeze(tf.ensure_shape(y, [None, 1, None, cell.units]), 1)
            after += [tf.squeeze(tf.ensure_shape(s, [1, None, cell.units]), 0) for s in final]

        def unpadded(y: tf.Tensor) -> tf.Tensor:
            return tf.ensure_shape(tf.strided_slice(y, [0], rows), y.shape)

        after = [unpadded(piece) + tf.reduce_sum(poison, axis=1) for piece in after]
        return unpadded(swap_batch_time(x)) + poison, masks.select_state(valid, after, state)

    def convert(self, graph: Any, node: Any, name: str, _: object) -> None:
        """tf2onnx's handler for a placeholder."""
        from tf2onnx.utils import make_name

        token = node.get_attr_value("token").decode()
        if token not in self._cells:
            raise ValueError(f"'{name}' runs Python code")
        cell, weights = self._cells[token]
        operator, _ = _OPERATORS[type(cell)]
        x, *rest = node.input
        constants = [graph.make_const(make_name(name), w).output[0] for w in weights]
        attributes = {"hidden_size": cell.units, "activations": _activations(cell)}
        if operator == "GRU":
            attributes["linear_before_reset"] = int(cell.reset_after)
        shapes = [[-1, 1, -1, cell.units]] + [[1, -1, cell.units]] * (len(node.output) - 1)
        results = {"outputs": list(node.output), "shapes": shapes, "dtypes": node.output_dtypes}
        graph.remove_node(name)
        graph.make_node(operator, [x, *constants, *rest], attributes, name=name, **results)


def _by_batch_size(
    rows: int, few: unrolls.UnrollFn, many: unrolls.UnrollFn, job: UnrollInputs
) -> UnrollResult:
    def branch(way: unrolls.UnrollFn) -> StreamResult:
        outputs, _, state = way(job._replace(return_sequences=True))
        return outputs, state  # tf2onnx loses a tensor that a branch returns twice.

    large = (tf.shape(job.x)[0] > rows) & (tf.shape(job.x)[1] > 0)
    outputs, state = tf.cond(large, partial(branch, many), partial(branch, few))
    return UnrollResult(outputs, state[output_state_index(job.cell) or 0], state)


def _poison(x: tf.Tensor, state: State) -> tf.Tensor:
    """`(batch, time, 1)`: zero, and NaN from where Keras has NaN, which the nodes would clip.

    That is from a NaN, or from two infinities in a step, which cancel in some gate.
    """
    # A sum of magnitudes may overflow, but only a NaN makes it NaN.
    sizes, start = abs(x), tf.reduce_sum(abs(tf.concat(state, 1)), axis=1, keepdims=True)
    total = tf.reduce_sum(sizes, axis=2, keepdims=True) + tf.expand_dims(start, 1)
    infinities = tf.reduce_sum(tf.cast(sizes == np.inf, x.dtype), axis=2, keepdims=True)
    return tf.cumsum(tf.where(tf.math.is_nan(total) | (infinities > 1), np.nan, 0.0), axis=1)


def _parts(cell: Cell) -> list[Cell]:
    stacked = type(cell) is StackedCell
    return [part for inner in cell.cells for part in _parts(inner)] if stacked else [cell]


def _obstacle(cell: Cell) -> str | None:
    if type(cell) is NARXCell:
        return "a closed NARX loop"
    if type(cell) not in _OPERATORS:
        return f"the cell {type(unwrap_cell(cell)).__name__}"
    if _checks.is_user_defined(cell.step) or _checks.is_user_defined(cell.project):
        return "a step of your own"
    if cell.layer_norm:
        return "layer normalisation in a cell"
    if cell.compute_dtype != "float32":
        return f"a cell in {cell.compute_dtype}"
    return "this activation" if None in _activations(cell) else None


def _activations(cell: Cell) -> list[str | None]:
    functions = [cell.activation]
    if type(cell) is not SRNCell:
        functions = [cell.recurrent_activation] + functions * len(cell.state_size)
    return [next((name for own, name in _ACTIVATIONS if f is own), None) for f in functions]


def _weights(cell: Cell) -> Arrays:
    """ONNX's W, R and B."""
    _, order = _OPERATORS[type(cell)]

    def reordered(weight: np.ndarray) -> np.ndarray:
        gates = np.split(np.asarray(weight, np.float32), len(order), axis=-1)
        return np.concatenate([gates[i] for i in order], axis=-1)

    bias = np.zeros((2, len(order) * cell.units))
    if cell.use_bias:
        bias[: len(cell.bias.shape)] = cell.bias.numpy()
    kernels = [reordered(kernel.numpy()).T[None] for kernel in (cell.kernel, cell.recurrent_kernel)]
    return [*kernels, reordered(bias).reshape(1, -1)]
