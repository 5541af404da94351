"""Files in int8: the products with weights are integer, and all else stays in float32.

| File | Job |
|---|---|
| `scheme.py` | The arithmetic: int8 weights, from float ones and the statistics of their inputs |
| `streams.py` | The samples as batches for the calibration, and as one long stream |
| `calibration.py` | Runs a float file on those, and gathers the statistics |
| `convolutions.py` | Makes each convolution a matrix product, while the model is traced |
| `onnx_graph.py`, `litert_graph.py` | Rewrite the float file of each format |
| `litert_file.py` | Reads, edits and writes a `.tflite` file |
| `checks.py` | Checks the arguments before, and verifies the file afterwards |
"""

from keras_rnnbook.export.quantization.checks import check_quantize, choose_verifier
from keras_rnnbook.export.quantization.litert_graph import write_int8_litert
from keras_rnnbook.export.quantization.onnx_graph import convert_to_int8_onnx
