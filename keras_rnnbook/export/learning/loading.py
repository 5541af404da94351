"""The way back from a device: a file's state into a learner."""

import re
from collections.abc import Callable, Mapping

import numpy as np

from keras_rnnbook._types import ArrayLike
from keras_rnnbook.export.c.layout import StateLayout
from keras_rnnbook.export.learning.file_state import FileState
from keras_rnnbook.export.learning.step import without_empty
from keras_rnnbook.export.signatures import signature_keys, state_input_names
from keras_rnnbook.graph import read_array
from keras_rnnbook.online.component import NEW
from keras_rnnbook.online.learner import OnlineLearner, change_session
from keras_rnnbook.online.learning import migration
from keras_rnnbook.online.learning.session import Session
from keras_rnnbook.online.learning.step import LearnerStep

_MOST_NAMES_SHOWN = 4
_Bytes = bytes | bytearray | memoryview


def load_state(learner: OnlineLearner, state: Mapping[str, ArrayLike] | bytes) -> None:
    """Have a learner go on from where a file that was exported from it, or from its like, now is.

    It takes the weights, the optimiser, the state, the influence, the scaling, the guards and the
    time steps that wait. Its own are replaced.

    The learner keeps its own running error and `steps_seen`. Layer names must match, so save the
    learner that you export, or name its layers.

    Args:
        learner: The learner that was exported, or one with the same model, layer names, optimiser
            and options.
        state: The file's `state_*` inputs or `next_state_*` outputs, by name, in their shapes.
            For C code, the bytes of its stored state or of its whole struct.

    Raises:
        ValueError: If the state is not one of such a file, is not finite, or is still the zeros
            that start the file. Nothing has changed.

    Examples:
        >>> model = rb.Sequential([keras.Input((None, 3)), rb.layers.GRU(2, return_sequences=True)])
        >>> model.compile("adam", "mse", gradient="rtrl")
        >>> rb.export.load_state(rb.OnlineLearner(model), np.load("state.npz"))  # doctest: +SKIP
    """
    if not isinstance(learner, OnlineLearner) or not isinstance(state, Mapping | _Bytes):
        raise ValueError(
            "Expected an `OnlineLearner`, and a mapping from names to arrays or the bytes of a C "
            f"state. Received {type(learner).__name__} and {type(state).__name__}."
        )
    given = _by_input_key(state) if isinstance(state, Mapping) else bytes(state)
    change_session(learner, lambda session: _load(session, given))


def _by_input_key(state: Mapping[str, ArrayLike]) -> dict[str, ArrayLike]:
    """Return a file's state inputs or outputs under the keys of its inputs."""
    inputs = {name: state[name] for name in state if name.startswith("state_")}
    outputs = {name: state[name] for name in state if name.startswith("next_state_")}
    given = inputs | {name.removeprefix("next_"): x for name, x in outputs.items()}
    # A SavedModel allows fewer characters in a name.
    return dict(zip(signature_keys(given), given.values(), strict=True))


def _load(session: Session, given: dict[str, ArrayLike] | bytes) -> None:
    session.check_setup()
    session.follow_model()
    if isinstance(given, bytes):
        given = _read_c_state(session, given)
    batch_size = max(np.shape(given.get("state_learner_started", 0))[:1], default=0) or 1
    session.check_batch_size(batch_size)
    compiled = session.compiled
    step = _make_step(session, batch_size)
    file_state = FileState(step)
    if "state_learner_count" in given:
        given = _upgrade(given, step, file_state)
    state = file_state.decode(_read_file_state(given, file_state))

    for i, variable in enumerate(compiled.model.trainable):
        variable.assign(state[f"weights/{i}"])
    for i, variable in enumerate(session.keras_model.optimizer.variables):
        variable.assign(state[f"optimizer/{i}"])
    session.stream.assign(state, batch_size)
    for scores in session.scores.values():
        scores.select(np.full(batch_size, NEW))


def _make_step(session: Session, batch_size: int) -> LearnerStep:
    compiled = session.compiled
    return LearnerStep(compiled.update, compiled.feed, compiled.options, batch_size)


def _read_c_state(session: Session, stored: bytes) -> dict[str, ArrayLike]:
    """Return the bytes of a C struct as the state of a file."""
    batch_size = StateLayout.batch_size_of(stored)
    # Each stream takes some bytes, so this keeps a damaged count from being tried.
    if 0 < batch_size < len(stored):
        session.check_batch_size(batch_size)
        step = _make_step(session, batch_size)
        layout = StateLayout(without_empty(step.state), batch_size)
        if (state := layout.read(stored)) is not None:
            file_state = FileState(step)
            keys = _keys_of(file_state)
            return {keys[name]: x.numpy() for name, x in file_state.encode(state).items()}
    raise ValueError(
        "Expected the whole stored state of C code with this learner's model, layer names, "
        f"optimiser and options. Received {len(stored)} bytes that are not. Load the learner that "
        "was exported."
    )


def _keys_of(file_state: FileState) -> dict[str, str]:
    """Return the key by which a client knows each of the file's state tensors."""
    keys = signature_keys(state_input_names(file_state.specs))
    return dict(zip(file_state.specs, keys, strict=True))


def _read_file_state(
    given: Mapping[str, ArrayLike], file_state: FileState
) -> dict[str, np.ndarray]:
    keys = _keys_of(file_state)
    missing = sorted(set(keys.values()) - given.keys())
    unknown = sorted(given.keys() - set(keys.values()))
    if missing or unknown:
        raise _foreign_state(missing, unknown)
    arrays = {}
    for name, spec in file_state.specs.items():
        arrays[name] = read_array(
            given[keys[name]], f"'{keys[name]}'", tuple(spec.shape), spec.dtype
        )
        if not np.isfinite(arrays[name]).all():
            raise ValueError(f"Expected '{keys[name]}' to be finite. Received NaN or infinity.")
    if not arrays[file_state.started].all():
        raise ValueError(
            "Expected the state of a file that has run. Received the zeros that start it, which "
            "stand for the learner as it was exported."
        )
    return arrays


def _upgrade(
    given: Mapping[str, ArrayLike], step: LearnerStep, file_state: FileState
) -> dict[str, ArrayLike]:
    """Return the state of a file that version 0.2 exported, under the present names."""
    unread = dict(given)

    def read_old(name: str) -> np.ndarray:
        key = f"state_learner_{name.replace('/', '_')}"
        if key not in given:
            raise _foreign_state([key], [])
        unread.pop(key, None)
        return np.asarray(given[key])

    keys = _keys_of(file_state)
    fresh = file_state.encode(step.initial_state(step.batch_size))
    count = int(read_old("count").item())
    upgraded: dict[str, ArrayLike] = {}
    for name, file_name in file_state.names.items():
        shape = step.state[name].shape
        if name == "waiting_count":
            x = np.array(count)
        elif name.startswith("waiting/"):
            x = _old_waiting(name, read_old, step).reshape(shape)
            x = np.roll(x, shape[1] - count, axis=1)  # They stood at the buffer's start.
        elif name.startswith(migration.FEED_PREFIXES):
            x = migration.upgrade_feed_tensor(
                name, read_old, fresh[file_name].numpy().reshape(shape)
            )
        else:
            continue
        upgraded[keys[file_name]] = x.reshape(1, -1)
    # A scaler that was not in use still had its place in the state.
    kept = {key: x for key, x in unread.items() if not re.search(r"_readings\d*_", key)}
    return kept | upgraded


def _old_waiting(name: str, read_old: Callable[[str], np.ndarray], step: LearnerStep) -> np.ndarray:
    if name != "waiting/mask":
        return read_old(name)
    # Each sequence had a mask of its own, and all were equal.
    signals = step.model.graph.inputs
    masks = [read_old(f"waiting/masks/{i}") for i, x in enumerate(signals) if x.is_sequence]
    return migration.first_of_each_hop(masks[0], tuple(step.state[name].shape))


def _foreign_state(missing: list[str], unknown: list[str]) -> ValueError:
    return ValueError(
        "Expected the state of a file with this learner's model, layer names, optimiser and "
        f"options. It lacks {missing[:_MOST_NAMES_SHOWN]}, and has besides "
        f"{unknown[:_MOST_NAMES_SHOWN]}. Load the learner that was exported."
    )
