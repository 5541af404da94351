"""Exact RTRL for cells whose units each read only their own past (Zucchet et al. 2023).

An entry of a weight reaches one unit, so its influence is one number for each piece of the state.
And one backward pass, from ones at all the units of a piece, gives the derivatives of them all.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook._types import State, Tensors, Values
from keras_rnnbook.cells import base
from keras_rnnbook.cells.base import Cell
from keras_rnnbook.cells.elementwise import map_weights_to_units
from keras_rnnbook.cells.keras_adapter import has_custom_initial_state
from keras_rnnbook.engines import Transition
from keras_rnnbook.gradients.influence import Advanced, Block, Influence, even_blocks
from keras_rnnbook.gradients.pure import PureModel, rule_cells
from keras_rnnbook.ops import (
    densify_gradients,
    flatten,
    masks,
    partition,
    scan,
    swap_batch_time,
    unflatten,
    vectorized_map,
)

_BLOCK = 256


class Tracked(NamedTuple):
    """One call of a cell. Its influence is a trace `(pieces, *shape)` for each weight."""

    cell: Cell
    width: int  # of its input
    units: dict[int, np.ndarray]  # by a weight's place in the cell: the unit of each entry
    pieces: list[int]  # their places in the model's state; a read-out that is kept comes last

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """With a read-out, also the input that made it, and a one if there was any."""
        count = len(base.get_state_sizes(self.cell))
        traces = [(count, *self.cell.weights[i].shape) for i in self.units]
        return traces + [(self.width + 1,)] * (len(self.pieces) - count)


def tracked_calls(model: PureModel) -> list[Tracked] | None:
    """None unless those cells' own weights are all that shapes the model's state."""
    found, learned = [], set(map(id, model.trainable))
    shaped, dense_too = set[object](), False  # the signals that depend on a trainable weight
    for rule, places in model.split_by_rule(range(len(model.state_specs))):
        cells = rule_cells(rule)
        claims = [
            map_weights_to_units(c, n) for c, n in cells if c.recurrence_kind == "elementwise"
        ]
        fed = bool(shaped.intersection(rule.call.inputs))
        if not fed and learned.isdisjoint(map(id, getattr(rule.operation, "weights", []))):
            continue
        shaped.update(rule.call.outputs)
        if not places:
            continue
        if (
            fed
            or not len(cells) == len(claims) == 1
            or len(set(base.get_state_sizes(cells[0][0]))) > 1
        ):
            dense_too = True
            continue
        ((cell, width),) = cells
        own = {i: x for i, x in claims[0].items() if id(cell.weights[i]) in learned}
        units = {i: x for i, x in own.items() if x is not None}
        outside = learned.intersection(map(id, rule.operation.weights)) - set(map(id, cell.weights))
        dense_too |= (
            len(units) < len(own)
            or bool(outside)
            or rule.calls_layer
            or has_custom_initial_state(cell)
        )
        count = len(base.get_state_sizes(cell)) + (base.output_state_index(cell) is None)
        found.append(Tracked(cell, width, units, places[:count]))
    return found if found and not dense_too else None


class ElementwiseInfluence(Influence):
    def __init__(
        self, model: PureModel, calls: list[Tracked], block: int | None, memory_limit: float
    ) -> None:
        super().__init__(model.dtype, memory_limit)
        self._calls, self._block = calls, 1 if model.by_step else block or _BLOCK
        self._places = {id(variable): i for i, variable in enumerate(model.trainable)}
        self.shapes = [shape for call in calls for shape in call.shapes]

    def block_size(self, steps: int) -> int:
        return even_blocks(steps, self._block)

    def advance(self, influence: Tensors, block: Block, steps: list[Transition]) -> Advanced:
        cells = [call.cell for call in self._calls]
        runs = [run for run in steps if run.cell in cells]
        held = partition(influence, [len(call.shapes) for call in self._calls])
        calls = list(zip(self._calls, runs, held, strict=True))

        def moved() -> Tensors:
            return [x for call in calls for x in self._moved(*call)]

        def pull(d_states: list[State]) -> dict[int, tf.Tensor]:
            gradients: dict[int, tf.Tensor] = {}
            for call, run, own in calls:
                for variable, d in self._pulled(call, run, own, d_states[0]):
                    if (place := self._places.get(id(variable))) is not None:
                        gradients[place] = gradients.get(place, 0) + tf.cast(d, variable.dtype)
            return gradients

        after = moved() if block.needed is True else tf.cond(block.needed, moved, influence.copy)
        return flatten(after), [block.state], pull

    def _moved(self, call: Tracked, run: Transition, influence: Tensors) -> Tensors:
        x, valid = (
            base.apply_input_dropout(run.cell, run.weights, run.x),
            masks.materialize(run.valid, run.x),
        )
        by_state, by_weights = _jacobians(run._replace(x=x, valid=valid), list(call.units))
        by_state, after = tf.cast(by_state, self.dtype), []
        for units, trace, own in zip(call.units.values(), influence, by_weights, strict=False):
            carried = tf.reduce_sum(_by_entry(by_state, units) * trace[:, None], axis=2)
            after.append(carried + tf.cast(own, self.dtype))
        for kept in influence[len(after) :]:
            latest = tf.pad(
                masks.first_valid_step(x, masks.last_step_mask(valid)),
                [[0, 0], [0, 1]],
                constant_values=1,
            )
            after.append(masks.select(tf.reduce_any(valid, 1), tf.cast(latest, self.dtype), kept))
        return after

    def _pulled(
        self, call: Tracked, run: Transition, influence: Tensors, d_state: State
    ) -> list[tuple[keras.Variable, tf.Tensor]]:
        cell, weights, found = run.cell, run.weights, list[Any]()
        d = [tf.cast(d_state[i], self.dtype) for i in call.pieces]
        # Masked steps repeat the last read-out, which is made again for its gradient.
        for kept in influence[len(call.units) :]:
            seen, sources = kept[:, -1] > 0, (run.before, list(weights.values))
            x = tf.cast(masks.select(seen, kept[:, :-1], tf.ones((), kept.dtype)), run.x.dtype)
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch([x for x in flatten(sources) if x.dtype.is_floating])
                y = base.compute_output(cell, weights, cell.project(weights, x), run.before)
            d_output = tf.cast(masks.select(seen, d.pop()), y.dtype)
            d_before, direct = densify_gradients(tape.gradient(y, sources, d_output), sources)
            d = [a + tf.cast(b, self.dtype) for a, b in zip(d, d_before, strict=True)]
            found += zip(cell.weights, direct, strict=True)
        for (i, units), trace in zip(call.units.items(), influence, strict=False):
            through = _by_entry(tf.stack(d, 1), units) * trace
            found.append((cell.weights[i], tf.reduce_sum(through, axis=[0, 1])))
        return found


def _by_entry(x: tf.Tensor, units: np.ndarray) -> tf.Tensor:
    """From `(..., units)` to what broadcasts over the entries of a weight, `(..., *shape)`."""
    for axis in range(units.ndim):
        if (units == (first := units.take([0], axis))).all():
            units = first
    return tf.gather(x, units, axis=x.shape.rank - 1)


def _jacobians(run: Transition, learned: list[int]) -> tuple[tf.Tensor, Values]:
    """Each unit's last state by its first, `(batch, pieces, pieces, units)`, and by its weights.

    A row's steps stand in for a batch, which makes each weight's sum over time one product.
    """
    cell, weights, pieces = run.cell, run.weights, range(len(run.before))
    sources = [weights.values[i] for i in learned]
    first = run.before[0]
    ones = [[tf.zeros_like(first) + float(p == q) for q in pieces] for p in pieces]
    if single := run.x.shape[1] == 1:
        states, cotangents = [x[:, None] for x in run.before], [x[:, None] for x in flatten(ones)]
    else:
        states, cotangents, by_state = _through(run, ones)
    given = (
        run.x,
        run.valid,
        states,
        unflatten(ones, cotangents),
        list(weights.noise_samples.values()),
    )

    def row(flat: Tensors) -> tuple[tf.Tensor, Values]:
        x, valid, before, seeds, draws = unflatten(given, flat)
        own = replace(
            weights,
            noise_samples=dict(zip(weights.noise_samples, (d[None] for d in draws), strict=True)),
        )
        with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch(both := (before, sources))
            after = _step(cell, own, before, cell.project(own, x), valid)
        d_before, d_weights = zip(
            *(densify_gradients(tape.gradient(after, both, d), both) for d in seeds), strict=True
        )
        return tf.stack(d_before)[:, :, 0], list(map(tf.stack, zip(*d_weights, strict=True)))

    immediate, by_weights = vectorized_map(row, flatten(given))
    return immediate if single else tf.transpose(by_state, [2, 0, 1, 3]), by_weights


def _through(run: Transition, ones: list[State]) -> tuple[State, Tensors, list[State]]:
    """The state before each step, and the last state's derivative by the one after each step,
    all `(batch, time, units)`. Also that by the first.
    """
    step, dtypes = partial(_step, run.cell, run.weights), [x.dtype for x in run.before]
    rows = (
        base.project_sequence(run.cell, run.weights, swap_batch_time(run.x)),
        swap_batch_time(run.valid),
    )

    def backward(cotangents: list[State], at: Any) -> tuple[list[State], Tensors]:
        before, row = at
        with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch(before)
            after = step(before, *row)
        earlier = [densify_gradients(tape.gradient(after, before, d), before) for d in cotangents]
        return earlier, flatten(cotangents)

    _, states = scan(lambda h, row: (step(h, *row), h), run.before, rows, dtypes)
    first, cotangents = scan(backward, ones, (states, rows), dtypes * len(ones), reverse=True)
    return list(map(swap_batch_time, states)), list(map(swap_batch_time, cotangents)), first


def _step(cell: Cell, weights: Any, state: State, projected: tf.Tensor, valid: tf.Tensor) -> State:
    return masks.select_state(
        valid, base.compute_next_state(cell, weights, projected, state), state
    )
