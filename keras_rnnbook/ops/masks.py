"""Operations on masks. They all serve one rule: a masked time step is as if it were not there.

Sequences are `(batch, time, ...)`. A mask is boolean `(batch, time)`, and is True at the valid
time steps. A mask of None means that all of them are valid.
"""

import keras
import tensorflow as tf

from keras_rnnbook._types import Mask, State


def select(mask: Mask, x: tf.Tensor, other: tf.Tensor | None = None) -> tf.Tensor:
    """Return `x` where the mask is True, and `other` or zero elsewhere.

    Unlike a product with the mask, this hides any NaN at the masked positions.
    """
    if mask is None:
        return x
    if other is None:
        other = tf.zeros((), x.dtype)
    return tf.where(expand_to_rank(mask, x.shape.rank), x, other)


def select_state(valid: Mask, after: State, before: State) -> State:
    """Return the state `after` for the batch elements that are `valid`, and `before` for others."""
    return [select(valid, new, old) for new, old in zip(after, before, strict=True)]


def expand_to_rank(mask: tf.Tensor, rank: int) -> tf.Tensor:
    """Append axes of size one, so that the mask broadcasts against a tensor of this rank."""
    for _ in range(rank - len(mask.shape)):
        mask = tf.expand_dims(mask, -1)
    return mask


def to_step_mask(mask: Mask) -> Mask:
    """Reduce a mask with further axes, such as one for a sentence's words, to `(batch, time)`.

    A time step is valid if any part of it is.
    """
    if mask is None or mask.shape.rank <= 2:
        return mask
    return tf.reduce_any(mask, axis=list(range(2, mask.shape.rank)))


def intersect(a: Mask, b: Mask) -> Mask:
    """Return the mask that is True where both are."""
    if a is None:
        return b
    if b is None or a is b:
        return a
    return tf.logical_and(expand_to_rank(a, len(b.shape)), expand_to_rank(b, len(a.shape)))


def union(a: Mask, b: Mask) -> Mask:
    """Return the mask that is True where either is. A mask of None is ignored here."""
    if a is None:
        return b
    if b is None or a is b:
        return a
    return tf.logical_or(expand_to_rank(a, len(b.shape)), expand_to_rank(b, len(a.shape)))


def materialize(mask: Mask, x: tf.Tensor) -> tf.Tensor:
    """Return the mask of the sequences `x` as a tensor, which for None is all True."""
    return tf.ones(tf.shape(x)[:2], tf.bool) if mask is None else mask


def from_lengths(lengths: tf.Tensor, steps: tf.Tensor | int) -> tf.Tensor:
    """Return the mask `(batch, steps)` of sequences of these lengths, padded on the right."""
    return tf.range(steps) < lengths[:, None]


def lengths(mask: tf.Tensor) -> tf.Tensor:
    """Return the number of valid time steps of each batch element, `(batch,)`."""
    return tf.reduce_sum(tf.cast(mask, tf.int32), axis=1)


def cumulative_lengths(mask: tf.Tensor) -> tf.Tensor:
    """Return the number of valid time steps up to and including each one, `(batch, time)`."""
    return tf.cumsum(tf.cast(mask, tf.int32), axis=1)


def end_positions(mask: tf.Tensor) -> tf.Tensor:
    """Return the position just after each batch element's last valid time step, or 0 if none."""
    positions = tf.range(tf.shape(mask)[1]) + 1
    # The maximum over an empty time axis is the lowest integer.
    return tf.maximum(tf.reduce_max(tf.where(mask, positions, 0), axis=1), 0)


def last_step_mask(mask: tf.Tensor) -> tf.Tensor:
    """Return a mask of each batch element's last valid time step, or its first if it has none."""
    positions = tf.range(1, tf.shape(mask)[1] + 1)
    return positions == tf.maximum(end_positions(mask), 1)[:, None]


def reverse(x: tf.Tensor | None) -> tf.Tensor | None:
    """Reverse the time axis of sequences or of a mask. None stays None."""
    return None if x is None else tf.reverse(x, [1])


def repeat_steps(mask: tf.Tensor, count: int) -> tf.Tensor:
    """Repeat each time step of a mask `count` times."""
    if count == 1:
        return mask
    batch_size, steps = keras.ops.shape(mask)
    return tf.reshape(tf.tile(mask[:, :, None], [1, 1, count]), [batch_size, steps * count])


def gather_steps(x: tf.Tensor, positions: tf.Tensor) -> tf.Tensor:
    """Return `x[b, positions[b, i]]` for each batch element `b` and each `i`."""
    # Every runtime is fastest with one gather along a flat axis.
    batch_size = tf.shape(x)[0]
    steps = tf.shape(x)[1]
    step_shape = []
    for axis in range(2, x.shape.rank):
        static_size = x.shape[axis]
        step_shape.append(tf.shape(x)[axis] if static_size is None else static_size)
    flat = tf.reshape(x, [batch_size * steps, *step_shape])
    return tf.gather(flat, positions + tf.range(batch_size)[:, None] * steps)


def first_valid_step(x: tf.Tensor, mask: Mask) -> tf.Tensor:
    """Return each batch element's first valid time step, `(batch, ...)`."""
    if mask is None or x.shape[1] == 1:
        return x[:, 0]
    return tf.gather(x, tf.argmax(tf.cast(mask, tf.int32), axis=1), batch_dims=1)


def packing_order(mask: tf.Tensor) -> tf.Tensor:
    """Return the positions of each batch element's valid time steps, then those of the rest."""
    steps = tf.shape(mask)[1]
    priority = tf.cast(mask, tf.int32) * steps - tf.range(steps)
    return tf.math.top_k(priority, steps).indices


def pack(x: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Move each batch element's valid time steps to its front, in order."""
    return gather_steps(x, packing_order(mask))


def unpack(x: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Undo `pack`: move the leading time steps to where the mask is True, with zeros elsewhere."""
    positions = tf.clip_by_value(cumulative_lengths(mask) - 1, 0, tf.shape(x)[1] - 1)
    return select(mask, gather_steps(x, positions))


def gather_valid_steps(x: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Return only the valid time steps of `x`, as a batch of sequences without padding.

    If the batch elements differ in length, they are joined into a batch of one sequence.
    """
    mask_rank = mask.shape.rank
    counts = lengths(tf.reshape(mask, [tf.shape(mask)[0], -1]))
    all_equal = tf.reduce_min(counts) == tf.reduce_max(counts)
    batch_size = tf.where(all_equal, tf.maximum(tf.size(counts), 1), 1)
    valid_steps = tf.gather_nd(x, tf.where(mask))
    leading_shape = [batch_size, tf.shape(valid_steps)[0] // batch_size]
    shape = tf.concat([leading_shape, tf.shape(x)[mask_rank:]], axis=0)
    return tf.ensure_shape(tf.reshape(valid_steps, shape), [None, None, *x.shape[mask_rank:]])


def output_after(packed: tf.Tensor, initial: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
    """Return the output of batch element `b` after `counts[b, i]` valid time steps.

    `packed` holds the outputs of the valid time steps first, and `initial`, `(batch, ...)`, is
    the output for a count of zero.
    """
    return gather_steps(tf.concat([initial[:, None], packed], axis=1), counts)
