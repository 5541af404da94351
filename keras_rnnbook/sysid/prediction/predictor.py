"""An identified network on single records, in the user's units."""

from typing import NamedTuple

import numpy as np

from keras_rnnbook import _checks
from keras_rnnbook.sysid.prediction.network import Network, cut
from keras_rnnbook.sysid.prediction.residual import MEMORY, Residual, faults, innovations_of
from keras_rnnbook.sysid.prediction.scaling import Scaling
from keras_rnnbook.sysid.preparation import cleaning, records
from keras_rnnbook.sysid.preparation.records import Columns, Record, Records

# `ahead` runs about this many steps at a time, whatever the record's length.
_STEPS_AT_ONCE = 2**18
_USUAL_RANGE = 2  # standard deviations either side of the identified records' mean


class Predictor(NamedTuple):
    network: Network
    inputs: Columns
    outputs: Columns
    residual: Residual | None = None

    def read(self, u: Records | None, y: Records) -> list[tuple[Record, Record]]:
        pairs = records.read_pairs(u, y, self.inputs, self.outputs)
        return [(self.clean_inputs("u", a), self.clean_outputs("y", b)) for a, b in pairs]

    def clean_inputs(self, name: str, record: Record) -> Record:
        usual = _usual_range(self.network.u)
        values = cleaning.for_prediction(name, record.values, self.inputs, usual, measured=False)
        return record._replace(values=values)

    def clean_outputs(self, name: str, record: Record) -> Record:
        usual = _usual_range(self.network.y)
        values = cleaning.for_prediction(name, record.values, self.outputs, usual, measured=True)
        return record._replace(values=values)

    def without_faults(self, u: np.ndarray, y: np.ndarray) -> np.ndarray:
        """The measured outputs that a prediction starts from."""
        if self.residual is None or self.outputs.codes is False:
            return y
        flags = faults(self.network, self.residual, *self.network.scaled(u, y))
        return cleaning.as_missing("y", y, flags, "outlier(s)")

    def histories(self, u: Records | None, y: Records) -> list[tuple[Record, Record]]:
        pairs = self.read(u, y)
        return [(a, b._replace(values=self.without_faults(a.values, b.values))) for a, b in pairs]

    def state(self, u: np.ndarray, y: np.ndarray) -> np.ndarray:
        """The network's, `(1, size)`, at the end of a history."""
        network, lags = self.network, self.network.lags
        first = 0 if network.has_filter else self._last_start(u, y)
        if len(y) < lags or first < 0 or np.isnan(u[-lags:]).any():
            gapped = "u" if np.isnan(u[-lags:]).any() else "y"
            received = f"{len(y)} row(s)" if len(y) < lags else f"a gap among them, in `{gapped}`"
            raise ValueError(
                f"Expected the measured history to end in {lags} complete row(s), the model's "
                f"`lags`. Received {received}. NaN, an error code and a missing row are gaps."
            )
        if np.isnan(y).all():
            _checks.warn("The history holds no measured output, so the state is a guess.")
        u, y = network.scaled(u[first:], y[first:])
        for row in () if network.has_filter else np.flatnonzero(np.isnan(y).any(axis=1)):
            predicted = network.run(network.history(u, y)(np.array([row])), u[None, row : row + 1])
            y[row] = np.where(np.isnan(y[row]), predicted[0, 0], y[row])
        return network.state_after(u, y)

    def correction(self, u: np.ndarray, y: np.ndarray, steps: int) -> np.ndarray:
        """What the residual model adds at the steps after a history, in scaled units."""
        if self.residual is None:
            return np.zeros((steps, y.shape[1]))
        u, y = self.network.scaled(u, y)
        innovations = innovations_of(
            self.network, self.network.history(u, y), u, y, len(y) - MEMORY
        )
        return self.residual(y, innovations, np.array([len(y)]), np.arange(steps))[0]

    def free_run(
        self, u: np.ndarray, y: np.ndarray, future: np.ndarray, corrected: bool = False
    ) -> np.ndarray:
        network, state = self.network, self.state(u, y)
        if np.isnan(future).any():
            raise ValueError(
                "Expected inputs without gaps for a free run. Received NaN, an error code or a "
                f"missing row {np.argwhere(np.isnan(future))[0, 0] + 1} step(s) after the measured "
                "outputs. Fill the gap, or simulate each side of it."
            )
        if not len(future):
            return y[:0]
        outputs = network.run(state, network.u.exactly(future)[None])[0]
        if not np.isfinite(outputs).all():
            message = "The free run overflowed: the model is unstable on these inputs."
            _checks.warn(message, RuntimeWarning)
        if corrected:
            outputs += self.correction(u, y, len(future))
        return network.y.exactly(outputs, back=True)

    def ahead(self, u: np.ndarray, y: np.ndarray, steps: int) -> np.ndarray:
        network, lags, result = self.network, self.network.lags, np.full(y.shape, np.nan)
        if len(y) < lags + steps:
            raise ValueError(
                f"Expected a record of at least {lags + steps} rows: the longest lag, {lags}, and "
                f"steps={steps}. Received {len(y)}."
            )
        u, y = network.scaled(u, y)
        history, size = network.history(u, y), max(_STEPS_AT_ONCE // (lags + steps + MEMORY), 1)
        innovations = innovations_of(network, history, u, y) if self.residual else y
        for first in range(lags, len(y) - steps + 1, size):
            rows = np.arange(first, min(first + size, len(y) - steps + 1))
            state, (drive, _) = history(rows), cut(u, y, rows, steps)
            whole = ~np.isnan(drive).any(axis=(1, 2)) & ~np.isnan(state).any(axis=1)
            if whole.any():
                found = network.run(state[whole], drive[whole])[:, -1]
                if self.residual:
                    found += self.residual(y, innovations, rows[whole], np.array([steps - 1]))[:, 0]
                result[rows[whole] + steps - 1] = found
        return network.y.exactly(result, back=True)

    def _last_start(self, u: np.ndarray, y: np.ndarray) -> int:
        """The first of the latest `lags` complete rows, or -1. Predictions bridge later gaps."""
        lags, gaps = self.network.lags, np.isnan(np.c_[u, y])
        starts = [
            part.stop - lags for part in records.between(gaps) if part.stop - part.start >= lags
        ]
        return starts[-1] if starts and not np.isnan(u[starts[-1] :]).any() else -1


def _usual_range(scaling: Scaling) -> tuple[np.ndarray, np.ndarray]:
    low, high = scaling.exactly(np.array([[-_USUAL_RANGE], [_USUAL_RANGE]]), back=True)
    return low, high
