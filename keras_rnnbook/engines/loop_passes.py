"""The forward and backward passes of the time loop, for any cell.

The backward loop carries only the state's cotangent. It differentiates the cell's step with a
tape, takes each `weights.dot` result from the forward pass instead of recomputing it, and leaves
the gradient of that weight to one large product after the loop. Of a delay line only the values
that fall off its end are kept, and the backward loop shifts them in again.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_rnnbook import _compat, ops
from keras_rnnbook._types import Mask, State, Tensors, Values
from keras_rnnbook.ops import (
    ProductFn,
    WeightSlice,
    accumulation_dtype,
    densify_gradients,
    device,
    masks,
    merge_leading_axes,
)

# (weight values, noise draws, projected input, state, product) -> state
Step = Callable[[Values, Tensors, tf.Tensor, State, ProductFn], State]
Lines = Mapping[int, int]  # for each piece of the state that is a delay line, its channels
Multiplier = Callable[[tf.Tensor], tf.Tensor]
Scan = Callable[..., tuple[Any, Tensors]]
_WIDE = 1024  # values along an axis
_LARGE = 2**18  # values in a matrix: about what a core's own cache holds


class Primals(NamedTuple):
    """What the loop is differentiated by."""

    inputs: tf.Tensor  # (time, batch, width)
    state: State
    values: Values


class Constants(NamedTuple):
    """What it is not differentiated by."""

    draws: Tensors
    mask: Mask  # (time, batch)
    length: tf.Tensor | None  # the steps to run; the rest count as masked
    return_sequences: bool  # whether to return the outputs
    unroll: int = 1  # steps in each trip of the loop; if several, it runs to the end


class Ends(NamedTuple):
    outputs: tf.Tensor | None  # (time, batch, units)
    state: State


class Trace(NamedTuple):
    """What the backward pass needs of each step."""

    states: Tensors  # before the step; of a delay line, its oldest values
    products: Tensors
    lines: dict[int, tf.Tensor]  # after the last step


class Plan(NamedTuple):
    """How the step uses what it is given."""

    matrices: Sequence[WeightSlice]  # the weight in each of its calls of `weights.dot`
    direct: Sequence[int]  # the weights that it also uses in other ways
    added_width: int | None  # the input's, if that is only added to products, which are kept


Unpacked = tuple[Ends, Trace]


@dataclass(frozen=True)
class Passes:
    step: Step
    output: int  # which piece of the state that is
    lines: Lines
    plan: Plan
    built_in: bool  # whether the step is all this library's code

    def forward(
        self, primals: Primals, constants: Constants, keep: bool, taped: bool = False
    ) -> tuple[State, Tensors]:
        """The final state, and the stacks from which `unpack` takes the outputs and the trace."""
        times = {m: _multiplier(m.read(primals.values), taped) for m in self.plan.matrices}
        return_sequences, length = constants.return_sequences, constants.length

        def body(state: State, row: tuple[tf.Tensor, Mask]) -> tuple[State, Tensors]:
            products: Tensors = []

            def product(x: tf.Tensor, matrix: WeightSlice, plus: tf.Tensor | None) -> tf.Tensor:
                products.append(times[matrix](x) if plus is None else times[matrix](x) + plus)
                return products[-1]

            x, valid = row
            after = self.step(primals.values, constants.draws, x, state, product)
            after = masks.select_state(valid, after, state)
            outputs = [after[self.output]] * return_sequences
            return after, self._kept(after) + products if keep else outputs

        count = len(primals.state) + len(self.plan.matrices) if keep else return_sequences
        rows, dtypes = (primals.inputs, constants.mask), [primals.state[0].dtype] * count
        leading = self._kept(primals.state) * keep
        scan = self._scan(primals, constants, taped)
        state, stacks = scan(body, primals.state, rows, dtypes, leading=leading)
        if return_sequences and length is not None:
            i = self.output * keep
            run = _first(stacks[i], length + keep)
            stacks[i] = masks.select(run, stacks[i], state[self.output])
        return state, stacks

    def unpack(self, state: State, stacks: Tensors, return_sequences: bool, keep: bool) -> Unpacked:
        """Outside XLA these slices share their memory, so the outputs are stored only once."""
        if not keep:
            return Ends(stacks[0] if return_sequences else None, state), Trace([], [], {})
        outputs = stacks[self.output][1:] if return_sequences else None
        before = [history[:-1] for history in stacks[: len(state)]]
        lines = {i: state[i] for i in self.lines}
        return Ends(outputs, state), Trace(before, stacks[len(state) :], lines)

    def backward(self, primals: Primals, constants: Constants, trace: Trace, d: Ends) -> Primals:
        values, dtype, (matrices, direct, added_width) = primals.values, d.state[0].dtype, self.plan
        transposes = {m: _multiplier(tf.transpose(m.read(values))) for m in matrices}
        d_state, d_outputs = list(d.state), d.outputs
        if d_outputs is not None and constants.length is not None:
            held = masks.select(~_first(d_outputs, constants.length), d_outputs)
            d_state[self.output] += tf.reduce_sum(held, axis=0)
        # Results often coincide with each other or with the trace. Noting that while the body is
        # traced leaves their buffers unread, and XLA removes them.
        same: dict[int, int] = {}

        def body(carry: Any, row: Any) -> tuple[Any, Tensors]:
            (d_after, sums, lines), (x, valid, d_output, stored, kept) = carry, row
            lines = {
                i: masks.select(valid, tf.concat([line[:, self.lines[i] :], stored[i]], 1), line)
                for i, line in lines.items()
            }
            state = [lines.get(i, piece) for i, piece in enumerate(stored)]
            if x is None:
                x = tf.zeros((keras.ops.shape(state[0])[0], added_width), dtype)
            if d_output is not None:
                d_after = list(d_after)
                d_after[self.output] += d_output
            replay = _Replay(kept, transposes)
            sources = (x, state, [values[i] for i in direct])
            with tf.GradientTape() as tape:
                tape.watch((sources, kept))
                after = self.step(values, constants.draws, x, state, replay)
                after = masks.select_state(valid, after, state)
            gradients = tape.gradient(after, (*sources, kept), d_after)
            d_x, d_before, d_direct, d_kept = densify_gradients(gradients, (*sources, kept))
            results = [d_x, *replay.operands, *d_kept]
            for i, result in enumerate(results):
                same[i] = next(j for j, other in enumerate(stored + results) if other is result)
            sums = [s + tf.cast(g, s.dtype) for s, g in zip(sums, d_direct, strict=True)]
            return (d_before, sums, lines), results

        sums = [tf.zeros(values[i].shape, accumulation_dtype(values[i].dtype)) for i in direct]
        rows = (primals.inputs, constants.mask, d_outputs, trace.states, trace.products)
        count, scan = len(matrices), self._scan(primals, constants)
        dtypes = [dtype if primals.inputs is None else primals.inputs.dtype] + [dtype] * 2 * count
        start = d_state, sums, trace.lines
        (d_state, sums, _), stacks = scan(body, start, rows, dtypes, reverse=True)
        d_inputs, *stacks = [(trace.states + stacks)[same[i]] for i in range(len(stacks))]

        d_values = [tf.zeros_like(value) for value in values]
        for i, total in zip(direct, sums, strict=True):
            d_values[i] = tf.cast(total, values[i].dtype)
        for m, operands, cotangents in zip(matrices, stacks, stacks[count:], strict=False):
            part = tf.matmul(
                merge_leading_axes(operands), merge_leading_axes(cotangents), transpose_a=True
            )
            margins = [m.start, values[m.index].shape[1] - m.stop]
            d_values[m.index] += tf.pad(part, [[0, 0], margins])
        return Primals(d_inputs, d_state, d_values)

    def _scan(self, primals: Primals, constants: Constants, taped: bool = False) -> Scan:
        if constants.unroll > 1:
            return partial(ops.unrolled_scan, factor=constants.unroll)
        scan = partial(ops.scan, length=constants.length, taped=taped)
        if taped or not (self.built_in and _is_light(primals) and device.is_compiling_for_cpu()):
            return scan
        # Launching each operation of such a step takes longer than its arithmetic.
        return lambda *args, **options: _compat.as_one_kernel(partial(scan, *args, **options))

    def _kept(self, state: State) -> Tensors:
        return [x[:, -self.lines[i] :] if i in self.lines else x for i, x in enumerate(state)]


class _Replay:
    """Stands in for `weights.dot`: returns the kept results, and notes the left operands."""

    def __init__(self, kept: Tensors, transposes: dict[WeightSlice, Multiplier]) -> None:
        self.kept, self.transposes = kept, transposes
        self.operands: Tensors = []

    def __call__(self, x: tf.Tensor, matrix: WeightSlice, plus: tf.Tensor | None) -> tf.Tensor:
        @tf.custom_gradient
        def product(result: tf.Tensor, x: tf.Tensor, plus: tf.Tensor) -> object:
            def gradient(d: tf.Tensor) -> object:
                return d, self.transposes[matrix](d), d

            return result, gradient

        result = self.kept[len(self.operands)]
        self.operands.append(x)
        if plus is None:
            plus = tf.zeros_like(result)
        elif plus.shape != result.shape:
            plus = tf.broadcast_to(plus, tf.shape(result))
        return product(result, x, plus)


def _is_light(primals: Primals) -> bool:
    """Whether a step is one row, and too small for XLA to hand any of it to a library."""
    shapes = [x.shape for x in (*primals.state, *primals.values)]
    return primals.state[0].shape[0] == 1 and all(
        s.is_fully_defined() and s.num_elements() < _LARGE and max(s, default=0) <= _WIDE
        for s in shapes
    )


def _multiplier(matrix: tf.Tensor, taped: bool = False) -> Multiplier:
    """`x -> x @ matrix`, for use at every step."""
    if taped or matrix.shape.num_elements() < _LARGE or not device.is_compiling_for_cpu():
        return lambda x: tf.matmul(x, matrix)
    # A CPU repacks the right operand of each product, so that had better be the smaller one.
    left, barrier = tf.transpose(matrix), _compat.optimization_barrier
    return lambda x: tf.transpose(barrier(tf.matmul(left, x, transpose_b=True)))


def _first(stack: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    return tf.range(tf.shape(stack)[0]) < count
