"""The learner's compiled program: predict, differentiate and update, window after window."""

from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook.ops import masks, modes
from keras_rnnbook.ops.scan import scan
from keras_rnnbook.ops.tensors import Tensors, flatten
from keras_rnnbook.training.windows import Carry, Window, Windows, join, split

# One call takes as many whole windows as fit in this many steps, and at least one.
_STEPS = 64


class Outcome(NamedTuple):
    carry: Tensors  # flat
    outputs: Tensors
    skipped: tf.Tensor  # windows in which something was not finite


class Program:
    """Always runs on arrays of `capacity` steps, so that chunking cannot change even the rounding.

    Its arguments are the inputs, a target for each compiled loss (NaN where there is none), the
    mask, the number of windows to run, and the flat carry. What has no time axis is repeated.
    """

    def __init__(self, model: keras.Model, windows: Windows, period: int, arrays: list[Any]):
        self.windows, self.period, self.optimizer = windows, period, model.optimizer
        self.capacity = max(_STEPS // period, 1) * period
        batch = len(arrays[0])
        self._blank = windows.start(batch)
        specs = [tf.TensorSpec((batch, self.capacity, *x.shape[2:]), x.dtype) for x in arrays]
        specs += [
            tf.TensorSpec((), tf.int32),
            *map(tf.TensorSpec.from_tensor, flatten(self._blank)),
        ]
        self._count = len(arrays)
        self.run = modes.program(self._run, specs, jit_compile=windows.pure.xla)

    def pad(self, x: np.ndarray) -> tf.Tensor:
        """Pads to the capacity, with steps that are masked and have no target."""
        blank = np.nan if x.dtype.kind == "f" else 0
        padded = np.full((len(x), self.capacity, *x.shape[2:]), blank, x.dtype)
        padded[:, : x.shape[1]] = x
        return tf.constant(padded)

    def _run(self, *flat: tf.Tensor) -> Outcome:
        arrays, turns = flat[: self._count], flat[self._count]
        carry = tf.nest.pack_sequence_as(self._blank, flat[self._count + 1 :])
        rows = [split(x, self.period) for x in arrays]
        dtypes = [y.dtype for y in self.windows.form.graph.outputs]
        (carry, skipped), outputs = scan(
            self._learn, (carry, tf.constant(0)), rows, dtypes, length=turns
        )
        return Outcome(flatten(carry), list(map(join, outputs)), skipped)

    def _learn(self, loop: tuple[Carry, tf.Tensor], arrays: Tensors) -> Any:
        (before, skipped), windows, pure = loop, self.windows, self.windows.pure
        form, values, count = windows.form, pure.values(), len(windows.form.graph.inputs)
        inputs, targets, mask = arrays[:count], arrays[count:-1], arrays[-1]
        batch = mask.shape[0]
        # Noise that holds for a sequence is drawn for each window, as a stream never ends.
        draws = [
            noise.draw(batch, self.period) if rule.training(True) else None
            for rule, noise in form.noises
        ]
        draws = [
            draw if draw is None or noise.per_step else tf.repeat(draw[:, None], self.period, 1)
            for draw, (_, noise) in zip(draws, form.noises, strict=True)
        ]
        targets += [None] * (len(windows.parts) - len(targets))
        last = mask & (masks.counts(mask) == masks.lengths(mask)[:, None])
        due = [
            mask if part.signal in form.clocks else last if y is None else _given(y)
            for part, y in zip(windows.parts, targets, strict=True)
        ]
        window = Window(form.feed(inputs, mask, draws), targets, [None] * len(targets), due)
        scale, loss_scale = windows.scales(self.optimizer, batch * self.period)
        block = windows.influence.block(self.period)
        after, sums, (outputs, _) = windows.run(
            values, before, windows.nothing(), window, self.period, scale, block
        )
        if form.noises:
            clean = pure(values, form.feed(inputs, mask), before.state, training=False).outputs
            outputs = windows.along_time(clean, self.period)

        gradients = windows.gradients(sums, scale, loss_scale)
        # Optimisers square the gradient, so that must not overflow either.
        squares = [tf.reduce_sum(tf.square(g / tf.cast(loss_scale, g.dtype))) for g in gradients]
        sound = _finite([score.total for score in sums.scores]) & _finite(after.state)
        if not isinstance(self.optimizer, keras.optimizers.LossScaleOptimizer):
            sound &= _finite(squares)  # That optimiser needs to see an overflow, and skips it.

        def update() -> None:
            self.optimizer.apply(gradients, pure.trainable)

        tf.cond(sound & windows.has_targets(sums), update, lambda: None)
        moved, tracked = _finite_rows(after.state, batch), _finite_rows(after.influence, batch)
        # An influence that has overflowed would do so again, so it starts afresh.
        influence = [masks.select(moved & tracked, x) for x in after.influence]
        carry = Carry(masks.select_state(moved, after.state, before.state), influence)
        return (carry, skipped + tf.cast(~(sound & tf.reduce_all(tracked)), tf.int32)), outputs


def _given(y: tf.Tensor) -> tf.Tensor:
    return ~tf.reduce_any(tf.math.is_nan(y), axis=list(range(2, y.shape.rank)))


def _finite(tensors: Tensors) -> tf.Tensor:
    return tf.reduce_all([True, *(tf.reduce_all(tf.math.is_finite(x)) for x in tensors)])


def _finite_rows(tensors: Tensors, batch: int) -> tf.Tensor:
    rows = [tf.reduce_all(tf.math.is_finite(tf.reshape(x, [batch, -1])), 1) for x in tensors]
    return tf.reduce_all([tf.ones(batch, tf.bool), *rows], axis=0)
