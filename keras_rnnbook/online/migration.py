"""Brings what earlier releases stored into the present format."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from keras_rnnbook import _files
from keras_rnnbook._types import Config
from keras_rnnbook.data.times import index_of, parse
from keras_rnnbook.online import tables
from keras_rnnbook.online.clock import place
from keras_rnnbook.online.memory import Memory, stored
from keras_rnnbook.training import compile_state

_HEAD_START = 100  # steps
Stored = Mapping[str, np.ndarray]
# Format 2 kept the guard and the scaler as one. The guard's other keys are new.
SHARED_KEYS = {
    "guard": ("low", "high", "last", "previous", "evidence", "silent"),
    "scaler": ("count", "mean", "variance", "jump"),
}
# The forecaster's keys in format 2, and those that it lacked.
_MOVED = {
    "linear/lags/": "linear/",
    "linear/age": "age",
    "known/ahead/": "known/",
    "naive/latest": "linear/level",
    "recent_real": "recent",
}
_ADDED = (
    *("linear/history/", "linear/regression/", "linear/blend/", "linear/outlier", "blend/"),
    *("linear_forecasts/", "misses/", "season_errors/"),
    *("known/present/", "known/low", "known/high", "known/notice"),
)


def marked(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A pickle has no header to give its format."""
    return arrays | {"format": np.array(_files.FORMAT_VERSION)}


def upgrade_guard(model: keras.Model, options: Config, arrays: Stored) -> Config:
    """The options that a learner in format 1 or 2 had. Its guard was off by default."""
    if "usual/0" not in arrays:
        return options | {"guard": False}
    compile_state(model).missing = "value"  # The guard then implied it.
    return options


def rows_of_learner(arrays: Stored) -> int:
    held = [x for name, x in arrays.items() if name.startswith(("state/", "waiting/"))]
    return int(arrays.get("rows", len(held[0]) if held else 0))  # Format 1 has none.


def feed_of_learner(arrays: Stored, fresh: Memory) -> Stored:
    feed = _files.arrays_under(arrays, "feed")
    if "format" in arrays:
        return feed
    if "rows" not in arrays:  # Format 1 had nothing between the feed and the model.
        return fresh.arrays()
    return {key: _upgraded(feed, key, start) for key, start in fresh.arrays().items()}


def layout_of_forecaster(layout: Config | list[Any], arrays: Stored) -> tables.Layout:
    if isinstance(layout, dict):
        return tables.Layout.from_json(layout)
    channels, known, names, known_names, _, step, label = layout
    form = tables.Form(2, "pandas" if names or label else None, names or list(range(channels)))
    clock = None
    if times := label and parse(index_of([label])):
        clock = place(None, times, np.zeros((1, 1))).clock
        clock = clock and clock._replace(step=step)
    rows = int(stored(arrays, "ensemble/linear/rows"))
    return tables.Layout(channels, known, names, known_names, form, rows, clock)


def ensemble_of_forecaster(arrays: Stored, fresh: Memory) -> Stored:
    """All that format 2 had learned goes on. The regression starts from the steps that it kept."""
    old = _files.arrays_under(arrays, "ensemble")
    if "network/format" in arrays:
        return old
    level, rows = stored(old, "linear/level"), int(stored(old, "linear/rows"))
    path, measured = (stored(old, f"linear/{key}").T[-rows:] for key in ("path", "measured"))
    own = {
        "linear/next": level + stored(old, "linear/next"),
        "linear/history/steps": np.array(len(path)),
        "linear/history/known_since": np.array(len(path) * bool(stored(old, "known/count").size)),
        "linear/history/first": level,
        "linear/history/values": path,
        "linear/history/measured": measured,
        "forecast": stored(old, "errors/made/ring")[0, -1, 0],
        "radius": (stored(old, "intervals/issued/ring") * stored(old, "widening/ring"))[0, -1],
    }
    found, starts = {}, fresh.arrays()
    own |= {key: np.broadcast_to(x, starts[key].shape) for key, x in _blends(old).items()}
    for key, start in starts.items():
        if key in own or key.startswith(_ADDED):
            found[key] = own.get(key, start)
        else:
            moved = (key.replace(new, was, 1) for new, was in _MOVED.items() if key.startswith(new))
            found[key] = _upgraded(old, next(moved, key), start)
    return found


def _blends(old: Stored) -> dict[str, Any]:
    """Each starts on what has been trained: the regressions on many lags, and the network."""
    network, size = stored(old, "blend/weights")[2].clip(0.01, 0.99), stored(old, "changes/size")[0]
    untrained = np.full(len(size), 0.01)
    shares = {
        "linear/blend/": [untrained, 0.5 - untrained, 0.5 - untrained, *[untrained] * 3],
        "blend/": [1 - network, network, untrained],
    }
    found: dict[str, Any] = {}
    for prefix, share in shares.items():
        weights = np.transpose(share) / np.sum(share, axis=0)[:, None]
        # Independent errors of these sizes would have given those weights.
        squares = size[:, None] ** 2 * weights.min(axis=1, keepdims=True) / weights
        found[prefix + "weights"] = weights
        found[prefix + "products"] = squares[..., None] * np.eye(len(share))
        found[prefix + "count"] = _HEAD_START
    return found


def _upgraded(old: Stored, key: str, start: np.ndarray) -> np.ndarray:
    """The array for a key of the present format. `start` is its value in a new learner."""
    *path, part, name = ["", *key.split("/")]
    if part not in SHARED_KEYS:
        return stored(old, key)
    prefix = "/".join(path[1:])
    if name in SHARED_KEYS[part]:
        return stored(old, f"{prefix}/{name}")
    if name == "doubting":
        return stored(old, f"{prefix}/evidence") > 0
    return stored(old, f"{prefix}/count") if name == "readings" else start
