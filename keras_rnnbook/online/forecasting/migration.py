"""Brings a forecaster that release 0.2 stored, in format 2, into the present format."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from keras_rnnbook import _files
from keras_rnnbook._types import Config
from keras_rnnbook.data.frames import TableForm
from keras_rnnbook.data.times import make_index, parse_times
from keras_rnnbook.online.component import Component, stored_array
from keras_rnnbook.online.forecasting.clock import Clock, place_rows
from keras_rnnbook.online.forecasting.tables import FeedLayout
from keras_rnnbook.online.preprocessing.migration import upgrade_tensor

StoredLayout: TypeAlias = Config | list[Any]  # It is a list in format 2.
_Arrays: TypeAlias = Mapping[str, np.ndarray]

_BLEND_COUNT = 100  # the time steps for which the blends' first weights count
_UNTRAINED_WEIGHT = 0.01

# For some beginnings of present keys, what they were in format 2.
_OLD_PREFIXES = {
    "linear/lags/": "linear/",
    "linear/age": "age",
    "known/ahead/": "known/",
    "naive/latest": "linear/level",
    "recent_real": "recent",
}
# Format 2 had nothing for the keys that begin so.
_NEW_PREFIXES = (
    "linear/history/",
    "linear/regression/",
    "linear/blend/",
    "linear/outlier",
    "blend/",
    "linear_forecasts/",
    "misses/",
    "season_errors/",
    "known/present/",
    "known/low",
    "known/high",
    "known/notice",
)


def upgrade_layout(layout: StoredLayout, arrays: _Arrays) -> FeedLayout:
    """Return the layout that a file of any format holds."""
    if isinstance(layout, dict):
        return FeedLayout.from_json(layout)
    channels, known_inputs, names, known_names, _, step, last_label = layout
    library = "pandas" if names or last_label else None
    form = TableForm(rank=2, library=library, columns=names or list(range(channels)))
    rows_seen = int(stored_array(arrays, "ensemble/linear/rows"))
    clock = _make_clock(last_label, step)
    return FeedLayout(channels, known_inputs, names, known_names, form, rows_seen, clock)


def upgrade_ensemble(arrays: _Arrays, fresh: Component) -> _Arrays:
    """Return the ensemble's arrays under their present keys, from a file of any format.

    All that format 2 had learned goes on. The regression starts from the time steps that it kept.

    Args:
        arrays: All those of the file.
        fresh: A new ensemble, whose arrays stand for those that format 2 lacks.
    """
    old = _files.arrays_under(arrays, "ensemble")
    if "network/format" in arrays:
        return old
    initial = fresh.arrays()
    derived = _derive_history(old) | _derive_latest_forecast(old)
    for key, x in _derive_blends(old).items():
        derived[key] = np.broadcast_to(x, initial[key].shape)

    upgraded = {}
    for key, initial_value in initial.items():
        if key in derived:
            upgraded[key] = derived[key]
        elif key.startswith(_NEW_PREFIXES):
            upgraded[key] = initial_value
        else:
            upgraded[key] = _upgrade_array(old, _old_key(key), initial_value)
    return upgraded


def _make_clock(last_label: str | None, step: float | None) -> Clock | None:
    """Return the clock of a feed that has had one row, with this label."""
    times = parse_times(make_index([last_label])) if last_label else None
    if times is None:
        return None
    clock = place_rows(None, times, np.zeros((1, 1))).clock
    return clock._replace(step=step) if clock else None


def _derive_history(old: _Arrays) -> dict[str, np.ndarray]:
    """Return a history of the autoregression's path, which is relative to the level."""
    rows_seen = int(stored_array(old, "linear/rows"))
    path = stored_array(old, "linear/path").T[-rows_seen:]
    has_known_inputs = stored_array(old, "known/count").size > 0
    return {
        "linear/history/steps": np.array(len(path)),
        "linear/history/known_since": np.array(len(path) if has_known_inputs else 0),
        "linear/history/first": stored_array(old, "linear/level"),
        "linear/history/values": path,
        "linear/history/measured": stored_array(old, "linear/measured").T[-rows_seen:],
    }


def _derive_latest_forecast(old: _Arrays) -> dict[str, np.ndarray]:
    """Return the latest forecast, which format 2 held only among those that wait to be scored."""
    radii = stored_array(old, "intervals/issued/ring") * stored_array(old, "widening/ring")
    return {
        "linear/next": stored_array(old, "linear/level") + stored_array(old, "linear/next"),
        "forecast": stored_array(old, "errors/made/ring")[0, -1, 0],
        "radius": radii[0, -1],
    }


def _derive_blends(old: _Arrays) -> dict[str, ArrayLike]:
    """Return blends that start on what has been trained: the autoregressions and the network."""
    network = stored_array(old, "blend/weights")[2].clip(_UNTRAINED_WEIGHT, 1 - _UNTRAINED_WEIGHT)
    change_scale = stored_array(old, "changes/size")[0]
    untrained = np.full(len(change_scale), _UNTRAINED_WEIGHT)
    autoregression = 0.5 - untrained
    shares_by_prefix = {
        "linear/blend/": [untrained, autoregression, autoregression, *[untrained] * 3],
        "blend/": [1 - network, network, untrained],
    }
    arrays: dict[str, ArrayLike] = {}
    for prefix, shares in shares_by_prefix.items():
        weights = np.transpose(shares) / np.sum(shares, axis=0)[:, None]
        # Independent errors with these variances would have given those weights.
        variances = change_scale[:, None] ** 2 * weights.min(axis=1, keepdims=True) / weights
        arrays[prefix + "weights"] = weights
        arrays[prefix + "products"] = variances[..., None] * np.eye(len(shares))
        arrays[prefix + "count"] = _BLEND_COUNT
    return arrays


def _old_key(key: str) -> str:
    for prefix, old_prefix in _OLD_PREFIXES.items():
        if key.startswith(prefix):
            return old_prefix + key.removeprefix(prefix)
    return key


def _upgrade_array(old: _Arrays, key: str, initial_value: np.ndarray) -> np.ndarray:
    """Return the stored array, or make it from the stored ones if it is a preprocessor's."""
    path, _, name = key.rpartition("/")
    owner, _, part = path.rpartition("/")
    if part not in ("guard", "scaler"):
        return stored_array(old, key)

    def read(old_name: str) -> np.ndarray:
        return stored_array(old, f"{owner}/{old_name}")

    return upgrade_tensor(f"{part}/{name}", read, initial_value)
