"""Runs a causal model on a stream, chunk by chunk."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, Self

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _compat, _files
from keras_rnnbook._types import ArrayLike, Arrays, Data, Nested
from keras_rnnbook.graph import reading
from keras_rnnbook.graph.causal import CausalModel
from keras_rnnbook.graph.sampling import Sampler
from keras_rnnbook.graph.step import ModelStep, StepRunner
from keras_rnnbook.ops import masks


class _Position(NamedTuple):
    """Where a stream stands. A call replaces it in one assignment, or not at all."""

    state: Mapping[str, tf.Tensor]  # empty before the first chunk
    batch_size: int | None


class Stream:
    """Carries a causal model's state from call to call, so that the chunks equal the whole.

    Each batch element is a stream of its own. The first chunk fixes their number, until a full
    `reset`. Unless the stream is native, the model is used as it is at each call. The model itself
    holds no state.

    Args:
        model: A built causal model.
        native: Whether to run each step as generated C, which is compiled now. A native stream
            keeps the weights and the settings that the model has now, so make a new one after
            training.

    Raises:
        ValueError: If the model is not causal. The message names the layer.
        ExportError: If `native` meets an operator that has no C.
        ImportError: If `native` finds no compiler.

    >>> model = rb.Sequential([keras.Input((None, 3)), rb.layers.GRU(4, return_sequences=True)])
    >>> stream, x = rb.Stream(model), np.ones((2, 5, 3))
    >>> parts = [stream(x[:, :2]), stream(x[:, 2:])]
    >>> np.allclose(np.concatenate(parts, axis=1), model(x), atol=1e-6)
    True
    """

    _step: ModelStep

    def __init__(self, model: keras.Model, *, native: bool = False) -> None:
        _checks.choice("native", native, (False, True))
        self._model = model
        self._position = _Position({}, None)
        self._source = model  # what is run, checked against and pickled
        self._native_runner = None
        self._read_model()
        if native:
            from keras_rnnbook.native.stream import NativeRunner

            self._native_runner = NativeRunner(model)
            self._source = _compat.DeepCopier()(model)
            self._read_model()
        self._watch = _compat.AttributeWatcher(self._source)

    def __repr__(self) -> str:
        note = ", native, with the weights that it was made with" if self.native else ""
        return f"<Stream of '{self.model.name}'{note}>"

    def __call__(self, chunk: Data, mask: Data = None) -> Nested[np.ndarray]:
        """Advance over a chunk, and return its outputs.

        Args:
            chunk: The model's inputs, `(batch, time, ...)`. The length is a multiple of `hop`.
            mask: `(batch, time)`, False at the time steps to skip.

        Returns:
            NumPy arrays in the structure of the model's outputs. A sequence is
            `(batch, time / hop, ...)`, less what falls within a stream's first `latency` time
            steps. An output without a time axis is its value so far.

        Raises:
            ValueError: On a wrong shape, an id out of range, or an unmasked NaN or infinity. The
                state stays as it was.
        """
        state, batch_size = self._position
        native = self._native_runner
        result: tuple[Mapping[str, tf.Tensor], Arrays] | None
        result = native.run_plain(state, batch_size, chunk) if native and mask is None else None
        if result is None:
            with self._following_model():
                batch = reading.read_finite_batch(self._step.model, chunk, mask, batch_size)
                result = (native or self._run)(state, self._step.to_chunk(batch))
            batch_size = len(batch.mask)
        state, outputs = result
        self._position = _Position(state, batch_size)
        return self._step.model.graph.pack_outputs(outputs)

    @property
    def model(self) -> keras.Model:
        """The model that it was made with."""
        return self._model

    @property
    def native(self) -> bool:
        """Whether it runs as C."""
        return self._native_runner is not None

    @property
    def hop(self) -> int:
        """The number of input time steps for each output time step."""
        return self._step.hop

    @property
    def latency(self) -> int:
        """The input time steps that unpadded windows read before their first output."""
        return self._step.latency

    def generate(
        self,
        prompt: ArrayLike,
        length: int,
        *,
        temperature: float | None = None,
        seed: int | None = None,
    ) -> np.ndarray:
        """Advance a language model over a prompt, and return the tokens that follow it.

        Each token is fed back inside the graph. The last one is yet to be read, so pass it as the
        next prompt to go on.

        Args:
            prompt: `(batch, time)` ids. A model that reads one-hot vectors also takes those.
            length: How many tokens to generate.
            temperature: Sample each token at this temperature. By default the likeliest is taken.
            seed: The seed of the sampling.

        Returns:
            The ids, `(batch, length)`.

        Raises:
            ValueError: If the model is no language model, the prompt is not longer than the
                latency, or the model gives NaN. The state stays as it was.
        """
        length = _checks.integer("length", length)
        with self._following_model():
            model = self._step.model
            state, batch_size = self._position
            prompt = self._sampler.encode_prompt(prompt)
            batch = reading.read_finite_batch(model, prompt, None, batch_size)
            state, tokens = self._sampler.generate(batch, dict(state), length, temperature, seed)
        self._position = _Position(state, len(tokens))
        return tokens

    @property
    def state(self) -> dict[str, np.ndarray]:
        """A copy of the state, `{name: (batch, size)}`, which is empty before the first chunk.

        Assign such a mapping to continue from it.
        """
        return {name: np.array(x) for name, x in self._position.state.items()}

    @state.setter
    def state(self, state: Mapping[str, ArrayLike]) -> None:
        tensors = reading.read_state(self._step.model, state)
        batch_size = len(tensors[0]) if tensors else None
        self._position = _Position(dict(zip(self._step.state, tensors, strict=False)), batch_size)

    def reset(self, rows: ArrayLike | None = None) -> None:
        """Start streams afresh.

        Args:
            rows: The batch elements to reset, as numbers or as one flag each. By default all are
                reset, and the next chunk may have another batch size.

        Raises:
            ValueError: If `rows` names a batch element that the stream does not have.
        """
        state, batch_size = self._position
        if rows is None:
            self._position = _Position({}, None)
        elif batch_size is not None:
            keep = tf.constant(reading.unselected_elements(rows, batch_size))
            state = {name: masks.select(keep, tf.constant(x)) for name, x in state.items()}
            self._position = _Position(state, batch_size)

    def save(self, path: _files.PathLike) -> None:
        """Write the state to a file, which is replaced atomically. The model is not saved.

        Args:
            path: The `.npz` file to write.

        Raises:
            ValueError: If the state has overflowed, as it could not be loaded again.
        """
        arrays = {f"state/{name}": x for name, x in self._finite_state().items()}
        _files.save_archive(path, "stream", arrays, {})

    @classmethod
    def load(cls, path: _files.PathLike, model: keras.Model, *, native: bool = False) -> Self:
        """Open a saved stream.

        Args:
            path: A file that `save` wrote.
            model: The model that the saved stream ran.
            native: Whether to go on in C. A file is the same however its stream ran.

        Returns:
            A stream that continues from the saved state.

        Raises:
            ValueError: If the file is damaged, or its state does not suit the model.
        """
        arrays, _ = _files.load_archive(path, "stream")
        stream = cls(model, native=native) if native else cls(model)
        stream.state = _files.arrays_under(arrays, "state")
        return stream

    def __reduce__(self) -> tuple[Any, ...]:
        make = partial(type(self), native=True) if self.native else type(self)
        return make, (self._source,), {"state": self._finite_state()}

    def __setstate__(self, stored: Mapping[str, Any]) -> None:
        self.state = stored["state"]

    def _finite_state(self) -> dict[str, np.ndarray]:
        state = self.state
        reading.check_storable(list(state.values()), "the stream")
        return state

    @contextmanager
    def _following_model(self) -> Iterator[None]:
        """Read the model again first, if an attribute of one of its layers has been set."""
        with self._watch.changes() as changed:
            if changed:
                self._read_model()
            yield

    def _read_model(self) -> None:
        step = ModelStep(CausalModel(self._source, "Streaming"))
        if self._position.state and step.state != self._step.state:
            raise ValueError(
                f"Expected the model to keep the state {list(self._step.state)}. It has changed "
                f"to {list(step.state)}. Call `reset()` to start afresh."
            )
        self._step = step
        self._run = StepRunner(step, step.model.unroll_policy)
        self._sampler = Sampler(step.model)
