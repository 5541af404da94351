"""The residual model, which corrects a network's forecasts by what it has lately got wrong.

A network is fitted to free runs, so it makes poor use of the measurements. Its errors at each step
ahead are therefore regressed on its latest one-step errors, the *innovations*. A mean innovation
larger than the records have shown is taken for a sensor's offset. All is in scaled units.
"""

from typing import NamedTuple, Self

import numpy as np

from keras_rnnbook._types import Config
from keras_rnnbook.data import outliers
from keras_rnnbook.sysid.prediction.layers import CORRECTION_STEPS
from keras_rnnbook.sysid.prediction.network import PlantNetwork, StateLookup
from keras_rnnbook.sysid.preparation.signals import values_before

# The regressors are so many single innovations, and their means over each of these spans.
INNOVATION_LAGS = 32
MEAN_SPANS = (256, 32)
LOOKBACK = max(MEAN_SPANS)
_FULL_WEIGHT_COVERAGE = 1 / 4  # A mean weighs less if a smaller share of its span has values.

_SETTLING_STEPS = 8  # after a filter's start, whose innovations are larger than usual
_STEPS_AT_ONCE = 4096  # whose states are held together
# A faulty reading differs from its forecast by this many times the largest usual innovation,
_FAULT_FACTOR = 3
_MIN_FAULT = 0.5  # and by at least so many standard deviations of the output.
_FAULT_STEPS = 16  # within which the readings return from a fault


class InnovationFeatures(NamedTuple):
    """What the innovations before each of some origins say."""

    regressors: np.ndarray  # (origins, regressors)
    means: np.ndarray  # (origins, spans, outputs)
    coverage: np.ndarray  # the share of each span that had a value, in the same shape


class ResidualModel(NamedTuple):
    """The fitted residual model. The names of its fields are keys in stored configs."""

    weights: np.ndarray  # (regressors, CORRECTION_STEPS, outputs)
    offset_weights: np.ndarray  # (outputs, CORRECTION_STEPS, outputs), on the mean innovation
    usual_means: np.ndarray  # (spans, outputs), which the mean innovations seldom exceed
    largest: np.ndarray  # (outputs,), the innovation past which a reading may be a fault

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """Undo `get_config`."""
        return cls(**{key: np.array(value) for key, value in config.items()})

    def get_config(self) -> Config:
        """Return the arrays as nested lists."""
        return {key: value.tolist() for key, value in zip(self._fields, self, strict=True)}

    def corrections(
        self, y: np.ndarray, innovations: np.ndarray, origins: np.ndarray, steps_ahead: np.ndarray
    ) -> np.ndarray:
        """Return what to add to the forecasts from each origin, `(origins, steps_ahead, outputs)`.

        `y` and `innovations` cover one record. Zero steps ahead is the origin itself.
        """
        # If the history ends in missing outputs, the forecast has in effect begun earlier.
        true_origins = step_after_last_measurement(y, origins)
        leads = np.minimum((origins - true_origins)[:, None] + steps_ahead, CORRECTION_STEPS - 1)
        features = innovation_features(innovations, true_origins, self.largest)
        by_regression = np.tensordot(features.regressors, self.weights, 1)
        by_offset = np.tensordot(self._unusual_mean(features), self.offset_weights, 1)
        return np.take_along_axis(by_regression + by_offset, leads[..., None], axis=1)

    def _unusual_mean(self, features: InnovationFeatures) -> np.ndarray:
        """Return the mean innovation as far as it shows an offset, `(origins, outputs)`."""
        mean = np.zeros(features.means[:, 0].shape)
        # The long span shows a small offset, and the short one a new offset.
        for span, usual in enumerate(self.usual_means):
            excess = features.means[:, span] - mean
            # The mean of fewer innovations must be larger to count.
            size = abs(excess) * np.sqrt(features.coverage[:, span]) / usual
            # It begins to count at the usual size, and counts in full at one and a half times that.
            mean += excess * np.clip(2 * (size - 1), 0, 1)
        return mean


@np.errstate(all="ignore")
def compute_innovations(
    network: PlantNetwork, states_before: StateLookup, u: np.ndarray, y: np.ndarray, first: int = 0
) -> np.ndarray:
    """Return the one-step errors in the shape of `y`. They are NaN before the step `first`."""
    innovations = np.full(y.shape, np.nan)
    all_steps = np.arange(max(first, network.lags), len(y))
    if not len(all_steps):
        return innovations
    for steps in np.array_split(all_steps, len(all_steps) // _STEPS_AT_ONCE + 1):
        states = states_before(steps)
        usable = ~np.isnan(states).any(axis=1) & ~np.isnan(u[steps]).any(axis=1)
        if network.has_filter:
            earlier_states = states_before((steps - _SETTLING_STEPS).clip(0))
            usable &= ~np.isnan(earlier_states).any(axis=1)
        if usable.any():
            steps = steps[usable]
            innovations[steps] = y[steps] - network.run(states[usable], u[steps, None])[:, 0]
    return np.where(np.isfinite(innovations), innovations, np.nan)


@np.errstate(all="ignore")
def find_faults(
    network: PlantNetwork,
    residual_model: ResidualModel,
    states_before: StateLookup,
    u: np.ndarray,
    y: np.ndarray,
) -> np.ndarray:
    """Flag the readings that jump far from their forecast, and straight back unless they are last.

    They may lie well within the outputs' range, where only a model can tell.
    """
    sizes = abs(compute_innovations(network, states_before, u, y))
    median_size = np.ma.median(np.ma.masked_invalid(sizes), axis=0).filled(0)
    spike_size = outliers.NEAR_DISTANCE * median_size
    threshold = np.maximum(_FAULT_FACTOR * residual_model.largest, spike_size)
    threshold = threshold.clip(_MIN_FAULT)
    suspects = np.flatnonzero((sizes > threshold).any(axis=1))

    # A fault spoils the next forecasts too, so those are judged by a free run from before it.
    is_fault = np.zeros(y.shape, bool)
    for origin in suspects[np.diff(suspects, prepend=-np.inf) > _FAULT_STEPS]:
        span = slice(origin, origin + _FAULT_STEPS)
        errors = y[span] - network.run(states_before(np.array([origin])), u[None, span])[0]
        # The rule for spikes also looks at the sound reading before the span.
        distances = np.pad(outliers.SPIKE_DISTANCE * abs(errors) / threshold, [(1, 0), (0, 0)])
        is_fault[span] = outliers.find_spikes(y[origin - 1 : span.stop], distances)[1:]
    return is_fault


def step_after_last_measurement(y: np.ndarray, origins: np.ndarray) -> np.ndarray:
    """Return for each origin the time step that follows the last measured output before it."""
    following_steps = np.arange(1, len(y) + 1) * ~np.isnan(y).all(axis=1)
    return np.r_[0, np.maximum.accumulate(following_steps)][origins]


def innovation_features(
    innovations: np.ndarray, origins: np.ndarray, largest: np.ndarray | None = None
) -> InnovationFeatures:
    """Return the features at the origins. Given the `largest` innovation, outliers are ignored."""
    past = values_before(innovations, origins, LOOKBACK)
    if largest is not None:
        past = _replace_outliers(past, largest)
    is_known = ~np.isnan(past)
    past = np.nan_to_num(past)
    counts = np.stack([is_known[:, :span].sum(axis=1) for span in MEAN_SPANS], axis=1)
    sums = np.stack([past[:, :span].sum(axis=1) for span in MEAN_SPANS], axis=1)
    means = sums / counts.clip(1)
    coverage = counts / np.array(MEAN_SPANS)[:, None]
    # A mean of few innovations is noisier than those that the regression saw.
    shrunk_means = means * np.minimum(coverage / _FULL_WEIGHT_COVERAGE, 1)
    regressors = np.concatenate([past[:, :INNOVATION_LAGS], shrunk_means], axis=1)
    return InnovationFeatures(regressors.reshape(len(origins), -1), means, coverage)


def _replace_outliers(past: np.ndarray, largest: np.ndarray) -> np.ndarray:
    """Put the median of the latest innovations in the place of any that is far from it."""
    latest = past[:, :INNOVATION_LAGS]
    latest = np.where(np.isnan(latest).all(axis=1, keepdims=True), 0, latest)
    median = np.nanmedian(latest, axis=1, keepdims=True)
    # Where the model fits worse than in the records, all its innovations are larger.
    spread = np.nanmedian(abs(latest - median), axis=1, keepdims=True)
    is_outlier = outliers.find_error_spikes(past - median, largest / outliers.NEAR_DISTANCE, spread)
    return np.where(is_outlier, median, past)
