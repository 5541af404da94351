"""Keras's CTC loss on sequences of their own lengths. Label 0 is the blank, and padding."""

from functools import lru_cache
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat, verification
from keras_rnnbook._types import Mask
from keras_rnnbook.ops import masks
from keras_rnnbook.training.loss_properties import is_users_loss, values

LABEL_RULE = (
    "Expected CTC labels from 1 to the number of classes less one, followed only by 0 as padding, "
    "and a frame for each label and between two equal ones."
)


def is_ctc(loss: keras.Loss) -> bool:
    return getattr(loss, "fn", None) is keras.losses.ctc


def reads_labels(loss: keras.Loss, logits: Any) -> bool:
    """Whether it is Keras's CTC, or a loss of the user's that gives a multiple of its values."""
    if is_ctc(loss):
        return True
    shape = tuple(getattr(logits, "shape", ()))
    return is_users_loss(loss) and len(shape) == 3 and _is_like_ctc(loss, shape[-1] or 3)


@lru_cache(256)
def _is_like_ctc(loss: keras.Loss, classes: int) -> bool:
    generator = np.random.default_rng(0)

    def ratio() -> float:
        labels = tf.constant(generator.integers(1, classes, (1, 2)), tf.float32)
        logits = tf.constant(generator.normal(size=(1, 7, classes)), tf.float32)
        with verification.sandbox(None):
            own = np.sum(values(loss, labels, logits))
        return float(own / np.sum(keras.losses.ctc(labels, logits)))

    try:
        first, *others = verification.run_isolated(lambda: [ratio() for _ in range(3)])
    except Exception:  # It takes no labels.
        return False
    return first > 0 and np.allclose(others, first, rtol=1e-4, atol=0)


def row_losses(labels: tf.Tensor, logits: tf.Tensor, mask: Mask) -> tf.Tensor:
    """Keras's own takes every row for as long as the batch."""
    labels, frames = _given(labels), masks.lengths(masks.materialize(mask, logits))
    packed = logits if mask is None else masks.pack(masks.select(mask, logits), mask)
    counts = masks.lengths(tf.not_equal(labels, 0))
    return keras.ops.ctc_loss(labels, packed, counts, tf.maximum(frames, 1))


def checked(total: tf.Tensor, labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """The loss, if each row that has frames can spell its labels. Inside XLA, else NaN."""
    labels = tf.cast(_given(labels), tf.float32)
    frames = masks.lengths(masks.materialize(_compat.get_mask(logits), logits))
    used, classes = labels != 0, tf.cast(tf.shape(logits)[-1], tf.float32)
    known = (labels >= 0) & (labels < classes) & (labels == tf.round(labels))
    repeats = masks.lengths(used[:, 1:] & (labels[:, 1:] == labels[:, :-1]))
    sound = tf.reduce_all(known, 1) & tf.reduce_all(used[:, :-1] | ~used[:, 1:], 1)
    wrong = (frames > 0) & ~(sound & (masks.lengths(used) + repeats <= frames))
    if _compat.inside_xla():
        return tf.where(tf.reduce_any(wrong), float("nan"), total)
    row = tf.argmax(tf.concat([tf.cast(wrong, tf.int32), [0]], 0))
    at = slice(row, row + 1)
    received = ["Received labels", labels[at], "for frames", frames[at], "of classes", classes]
    check = tf.debugging.Assert(~tf.reduce_any(wrong), [LABEL_RULE, *received], summarize=50)
    with tf.control_dependencies([check]):
        return tf.identity(total)


def _given(labels: tf.Tensor) -> tf.Tensor:
    labels = tf.convert_to_tensor(labels)
    return masks.select(~tf.math.is_nan(labels), labels) if labels.dtype.is_floating else labels
