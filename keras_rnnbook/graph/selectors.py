"""How one token is taken from logits: the likeliest, or a sample."""

import math
from collections.abc import Callable
from numbers import Real
from typing import NamedTuple, Self, TypeAlias

import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks
from keras_rnnbook.ops import make_random_key

# The uniform noise stays above zero, so that its logarithm is finite.
_SMALLEST_UNIFORM = 1e-30
_ALL_TOKENS = tf.int32.max

# A token selector takes logits `(batch, ids)` and the position, and returns int32 ids `(batch,)`.
TokenSelector: TypeAlias = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


def select_greedily(logits: tf.Tensor, position: tf.Tensor) -> tf.Tensor:
    """Return the likeliest token of each batch element."""
    return tf.argmax(logits, 1, tf.int32)


class Sampling(NamedTuple):
    """The settings of sampling. They are tensors, so that a new value needs no new trace."""

    temperature: tf.Tensor
    top_k: tf.Tensor
    top_p: tf.Tensor
    key: tf.Tensor

    @classmethod
    def read(
        cls, temperature: float | None, top_k: int | None, top_p: float | None, seed: int | None
    ) -> Self | None:
        """Return the user's settings as arrays, or None if they do not ask for sampling."""
        if temperature is None and top_k is None and top_p is None:
            return None
        temperature = 1.0 if temperature is None else temperature
        top_p = 1.0 if top_p is None else top_p
        if not (isinstance(temperature, Real) and 0 < temperature < math.inf):
            raise ValueError(f"Expected a positive temperature. Received: {temperature=}")
        if not (isinstance(top_p, Real) and 0 < top_p <= 1):
            raise ValueError(f"Expected `top_p` to lie in (0, 1]. Received: {top_p=}")
        top_k = min(_checks.optional_integer("top_k", top_k) or _ALL_TOKENS, _ALL_TOKENS)
        return cls(
            np.float32(temperature), np.int32(top_k), np.float32(top_p), make_random_key(seed)
        )

    @classmethod
    def specs(cls) -> Self:
        """Return the dtype and the shape of each setting."""
        number = tf.TensorSpec((), tf.float32)
        return cls(number, tf.TensorSpec((), tf.int32), number, tf.TensorSpec((2,), tf.int64))

    def select(self, logits: tf.Tensor, position: tf.Tensor) -> tf.Tensor:
        """Return a sample for each batch element, by the Gumbel-max trick."""
        # Sorting a large vocabulary is slow, so it is done only if a setting needs it.
        is_limited = (self.top_k < logits.shape[-1]) | (self.top_p < 1)
        allowed = tf.cond(is_limited, lambda: self._keep_likeliest(logits), lambda: logits)
        key = tf.random.fold_in(self.key, position)
        uniform = tf.random.stateless_uniform(
            tf.shape(logits), key, _SMALLEST_UNIFORM, 1, logits.dtype
        )
        gumbel_noise = -tf.math.log(-tf.math.log(uniform))
        noisy = allowed + tf.cast(self.temperature, logits.dtype) * gumbel_noise
        return select_greedily(noisy, position)

    def _keep_likeliest(self, logits: tf.Tensor) -> tf.Tensor:
        """Rule out all but the `top_k` tokens, and then all but the fewest that hold `top_p`."""
        values, ids = tf.math.top_k(logits, tf.minimum(self.top_k, logits.shape[-1]))
        chances = tf.nn.softmax(values / tf.cast(self.temperature, logits.dtype))
        chance_before = tf.cumsum(chances, axis=1, exclusive=True)
        ruled_out = tf.constant(-math.inf, logits.dtype)
        values = tf.where(chance_before > tf.cast(self.top_p, logits.dtype), ruled_out, values)
        elements = tf.broadcast_to(tf.range(tf.shape(ids)[0])[:, None], tf.shape(ids))
        positions = tf.stack([elements, ids], axis=2)
        kept = tf.tensor_scatter_nd_update(tf.fill(tf.shape(logits), ruled_out), positions, values)
        return tf.ensure_shape(kept, logits.shape)
