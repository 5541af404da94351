"""Runs a causal model on a stream, chunk by chunk."""

import threading
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _files
from keras_rnnbook.ops import masks, modes
from keras_rnnbook.ops.tensors import Tensors
from keras_rnnbook.streaming import chunks
from keras_rnnbook.streaming.form import Form

# Streams of one model share its layers, which must not be traced by two threads at once.
_TRACING = threading.Lock()


class Stream:
    """Carries a causal model's state from call to call, so that chunks equal the whole.

    Each row of the batch is a stream of its own. The first chunk fixes their number, until a
    full `reset`. The model's current weights are used, and the model itself holds no state.

    >>> model = rb.Sequential([keras.Input((None, 3)), rb.layers.GRU(4, return_sequences=True)])
    >>> stream, x = rb.Stream(model), np.ones((2, 5, 3))
    >>> parts = [stream(x[:, :2]), stream(x[:, 2:])]
    >>> np.allclose(np.concatenate(parts, axis=1), model(x), atol=1e-6)
    True
    """

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        self._form = Form(model, "Streaming")
        self._form.require_one_phase("A stream")
        self._functions: dict[bool, Any] = {}
        self._batch: int | None = None
        self._state: Tensors = []

    def __call__(self, chunk: Any, mask: Any = None) -> Any:
        """Advances over `chunk`, `(batch, time, ...)`, and returns its outputs as NumPy arrays.

        `mask`, `(batch, time)`, is False at steps to skip. On an error the state stays as it was.
        """
        inputs, mask = chunks.read_finite_chunk(self._form, chunk, mask, self._batch)
        outputs, self._state = self._run(inputs, mask)
        self._batch = len(mask)
        return self._form.graph.pack_outputs(outputs)

    @property
    def state(self) -> dict[str, np.ndarray]:
        """A copy of the state, `{name: (batch, size)}`; empty before the first chunk.

        Assign such a mapping to continue from it.
        """
        return {name: np.array(x) for name, x in zip(self._form.state, self._state, strict=False)}

    @state.setter
    def state(self, state: Mapping[str, Any]) -> None:
        fresh = isinstance(state, Mapping) and not state
        self._state = [] if fresh else chunks.read_state(self._form, state)
        self._batch = len(self._state[0]) if self._state else None

    def reset(self, rows: Any = None) -> None:
        """Starts all rows afresh, or those given by number or by one flag each."""
        if rows is None:
            self.state = {}
        elif self._batch is not None:
            keep = tf.constant(chunks.kept_rows(rows, self._batch))
            self._state = [masks.select(keep, piece) for piece in self._state]

    def save(self, path: _files.PathLike) -> None:
        """Writes the state, atomically. The model is saved separately."""
        _files.save_archive(path, "stream", {f"state/{k}": x for k, x in self.state.items()}, {})

    @classmethod
    def load(cls, path: _files.PathLike, model: keras.Model) -> "Stream":
        """A stream of `model` that continues from a saved state."""
        arrays, _ = _files.load_archive(path, "stream")
        stream = cls(model)
        stream.state = _files.section(arrays, "state")
        return stream

    def _run(self, inputs: list[np.ndarray], mask: np.ndarray) -> tuple[list[np.ndarray], Tensors]:
        """The outputs and the next state, with nothing changed."""
        state = self._state or self._form.zeros(len(mask))
        # A single step needs no loop, so it has a graph of its own.
        single = mask.shape[1] == 1
        if single not in self._functions:
            with _TRACING:
                self._functions[single] = self._trace(1 if single else None)
        given = map(tf.convert_to_tensor, [*inputs, mask])
        outputs, state = self._functions[single](*given, *state)
        return [y.numpy() for y in outputs], state

    def _trace(self, steps: int | None) -> Any:
        form, count = self._form, len(self._form.graph.inputs)

        def advance(*flat: tf.Tensor) -> tuple[Tensors, Tensors]:
            with modes.compiling():
                chunk = form(form.feed(flat[:count], flat[count]), list(flat[count + 1 :]))
            return chunk.outputs, chunk.state

        return modes.program(advance, [*form.chunk_specs(steps), *form.state.values()])
