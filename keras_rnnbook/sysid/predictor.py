"""An identified network on single records, in the user's units."""

import warnings
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from keras_rnnbook.sysid import records
from keras_rnnbook.sysid.network import NamedState, Network
from keras_rnnbook.sysid.records import Columns, Record, Records

# `ahead` runs about this many steps at a time, whatever the record's length.
_STEPS_AT_ONCE = 2**18


class Predictor(NamedTuple):
    network: Network
    inputs: Columns
    outputs: Columns

    def read(self, u: Records | None, y: Records) -> list[tuple[Record, Record]]:
        return records.read_pairs(u, y, self.inputs, self.outputs)

    def state(self, u: np.ndarray, y: np.ndarray) -> NamedState:
        network, lags = self.network, self.network.lags
        if len(y) < lags or np.isnan(u[-lags:]).any() or np.isnan(y[-lags:]).any():
            received = f"{len(y)} row(s)" if len(y) < lags else "NaN among them"
            raise ValueError(
                f"Expected the measured history to end in {lags} complete row(s), the longest "
                f"lag. Received {received}."
            )
        return network.state_after(*network.scaled(u[None, -lags:], y[None, -lags:]))

    def free_run(self, u: np.ndarray, y: np.ndarray, future: np.ndarray) -> np.ndarray:
        network, state = self.network, self.state(u, y)
        if np.isnan(future).any():
            raise ValueError(
                "Expected inputs without gaps for a free run. Received NaN "
                f"{np.argwhere(np.isnan(future))[0, 0] + 1} row(s) after the measured outputs. "
                "Fill the gap, or simulate each side of it."
            )
        if not len(future):
            return y[:0]
        outputs = network.run(state, network.u.exactly(future)[None])[0]
        if not np.isfinite(outputs).all():
            message = "The free run overflowed: the model is unstable on these inputs."
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        return network.y.exactly(outputs, back=True)

    def ahead(self, u: np.ndarray, y: np.ndarray, steps: int) -> np.ndarray:
        network, lags, result = self.network, self.network.lags, np.full(y.shape, np.nan)
        if len(y) < lags + steps:
            raise ValueError(
                f"Expected a record of at least {lags + steps} rows: the longest lag, {lags}, and "
                f"steps={steps}. Received {len(y)}."
            )
        u, y = (
            sliding_window_view(x, lags + steps, axis=0).swapaxes(1, 2)
            for x in network.scaled(u, y)
        )
        size = max(_STEPS_AT_ONCE // (lags + steps), 1)
        for start in range(0, len(y), size):
            drive, past = u[start : start + size], y[start : start + size, :lags]
            whole = ~np.isnan(drive).any(axis=(1, 2)) & ~np.isnan(past).any(axis=(1, 2))
            if whole.any():
                state = network.state_after(drive[whole, :lags], past[whole])
                rows = start + np.flatnonzero(whole) + lags + steps - 1
                result[rows] = network.run(state, drive[whole, lags:])[:, -1]
        return network.y.exactly(result, back=True)
