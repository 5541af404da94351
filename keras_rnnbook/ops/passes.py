"""The forward and backward passes of the time loop, for any cell.

The backward loop carries only the state's cotangent. It differentiates the cell's step with a
tape, takes each `weights.dot` result from the forward pass instead of recomputing it, and leaves
the gradient of that weight to one large product after the loop.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from keras_rnnbook.ops import masks
from keras_rnnbook.ops.scan import scan
from keras_rnnbook.ops.tensors import Tensors, dense, fold, wide
from keras_rnnbook.ops.weights import Matrix, Product, affine

# (weight values, noise draws, projected input, state, product) -> state
Step = Callable[[Tensors, Tensors, tf.Tensor, Tensors, Product | None], Tensors]


class Primals(NamedTuple):
    """What the loop is differentiated by."""

    inputs: tf.Tensor  # (time, batch, width)
    state: Tensors
    values: Tensors


class Context(NamedTuple):
    """What it is not differentiated by."""

    draws: Tensors
    mask: tf.Tensor | None  # (time, batch)
    length: tf.Tensor | None  # the steps to run; the rest count as masked


class Result(NamedTuple):
    outputs: tf.Tensor | None  # (time, batch, units)
    state: Tensors


class Trace(NamedTuple):
    """What the backward pass needs of each step."""

    states: Tensors  # before the step
    products: Tensors


@dataclass(frozen=True)
class Passes:
    """
    Attributes:
        output: Which piece of the state is the output.
        matrices: The weight in each of the step's calls of `weights.dot`.
        direct: The weights that the step also uses in other ways.
    """

    step: Step
    output: int
    matrices: Sequence[Matrix]
    direct: Sequence[int]

    def forward(
        self, primals: Primals, context: Context, every_step: bool, keep: bool, taped: bool = False
    ) -> tuple[Tensors, Tensors]:
        """The final state, and the stacks from which `unpack` takes the outputs and the trace."""
        matrices = {matrix: matrix.of(primals.values) for matrix in self.matrices}

        def body(state: Tensors, row: Any) -> tuple[Tensors, Tensors]:
            products: Tensors = []

            def product(x: tf.Tensor, matrix: Matrix, plus: tf.Tensor | None) -> tf.Tensor:
                products.append(affine(x, matrices[matrix], plus))
                return products[-1]

            x, valid = row
            after = self._masked_step(primals.values, context, x, valid, state, product)
            return after, after + products if keep else [after[self.output]] * every_step

        count = len(primals.state) + len(self.matrices) if keep else every_step
        state, stacks = scan(
            body,
            primals.state,
            (primals.inputs, context.mask),
            [primals.state[0].dtype] * count,
            length=context.length,
            leading=primals.state * keep,
            taped=taped,
        )
        if every_step and context.length is not None:
            i = self.output * keep
            stacks[i] = masks.select(
                _first(stacks[i], context.length + keep), stacks[i], state[self.output]
            )
        return state, stacks

    def unpack(
        self, state: Tensors, stacks: Tensors, every_step: bool, keep: bool
    ) -> tuple[Result, Trace]:
        """Outside XLA these slices share their memory, so the outputs are stored only once."""
        if not keep:
            return Result(stacks[0] if every_step else None, state), Trace([], [])
        outputs = stacks[self.output][1:] if every_step else None
        before = [history[:-1] for history in stacks[: len(state)]]
        return Result(outputs, state), Trace(before, stacks[len(state) :])

    def backward(self, primals: Primals, context: Context, trace: Trace, d: Result) -> Primals:
        values = primals.values
        transposes = {matrix: tf.transpose(matrix.of(values)) for matrix in self.matrices}
        d_state, d_outputs = list(d.state), d.outputs
        if d_outputs is not None and context.length is not None:
            held = masks.select(~_first(d_outputs, context.length), d_outputs)
            d_state[self.output] += tf.reduce_sum(held, axis=0)
        # Results often coincide with each other or with the trace. Noting that while the body is
        # traced leaves their buffers unread, and XLA removes them.
        same: dict[int, Any] = {}

        def body(carry: Any, row: Any) -> tuple[Any, Tensors]:
            (d_after, sums), (x, valid, d_output, state, kept) = carry, row
            if d_output is not None:
                d_after = list(d_after)
                d_after[self.output] += d_output
            replay = _Replay(kept, transposes)
            sources = (x, state, [values[i] for i in self.direct])
            with tf.GradientTape() as tape:
                tape.watch((sources, kept))
                after = self._masked_step(values, context, x, valid, state, replay)
            gradients = tape.gradient(after, (*sources, kept), d_after)
            d_x, d_before, d_direct, d_kept = dense(gradients, (*sources, kept))
            results = [d_x, *replay.operands, *d_kept]
            for i, result in enumerate(results):
                same[i] = next(j for j, other in enumerate(state + results) if other is result)
            sums = [s + tf.cast(g, s.dtype) for s, g in zip(sums, d_direct, strict=True)]
            return (d_before, sums), results

        sums = [tf.zeros(values[i].shape, wide(values[i].dtype)) for i in self.direct]
        rows = (primals.inputs, context.mask, d_outputs, trace.states, trace.products)
        count = len(self.matrices)
        dtypes = [primals.inputs.dtype] + [d_state[0].dtype] * 2 * count
        (d_state, sums), stacks = scan(
            body, (d_state, sums), rows, dtypes, length=context.length, reverse=True
        )
        d_inputs, *stacks = [(trace.states + stacks)[same[i]] for i in range(len(stacks))]

        d_values = [tf.zeros_like(value) for value in values]
        for i, total in zip(self.direct, sums, strict=True):
            d_values[i] = tf.cast(total, values[i].dtype)
        for m, operands, cotangents in zip(
            self.matrices, stacks[:count], stacks[count:], strict=True
        ):
            part = tf.matmul(fold(operands), fold(cotangents), transpose_a=True)
            margins = [m.start, values[m.index].shape[1] - m.stop]
            d_values[m.index] += tf.pad(part, [[0, 0], margins])
        return Primals(d_inputs, d_state, d_values)

    def _masked_step(
        self,
        values: Tensors,
        context: Context,
        x: tf.Tensor,
        valid: tf.Tensor | None,
        state: Tensors,
        product: Product,
    ) -> Tensors:
        return masks.select_state(valid, self.step(values, context.draws, x, state, product), state)


class _Replay:
    """Stands in for `weights.dot`: returns the kept results, and notes the left operands."""

    def __init__(self, kept: Tensors, transposes: dict[Matrix, tf.Tensor]) -> None:
        self.kept, self.transposes = kept, transposes
        self.operands: Tensors = []

    def __call__(self, x: tf.Tensor, matrix: Matrix, plus: tf.Tensor | None) -> tf.Tensor:
        @tf.custom_gradient
        def product(result: tf.Tensor, x: tf.Tensor, plus: tf.Tensor) -> Any:
            def gradient(d: tf.Tensor) -> Any:
                return d, tf.matmul(d, self.transposes[matrix]), d

            return result, gradient

        result = self.kept[len(self.operands)]
        self.operands.append(x)
        if plus is None:
            plus = tf.zeros_like(result)
        elif plus.shape != result.shape:
            plus = tf.broadcast_to(plus, tf.shape(result))
        return product(result, x, plus)


def _first(stack: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    return tf.range(tf.shape(stack)[0]) < count
