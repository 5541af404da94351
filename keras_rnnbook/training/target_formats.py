"""The targets that a loss takes, as found by trying it, and the check that none is broadcast."""

from functools import lru_cache
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat, verification
from keras_rnnbook.training.loss_properties import is_users_loss, values

_ROWS = 7  # unlike a usual width, so that a broadcast along the wrong axis fails
_IGNORED = (-1, -100, -999, 255)  # the class numbers that commonly stand for no label


class TargetFormat(NamedTuple):
    """Of the target for one step."""

    dense: bool = False  # It has the output's shape,
    drops_last_axis: bool = False  # or else lacks its last axis,
    is_class_id: bool = False  # and then may be a class number.


def target_format(loss: keras.Loss, output: Any) -> TargetFormat:
    """`output` has a shape, which starts with the batch."""
    return _form(loss, _made_up_shape(output))


def ignored_classes(loss: keras.Loss, output: Any) -> list[int]:
    """The numbers outside the output's classes that the loss takes too."""
    if not is_users_loss(loss):
        return [x for x in [loss.get_config().get("ignore_class")] if x is not None]
    shape = _made_up_shape(output)
    found = {x: _values(loss, shape, np.full(shape[:-1], x)) for x in _IGNORED}
    return [x for x, own in found.items() if own is not None and np.isfinite(own).all()]


@lru_cache(256)
def _form(loss: keras.Loss, shape: tuple[int, ...]) -> TargetFormat:
    if _values(loss, shape, np.full(shape, 0.5)) is not None:
        return TargetFormat(dense=True)
    zero, part, one = (_values(loss, shape, np.full(shape[:-1], x)) for x in (0, 0.3, 1))
    if zero is None:
        return TargetFormat()
    return TargetFormat(
        drops_last_axis=True,
        is_class_id=np.array_equal(zero, part) and not np.array_equal(zero, one),
    )


@lru_cache(256)
def _takes_narrow(loss: keras.Loss, shape: tuple[int, ...]) -> bool:
    """On sizes that all differ, so that the target cannot spread along the wrong axis."""
    shape = (shape[0] + (shape[0] in shape[1:]), *shape[1:])
    return _values(loss, shape, np.zeros(shape[:-1])) is not None


def _made_up_shape(output: Any) -> tuple[int, ...]:
    leading = min(len(output.shape) - 1, 2)
    sizes = *[None] * leading, *output.shape[leading:]
    return tuple(n or _ROWS + 4 * axis for axis, n in enumerate(sizes))


def _values(loss: keras.Loss, shape: tuple[int, ...], y: np.ndarray) -> Any:
    """The loss at each step of made-up outputs. None if it takes no such target."""
    y_pred = np.random.default_rng(0).uniform(0.1, 0.9, shape).astype("float32")

    def run() -> np.ndarray:
        with verification.sandbox(None):
            return np.asarray(values(loss, tf.constant(y, tf.float32), tf.constant(y_pred)))

    try:
        found = verification.run_isolated(run)
    except Exception:
        return None
    return found if found.shape[: len(shape) - 1] == shape[:-1] else None


def checked_target(loss: keras.Loss, y: Any, output: Any) -> Any:
    """`y`, unless the loss would broadcast it. A loss of the user's may read any last axis."""
    dense = tf.Tensor | tf.TensorSpec
    if not (isinstance(y, dense | np.ndarray) and isinstance(output, dense)):
        return y
    rank, form = (
        output.shape.rank,
        target_format(loss, output) if output.shape.rank > 1 else TargetFormat(),
    )
    if not (form.dense or form.drops_last_axis):
        return y
    strict = form.dense and not is_users_loss(loss)
    whole = strict and (len(y.shape) == rank or output.shape[-1] != 1)
    axes = rank if whole else rank - 1
    message = f"Expected targets for the loss '{loss.name}' that match its output in shape."
    fits = axes <= len(y.shape) <= rank
    if form.dense and not strict and len(y.shape) < rank and output.shape[-1] != 1:
        fits = fits and _takes_narrow(loss, _made_up_shape(output))
    if not (fits and output.shape[:axes].is_compatible_with(y.shape[:axes])):
        raise ValueError(
            f"{message} Received targets of shape {tuple(y.shape)} for an output of shape "
            f"{tuple(output.shape)}. Reshape or repeat the targets, or see to `return_sequences`."
        )
    if isinstance(y, tf.TensorSpec) or None not in (*y.shape[1:axes], *output.shape[1:axes]):
        return y
    sizes = tf.shape(y)[:axes], tf.shape(output)[:axes]
    if _compat.inside_xla():  # There an assertion is dropped, but a wrong size does not compile.
        reshaped = tf.reshape(y, tf.concat([sizes[1], tf.shape(y)[axes:]], 0))
        return tf.ensure_shape(reshaped, y.shape)
    same = tf.reduce_all(sizes[0] == sizes[1])
    with tf.control_dependencies([tf.debugging.Assert(same, [message, "Received", *sizes])]):
        return tf.identity(y)
