"""Runs a SavedModel's `step` signature, with only TensorFlow and NumPy.

python saved_model_stream.py folder inputs.npy outputs.npy [steps in a chunk; by default all]
"""

import sys
from typing import Any

import numpy as np
import tensorflow as tf


class SavedModelStream:
    """One stream for each row of the batch. Several streams may share a loaded model."""

    def __init__(self, model: Any, batch: int) -> None:
        if "step" not in model.signatures:
            raise ValueError("Expected the export of a causal model, which has a `step` signature.")
        self.model, self.step = model, model.signatures["step"]
        self.state = model.signatures["initial_state"](batch_size=tf.constant(batch))
        self.inputs = [x for x in self.step.structured_input_signature[1] if x not in self.state]

    def __call__(self, chunk: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """From inputs `(batch, time, ...)` to outputs, both by name."""
        results = self.step(**{name: tf.constant(x) for name, x in chunk.items()}, **self.state)
        self.state = {name: results.pop(f"next_{name}") for name in self.state}
        return {name: y.numpy() for name, y in results.items()}


def main(folder: str, source: str, target: str, steps: str | None = None) -> None:
    x = np.load(source)
    stream = SavedModelStream(tf.saved_model.load(folder), len(x))
    size = int(steps or x.shape[1])
    chunks = np.split(x, range(size, x.shape[1], size), axis=1)
    outputs = [stream({stream.inputs[0]: chunk}).popitem()[1] for chunk in chunks]
    np.save(target, np.concatenate(outputs, axis=1) if outputs[0].ndim > 2 else outputs[-1])


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) in (4, 5) else sys.exit(__doc__)
