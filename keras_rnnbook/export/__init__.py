"""Deployment to ONNX Runtime, LiteRT, a SavedModel or C. A file is verified before it is kept.

An exporter in `exporters` takes three steps:

1. It chooses a step function, with a reference and cases for it. Those come from `steps`,
   `streaming`, `generation` or `learning`.
2. It hands the step function alone to a back end: `onnx`, `litert`, `saved_model` or `c`. That
   writes the file, and returns a callable which runs it.
3. It verifies that callable against the reference, by `verifying`.
"""

from keras_rnnbook.export.c.exporter import to_c
from keras_rnnbook.export.exporters import to_litert, to_onnx, to_saved_model
from keras_rnnbook.export.learning import load_state
from keras_rnnbook.export.report import ExportError, Report

__all__ = ["ExportError", "Report", "load_state", "to_c", "to_litert", "to_onnx", "to_saved_model"]
