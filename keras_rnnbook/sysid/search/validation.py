"""Holds a part of the records out, and scores a network's free runs and forecasts on it."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple, Self

import numpy as np

from keras_rnnbook.sysid.estimation.fitting import MAX_HORIZON, Estimator, Fit
from keras_rnnbook.sysid.estimation.residual_fit import (
    ErrorSamples,
    collect_error_samples,
    fit_residual_model,
    measure_forecast_errors,
)
from keras_rnnbook.sysid.prediction.network import PlantNetwork
from keras_rnnbook.sysid.preparation.signals import Pair, count_steps, cut_runs, fill_gaps

# The records are cut into groups of four spans, and the third span of each group is held out.
_SPANS_PER_GROUP = 4
_HELD_OUT_POSITION = 2
_STEPS_PER_GROUP = 1500
_MAX_GROUPS = 4

_MAX_UNSEEN_RUNS = 32
_UNSEEN_GAIN = 1.2  # how much further from their mean the unseen inputs go
_SCORED_STEPS_AHEAD = 2 ** np.arange(9)
_MIN_ERROR = 1e-12


class Segment(NamedTuple):
    """A span of a recording in the user's units, whose first steps only start a run."""

    u: np.ndarray
    y: np.ndarray
    history_steps: int  # which are not scored


class ValidationSet(NamedTuple):
    """Segments on which the free runs of all networks are scored alike."""

    segments: list[Segment]
    horizon: int  # A longer segment is cut into several runs.
    scale: np.ndarray  # the standard deviation of each output, or infinity if it is constant

    @np.errstate(all="ignore")
    def simulate(self, network: PlantNetwork) -> list[np.ndarray]:
        """Return for each segment its measured history followed by the network's free run."""
        return [self._simulate_segment(network, segment) for segment in self.segments]

    @np.errstate(all="ignore")
    def error(self, outputs: Sequence[np.ndarray], targets: Sequence[np.ndarray] = ()) -> float:
        """Return the RMS error of a result of `simulate`, in units of `scale`.

        The default targets are the measured outputs.
        """
        targets = targets or [segment.y for segment in self.segments]
        errors_of_segments = []
        for segment, output, target in zip(self.segments, outputs, targets, strict=True):
            scored = slice(segment.history_steps, None)
            scaled_errors = (output[scored] - target[scored]) / self.scale
            counts = ~np.isnan(target[scored]) & np.isfinite(self.scale)
            errors_of_segments.append(scaled_errors[counts])
        errors = np.concatenate(errors_of_segments)
        rms = math.sqrt(np.sum(errors**2) / max(len(errors), 1))
        return math.inf if math.isnan(rms) else rms

    def score(self, network: PlantNetwork) -> float:
        """Return the RMS error of the network's free runs, in units of `scale`."""
        return self.error(self.simulate(network))

    def with_unseen_inputs(self) -> Self:
        """Return segments that go on from measured history with inputs that were never applied.

        Those are the recorded ones reversed and amplified, or shifted in time. The measured
        outputs stay, but after the history they only show how far a run strays.
        """
        mean = np.concatenate([segment.u for segment in self.segments]).mean(axis=0)
        segments = []
        for u, y, history_steps in self.segments:
            amplified = mean + _UNSEEN_GAIN * (u[::-1] - mean)
            shifted = np.roll(u, len(u) // 3, axis=0)
            for unseen in amplified, shifted:
                for start in range(0, len(y) - history_steps, self.horizon):
                    origin = start + history_steps
                    stop = origin + self.horizon
                    inputs = np.r_[u[start:origin], unseen[origin:stop]]
                    segments.append(Segment(inputs, y[start:stop], history_steps))
        return self._replace(segments=segments[:: len(segments) // _MAX_UNSEEN_RUNS + 1])

    def _simulate_segment(self, network: PlantNetwork, segment: Segment) -> np.ndarray:
        steps = len(segment.y) - segment.history_steps
        run_length = math.ceil(steps / math.ceil(steps / self.horizon))
        origins = np.arange(segment.history_steps, len(segment.y), run_length)
        u, y = network.to_scaled(segment.u, segment.y)
        if not network.has_filter:
            y = fill_gaps(y)
        run_inputs, _ = cut_runs(u, y, origins, run_length)
        runs = network.run(network.estimate_states(u, y)(origins), run_inputs)
        outputs = network.y_scaling.to_user_units(runs.reshape(-1, network.output_count)[:steps])
        return np.r_[segment.y[: segment.history_steps], outputs]


class HeldOutForecasts(NamedTuple):
    """How a network forecasts records that it was not fitted to, in scaled units."""

    errors: np.ndarray  # RMS, (steps ahead, outputs)
    samples: ErrorSamples  # for the residual model


def hold_out(parts: Sequence[Pair], history_steps: int) -> tuple[list[Pair], list[Segment]]:
    """Split parts into three quarters for training and one for validation.

    They are cut into 4 to 16 spans, though a short part stays whole, and every fourth is held out.
    A held-out segment also has up to `history_steps` from before it.
    """
    total_steps = count_steps(parts)
    groups = np.clip(total_steps // _STEPS_PER_GROUP, 1, _MAX_GROUPS)
    span_length = total_steps / (_SPANS_PER_GROUP * groups)
    training = []
    held_out = []
    spans_before = 0
    for u, y in parts:
        span_count = max(round(len(y) / span_length), 1)
        boundaries = np.linspace(0, len(y), span_count + 1).astype(int)
        is_held_out = (
            spans_before + np.arange(span_count)
        ) % _SPANS_PER_GROUP == _HELD_OUT_POSITION
        spans_before += span_count
        # Neighbouring spans for training stay in one part.
        for held, neighbours in groupby(range(span_count), key=is_held_out.__getitem__):
            spans = list(neighbours)
            start = boundaries[spans[0]]
            stop = boundaries[spans[-1] + 1]
            if held:
                start = max(start - history_steps, 0)
                history = min(history_steps, int(stop - start) // 2)
                held_out.append(Segment(u[start:stop], y[start:stop], history))
            else:
                training.append((u[start:stop], y[start:stop]))
    return training, held_out


def forecast_held_out(fit: Fit, estimator: Estimator, held_out: ValidationSet) -> HeldOutForecasts:
    """Install a fit that has not seen the held-out segments, and measure its forecasts of them."""
    fit.install()
    network = fit.network
    parts = estimator.scaled_parts([(segment.u, segment.y) for segment in held_out.segments])
    longest = max(len(segment.y) - segment.history_steps for segment in held_out.segments)
    steps = max(min(longest // 2, MAX_HORIZON), 1)
    errors = measure_forecast_errors(network, fit_residual_model(network, fit.parts), parts, steps)
    return HeldOutForecasts(errors, collect_error_samples(network, parts))


def forecast_score(errors: np.ndarray) -> float:
    """Return a weighted geometric mean of RMS errors `(steps ahead, outputs)`.

    The far ones count less, as a record holds few of them that are independent.
    """
    steps_ahead = _SCORED_STEPS_AHEAD[len(errors) >= _SCORED_STEPS_AHEAD]
    logarithms = np.log(errors[steps_ahead - 1].clip(_MIN_ERROR)).mean(axis=1)
    return float(np.exp(np.average(logarithms, weights=steps_ahead**-0.5)))


def calibrate_errors(fitted: np.ndarray, held_out: np.ndarray) -> np.ndarray:
    """Raise the errors on the fitted records to the held-out ones wherever those are larger.

    The held-out errors reach fewer steps ahead, so their last ratio holds from there on.
    """
    steps = min(len(fitted), len(held_out))
    with np.errstate(all="ignore"):
        ratios = np.nan_to_num(held_out[:steps] / fitted[:steps], nan=1, posinf=1).clip(1)
    return fitted * ratios.take(np.arange(len(fitted)), axis=0, mode="clip")
