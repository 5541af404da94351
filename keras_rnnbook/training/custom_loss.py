"""Keeps padded batches from a model whose own `compute_loss` would count the padding."""

from functools import partial, reduce
from itertools import product
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _compat, verification
from keras_rnnbook._types import Data, Mask
from keras_rnnbook.ops.assertions import with_assertion
from keras_rnnbook.training.compilation import compile_state

# The sizes of the made-up batch on which `compute_loss` is verified.
_BATCH_SIZE = 2
_VALID_STEPS = 6
_PADDED_STEPS = 11
_FREE_SIZE = 4  # It stands in for an unknown size.

# The values with which users fill padding. A `compute_loss` may look for any of them.
_INPUT_MARKERS = (0, np.nan)
_TARGET_MARKERS = (*verification.MISSING_VALUE_MARKERS, -100, np.nan)


class _LossArguments(NamedTuple):
    x: Data
    y: Data
    y_pred: Data
    sample_weight: Data


def compute_checked_loss(
    model: keras.Model, x: Data, y: Data, y_pred: Data, sample_weight: Data, training: bool
) -> tf.Tensor:
    """Return `model.compute_loss(...)`, which fails if the batch has padding that it counts."""
    arguments = _LossArguments(x, y, y_pred, sample_weight)
    loss = _compat.compute_loss(model, *arguments, training=training)
    step_masks = [mask for mask in map(_step_mask, keras.tree.flatten(y_pred)) if mask is not None]
    if not (step_masks and _checks.is_user_defined(model.compute_loss)):
        return loss
    verify = partial(_counts_padding, model, arguments, step_masks[0].shape[1], training)
    if not compile_state(model).get(("compute_loss", training), verify):
        return loss

    message = (
        f"Expected the `compute_loss` of {_checks.describe(model)} to leave out masked steps. It "
        "gives another loss on a padded batch. Pass your terms to `compile(loss=...)`, or leave "
        "out the steps at which the mask of `y_pred` is False."
    )
    is_unpadded = reduce(tf.logical_and, map(tf.reduce_all, step_masks))
    if tf.executing_eagerly() and not is_unpadded:
        raise ValueError(message)
    # As a factor, the assertion also comes before the gradient, so no weight changes.
    return loss * with_assertion(is_unpadded, tf.ones((), loss.dtype), message, portable=False)


def _counts_padding(
    model: keras.Model, arguments: _LossArguments, length: int | None, training: bool
) -> bool:
    """Return whether padding changes the loss of a made-up batch, however that padding is filled.

    `length` is the static size of the time axis in the real `arguments`.
    """

    def compute(steps: int, input_marker: float = 0, target_marker: float = 0) -> np.ndarray:
        def make_up(data: Data, marker: float | None) -> Data:
            make = partial(_make_up_tensor, marker=marker, steps=steps, length=length)
            return keras.tree.map_structure(make, data)

        made_up = _LossArguments(
            x=make_up(arguments.x, input_marker),
            y=make_up(arguments.y, target_marker),
            y_pred=make_up(arguments.y_pred, None),
            sample_weight=make_up(arguments.sample_weight, 0),
        )
        return np.asarray(_compat.compute_loss(model, *made_up, training=training))

    def verify() -> bool:
        expected = compute(_VALID_STEPS)
        if not (np.isfinite(expected).all() and np.array_equal(compute(_VALID_STEPS), expected)):
            return False  # Nothing can be compared with a loss that is random or not finite.
        tolerance = verification.default_tolerance(model)
        agreements = []
        for markers in product(_INPUT_MARKERS, _TARGET_MARKERS):
            try:
                padded = compute(_PADDED_STEPS, *markers)
                agreements.append(verification.outputs_agree([padded], [expected], tolerance))
            except Exception:  # The loss does not take such a marker.
                continue
        return bool(agreements) and not any(agreements)

    def verify_in_sandbox() -> bool:
        with verification.sandbox(model):
            return verify()

    try:
        return verification.run_isolated(verify_in_sandbox)
    except Exception:  # The loss does not run on made-up numbers, so nothing shows a fault.
        return False


def _make_up_tensor(like: object, marker: float | None, steps: int, length: int | None) -> object:
    """Return the first `steps` time steps of a made-up tensor that resembles `like`.

    With a `marker` it holds ones, and the marker as padding. Without one it stands for an output,
    and holds random numbers. It has a mask if `like` has one.
    """
    if not isinstance(like, tf.Tensor):
        return like
    has_mask = _step_mask(like) is not None
    has_time_axis = has_mask if marker is None else like.shape[1:2] in ([None], [length])
    leading = [_BATCH_SIZE, _PADDED_STEPS] if has_time_axis else [_BATCH_SIZE]
    leading = leading[: like.shape.rank]
    shape = leading + [size or _FREE_SIZE for size in like.shape[len(leading) :]]

    if marker is None:
        values = np.random.default_rng(0).uniform(0.1, 0.9, shape)
    else:
        values = np.ones(shape)
        if has_time_axis:
            values[:, _VALID_STEPS:] = marker if like.dtype.is_floating else np.nan_to_num(marker)
    tensor = tf.cast(values[:, :steps] if has_time_axis else values, like.dtype)
    valid = np.tile(np.arange(steps) < _VALID_STEPS, (_BATCH_SIZE, 1))
    return _compat.set_mask(tensor, tf.constant(valid) if has_mask else None)


def _step_mask(y: object) -> Mask:
    """Return the Keras mask of `y` if that is `(batch, time)`."""
    mask = _compat.get_mask(y)
    if mask is not None and tf.is_tensor(mask) and mask.shape.rank == 2:
        return mask
    return None
