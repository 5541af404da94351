"""The ways to do a job. Where several apply, they give the same numbers."""

from collections.abc import Callable
from dataclasses import replace

import tensorflow as tf

from keras_rnnbook._types import State, Tensors, Values
from keras_rnnbook.cells import base, elementwise
from keras_rnnbook.engines.job import Job, Result
from keras_rnnbook.engines.loop import TimeLoop
from keras_rnnbook.engines.passes import Constants, Primals
from keras_rnnbook.ops import Product, Weights, fold, linear_scan, masks, swap, unfold, wide

Way = Callable[[Job], Result]


def single_step(job: Job) -> Result:
    cell, weights, x, before, context, *_ = job
    x, valid = tf.squeeze(x, 1), None if context.mask is None else tf.squeeze(context.mask, 1)
    y, after = base.advance(cell, weights, x, before, valid)
    y = masks.select(valid, y) if base.output_piece(cell) is None else y
    return Result(tf.expand_dims(y, 1), y, after)


def stepwise(job: Job) -> Result:
    """In Python, so that no loop is traced or compiled. It suits a few steps."""
    cell, weights, x, state, context, *_ = job
    outputs = [tf.zeros((tf.shape(x)[0], cell.output_size), x.dtype)]
    if (piece := base.output_piece(cell)) is not None:
        outputs = [state[piece]]
    for t in range(x.shape[1]):
        valid = None if context.mask is None else context.mask[:, t]
        y, state = base.advance(cell, weights, x[:, t], state, valid)
        outputs.append(masks.select(valid, y, outputs[-1]))
    return Result(tf.stack(outputs[1:], axis=1), outputs[-1], state)


def packed(job: Job, kernel: Callable[[tf.Tensor, tf.Tensor], tuple[tf.Tensor, State]]) -> Result:
    """By a kernel that knows no masks, `(sequences, lengths) -> (outputs, state)`.

    It gets each row's valid steps at the row's front, and may leave the output's piece None.
    """
    cell, weights, x, before, context, *_ = job
    x, mask, i = base.drop_inputs(cell, weights, x), context.mask, base.output_piece(cell) or 0
    lengths = masks.lengths(masks.full(mask, x))
    y, after = kernel(x if mask is None else masks.pack(x, mask), lengths)
    if after[i] is None:
        after[i] = tf.squeeze(masks.recall(y, before[i], lengths[:, None]), 1)
    y = y if mask is None else masks.recall(y, before[i], masks.counts(mask))
    y.set_shape([*x.shape[:2], cell.output_size])
    return Result(y, after[i], after)


def convolution(job: Job) -> Result:
    """All steps at once, for a cell whose delay lines are all fed from the input."""
    cell, lines = job.cell, job.cell.delay_lines

    def kernel(x: tf.Tensor, lengths: tf.Tensor) -> tuple[tf.Tensor, State]:
        signals = tf.split(x, [line.channels for line in lines], 2) if lines[1:] else [x]
        parts = zip(lines, job.state[1:], signals, strict=True)
        runs = [line.run(past, signal, lengths) for line, past, signal in parts]
        y = cell.respond(job.weights, fold(tf.concat([t for taps, _ in runs for t in taps], 2)))
        y = tf.reshape(y, [tf.shape(x)[0], tf.shape(x)[1], cell.units])
        return y, [None, *(past for _, past in runs)]

    return packed(job, kernel)


def loop(job: Job, xla: bool = False, bare: bool = False) -> Result:
    """Step after step: compiled if `xla`, and with no gradient if `bare`."""
    cell, weights, x, state, context, every_step, programs = job
    x = swap(base.drop_inputs(cell, weights, x))
    projected, widths = base.project_steps(cell, weights, x), base.sizes(cell)
    noises = tuple(n for n in base.noises(cell, x.shape[-1]) if n in context.draws)
    draws, variables = [context.draws[n] for n in noises], weights.variables
    count, piece = len(state), base.output_piece(cell)
    # The read-out is the only product of an element-wise cell, so it is left for after the loop.
    if later := piece is None and cell.recurrence_kind == "elementwise":
        state, piece = [tf.concat(state, 1)], 0
    elif piece is None:  # It rides along as one more piece, so masked steps hold it too.
        state, piece = [*state, tf.zeros((tf.shape(x)[1], cell.output_size), x.dtype)], count

    def step(values: Values, draws: Tensors, x: tf.Tensor, state: State, dot: Product) -> State:
        bound = Weights(variables, values, dict(zip(noises, draws, strict=True)), dot)
        if later:
            return [tf.concat(base.next_state(cell, bound, x, tf.split(state[0], widths, 1)), 1)]
        y, after = base.transition(cell, bound, x, state[:count])
        return [*after, y] if piece == count else after

    primals = Primals(projected, state, list(weights.values))
    key = noises, projected.shape[-1], projected.dtype
    run = programs.get(key, lambda: TimeLoop(step, piece, cell, primals, draws))
    if bare:
        y, after = run.bare(primals, Constants(draws, swap(context.mask), None, every_step))
    else:
        y, after = run(primals, draws, job, xla and cell.supports_jit)
    if later:
        states = None if y is None else tf.split(y, widths, 2)
        return _read_out(job, projected, states, tf.split(after[0], widths, 1))
    return Result(swap(y), after[piece], after[:count])  # swapped here, as XLA transposes slowly


def parallel(job: Job) -> Result:
    """By a scan of logarithmic depth, for an element-wise cell that is linear in its state."""
    cell, weights, x, before, context, _, programs = job
    programs.get("claims", lambda: elementwise.weight_units(cell, x.shape[-1]))
    projected = base.project_steps(cell, weights, base.drop_inputs(cell, weights, x))
    a, b = elementwise.coefficients(cell, _for_each_step(weights, x, 1), fold(projected))

    def stacked(pieces: State) -> tf.Tensor:
        return tf.cast(tf.stack([unfold(piece, x) for piece in pieces], 2), wide(x.dtype))

    a, b = tf.stack(list(map(stacked, a)), 2), stacked(b)
    a = masks.select(context.mask, a, tf.eye(len(before), dtype=a.dtype)[..., None])
    # The state comes in as one more step, the first.
    a = tf.pad(a, [[0, 0], [1, 0], [0, 0], [0, 0], [0, 0]])
    start = tf.cast(tf.stack(before, 1), b.dtype)[:, None]
    h = tf.cast(linear_scan(a, tf.concat([start, masks.select(context.mask, b)], 1)), x.dtype)
    states, after = tf.unstack(h[:, 1:], axis=2), tf.unstack(h[:, -1], axis=1)
    if (piece := base.output_piece(cell)) is not None:
        return Result(states[piece], after[piece], after)
    states = list(map(swap, states)) if job.every_step else None
    return _read_out(job, swap(projected), states, after)


def _read_out(job: Job, projected: tf.Tensor, states: State | None, after: State) -> Result:
    """At the last valid step, and at all if their `states` are given. Sequences are time-major."""
    cell, weights, x, _, context, *_ = job
    valid = masks.full(context.mask, x)
    ends, rows = masks.ends(valid), tf.shape(x)[0]
    inputs = masks.recall(x, tf.ones((rows, x.shape[-1]), x.dtype), ends[:, None])[:, 0]
    latest = cell.project(weights, base.drop_inputs(cell, weights, inputs))
    last = masks.select(ends > 0, base.read_out(cell, weights, latest, after))
    if states is None:
        return Result(None, last, after)
    y = base.read_out(cell, _for_each_step(weights, x, 0), fold(projected), [*map(fold, states)])
    y = swap(unfold(y, projected))
    if context.mask is not None:
        held = masks.recall(masks.pack(y, valid), tf.zeros_like(last), masks.counts(valid))
        y = tf.ensure_shape(held, y.shape)
    return Result(y, last, after)


def _for_each_step(weights: Weights, x: tf.Tensor, axis: int) -> Weights:
    """With the rows' draws repeated as in a folded sequence, whose time was this axis."""

    def repeated(draw: tf.Tensor) -> tf.Tensor:
        return fold(tf.repeat(tf.expand_dims(draw, axis), tf.shape(x)[1], axis))

    own = {noise: repeated(draw) for noise, draw in weights.draws.items() if not noise.per_step}
    return replace(weights, draws=own)
