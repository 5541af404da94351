"""Recurrent networks for Keras that train fast, keep learning on a stream, and deploy safely."""

from keras_rnnbook import _backend, cells, ctc, export, layers, models, testing  # noqa: F401 (_backend must come first)
from keras_rnnbook.conversion import convert
from keras_rnnbook.gradients import BPTT, RTRL, SnAp1
from keras_rnnbook.graph import Stream
from keras_rnnbook.layers.streamable import Streamable
from keras_rnnbook.online.forecaster import OnlineForecaster
from keras_rnnbook.online.learner import OnlineLearner
from keras_rnnbook.padding import batches, pad
from keras_rnnbook.sysid.marquardt import levenberg_marquardt
from keras_rnnbook.training import Model, Sequential, gradient_flow

__version__ = "0.3.0"

__all__ = [
    "BPTT",
    "RTRL",
    "Model",
    "OnlineForecaster",
    "OnlineLearner",
    "Sequential",
    "SnAp1",
    "Stream",
    "Streamable",
    "batches",
    "cells",
    "convert",
    "ctc",
    "export",
    "gradient_flow",
    "layers",
    "levenberg_marquardt",
    "models",
    "pad",
    "testing",
]
