"""Brings a forecaster that was stored in format 2 into the present format."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_rnnbook import _files
from keras_rnnbook._types import Config
from keras_rnnbook.data.times import make_index, parse_times
from keras_rnnbook.online.component import Component, stored_array
from keras_rnnbook.online.forecasting import tables
from keras_rnnbook.online.forecasting.clock import place
from keras_rnnbook.online.preprocessing.migration import upgrade_tensor

_HEAD_START = 100  # steps
Stored = Mapping[str, np.ndarray]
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


def layout_of_forecaster(layout: Config | list[Any], arrays: Stored) -> tables.Layout:
    if isinstance(layout, dict):
        return tables.Layout.from_json(layout)
    channels, known, names, known_names, _, step, label = layout
    form = tables.TableForm(2, "pandas" if names or label else None, names or list(range(channels)))
    clock = None
    if times := label and parse_times(make_index([label])):
        clock = place(None, times, np.zeros((1, 1))).clock
        clock = clock and clock._replace(step=step)
    rows = int(stored_array(arrays, "ensemble/linear/rows"))
    return tables.Layout(channels, known, names, known_names, form, rows, clock)


def ensemble_of_forecaster(arrays: Stored, fresh: Component) -> Stored:
    """All that format 2 had learned goes on. The regression starts from the steps that it kept."""
    old = _files.arrays_under(arrays, "ensemble")
    if "network/format" in arrays:
        return old
    level, rows = stored_array(old, "linear/level"), int(stored_array(old, "linear/rows"))
    path, measured = (stored_array(old, f"linear/{key}").T[-rows:] for key in ("path", "measured"))
    own = {
        "linear/next": level + stored_array(old, "linear/next"),
        "linear/history/steps": np.array(len(path)),
        "linear/history/known_since": np.array(
            len(path) * bool(stored_array(old, "known/count").size)
        ),
        "linear/history/first": level,
        "linear/history/values": path,
        "linear/history/measured": measured,
        "forecast": stored_array(old, "errors/made/ring")[0, -1, 0],
        "radius": (stored_array(old, "intervals/issued/ring") * stored_array(old, "widening/ring"))[
            0, -1
        ],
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
    network, size = (
        stored_array(old, "blend/weights")[2].clip(0.01, 0.99),
        stored_array(old, "changes/size")[0],
    )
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
    """The array for a key of the present format. `start` is its value in a new forecaster."""
    *path, part, name = ["", *key.split("/")]
    if part not in ("guard", "scaler"):
        return stored_array(old, key)
    prefix = "/".join(path[1:])
    return upgrade_tensor(f"{part}/{name}", lambda key: stored_array(old, f"{prefix}/{key}"), start)
