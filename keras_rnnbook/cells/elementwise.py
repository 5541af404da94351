"""Verifies, on random numbers, that a cell is element-wise or linear as it declares."""

import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Arrays, State, Tensors
from keras_rnnbook.cells.base import Cell, compute_next_state, get_state_sizes
from keras_rnnbook.ops import Weights, densify_gradients

# The batch is large enough that a ReLU hides no path from all of its elements.
_BATCH_SIZE = 32
# The standard deviation of the random values of vectors and scalars, such as biases.
_VECTOR_WEIGHT_SCALE = 0.3
# A step that clips its state is linear near zero, so linearity is tested on large states too.
_STATE_SCALES = (1, 1000)
_FULL_PRECISION_TOLERANCE = 100 * float(np.finfo(np.float32).eps)
_HALF_PRECISION_TOLERANCE = 0.03

# These stand in for the index of the unit that a value reaches.
_NO_UNIT = -1
_SEVERAL_UNITS = -2

_ELEMENTWISE_DECLARATION = 'recurrence_kind = "elementwise"'
_LINEAR_DECLARATION = "linear_in_state = True"


def is_linear(cell: Cell) -> bool:
    """Return whether the cell declares all that a parallel scan needs."""
    return cell.recurrence_kind == "elementwise" and cell.linear_in_state


def map_weights_to_units(cell: Cell, input_size: int) -> dict[int, np.ndarray | None]:
    """Verify an element-wise cell's declarations, and find the unit that each weight entry moves.

    Returns:
        For the index of each weight that reaches the state, an integer array of its shape with
        each entry's unit. It is None if some entry reaches several units.

    Raises:
        ValueError: If the cell is not element-wise, or declares falsely that it is linear.
    """
    return _compat.call_eagerly(lambda: _verify_and_map_weights(cell, input_size))


def linear_coefficients(
    cell: Cell, weights: Weights, projected: tf.Tensor
) -> tuple[list[State], State]:
    """Return `a` and `b` of a linear cell's step, `next_state[p] = Σ a[p][q] state[q] + b[p]`."""
    zero_state = [
        tf.zeros((tf.shape(projected)[0], size), projected.dtype) for size in get_state_sizes(cell)
    ]
    # The difference of two steps would round `a` to the precision of `b`, so a tape finds it.
    with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
        tape.watch(zero_state)
        b = compute_next_state(cell, weights, projected, zero_state)
    a = [densify_gradients(tape.gradient(tensor, zero_state), zero_state) for tensor in b]
    return a, b


def _verify_and_map_weights(cell: Cell, input_size: int) -> dict[int, np.ndarray | None]:
    generator = np.random.default_rng(0)

    def sample(shape: tuple[int, ...], scale: float = 1) -> tf.Tensor:
        return tf.cast(generator.normal(0, scale, shape), cell.compute_dtype)

    weights = _make_random_weights(cell, sample)
    state_sizes = get_state_sizes(cell)
    state = [sample((_BATCH_SIZE, size)) for size in state_sizes]
    float_weights = {i: x for i, x in enumerate(weights.values) if x.dtype.is_floating}
    sources = [*state, *float_weights.values()]
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(sources)
        projected = cell.project(weights, sample((_BATCH_SIZE, input_size)))
        next_state = compute_next_state(cell, weights, projected, state)

    def find_entries_that_reach(selected_units: np.ndarray) -> Arrays:
        cotangents = [sample(x.shape) * selected_units[: x.shape[1]] for x in next_state]
        gradients = densify_gradients(tape.gradient(next_state, sources, cotangents), sources)
        return [abs(gradient.numpy()) > 0 for gradient in gradients]

    reached = _find_reached_units(find_entries_that_reach, sources, max(state_sizes))
    for units in reached[: len(state)]:
        same_unit = np.arange(units.shape[1])
        if ((units != _NO_UNIT) & (units != same_unit)).any():
            raise _declaration_error(cell, _ELEMENTWISE_DECLARATION, "a unit reads another's past")
    if cell.linear_in_state:
        _verify_linearity(cell, weights, projected, state)

    units_by_weight: dict[int, np.ndarray | None] = {}
    for index, units in zip(float_weights, reached[len(state) :], strict=True):
        if (units == _SEVERAL_UNITS).any():
            units_by_weight[index] = None
        elif (units != _NO_UNIT).any():
            units_by_weight[index] = np.maximum(units, 0)
    return units_by_weight


def _make_random_weights(cell: Cell, sample: Callable[..., tf.Tensor]) -> Weights:
    """Return the cell's weights, with random values in the place of the trainable ones."""
    values = []
    for variable in cell.weights:
        value = tf.convert_to_tensor(variable.numpy())
        if not value.dtype.is_floating:
            values.append(value)
        elif not variable.trainable:
            # A frozen weight, such as a mask of connections, may be what makes it element-wise.
            values.append(tf.cast(value, cell.compute_dtype))
        elif value.shape.rank > 1:
            values.append(sample(value.shape, scale=1 / math.sqrt(value.shape[0])))
        else:
            values.append(sample(value.shape, scale=_VECTOR_WEIGHT_SCALE))
    return Weights(cell.weights, values, noise_samples={})


def _find_reached_units(
    find_entries_that_reach: Callable[[np.ndarray], Arrays], sources: Tensors, num_units: int
) -> Arrays:
    """Return, for each entry of each source, the unit it reaches, `_NO_UNIT` or `_SEVERAL_UNITS`.

    The unit's index is found bit by bit. That takes two backward passes for each bit, instead of
    one for each unit: one from the units that have the bit set, and one from the others.
    """
    indices = np.arange(num_units)
    reached = [np.zeros(source.shape, int) for source in sources]
    for bit in 2 ** np.arange(num_units.bit_length()):
        has_bit = (indices & bit) > 0
        with_bit = find_entries_that_reach(has_bit)
        without_bit = find_entries_that_reach(~has_bit)
        for units, reaches_set, reaches_clear in zip(reached, with_bit, without_bit, strict=True):
            units += bit * (reaches_set & (units >= 0))
            units[(units != _SEVERAL_UNITS) & ~reaches_set & ~reaches_clear] = _NO_UNIT
            units[reaches_set & reaches_clear] = _SEVERAL_UNITS
    return reached


def _verify_linearity(cell: Cell, weights: Weights, projected: tf.Tensor, state: State) -> None:
    """Raise a ValueError unless the step equals what `linear_coefficients` makes of it."""
    if len(set(get_state_sizes(cell))) > 1:
        raise _declaration_error(cell, _LINEAR_DECLARATION, "its state tensors differ in width")
    is_half_precision = projected.dtype.size < tf.float32.size
    tolerance = _HALF_PRECISION_TOLERANCE if is_half_precision else _FULL_PRECISION_TOLERANCE
    a, b = linear_coefficients(cell, weights, projected)
    for scale in _STATE_SCALES:
        scaled_state = [scale * tensor for tensor in state]
        next_state = compute_next_state(cell, weights, projected, scaled_state)
        for factors, offset, actual in zip(a, b, next_state, strict=True):
            terms = np.array([offset, *map(tf.multiply, factors, scaled_state)], float)
            error = abs(terms.sum(axis=0) - np.array(actual, float))
            if (error > tolerance * abs(terms).max()).any():
                raise _declaration_error(
                    cell, _LINEAR_DECLARATION, "its step is not linear in the state"
                )


def _declaration_error(cell: Cell, declaration: str, fault: str) -> ValueError:
    return ValueError(
        f"Expected {_checks.describe(cell)} to be as it declares, `{declaration}`, but {fault}. "
        "Fix its `step`, or remove the declaration."
    )
