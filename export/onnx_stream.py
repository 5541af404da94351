"""Runs a streaming ONNX export, with only onnxruntime and NumPy.

python onnx_stream.py model.onnx inputs.npy outputs.npy [steps in a chunk; by default the fewest]
"""

import json
import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reads it on import.

import numpy as np
import onnxruntime

onnxruntime.disable_telemetry_events()  # Your program may have imported it first.


class OnnxStream:
    """One stream for each row of the batch. Several streams may share a session."""

    def __init__(self, session: onnxruntime.InferenceSession, batch: int) -> None:
        self.session = session
        metadata = json.loads(session.get_modelmeta().custom_metadata_map["keras_rnnbook"])
        self.pieces, self.hop = metadata["state"], metadata.get("hop", 1)
        if not self.pieces:
            raise ValueError("Expected a file with state. Export it with `streaming=True`.")
        self.state = {
            p["input"]: np.zeros((p.get("rows", batch), p["size"]), p["dtype"]) for p in self.pieces
        }
        self.inputs = [x.name for x in session.get_inputs() if x.name not in self.state]
        self.outputs = [y.name for y in session.get_outputs()]

    def __call__(self, chunk: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """From inputs `(batch, time, ...)` to outputs, both by name."""
        results = dict(zip(self.outputs, self.session.run(None, chunk | self.state), strict=True))
        self.state = {p["input"]: results.pop(p["output"]) for p in self.pieces}
        return results


def main(model: str, source: str, target: str, steps: str | None = None) -> None:
    x = np.load(source)
    stream = OnnxStream(onnxruntime.InferenceSession(model), len(x))
    fixed = stream.session.get_inputs()[0].shape[1]
    size = int(steps or (fixed if isinstance(fixed, int) else stream.hop))
    chunks = np.split(x, range(size, x.shape[1], size), axis=1)
    outputs = [stream({stream.inputs[0]: chunk})[stream.outputs[0]] for chunk in chunks]
    np.save(target, np.concatenate(outputs, axis=1) if outputs[0].ndim > 2 else outputs[-1])


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) in (4, 5) else sys.exit(__doc__)
