"""The time loop: joins the two passes by a custom gradient and decides how they run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from keras_rnnbook.ops import masks, modes
from keras_rnnbook.ops.buckets import bucket, pad_to
from keras_rnnbook.ops.passes import Context, Passes, Primals, Result, Step, Trace
from keras_rnnbook.ops.tensors import Tensors, dense, flatten, swap, unflatten
from keras_rnnbook.ops.weights import Matrix, affine


@dataclass(frozen=True)
class _Functions:
    forward: Callable[..., Any]
    backward: Callable[..., Any]


class TimeLoop:
    """Runs one step function over sequences, and keeps the functions compiled for it."""

    def __init__(self, step: Step, output: int, example: Primals, draws: Tensors) -> None:
        self._passes = passes = _plan(step, output, example, draws)
        self._plain = _Functions(passes.forward, passes.backward)
        self._compiled = _Functions(
            modes.function(passes.forward, jit_compile=True, reduce_retracing=True),
            modes.function(passes.backward, jit_compile=True, reduce_retracing=True),
        )

    def __call__(
        self,
        primals: Primals,
        draws: Tensors,
        mask: tf.Tensor | None,
        *,
        every_step: bool,
        training: bool,
        xla: bool,
    ) -> Result:
        """`mask` is `(batch, time)`. So are the outputs, or None unless `every_step`."""
        inputs, steps = primals.inputs, primals.inputs.shape[0]
        if modes.lowering():
            context = Context(draws, swap(mask), None)
            outputs, state = self._forward(self._plain, primals, context, every_step, False)[0]
            return Result(swap(outputs), state)

        length = tf.shape(inputs)[0]
        varies = steps is None or tf.executing_eagerly()
        padded = (xla and varies) or steps == 0
        stop = length if padded else None
        if mask is not None and xla:
            stop = tf.maximum(tf.reduce_max(masks.ends(mask)), 0)
        if padded:
            size = bucket(length if steps is None else steps)
            primals = primals._replace(inputs=pad_to(inputs, size, axis=0))
            mask = None if mask is None else pad_to(mask, size)
        functions = self._compiled if xla or steps == 0 else self._plain
        context = Context(draws, swap(mask), stop)
        outputs, state = self._differentiable(functions, primals, context, every_step, training)

        for after, before in zip(state, primals.state, strict=True):
            after.set_shape(before.shape)
        if outputs is not None and padded:
            outputs = outputs[:length]
        outputs = swap(outputs)  # here, as XLA transposes slowly
        if outputs is not None:
            outputs.set_shape([inputs.shape[1], steps, state[self._passes.output].shape[1]])
        return Result(outputs, state)

    def _forward(
        self, functions: _Functions, primals: Primals, context: Context, *flags: bool
    ) -> tuple[Result, Trace]:
        state, stacks = functions.forward(primals, context, *flags)
        return self._passes.unpack(state, stacks, *flags)

    def _differentiable(
        self,
        functions: _Functions,
        primals: Primals,
        context: Context,
        every_step: bool,
        training: bool,
    ) -> Result:
        shape = Result(0 if every_step else None, primals.state)

        def forward(flat: Any, keep: bool) -> Any:
            return self._forward(
                functions, unflatten(primals, _detach(flat)), context, every_step, keep
            )

        @tf.custom_gradient
        def run(*flat: tf.Tensor) -> Any:
            # Inference keeps no trace, and pays with a second pass if it is differentiated.
            result, trace = forward(flat, training)

            @tf.custom_gradient
            def gradient(*both: tf.Tensor) -> Any:
                _refuse_forward_mode()
                at, d = unflatten((primals, shape), _detach(both))
                kept = trace if training else forward(at, True)[1]
                first = tf.nest.flatten(functions.backward(at, context, kept, d))
                for g, primal in zip(first, flat, strict=True):
                    g.set_shape(primal.shape)
                return first, lambda *dd: second(both, dd)

            return flatten(result), lambda *d: gradient(*flat, *map(tf.convert_to_tensor, d))

        def second(both: Any, dd: Any) -> Any:
            """The gradient of the gradient, by two tapes over the plain loop."""
            _refuse_forward_mode()
            with tf.GradientTape() as outer:
                outer.watch(both)
                at, d = unflatten((primals, shape), both)
                with tf.GradientTape() as inner:
                    inner.watch(at)
                    state, stacks = self._passes.forward(at, context, every_step, False, taped=True)
                    result, _ = self._passes.unpack(state, stacks, every_step, False)
                first = dense(inner.gradient(flatten(result), at, flatten(d)), at)
            return dense(outer.gradient(flatten(first), both, list(dd)), both)

        return unflatten(shape, run(*flatten(primals)))


def _plan(step: Step, output: int, example: Primals, draws: Tensors) -> Passes:
    """Traces the step once to learn how it uses its weights."""
    matrices: list[Matrix] = []
    direct: list[int] = []

    def probe(x: tf.Tensor, state: Tensors, values: Tensors, draws: Tensors) -> None:
        def product(x: tf.Tensor, matrix: Matrix, plus: tf.Tensor | None) -> tf.Tensor:
            matrices.append(matrix)
            return affine(x, tf.stop_gradient(matrix.of(values)), plus)

        # Not by a tape, which would see nothing if the caller has paused recording.
        after = step(values, draws, x, state, product)
        gradients = tf.gradients(after, values) if values else []
        direct.extend(i for i, gradient in enumerate(gradients) if gradient is not None)

    def rows(x: tf.Tensor) -> tf.TensorSpec:
        return tf.TensorSpec([None, x.shape[-1]], x.dtype)

    traced = modes.function(probe).get_concrete_function(
        rows(example.inputs),
        [rows(piece) for piece in example.state],
        [tf.TensorSpec.from_tensor(value) for value in example.values],
        [rows(draw) for draw in draws],
    )
    random = {op.type for op in traced.graph.get_operations() if "Random" in op.type}
    if random:
        raise ValueError(
            "Expected a cell's `step` to be a pure function, as the backward pass runs it again. "
            f"It draws random numbers: {sorted(random)}. Use the cell's `dropout` and "
            "`recurrent_dropout` instead."
        )
    return Passes(step, output, matrices, direct)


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


def _detach(structure: Any) -> Tensors:
    """An open tape would otherwise have TensorFlow differentiate the compiled function too."""
    return [tf.stop_gradient(x) for x in flatten(structure)]
