"""Finds out which inputs a model takes, also where it is a subclass without a graph."""

from contextlib import suppress
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook._types import Arrays, Data, Nested
from keras_rnnbook.graph import Graph, Signal, Signals, read_array, tracing


class ModelInputs(NamedTuple):
    """A model's inputs.

    Attributes:
        structure: How the model's `call` nests them.
        signals: Each of them, flat.
        graph: The model's graph if it declares its inputs with `keras.Input`, and otherwise None.
    """

    structure: Nested[tf.TensorSpec]
    signals: Signals
    graph: Graph | None = None

    def read_samples(self, samples: Data) -> Arrays:
        """Return the user's samples as one array for each input.

        Raises:
            ValueError: If they do not fit the inputs, or are empty.
        """
        flat = self.graph.flatten_inputs(samples) if self.graph else keras.tree.flatten(samples)
        return list(map(_read_sample, self.signals, flat))


def find_model_inputs(model: keras.Model, samples: Data) -> ModelInputs:
    """Return a model's inputs, from its graph, from the user's samples or from its first call.

    Raises:
        ValueError: If there is none of the three.
    """
    if _compat.graph_of(model):
        graph = Graph(model, "Export")
        return ModelInputs(graph.input_structure, graph.inputs, graph)
    if samples is not None:
        arrays = keras.tree.map_structure(np.asarray, samples)
        specs = keras.tree.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), arrays)
        return _guess_from_specs(model, specs)
    built_shapes = _compat.built_shapes(model)
    if not built_shapes:
        raise ValueError(
            f"Expected to know the inputs of model '{model.name}', which has never been called. "
            "Pass `samples=`, or start it with `keras.Input(...)`."
        )
    with suppress(tracing.UntraceableError):
        return _read_from_trace(model)
    has_embedding = any(isinstance(x, keras.layers.Embedding) for x in _compat.sublayers(model))

    def guess_spec(shape: tuple[int | None, ...]) -> tf.TensorSpec:
        holds_ids = has_embedding and len(shape) == 2
        return tf.TensorSpec(shape, "int32" if holds_ids else "float32")

    return _guess_from_specs(model, keras.tree.map_shape_structure(guess_spec, built_shapes[0]))


def _read_from_trace(model: keras.Model) -> ModelInputs:
    """Trace a subclass, since its graph shows which inputs are ids and which are sequences."""
    signals = Graph(model, "Export").inputs
    specs = tracing.built_inputs(model)
    for signal, spec in zip(signals, keras.tree.flatten(specs), strict=True):
        signal.shape = tuple(spec.shape)
        if "int" not in signal.dtype:
            signal.dtype = model.variable_dtype
    return ModelInputs(specs, signals)


def _guess_from_specs(model: keras.Model, specs: Nested[tf.TensorSpec]) -> ModelInputs:
    """Take integers for the ids of the model's embeddings, and floats for any other layer's."""
    layers = _compat.sublayers(model)
    signals = []
    for name, spec in zip(tracing.input_names(specs), keras.tree.flatten(specs), strict=True):
        holds_ids = spec.dtype.is_integer
        consumers = [x for x in layers if isinstance(x, keras.layers.Embedding) == holds_ids]
        dtype = model.variable_dtype if spec.dtype.is_floating else spec.dtype.name
        is_sequence = spec.shape.rank > 2 or (holds_ids and spec.shape.rank == 2)
        signals.append(Signal(name, (None, *spec.shape[1:]), dtype, is_sequence, consumers))
    return ModelInputs(specs, signals)


def _read_sample(signal: Signal, sample: Data) -> np.ndarray:
    description = f"samples for input '{signal.name}'"
    array = read_array(sample, description, tuple(signal.spec(None, None).shape), signal.dtype)
    if not array.size:
        raise ValueError(f"Expected some {description}. Received shape {array.shape}.")
    return array
