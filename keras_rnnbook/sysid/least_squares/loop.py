"""Runs a small cell over any number of runs of any length, with one compiled program.

The runs are laid end to end, and the state is replaced where one begins. On a CPU such a loop over
one row becomes a single kernel, which is faster than a loop over a batch of small rows.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Tensors
from keras_rnnbook.cells import Cell, NARXCell
from keras_rnnbook.cells.base import get_state_sizes
from keras_rnnbook.ops import Weights, scan

# XLA hands a product with a longer side to a library, which one kernel cannot call.
_WIDEST = 256


class Piece(NamedTuple):
    """Successive steps. The tensors are padded to the loop's size."""

    span: slice  # among the steps of all runs
    inputs: tf.Tensor
    begins: tf.Tensor  # whether a run begins at the step
    states: tf.Tensor  # before the step, with all pieces side by side
    outputs: tf.Tensor

    @property
    def length(self) -> int:
        return self.span.stop - self.span.start

    def valid(self, steps: tf.Tensor) -> np.ndarray:
        return np.asarray(steps)[: self.length].astype(np.float64)


class Loop:
    """It keeps nothing between calls, so threads may share it."""

    def __init__(self, cell: Cell, size: int = 1024) -> None:
        self.cell, self.size, self.dtype = cell, size, cell.compute_dtype
        self._program = compiled(self._run)

    def pieces(self, weights: np.ndarray, state: np.ndarray, x: np.ndarray) -> Iterator[Piece]:
        """For flat `weights`, starts `(runs, size)` and inputs `(runs, steps, features)`."""
        steps, x = x.shape[1], x.reshape(-1, x.shape[2])
        values, carry = self.tensor(weights), tf.zeros((1, state.shape[1]), self.dtype)
        for first in range(0, len(x), self.size):
            span = slice(first, min(first + self.size, len(x)))
            places = np.arange(first, first + self.size).clip(max=span.stop - 1)
            inputs, begins = self.tensor(x[places]), tf.constant(places % steps == 0)
            starts, length = self.tensor(state[places // steps]), tf.constant(span.stop - first)
            carry, results = self._program(values, carry, inputs, begins, starts, length)
            yield Piece(span, inputs, begins, *results)

    def outputs(self, weights: np.ndarray, state: np.ndarray, x: np.ndarray) -> np.ndarray:
        """`(runs, steps, outputs)`."""
        found = [piece.valid(piece.outputs) for piece in self.pieces(weights, state, x)]
        return np.concatenate(found).reshape(*x.shape[:2], -1)

    def states(
        self, weights: np.ndarray, state: np.ndarray, x: np.ndarray, width: int | None = None
    ) -> np.ndarray:
        """`(runs, steps + 1, size)`: before each step, and after the last. Or its first columns."""
        x = np.pad(x, [(0, 0), (0, 1), (0, 0)])
        found = [
            piece.valid(piece.states.numpy()[:, :width]) for piece in self.pieces(weights, state, x)
        ]
        return np.concatenate(found).reshape(*x.shape[:2], -1)

    def tensor(self, x: np.ndarray) -> tf.Tensor:
        with np.errstate(over="ignore"):
            return tf.constant(x.astype(self.dtype))

    def _run(
        self,
        values: tf.Tensor,
        carry: tf.Tensor,
        inputs: tf.Tensor,
        begins: tf.Tensor,
        starts: tf.Tensor,
        length: tf.Tensor,
    ) -> tuple[tf.Tensor, Tensors]:
        cell, weights = self.cell, unflatten(self.cell, values)

        def step(carry: tf.Tensor, row: Tensors) -> tuple[tf.Tensor, Tensors]:
            x, begins, start = row
            before = tf.where(begins, start, carry)
            after = cell.step(weights, x[None], tf.split(before, get_state_sizes(cell), axis=1))
            return tf.concat(after, axis=1), [before[0], after[0][0]]

        run = partial(scan, step, carry, [inputs, begins, starts], [self.dtype] * 2, length=length)
        light = isinstance(cell, NARXCell) and all(max(v.shape) <= _WIDEST for v in cell.weights)
        return _compat.as_one_kernel(run) if light else run()


def compiled(body: Callable[..., Any]) -> Callable[..., Any]:
    """By XLA if it is supported, and for the CPU: a GPU is slow at one small row."""
    function = _compat.function(body, jit_compile=_compat.xla_is_supported())

    def call(*arguments: tf.Tensor) -> Any:
        # Threads that came first together would each count as a trace, and TensorFlow would warn.
        turn = nullcontext() if function.experimental_get_tracing_count() else _compat.TRACING_LOCK
        with turn, tf.device("CPU"):
            return function(*arguments)

    return call


def flatten(cell: Cell) -> np.ndarray:
    return np.concatenate([v.numpy().ravel() for v in cell.weights]).astype(np.float64)


def unflatten(cell: Cell, values: np.ndarray | tf.Tensor) -> Weights:
    shapes = [tuple(v.shape) for v in cell.weights]
    parts = tf.split(values, list(map(math.prod, shapes)))
    return Weights(cell.weights, list(map(tf.reshape, parts, shapes)), {})


def assign(cell: Cell, values: np.ndarray) -> None:
    cell.set_weights([x.numpy() for x in unflatten(cell, values).values])
