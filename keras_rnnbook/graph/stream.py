"""Runs a causal model on a stream, chunk by chunk."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_rnnbook import _checks, _compat, _files
from keras_rnnbook._types import ArrayLike, Arrays, Data, Mask, State, Tensors
from keras_rnnbook.engines import use_policy
from keras_rnnbook.graph import reading
from keras_rnnbook.graph.batch import Batch
from keras_rnnbook.graph.causal import CausalModel
from keras_rnnbook.graph.sampling import Sampler
from keras_rnnbook.ops import masks


class Runner:
    """A causal model on checked arrays. It holds traced programs, and no state."""

    def __init__(self, model: CausalModel) -> None:
        self._model, self._programs = model.in_one_phase(), _compat.Cache()
        self._specs = list(model.state.values())

    def __call__(self, batch: Batch, state: State, cut: bool = True) -> tuple[Arrays, State]:
        """The outputs, `cut` of their warm-up, and the next state. An empty one means zeros."""
        rows, steps = batch.mask.shape
        # A single step needs no loop, so it has a graph of its own.
        run = self._program(self._advance, 1 if steps == 1 else None, cut, *self._specs)
        flat = run(*batch.flat(), *(state or self._model.zeros(rows)))
        count = len(self._model.graph.outputs)
        return [y.numpy() for y in flat[:count]], flat[count:]

    def last_steps(self, batch: Batch) -> Mask:
        """As the model's; None if all its outputs have a time axis."""
        if all(y.timed for y in self._model.graph.outputs):
            return None
        (last,) = self._program(self._last_steps, None)(*batch.flat())
        return last.numpy()

    def _advance(self, batch: Batch, cut: bool, *state: tf.Tensor) -> tuple[Tensors, State]:
        computed = self._model(batch.blanked(), list(state))
        return self._model.present(computed.outputs, batch, computed.seen, cut), computed.state

    def _last_steps(self, batch: Batch) -> tf.Tensor:
        return self._model.last_steps(batch.blanked())

    def _program(
        self, body: Callable[..., object], steps: int | None, *rest: Any
    ) -> _compat.FlatFunction:
        def trace() -> _compat.FlatFunction:
            xs, hop = self._model.graph.inputs, self._model.clock.hop
            leading = (None, steps, hop)[: 2 + (hop > 1)]
            shapes = [(*(leading if x.timed else (None, 1)), *x.shape[1 + x.timed :]) for x in xs]
            specs = list(map(tf.TensorSpec, shapes, [x.dtype for x in xs]))
            batch = Batch(specs, [tf.TensorSpec(leading, tf.bool) if x.timed else None for x in xs])
            with use_policy(self._model.unroll_policy):
                return _compat.trace_flat(body, [batch, *rest], serial=steps == 1)

        return self._programs.get((body, steps, *rest[:1]), trace)


class Stream:
    """Carries a causal model's state from call to call, so that chunks equal the whole.

    Each row of the batch is a stream of its own. The first chunk fixes their number, until a
    full `reset`. The model is used as it is at each call, and the model itself holds no state.

    >>> model = rb.Sequential([keras.Input((None, 3)), rb.layers.GRU(4, return_sequences=True)])
    >>> stream, x = rb.Stream(model), np.ones((2, 5, 3))
    >>> parts = [stream(x[:, :2]), stream(x[:, 2:])]
    >>> np.allclose(np.concatenate(parts, axis=1), model(x), atol=1e-6)
    True
    """

    _causal: CausalModel

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        self._rows: int | None = None
        self._state: State = []
        self._derive()
        self._watch = _compat.AttributeWatcher(model)

    def __call__(self, chunk: Data, mask: Data = None) -> Any:
        """Advances over `chunk`, `(batch, time, ...)`, and returns its outputs as NumPy arrays.

        Its length is a multiple of `hop`, and the first `latency` steps of a stream give none.
        `mask`, `(batch, time)`, is False at steps to skip. On an error the state stays as it was.
        """
        with self._current():
            batch = reading.read_finite_batch(self._causal, chunk, mask, self._rows)
            outputs, state = self._run(batch, self._state)
        self._state, self._rows = state, len(batch.mask)  # at once, whatever interrupts it
        return self._causal.graph.pack_outputs(outputs)

    @property
    def hop(self) -> int:
        """The input steps for each output step."""
        return self._causal.clock.hop

    @property
    def latency(self) -> int:
        """The input steps of warm-up, which unpadded windows read before their first output."""
        return self._causal.latency

    def generate(
        self,
        prompt: ArrayLike,
        length: int,
        *,
        temperature: float | None = None,
        seed: int | None = None,
    ) -> np.ndarray:
        """Advances a language model over `prompt`, and returns `(batch, length)` further tokens.

        Each is the likeliest, or with a `temperature` is sampled, and is fed back inside the
        graph. The last is yet to be read: pass it as the next prompt to go on.

        Args:
            prompt: `(batch, time)` ids. A model that reads one-hot vectors also takes those.
        """
        length = _checks.integer("length", length)
        with self._current():
            prompt = self._sample.encoded(prompt)
            batch = reading.read_finite_batch(self._causal, prompt, None, self._rows)
            tokens, state = self._sample(batch, self._state, length, temperature, seed)
        self._state, self._rows = state, len(tokens)
        return tokens

    @property
    def state(self) -> dict[str, np.ndarray]:
        """A copy of the state, `{name: (batch, size)}`; empty before the first chunk.

        Assign such a mapping to continue from it.
        """
        return reading.shown_state(self._causal, self._state)

    @state.setter
    def state(self, state: Mapping[str, ArrayLike]) -> None:
        self._state = reading.read_state(self._causal, state)
        self._rows = len(self._state[0]) if self._state else None

    def reset(self, rows: ArrayLike | None = None) -> None:
        """Starts all rows afresh, or those given by number or by one flag each."""
        if rows is None:
            self.state = {}
        elif self._rows is not None:
            keep = tf.constant(reading.kept_rows(rows, self._rows))
            self._state = [masks.select(keep, piece) for piece in self._state]

    def save(self, path: _files.PathLike) -> None:
        """Writes the state, atomically. The model is saved separately."""
        arrays = {f"state/{name}": x for name, x in self._storable().items()}
        _files.save_archive(path, "stream", arrays, {})

    @classmethod
    def load(cls, path: _files.PathLike, model: keras.Model) -> "Stream":
        """A stream of `model` that continues from a saved state."""
        arrays, _ = _files.load_archive(path, "stream")
        stream = cls(model)
        stream.state = _files.arrays_under(arrays, "state")
        return stream

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model,), {"state": self._storable()}

    def __setstate__(self, stored: Mapping[str, Any]) -> None:
        self.state = stored["state"]

    def _storable(self) -> dict[str, np.ndarray]:
        reading.check_storable(list((state := self.state).values()), "the stream")
        return state

    @contextmanager
    def _current(self) -> Iterator[None]:
        with self._watch.changes() as changed:
            if changed:
                self._derive()
            yield

    def _derive(self) -> None:
        """Reads the model as it now is."""
        causal = CausalModel(self.model, "Streaming")
        if self._state and causal.state != self._causal.state:
            raise ValueError(
                f"Expected the model to keep the state {list(self._causal.state)}. It has changed "
                f"to {list(causal.state)}. Call `reset()` to start afresh."
            )
        self._causal, self._run, self._sample = causal, Runner(causal), Sampler(causal)
