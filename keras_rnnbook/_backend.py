"""Loads Keras, and stops with one clear error under another back end."""

import os
import sys
from pathlib import Path

# The command owns its process and its output. TensorFlow reads this setting as it loads, which is
# before the command's own code runs.
if Path(sys.argv[0] if sys.argv else "").stem == "rnnbook-export":
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")

_ADVICE = (
    "keras-rnnbook needs Keras's TensorFlow back end, but Keras is set to {}. "
    "Set the environment variable KERAS_BACKEND=tensorflow before importing Keras."
)

try:
    import keras
except ModuleNotFoundError as error:
    if error.name not in ("jax", "torch", "openvino"):
        raise
    raise ImportError(_ADVICE.format(f"one that needs '{error.name}'")) from None

if keras.backend.backend() != "tensorflow":
    raise ImportError(_ADVICE.format(f"'{keras.backend.backend()}'"))
