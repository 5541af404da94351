"""Embeddings that fail on an id outside their vocabulary, for the copy that an export traces.

Keras counts a negative id from the end of the table, and a GPU reads zeros past that end.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook.graph.ids import assert_known_ids


def embeddings(model: keras.Model) -> list[keras.layers.Embedding]:
    return [x for x in _compat.sublayers(model) if isinstance(x, keras.layers.Embedding)]


def checking_copies(model: keras.Model) -> _compat.ShallowCopier:
    """Gives copies of the model and its layers, on the same weights, that check their ids."""
    copies = _compat.ShallowCopier()
    for layer in embeddings(model):
        check_ids(copies(layer))
    return copies


def check_ids(copy: keras.layers.Embedding) -> None:
    """Changes the layer, which must therefore not be the user's own."""
    kind = type(copy)
    if kind.call is keras.layers.Embedding.call:
        copy.call = partial(_look_up, copy, copy.call)
        copy.quantized_call = partial(_look_up, copy, copy.quantized_call)
    else:  # Its `call` may change the ids first, so the check goes in where that calls Keras's.
        copy.__class__ = type(kind.__name__, (kind, _Checked), {"__module__": kind.__module__})


class _Checked(keras.layers.Embedding):
    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return _look_up(self, super().call, inputs)


def _look_up(
    layer: keras.Layer, call: Callable[..., Any], inputs: tf.Tensor, **options: Any
) -> Any:
    if isinstance(inputs, tf.RaggedTensor | tf.SparseTensor):
        return call(inputs.with_values(assert_known_ids(layer, inputs.values)), **options)
    return call(assert_known_ids(layer, inputs), **options)
