"""Applies an identified network and its residual model to single records in the user's units."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from keras_rnnbook import _checks
from keras_rnnbook.sysid.prediction.layers import Scaling
from keras_rnnbook.sysid.prediction.network import PlantNetwork, StateLookup
from keras_rnnbook.sysid.prediction.residual import (
    LOOKBACK,
    ResidualModel,
    compute_innovations,
    find_faults,
)
from keras_rnnbook.sysid.preparation import cleaning, records
from keras_rnnbook.sysid.preparation.records import Columns, Record, Records
from keras_rnnbook.sysid.preparation.signals import cut_runs, slices_between

_STEPS_AT_ONCE = 2**18  # that `predict_ahead` holds in memory, whatever the record's length
_USUAL_DEVIATIONS = 2  # on either side of the mean, which span a channel's usual range


class MeasuredHistory:
    """The inputs and outputs of one recording, and a network's states along it.

    The states are estimated once and then shared, as a Kalman filter is costly.
    """

    def __init__(self, network: PlantNetwork, u: np.ndarray, y: np.ndarray) -> None:
        self._network = network
        self.u = u
        self.y = y
        self.scaled_u, self.scaled_y = network.to_scaled(u, y)

    def __len__(self) -> int:
        return len(self.y)

    @cached_property
    def states_before(self) -> StateLookup:
        """The function that gives the state before any of its time steps."""
        return self._network.estimate_states(self.scaled_u, self.scaled_y)

    def innovations(self, first: int = 0) -> np.ndarray:
        """Return the scaled one-step errors from the time step `first` on."""
        return compute_innovations(
            self._network, self.states_before, self.scaled_u, self.scaled_y, first
        )

    def steps_since_measurement(self) -> int:
        """Return the number of time steps at its end in which no output was measured."""
        is_unmeasured = np.isnan(self.y).all(axis=1)
        return int(np.logical_and.accumulate(is_unmeasured[::-1]).sum())


class Predictor(NamedTuple):
    """All that an identified model needs to predict."""

    network: PlantNetwork
    inputs: Columns
    outputs: Columns
    residual_model: ResidualModel | None = None

    def read(self, u: Records | None, y: Records) -> list[tuple[Record, Record]]:
        """Return the inputs and the outputs of each recording, without error codes or spikes."""
        pairs = []
        for u_record, y_record in records.read_pairs(u, y, self.inputs, self.outputs):
            pairs.append((self.clean_inputs("u", u_record), self.clean_outputs("y", y_record)))
        return pairs

    def clean_inputs(self, name: str, record: Record) -> Record:
        """Return a record of inputs with NaN for its error codes."""
        usual = _usual_range(self.network.u_scaling)
        values = cleaning.clean_for_prediction(
            name, record.values, self.inputs, usual, measured=False
        )
        return record._replace(values=values)

    def clean_outputs(self, name: str, record: Record) -> Record:
        """Return a record of outputs with NaN for its error codes and spikes."""
        usual = _usual_range(self.network.y_scaling)
        values = cleaning.clean_for_prediction(
            name, record.values, self.outputs, usual, measured=True
        )
        return record._replace(values=values)

    def make_history(self, u: np.ndarray, y: np.ndarray) -> MeasuredHistory:
        """Return the history to predict from, with NaN for readings that the model finds faulty."""
        history = MeasuredHistory(self.network, u, y)
        if self.residual_model is None or self.outputs.codes is False:
            return history
        is_fault = find_faults(
            self.network,
            self.residual_model,
            history.states_before,
            history.scaled_u,
            history.scaled_y,
        )
        if not is_fault.any():
            return history
        without_faults = cleaning.mark_missing("y", y, is_fault, "outlier(s)")
        return MeasuredHistory(self.network, u, without_faults)

    def final_state(self, history: MeasuredHistory) -> np.ndarray:
        """Return the network's state at the end of a history, `(1, size)`."""
        network = self.network
        lags = network.lags
        first = 0 if network.has_filter else self._last_complete_start(history)
        has_input_gap = np.isnan(history.u[-lags:]).any()
        if len(history) < lags or first is None or has_input_gap:
            if len(history) < lags:
                received = f"{len(history)} row(s)"
            else:
                received = f"a gap among them, in `{'u' if has_input_gap else 'y'}`"
            raise ValueError(
                f"Expected the measured history to end in {lags} complete row(s), the model's "
                f"`lags`. Received {received}. NaN, an error code and a missing row are gaps."
            )
        if np.isnan(history.y).all():
            _checks.warn("The history holds no measured output, so the state is a guess.")
        if network.has_filter:
            return history.states_before(np.array([len(history)]))
        u = history.scaled_u[first:]
        y = self._predict_missing_outputs(u, history.scaled_y[first:])
        return network.state_after(u, y)

    def corrections(self, history: MeasuredHistory, steps: int) -> np.ndarray:
        """Return what the residual model adds after a history, `(steps, outputs)`, scaled."""
        if self.residual_model is None:
            return np.zeros((steps, self.network.output_count))
        innovations = history.innovations(first=len(history) - LOOKBACK)
        origins = np.array([len(history)])
        return self.residual_model.corrections(
            history.scaled_y, innovations, origins, np.arange(steps)
        )[0]

    def free_run(
        self, history: MeasuredHistory, future_u: np.ndarray, corrected: bool = False
    ) -> np.ndarray:
        """Return the outputs after a history. If `corrected`, the residual model is added."""
        network = self.network
        state = self.final_state(history)
        if np.isnan(future_u).any():
            first_gap = np.argwhere(np.isnan(future_u))[0, 0]
            raise ValueError(
                "Expected inputs without gaps for a free run. Received NaN, an error code or a "
                f"missing row {first_gap + 1} step(s) after the measured outputs. Fill the gap, "
                "or simulate each side of it."
            )
        if not len(future_u):
            return history.y[:0]
        outputs = network.run(state, network.u_scaling.to_scaled(future_u)[None])[0]
        if not np.isfinite(outputs).all():
            message = "The free run overflowed: the model is unstable on these inputs."
            _checks.warn(message, RuntimeWarning)
        if corrected:
            outputs += self.corrections(history, len(future_u))
        return network.y_scaling.to_user_units(outputs)

    def predict_ahead(self, history: MeasuredHistory, steps: int) -> np.ndarray:
        """Return each output as predicted `steps` earlier, or NaN if that was not possible."""
        network = self.network
        lags = network.lags
        if len(history) < lags + steps:
            raise ValueError(
                f"Expected a record of at least {lags + steps} rows: the longest lag, {lags}, and "
                f"steps={steps}. Received {len(history)}."
            )
        u, y = history.scaled_u, history.scaled_y
        if self.residual_model:
            innovations = history.innovations()
        predictions = np.full(y.shape, np.nan)
        all_origins = np.arange(lags, len(y) - steps + 1)
        origins_at_once = max(_STEPS_AT_ONCE // (lags + steps + LOOKBACK), 1)
        for first in range(0, len(all_origins), origins_at_once):
            origins = all_origins[first : first + origins_at_once]
            states = history.states_before(origins)
            run_inputs, _ = cut_runs(u, y, origins, steps)
            usable = ~np.isnan(run_inputs).any(axis=(1, 2)) & ~np.isnan(states).any(axis=1)
            if not usable.any():
                continue
            origins = origins[usable]
            outputs = network.run(states[usable], run_inputs[usable])[:, -1]
            if self.residual_model:
                last_step = np.array([steps - 1])
                outputs += self.residual_model.corrections(y, innovations, origins, last_step)[:, 0]
            predictions[origins + steps - 1] = outputs
        return network.y_scaling.to_user_units(predictions)

    def _last_complete_start(self, history: MeasuredHistory) -> int | None:
        """Return where the latest `lags` complete steps begin, unless an input gap follows them."""
        lags = self.network.lags
        spans = slices_between(np.isnan(np.c_[history.u, history.y]))
        starts = [span.stop - lags for span in spans if span.stop - span.start >= lags]
        if not starts or np.isnan(history.u[starts[-1] :]).any():
            return None
        return starts[-1]

    def _predict_missing_outputs(self, u: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return scaled outputs with each missing one replaced by its one-step prediction."""
        y = y.copy()
        for step in np.flatnonzero(np.isnan(y).any(axis=1)):
            state = self.network.state_after(u[:step], y[:step])
            predicted = self.network.run(state, u[None, step : step + 1])[0, 0]
            y[step] = np.where(np.isnan(y[step]), predicted, y[step])
        return y


def _usual_range(scaling: Scaling) -> tuple[np.ndarray, np.ndarray]:
    """Return the lows and the highs of the records from which a scaling was set."""
    low, high = scaling.to_user_units(np.array([[-_USUAL_DEVIATIONS], [_USUAL_DEVIATIONS]]))
    return low, high
