"""A model of what a plant's network leaves unexplained, which corrects its forecasts.

A network is fitted to free runs, so it makes poor use of the measurements. Its errors at each step
ahead are regressed on its latest one-step errors, the innovations. A mean innovation larger than
the records have shown is taken for a sensor's offset. All is in scaled units.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_rnnbook._types import Config
from keras_rnnbook.data.outliers import NEAR, SPIKE, spikes, spikes_among
from keras_rnnbook.sysid.prediction.correction import LEADS
from keras_rnnbook.sysid.prediction.network import History, Network, cut
from keras_rnnbook.sysid.preparation.records import Pair

LAGS, _SPANS = 32, (256, 32)  # of the innovations, singly and as means
MEMORY = max(_SPANS)
_SETTLING = 8  # steps after a filter's start, whose innovations are larger than usual
_ORIGINS, _FOLDS = 4096, 4
_RIDGES = 10.0 ** np.array([-9, -7, -5, -4, -3, -2, -1, 0, 1])
_SIGNIFICANT = 2.5  # standard deviations
_TRIAL_OFFSET, _USUAL_OFFSET = 0.2, 1.0
# A fault is this far from its forecast: in times `largest`, and in standard deviations at least.
_FAULT, _LEAST_FAULT = 3, 0.5
_FAULT_STEPS = 16  # within which the readings return from one


class Samples(NamedTuple):
    """What the regression learns from, with a row for each origin in order of time."""

    x: np.ndarray  # (origins, regressors)
    means: np.ndarray  # of the innovations, (origins, spans, outputs)
    errors: np.ndarray  # that followed, (origins, LEADS - 1, outputs)


class Residual(NamedTuple):
    weights: np.ndarray  # (regressors, LEADS, outputs)
    offset_weights: np.ndarray  # (outputs, LEADS, outputs), on the mean innovation
    usual_means: np.ndarray  # (spans, outputs), which the mean innovations seldom exceed
    largest: np.ndarray  # (outputs,), the innovation past which a reading may be a fault

    @classmethod
    def from_config(cls, config: Config) -> "Residual":
        return cls(**{key: np.array(value) for key, value in config.items()})

    def get_config(self) -> Config:
        return {key: value.tolist() for key, value in zip(self._fields, self, strict=True)}

    def __call__(
        self, y: np.ndarray, innovations: np.ndarray, rows: np.ndarray, steps: np.ndarray
    ) -> np.ndarray:
        """`(rows, steps, outputs)`: the corrections at so many `steps` after each of the `rows`."""
        origins = _after_last_measurement(y, rows)
        leads = np.minimum((rows - origins)[:, None] + steps, LEADS - 1)
        x, means, shares = _regressors(innovations, origins, self.largest)
        offset = np.zeros(means[:, 0].shape)
        # The long span shows a small offset, and the short one a new offset.
        for span, usual in enumerate(self.usual_means):
            excess = means[:, span] - offset
            # The mean of fewer innovations must be larger to count.
            offset += excess * np.clip(2 * abs(excess) * np.sqrt(shares[:, span]) / usual - 2, 0, 1)
        found = np.tensordot(x, self.weights, 1) + np.tensordot(offset, self.offset_weights, 1)
        return np.take_along_axis(found, leads[..., None], axis=1)


@np.errstate(all="ignore")
def innovations_of(
    network: Network, history: History, u: np.ndarray, y: np.ndarray, first: int = 0
) -> np.ndarray:
    """The one-step errors from row `first` on, and NaN where there is none."""
    rows, found = np.arange(max(first, network.lags), len(y)), np.full(y.shape, np.nan)
    for block in np.array_split(rows, len(rows) // _ORIGINS + 1):
        state = history(block) if len(block) else np.zeros((0, 1))
        whole = ~np.isnan(state).any(axis=1) & ~np.isnan(u[block]).any(axis=1)
        if network.has_filter and len(block):
            whole &= ~np.isnan(history((block - _SETTLING).clip(0))).any(axis=1)
        if whole.any():
            found[block[whole]] = (
                y[block[whole]] - network.run(state[whole], u[block[whole], None])[:, 0]
            )
    return np.where(np.isfinite(found), found, np.nan)


@np.errstate(all="ignore")
def faults(network: Network, residual: Residual, u: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Flags for readings that jump far from their forecast, and straight back unless they are last.

    They may lie well within the outputs' range, where only a model can tell.
    """
    history, found = network.history(u, y), np.zeros(y.shape, bool)
    innovations = abs(innovations_of(network, history, u, y))
    typical = np.ma.median(np.ma.masked_invalid(innovations), axis=0).filled(0)
    bound = np.maximum(_FAULT * residual.largest, NEAR * typical).clip(_LEAST_FAULT)
    rows = np.flatnonzero((innovations > bound).any(axis=1))
    # A fault spoils the next forecasts too, so they are judged by a free run from before it.
    for row in rows[np.diff(rows, prepend=-np.inf) > _FAULT_STEPS]:
        span = slice(row, row + _FAULT_STEPS)
        errors = y[span] - network.run(history(np.array([row])), u[None, span])[0]
        distances = np.pad(SPIKE * abs(errors) / bound, [(1, 0), (0, 0)])
        found[span] = spikes(y[row - 1 : span.stop], distances)[1:]
    return found


@np.errstate(all="ignore")
def fit(network: Network, parts: Sequence[Pair], held_out: Samples | None = None) -> Residual:
    """`held_out` comes from a fit that had not seen those rows. It shows how new records err."""
    outputs, own = network.widths[1], samples_of(network, parts)
    sets = [own] if held_out is None else [own, held_out]
    weights = np.pad(_regression(sets), [(0, 0), (0, 1), (0, 0)])
    largest = 1.5 * np.max([abs(some.x[:, :outputs]).max(axis=0) for some in sets], axis=0)
    usual = _usual_means(own)
    # Without inputs, nothing tells a level from an offset.
    if not network.cell.delay_lines[0].taps:
        return Residual(weights, np.zeros((outputs, LEADS, outputs)), usual, largest)

    def response(offset: np.ndarray) -> np.ndarray:
        """The mean innovation, and the mean of the errors that the regression leaves."""
        x, means, errors = samples_of(network, parts, offset, _ORIGINS // 8)
        left = np.concatenate([errors, errors[:, -1:]], axis=1) - np.tensordot(x, weights, 1)
        left = np.nansum(left, axis=0) / np.sum(~np.isnan(left), axis=0).clip(1)
        return np.r_[means[:, -1].mean(axis=0), left.ravel()]

    trials = _TRIAL_OFFSET * np.eye(outputs)
    slopes = np.array([response(x) - response(-x) for x in trials]) / (2 * _TRIAL_OFFSET)
    seen, left = np.split(np.nan_to_num(slopes, posinf=0, neginf=0), [outputs], axis=1)
    # Behind an integrator an offset leaves no innovation, and needs no correction.
    gram = seen.T @ seen + np.diag((usual[-1] / _SIGNIFICANT / _USUAL_OFFSET) ** 2)
    offset_weights = np.linalg.solve(gram, seen.T @ left).reshape(outputs, LEADS, outputs)
    return Residual(weights, offset_weights, usual, largest)


@np.errstate(all="ignore")
def forecast_errors(
    network: Network, residual: Residual | None, parts: Sequence[Pair], steps: int, origins: int
) -> np.ndarray:
    """The RMS errors, `(steps, outputs)`, from about so many origins, or NaN without any."""
    stride = math.ceil(sum(len(y) for _, y in parts) / origins)
    squares, counts = np.zeros((2, steps, network.widths[1]))
    for u, y in parts:
        history, rows = network.history(u, y), network.origins(len(y), stride)
        drive, truth = cut(u, y, rows, steps)
        errors = network.run(history(rows), drive) - truth
        if residual:
            errors += residual(y, innovations_of(network, history, u, y), rows, np.arange(steps))
        squares += np.sum(np.nan_to_num(errors**2, nan=np.inf), axis=0, where=~np.isnan(truth))
        counts += np.sum(~np.isnan(truth), axis=0)
    return np.sqrt(squares / counts)


@np.errstate(all="ignore")
def samples_of(
    network: Network, parts: Sequence[Pair], offset: Any = 0, origins: int = _ORIGINS
) -> Samples:
    """From about so many origins, with an offset added to the outputs."""
    stride, found = math.ceil(sum(len(y) for _, y in parts) / origins), []
    for u, measured in parts:
        y = measured + offset
        history, rows = network.history(u, y), network.origins(len(y), stride)
        rows = np.unique(_after_last_measurement(y, rows).clip(rows[0]))
        x, means, _ = _regressors(innovations_of(network, history, u, y), rows)
        drive, truth = cut(u, y, rows, LEADS - 1)
        found.append((x, means, truth - network.run(history(rows), drive)))
    x, means, errors = map(np.concatenate, zip(*found, strict=True))
    return Samples(x, means, np.where(abs(errors) < 1e6, errors, np.nan))


def _usual_means(samples: Samples) -> np.ndarray:
    """`(spans, outputs)`: the sizes that the mean innovations seldom exceed."""
    means, spans = samples.means, np.array(_SPANS)
    usual = np.maximum(np.quantile(abs(means), 0.99, axis=0), _SIGNIFICANT * _rms(means))
    # A short record shows too little of the long mean, the more so if the innovations drift.
    single = _rms(samples.x[:, : means.shape[-1]]).clip(1e-12)
    drift = _rms(means[:, -1]) * np.sqrt(spans[-1]) / single
    share = np.clip(drift * np.sqrt(spans[-1] / spans)[:, None], 0, 1)
    return np.maximum(usual, share * usual[-1]).clip(1e-6)


def _after_last_measurement(y: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """For each of the rows, the one that follows the last measured output before it."""
    ends = np.arange(1, len(y) + 1) * ~np.isnan(y).all(axis=1)
    return np.r_[0, np.maximum.accumulate(ends)][rows]


def _regressors(
    innovations: np.ndarray, rows: np.ndarray, largest: Any = None
) -> tuple[np.ndarray, ...]:
    """Also the means, `(rows, spans, outputs)`, and the share of each span that had a value."""
    places = rows[:, None] - 1 - np.arange(MEMORY)
    past = np.where(places[..., None] >= 0, innovations[places.clip(0)], np.nan)
    if largest is not None:
        past = _without_outliers(past, largest)
    counts = np.stack([np.sum(~np.isnan(past[:, :span]), axis=1) for span in _SPANS], axis=1)
    past = np.nan_to_num(past)
    means = np.stack([past[:, :span].sum(axis=1) for span in _SPANS], axis=1) / counts.clip(1)
    shares = counts / np.array(_SPANS)[:, None]
    # A mean of few innovations is noisier than those that the regression saw.
    x = np.concatenate([past[:, :LAGS], means * np.minimum(4 * shares, 1)], axis=1)
    return x.reshape(len(rows), -1), means, shares


def _without_outliers(past: np.ndarray, largest: np.ndarray) -> np.ndarray:
    """The latest innovations' median stands for one that is far from it."""
    latest = past[:, :LAGS]
    latest = np.where(np.isnan(latest).all(axis=1, keepdims=True), 0, latest)
    middle = np.nanmedian(latest, axis=1, keepdims=True)
    # Where the model is less at home than in the records, all its innovations are larger.
    spread = np.nanmedian(abs(latest - middle), axis=1, keepdims=True)
    return np.where(spikes_among(past - middle, largest / NEAR, spread), middle, past)


def _rms(x: np.ndarray) -> np.ndarray:
    return np.sqrt(np.mean(x**2, axis=0))


def _regression(sets: Sequence[Samples]) -> np.ndarray:
    """Ridge regression of the errors, `(regressors, leads, outputs)`.

    Each column's penalty is chosen by cross-validation on blocks of time. A column that no penalty
    helps gets zeros.
    """
    x = np.concatenate([some.x for some in sets])
    errors = np.concatenate([some.errors for some in sets])
    block = np.concatenate([np.arange(len(some.x)) * _FOLDS // len(some.x) for some in sets])
    size = _rms(x).clip(1e-12)
    x, y = x / size, np.nan_to_num(errors).reshape(len(x), -1)
    lags = np.r_[np.arange(1, LAGS + 1), np.ones(len(_SPANS))].repeat(errors.shape[-1])
    blocks = ((x[block == i], y[block == i]) for i in range(_FOLDS))
    folds = [(a.T @ a, a.T @ b) for a, b in blocks]
    gram, moments = map(sum, zip(*folds, strict=True))
    best, weights = np.zeros(y.shape[1]), np.zeros((x.shape[1], y.shape[1]))
    for penalty in (np.diag(len(x) * ridge * lags**power) for ridge in _RIDGES for power in (0, 2)):
        gains = []
        for own, own_moments in folds:
            w = np.linalg.solve(gram - own + penalty, moments - own_moments)
            gains.append((w * (2 * own_moments - own @ w)).sum(axis=0))
        # A gain that one block alone shows may be luck.
        gain = np.mean(gains, axis=0) - np.std(gains, axis=0) / _FOLDS
        weights = np.where(gain > best, np.linalg.solve(gram + penalty, moments), weights)
        best = np.maximum(gain, best)
    return (weights / size[:, None]).reshape(-1, *errors.shape[1:])
