"""Makes an id outside its vocabulary an error. XLA would clamp it, and Keras wraps a negative."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _compat, verification
from keras_rnnbook._types import Config
from keras_rnnbook.engines import current_policy
from keras_rnnbook.graph.calls import unwrap
from keras_rnnbook.ops.assertions import with_assertion

# Ids of any other dtype are cast before they are compared, as a vocabulary's size may not fit.
_COMPARABLE_DTYPES = (tf.int32, tf.int64, tf.float32, tf.float64)


def embedding_of(operation: object) -> keras.layers.Embedding | None:
    """Return the plain embedding in which an operation looks up its ids, if there is one."""
    layer = unwrap(operation)
    if not isinstance(layer, keras.layers.Embedding) or _checks.overrides_call(layer):
        return None
    # A reversible embedding may be given vectors in the place of ids.
    return None if "reverse" in _compat.call_parameters(layer) else layer


def looks_up_its_inputs(layer: keras.Layer) -> bool:
    """Return whether a layer is an embedding whose inputs are its ids.

    A subclass may shift or clip its inputs first, so it is run on ids at the edges of its range.
    """
    if not isinstance(layer, keras.layers.Embedding):
        return False
    if not _checks.overrides_call(layer):
        return True

    def try_lookup(token: int) -> np.ndarray | None:
        try:
            with verification.sandbox(layer):
                return np.asarray(layer(tf.constant([[token]])))
        except Exception:
            return None

    def has_the_stock_range() -> bool:
        last = try_lookup(layer.input_dim - 1)
        negative = try_lookup(-1)
        if last is None:
            return False
        if negative is not None and not np.array_equal(negative, last):
            return False
        return try_lookup(layer.input_dim) is None

    return layer.built and verification.run_isolated(has_the_stock_range)


def assert_known_ids(
    embedding: keras.layers.Embedding, x: tf.Tensor, column: int | None = None
) -> tf.Tensor:
    """Return `x` once its ids, or those in one column, are known to lie in the vocabulary.

    Run eagerly, this raises `ValueError`. In a trace it adds an assertion, which XLA ignores.
    """
    ids = x if column is None else x[..., column]
    expected = (
        f"Expected the ids for {_checks.describe(embedding)} to lie in [0, {embedding.input_dim})."
    )
    if tf.executing_eagerly():
        unknown = tf.boolean_mask(tf.reshape(ids, [-1]), ~_are_known(embedding, ids))
        if len(unknown):
            raise ValueError(f"{expected} Received {unknown[0].numpy()}.")
        return x
    all_known = tf.reduce_all(_are_known(embedding, ids))
    checked = with_assertion(all_known, x, expected, current_policy().portable)
    return _compat.set_mask(checked, _compat.get_mask(x))


def call_embedding(layer: keras.Layer, args: tuple[Any, ...], kwargs: Config) -> tf.Tensor:
    """Call an embedding, and check its ids. XLA cannot raise, so there an unknown id gives NaN."""
    embedding = embedding_of(layer)
    ids = args[0] if args else kwargs.pop("inputs")
    if not isinstance(ids, tf.Tensor):
        return layer(ids, *args[1:], **kwargs)
    if not _compat.inside_xla():
        return layer(assert_known_ids(embedding, ids), *args[1:], **kwargs)
    y = layer(ids, *args[1:], **kwargs)
    known = tf.reshape(_are_known(embedding, ids), tf.shape(ids))[..., None]
    return _compat.set_mask(tf.where(known, y, float("nan")), _compat.get_mask(y))


def _are_known(embedding: keras.layers.Embedding, ids: tf.Tensor) -> tf.Tensor:
    """Return one flag for each id, flattened, that says whether it lies in the vocabulary."""
    ids = tf.reshape(ids, [-1])
    if ids.dtype not in _COMPARABLE_DTYPES:
        ids = tf.cast(ids, tf.float32)
    return (ids >= 0) & (ids < embedding.input_dim)
