"""Seeded data, random weights and comparisons."""

from itertools import pairwise

import keras
import numpy as np

# Right padding, left padding, holes, nothing but padding, and none. The last step is always unused.
MASK = np.array(
    [
        [1, 1, 1, 1, 0, 0, 0],
        [0, 0, 0, 1, 1, 1, 0],
        [0, 1, 0, 0, 1, 1, 0],
        [0, 0, 0, 0, 0, 0, 0],
        [1, 1, 1, 1, 1, 1, 0],
    ],
    bool,
)


def normal(*shape, seed=0, dtype="float64"):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def hide(x, mask=MASK):
    """`x` with NaN at the masked steps."""
    return np.where(mask[..., None], x, np.nan).astype(x.dtype)


def randomise(layer, features=None, seed=0, scale=0.5):
    """Builds the layer if given a width, and makes all its trainable weights random."""
    if features:
        layer(keras.Input((None, features), dtype=layer.variable_dtype))
    random = np.random.default_rng(seed)
    for weight in layer.trainable_weights:
        weight.assign(random.uniform(-scale, scale, weight.shape))
    return layer


def assert_close(actual, expected, tolerance=1e-5):
    """Compares arrays, or structures of them, in shape and value. NaN equals nothing."""
    actual, expected = keras.tree.flatten(actual), keras.tree.flatten(expected)
    for a, e in zip(actual, expected, strict=True):
        a, e = np.asarray(a).astype("float64"), np.asarray(e).astype("float64")
        assert a.shape == e.shape
        np.testing.assert_allclose(a, e, tolerance, tolerance, equal_nan=False)


def in_chunks(stream, x, cuts, mask=None):
    """Feeds a stream the arrays `x` cut before the given steps, and lists what it returns."""
    edges = [0, *cuts, None]
    spans = [np.s_[:, start:stop] for start, stop in pairwise(edges)]
    return [
        stream(keras.tree.map_structure(lambda a, s=s: a[s], x), None if mask is None else mask[s])
        for s in spans
    ]


def streamed(stream, x, cuts, mask=None):
    """The same, joined along time."""
    parts = in_chunks(stream, x, cuts, mask)
    return keras.tree.map_structure(lambda *y: np.concatenate(y, 1), *parts)
