"""The gradient operations that ONNX lacks, written in terms of operations that it has.

Each function here takes the inputs and the attributes of the operation that it replaces, and `dy`
is the gradient by that operation's output. The shapes of their tensors must be known in the trace.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook.ops import patches

_SELU_SCALE = 1.0507009873554805
_SELU_ALPHA = 1.6732632423543772


def standard_operations() -> AbstractContextManager[None]:
    """Return a scope in which a trace gets these operations in the place of TensorFlow's own."""
    return _compat.substitute_operations(_LOWERED)


def _static_value(x: tf.Tensor) -> np.ndarray:
    """Return the value of a shape or another small tensor of integers, as known in the trace."""
    value = tf.get_static_value(x)
    if value is not None:
        return value
    # Only shape inference sees through some of the ways in which a shape is computed.
    shape = tf.fill(x, 0).shape
    if not shape.is_fully_defined():
        raise ValueError(f"a gradient needs '{x.name}', which varies from call to call")
    return np.array(shape, x.dtype.as_numpy_dtype)


def _as_gather(rearrange: Callable[[np.ndarray], tf.Tensor], x: tf.Tensor) -> tf.Tensor:
    """Return `rearrange(x)` as one gather."""
    positions = patches.source_positions(rearrange, x.shape.as_list())
    return tf.gather(patches.prepend_zero(tf.reshape(x, [-1]), 0), positions)


def _strided_slice_grad(
    shape: tf.Tensor,
    begin: tf.Tensor,
    end: tf.Tensor,
    strides: tf.Tensor,
    dy: tf.Tensor,
    **attributes: Any,
) -> tf.Tensor:
    arguments = {"shape": shape, "begin": begin, "end": end, "strides": strides}
    arguments = {name: _static_value(x) for name, x in arguments.items()}
    arguments |= {name: value for name, value in attributes.items() if name.endswith("_mask")}
    return _as_gather(lambda values: tf.raw_ops.StridedSliceGrad(dy=values, **arguments), dy)


def _rearrange_blocks(
    rearrange: Callable[..., tf.Tensor], x: tf.Tensor, *sizes: tf.Tensor, **_: Any
) -> tf.Tensor:
    """Lower the operations around a dilated convolution.

    tf2onnx would take them out, although the convolution's gradient still relies on them.
    """
    static_sizes = [_static_value(size) for size in sizes]
    return _as_gather(lambda values: rearrange(values, *static_sizes), x)


def _segment_sum(data: tf.Tensor, ids: tf.Tensor, num_segments: tf.Tensor, **_: Any) -> tf.Tensor:
    """Lower the gradient of a gather to a product with a matrix of zeros and ones."""
    element_shape = data.shape[ids.shape.rank :]
    ids = tf.reshape(tf.cast(ids, num_segments.dtype), [-1])
    membership = tf.cast(ids[None] == tf.range(num_segments)[:, None], data.dtype)
    sums = membership @ tf.reshape(data, [-1, element_shape.num_elements()])
    return tf.reshape(sums, [num_segments, *element_shape])


def _average_pool_grad(
    input_shape: tf.Tensor, dy: tf.Tensor, ksize: Sequence[int], **attributes: Any
) -> tf.Tensor:
    def sum_windows(x: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(
            patches.extract_patches(x, ksize[1:3], **attributes), patches.WINDOW_AXIS
        )

    ones = tf.ones(_static_value(input_shape), dy.dtype)
    return patches.backpropagate(sum_windows, ones, dy / sum_windows(ones))


def _max_pool_grad(
    x: tf.Tensor, y: tf.Tensor, dy: tf.Tensor, ksize: Sequence[int], **attributes: Any
) -> tf.Tensor:
    """Pass the gradient to the first largest value of each window, as TensorFlow does."""

    def windows(image: tf.Tensor) -> tf.Tensor:
        return patches.extract_patches(image, ksize[1:3], **attributes)

    is_inside = windows(tf.ones_like(x))
    is_largest = is_inside * tf.cast(windows(x) == tf.expand_dims(y, patches.WINDOW_AXIS), x.dtype)
    is_first = is_largest * tf.cast(tf.cumsum(is_largest, patches.WINDOW_AXIS) == 1, x.dtype)
    return patches.backpropagate(windows, x, is_first * tf.expand_dims(dy, patches.WINDOW_AXIS))


def _cross_entropy(logits: tf.Tensor, labels: tf.Tensor, **_: Any) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the loss and its gradient. As under XLA, a class out of range gives NaN."""
    if labels.dtype.is_integer:
        labels = tf.one_hot(labels, logits.shape[1], dtype=logits.dtype)
        labels /= tf.reduce_sum(labels, 1, keepdims=True)
    log_probabilities = tf.nn.log_softmax(logits)
    loss = -tf.reduce_sum(labels * log_probabilities, 1)
    return loss, tf.exp(log_probabilities) - labels


def _reduce_booleans(
    reduce: Callable[..., tf.Tensor], x: tf.Tensor, axes: tf.Tensor, keep_dims: bool, **_: Any
) -> tf.Tensor:
    """Lower `All` or `Any` to fewer nodes than tf2onnx takes."""
    reduced = reduce(tf.cast(x, tf.int32), axes, keep_dims)
    if x.shape.is_fully_defined() and reduced.shape.num_elements() == x.shape.num_elements():
        return tf.reshape(x, reduced.shape)
    return reduced > 0


def _zero_unless(condition: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    return tf.where(condition, x, 0)


def _bias_add_grad(dy: tf.Tensor, data_format: bytes, **_: Any) -> tf.Tensor:
    bias_axis = 1 if data_format == b"NCHW" else dy.shape.rank - 1
    return tf.reduce_sum(dy, [axis for axis in range(dy.shape.rank) if axis != bias_axis])


def _selu_grad(dy: tf.Tensor, y: tf.Tensor, **_: Any) -> tf.Tensor:
    return dy * tf.where(y < 0, y + _SELU_SCALE * _SELU_ALPHA, _SELU_SCALE)


_LOWERED: dict[str, Callable[..., Any]] = {
    "TanhGrad": lambda y, dy, **_: dy * (1 - y * y),
    "SigmoidGrad": lambda y, dy, **_: dy * y * (1 - y),
    "ReluGrad": lambda dy, x, **_: _zero_unless(x > 0, dy),
    "Relu6Grad": lambda dy, x, **_: _zero_unless((x > 0) & (x < 6), dy),
    "LeakyReluGrad": lambda dy, x, alpha, **_: tf.where(x > 0, dy, alpha * dy),
    "EluGrad": lambda dy, y, **_: tf.where(y < 0, dy * (y + 1), dy),
    "SeluGrad": _selu_grad,
    "SoftplusGrad": lambda dy, x, **_: dy * tf.sigmoid(x),
    "SoftsignGrad": lambda dy, x, **_: dy / tf.square(1 + abs(x)),
    "SqrtGrad": lambda y, dy, **_: dy / (2 * y),
    "RsqrtGrad": lambda y, dy, **_: -0.5 * dy * y * y * y,
    "ReciprocalGrad": lambda y, dy, **_: -dy * y * y,
    "BiasAddGrad": _bias_add_grad,
    "StridedSliceGrad": _strided_slice_grad,
    "SpaceToBatchND": partial(_rearrange_blocks, tf.space_to_batch),
    "BatchToSpaceND": partial(_rearrange_blocks, tf.batch_to_space),
    "UnsortedSegmentSum": _segment_sum,
    "Conv2DBackpropInput": partial(patches.convolution_input_grad, patches.convolve),
    "Conv2DBackpropFilter": partial(patches.convolution_kernel_grad, patches.convolve),
    **patches.DEPTHWISE_CONVOLUTION,
    "AvgPoolGrad": _average_pool_grad,
    "MaxPoolGrad": _max_pool_grad,
    "SoftmaxCrossEntropyWithLogits": _cross_entropy,
    "SparseSoftmaxCrossEntropyWithLogits": _cross_entropy,
    "DivNoNan": lambda a, b, **_: _zero_unless(b != 0, a / b),
    "MulNoNan": lambda a, b, **_: _zero_unless(b != 0, a * b),
    "ShapeN": lambda *xs, out_type, **_: [tf.shape(x, out_type) for x in xs],
    "L2Loss": lambda x, **_: tf.reduce_sum(x * x) / 2,
    "All": partial(_reduce_booleans, tf.reduce_min),
    "Any": partial(_reduce_booleans, tf.reduce_max),
    "IsFinite": lambda x, **_: abs(x) < np.inf,
}
