"""The attention of an `EncoderDecoder` over its source, and the plot of its weights."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks
from keras_rnnbook._types import Mask, Shape
from keras_rnnbook.ops import accumulation_dtype, masks

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@keras.saving.register_keras_serializable("keras_rnnbook.models")
class SourceAttention(keras.layers.Layer):
    """Global attention with the "general" score of Luong, Pham and Manning (2015).

    It takes the decoder's outputs `h`, `(batch, target time, units)`, and the encoder's outputs
    `m`, the memory. It returns `tanh(W [h; sum_s a_s m_s] + b)` and the alignments
    `a = softmax_s(h A m_s)`, `(batch, target time, source time)`, which are zero at padding.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.supports_masking = True

    def build(self, input_shape: Sequence[Shape]) -> None:
        units, memory_size = (shape[-1] for shape in input_shape)
        self.score_kernel = self.add_weight(shape=(units, memory_size), name="score_kernel")
        self.kernel = self.add_weight(shape=(units + memory_size, units), name="kernel")
        self.bias = self.add_weight(shape=(units,), initializer="zeros", name="bias")

    def call(
        self, inputs: Sequence[tf.Tensor], mask: Sequence[Mask] | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        decoded, memory = inputs
        is_valid = masks.materialize(mask[1] if mask else None, memory)
        query = keras.ops.matmul(decoded, self.score_kernel)
        scores = tf.matmul(query, memory, transpose_b=True)
        scores = tf.cast(scores, accumulation_dtype(scores.dtype))
        # A finite floor keeps the softmax of an empty source, and its gradient, free of NaN.
        weights = tf.nn.softmax(tf.where(is_valid[:, None], scores, scores.dtype.min))
        alignments = tf.cast(weights * tf.cast(is_valid[:, None], weights.dtype), memory.dtype)
        joined = tf.concat([decoded, tf.matmul(alignments, memory)], axis=2)
        return tf.tanh(keras.ops.matmul(joined, self.kernel) + self.bias), alignments

    def compute_mask(self, inputs: object, previous_mask: Sequence[Mask] | None) -> list[Mask]:
        return [previous_mask[0] if previous_mask else None] * 2

    def compute_output_shape(self, input_shape: Sequence[Shape]) -> tuple[Shape, Shape]:
        decoded, memory = input_shape
        return tuple(decoded), (*decoded[:2], memory[1])


def plot_alignment(
    alignment: np.ndarray,
    source_labels: Sequence[object] | None,
    target_labels: Sequence[object] | None,
) -> "Figure":
    """Return a picture of one alignment, `(target time, source time)`, which has no padding."""
    target_steps, source_steps = alignment.shape
    for name, labels, steps in [
        ("source_labels", source_labels, source_steps),
        ("target_labels", target_labels, target_steps),
    ]:
        if labels is not None and len(labels) != steps:
            raise ValueError(
                f"Expected {steps} `{name}`, one for each time step that is not padding, an end "
                f"token included. Received {len(labels)}."
            )
    figure, axes = _checks.import_pyplot().subplots(layout="constrained")
    image = axes.imshow(alignment, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    figure.colorbar(image, label="Attention weight")
    axes.set(xlabel="Source", ylabel="Target")
    for axis, labels in (axes.xaxis, source_labels), (axes.yaxis, target_labels):
        if labels is None:
            axis.get_major_locator().set_params(integer=True)
        else:
            # Matplotlib would read text between dollar signs as a formula.
            axis.set_ticks(range(len(labels)), list(map(str, labels)), parse_math=False)
    return figure
