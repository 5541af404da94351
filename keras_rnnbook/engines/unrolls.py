"""The ways to do a job. Where several apply, they give the same numbers."""

from collections.abc import Callable
from dataclasses import replace

import tensorflow as tf

from keras_rnnbook._types import State, Tensors, Values
from keras_rnnbook.cells import base, elementwise
from keras_rnnbook.engines.loop_passes import Constants, Primals
from keras_rnnbook.engines.time_loop import TimeLoop
from keras_rnnbook.engines.types import UnrollInputs, UnrollResult
from keras_rnnbook.ops import (
    ProductFn,
    Weights,
    accumulation_dtype,
    linear_scan,
    masks,
    merge_leading_axes,
    split_leading_axis,
    swap_batch_time,
)

UnrollFn = Callable[[UnrollInputs], UnrollResult]


def single_step_unroll(job: UnrollInputs) -> UnrollResult:
    cell, weights, x, before, context, *_ = job
    x, valid = tf.squeeze(x, 1), None if context.mask is None else tf.squeeze(context.mask, 1)
    y, after = base.run_step(cell, weights, x, before, valid)
    y = masks.select(valid, y) if base.output_state_index(cell) is None else y
    return UnrollResult(tf.expand_dims(y, 1), y, after)


def static_unroll(job: UnrollInputs) -> UnrollResult:
    """In Python, so that no loop is traced or compiled. It suits a few steps."""
    cell, weights, x, state, context, *_ = job
    outputs = [tf.zeros((tf.shape(x)[0], cell.output_size), x.dtype)]
    if (piece := base.output_state_index(cell)) is not None:
        outputs = [state[piece]]
    for t in range(x.shape[1]):
        valid = None if context.mask is None else context.mask[:, t]
        y, state = base.run_step(cell, weights, x[:, t], state, valid)
        outputs.append(masks.select(valid, y, outputs[-1]))
    return UnrollResult(tf.stack(outputs[1:], axis=1), outputs[-1], state)


def packed_unroll(
    job: UnrollInputs, kernel: Callable[[tf.Tensor, tf.Tensor], tuple[tf.Tensor, State]]
) -> UnrollResult:
    """By a kernel that knows no masks, `(sequences, lengths) -> (outputs, state)`.

    It gets each row's valid steps at the row's front, and may leave the output's piece None.
    """
    cell, weights, x, before, context, *_ = job
    x, mask, i = (
        base.apply_input_dropout(cell, weights, x),
        context.mask,
        base.output_state_index(cell) or 0,
    )
    lengths = masks.lengths(masks.materialize(mask, x))
    y, after = kernel(x if mask is None else masks.pack(x, mask), lengths)
    if after[i] is None:
        after[i] = tf.squeeze(masks.output_after(y, before[i], lengths[:, None]), 1)
    y = y if mask is None else masks.output_after(y, before[i], masks.cumulative_lengths(mask))
    y.set_shape([*x.shape[:2], cell.output_size])
    return UnrollResult(y, after[i], after)


def convolution_unroll(job: UnrollInputs) -> UnrollResult:
    """All steps at once, for a cell whose delay lines are all fed from the input."""
    cell, lines = job.cell, job.cell.delay_lines

    def kernel(x: tf.Tensor, lengths: tf.Tensor) -> tuple[tf.Tensor, State]:
        signals = tf.split(x, [line.channels for line in lines], 2) if lines[1:] else [x]
        parts = zip(lines, job.state[1:], signals, strict=True)
        runs = [line.read_sequence(past, signal, lengths) for line, past, signal in parts]
        y = cell.respond(
            job.weights, merge_leading_axes(tf.concat([t for taps, _ in runs for t in taps], 2))
        )
        y = tf.reshape(y, [tf.shape(x)[0], tf.shape(x)[1], cell.units])
        return y, [None, *(past for _, past in runs)]

    return packed_unroll(job, kernel)


def dynamic_unroll(job: UnrollInputs, xla: bool = False, bare: bool = False) -> UnrollResult:
    """Step after step: compiled if `xla`, and with no gradient if `bare`."""
    cell, weights, x, state, context, return_sequences, programs = job
    x = swap_batch_time(base.apply_input_dropout(cell, weights, x))
    projected, widths = base.project_sequence(cell, weights, x), base.get_state_sizes(cell)
    noises = tuple(
        n for n in base.get_noise_sources(cell, x.shape[-1]) if n in context.noise_samples
    )
    draws, variables = [context.noise_samples[n] for n in noises], weights.variables
    count, piece = len(state), base.output_state_index(cell)
    # The read-out is the only product of an element-wise cell, so it is left for after the loop.
    if later := piece is None and cell.recurrence_kind == "elementwise":
        state, piece = [tf.concat(state, 1)], 0
    elif piece is None:  # It rides along as one more piece, so masked steps hold it too.
        state, piece = [*state, tf.zeros((tf.shape(x)[1], cell.output_size), x.dtype)], count

    def step(values: Values, draws: Tensors, x: tf.Tensor, state: State, dot: ProductFn) -> State:
        bound = Weights(variables, values, dict(zip(noises, draws, strict=True)), dot)
        if later:
            return [
                tf.concat(base.compute_next_state(cell, bound, x, tf.split(state[0], widths, 1)), 1)
            ]
        y, after = base.run_projected_step(cell, bound, x, state[:count])
        return [*after, y] if piece == count else after

    primals = Primals(projected, state, list(weights.values))
    key = noises, projected.shape[-1], projected.dtype
    run = programs.get(key, lambda: TimeLoop(step, piece, cell, primals, draws))
    if bare:
        y, after = run.bare(
            primals, Constants(draws, swap_batch_time(context.mask), None, return_sequences)
        )
    else:
        y, after = run(primals, draws, job, xla and cell.supports_jit)
    if later:
        states = None if y is None else tf.split(y, widths, 2)
        return _read_out(job, projected, states, tf.split(after[0], widths, 1))
    return UnrollResult(
        swap_batch_time(y), after[piece], after[:count]
    )  # swapped here, as XLA transposes slowly


def parallel_unroll(job: UnrollInputs) -> UnrollResult:
    """By a scan of logarithmic depth, for an element-wise cell that is linear in its state."""
    cell, weights, x, before, context, _, programs = job
    programs.get("claims", lambda: elementwise.map_weights_to_units(cell, x.shape[-1]))
    projected = base.project_sequence(cell, weights, base.apply_input_dropout(cell, weights, x))
    a, b = elementwise.linear_coefficients(
        cell, _for_each_step(weights, x, 1), merge_leading_axes(projected)
    )

    def stacked(pieces: State) -> tf.Tensor:
        return tf.cast(
            tf.stack([split_leading_axis(piece, x) for piece in pieces], 2),
            accumulation_dtype(x.dtype),
        )

    a, b = tf.stack(list(map(stacked, a)), 2), stacked(b)
    a = masks.select(context.mask, a, tf.eye(len(before), dtype=a.dtype)[..., None])
    # The state comes in as one more step, the first.
    a = tf.pad(a, [[0, 0], [1, 0], [0, 0], [0, 0], [0, 0]])
    start = tf.cast(tf.stack(before, 1), b.dtype)[:, None]
    h = tf.cast(linear_scan(a, tf.concat([start, masks.select(context.mask, b)], 1)), x.dtype)
    states, after = tf.unstack(h[:, 1:], axis=2), tf.unstack(h[:, -1], axis=1)
    if (piece := base.output_state_index(cell)) is not None:
        return UnrollResult(states[piece], after[piece], after)
    states = list(map(swap_batch_time, states)) if job.return_sequences else None
    return _read_out(job, swap_batch_time(projected), states, after)


def _read_out(
    job: UnrollInputs, projected: tf.Tensor, states: State | None, after: State
) -> UnrollResult:
    """At the last valid step, and at all if their `states` are given. Sequences are time-major."""
    cell, weights, x, _, context, *_ = job
    valid = masks.materialize(context.mask, x)
    ends, rows = masks.end_positions(valid), tf.shape(x)[0]
    inputs = masks.output_after(x, tf.ones((rows, x.shape[-1]), x.dtype), ends[:, None])[:, 0]
    latest = cell.project(weights, base.apply_input_dropout(cell, weights, inputs))
    last = masks.select(ends > 0, base.compute_output(cell, weights, latest, after))
    if states is None:
        return UnrollResult(None, last, after)
    y = base.compute_output(
        cell,
        _for_each_step(weights, x, 0),
        merge_leading_axes(projected),
        [*map(merge_leading_axes, states)],
    )
    y = swap_batch_time(split_leading_axis(y, projected))
    if context.mask is not None:
        held = masks.output_after(
            masks.pack(y, valid), tf.zeros_like(last), masks.cumulative_lengths(valid)
        )
        y = tf.ensure_shape(held, y.shape)
    return UnrollResult(y, last, after)


def _for_each_step(weights: Weights, x: tf.Tensor, axis: int) -> Weights:
    """With the rows' draws repeated as in a folded sequence, whose time was this axis."""

    def repeated(draw: tf.Tensor) -> tf.Tensor:
        return merge_leading_axes(tf.repeat(tf.expand_dims(draw, axis), tf.shape(x)[1], axis))

    own = {
        noise: repeated(draw) for noise, draw in weights.noise_samples.items() if not noise.per_step
    }
    return replace(weights, noise_samples=own)
