"""ONNX's own RNN, LSTM and GRU operators.

While the model is traced, each such layer emits one placeholder operation. tf2onnx converts the
rest of the graph, and hands the placeholders back to be turned into nodes.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from keras_rnnbook import cells
from keras_rnnbook.layers.rnn import RNN
from keras_rnnbook.ops import masks
from keras_rnnbook.ops.modes import Sweep
from keras_rnnbook.ops.tensors import Tensors, swap
from keras_rnnbook.ops.weights import Weights

PLACEHOLDER = "PyFunc"
# Each operator, and the places of its gates in Keras's order: ONNX has `iofc` and `zrh`.
_OPERATORS = {
    cells.SRNCell: ("RNN", [0]),
    cells.LSTMCell: ("LSTM", [0, 3, 1, 2]),
    cells.GRUCell: ("GRU", [0, 1, 2]),
}
_ACTIVATIONS = {"tanh": "Tanh", "sigmoid": "Sigmoid", "relu": "Relu"}


class NativeNodes:
    """
    Attributes:
        outcomes: What became of each layer, by its id.
    """

    def __init__(self) -> None:
        self.outcomes: dict[int, str] = {}
        self._cells: dict[str, Any] = {}

    def lower(self, layer: RNN, x: tf.Tensor) -> Sweep | None:
        parts = _parts(layer.cell)
        reason = next(filter(None, map(_obstacle, parts)), None)
        if x.shape[1] == 1:
            self.outcomes[id(layer)] = "matrix products, one step a call"
        elif layer.cell._sweep(x.shape[-1]):
            self.outcomes[id(layer)] = "convolution, no loop"
        elif reason:
            self.outcomes[id(layer)] = f"Loop: ONNX Runtime has no node for {reason}"
        else:
            self.outcomes[id(layer)] = ", ".join(f"{_OPERATORS[type(c)][0]} node" for c in parts)
            return lambda *arguments: self._sweep(parts, *arguments)
        return None

    def _sweep(
        self, parts: list[Any], weights: Weights, x: tf.Tensor, state: Tensors, lengths: tf.Tensor
    ) -> tuple[tf.Tensor, Tensors]:
        after: Tensors = []
        x = swap(x)  # ONNX Runtime takes time-major sequences only.
        for cell in parts:
            own = state[len(after) : len(after) + len(cell.state_size)]
            token = f"rnnbook_{len(self._cells)}"
            with tf.init_scope():
                self._cells[token] = cell, _weights(cell)
            y, *final = tf.raw_ops.PyFunc(
                input=[x, lengths, *(tf.expand_dims(piece, 0) for piece in own)],
                token=token,
                Tout=[tf.float32] * (1 + len(own)),
            )
            x = tf.squeeze(tf.ensure_shape(y, [None, 1, None, cell.units]), 1)
            after += [tf.squeeze(tf.ensure_shape(s, [1, None, cell.units]), 0) for s in final]
        # ONNX Runtime gives a row of length 0 a zero state, not its initial one.
        return swap(x), masks.select_state(lengths > 0, after, state)

    def convert(self, graph: Any, node: Any, name: str, _: Any) -> None:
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
        outputs, dtypes = list(node.output), node.output_dtypes
        shapes = [[-1, 1, -1, cell.units]] + [[1, -1, cell.units]] * (len(outputs) - 1)
        graph.remove_node(name)
        graph.make_node(
            operator,
            [x, *constants, *rest],
            attributes,
            name=name,
            outputs=outputs,
            shapes=shapes,
            dtypes=dtypes,
        )


def _parts(cell: cells.Cell) -> list[Any]:
    stacked = type(cell) is cells.StackedCell
    return [part for inner in cell.cells for part in _parts(inner)] if stacked else [cell]


def _obstacle(cell: Any) -> str | None:
    if type(cell) is cells.NARXCell:
        return "a closed NARX loop"
    if type(cell) not in _OPERATORS:
        return f"the cell {type(cell).__name__}"
    if cell.layer_norm:
        return "layer normalisation in a cell"
    if cell.compute_dtype != "float32":
        return f"a cell in {cell.compute_dtype}"
    return "this activation" if None in _activations(cell) else None


def _activations(cell: Any) -> list[str | None]:
    functions = [cell.activation]
    if type(cell) is not cells.SRNCell:
        functions = [cell.recurrent_activation] + functions * len(cell.state_size)
    stock = [f.__name__ if f.__module__.startswith("keras.") else "" for f in functions]
    return [_ACTIVATIONS.get(name) for name in stock]


def _weights(cell: Any) -> list[np.ndarray]:
    """ONNX's W, R and B."""
    _, order = _OPERATORS[type(cell)]

    def reordered(weight: Any) -> np.ndarray:
        gates = np.split(np.asarray(weight, np.float32), len(order), axis=-1)
        return np.concatenate([gates[i] for i in order], axis=-1)

    bias = np.zeros((2, cell._gates * cell.units))
    if cell.use_bias:
        bias[: len(cell.bias.shape)] = cell.bias.numpy()
    kernels = [reordered(kernel.numpy()).T[None] for kernel in (cell.kernel, cell.recurrent_kernel)]
    return [*kernels, reordered(bias).reshape(1, -1)]
