"""A series of counts looks like one of token ids, and so is padded with 0, which is a reading."""

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, verification
from keras_rnnbook._types import Data
from keras_rnnbook.graph.calls import Graph, Signal
from keras_rnnbook.layers.masking import MaskNaN

_READ_IDS = ("CategoryEncoding", "Embedding", "IntegerLookup", "OneHot")


def is_like_ids(x: Data) -> bool:
    """Whether it has one integer for each step."""
    if isinstance(x, np.ndarray):
        return x.ndim == 2 and x.dtype.kind in "biu"
    return isinstance(x, tf.Tensor) and x.shape.rank == 2 and not x.dtype.is_floating


def refuse_counts(graph: Graph, inputs: Data) -> None:
    """Refuses such data for an input of readings, whose padding must be NaN."""
    if isinstance(inputs, dict) and set(graph.input_names) <= set(inputs):
        inputs = [inputs[name] for name in graph.input_names]
    for signal, x in zip(graph.inputs, keras.tree.flatten(inputs), strict=False):
        if is_like_ids(x) and signal.is_sequence and (masker := _masker_of(graph, signal)):
            raise ValueError(
                f"Expected floats for input '{signal.name}', as {_checks.describe(masker)} takes "
                "only NaN for padding. Received one integer for each step, which `rb.pad` and "
                "`rb.batches` take for token ids, and pad with 0. Cast each sequence to float "
                "before it is padded."
            )


def _masker_of(graph: Graph, signal: Signal) -> keras.Layer | None:
    reached = {signal} if tf.as_dtype(signal.dtype).is_floating else set()
    for call in graph.calls:
        parts = verification.layers_of(call.operation) or [call.operation]
        if reached.isdisjoint(call.inputs) or any(type(x).__name__ in _READ_IDS for x in parts):
            continue
        if masker := next((x for x in parts if isinstance(x, MaskNaN)), None):
            return masker
        reached.update(call.outputs)
    return None
