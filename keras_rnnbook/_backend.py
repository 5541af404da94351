"""Loads Keras, and stops with one clear error under another back end."""

import os
import re
import sys
from pathlib import Path

# The command owns its process and its output. TensorFlow reads this setting as it loads, which is
# before the command's own code runs.
if Path(sys.argv[0] if sys.argv else "").stem == "rnnbook-export":
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")

_ADVICE = (
    "keras-rnnbook needs Keras's TensorFlow back end, but Keras is set to '{}'. "
    "Set the environment variable KERAS_BACKEND=tensorflow before importing Keras."
)

try:
    import keras
except ImportError as error:
    # Keras itself fails first if the other back end is not installed.
    if not (other := re.search(r"\b(jax|torch|openvino|mlx)\b", str(error))):
        raise
    raise ImportError(_ADVICE.format(other[0])) from None

if keras.backend.backend() != "tensorflow":
    raise ImportError(_ADVICE.format(keras.backend.backend()))
