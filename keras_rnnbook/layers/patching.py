"""Copies of Keras's own layers that keep the rule for masks where the originals break it."""

from collections.abc import Callable
from functools import partial

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat, verification
from keras_rnnbook._types import Mask
from keras_rnnbook.layers import time_distributed
from keras_rnnbook.ops import masks

Regularizer = Callable[[tf.Tensor], tf.Tensor]


def needs_patching(layer: keras.Layer) -> bool:
    penalised = layer.activity_regularizer is not None and not _compat.defers_activity_losses(layer)
    return penalised or type(layer) in (keras.layers.Softmax, keras.layers.TimeDistributed)


def patch_layer(layer: keras.Layer) -> keras.Layer:
    """The layer, or if any part of it needs mending, a copy that shares its variables."""
    parts = _compat.sublayers(layer, include_self=True)
    if not any(map(needs_patching, parts)):
        return layer
    copies = _compat.ShallowCopier()
    for part in parts:
        _compat.share_losses(part, copy := copies(part))
        if time_distributed.is_time_distributed(part):
            time_distributed.patch_in_place(copy)
        elif type(part) is keras.layers.Softmax:
            copy.call = partial(_softmax, copy)
        patch_activity_penalty(copy)
    return copies(layer)


def _softmax(layer: keras.Layer, inputs: tf.Tensor, mask: Mask = None) -> tf.Tensor:
    """Keras lines a mask up with the last axes, so that one of steps would hide classes."""
    steps, rank = _compat.get_mask(inputs), len(inputs.shape)
    if mask is not None and steps is not None and tuple(mask.shape) == tuple(steps.shape):
        across = any(axis % rank < len(mask.shape) for axis in keras.tree.flatten(layer.axis))
        mask = masks.expand_to_rank(mask, rank) if across else None
    return type(layer).call(layer, inputs, mask)


def patch_activity_penalty(layer: keras.Layer) -> None:
    """Changes the layer, so it is for copies and for this library's own layers."""
    if layer.activity_regularizer is not None:
        _compat.defer_activity_losses(layer, partial(activity_penalty, layer))


def activity_penalty(layer: keras.Layer, y: tf.Tensor) -> tf.Tensor:
    """The activity penalty of an output's valid steps."""
    regularizer, mask = layer.activity_regularizer, _compat.get_mask(y)
    if mask is not None and verification.run_isolated(partial(_ignores_zeros, regularizer, y)):
        y = masks.select(mask, y)
    elif mask is not None:
        y = masks.gather_valid_steps(y, mask)
    return regularizer(y)


def _ignores_zeros(regularizer: Regularizer, like: tf.Tensor) -> bool:
    """Whether it is a sum to which a step of zeros adds nothing."""
    x = np.random.default_rng(0).uniform(0.1, 0.9, [2, 3, *(n or 3 for n in like.shape[2:])])
    try:
        plain, padded = (regularizer(tf.cast(y, like.dtype)) for y in (x, np.insert(x, 1, 0, 1)))
    except Exception:  # It takes one length only.
        return True
    return bool(
        np.isclose(
            float(plain),
            float(padded),
            rtol=verification.default_tolerance(None, [like.dtype.name]),
        )
    )
