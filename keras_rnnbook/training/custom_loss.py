"""A model's own `compute_loss` gets padded outputs only if it has proved to leave padding out."""

from functools import partial, reduce
from itertools import product
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _compat, verification
from keras_rnnbook._types import Data
from keras_rnnbook.ops.assertions import with_assertion
from keras_rnnbook.training.compilation import compile_state

_ROWS, _STEPS, _PADDING, _ANY_SIZE = 2, 6, 5, 4
_INPUT_MARKS = (0, np.nan)
_TARGET_MARKS = (*verification.MISSING_VALUE_MARKERS, -100, np.nan)


def checked_loss(
    model: keras.Model, x: Data, y: Data, y_pred: Data, weights: Data, training: bool
) -> tf.Tensor:
    """Calls `model.compute_loss`, and fails if that would count padding."""
    data = x, y, y_pred, weights
    loss = _compat.compute_loss(model, *data, training=training)
    found = [mask for mask in map(_step_mask, keras.tree.flatten(y_pred)) if mask is not None]
    if not (found and _checks.is_user_defined(model.compute_loss)):
        return loss
    judge = partial(_counts_padding, model, data, found[0].shape[1], training)
    if not compile_state(model).get(("compute_loss", training), judge):
        return loss
    message = (
        f"Expected the `compute_loss` of {_checks.describe(model)} to leave out masked steps. It "
        "gives another loss on a padded batch. Pass your terms to `compile(loss=...)`, or leave "
        "out the steps at which the mask of `y_pred` is False."
    )
    unpadded = reduce(tf.logical_and, map(tf.reduce_all, found))
    if tf.executing_eagerly() and not unpadded:
        raise ValueError(message)
    # As a factor the check also holds the gradient back, so no weight changes.
    return loss * with_assertion(unpadded, tf.ones((), loss.dtype), message, portable=False)


def _counts_padding(model: keras.Model, data: Any, length: int | None, training: bool) -> bool:
    """Whether made-up padding changes the loss, however the inputs and the targets mark it."""
    valid = np.tile(np.arange(_STEPS + _PADDING) < _STEPS, (_ROWS, 1))

    def made_up(like: Any, mark: float | None, steps: int) -> Any:
        """Without a `mark` it is an output, which has a mask instead."""
        if not isinstance(like, tf.Tensor):
            return like
        masked = _step_mask(like) is not None
        timed = masked if mark is None else like.shape[1:2] in ([None], [length])
        leading = [_ROWS, valid.shape[1]][: min(1 + timed, like.shape.rank)]
        shape = [*leading, *(n or _ANY_SIZE for n in like.shape[len(leading) :])]
        values = np.random.default_rng(0).uniform(0.1, 0.9, shape)
        values = values if mark is None else np.ones(shape)
        if timed and mark is not None:
            values[~valid] = mark if like.dtype.is_floating else np.nan_to_num(mark)
        tensor = tf.cast(values[:, :steps] if timed else values, like.dtype)
        return _compat.set_mask(tensor, tf.constant(valid[:, :steps]) if masked else None)

    def loss(steps: int, x_mark: float = 0, y_mark: float = 0) -> np.ndarray:
        given = [
            keras.tree.map_structure(partial(made_up, mark=mark, steps=steps), part)
            for part, mark in zip(data, (x_mark, y_mark, None, 0), strict=True)
        ]
        return np.asarray(_compat.compute_loss(model, *given, training=training))

    def agrees(expected: np.ndarray, *marks: float) -> bool | None:
        try:
            return verification.outputs_agree(
                [loss(valid.shape[1], *marks)], [expected], verification.default_tolerance(model)
            )
        except Exception:  # It does not take such a mark.
            return None

    def judge() -> bool:
        with verification.sandbox(model):
            expected = loss(_STEPS)
            if not (np.isfinite(expected).all() and np.array_equal(loss(_STEPS), expected)):
                return False
            found = [agrees(expected, *marks) for marks in product(_INPUT_MARKS, _TARGET_MARKS)]
        return False in found and True not in found

    try:
        return verification.run_isolated(judge)
    except Exception:  # It does not run on made-up numbers, so nothing shows a fault.
        return False


def _step_mask(y: Any) -> tf.Tensor | None:
    mask = _compat.get_mask(y)
    return mask if tf.is_tensor(mask) and mask.shape.rank == 2 else None  # type: ignore[union-attr]
