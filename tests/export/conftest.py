"""Helpers for the export tests, which get them through the fixture `kit`."""

from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest

import keras_rnnbook as rb


def randomised(model):
    random = np.random.default_rng(1)
    model.set_weights([random.uniform(-0.6, 0.6, w.shape) for w in model.weights])
    return model


def padded(features=3):
    """Return sequences that are whole, padded on the right, on the left with a hole, and empty."""
    x = np.random.default_rng(2).normal(size=(4, 11, features)).astype("float32")
    x[1, 6:] = x[2, :3] = x[2, 7] = x[3] = np.nan
    return x


def operators(path):
    def walk(graph):
        for node in graph.node:
            assert node.domain == ""
            yield node.op_type
            for attribute in node.attribute:
                yield from walk(attribute.g)

    return list(walk(onnx.load(path).graph))


def run(path, **inputs):
    session = onnxruntime.InferenceSession(path)
    names = [y.name for y in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def unverified_onnx(model, path, **options):
    """Export in half the time, for a test that compares the file with Keras by itself."""
    return rb.export.to_onnx(model, path, verify=False, **options)


@pytest.fixture(scope="session")
def kit():
    return SimpleNamespace(
        randomised=randomised,
        padded=padded,
        operators=operators,
        run=run,
        unverified_onnx=unverified_onnx,
    )
