"""Exact RTRL for cells whose units each read only their own past (Zucchet et al. 2023).

An entry of a weight then reaches one unit, so its influence is one number for each state tensor.
Those numbers are the weight's *trace*, of shape `(batch, state tensors, *weight.shape)`. One
backward pass, from ones at all units of a state tensor, gives the derivatives of all those units.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook._types import State, Tensors, Values
from keras_rnnbook.cells import base
from keras_rnnbook.cells.base import Cell
from keras_rnnbook.cells.elementwise import map_weights_to_units
from keras_rnnbook.cells.keras_adapter import has_custom_initial_state
from keras_rnnbook.engines import Transition
from keras_rnnbook.gradients.influence import (
    Block,
    GradientsByIndex,
    Influence,
    InfluenceUpdate,
    balanced_block_size,
)
from keras_rnnbook.gradients.pure import PureModel
from keras_rnnbook.gradients.requirements import rule_cells, weights_read
from keras_rnnbook.graph import Signal, StreamRule
from keras_rnnbook.ops import (
    Weights,
    densify_gradients,
    flatten,
    masks,
    partition,
    scan,
    swap_batch_time,
    unflatten,
    vectorized_map,
)

_AUTO_BLOCK_SIZE = 256  # Longer blocks would only take more memory.

_WeightGradients = list[tuple[keras.Variable, tf.Tensor]]


class ElementwiseCall(NamedTuple):
    """One call of an element-wise cell, for which traces are kept.

    Attributes:
        cell: The cell.
        input_width: The width of its input.
        weight_units: For the index of each trainable weight in `cell.weights`, an array of the
            weight's shape that gives the unit which each entry reaches.
        state_indices: The indices of the cell's state tensors in the model's state. If the cell has
            a read-out, the layer holds its last output in one more state tensor, which comes last.
    """

    cell: Cell
    input_width: int
    weight_units: dict[int, np.ndarray]
    state_indices: list[int]

    @property
    def holds_output(self) -> bool:
        """Whether the layer holds its last output in the state, to repeat it at masked steps."""
        return len(self.state_indices) > len(base.get_state_sizes(self.cell))

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """The shapes of the call's influence tensors, without the batch axis.

        After the traces comes, if the output is held, the input that made it. That has one more
        entry, which is 1 once there has been an input.
        """
        state_count = len(base.get_state_sizes(self.cell))
        shapes = [(state_count, *self.cell.weights[i].shape) for i in self.weight_units]
        if self.holds_output:
            shapes.append((self.input_width + 1,))
        return shapes


def find_elementwise_calls(model: PureModel) -> list[ElementwiseCall]:
    """Return the calls to track, or none if the model needs the full influence matrix.

    It needs that unless element-wise cells' weights are the only trainable ones to reach its state.
    """
    trainable_ids = set(map(id, model.trainable))
    trained_signals: set[Signal] = set()  # These depend on a trainable weight.
    calls = []
    needs_full_matrix = False
    for rule, state_indices in model.split_by_rule(range(len(model.state_specs))):
        # This raises for a false declaration, so it is done for every cell, needed or not.
        unit_maps = [
            map_weights_to_units(cell, input_width)
            for cell, input_width in rule_cells(rule)
            if cell.recurrence_kind == "elementwise"
        ]
        has_trained_input = bool(trained_signals.intersection(rule.call.inputs))
        weight_ids = weights_read(rule, model.trainable)
        if not (has_trained_input or trainable_ids & weight_ids):
            continue
        trained_signals.update(rule.call.outputs)
        if not state_indices:
            continue

        call = None
        if not has_trained_input and len(rule_cells(rule)) == len(unit_maps) == 1:
            call = _as_elementwise_call(rule, unit_maps[0], state_indices, trainable_ids)
        if call is None:
            needs_full_matrix = True
        else:
            calls.append(call)
    return [] if needs_full_matrix else calls


def _as_elementwise_call(
    rule: StreamRule,
    unit_map: dict[int, np.ndarray | None],
    state_indices: list[int],
    trainable_ids: set[int],
) -> ElementwiseCall | None:
    """Describe a call of one element-wise cell. Return None if traces would not be exact for it."""
    ((cell, input_width),) = rule_cells(rule)
    state_sizes = base.get_state_sizes(cell)
    if len(set(state_sizes)) > 1 or rule.calls_layer or has_custom_initial_state(cell):
        return None
    outside_cell = set(map(id, rule.operation.weights)) - set(map(id, cell.weights))
    if trainable_ids & outside_cell:
        return None

    weight_units = {}
    for i, units in unit_map.items():
        if id(cell.weights[i]) in trainable_ids:
            if units is None:  # An entry of this weight reaches several units.
                return None
            weight_units[i] = units
    has_read_out = base.output_state_index(cell) is None
    state_count = len(state_sizes) + has_read_out
    return ElementwiseCall(cell, input_width, weight_units, state_indices[:state_count])


class ElementwiseInfluence(Influence):
    """The exact influence for element-wise cells. It holds the `shapes` of each call in turn."""

    def __init__(
        self,
        model: PureModel,
        calls: list[ElementwiseCall],
        max_block_size: int | None,
        memory_limit: float,
    ) -> None:
        super().__init__(model.dtype, memory_limit)
        self._calls = calls
        self._max_block_size = max_block_size or _AUTO_BLOCK_SIZE
        if model.runs_hop_by_hop:  # Its loop over several hops records no transitions.
            self._max_block_size = 1
        self._trainable_index = {id(variable): i for i, variable in enumerate(model.trainable)}
        self.shapes = [shape for call in calls for shape in call.shapes]

    def block_size(self, window_length: int) -> int:
        return balanced_block_size(window_length, self._max_block_size)

    def advance(
        self, influence: Tensors, block: Block, transitions: list[Transition]
    ) -> InfluenceUpdate:
        cells = [call.cell for call in self._calls]
        transitions = [transition for transition in transitions if transition.cell in cells]
        influences = partition(influence, [len(call.shapes) for call in self._calls])
        by_call = list(zip(self._calls, transitions, influences, strict=True))

        def advance_all() -> Tensors:
            return flatten([self._advance_call(*arguments) for arguments in by_call])

        def past_gradients(by_states: list[State]) -> GradientsByIndex:
            gradients: GradientsByIndex = {}
            for arguments in by_call:
                for variable, gradient in self._past_gradients(*arguments, by_states[0]):
                    index = self._trainable_index.get(id(variable))
                    if index is not None:
                        gradient = tf.cast(gradient, variable.dtype)
                        gradients[index] = gradients.get(index, 0) + gradient
            return gradients

        if block.influence_needed is True:
            next_influence = advance_all()
        else:
            # `tf.cond` unpacks a list of one tensor.
            next_influence = flatten(tf.cond(block.influence_needed, advance_all, influence.copy))
        return InfluenceUpdate(next_influence, [block.state], past_gradients)

    def _advance_call(
        self, call: ElementwiseCall, transition: Transition, influence: Tensors
    ) -> Tensors:
        """Return one call's influence after the block: `M' = J M + D` within each unit."""
        x = base.apply_input_dropout(transition.cell, transition.weights, transition.x)
        valid = masks.materialize(transition.valid, transition.x)
        transition = transition._replace(x=x, valid=valid)
        by_state, by_weights = _unit_jacobians(transition, list(call.weight_units))
        by_state = tf.cast(by_state, self.dtype)

        next_influence = []
        for w, units in enumerate(call.weight_units.values()):
            terms = _spread_over_weight(by_state, units) * influence[w][:, None]
            carried = tf.reduce_sum(terms, axis=2)  # The sum is over the old state tensors.
            next_influence.append(carried + tf.cast(by_weights[w], self.dtype))
        if call.holds_output:
            last_input = masks.first_valid_step(x, masks.last_step_mask(valid))
            flagged = tf.cast(tf.pad(last_input, [[0, 0], [0, 1]], constant_values=1), self.dtype)
            next_influence.append(masks.select(tf.reduce_any(valid, 1), flagged, influence[-1]))
        return next_influence

    def _past_gradients(
        self, call: ElementwiseCall, transition: Transition, influence: Tensors, by_state: State
    ) -> _WeightGradients:
        """Turn the loss's gradient by the model's incoming state into gradients for one call."""
        by_cell_state = [tf.cast(by_state[i], self.dtype) for i in call.state_indices]
        gradients: _WeightGradients = []
        if call.holds_output:
            by_output = by_cell_state.pop()
            through_output, by_weights = _backpropagate_output(transition, influence[-1], by_output)
            by_cell_state = [
                direct + tf.cast(indirect, self.dtype)
                for direct, indirect in zip(by_cell_state, through_output, strict=True)
            ]
            gradients += zip(call.cell.weights, by_weights, strict=True)

        for (i, units), trace in zip(call.weight_units.items(), influence, strict=False):
            terms = _spread_over_weight(tf.stack(by_cell_state, 1), units) * trace
            gradients.append((call.cell.weights[i], tf.reduce_sum(terms, axis=[0, 1])))
        return gradients


def _backpropagate_output(
    transition: Transition, flagged_input: tf.Tensor, by_output: tf.Tensor
) -> tuple[State, Values]:
    """Return the gradients by a cell's incoming state and weights, through its held output.

    Masked time steps repeat the output of an earlier block, so that is computed again under a tape.
    """
    cell, weights = transition.cell, transition.weights
    has_input = flagged_input[:, -1] > 0
    # Ones stand for a missing input, because a cell may have no finite gradient at zero.
    x = masks.select(has_input, flagged_input[:, :-1], tf.ones((), flagged_input.dtype))
    x = tf.cast(x, transition.x.dtype)
    sources = transition.before, list(weights.values)
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch([source for source in flatten(sources) if source.dtype.is_floating])
        output = base.compute_output(cell, weights, cell.project(weights, x), transition.before)
    cotangent = tf.cast(masks.select(has_input, by_output), output.dtype)
    return densify_gradients(tape.gradient(output, sources, cotangent), sources)


def _spread_over_weight(x: tf.Tensor, units: np.ndarray) -> tf.Tensor:
    """Give each entry of a weight the value of its unit in `x`, which is `(..., units)`.

    The result broadcasts to `(..., *weight.shape)`. Axes along which the unit is fixed have size 1.
    """
    for axis in range(units.ndim):
        first = units.take([0], axis)
        if (units == first).all():
            units = first
    return tf.gather(x, units, axis=x.shape.rank - 1)


def _unit_jacobians(transition: Transition, tracked: list[int]) -> tuple[tf.Tensor, Values]:
    """Return the derivatives of each unit's last state in a block, `J` and `D`.

    The time steps of one batch element run side by side as if they were a batch. That makes each
    weight's sum over time one product.

    Returns:
        The derivative by the unit's incoming state, `(batch, state tensors, state tensors, units)`,
        and for each tracked weight the derivative by it, `(batch, state tensors, *weight.shape)`.
    """
    cell, weights = transition.cell, transition.weights
    tracked_values = [weights.values[i] for i in tracked]
    state_indices = range(len(transition.before))
    # `identity[p]` is the cotangent that is one on state tensor `p` and zero on the others.
    zeros = tf.zeros_like(transition.before[0])
    identity = [[zeros + float(p == q) for q in state_indices] for p in state_indices]

    is_single_step = transition.x.shape[1] == 1
    if is_single_step:
        states = [tensor[:, None] for tensor in transition.before]
        cotangents = [tensor[:, None] for tensor in flatten(identity)]
    else:
        states, cotangents, by_incoming_state = _backpropagate_state(transition, identity)
    noise_samples = list(weights.noise_samples.values())
    arguments = (
        transition.x,
        transition.valid,
        states,
        unflatten(identity, cotangents),
        noise_samples,
    )

    def for_batch_element(flat_arguments: Tensors) -> tuple[tf.Tensor, Values]:
        x, valid, state, cotangents, samples = unflatten(arguments, flat_arguments)
        samples = [sample[None] for sample in samples]
        element_weights = replace(
            weights, noise_samples=dict(zip(weights.noise_samples, samples, strict=True))
        )
        sources = state, tracked_values
        with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch(sources)
            projected = cell.project(element_weights, x)
            next_state = _masked_step(cell, element_weights, state, projected, valid)

        all_by_state, all_by_weights = [], []
        for cotangent in cotangents:
            by_sources = tape.gradient(next_state, sources, cotangent)
            by_state, by_weights = densify_gradients(by_sources, sources)
            all_by_state.append(by_state)
            all_by_weights.append(by_weights)
        by_first_state = tf.stack(all_by_state)[:, :, 0]
        return by_first_state, [tf.stack(x) for x in zip(*all_by_weights, strict=True)]

    by_first_state, by_weights = vectorized_map(for_batch_element, flatten(arguments))
    if is_single_step:
        return by_first_state, by_weights
    return tf.transpose(by_incoming_state, [2, 0, 1, 3]), by_weights


def _backpropagate_state(
    transition: Transition, identity: list[State]
) -> tuple[State, Tensors, list[State]]:
    """Run a cell forward over a block, and then backward from each cotangent in `identity`.

    Returns:
        The state before each time step; the derivatives of the last state by the state after each
        time step, as a flat list; both `(batch, time, units)`. Then its derivatives by the incoming
        state, each `(batch, units)`.
    """
    cell, weights = transition.cell, transition.weights
    step = partial(_masked_step, cell, weights)

    def forward(state: State, inputs: Tensors) -> tuple[State, Tensors]:
        return step(state, *inputs), state

    def backward(
        cotangents: list[State], state_and_inputs: tuple[State, Tensors]
    ) -> tuple[list[State], Tensors]:
        state, inputs = state_and_inputs
        with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch(state)
            next_state = step(state, *inputs)
        earlier = [
            densify_gradients(tape.gradient(next_state, state, c), state) for c in cotangents
        ]
        return earlier, flatten(cotangents)

    projected = base.project_sequence(cell, weights, swap_batch_time(transition.x))
    inputs = [projected, swap_batch_time(transition.valid)]
    dtypes = [tensor.dtype for tensor in transition.before]
    _, states = scan(forward, transition.before, inputs, dtypes)
    by_incoming_state, cotangents = scan(
        backward, identity, (states, inputs), dtypes * len(identity), reverse=True
    )
    states = [swap_batch_time(x) for x in states]
    cotangents = [swap_batch_time(x) for x in cotangents]
    return states, cotangents, by_incoming_state


def _masked_step(
    cell: Cell, weights: Weights, state: State, projected: tf.Tensor, valid: tf.Tensor
) -> State:
    """Return the cell's next state, which is the old one where the time step is not valid."""
    next_state = base.compute_next_state(cell, weights, projected, state)
    return masks.select_state(valid, next_state, state)
