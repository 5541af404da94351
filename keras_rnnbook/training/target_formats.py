"""The targets that a loss takes, as found by trying it, and the check that none is broadcast."""

from functools import lru_cache
from typing import NamedTuple, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat, verification
from keras_rnnbook.graph import Signal
from keras_rnnbook.training.loss_properties import is_user_loss, unreduced_loss

# Random outputs get this batch size, and each later free axis is longer by the increment. The sizes
# are unlike a usual width, so that a broadcast along the wrong axis fails.
_PROBE_BATCH_SIZE = 7
_PROBE_SIZE_INCREMENT = 4
_COMMON_IGNORED_CLASSES = (-1, -100, -999, 255)

# Only the shape of an output is read here. It starts with the batch axis.
_Output: TypeAlias = Signal | tf.Tensor | tf.TensorSpec


class TargetFormat(NamedTuple):
    """How the targets of a loss relate to its outputs. All are False if neither format fits.

    Attributes:
        matches_output: The targets have the shape of the outputs.
        drops_last_axis: They lack the last axis of the outputs.
        is_class_id: They lack it because each is the number of a class.
    """

    matches_output: bool = False
    drops_last_axis: bool = False
    is_class_id: bool = False


def target_format(loss: keras.Loss, output: _Output) -> TargetFormat:
    """Return the format of the targets that a loss takes for this output."""
    return _probe_format(loss, _probe_shape(output))


def ignored_classes(loss: keras.Loss, output: _Output) -> list[int]:
    """Return the ids that a loss takes to mean that there is no label."""
    if not is_user_loss(loss):
        ignored = loss.get_config().get("ignore_class")
        return [] if ignored is None else [ignored]
    shape = _probe_shape(output)
    accepted = []
    for class_id in _COMMON_IGNORED_CLASSES:
        values = _try_loss(loss, shape, np.full(shape[:-1], class_id))
        if values is not None and np.isfinite(values).all():
            accepted.append(class_id)
    return accepted


def is_distance(loss: keras.Loss, shape: tuple[int, ...]) -> bool:
    """Return whether a loss on outputs of this shape depends only on `target - output`.

    A squared error does, and a cross-entropy does not.
    """
    if not target_format(loss, tf.TensorSpec(shape)).matches_output:
        return False
    y, y_pred = np.random.default_rng(0).uniform(0.1, 0.9, (2, *shape)).astype("float32")
    values = unreduced_loss(loss, y, tf.constant(y_pred))
    shifted_values = unreduced_loss(loss, y + 2, tf.constant(y_pred + 2))
    return np.allclose(values, shifted_values, rtol=1e-3, atol=1e-5)


def check_target_shape(loss: keras.Loss, y: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
    """Refuse targets that the loss would broadcast. Either argument may be a `TensorSpec`.

    A user's own loss may read a last axis of any size, as one for quantiles does.

    Returns:
        `y`, tied to a run-time check of any sizes that are not known yet.

    Raises:
        ValueError: If the known sizes do not match.
    """
    dense_types = tf.Tensor | tf.TensorSpec
    if not (isinstance(y, dense_types | np.ndarray) and isinstance(output, dense_types)):
        return y
    rank = output.shape.rank
    expected = target_format(loss, output) if rank > 1 else TargetFormat()
    if not (expected.matches_output or expected.drops_last_axis):
        return y

    # `axes` is the number of leading axes that must match.
    is_user_defined = is_user_loss(loss)
    may_omit_last_axis = len(y.shape) != rank and output.shape[-1] == 1
    checks_last_axis = expected.matches_output and not is_user_defined and not may_omit_last_axis
    axes = rank if checks_last_axis else rank - 1
    fits = axes <= len(y.shape) <= rank
    omits_wide_axis = len(y.shape) < rank and output.shape[-1] != 1
    if fits and expected.matches_output and is_user_defined and omits_wide_axis:
        fits = _takes_targets_without_last_axis(loss, _probe_shape(output))

    message = f"Expected targets for the loss '{loss.name}' that match its output in shape."
    if not (fits and output.shape[:axes].is_compatible_with(y.shape[:axes])):
        raise ValueError(
            f"{message} Received targets of shape {tuple(y.shape)} for an output of shape "
            f"{tuple(output.shape)}. Reshape or repeat the targets, or see to `return_sequences`."
        )
    if isinstance(y, tf.TensorSpec) or None not in (*y.shape[1:axes], *output.shape[1:axes]):
        return y
    return _assert_leading_sizes(y, output, axes, message)


def _assert_leading_sizes(y: tf.Tensor, output: tf.Tensor, axes: int, message: str) -> tf.Tensor:
    """Return `y`, which fails at run time unless its first `axes` sizes are the output's."""
    target_sizes = tf.shape(y)[:axes]
    output_sizes = tf.shape(output)[:axes]
    if _compat.inside_xla():  # XLA drops assertions, but a wrong reshape does not compile.
        reshaped = tf.reshape(y, tf.concat([output_sizes, tf.shape(y)[axes:]], 0))
        return tf.ensure_shape(reshaped, y.shape)
    same = tf.reduce_all(target_sizes == output_sizes)
    assertion = tf.debugging.Assert(same, [message, "Received", target_sizes, output_sizes])
    with tf.control_dependencies([assertion]):
        return tf.identity(y)


@lru_cache(256)
def _probe_format(loss: keras.Loss, shape: tuple[int, ...]) -> TargetFormat:
    if _try_loss(loss, shape, np.full(shape, 0.5)) is not None:
        return TargetFormat(matches_output=True)
    at_zero = _try_loss(loss, shape, np.full(shape[:-1], 0))
    if at_zero is None:
        return TargetFormat()

    def same_as_at_zero(target: float) -> bool:
        values = _try_loss(loss, shape, np.full(shape[:-1], target))
        return values is not None and np.array_equal(values, at_zero)

    # A loss that reads class ids rounds a fraction down.
    is_class_id = same_as_at_zero(0.3) and not same_as_at_zero(1)
    return TargetFormat(drops_last_axis=True, is_class_id=is_class_id)


@lru_cache(256)
def _takes_targets_without_last_axis(loss: keras.Loss, shape: tuple[int, ...]) -> bool:
    # The batch size must differ from the others, or the target could spread along the wrong axis.
    if shape[0] in shape[1:]:
        shape = (shape[0] + 1, *shape[1:])
    return _try_loss(loss, shape, np.zeros(shape[:-1])) is not None


def _probe_shape(output: _Output) -> tuple[int, ...]:
    """Return the output's shape, with made-up sizes for the batch, time and any unknown axes."""
    leading_axes = min(len(output.shape) - 1, 2)
    sizes = [None] * leading_axes + list(output.shape[leading_axes:])
    return tuple(
        size or _PROBE_BATCH_SIZE + _PROBE_SIZE_INCREMENT * axis for axis, size in enumerate(sizes)
    )


def _try_loss(loss: keras.Loss, shape: tuple[int, ...], y: np.ndarray) -> np.ndarray | None:
    """Return the loss at each step of random outputs, or None if it takes no such targets."""
    y_pred = np.random.default_rng(0).uniform(0.1, 0.9, shape).astype("float32")

    def run() -> np.ndarray:
        with verification.sandbox(None):
            return np.asarray(unreduced_loss(loss, tf.constant(y, tf.float32), tf.constant(y_pred)))

    try:
        values = verification.run_isolated(run)
    except Exception:  # A user's loss may raise anything.
        return None
    return values if values.shape[: len(shape) - 1] == shape[:-1] else None
