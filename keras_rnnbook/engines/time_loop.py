"""The time loop: joins the two passes by a custom gradient, on a few padded lengths."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from keras_rnnbook import _compat, ops
from keras_rnnbook._types import Tensors
from keras_rnnbook.cells.base import Cell, delay_line_shifts
from keras_rnnbook.cells.stacked import is_built_in
from keras_rnnbook.engines.loop_passes import Constants, Ends, Passes, Plan, Primals, Step, Unpacked
from keras_rnnbook.engines.types import UnrollInputs
from keras_rnnbook.ops import (
    WeightSlice,
    densify_gradients,
    device,
    flatten,
    map_tensors,
    masks,
    swap_batch_time,
    unflatten,
)

# Steps that a GPU takes in each trip of its loop. They share the kernels that read and write rows.
_GPU_UNROLL = 8


class TimeLoop:
    """Runs one step function over time-major sequences, and keeps what is compiled for it."""

    def __init__(
        self, step: Step, output: int, cell: Cell, example: Primals, draws: Tensors
    ) -> None:
        plan = _plan(step, example, draws)
        self._passes = passes = Passes(
            step, output, delay_line_shifts(cell), plan, is_built_in(cell)
        )
        self._plain: list[Any] = [passes.forward, passes.backward]
        xla = {"jit_compile": True, "reduce_retracing": True}
        self._compiled = [_compat.function(f, **xla) for f in self._plain]

    def bare(self, primals: Primals, constants: Constants, taped: bool = False) -> Ends:
        """The forward pass alone, with no padding and no gradient of its own."""
        state, stacks = self._passes.forward(primals, constants, False, taped)
        return self._passes.unpack(state, stacks, constants.return_sequences, False)[0]

    def __call__(self, primals: Primals, draws: Tensors, job: UnrollInputs, xla: bool) -> Ends:
        inputs, steps = primals.inputs, primals.inputs.shape[0]
        size, constants = _shape_for_device(inputs, draws, job, xla)
        if padded := size is not None:
            primals = primals._replace(inputs=ops.pad_to(inputs, size, axis=0))
        functions = self._compiled if xla or steps == 0 else self._plain
        outputs, state = self._differentiable(functions, primals, constants, job.context.training)
        for after, before in zip(state, primals.state, strict=True):
            after.set_shape(before.shape)
        if outputs is not None:
            outputs = outputs[: tf.shape(inputs)[0]] if padded else outputs
            outputs.set_shape([*inputs.shape[:2], state[self._passes.output].shape[1]])
        return Ends(outputs, state)

    def _differentiable(
        self, functions: Sequence[Any], primals: Primals, constants: Constants, keep: bool
    ) -> Ends:
        """Unless it is to `keep` its trace, it pays with a second pass if it is differentiated."""
        shape = Ends(0 if constants.return_sequences else None, primals.state)

        def forward(flat: object, keep: bool) -> Unpacked:
            state, stacks = functions[0](unflatten(primals, _detach(flat)), constants, keep)
            return self._passes.unpack(state, stacks, constants.return_sequences, keep)

        @tf.custom_gradient
        def run(*flat: tf.Tensor) -> object:
            result, trace = forward(flat, keep)

            @tf.custom_gradient
            def gradient(*both: tf.Tensor) -> object:
                _refuse_forward_mode()
                at, d = unflatten((primals, shape), _detach(both))
                kept = trace if keep else forward(at, True)[1]
                if self._passes.plan.added_width:  # Then the inputs need not outlive the pass.
                    at = at._replace(inputs=None)
                first = tf.nest.flatten(functions[1](at, constants, kept, d))
                for g, primal in zip(first, flat, strict=True):
                    g.set_shape(primal.shape)
                return first, lambda *dd: second(both, dd)

            return flatten(result), lambda *d: gradient(*flat, *map(tf.convert_to_tensor, d))

        def second(both: Sequence[tf.Tensor], dd: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
            """The gradient of the gradient, by two tapes over the plain loop."""
            _refuse_forward_mode()
            with tf.GradientTape() as outer:
                outer.watch(both)
                at, d = unflatten((primals, shape), both)
                with tf.GradientTape() as inner:
                    inner.watch(at)
                    result = self.bare(at, constants._replace(unroll=1), taped=True)
                first = densify_gradients(inner.gradient(flatten(result), at, flatten(d)), at)
            return densify_gradients(outer.gradient(flatten(first), both, list(dd)), both)

        return unflatten(shape, run(*flatten(primals)))


def _shape_for_device(
    inputs: tf.Tensor, draws: Tensors, job: UnrollInputs, xla: bool
) -> tuple[tf.Tensor | int | None, Constants]:
    """The length to pad to, if any, and how the loop is to get past the padding.

    A CPU stops at the last valid step. A GPU would then ask the host after every step whether to
    go on, so it runs to the end under a mask.
    """
    mask, steps, length = job.context.mask, inputs.shape[0], tf.shape(inputs)[0]
    size, stop, unroll = None, None, 1
    if (xla and (steps is None or tf.executing_eagerly())) or steps == 0:
        size, stop = ops.bucket_length(length if steps is None else steps), length
    if xla and device.has_gpu():
        stop, unroll = None, _GPU_UNROLL
        if size is None and steps % unroll:
            size = steps + -steps % unroll
        mask = mask if size is None else masks.materialize(mask, job.x)
    elif xla and mask is not None:
        stop = tf.maximum(tf.reduce_max(masks.end_positions(mask)), 0)
    mask = mask if mask is None or size is None else ops.pad_to(mask, size)
    return size, Constants(draws, swap_batch_time(mask), stop, job.return_sequences, unroll)


def random_operations(kinds: Iterable[str]) -> list[str]:
    return sorted(filter(re.compile("Random|^Rng|TruncatedNormal|Multinomial").search, kinds))


def _plan(step: Step, example: Primals, draws: Tensors) -> Plan:
    """Traces the step to learn how it uses its weights and its input."""
    plans: list[Plan] = []  # TensorFlow may trace a function more than once.

    def probe(projected: tf.Tensor, state: Tensors, values: Tensors, draws: Tensors) -> None:
        matrices: list[WeightSlice] = []

        def product(x: tf.Tensor, matrix: WeightSlice, plus: tf.Tensor | None) -> tf.Tensor:
            matrices.append(matrix)
            plus = None if plus is projected else plus
            return ops.affine(x, tf.stop_gradient(matrix.read(values)), plus)

        # Not by a tape, which would see nothing if the caller has paused recording.
        after = tf.identity_n(step(values, draws, projected, state, product))
        added = not projected.consumers() and projected.dtype == state[0].dtype
        gradients = tf.gradients(after, values) if values else []
        direct = [i for i, gradient in enumerate(gradients) if gradient is not None]
        plans.append(Plan(matrices, direct, projected.shape[-1] if added else None))

    def rows(x: tf.Tensor) -> tf.TensorSpec:
        return tf.TensorSpec([None, x.shape[-1]], x.dtype)

    values = list(map(tf.TensorSpec.from_tensor, example.values))
    specs = rows(example.inputs), map_tensors(rows, example.state), values, map_tensors(rows, draws)
    kinds = _compat.operation_types(_compat.function(probe).get_concrete_function(*specs))
    if random := random_operations(kinds):
        raise ValueError(
            "Expected a cell's `step` to be a pure function, as the backward pass runs it again. "
            f"It draws random numbers: {random}. Use the cell's `dropout` and "
            "`recurrent_dropout` instead."
        )
    return plans[-1]


def _refuse_forward_mode() -> None:
    """Forward mode runs a custom gradient with all tapes blinded, and would get zeros from ours."""
    with tf.GradientTape() as tape:
        tape.watch(probe := tf.constant(0.0))
        result = -probe
    if tape.gradient(result, probe) is None:
        raise NotImplementedError(
            "Expected reverse-mode differentiation of a recurrent layer. Received a "
            "`ForwardAccumulator`. Nest two `GradientTape`s instead: they give Jacobian-vector "
            "and Hessian-vector products too."
        )


def _detach(structure: object) -> Tensors:
    """An open tape would otherwise have TensorFlow differentiate the compiled function too."""
    return [tf.stop_gradient(x) for x in flatten(structure)]
