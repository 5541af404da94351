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
from keras_rnnbook.graph import pending, reading, states
from keras_rnnbook.graph.causal import CausalModel
from keras_rnnbook.graph.prompts import read_prompt
from keras_rnnbook.graph.sampling import Sampler
from keras_rnnbook.graph.selectors import Sampling
from keras_rnnbook.graph.step import Chunk, ModelStep, StepRunner, end_state
from keras_rnnbook.ops import masks


class _Position(NamedTuple):
    """Where a stream stands. A call replaces it in one assignment, or not at all."""

    state: Mapping[str, tf.Tensor]  # empty before the first chunk
    batch_size: int | None
    pending: Chunk | None = None


class Stream:
    """Carries a causal model's state from call to call, so that the chunks equal the whole.

    Each batch element is a stream of its own. The first chunk fixes their number, until a full
    `reset`. Unless the stream is native, the model is used as it is at each call. The model itself
    holds no state. A model that looks ahead gives its outputs late, and `flush` gives the rest.

    - Each batch element has its own warm-up. After `reset(rows)` it gives zeros while others have
      outputs.
    - With inputs at different rates, each chunk spans the same time in all of them.
    - With a stride, "same" padding depends on the length of the sequence. A stream pads as for the
      length that the model declares, or else as for whole hops. `flush` refuses a length that pads
      otherwise.
    - A look-ahead waits for valid time steps, so outputs from before a masked gap come out behind
      it. Such a model refuses padding of its own, as by `MaskNaN`, if it returns a sequence.

    Args:
        model: A built causal model.
        native: Whether to run each step as generated C, which is compiled now. A native stream
            keeps the weights and the settings that the model has now, so make a new one after
            training.

    Raises:
        ValueError: If the model is not causal. The message names the layer.
        ExportError: If `native` meets an operator that has no C.
        ImportError: If `native` finds no compiler.

    Examples:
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
            chunk: The model's inputs, `(batch, time, ...)`, of any length. The time steps that do
                not fill a `hop` wait for the next chunk.
            mask: `(batch, time)` at the rate of the fastest input, False at the steps to skip.

        Returns:
            NumPy arrays in the structure of the model's outputs. A sequence has the steps of the
            hops that are now whole, less what falls within a stream's first `latency` time steps.
            An output without a time axis is its value so far.

        Raises:
            ValueError: On a wrong shape, an id out of range, or an unmasked NaN or infinity. The
                state stays as it was.
        """
        state, batch_size, waiting = self._position
        native = self._native_runner
        result: tuple[Mapping[str, tf.Tensor], Arrays] | None = None
        if native and mask is None and waiting is None:
            result = native.run_plain(state, batch_size, chunk)
        if result is None:
            with self._following_model():
                model = self._step.model
                given = reading.read_chunk(model, chunk, mask, batch_size)
                joined = pending.join(model, waiting, given)
                batch = reading.to_batch(model, pending.fill_last_hop(model, joined))
                new_steps = slice(pending.length_of(waiting), pending.length_of(joined))
                reading.check_values(model, batch, new_steps)
                whole_hops, waiting = pending.split(model, joined)
                result = self._advance(state, whole_hops)
            batch_size = len(batch.mask)
        state, outputs = result
        self._position = _Position(state, batch_size, waiting)
        return self._step.model.graph.pack_outputs(outputs)

    def flush(self) -> Nested[np.ndarray]:
        """End the sequences, and return the outputs that were waiting for more input.

        Those are the outputs of a look-ahead, and of the time steps that do not fill a hop. The
        chunks' outputs and these together are what the model gives on the whole sequences. The
        stream then starts afresh, as after `reset()`.

        Returns:
            NumPy arrays in the structure of the model's outputs. A sequence may have no steps. An
            output without a time axis is its value for the whole sequence.

        Raises:
            ValueError: If the model does not take sequences of this length, as when two branches
                would differ in theirs. The message says what to do. The state stays as it was.

        Examples:
            >>> centred = keras.layers.Conv1D(2, 5, padding="same")
            >>> stream = rb.Stream(rb.Sequential([keras.Input((None, 1)), centred]))
            >>> stream(np.ones((1, 6, 1))).shape, stream.flush().shape
            ((1, 4, 2), (1, 2, 2))
        """
        state, batch_size, waiting = self._position
        with self._following_model():
            model = self._step.model
            if batch_size is None:
                _, outputs = self._advance({}, pending.empty(model, 1))
                outputs = [y[:0] for y in outputs]
            else:
                outputs = self._finish(state, waiting or pending.empty(model, batch_size))
        self._position = _Position({}, None)
        return model.graph.pack_outputs(outputs)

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
        """The fewest input time steps that move every layer on by whole steps."""
        return self._step.hop

    @property
    def latency(self) -> int:
        """The input time steps that unpadded windows and a look-ahead read before any output."""
        return self._step.latency

    def generate(
        self,
        prompt: Data,
        length: int,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        end_token: int | None = None,
        seed: int | None = None,
    ) -> np.ndarray:
        """Advance a language model over a prompt, and return the tokens that follow it.

        Each token is fed back inside the graph. The last one is yet to be read, so pass it as the
        next prompt to go on. The likeliest token is taken, unless `temperature`, `top_k` or `top_p`
        asks for sampling. Those apply in that order.

        Outputs count as probabilities if they are not negative and sum to 1, and otherwise as
        logits. Under `mask_zero=True`, id 0 is never chosen.

        Args:
            prompt: `(batch, time)` ids. A model that reads one-hot vectors also takes those. For
                a model with conditioning inputs it is all of the inputs, as in a chunk. Any other
                sequence among them goes on for at least `length - 1` steps past the ids.
            length: The most tokens to generate.
            temperature: Sample with the logits divided by this.
            top_k: Sample among this many of the likeliest tokens.
            top_p: Sample among the fewest likeliest tokens whose probability exceeds this.
            end_token: The id with which a batch element ends.
            seed: The seed of the sampling.

        Returns:
            The ids, `(batch, length)`. With an `end_token`, a batch element has 0 after that, and
            the result ends with the longest one.

        Raises:
            ValueError: If the model is no language model, an argument is out of range, the prompt
                is not longer than the latency, or the model gives NaN. The state stays as it was.
        """
        length = _checks.integer("length", length)
        sampling = Sampling.read(temperature, top_k, top_p, seed)
        with self._following_model():
            state, batch_size, _ = self._position
            given = read_prompt(self._step.model, prompt, length, batch_size)
            state, tokens = self._sampler.generate(given, dict(state), length, sampling, end_token)
        self._position = _Position(state, len(tokens))
        return tokens

    @property
    def state(self) -> dict[str, np.ndarray]:
        """A copy of the state, `{name: (batch, size)}`, which is empty before the first chunk.

        Inputs that wait for their hop to fill are in it too, under names that start with
        "pending_". Assign such a mapping to continue from it.
        """
        state, _, waiting = self._position
        arrays = {name: np.array(x) for name, x in state.items()}
        return arrays | pending.to_state(self._step.model, waiting)

    @state.setter
    def state(self, state: Mapping[str, ArrayLike]) -> None:
        model = self._step.model
        waiting = None
        if isinstance(state, Mapping):
            waiting_names = {
                name
                for name in set(state) - set(model.state_specs)
                if str(name).startswith(pending.PREFIX)
            }
            waiting = pending.from_state(model, {name: state[name] for name in waiting_names})
            state = {name: x for name, x in state.items() if name not in waiting_names}
        tensors = states.read_state(model, state)
        batch_sizes = {len(x) for x in (*tensors, *(waiting.inputs if waiting else ()))}
        if len(batch_sizes) > 1:
            raise ValueError(f"Expected a state with one batch size. Received: {batch_sizes}")
        batch_size = min(batch_sizes, default=None)
        named = dict(zip(model.state_specs, tensors, strict=False))
        if batch_size is not None:
            named = self._step.initial_state(batch_size) | named
        self._position = _Position(named, batch_size, waiting)

    def reset(self, rows: ArrayLike | None = None) -> None:
        """Start streams afresh.

        Args:
            rows: The batch elements to reset, as numbers or as one flag each. By default all are
                reset, and the next chunk may have another batch size.

        Raises:
            ValueError: If `rows` names a batch element that the stream does not have, or if only
                some are to start afresh within a hop.
        """
        state, batch_size, waiting = self._position
        if rows is None:
            self._position = _Position({}, None)
        elif batch_size is not None:
            keep = states.unselected_elements(rows, batch_size)
            if not keep.any():
                waiting = None if pending.length_of(waiting) else waiting
            elif pending.length_of(waiting) and not keep.all():
                raise ValueError(
                    f"Expected to reset some rows between two hops of {self.hop} steps, which all "
                    f"rows share. Received the call {pending.length_of(waiting)} steps into a hop. "
                    "Fill that hop first, or give each sequence a stream of its own."
                )
            keep = tf.constant(keep)
            state = {name: masks.select(keep, tf.constant(x)) for name, x in state.items()}
            self._position = _Position(state, batch_size, waiting)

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
        states.check_storable(list(self._position.state.values()), "the stream")
        return self.state

    def _advance(
        self, state: Mapping[str, tf.Tensor], chunk: Chunk
    ) -> tuple[Mapping[str, tf.Tensor], Arrays]:
        """Run a chunk of whole hops, of which there may be none."""
        run = self._native_runner or self._run
        if pending.length_of(chunk):
            return run(state, chunk)
        # A masked hop changes no state, and gives each output without a time axis its value so far.
        model = self._step.model
        state, outputs = run(state, pending.with_zeros(model, chunk, self.hop, is_valid=False))
        pairs = zip(model.graph.outputs, outputs, strict=True)
        return state, [y[:, :0] if signal.is_sequence else y for signal, y in pairs]

    def _finish(self, state: Mapping[str, tf.Tensor], waiting: Chunk) -> Arrays:
        """Return the outputs of the pending steps, and of running on past their end."""
        model = self._step.model
        remainder = pending.length_of(waiting)
        steps_left = np.zeros(len(waiting.inputs[0]), int)
        if remainder:
            batch = reading.to_batch(model, pending.fill_last_hop(model, waiting))
            is_valid = reading.find_valid_hops(model, batch)
            steps_left = remainder * is_valid[:, 0]
            waiting = waiting._replace(mask=is_valid.repeat(remainder, axis=1))
        for steps in set(steps_left):
            model.lengths.check_end(steps)
        length = model.clock.hops_to_finish(remainder) * self.hop
        if not length:
            return self._advance(state, waiting)[1]
        # This happens once in a sequence, so a native stream leaves it to TensorFlow too.
        step = self._finishing_run.step
        state = {**step.initial_state(len(steps_left)), **state, **end_state(steps_left)}
        return self._finishing_run(state, pending.with_zeros(model, waiting, length, True))[1]

    @contextmanager
    def _following_model(self) -> Iterator[None]:
        """Read the model again first, if an attribute of one of its layers has been set."""
        with self._watch.changes() as changed:
            if changed:
                self._read_model()
            yield

    def _read_model(self) -> None:
        step = ModelStep(CausalModel(self._source, "Streaming"))
        if self._position.pending and step.hop != self.hop:
            raise ValueError(
                f"Expected the model to keep its hop of {self.hop}. It has changed to {step.hop}. "
                "Call `reset()` to start afresh."
            )
        if self._position.state and step.state != self._step.state:
            raise ValueError(
                f"Expected the model to keep the state {list(self._step.state)}. It has changed "
                f"to {list(step.state)}. Call `reset()` to start afresh."
            )
        self._step = step
        self._run = StepRunner(step, step.model.unroll_policy)
        self._finishing_run = self._run
        if step.tail is None:
            ending_step = ModelStep(step.model, can_end=True)
            self._finishing_run = StepRunner(ending_step, step.model.unroll_policy)
        self._sampler = Sampler(step.model)
