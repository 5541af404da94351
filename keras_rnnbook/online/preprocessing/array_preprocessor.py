"""Runs a `Preprocessor` on the arrays of a single stream, and keeps its state."""

from collections.abc import Mapping
from functools import lru_cache

import numpy as np
import tensorflow as tf

from keras_rnnbook import _compat
from keras_rnnbook.online.component import Component, stored_array
from keras_rnnbook.online.named_state import from_names, to_names
from keras_rnnbook.online.preprocessing.preprocessor import (
    Preprocessed,
    Preprocessor,
    PreprocessorState,
)
from keras_rnnbook.ops import flatten, map_tensors

_BLOCK_STEPS = 16  # XLA compiles for one length, so a chunk is cut or padded to this one.
_CACHED_TRACES = 64


class ArrayPreprocessor(Component):
    """A preprocessor for one stream, whose state is stored with its owner's."""

    def __init__(self, preprocessor: Preprocessor) -> None:
        guard = preprocessor.guard
        if isinstance(guard.codes, list):  # The options are the key of a cache.
            guard = guard._replace(codes=tuple(guard.codes))
        self.preprocessor = preprocessor._replace(guard=guard)
        self._state = flatten(preprocessor.initial_state(1))

    def __call__(self, x: np.ndarray, expected: np.ndarray | None = None) -> Preprocessed:
        """Advance over some time steps, and return arrays of shape `(time, channels)`.

        Args:
            x: `(time, channels)`, with NaN for a missing reading.
            expected: `(time,)`, True where an outlier is to be accepted at once.
        """
        run = _trace(self.preprocessor)
        blocks = []
        for start in range(0, len(x), _BLOCK_STEPS):
            length = min(len(x) - start, _BLOCK_STEPS)
            block = np.zeros((1, _BLOCK_STEPS, x.shape[1]))
            block[0, :length] = x[start : start + length]
            block_expected = np.zeros((1, _BLOCK_STEPS), bool)
            if expected is not None:
                block_expected[0, :length] = expected[start : start + length]
            results = run(*self._state, block, np.array(length, np.int32), block_expected)
            count = len(self._state)
            self._state = results[:count]
            blocks.append([y.numpy()[0, :length] for y in results[count:]])
        return Preprocessed(*map(np.concatenate, zip(*blocks, strict=True)))

    def arrays(self) -> dict[str, np.ndarray]:
        keys = to_names(self.preprocessor.initial_state(1))
        return {key: np.array(x) for key, x in zip(keys, self._state, strict=True)}

    def restore(self, arrays: Mapping[str, np.ndarray], prefix: str = "") -> None:
        initial = self.preprocessor.initial_state(1)
        restored = {
            key: stored_array(arrays, prefix + key).astype(x.dtype).reshape(x.shape)
            for key, x in to_names(initial).items()
        }
        self._state = flatten(from_names(initial, restored))


@lru_cache(_CACHED_TRACES)
def _trace(preprocessor: Preprocessor) -> _compat.FlatFunction:
    """Compile one block. It reads no variable, so forecasters of one shape share it."""

    def run(
        state: PreprocessorState, x: tf.Tensor, length: tf.Tensor, expected: tf.Tensor
    ) -> tuple[PreprocessorState, Preprocessed]:
        return preprocessor(state, x, tf.ones_like(expected), length, expected)

    specs = [
        map_tensors(lambda x: tf.TensorSpec(x.shape, x.dtype), preprocessor.initial_state(1)),
        tf.TensorSpec((1, _BLOCK_STEPS, preprocessor.channels), tf.float64),
        tf.TensorSpec((), tf.int32),
        tf.TensorSpec((1, _BLOCK_STEPS), tf.bool),
    ]
    return _compat.trace_flat(run, specs, xla=_compat.xla_is_supported())
