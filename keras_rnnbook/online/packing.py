"""A model as the bytes of a `.keras` file, which a learner's own file holds."""

import tempfile
from pathlib import Path

import keras
import numpy as np

from keras_rnnbook import _checks, _files
from keras_rnnbook._types import Config


def packed(model: keras.Model) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        model.save(file := Path(folder, "model.keras"))
        return np.fromfile(file, np.uint8)


def unpacked(
    data: np.ndarray, path: _files.PathLike, custom_objects: Config | None, safe_mode: bool
) -> keras.Model:
    """From bytes that were stored at `path`."""
    safe_mode = bool(_checks.choice("safe_mode", safe_mode, (False, True)))
    with tempfile.TemporaryDirectory() as folder:
        data.tofile(file := Path(folder, "model.keras"))
        _files.check_inflation(file, f"the model in '{path}'")
        return keras.saving.load_model(file, custom_objects, safe_mode=safe_mode)
