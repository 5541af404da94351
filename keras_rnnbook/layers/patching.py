"""Patched copies of Keras's own layers, which skip masked time steps where the originals do not."""

from collections.abc import Callable
from functools import partial

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat, verification
from keras_rnnbook._types import Mask
from keras_rnnbook.layers import time_distributed
from keras_rnnbook.ops import masks

_Regularizer = Callable[[tf.Tensor], tf.Tensor]

# A regularizer is tested on a small batch of sequences. An axis of unknown size is this long too.
_EXAMPLE_BATCH_SIZE = 2
_EXAMPLE_LENGTH = 3


def needs_patching(layer: keras.Layer) -> bool:
    """Return whether the layer itself, apart from its sublayers, mishandles masks."""
    if layer.activity_regularizer is not None and not _compat.defers_activity_losses(layer):
        return True
    return type(layer) in (keras.layers.Softmax, keras.layers.TimeDistributed)


def patch_layer(layer: keras.Layer) -> keras.Layer:
    """Return a patched copy that shares the layer's variables, or the layer if it needs none."""
    originals = _compat.sublayers(layer, include_self=True)
    if not any(needs_patching(original) for original in originals):
        return layer
    get_copy = _compat.ShallowCopier()
    for original in originals:
        copy = get_copy(original)
        _compat.share_losses(original, copy)
        if time_distributed.is_time_distributed(original):
            time_distributed.patch_in_place(copy)
        elif type(original) is keras.layers.Softmax:
            copy.call = partial(_call_softmax, copy)
        patch_activity_penalty(copy)
    return get_copy(layer)


def patch_activity_penalty(layer: keras.Layer) -> None:
    """Make the layer's activity regularizer skip masked time steps.

    This changes the layer, so it is only for copies and for this library's own layers.
    """
    if layer.activity_regularizer is not None:
        _compat.defer_activity_losses(layer, partial(activity_penalty, layer))


def activity_penalty(layer: keras.Layer, y: tf.Tensor) -> tf.Tensor:
    """Return the layer's activity penalty for the valid time steps of its output `y`."""
    regularizer = layer.activity_regularizer
    mask = _compat.get_mask(y)
    if mask is None:
        return regularizer(y)
    if verification.run_isolated(partial(_ignores_zeros, regularizer, y)):
        return regularizer(masks.select(mask, y))
    return regularizer(masks.gather_valid_steps(y, mask))


def _call_softmax(layer: keras.Layer, inputs: tf.Tensor, mask: Mask = None) -> tf.Tensor:
    """Call a `Softmax` layer, with a mask of time steps lined up with the leading axes.

    Keras lines a mask up with the last axes, so that a mask of time steps would hide classes.
    """
    step_mask = _compat.get_mask(inputs)
    if mask is not None and step_mask is not None and tuple(mask.shape) == tuple(step_mask.shape):
        rank = len(inputs.shape)
        axes = [axis % rank for axis in keras.tree.flatten(layer.axis)]
        spans_masked_axis = any(axis < len(mask.shape) for axis in axes)
        mask = masks.expand_to_rank(mask, rank) if spans_masked_axis else None
    return type(layer).call(layer, inputs, mask)


def _ignores_zeros(regularizer: _Regularizer, like: tf.Tensor) -> bool:
    """Return whether a time step of zeros adds nothing to the penalty of outputs such as `like`."""
    step_shape = [size or _EXAMPLE_LENGTH for size in like.shape[2:]]
    shape = [_EXAMPLE_BATCH_SIZE, _EXAMPLE_LENGTH, *step_shape]
    x = np.random.default_rng(0).uniform(0.1, 0.9, shape)
    with_zeros = np.insert(x, 1, values=0, axis=1)
    try:
        penalty = regularizer(tf.cast(x, like.dtype))
        penalty_with_zeros = regularizer(tf.cast(with_zeros, like.dtype))
    except Exception:  # The regularizer takes only one length, so no time step can be removed.
        return True
    tolerance = verification.default_tolerance(None, [like.dtype.name])
    return bool(np.isclose(float(penalty), float(penalty_with_zeros), rtol=tolerance))
