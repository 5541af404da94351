"""A forecaster's whole state, and what it does with a call."""

import copy
from collections.abc import Mapping
from typing import Any, Self

import keras
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from keras_rnnbook import _blas, _files
from keras_rnnbook._types import ArrayLike, Config
from keras_rnnbook.data.intervals import PredictionInterval
from keras_rnnbook.online.atomic import Variables
from keras_rnnbook.online.forecasting import migration, tables
from keras_rnnbook.online.forecasting.ensemble import Ensemble
from keras_rnnbook.online.forecasting.network import (
    check_network,
    default_network,
    make_session,
    run_network,
)
from keras_rnnbook.online.learning import storage
from keras_rnnbook.online.learning.session import Session, Warnings

_STEPS = 512  # at a time, so that a long call takes little more memory than its result


class ForecastSession:
    """`OnlineForecaster` makes each call on a copy of this. The first rows make its parts."""

    def __init__(self, horizon: int, model: keras.Model | None, options: Config) -> None:
        self._horizon = horizon
        self._options = options
        self.layout: tables.Layout | None = None
        self.ensemble: Ensemble | None = None
        self.network = (
            None if model is None else make_session(model, options["update_every"], horizon)
        )

    @property
    def variables(self) -> Variables | None:
        return self.network.variables if self.network else None

    def copy(self) -> Self:
        """Return a session that goes on from here, and shares only the model with this one."""
        clone = copy.copy(self)
        clone.ensemble = self.ensemble and self.ensemble.copy()
        clone.network = self.network and self.network.copy()
        return clone

    def update(
        self, rows: ArrayLike, known: ArrayLike | None, interval: bool
    ) -> tuple[np.ndarray, Warnings]:
        """Return the forecasts, with their bounds if those are wanted, and what to warn of."""
        call = tables.read(rows, known, self._horizon, self.layout)
        ensemble, network = self._parts(self.layout or call.layout)
        result = np.empty((3 if interval else 1, len(call.steps), *ensemble.forecast.shape))
        # A row before the call's first step was left out, and repeats the forecast that stands.
        standing = bounded(ensemble.forecast, ensemble.radius, ensemble.floor)
        result[:, call.steps < 0] = np.array(standing)[: len(result), None]
        told = list(call.notes)
        with _blas.one_thread():
            start = 0
            while start < len(call.values):
                if ensemble.began_with_outlier():
                    ensemble = self.ensemble = self._new_ensemble(call.layout)
                    told.append("Starting afresh, as one of the first rows has proved an outlier")
                stop = min(start + (ensemble.steps_to_check() or _STEPS), len(call.values))
                bounds, found = _advance(ensemble, network, call, slice(start, stop))
                own = slice(*np.searchsorted(call.steps, [start, stop]))
                result[:, own] = np.array(bounds[: len(result)])[:, call.steps[own] - start]
                start, told = stop, told + found
        self.layout = call.layout
        warnings = network.take_warnings()
        return result, warnings._replace(messages=(*told, *warnings.messages))

    def follow_model(self) -> Warnings:
        """Catch up with what was set on the network, and return what to warn of."""
        if not self.network:
            return Warnings()
        self.network.follow_model()
        return self.network.take_warnings()

    def to_arrays(self, with_model: bool) -> tuple[Config | None, dict[str, np.ndarray]]:
        """Return the layout as JSON, and all else as arrays."""
        parts = {
            "network": storage.to_arrays(self.network, with_model) if self.network else {},
            "ensemble": self.ensemble.arrays() if self.ensemble else {},
        }
        arrays = {f"{key}/{name}": x for key, own in parts.items() for name, x in own.items()}
        return self.layout.to_json() if self.layout else None, arrays

    def restore(self, layout: Config | list[Any] | None, arrays: Mapping[str, np.ndarray]) -> None:
        """Go on from what `to_arrays` returned, in this release or an earlier one."""
        if layout:
            ensemble, network = self._parts(migration.layout_of_forecaster(layout, arrays))
            ensemble.restore(migration.ensemble_of_forecaster(arrays, ensemble))
            storage.restore(network, _files.arrays_under(arrays, "network"))

    def _new_ensemble(self, layout: tables.Layout) -> Ensemble:
        return Ensemble(self._horizon, layout.channels, layout.known, self._options)

    def _parts(self, layout: tables.Layout) -> tuple[Ensemble, Session]:
        """Return the ensemble and the network, which are made on first use."""
        sizes = self._horizon, layout.channels, layout.known
        self.layout = layout
        self.ensemble = self.ensemble or self._new_ensemble(layout)
        if not self.network:
            model = default_network(*sizes, self._options["seed"])
            self.network = make_session(model, self._options["update_every"], self._horizon)
        check_network(self.network, *sizes)
        return self.ensemble, self.network


def _advance(
    ensemble: Ensemble, network: Session, call: tables.Call, steps: slice
) -> tuple[PredictionInterval, list[str]]:
    horizon = len(ensemble.forecast)
    known = sliding_window_view(call.known[steps.start : steps.stop + horizon], horizon + 1, axis=0)
    examples, told = ensemble.examples(
        call.values[steps], known.swapaxes(1, 2), call.calendars[steps], call.places(steps.start)
    )
    outputs = run_network(network, examples.inputs, examples.targets)
    return bounded(*ensemble.forecasts(examples, outputs), examples.floor[:, None]), told


def bounded(forecast: np.ndarray, radius: np.ndarray, floor: np.ndarray) -> PredictionInterval:
    return PredictionInterval(forecast, np.maximum(forecast - radius, floor), forecast + radius)
