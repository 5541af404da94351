"""From an endpoint to one ONNX file: native nodes, repairs to tf2onnx, and the writing."""

from keras_rnnbook.export.onnx.writing import to_onnx
