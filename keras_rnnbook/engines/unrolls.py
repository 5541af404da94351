"""The functions that run a cell over time. Where several apply, they give the same numbers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import tensorflow as tf

from keras_rnnbook._types import State, Tensors, Values
from keras_rnnbook.cells import elementwise
from keras_rnnbook.cells.base import (
    apply_input_dropout,
    compute_next_state,
    compute_output,
    get_noise_sources,
    get_state_sizes,
    output_state_index,
    project_sequence,
    run_projected_step,
    run_step,
)
from keras_rnnbook.engines.loop_passes import LoopConstants, LoopOutputs, LoopPrimals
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
# Takes `(sequences, lengths)` and returns `(outputs, final state)`.
PackedKernel = Callable[[tf.Tensor, tf.Tensor], tuple[tf.Tensor, State]]
# Takes `(weights, projected input, state)` and returns the next state.
_StepFn = Callable[[Weights, tf.Tensor, State], State]


def single_step_unroll(inputs: UnrollInputs) -> UnrollResult:
    """Run sequences of one time step, by a plain call of the cell."""
    mask = inputs.context.mask
    x = tf.squeeze(inputs.x, 1)
    valid = None if mask is None else tf.squeeze(mask, 1)
    output, state = run_step(inputs.cell, inputs.weights, x, inputs.state, valid)
    if output_state_index(inputs.cell) is None:
        output = masks.select(valid, output)
    return UnrollResult(tf.expand_dims(output, 1), output, state)


def static_unroll(inputs: UnrollInputs) -> UnrollResult:
    """Run the time steps in a Python loop, so that the graph holds none. It suits a few steps."""
    cell = inputs.cell
    mask = inputs.context.mask
    state = inputs.state
    index = output_state_index(cell)
    if index is None:
        last = tf.zeros((tf.shape(inputs.x)[0], cell.output_size), inputs.x.dtype)
    else:
        last = state[index]
    outputs = []
    for t in range(inputs.x.shape[1]):
        valid = None if mask is None else mask[:, t]
        output, state = run_step(cell, inputs.weights, inputs.x[:, t], state, valid)
        last = masks.select(valid, output, last)
        outputs.append(last)
    return UnrollResult(tf.stack(outputs, axis=1), last, state)


def packed_unroll(inputs: UnrollInputs, kernel: PackedKernel) -> UnrollResult:
    """Run a kernel that knows sequence lengths but no masks.

    The kernel gets each batch element's valid time steps at its front. In the final state it may
    put None in the place of the output.
    """
    cell = inputs.cell
    mask = inputs.context.mask
    index = output_state_index(cell) or 0
    initial_output = inputs.state[index]

    x = apply_input_dropout(cell, inputs.weights, inputs.x)
    lengths = masks.lengths(masks.materialize(mask, x))
    outputs, state = kernel(x if mask is None else masks.pack(x, mask), lengths)
    if state[index] is None:
        state[index] = tf.squeeze(masks.output_after(outputs, initial_output, lengths[:, None]), 1)
    if mask is not None:
        outputs = masks.output_after(outputs, initial_output, masks.cumulative_lengths(mask))
    outputs.set_shape([*x.shape[:2], cell.output_size])
    return UnrollResult(outputs, state[index], state)


def convolution_unroll(inputs: UnrollInputs) -> UnrollResult:
    """Run all time steps at once, for a cell whose delay lines are all fed from the input."""
    cell = inputs.cell
    lines = cell.delay_lines

    def convolve(x: tf.Tensor, lengths: tf.Tensor) -> tuple[tf.Tensor, State]:
        signals = tf.split(x, [line.channels for line in lines], 2) if len(lines) > 1 else [x]
        taps = []
        line_states = []
        for line, line_state, signal in zip(lines, inputs.state[1:], signals, strict=True):
            line_taps, next_line_state = line.read_sequence(line_state, signal, lengths)
            taps += line_taps
            line_states.append(next_line_state)
        outputs = cell.respond(inputs.weights, merge_leading_axes(tf.concat(taps, 2)))
        outputs = tf.reshape(outputs, [tf.shape(x)[0], tf.shape(x)[1], cell.units])
        return outputs, [None, *line_states]

    return packed_unroll(inputs, convolve)


def dynamic_unroll(
    inputs: UnrollInputs, xla: bool = False, forward_only: bool = False
) -> UnrollResult:
    """Run the time steps in a `tf.while_loop`.

    Args:
        inputs: The cell and its sequences.
        xla: Whether to compile the loop, if the cell allows that.
        forward_only: Whether to leave out the loop's custom gradient, as an exported file must.
    """
    cell = inputs.cell
    # The loop works on time-major sequences, and so does everything up to the result.
    x = swap_batch_time(apply_input_dropout(cell, inputs.weights, inputs.x))
    projected = project_sequence(cell, inputs.weights, x)
    run_loop = partial(_run_time_loop, inputs, projected, xla=xla, forward_only=forward_only)
    state_sizes = get_state_sizes(cell)

    def step(weights: Weights, projected: tf.Tensor, state: State) -> State:
        _, next_state = run_projected_step(cell, weights, projected, state)
        return next_state

    def step_on_joined_state(weights: Weights, projected: tf.Tensor, joined: State) -> State:
        state = tf.split(joined[0], state_sizes, 1)
        return [tf.concat(compute_next_state(cell, weights, projected, state), 1)]

    def step_with_output_in_state(weights: Weights, projected: tf.Tensor, state: State) -> State:
        output, next_state = run_projected_step(cell, weights, projected, state[:-1])
        return [*next_state, output]

    index = output_state_index(cell)
    if index is not None:
        outputs, state = run_loop(step, inputs.state, index)
        return UnrollResult(swap_batch_time(outputs), state[index], state)

    if cell.recurrence_kind == "elementwise":
        # The read-out is such a cell's only matrix product, so it is left until after the loop.
        # The loop's output is the whole state, joined into one tensor.
        history, (joined,) = run_loop(step_on_joined_state, [tf.concat(inputs.state, 1)], 0)
        states = None if history is None else tf.split(history, state_sizes, 2)
        return _read_out_states(inputs, projected, states, tf.split(joined, state_sizes, 1))

    # The read-out is carried as one more state tensor, so that masked time steps repeat it too.
    initial_output = tf.zeros((tf.shape(x)[1], cell.output_size), x.dtype)
    outputs, (*state, last) = run_loop(
        step_with_output_in_state, [*inputs.state, initial_output], len(inputs.state)
    )
    return UnrollResult(swap_batch_time(outputs), last, state)


def parallel_unroll(inputs: UnrollInputs) -> UnrollResult:
    """Run a scan of logarithmic depth, for an element-wise cell that is linear in its state."""
    cell = inputs.cell
    x = inputs.x
    mask = inputs.context.mask
    # This raises an error if the cell is not as it declares. The cache makes it run only once.
    inputs.programs.get("verified", lambda: elementwise.map_weights_to_units(cell, x.shape[-1]))

    def stack_state(tensors: State) -> tf.Tensor:
        """Turn `n` tensors `(batch * time, units)` into one `(batch, time, n, units)`."""
        stacked = tf.stack([split_leading_axis(tensor, like=x) for tensor in tensors], 2)
        return tf.cast(stacked, accumulation_dtype(x.dtype))

    projected = project_sequence(cell, inputs.weights, apply_input_dropout(cell, inputs.weights, x))
    weights = _repeat_noise_over_time(inputs.weights, x, time_axis=1)
    factors, offsets = elementwise.linear_coefficients(cell, weights, merge_leading_axes(projected))
    a = tf.stack([stack_state(row) for row in factors], 2)
    b = stack_state(offsets)

    # A masked time step is the identity, and the initial state is one more step before the rest.
    a = masks.select(mask, a, tf.eye(len(inputs.state), dtype=a.dtype)[..., None])
    a = tf.pad(a, [[0, 0], [1, 0], [0, 0], [0, 0], [0, 0]])
    initial_state = tf.cast(tf.stack(inputs.state, 1), b.dtype)[:, None]
    b = tf.concat([initial_state, masks.select(mask, b)], 1)
    history = tf.cast(linear_scan(a, b), x.dtype)
    states = tf.unstack(history[:, 1:], axis=2)
    final_state = tf.unstack(history[:, -1], axis=1)

    index = output_state_index(cell)
    if index is not None:
        return UnrollResult(states[index], final_state[index], final_state)
    time_major = [swap_batch_time(s) for s in states] if inputs.return_sequences else None
    return _read_out_states(inputs, swap_batch_time(projected), time_major, final_state)


def _run_time_loop(
    inputs: UnrollInputs,
    projected: tf.Tensor,
    step: _StepFn,
    state: State,
    output_index: int,
    *,
    xla: bool,
    forward_only: bool,
) -> LoopOutputs:
    """Run `step` over the time-major `projected`, in the cell's cached `TimeLoop`."""
    cell = inputs.cell
    context = inputs.context
    variables = inputs.weights.variables
    all_sources = get_noise_sources(cell, inputs.x.shape[-1])
    sources = tuple(source for source in all_sources if source in context.noise_samples)
    samples = [context.noise_samples[source] for source in sources]

    # The cache keeps this function, so every tensor that it uses must be an argument.
    def loop_step(
        values: Values, samples: Tensors, projected: tf.Tensor, state: State, product: ProductFn
    ) -> State:
        weights = Weights(variables, values, dict(zip(sources, samples, strict=True)), product)
        return step(weights, projected, state)

    primals = LoopPrimals(projected, state, list(inputs.weights.values))
    key = (sources, projected.shape[-1], projected.dtype)
    loop = inputs.programs.get(
        key, lambda: TimeLoop(loop_step, output_index, cell, primals, samples)
    )
    if forward_only:
        mask = swap_batch_time(context.mask)
        constants = LoopConstants(samples, mask, None, inputs.return_sequences)
        return loop.run_forward_only(primals, constants)
    return loop.run(primals, samples, inputs, xla and cell.supports_jit)


def _read_out_states(
    inputs: UnrollInputs, projected: tf.Tensor, states: State | None, final_state: State
) -> UnrollResult:
    """Apply the cell's read-out to states that have been computed without it.

    `projected` and `states` are time-major. If `states` is None, only the last output is computed.
    """
    cell = inputs.cell
    weights = inputs.weights
    x = inputs.x
    valid = masks.materialize(inputs.context.mask, x)

    ends = masks.end_positions(valid)
    # A batch element without a valid time step reads ones, at which gradients are usually finite.
    placeholder = tf.ones((tf.shape(x)[0], x.shape[-1]), x.dtype)
    last_x = masks.output_after(x, placeholder, ends[:, None])[:, 0]
    last_projected = cell.project(weights, apply_input_dropout(cell, weights, last_x))
    last = masks.select(ends > 0, compute_output(cell, weights, last_projected, final_state))
    if states is None:
        return UnrollResult(None, last, final_state)

    outputs = compute_output(
        cell,
        _repeat_noise_over_time(weights, x, time_axis=0),
        merge_leading_axes(projected),
        [merge_leading_axes(tensor) for tensor in states],
    )
    outputs = swap_batch_time(split_leading_axis(outputs, like=projected))
    if inputs.context.mask is not None:  # Each masked time step repeats the output before it.
        packed = masks.pack(outputs, valid)
        repeated = masks.output_after(packed, tf.zeros_like(last), masks.cumulative_lengths(valid))
        outputs = tf.ensure_shape(repeated, outputs.shape)
    return UnrollResult(outputs, last, final_state)


def _repeat_noise_over_time(weights: Weights, x: tf.Tensor, time_axis: int) -> Weights:
    """Return weights whose noise samples suit sequences with their leading axes merged.

    `time_axis` is where the time axis was before the merge. `x` is batch-major.
    """
    noise_samples = {}
    for source, sample in weights.noise_samples.items():
        if not source.per_step:
            repeated = tf.repeat(tf.expand_dims(sample, time_axis), tf.shape(x)[1], time_axis)
            noise_samples[source] = merge_leading_axes(repeated)
    return replace(weights, noise_samples=noise_samples)
