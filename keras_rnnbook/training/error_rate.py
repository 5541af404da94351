"""The label error rate of CTC outputs, in operations that XLA can compile."""

import keras
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Data
from keras_rnnbook.ops import masks
from keras_rnnbook.training import ctc

_UNREACHABLE = 2**30  # more than any distance, with room to add to it in int32


@keras.saving.register_keras_serializable("keras_rnnbook.ctc")
class ErrorRate(keras.Metric):
    """The total edit distance of greedily decoded CTC outputs, over the total number of labels.

    It takes what `keras.losses.CTC` takes: labels `(batch, labels)`, padded with 0 or NaN, and
    logits `(batch, time, classes)`. Frames that are masked or hold a NaN are skipped. A sample
    weight scales a sequence's edits and its labels alike. Insertions can take the rate above 1. A
    label outside the classes is an error, or under XLA makes the rate NaN.

    Args:
        name: The metric's name in the logs.
        dtype: The dtype of the totals and of the result.

    Examples:
        >>> logits = np.eye(4)[[[1, 1, 0, 1, 3]]]  # These decode to [1, 1, 3].
        >>> float(rb.ctc.ErrorRate()([[1, 1, 2, 3, 0]], logits))
        0.25
    """

    def __init__(self, name: str = "error_rate", dtype: str | None = None) -> None:
        super().__init__(name=name, dtype=dtype)
        self.edits = self.add_variable((), "zeros", name="edits")
        self.labels = self.add_variable((), "zeros", name="labels")
        _compat.set_lower_is_better(self)

    def update_state(self, y_true: Data, y_pred: Data, sample_weight: Data = None) -> None:
        """Add a batch to the totals.

        Args:
            y_true: The labels.
            y_pred: The logits, with the model's mask attached if it has one.
            sample_weight: One weight for each sequence.

        Raises:
            ValueError: On a wrong shape.
        """
        mask = masks.to_step_mask(_compat.get_mask(y_pred))
        labels, logits = ctc.nan_to_blank(y_true), tf.convert_to_tensor(y_pred)
        weights = tf.cast(1 if sample_weight is None else sample_weight, self.dtype)
        _check_shapes(labels, logits, weights)
        weights = tf.reshape(weights, [-1]) * _check_classes(labels, logits, self.dtype)

        valid = masks.intersect(~tf.reduce_any(tf.math.is_nan(logits), axis=2), mask)
        path, _ = _keep(tf.argmax(logits, axis=2, output_type=tf.int32), valid)
        is_new = (path != 0) & (path != _shift(path, 0))
        labels, label_counts = _keep(tf.cast(labels, tf.int32), labels != 0)
        edits = _edit_distance(*_keep(path, is_new), labels, label_counts)
        self.edits.assign_add(tf.reduce_sum(weights * tf.cast(edits, self.dtype)))
        self.labels.assign_add(tf.reduce_sum(weights * tf.cast(label_counts, self.dtype)))

    def result(self) -> tf.Tensor:
        """Return the rate so far.

        Returns:
            A scalar. It is 0 without edits, and infinite for edits without any label.
        """
        edits = tf.convert_to_tensor(self.edits)
        return masks.select(edits != 0, edits / self.labels)


def _check_shapes(labels: tf.Tensor, logits: tf.Tensor, weights: tf.Tensor) -> None:
    batch = logits.shape[:1]
    if logits.shape.rank != 3 or not labels.shape.is_compatible_with([*batch, None]):
        raise ValueError(
            "Expected labels of shape (batch, labels) and logits of shape (batch, time, classes). "
            f"Received shapes {labels.shape} and {logits.shape}."
        )
    if not any(map(weights.shape.is_compatible_with, ([], batch, [*batch, 1]))):
        raise ValueError(
            "Expected `sample_weight` to hold one weight for each sequence, as labels have no "
            f"time steps. Received shape {weights.shape} for logits of shape {logits.shape}."
        )


def _check_classes(labels: tf.Tensor, logits: tf.Tensor, dtype: str) -> tf.Tensor:
    """Return 1, tied to an assertion that the labels are classes. XLA gives NaN instead."""
    is_class = ctc.is_class(labels, logits)
    if _compat.inside_xla():
        return tf.cast(tf.where(tf.reduce_all(is_class), 1.0, float("nan")), dtype)
    message = ["Expected CTC labels below", tf.shape(logits)[2], "with 0 as padding. Received"]
    assertion = tf.debugging.Assert(tf.reduce_all(is_class), [*message, labels[~is_class]])
    with tf.control_dependencies([assertion]):
        return tf.identity(tf.ones((), dtype))


def _keep(ids: tf.Tensor, kept: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Return each row's `kept` ids followed by zeros, and their number."""
    # One more column leaves something to gather from rows of no length.
    ids, kept = (tf.pad(x, [[0, 0], [0, 1]]) for x in (masks.select(kept, ids), kept))
    return masks.pack(ids, kept), masks.lengths(kept)


def _shift(x: tf.Tensor, first: int) -> tf.Tensor:
    """Move the columns one to the right, and fill the first."""
    return tf.pad(x, [[0, 0], [1, 0]], constant_values=first)[:, :-1]


def _edit_distance(
    a: tf.Tensor, a_lengths: tf.Tensor, b: tf.Tensor, b_lengths: tf.Tensor
) -> tf.Tensor:
    """Return the Levenshtein distance `(batch,)` of rows that end in at least one padded column.

    XLA cannot compile `tf.edit_distance`. Here the usual table is filled by anti-diagonals, whose
    cells are independent. Cell `j` of diagonal `d` is the distance of `a[:d - j]` from `b[:j]`.
    """
    columns = tf.range(tf.shape(b)[1])
    ends = a_lengths + b_lengths

    @tf.autograph.experimental.do_not_convert
    def has_next(d: tf.Tensor, *_: tf.Tensor) -> tf.Tensor:
        return tf.reduce_any(d <= ends)

    @tf.autograph.experimental.do_not_convert
    def fill_next(d: tf.Tensor, older: tf.Tensor, old: tf.Tensor) -> list[tf.Tensor]:
        positions = tf.clip_by_value(d - columns - 2, 0, tf.shape(a)[1] - 1)
        differs = tf.cast(tf.gather(a, positions, axis=1) != b, tf.int32)
        substitution = _shift(older + differs, _UNREACHABLE)
        gap = tf.minimum(old, _shift(old, _UNREACHABLE)) + 1
        new = masks.select(d <= ends, tf.minimum(substitution, gap), old)
        return [d + 1, old, tf.ensure_shape(new, old.shape)]

    unreachable = tf.zeros_like(b) + _UNREACHABLE
    start = [1, unreachable, _shift(unreachable, 0)]
    _, _, last = tf.while_loop(has_next, fill_next, start)
    return tf.gather(last, b_lengths, batch_dims=1)
