"""The normal equations of a causal regression model, from the RTRL sensitivities."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import ArrayLike, Arrays, Data, State, Tensors, Values
from keras_rnnbook.gradients import MEMORY_LIMIT, Block, ExactInfluence, PureModel
from keras_rnnbook.graph import Batch, Runner, match_names, reading
from keras_rnnbook.ops import masks, pad_to, scan, swap_batch_time

# The Jacobian is formed for this many samples, in so many rows, at a time.
_SAMPLES, _ROWS = 256, 4


class Observed(NamedTuple):
    batch: Batch  # with all outputs' targets side by side, as one
    state: Arrays


class Equations(NamedTuple):
    """With residuals `r = output - target`, and `J` their derivative by the weights."""

    squares: float  # rᵀr
    samples: int
    gradient: np.ndarray  # Jᵀr
    curvature: np.ndarray  # JᵀJ
    # If the runs' starts are fitted too: the data with those that suit a step of the weights, and
    # that have gone a share of the way to their own optimum.
    follow: Callable[[np.ndarray, float], Any] | None = None
    penalty: Callable[[Any], float] = lambda data: 0.0  # on those starts


class LeastSquares:
    """Evaluates a model at trial weights, given as one flat vector. It changes nothing."""

    def __init__(self, model: keras.Model) -> None:
        self.pure = pure = PureModel(model, "Levenberg–Marquardt", training=False)
        if not pure.at_input_rate:
            raise ValueError(
                "Levenberg–Marquardt needs an output for each input step, but this model has a "
                "stride or an unpadded window. Train it with `fit`."
            )
        self._runner = Runner(pure)
        self.size = sum(math.prod(variable.shape) for variable in pure.trainable)
        self._influence = ExactInfluence(pure, 1, MEMORY_LIMIT, all_weights=True)
        self._piece = _compat.function(self._run, jit_compile=pure.use_xla)
        self._many_rows = False

    def weights(self) -> np.ndarray:
        return np.concatenate([v.numpy().ravel() for v in self.pure.trainable]).astype(np.float64)

    def assign(self, weights: np.ndarray) -> None:
        for variable, value in zip(self.pure.trainable, self._unpack(weights), strict=True):
            variable.assign(value)

    def read(self, x: Data, y: Data, state: Mapping[str, ArrayLike] | None = None) -> Observed:
        model, graph, columns = self.pure, self.pure.graph, []
        batch = reading.read_finite_batch(model, x)
        last, (rows, steps) = self._runner.last_steps(batch), batch.mask.shape
        given = match_names(y, graph.output_names, "targets")
        for signal, own in zip(graph.outputs, given, strict=True):
            target = reading.read_target(
                model, replace(signal, dtype="float64"), own, "targets", batch, last
            )
            columns.append(target.reshape(rows, steps, -1))
        targets = np.concatenate(columns, axis=2)
        if np.isinf(targets).any() or np.isnan(targets).all():
            raise ValueError("Expected finite targets, or NaN for some that are missing.")
        start = reading.read_state(model, {} if state is None else state) or model.initial_state(
            rows
        )
        if start and len(start[0]) != rows:
            raise ValueError(f"Expected a state of {rows} rows. Received {len(start[0])}.")
        return Observed(
            batch._replace(targets=[targets]).repeat_over_time(), list(map(np.array, start))
        )

    def residuals(self, weights: np.ndarray, data: Observed) -> np.ndarray:
        """`output - target` in the shape of the targets, and zero where there is none."""
        result = np.empty(data.batch.targets[0].shape)
        for place, (piece,) in self._pieces(weights, data, False):
            result[place] = piece.numpy()[tuple(map(slice, result[place].shape))]
        return result

    def equations(self, weights: np.ndarray, data: Observed) -> Equations:
        total: Any = [0.0] * 4
        for _, sums in self._pieces(weights, data, True):
            total = [a + b.numpy() for a, b in zip(total, sums, strict=True)]
        return Equations(float(total[0]), int(total[1]), *total[2:])

    def _unpack(self, weights: np.ndarray) -> Tensors:
        variables = self.pure.trainable
        parts = np.split(weights, np.cumsum([math.prod(v.shape) for v in variables])[:-1])
        return [tf.cast(x.reshape(v.shape), v.dtype) for x, v in zip(parts, variables, strict=True)]

    def _pieces(self, weights: np.ndarray, data: Observed, jacobian: bool) -> Iterator[Any]:
        trial = dict(zip(map(id, self.pure.trainable), self._unpack(weights), strict=True))
        pairs = zip(self.pure.variables, self.pure.read_weights(), strict=True)
        values = [trial.get(id(variable), value) for variable, value in pairs]
        batch, steps = data.batch.mask.shape
        # XLA compiles each shape anew, so there are only a few.
        self._many_rows |= batch > 1 and steps > 1
        rows = _SAMPLES if steps == 1 else _ROWS if self._many_rows else 1
        span = _SAMPLES // rows
        for row in range(0, batch, rows):
            state = [pad_to(tf.constant(piece[row : row + rows]), rows, 0) for piece in data.state]
            influence = self._influence.zeros(rows) if jacobian else []
            for step in range(0, steps, span):
                piece = data.batch.padded_slice(row, rows, step, span).map(tf.constant)
                length = tf.constant(min(steps - step, span))
                state, influence, sums = self._piece(values, state, influence, piece, length)
                yield np.s_[row : row + rows, step : step + span], sums

    def _run(
        self, values: Values, state: State, influence: Tensors, piece: Batch, length: tf.Tensor
    ) -> tuple[State, Tensors, Tensors]:
        width = sum(spec.shape[1] for spec in self.pure.state_specs.values())

        def step(carry: tuple[State, Tensors], row: Batch) -> tuple[tuple[State, Tensors], Tensors]:
            (state, influence), targets = carry, row.targets[0]
            batch = Batch(row.inputs, row.masks).map(lambda x: x[:, None])
            computed = self.pure.apply(values, batch, state)
            outputs = [self._influence.concat_flat([y]) for y in computed.outputs]
            valid = [
                masks.select(None if m is None else m[:, 0], tf.ones_like(y, tf.bool))
                for y, m in zip(outputs, map(_compat.get_mask, computed.outputs), strict=True)
            ]
            scored = tf.concat(valid, axis=1) & ~tf.math.is_nan(targets)
            residuals = tf.cast(tf.concat(outputs, axis=1), tf.float64) - targets
            results = [masks.select(scored, residuals), tf.cast(scored, tf.float64)]
            if not influence:
                return (computed.state, []), results
            block = Block(values, state, batch, True)
            both = self._influence.step_jacobian(influence[0], block, lambda c: c.state + c.outputs)
            results.append(tf.cast(masks.select(scored, both[:, width:]), tf.float64))
            return (computed.state, [both[:, :width]]), results

        dtypes = [tf.float64] * (2 + len(influence))
        start, steps = (state, influence), piece.map(swap_batch_time)
        carry, (r, scored, *rows) = scan(step, start, steps, dtypes, length=length)
        if not rows:
            return *carry, [swap_batch_time(r)]
        r, j = tf.reshape(r, [-1]), tf.reshape(rows[0], [-1, self.size])
        products = [tf.linalg.matvec(j, r, transpose_a=True), tf.matmul(j, j, transpose_a=True)]
        return *carry, [tf.reduce_sum(r * r), tf.reduce_sum(scored), *products]
