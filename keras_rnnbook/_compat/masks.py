"""The mask and the logits that Keras attaches to a tensor."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import tensorflow as tf

from keras_rnnbook._types import Mask


def get_mask(x: tf.Tensor) -> Mask:
    """Return the mask that is attached to the tensor, or None."""
    return getattr(x, "_keras_mask", None)


def set_mask(x: tf.Tensor, mask: Mask) -> tf.Tensor:
    """Attach a mask to the tensor itself, and return the tensor. None changes nothing."""
    if mask is not None:
        x._keras_mask = mask
    return x


def replace_mask(x: tf.Tensor, mask: Mask) -> tf.Tensor:
    """Return the same values with just this mask, or with none. `x` is not changed."""
    if get_mask(x) is mask:
        return x
    return set_mask(map_prediction(tf.identity, x), mask)


def map_with_mask(x: tf.Tensor, function: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
    """Apply `function` to a tensor, and to its mask if it has one."""
    result = function(x)
    mask = get_mask(x)
    return result if mask is None else set_mask(result, function(mask))


def map_prediction(function: Callable[[tf.Tensor], tf.Tensor], x: tf.Tensor) -> tf.Tensor:
    """Apply `function` to a tensor, and to the logits that a softmax leaves for the loss."""
    result = function(x)
    if result is not x and hasattr(x, "_keras_logits"):
        result._keras_logits = function(x._keras_logits)
    return result


@contextmanager
def ignore_mask_warnings() -> Iterator[None]:
    """Open a scope without Keras's warning that a layer drops a mask."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*does not support masking")
        yield
