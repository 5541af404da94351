"""The normal equations of a causal regression model, from the RTRL sensitivities."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _keras
from keras_rnnbook.ops import masks, modes
from keras_rnnbook.ops.scan import scan
from keras_rnnbook.ops.tensors import Tensors, apply, swap
from keras_rnnbook.streaming import chunks
from keras_rnnbook.streaming.graph import arrange
from keras_rnnbook.training.methods import MEMORY_LIMIT
from keras_rnnbook.training.pure import PureForm
from keras_rnnbook.training.rtrl import ExactInfluence

# The Jacobian is formed for this many samples, in so many rows, at a time.
_SAMPLES, _ROWS = 256, 4


class Data(NamedTuple):
    inputs: list[np.ndarray]  # each with a time axis
    mask: np.ndarray  # (batch, time)
    targets: np.ndarray  # (batch, time, all outputs), NaN where there is none
    state: list[np.ndarray]


class Equations(NamedTuple):
    """With residuals `r = output - target`, and `J` their derivative by the weights."""

    squares: float  # rᵀr
    samples: int
    gradient: np.ndarray  # Jᵀr
    curvature: np.ndarray  # JᵀJ


class LeastSquares:
    """Evaluates a model at trial weights, given as one flat vector. It changes nothing."""

    def __init__(self, model: keras.Model) -> None:
        self.pure = pure = PureForm(model, "Levenberg–Marquardt", training=False)
        pure.form.require_one_phase(pure.purpose)
        self.size = sum(math.prod(variable.shape) for variable in pure.trainable)
        self._influence = ExactInfluence(pure, 1, MEMORY_LIMIT, every_weight=True)
        self._piece = modes.function(self._run, jit_compile=pure.xla)
        self._many_rows = False

    def weights(self) -> np.ndarray:
        return np.concatenate([v.numpy().ravel() for v in self.pure.trainable]).astype(np.float64)

    def assign(self, weights: np.ndarray) -> None:
        for variable, value in zip(self.pure.trainable, self._unpack(weights), strict=True):
            variable.assign(value)

    def read(self, x: Any, y: Any, state: Mapping[str, Any] | None = None) -> Data:
        form, graph = self.pure.form, self.pure.form.graph
        inputs, mask = chunks.read_finite_chunk(form, x, None, None)
        batch, steps = mask.shape
        columns = []
        for signal, given in zip(
            graph.outputs, arrange(y, graph.output_names, "targets"), strict=True
        ):
            leading = (batch, steps) if signal in form.clocks else (batch,)
            shape = (*leading, *signal.shape[len(leading) :])
            given = chunks.as_array(given, "targets", shape, np.float64)
            given = given.reshape(batch, steps if signal in form.clocks else 1, -1)
            # An output without a time axis is scored at the last step.
            before = [(0, 0), (steps - given.shape[1], 0), (0, 0)]
            columns.append(np.pad(given, before, constant_values=np.nan))
        targets = np.concatenate(columns, axis=2)
        if np.isinf(targets).any() or np.isnan(targets).all():
            raise ValueError("Expected finite targets, or NaN for some that are missing.")
        start = form.zeros(batch) if state is None else chunks.read_state(form, state)
        if start and len(start[0]) != batch:
            raise ValueError(f"Expected a state of {batch} rows. Received {len(start[0])}.")
        return Data(
            chunks.along_time(form, inputs, steps), mask, targets, list(map(np.array, start))
        )

    def residuals(self, weights: np.ndarray, data: Data) -> np.ndarray:
        """`output - target` in the shape of the targets, and zero where there is none."""
        result = np.empty(data.targets.shape)
        for place, (piece,) in self._pieces(weights, data, False):
            result[place] = piece.numpy()[tuple(map(slice, result[place].shape))]
        return result

    def equations(self, weights: np.ndarray, data: Data) -> Equations:
        total: Any = [0.0] * 4
        for _, sums in self._pieces(weights, data, True):
            total = [a + b.numpy() for a, b in zip(total, sums, strict=True)]
        return Equations(float(total[0]), int(total[1]), *total[2:])

    def _unpack(self, weights: np.ndarray) -> Tensors:
        variables = self.pure.trainable
        parts = np.split(weights, np.cumsum([math.prod(v.shape) for v in variables])[:-1])
        return [tf.cast(x.reshape(v.shape), v.dtype) for x, v in zip(parts, variables, strict=True)]

    def _pieces(self, weights: np.ndarray, data: Data, jacobian: bool) -> Iterator[Any]:
        trial = dict(zip(map(id, self.pure.trainable), self._unpack(weights), strict=True))
        pairs = zip(self.pure.variables, self.pure.values(), strict=True)
        values = [trial.get(id(variable), value) for variable, value in pairs]
        batch, steps = data.mask.shape
        # XLA compiles each shape anew, so there are only a few.
        self._many_rows |= batch > 1 and steps > 1
        rows = _SAMPLES if steps == 1 else _ROWS if self._many_rows else 1
        span = _SAMPLES // rows

        def cut(x: np.ndarray, blank: float, *at: tuple[int, int]) -> tf.Tensor:
            part = x[tuple(slice(start, start + size) for start, size in at)]
            piece = np.full((*(size for _, size in at), *x.shape[len(at) :]), blank, x.dtype)
            piece[tuple(map(slice, part.shape))] = part
            return tf.constant(piece)

        for row in range(0, batch, rows):
            state = [cut(piece, 0, (row, rows)) for piece in data.state]
            influence = self._influence.zeros(rows) if jacobian else []
            for step in range(0, steps, span):
                at = (row, rows), (step, span)
                inputs = [cut(x, 0, *at) for x in data.inputs]
                piece = inputs, cut(data.mask, False, *at), cut(data.targets, np.nan, *at)
                length = tf.constant(min(steps - step, span))
                state, influence, sums = self._piece(values, state, influence, piece, length)
                yield np.s_[row : row + rows, step : step + span], sums

    def _run(
        self, values: Tensors, state: Tensors, influence: Tensors, piece: Any, length: tf.Tensor
    ) -> Any:
        width = sum(spec.shape[1] for spec in self.pure.form.state.values())

        def step(carry: Any, row: Any) -> Any:
            (state, influence), (inputs, mask, targets) = carry, row
            feed = self.pure.form.feed([x[:, None] for x in inputs], mask[:, None])
            chunk = self.pure(values, feed, state)
            outputs = [self._influence.join([y]) for y in chunk.outputs]
            valid = [
                masks.select(None if m is None else m[:, 0], tf.ones_like(y, tf.bool))
                for y, m in zip(outputs, map(_keras.get_mask, chunk.outputs), strict=True)
            ]
            due = tf.concat(valid, axis=1) & ~tf.math.is_nan(targets)
            residuals = tf.cast(tf.concat(outputs, axis=1), tf.float64) - targets
            results = [masks.select(due, residuals), tf.cast(due, tf.float64)]
            if not influence:
                return (chunk.state, []), results
            both = self._influence.step(
                influence[0], values, state, feed, lambda c: c.state + c.outputs
            )
            results.append(tf.cast(masks.select(due, both[:, width:]), tf.float64))
            return (chunk.state, [both[:, :width]]), results

        dtypes = [tf.float64] * (2 + len(influence))
        carry, (r, due, *rows) = scan(
            step, (state, influence), apply(swap, piece), dtypes, length=length
        )
        if not rows:
            return *carry, [swap(r)]
        r, j = tf.reshape(r, [-1]), tf.reshape(rows[0], [-1, self.size])
        products = [tf.linalg.matvec(j, r, transpose_a=True), tf.matmul(j, j, transpose_a=True)]
        return *carry, [tf.reduce_sum(r * r), tf.reduce_sum(due), *products]
