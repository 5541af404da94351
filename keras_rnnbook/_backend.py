"""Imports Keras, and stops with one clear error if its back end is not TensorFlow."""

import re

_ADVICE = (
    "keras-rnnbook needs Keras's TensorFlow back end, but Keras is set to '{}'. "
    "Set the environment variable KERAS_BACKEND=tensorflow before importing Keras."
)

try:
    import keras
except ImportError as error:
    # Keras itself fails first if the other back end is not installed.
    other_backend = re.search(r"\b(jax|torch|openvino|mlx)\b", str(error))
    if other_backend is None:
        raise
    raise ImportError(_ADVICE.format(other_backend[0])) from None

if keras.backend.backend() != "tensorflow":
    raise ImportError(_ADVICE.format(keras.backend.backend()))
