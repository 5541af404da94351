"""Consecutive time steps of a learner's stream, and the buffers in which they wait."""

from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook._types import Tensors
from keras_rnnbook.data.arrays import namespace_of
from keras_rnnbook.graph import Batch, CausalModel, Signal, reading
from keras_rnnbook.ops import accumulation_dtype, masks
from keras_rnnbook.training import Objective, target_format


class Steps(NamedTuple):
    """Arrays or tensors, each `(batch, time, ...)`, where time counts the model's hops.

    As in a `Batch`, a signal with several time steps in a hop has one more axis for those. An
    input without a time axis is repeated at each hop.
    """

    inputs: Tensors
    mask: tf.Tensor  # `(batch, time)`, False at the hops to skip
    targets: Tensors  # for each loss, with NaN where there is none

    def map(self, function: Callable[..., tf.Tensor], *others: "Steps") -> "Steps":
        """Apply `function` to each tensor, together with its counterparts in the others."""
        every = [self, *others]
        inputs = [function(*xs) for xs in zip(*(x.inputs for x in every), strict=True)]
        targets = [function(*ys) for ys in zip(*(x.targets for x in every), strict=True)]
        return Steps(inputs, function(*(x.mask for x in every)), targets)

    def followed_by(self, later: "Steps") -> "Steps":
        """Return these time steps and then the later ones."""
        return self.map(lambda *both: tf.concat(both, axis=1), later)

    def between(self, start: int, stop: int) -> "Steps":
        """Return the time steps from `start` up to `stop`."""
        if start == 0 and stop >= self.mask.shape[1]:
            return self
        return self.map(lambda x: x[:, start:stop])

    def padded_to(self, length: int) -> "Steps":
        """Return the arrays followed by masked hops without a target."""

        def pad(x: np.ndarray, value: object) -> np.ndarray:
            padded = np.empty((len(x), length, *x.shape[2:]), x.dtype)
            padded[:, : x.shape[1]] = x
            padded[:, x.shape[1] :] = value
            return padded

        if self.mask.shape[1] == length:
            return self
        inputs = [pad(x, b"" if x.dtype == object else 0) for x in self.inputs]
        return Steps(inputs, pad(self.mask, False), [pad(y, np.nan) for y in self.targets])

    def take(self, start: tf.Tensor, count: int) -> "Steps":
        """Return `count` time steps from `start`. One outside the ends repeats the nearest."""
        if count == self.mask.shape[1] == 1:
            return self
        return self.map(lambda x: take_steps(x, start, count))

    def keep(self, valid: tf.Tensor) -> "Steps":
        """Mask the time steps that are not `valid`, and drop their targets."""
        targets = [nan_unless(valid, y) for y in self.targets]
        return Steps(self.inputs, self.mask & valid, targets)

    def to_batch(self, model: CausalModel) -> Batch:
        """Return them as the model and the update step take them."""
        mask = self.mask
        if model.clock.hop > 1:
            mask = namespace_of(mask).tile(mask[..., None], [1, 1, model.clock.hop])
        input_masks = [mask if signal.is_sequence else None for signal in model.graph.inputs]
        return Batch(self.inputs, input_masks, targets=self.targets)


def take_steps(x: tf.Tensor, start: tf.Tensor, count: int) -> tf.Tensor:
    """Return `x[:, start : start + count]`, where a time step outside it repeats the nearest."""
    positions = tf.clip_by_value(start + tf.range(count), 0, keras.ops.shape(x)[1] - 1)
    return tf.gather(x, positions, axis=1)


def nan_unless(valid: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """Return `x` with NaN where the flags for its leading axes are False."""
    return masks.select(valid, x, tf.constant(np.nan, x.dtype))


def hold_early_targets(
    objective: Objective, held: dict[int, tf.Tensor], steps: Steps
) -> tuple[Steps, dict[int, tf.Tensor]]:
    """Delay the targets of each output that looks ahead, until the model gives that output.

    Args:
        objective: The model and its losses.
        held: For the index of each such loss, the targets that wait, `(batch, look-ahead, ...)`.
        steps: The next time steps. Only the hops that the model reads move the targets on.

    Returns:
        The time steps with the targets that are due at them, and the next value of `held`.
    """
    model = objective.model
    targets = list(steps.targets)
    still_held = {}
    for i, earlier in held.items():
        signal = model.graph.outputs[objective.terms[i].output]
        is_read = model.mask_of(steps.to_batch(model), signal)
        given = model.clock.unfold(targets[i], signal.timing)
        queue = tf.concat([earlier, masks.pack(tf.cast(given, earlier.dtype), is_read)], axis=1)
        due = nan_unless(is_read, masks.unpack(queue[:, : given.shape[1]], is_read))
        targets[i] = tf.reshape(tf.cast(due, given.dtype), targets[i].shape)
        positions = masks.lengths(is_read)[:, None] + tf.range(earlier.shape[1])
        still_held[i] = tf.reshape(masks.gather_steps(queue, positions), earlier.shape)
    return steps._replace(targets=targets), still_held


def blank_steps(objective: Objective, batch_size: int, length: int) -> Steps:
    """Return arrays of masked time steps without a target."""
    model = objective.model

    def blank(signal: Signal, dtype: tf.DType, last_size: int | None = None) -> np.ndarray:
        shape = (batch_size, length, *shape_in_hop(model, signal))
        if last_size:
            shape = (*shape[:-1], last_size)
        value = np.nan if dtype.is_floating else b"" if dtype == tf.string else 0
        return np.full(shape, value, reading.numpy_dtype(dtype))

    inputs = [blank(signal, tf.as_dtype(signal.dtype)) for signal in model.graph.inputs]
    targets = []
    for term in objective.terms:
        output = model.graph.outputs[term.output]
        last_size = 1 if target_format(term.loss, output).drops_last_axis else None
        targets.append(blank(output, accumulation_dtype(output.dtype), last_size))
    return Steps(inputs, np.zeros((batch_size, length), bool), targets)


def shape_in_hop(model: CausalModel, signal: Signal) -> tuple[int, ...]:
    """Return the shape of one hop of a signal, for one batch element."""
    if not signal.is_sequence:
        return tuple(signal.shape[1:])
    steps = model.clock.steps_per_hop(signal.timing)
    return tuple(signal.shape[2:]) if steps == 1 else (steps, *signal.shape[2:])
