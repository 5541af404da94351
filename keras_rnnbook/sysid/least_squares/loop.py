"""Runs a small cell over any number of runs of any length, with one compiled program.

The runs are laid end to end, and the state is replaced where one begins. On a CPU such a loop over
a single batch element becomes one kernel, which is faster than a loop over a batch.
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

# XLA hands a product with a longer side to a library, which a single kernel cannot call.
_MAX_SIDE_IN_ONE_KERNEL = 256


class LoopChunk(NamedTuple):
    """The steps of one call of the compiled program. Its tensors are padded to the chunk size."""

    span: slice  # among the steps of all runs
    inputs: tf.Tensor
    starts_run: tf.Tensor  # whether a run begins at the step
    states: tf.Tensor  # before the step, with the state tensors side by side
    outputs: tf.Tensor

    @property
    def length(self) -> int:
        """The number of steps without the padding."""
        return self.span.stop - self.span.start

    def unpad(self, values: tf.Tensor) -> np.ndarray:
        """Return a value for each of its steps as a float64 array without the padding."""
        return np.asarray(values)[: self.length].astype(np.float64)


class CellLoop:
    """Runs a cell at any weights. It keeps nothing between calls, so threads may share it.

    Its methods take flat weights, initial states `(runs, size)` and inputs `(runs, time, inputs)`.
    """

    def __init__(self, cell: Cell, chunk_size: int = 1024) -> None:
        self._cell = cell
        self._chunk_size = chunk_size
        self._dtype = cell.compute_dtype
        self._program = compile_for_cpu(self._run_chunk)

    def chunks(
        self, weights: np.ndarray, initial_states: np.ndarray, inputs: np.ndarray
    ) -> Iterator[LoopChunk]:
        """Yield the steps of all runs, a chunk at a time."""
        run_length = inputs.shape[1]
        inputs = inputs.reshape(-1, inputs.shape[2])
        flat_weights = self.to_tensor(weights)
        carry = tf.zeros((1, initial_states.shape[1]), self._dtype)
        for first in range(0, len(inputs), self._chunk_size):
            span = slice(first, min(first + self._chunk_size, len(inputs)))
            # The last chunk is padded with copies of its last step.
            steps = np.arange(first, first + self._chunk_size).clip(max=span.stop - 1)
            chunk_inputs = self.to_tensor(inputs[steps])
            starts_run = tf.constant(steps % run_length == 0)
            run_states = self.to_tensor(initial_states[steps // run_length])
            length = tf.constant(span.stop - first)
            carry, (states, outputs) = self._program(
                flat_weights, carry, chunk_inputs, starts_run, run_states, length
            )
            yield LoopChunk(span, chunk_inputs, starts_run, states, outputs)

    def outputs(
        self, weights: np.ndarray, initial_states: np.ndarray, inputs: np.ndarray
    ) -> np.ndarray:
        """Return the outputs, `(runs, time, outputs)`."""
        chunks = self.chunks(weights, initial_states, inputs)
        outputs = np.concatenate([chunk.unpad(chunk.outputs) for chunk in chunks])
        return outputs.reshape(*inputs.shape[:2], -1)

    def states(
        self,
        weights: np.ndarray,
        initial_states: np.ndarray,
        inputs: np.ndarray,
        width: int | None = None,
    ) -> np.ndarray:
        """Return the states before each step and after the last, `(runs, time + 1, size)`.

        With `width`, only so many leading entries of each state are kept, to save memory.
        """
        inputs = np.pad(inputs, [(0, 0), (0, 1), (0, 0)])
        chunks = self.chunks(weights, initial_states, inputs)
        states = np.concatenate([chunk.unpad(chunk.states.numpy()[:, :width]) for chunk in chunks])
        return states.reshape(*inputs.shape[:2], -1)

    def to_tensor(self, x: np.ndarray) -> tf.Tensor:
        """Return an array as a tensor of the cell's dtype."""
        with np.errstate(over="ignore"):
            return tf.constant(x.astype(self._dtype))

    def _run_chunk(
        self,
        flat_weights: tf.Tensor,
        carry: tf.Tensor,
        inputs: tf.Tensor,
        starts_run: tf.Tensor,
        run_states: tf.Tensor,
        length: tf.Tensor,
    ) -> tuple[tf.Tensor, Tensors]:
        """Return the last state, and for each step the state before it and the output."""
        cell = self._cell
        weights = unflatten_weights(cell, flat_weights)

        def step(carry: tf.Tensor, step_values: Tensors) -> tuple[tf.Tensor, Tensors]:
            x, is_start, initial_state = step_values
            state = tf.where(is_start, initial_state, carry)
            next_state = cell.step(weights, x[None], tf.split(state, get_state_sizes(cell), axis=1))
            output = next_state[0]
            return tf.concat(next_state, axis=1), [state[0], output[0]]

        sequences = [inputs, starts_run, run_states]
        run = partial(scan, step, carry, sequences, [self._dtype] * 2, length=length)
        return _compat.as_one_kernel(run) if _fits_one_kernel(cell) else run()


def compile_for_cpu(body: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function, by XLA if that is supported. A GPU is slow at one small sequence."""
    function = _compat.function(body, jit_compile=_compat.xla_is_supported())

    def call(*arguments: tf.Tensor) -> Any:
        # Threads that came first together would each count as a trace, and TensorFlow would warn.
        lock = nullcontext() if function.experimental_get_tracing_count() else _compat.TRACING_LOCK
        with lock, tf.device("CPU"):
            return function(*arguments)

    return call


def get_flat_weights(cell: Cell) -> np.ndarray:
    """Return all the cell's weights as one float64 vector."""
    values = [variable.numpy().ravel() for variable in cell.weights]
    return np.concatenate(values).astype(np.float64)


def set_flat_weights(cell: Cell, flat_weights: np.ndarray) -> None:
    """Assign the cell's weights from one vector."""
    cell.set_weights([value.numpy() for value in unflatten_weights(cell, flat_weights).values])


def unflatten_weights(cell: Cell, flat_weights: np.ndarray | tf.Tensor) -> Weights:
    """Return one vector as the weights that the cell's `step` takes."""
    shapes = [tuple(variable.shape) for variable in cell.weights]
    vectors = tf.split(flat_weights, [math.prod(shape) for shape in shapes])
    values = [tf.reshape(vector, shape) for vector, shape in zip(vectors, shapes, strict=True)]
    return Weights(cell.weights, values, {})


def _fits_one_kernel(cell: Cell) -> bool:
    if not isinstance(cell, NARXCell):
        return False
    return all(max(variable.shape) <= _MAX_SIDE_IN_ONE_KERNEL for variable in cell.weights)
