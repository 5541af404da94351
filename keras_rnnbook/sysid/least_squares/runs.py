"""The normal equations of the free runs of a NARX or state-space cell, by RTRL.

Such a cell is a feed-forward network with a delay line, the *feedback line*, from its responses
back to its taps. So the network's derivatives are found for many steps at once, and only the
feedback line needs a loop over time.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Tensors
from keras_rnnbook.cells import NARXCell
from keras_rnnbook.cells.base import get_state_sizes
from keras_rnnbook.data.ridge import solve_ridge
from keras_rnnbook.ops import scan
from keras_rnnbook.sysid.least_squares.loop import CellLoop, compile_for_cpu, unflatten_weights
from keras_rnnbook.sysid.least_squares.solver import NormalEquations

_ASSUMED_CORRELATION_TIME = 30  # successive residuals that are taken to be worth one
_MAX_DERIVATIVES = 2**21  # that are held at a time, which sets the chunk size
_MIN_CHUNK_SIZE = 32
_MAX_TAPS_TO_SUM = 32  # Up to so many taps, a sum over them is faster than a matrix product.
# These keep the equations of an initial state solvable if its run has no targets or no error.
_RELATIVE_JITTER = 1e-9
_JITTER = 1e-12


class Runs(NamedTuple):
    """Free runs of one length with their targets, in scaled units."""

    state: np.ndarray  # (runs, size): each initial state, with the state tensors side by side
    u: np.ndarray  # (runs, time, inputs)
    y: np.ndarray  # (runs, time, outputs), NaN where it is not scored
    # With multiple shooting, the initial content of each run's feedback line is fitted too.
    multiple_shooting: bool = False

    @classmethod
    def concatenate(cls, groups: Sequence["Runs"], multiple_shooting: bool = False) -> Self:
        """Return the runs of all the groups."""
        state = np.concatenate([runs.state for runs in groups])
        u = np.concatenate([runs.u for runs in groups])
        y = np.concatenate([runs.y for runs in groups])
        return cls(state, u, y, multiple_shooting)

    def take(self, indices: np.ndarray) -> Self:
        """Return a copy of the runs with these indices."""
        return self._replace(state=self.state[indices], u=self.u[indices], y=self.y[indices])

    def shift_feedback(self, shift: np.ndarray) -> Self:
        """Return the runs with `shift` added to the feedback lines of their initial states."""
        leading = self.state.shape[1] - shift.shape[1]
        return self._replace(state=self.state + np.pad(shift, [(0, 0), (leading, 0)]))


class FreeRunProblem:
    """Evaluates a cell on `Runs` at any weights, without changing its variables."""

    def __init__(self, cell: NARXCell, max_chunk_size: int = 1024) -> None:
        self.cell = cell
        self.weight_count = cell.count_params()
        self._feedback = cell.delay_lines[1]
        self._response_count = cell.weights[-1].shape[-1]
        chunk_size = _MAX_DERIVATIVES // (self.weight_count * self._response_count)
        self.loop = CellLoop(cell, min(max(chunk_size, _MIN_CHUNK_SIZE), max_chunk_size))
        self._jacobian_program = compile_for_cpu(self._chunk_jacobian)

    def residuals(self, weights: np.ndarray, runs: Runs) -> np.ndarray:
        """Return `output - target` in the shape of the targets, and zero where there is none."""
        errors = self.loop.outputs(weights, runs.state, runs.u) - runs.y
        return np.where(np.isnan(runs.y), 0, errors)

    @np.errstate(all="ignore")  # An overflow shows in the result.
    def normal_equations(self, weights: np.ndarray, runs: Runs) -> NormalEquations:
        """Return the normal equations of the weights, with any fitted initial states eliminated."""
        run_count, run_length, output_count = runs.y.shape
        fitted_states = self._feedback.size if runs.multiple_shooting else 0
        unknowns = self.weight_count + fitted_states
        targets = runs.y.reshape(-1, output_count)
        flat_weights = self.loop.to_tensor(weights)
        # At the start of a run, the feedback line depends only on its own initial content.
        initial_influence = self.loop.to_tensor(
            np.eye(self._feedback.size, unknowns, self.weight_count)
        )

        # These sum products of the columns [weights, initial state, residual]. The products of
        # an initial state are summed over its own run alone.
        products = np.zeros((unknowns + 1, unknowns + 1))
        state_products = np.zeros((run_count, fitted_states, unknowns + 1))
        influence = initial_influence
        for chunk in self.loop.chunks(weights, runs.state, runs.u):
            influence, jacobian = self._jacobian_program(
                flat_weights,
                initial_influence,
                influence,
                chunk.inputs,
                chunk.starts_run,
                chunk.states,
                np.int32(chunk.length),
            )
            table = np.empty((chunk.length, output_count, unknowns + 1))
            table[..., :-1] = np.asarray(jacobian)[: chunk.length]
            table[..., -1] = chunk.unpad(chunk.outputs) - targets[chunk.span]
            table[np.isnan(targets[chunk.span])] = 0
            matrix = table.reshape(-1, unknowns + 1)
            products += matrix.T @ matrix
            if fitted_states:
                self._add_state_products(state_products, table, chunk.span, run_length)

        equations = NormalEquations(
            squared_error=products[-1, -1],
            samples=int(np.sum(~np.isnan(targets))),
            gradient=products[: self.weight_count, -1],
            curvature=products[: self.weight_count, : self.weight_count],
        )
        if fitted_states and np.isfinite(products).all():
            return _eliminate_states(equations, state_products, runs)
        return equations

    def _add_state_products(
        self, state_products: np.ndarray, table: np.ndarray, span: slice, run_length: int
    ) -> None:
        """Add a chunk's products to the sums of each run that overlaps it."""
        first_run = span.start // run_length
        last_run = (span.stop - 1) // run_length
        for run in range(first_run, last_run + 1):
            start = max(run * run_length - span.start, 0)
            stop = (run + 1) * run_length - span.start
            matrix = table[start:stop].reshape(-1, table.shape[-1])
            state_products[run] += matrix[:, self.weight_count : -1].T @ matrix

    def _chunk_jacobian(
        self,
        flat_weights: tf.Tensor,
        initial_influence: tf.Tensor,
        influence: tf.Tensor,
        inputs: tf.Tensor,
        starts_run: tf.Tensor,
        states: tf.Tensor,
        length: tf.Tensor,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the influence after a chunk, and the Jacobian of each step's outputs.

        The influence is the derivative of the feedback line by the unknowns.
        """
        cell = self.cell
        channels = self._feedback.channels
        taps = cell.taps(inputs, tf.split(states, get_state_sizes(cell), axis=1))
        fitted_states = influence.shape[1] - self.weight_count
        by_taps, by_unknowns = self._network_derivatives(flat_weights, taps, fitted_states)
        # The taps on the feedback line come last, and read these of its entries.
        entries = [(lag - 1) * channels + channel for lag, channel in self._feedback.taps]
        by_feedback = by_taps[:, :, taps.shape[1] - len(entries) :]
        has_few_taps = len(entries) <= _MAX_TAPS_TO_SUM

        def step(influence: tf.Tensor, step_values: Tensors) -> tuple[tf.Tensor, Tensors]:
            by_feedback, total, is_start = step_values
            influence = tf.where(is_start, initial_influence, influence)
            if has_few_taps:
                for tap, entry in enumerate(entries):
                    total += by_feedback[:, tap, None] * influence[entry]
            else:
                total += by_feedback @ tf.gather(influence, entries)
            pushed = tf.concat([total[-channels:], influence], 0)
            return pushed[: self._feedback.size], [total[: cell.units]]

        sequences = [by_feedback, by_unknowns, starts_run]
        run = partial(scan, step, influence, sequences, [influence.dtype], length=length)
        influence, (jacobian,) = _compat.as_one_kernel(run) if has_few_taps else run()
        return influence, jacobian

    def _network_derivatives(
        self, flat_weights: tf.Tensor, taps: tf.Tensor, fitted_states: int
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the derivatives of each step's responses by its taps, and by the unknowns.

        Both are `(time, responses, ...)`, and hold the taps fixed, so those by a state are zero.
        """
        cell = self.cell
        steps = taps.shape[0]
        leading_shape = steps, self._response_count
        weights = unflatten_weights(cell, flat_weights)

        # With a copy of the taps and the biases for each response, one backward pass is enough.
        repeated_taps = tf.repeat(taps, self._response_count, axis=0)
        values = []
        biases = []
        for value in weights.values:
            if value.shape.rank == 1:
                value = tf.tile(value[None], [repeated_taps.shape[0], 1])
                biases.append(value)
            values.append(value)
        responses = cell.respond(replace(weights, values=values), repeated_taps)
        selectors = tf.tile(tf.eye(self._response_count, dtype=taps.dtype), [steps, 1])
        gradients = tf.gradients(responses, [repeated_taps, *biases], selectors)
        by_taps, *by_biases = (tf.reshape(gradient, [*leading_shape, -1]) for gradient in gradients)

        def by_kernel(layer_inputs: tf.Tensor, by_bias: tf.Tensor) -> tf.Tensor:
            outer_product = layer_inputs[:, None, :, None] * by_bias[:, :, None]
            return tf.reshape(outer_product, [*leading_shape, -1])

        blocks = []
        layer_inputs = cell.activations(weights, taps)[:-1]
        for x, by_bias in zip(layer_inputs, by_biases, strict=True):
            blocks += [by_kernel(x, by_bias), by_bias]
        if cell.bypass_kernel is not None:
            blocks.append(by_kernel(taps, by_biases[-1]))
        blocks.append(tf.zeros((*leading_shape, fitted_states), taps.dtype))
        return by_taps, tf.concat(blocks, axis=2)


def _eliminate_states(
    equations: NormalEquations, state_products: np.ndarray, runs: Runs
) -> NormalEquations:
    """Return the equations of the weights alone, if each initial state follows them optimally.

    This is the Schur complement of the initial states. It changes `state_products`.
    """
    weight_count = len(equations.gradient)
    run_count, state_size, _ = state_products.shape
    # A state has about unit spread. One far outside that would lend its run a model of its own,
    # so the initial states have a decay too.
    state_decay = _ASSUMED_CORRELATION_TIME * equations.squared_error / max(equations.samples, 1)
    state_products[:, :, -1] += state_decay * runs.state[:, -state_size:]
    state_curvature = state_products[:, :, weight_count:-1]
    traces = np.trace(state_curvature, axis1=1, axis2=2)[:, None]
    penalty = state_decay + _RELATIVE_JITTER * traces + _JITTER
    shifts = -solve_ridge(state_curvature, state_products, penalty)
    coupling = state_products[:, :, :weight_count].reshape(-1, weight_count)
    complement = coupling.T @ shifts.reshape(run_count * state_size, -1)

    def move_states(step: np.ndarray, fraction: float) -> Runs:
        return runs.shift_feedback(shifts[:, :, :weight_count] @ step + fraction * shifts[:, :, -1])

    def state_penalty(moved: Runs) -> float:
        return state_decay * float(np.sum(moved.state[:, -state_size:] ** 2))

    return equations._replace(
        gradient=equations.gradient + complement[:, -1],
        curvature=equations.curvature + complement[:, :weight_count],
        move_states=move_states,
        state_penalty=state_penalty,
    )
