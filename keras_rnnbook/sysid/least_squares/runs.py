"""The normal equations of a NARX or state-space cell's free runs, by RTRL.

Such a cell is a feed-forward network with a delay line from its responses to its taps. So the
network's own derivatives are found for many steps at once, and only the line needs a loop.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Tensors
from keras_rnnbook.cells import NARXCell
from keras_rnnbook.cells.base import get_state_sizes
from keras_rnnbook.ops import scan
from keras_rnnbook.sysid.least_squares.causal_model import Equations
from keras_rnnbook.sysid.least_squares.loop import Loop, compiled, unflatten

_CORRELATED = 30  # successive residuals that are taken to be worth one
_DERIVATIVES = 2**21  # held at a time
_WRITTEN_OUT = 32  # Up to so many taps, a sum over them is faster than a call of a product.


class Runs(NamedTuple):
    """In scaled units."""

    state: np.ndarray  # (runs, size): each start, with all pieces side by side
    u: np.ndarray  # (runs, steps, inputs)
    y: np.ndarray  # (runs, steps, outputs), NaN where not scored
    free: bool = False  # whether the start of the fed-back line is fitted too

    @classmethod
    def joined(cls, parts: Sequence[Sequence[np.ndarray]]) -> "Runs":
        state, u, y = map(np.concatenate, zip(*parts, strict=True))
        return cls(state, u, y)

    def take(self, chosen: np.ndarray) -> "Runs":
        return Runs(self.state[chosen], self.u[chosen], self.y[chosen], self.free)

    def moved(self, by: np.ndarray) -> "Runs":
        """With `by` added to the fed-back lines."""
        before = self.state.shape[1] - by.shape[1]
        return self._replace(state=self.state + np.pad(by, [(0, 0), (before, 0)]))


class FreeRuns:
    """Evaluates a cell at trial weights, given as one flat vector. It changes nothing."""

    def __init__(self, cell: NARXCell, steps: int = 1024) -> None:
        self.cell, self.size, self.line = cell, cell.count_params(), cell.delay_lines[1]
        self.responses = cell.weights[-1].shape[-1]
        self.loop = Loop(cell, min(max(_DERIVATIVES // (self.size * self.responses), 32), steps))
        self._jacobian = compiled(self._sensitivities)

    def residuals(self, weights: np.ndarray, runs: Runs) -> np.ndarray:
        """`output - target` in the shape of the targets, and zero where there is none."""
        errors = self.loop.outputs(weights, runs.state, runs.u) - runs.y
        return np.where(np.isnan(runs.y), 0, errors)

    @np.errstate(all="ignore")  # An overflow shows in the result.
    def equations(self, weights: np.ndarray, runs: Runs) -> Equations:
        (count, steps, outputs), free = runs.y.shape, self.line.size * runs.free
        values, targets = self.loop.tensor(weights), runs.y.reshape(-1, outputs)
        start = line = self.loop.tensor(np.eye(self.line.size, self.size + free, self.size))
        # Products of the columns [weights, free starts, residual]. A start has its run's alone.
        width = self.size + free + 1
        total, own = np.zeros((width, width)), np.zeros((count, free, width))
        for piece in self.loop.pieces(weights, runs.state, runs.u):
            given = piece.inputs, piece.begins, piece.states, np.int32(piece.length)
            line, jacobian = self._jacobian(values, start, line, *given)
            rows = np.empty((piece.length, outputs, width))
            rows[..., :-1] = np.asarray(jacobian)[: piece.length]
            rows[..., -1] = piece.valid(piece.outputs) - targets[piece.span]
            rows[np.isnan(targets[piece.span])] = 0
            total += (flat := rows.reshape(-1, width)).T @ flat
            first = piece.span.start
            for run in range(first // steps, (piece.span.stop - 1) // steps + 1) if free else ():
                flat = rows[max(run * steps - first, 0) : (run + 1) * steps - first]
                flat = flat.reshape(-1, width)
                own[run] += flat[:, self.size : -1].T @ flat
        samples, w = int(np.sum(~np.isnan(targets))), slice(self.size)
        found = Equations(total[-1, -1], samples, total[w, -1], total[w, w])
        return _without_starts(found, own, runs) if free and np.isfinite(total).all() else found

    def _sensitivities(
        self,
        values: tf.Tensor,
        start: tf.Tensor,
        line: tf.Tensor,
        inputs: tf.Tensor,
        begins: tf.Tensor,
        states: tf.Tensor,
        length: tf.Tensor,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The derivatives of the line after the steps, and of each step's outputs."""
        cell, channels = self.cell, self.line.channels
        taps = cell.taps(inputs, tf.split(states, get_state_sizes(cell), axis=1))
        by_taps, direct = self._derivatives(values, taps, line.shape[1] - self.size)
        read = [(lag - 1) * channels + channel for lag, channel in self.line.taps]
        by_taps = by_taps[:, :, taps.shape[1] - len(read) :]
        light = len(read) <= _WRITTEN_OUT

        def step(line: tf.Tensor, row: Tensors) -> tuple[tf.Tensor, Tensors]:
            by_taps, total, begins = row
            line = tf.where(begins, start, line)
            if light:
                total = sum((by_taps[:, j, None] * line[i] for j, i in enumerate(read)), total)
            else:
                total += by_taps @ tf.gather(line, read)
            return tf.concat([total[-channels:], line], 0)[: self.line.size], [total[: cell.units]]

        run = partial(scan, step, line, [by_taps, direct, begins], [line.dtype], length=length)
        line, (jacobian,) = _compat.as_one_kernel(run) if light else run()
        return line, jacobian

    def _derivatives(self, values: tf.Tensor, taps: tf.Tensor, spare: int) -> Tensors:
        """Of each step's responses by its taps, and by the weights and `spare` further columns."""
        cell, shape = self.cell, (taps.shape[0], self.responses)
        weights = unflatten(cell, values)
        # With a row for each response, and a bias for each row, one backward pass finds them all.
        rows = tf.repeat(taps, self.responses, axis=0)
        spread = [
            tf.tile(v[None], [rows.shape[0], 1]) if v.shape.rank == 1 else v for v in weights.values
        ]
        biases = [x for x, v in zip(spread, weights.values, strict=True) if x is not v]
        responses = cell.respond(replace(weights, values=spread), rows)
        chosen = tf.tile(tf.eye(self.responses, dtype=taps.dtype), [taps.shape[0], 1])
        gradients = tf.gradients(responses, [rows, *biases], chosen)
        by_taps, *deltas = (tf.reshape(x, [*shape, -1]) for x in gradients)

        def outer(x: tf.Tensor, delta: tf.Tensor) -> tf.Tensor:
            return tf.reshape(x[:, None, :, None] * delta[:, :, None], [*shape, -1])

        layers = zip(cell.activations(weights, taps)[:-1], deltas, strict=True)
        blocks = [block for x, delta in layers for block in (outer(x, delta), delta)]
        blocks += [] if cell.bypass_kernel is None else [outer(taps, deltas[-1])]
        return [by_taps, tf.concat([*blocks, tf.zeros((*shape, spare), taps.dtype)], axis=2)]


def _without_starts(equations: Equations, own: np.ndarray, runs: Runs) -> Equations:
    """The equations of the weights alone, if each start follows them as well as it can."""
    size, free = len(equations.gradient), own.shape[1]
    # A state has about unit spread. A start far outside it would lend its run a model of its own.
    pull, block = _CORRELATED * equations.squares / max(equations.samples, 1), own[:, :, size:-1]
    own[:, :, -1] += pull * runs.state[:, -free:]
    damping = pull + 1e-9 * np.trace(block, axis1=1, axis2=2)[:, None, None] + 1e-12
    moves = -np.linalg.solve(block + damping * np.eye(free), own)
    change = own[:, :, :size].reshape(-1, size).T @ moves.reshape(len(own) * free, -1)
    return equations._replace(
        gradient=equations.gradient + change[:, -1],
        curvature=equations.curvature + change[:, :size],
        follow=lambda step, share: runs.moved(moves[:, :, :size] @ step + share * moves[:, :, -1]),
        penalty=lambda runs: pull * float(np.sum(runs.state[:, -free:] ** 2)),
    )
