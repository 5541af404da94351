"""The inputs that a stream has been given and has not yet run, since they do not fill a hop.

They are a `Chunk` of arrays. It also holds the latest value of each input without a time axis,
which the model reads again when the stream is flushed.
"""

from collections.abc import Callable, Mapping

import numpy as np

from keras_rnnbook._types import ArrayLike
from keras_rnnbook.graph import reading
from keras_rnnbook.graph.causal import CausalModel
from keras_rnnbook.graph.step import Chunk
from keras_rnnbook.graph.timing import Timing

PREFIX = "pending_"  # of their names in a stream's state
_MASK_NAME = f"{PREFIX}mask"


def length_of(chunk: Chunk | None) -> int:
    """Return the number of input time steps in a chunk."""
    return 0 if chunk is None else chunk.mask.shape[1]  # type: ignore[union-attr]


def join(model: CausalModel, pending: Chunk | None, chunk: Chunk) -> Chunk:
    """Return the pending steps followed by those of a chunk."""
    if pending is None or not length_of(pending):
        return chunk
    inputs = [
        np.hstack([earlier, x]) if signal.is_sequence else x
        for signal, earlier, x in zip(model.graph.inputs, pending.inputs, chunk.inputs, strict=True)
    ]
    return Chunk(inputs, np.hstack([pending.mask, chunk.mask]))  # type: ignore[list-item]


def fill_last_hop(model: CausalModel, chunk: Chunk) -> Chunk:
    """Return a chunk whose last step repeats up to a whole hop, so that it can be checked."""
    length = model.clock.hops(length_of(chunk)) * model.clock.hop
    if length == length_of(chunk):
        return chunk

    def fill(x: np.ndarray, timing: Timing) -> np.ndarray:
        return x.take(np.arange(timing.chunk_steps(length)), axis=1, mode="clip")

    return _map_sequences(model, chunk, fill)


def split(model: CausalModel, chunk: Chunk) -> tuple[Chunk, Chunk | None]:
    """Return a chunk's whole hops, and what the stream must keep of it, if anything."""
    remainder = length_of(chunk) % model.clock.hop
    reads_again = model.clock.tail and len(model.sequence_inputs) < len(model.graph.inputs)
    if not (remainder or reads_again):
        return chunk, None
    cut = length_of(chunk) - remainder
    whole = _map_sequences(model, chunk, lambda x, timing: x[:, : timing.chunk_steps(cut)])
    rest = _map_sequences(model, chunk, lambda x, timing: x[:, timing.chunk_steps(cut) :])
    # The arrays may be the user's own, which they are free to fill with the next chunk.
    return whole, Chunk([x.copy() for x in rest.inputs], np.array(rest.mask))


def with_zeros(model: CausalModel, chunk: Chunk, length: int, is_valid: bool) -> Chunk:
    """Return a chunk with zeros at its masked steps and up to `length`, under a constant mask."""

    def extend(x: np.ndarray, timing: Timing) -> np.ndarray:
        shape = len(x), timing.chunk_steps(length), *x.shape[2:]
        extended = np.full(shape, b"" if x.dtype == object else 0, x.dtype)
        kept = timing.at_own_rate(chunk.mask)  # type: ignore[arg-type]
        extended[:, : x.shape[1]][kept] = x[kept]
        return extended

    extended = _map_sequences(model, chunk, extend)
    return extended._replace(mask=np.full_like(extended.mask, is_valid))


def empty(model: CausalModel, batch_size: int) -> Chunk:
    """Return a chunk without time steps. An input without a time axis is zero."""
    inputs = []
    for signal in model.graph.inputs:
        shape = [size or 0 for size in signal.spec(batch_size, 0).shape]
        inputs.append(np.zeros(shape, reading.numpy_dtype(signal.dtype)))
    return Chunk(inputs, np.zeros((batch_size, 0), bool))


def to_state(model: CausalModel, pending: Chunk | None) -> dict[str, np.ndarray]:
    """Return a copy of the pending inputs, under their names in a stream's state."""
    if pending is None:
        return {}
    arrays = map(np.array, [*pending.inputs, pending.mask])
    return dict(zip(_state_names(model), arrays, strict=True))


def from_state(model: CausalModel, state: Mapping[str, ArrayLike]) -> Chunk | None:
    """Undo `to_state`, given just those entries of a state that it makes.

    Raises:
        ValueError: If they are not what a stream of this model could have kept.
    """
    if not state:
        return None
    names = _state_names(model)
    if set(state) != set(names):
        raise ValueError(f"Expected pending inputs with the names {names}. Received: {list(state)}")
    mask = reading.read_array(state[_MASK_NAME], f"state '{_MASK_NAME}'", ("batch", "time"), "bool")
    batch_size, length = mask.shape
    if length >= model.clock.hop:
        raise ValueError(
            f"Expected fewer pending steps than the model's hop, {model.clock.hop}. Received "
            f"{length}. The state is that of another model."
        )
    inputs = []
    for signal, name in zip(model.graph.inputs, names, strict=False):
        leading = (batch_size, signal.timing.chunk_steps(length))[: 1 + signal.is_sequence]
        inputs.append(reading.read_input(signal, state[name], leading).copy())
    pending = Chunk(inputs, mask.copy())
    if length:
        reading.check_values(model, reading.read_batch(model, *fill_last_hop(model, pending)))
    return pending


def _state_names(model: CausalModel) -> list[str]:
    return [*(f"{PREFIX}input_{i}" for i in range(len(model.graph.inputs))), _MASK_NAME]


def _map_sequences(
    model: CausalModel, chunk: Chunk, function: Callable[[np.ndarray, Timing], np.ndarray]
) -> Chunk:
    """Apply a function to the mask, and to each input that has a time axis."""
    pairs = zip(model.graph.inputs, chunk.inputs, strict=True)
    inputs = [function(x, signal.timing) if signal.is_sequence else x for signal, x in pairs]
    return Chunk(inputs, function(chunk.mask, Timing()))  # type: ignore[arg-type]
