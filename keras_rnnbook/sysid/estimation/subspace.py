"""Estimates a linear state-space model without iteration, from scaled records.

The state is that part of the recent past which best predicts the near future, as in N4SID
(Van Overschee and De Moor 1994). The matrices then follow from one more regression.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from keras_rnnbook.data.ridge import ridge
from keras_rnnbook.sysid.preparation.signals import (
    Pair,
    convolve_lags,
    count_steps,
    covariance,
    fill_gaps,
    stack_lags,
    whitening_matrix,
)

_MAX_SAMPLES = 8192  # in a regression
_PENALTY = 1e-9  # for each sample. It only leaves out what the signals barely excite.
_IMPULSE_RESPONSE_PENALTY = 1e-3
_MAX_IMPULSE_RESPONSE = 128  # steps
_SAMPLES_PER_WEIGHT = 3  # of an impulse response
# A state counts if it explains so many times what chance would, and this share of the first one.
_SIGNIFICANCE = 5
_MIN_RELATIVE_VARIANCE = 1e-5

# The limits of the windows that `starting_estimates` tries.
_LONG_WINDOW = 40
_MAX_REGRESSORS = 400
_SAMPLES_PER_REGRESSOR = 6
# The time constants of a bank of lags lie between these, and within a tenth of a run.
_MIN_TIME_CONSTANT = 3
_MAX_TIME_CONSTANT = 100
SPARE_POLES = (0.5, 0.9)  # the range of the poles of states that the records do not show
# If such states are estimated instead, they get poles at random, which are often nearly unstable.
_SPARE_STATE_LOSS_FACTOR = 2


class LinearEstimate(NamedTuple):
    """A linear state-space model, and its states along the records."""

    matrix: np.ndarray  # from (u, x, 1) to (y, next x)
    states: list[np.ndarray]  # (time, states) for each part


class SubspaceProjection:
    """The regression of the next `window` outputs on the last `window` steps, in complete records.

    Attributes:
        order: The number of states for which the records give evidence.
    """

    def __init__(self, parts: Sequence[Pair], window: int) -> None:
        self._input_count = parts[0][0].shape[1]
        self._signals = [np.column_stack(part) for part in parts]
        stride = count_steps(parts) // _MAX_SAMPLES + 1
        self._origins = [np.arange(window, len(y) - window + 1, stride) for _, y in parts]
        self._past = self._stack(np.arange(1, window + 1))
        count = len(self._past)
        future = self._stack(-np.arange(window)).reshape(count, window, -1)
        future_u, future_y = np.split(future, [self._input_count], axis=2)
        future_u = np.c_[future_u.reshape(count, window * self._input_count), np.ones(count)]
        future_y = future_y.reshape(count, -1)

        # Only what the future inputs do not tell of the past may go into the state.
        past = self._past - future_u @ regress(future_u, self._past)
        weights = regress(past, future_y)
        predicted = past @ weights
        variances, directions = np.linalg.eigh(covariance(predicted))
        variances = variances[::-1]
        directions = directions[:, ::-1]
        self._past_to_states = weights @ directions  # with the most important state first

        unexplained = future_y - future_u @ regress(future_u, future_y) - predicted
        by_chance = np.var(unexplained @ directions, axis=0) * past.shape[1] / count
        threshold = _SIGNIFICANCE * by_chance + _MIN_RELATIVE_VARIANCE * variances[0]
        self.order = int(np.logical_and.accumulate(variances > threshold).sum())

    def estimate(self, order: int) -> LinearEstimate:
        """Return the model that has the `order` most important states."""
        past_to_states = self._past_to_states[:, :order]
        past_to_states = past_to_states @ whitening_matrix(self._past @ past_to_states)
        states = []
        tables = []
        for signals, steps in zip(self._signals, self._origins, strict=True):
            # A state is read from lag 1 on, so the signals are delayed by a step.
            x = convolve_lags(np.r_[signals[:1], signals], past_to_states)
            u, y = np.split(signals[steps], [self._input_count], axis=1)
            tables.append(np.c_[u, x[steps], np.ones(len(steps)), y, x[steps + 1]])
            states.append(x[:-1])
        regressor_count = self._input_count + order + 1
        regressors, targets = np.split(np.concatenate(tables), [regressor_count], axis=1)
        return LinearEstimate(regress(regressors, targets), states)

    def _stack(self, lags: np.ndarray) -> np.ndarray:
        """Return the inputs and outputs at these lags from each origin of each part."""
        pairs = zip(self._signals, self._origins, strict=True)
        return np.concatenate([stack_lags(signals, origins, lags) for signals, origins in pairs])


def starting_estimates(
    parts: Sequence[Pair],
    order: int,
    run_length: int,
    samples: int,
    has_inputs: bool,
    random: np.random.Generator,
) -> Iterator[tuple[LinearEstimate, float]]:
    """Yield models of `order` states from which a fit may start.

    Each comes with a factor on its loss, which is above 1 if the model is less to be trusted.
    `run_length` is that of the longest run, and `samples` the steps that can be predicted.
    """
    if has_inputs:  # Under a smooth input, a short window misses the slow modes.
        slowest = max(min(run_length / 10, _MAX_TIME_CONSTANT), _MIN_TIME_CONSTANT)
        time_constants = np.geomspace(slowest, _MIN_TIME_CONSTANT, order + 1)[:-1]
        yield _add_lag_states(_empty_estimate(parts), np.exp(-1 / time_constants), random), 1

    first_u, first_y = parts[0]
    channels = first_u.shape[1] + first_y.shape[1]
    shortest = math.ceil(order / first_y.shape[1])  # that can hold so many states
    max_regressors = min(samples // _SAMPLES_PER_REGRESSOR, _MAX_REGRESSORS)
    longest = min(run_length // 4, max_regressors // channels)
    wanted = shortest + 1, 2 * shortest + 6, _LONG_WINDOW
    windows = sorted({max(min(window, longest), shortest) for window in wanted})
    has_gaps = any(np.isnan(y).any() for _, y in parts)
    for use_inputs, window in product([False, True] if has_gaps else [False], windows):
        projection = SubspaceProjection(fill_missing_outputs(parts, use_inputs), window)
        evident_order = max(projection.order, 1)
        if evident_order >= order:
            yield projection.estimate(order), 1
        else:
            spare_poles = np.linspace(*SPARE_POLES, order - evident_order)
            yield _add_lag_states(projection.estimate(evident_order), spare_poles, random), 1
            yield projection.estimate(order), _SPARE_STATE_LOSS_FACTOR


def fill_missing_outputs(parts: Sequence[Pair], use_inputs: bool) -> list[Pair]:
    """Return the parts with straight lines for their missing outputs.

    With `use_inputs`, a finite impulse response is fitted first, and the lines are drawn through
    what it leaves unexplained.
    """
    responses = [np.zeros_like(y) for _, y in parts]
    if use_inputs:
        for output in range(parts[0][1].shape[1]):
            impulse_response = _fit_impulse_response(parts, output)
            for (u, _), response in zip(parts, responses, strict=True):
                response[:, output] = convolve_lags(u, impulse_response)
    pairs = zip(parts, responses, strict=True)
    return [(u, response + fill_gaps(y - response)) for (u, y), response in pairs]


def regress(x: np.ndarray, y: np.ndarray, penalty_per_sample: float = _PENALTY) -> np.ndarray:
    """Return the weights of a ridge regression, with a penalty that suits signals of unit scale."""
    return ridge(x, y, penalty_per_sample * max(len(x), 1))


def _empty_estimate(parts: Sequence[Pair]) -> LinearEstimate:
    """Return the model that has no states, and whose outputs are zero."""
    first_u, first_y = parts[0]
    matrix = np.zeros((first_u.shape[1] + 1, first_y.shape[1]))
    return LinearEstimate(matrix, [y[:, :0] for _, y in parts])


def _add_lag_states(
    estimate: LinearEstimate, poles: np.ndarray, random: np.random.Generator
) -> LinearEstimate:
    """Return the model with a further state for each pole.

    Each is a first-order lag of a random mixture of the signals, and acts on nothing yet.
    """
    count = len(poles)
    signal_count = len(estimate.matrix) - 1
    mixtures = random.normal(size=(signal_count, count)) * (1 - poles)
    new_columns = np.r_[mixtures, np.diag(poles), np.zeros((1, count))]
    with_new_rows = np.insert(estimate.matrix, [signal_count] * count, 0, axis=0)
    states = [np.pad(x, [(0, 0), (0, count)]) for x in estimate.states]
    return LinearEstimate(np.c_[with_new_rows, new_columns], states)


def _fit_impulse_response(parts: Sequence[Pair], output: int) -> np.ndarray:
    """Return the weights on the lagged inputs that best give one output where it was measured."""
    measured_steps = [np.flatnonzero(~np.isnan(y[:, output])) for _, y in parts]
    stride = sum(map(len, measured_steps)) // _MAX_SAMPLES + 1
    measured_steps = [steps[::stride] for steps in measured_steps]
    samples_per_lag = _SAMPLES_PER_WEIGHT * parts[0][0].shape[1] + 1
    lags = np.arange(min(sum(map(len, measured_steps)) // samples_per_lag, _MAX_IMPULSE_RESPONSE))
    regressors = []
    targets = []
    for (u, y), steps in zip(parts, measured_steps, strict=True):
        regressors.append(stack_lags(u, steps, lags))
        targets.append(y[steps, output])
    return regress(np.concatenate(regressors), np.concatenate(targets), _IMPULSE_RESPONSE_PENALTY)
