"""Keras's CTC loss on sequences of their own lengths. Label 0 is the blank, and also padding."""

from functools import lru_cache

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat, verification
from keras_rnnbook._types import Mask
from keras_rnnbook.ops import masks
from keras_rnnbook.training.loss_properties import PROBE_SIZE, is_user_loss, unreduced_loss

LABEL_RULE = (
    "Expected CTC labels from 1 to the number of classes less one, followed only by 0 as padding, "
    "and a frame for each label and between two equal ones."
)


def is_ctc(loss: keras.Loss) -> bool:
    """Return whether the loss is Keras's CTC."""
    return getattr(loss, "fn", None) is keras.losses.ctc


def is_like_ctc(loss: keras.Loss, logits: tf.Tensor) -> bool:
    """Return whether the loss is Keras's CTC, or a user's loss that is a multiple of that."""
    if is_ctc(loss):
        return True
    shape = tuple(getattr(logits, "shape", ()))
    if not is_user_loss(loss) or len(shape) != 3:
        return False
    return _is_multiple_of_ctc(loss, shape[-1] or PROBE_SIZE)


def sequence_losses(labels: tf.Tensor, logits: tf.Tensor, mask: Mask) -> tf.Tensor:
    """Return the CTC loss `(batch,)` of each sequence's valid frames. Keras would count padding.

    Args:
        labels: The labels, `(batch, labels)`, padded with 0 or NaN.
        logits: The outputs, `(batch, time, classes)`.
        mask: The valid frames, `(batch, time)`, or None for all.
    """
    labels = nan_to_blank(labels)
    frame_counts = masks.lengths(masks.materialize(mask, logits))
    if mask is not None:
        logits = masks.pack(masks.select(mask, logits), mask)
    label_counts = masks.lengths(tf.not_equal(labels, 0))
    return keras.ops.ctc_loss(labels, logits, label_counts, tf.maximum(frame_counts, 1))


def check_labels(loss: tf.Tensor, labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """Return `loss`, tied to an assertion of `LABEL_RULE` for each sequence that has frames.

    XLA drops assertions, so there the loss becomes NaN instead.
    """
    labels = tf.cast(nan_to_blank(labels), tf.float32)
    frame_counts = masks.lengths(masks.materialize(_compat.get_mask(logits), logits))
    class_count = tf.cast(tf.shape(logits)[-1], tf.float32)
    is_label = labels != 0

    padded_at_end = tf.reduce_all(is_label[:, :-1] | ~is_label[:, 1:], 1)
    repeats = masks.lengths(is_label[:, 1:] & (labels[:, 1:] == labels[:, :-1]))
    has_enough_frames = masks.lengths(is_label) + repeats <= frame_counts
    obeys_rule = tf.reduce_all(is_class(labels, logits), 1) & padded_at_end & has_enough_frames
    invalid = (frame_counts > 0) & ~obeys_rule
    if _compat.inside_xla():
        return tf.where(tf.reduce_any(invalid), float("nan"), loss)

    first = tf.argmax(tf.concat([tf.cast(invalid, tf.int32), [0]], 0))  # The batch may be empty.
    shown = slice(first, first + 1)
    message = [LABEL_RULE, "Received labels", labels[shown], "for frames", frame_counts[shown]]
    message += ["of classes", class_count]
    assertion = tf.debugging.Assert(~tf.reduce_any(invalid), message, summarize=50)
    with tf.control_dependencies([assertion]):
        one = tf.identity(tf.ones((), loss.dtype))
    # As a factor, the assertion also comes before the gradient, so no weight changes.
    return loss * one


def is_class(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """Flag the labels that are the id of one of the logits' classes, which include the blank."""
    labels = tf.cast(labels, tf.float32)
    class_count = tf.cast(tf.shape(logits)[-1], tf.float32)
    return (labels >= 0) & (labels < class_count) & (labels == tf.round(labels))


def nan_to_blank(labels: tf.Tensor) -> tf.Tensor:
    """Return the labels as a tensor whose padding is 0."""
    labels = tf.convert_to_tensor(labels)
    if not labels.dtype.is_floating:
        return labels
    return masks.select(~tf.math.is_nan(labels), labels)


@lru_cache(256)
def _is_multiple_of_ctc(loss: keras.Loss, class_count: int) -> bool:
    """Return whether the loss has one ratio to Keras's CTC on three random sequences."""
    generator = np.random.default_rng(0)

    def sample_ratio() -> float:
        labels = tf.constant(generator.integers(1, class_count, (1, 2)), tf.float32)
        logits = tf.constant(generator.normal(size=(1, 7, class_count)), tf.float32)
        with verification.sandbox(None):
            value = np.sum(unreduced_loss(loss, labels, logits))
        return float(value / np.sum(keras.losses.ctc(labels, logits)))

    try:
        first, *others = verification.run_isolated(lambda: [sample_ratio() for _ in range(3)])
    except Exception:  # The loss takes no labels.
        return False
    return first > 0 and np.allclose(others, first, rtol=1e-4, atol=0)
