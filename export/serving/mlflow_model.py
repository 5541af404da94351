"""Packs an exported ONNX file for MLflow's scoring server.

python mlflow_model.py model.onnx folder
"""

import os
import sys

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reads it on import.

import mlflow.onnx
import onnx
from mlflow.models import ModelSignature
from mlflow.types import Schema, TensorSpec


def tensor_spec(value: onnx.ValueInfoProto) -> TensorSpec:
    tensor = value.type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    return TensorSpec(dtype, [axis.dim_value or -1 for axis in tensor.shape.dim], value.name)


def main(path: str, folder: str) -> None:
    model = onnx.load(path)
    mlflow.onnx.save_model(
        model,
        folder,
        # JSON has no dtypes, so the server reads them here.
        signature=ModelSignature(Schema(list(map(tensor_spec, model.graph.input)))),
        pip_requirements=["onnx", "onnxruntime", "pandas"],
        onnx_execution_providers=["CPUExecutionProvider"],
        save_as_external_data=False,
    )


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 3 else sys.exit(__doc__)
