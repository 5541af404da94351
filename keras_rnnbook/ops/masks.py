"""The one rule for masks: a masked step is as if it were not there.

Sequences are `(batch, time, ...)`, masks are boolean `(batch, time)`, and None means all valid.
"""

import tensorflow as tf

from keras_rnnbook._types import Mask, State


def select(mask: Mask, x: tf.Tensor, other: tf.Tensor | None = None) -> tf.Tensor:
    """`x` where the mask holds, else `other` or zero. Unlike a product, this hides NaN."""
    if mask is None:
        return x
    other = tf.zeros((), x.dtype) if other is None else other
    return tf.where(expand_to_rank(mask, x.shape.rank), x, other)


def expand_to_rank(mask: tf.Tensor, rank: int) -> tf.Tensor:
    """With trailing axes of size one, so that it broadcasts against a tensor of this rank."""
    for _ in range(rank - len(mask.shape)):
        mask = tf.expand_dims(mask, -1)
    return mask


def to_step_mask(mask: Mask) -> Mask:
    """A mask may have further axes, as for the words of a sentence. Any part makes a step valid."""
    if mask is None or mask.shape.rank <= 2:
        return mask
    return tf.reduce_any(mask, axis=list(range(2, mask.shape.rank)))


def select_state(rows: Mask, after: State, before: State) -> State:
    """Advances the chosen rows of a state, and leaves the others as they were."""
    return [select(rows, new, old) for new, old in zip(after, before, strict=True)]


def intersect(a: Mask, b: Mask) -> Mask:
    if a is None or b is None:
        return b if a is None else a
    return (
        a
        if a is b
        else tf.logical_and(expand_to_rank(a, len(b.shape)), expand_to_rank(b, len(a.shape)))
    )


def union(a: Mask, b: Mask) -> Mask:
    """Here None stands for no opinion."""
    if a is None or b is None or a is b:
        return intersect(a, b)
    return tf.logical_or(expand_to_rank(a, len(b.shape)), expand_to_rank(b, len(a.shape)))


def materialize(mask: Mask, x: tf.Tensor) -> tf.Tensor:
    """The mask of the sequences `x`, spelled out even when all steps are valid."""
    return tf.ones(tf.shape(x)[:2], tf.bool) if mask is None else mask


def cumulative_lengths(mask: tf.Tensor) -> tf.Tensor:
    """The number of valid steps up to and including each step."""
    return tf.cumsum(tf.cast(mask, tf.int32), axis=1)


def lengths(mask: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.cast(mask, tf.int32), axis=1)


def end_positions(mask: tf.Tensor) -> tf.Tensor:
    """One past each row's last valid step."""
    positions = tf.range(tf.shape(mask)[1]) + 1
    return tf.maximum(tf.reduce_max(tf.where(mask, positions, 0), axis=1), 0)


def last_step_mask(mask: tf.Tensor) -> tf.Tensor:
    """Flags each row's last valid step, or its first if it has none."""
    return tf.range(1, tf.shape(mask)[1] + 1) == tf.maximum(end_positions(mask), 1)[:, None]


def reverse(x: tf.Tensor | None) -> tf.Tensor | None:
    return None if x is None else tf.reverse(x, [1])


def gather_steps(x: tf.Tensor, positions: tf.Tensor) -> tf.Tensor:
    """`x[b, positions[b, i]]`, as one flat gather: that is what every runtime does fastest."""
    batch, steps = tf.shape(x)[0], tf.shape(x)[1]
    step = [tf.shape(x)[i] if n is None else n for i, n in enumerate(x.shape) if i > 1]
    rows = tf.reshape(x, [batch * steps, *step])
    return tf.gather(rows, positions + tf.range(batch)[:, None] * steps)


def first_valid_step(x: tf.Tensor, mask: Mask) -> tf.Tensor:
    """Each row's first valid step."""
    if mask is None or x.shape[1] == 1:
        return x[:, 0]
    return tf.gather(x, tf.argmax(tf.cast(mask, tf.int32), axis=1), batch_dims=1)


def packing_order(mask: tf.Tensor) -> tf.Tensor:
    """The positions of each row's valid steps, in order, and then those of the rest."""
    steps = tf.shape(mask)[1]
    urgency = tf.cast(mask, tf.int32) * steps - tf.range(steps)
    return tf.math.top_k(urgency, steps).indices


def pack(x: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Moves each row's valid steps to its front."""
    return gather_steps(x, packing_order(mask))


def unpack(x: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Moves each row's first steps to where the mask holds, and leaves zeros elsewhere."""
    return select(
        mask, gather_steps(x, tf.clip_by_value(cumulative_lengths(mask) - 1, 0, tf.shape(x)[1] - 1))
    )


def from_lengths(lengths: tf.Tensor, steps: tf.Tensor | int) -> tf.Tensor:
    """The mask of rows that have these lengths, and are padded on the right."""
    return tf.range(steps) < lengths[:, None]


def gather_valid_steps(x: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Just the valid steps: as rows of their own if all have equally many, or else as one row."""
    own, rank = lengths(tf.reshape(mask, [tf.shape(mask)[0], -1])), mask.shape.rank
    rows = tf.where(tf.reduce_min(own) == tf.reduce_max(own), tf.maximum(tf.size(own), 1), 1)
    steps = tf.gather_nd(x, tf.where(mask))
    shape = tf.concat([[rows, tf.shape(steps)[0] // rows], tf.shape(x)[rank:]], axis=0)
    return tf.ensure_shape(tf.reshape(steps, shape), [None, None, *x.shape[rank:]])


def output_after(packed: tf.Tensor, before: tf.Tensor, seen: tf.Tensor) -> tf.Tensor:
    """The output after `seen[b, i]` valid steps, which for none is `before[b]`."""
    return gather_steps(tf.concat([before[:, None], packed], axis=1), seen)
