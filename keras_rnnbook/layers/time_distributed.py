"""Replacements for the methods of `keras.layers.TimeDistributed`.

In Keras 3.16.0 that wrapper drops the mask, and takes the batch size for the length when the
length is not known in advance.
"""

from functools import partial

import keras
import tensorflow as tf

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Mask
from keras_rnnbook.ops import merge_leading_axes


def is_time_distributed(layer: object) -> bool:
    """Return whether this is the stock wrapper itself, and not a subclass of it."""
    return type(layer) is keras.layers.TimeDistributed


def patch_in_place(wrapper: keras.Layer) -> None:
    """Make a wrapper take any length and pass masks on. Use this only on a copy."""
    wrapper.supports_masking = True
    wrapper.call = partial(call, wrapper)
    wrapper.compute_mask = partial(compute_mask, wrapper)


def patched_view(wrapper: keras.Layer) -> keras.Layer:
    """Return a view of the wrapper that takes any length, and treats masks as the wrapper does."""
    view = _compat.view_of(wrapper)
    view.call = partial(call, wrapper)
    return view


def call(
    wrapper: keras.Layer, inputs: tf.Tensor, training: bool | None = None, mask: Mask = None
) -> tf.Tensor:
    """Run the wrapped layer on all time steps as one batch."""
    if mask is not None:
        _check_mask_shape(wrapper, inputs, mask)
    if training and inputs.shape[1] and _has_batch_normalization(wrapper):
        # The stock wrapper takes statistics for each time step apart, and so must this.
        return type(wrapper).call(wrapper, inputs, training, mask)

    inner_mask = None
    # A layer that reads sequences would take a mask of the outer time steps for one of its own.
    steps_are_sequences = inputs.shape.rank >= 4
    if mask is not None and (mask.shape.rank > 2 or not steps_are_sequences):
        inner_mask = merge_leading_axes(mask)
    x = merge_leading_axes(inputs)
    x = _compat.set_mask(x, inner_mask if wrapper.supports_masking else None)
    parameters = _compat.call_parameters(wrapper.layer)
    kwargs = {"training": training, "mask": inner_mask}
    y = wrapper.layer.call(x, **{key: kwargs[key] for key in kwargs if key in parameters})

    # Only a mask of the positions within a time step is passed on here. See `compute_mask`.
    output_mask = _compat.get_mask(y) if wrapper.supports_masking else None
    if output_mask is not None and not 1 < output_mask.shape.rank < y.shape.rank:
        output_mask = None
    return _compat.set_mask(restore_time_axis(y, inputs), restore_time_axis(output_mask, inputs))


def compute_mask(wrapper: keras.Layer, inputs: tf.Tensor, mask: Mask) -> Mask:
    """Return the mask of the wrapper's output."""
    if mask is None:
        makes_mask = isinstance(wrapper.layer, keras.layers.Embedding)
        return wrapper.layer.compute_mask(inputs) if makes_mask else None
    rank = len(mask.shape)
    if rank > 2 and rank >= len(wrapper.compute_output_shape(tuple(inputs.shape))):
        # The layer has summed up a time step's parts, such as its words. It is valid if any is.
        return keras.ops.any(mask, axis=list(range(2, rank)))
    return mask


def restore_time_axis(x: tf.Tensor | None, like: tf.Tensor) -> tf.Tensor:
    """Reshape `(batch * time, ...)` to the batch size and length of `like`. None stays None."""
    if x is None:
        return None
    shape = tf.concat([tf.shape(like)[:2], tf.shape(x)[1:]], axis=0)
    return tf.ensure_shape(tf.reshape(x, shape), [*like.shape[:2], *x.shape[1:]])


def _has_batch_normalization(wrapper: keras.Layer) -> bool:
    return any(isinstance(x, keras.layers.BatchNormalization) for x in _compat.sublayers(wrapper))


def _check_mask_shape(wrapper: keras.Layer, inputs: tf.Tensor, mask: tf.Tensor) -> None:
    has_valid_rank = 1 < mask.shape.rank <= inputs.shape.rank
    if not has_valid_rank or not mask.shape[:2].is_compatible_with(inputs.shape[:2]):
        raise ValueError(
            f"Expected a mask for {_checks.describe(wrapper)} that starts with the batch and the "
            f"steps of its input, {tuple(inputs.shape[:2])}. Received shape {tuple(mask.shape)}."
        )
