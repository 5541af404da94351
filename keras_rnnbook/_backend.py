"""Loads Keras, and stops with one clear error under another back end."""

import re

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
