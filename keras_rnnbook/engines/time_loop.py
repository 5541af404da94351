"""The time loop: it chooses how its two passes run, and joins them by a custom gradient.

The loop has two forms, which give the same numbers. On a CPU the true length is a run-time trip
count. On a GPU a segment runs to its end under a mask, so that XLA need not ask the host after each
time step. A gradient of a gradient falls back to two tapes over the plain loop.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook import _compat, ops
from keras_rnnbook._types import State, Tensors, Values
from keras_rnnbook.cells.base import Cell, delay_line_shifts
from keras_rnnbook.cells.stacked import is_built_in
from keras_rnnbook.engines.loop_passes import (
    LoopConstants,
    LoopOutputs,
    LoopPasses,
    LoopPrimals,
    LoopStep,
    StepAnalysis,
)
from keras_rnnbook.engines.segments import SegmentedPasses, WholePasses, in_one_segment, in_segments
from keras_rnnbook.engines.types import UnrollInputs
from keras_rnnbook.ops import WeightSlice, densify_gradients, device, flatten, masks, unflatten

# On a GPU, the time steps of one iteration share the kernels that read and write the sequences.
_GPU_STEPS_PER_ITERATION = 8
_RANDOM_OPERATION = re.compile("Random|^Rng|TruncatedNormal|Multinomial")


class TimeLoop:
    """Runs one step function over time-major sequences, and keeps what is compiled for it.

    Args:
        step: The function of one time step.
        output_index: The index of the state tensor that is the output.
        cell: The cell that `step` runs.
        example_primals: Tensors of the widths and dtypes that the loop will get.
        example_noise: The same for the noise samples.
    """

    def __init__(
        self,
        step: LoopStep,
        output_index: int,
        cell: Cell,
        example_primals: LoopPrimals,
        example_noise: Tensors,
    ) -> None:
        analysis = _analyze_step(step, example_primals, example_noise)
        self._passes = LoopPasses(
            step, output_index, delay_line_shifts(cell), analysis, is_built_in(cell)
        )
        passes = self._passes
        self._plain = WholePasses(passes, passes.forward, passes.backward)
        self._compiled = WholePasses(
            passes,
            _jit(passes.forward, passes.is_built_in),
            _jit(passes.backward, passes.is_built_in),
        )

    def run(
        self, primals: LoopPrimals, noise_samples: Tensors, inputs: UnrollInputs, xla: bool
    ) -> LoopOutputs:
        """Run the loop with its custom gradient. `inputs` gives the mask and the mode."""
        projected = primals.projected
        passes, constants = self._plan(primals, noise_samples, inputs, xla)
        outputs, state = self._run_with_gradient(
            passes, primals, constants, save_activations=inputs.context.training
        )

        for final, initial in zip(state, primals.state, strict=True):
            final.set_shape(initial.shape)
        if outputs is not None:
            output_size = state[self._passes.output_index].shape[1]
            outputs.set_shape([*projected.shape[:2], output_size])
        return LoopOutputs(outputs, state)

    def run_forward_only(
        self, primals: LoopPrimals, constants: LoopConstants, taped: bool = False
    ) -> LoopOutputs:
        """Run the forward pass alone, with no padding and no custom gradient.

        `taped` says whether a gradient tape will differentiate the loop itself.
        """
        state, stacks = self._passes.forward(primals, constants, save=False, taped=taped)
        outputs, _ = self._passes.unpack(state, stacks, constants.return_sequences, save=False)
        return outputs

    def _plan(
        self, primals: LoopPrimals, noise_samples: Tensors, inputs: UnrollInputs, xla: bool
    ) -> tuple[WholePasses | SegmentedPasses, LoopConstants]:
        """Return the form of the passes, and the constants that make them skip any padding.

        A CPU stops after the last valid time step. A GPU would then ask the host after every time
        step whether to go on, so it runs to the end under a mask.
        """
        mask = inputs.context.mask
        steps = keras.ops.shape(primals.projected)[0]
        is_static = isinstance(steps, int)
        on_gpu = xla and device.has_gpu()
        steps_per_iteration = _GPU_STEPS_PER_ITERATION if on_gpu else 1

        passes: WholePasses | SegmentedPasses = self._compiled if xla else self._plain
        length_can_vary = not is_static or tf.executing_eagerly()
        # A loop cannot stack no results, and a GPU runs whole iterations.
        is_uneven = is_static and (steps == 0 or steps % steps_per_iteration != 0)
        if xla and length_can_vary and not _compat.inside_xla():
            passes = in_segments(self._compiled, primals)
        elif is_uneven or (xla and not is_static):
            passes = in_one_segment(self._compiled, steps, steps_per_iteration)
        is_padded = isinstance(passes, SegmentedPasses)

        length = None
        if on_gpu:
            mask = masks.materialize(mask, inputs.x) if is_padded else mask
        elif xla and mask is not None:
            # One step runs even if all are masked. An inlined loop could not stack no results.
            length = tf.maximum(tf.reduce_max(masks.end_positions(mask)), 1)
        elif is_padded:
            length = tf.convert_to_tensor(steps)
        mask = ops.swap_batch_time(mask)
        return passes, LoopConstants(
            noise_samples, mask, length, inputs.return_sequences, steps_per_iteration
        )

    def _run_with_gradient(
        self,
        passes: WholePasses | SegmentedPasses,
        primals: LoopPrimals,
        constants: LoopConstants,
        save_activations: bool,
    ) -> LoopOutputs:
        """Run the forward pass, with the backward pass as its gradient.

        Without `save_activations` the forward pass is cheaper, but a gradient has to repeat it.
        """
        # `tf.custom_gradient` takes and returns flat lists, and these say how they are nested. The
        # arguments of the backward pass are the primals, and then the cotangents of the outputs.
        output_structure = LoopOutputs(0 if constants.return_sequences else None, primals.state)
        backward_structure = (primals, output_structure)

        def run_forward(tensors: object, save: bool) -> tuple[LoopOutputs, Any]:
            return passes.forward(unflatten(primals, _stop_gradients(tensors)), constants, save)

        @_compat.custom_gradient
        def forward(*flat_primals: tf.Tensor) -> object:
            outputs, saved = run_forward(flat_primals, save_activations)

            @_compat.custom_gradient
            def backward(*arguments: tf.Tensor) -> object:
                _refuse_forward_mode()
                point, cotangents = unflatten(backward_structure, _stop_gradients(arguments))
                activations = saved
                if not save_activations:
                    _, activations = run_forward(point, save=True)
                gradients = passes.backward(point, constants, activations, cotangents)
                flat_gradients = tf.nest.flatten(gradients)
                for gradient, primal in zip(flat_gradients, flat_primals, strict=True):
                    gradient.set_shape(primal.shape)

                def second_order(*d_gradients: tf.Tensor) -> Sequence[tf.Tensor]:
                    return self._differentiate_backward_pass(
                        backward_structure, constants, arguments, d_gradients
                    )

                return flat_gradients, second_order

            def first_order(*cotangents: tf.Tensor) -> Tensors:
                return backward(*flat_primals, *map(tf.convert_to_tensor, cotangents))

            return flatten(outputs), first_order

        return unflatten(output_structure, forward(*flatten(primals)))

    def _differentiate_backward_pass(
        self,
        structure: tuple[LoopPrimals, LoopOutputs],
        constants: LoopConstants,
        arguments: Sequence[tf.Tensor],
        d_gradients: Sequence[tf.Tensor],
    ) -> Sequence[tf.Tensor]:
        """Return the gradient of the gradient, by two tapes over the plain loop."""
        _refuse_forward_mode()
        constants = constants._replace(steps_per_iteration=1)
        with tf.GradientTape() as outer_tape:
            outer_tape.watch(arguments)
            primals, cotangents = unflatten(structure, arguments)
            with tf.GradientTape() as inner_tape:
                inner_tape.watch(primals)
                outputs = self.run_forward_only(primals, constants, taped=True)
            gradients = inner_tape.gradient(flatten(outputs), primals, flatten(cotangents))
            gradients = densify_gradients(gradients, primals)
        second_order = outer_tape.gradient(flatten(gradients), arguments, list(d_gradients))
        return densify_gradients(second_order, arguments)


def find_random_operations(operation_types: Iterable[str]) -> list[str]:
    """Return, in order, those types of TensorFlow operation that sample random numbers."""
    return sorted(name for name in operation_types if _RANDOM_OPERATION.search(name))


def _jit(one_pass: Callable[..., Any], is_built_in: bool) -> Callable[..., Any]:
    """Return a pass as a program of XLA's. It compiles while the rest of a step is being traced."""
    function = _compat.function(one_pass, jit_compile=True, reduce_retracing=True)

    def call(*arguments: object) -> Any:
        results = function(*arguments)
        is_own_program = not (tf.executing_eagerly() or _compat.inside_xla())
        # A user's step might not return on zeros. A GPU's tuning needs the card to itself.
        if is_own_program and is_built_in and not device.has_gpu():
            _compat.compile_ahead(function.get_concrete_function(*arguments))
        return results

    return call


def _analyze_step(step: LoopStep, primals: LoopPrimals, noise_samples: Tensors) -> StepAnalysis:
    """Trace the step to learn how it uses its weights and its input, and check that it is pure."""
    analyses: list[StepAnalysis] = []  # TensorFlow may trace a function more than once.

    def analyze(projected: tf.Tensor, state: State, values: Values, noise_samples: Tensors) -> None:
        matrices: list[WeightSlice] = []

        # This leaves out the uses that `weights.dot` accounts for, so that only others remain.
        def product(x: tf.Tensor, matrix: WeightSlice, plus: tf.Tensor | None) -> tf.Tensor:
            matrices.append(matrix)
            if plus is projected:
                plus = None
            return ops.affine(x, tf.stop_gradient(matrix.read(values)), plus)

        next_state = tf.identity_n(step(values, noise_samples, projected, state, product))
        is_only_added = not projected.consumers() and projected.dtype == state[0].dtype
        added_input_width = projected.shape[-1] if is_only_added else None
        # A tape would see nothing here if the caller has paused recording.
        gradients = tf.gradients(next_state, values) if values else []
        direct_weights = [i for i, gradient in enumerate(gradients) if gradient is not None]
        analyses.append(StepAnalysis(matrices, direct_weights, added_input_width))

    def one_step_spec(x: tf.Tensor) -> tf.TensorSpec:
        return tf.TensorSpec([None, x.shape[-1]], x.dtype)

    traced = _compat.function(analyze).get_concrete_function(
        one_step_spec(primals.projected),
        ops.map_tensors(one_step_spec, primals.state),
        [tf.TensorSpec.from_tensor(value) for value in primals.values],
        ops.map_tensors(one_step_spec, noise_samples),
    )
    random_operations = find_random_operations(_compat.operation_types(traced))
    if random_operations:
        raise ValueError(
            "Expected a cell's `step` to be a pure function, as the backward pass runs it again. "
            f"It draws random numbers: {random_operations}. Use the cell's `dropout` and "
            "`recurrent_dropout` instead."
        )
    return analyses[-1]


def _refuse_forward_mode() -> None:
    """Raise an error under a `ForwardAccumulator`.

    Forward mode runs a custom gradient with all tapes paused. The backward pass uses a tape, and
    would silently return zeros.
    """
    x = tf.constant(0.0)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = -x
    if tape.gradient(y, x) is None:
        raise NotImplementedError(
            "Expected reverse-mode differentiation of a recurrent layer. Received a "
            "`ForwardAccumulator`. Nest two `GradientTape`s instead: they give Jacobian-vector "
            "and Hessian-vector products too."
        )


def _stop_gradients(structure: object) -> Tensors:
    """Flatten and detach tensors, so that an open tape does not differentiate a compiled pass."""
    return [tf.stop_gradient(x) for x in flatten(structure)]
