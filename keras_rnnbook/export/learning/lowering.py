"""Gradient operations, which ONNX lacks, in terms of those that it has. All shapes are known."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def standard_operations() -> AbstractContextManager[None]:
    """In it a trace gets these in the place of TensorFlow's own."""
    return _compat.substitute_operations(_LOWERED)


def _known(x: tf.Tensor) -> np.ndarray:
    # Only the inference of shapes sees through some of the ways in which a shape is computed.
    value = tf.get_static_value(x)
    if value is None and (shape := tf.fill(x, 0).shape).is_fully_defined():
        value = np.array(shape, x.dtype.as_numpy_dtype)
    if value is None:
        raise ValueError(f"a gradient needs '{x.name}', which varies from call to call")
    return value


def _moved(move: Callable[[np.ndarray], tf.Tensor], x: tf.Tensor) -> tf.Tensor:
    """What only moves values about, between zeros, is tried on their numbers and is a gather."""
    numbers = np.arange(1.0, 1 + x.shape.num_elements()).reshape(x.shape)
    places = _compat.call_eagerly(lambda: move(numbers)).numpy().astype("i4")
    return tf.gather(_after_zero(tf.reshape(x, [-1]), 0), places)


def _strided_slice_grad(*inputs: tf.Tensor, **flags: Any) -> tf.Tensor:
    given = dict(zip(("shape", "begin", "end", "strides"), map(_known, inputs[:4]), strict=True))
    given |= {name: value for name, value in flags.items() if name.endswith("_mask")}
    return _moved(lambda d: tf.raw_ops.StridedSliceGrad(dy=d, **given), inputs[4])


def _in_blocks(move: Any, x: tf.Tensor, *sizes: tf.Tensor, **_: Any) -> tf.Tensor:
    """Around a dilated convolution. tf2onnx would take them out, and mislead its gradient."""
    known = list(map(_known, sizes))
    return _moved(lambda numbers: move(numbers, *known), x)


def _after_zero(x: tf.Tensor, axis: int) -> tf.Tensor:
    return tf.pad(x, [[int(i == axis), 0] for i in range(x.shape.rank)])


def _segment_sum(data: tf.Tensor, ids: tf.Tensor, count: tf.Tensor, **_: Any) -> tf.Tensor:
    ids, rest = tf.reshape(tf.cast(ids, count.dtype), [-1]), data.shape[ids.shape.rank :]
    chosen = tf.cast(ids[None] == tf.range(count)[:, None], data.dtype)
    return tf.reshape(chosen @ tf.reshape(data, [-1, rest.num_elements()]), [count, *rest])


def _patches(
    x: tf.Tensor, size: Any, strides: Any, padding: bytes, dilations: Any = None, **_: Any
) -> tf.Tensor:
    """`(batch, height, width, window, channels)`, with zeros for padding."""
    rows, height, width, channels = x.shape
    numbers = np.arange(1.0, 1 + height * width).reshape(1, height, width, 1)
    given = numbers, [1, *size, 1], strides, dilations or [1] * 4, padding.decode()
    places = _compat.call_eagerly(lambda: tf.image.extract_patches(*given)).numpy()[0].astype("i4")
    return tf.gather(_after_zero(tf.reshape(x, [rows, -1, channels]), 1), places, axis=1)


def _pulled(forward: Callable[[tf.Tensor], tf.Tensor], x: tf.Tensor, d: tf.Tensor) -> tf.Tensor:
    return tf.convert_to_tensor(tf.gradients(tf.reshape(forward(x), d.shape), x, d)[0])


def _convolved(x: tf.Tensor, kernel: tf.Tensor, depthwise: bool, **options: Any) -> tf.Tensor:
    patches = _patches(x, kernel.shape[:2], **options)
    if depthwise:
        return tf.reduce_sum(
            tf.expand_dims(patches, -1) * tf.reshape(kernel, [-1, *kernel.shape[2:]]), 3
        )
    kernel = tf.reshape(kernel, [-1, kernel.shape[3]])
    return tf.reshape(patches, [-1, kernel.shape[0]]) @ kernel


def _by_input(
    depthwise: bool, shape: tf.Tensor, kernel: tf.Tensor, d: tf.Tensor, **options: Any
) -> tf.Tensor:
    forward = partial(_convolved, kernel=kernel, depthwise=depthwise, **options)
    return _pulled(forward, tf.zeros(_known(shape), d.dtype), d)


def _by_kernel(
    depthwise: bool, x: tf.Tensor, shape: tf.Tensor, d: tf.Tensor, **options: Any
) -> tf.Tensor:
    forward = partial(_convolved, x, depthwise=depthwise, **options)
    return _pulled(forward, tf.zeros(_known(shape), d.dtype), d)


def _average_pool_grad(shape: tf.Tensor, d: tf.Tensor, ksize: Any, **options: Any) -> tf.Tensor:
    def sums(x: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(_patches(x, ksize[1:3], **options), 3)

    ones = tf.ones(_known(shape), d.dtype)
    return _pulled(sums, ones, d / sums(ones))


def _max_pool_grad(
    x: tf.Tensor, y: tf.Tensor, d: tf.Tensor, ksize: Any, **options: Any
) -> tf.Tensor:
    def patches(x: tf.Tensor) -> tf.Tensor:
        return _patches(x, ksize[1:3], **options)

    largest = patches(tf.ones_like(x)) * tf.cast(patches(x) == y[:, :, :, None], x.dtype)
    first = largest * tf.cast(tf.cumsum(largest, 3) == 1, x.dtype)
    return _pulled(patches, x, first * d[:, :, :, None])


def _cross_entropy(logits: tf.Tensor, labels: tf.Tensor, **_: Any) -> tuple[tf.Tensor, tf.Tensor]:
    """The loss and its gradient. As under XLA, a class out of range gives NaN."""
    if labels.dtype.is_integer:
        labels = tf.one_hot(labels, logits.shape[1], dtype=logits.dtype)
        labels /= tf.reduce_sum(labels, 1, keepdims=True)
    logarithms = tf.nn.log_softmax(logits)
    return -tf.reduce_sum(labels * logarithms, 1), tf.exp(logarithms) - labels


def _flags(reduce: Any, x: tf.Tensor, axes: tf.Tensor, keep_dims: bool, **_: Any) -> tf.Tensor:
    """In fewer nodes than tf2onnx takes."""
    numbers = reduce(tf.cast(x, tf.int32), axes, keep_dims)
    if x.shape.is_fully_defined() and numbers.shape.num_elements() == x.shape.num_elements():
        return tf.reshape(x, numbers.shape)
    return numbers > 0


def _passed(where: tf.Tensor, d: tf.Tensor) -> tf.Tensor:
    return tf.where(where, d, 0)


_LOWERED: dict[str, Callable[..., Any]] = {
    "TanhGrad": lambda y, d, **_: d * (1 - y * y),
    "SigmoidGrad": lambda y, d, **_: d * y * (1 - y),
    "ReluGrad": lambda d, x, **_: _passed(x > 0, d),
    "Relu6Grad": lambda d, x, **_: _passed((x > 0) & (x < 6), d),
    "LeakyReluGrad": lambda d, x, alpha, **_: tf.where(x > 0, d, alpha * d),
    "EluGrad": lambda d, y, **_: tf.where(y < 0, d * (y + 1), d),
    "SeluGrad": lambda d, y, **_: d * tf.where(y < 0, y + _SELU_SCALE * _SELU_ALPHA, _SELU_SCALE),
    "SoftplusGrad": lambda d, x, **_: d * tf.sigmoid(x),
    "SoftsignGrad": lambda d, x, **_: d / tf.square(1 + abs(x)),
    "SqrtGrad": lambda y, d, **_: d / (2 * y),
    "RsqrtGrad": lambda y, d, **_: -0.5 * d * y * y * y,
    "ReciprocalGrad": lambda y, d, **_: -d * y * y,
    "BiasAddGrad": lambda d, **_: tf.reduce_sum(d, list(range(d.shape.rank - 1))),
    "StridedSliceGrad": _strided_slice_grad,
    "SpaceToBatchND": partial(_in_blocks, tf.space_to_batch),
    "BatchToSpaceND": partial(_in_blocks, tf.batch_to_space),
    "UnsortedSegmentSum": _segment_sum,
    "Conv2DBackpropInput": partial(_by_input, False),
    "Conv2DBackpropFilter": partial(_by_kernel, False),
    "DepthwiseConv2dNativeBackpropInput": partial(_by_input, True),
    "DepthwiseConv2dNativeBackpropFilter": partial(_by_kernel, True),
    "AvgPoolGrad": _average_pool_grad,
    "MaxPoolGrad": _max_pool_grad,
    "SoftmaxCrossEntropyWithLogits": _cross_entropy,
    "SparseSoftmaxCrossEntropyWithLogits": _cross_entropy,
    "DivNoNan": lambda a, b, **_: _passed(b != 0, a / b),
    "MulNoNan": lambda a, b, **_: _passed(b != 0, a * b),
    "ShapeN": lambda *xs, out_type, **_: [tf.shape(x, out_type) for x in xs],
    "L2Loss": lambda x, **_: tf.reduce_sum(x * x) / 2,
    "All": partial(_flags, tf.reduce_min),
    "Any": partial(_flags, tf.reduce_max),
    "IsFinite": lambda x, **_: abs(x) < np.inf,
}
