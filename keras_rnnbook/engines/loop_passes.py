"""The forward and backward passes of the time loop, for any cell.

The backward loop carries the cotangent of the state. It differentiates the cell's step with a
tape, takes each `weights.dot` result from the forward pass instead of recomputing it, and leaves
the gradient of that weight to one large product after the loop. Of a delay line only the values
that fall off its end are saved, and the backward loop shifts them in again.

All sequences here are time-major. A name that starts with `d_` is a cotangent: the gradient of the
loss by the tensor of that name.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_rnnbook import _compat, ops
from keras_rnnbook._types import Mask, State, Tensors, Values
from keras_rnnbook.ops import ProductFn, WeightSlice, device, masks, merge_leading_axes

# Takes `(weight values, noise samples, projected input, state, product)` and returns the state.
LoopStep = Callable[[Values, Tensors, tf.Tensor, State, ProductFn], State]
_MultiplyFn = Callable[[tf.Tensor], tf.Tensor]
_ScanFn = Callable[..., tuple[Any, Tensors]]

# A matrix with this many values about fills the cache of one core.
_LARGE_MATRIX_SIZE = 2**18
# XLA may hand an operation on a longer axis to a library, which one fused kernel cannot call.
_MAX_FUSED_AXIS_SIZE = 1024


class LoopPrimals(NamedTuple):
    """The arguments by which the loop is differentiated."""

    projected: tf.Tensor  # (time, batch, width)
    state: State
    values: Values


class LoopConstants(NamedTuple):
    """The arguments by which the loop is not differentiated.

    Attributes:
        noise_samples: The cell's dropout masks.
        mask: `(time, batch)`, or None.
        length: The number of time steps to run, or None for all. The rest count as masked.
        return_sequences: Whether to return the output of every time step.
        steps_per_iteration: With more than one, the loop ignores `length` and runs to the end.
    """

    noise_samples: Tensors
    mask: Mask
    length: tf.Tensor | None
    return_sequences: bool
    steps_per_iteration: int = 1


class LoopOutputs(NamedTuple):
    """The results of the loop, or their cotangents."""

    outputs: tf.Tensor | None  # (time, batch, units)
    state: State


class SavedActivations(NamedTuple):
    """What the forward pass saves for the backward pass.

    Attributes:
        states: Each state tensor before every time step. Of a delay line, only its oldest values.
        products: The result of each call of `weights.dot`, at every time step.
        final_lines: The delay lines after the last time step, by their index in the state.
    """

    states: Tensors
    products: Tensors
    final_lines: dict[int, tf.Tensor]


class StepAnalysis(NamedTuple):
    """How a step uses its weights and its input.

    Attributes:
        matrices: The matrix in each of its calls of `weights.dot`, in order.
        direct_weights: The indices of the weights that it uses other than by `weights.dot`.
        added_input_width: The width of the projected input, if that is only ever the `plus` of
            `weights.dot`. The saved products then include it. Otherwise this is None.
    """

    matrices: Sequence[WeightSlice]
    direct_weights: Sequence[int]
    added_input_width: int | None


class _BackwardCarry(NamedTuple):
    """What the backward loop passes from each time step to the one before it."""

    d_state: State
    d_direct_weights: Tensors  # These are sums over the time steps so far.
    lines: dict[int, tf.Tensor]


@dataclass(frozen=True)
class LoopPasses:
    """The two passes over time of one step function.

    Attributes:
        step: The function of one time step.
        output_index: The index of the state tensor that is the output.
        line_shifts: For each state tensor that is a delay line, its shift in one time step.
        analysis: How the step uses its weights and its input.
        is_built_in: Whether the step runs only this library's code.
    """

    step: LoopStep
    output_index: int
    line_shifts: Mapping[int, int]
    analysis: StepAnalysis
    is_built_in: bool

    def forward(
        self, primals: LoopPrimals, constants: LoopConstants, save: bool, taped: bool = False
    ) -> tuple[State, Tensors]:
        """Return the final state, and the stacked results that `unpack` takes apart.

        With `save`, those are the history of each state tensor, starting with the initial state,
        and then that of each product. Without it they are just the outputs, if any are wanted.
        """
        matrices = self.analysis.matrices
        multiply_by = {m: _make_multiply_fn(m.read(primals.values), taped) for m in matrices}

        def forward_step(state: State, item: tuple[tf.Tensor, Mask]) -> tuple[State, Tensors]:
            projected, valid = item
            products: Tensors = []

            def product(x: tf.Tensor, matrix: WeightSlice, plus: tf.Tensor | None) -> tf.Tensor:
                result = multiply_by[matrix](x)
                products.append(result if plus is None else result + plus)
                return products[-1]

            stepped = self.step(primals.values, constants.noise_samples, projected, state, product)
            next_state = masks.select_state(valid, stepped, state)
            if save:
                return next_state, self._select_saved_values(next_state) + products
            return next_state, [next_state[self.output_index]] if constants.return_sequences else []

        if save:
            num_results = len(primals.state) + len(matrices)
            leading = self._select_saved_values(primals.state)
        else:
            num_results = 1 if constants.return_sequences else 0
            leading = []
        dtypes = [primals.state[0].dtype] * num_results
        scan = self._select_scan(primals, constants, taped)
        items = (primals.projected, constants.mask)
        state, stacks = scan(forward_step, primals.state, items, dtypes, leading=leading)
        steps = primals.projected.shape[0]
        if steps is not None:
            for i, stack in enumerate(stacks):
                stack.set_shape([steps + (i < len(leading)), *stack.shape[1:]])

        if constants.return_sequences and constants.length is not None:
            # The time steps that the loop did not reach repeat the last output.
            index = self.output_index if save else 0
            num_written = constants.length + (1 if save else 0)
            is_written = _is_among_first(stacks[index], num_written)
            stacks[index] = masks.select(is_written, stacks[index], state[self.output_index])
        return state, stacks

    def unpack(
        self, state: State, stacks: Tensors, return_sequences: bool, save: bool
    ) -> tuple[LoopOutputs, SavedActivations]:
        """Take apart the results of `forward`.

        This is a separate step because slices share their memory only outside XLA. So the outputs
        are stored once, and not again as saved states.
        """
        if not save:
            outputs = stacks[0] if return_sequences else None
            return LoopOutputs(outputs, state), SavedActivations([], [], {})
        outputs = stacks[self.output_index][1:] if return_sequences else None
        saved = SavedActivations(
            states=[history[:-1] for history in stacks[: len(state)]],
            products=stacks[len(state) :],
            final_lines={index: state[index] for index in self.line_shifts},
        )
        return LoopOutputs(outputs, state), saved

    def saved_structure(self, state: State, save: bool) -> SavedActivations:
        """Return what `unpack` saves, with a zero in the place of each tensor."""
        if not save:
            return SavedActivations([], [], {})
        products = [0] * len(self.analysis.matrices)
        return SavedActivations([0] * len(state), products, dict.fromkeys(self.line_shifts, 0))

    def backward(
        self,
        primals: LoopPrimals,
        constants: LoopConstants,
        saved: SavedActivations,
        cotangents: LoopOutputs,
    ) -> LoopPrimals:
        """Return the cotangents of the primals, given those of the loop's results."""
        values = primals.values
        dtype = cotangents.state[0].dtype
        matrices = self.analysis.matrices
        direct_weights = self.analysis.direct_weights
        multiply_by_transpose = {
            m: _make_multiply_fn(tf.transpose(m.read(values))) for m in matrices
        }

        d_state = list(cotangents.state)
        d_outputs = cotangents.outputs
        if d_outputs is not None and constants.length is not None:
            # The outputs that the loop did not reach are copies of the final state.
            d_copies = masks.select(~_is_among_first(d_outputs, constants.length), d_outputs)
            d_state[self.output_index] += tf.reduce_sum(d_copies, axis=0)

        # A result of the loop is often the same tensor as a saved state or an earlier result. This
        # maps each result to the first such tensor. The copies go unread, and XLA removes them.
        first_occurrence: dict[int, int] = {}

        def backward_step(carry: _BackwardCarry, item: Any) -> tuple[_BackwardCarry, Tensors]:
            projected, valid, d_output, saved_state, products = item
            lines = self._shift_lines_back(carry.lines, saved_state, valid)
            state = [lines.get(index, tensor) for index, tensor in enumerate(saved_state)]
            if projected is None:  # Its values are already part of the saved products.
                batch_size = keras.ops.shape(state[0])[0]
                projected = tf.zeros((batch_size, self.analysis.added_input_width), dtype)
            d_next_state = list(carry.d_state)
            if d_output is not None:
                d_next_state[self.output_index] += d_output

            replay = _ProductReplay(products, multiply_by_transpose)
            sources = (projected, state, [values[i] for i in direct_weights], products)
            with tf.GradientTape() as tape:
                tape.watch(sources)
                stepped = self.step(values, constants.noise_samples, projected, state, replay)
                next_state = masks.select_state(valid, stepped, state)
            gradients = tape.gradient(next_state, sources, d_next_state)
            d_projected, d_state, d_direct, d_products = ops.densify_gradients(gradients, sources)

            results = [d_projected, *replay.operands, *d_products]
            for i, result in enumerate(results):
                first_occurrence[i] = _index_by_identity(saved_state + results, result)
            sums = [
                total + tf.cast(gradient, total.dtype)
                for total, gradient in zip(carry.d_direct_weights, d_direct, strict=True)
            ]
            return _BackwardCarry(d_state, sums, lines), results

        zero_sums = [
            tf.zeros(values[i].shape, ops.accumulation_dtype(values[i].dtype))
            for i in direct_weights
        ]
        carry = _BackwardCarry(d_state, zero_sums, saved.final_lines)
        items = (primals.projected, constants.mask, d_outputs, saved.states, saved.products)
        projected_dtype = dtype if primals.projected is None else primals.projected.dtype
        dtypes = [projected_dtype] + [dtype] * (2 * len(matrices))
        scan = self._select_scan(primals, constants)
        carry, stacks = scan(backward_step, carry, items, dtypes, reverse=True)

        candidates = saved.states + stacks
        d_projected, *stacks = [candidates[first_occurrence[i]] for i in range(len(stacks))]
        operands = stacks[: len(matrices)]
        d_products = stacks[len(matrices) :]
        d_values = self._sum_weight_gradients(values, carry.d_direct_weights, operands, d_products)
        return LoopPrimals(d_projected, carry.d_state, d_values)

    def _sum_weight_gradients(
        self, values: Values, d_direct_weights: Tensors, operands: Tensors, d_products: Tensors
    ) -> Values:
        """Add each weight's gradient from its direct uses to those from `weights.dot`."""
        d_values = [tf.zeros_like(value) for value in values]
        for index, total in zip(self.analysis.direct_weights, d_direct_weights, strict=True):
            d_values[index] = tf.cast(total, values[index].dtype)
        for matrix, x, d_product in zip(self.analysis.matrices, operands, d_products, strict=True):
            d_columns = tf.matmul(
                merge_leading_axes(x), merge_leading_axes(d_product), transpose_a=True
            )
            other_columns = [matrix.start, values[matrix.index].shape[1] - matrix.stop]
            d_values[matrix.index] += tf.pad(d_columns, [[0, 0], other_columns])
        return d_values

    def _select_saved_values(self, state: State) -> Tensors:
        """Return the state with each delay line cut down to the values that it drops next."""
        saved = list(state)
        for index, shift in self.line_shifts.items():
            saved[index] = state[index][:, -shift:]
        return saved

    def _shift_lines_back(
        self, lines: dict[int, tf.Tensor], saved_state: Tensors, valid: Mask
    ) -> dict[int, tf.Tensor]:
        """Return the delay lines before a time step, given them after it and what they dropped."""
        previous = {}
        for index, line in lines.items():
            shifted = tf.concat([line[:, self.line_shifts[index] :], saved_state[index]], 1)
            previous[index] = masks.select(valid, shifted, line)
        return previous

    def _select_scan(
        self, primals: LoopPrimals, constants: LoopConstants, taped: bool = False
    ) -> _ScanFn:
        """Return the form of `ops.scan` that suits the device and the size of the step."""
        if constants.steps_per_iteration > 1:
            return partial(ops.unrolled_scan, factor=constants.steps_per_iteration)
        scan = partial(ops.scan, length=constants.length, taped=taped)
        is_fusable = self.is_built_in and _fits_one_kernel(primals)
        if taped or not is_fusable or not device.is_compiling_for_cpu():
            return scan

        # Launching each operation of so small a step takes longer than its arithmetic.
        def scan_as_one_kernel(*args: Any, **kwargs: Any) -> tuple[Any, Tensors]:
            return _compat.as_one_kernel(partial(scan, *args, **kwargs))

        return scan_as_one_kernel


class _ProductReplay:
    """A `ProductFn` that returns the saved results in order, and records its left operands.

    The gradient reaches the operand, `plus` and the saved result, but not the matrix.
    """

    def __init__(
        self, products: Tensors, multiply_by_transpose: dict[WeightSlice, _MultiplyFn]
    ) -> None:
        self._products = products
        self._multiply_by_transpose = multiply_by_transpose
        self.operands: Tensors = []

    def __call__(self, x: tf.Tensor, matrix: WeightSlice, plus: tf.Tensor | None) -> tf.Tensor:
        @_compat.custom_gradient
        def replay(product: tf.Tensor, x: tf.Tensor, plus: tf.Tensor) -> object:
            def gradient(d_product: tf.Tensor) -> object:
                d_x = self._multiply_by_transpose[matrix](d_product)
                return d_product, d_x, d_product

            return product, gradient

        product = self._products[len(self.operands)]
        self.operands.append(x)
        if plus is None:
            plus = tf.zeros_like(product)
        elif plus.shape != product.shape:
            plus = tf.broadcast_to(plus, tf.shape(product))
        return replay(product, x, plus)


def _fits_one_kernel(primals: LoopPrimals) -> bool:
    """Return whether the batch size is one, and XLA would hand none of the step to a library."""

    def is_small(shape: tf.TensorShape) -> bool:
        return (
            shape.is_fully_defined()
            and shape.num_elements() < _LARGE_MATRIX_SIZE
            and max(shape, default=0) <= _MAX_FUSED_AXIS_SIZE
        )

    batch_size = primals.state[0].shape[0]
    return batch_size == 1 and all(is_small(x.shape) for x in (*primals.state, *primals.values))


def _make_multiply_fn(matrix: tf.Tensor, taped: bool = False) -> _MultiplyFn:
    """Return the function `x -> x @ matrix`, in the form that is fastest within a loop."""
    is_large = matrix.shape.num_elements() >= _LARGE_MATRIX_SIZE
    if taped or not is_large or not device.is_compiling_for_cpu():
        return lambda x: tf.matmul(x, matrix)

    # A CPU repacks the right operand of each product, so the large matrix goes on the left.
    transposed = tf.transpose(matrix)

    def multiply_transposed(x: tf.Tensor) -> tf.Tensor:
        product = tf.matmul(transposed, x, transpose_b=True)
        return tf.transpose(_compat.optimization_barrier(product))

    return multiply_transposed


def _is_among_first(stack: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """Return a mask along the leading axis of `stack` that is True at its first `count` items."""
    return tf.range(tf.shape(stack)[0]) < count


def _index_by_identity(tensors: Tensors, wanted: tf.Tensor) -> int:
    return next(index for index, tensor in enumerate(tensors) if tensor is wanted)
