"""Cuts one batch of `fit` into windows."""

from functools import reduce
from typing import Any

import tensorflow as tf

from keras_rnnbook.ops.buckets import pad_to
from keras_rnnbook.ops.tensors import Tensors, apply
from keras_rnnbook.streaming.form import Feed, Form
from keras_rnnbook.streaming.graph import Signal
from keras_rnnbook.training.objective import Objective
from keras_rnnbook.training.windows import Part, Window


class Slicer:
    """
    Attributes:
        rows: The batch's size, as an integer where it is known.
        height: The rows of a window: a replica that was dealt none gets a masked one.
    """

    def __init__(self, form: Form, parts: list[Part], goal: Objective, x: Any) -> None:
        self.form, self._parts, self._goal = form, parts, goal
        self.inputs = dict(zip(form.graph.inputs, _conformed(form, x), strict=True))
        first = next(iter(self.inputs.values()))
        self.rows = tf.shape(first)[0] if first.shape[0] is None else first.shape[0]
        self.height = tf.maximum(self.rows, 1) if first.shape[0] is None else max(self.rows, 1)
        # Noise that holds for a whole sequence is drawn once.
        self._held = [
            noise.draw(self.rows, 1) if rule.training(True) and not noise.per_step else None
            for rule, noise in form.noises
        ]

    def steps(self, inputs: Any) -> tf.Tensor:
        """The length of the longest of these inputs."""
        return reduce(tf.maximum, [tf.shape(x)[1] for s, x in self.inputs.items() if s in inputs])

    def window(self, phase: int, start: tf.Tensor, span: int, ends: tf.Tensor) -> Window:
        """`ends` holds the step at which each row's outputs without a time axis are scored."""
        form, positions = self.form, start + tf.range(span)

        def cut(x: tf.Tensor | None, timed: bool) -> tf.Tensor | None:
            if x is None:
                return None
            x = x if timed else tf.expand_dims(x, 1)
            return tf.gather(x, tf.minimum(positions, tf.shape(x)[1] - 1), axis=1)

        def length(clock: set[Signal]) -> tf.Tensor | int:
            return self.steps(clock) if all(form.phases[x] == phase for x in clock) else 0

        def within(clock: set[Signal]) -> tf.Tensor:
            return tf.broadcast_to(positions < length(clock), [self.rows, span])

        draws = []
        for (rule, noise), held in zip(form.noises, self._held, strict=True):
            if not (noise.per_step and rule.training(True)):
                draws.append(cut(held, False))
            elif tf.is_tensor(steps := length(form.clock_of(rule))):
                # A sequence that fits in one span gets the very draw that BPTT would make.
                draws.append(pad_to(noise.draw(self.rows, tf.minimum(steps, span)), span))
            else:
                draws.append(tf.zeros([self.rows, span, *noise.shape], noise.dtype))
        inputs = [cut(x, signal in form.clocks) for signal, x in self.inputs.items()]
        valid = [within({x}) if x in form.clocks else None for x in self.inputs]
        window = Window(Feed(inputs, valid, draws), [], [], [])
        for part in self._parts:
            clock = form.clocks.get(part.signal)
            y = part.term and self._goal.targets[part.term.output]
            weight = part.term and self._goal.weights[part.term.output]
            for x, cuts in (y, window.targets), (weight, window.weights):
                timed = bool(clock) and x is not None and len(x.shape) > 1
                cuts.append(cut(_as_long_as(x, self.steps(clock)) if timed else x, timed))
            last = (positions == ends[:, None]) & (form.phase_of(part.signal) == phase)
            window.due.append(within(clock) if clock else last)

        return apply(
            lambda x: tf.ensure_shape(pad_to(x, self.height, 0), [None, span, *x.shape[2:]]),
            window,
        )


def _as_long_as(x: tf.Tensor, steps: tf.Tensor) -> tf.Tensor:
    message = "Expected one target, and one weight if they vary in time, for each input step."
    with tf.control_dependencies([tf.debugging.assert_equal(tf.shape(x)[1], steps, message)]):
        return tf.identity(x)


def _conformed(form: Form, x: Any) -> Tensors:
    """The inputs as the model's own call would take them."""
    inputs = []
    for signal, given in zip(form.graph.inputs, form.graph.flatten_inputs(x), strict=True):
        given = tf.cast(given, signal.dtype)
        if given.shape.rank == len(signal.shape) - 1 and signal.shape[-1] == 1:
            given = given[..., None]
        expected = tf.TensorShape([None, *signal.shape[1:]])
        if not expected.is_compatible_with(given.shape):
            raise ValueError(
                f"Expected input '{signal.name}' of shape {signal.shape}. "
                f"Received shape {tuple(given.shape)}."
            )
        inputs.append(tf.ensure_shape(given, expected))
    return inputs
