"""Runs a plain LSTM or GRU by cuDNN, where that is possible and wanted."""

import math
from dataclasses import replace
from functools import partial

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Arrays, State
from keras_rnnbook.cells import GRUCell, LSTMCell
from keras_rnnbook.cells.stacked import is_built_in
from keras_rnnbook.engines.types import Context, UnrollInputs, UnrollResult
from keras_rnnbook.engines.unrolls import UnrollFn, packed_unroll, static_unroll
from keras_rnnbook.ops import densify_gradients, flatten, masks, pad_to

_DTYPES = (tf.float16, tf.float32, tf.float64)
# At these widths the loop beat cuDNN on an H100. docs/performance.md has the figures.
_UNITS_FOR_THE_LOOP = range(256, 513)
# The trial has a whole sequence, padding on each side, a gap, and no valid time step at all.
_TRIAL_MASK = np.array([[1, 1, 1, 1], [1, 1, 0, 0], [0, 0, 1, 1], [1, 0, 0, 1], [0, 0, 0, 0]], bool)
# As a share of a result's largest value. A GPU multiplies float32 with the precision of float16.
_TRIAL_TOLERANCE = 2e-2


def should_use_cudnn(inputs: UnrollInputs, has_compiled_loop: bool) -> bool:
    """Return whether to give these sequences to `cudnn_unroll`.

    Args:
        inputs: The cell and its sequences.
        has_compiled_loop: Whether XLA would compile the loop that would run otherwise.
    """
    if not (inputs.use_cudnn and _can_use_cudnn(inputs)):
        return False
    if inputs.use_cudnn == "auto" and has_compiled_loop and _loop_is_faster(inputs):
        return False
    return inputs.programs.get("cuDNN agrees", partial(_passes_trial, inputs))


def cudnn_unroll(inputs: UnrollInputs) -> UnrollResult:
    """Run all time steps in one operation of cuDNN's, under any mask."""

    def kernel(x: tf.Tensor, lengths: tf.Tensor) -> tuple[tf.Tensor, State]:
        # cuDNN refuses an empty batch and an empty sequence, so those get a step that is discarded.
        batch_size, steps, _ = keras.ops.shape(x)
        mask = None
        if inputs.context.mask is not None:
            mask = masks.from_lengths(tf.maximum(_at_least_one(lengths), 1), tf.maximum(steps, 1))
        outputs, state = _compat.run_cudnn(
            inputs.cell,
            list(inputs.weights.values),
            _at_least_one(_at_least_one(x), axis=1),
            list(map(_at_least_one, inputs.state)),
            mask,
        )
        state = masks.select_state(lengths > 0, [s[:batch_size] for s in state], inputs.state)
        for final, initial in zip(state, inputs.state, strict=True):
            final.set_shape(initial.shape)
        return outputs[:batch_size, :steps], state

    return packed_unroll(inputs, kernel)


def _can_use_cudnn(inputs: UnrollInputs) -> bool:
    cell = inputs.cell
    return (
        type(cell) in (LSTMCell, GRUCell)
        and _compat.keras_would_use_cudnn(cell)
        and is_built_in(cell)
        and not (cell.layer_norm or getattr(cell, "proj_size", 0))
        and inputs.x.dtype in _DTYPES
        # XLA has no such operation, and its gradient has no gradient.
        and not _compat.inside_xla()
        and not _compat.may_differentiate_twice([inputs.x, *inputs.state, *inputs.weights.values])
    )


def _loop_is_faster(inputs: UnrollInputs) -> bool:
    """Return whether the compiled loop was measured to be faster. Only float32 was measured."""
    return inputs.x.dtype == tf.float32 and inputs.cell.units in _UNITS_FOR_THE_LOOP


def _at_least_one(x: tf.Tensor, axis: int = 0) -> tf.Tensor:
    """Pad an axis with zeros if it turns out to be empty."""
    return x if x.shape[axis] else pad_to(x, tf.maximum(tf.shape(x)[axis], 1), axis)


def _passes_trial(inputs: UnrollInputs) -> bool:
    """Compare cuDNN with the cell's own steps on random numbers, and warn if they differ."""

    def find_problem() -> str | None:
        expected = _run_trial(static_unroll, inputs)
        try:
            actual = _run_trial(cudnn_unroll, inputs)
        except (NotImplementedError, tf.errors.OpError) as error:
            return f"It raised {error!r}"
        for found, wanted in zip(actual, expected, strict=True):
            error_share = abs(found - wanted).max() / abs(wanted).max()
            if not error_share <= _TRIAL_TOLERANCE:
                return f"An output or a gradient differs by {error_share:.0%}"
        return None

    problem = _compat.call_eagerly(find_problem)
    if problem:
        _checks.warn(
            f"cuDNN does not compute what {_checks.describe(inputs.cell)} does, so the layer runs "
            f"without it. {problem}. Check the installation of cuDNN, or pass `use_cudnn=False`."
        )
    return problem is None


def _run_trial(unroll: UnrollFn, like: UnrollInputs) -> Arrays:
    """Return the results and the gradients of a cell, at random weights, inputs and states."""
    random = np.random.default_rng(0)

    def sample(*shape: int, scale: float = 1) -> tf.Tensor:
        return tf.constant(random.normal(0, scale, shape), like.x.dtype)

    batch_size, steps = _TRIAL_MASK.shape
    x = sample(batch_size, steps, like.x.shape[2])
    state = [sample(batch_size, tensor.shape[1]) for tensor in like.state]
    values = [sample(*v.shape, scale=1 / math.sqrt(v.shape[0])) for v in like.weights.values]
    inputs = like._replace(
        weights=replace(like.weights, values=values, noise_samples={}),
        x=x,
        state=state,
        context=Context(tf.constant(_TRIAL_MASK)),
    )
    sources = [x, *state, *values]
    with tf.GradientTape() as tape:
        tape.watch(sources)
        results = flatten(unroll(inputs))
    gradients = tape.gradient(results, sources, [sample(*y.shape) for y in results])
    return [np.asarray(y, float) for y in results + densify_gradients(gradients, sources)]
