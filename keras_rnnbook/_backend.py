"""Stops the import, with one clear error, under another Keras back end."""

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
