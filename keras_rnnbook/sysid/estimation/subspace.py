"""A linear state-space model without iteration, by regression and a singular value decomposition.

The state is that part of the recent past which best predicts the near future, as in N4SID
(Van Overschee and De Moor 1994). The matrices then follow from one more regression.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from keras_rnnbook.sysid.estimation.fitting import interpolated
from keras_rnnbook.sysid.preparation.records import Pair

_SAMPLES = 8192  # rows of a regression
_LONGEST_RESPONSE = 128


class Linear(NamedTuple):
    matrix: np.ndarray  # from (u, x, 1) to (y, next x)
    states: list[np.ndarray]  # estimated at each row of each part


class Projection:
    """Of the next `window` outputs on the last `window` rows, in complete records."""

    def __init__(self, parts: Sequence[Pair], window: int) -> None:
        signals, inputs = [np.column_stack(part) for part in parts], parts[0][0].shape[1]
        stride, self.inputs = sum(map(len, signals)) // _SAMPLES + 1, inputs
        self.samples = [(z, np.arange(window, len(z) - window + 1, stride)) for z in signals]
        self.past, future = (
            np.concatenate([lagged(z, t, lags) for z, t in self.samples])
            for lags in (np.arange(1, window + 1), -np.arange(window))
        )
        u, y = np.split(future.reshape(len(future), window, -1), [inputs], axis=2)
        drive = np.c_[u.reshape(len(u), window * inputs), np.ones(len(u))]
        free = self.past - drive @ ridge(drive, self.past)  # what later inputs do not tell of it
        y = y.reshape(len(y), -1)
        predictor = ridge(free, y)
        variances, directions = (x[..., ::-1] for x in np.linalg.eigh(covariance(free @ predictor)))
        self.readers = predictor @ directions  # from the past to each further state
        # A state counts if it explains several times what so many regressors would by chance.
        noise = np.var((y - drive @ ridge(drive, y) - free @ predictor) @ directions, axis=0)
        chance = noise * free.shape[1] / len(free)
        self.order = int(np.cumprod(variances > 5 * chance + 1e-5 * variances[0]).sum())


def estimate(projection: Projection, order: int) -> Linear:
    inputs, reader = projection.inputs, projection.readers[:, :order]
    reader = reader @ whitening(projection.past @ reader)
    states = [convolved(np.r_[z[:1], z], reader) for z, _ in projection.samples]
    samples = [
        np.c_[z[t, :inputs], x[t], np.ones(len(t)), z[t, inputs:], x[t + 1]]
        for (z, t), x in zip(projection.samples, states, strict=True)
    ]
    before, after = np.split(np.concatenate(samples), [inputs + order + 1], axis=1)
    matrix = ridge(before, after)
    return Linear(matrix, [x[:-1] for x in states])


def static(parts: Sequence[Pair]) -> Linear:
    """Without states, and all zero."""
    inputs, outputs = (x.shape[1] for x in parts[0])
    return Linear(np.zeros((inputs + 1, outputs)), [y[:, :0] for _, y in parts])


def padded(linear: Linear, poles: np.ndarray, random: np.random.Generator) -> Linear:
    """With further states, which lag random mixtures of the signals and do not act on them yet."""
    extra, reads = len(poles), len(linear.matrix) - 1
    lags = np.r_[random.normal(size=(reads, extra)) * (1 - poles), np.diag(poles), [0 * poles]]
    matrix = np.c_[np.insert(linear.matrix, [reads] * extra, 0, axis=0), lags]
    return Linear(matrix, [np.pad(x, [(0, 0), (0, extra)]) for x in linear.states])


def filled(parts: Sequence[Pair], respond: bool) -> list[Pair]:
    """With straight lines for missing outputs; if `respond`, beside a fitted impulse response."""
    responses = [np.zeros_like(y) for _, y in parts]
    for j in range(parts[0][1].shape[1] * respond):
        rows = [np.flatnonzero(~np.isnan(y[:, j])) for _, y in parts]
        rows = [t[:: sum(map(len, rows)) // _SAMPLES + 1] for t in rows]
        lags = np.arange(
            min(sum(map(len, rows)) // (3 * parts[0][0].shape[1] + 1), _LONGEST_RESPONSE)
        )
        x = np.concatenate([lagged(u, t, lags) for (u, _), t in zip(parts, rows, strict=True)])
        measured = np.concatenate([y[t, j] for (_, y), t in zip(parts, rows, strict=True)])
        taps = ridge(x, measured, 1e-3)
        for (u, _), response in zip(parts, responses, strict=True):
            response[:, j] = convolved(u, taps)
    pairs = zip(parts, responses, strict=True)
    return [(u, r + np.nan_to_num(interpolated(y - r))) for (u, y), r in pairs]


def lagged(x: np.ndarray, rows: np.ndarray, lags: np.ndarray) -> np.ndarray:
    """`x[row - lag]`, lag after lag. Before the record it is taken to have stood still."""
    return x[(rows[:, None] - lags).clip(0)].reshape(len(rows), len(lags) * x.shape[1])


def convolved(x: np.ndarray, taps: np.ndarray) -> np.ndarray:
    """`lagged @ taps` at every row, for lags from 0, without forming that table."""
    rows, width = np.arange(len(x)), x.shape[1]
    total = np.zeros((len(x), *taps.shape[1:]))
    for lag in range(len(taps) // max(width, 1)):
        total += x[(rows - lag).clip(0)] @ taps[lag * width : (lag + 1) * width]
    return total


def ridge(x: np.ndarray, y: np.ndarray, share: float = 1e-9) -> np.ndarray:
    """Least squares on scaled signals, which leaves out what they barely excite."""
    return np.linalg.solve(x.T @ x + share * max(len(x), 1) * np.eye(x.shape[1]), x.T @ y)


def whitening(x: np.ndarray) -> np.ndarray:
    """The matrix that makes the columns uncorrelated and of unit spread, as far as they vary."""
    variances, vectors = np.linalg.eigh(covariance(x))
    return vectors / np.sqrt(np.maximum(variances, 1e-8 * variances.max() + 1e-16))


def covariance(x: np.ndarray) -> np.ndarray:
    x = x - x.mean(axis=0)
    return x.T @ x / len(x)
