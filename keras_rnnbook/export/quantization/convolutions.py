"""Makes each convolution a matrix product with its windows, while the model is traced.

The runtimes' integer convolutions take one scale for a whole chunk. In a product each window has
its own. Only products are quantised, so a convolution that is left alone stays in float32.
"""

from collections.abc import Sequence
from itertools import product
from typing import Any

import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Tensors
from keras_rnnbook.export.convolutions import pad_same
from keras_rnnbook.graph import Chunk, NamedState, StepWrapper
from keras_rnnbook.layers.log_mel import UNQUANTIZED_SCOPE

_SPATIAL_AXES = (1, 2)


class ConvolutionsAsProducts(StepWrapper):
    """Traces a step function with matrix products for its ungrouped 1D and 2D convolutions."""

    def __call__(
        self, weights: Sequence[tf.Tensor], state: NamedState, chunk: Chunk
    ) -> tuple[NamedState, Tensors]:
        # TensorFlow runs a 1D convolution as a 2D one.
        with _compat.substitute_operations({"Conv2D": _convolve}):
            return self.wrapped(weights, state, chunk)


def _convolve(x: tf.Tensor, kernel: tf.Tensor, **attributes: Any) -> tf.Tensor:
    strides, dilations = attributes["strides"], attributes["dilations"]
    padding = attributes["padding"].decode()
    is_plain = attributes["data_format"] == b"NHWC" and padding != "EXPLICIT"
    is_ungrouped = kernel.shape.is_fully_defined() and x.shape[-1] == kernel.shape[2]
    if not (is_plain and is_ungrouped) or UNQUANTIZED_SCOPE in tf.get_current_name_scope():
        attributes.pop("T")
        return tf.raw_ops.Conv2D(input=x, filter=kernel, **attributes)

    # For each spatial axis: how far the last tap lies from the first, and the slice of each tap.
    reaches = [(kernel.shape[axis - 1] - 1) * dilations[axis] for axis in _SPATIAL_AXES]
    taps = [
        [slice(i, i - reach or None, strides[axis]) for i in range(0, reach + 1, dilations[axis])]
        for axis, reach in zip(_SPATIAL_AXES, reaches, strict=True)
    ]
    if padding == "SAME":
        x = pad_same(x, reaches, strides[1:-1])
    windows = tf.concat([x[:, rows, columns] for rows, columns in product(*taps)], axis=-1)
    return tf.matmul(windows, tf.reshape(kernel, (-1, kernel.shape[-1])))
