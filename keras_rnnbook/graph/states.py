"""Checks the states that users hand to a stream or a learner, and those that are to be stored."""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from keras_rnnbook._types import ArrayLike, State
from keras_rnnbook.graph.causal import CausalModel
from keras_rnnbook.graph.reading import read_array
from keras_rnnbook.graph.step import ENDING, STEPS_LEFT


def read_state(model: CausalModel, state: Mapping[str, ArrayLike]) -> State:
    """Return a named state as a list of tensors.

    An empty mapping gives an empty list, which stands for zeros of any batch size.

    Raises:
        ValueError: If the names, the shapes or the values are not those of the model's state.
    """
    names = list(model.state_specs)
    if isinstance(state, Mapping):
        # These tell a file that its stream ends. While they are zero, they say nothing.
        unused = {name for name in (ENDING, STEPS_LEFT) if not np.any(state.get(name, 1))}
        state = {name: x for name, x in state.items() if name not in unused}
    if not isinstance(state, Mapping) or (state and set(state) != set(names)):
        given = list(state) if isinstance(state, Mapping) else type(state).__name__
        raise ValueError(f"Expected a state with the names {names}. Received: {given}")
    if not state:
        return []
    tensors: State = []
    for name, spec in model.state_specs.items():
        batch_size = len(tensors[0]) if tensors else "batch"
        array = read_array(state[name], f"state '{name}'", (batch_size, spec.shape[1]), spec.dtype)
        if not np.isfinite(array).all():
            raise ValueError(f"Expected state '{name}' to be finite. Received NaN or infinity.")
        # TensorFlow may share the memory of an array, which the user could then change.
        tensors.append(tf.constant(array.copy()))
    hops_seen = model.hops_seen(tensors)
    if hops_seen is not None and np.any((hops_seen < 0) | (hops_seen % 1 != 0)):
        raise ValueError(
            f"Expected state '{names[-1]}' to count the hops that a row has read. "
            f"Received {hops_seen.numpy().ravel()}."
        )
    return tensors


def check_storable(state: State, owner: str) -> None:
    """Raise `ValueError` for a state that `read_state` would refuse when it is loaded."""
    if not all(np.isfinite(tensor).all() for tensor in state):
        raise ValueError(
            f"Expected the state of {owner} to be finite, so nothing was saved. It holds NaN or "
            "infinity, as the model has overflowed. Call `reset` for those rows."
        )


def unselected_elements(rows: ArrayLike, batch_size: int) -> np.ndarray:
    """Flag the batch elements that `rows` does not select, by their index or by one flag each."""
    selected = np.asarray(rows)
    unselected = np.ones(batch_size, bool)
    try:
        # An empty list becomes an array of floats, which is no index.
        unselected[selected if selected.size else []] = False
    except IndexError:
        raise ValueError(
            f"Expected `rows` to be row numbers below {batch_size}, or {batch_size} flags. "
            f"Received: rows={rows!r}"
        ) from None
    return unselected
