"""The targets that a loss takes, as found by trying it, and the check that none is broadcast."""

from functools import lru_cache
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _compat, trials
from keras_rnnbook.training.anatomy import Sizes, values

_ROWS = 7  # unlike a usual width, so that a broadcast along the wrong axis fails
_IGNORED = (-1, -100, -999, 255)  # the class numbers that commonly stand for no label


class Form(NamedTuple):
    """Of the target for one step."""

    dense: bool = False  # It has the output's shape,
    narrow: bool = False  # or else lacks its last axis,
    classes: bool = False  # and then may be a class number.
    ignored: tuple[int, ...] = ()  # the numbers outside the classes that the loss takes too


def form_of(loss: keras.Loss, output: Any) -> Form:
    """`output` has a shape, which starts with the batch."""
    sizes = tuple(output.shape)
    return _form(loss, (*[None] * min(len(sizes) - 1, 2), *sizes[min(len(sizes) - 1, 2) :]))


@lru_cache(256)
def _form(loss: keras.Loss, output: Sizes) -> Form:
    shape = [n or _ROWS + 4 * axis for axis, n in enumerate(output)]
    y_pred = np.random.default_rng(0).uniform(0.1, 0.9, shape).astype("float32")

    def result(y: np.ndarray) -> Any:
        try:
            found = np.asarray(values(loss, tf.constant(y, tf.float32), tf.constant(y_pred)))
        except Exception:  # It takes no such target.
            return None
        return found if found.shape[: len(shape) - 1] == y_pred.shape[:-1] else None

    def at(number: float) -> Any:
        return result(np.full(shape[:-1], number))

    def examine() -> Form:
        if result(y_pred) is not None:
            return Form(dense=True)
        if (first := at(0)) is None:
            return Form()
        if not np.array_equal(first, at(0.3)) or np.array_equal(first, at(1)):
            return Form(narrow=True)
        named = [x for x in [_compat.ignored_class(loss)] if x is not None]
        outside = [x for x in (*named, *_IGNORED) if not 0 <= x < shape[-1]]
        taken = [x for x in outside if (own := at(x)) is not None and np.isfinite(own).all()]
        return Form(narrow=True, classes=True, ignored=tuple(dict.fromkeys(taken)))

    def sandboxed() -> Form:
        with trials.sandbox(None):
            return examine()

    return trials.isolated(sandboxed)


def checked_target(loss: keras.Loss, y: Any, output: Any) -> Any:
    """`y`, unless the loss would broadcast it. A loss of the user's may read any last axis."""
    dense = tf.Tensor | tf.TensorSpec
    if not (isinstance(y, dense | np.ndarray) and isinstance(output, dense)):
        return y
    rank, form = output.shape.rank, form_of(loss, output) if output.shape.rank > 1 else Form()
    if not (form.dense or form.narrow):
        return y
    own = _checks.is_users(type(loss)) or _checks.is_users(getattr(loss, "fn", type(loss)))
    whole = form.dense and not own and (len(y.shape) == rank or output.shape[-1] != 1)
    axes = rank if whole else rank - 1
    message = f"Expected targets for the loss '{loss.name}' that match its output in shape."
    fits = axes <= len(y.shape) <= rank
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
