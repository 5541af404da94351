"""Brings a learner that was stored in format 1 or 2 into the present format."""

from collections.abc import Callable, Mapping

import numpy as np

from keras_rnnbook import _files
from keras_rnnbook.online.component import NEW, stored_array
from keras_rnnbook.online.learning.session import Session
from keras_rnnbook.online.preprocessing.migration import upgrade_tensor
from keras_rnnbook.training import compile_state

Stored = Mapping[str, np.ndarray]
# The parts of a learner's state that `upgrade_feed_tensor` finds.
FEED_PREFIXES = ("inputs/", "targets/", "delayed/", "update_stats/")


def upgrade_learner(session: Session, old: Stored) -> dict[str, np.ndarray]:
    """Return the arrays in the present format, and give the session the settings that it had."""
    had_guard = "usual/0" in old  # It was off by default, and defaults were not stored.
    options = session.compiled.options
    if had_guard:
        compile_state(session.keras_model).missing = "value"  # The guard then implied it.
    session.start(options if had_guard else options._replace(guard=False))

    with_batch_axis = [x for key, x in old.items() if key.startswith(("state/", "waiting/"))]
    batch_size = int(old.get("rows", len(with_batch_axis[0]) if with_batch_axis else 0))
    session.check_batch_size(batch_size)
    state = session.compiled.fresh_state(batch_size)
    state |= _upgrade_model_state(session, old)
    if waiting := _numbered(old, "waiting"):
        state |= _upgrade_waiting(session, state, [x[:batch_size] for x in waiting])
    elif "carry/0" in old and "waiting_count" in state:
        state["waiting_count"] = np.array(0)
    for name, fresh in state.items():
        state[name] = upgrade_feed_tensor(name, lambda key: stored_array(old, key), fresh)

    arrays = {f"step/{name}": x for name, x in state.items()}
    for i, scores in session.scores.items():
        if "rows" in old:
            stored = _files.arrays_under(old, f"feed/outputs{i}")
        else:  # Format 1 kept no scores.
            scores.select(np.full(batch_size, NEW))
            stored = scores.arrays()
        arrays |= {f"scores/{i}/{key}": x for key, x in stored.items()}
    arrays |= {key: x for key, x in old.items() if key.startswith("seeds/")}
    return arrays | {"rows": np.array(batch_size), "steps_seen": np.array(0)}


def upgrade_feed_tensor(
    name: str, read_old: Callable[[str], np.ndarray], fresh: np.ndarray
) -> np.ndarray:
    """Return a tensor of a preprocessor, the delay or the update statistics. Others are `fresh`.

    Args:
        name: Its name in the learner's state.
        read_old: Returns the array under a key of format 2.
        fresh: Its value in a new learner.
    """
    match name.split("/", 2):
        case "inputs", index, key:
            prefix = f"feed/inputs/readings{index}"
        case "targets", index, key:
            prefix = f"feed/outputs{index}/readings"
        case "delayed", "inputs", index:
            return read_old(f"feed/lag/inputs{index}/ring")
        case "delayed", "mask":
            return first_of_each_hop(read_old("feed/lag/valid/ring"), fresh.shape)
        case "update_stats", index:
            return read_old(f"usual/{index}")
        case _:
            return fresh
    return upgrade_tensor(key, lambda old_key: read_old(f"{prefix}/{old_key}"), fresh)


def first_of_each_hop(mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return a mask of `(batch, hops)` from one that has a flag for each input time step."""
    return mask.reshape(*shape, -1)[..., 0] if mask.size else mask.reshape(shape)


def _upgrade_model_state(session: Session, old: Stored) -> dict[str, np.ndarray]:
    """Return the hidden state and the carry. Before the first whole window no carry was stored."""
    state_count = len(session.compiled.model.state_specs)
    carry = _numbered(old, "carry") or _numbered(old, "ahead")
    state = {f"hidden/{name}": x for name, x in _files.arrays_under(old, "state").items()}
    state |= {f"carry/state/{i}": x for i, x in enumerate(carry[:state_count])}
    return state | {f"carry/influence/{i}": x for i, x in enumerate(carry[state_count:])}


def _upgrade_waiting(
    session: Session, fresh: Stored, waiting: list[np.ndarray]
) -> dict[str, np.ndarray]:
    """Put the inputs, the targets and the mask of an unfinished window at the buffer's end."""
    *tensors, mask = waiting
    input_count = len(session.compiled.model.graph.inputs)
    old = {f"waiting/inputs/{i}": x for i, x in enumerate(tensors[:input_count])}
    old |= {f"waiting/targets/{i}": y for i, y in enumerate(tensors[input_count:])}
    old["waiting/mask"] = first_of_each_hop(mask, mask.shape[:2])
    count = mask.shape[1]
    state = {name: np.concatenate([fresh[name][:, count:], x], axis=1) for name, x in old.items()}
    return state | {"waiting_count": np.array(count)}


def _numbered(arrays: Stored, prefix: str) -> list[np.ndarray]:
    section = _files.arrays_under(arrays, prefix)
    return [section[str(i)] for i in range(len(section))]
