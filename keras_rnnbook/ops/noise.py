"""Training noise as data, so that every pass over a step sees the same draw."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import keras
import tensorflow as tf


@dataclass(frozen=True, eq=False)
class Noise:
    """One place where training perturbs a tensor.

    Attributes:
        sample: Takes a tensor of ones and returns a draw of the same shape.
        shape: The draw's shape after the batch and time axes.
        per_step: Whether the draw has a time axis. If not, it holds for a whole sequence.
    """

    sample: Callable[[tf.Tensor], tf.Tensor]
    shape: tuple[int, ...]
    dtype: str
    per_step: bool = False

    def draw(self, batch: tf.Tensor, steps: tf.Tensor | int) -> tf.Tensor:
        leading = [batch, steps] if self.per_step else [batch]
        return self.sample(tf.ones([*leading, *self.shape], self.dtype))


Draws = Mapping[Noise, tf.Tensor]


def dropout(
    rate: float, width: int, dtype: str, seed: keras.random.SeedGenerator, per_step: bool = False
) -> Noise | None:
    if not rate:
        return None
    return Noise(
        lambda ones: keras.random.dropout(ones, rate, seed=seed), (width,), dtype, per_step
    )


def draw(noises: Iterable[Noise], batch: tf.Tensor, steps: tf.Tensor | int) -> Draws:
    return {noise: noise.draw(batch, steps) for noise in noises}


def drop(x: tf.Tensor, noise: Noise | None, draws: Draws) -> tf.Tensor:
    """Scales `x`, a step or a batch-major sequence, by the noise's draw if there is one."""
    if noise is None or noise not in draws:
        return x
    factor = tf.cast(draws[noise], x.dtype)
    return x * (factor[:, None] if factor.shape.rank < x.shape.rank else factor)
