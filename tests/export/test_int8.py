import runpy
from pathlib import Path

import keras
import numpy as np
import onnx
import onnxruntime
from numpy.testing import assert_allclose
from onnxruntime.quantization import quantize_dynamic

import keras_rnnbook as rb

CLIENT = Path(__file__).parents[2] / "export/onnx_stream.py"


def test_a_quantised_lstm_is_smaller_and_streams_within_five_percent_of_keras(kit, tmp_path):
    layers = [rb.layers.MaskNaN(), rb.layers.LSTM(96, return_sequences=True)]
    model = rb.Sequential(
        [keras.Input((None, 3), name="x"), *layers, keras.layers.Dense(2, name="y")]
    )
    source, target = tmp_path / "float32.onnx", tmp_path / "int8.onnx"
    rb.export.to_onnx(model, source, streaming=True, verify=False)
    quantize_dynamic(source, target, ["LSTM", "MatMul", "Gather"], reduce_range=True)
    assert target.stat().st_size < source.stat().st_size / 2
    assert "DynamicQuantizeLSTM" in [node.op_type for node in onnx.load(target).graph.node]

    x = np.tile(kit.padded(), (1, 20, 1))
    # The client reads the `keras_rnnbook` entry, so that must have survived.
    stream = runpy.run_path(str(CLIENT))["OnnxStream"](onnxruntime.InferenceSession(target), len(x))
    y = np.hstack([stream({"x": chunk})["y"] for chunk in np.array_split(x, 50, axis=1)])
    expected = np.array(model(x))
    assert_allclose(y, expected, atol=0.05 * np.abs(expected).max(), equal_nan=False)
