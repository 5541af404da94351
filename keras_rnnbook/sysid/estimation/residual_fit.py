"""Fits the residual model of a network, and measures the errors of forecasts, in scaled units."""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from keras_rnnbook.data.ridge import ridge, solve_ridge
from keras_rnnbook.sysid.prediction.layers import CORRECTION_STEPS
from keras_rnnbook.sysid.prediction.network import PlantNetwork
from keras_rnnbook.sysid.prediction.residual import (
    INNOVATION_LAGS,
    MEAN_SPANS,
    ResidualModel,
    compute_innovations,
    innovation_features,
    step_after_last_measurement,
)
from keras_rnnbook.sysid.preparation.signals import Pair, count_steps, cut_runs, interpolate_gaps

# About so many origins are taken from the records for each purpose.
_REGRESSION_ORIGINS = 4096
_OFFSET_ORIGINS = 512
_ERROR_ORIGINS = 1024
_DIVERGED_ERROR = 1e6  # A larger error comes from a run that has diverged, and is left out.

# Cross-validation chooses a penalty for each sample, which may grow as a power of the lag.
_FOLDS = 4
_PENALTIES = 10.0 ** np.array([-9, -7, -5, -4, -3, -2, -1, 0, 1])
_LAG_POWERS = (0, 2)

_LARGEST_MARGIN = 1.5  # on the largest innovation that the records show
# A usual mean innovation is within this quantile, or within so many standard deviations.
_USUAL_QUANTILE = 0.99
_USUAL_DEVIATIONS = 2.5
_MIN_USUAL_MEAN = 1e-6
_PROBE_OFFSET = 0.2  # that is added to an output to see how the errors respond
_EXPECTED_OFFSET = 1.0  # the prior standard deviation of a sensor's offset
_TINY = 1e-12


class ErrorSamples(NamedTuple):
    """What the residual model learns from, with an entry for each origin in order of time."""

    regressors: np.ndarray  # (origins, regressors), starting with the latest innovations
    means: np.ndarray  # of the innovations, (origins, spans, outputs)
    errors: np.ndarray  # of the free run that followed, (origins, CORRECTION_STEPS - 1, outputs)

    @property
    def latest_innovations(self) -> np.ndarray:
        """The innovations of the step before each origin, `(origins, outputs)`."""
        return self.regressors[:, : self.errors.shape[-1]]


@np.errstate(all="ignore")
def fit_residual_model(
    network: PlantNetwork, parts: Sequence[Pair], held_out: ErrorSamples | None = None
) -> ResidualModel:
    """Fit the residual model to the network's errors on the parts.

    The `held_out` samples come from a network that had not been fitted to their records. They
    show how it errs on new records, and are learned from too.
    """
    samples = collect_error_samples(network, parts)
    sample_sets = [samples] if held_out is None else [samples, held_out]
    # The last correction holds for all later steps, of which the innovations say nothing.
    weights = np.pad(_regress_errors(sample_sets), [(0, 0), (0, 1), (0, 0)])
    largest_of_each = [abs(each.latest_innovations).max(axis=0) for each in sample_sets]
    largest = _LARGEST_MARGIN * np.max(largest_of_each, axis=0)
    usual_means = _usual_means(samples)
    if network.input_taps:
        offset_weights = _fit_offset_weights(network, parts, weights, usual_means)
    else:  # Without inputs, nothing tells a level from an offset.
        offset_weights = np.zeros((network.output_count, CORRECTION_STEPS, network.output_count))
    return ResidualModel(weights, offset_weights, usual_means, largest)


@np.errstate(all="ignore")
def collect_error_samples(
    network: PlantNetwork,
    parts: Sequence[Pair],
    offset: np.ndarray | float = 0,
    origin_count: int = _REGRESSION_ORIGINS,
) -> ErrorSamples:
    """Return samples from about `origin_count` origins, with `offset` added to the outputs."""
    stride = math.ceil(count_steps(parts) / origin_count)
    regressors = []
    means = []
    errors = []
    for u, measured in parts:
        y = measured + offset
        states_before = network.estimate_states(u, y)
        origins = network.origins(len(y), stride)
        origins = np.unique(step_after_last_measurement(y, origins).clip(origins[0]))
        features = innovation_features(compute_innovations(network, states_before, u, y), origins)
        run_inputs, targets = cut_runs(u, y, origins, CORRECTION_STEPS - 1)
        run_errors = targets - network.run(states_before(origins), run_inputs)
        regressors.append(features.regressors)
        means.append(features.means)
        errors.append(np.where(abs(run_errors) < _DIVERGED_ERROR, run_errors, np.nan))
    return ErrorSamples(np.concatenate(regressors), np.concatenate(means), np.concatenate(errors))


@np.errstate(all="ignore")
def measure_forecast_errors(
    network: PlantNetwork, residual_model: ResidualModel | None, parts: Sequence[Pair], steps: int
) -> np.ndarray:
    """Return the RMS error at each step ahead, `(steps, outputs)`.

    It is interpolated for steps at which no output was measured.
    """
    stride = math.ceil(count_steps(parts) / _ERROR_ORIGINS)
    squares = np.zeros((steps, network.output_count))
    counts = np.zeros((steps, network.output_count))
    for u, y in parts:
        states_before = network.estimate_states(u, y)
        origins = network.origins(len(y), stride)
        run_inputs, targets = cut_runs(u, y, origins, steps)
        errors = network.run(states_before(origins), run_inputs) - targets
        if residual_model:
            innovations = compute_innovations(network, states_before, u, y)
            errors += residual_model.corrections(y, innovations, origins, np.arange(steps))
        is_measured = ~np.isnan(targets)
        squares += np.sum(np.nan_to_num(errors**2, nan=np.inf), axis=0, where=is_measured)
        counts += np.sum(is_measured, axis=0)
    return np.nan_to_num(interpolate_gaps(np.sqrt(squares / counts)), posinf=np.inf)


def _regress_errors(sample_sets: Sequence[ErrorSamples]) -> np.ndarray:
    """Return the weights of a ridge regression of the errors, `(regressors, steps, outputs)`.

    The penalty for each step ahead and output is chosen by cross-validation on spans of time. If
    no penalty helps, its weights are zero.
    """
    regressors = np.concatenate([samples.regressors for samples in sample_sets])
    errors = np.concatenate([samples.errors for samples in sample_sets])
    counts = [len(samples.errors) for samples in sample_sets]
    fold_of_sample = np.concatenate([np.arange(count) * _FOLDS // count for count in counts])
    scale = _rms(regressors).clip(_TINY)
    x = regressors / scale
    y = np.nan_to_num(errors).reshape(len(x), -1)
    lags = np.r_[np.arange(1, INNOVATION_LAGS + 1), np.ones(len(MEAN_SPANS))]
    lags = lags.repeat(errors.shape[-1])

    folds = []
    for fold in range(_FOLDS):
        fold_x = x[fold_of_sample == fold]
        folds.append((fold_x.T @ fold_x, fold_x.T @ y[fold_of_sample == fold]))
    gram = np.sum([fold_gram for fold_gram, _ in folds], axis=0)
    cross = np.sum([fold_cross for _, fold_cross in folds], axis=0)

    best_gain = np.zeros(y.shape[1])
    best_weights = np.zeros((x.shape[1], y.shape[1]))
    for strength, power in product(_PENALTIES, _LAG_POWERS):
        penalty = len(x) * strength * lags**power
        gains = []  # how much the other folds' weights lower each fold's squared error
        for fold_gram, fold_cross in folds:
            weights = solve_ridge(gram - fold_gram, cross - fold_cross, penalty)
            gains.append((weights * (2 * fold_cross - fold_gram @ weights)).sum(axis=0))
        # A gain that one fold alone shows may be luck.
        gain = np.mean(gains, axis=0) - np.std(gains, axis=0) / _FOLDS
        best_weights = np.where(gain > best_gain, solve_ridge(gram, cross, penalty), best_weights)
        best_gain = np.maximum(gain, best_gain)
    return (best_weights / scale[:, None]).reshape(-1, *errors.shape[1:])


def _usual_means(samples: ErrorSamples) -> np.ndarray:
    """Return the sizes that the mean innovations seldom exceed, `(spans, outputs)`."""
    means = samples.means
    spans = np.array(MEAN_SPANS)
    quantiles = np.quantile(abs(means), _USUAL_QUANTILE, axis=0)
    usual = np.maximum(quantiles, _USUAL_DEVIATIONS * _rms(means))
    # A short record shows too little of the long mean, the more so if the innovations drift. So
    # it is taken to be at least a share of the short mean.
    innovation_size = _rms(samples.latest_innovations).clip(_TINY)
    drift = _rms(means[:, -1]) * np.sqrt(spans[-1]) / innovation_size  # 1 for white noise
    share = np.clip(drift * np.sqrt(spans[-1] / spans)[:, None], 0, 1)
    return np.maximum(usual, share * usual[-1]).clip(_MIN_USUAL_MEAN)


def _fit_offset_weights(
    network: PlantNetwork, parts: Sequence[Pair], weights: np.ndarray, usual_means: np.ndarray
) -> np.ndarray:
    """Return the weights from a mean innovation to the errors that a sensor's offset causes.

    Both are measured by adding an offset to each output in turn. `weights` are the regression's.
    """
    output_count = network.output_count

    def response_to(offset: np.ndarray) -> np.ndarray:
        """Return the mean innovations, followed by the mean errors that the regression leaves."""
        samples = collect_error_samples(network, parts, offset, _OFFSET_ORIGINS)
        errors = np.concatenate([samples.errors, samples.errors[:, -1:]], axis=1)
        remaining = errors - np.tensordot(samples.regressors, weights, 1)
        counts = np.sum(~np.isnan(remaining), axis=0).clip(1)
        mean_remaining = np.nansum(remaining, axis=0) / counts
        return np.r_[samples.means[:, -1].mean(axis=0), mean_remaining.ravel()]

    offsets = _PROBE_OFFSET * np.eye(output_count)
    differences = np.array([response_to(offset) - response_to(-offset) for offset in offsets])
    slopes = np.nan_to_num(differences / (2 * _PROBE_OFFSET), posinf=0, neginf=0)
    innovation_slopes, error_slopes = np.split(slopes, [output_count], axis=1)
    # Behind an integrator an offset leaves no innovation, and needs no correction.
    penalty = (usual_means[-1] / _USUAL_DEVIATIONS / _EXPECTED_OFFSET) ** 2
    offset_weights = ridge(innovation_slopes, error_slopes, penalty)
    return offset_weights.reshape(output_count, CORRECTION_STEPS, output_count)


def _rms(x: np.ndarray) -> np.ndarray:
    return np.sqrt(np.mean(x**2, axis=0))
