"""A learner's state in the form that a file takes and gives: finite numbers with two axes."""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks
from keras_rnnbook.graph import NamedState
from keras_rnnbook.online.learning.step import LearnerStep

# JSON has neither NaN nor infinity, which the raw readings and the guard's range may be.
_INFINITY_CODE = 2.0**127
_NAN_CODE = 2.0**126
_MAY_BE_NONFINITE = ("inputs/", "targets/", "waiting/", "delayed/", "early_targets/")


class FileState:
    """Converts between the state of a learner's step and that of its file.

    Attributes:
        specs: The file's state tensors, by name.
        started: The name of one of them, which is 0 until the file has run and 1 afterwards.
        names: For each of the step's state tensors that holds anything, its name in the file.
    """

    def __init__(self, step: LearnerStep) -> None:
        self._step_specs = step.state
        self.started = _checks.unique_name("learner_started", step.model.state_specs)
        self.specs = {self.started: tf.TensorSpec((step.batch_size, 1))}
        self.names: dict[str, str] = {}
        for name, spec in step.state.items():
            size = spec.shape.num_elements()
            if not size:
                continue
            if name.startswith("hidden/"):  # as in a streaming file
                file_name = name.removeprefix("hidden/")
                shape = spec.shape
            else:
                file_name = f"learner_{name.replace('/', '_')}"
                shape = (1, size)
            self.names[name] = file_name = _checks.unique_name(file_name, self.specs)
            self.specs[file_name] = tf.TensorSpec(shape, _dtype_in_file(spec.dtype))

    def encode(self, state: Mapping[str, tf.Tensor]) -> NamedState:
        """Return the file's state for one of the step."""
        encoded = {self.started: tf.ones(self.specs[self.started].shape)}
        for name, file_name in self.names.items():
            spec = self.specs[file_name]
            x = tf.reshape(tf.cast(state[name], spec.dtype), spec.shape)
            encoded[file_name] = _encode_nonfinite(x) if self._is_encoded(name) else x
        return encoded

    def decode(self, file_state: Mapping[str, tf.Tensor]) -> NamedState:
        """Return the step's state for one of the file."""
        state = {}
        for name, spec in self._step_specs.items():
            if name not in self.names:
                state[name] = tf.zeros(spec.shape, spec.dtype)
                continue
            x = tf.convert_to_tensor(file_state[self.names[name]])
            x = _decode_nonfinite(x) if self._is_encoded(name) else x
            state[name] = tf.cast(tf.reshape(x, spec.shape), spec.dtype)
        return state

    def _is_encoded(self, name: str) -> bool:
        return name.startswith(_MAY_BE_NONFINITE) and self._step_specs[name].dtype.is_floating


def _dtype_in_file(dtype: tf.DType) -> tf.DType:
    if dtype.is_integer:
        return tf.int64
    return tf.float64 if dtype == tf.float64 else tf.float32


def _encode_nonfinite(x: tf.Tensor) -> tf.Tensor:
    clipped = tf.clip_by_value(x, -_INFINITY_CODE, _INFINITY_CODE)
    return tf.where(~tf.math.is_nan(x), clipped, _NAN_CODE)


def _decode_nonfinite(x: tf.Tensor) -> tf.Tensor:
    x = tf.where(abs(x) == _INFINITY_CODE, x * np.inf, x)
    return tf.where(x == _NAN_CODE, x * np.nan, x)
