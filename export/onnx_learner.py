"""Runs an exported learner, with only onnxruntime and NumPy, and keeps its state in a file.

python onnx_learner.py learner.onnx state.npz inputs.npy targets.npy predictions.npy

In a program:

    learner = OnnxLearner("learner.onnx", "state.npz")
    forecast = learner.learn({"sensors": x, "target": y})["forecast"]
    learner.save()

A power cut leaves the old state or the new one. The state holds the weights, so one that another
export wrote is refused.
"""

import hashlib
import json
import os
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reads it on import.

import numpy as np
import onnxruntime

onnxruntime.disable_telemetry_events()  # Your program may have imported it first.


class OnnxLearner:
    """Goes on from `state_path` if that exists, and otherwise from where the export was made."""

    def __init__(self, model_path: str, state_path: str) -> None:
        model, self.path = Path(model_path).read_bytes(), Path(state_path)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # A step's operations are too small to share out.
        self.session = onnxruntime.InferenceSession(model, options)
        self.digest = hashlib.sha256(model).hexdigest()
        metadata = json.loads(self.session.get_modelmeta().custom_metadata_map["keras_rnnbook"])
        self.pieces = metadata["state"]
        if not any(p["name"].startswith("learner_started") for p in self.pieces):
            raise ValueError("Expected a file that learns. Export an `OnlineLearner`.")
        self.state = {p["input"]: np.zeros((p["rows"], p["size"]), p["dtype"]) for p in self.pieces}
        self.inputs = {
            x.name: x.type.removeprefix("tensor(").strip(")").replace("float", "float32")
            for x in self.session.get_inputs()
            if x.name not in self.state
        }
        self.outputs = [y.name for y in self.session.get_outputs()]
        if self.path.exists():
            with np.load(self.path) as saved:
                # The state holds the weights, so an old one would silently undo a new export.
                if saved["model_sha256"] != self.digest:
                    raise ValueError(
                        f"Expected '{state_path}' to be a state of '{model_path}', but another "
                        "file wrote it. Move it away to start from the new export."
                    )
                self.state = {name: saved[name] for name in self.state}

    def learn(self, chunk: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """From inputs and targets `(rows, time, ...)` to the predictions before each update."""
        if set(chunk) != set(self.inputs):
            raise ValueError(f"Expected {list(self.inputs)}. Received: {list(chunk)}")
        feed = {name: np.asarray(chunk[name], dtype) for name, dtype in self.inputs.items()}
        results = dict(zip(self.outputs, self.session.run(None, feed | self.state), strict=True))
        self.state = {p["input"]: results.pop(p["output"]) for p in self.pieces}
        return results

    def save(self) -> None:
        """A kill or a power cut leaves the old state or the new one, whole."""
        with open(draft := f"{self.path}.part", "wb") as file:
            np.savez(file, model_sha256=self.digest, **self.state)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, self.path)


def main(model: str, state: str, inputs: str, targets: str, predictions: str) -> None:
    learner = OnnxLearner(model, state)
    results = learner.learn(dict(zip(learner.inputs, map(np.load, (inputs, targets)), strict=True)))
    np.save(predictions, results[learner.outputs[0]])
    learner.save()


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 6 else sys.exit(__doc__)
