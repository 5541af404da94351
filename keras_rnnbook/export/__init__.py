"""Deployment to ONNX Runtime, LiteRT or a SavedModel. Every file is verified before it is kept."""

from keras_rnnbook.export.learning import load_state
from keras_rnnbook.export.litert import to_litert
from keras_rnnbook.export.onnx import to_onnx
from keras_rnnbook.export.report import ExportError, Report
from keras_rnnbook.export.saved_model import to_saved_model

__all__ = ["ExportError", "Report", "load_state", "to_litert", "to_onnx", "to_saved_model"]
