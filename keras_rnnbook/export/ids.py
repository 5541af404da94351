"""Embeddings that fail on an id outside their vocabulary, for the copy that an export traces.

Keras counts a negative id from the end of the table, and a GPU reads zeros past that end.
"""

from collections.abc import Callable
from functools import partial

import keras
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook.graph import Signals
from keras_rnnbook.graph.ids import assert_known_ids


def computes_ids(model: keras.Model, inputs: Signals) -> bool:
    """Return whether an embedding of the model reads anything but one of the model's inputs."""
    consumers = [consumer for signal in inputs for consumer in signal.consumers]
    reading_inputs = {
        id(x.layer if isinstance(x, keras.layers.TimeDistributed) else x) for x in consumers
    }
    return any(id(embedding) not in reading_inputs for embedding in embeddings(model))


def id_checking_copier(model: keras.Model) -> _compat.ShallowCopier:
    """Return a copier whose copies of the model and its layers check their ids.

    The copies share the model's weights.
    """
    copier = _compat.ShallowCopier()
    for embedding in embeddings(model):
        add_id_check(copier(embedding))
    return copier


def add_id_check(copy: keras.layers.Embedding) -> None:
    """Make an embedding check its ids. This changes the layer, so it must not be the user's."""
    layer_class = type(copy)
    if layer_class.call is keras.layers.Embedding.call:
        copy.call = partial(_look_up, copy, copy.call)
        copy.quantized_call = partial(_look_up, copy, copy.quantized_call)
    else:
        # The subclass may change the ids first, so the check goes where it calls Keras's `call`.
        bases = (layer_class, _IdCheckingEmbedding)
        copy.__class__ = type(layer_class.__name__, bases, {"__module__": layer_class.__module__})


class _IdCheckingEmbedding(keras.layers.Embedding):
    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return _look_up(self, super().call, inputs)


def embeddings(model: keras.Model) -> list[keras.layers.Embedding]:
    """Return the embedding layers within a model."""
    return [x for x in _compat.sublayers(model) if isinstance(x, keras.layers.Embedding)]


def _look_up(
    embedding: keras.Layer, call: Callable[..., tf.Tensor], inputs: tf.Tensor, **options: object
) -> tf.Tensor:
    """Check the ids, and hand them to the embedding's original `call`."""
    if isinstance(inputs, tf.RaggedTensor | tf.SparseTensor):
        ids = inputs.with_values(assert_known_ids(embedding, inputs.values))
    else:
        ids = assert_known_ids(embedding, inputs)
    return call(ids, **options)
