"""Holds a cell to its claim that each unit reads only its own past, by trying it on numbers."""

import math

import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import State
from keras_rnnbook.cells.base import Cell, compute_next_state, get_state_sizes
from keras_rnnbook.ops import Weights, densify_gradients

_ROWS = 32  # enough that a ReLU hides no path from all of them
_NONE, _SEVERAL = -1, -2


def is_linear(cell: Cell) -> bool:
    """Whether it claims all that a parallel scan needs."""
    return cell.recurrence_kind == "elementwise" and cell.linear_in_state


def map_weights_to_units(cell: Cell, width: int) -> dict[int, np.ndarray | None]:
    """For the place of each weight that reaches the state, the unit that each entry reaches.

    None if an entry reaches several. A cell whose claims are false is refused.
    """
    return _compat.call_eagerly(lambda: _tried(cell, width))


def linear_coefficients(
    cell: Cell, weights: Weights, projected: tf.Tensor
) -> tuple[list[State], State]:
    """`a` and `b` of a linear cell's step, which is `h'[p] = Σ a[p][q] h[q] + b[p]` for pieces."""
    zeros = [tf.zeros((tf.shape(projected)[0], n), projected.dtype) for n in get_state_sizes(cell)]
    # By a tape, as the difference of two steps would round `a` to the size of `b`.
    with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
        tape.watch(zeros)
        b = compute_next_state(cell, weights, projected, zeros)
    return [densify_gradients(tape.gradient(piece, zeros), zeros) for piece in b], b


def _tried(cell: Cell, width: int) -> dict[int, np.ndarray | None]:
    generator = np.random.default_rng(0)

    def random(shape: tuple[int, ...], scale: float) -> tf.Tensor:
        return tf.cast(generator.normal(0, scale, shape), cell.compute_dtype)

    def own(value: tf.Tensor) -> tf.Tensor:
        scale = 1 / math.sqrt(value.shape[0]) if value.shape.rank > 1 else 0.3
        return random(value.shape, scale) if value.dtype.is_floating else value

    # A frozen weight, such as a mask of connections, may be what makes the claim true.
    values = [tf.convert_to_tensor(v.numpy()) for v in cell.weights]
    values = [
        own(x) if v.trainable or not x.dtype.is_floating else tf.cast(x, cell.compute_dtype)
        for v, x in zip(cell.weights, values, strict=True)
    ]
    weights = Weights(cell.weights, values, {})
    before = [random((_ROWS, n), 1) for n in get_state_sizes(cell)]
    real = {i: x for i, x in enumerate(values) if x.dtype.is_floating}
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(sources := [*before, *real.values()])
        projected = cell.project(weights, random((_ROWS, width), 1))
        after = compute_next_state(cell, weights, projected, before)

    def reached(chosen: np.ndarray) -> list[np.ndarray]:
        seeds = [random(x.shape, 1) * chosen[: x.shape[1]] for x in after]
        return [
            abs(d.numpy()) > 0
            for d in densify_gradients(tape.gradient(after, sources, seeds), sources)
        ]

    # Two backward passes for each bit of a unit's number, in the place of one for each unit.
    numbers = np.arange(max(get_state_sizes(cell)))
    units = [np.zeros(x.shape, int) for x in sources]
    for bit in 2 ** np.arange(len(numbers).bit_length()):
        both = reached(numbers & bit > 0), reached(numbers & bit == 0)
        for unit, ones, zeros in zip(units, *both, strict=True):
            unit += bit * (ones & (unit >= 0))
            unit[(unit != _SEVERAL) & ~ones & ~zeros] = _NONE
            unit[ones & zeros] = _SEVERAL
    if any(((x != _NONE) & (x != numbers[: x.shape[1]])).any() for x in units[: len(before)]):
        raise _false(cell, 'recurrence_kind = "elementwise"', "a unit reads another's past")
    if cell.linear_in_state:
        _check_linear(cell, weights, projected, before)
    return {
        i: None if (unit == _SEVERAL).any() else np.maximum(unit, 0)
        for i, unit in zip(real, units[len(before) :], strict=True)
        if (unit != _NONE).any()
    }


def _check_linear(cell: Cell, weights: Weights, projected: tf.Tensor, state: State) -> None:
    if len(set(get_state_sizes(cell))) > 1:
        raise _false(cell, "linear_in_state = True", "the pieces of its state differ in width")
    a, b = linear_coefficients(cell, weights, projected)
    tolerance = max(100 * float(np.finfo(np.float32).eps), 0.03 * (projected.dtype.size < 4))
    for scale in 1, 1000:  # A clipped state is linear near zero.
        before = [scale * piece for piece in state]
        for row, offset, found in zip(
            a, b, compute_next_state(cell, weights, projected, before), strict=True
        ):
            terms = np.array([offset, *map(tf.multiply, row, before)], float)
            if (abs(terms.sum(0) - np.array(found, float)) > tolerance * abs(terms).max()).any():
                raise _false(cell, "linear_in_state = True", "its step is not linear in the state")


def _false(cell: Cell, claim: str, fault: str) -> ValueError:
    return ValueError(
        f"Expected {_checks.describe(cell)} to be as it declares, `{claim}`, but {fault}. Mend its "
        "`step`, or take the declaration back."
    )
