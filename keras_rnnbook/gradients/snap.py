"""SnAp-1 (Menick et al. 2020): each weight keeps its influence on its own unit alone.

Column `c` of a weight belongs to unit `c % units`, as in Keras's layout of the gates. The influence
of a weight on one state tensor is a *trace*, of shape `(batch, weight size / units, units)`.

In an LSTM with `proj_size`, the units' state is `c` and `h` before its projection. The projection
reaches every unit at the next time step, so it has no trace.
"""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import State, Tensors, Values
from keras_rnnbook.cells.base import (
    Cell,
    apply_input_dropout,
    get_state_sizes,
    output_state_index,
    run_step,
)
from keras_rnnbook.cells.delay_line import effective_recurrence_kind
from keras_rnnbook.cells.elementwise import map_weights_to_units
from keras_rnnbook.cells.keras_adapter import KerasCellAdapter, unwrap_cell
from keras_rnnbook.cells.lstm import LSTMCell
from keras_rnnbook.engines import Transition
from keras_rnnbook.gradients.influence import Block, GradientsByIndex, Influence, InfluenceUpdate
from keras_rnnbook.gradients.pure import PureModel
from keras_rnnbook.gradients.requirements import rule_cells
from keras_rnnbook.graph import TracedRule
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

# A cell's unit-wise derivatives are verified on this many units, to these absolute tolerances.
_VERIFIED_UNITS = 4
_TOLERANCE = 1e-5
_HALF_PRECISION_TOLERANCE = 2e-2


class _UnitJacobians(NamedTuple):
    """The derivatives of each unit over one time step, by what belongs to that unit.

    Attributes:
        by_state: `by_state[p][q]`, of shape `(batch, units)`, is the derivative of the new state
            tensor `p` by the old state tensor `q`.
        by_weights: `by_weights[p][w]`, of shape `(batch, *weight.shape)`, is the derivative of the
            new state tensor `p` by the tracked weight `w`.
    """

    by_state: list[State]
    by_weights: list[Values]


class _CellPast(NamedTuple):
    """What links one cell's new state to its weights at earlier time steps."""

    transition: Transition
    by_state: tf.Tensor  # (new state tensors, old state tensors, batch, units)
    variables: list[keras.Variable]
    traces: list[Tensors]  # before the time step, for each variable and state tensor


class SparseInfluence(Influence):
    """One trace for each call of a cell, tracked weight and state tensor, in that order.

    Raises:
        ValueError: If a cell's units mix outside `weights.dot`, or the cell comes before a stride.
    """

    def __init__(self, model: PureModel, memory_limit: float) -> None:
        super().__init__(model.dtype, memory_limit)
        self._trainable_index = {id(variable): i for i, variable in enumerate(model.trainable)}
        self._tracked: dict[Cell, list[int]] = {}  # The indices refer to `cell.weights`.
        for rule in model.rules:
            for inner in rule.inner_rules if isinstance(rule, TracedRule) else []:
                if rule_cells(inner) and inner.operation.trainable_weights:
                    raise ValueError(
                        f"SnAp1 follows the recurrent layers of a model's graph, but {inner.call} "
                        f"runs within {rule.call}. Use RTRL or `rb.BPTT(truncate=k)`."
                    )
            for cell, input_width in rule_cells(rule):
                self._track_cell(cell, input_width, rule.operation)
                if cell in self._tracked and model.clock.steps_per_hop(rule.call.timing) > 1:
                    raise ValueError(
                        f"SnAp1 takes one step at a time, but {rule.call} takes several in "
                        "a hop, as it comes before a stride or after an upsampling. Use RTRL "
                        "or `rb.BPTT(truncate=k)`."
                    )

    def block_size(self, window_length: int) -> int:
        return 1  # The approximation is made anew at each time step.

    def advance(
        self, influence: Tensors, block: Block, transitions: list[Transition]
    ) -> InfluenceUpdate:
        transitions = [t for t in transitions if t.cell in self._tracked]
        trace_counts = [len(self._tracked[t.cell]) * len(t.before) for t in transitions]
        by_transition = zip(transitions, partition(influence, trace_counts), strict=True)

        next_influence: Tensors = []
        pasts: list[_CellPast] = []
        for transition, flat_traces in by_transition:
            tracked = self._tracked[transition.cell]
            traces = partition(flat_traces, [len(transition.before)] * len(tracked))
            jacobians = _unit_jacobians(transition, tracked)
            jacobians = map_tensors(lambda x: tf.cast(x, self.dtype), jacobians)
            next_influence += _advance_traces(traces, jacobians)
            variables = [transition.cell.weights[i] for i in tracked]
            pasts.append(_CellPast(transition, tf.stack(jacobians.by_state), variables, traces))

        # The loss is differentiated by each cell's new state. From there the gradient goes back
        # one time step within each unit, and not through the other units.
        new_states = [transition.after for transition in transitions]
        return InfluenceUpdate(next_influence, new_states, partial(self._past_gradients, pasts))

    def _past_gradients(self, pasts: list[_CellPast], by_states: list[State]) -> GradientsByIndex:
        """Turn the loss's gradient by each cell's new state into gradients by the weights."""
        gradients: GradientsByIndex = {}
        for by_new_state, past in zip(by_states, pasts, strict=True):
            cell, weights = past.transition.cell, past.transition.weights
            if _is_projected(cell):
                by_h, by_c = by_new_state
                by_h = tf.matmul(by_h, weights[cell.projection_kernel], transpose_b=True)
                by_new_state = [by_h, by_c]
            by_new_state = tf.cast(by_new_state, self.dtype)
            by_old_state = tf.einsum("pbn,pqbn->qbn", by_new_state, past.by_state)
            for variable, traces in zip(past.variables, past.traces, strict=True):
                terms = [by_old_state[q][:, None] * trace for q, trace in enumerate(traces)]
                gradient = tf.reshape(tf.reduce_sum(tf.add_n(terms), axis=0), variable.shape)
                index = self._trainable_index[id(variable)]
                gradients[index] = gradients.get(index, 0) + tf.cast(gradient, variable.dtype)
        return gradients

    def _track_cell(self, cell: Cell, input_width: int, layer: Recurrent) -> None:
        """Add the traces of one call of a cell, if it has a recurrence and trainable weights."""
        trainable = [i for i, v in enumerate(cell.weights) if id(v) in self._trainable_index]
        if not trainable or effective_recurrence_kind(cell, input_width) == "none":
            return
        if cell.recurrence_kind == "elementwise":
            map_weights_to_units(cell, input_width)  # It raises if the declaration is false.

        tracked = _compat.call_eagerly(lambda: _find_tracked_weights(cell, trainable, input_width))
        if tracked is None:
            layers = _compat.sublayers(layer, include_self=True)
            owner = next(x for x in layers if getattr(x, "cell", None) is unwrap_cell(cell))
            raise ValueError(
                "SnAp1 needs each weight to reach one unit in a step, and units to meet only in "
                f"`weights.dot`. In {_checks.describe(owner)} they mix otherwise, as they do with "
                "`layer_norm`, `reset_after=False`, a StackedCell, a closed NARX loop or a cell "
                "written for Keras. Use RTRL or `rb.BPTT(truncate=k)`."
            )
        self._tracked[cell] = tracked
        state_sizes = get_state_sizes(cell)
        units = state_sizes[-1]
        for i in tracked:
            entries_per_unit = math.prod(cell.weights[i].shape) // units
            self.shapes += [(entries_per_unit, units)] * len(state_sizes)


def _advance_traces(traces: list[Tensors], jacobians: _UnitJacobians) -> Tensors:
    """Return a cell's next traces as a flat list: `M' = J M + D` within each unit."""
    next_traces = []
    for w, weight_traces in enumerate(traces):
        for by_state, by_weights in zip(jacobians.by_state, jacobians.by_weights, strict=True):
            carried = [j[:, None] * m for j, m in zip(by_state, weight_traces, strict=True)]
            immediate = tf.reshape(by_weights[w], tf.shape(weight_traces[0]))
            next_traces.append(tf.add_n(carried) + immediate)
    return next_traces


def _unit_jacobians(transition: Transition, tracked: list[int]) -> _UnitJacobians:
    """Return the unit-wise derivatives of a transition of one time step.

    With every product differentiated along its diagonals only, the units are independent. So one
    backward pass from a cotangent of ones gives the derivatives of them all.
    """
    weights = transition.weights
    tracked_values = [weights.values[i] for i in tracked]
    state_count = len(transition.before)

    def for_batch_element(arguments: Tensors) -> tuple[list[State], list[Values]]:
        x, valid, *rest = [argument[None] for argument in arguments]
        state = rest[:state_count]
        noise_samples = dict(zip(weights.noise_samples, rest[state_count:], strict=True))
        diagonal_weights = replace(
            weights, noise_samples=noise_samples, product=partial(_diagonal_product, weights)
        )
        step = run_step
        if _is_projected(transition.cell):
            h, c = state
            step, state = partial(_run_unprojected_step, h), [tf.zeros_like(c), c]
        sources = state, tracked_values
        with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch(sources)
            _, next_state = step(transition.cell, diagonal_weights, x, state, valid)

        all_by_state, all_by_weights = [], []
        for tensor in next_state:
            by_state, by_weights = densify_gradients(tape.gradient(tensor, sources), sources)
            all_by_state.append([derivative[0] for derivative in by_state])
            all_by_weights.append(by_weights)
        return all_by_state, all_by_weights

    x = transition.x[:, 0]
    valid = masks.materialize(transition.valid, transition.x)[:, 0]
    arguments = [x, valid, *transition.before, *weights.noise_samples.values()]
    return _UnitJacobians(*vectorized_map(for_batch_element, arguments))


def _diagonal_product(
    weights: Weights, x: tf.Tensor, weight_slice: WeightSlice, plus: tf.Tensor | None
) -> tf.Tensor:
    """Return `x @ matrix + plus`, whose gradient by `x` keeps only the diagonal of each gate."""
    matrix = weight_slice.read(weights.values)
    units, columns = matrix.shape
    product = affine(tf.stop_gradient(x), matrix, plus)
    if columns % units:  # Then `x` is not the state, and needs no gradient.
        return product
    flat_indices = [column % units * columns + column for column in range(columns)]
    diagonals = tf.stop_gradient(tf.gather(tf.reshape(matrix, [-1]), flat_indices))
    zero_with_gradient = x - tf.stop_gradient(x)
    return product + tf.concat([zero_with_gradient] * (columns // units), axis=1) * diagonals


def _is_projected(cell: Cell) -> bool:
    """Return whether this is an LSTM whose units mix in nothing but its matrices, `P` included."""
    return type(cell) is LSTMCell and cell.proj_size > 0 and not cell.layer_norm


def _run_unprojected_step(
    h: tf.Tensor, cell: LSTMCell, weights: Weights, x: tf.Tensor, state: State, valid: tf.Tensor
) -> tuple[tf.Tensor, State]:
    """Do what `run_step` does, with the first state tensor taken before an LSTM's projection.

    Only the projected `h` is known, so zeros in `state[0]` receive the unit-wise gradient.
    """
    zeros, c = state
    projection = weights.drop(weights[cell.projection_kernel], cell.recurrent_noise)

    def product(left: tf.Tensor, weight_slice: WeightSlice, plus: tf.Tensor | None) -> tf.Tensor:
        if weights.variables[weight_slice.index] is cell.projection_kernel:
            return left
        matrix = weight_slice.read(weights.values)
        gates = tf.reshape(matrix, [cell.proj_size, -1, cell.units])
        # These are the diagonals of each gate in `projection @ matrix`.
        diagonals = tf.reduce_sum(tf.transpose(projection)[:, None] * gates, axis=0)
        return affine(left, matrix, plus) + tf.reshape(zeros * tf.stop_gradient(diagonals), [1, -1])

    projected = cell.project(weights, apply_input_dropout(cell, weights, x))
    next_state = cell.step(replace(weights, product=product), projected, [h, c])
    next_state = masks.select_state(valid, next_state, state)
    return next_state[0], next_state


def _find_tracked_weights(cell: Cell, trainable: list[int], input_width: int) -> list[int] | None:
    """Return which of a cell's trainable weights need traces, or None if SnAp-1 does not apply.

    It applies if, at random values, the unit-wise derivatives agree with those of a plain tape.
    """
    if isinstance(cell, KerasCellAdapter) and cell.output_index is None:
        return None  # Its output bypasses the state.
    if _is_projected(cell):
        return [i for i in trainable if cell.weights[i] is not cell.projection_kernel]
    generator = np.random.default_rng(0)

    def random_tensor(*shape: int) -> tf.Tensor:
        scale = 1 / math.sqrt(shape[0]) if shape else 1
        return tf.cast(generator.uniform(-scale, scale, shape), cell.compute_dtype)

    state_sizes = get_state_sizes(cell)
    weights = Weights(cell.weights, [random_tensor(*v.shape) for v in cell.weights], {})
    x = random_tensor(1, input_width)
    state = [random_tensor(1, size) for size in state_sizes]
    with tf.GradientTape(persistent=True) as tape:
        tape.watch((state, [weights.values[i] for i in trainable]))
        _, next_state = run_step(cell, weights, x, state)

    tracked = trainable
    if output_state_index(cell) is None:  # The weights of a read-out do not affect the state.
        tracked = [i for i in trainable if tape.gradient(next_state, weights.values[i]) is not None]
    units = state_sizes[0]
    shapes = [cell.weights[i].shape for i in tracked]
    has_unit_columns = all(shape and shape[-1] % units == 0 for shape in shapes)
    if set(state_sizes) != {units} or not has_unit_columns:
        return None
    transition = Transition(cell, weights, x[:, None], tf.ones((1, 1), tf.bool), state, next_state)
    return tracked if _agrees_with_tape(transition, tracked, tape) else None


def _agrees_with_tape(transition: Transition, tracked: list[int], tape: tf.GradientTape) -> bool:
    """Return whether `_unit_jacobians` is exact for the first few units of a taped transition."""
    units = transition.before[0].shape[1]
    tolerance = _TOLERANCE if transition.x.dtype.size >= 4 else _HALF_PRECISION_TOLERANCE
    sources = transition.before, [transition.weights.values[i] for i in tracked]
    jacobians = _unit_jacobians(transition, tracked)
    for p, tensor in enumerate(transition.after):
        unit_wise = jacobians.by_state[p] + jacobians.by_weights[p]
        for unit in range(min(units, _VERIFIED_UNITS)):
            one_hot = tf.one_hot([unit], units, dtype=tensor.dtype)
            by_sources = tape.gradient(tensor, sources, one_hot)
            by_state, by_weights = densify_gradients(by_sources, sources)
            # A unit may read the others' old state, which SnAp-1 ignores, but not their weights.
            exact = [derivative * one_hot for derivative in by_state] + by_weights
            for expected, actual in zip(exact, unit_wise, strict=True):
                expected = tf.reshape(expected, [-1, units])
                actual = tf.reshape(actual, [-1, units]) * one_hot
                if not float(tf.reduce_max(tf.abs(expected - actual))) <= tolerance:
                    return False
    return True
