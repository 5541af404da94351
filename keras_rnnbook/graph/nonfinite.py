"""Finds the time steps whose inputs hold a NaN or an infinity that no mask hides."""

import numpy as np
import tensorflow as tf

from keras_rnnbook.graph.batch import Batch
from keras_rnnbook.graph.calls import Signal
from keras_rnnbook.graph.causal import CausalModel
from keras_rnnbook.graph.timing import Timing
from keras_rnnbook.layers.masking import MaskNaN


def nonfinite_steps(model: CausalModel, batch: Batch) -> tf.Tensor:
    """Return `(batch, input time steps)`, True at each such step that the model would read."""
    valid = model.clock.unfold(batch.step_mask, Timing())
    model_masks = model.input_masking.masks_of_batch(batch)
    is_harmless = tf.ones_like(valid)
    for signal, x, model_mask in zip(model.graph.inputs, batch.inputs, model_masks, strict=True):
        if not x.dtype.is_floating:
            continue
        x = model.clock.unfold(x, signal.timing) if signal.is_sequence else x[:, :1]
        is_allowed = tf.reduce_all(tf.math.is_finite(x), _feature_axes(x))
        is_allowed |= _is_masked_by_every_consumer(signal, x)
        is_allowed = signal.timing.at_input_rate(is_allowed)
        is_harmless &= is_allowed if model_mask is None else is_allowed | ~model_mask
    return valid & ~is_harmless


def _is_masked_by_every_consumer(signal: Signal, x: tf.Tensor) -> tf.Tensor | bool:
    """Return where a NaN or an infinity is the padding of each layer that reads this input."""
    # Older versions of Keras put the mask's own operations into the graph.
    layers = [op for op in signal.consumers if type(op).__name__ not in ("Isnan", "NotEqual")]
    if layers and all(isinstance(layer, MaskNaN) for layer in layers):
        return tf.reduce_any(tf.math.is_nan(x), _feature_axes(x))
    mask_values = {getattr(layer, "mask_value", None) for layer in layers}
    if mask_values in ({np.inf}, {-np.inf}):
        return tf.reduce_all(x == mask_values.pop(), _feature_axes(x))
    return False


def _feature_axes(x: tf.Tensor) -> list[int]:
    return list(range(2, x.shape.rank))
