"""Refuses a series of integer readings, such as counts, for a model that masks by NaN.

Such a series looks like token ids, so it is padded with 0, which the model would take for data.
"""

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, verification
from keras_rnnbook._types import Data
from keras_rnnbook.graph.calls import Signal
from keras_rnnbook.graph.flat_graph import Graph
from keras_rnnbook.layers.masking import MaskNaN

_CLASSES_THAT_READ_IDS = ("CategoryEncoding", "Embedding", "IntegerLookup", "OneHot")


def looks_like_ids(x: Data) -> bool:
    """Return whether an array or a tensor has one integer for each time step."""
    if isinstance(x, np.ndarray):
        return x.ndim == 2 and x.dtype.kind in "biu"
    return isinstance(x, tf.Tensor) and x.shape.rank == 2 and not x.dtype.is_floating


def refuse_integer_readings(graph: Graph, inputs: Data) -> None:
    """Raise `ValueError` if data that looks like ids is given for an input that masks by NaN."""
    if isinstance(inputs, dict) and set(graph.input_names) <= set(inputs):
        inputs = [inputs[name] for name in graph.input_names]
    for signal, x in zip(graph.inputs, keras.tree.flatten(inputs), strict=False):
        if not (looks_like_ids(x) and signal.is_sequence):
            continue
        layer = _find_mask_nan(graph, signal)
        if layer:
            raise ValueError(
                f"Expected floats for input '{signal.name}', as {_checks.describe(layer)} takes "
                "only NaN for padding. Received one integer for each step, which `rb.pad` and "
                "`rb.batches` take for token ids, and pad with 0. Cast each sequence to float "
                "before it is padded."
            )


def _find_mask_nan(graph: Graph, signal: Signal) -> MaskNaN | None:
    """Return the first `MaskNaN` that a float input reaches without being read as ids."""
    if not tf.as_dtype(signal.dtype).is_floating:
        return None
    reached = {signal}
    for call in graph.calls:
        if reached.isdisjoint(call.inputs):
            continue
        operations = verification.layers_of(call.operation) or [call.operation]
        if any(type(operation).__name__ in _CLASSES_THAT_READ_IDS for operation in operations):
            continue
        for operation in operations:
            if isinstance(operation, MaskNaN):
                return operation
        reached.update(call.outputs)
    return None
