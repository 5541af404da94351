"""The ONNX back end: native nodes, the conversion with its repairs to tf2onnx, and the writing."""

from keras_rnnbook.export.onnx.writing import (
    DEFAULT_OPSET,
    OPSETS,
    OnnxModel,
    convert_step,
    open_session,
    save_onnx,
)
