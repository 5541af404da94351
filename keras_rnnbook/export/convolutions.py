"""Other `call` methods for the stock convolutions and poolings that would not survive an export."""

import math
from collections.abc import Sequence
from functools import partial
from types import MethodType

import keras
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook.graph.timing import SlidingWindow
from keras_rnnbook.layers.subclasses import as_stock, stock_class


def patch_convolution(layer: keras.Layer) -> None:
    """Replace the `call` of a convolution or a pooling if it needs that. It must be a copy."""
    if stock_class(layer) is None or getattr(layer, "data_format", None) != "channels_last":
        return
    if hasattr(layer, "pool_mode") and _may_pad_negatively(layer, layer.pool_size):
        layer.call = partial(_pool_with_explicit_padding, layer)
    if not hasattr(layer, "kernel_size"):
        return
    if getattr(layer, "groups", 1) > 1:
        layer.call = MethodType(_call_grouped, layer)
    elif _may_pad_negatively(layer, layer.kernel_size):
        layer.call = partial(_call_with_explicit_padding, layer)


def _call_grouped(layer: keras.Layer, x: tf.Tensor, **_: object) -> tf.Tensor:
    """Run a grouped convolution without the XLA call that Keras makes, which no file may hold."""
    if layer.padding == "causal":
        left = (layer.kernel_size[0] - 1) * layer.dilation_rate[0]
        x = tf.pad(x, [[0, 0], [left, 0], [0, 0]])
    padding = "SAME" if layer.padding == "same" else "VALID"
    y = tf.nn.convolution(x, layer.kernel, layer.strides, padding, dilations=layer.dilation_rate)
    if layer.use_bias:
        y = y + layer.bias
    return layer.activation(y)


def _may_pad_negatively(layer: keras.Layer, window: Sequence[int]) -> bool:
    """Return whether a stride exceeds the window, where ONNX Runtime's "same" padding is wrong."""
    if layer.padding != "same" or "Transpose" in type(as_stock(layer)).__name__:
        return False
    return any(stride > size for stride, size in zip(layer.strides, window, strict=False))


def _call_with_explicit_padding(layer: keras.Layer, x: tf.Tensor, **_: object) -> tf.Tensor:
    """Pad as "same" does, and then run the convolution without padding."""
    padded = pad_same(x, [size - 1 for size in layer.kernel_size], layer.strides)
    return type(layer).call(_compat.view_of(layer, padding="valid"), padded)


def _pool_with_explicit_padding(layer: keras.Layer, x: tf.Tensor, **_: object) -> tf.Tensor:
    """Pad as "same" does, with values that do not count, and then pool without padding."""
    unpadded = _compat.view_of(layer, padding="valid")
    reaches = [size - 1 for size in layer.pool_size]

    def pool(values: tf.Tensor, padding: float) -> tf.Tensor:
        return type(layer).call(unpadded, pad_same(values, reaches, layer.strides, padding))

    if layer.pool_mode == "max":
        return pool(x, -math.inf)
    return pool(x, 0) / pool(tf.ones_like(x[..., :1]), 0)


def pad_same(
    x: tf.Tensor, reaches: Sequence[int], strides: Sequence[int], value: float = 0
) -> tf.Tensor:
    """Pad `(batch, *space, channels)` as "same" does. A reach is a window's span less one."""
    margins = [[0, 0]] * x.shape.rank
    for axis, (reach, stride) in enumerate(zip(reaches, strides, strict=True), 1):
        # This stays in Python where it can, so that later layers still know the axis's size.
        size = 1 if stride == 1 else x.shape[axis] or tf.shape(x)[axis]
        margins[axis] = list(SlidingWindow(reach + 1, stride).same_padding(size))
    return tf.pad(x, margins, constant_values=value)
