"""What stands at the steps that a model masks itself.

`Masking` and `MaskNaN` leave zeros. A later logarithm, say, then puts NaN into the gradient, though
no one reads those steps. For such a model they leave values that it takes.
"""

from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat, trials
from keras_rnnbook._types import Arrays
from keras_rnnbook.graph import Graph, padding_value, vocabulary
from keras_rnnbook.layers import MaskNaN
from keras_rnnbook.ops import masks

_STEPS = 4


def fill_masked_steps(model: keras.Model) -> None:
    """Changes nothing unless zeros spoil the gradient, and other values spoil no output."""
    if not _compat.graph_of(model):
        return
    graph = Graph(model, "Training")
    readers = [(i, layer) for i, x in enumerate(graph.inputs) for layer in x.readers]
    maskers = [(i, x) for i, x in readers if type(x) in (MaskNaN, keras.layers.Masking)]

    def run(xs: Arrays) -> tuple[Arrays, bool]:
        """The outputs, and whether their gradient is finite."""
        x = keras.tree.pack_sequence_as(graph.input_structure, list(map(tf.constant, xs)))
        with trials.sandbox(model), tf.GradientTape() as tape:
            ys = keras.tree.flatten(_compat.of_any_length(model)(x, training=False))
            valid = [masks.select(_compat.get_mask(y), y) for y in ys if y.dtype.is_floating]
        gradients = tape.gradient(valid, model.trainable_weights, unconnected_gradients="zero")
        return trials.arrays(ys), all(np.isfinite(tf.convert_to_tensor(g)).all() for g in gradients)

    def settle(domain: int) -> bool:
        generator = np.random.default_rng(0)
        shapes = [[n or 2 for n in x.spec(x.shape[0], _STEPS).shape] for x in graph.inputs]
        pairs = zip(graph.inputs, shapes, strict=True)
        xs = [trials.made_up(s, x.dtype, domain, generator, vocabulary(x)) for x, s in pairs]
        padded = [x.copy() for x in xs]
        for i, _ in maskers:
            padded[i][:, 1] = padding_value(graph.inputs[i])
        expected, sound = run(padded)
        if sound or not run(xs)[1]:
            return sound
        for i, layer in maskers:
            layer.call = partial(_filled_call, layer, xs[i][0, 0])
        found, sound = run(padded)
        if not (sound and trials.agree(found, expected, trials.tolerance(model))):
            for _, layer in maskers:
                vars(layer).pop("call", None)
        return True

    for domain in range(len(trials.DOMAINS)) if maskers else ():
        try:
            if trials.isolated(partial(settle, domain)):
                return
        except Exception:  # The model does not take these values.
            continue


def _filled_call(layer: keras.Layer, filler: np.ndarray, inputs: tf.Tensor, **given: Any) -> Any:
    y = type(layer).call(layer, inputs, **given)
    mask = layer.compute_mask(inputs, given.get("mask"))
    return _compat.set_mask(masks.select(mask, y, tf.cast(filler, y.dtype)), mask)
