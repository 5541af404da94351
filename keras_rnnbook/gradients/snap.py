"""SnAp-1 (Menick et al. 2020): each weight keeps its influence on its own unit alone."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import State, Tensors, Values
from keras_rnnbook.cells.base import Cell, get_state_sizes, output_state_index, run_step
from keras_rnnbook.cells.delay_line import effective_recurrence_kind
from keras_rnnbook.cells.elementwise import map_weights_to_units
from keras_rnnbook.cells.keras_adapter import KerasCellAdapter, unwrap_cell
from keras_rnnbook.engines import Transition
from keras_rnnbook.gradients.influence import Advanced, Block, Influence
from keras_rnnbook.gradients.pure import PureModel, rule_cells
from keras_rnnbook.layers.recurrent import Recurrent
from keras_rnnbook.ops import (
    Weights,
    WeightSlice,
    affine,
    densify_gradients,
    map_tensors,
    masks,
    partition,
    vectorized_map,
)


class SparseInfluence(Influence):
    """For each cell, piece of state and weight, a trace of shape `(weight size / units, units)`.

    Column `c` of a weight belongs to unit `c % units`, as in Keras's layout of the gates.
    """

    def __init__(self, model: PureModel, memory_limit: float) -> None:
        super().__init__(model.dtype, memory_limit)
        self._places = {id(variable): i for i, variable in enumerate(model.trainable)}
        self._learned: dict[Cell, list[int]] = {}  # the places of each cell's traced weights
        for rule in model.rules:
            for cell, width in rule_cells(rule):
                self._add(cell, width, rule.operation)
                if cell in self._learned and model.clock.steps_per_hop(rule.call.timing) > 1:
                    raise ValueError(
                        f"SnAp1 takes one step at a time, but {rule.call} comes before a "
                        "stride, and takes several. Use RTRL or `rb.BPTT(truncate=k)`."
                    )

    def block_size(self, steps: int) -> int:
        return 1

    def advance(self, influence: Tensors, block: Block, steps: list[Transition]) -> Advanced:
        steps = [t for t in steps if t.cell in self._learned]
        counts = [len(self._learned[t.cell]) * len(t.before) for t in steps]
        after: Tensors = []
        kept = []
        for step, flat in zip(steps, partition(influence, counts), strict=True):
            learned = self._learned[step.cell]
            traces = partition(flat, [len(step.before)] * len(learned))
            jacobians = _unitwise_jacobians(step, learned)
            by_state, by_weights = map_tensors(lambda x: tf.cast(x, self.dtype), jacobians)
            for w, trace in enumerate(traces):
                for row, immediate in zip(by_state, by_weights, strict=True):
                    carried = [j[:, None] * m for j, m in zip(row, trace, strict=True)]
                    after.append(tf.add_n(carried) + tf.reshape(immediate[w], tf.shape(trace[0])))
            kept.append((tf.stack(by_state), [step.cell.weights[i] for i in learned], traces))

        def pull(d_steps: list[State]) -> dict[int, tf.Tensor]:
            gradients: dict[int, tf.Tensor] = {}
            for d_after, (by_state, variables, traces) in zip(d_steps, kept, strict=True):
                d_before = tf.einsum("pbn,pqbn->qbn", tf.cast(d_after, self.dtype), by_state)
                for variable, trace in zip(variables, traces, strict=True):
                    parts = [d_before[q][:, None] * m for q, m in enumerate(trace)]
                    total = tf.reshape(tf.reduce_sum(tf.add_n(parts), axis=0), variable.shape)
                    place = self._places[id(variable)]
                    gradients[place] = gradients.get(place, 0) + tf.cast(total, variable.dtype)
            return gradients

        return after, [step.after for step in steps], pull

    def _add(self, cell: Cell, width: int, layer: Recurrent) -> None:
        learned = [i for i, variable in enumerate(cell.weights) if id(variable) in self._places]
        if not learned or effective_recurrence_kind(cell, width) == "none":
            return
        if cell.recurrence_kind == "elementwise":
            map_weights_to_units(cell, width)  # A false claim is refused.
        if (
            traced := _compat.call_eagerly(lambda: _unitwise_weights(cell, learned, width))
        ) is None:
            parts = _compat.sublayers(layer, include_self=True)
            owner = next(x for x in parts if getattr(x, "cell", None) is unwrap_cell(cell))
            raise ValueError(
                "SnAp1 needs each weight to reach one unit in a step, and units to meet only in "
                f"`weights.dot`. In {_checks.describe(owner)} they mix otherwise, as they do with "
                "`layer_norm`, `reset_after=False`, a StackedCell, a closed NARX loop or a cell "
                "written for Keras. Use RTRL or `rb.BPTT(truncate=k)`."
            )
        self._learned[cell], (units, *_) = traced, get_state_sizes(cell)
        for i in traced:
            self.shapes += [(math.prod(cell.weights[i].shape) // units, units)] * len(
                get_state_sizes(cell)
            )


def _unitwise_jacobians(step: Transition, learned: list[int]) -> tuple[list[State], list[Values]]:
    """For each row and piece of the new state, each unit's derivative by its own old state and
    by its own weights.

    With every product differentiated along its diagonals only, the units are independent, so one
    backward pass from a cotangent of ones gives them all.
    """
    weights = step.weights
    sources = [weights.values[i] for i in learned]

    def example(flat: Tensors) -> tuple[list[State], list[Values]]:
        x, valid, *rest = (row[None] for row in flat)
        before, draws = rest[: len(step.before)], rest[len(step.before) :]
        own = dict(zip(weights.noise_samples, draws, strict=True))
        bound = replace(weights, noise_samples=own, product=partial(_diagonal_product, weights))
        with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch((before, sources))
            _, after = run_step(step.cell, bound, x, before, valid)
        both = [
            densify_gradients(tape.gradient(p, (before, sources)), (before, sources)) for p in after
        ]
        return [[d[0] for d in d_before] for d_before, _ in both], [d for _, d in both]

    x, valid = step.x[:, 0], masks.materialize(step.valid, step.x)[:, 0]
    return vectorized_map(example, [x, valid, *step.before, *weights.noise_samples.values()])


def _diagonal_product(
    weights: Weights, x: tf.Tensor, matrix: WeightSlice, plus: tf.Tensor
) -> tf.Tensor:
    value = matrix.read(weights.values)
    units, columns = value.shape
    product = affine(tf.stop_gradient(x), value, plus)
    if columns % units:
        return product
    diagonals = [j % units * columns + j for j in range(columns)]
    own = tf.stop_gradient(tf.gather(tf.reshape(value, [-1]), diagonals))
    return product + tf.concat([x - tf.stop_gradient(x)] * (columns // units), axis=1) * own


def _unitwise_weights(cell: Cell, learned: list[int], width: int) -> list[int] | None:
    """The weights to trace, if at random values the shortcut agrees with the tape."""
    if (
        isinstance(cell, KerasCellAdapter) and cell.output_index is None
    ):  # Its output passes the state by.
        return None
    units, generator = get_state_sizes(cell)[0], np.random.default_rng(0)

    def random(*shape: int) -> tf.Tensor:
        scale = 1 / math.sqrt(shape[0]) if shape else 1
        return tf.cast(generator.uniform(-scale, scale, shape), cell.compute_dtype)

    weights = Weights(cell.weights, [random(*v.shape) for v in cell.weights], {})
    x, before = random(1, width), [random(1, size) for size in get_state_sizes(cell)]
    with tf.GradientTape(persistent=True) as tape:
        tape.watch((before, [weights.values[i] for i in learned]))
        _, after = run_step(cell, weights, x, before)
    if output_state_index(cell) is None:  # The read-out's own weights have no past.
        learned = [i for i in learned if tape.gradient(after, weights.values[i]) is not None]
    shapes = [cell.weights[i].shape for i in learned]
    if set(get_state_sizes(cell)) != {units} or not all(s and s[-1] % units == 0 for s in shapes):
        return None
    sources = (before, [weights.values[i] for i in learned])
    step = Transition(cell, weights, x[:, None], tf.ones((1, 1), tf.bool), before, after)
    for piece, by_state, by_weights in zip(after, *_unitwise_jacobians(step, learned), strict=True):
        for unit in range(min(units, 4)):
            own = tf.one_hot([unit], units, dtype=piece.dtype)
            d_before, d_weights = densify_gradients(tape.gradient(piece, sources, own), sources)
            exact = [d * own for d in d_before] + d_weights
            for a, b in zip(exact, by_state + by_weights, strict=True):
                error = tf.abs(tf.reshape(a, [-1, units]) - tf.reshape(b, [-1, units]) * own)
                if not float(tf.reduce_max(error)) <= (1e-5 if x.dtype.size >= 4 else 2e-2):
                    return None
    return learned
