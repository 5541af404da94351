"""Convolutions and their gradients, written with gathers and products on an image's patches.

They stand in for TensorFlow's own operations where those cannot be vectorised or exported. Each
takes the inputs and the attributes of the operation that it replaces, and `dy` is the gradient by
that operation's output. Every size but that of the batch must be known in the trace.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat

# The axis of `extract_patches` that runs over the positions in a window.
WINDOW_AXIS = 3


def source_positions(
    rearrange: Callable[[np.ndarray], tf.Tensor], shape: Sequence[int]
) -> np.ndarray:
    """Return where each value of a rearranged tensor comes from, counted from 1.

    The function only moves values about and adds zeros, whose position is 0.
    """
    positions = np.arange(1.0, 1 + np.prod(shape)).reshape(shape)
    return _compat.call_eagerly(lambda: rearrange(positions)).numpy().astype(np.int32)


def prepend_zero(x: tf.Tensor, axis: int) -> tf.Tensor:
    paddings = [[0, 0] for _ in range(x.shape.rank)]
    paddings[axis][0] = 1
    return tf.pad(x, paddings)


def extract_patches(
    x: tf.Tensor,
    window: Sequence[int],
    strides: Sequence[int],
    padding: bytes,
    dilations: Sequence[int] = (1, 1, 1, 1),
    **_: Any,
) -> tf.Tensor:
    """Return an image's windows, `(batch, height, width, window, channels)`, padded with zeros."""
    height, width, channels = x.shape[1:]

    def extract(image: np.ndarray) -> tf.Tensor:
        sizes = [1, *window, 1]
        return tf.image.extract_patches(image, sizes, strides, dilations, padding.decode())

    positions = source_positions(extract, (1, height, width, 1))[0]
    pixels = tf.reshape(x, [-1, height * width, channels])
    return tf.gather(prepend_zero(pixels, 1), positions, axis=1)


def backpropagate(
    forward: Callable[[tf.Tensor], tf.Tensor], x: tf.Tensor, dy: tf.Tensor
) -> tf.Tensor:
    """Return the gradient by `x`, given that by `forward(x)` in any shape."""
    (gradient,) = tf.gradients(tf.reshape(forward(x), keras.ops.shape(dy)), x, dy)
    return tf.convert_to_tensor(gradient)


def convolve(x: tf.Tensor, kernel: tf.Tensor, **attributes: Any) -> tf.Tensor:
    patches = extract_patches(x, kernel.shape[:2], **attributes)
    matrix = tf.reshape(kernel, [-1, kernel.shape[-1]])
    return tf.reshape(patches, [-1, matrix.shape[0]]) @ matrix


def convolve_depthwise(x: tf.Tensor, kernel: tf.Tensor, **attributes: Any) -> tf.Tensor:
    patches = extract_patches(x, kernel.shape[:2], **attributes)
    products = tf.expand_dims(patches, -1) * tf.reshape(kernel, [-1, *kernel.shape[2:]])
    return tf.reduce_sum(products, WINDOW_AXIS)


def convolution_input_grad(
    convolve: Callable[..., tf.Tensor],
    input_shape: tf.Tensor,
    kernel: tf.Tensor,
    dy: tf.Tensor,
    **attributes: Any,
) -> tf.Tensor:
    # A convolution is linear in its input, so the gradient is the same at any input.
    x = tf.zeros(input_shape, dy.dtype)
    return backpropagate(partial(convolve, kernel=kernel, **attributes), x, dy)


def convolution_kernel_grad(
    convolve: Callable[..., tf.Tensor],
    x: tf.Tensor,
    kernel_shape: tf.Tensor,
    dy: tf.Tensor,
    **attributes: Any,
) -> tf.Tensor:
    kernel = tf.zeros(kernel_shape, dy.dtype)
    return backpropagate(partial(convolve, x, **attributes), kernel, dy)


def _depthwise(x: tf.Tensor, kernel: tf.Tensor, **attributes: Any) -> tf.Tensor:
    y = convolve_depthwise(x, kernel, **attributes)
    return tf.reshape(y, [-1, *y.shape[1:3], y.shape[3:].num_elements()])


def _kernel_grad(
    x: tf.Tensor, kernel_shape: tf.Tensor, dy: tf.Tensor, data_format: bytes, **attributes: Any
) -> tf.Tensor | None:
    """Return the gradient by the kernel as a product, or None for groups or another layout."""
    shape = tf.fill(kernel_shape, 0).shape  # Only shape inference knows these sizes.
    is_usual = data_format == b"NHWC" and attributes["padding"] != b"EXPLICIT"
    if not (is_usual and shape.is_fully_defined() and x.shape[1:].is_fully_defined()):
        return None
    if x.shape[3] != shape[2]:
        return None
    is_single_window = attributes["padding"] == b"VALID" and x.shape[1:3] == shape[:2]
    patches = x if is_single_window else extract_patches(x, shape[:2], **attributes)
    rows = tf.reshape(patches, [-1, shape[:3].num_elements()])
    return tf.reshape(tf.matmul(rows, tf.reshape(dy, [-1, shape[3]]), transpose_a=True), shape)


# By the types of the operations that they replace, as `_compat.substitute_operations` takes them.
DEPTHWISE_CONVOLUTION: dict[str, Callable[..., tf.Tensor]] = {
    "DepthwiseConv2dNative": _depthwise,
    "DepthwiseConv2dNativeBackpropInput": partial(convolution_input_grad, convolve_depthwise),
    "DepthwiseConv2dNativeBackpropFilter": partial(convolution_kernel_grad, convolve_depthwise),
}
# TensorFlow would vectorise the gradient by a kernel with a loop, and a depthwise one not at all.
VECTORIZABLE_CONVOLUTIONS = DEPTHWISE_CONVOLUTION | {"Conv2DBackpropFilter": _kernel_grad}
