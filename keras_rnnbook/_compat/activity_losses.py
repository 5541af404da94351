"""The losses that a layer adds during its call, such as those of an activity regularizer."""

from collections.abc import Callable
from functools import cache, partial

import keras
import tensorflow as tf
from keras.src.backend.common.stateless_scope import get_stateless_scope

from keras_rnnbook._compat.masks import get_mask
from keras_rnnbook._compat.tracing import call_eagerly


def share_losses(layer: keras.Layer, copy: keras.Layer) -> None:
    """Make what the copy adds by `add_loss` count as the layer's."""
    vars(copy).update(_losses=layer._losses, _loss_ids=layer._loss_ids)


def defer_activity_losses(layer: keras.Layer, penalty: Callable[[tf.Tensor], tf.Tensor]) -> None:
    """Have `penalty` compute the layer's activity losses, once its outputs have their masks.

    Keras computes them before it attaches the masks, and so counts padding.
    """
    vars(layer)["_set_mask_metadata"] = partial(_set_masks_and_replace_losses, layer, penalty)


def defers_activity_losses(layer: keras.Layer) -> bool:
    """Return whether `defer_activity_losses` has been applied to the layer."""
    return "_set_mask_metadata" in vars(layer)


def _set_masks_and_replace_losses(
    layer: keras.Layer,
    penalty: Callable[[tf.Tensor], tf.Tensor],
    inputs: object,
    outputs: object,
    *args: object,
) -> None:
    type(layer)._set_mask_metadata(layer, inputs, outputs, *args)
    scope = get_stateless_scope()
    if layer.activity_regularizer is None or (scope and not scope.collect_losses):
        return
    losses = scope.losses if scope else layer._losses
    # Keras has just appended one loss for each output tensor.
    tensors = [y for y in keras.tree.flatten(outputs) if tf.is_tensor(y)]
    for index, y in enumerate(tensors, start=-len(tensors)):
        if get_mask(y) is None:
            continue
        losses[index] = scale_activity_penalty(penalty(y), tf.shape(y)[0])
        if scope:
            layer._loss_ids.add(id(losses[index]))


def scale_activity_penalty(penalty: tf.Tensor, batch_size: tf.Tensor) -> tf.Tensor:
    """Scale a batch's total penalty as Keras does: to a mean since Keras 3.14, and before not."""
    if not _penalties_are_means():
        return penalty
    return tf.math.divide_no_nan(penalty, tf.cast(batch_size, penalty.dtype))


@cache
def _penalties_are_means() -> bool:
    def measure() -> bool:
        layer = keras.layers.Identity(activity_regularizer=tf.reduce_sum, name="identity")
        layer(tf.ones((2, 1)))
        return float(layer.losses[0]) == 1

    return call_eagerly(measure)
