"""No public constructor passes over an argument that it does not know."""

import inspect

import keras
import pytest
from reference.public import PUBLIC

import keras_rnnbook as rb

CLASSES = {
    name: item
    for name, item in PUBLIC.items()
    if inspect.isclass(item) and not issubclass(item, Exception)
}
# A value for each name that a constructor requires.
REQUIRED = {
    "cell": lambda: rb.cells.GRUCell(2),
    "cells": lambda: [rb.cells.GRUCell(2)],
    "layers": lambda: [rb.layers.GRU(2)],
    **dict.fromkeys(["layer", "encoder", "decoder"], lambda: rb.layers.GRU(2)),
}
FURTHER = {
    "keras_rnnbook.models.EncoderDecoder": {"source_features": 1, "target_features": 1},
    "keras_rnnbook.models.SequenceClassifier": {"features": 1},
    "keras_rnnbook.models.SequenceTagger": {"features": 1},
}


@pytest.mark.parametrize("name", CLASSES)
def test_an_unknown_argument_is_an_error(name):
    parameters = list(inspect.signature(CLASSES[name].__init__).parameters.values())[1:]
    required = [p.name for p in parameters if p.default is p.empty and "VAR" not in p.kind.name]
    given = {key: REQUIRED.get(key, lambda: 2)() for key in required} | FURTHER.get(name, {})
    with pytest.raises((TypeError, ValueError), match=r"misspelt|takes no arguments"):
        CLASSES[name](**given, misspelt=1)


def test_a_graph_model_refuses_what_keras_would_drop():
    class Own(rb.Model):
        def __init__(self, **kwargs):
            super().__init__(x, y, **kwargs)

    x = keras.Input((None, 1))
    y = rb.layers.GRU(2)(x)
    for make in Own, lambda **kwargs: rb.Model(x, y, **kwargs):
        assert make(name="known", trainable=True, dtype="float32").name == "known"
        with pytest.raises(ValueError, match="misspelt"):
            make(misspelt=1)
        with pytest.raises(ValueError, match="dtype='float64'"):
            make(dtype="float64")
