"""Forecasts of a raw feed, in one line."""

import threading
from collections.abc import Mapping
from functools import partial
from typing import Any

import keras
import numpy as np

from keras_rnnbook import _checks, _files
from keras_rnnbook._types import ArrayLike, Config
from keras_rnnbook.online import packing, tables
from keras_rnnbook.online.ensemble import Ensemble
from keras_rnnbook.online.keeper import tell
from keras_rnnbook.online.network import Network, default_network
from keras_rnnbook.online.scores import Bounded, RunningError
from keras_rnnbook.online.turns import Turns

_ROWS = 512  # at a time, so that a long call takes little more memory than its result
_Held = tuple[list[Any] | None, Mapping[str, np.ndarray]]  # the layout, and all else


class OnlineForecaster:
    """Forecasts every channel of a feed after each row, and learns as the rows come true.

    It blends an autoregression and a recurrent network by how each has fared. No forecast
    depends on a later row, and how the feed is cut into calls makes no difference.

    Args:
        horizon: How many rows ahead to forecast.
        model: A compiled causal model to use as the network. In standard units, it maps a row and
            the known inputs of the next `horizon` rows to `horizon * channels` changes.
        update_every: The rows between the network's updates, as for `rb.OnlineLearner`.
        coverage: The share of readings that the intervals are to hold.
        guard: Whether to leave out wild readings.
        seed: That of the default network's first weights.

    >>> forecaster = rb.OnlineForecaster(horizon=3)
    >>> forecaster.update(np.sin(np.arange(200).reshape(100, 2))).shape
    (100, 3, 2)
    """

    def __init__(
        self,
        horizon: int,
        model: keras.Model | None = None,
        *,
        update_every: int | None = None,
        coverage: float = 0.9,
        guard: bool = True,
        seed: int = 0,
    ) -> None:
        self._horizon = _checks.integer("horizon", horizon)
        Ensemble.check_size(self._horizon, 1, 0)
        self._options: Config = {
            "update_every": _checks.optional_integer("update_every", update_every),
            "coverage": _checks.share("coverage", coverage),
            "guard": bool(_checks.choice("guard", guard, (False, True))),
            "seed": _checks.integer("seed", seed, 0),
        }
        self._network = None if model is None else Network(model, update_every, self._horizon)
        self._layout: tables.Layout | None = None
        self._ensemble: Ensemble | None = None
        self._turns = Turns(threading.RLock(), "Load the last file that was saved")

    def update(
        self, rows: ArrayLike, known: ArrayLike | None = None, *, interval: bool = False
    ) -> Any:
        """Takes the next rows, and returns `(time, horizon, channels)` forecasts in their units.

        Entry `t` is for rows `t + 1` to `t + horizon`, and is made from the rows up to `t`.

        Args:
            rows: An array or a frame, `(time, channels)`, with NaN for a missing reading.
            known: Inputs known in advance, such as a calendar, for these rows and the `horizon`
                after them: `(time + horizon, inputs)`.
            interval: Whether to return `(prediction, lower, upper)`.
        """
        with self._turns.taken():
            forecasts, radii, told = self._update(rows, known, interval)
        tell(told)
        return Bounded(forecasts, forecasts - radii, forecasts + radii) if interval else forecasts

    @property
    def rows_seen(self) -> int:
        """How many rows it has taken, which is where a feed resumes."""
        return self._ensemble.rows_seen if self._ensemble else 0

    @property
    def last_time(self) -> str | None:
        """That of the last row, as ISO text, which an index compares with. None without times."""
        return self._layout.label if self._layout else None

    @property
    def horizon(self) -> int:
        return self._horizon

    @property
    def model(self) -> keras.Model | None:
        """The network. The default one is made by the first `update`."""
        return self._network.model if self._network else None

    @property
    def error(self) -> RunningError:
        """`(model, last_value)`: the running RMSE, `(horizon, channels)`, and the naive one."""
        with self._turns.lock:
            ensemble = self._ensemble
            return ensemble.errors.result() if ensemble else RunningError(np.nan, np.nan)

    def save(self, path: _files.PathLike) -> None:
        """Writes everything needed to continue exactly to one file, replaced atomically."""
        layout, arrays = self._held(with_model=True)
        if self._network:
            self._network.check_loads(_files.section(arrays, "network"))
        header = {"horizon": self._horizon, "options": self._options, "layout": layout}
        _files.save_archive(path, "forecaster", arrays, header)

    @classmethod
    def load(
        cls, path: _files.PathLike, custom_objects: Config | None = None, *, safe_mode: bool = True
    ) -> "OnlineForecaster":
        """Opens a saved forecaster. `safe_mode` is as for `rb.OnlineLearner.load`."""
        arrays, header = _files.load_archive(path, "forecaster", "horizon", "options", "layout")
        stored, model = arrays.get("network/model"), None
        if stored is not None:
            model = packing.unpacked(stored, path, custom_objects, safe_mode)
        forecaster = cls(header["horizon"], model, **header["options"])
        forecaster.__setstate__((header["layout"], arrays))
        return forecaster

    def __reduce__(self) -> tuple[Any, ...]:
        held = self._held(with_model=False)
        return partial(type(self), **self._options), (self._horizon, self.model), held

    def __setstate__(self, held: _Held) -> None:
        layout, arrays = held
        if layout:
            ensemble, network = self._parts(tables.Layout(*layout))
            ensemble.restore(_files.section(arrays, "ensemble"))
            network.__setstate__(_files.section(arrays, "network"))

    def _update(
        self, rows: ArrayLike, known: ArrayLike | None, interval: bool
    ) -> tuple[np.ndarray, np.ndarray, list[str]]:
        """The forecasts, their intervals' radii, and what to tell."""
        x, inputs, times, layout, told = tables.read(rows, known, self._horizon, self._layout)
        ensemble, network = self._parts(layout)
        forecasts = np.empty((len(x), self._horizon, layout.channels))
        radii = np.empty(forecasts.shape if interval else (len(x), 0, 0))
        with self._turns.moving():  # All is checked.
            for start in range(0, len(x), _ROWS):
                at, end = slice(start, start + _ROWS), start + _ROWS + self._horizon
                labels = layout.labels(times, at, ensemble.rows_seen)
                lesson, found = ensemble.lesson(x[at], inputs[start:end], *labels)
                outputs = network.forecast(lesson.inputs, lesson.targets)
                forecasts[at], radius = ensemble.forecasts(lesson, outputs)
                self._layout = layout.after(times, at)
                if interval:
                    radii[at] = radius
                told += found
        told, network.told = told + network.told, []
        return forecasts, radii, told

    def _held(self, with_model: bool) -> _Held:
        with self._turns.taken():
            parts = {
                "network": self._network.arrays(with_model) if self._network else {},
                "ensemble": self._ensemble.arrays() if self._ensemble else {},
            }
            arrays = {f"{key}/{name}": x for key, own in parts.items() for name, x in own.items()}
            return list(self._layout) if self._layout else None, arrays

    def _parts(self, layout: tables.Layout) -> tuple[Ensemble, Network]:
        """Makes them on first use. If they do not fit the layout, nothing changes."""
        sizes, options = (self._horizon, layout.channels, layout.known), self._options
        ensemble = self._ensemble or Ensemble(*sizes, options["coverage"], options["guard"])
        network = self._network or Network(
            default_network(*sizes, options["seed"]), options["update_every"], self._horizon
        )
        network.check(*sizes)
        self._layout, self._ensemble, self._network = layout, ensemble, network
        return ensemble, network
