"""Training noise as data, so that every pass over a step sees the same draw."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook._types import Shape


@dataclass(frozen=True)
class NoiseSource:
    """One place where training perturbs a tensor."""

    place: Hashable  # tells it from every other
    sampler: Callable[[tf.Tensor], tf.Tensor] = field(compare=False)  # from ones to a draw
    shape: Shape  # of a draw, after the batch and time axes
    dtype: str
    per_step: bool = False  # If not, a draw has no time axis and holds for a whole sequence.

    def sample(self, batch: tf.Tensor, steps: tf.Tensor | int) -> tf.Tensor:
        leading = [batch, steps] if self.per_step else [batch]
        return self.sampler(tf.ones([*leading, *self.shape], self.dtype))


NoiseSamples = Mapping[NoiseSource, tf.Tensor]


def dropout_source(
    layer: keras.Layer, place: Hashable, rate: float, width: int, per_step: bool = False
) -> NoiseSource | None:
    """Dropout at one of a layer's places, drawn by the layer's `seed_generator`."""

    def sample(ones: tf.Tensor) -> tf.Tensor:
        return keras.random.dropout(ones, rate, seed=layer.seed_generator)

    return (
        NoiseSource((layer, place), sample, (width,), layer.compute_dtype, per_step)
        if rate
        else None
    )


def make_random_key(seed: int | None) -> np.ndarray:
    """For stateless sampling. Without a seed it follows `keras.utils.set_random_seed`."""
    return (np.random if seed is None else np.random.RandomState(seed)).randint(2**31, size=2)


def sample_noise(
    noises: Iterable[NoiseSource], batch: tf.Tensor, steps: tf.Tensor | int
) -> NoiseSamples:
    return {noise: noise.sample(batch, steps) for noise in noises}


def apply_dropout(x: tf.Tensor, noise: NoiseSource | None, draws: NoiseSamples) -> tf.Tensor:
    """Scales `x`, a step or a batch-major sequence, by the noise's draw if there is one."""
    if noise is None or noise not in draws:
        return x
    factor = tf.cast(draws[noise], x.dtype)
    return x * (factor[:, None] if factor.shape.rank < x.shape.rank else factor)
