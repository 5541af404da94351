"""Forecasts of a raw feed, in one line."""

import threading
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import keras
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from keras_rnnbook import _blas, _checks, _files
from keras_rnnbook._types import ArrayLike, Config
from keras_rnnbook.data.outliers import ErrorCodes, checked_codes
from keras_rnnbook.online import migration, packing, tables
from keras_rnnbook.online.ensemble import Ensemble
from keras_rnnbook.online.keeper import tell
from keras_rnnbook.online.network import Network, default_network
from keras_rnnbook.online.scores import Bounded, RunningError
from keras_rnnbook.online.turns import Turns

_STEPS = 512  # at a time, so that a long call takes little more memory than its result
_Held = tuple[Config | list[Any] | None, Mapping[str, np.ndarray]]  # the layout, and all else


class OnlineForecaster:
    """Forecasts every channel of a feed after each row, and learns as the rows come true.

    It blends linear regressions by how each has fared, and a recurrent network corrects them. No
    forecast depends on a later row, and how the feed is cut into calls makes no difference.

    Args:
        horizon: How many time steps ahead to forecast.
        model: A compiled causal model to use as the network. In standard units, it maps a row and
            the known inputs of the next `horizon` rows to `horizon * channels` changes.
        season: The steps in a season, or a list of such numbers. By default they are found from
            the times and the values. An empty list means none.
        update_every: The steps between the network's updates, as for `rb.OnlineLearner`.
        coverage: The share of readings that the intervals are to hold.
        guard: Whether to leave out error codes and outliers.
        error_codes: Values that stand for a missing reading, besides those that the guard
            recognises. With False, it recognises none.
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
        season: int | Sequence[int] | None = None,
        update_every: int | None = None,
        coverage: float = 0.9,
        guard: bool = True,
        error_codes: ErrorCodes = None,
        seed: int = 0,
    ) -> None:
        self._horizon = _checks.integer("horizon", horizon)
        self._options: Config = {
            "season": _checked_seasons(season),
            "error_codes": checked_codes(error_codes),
            "update_every": _checks.optional_integer("update_every", update_every),
            "coverage": _checks.fraction("coverage", coverage),
            "guard": bool(_checks.choice("guard", guard, (False, True))),
            "seed": _checks.integer("seed", seed, 0),
        }
        Ensemble.check_size(self._horizon, 1, 0, self._options["season"])
        self._network = None if model is None else Network(model, update_every, self._horizon)
        self._layout: tables.Layout | None = None
        self._ensemble: Ensemble | None = None
        self._turns = Turns(threading.RLock(), "Load the last file that was saved")

    def update(
        self, rows: ArrayLike, known: ArrayLike | None = None, *, interval: bool = False
    ) -> Any:
        """Takes the next rows, and returns `(time, horizon, channels)` forecasts in their units.

        Entry `t` is for the `horizon` time steps after row `t`, and is made from the rows up to it.

        Args:
            rows: An array or a frame, `(time, channels)`, with NaN for a missing reading.
            known: Inputs known in advance, such as a calendar, for these rows and the `horizon`
                after them: `(time + horizon, inputs)`.
            interval: Whether to return `(prediction, lower, upper)`.
        """
        with self._turns.taken():
            result, told = self._update(rows, known, interval)
        tell(told)
        return Bounded(*result) if interval else result[0]

    def forecast(self, *, interval: bool = False) -> Any:
        """The latest forecast, `(horizon, channels)`, in the form of the latest rows.

        A frame or a series has the feed's columns, and the times that the forecast is for.

        Args:
            interval: Whether to return `(prediction, lower, upper)`.
        """
        with self._turns.taken():
            if not (self._layout and self._ensemble):
                raise ValueError("Expected a forecaster that has had rows. Call `update` first.")
            latest = self._ensemble
            bounds = _bounded(latest.forecast.copy(), latest.radius, latest.floor)
            if interval:
                return Bounded(*map(self._layout.labelled, bounds))
            return self._layout.labelled(bounds[0])

    @property
    def rows_seen(self) -> int:
        """How many rows it has taken, which is where a feed resumes."""
        return self._layout.rows if self._layout else 0

    @property
    def last_time(self) -> Any:
        """That of the last row, which the feed's index compares with. None without times.

        It is ISO text or a number. Text such as 31/01/2026 does not sort by time, so for that it is
        a `pd.Timestamp`, to compare with the parsed index.
        """
        return self._layout.clock.last_time if self._layout and self._layout.clock else None

    @property
    def seasons(self) -> list[int]:
        """Those in use, in steps. One is taken up after one and a half to three cycles."""
        return self._ensemble.linear.regression.seasons.tolist() if self._ensemble else []

    @property
    def horizon(self) -> int:
        return self._horizon

    @property
    def model(self) -> keras.Model | None:
        """The network. The default one is made by the first `update`."""
        return self._network.model if self._network else None

    @property
    def error(self) -> RunningError:
        """The running RMSE, `(horizon, channels)`, beside those of the naive forecasts."""
        with self._turns.lock:
            ensemble = self._ensemble
            return ensemble.error() if ensemble else RunningError(np.nan, np.nan)

    def save(self, path: _files.PathLike) -> None:
        """Writes everything needed to continue exactly to one file, replaced atomically."""
        layout, arrays = self._held(with_model=True)
        if self._network:
            self._network.check_loads(_files.arrays_under(arrays, "network"))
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
            ensemble, network = self._parts(migration.layout_of_forecaster(layout, arrays))
            ensemble.restore(migration.ensemble_of_forecaster(arrays, ensemble))
            network.__setstate__(_files.arrays_under(arrays, "network"))

    def _update(
        self, rows: ArrayLike, known: ArrayLike | None, interval: bool
    ) -> tuple[np.ndarray, list[str]]:
        """The forecasts, with their bounds if those are wanted, and what to warn of."""
        call = tables.read(rows, known, self._horizon, self._layout)
        ensemble, network = self._parts(self._layout or call.layout)
        result = np.empty((3 if interval else 1, len(call.steps), *ensemble.forecast.shape))
        # A row before the call's first step was left out, and repeats the forecast that stands.
        standing = _bounded(ensemble.forecast, ensemble.radius, ensemble.floor)
        result[:, call.steps < 0] = np.array(standing)[: len(result), None]
        told = list(call.notes)
        with self._turns.moving(), _blas.one_thread():  # All is checked.
            start = 0
            while start < len(call.values):
                if ensemble.began_with_outlier():
                    ensemble = self._ensemble = self._new_ensemble(call.layout)
                    told.append("Starting afresh, as one of the first rows has proved an outlier")
                stop = min(start + (ensemble.steps_to_check() or _STEPS), len(call.values))
                bounds, found = _advance(ensemble, network, call, slice(start, stop))
                own = slice(*np.searchsorted(call.steps, [start, stop]))
                result[:, own] = np.array(bounds[: len(result)])[:, call.steps[own] - start]
                start, told = stop, told + found
            self._layout = call.layout
        told, network.told = told + network.told, []
        return result, told

    def _held(self, with_model: bool) -> _Held:
        with self._turns.taken():
            parts = {
                "network": self._network.arrays(with_model) if self._network else {},
                "ensemble": self._ensemble.arrays() if self._ensemble else {},
            }
            arrays = {f"{key}/{name}": x for key, own in parts.items() for name, x in own.items()}
            return self._layout.to_json() if self._layout else None, arrays

    def _new_ensemble(self, layout: tables.Layout) -> Ensemble:
        return Ensemble(self._horizon, layout.channels, layout.known, self._options)

    def _parts(self, layout: tables.Layout) -> tuple[Ensemble, Network]:
        """Makes them on first use. If they do not fit the layout, nothing changes."""
        sizes, options = (self._horizon, layout.channels, layout.known), self._options
        ensemble = self._ensemble or self._new_ensemble(layout)
        network = self._network or Network(
            default_network(*sizes, options["seed"]), options["update_every"], self._horizon
        )
        network.check(*sizes)
        self._layout, self._ensemble, self._network = layout, ensemble, network
        return ensemble, network


def _advance(
    ensemble: Ensemble, network: Network, call: tables.Call, steps: slice
) -> tuple[Bounded, list[str]]:
    horizon = len(ensemble.forecast)
    known = sliding_window_view(call.known[steps.start : steps.stop + horizon], horizon + 1, axis=0)
    examples, told = ensemble.examples(
        call.values[steps], known.swapaxes(1, 2), call.calendars[steps], call.places(steps.start)
    )
    outputs = network.forecast(examples.inputs, examples.targets)
    return _bounded(*ensemble.forecasts(examples, outputs), examples.floor[:, None]), told


def _bounded(forecast: np.ndarray, radius: np.ndarray, floor: np.ndarray) -> Bounded:
    return Bounded(forecast, np.maximum(forecast - radius, floor), forecast + radius)


def _checked_seasons(season: int | Sequence[int] | None) -> list[int] | None:
    if season is None:
        return None
    given = np.ravel(season).tolist()
    return sorted({_checks.integer("season", steps, 2) for steps in given})
