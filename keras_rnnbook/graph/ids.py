"""Ids outside a vocabulary are errors. XLA would clamp them, and Keras wraps a negative one."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _compat, verification
from keras_rnnbook._types import Config
from keras_rnnbook.engines import current_policy
from keras_rnnbook.layers.time_distributed import is_time_distributed
from keras_rnnbook.ops.assertions import with_assertion


def embedding_of(operation: Any) -> keras.layers.Embedding | None:
    """The stock embedding that a call looks its ids up in."""
    layer = operation.layer if is_time_distributed(operation) else operation
    plain = isinstance(layer, keras.layers.Embedding) and not _checks.overrides_call(layer)
    return layer if plain and "reverse" not in _compat.call_parameters(layer) else None


def looks_up(layer: keras.Layer) -> bool:
    """Whether it is an embedding whose inputs are its ids. A subclass may shift or clip them."""
    if not isinstance(layer, keras.layers.Embedding):
        return False
    if not _checks.overrides_call(layer):
        return True

    def result(number: int) -> np.ndarray | None:
        try:
            with verification.sandbox(layer):
                return np.asarray(layer(tf.constant([[number]])))
        except Exception:
            return None

    def wraps() -> bool:
        last, negative = result(layer.input_dim - 1), result(-1)
        alike = last is not None and (negative is None or np.array_equal(negative, last))
        return alike and result(layer.input_dim) is None

    return layer.built and verification.run_isolated(wraps)


def assert_known_ids(
    embedding: keras.layers.Embedding, x: tf.Tensor, column: int | None = None
) -> tf.Tensor:
    """`x`, once its ids have passed. XLA cannot raise, so there whole numbers pass unchecked."""
    expected, ids = _expectation(embedding), x if column is None else x[..., column]
    if tf.executing_eagerly():
        if len(wrong := tf.boolean_mask(tf.reshape(ids, [-1]), ~_known(embedding, ids))):
            raise ValueError(f"{expected} Received {wrong[0].numpy()}.")
        return x
    holds = tf.reduce_all(_known(embedding, ids))
    passed = with_assertion(holds, x, expected, current_policy().portable)
    return _compat.set_mask(passed, _compat.get_mask(x))


def checked_lookup(layer: keras.Layer, args: tuple[Any, ...], kwargs: Config) -> tf.Tensor:
    """Calls an embedding. Inside XLA an unknown id gives NaN."""
    embedding = embedding_of(layer)
    ids = args[0] if args else kwargs.pop("inputs")
    if not isinstance(ids, tf.Tensor):
        return layer(ids, *args[1:], **kwargs)
    if not _compat.inside_xla():
        return layer(assert_known_ids(embedding, ids), *args[1:], **kwargs)
    y = layer(ids, *args[1:], **kwargs)
    known = tf.reshape(_known(embedding, ids), tf.shape(ids))[..., None]
    return _compat.set_mask(tf.where(known, y, float("nan")), _compat.get_mask(y))


def _known(embedding: keras.layers.Embedding, ids: tf.Tensor) -> tf.Tensor:
    ids = tf.reshape(ids, [-1])
    ids = (
        ids
        if ids.dtype in (tf.int32, tf.int64, tf.float32, tf.float64)
        else tf.cast(ids, "float32")
    )
    return (ids >= 0) & (ids < embedding.input_dim)


def _expectation(embedding: keras.layers.Embedding) -> str:
    return (
        f"Expected the ids for {_checks.describe(embedding)} to lie in [0, {embedding.input_dim})."
    )
