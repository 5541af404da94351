"""`keras.layers.TimeDistributed`, which in Keras 3.16.0 drops the mask, and takes the batch size
for the length when the length is not known in advance."""

from functools import partial
from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook import _checks, _compat
from keras_rnnbook._types import Mask
from keras_rnnbook.ops import merge_leading_axes


def is_time_distributed(layer: object) -> bool:
    return type(layer) is keras.layers.TimeDistributed


def call(
    wrapper: keras.Layer, inputs: tf.Tensor, training: bool | None = None, mask: Mask = None
) -> tf.Tensor:
    """Runs the wrapped layer on all steps as one batch."""
    inner = wrapper.layer
    if mask is not None and not (
        1 < mask.shape.rank <= inputs.shape.rank
        and mask.shape[:2].is_compatible_with(inputs.shape[:2])
    ):
        raise ValueError(
            f"Expected a mask for {_checks.describe(wrapper)} that starts with the batch and the "
            f"steps of its input, {tuple(inputs.shape[:2])}. Received shape {tuple(mask.shape)}."
        )
    norms = (isinstance(x, keras.layers.BatchNormalization) for x in _compat.sublayers(wrapper))
    if training and inputs.shape[1] and any(norms):
        return type(wrapper).call(wrapper, inputs, training, mask)  # statistics for each step
    # To a layer that reads a sequence, a mask of the outer steps would pass for one of its own.
    own = (
        merge_leading_axes(mask)
        if mask is not None and (mask.shape.rank > 2 or inputs.shape.rank < 4)
        else None
    )
    offered, taken = {"training": training, "mask": own}, _compat.call_parameters(inner)
    x = _compat.set_mask(merge_leading_axes(inputs), own if wrapper.supports_masking else None)
    rows = inner.call(x, **{key: value for key, value in offered.items() if key in taken})
    kept = _compat.get_mask(rows) if wrapper.supports_masking else None
    within = kept is not None and 1 < kept.shape.rank < rows.shape.rank
    return _compat.set_mask(
        restore_time_axis(rows, inputs), restore_time_axis(kept if within else None, inputs)
    )


def restore_time_axis(rows: Any, like: tf.Tensor) -> Any:
    """With the two leading axes of the tensor that was folded."""
    if rows is None:
        return None
    whole = tf.reshape(rows, tf.concat([tf.shape(like)[:2], tf.shape(rows)[1:]], axis=0))
    return tf.ensure_shape(whole, [*like.shape[:2], *rows.shape[1:]])


def compute_mask(wrapper: keras.Layer, inputs: tf.Tensor, mask: Mask) -> Mask:
    """If the wrapped layer sums up a step's words, the step is valid where any of them is."""
    if mask is None:
        makes = isinstance(wrapper.layer, keras.layers.Embedding)
        return wrapper.layer.compute_mask(inputs) if makes else None
    rank = len(mask.shape)
    if rank > 2 and rank >= len(wrapper.compute_output_shape(tuple(inputs.shape))):
        return keras.ops.any(mask, axis=list(range(2, rank)))
    return mask


def patch_in_place(wrapper: keras.Layer) -> None:
    wrapper.supports_masking = True
    wrapper.call, wrapper.compute_mask = partial(call, wrapper), partial(compute_mask, wrapper)


def patched_view(wrapper: keras.Layer) -> keras.Layer:
    """Takes any length, and treats masks as the stock wrapper does."""
    view = _compat.view_of(wrapper)
    view.call = partial(call, wrapper)
    return view
