"""SnAp-1 (Menick et al. 2020): each weight keeps its influence on its own unit alone."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks
from keras_rnnbook.cells.base import sizes
from keras_rnnbook.layers.recurrent import Recurrent
from keras_rnnbook.layers.rnn import RNN, Transition
from keras_rnnbook.layers.stacked import Stacked
from keras_rnnbook.ops import masks
from keras_rnnbook.ops.scan import map_rows
from keras_rnnbook.ops.tensors import Tensors, dense, partition
from keras_rnnbook.ops.weights import Matrix, Weights, affine
from keras_rnnbook.streaming.rules import RecurrentRule
from keras_rnnbook.training.influence import Influence, Passage, Pull
from keras_rnnbook.training.pure import PureForm


class SparseInfluence(Influence):
    """For each layer, piece of state and weight, a trace of shape `(weight size / units, units)`.

    Column `c` of a weight belongs to unit `c % units`, as in Keras's layout of the gates.
    """

    def __init__(self, pure: PureForm, memory_limit: float) -> None:
        super().__init__(pure.dtype, memory_limit)
        self._places = {id(variable): i for i, variable in enumerate(pure.trainable)}
        self._layers: list[RNN] = []
        for rule in pure.form.rules:
            if isinstance(rule, RecurrentRule):
                self._add(rule.operation, sum(x.shape[-1] or 0 for x in rule.sequences))

    def block(self, steps: int) -> int:
        return 1

    def advance(self, influence: Tensors, passage: Passage) -> tuple[Tensors, Any, Pull]:
        steps = [t for t in passage.transitions if t.layer in self._layers]
        counts = [len(self._learned(t.layer)) * len(t.before) for t in steps]
        after: Tensors = []
        kept = []
        for step, flat in zip(steps, partition(influence, counts), strict=True):
            learned = self._learned(step.layer)
            traces = partition(flat, [len(step.before)] * len(learned))
            by_state, by_weights = tf.nest.map_structure(
                lambda x: tf.cast(x, self.dtype), _unitwise_jacobians(step, learned)
            )
            for w, trace in enumerate(traces):
                for row, immediate in zip(by_state, by_weights, strict=True):
                    carried = [j[:, None] * m for j, m in zip(row, trace, strict=True)]
                    after.append(tf.add_n(carried) + tf.reshape(immediate[w], tf.shape(trace[0])))
            kept.append((by_state, [step.weights.variables[i] for i in learned], traces))

        def pull(d_steps: list[Tensors]) -> dict[int, tf.Tensor]:
            gradients: dict[int, tf.Tensor] = {}
            for d_after, (by_state, variables, traces) in zip(d_steps, kept, strict=True):
                d_before = tf.einsum(
                    "pbn,pqbn->qbn", tf.cast(d_after, self.dtype), tf.stack(by_state)
                )
                for variable, trace in zip(variables, traces, strict=True):
                    parts = [d_before[q][:, None] * m for q, m in enumerate(trace)]
                    total = tf.reshape(tf.reduce_sum(tf.add_n(parts), axis=0), variable.shape)
                    place = self._places[id(variable)]
                    gradients[place] = gradients.get(place, 0) + tf.cast(total, variable.dtype)
            return gradients

        return after, [step.after for step in steps], pull

    def _learned(self, layer: RNN) -> list[int]:
        return [i for i, variable in enumerate(layer.cell.weights) if id(variable) in self._places]

    def _add(self, layer: Recurrent, width: int) -> None:
        if isinstance(layer, Stacked):
            for inner, n in layer._with_widths(width):
                self._add(inner, n)
        # A cell that needs no loop has no recurrence for a trace to follow.
        elif isinstance(layer, RNN) and self._learned(layer) and not layer.cell._sweep(width):
            # Another thread runs eagerly even during a trace; `tf.init_scope` would stop tapes.
            with ThreadPoolExecutor(1) as thread:
                thread.submit(_check_unitwise, layer, self._learned(layer), width).result()
            units = layer.cell.output_size
            for i in self._learned(layer):
                rows = math.prod(layer.cell.weights[i].shape) // units
                self.shapes += [(rows, units)] * len(sizes(layer.cell))
            self._layers.append(layer)


def _unitwise_jacobians(step: Transition, learned: list[int]) -> Any:
    """For each row and piece of the new state, each unit's derivative by its own old state and
    by its own weights.

    With every product differentiated along its diagonals only, the units are independent, so one
    backward pass from a cotangent of ones gives them all.
    """
    weights = step.weights
    sources = [weights.values[i] for i in learned]

    def example(flat: Tensors) -> Any:
        (x, valid), before, draws = partition(
            [row[None] for row in flat], [2, len(step.before), len(weights.draws)]
        )
        bound = replace(
            weights,
            draws=dict(zip(weights.draws, draws, strict=True)),
            product=lambda x, matrix, plus: _diagonal_product(weights, x, matrix, plus),
        )
        with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch((before, sources))
            after = masks.select_state(valid, step.layer.cell._advance(bound, x, before), before)
        both = [dense(tape.gradient(p, (before, sources)), (before, sources)) for p in after]
        return [[d[0] for d in d_before] for d_before, _ in both], [d for _, d in both]

    rows = [step.x, step.valid, *step.before, *weights.draws.values()]
    return map_rows(example, rows)


def _diagonal_product(
    weights: Weights, x: tf.Tensor, matrix: Matrix, plus: tf.Tensor | None
) -> tf.Tensor:
    value = matrix.of(weights.values)
    units, columns = value.shape
    product = affine(tf.stop_gradient(x), value, plus)
    if columns % units:
        return product
    diagonals = [j % units * columns + j for j in range(columns)]
    own = tf.stop_gradient(tf.gather(tf.reshape(value, [-1]), diagonals))
    return product + tf.concat([x - tf.stop_gradient(x)] * (columns // units), axis=1) * own


def _check_unitwise(layer: RNN, learned: list[int], width: int) -> None:
    """Compares the shortcut with the tape, at random weights."""
    cell, units = layer.cell, layer.cell.output_size
    generator = np.random.default_rng(0)

    def random(*shape: int) -> tf.Tensor:
        scale = 1 / math.sqrt(shape[0]) if shape else 1
        return tf.cast(generator.uniform(-scale, scale, shape), cell.compute_dtype)

    def agree() -> bool:
        weights = Weights(cell.weights, [random(*v.shape) for v in cell.weights], {})
        x, before = random(1, width), [random(1, units) for _ in sizes(cell)]
        sources = (before, [weights.values[i] for i in learned])
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(sources)
            after = cell._advance(weights, x, before)
        step = Transition(layer, weights, x, tf.ones(1, tf.bool), before, after)
        pairs = []
        for piece, by_state, by_weights in zip(
            after, *_unitwise_jacobians(step, learned), strict=True
        ):
            for unit in range(min(units, 4)):
                own = tf.one_hot([unit], units, dtype=piece.dtype)
                d_before, d_weights = dense(tape.gradient(piece, sources, own), sources)
                exact = [d * own for d in d_before] + d_weights
                pairs += [
                    (tf.reshape(a, [-1, units]), tf.reshape(b, [-1, units]) * own)
                    for a, b in zip(exact, by_state + by_weights, strict=True)
                ]
        tolerance = 1e-5 if x.dtype.size >= 4 else 2e-2
        return all(float(tf.reduce_max(tf.abs(a - b))) <= tolerance for a, b in pairs)

    shapes = [cell.weights[i].shape for i in learned]
    shaped = set(sizes(cell)) == {units} and all(s and s[-1] % units == 0 for s in shapes)
    if not (shaped and agree()):
        raise ValueError(
            "SnAp1 needs each weight to reach one unit in a step, and units to meet only in "
            f"`weights.dot`. In {_checks.describe(layer)} they mix otherwise, as they do with "
            "`layer_norm`, `reset_after=False`, a StackedCell or a closed NARX loop. Use RTRL or "
            "`rb.BPTT(truncate=k)`."
        )
