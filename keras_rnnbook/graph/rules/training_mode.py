"""The rules for per-step layers that do other work in training: noise and batch normalization."""

from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Shape, State
from keras_rnnbook.engines import Context
from keras_rnnbook.graph.calls import Call, unwrap
from keras_rnnbook.graph.masking.per_step import batch_normalize_valid_steps
from keras_rnnbook.graph.rules.base import StreamRule
from keras_rnnbook.layers.streamable import StreamResult
from keras_rnnbook.ops import NoiseSource, apply_dropout, masks


class NoiseRule(StreamRule):
    """Streams a dropout or noise layer. Its noise is sampled beforehand, so that a step is pure."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        layer = unwrap(call.operation)
        (output,) = call.outputs
        is_sequence = bool(call.aligned_with)
        is_shared_over_time = is_sequence and _shares_noise_over_time(call)
        self._is_additive = isinstance(layer, keras.layers.GaussianNoise)

        def sample(ones: tf.Tensor) -> tf.Tensor:
            # On its neutral input, the layer gives just the noise.
            neutral = tf.zeros_like(ones) if self._is_additive else ones
            if is_shared_over_time:
                return tf.squeeze(layer(neutral[:, None], training=True), 1)
            return layer(neutral, training=True)

        shape = output.shape[2:] if is_sequence else output.shape[1:]
        per_step = is_sequence and not is_shared_over_time
        self.noises = [NoiseSource(call, sample, shape, output.dtype, per_step)]

    def stream_call(
        self, xs: Any, state: State, context: Context, /, **options: Any
    ) -> StreamResult:
        (source,) = self.noises
        if source not in context.noise_samples:
            return super().stream_call(xs, state, context, **options)
        clean, _ = super().stream_call(xs, state, replace(context, training=False), **options)
        (x,) = keras.tree.flatten(clean)
        if self._is_additive:
            y = x + context.noise_samples[source]
        else:
            y = apply_dropout(x, source, context.noise_samples)
        return _compat.set_mask(y, _compat.get_mask(x)), state

    def _is_per_step(self) -> bool:
        return True


class NormalizationRule(StreamRule):
    """Streams `BatchNormalization`. In training it takes the statistics of the valid steps."""

    def updates_statistics(self, model_training: bool) -> bool:
        """Return whether the layer takes batch statistics, and so moves its running ones."""
        return self.training(model_training) and self.operation.trainable

    def stream_call(
        self, xs: Any, state: State, context: Context, /, **options: Any
    ) -> StreamResult:
        if not self.updates_statistics(context.training) or context.mask is None:
            return super().stream_call(xs, state, context, **options)
        x = xs[0] if xs else options["inputs"]
        input_mask = options.get("mask")
        if input_mask is None:
            input_mask = _compat.get_mask(x)
        valid = masks.intersect(context.mask, input_mask)
        y = batch_normalize_valid_steps(self.operation, x, valid)
        return _compat.set_mask(tf.identity(y), input_mask), state

    def _is_per_step(self) -> bool:
        return True


def _shares_noise_over_time(call: Call) -> bool:
    """Return whether a noise layer applies one sample to all time steps of a sequence."""
    if isinstance(call.operation, keras.layers.SpatialDropout1D):
        return True
    noise_shape: Shape = getattr(unwrap(call.operation), "noise_shape", None) or ()
    return len(noise_shape) == len(call.outputs[0].shape) and noise_shape[1] == 1
