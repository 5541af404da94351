"""Training noise that is sampled beforehand, so that every pass over a time step sees the same."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook._types import Shape


@dataclass(frozen=True)
class NoiseSource:
    """One place in a model where training perturbs a tensor.

    Attributes:
        key: What tells this source from every other.
        sampler: Turns a tensor of ones into a noise sample of the same shape.
        shape: The shape of a noise sample, after its batch and time axes.
        dtype: The dtype of a noise sample.
        per_step: Whether each time step gets new noise. If not, a noise sample has no time axis
            and holds for a whole sequence.
    """

    key: Hashable
    sampler: Callable[[tf.Tensor], tf.Tensor] = field(compare=False)
    shape: Shape
    dtype: str
    per_step: bool = False

    def sample(self, batch_size: tf.Tensor, steps: tf.Tensor | int) -> tf.Tensor:
        """Return a new noise sample for a batch of sequences of `steps` time steps."""
        leading_shape = [batch_size, steps] if self.per_step else [batch_size]
        return self.sampler(tf.ones([*leading_shape, *self.shape], self.dtype))


NoiseSamples = Mapping[NoiseSource, tf.Tensor]


def dropout_source(
    layer: keras.Layer, key: Hashable, rate: float, width: int, per_step: bool = False
) -> NoiseSource | None:
    """Return a source of dropout masks that uses `layer.seed_generator`, or None at rate 0.

    `key` tells apart the sources of one layer.
    """
    if not rate:
        return None

    def sample_mask(ones: tf.Tensor) -> tf.Tensor:
        return keras.random.dropout(ones, rate, seed=layer.seed_generator)

    return NoiseSource((layer, key), sample_mask, (width,), layer.compute_dtype, per_step)


def sample_noise(
    sources: Iterable[NoiseSource], batch_size: tf.Tensor, steps: tf.Tensor | int
) -> NoiseSamples:
    """Return a new noise sample from each source."""
    return {source: source.sample(batch_size, steps) for source in sources}


def apply_dropout(x: tf.Tensor, source: NoiseSource | None, samples: NoiseSamples) -> tf.Tensor:
    """Multiply `x` by the source's noise sample, or return it as it is if there is none.

    `x` is one time step `(batch, n)`, or sequences `(batch, time, n)`.
    """
    if source is None or source not in samples:
        return x
    factor = tf.cast(samples[source], x.dtype)
    if factor.shape.rank < x.shape.rank:
        factor = factor[:, None]
    return x * factor


def make_random_key(seed: int | None) -> np.ndarray:
    """Return a key for stateless sampling. Without a seed it follows Keras's global seed."""
    generator = np.random if seed is None else np.random.RandomState(seed)
    return generator.randint(2**31, size=2)
