"""The normal equations of any causal regression model, with its Jacobian from RTRL."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import ArrayLike, Arrays, Data, State, Tensors, Values
from keras_rnnbook.gradients import MEMORY_LIMIT, Block, ExactInfluence, PureModel
from keras_rnnbook.graph import Batch, match_names, reading, states
from keras_rnnbook.ops import masks, pad_to, scan, swap_batch_time
from keras_rnnbook.sysid.least_squares.solver import NormalEquations

# The Jacobian is formed for one tile of the data at a time. A tile has so many samples, which
# come from so many batch elements unless the batch or the sequences have length one.
_TILE_SAMPLES = 256
_TILE_BATCH_SIZE = 4


class RegressionData(NamedTuple):
    """Inputs with their targets, and the state from which each batch element starts."""

    batch: Batch  # with the targets of all outputs side by side, as one
    initial_state: Arrays


class CausalModelProblem:
    """Evaluates a Keras model at any flat vector of weights, without changing its variables."""

    def __init__(self, model: keras.Model) -> None:
        self.model = PureModel(model, "Levenberg–Marquardt", training=False)
        if not self.model.at_input_rate:
            raise ValueError(
                "Levenberg–Marquardt needs an output for each input step, but this model has a "
                "stride or an unpadded window. Train it with `fit`."
            )
        self.weight_count = sum(math.prod(variable.shape) for variable in self.model.trainable)
        self.model.require_one_phase()
        self._influence = ExactInfluence(self.model, 1, MEMORY_LIMIT, all_weights=True)
        self._program = _compat.function(self._run_tile, jit_compile=self.model.use_xla)

    def get_weights(self) -> np.ndarray:
        """Return the model's trainable weights as one float64 vector."""
        values = [variable.numpy().ravel() for variable in self.model.trainable]
        return np.concatenate(values).astype(np.float64)

    def set_weights(self, weights: np.ndarray) -> None:
        """Assign the model's trainable weights from one vector."""
        for variable, value in zip(self.model.trainable, self._unflatten(weights), strict=True):
            variable.assign(value)

    def read_data(
        self, x: Data, y: Data, state: Mapping[str, ArrayLike] | None = None
    ) -> RegressionData:
        """Check and convert the user's inputs, targets and initial state."""
        batch = reading.read_finite_batch(self.model, x)
        batch_size = batch.mask.shape[0]
        targets = self._read_targets(y, batch)
        initial_state = states.read_state(self.model, {} if state is None else state)
        initial_state = initial_state or self.model.initial_state(batch_size)
        if initial_state and len(initial_state[0]) != batch_size:
            raise ValueError(
                f"Expected a state of {batch_size} batch elements. "
                f"Received {len(initial_state[0])}."
            )
        batch = batch._replace(targets=[targets]).repeat_over_time()
        return RegressionData(batch, [np.array(tensor) for tensor in initial_state])

    def residuals(self, weights: np.ndarray, data: RegressionData) -> np.ndarray:
        """Return `output - target` in the shape of the targets, and zero where there is none."""
        residuals = np.empty(data.batch.targets[0].shape)
        for position, (padded,) in self._run_tiles(weights, data, with_jacobian=False):
            batch_size, steps, _ = residuals[position].shape
            residuals[position] = padded.numpy()[:batch_size, :steps]
        return residuals

    def normal_equations(self, weights: np.ndarray, data: RegressionData) -> NormalEquations:
        """Return the normal equations, summed over all tiles."""
        squared_error = 0.0
        samples = 0
        gradient = np.zeros(self.weight_count)
        curvature = np.zeros((self.weight_count, self.weight_count))
        for _, sums in self._run_tiles(weights, data, with_jacobian=True):
            tile_error, tile_samples, tile_gradient, tile_curvature = sums
            squared_error += float(tile_error)
            samples += int(tile_samples)
            gradient += tile_gradient.numpy()
            curvature += tile_curvature.numpy()
        return NormalEquations(squared_error, samples, gradient, curvature)

    def _read_targets(self, y: Data, batch: Batch) -> np.ndarray:
        """Return the targets of all outputs side by side, `(batch, time, targets)`."""
        graph = self.model.graph
        last_steps = reading.find_last_steps(self.model, batch)
        given = match_names(y, graph.output_names, "targets")
        arrays = []
        for output, values in zip(graph.outputs, given, strict=True):
            signal = replace(output, dtype="float64")
            target = reading.read_target(self.model, signal, values, "targets", batch, last_steps)
            arrays.append(target.reshape(*batch.mask.shape, -1))
        targets = np.concatenate(arrays, axis=2)
        if np.isinf(targets).any() or np.isnan(targets).all():
            raise ValueError("Expected finite targets, or NaN for some that are missing.")
        return targets

    def _unflatten(self, weights: np.ndarray) -> Tensors:
        """Return a tensor for each trainable variable."""
        variables = self.model.trainable
        boundaries = np.cumsum([math.prod(variable.shape) for variable in variables])[:-1]
        pairs = zip(np.split(weights, boundaries), variables, strict=True)
        return [tf.cast(flat.reshape(variable.shape), variable.dtype) for flat, variable in pairs]

    def _run_tiles(
        self, weights: np.ndarray, data: RegressionData, with_jacobian: bool
    ) -> Iterator[tuple[tuple[slice, slice], Tensors]]:
        """Yield the position of each tile in `(batch, time)`, and what `_run_tile` finds there."""
        replaced = dict(zip(map(id, self.model.trainable), self._unflatten(weights), strict=True))
        pairs = zip(self.model.variables, self.model.read_weights(), strict=True)
        values = [replaced.get(id(variable), value) for variable, value in pairs]
        batch_size, steps = data.batch.mask.shape
        tile_size, tile_steps = _tile_shape(batch_size, steps)
        for first in range(0, batch_size, tile_size):
            elements = slice(first, first + tile_size)
            state = [pad_to(tf.constant(x[elements]), tile_size, 0) for x in data.initial_state]
            influence = self._influence.zeros(tile_size) if with_jacobian else []
            for step in range(0, steps, tile_steps):
                tile = data.batch.padded_slice(first, tile_size, step, tile_steps).map(tf.constant)
                length = tf.constant(min(steps - step, tile_steps))
                state, influence, results = self._program(values, state, influence, tile, length)
                yield (elements, slice(step, step + tile_steps)), results

    def _run_tile(
        self, values: Values, state: State, influence: Tensors, tile: Batch, length: tf.Tensor
    ) -> tuple[State, Tensors, Tensors]:
        """Return the state and the influence after a tile, and its results.

        Those are the four sums of the normal equations if there is an influence. Otherwise they
        are only the residuals.
        """

        def step(carry: tuple[State, Tensors], frame: Batch) -> tuple[tuple, Tensors]:
            state, influence = carry
            return self._run_step(values, state, influence, frame)

        dtypes = [tf.float64] * (2 + len(influence))
        frames = tile.map(swap_batch_time)
        (state, influence), results = scan(step, (state, influence), frames, dtypes, length=length)
        if not influence:
            return state, influence, [swap_batch_time(results[0])]
        residuals, is_scored, jacobian = results
        residuals = tf.reshape(residuals, [-1])
        jacobian = tf.reshape(jacobian, [-1, self.weight_count])
        sums = [
            tf.reduce_sum(residuals * residuals),
            tf.reduce_sum(is_scored),
            tf.linalg.matvec(jacobian, residuals, transpose_a=True),
            tf.matmul(jacobian, jacobian, transpose_a=True),
        ]
        return state, influence, sums

    def _run_step(
        self, values: Values, state: State, influence: Tensors, frame: Batch
    ) -> tuple[tuple[State, Tensors], Tensors]:
        """Return the carry after one time step, and its residuals, target flags and Jacobian."""
        targets = frame.targets[0]
        batch = Batch(frame.inputs, frame.masks).map(lambda x: x[:, None])
        result = self.model.apply(values, batch, state)
        outputs = []
        is_valid = []
        for output in result.outputs:
            mask = _compat.get_mask(output)
            step_mask = None if mask is None else mask[:, 0]
            outputs.append(self._influence.concat_flat([output]))
            is_valid.append(masks.select(step_mask, tf.ones_like(outputs[-1], tf.bool)))
        is_scored = tf.concat(is_valid, axis=1) & ~tf.math.is_nan(targets)
        errors = tf.cast(tf.concat(outputs, axis=1), tf.float64) - targets
        results = [masks.select(is_scored, errors), tf.cast(is_scored, tf.float64)]
        if not influence:
            return (result.state, []), results

        block = Block(values, state, batch, True)
        jacobian = self._influence.step_jacobian(
            influence[0], block, lambda computed: computed.state + computed.outputs
        )
        state_size = sum(spec.shape[1] for spec in self.model.state_specs.values())
        results.append(tf.cast(masks.select(is_scored, jacobian[:, state_size:]), tf.float64))
        return (result.state, [jacobian[:, :state_size]]), results


def _tile_shape(batch_size: int, steps: int) -> tuple[int, int]:
    """Return a tile's batch size and length. XLA compiles each shape anew, so there are few."""
    if steps == 1:
        return _TILE_SAMPLES, 1
    if batch_size == 1:
        return 1, _TILE_SAMPLES
    return _TILE_BATCH_SIZE, _TILE_SAMPLES // _TILE_BATCH_SIZE
