"""An identified network on single records, in the user's units."""

from typing import NamedTuple

import numpy as np

from keras_rnnbook import _checks
from keras_rnnbook.sysid import records
from keras_rnnbook.sysid.network import Network, cut
from keras_rnnbook.sysid.records import Columns, Record, Records
from keras_rnnbook.sysid.scaling import Scaling

# `ahead` runs about this many steps at a time, whatever the record's length.
_STEPS_AT_ONCE = 2**18
_WILD = 100  # standard deviations of the records from which the model was identified


class Predictor(NamedTuple):
    network: Network
    inputs: Columns
    outputs: Columns

    def read(self, u: Records | None, y: Records) -> list[tuple[Record, Record]]:
        return records.read_pairs(u, y, self.inputs, self.outputs)

    def state(self, u: np.ndarray, y: np.ndarray) -> np.ndarray:
        network, lags = self.network, self.network.lags
        needed = u[-lags:] if network.has_filter else np.c_[u[-lags:], y[-lags:]]
        if len(y) < lags or np.isnan(needed).any():
            gapped = "u" if np.isnan(u[-lags:]).any() else "y"
            received = f"{len(y)} row(s)" if len(y) < lags else f"NaN among them, in `{gapped}`"
            raise ValueError(
                f"Expected the measured history to end in {lags} complete row(s), the model's "
                f"`lags`. Received {received}."
            )
        if np.isnan(y).all():
            _checks.warn("The history holds no measured output, so the state is a guess.")
        read = slice(None if network.has_filter else -lags, None)
        u, y = _scaled("u", u[read], network.u), _scaled("y", y[read], network.y)
        return network.state_after(u, y)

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
        outputs = network.run(state, _scaled("u", future, network.u)[None])[0]
        if not np.isfinite(outputs).all():
            message = "The free run overflowed: the model is unstable on these inputs."
            _checks.warn(message, RuntimeWarning)
        return network.y.exactly(outputs, back=True)

    def ahead(self, u: np.ndarray, y: np.ndarray, steps: int) -> np.ndarray:
        network, lags, result = self.network, self.network.lags, np.full(y.shape, np.nan)
        if len(y) < lags + steps:
            raise ValueError(
                f"Expected a record of at least {lags + steps} rows: the longest lag, {lags}, and "
                f"steps={steps}. Received {len(y)}."
            )
        u, y = _scaled("u", u, network.u), _scaled("y", y, network.y)
        history, size = network.history(u, y), max(_STEPS_AT_ONCE // (lags + steps), 1)
        for first in range(lags, len(y) - steps + 1, size):
            rows = np.arange(first, min(first + size, len(y) - steps + 1))
            state, (drive, _) = history(rows), cut(u, y, rows, steps)
            whole = ~np.isnan(drive).any(axis=(1, 2)) & ~np.isnan(state).any(axis=1)
            if whole.any():
                result[rows[whole] + steps - 1] = network.run(state[whole], drive[whole])[:, -1]
        return network.y.exactly(result, back=True)


def _scaled(name: str, x: np.ndarray, scaling: Scaling) -> np.ndarray:
    """It warns of values for which neither a prediction nor its interval can be trusted."""
    wild = abs(scaled := scaling.exactly(x)) > _WILD
    for column in np.flatnonzero(wild.any(axis=0)):
        _checks.warn(
            f"Column {column} of `{name}` has values, such as {x[wild[:, column], column][0]:g}, "
            "far outside those from which the model was identified. If they are error codes, the "
            "result is wrong: replace them."
        )
    return scaled
