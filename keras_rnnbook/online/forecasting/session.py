"""A forecaster's whole state, and what it does with a call."""

from collections.abc import Mapping
from typing import Self

import keras
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from keras_rnnbook import _blas, _files
from keras_rnnbook._types import Config
from keras_rnnbook.data.frames import TableLike
from keras_rnnbook.data.intervals import PredictionInterval
from keras_rnnbook.online.atomic import Variables
from keras_rnnbook.online.component import shallow_copy
from keras_rnnbook.online.forecasting import migration, tables
from keras_rnnbook.online.forecasting.ensemble import Ensemble
from keras_rnnbook.online.forecasting.network import (
    borrow_traces,
    check_network,
    default_network,
    make_session,
    run_network,
)
from keras_rnnbook.online.forecasting.tables import FeedChunk, FeedLayout
from keras_rnnbook.online.learning import storage
from keras_rnnbook.online.learning.reporting import Warnings
from keras_rnnbook.online.learning.session import Session

_BLOCK_STEPS = 512  # at a time, so that a long call takes little more memory than its result
_RESTART_MESSAGE = "Starting afresh, as one of the first rows has proved an outlier"


class ForecastSession:
    """A forecaster's whole state. `OnlineForecaster` makes each call on a copy of it.

    Attributes:
        layout: The feed's columns and times, or None before its first rows.
        ensemble: The statistics around the network, or None before the first rows.
        network: The learner that trains the network. The default one is made by the first rows.
    """

    def __init__(self, horizon: int, model: keras.Model | None, options: Config) -> None:
        self._horizon = horizon
        self._options = options
        self.layout: FeedLayout | None = None
        self.ensemble: Ensemble | None = None
        self.network: Session | None = None
        if model is not None:
            self.network = make_session(model, options["update_every"], horizon)

    @property
    def variables(self) -> Variables | None:
        """Those of the network, which a call that fails has to put back."""
        return self.network.variables if self.network else None

    def copy(self) -> Self:
        """Return a session that goes on from here, and shares only the model with this one."""
        clone = shallow_copy(self)
        clone.ensemble = self.ensemble.copy() if self.ensemble else None
        clone.network = self.network.copy() if self.network else None
        return clone

    def update(
        self, rows: TableLike, known: TableLike | None, interval: bool
    ) -> tuple[np.ndarray | PredictionInterval, Warnings]:
        """Return the result of `OnlineForecaster.update`, and what to warn of."""
        chunk = tables.read_chunk(rows, known, self._horizon, self.layout)
        ensemble, network = self._adopt_layout(chunk.layout)
        messages = list(chunk.messages)

        # The first axis holds the forecasts, and then their bounds if those are wanted.
        fields = len(PredictionInterval._fields) if interval else 1
        results = np.empty((fields, len(chunk.row_steps), self._horizon, chunk.layout.channels))
        is_before_first_step = chunk.row_steps < 0
        if is_before_first_step.any():  # Such a row was left out, and repeats the last forecast.
            results[:, is_before_first_step] = np.array(ensemble.latest_forecast())[:fields, None]

        with _blas.one_thread():
            start = 0
            while start < len(chunk.values):
                if ensemble.began_with_outlier():
                    ensemble = self.ensemble = self._new_ensemble(chunk.layout)
                    messages.append(_RESTART_MESSAGE)
                block_steps = ensemble.steps_to_early_check() or _BLOCK_STEPS
                stop = min(start + block_steps, len(chunk.values))
                forecasts, block_messages = self._run_block(ensemble, network, chunk, start, stop)
                messages += block_messages
                block_rows = slice(*np.searchsorted(chunk.row_steps, [start, stop]))
                steps_in_block = chunk.row_steps[block_rows] - start
                results[:, block_rows] = np.array(forecasts[:fields])[:, steps_in_block]
                start = stop

        warnings = network.take_warnings()
        warnings = warnings._replace(messages=(*messages, *warnings.messages))
        return (PredictionInterval(*results) if interval else results[0]), warnings

    def follow_model(self) -> Warnings:
        """Catch up with what was set on the network, and return what to warn of."""
        if not self.network:
            return Warnings()
        self.network.follow_model()
        return self.network.take_warnings()

    def to_arrays(self, with_model: bool) -> tuple[Config | None, dict[str, np.ndarray]]:
        """Return the layout as JSON, and all else as arrays."""
        arrays = {}
        if self.network:
            for key, x in storage.to_arrays(self.network, with_model).items():
                arrays[f"network/{key}"] = x
        if self.ensemble:
            for key, x in self.ensemble.arrays().items():
                arrays[f"ensemble/{key}"] = x
        layout = self.layout.to_json() if self.layout else None
        return layout, arrays

    def restore(
        self, layout: migration.StoredLayout | None, arrays: Mapping[str, np.ndarray]
    ) -> None:
        """Go on from what `to_arrays` returned, in this release or an earlier one."""
        if not layout:
            return
        ensemble, network = self._adopt_layout(migration.upgrade_layout(layout, arrays))
        ensemble.restore(migration.upgrade_ensemble(arrays, ensemble))
        storage.restore(network, _files.arrays_under(arrays, "network"))

    def borrow_traces(self) -> None:
        """Share the traces of other forecasters, if the network is the default one and is new."""
        if self.network and self.layout:
            layout = self.layout
            borrow_traces(self.network, self._horizon, layout.channels, layout.known_inputs)

    def _adopt_layout(self, layout: FeedLayout) -> tuple[Ensemble, Session]:
        """Keep the layout, and return the ensemble and the network, which are made on first use."""
        sizes = self._horizon, layout.channels, layout.known_inputs
        self.layout = layout
        if not self.ensemble:
            self.ensemble = self._new_ensemble(layout)
        if not self.network:
            model = default_network(*sizes, self._options["seed"])
            self.network = make_session(model, self._options["update_every"], self._horizon)
            self.borrow_traces()
        check_network(self.network, *sizes)
        return self.ensemble, self.network

    def _new_ensemble(self, layout: FeedLayout) -> Ensemble:
        return Ensemble(self._horizon, layout.channels, layout.known_inputs, self._options)

    def _run_block(
        self, ensemble: Ensemble, network: Session, chunk: FeedChunk, start: int, stop: int
    ) -> tuple[PredictionInterval, list[str]]:
        """Return the forecasts from some time steps of the chunk, and what to warn of."""
        known = chunk.known[start : stop + self._horizon]
        known_windows = sliding_window_view(known, 1 + self._horizon, axis=0).swapaxes(1, 2)
        examples, messages = ensemble.make_examples(
            chunk.values[start:stop],
            known_windows,
            chunk.calendar_seasons[start:stop],
            describe_reading=chunk.make_describer(start, chunk.layout.names),
            describe_known=chunk.make_describer(start, chunk.layout.known_names),
        )
        outputs = run_network(network, examples.inputs, examples.targets)
        return ensemble.make_forecasts(examples, outputs), messages
