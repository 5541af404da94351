"""Recurrent networks for Keras that train fast, keep learning on a stream, and deploy safely."""

from keras_rnnbook import _backend, cells, export, layers, models, testing  # noqa: F401 (_backend must come first)
from keras_rnnbook.conversion import convert
from keras_rnnbook.padding import batches, pad
from keras_rnnbook.streaming.stream import Stream
from keras_rnnbook.training.flow import gradient_flow
from keras_rnnbook.training.learner import OnlineLearner
from keras_rnnbook.training.marquardt import levenberg_marquardt
from keras_rnnbook.training.methods import BPTT, RTRL, SnAp1
from keras_rnnbook.training.model import Model, Sequential

__all__ = [
    "BPTT",
    "RTRL",
    "Model",
    "OnlineLearner",
    "Sequential",
    "SnAp1",
    "Stream",
    "batches",
    "cells",
    "convert",
    "export",
    "gradient_flow",
    "layers",
    "levenberg_marquardt",
    "models",
    "pad",
    "testing",
]
