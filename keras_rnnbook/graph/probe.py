"""Holds a user's `stream_call` to the layer's own `call`, on numbers, before it is relied on."""

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook.engines import Context
from keras_rnnbook.graph.calls import substitute
from keras_rnnbook.graph.rules import LayerRule
from keras_rnnbook.ops import wide


def probe(rule: LayerRule) -> None:
    """Two chunks, of which the second begins with a step to skip, must give the whole."""
    call, random = rule.call, np.random.default_rng(0)
    steps = next(x for x in call.inputs if x.timed).shape[1] or 64
    shapes = {x: (2, *(n or steps for n in x.shape[1:])) for x in call.inputs}
    values = {x: tf.cast(random.uniform(0.1, 0.9, shape), x.dtype) for x, shape in shapes.items()}
    given = rule.inputs, {key: x for key, x in rule.options.items() if key != "mask"}
    state = [tf.zeros((2, size), wide(call.outputs[0].dtype)) for size in rule.sizes.values()]
    # A weight that starts at zero would hide whatever it multiplies.
    moved = [(w, w + random.uniform(0, 0.1, w.shape)) for w in rule.layer.trainable_weights]
    with keras.StatelessScope(moved):
        xs, options = substitute(given, values.__getitem__)
        whole = rule.layer(xs, **options)
        head, named = substitute(given, lambda x: values[x][:, :1] if x.timed else values[x])
        first, state = rule.stream_call(head, state, Context(), **named)
        skipping = Context(tf.constant([np.arange(steps) > 0] * 2))
        rest, _ = rule.stream_call(xs, state, skipping, **options)
    for y, *parts in zip(call.outputs, *map(keras.tree.flatten, (whole, first, rest)), strict=True):
        expected, before, after = (np.asarray(part, float) for part in parts)
        found = np.concatenate([before, after[:, 1:]], axis=1) if y.timed else after
        close = 1e-3 if tf.as_dtype(y.dtype).size >= 4 else 1e-1
        fits = found.shape == expected.shape and (y.timed or before.shape == found.shape)
        if not fits or not np.allclose(found, expected, close, close, True):
            raise ValueError(
                f"Expected `stream_call` of {call} to give what its `call` gives, step for step. "
                "On random inputs it does not. It must start from a state of zeros, and pass over "
                "the steps at which `context.mask` is False. A sequence that it returns needs an "
                "axis of features."
            )
